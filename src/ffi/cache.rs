//! Caches.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::args::{Growable, array, fill, free, given, store, store_new};
use super::buffer::{
    allocate_options, borrow_options, device_number, kvf_allocate_options, kvf_borrow_options, kvf_buffer,
};
use super::constants::kvf_status;
use super::context::kvf_context;
use super::error::{guard, kvf_error};
use super::layout::kvf_layout;
use crate::Cache;
use crate::error::{require, try_vec};
use crate::remote::allocate_shared;

/// A layout bound to memory, checked once so that no index in range can leave it.
pub struct kvf_cache(pub(super) Cache);

#[repr(C)]
pub struct kvf_cache_info {
    pub size: usize,
    /// A KVF_TIER_*.
    pub tier: u32,
    /// The GPU that holds device memory, or KVF_NO_DEVICE.
    pub device: i32,
    /// 1 if writes are refused, and otherwise 0.
    pub read_only: u32,
    pub reserved: u32,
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

/// Allocates every buffer of a layout, in one allocation. Host memory comes zeroed.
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
                allocate_shared(context, layout, tier)
            } else {
                Cache::allocate(context, layout, tier, &options)
            }
            .map(kvf_cache)
        })
    })
}

/// Binds a layout to one buffer for each of its own. `offsets` says where the layout starts in each,
/// or is NULL for 0.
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

/// Binds a layout to the caller's own pointers, each to `bytes_each` bytes. The release callback runs
/// once for all of them.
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
        fill(info, "info", || Ok(kvf_cache_info { size: 0, tier, device, read_only, reserved: 0 }))
    })
}

/// Gives a new handle to the cache's layout.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_cache_layout(
    cache: Option<&kvf_cache>,
    layout: Option<&mut MaybeUninit<*mut kvf_layout>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || store_new(layout, "layout", || Ok(kvf_layout(given(cache, "cache")?.0.layout().clone()))))
}

/// Gives the address at which a (block, layer, kv) region starts.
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

#[unsafe(no_mangle)]
pub extern "C" fn kvf_cache_free(cache: Option<Box<kvf_cache>>) {
    free(cache);
}
