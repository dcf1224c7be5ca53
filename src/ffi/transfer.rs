//! Transfers.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;

use smallvec::SmallVec;

use super::args::{
    self, Growable, Out, check_flags, fill, free, given, out_array, read, read_each, store, store_new, text, timeout,
};
use super::constants::{KVF_MAX_COPIES, KVF_OK, kvf_status};
use super::context::kvf_context;
use super::copy::{convert, kvf_copy};
use super::error::{guard, kvf_error};
use crate::error::{Result, require, try_grow};
use crate::{Context, Order, Stream, Transfer, TransferOptions};

/// Copies that were submitted together. One that was captured into a graph can only be freed.
pub struct kvf_transfer(pub(super) Transfer);

/// Hold each stage until kvf_stage_ready lets it go. Not with KVF_ORDER_ON_STREAM.
pub const KVF_TRANSFER_HELD: u32 = 1;
/// Return KVF_ERROR_BUSY where the submit would have to wait for the GPU or for host threads.
pub const KVF_TRANSFER_NONBLOCKING: u32 = 2;

/// Options of every call that starts a transfer.
#[repr(C)]
pub struct kvf_transfer_options {
    pub size: usize,
    /// On the context's streams, a higher priority overtakes a lower. Above 0 is urgent.
    pub priority: i32,
    /// KVF_TRANSFER_* flags. They must be 0 where the call waits, as a NULL `transfer` asks.
    pub flags: u32,
    /// Names the transfer in errors, logs and NVTX ranges, or is NULL.
    pub label: *const c_char,
    /// A transfer of any context to start after, or NULL. If that does not arrive whole, this one is cancelled.
    /// Its handle may be freed once the call returns. Not with KVF_ORDER_ON_STREAM.
    pub after: *const kvf_transfer,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_transfer_options {
    const FIRST_SIZE: usize = 24;
}

/// What a transfer came to, as kvf_transfer_describe reports it.
#[repr(C)]
pub struct kvf_transfer_info {
    pub size: usize,
    /// The payload that arrived, as the destinations hold it.
    pub arrived_bytes: u64,
    /// Nanoseconds from the submit until its first piece started or was queued on the GPU, or until its end if
    /// none did.
    pub queued_ns: u64,
    /// Nanoseconds from then until its end was seen.
    pub running_ns: u64,
}

// SAFETY: it starts with its size, and holds only numbers.
unsafe impl Growable for kvf_transfer_info {
    const FIRST_SIZE: usize = 32;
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
    let kvf_transfer_options { priority, flags, label, after, .. } = unsafe { read(options, "options") }?;
    check_flags(flags, KVF_TRANSFER_HELD | KVF_TRANSFER_NONBLOCKING, "options.flags")?;
    let (held, nonblocking) = (flags & KVF_TRANSFER_HELD != 0, flags & KVF_TRANSFER_NONBLOCKING != 0);
    // SAFETY: the caller vouches for the label and the stream.
    let (label, order) = unsafe { (text(label, "options.label")?, args::order(order, stream)) };
    let (context, order) = (&given(context, "context")?.0, order.map_err(|error| error.labelled(label))?);
    // SAFETY: the caller vouches for the handle.
    let after = unsafe { after.as_ref() }.map(|earlier| &earlier.0);
    let options = TransferOptions { priority, held, nonblocking, label, after };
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

/// Checks copies between caches, and starts them as one transfer, which keeps the caches alive until it
/// ends.
///
/// - `context`: whose GPU, threads and staging do the work.
/// - `copies`, `count`: KVF_MAX_COPIES at most. No copy may write what the transfer reads or writes
///   elsewhere. Ids on the device must stay valid until the end, or while a graph replays it; all else is
///   copied.
/// - `order`, `stream`: KVF_ORDER_NONE and NULL to start at once, KVF_ORDER_AFTER_STREAM to follow the work
///   now queued on the stream, or KVF_ORDER_ON_STREAM to run on it, like a kernel.
/// - `options`: NULL for the defaults.
/// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
///   blocks until the end, and returns what kvf_transfer_wait would.
///
/// Unless `transfer` is NULL, it waits only where a route needs host threads, as for system memory, files
/// and remote caches: for their work under KVF_ORDER_ON_STREAM, and for the GPU if the ids are on the
/// device. But it may do a small host copy itself, and it compiles a kernel or uploads a cache's addresses
/// at their first use.
///
/// KVF_OK then means that the transfer has started, and only a wait or a poll says whether it arrived.
/// Returns KVF_ERROR_INVALID_ARGUMENT for a bad id, unequal shapes or dtypes, or a race;
/// KVF_ERROR_UNSUPPORTED for memory on another GPU, or a route that cannot serve or cannot be captured; and
/// KVF_ERROR_BUSY where KVF_TRANSFER_NONBLOCKING forbids a wait.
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
        let mut converted = SmallVec::<[_; 1]>::new();
        try_grow(&mut converted, count, "copies")?;
        read_each(copies, count, "copies", |index, copy| {
            converted.push(convert(&copy).map_err(|error| error.within(format_args!("copies[{index}]")))?);
            Ok(())
        })?;
        start(context, (order, stream), options, transfer, |context, order, options| {
            context.submit(&converted, order, options)
        })
    })
}

