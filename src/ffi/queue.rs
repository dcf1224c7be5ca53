//! Completion queues.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use super::args::{free, given, out_array, store, store_new, timeout};
use super::constants::{KVF_OK, kvf_status};
use super::error::{guard, kvf_error};
use super::transfer::kvf_transfer;
use crate::api::queue::{Completion, CompletionQueue};

/// Collects the ends of any number of transfers and stages, of any contexts, behind one descriptor.
pub struct kvf_queue(CompletionQueue);

/// The end of a transfer or stage that a queue was watching.
#[repr(C)]
pub struct kvf_completion {
    /// The token that kvf_queue_watch was given.
    pub token: u64,
    /// What kvf_transfer_wait or kvf_stage_wait now returns. Call that for the message.
    pub status: kvf_status,
    pub reserved: u32,
}

/// Makes an empty queue, and stores it in `queue` for the caller to free with kvf_queue_free.
///
/// Returns KVF_ERROR_IO if the process has no descriptor to spare.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_queue_create(
    queue: Option<&mut MaybeUninit<*mut kvf_queue>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || store_new(queue, "queue", || CompletionQueue::new().map(kvf_queue)))
}

/// Stores in `fd` the descriptor of `queue`, which is readable for as long as there is a completion to reap.
/// The queue owns it until kvf_queue_free: poll it, but never read, write or close it. It is non-blocking and
/// close-on-exec. With edge-triggered polling, reap until fewer come than there is room for.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_queue_fd(
    queue: Option<&kvf_queue>,
    fd: Option<&mut MaybeUninit<c_int>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || store(fd, "fd", || Ok(given(queue, "queue")?.0.fd()?.as_raw_fd())))
}

/// Has `queue` get one completion when `transfer` ends, however it does, or now if it has. It does not wait.
/// The watch stays if the transfer's handle is freed.
///
/// - `stage`: NULL for the whole transfer, or the number of the one stage to watch.
/// - `token`: any value, which the completion carries. Tokens need not differ.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if there is no such stage, and KVF_ERROR_UNSUPPORTED for a transfer
/// that was captured into a graph. After a failure, no completion comes.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_queue_watch(
    queue: Option<&kvf_queue>,
    transfer: Option<&kvf_transfer>,
    stage: Option<&u32>,
    token: u64,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || given(queue, "queue")?.0.watch(&given(transfer, "transfer")?.0, stage.copied(), token))
}

/// Takes the oldest completions out of `queue`. Each goes to exactly one call.
///
/// - `completions`, `capacity`: the caller's array, with room for at least one.
/// - `timeout_ns`: how many nanoseconds to block while the queue is empty, or KVF_FOREVER. An event loop
///   passes 0.
/// - `count`: receives how many were taken.
///
/// Returns KVF_OK whatever their statuses are, and also with a count of 0 when the time is up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_queue_reap(
    queue: Option<&kvf_queue>,
    completions: *mut kvf_completion,
    capacity: usize,
    timeout_ns: u64,
    count: Option<&mut MaybeUninit<usize>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        store(count, "count", || {
            // SAFETY: the header's rules cover the array.
            let room = unsafe { out_array(completions, capacity, "completions") }?;
            let reaped = given(queue, "queue")?.0.reap(capacity, timeout(timeout_ns))?;
            for (out, &Completion { token, status }) in room.iter_mut().zip(&reaped) {
                out.write(kvf_completion { token, status: status.map_or(KVF_OK, |kind| kind as _), reserved: 0 });
            }
            Ok(reaped.len())
        })
    })
}

/// Frees `queue` and closes its descriptor, or ignores NULL. It does not wait: the transfers that it watches
/// run on, and their completions are dropped.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_queue_free(queue: Option<Box<kvf_queue>>) {
    free(queue);
}
