//! The context's streams.
//!
//! A shared lane takes pieces from workers, and never waits for a caller's stream. An ordered lane takes work that is
//! queued at once, behind the events that it must follow. It is lent only to work that would have to wait for those
//! events anyway, so that a stalled stream holds up nobody else.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::job::LARGEST_CARRIED_SHEET;
use crate::cuda::{Device, Entered, Event, OwnedStream, Stream, Urgency, Wait};
use crate::error::{Result, error};
use crate::memory::Tier;
use crate::pipeline::slots::{SlotPool, Window};
use crate::plan::Direction;
use crate::sync::{Mutex, MutexGuard};

/// Large enough that the cost of passing a slot between streams vanishes (`offload`).
pub(super) const RING_SLOT_BYTES: u64 = 16 << 20;
const _: () = assert!(LARGEST_CARRIED_SHEET <= RING_SLOT_BYTES);
/// One is filled while another is emptied. The third keeps the copy engine busy while the ring's kernel waits for a
/// model's to make room (`by_layer_beside`).
const RING_SLOTS: usize = 3;
/// Workers take turns on these, one piece each. A copy engine stays with a stream that never runs dry, so with one
/// lane a long plain transfer would shut out every other copy, the caller's too.
pub(crate) const SHARED_LANES: usize = 2;
/// A copy engine loses some microseconds at each change of lane, which a loader's small tiles cannot hide. So a lane
/// takes this many of them in a row, about a millisecond's worth (`load_tmpfs`).
const LOADER_TILES_PER_TURN: usize = 32;
/// Ordered lanes of one kind past this many have no ring, which bounds the GPU memory that stalled streams can take.
const ORDERED_RINGS: usize = 4;
/// Past this many, work shares a lane with what waits for a later event of the same streams.
const PLENTY_OF_LANES: usize = 8;
/// A lane is held for some microseconds, and a thread that sleeps on it takes far longer to wake (`pageable`).
const LANE_SPIN: Duration = Duration::from_micros(300);

/// How a thread puts its tiles on the shared lanes, and waits for them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Feed {
    tiles_per_turn: usize,
    pub wait: Wait,
}

impl Feed {
    pub const SLEEPING: Self = Self { tiles_per_turn: 1, wait: Wait::Sleep };
    /// For a thread whose waits are shorter than a sleep (`pageable`).
    pub const SPINNING: Self = Self { tiles_per_turn: 1, wait: Wait::Spin };
    /// For the many threads that read a checkpoint.
    pub const LOADER: Self = Self { tiles_per_turn: LOADER_TILES_PER_TURN, wait: Wait::Nap };
}

/// Slots in GPU memory, and the stream that fills them while the lane's own empties them.
pub(super) struct Ring {
    pub feeder: OwnedStream,
    pub slots: Window,
}

/// A stream, and a ring. Each is made on first use.
pub(crate) struct Lane {
    urgency: Urgency,
    stream: Option<OwnedStream>,
    ring: Option<Ring>,
    /// Where its ring comes from, if it may have one.
    ring_pool: Option<Arc<SlotPool>>,
    /// Events of callers' streams that it waits for, and that are not yet seen done.
    gates: Vec<Event>,
    /// The number of a long transfer that was queued here, and the event behind its latest part.
    long_transfer: Option<(u64, Event)>,
}

impl Lane {
    fn new(urgency: Urgency, ring_pool: Option<Arc<SlotPool>>) -> Self {
        Self { urgency, stream: None, ring: None, ring_pool, gates: Vec::new(), long_transfer: None }
    }

    pub fn stream(&mut self, gpu: &Entered<'_>) -> Result<Stream> {
        match &self.stream {
            Some(stream) => Ok(stream.get()),
            None => Ok(self.stream.insert(gpu.create_stream(self.urgency)?).get()),
        }
    }

    /// The stream, made to wait for `gates`.
    pub fn stream_behind(&mut self, gpu: &Entered<'_>, gates: &[Event]) -> Result<Stream> {
        let stream = self.stream(gpu)?;
        gates.iter().try_for_each(|gate| gpu.hold(stream, gate))?;
        Ok(stream)
    }

