//! Jobs that the GPU does alone: plain copies, one kernel, or a kernel and a copy engine joined by the ring.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use super::lanes::{Ring, SLOT_BYTES};
use super::launch::{Launcher, Reach};
use super::{Engine, Job, Memory, Op, Operand, Queue, Task, Worker, plain};
use crate::cuda::{Entered, Stream};
use crate::error::{Error, Result, error};
use crate::layout::Layout;
use crate::memory::{Scratch, Tier};
use crate::numeric::checksum::Sum;

use crate::plan::{Direction, Facts, Route, Selection, Setting, Tiling};

/// What a worker queues at a time, and so how long an urgent transfer or a cancel can be kept waiting.
const PIECE_BYTES: u64 = 32 << 20;

/// One flag for each destination position, in pinned memory, which a kernel sets on an id out of range.
pub(super) struct Report {
    flags: Scratch,
    count: usize,
}

impl Report {
    pub fn new(engine: &Engine, gpu: &Entered<'_>, count: usize) -> Result<Self> {
        let report = Self { flags: engine.scratch.take(gpu, Tier::Pinned, count as u64)?, count };
        report.flags().iter().for_each(|flag| flag.store(0, Ordering::Relaxed));
        Ok(report)
    }

    fn flags(&self) -> &[AtomicU8] {
        // SAFETY: the scratch buffer is host memory of at least `count` bytes, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.flags.address() as *const AtomicU8, self.count) }
    }

    /// The positions that are flagged, clearing each.
    pub fn take(&self) -> impl Iterator<Item = usize> {
        let flagged = |flag: &AtomicU8| flag.load(Ordering::Relaxed) != 0 && flag.swap(0, Ordering::Relaxed) != 0;
        self.flags().iter().enumerate().filter(move |(_, flag)| flagged(flag)).map(|(position, _)| position)
    }
}

pub(crate) struct GpuTask {
    job: Job,
    route: Route,
    facts: Facts,
    queue: Queue,
    tiling: Tiling,
    tiles_per_piece: usize,
    /// How a tile lies in a slot of the ring.
    ring_layout: Option<Layout>,
    report: Option<Arc<Report>>,
    /// A scan's totals on the GPU, and their copy in pinned memory.
    totals: Option<[Scratch; 2]>,
}

/// Four 64-bit limbs.
const TOTAL_BYTES: u64 = 32;

impl GpuTask {
    /// Makes ready all that the job needs but the ring: kernels, tables and reports.
    pub(super) fn new(engine: &Engine, gpu: &Entered<'_>, job: Job, route: Route, facts: Facts) -> Result<Self> {
        let guide = job.selections()[facts.direction.host_side()];
        let (tile_bytes, tiles_per_piece) = match route {
            Route::Ring => (SLOT_BYTES, (PIECE_BYTES / SLOT_BYTES) as usize),
            _ if facts.direction == Direction::Local => (u64::MAX, 1),
            _ => (PIECE_BYTES, 1),
        };
        let tiling = Tiling::new(guide, tile_bytes);
        let ring_layout = (route == Route::Ring).then(|| tiling.staging_layout(guide)).transpose()?;
        if route != Route::Plain {
            Launcher::prepare(engine, gpu, &job)?;
        }
        let positions = job.dst.selection.ids.len();
        let report = match facts.setting {
            _ if !job.has_device_ids() => None,
            Setting::Capture => Some(engine.replay_report(gpu)?),
            _ => Some(Arc::new(Report::new(engine, gpu, positions as usize)?)),
        };
        let scratch = |tier| engine.scratch.take(gpu, tier, positions * TOTAL_BYTES);
        let totals = if matches!(job.op, Op::Scan { .. }) {
            Some([scratch(Tier::Device)?, scratch(Tier::Pinned)?])
        } else {
            None
        };
        Ok(Self {
            job,
            route,
            facts,
            queue: engine.gpu_queue(facts.direction),
            tiling,
            tiles_per_piece,
            ring_layout,
            report,
            totals,
        })
    }

    pub(super) fn route(&self) -> Route {
        self.route
    }

    pub(super) fn direction(&self) -> Direction {
        self.facts.direction
    }

    pub(super) fn piece_count(&self) -> usize {
        self.tiling.count().div_ceil(self.tiles_per_piece)
    }

    fn tiles(&self, pieces: Range<usize>) -> Range<usize> {
        pieces.start * self.tiles_per_piece..self.tiling.count().min(pieces.end * self.tiles_per_piece)
    }

