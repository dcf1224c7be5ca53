//! Jobs that the GPU does alone: plain copies, one kernel, or a kernel and a copy engine joined by the ring.

use std::ops::Range;
use std::sync::Arc;

use super::copy_engine;
use super::engine::Engine;
use super::job::{Job, Op, Operand};
use super::kernel::{Launcher, Reach};
use super::lanes::{Feed, Lane, RING_SLOT_BYTES, SHARED_LANES};
use super::packing_gpu;
use super::report::Report;
use crate::cuda::{Entered, Event, Stream, Wait};
use crate::error::{Error, Result, error};
use crate::layout::{Axis, Layout};
use crate::memory::{Scratch, Tier};
use crate::metrics::log::LogLevel;
use crate::numeric::checksum::Sum;
use crate::pipeline::chain::{self, Step};
use crate::pipeline::slots::Slot;
use crate::plan::{DST, Direction, Facts, Route, SRC, Selection, Setting, Tiling, Window};

/// What a worker queues at a time, and so how long an urgent transfer or a cancel can be kept waiting.
const PIECE_BYTES: u64 = 32 << 20;
/// Four 64-bit limbs.
const TOTAL_BYTES: u64 = 32;

/// How the ring keeps the copy engine busy while its kernel runs.
#[derive(Clone, Copy)]
pub(crate) enum Overlap<'a> {
    /// A second stream runs ahead, once these events have passed. The lane's own must be waiting for them already.
    WithinLane(&'a [Event]),
    /// Other threads use the other lane meanwhile. It takes half the driver calls.
    AcrossLanes,
}

pub(crate) struct GpuJob {
    job: Job,
    route: Route,
    facts: Facts,
    tiling: Tiling,
    tiles_per_piece: usize,
    /// How a tile lies in a slot, on the ring route.
    ring_layout: Option<Layout>,
    report: Option<Arc<Report>>,
    /// A scan's totals on the GPU, and their copy in pinned memory.
    totals: Option<[Scratch; 2]>,
}

impl GpuJob {
    /// Makes ready all that the job needs: kernels, tables and reports. It can do without the ring.
    pub fn new(engine: &Engine, gpu: &Entered<'_>, job: Job, route: Route, facts: Facts) -> Result<Self> {
        if route != Route::Plain {
            Launcher::prepare(engine, gpu, &job)?;
        }
        let positions = job.dst.selection.ids.len();
        let report = match facts.setting {
            _ if !job.has_device_ids() => None,
            Setting::Capture => Some(engine.replay_report(gpu)?),
            _ => Some(Arc::new(Report::new(&engine.scratch, gpu, positions as usize)?)),
        };
        let scratch = |tier| engine.scratch.take(gpu, tier, positions * TOTAL_BYTES);
        let totals = match job.op {
            Op::Scan { .. } => Some([scratch(Tier::Device)?, scratch(Tier::Pinned)?]),
            _ => None,
        };
        let host = job.operands()[facts.direction.host_side()];
        let guide = &host.selection;
        let (tile_bytes, tiles_per_piece) = match route {
            Route::Ring => (RING_SLOT_BYTES, (PIECE_BYTES / RING_SLOT_BYTES) as usize),
            _ if facts.direction == Direction::Local => (u64::MAX, 1),
            _ => (PIECE_BYTES, 1),
        };
        let tiling = match host.areas() {
            Some(areas) if route == Route::Ring => host.tiling_of_sheets(tile_bytes / areas.sheet_bytes),
            Some(areas) => Tiling::new(guide, tile_bytes.max(areas.sheet_bytes)),
            None => Tiling::new(guide, tile_bytes),
        };
        let ring_layout = (route == Route::Ring).then(|| tiling.mirrored_layout(guide)).transpose()?;
        Ok(Self { job, route, facts, tiling, tiles_per_piece, ring_layout, report, totals })
    }

    /// Whether `job` has the same layouts and size, and so is best served by the same route.
    pub fn is_like(&self, job: &Job) -> bool {
        let has_same_layouts = self.job.src.layout() == job.src.layout() && self.job.dst.layout() == job.dst.layout();
        let lead = |job: &Job| job.selections().map(|side| side.window.start(Axis::Token) % side.tokens_per_id());
        let has_same_tiles = self.job.window() == job.window() && lead(&self.job) == lead(job);
        let is_packed_alike = (self.job.src.packets, self.job.dst.packets) == (job.src.packets, job.dst.packets);
        has_same_tiles && self.direction() == job.direction() && has_same_layouts && is_packed_alike
    }