    pub(super) fn ring(&mut self, gpu: &Entered<'_>) -> Result<&mut Ring> {
        let ring = match (self.ring.take(), &self.ring_pool) {
            (Some(ring), _) => ring,
            (None, Some(pool)) => {
                let slots = pool.try_take(RING_SLOT_BYTES, RING_SLOTS)?;
                Ring { feeder: gpu.create_stream(self.urgency)?, slots }
            }
            (None, None) => return Err(error!(Busy, "all {ORDERED_RINGS} rings are waiting for other streams")),
        };
        Ok(self.ring.insert(ring))
    }

    /// After a failure, waits for what was queued before it, so that the transfer's end means what it says.
    pub fn drain(&self, gpu: &Entered<'_>) {
        for stream in self.ring.iter().map(|ring| &ring.feeder).chain(&self.stream) {
            _ = gpu.synchronize(stream.get());
        }
    }

    /// Keeps other transfers off this lane until `event`, where there are lanes to spare.
    pub fn mark_long(&mut self, transfer: u64, event: &Event) {
        self.long_transfer = Some((transfer, event.clone()));
    }

    /// Whether it waits for nothing but what work behind `gates` must wait for too.
    fn is_clear_for(&mut self, gpu: &Entered<'_>, gates: &[Event]) -> bool {
        let is_ours = |theirs: &Event| gates.iter().any(|gate| gate.implies(theirs));
        self.gates.retain(|theirs| is_ours(theirs) || theirs.is_done(gpu) == Ok(false));
        self.gates.iter().all(is_ours)
    }

    /// Whether all that it waits for is on the streams of `gates`.
    fn follows_the_streams_of(&self, gates: &[Event]) -> bool {
        self.gates.iter().all(|theirs| gates.iter().any(|gate| gate.origin.stream == theirs.origin.stream))
    }

    fn add_gates(&mut self, gates: &[Event]) {
        for gate in gates {
            self.gates.retain(|theirs| !gate.implies(theirs));
            if !self.gates.iter().any(|theirs| theirs.implies(gate)) {
                self.gates.push(gate.clone());
            }
        }
    }

    fn is_idle(&mut self, gpu: &Entered<'_>) -> bool {
        self.long_transfer.take_if(|(_, event)| event.is_done(gpu) != Ok(false));
        self.long_transfer.is_none()
    }
}

/// The ordered lanes of one direction and urgency. A place is empty while its lane is lent.
type Shelf = Mutex<Vec<Option<Box<Lane>>>>;

/// An ordered lane that one thread queues work on. No lock is held, since a full stream can stall that thread.
pub(crate) struct LentLane<'a> {
    lane: Option<Box<Lane>>,
    shelf: &'a Shelf,
    place: usize,
}

const LENT: &str = "a lane is lent until the loan is dropped";

impl Deref for LentLane<'_> {
    type Target = Lane;

    fn deref(&self) -> &Lane {
        self.lane.as_ref().expect(LENT)
    }
}

impl DerefMut for LentLane<'_> {
    fn deref_mut(&mut self) -> &mut Lane {
        self.lane.as_mut().expect(LENT)
    }
}

impl Drop for LentLane<'_> {
    fn drop(&mut self) {
        self.shelf.lock()[self.place] = self.lane.take();
    }
}

/// What an ordered lane is wanted for.
pub(crate) struct LaneRequest<'a> {
    pub way: Direction,
    pub is_urgent: bool,
    /// The number of a transfer that may have work on a lane already.
    pub transfer: Option<u64>,
    pub wants_ring: bool,
    pub gates: &'a [Event],
}

/// By direction.
pub(crate) struct Lanes {
    shared: [[Mutex<Lane>; SHARED_LANES]; 4],
    shared_tiles: [AtomicUsize; 4],
    /// The event behind the copies of the latest piece that a worker sent up the link, which the next piece waits for.
    /// Two uploads at once are no faster, and slow the launches of a model's kernels (`beside_decode`). Its lock is
    /// taken before a lane's.
    pub(super) last_upload: Mutex<Option<Event>>,
    /// Ordinary, then urgent.
    ordered: [[Shelf; 2]; 4],
    ring_pool: Arc<SlotPool>,
}

