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

/// Makes an event on the context's GPU.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_event_create(
    context: Option<&kvf_context>,
    event: Option<&mut MaybeUninit<*mut kvf_event>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || store_new(event, "event", || SharedEvent::new(&given(context, "context")?.0).map(kvf_event)))
}

/// The event's descriptor, which lives as long as the event. It is empty for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_event_bytes(event: Option<&kvf_event>, count: Option<&mut MaybeUninit<usize>>) -> *const c_void {
    lend(event.map_or(&[], |event| event.0.bytes()), count).cast()
}

/// Opens the event whose descriptor another process on this machine sent.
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

/// Marks the work now queued on `stream`, replacing any earlier mark.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_event_record(
    event: Option<&kvf_event>,
    stream: *mut c_void,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe { given(event, "event")?.0.record(Stream::from_raw(stream)?) })
}

/// Holds later work on `stream` until the work that the latest record marked is done. The host does
/// not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_event_wait_stream(
    event: Option<&kvf_event>,
    stream: *mut c_void,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe { given(event, "event")?.0.wait_stream(Stream::from_raw(stream)?) })
}

#[unsafe(no_mangle)]
pub extern "C" fn kvf_event_free(event: Option<Box<kvf_event>>) {
    free(event);
}
