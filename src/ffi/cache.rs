//! Caches.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::args::{Growable, array, fill, free, given, out_array, store, store_new};
use super::buffer::{
    allocate_options, borrow_options, device_number, kvf_allocate_options, kvf_borrow_options, kvf_buffer,
};
use super::constants::kvf_status;
use super::context::kvf_context;
use super::error::{guard, kvf_error};
use super::layout::kvf_layout;
use crate::Cache;
use crate::error::{require, try_vec};
use crate::remote::allocate_shared_with;

/// A layout bound to memory, checked once so that no index in range can leave it.
pub struct kvf_cache(pub(super) Cache);

/// A cache, as kvf_cache_describe reports it.
#[repr(C)]
pub struct kvf_cache_info {
    pub size: usize,
    /// A KVF_TIER_*. Host buffers that are not all pinned count as system memory.
    pub tier: u32,
    /// The GPU that holds device memory, or KVF_NO_DEVICE.
    pub device: i32,
    /// 1 if writes are refused, and otherwise 0.
    pub read_only: u32,
    pub reserved: u32,
    /// A KVF_CODEC_*.
    pub codec: u32,
    /// Zero.
    pub reserved_2: u32,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_cache_info {
    const FIRST_SIZE: usize = 24;
}

/// Refuses a wrong count before an array of that length is read.
fn check_count(layout: &kvf_layout, count: usize) -> crate::Result<()> {
    let (layout, buffers) = (&layout.0, layout.0.buffer_count());
    require!(count as u64 == buffers, "count is {count}, but layout \"{layout}\" has {buffers} buffers");
    Ok(())
}

/// Allocates every buffer of `layout` in one allocation, and stores the result in `cache` for the caller to
/// free with kvf_cache_free. Host memory comes zeroed, and device memory does not.
///
/// - `context`: needs a GPU for pinned or device memory. The cache may outlive it.
/// - `tier`: KVF_TIER_SYSTEM, KVF_TIER_PINNED or KVF_TIER_DEVICE.
/// - `options`: NULL for the defaults. With a codec, only the dtype and the geometry of `layout` count.
///
/// It blocks while the driver allocates or pins. Returns KVF_ERROR_OUT_OF_MEMORY if there is no room, and
/// KVF_ERROR_NO_GPU if the context lacks the GPU that it needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_cache_allocate(
    context: Option<&kvf_context>,
    layout: Option<&kvf_layout>,
    tier: u32,
    options: *const kvf_allocate_options,
    cache: Option<&mut MaybeUninit<*mut kvf_cache>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (context, layout) = (&given(context, "context")?.0, &given(layout, "layout")?.0);
        let ((options, shared), tier) = (allocate_options(options)?, tier.try_into()?);
        store_new(cache, "cache", || {
            if shared {
                allocate_shared_with(context, layout, tier, &options)
            } else {
                Cache::allocate(context, layout, tier, &options)
            }
            .map(kvf_cache)
        })
    })
}

/// Lays `layout` over existing buffers, and stores the result in `cache` for the caller to free with
/// kvf_cache_free. It does not block.
///
/// - `buffers`, `count`: one handle for each buffer of the layout. The cache keeps their memory alive, so
///   the handles may be freed. If any is read-only, the cache is.
/// - `offsets`: for each buffer, the byte at which the layout starts in it, or NULL for 0.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if the count is not the layout's, a buffer is too short, or the
/// buffers are neither all in host memory nor all on one GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_cache_bind(
    layout: Option<&kvf_layout>,
    buffers: *const *const kvf_buffer,
    offsets: *const u64,
    count: usize,
    cache: Option<&mut MaybeUninit<*mut kvf_cache>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let layout = given(layout, "layout")?;
        check_count(layout, count)?;
        let offsets = array(offsets, if offsets.is_null() { 0 } else { count }, "offsets")?;
        let mut placed = try_vec(count, "buffers")?;
        for (index, &buffer) in array(buffers, count, "buffers")?.iter().enumerate() {
            require!(!buffer.is_null(), "buffers[{index}] is NULL");
            placed.push(((*buffer).0.clone(), offsets.get(index).copied().unwrap_or(0)));
        }
        store_new(cache, "cache", || Cache::bind(&layout.0, &placed).map(kvf_cache))
    })
}

