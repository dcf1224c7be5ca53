//! The context's streams, each with its slot of the ring.
//!
//! A slot is only ever used on its own lane's stream, so stream order alone makes reusing it safe, and two lanes are
//! enough for one's kernel to overlap the other's copy.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering};

use once_cell::sync::OnceCell;
use parking_lot::{Mutex, MutexGuard};

use super::Engine;
use super::gpu::GpuTask;
use crate::cuda::{DeviceMemory, Entered, Event, OwnedStream, Stream, Urgency};
use crate::error::Result;
use crate::plan::{Direction, Route};

/// Large enough that a copy's fixed cost vanishes, and small enough to stay in the L2 cache (`offload`).
pub(super) const SLOT_BYTES: u64 = 8 << 20;
const SHARED_LANES: usize = 3;
const TRACKS: usize = 4;
/// With this many marks pending, more work waits for the workers, lest the driver's queue fill and block a submit.
const CROWD: isize = 64;

#[derive(Default)]
pub(super) struct Lane {
    stream: OnceCell<OwnedStream>,
    slot: OnceCell<DeviceMemory>,
}

impl Lane {
    fn open(&self, gpu: &Entered<'_>, urgency: Urgency) -> Result<Stream> {
        Ok(self.stream.get_or_try_init(|| gpu.create_stream(urgency))?.get())
    }

    fn slot(&self, gpu: &Entered<'_>) -> Result<u64> {
        Ok(self.slot.get_or_try_init(|| gpu.allocate(SLOT_BYTES).map_err(|error| error.within("the ring")))?.address())
    }
}

/// Two lanes for work that is queued at once. It may wait there for a caller's stream, so a track serves one caller's
/// stream at a time where it can.
#[derive(Default)]
struct Track {
    lanes: [Lane; 2],
    serving: Option<Stream>,
    last: Option<Arc<Event>>,
}

/// Where a thread queues work.
pub(super) struct Placing<'a> {
    pub way: Direction,
    pub urgent: bool,
    /// Whether the work goes on `after` itself.
    pub on_callers: bool,
    pub after: Option<Stream>,
    pub gates: &'a [Arc<Event>],
}

/// By direction.
#[derive(Default)]
pub(super) struct Lanes {
    /// For workers. These never wait for a caller's stream.
    shared: [[Mutex<Lane>; SHARED_LANES]; 4],
    /// Ordinary, then urgent.
    tracks: [[[Mutex<Track>; TRACKS]; 2]; 4],
    turn: AtomicUsize,
    marks: AtomicIsize,
}

fn urgency(way: Direction, urgent: bool) -> Urgency {
    match way {
        _ if urgent => Urgency::Urgent,
        Direction::Local => Urgency::Bulk,
        _ => Urgency::Prompt,
    }
}

/// After a failure, waits for what was queued before it, so that the transfer's end means what it says.
fn drain_on_error<T>(gpu: &Entered<'_>, streams: &[Stream], queued: Result<T>) -> Result<T> {
    queued.inspect_err(|_| streams.iter().for_each(|&stream| _ = gpu.synchronize(stream)))
}

impl Lanes {
    pub fn marks_changed(&self, by: isize) {
        self.marks.fetch_add(by, Ordering::Relaxed);
    }

    pub fn is_crowded(&self) -> bool {
        self.marks.load(Ordering::Relaxed) >= CROWD
    }

    /// Queues pieces for a thread that will sleep until they are done.
    pub fn queue_shared(
        &self,
        engine: &Engine,
        gpu: &Entered<'_>,
        task: &GpuTask,
        pieces: Range<usize>,
    ) -> Result<Event> {
        let way = task.direction();
        // Kernels that cross the link take turns on one lane, so that their cap on thread blocks holds.
        let alone = task.route() == Route::Kernel && way != Direction::Local;
        let turn = if alone { 0 } else { self.turn.fetch_add(1, Ordering::Relaxed) % SHARED_LANES };
        let lane = self.shared[way as usize][turn].lock();
        let stream = lane.open(gpu, urgency(way, false))?;
        let queued = match task.route() {
            Route::Ring => task.queue_ring(engine, gpu, pieces, &[(stream, lane.slot(gpu)?)]),
            _ => task.queue_direct(engine, gpu, pieces, stream),
        };
        drain_on_error(gpu, &[stream], queued.and_then(|()| gpu.record_for_sleep(stream)))
    }

    /// Queues work without waiting for anything, and gives the event behind it.
    pub fn queue_tracked<'a>(
        &self,
        engine: &Engine,
        gpu: &Entered<'_>,
        placing: &Placing<'_>,
        work: impl Iterator<Item = (&'a GpuTask, Range<usize>)> + Clone,
    ) -> Result<Arc<Event>> {
        let callers = placing.after.filter(|_| placing.on_callers);
        let rings = work.clone().any(|(task, _)| task.route() == Route::Ring);
        let mut track = (rings || callers.is_none()).then(|| self.track(gpu, placing));
        let (mut streams, mut ring) = (Vec::from_iter(callers), Vec::new());
        for lane in track.iter().flat_map(|track| &track.lanes[..if rings { 2 } else { 1 }]) {
            let stream = lane.open(gpu, urgency(placing.way, placing.urgent))?;
            streams.push(stream);
            if rings {
                ring.push((stream, lane.slot(gpu)?));
            }
        }
        let (home, others) = (streams[0], &streams[1..]);
        let queue = || {
            placing.gates.iter().try_for_each(|gate| gpu.hold(home, gate))?;
            others.iter().try_for_each(|&lane| gpu.order_after(lane, home))?;
            for (task, pieces) in work {
                match task.route() {
                    Route::Ring => task.queue_ring(engine, gpu, pieces, &ring)?,
                    _ => task.queue_direct(engine, gpu, pieces, home)?,
                }
            }
            others.iter().try_for_each(|&lane| gpu.order_after(home, lane))?;
            gpu.record(home).map(Arc::new)
        };
        let event = drain_on_error(gpu, &streams, queue())?;
        if let Some(track) = &mut track {
            (track.serving, track.last) = (placing.after, Some(event.clone()));
        }
        Ok(event)
    }

    /// The first track that serves the same stream or is idle, or else any. One that is locked is passed over, since
    /// its holder may be stuck in a driver queue that a large transfer has filled.
    fn track(&self, gpu: &Entered<'_>, placing: &Placing<'_>) -> MutexGuard<'_, Track> {
        let tracks = &self.tracks[placing.way as usize][usize::from(placing.urgent)];
        let idle = |track: &Track| track.last.as_ref().is_none_or(|last| last.is_done(gpu) != Ok(false));
        let suitable =
            tracks.iter().filter_map(Mutex::try_lock).find(|track| track.serving == placing.after || idle(track));
        suitable.unwrap_or_else(|| tracks[self.turn.fetch_add(1, Ordering::Relaxed) % TRACKS].lock())
    }
}
