//! Streams and events.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream, CUstream_flags};

use super::driver::{Driver, call};
use super::{Device, Entered};
use crate::error::{Result, require};
use crate::sync::Mutex;

const NOT_READY: c_uint = 600;

/// A CUDA stream that someone else owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    /// The legacy default stream.
    pub const LEGACY: Self = Self(1);
    /// The calling thread's default stream.
    pub const PER_THREAD: Self = Self(2);

    /// Wraps a `CUstream` or `cudaStream_t`. NULL is refused, since its meaning depends on compiler flags.
    ///
    /// # Safety
    /// The stream must belong to the GPU's primary context, and live through every call that it is passed to.
    pub unsafe fn from_raw(stream: *mut c_void) -> Result<Self> {
        require!(
            !stream.is_null(),
            "stream is NULL; for a default stream, pass KVF_STREAM_LEGACY or KVF_STREAM_PER_THREAD"
        );
        Ok(Self(stream as usize))
    }

    pub(super) fn raw(self) -> CUstream {
        self.0 as CUstream
    }
}

/// How a stream's kernels rank against others for a free multiprocessor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// Level with a model's default streams.
    Bulk,
    /// For brief kernels that a copy engine is waiting for.
    Prompt,
    Urgent,
}

/// A stream of ours, which does not synchronize with the legacy stream.
pub(crate) struct OwnedStream {
    device: Arc<Device>,
    stream: Stream,
}

impl OwnedStream {
    pub fn get(&self) -> Stream {
        self.stream
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and the driver lets its pending work finish.
        self.device.clean_up(|driver| _ = unsafe { (driver.stream_destroy)(self.stream.raw()) });
    }
}

/// Idle events, by whether a thread sleeps on them, so that a warm submit creates none.
#[derive(Default)]
pub(super) struct EventPool([Mutex<Vec<usize>>; 2]);

impl EventPool {
    pub fn destroy(&self, driver: &Driver) {
        for event in self.0.iter().flat_map(|idle| std::mem::take(&mut *idle.lock())) {
            // SAFETY: the pool owned it.
            unsafe { (driver.event_destroy)(event as CUevent) };
        }
    }
}

/// A point in a stream.
pub(crate) struct Event {
    device: Arc<Device>,
    event: usize,
    sleeps: bool,
}

impl Event {
    /// Whether the stream has passed it.
    pub fn is_done(&self, gpu: &Entered<'_>) -> Result<bool> {
        // SAFETY: the event lives as long as `self`.
        match unsafe { (gpu.driver().event_query)(self.event as CUevent) } {
            NOT_READY => Ok(false),
            code => self.conclude(gpu.driver(), code).map(|()| true),
        }
    }

    /// A call that failed does not prove that the work has stopped, so wait for it. A ruined context returns at once.
    fn conclude(&self, driver: &Driver, code: c_uint) -> Result<()> {
        // SAFETY: the event lives as long as `self`.
        let outlast = || unsafe { (driver.event_synchronize)(self.event as CUevent) };
        driver.check(code, "waiting for the GPU").inspect_err(|_| _ = outlast())
    }

    pub fn wait(&self, gpu: &Entered<'_>) -> Result<()> {
        // SAFETY: the event lives as long as `self`.
        self.conclude(gpu.driver(), unsafe { (gpu.driver().event_synchronize)(self.event as CUevent) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.device.events.0[usize::from(self.sleeps)].lock().push(self.event);
    }
}

impl Entered<'_> {
    pub fn create_stream(&self, urgency: Urgency) -> Result<OwnedStream> {
        let (mut least, mut greatest, mut stream) = (0, 0, null_mut());
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(self.driver(), "reading priorities", ctx_get_stream_priority_range(&mut least, &mut greatest))
        }?;
        let priority = match urgency {
            Urgency::Bulk => least,
            Urgency::Prompt => least.min(greatest + 1),
            Urgency::Urgent => greatest,
        };
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint;
        // SAFETY: the pointer is to a local.
        unsafe {
            call!(self.driver(), "creating a stream", stream_create_with_priority(&mut stream, flags, priority))
        }?;
        Ok(OwnedStream { device: self.device.clone(), stream: Stream(stream as usize) })
    }

    /// Marks the work now queued on `stream`, for polling or for another stream to wait on.
    pub fn record(&self, stream: Stream) -> Result<Event> {
        self.record_event(stream, false)
    }

    /// The same for a thread that will sleep in [`Event::wait`], leaving its core to others.
    pub fn record_for_sleep(&self, stream: Stream) -> Result<Event> {
        self.record_event(stream, true)
    }

    fn record_event(&self, stream: Stream, sleeps: bool) -> Result<Event> {
        let idle = self.device.events.0[usize::from(sleeps)].lock().pop();
        let mut event = idle.unwrap_or(0) as CUevent;
        if idle.is_none() {
            let blocking = if sleeps { CUevent_flags::CU_EVENT_BLOCKING_SYNC as c_uint } else { 0 };
            let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint | blocking;
            // SAFETY: the pointer is to a local.
            unsafe { call!(self.driver(), "creating an event", event_create(&mut event, flags)) }?;
        }
        let owned = Event { device: self.device.clone(), event: event as usize, sleeps };
        // SAFETY: both handles are live.
        unsafe { call!(self.driver(), "recording an event on the stream", event_record(event, stream.raw())) }?;
        Ok(owned)
    }

    /// Holds later work on `stream` until `event`. The event may be dropped at once.
    pub fn hold(&self, stream: Stream, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(self.driver(), "ordering a stream", stream_wait_event(stream.raw(), event.event as CUevent, 0)) }
    }

    /// Holds later work on `stream` until the work now queued on `first` is done.
    pub fn order_after(&self, stream: Stream, first: Stream) -> Result<()> {
        self.hold(stream, &self.record(first)?)
    }

    /// As with an event, a wait that failed is tried again before its error is reported.
    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: the stream is live.
        let wait = || unsafe { call!(self.driver(), "waiting for a stream", stream_synchronize(stream.raw())) };
        wait().inspect_err(|_| _ = wait())
    }
}