/// Asks whether `transfer` has ended, without blocking. Stores 0 in `done` while it is in flight, and 1 once
/// everything has arrived.
///
/// If it has ended otherwise, returns its error as kvf_transfer_wait does, and leaves `done` alone. Returns
/// KVF_ERROR_UNSUPPORTED for a transfer that was captured into a graph.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_transfer_poll(
    transfer: Option<&kvf_transfer>,
    done: Option<&mut MaybeUninit<c_int>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || store(done, "done", || given(transfer, "transfer")?.0.poll().map(c_int::from)))
}

/// Blocks until `transfer` ends, for `timeout_ns` nanoseconds at most, or KVF_FOREVER. Once it has ended, it
/// touches the caller's memory no more, and every wait gives the same result.
///
/// Returns KVF_OK if everything arrived, or else the status of the first position that did not, such as
/// KVF_ERROR_NOT_FOUND or KVF_ERROR_CORRUPT from a file. It is KVF_ERROR_CANCELLED only if nothing else
/// failed. kvf_transfer_statuses tells the positions apart.
///
/// KVF_ERROR_TIMEOUT is not an end: the memory is still in use. Returns KVF_ERROR_UNSUPPORTED for a transfer
/// that was captured into a graph.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_transfer_wait(
    transfer: Option<&kvf_transfer>,
    timeout_ns: u64,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || given(transfer, "transfer")?.0.wait(timeout(timeout_ns)))
}

/// Holds later work on `stream` until `transfer` has arrived. The host does not wait for GPU work. It blocks
/// only until host threads have done their part and held stages are let go, for `timeout_ns` nanoseconds at
/// most, or KVF_FOREVER.
///
/// Returns the failures known by then, so only kvf_transfer_wait says that nothing failed. After
/// KVF_ERROR_TIMEOUT the stream is not held. Returns KVF_ERROR_UNSUPPORTED if the stream is being captured
/// or the transfer was, and KVF_ERROR_NO_GPU if its context has no GPU.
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

/// Stores in `fd` a new eventfd that becomes readable when `transfer` ends, however it does;
/// kvf_transfer_poll then says how. It is non-blocking and close-on-exec, and the caller closes it. The call
/// does not block.
///
/// Each call uses two descriptors: the caller's, and a duplicate that the library closes when the transfer
/// ends, or at once if it has. Closing `fd` or freeing the transfer does not close the duplicate sooner. A
/// kvf_queue takes one descriptor for any number of transfers.
///
/// Returns KVF_ERROR_IO if the process has no two descriptors to spare, and KVF_ERROR_UNSUPPORTED for a
/// transfer that was captured into a graph.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_transfer_event_fd(
    transfer: Option<&kvf_transfer>,
    fd: Option<&mut MaybeUninit<c_int>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || store(fd, "fd", || given(transfer, "transfer")?.0.event_fd().map(IntoRawFd::into_raw_fd)))
}

/// Drops the pieces of `transfer` that have not started, whose positions fail with KVF_ERROR_CANCELLED. It
/// does not block, and the rest run on, so wait before reusing the memory. After the end it does nothing.
///
/// Returns KVF_ERROR_UNSUPPORTED for a transfer that was captured into a graph.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_transfer_cancel(
    transfer: Option<&kvf_transfer>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || given(transfer, "transfer")?.0.cancel())
}