/// Lays `layout` over the caller's memory, after finding out what that really is, and stores the result in
/// `cache` for the caller to free with kvf_cache_free. It does not wait for the GPU.
///
/// - `context`: needs a GPU to recognise pinned or device memory. The cache may outlive it.
/// - `pointers`, `count`: one address for each buffer of the layout. The memory stays the caller's, and must
///   stay valid until the cache is freed and no transfer, graph, export, importer or agent holds it.
/// - `bytes_each`: the size of the memory at each address.
/// - `options`: NULL for the defaults. Its release callback runs once at that moment, for all the memory, on
///   any thread, and not at all if this call fails. KVF_BORROW_REGISTER is refused.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if the count is not the layout's, if a range is too short, not mapped
/// or not of the tier claimed, or if they are neither all in host memory nor all on one GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_cache_borrow(
    context: Option<&kvf_context>,
    layout: Option<&kvf_layout>,
    pointers: *const *mut c_void,
    count: usize,
    bytes_each: u64,
    options: *const kvf_borrow_options,
    cache: Option<&mut MaybeUninit<*mut kvf_cache>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (context, layout) = (&given(context, "context")?.0, given(layout, "layout")?);
        check_count(layout, count)?;
        let (pointers, options) = (array(pointers.cast(), count, "pointers")?, borrow_options(options)?);
        store_new(cache, "cache", || Cache::borrow(context, &layout.0, pointers, bytes_each, options).map(kvf_cache))
    })
}

/// Describes `cache` in `info`, whose `size` the caller sets.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_cache_describe(
    cache: Option<&kvf_cache>,
    info: *mut kvf_cache_info,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let cache = &given(cache, "cache")?.0;
        let (tier, device, read_only) =
            (cache.tier() as u32, device_number(cache.device()), cache.is_read_only().into());
        let codec = cache.codec() as u32;
        fill(info, "info", || {
            Ok(kvf_cache_info { size: 0, tier, device, read_only, reserved: 0, codec, reserved_2: 0 })
        })
    })
}

/// Stores in `layout` a new handle to the layout of `cache`, for the caller to free with kvf_layout_free.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_cache_layout(
    cache: Option<&kvf_cache>,
    layout: Option<&mut MaybeUninit<*mut kvf_layout>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || store_new(layout, "layout", || Ok(kvf_layout(given(cache, "cache")?.0.layout().clone()))))
}

/// Stores in `pointer` the address at which the region at `block`, `layer` and `kv` starts in `cache`. It is
/// a device address for device memory, and is valid for as long as the cache is.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if a coordinate is out of range, and KVF_ERROR_UNSUPPORTED for a file,
/// a remote cache or a packed pool, whose values have no addresses.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_cache_locate(
    cache: Option<&kvf_cache>,
    block: u64,
    layer: u64,
    kv: u64,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || store(pointer, "pointer", || Ok(given(cache, "cache")?.0.locate(block, layer, kv)?.cast())))
}

/// Stores in `bytes` the room that each of `count` `blocks` of `cache` takes, with its headers and rounding.
/// That is the raw size unless the cache is packed. No write of those blocks should be under way.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if an id is out of range, and KVF_ERROR_UNSUPPORTED for a file or a
/// remote cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_cache_stored_bytes(
    cache: Option<&kvf_cache>,
    blocks: *const i64,
    count: usize,
    bytes: *mut u64,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let rooms = given(cache, "cache")?.0.stored_bytes(array(blocks, count, "blocks")?)?;
        for (out, room) in out_array(bytes, count, "bytes")?.iter_mut().zip(rooms) {
            out.write(room);
        }
        Ok(())
    })
}

/// Frees the handle `cache`, or ignores NULL. It neither waits for a transfer nor flushes a file: see
/// kvf_file_close. The memory lives on while anything else, such as a transfer or an export, uses it. If
/// nothing does, this call gives it back or runs its release callback, and for device memory or memory that
/// the library pinned, it blocks while the driver waits for every stream.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_cache_free(cache: Option<Box<kvf_cache>>) {
    free(cache);
}
