//! Streams and events.

use std::ffi::{c_uint, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream, CUstream_flags};

use super::driver::{Driver, call};
use super::{Device, Entered};
use crate::error::{Result, require};
use crate::sync::Mutex;

const NOT_READY: c_uint = 600;
/// Short beside the millisecond that a tile waits for its turn on a busy link (`load_tmpfs`).
const NAP: Duration = Duration::from_micros(100);

/// How a thread waits for an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// On its core.
    Spin,
    /// Until the driver wakes it, which costs the stream an interrupt, and a thread of the driver's some work.
    Sleep,
    /// By asking between short sleeps, which is cheaper where events come by the ten thousand a second.
    Nap,
}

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

/// A driver's event, which the clones of an [`Event`] share.
struct Handle {
    event: usize,
    sleeps: bool,
    /// Spares the driver a question whose answer is known.
    seen_done: AtomicBool,
}

/// Idle events, by whether a thread sleeps on them, so that a warm submit creates and allocates none.
#[derive(Default)]
pub(super) struct EventPool([Mutex<Vec<Arc<Handle>>>; 2]);

impl EventPool {
    pub fn destroy(&self, driver: &Driver) {
        for handle in self.0.iter().flat_map(|idle| std::mem::take(&mut *idle.lock())) {
            // SAFETY: the pool owned it.
            unsafe { (driver.event_destroy)(handle.event as CUevent) };
        }
    }
}

/// Where and when an event was recorded. The events of one stream pass in the order of their origins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Origin {
    /// The stream's handle, and the thread where that handle names a stream for each thread.
    pub stream: (usize, u64),
    pub serial: u64,
}

impl Origin {
    fn now(stream: Stream) -> Self {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
        thread_local! {
            // Unlike a thread's id, it is never used again.
            static THREAD: u64 = NEXT_SERIAL.fetch_add(1, Relaxed);
        }
        let thread = if stream == Stream::PER_THREAD { THREAD.with(|thread| *thread) } else { 0 };
        Self { stream: (stream.0, thread), serial: NEXT_SERIAL.fetch_add(1, Relaxed) }
    }
}

/// A point in a stream.
#[derive(Clone)]
pub(crate) struct Event {
    device: Arc<Device>,
    handle: ManuallyDrop<Arc<Handle>>,
    wait: Wait,
    pub origin: Origin,
}

impl Event {
    fn raw(&self) -> CUevent {
        self.handle.event as CUevent
    }

    /// Whether the stream has passed it.
    pub fn is_done(&self, gpu: &Entered<'_>) -> Result<bool> {
        if self.was_seen_done() {
            return Ok(true);
        }
        // SAFETY: the event lives as long as `self`.
        match unsafe { (gpu.driver().event_query)(self.raw()) } {
            NOT_READY => Ok(false),
            code => self.conclude(gpu.driver(), code).map(|()| true),
        }
    }

    pub fn was_seen_done(&self) -> bool {
        self.handle.seen_done.load(Acquire)
    }

    /// Whether the passing of this event proves that of `other`.
    pub fn implies(&self, other: &Self) -> bool {
        self.origin.stream == other.origin.stream && self.origin.serial >= other.origin.serial
    }

    pub fn is_on(&self, stream: Stream) -> bool {
        self.origin.stream == (stream.0, 0)
    }

    /// A call that failed does not prove that the work has stopped, so wait for it. A ruined context returns at once.
    fn conclude(&self, driver: &Driver, code: c_uint) -> Result<()> {
        // SAFETY: the event lives as long as `self`.
        let outlast = || unsafe { (driver.event_synchronize)(self.raw()) };
        driver.check(code, "waiting for the GPU").inspect_err(|_| _ = outlast())?;
        self.handle.seen_done.store(true, Release);
        Ok(())
    }

    /// Waits until the stream has passed it. Without `gpu`, it enters the context by itself.
    pub fn wait(&self, gpu: Option<&Entered<'_>>) -> Result<()> {
        match gpu {
            _ if self.was_seen_done() => Ok(()),
            Some(gpu) if self.wait == Wait::Nap => {
                while !self.is_done(gpu)? {
                    std::thread::sleep(NAP);
                }
                Ok(())
            }
            // SAFETY: the event lives as long as `self`.
            Some(gpu) => self.conclude(gpu.driver(), unsafe { (gpu.driver().event_synchronize)(self.raw()) }),
            None => self.wait(Some(&self.device.enter_to_wait()?)),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // The lock makes sure that exactly one clone finds itself the last.
        let mut idle = self.device.events.0[usize::from(self.handle.sleeps)].lock();
        // SAFETY: the field is not used again.
        let handle = unsafe { ManuallyDrop::take(&mut self.handle) };
        if Arc::strong_count(&handle) == 1 {
            idle.push(handle);
        }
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
        self.record_for(Wait::Spin, stream)
    }

    /// The same for a thread that will wait in [`Event::wait`].
    pub fn record_for(&self, wait: Wait, stream: Stream) -> Result<Event> {
        let sleeps = wait == Wait::Sleep;
        let idle = self.device.events.0[usize::from(sleeps)].lock().pop();
        let handle = ManuallyDrop::new(idle.map_or_else(|| self.create_event(sleeps), Ok)?);
        handle.seen_done.store(false, Relaxed);
        let event = Event { device: self.device.clone(), handle, wait, origin: Origin::now(stream) };
        let what = "recording an event on the stream";
        // SAFETY: both handles are live.
        unsafe { call!(self.driver_to_queue(), what, event_record(event.raw(), stream.raw())) }?;
        Ok(event)
    }

    fn create_event(&self, sleeps: bool) -> Result<Arc<Handle>> {
        let blocking = if sleeps { CUevent_flags::CU_EVENT_BLOCKING_SYNC as c_uint } else { 0 };
        let (flags, mut event) = (CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint | blocking, null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver(), "creating an event", event_create(&mut event, flags)) }?;
        Ok(Arc::new(Handle { event: event as usize, sleeps, seen_done: AtomicBool::new(false) }))
    }

    /// Holds later work on `stream` until `event`. The event may be dropped at once.
    pub fn hold(&self, stream: Stream, event: &Event) -> Result<()> {
        if event.was_seen_done() {
            return Ok(());
        }
        // SAFETY: both handles are live.
        unsafe { call!(self.driver_to_queue(), "ordering a stream", stream_wait_event(stream.raw(), event.raw(), 0)) }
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