/// Says which positions of `transfer` arrived, once it has ended. It does not block.
///
/// - `copy`: the index of a copy in the submit, or 0 for a fill or a batch.
/// - `statuses`, `count`: the caller's array, with exactly one entry for each destination id of that copy,
///   or pair of the batch. Each gets KVF_OK if it arrived or was padding, or else its failure.
///
/// Returns KVF_OK whatever the entries say, KVF_ERROR_BUSY if the transfer has not ended, and
/// KVF_ERROR_UNSUPPORTED if it was captured into a graph.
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

/// Says why one position of `transfer` did not arrive, once it has ended. It does not block.
///
/// - `copy`: the index of a copy in the submit, or 0 for a fill or a batch.
/// - `position`: an index into the destination ids of that copy, or the pairs of the batch.
/// - `reason`: receives NULL if the position arrived, or else an error for the caller to free with
///   kvf_error_free.
///
/// Returns KVF_OK in either case, KVF_ERROR_BUSY if the transfer has not ended, and KVF_ERROR_UNSUPPORTED if
/// it was captured into a graph.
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

/// Says in `info`, whose `size` the caller sets, what `transfer` moved and how long it took, once it has ended.
/// It does not block.
///
/// Returns KVF_OK however the transfer ended, KVF_ERROR_BUSY if it has not, and KVF_ERROR_UNSUPPORTED if it
/// was captured into a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_transfer_describe(
    transfer: Option<&kvf_transfer>,
    info: *mut kvf_transfer_info,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    let describe = || {
        let found = given(transfer, "transfer")?.0.info()?;
        let (queued_ns, running_ns) = (found.queued.as_nanos() as u64, found.running.as_nanos() as u64);
        Ok(kvf_transfer_info { size: 0, arrived_bytes: found.arrived_bytes, queued_ns, running_ns })
    };
    // SAFETY: the header's rules cover the struct.
    guard(error, || unsafe { fill(info, "info", describe) })
}

/// Frees the handle `transfer`, or ignores NULL. It neither waits nor cancels, except that stages which are
/// still held are cancelled. The rest runs on and uses its memory, which kvf_context_drain can wait out.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_transfer_free(transfer: Option<Box<kvf_transfer>>) {
    free(transfer);
}

/// Lets one stage of a `transfer` go that was submitted with KVF_TRANSFER_HELD. It does not wait for the
/// GPU.
///
/// - `stage`: the number that some of its copies carry.
/// - `order`, `stream`: KVF_ORDER_NONE and NULL to go at once, or KVF_ORDER_AFTER_STREAM to follow the work
///   now queued on the stream.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if there is no such stage or it is not held, KVF_ERROR_UNSUPPORTED if
/// the stream is being captured, and the stage's failure if a cancel or a fault has stopped the transfer.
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

/// Blocks until the copies of `transfer` that carry the number `stage` have ended, for `timeout_ns`
/// nanoseconds at most, or KVF_FOREVER. A held stage does not end before it is let go or cancelled.
///
/// Returns KVF_OK if they all arrived, or else their first failure. After KVF_ERROR_TIMEOUT their memory is
/// still in use. Returns KVF_ERROR_INVALID_ARGUMENT if there is no such stage, and KVF_ERROR_UNSUPPORTED for
/// a transfer that was captured into a graph.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_stage_wait(
    transfer: Option<&kvf_transfer>,
    stage: u32,
    timeout_ns: u64,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || given(transfer, "transfer")?.0.wait_stage(stage, timeout(timeout_ns)))
}

/// Holds later work on `stream` until the copies of `transfer` that carry the number `stage` have arrived.
/// The host does not wait for GPU work. It blocks only until that stage is let go and host threads have done
/// their part of it, for `timeout_ns` nanoseconds at most, or KVF_FOREVER.
///
/// Returns the stage's failures known by then, so only kvf_transfer_wait says that nothing failed. After
/// KVF_ERROR_TIMEOUT the stream is not held. Returns KVF_ERROR_INVALID_ARGUMENT if there is no such stage,
/// KVF_ERROR_UNSUPPORTED if the stream is being captured or the transfer was, and KVF_ERROR_NO_GPU if its
/// context has no GPU.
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
