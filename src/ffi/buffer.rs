//! Buffers.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::args::{Growable, UserData, check_flags, check_reserved, fill, free, given, optional, read, store_new};
use super::constants::{KVF_NO_DEVICE, kvf_status};
use super::context::kvf_context;
use super::error::{guard, kvf_error};
use crate::error::{Result, require};
use crate::{AllocateOptions, BorrowOptions, Buffer, Release};

/// Bytes in system, pinned or device memory, owned or borrowed. Host buffers serve every context.
pub struct kvf_buffer(pub(super) Buffer);

/// Make a pool in system or pinned memory that can be exported with no agent. Only for
/// kvf_cache_allocate, and with no alignment or NUMA node.
pub const KVF_ALLOCATE_SHARED: u32 = 1;

/// Options of kvf_buffer_allocate and kvf_cache_allocate.
#[repr(C)]
pub struct kvf_allocate_options {
    pub size: usize,
    /// A power of two up to 1 GiB. The default is a page on the host, and 256 bytes on the GPU.
    pub alignment: u64,
    /// The NUMA node to take host memory from, or NULL for the system's choice. Where the system refuses to
    /// bind memory, as many containers do, it comes from any node and a warning is logged.
    pub numa_node: *const u32,
    /// KVF_ALLOCATE_* flags.
    pub flags: u32,
    pub reserved: u32,
    /// A KVF_CODEC_*. Only for kvf_cache_allocate, in system or pinned memory.
    pub codec: u32,
    /// Zero.
    pub reserved_2: u32,
    /// The most memory that a pool with a codec takes. The default is room for any data. Under a smaller budget,
    /// a block that finds no room fails alone with KVF_ERROR_NO_ROOM, and keeps what it held.
    pub budget_bytes: u64,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_allocate_options {
    const FIRST_SIZE: usize = 32;
}

/// Gives the options, and whether they ask for a shared pool.
///
/// # Safety
/// `options` must be NULL or valid.
pub(super) unsafe fn allocate_options(options: *const kvf_allocate_options) -> Result<(AllocateOptions, bool)> {
    // SAFETY: the caller vouches for the struct.
    let kvf_allocate_options { alignment, numa_node, flags, reserved, codec, reserved_2, budget_bytes, .. } =
        unsafe { read(options, "options") }?;
    check_flags(flags, KVF_ALLOCATE_SHARED, "options.flags")?;
    check_reserved(reserved, "options.reserved")?;
    check_reserved(reserved_2, "options.reserved_2")?;
    // SAFETY: and for its pointer.
    let numa_node = unsafe { numa_node.as_ref() }.copied();
    let shared = flags & KVF_ALLOCATE_SHARED != 0;
    require!(
        !shared || alignment == 0 && numa_node.is_none(),
        "KVF_ALLOCATE_SHARED is set, but a shared pool takes no alignment and no numa_node"
    );
    Ok((AllocateOptions { alignment, numa_node, codec: codec.try_into()?, budget_bytes }, shared))
}

/// Refuse to write the memory.
pub const KVF_BORROW_READ_ONLY: u32 = 1;
/// Pin ordinary host memory for as long as it is borrowed. Only for kvf_buffer_borrow.
pub const KVF_BORROW_REGISTER: u32 = 2;

/// Says that the library has made its last use of what the caller lent. It runs once, with the `user_data`
/// that was given with it, on whichever thread lets go last: the caller's, in a free, or the library's. It
/// never runs inside a CUDA host function. It may call the library, but must not wait for a transfer or
/// drain a context.
pub type kvf_release_callback = Option<unsafe extern "C" fn(user_data: *mut c_void)>;

/// Options of kvf_buffer_borrow and kvf_cache_borrow.
#[repr(C)]
pub struct kvf_borrow_options {
    pub size: usize,
    /// The KVF_TIER_* that the memory is claimed to be, or 0 to take it for what it is.
    pub tier: u32,
    /// KVF_BORROW_* flags.
    pub flags: u32,
    /// With KVF_BORROW_REGISTER, pin this many bytes a call, for drivers that refuse a huge range. The
    /// default is all at once.
    pub register_piece_bytes: u64,
    /// Runs once the memory is no longer used, or is NULL. It does not run if the borrow fails.
    pub release: kvf_release_callback,
    /// The argument of `release`.
    pub release_user_data: *mut c_void,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_borrow_options {
    const FIRST_SIZE: usize = 40;
}

/// # Safety
/// `options` must be NULL or valid.
pub(super) unsafe fn borrow_options(options: *const kvf_borrow_options) -> Result<BorrowOptions> {
    // SAFETY: the caller vouches for the struct.
    let kvf_borrow_options { tier, flags, register_piece_bytes, release, release_user_data, .. } =
        unsafe { read(options, "options") }?;
    check_flags(flags, KVF_BORROW_READ_ONLY | KVF_BORROW_REGISTER, "options.flags")?;
    let user_data = UserData(release_user_data);
    // SAFETY: the caller gave this function for this argument.
    let release = release.map(|release| -> Release { Box::new(move || unsafe { release(user_data.get()) }) });
    let (read_only, register) = (flags & KVF_BORROW_READ_ONLY != 0, flags & KVF_BORROW_REGISTER != 0);
    Ok(BorrowOptions { tier: optional(tier)?, read_only, register, register_piece_bytes, release })
}

/// A buffer, as kvf_buffer_describe reports it.
#[repr(C)]
pub struct kvf_buffer_info {
    pub size: usize,
    /// A host address, or a device address for device memory.
    pub pointer: *mut c_void,
    /// Its size.
    pub bytes: u64,
    /// A KVF_TIER_*.
    pub tier: u32,
    /// The GPU that holds device memory, or KVF_NO_DEVICE.
    pub device: i32,
    /// 1 if writes are refused, and otherwise 0.
    pub read_only: u32,
    pub reserved: u32,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_buffer_info {
    const FIRST_SIZE: usize = 40;
}

pub(super) fn device_number(device: Option<u32>) -> i32 {
    device.map_or(KVF_NO_DEVICE, |device| device as i32)
}

/// Allocates memory, and stores it in `buffer` for the caller to free with kvf_buffer_free. Host memory
/// comes zeroed, and device memory does not.
///
/// - `context`: needs a GPU for pinned or device memory. The buffer may outlive it.
/// - `bytes`: 1 to KVF_MAX_BYTES.
/// - `tier`: KVF_TIER_SYSTEM, KVF_TIER_PINNED or KVF_TIER_DEVICE.
/// - `options`: NULL for the defaults. KVF_ALLOCATE_SHARED is refused.
///
/// It blocks while the driver allocates or pins. Returns KVF_ERROR_OUT_OF_MEMORY if there is no room, and
/// KVF_ERROR_NO_GPU if the context lacks the GPU that it needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_buffer_allocate(
    context: Option<&kvf_context>,
    bytes: u64,
    tier: u32,
    options: *const kvf_allocate_options,
    buffer: Option<&mut MaybeUninit<*mut kvf_buffer>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (context, (options, shared)) = (&given(context, "context")?.0, allocate_options(options)?);
        require!(!shared, "KVF_ALLOCATE_SHARED is set, but only kvf_cache_allocate makes a shared pool");
        store_new(buffer, "buffer", || context.allocate(bytes, tier.try_into()?, &options).map(kvf_buffer))
    })
}

