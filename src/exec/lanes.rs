//! The context's streams, and the ring that joins a kernel to a copy engine.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use once_cell::unsync::OnceCell;

use super::Engine;
use super::gpu::GpuTask;
use crate::cuda::{DeviceMemory, Entered, Event, OwnedStream, Stream, Urgency};
use crate::error::Result;
use crate::plan::{Direction, Route};
use crate::sync::{Mutex, MutexGuard};

/// Large enough that the cost of passing a slot between streams vanishes (`offload`).
pub(super) const SLOT_BYTES: u64 = 16 << 20;
/// One is filled while the other is emptied.
const SLOTS: usize = 2;
/// Workers take turns on these, one piece each. A copy engine stays with a stream that never runs dry, so with one
/// lane a long transfer would shut out every other copy, the caller's too.
pub(super) const SHARED_LANES: usize = 2;
/// A lane is held for some microseconds, and a thread that sleeps on it takes far longer to wake (`pageable`).
const LANE_SPIN: Duration = Duration::from_micros(300);
const TRACKS: usize = 4;
/// Past this many pending copies, more work waits for the workers, lest the driver's queue fill and block a submit.
const CROWD: isize = 128;

/// A stream, and for the ring a second one that runs ahead of it. Each part is made on first use.
#[derive(Default)]
struct Lane {
    stream: OnceCell<OwnedStream>,
    feeder: OnceCell<OwnedStream>,
    slots: [Slot; SLOTS],
    turn: usize,
}

#[derive(Default)]
struct Slot {
    memory: OnceCell<DeviceMemory>,
    emptied: Option<Event>,
}

/// A lane's ring. One stream fills slots and the other empties them, so copies follow each other without a gap.
pub(super) struct Ring<'a> {
    lane: &'a mut Lane,
    /// The one that fills, then the one that empties.
    streams: [Stream; 2],
}

impl Lane {
    fn stream(&self, gpu: &Entered<'_>, urgency: Urgency) -> Result<Stream> {
        Ok(self.stream.get_or_try_init(|| gpu.create_stream(urgency))?.get())
    }

    fn ring(&mut self, gpu: &Entered<'_>, urgency: Urgency) -> Result<Ring<'_>> {
        for slot in &self.slots {
            slot.memory.get_or_try_init(|| gpu.allocate(SLOT_BYTES).map_err(|error| error.within("the ring")))?;
        }
        let streams = [self.feeder.get_or_try_init(|| gpu.create_stream(urgency))?.get(), self.stream(gpu, urgency)?];
        Ok(Ring { lane: self, streams })
    }
}

impl Ring<'_> {
    /// Passes one tile through the next slot. `queue` gets step 0 to fill it and step 1 to empty it, each with its
    /// stream and the slot's address.
    pub fn pass(&mut self, gpu: &Entered<'_>, mut queue: impl FnMut(usize, Stream, u64) -> Result<()>) -> Result<()> {
        self.lane.turn = (self.lane.turn + 1) % SLOTS;
        let (slot, [fills, empties]) = (&mut self.lane.slots[self.lane.turn], self.streams);
        let address = slot.memory.get().map_or(0, DeviceMemory::address);
        slot.emptied.iter().try_for_each(|event| gpu.hold(fills, event))?;
        queue(0, fills, address)?;
        gpu.order_after(empties, fills)?;
        queue(1, empties, address)?;
        slot.emptied = Some(gpu.record(empties)?);
        Ok(())
    }
}

/// A lane for work that is queued at once. It may wait there for a caller's stream, so a track serves one caller's
/// stream at a time where it can.
#[derive(Default)]
struct Track {
    lane: Lane,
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
    shared_turns: [AtomicUsize; 4],
    /// Ordinary, then urgent.
    tracks: [[[Mutex<Track>; TRACKS]; 2]; 4],
    turn: AtomicUsize,
    /// Copies that are queued and not yet seen done.
    pending: AtomicIsize,
}

fn urgency(way: Direction, urgent: bool) -> Urgency {
    match way {
        _ if urgent => Urgency::Urgent,
        Direction::Local => Urgency::Bulk,
        _ => Urgency::Prompt,
    }
}

fn lock_keenly(lane: &Mutex<Lane>) -> MutexGuard<'_, Lane> {
    let began = Instant::now();
    while began.elapsed() < LANE_SPIN {
        if let Some(lane) = lane.try_lock() {
            return lane;
        }
        std::hint::spin_loop();
    }
    lane.lock()
}

/// After a failure, waits for what was queued before it, so that the transfer's end means what it says.
fn drain_on_error<T>(gpu: &Entered<'_>, streams: &[Stream], queued: Result<T>) -> Result<T> {
    queued.inspect_err(|_| streams.iter().for_each(|&stream| _ = gpu.synchronize(stream)))
}

impl Lanes {
    pub fn pending_changed(&self, by: isize) {
        self.pending.fetch_add(by, Ordering::Relaxed);
    }

    pub fn is_idle(&self) -> bool {
        self.pending.load(Ordering::Relaxed) == 0
    }

    pub fn has_room_for(&self, copies: usize) -> bool {
        self.pending.load(Ordering::Relaxed) + copies as isize <= CROWD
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
        // Kernels that cross the link stay on one lane, so that their cap on thread blocks holds.
        let lanes = if task.route() == Route::Kernel { 1 } else { SHARED_LANES };
        let turn = self.shared_turns[way as usize].fetch_add(1, Ordering::Relaxed) % lanes;
        let (mut lane, urgency) = (lock_keenly(&self.shared[way as usize][turn]), urgency(way, false));
        let stream = lane.stream(gpu, urgency)?;
        let (streams, queued) = if task.route() == Route::Ring {
            let mut ring = lane.ring(gpu, urgency)?;
            (ring.streams, task.queue_ring(engine, gpu, pieces, &mut ring))
        } else {
            ([stream; 2], task.queue_direct(engine, gpu, pieces, stream))
        };

        drain_on_error(gpu, &streams, queued.and_then(|()| gpu.record_for_sleep(stream)))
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
        let urgency = urgency(placing.way, placing.urgent);
        let home = match (callers, &track) {
            (Some(stream), _) => stream,
            (None, track) => {
                track.as_ref().expect("work without a caller's stream has a track").lane.stream(gpu, urgency)?
            }
        };
        let mut ring = track.as_mut().filter(|_| rings).map(|track| track.lane.ring(gpu, urgency)).transpose()?;
        let [first, last] = ring.as_ref().map_or([home; 2], |ring| ring.streams);
        let follow = |stream, leader| if stream == leader { Ok(()) } else { gpu.order_after(stream, leader) };
        let queue = || {
            placing.gates.iter().try_for_each(|gate| gpu.hold(home, gate))?;
            if callers.is_some() || !placing.gates.is_empty() {
                follow(first, home)?;
            }
            for (task, pieces) in work {
                match ring.as_mut().filter(|_| task.route() == Route::Ring) {
                    Some(ring) => task.queue_ring(engine, gpu, pieces, ring)?,
                    None => task.queue_direct(engine, gpu, pieces, home)?,
                }
            }
            follow(home, last)?;
            gpu.record(home).map(Arc::new)
        };
        let event = drain_on_error(gpu, &[first, last, home], queue())?;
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