    /// Queues pieces of the plain or the kernel route.
    pub(super) fn queue_direct(
        &self,
        engine: &Engine,
        gpu: &Entered<'_>,
        pieces: Range<usize>,
        stream: Stream,
    ) -> Result<()> {
        let reach = match self.facts.direction {
            Direction::Local => Reach::Local,
            way => Reach::Link { way, brief: self.facts.is_small() },
        };
        let report = self.report.as_ref().map(|report| (report.flags.device_address(), report.count));
        let totals = self.totals.as_ref().map_or(0, |[on_gpu, _]| on_gpu.address());
        let launcher = Launcher { engine, gpu, stream, reach, report, totals };
        let queue = |job: &Job| {
            if self.route == Route::Plain {
                plain::queue(engine, gpu, job, stream, self.facts.setting != Setting::Capture)
            } else {
                launcher.launch(job)
            }
        };
        if let Some([on_gpu, on_host]) = &self.totals {
            let bytes = self.job.dst.selection.ids.len() * TOTAL_BYTES;
            // SAFETY: both buffers were sized for these bytes, and the task outlives its work.
            return unsafe {
                gpu.memset(on_gpu.address(), 0, bytes, stream)?;
                queue(&self.job)?;
                gpu.copy(on_host.address(), on_gpu.address(), bytes, stream)
            };
        }
        if pieces.len() == self.piece_count() {
            return queue(&self.job);
        }
        self.tiles(pieces).try_for_each(|tile| queue(&self.job.narrow(&self.tiling.tile(tile))))
    }

    /// Queues pieces of the ring route.
    pub(super) fn queue_ring(
        &self,
        engine: &Engine,
        gpu: &Entered<'_>,
        pieces: Range<usize>,
        ring: &mut Ring<'_>,
    ) -> Result<()> {
        let layout = self.ring_layout.as_ref().ok_or_else(|| error!(Internal, "route {} has no ring", self.route))?;
        let host = self.facts.direction.host_side();
        self.tiles(pieces).map(|tile| self.tiling.tile(tile)).try_for_each(|window| {
            ring.pass(gpu, |step, stream, address| {
                let slot = Memory::Flat { address, device_address: Some(address), tier: Tier::Device };
                let steps =
                    self.job.narrow(&window).through(Operand::new(self.tiling.staged(layout, &window), slot), host);
                if step == host {
                    return plain::queue(engine, gpu, &steps[step], stream, true);
                }
                Launcher { engine, gpu, stream, reach: Reach::Local, report: None, totals: 0 }.launch(&steps[step])
            })
        })
    }

    /// Once the work is done: hands a scan's totals over, and gives the positions whose ids were out of range.
    pub(super) fn collect(&self) -> impl Iterator<Item = (usize, Error)> {
        if let (Op::Scan { totals, .. }, Some([_, on_host])) = (&self.job.op, &self.totals) {
            let mut totals = totals.lock();
            // SAFETY: the buffer has a total for each position, and the GPU is done with it.
            let found = unsafe { std::slice::from_raw_parts_mut(on_host.address() as *mut [u64; 4], totals.len()) };
            for (total, limbs) in totals.iter_mut().zip(found) {
                let sum = std::mem::take(limbs)
                    .into_iter()
                    .rev()
                    .fold(0u128, |sum, limb| (sum << 32).wrapping_add(limb.into()));
                *total += Sum::from_raw(sum);
            }
        }
        self.report.iter().flat_map(|report| report.take()).map(|position| {
            let [src, dst] = self.job.selections().map(|side| Selection::id_limit(&side.layout, side.slots) - 1);
            let error = error!(InvalidArgument, "an id on the GPU is out of range; the source takes 0 to {src}, the destination 0 to {dst}, and -1 is padding");
            (position, error)
        })
    }
}

impl Task for GpuTask {
    fn queue(&self) -> Queue {
        self.queue
    }

    fn pieces(&self) -> usize {
        self.piece_count()
    }

    fn positions(&self, pieces: Range<usize>) -> Range<usize> {
        self.tiling.positions(self.tiles(pieces), &self.job.dst.selection)
    }

    fn run(&self, piece: usize, worker: &Worker<'_>) -> Result<()> {
        let engine = worker.engine();
        let gpu = engine.enter()?;
        let event = Arc::new(engine.lanes.queue_shared(engine, &gpu, self, piece..piece + 1)?);
        worker.queued.set(Some(event));
        Ok(())
    }

    fn as_gpu(&self) -> Option<&GpuTask> {
        Some(self)
    }
}