/// Wraps the caller's memory, after finding out what it really is, and stores a handle in `buffer` for the
/// caller to free with kvf_buffer_free.
///
/// - `context`: needs a GPU to recognise pinned or device memory. The buffer may outlive it.
/// - `pointer`, `bytes`: the memory, which stays the caller's. It must stay valid until the buffer is freed
///   and nothing that was made from it remains: no cache, transfer, graph, export, upload or tensor.
/// - `options`: NULL for the defaults. Its release callback runs once at that moment, on any thread, and not
///   at all if this call fails.
///
/// With KVF_BORROW_REGISTER it blocks while the driver pins the pages. Returns KVF_ERROR_INVALID_ARGUMENT if
/// the range is not mapped, leaves its device allocation, or is not of the tier claimed, and
/// KVF_ERROR_NO_GPU if that tier or the pinning needs a GPU that the context lacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_buffer_borrow(
    context: Option<&kvf_context>,
    pointer: *mut c_void,
    bytes: u64,
    options: *const kvf_borrow_options,
    buffer: Option<&mut MaybeUninit<*mut kvf_buffer>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (context, options) = (&given(context, "context")?.0, borrow_options(options)?);
        store_new(buffer, "buffer", || context.borrow(pointer.cast(), bytes, options).map(kvf_buffer))
    })
}

/// Describes `buffer` in `info`, whose `size` the caller sets. The address there is valid for as long as the
/// buffer is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_buffer_describe(
    buffer: Option<&kvf_buffer>,
    info: *mut kvf_buffer_info,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let buffer = &given(buffer, "buffer")?.0;
        fill(info, "info", || {
            Ok(kvf_buffer_info {
                size: 0,
                pointer: buffer.as_ptr().cast(),
                bytes: buffer.bytes(),
                tier: buffer.tier() as u32,
                device: device_number(buffer.device()),
                read_only: buffer.is_read_only().into(),
                reserved: 0,
            })
        })
    })
}

/// Frees the handle `buffer`, or ignores NULL. The memory lives on while anything else, such as a cache or a
/// transfer, uses it. If nothing does, this call gives it back or runs its release callback, and for device
/// memory or memory that the library pinned, it blocks while the driver waits for every stream.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_buffer_free(buffer: Option<Box<kvf_buffer>>) {
    free(buffer);
}
