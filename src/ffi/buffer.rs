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

#[repr(C)]
pub struct kvf_allocate_options {
    pub size: usize,
    /// A power of two up to 1 GiB. The default is a page on the host, and 256 bytes on the GPU.
    pub alignment: u64,
    /// The NUMA node that host memory must come from, or NULL for the system's choice.
    pub numa_node: *const u32,
    /// KVF_ALLOCATE_* flags.
    pub flags: u32,
    pub reserved: u32,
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
    let kvf_allocate_options { alignment, numa_node, flags, reserved, .. } = unsafe { read(options, "options") }?;
    check_flags(flags, KVF_ALLOCATE_SHARED, "options.flags")?;
    check_reserved(reserved, "options.reserved")?;
    // SAFETY: and for its pointer.
    let numa_node = unsafe { numa_node.as_ref() }.copied();
    let shared = flags & KVF_ALLOCATE_SHARED != 0;
    require!(
        !shared || alignment == 0 && numa_node.is_none(),
        "KVF_ALLOCATE_SHARED is set, but a shared pool takes no alignment and no numa_node"
    );
    Ok((AllocateOptions { alignment, numa_node }, shared))
}

/// Refuse to write the memory.
pub const KVF_BORROW_READ_ONLY: u32 = 1;
/// Pin ordinary host memory for as long as it is borrowed. Only for kvf_buffer_borrow.
pub const KVF_BORROW_REGISTER: u32 = 2;

/// Runs once, after the last use of what the caller lent, and never inside a CUDA host function.
pub type kvf_release_callback = Option<unsafe extern "C" fn(user_data: *mut c_void)>;

#[repr(C)]
pub struct kvf_borrow_options {
    pub size: usize,
    /// The KVF_TIER_* that the memory is claimed to be, or 0 to take it for what it is.
    pub tier: u32,
    /// KVF_BORROW_* flags.
    pub flags: u32,
    /// Register this many bytes a call, for drivers that refuse a huge range. The default is all at once.
    pub register_piece_bytes: u64,
    /// It does not run if the call fails.
    pub release: kvf_release_callback,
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

#[repr(C)]
pub struct kvf_buffer_info {
    pub size: usize,
    /// A host address, or a device address for device memory.
    pub pointer: *mut c_void,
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

/// Allocates system, pinned or device memory. Host memory comes zeroed.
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

/// Borrows the caller's memory, after finding out what it really is. It must stay valid until the
/// buffer, its caches and their transfers are all gone, which is when the release callback runs.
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

#[unsafe(no_mangle)]
pub extern "C" fn kvf_buffer_free(buffer: Option<Box<kvf_buffer>>) {
    free(buffer);
}