    /// Another part of the same copy that [`Self::is_like`] this one, and so needs nothing more made ready.
    pub fn sibling(&self, job: Job) -> Self {
        let (tiling, ring_layout, report) = (self.tiling.clone(), self.ring_layout.clone(), self.report.clone());
        Self { job, tiling, ring_layout, report, totals: None, ..*self }
    }

    pub fn direction(&self) -> Direction {
        self.facts.direction
    }

    /// Whose lanes it takes. A measure sends almost nothing across the link, so it need not wait behind what does.
    pub fn lane_direction(&self) -> Direction {
        if self.job.is_a_measure() { Direction::Local } else { self.direction() }
    }

    pub fn uses_the_ring(&self) -> bool {
        self.route == Route::Ring
    }

    pub fn link_bytes(&self) -> u64 {
        if self.direction() == Direction::Local { 0 } else { self.job.bytes() }
    }

    /// The size of the copy that this is a part of.
    pub fn whole_bytes(&self) -> u64 {
        self.facts.whole_bytes
    }

    pub fn pieces(&self) -> usize {
        self.tiling.count().div_ceil(self.tiles_per_piece)
    }

    /// The destination positions that these pieces write any part of.
    pub fn positions(&self, pieces: Range<usize>) -> Range<usize> {
        self.tiling.positions(self.tiles(pieces), &self.job.dst.selection)
    }

    fn tiles(&self, pieces: Range<usize>) -> Range<usize> {
        pieces.start * self.tiles_per_piece..self.tiling.count().min(pieces.end * self.tiles_per_piece)
    }

    /// Queues pieces on a shared lane, for a thread that will sleep until they are done.
    pub fn queue_shared(&self, engine: &Engine, gpu: &Entered<'_>, pieces: Range<usize>) -> Result<Event> {
        let is_upload = self.direction() == Direction::Up;
        let lanes = match self.route {
            // So that their cap on thread blocks holds.
            Route::Kernel => 1,
            // Changing lanes slows a model's launches (`beside_decode`). Unpacking waits longer for room beside a
            // model, and needs the slots of both rings (`packed_beside`).
            Route::Ring if is_upload && !self.job.has_packed_side() => 1,
            _ => SHARED_LANES,
        };
        let takes_turns = is_upload && self.route != Route::Kernel;
        let mut last_upload = takes_turns.then(|| engine.lanes.last_upload.lock());
        let mut lane = engine.lanes.shared(self.direction(), lanes, Feed::SLEEPING);
        let queue = || {
            let earlier = last_upload.as_mut().and_then(|last| last.take());
            let stream = lane.stream_behind(gpu, earlier.as_slice())?;
            let filler = self.queue_on_lane(engine, gpu, pieces, &mut lane, Overlap::WithinLane(earlier.as_slice()))?;
            if let Some(last) = &mut last_upload {
                **last = Some(gpu.record(filler)?);
            }
            gpu.record_for(Wait::Sleep, stream)
        };
        queue().inspect_err(|_| lane.drain(gpu))
    }

    /// The same for the whole of some small jobs.
    pub fn queue_all_shared(
        engine: &Engine,
        gpu: &Entered<'_>,
        jobs: &[Self],
        way: Direction,
        feed: Feed,
    ) -> Result<Event> {
        let mut lane = engine.lanes.shared(way, SHARED_LANES, feed);
        let stream = lane.stream(gpu)?;
        let queue =
            |job: &Self| job.queue_on_lane(engine, gpu, 0..job.pieces(), &mut lane, Overlap::AcrossLanes).map(drop);
        let queued = jobs.iter().try_for_each(queue);
        queued.and_then(|()| gpu.record_for(feed.wait, stream)).inspect_err(|_| lane.drain(gpu))
    }

