//! Transfers.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;

use super::args::{
    self, Growable, Out, check_flags, free, given, out_array, read, read_each, store, store_new, text, timeout,
};
use super::constants::{KVF_MAX_COPIES, KVF_OK, kvf_status};
use super::context::kvf_context;
use super::copy::{convert, kvf_copy};
use super::error::{guard, kvf_error};
use crate::error::{Result, require, try_vec};
use crate::{Context, Order, Stream, Transfer, TransferOptions};

/// Copies that were submitted together. One that was captured into a graph can only be freed.
pub struct kvf_transfer(pub(super) Transfer);

/// Hold each stage until kvf_stage_ready lets it go.
pub const KVF_TRANSFER_HELD: u32 = 1;
/// Return KVF_ERROR_BUSY where the submit would have to wait for the GPU or for host threads.
pub const KVF_TRANSFER_NONBLOCKING: u32 = 2;

#[repr(C)]
pub struct kvf_transfer_options {
    pub size: usize,
    /// On the context's streams, a higher priority overtakes a lower. Above 0 is urgent.
    pub priority: i32,
    /// KVF_TRANSFER_* flags.
    pub flags: u32,
    /// Names the transfer in errors, logs and NVTX ranges.
    pub label: *const c_char,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_transfer_options {
    const FIRST_SIZE: usize = 24;
}

/// What every call that starts a transfer does with the arguments that they share. A NULL `transfer` means a wait.
///
/// # Safety
/// `stream` and `options` must be NULL or valid.
pub(super) unsafe fn start(
    context: Option<&kvf_context>,
    (order, stream): (u32, *mut c_void),
    options: *const kvf_transfer_options,
    transfer: Out<'_, *mut kvf_transfer>,
    submit: impl FnOnce(&Context, Order, &TransferOptions<'_>) -> Result<Transfer>,
) -> Result<()> {
    // SAFETY: the caller vouches for the struct.
    let kvf_transfer_options { priority, flags, label, .. } = unsafe { read(options, "options") }?;
    check_flags(flags, KVF_TRANSFER_HELD | KVF_TRANSFER_NONBLOCKING, "options.flags")?;
    let (held, nonblocking) = (flags & KVF_TRANSFER_HELD != 0, flags & KVF_TRANSFER_NONBLOCKING != 0);
    // SAFETY: the caller vouches for the label and the stream.
    let (label, order) = unsafe { (text(label, "options.label")?, args::order(order, stream)) };
    let (context, order) = (&given(context, "context")?.0, order.map_err(|error| error.labelled(label))?);
    let options = TransferOptions { priority, held, nonblocking, label };
    if transfer.is_some() {
        return store_new(transfer, "transfer", || submit(context, order, &options).map(kvf_transfer));
    }
    check_wait(context, order, &options).map_err(|error| error.labelled(label))?;
    submit(context, order, &options)?.wait(None)
}

fn check_wait(context: &Context, order: Order, options: &TransferOptions<'_>) -> Result<()> {
    require!(!options.held && !options.nonblocking, "transfer is NULL, which means a wait, so options.flags must be 0");
    let what = "a call that waits, as a NULL transfer asks,";
    order.stream().map_or(Ok(()), |stream| context.engine().enter()?.refuse_capture(stream, what))
}

/// Checks the copies and starts them as one transfer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_transfer_submit(
    context: Option<&kvf_context>,
    copies: *const kvf_copy,
    count: usize,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_transfer_options,
    transfer: Option<&mut MaybeUninit<*mut kvf_transfer>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        require!(count as u64 <= KVF_MAX_COPIES, "there are {count} copies, but the limit is {KVF_MAX_COPIES}");
        let mut converted = try_vec(count, "copies")?;
        for (index, copy) in read_each(copies, count, "copies")?.iter().enumerate() {
            converted.push(convert(copy).map_err(|error| error.within(format_args!("copies[{index}]")))?);
        }
        start(context, (order, stream), options, transfer, |context, order, options| {
            context.submit(&converted, order, options)
        })
    })
}