fn urgency(way: Direction, is_urgent: bool) -> Urgency {
    match way {
        _ if is_urgent => Urgency::Urgent,
        Direction::Local => Urgency::Bulk,
        _ => Urgency::Prompt,
    }
}

/// The place of the first lane that is wanted, and is clear for `gates`.
fn find_clear(
    gpu: &Entered<'_>,
    lanes: &mut [Option<Box<Lane>>],
    gates: &[Event],
    is_wanted: impl Fn(&mut Lane) -> bool,
) -> Option<usize> {
    lanes.iter_mut().position(|lane| lane.as_mut().is_some_and(|lane| is_wanted(lane) && lane.is_clear_for(gpu, gates)))
}

impl Lanes {
    pub(super) fn new(device: Option<Arc<Device>>) -> Self {
        // The number of lanes with a ring bounds it already.
        let ring_pool = SlotPool::new(device, Tier::Device, u64::MAX / 2);
        let lane = |way| Mutex::new(Lane::new(urgency(way, false), Some(ring_pool.clone())));
        let shared = Direction::ALL.map(|way| std::array::from_fn(|_| lane(way)));
        let (shared_tiles, last_upload, ordered) = Default::default();
        Self { shared, shared_tiles, last_upload, ordered, ring_pool }
    }

    /// The next in turn among the first `lanes` shared lanes of a direction.
    pub fn shared(&self, way: Direction, lanes: usize, feed: Feed) -> MutexGuard<'_, Lane> {
        let turn = self.shared_tiles[way as usize].fetch_add(1, Relaxed) / feed.tiles_per_turn;
        let lane = &self.shared[way as usize][turn % lanes];
        let began = Instant::now();
        while began.elapsed() < LANE_SPIN {
            if let Some(lane) = lane.try_lock() {
                return lane;
            }
            std::hint::spin_loop();
        }
        lane.lock()
    }

    /// Lends a lane that is clear for the request's gates: the transfer's own, or an idle one, or a new one. Once every
    /// ring is made, a busy lane comes before a new one. The caller must make its streams wait for the gates.
    pub fn ordered(&self, gpu: &Entered<'_>, request: &LaneRequest<'_>) -> LentLane<'_> {
        let shelf = &self.ordered[request.way as usize][usize::from(request.is_urgent)];
        let mut lanes = shelf.lock();
        let (gates, has_every_ring) = (request.gates, lanes.len() >= ORDERED_RINGS);
        let is_own = |lane: &mut Lane| lane.long_transfer.as_ref().map(|(owner, _)| *owner) == request.transfer;
        let is_equipped = |lane: &Lane| !request.wants_ring || lane.ring_pool.is_some();
        let shares_streams =
            |lane: &Option<Box<Lane>>| lane.as_ref().is_some_and(|lane| lane.follows_the_streams_of(gates));
        let found = (request.transfer.and_then(|_| find_clear(gpu, &mut lanes, gates, is_own)))
            .or_else(|| find_clear(gpu, &mut lanes, gates, |lane| is_equipped(lane) && lane.is_idle(gpu)))
            .or_else(|| find_clear(gpu, &mut lanes, gates, |lane| has_every_ring && is_equipped(lane)))
            .or_else(|| find_clear(gpu, &mut lanes, gates, |_| has_every_ring))
            .or_else(|| lanes.iter().position(shares_streams).filter(|_| lanes.len() >= PLENTY_OF_LANES));
        let place = found.unwrap_or_else(|| {
            let ring_pool = (!has_every_ring).then(|| self.ring_pool.clone());
            lanes.push(Some(Box::new(Lane::new(urgency(request.way, request.is_urgent), ring_pool))));
            lanes.len() - 1
        });
        let mut lane = LentLane { lane: lanes[place].take(), shelf, place };
        drop(lanes);
        lane.add_gates(gates);
        lane
    }
}