    /// Queues pieces so that they end on the lane's stream. It gives the stream that has the first step of each.
    pub fn queue_on_lane(
        &self,
        engine: &Engine,
        gpu: &Entered<'_>,
        pieces: Range<usize>,
        lane: &mut Lane,
        overlap: Overlap<'_>,
    ) -> Result<Stream> {
        let stream = lane.stream(gpu)?;
        let Some(layout) = &self.ring_layout else {
            return self.queue_on_stream(engine, gpu, pieces, stream).map(|()| stream);
        };
        let ring = match lane.ring(gpu) {
            Ok(ring) => ring,
            Err(cause) => {
                engine.log(LogLevel::Warning, format_args!("a kernel takes the place of the ring: {cause}"));
                return self.queue_on_stream(engine, gpu, pieces, stream).map(|()| stream);
            }
        };
        let feeder = match overlap {
            // The two steps of a copy's only tile have nothing to overlap with.
            _ if self.tiling.count() == 1 && self.facts.bytes == self.facts.whole_bytes => stream,
            Overlap::WithinLane(gates) => {
                gates.iter().try_for_each(|gate| gpu.hold(ring.feeder.get(), gate))?;
                ring.feeder.get()
            }
            Overlap::AcrossLanes => stream,
        };
        let (host, launcher) = (self.direction().host_side(), Launcher::local(engine, gpu));
        let queue_side = |side: usize, tile: &Window, slot: &Slot, stream: Stream| {
            let part = self.job.narrow(tile);
            match (part.has_packed_side(), side == host) {
                (true, true) => copy_engine::queue(engine, gpu, &packing_gpu::carry(&part, slot)?, &self.facts, stream),
                (true, false) => packing_gpu::queue(&launcher, &part, Some(slot), stream),
                (false, is_carried) => {
                    let staged = Operand::in_slot(self.tiling.staged(layout, tile), slot, 0);
                    let job = &part.through(staged, host)[side];
                    match is_carried {
                        true => copy_engine::queue(engine, gpu, job, &self.facts, stream),
                        false => launcher.queue(job, stream),
                    }
                }
            }
        };
        let mut fill = |tile: &mut Window, slot: &mut Slot| queue_side(SRC, tile, slot, feeder);
        let mut empty = |tile: &mut Window, slot: &mut Slot| queue_side(DST, tile, slot, stream);
        let tiles = self.tiles(pieces).map(|tile| Ok(self.tiling.tile(tile)));
        let steps = &mut [Step::Stream(feeder, &mut fill), Step::Stream(stream, &mut empty)];
        chain::start(Some(gpu), &mut ring.slots, tiles, steps).map(|()| feeder)
    }

    /// Queues pieces on one stream, without the ring.
    pub fn queue_on_stream(
        &self,
        engine: &Engine,
        gpu: &Entered<'_>,
        pieces: Range<usize>,
        stream: Stream,
    ) -> Result<()> {
        let launcher = Launcher {
            reach: Reach::of(&self.facts),
            report: self.report.as_deref().map(Report::place),
            totals: self.totals.as_ref().map_or(0, |[on_gpu, _]| on_gpu.address()),
            ..Launcher::local(engine, gpu)
        };
        let queue = |job: &Job| match self.route {
            Route::Plain => copy_engine::queue(engine, gpu, job, &self.facts, stream),
            _ if job.has_packed_side() => packing_gpu::queue(&launcher, job, None, stream),
            _ => launcher.queue(job, stream),
        };
        if let Some([on_gpu, on_host]) = &self.totals {
            let bytes = self.job.dst.selection.ids.len() * TOTAL_BYTES;
            // SAFETY: both buffers were sized for these bytes, and the job outlives its work.
            return unsafe {
                gpu.memset(on_gpu.address(), 0, bytes, stream)?;
                queue(&self.job)?;
                gpu.copy(on_host.address(), on_gpu.address(), bytes, stream)
            };
        }
        if pieces.len() == self.pieces() {
            return queue(&self.job);
        }
        self.tiles(pieces).try_for_each(|tile| queue(&self.job.narrow(&self.tiling.tile(tile))))
    }

    /// Once these pieces are done: hands a scan's totals over, and gives the positions whose ids were out of range.
    pub fn collect(&self, pieces: Range<usize>) -> impl Iterator<Item = (usize, Error)> {
        if let (Op::Scan { totals, .. }, Some([_, on_host])) = (&self.job.op, &self.totals) {
            let mut totals = totals.lock();
            // SAFETY: the buffer has a total for each position, and the GPU is done with it.
            let found = unsafe { std::slice::from_raw_parts_mut(on_host.address() as *mut [u64; 4], totals.len()) };
            for (total, limbs) in totals.iter_mut().zip(found) {
                let limbs = std::mem::take(limbs).into_iter().rev();
                *total += Sum::from_raw(limbs.fold(0u128, |sum, limb| (sum << 32).wrapping_add(limb.into())));
            }
        }
        let flagged = self
            .report
            .iter()
            .flat_map(move |report| self.positions(pieces.clone()).filter(|&position| report.is_set(position)));
        flagged.map(|position| (position, self.id_error()))
    }

    fn id_error(&self) -> Error {
        let [src, dst] = self.job.selections().map(|side| Selection::id_limit(&side.layout, side.slots) - 1);
        error!(
            InvalidArgument,
            "an id on the GPU is out of range; the source takes 0 to {src}, the destination 0 to {dst}, and -1 is padding"
        )
    }
}