/// Stores 0 while the transfer is in flight, and 1 once everything has arrived. If it has ended
/// otherwise, returns its error.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_transfer_poll(
    transfer: Option<&kvf_transfer>,
    done: Option<&mut MaybeUninit<c_int>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || store(done, "done", || given(transfer, "transfer")?.0.poll().map(c_int::from)))
}

/// Waits for the end, and fails if any position did not arrive. KVF_ERROR_TIMEOUT is not an end: the
/// memory is still in use.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_transfer_wait(
    transfer: Option<&kvf_transfer>,
    timeout_ns: u64,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || given(transfer, "transfer")?.0.wait(timeout(timeout_ns)))
}

/// Holds later work on `stream` until everything has arrived, and returns the failures known by then.
/// The host waits, for `timeout_ns` at most, until the last GPU step is queued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_transfer_wait_stream(
    transfer: Option<&kvf_transfer>,
    stream: *mut c_void,
    timeout_ns: u64,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        given(transfer, "transfer")?.0.wait_stream(Stream::from_raw(stream)?, timeout(timeout_ns))
    })
}

/// Gives a new non-blocking eventfd that becomes readable when the transfer ends. The caller closes it.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_transfer_event_fd(
    transfer: Option<&kvf_transfer>,
    fd: Option<&mut MaybeUninit<c_int>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || store(fd, "fd", || given(transfer, "transfer")?.0.event_fd().map(IntoRawFd::into_raw_fd)))
}

/// Drops the pieces that have not started. The rest run on, so wait before reusing the memory.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_transfer_cancel(
    transfer: Option<&kvf_transfer>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || given(transfer, "transfer")?.0.cancel())
}

/// After the end, gives a status for each of the `count` destination ids of copy number `copy`: KVF_OK
/// if it arrived or was padding.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_transfer_statuses(
    transfer: Option<&kvf_transfer>,
    copy: usize,
    statuses: *mut kvf_status,
    count: usize,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let found = given(transfer, "transfer")?.0.statuses(copy)?;
        require!(count == found.len(), "count is {count}, but copy {copy} has {} destination ids", found.len());
        for (out, kind) in out_array(statuses, count, "statuses")?.iter_mut().zip(found) {
            out.write(kind.map_or(KVF_OK, |kind| kind as kvf_status));
        }
        Ok(())
    })
}

/// After the end, gives the reason why one position did not arrive, or NULL if it did.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_transfer_reason(
    transfer: Option<&kvf_transfer>,
    copy: usize,
    position: usize,
    reason: Option<&mut MaybeUninit<*mut kvf_error>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        store(reason, "reason", || {
            Ok(given(transfer, "transfer")?
                .0
                .reason(copy, position)?
                .as_ref()
                .map_or(std::ptr::null_mut(), kvf_error::boxed))
        })
    })
}

/// Neither waits nor cancels, except that stages which are still held are cancelled.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_transfer_free(transfer: Option<Box<kvf_transfer>>) {
    free(transfer);
}

/// Lets a held stage go: at once with KVF_ORDER_NONE, or with KVF_ORDER_AFTER_STREAM after the work
/// now queued on `stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_stage_ready(
    transfer: Option<&kvf_transfer>,
    stage: u32,
    order: u32,
    stream: *mut c_void,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let order = args::order(order, stream)?;
        require!(
            !matches!(order, Order::On(_)),
            "order is KVF_ORDER_ON_STREAM, but a held stage runs on the context's streams"
        );
        given(transfer, "transfer")?.0.ready(stage, order.stream())
    })
}

/// As kvf_transfer_wait, for one stage.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_stage_wait(
    transfer: Option<&kvf_transfer>,
    stage: u32,
    timeout_ns: u64,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || given(transfer, "transfer")?.0.wait_stage(stage, timeout(timeout_ns)))
}

/// As kvf_transfer_wait_stream, for one stage.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_stage_wait_stream(
    transfer: Option<&kvf_transfer>,
    stage: u32,
    stream: *mut c_void,
    timeout_ns: u64,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        given(transfer, "transfer")?.0.wait_stage_stream(stage, Stream::from_raw(stream)?, timeout(timeout_ns))
    })
}
