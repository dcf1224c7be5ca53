//! Events that cross processes.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::lend;
use crate::Stream;
use crate::ffi::args::{array, free, given, store_new};
use crate::ffi::constants::kvf_status;
use crate::ffi::context::kvf_context;
use crate::ffi::error::{guard, kvf_error};
use crate::remote::SharedEvent;

/// A point in one process's stream that another process's stream can wait for. The process that made
/// it must keep it for as long as others use it.
pub struct kvf_event(SharedEvent);

/// Makes an event on the GPU of `context`, and stores it in `event` for the caller to free with
/// kvf_event_free, once no other process uses it. It does not wait for the GPU.
///
/// Returns KVF_ERROR_NO_GPU if the context has none.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_event_create(
    context: Option<&kvf_context>,
    event: Option<&mut MaybeUninit<*mut kvf_event>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || store_new(event, "event", || SharedEvent::new(&given(context, "context")?.0).map(kvf_event)))
}

/// Returns the descriptor of `event`, for another process's kvf_event_import, and stores its size in `count`
/// unless that is NULL. The event owns the bytes. A NULL event gives NULL and 0.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_event_bytes(event: Option<&kvf_event>, count: Option<&mut MaybeUninit<usize>>) -> *const c_void {
    lend(event.map_or(&[], |event| event.0.bytes()), count).cast()
}

/// Opens, on the GPU of `context`, an event that another process on this machine made and still has. Stores
/// it in `event` for the caller to free with kvf_event_free. It does not wait for the GPU.
///
/// - `bytes`, `count`: what kvf_event_bytes gave there.
///
/// Returns KVF_ERROR_CORRUPT if the bytes were cut or changed, KVF_ERROR_NO_GPU if the context has no GPU,
/// and KVF_ERROR_CUDA if the driver cannot open the event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_event_import(
    context: Option<&kvf_context>,
    bytes: *const c_void,
    count: usize,
    event: Option<&mut MaybeUninit<*mut kvf_event>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (context, bytes) = (&given(context, "context")?.0, array(bytes.cast(), count, "bytes")?);
        store_new(event, "event", || SharedEvent::import(context, bytes).map(kvf_event))
    })
}

/// Makes `event` mark the work now queued on `stream`, replacing any earlier mark. It does not block.
///
/// Returns KVF_ERROR_UNSUPPORTED if the stream is being captured.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_event_record(
    event: Option<&kvf_event>,
    stream: *mut c_void,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe { given(event, "event")?.0.record(Stream::from_raw(stream)?) })
}

/// Holds later work on `stream` until the work that `event` marks is done. That is the latest
/// kvf_event_record that any process has called by now. The host does not block.
///
/// Returns KVF_ERROR_UNSUPPORTED if the stream is being captured.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_event_wait_stream(
    event: Option<&kvf_event>,
    stream: *mut c_void,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe { given(event, "event")?.0.wait_stream(Stream::from_raw(stream)?) })
}

/// Frees `event`, or ignores NULL. It does not block, and waits that are queued still finish. The process
/// that made an event must keep it for as long as others use it.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_event_free(event: Option<Box<kvf_event>>) {
    free(event);
}
