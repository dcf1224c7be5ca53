//! Jobs between pageable and device memory. Each thread passes tiles through pinned slots, filling or emptying one
//! while the GPU works on the other.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Engine, Job, Operand, Pending, Queue, Task, Worker, cpu};
use crate::error::Result;
use crate::layout::Layout;
use crate::memory::Slot;
use crate::plan::{Direction, SRC, Tiling};

/// Each tile costs several driver calls, which threads cannot make at once, so tiles are large (`pageable`).
const SLOT_BYTES: u64 = 8 << 20;
/// A small job is cut finer, down to this, so that every thread has a share.
const LEAST_SLOT_BYTES: u64 = 2 << 20;
const MOST_TILES_PER_PIECE: u64 = 4;

pub(super) struct StagedTask {
    job: Job,
    way: Direction,
    tiling: Tiling,
    layout: Layout,
    tiles_per_piece: usize,
    queue: Queue,
}

/// A tile whose GPU step is queued. Fields drop in this order, so the slot outlives that step.
struct InFlight {
    pending: Pending,
    /// The host step that follows, on the way down.
    unpack: Option<Job>,
    slot: Slot,
}

impl InFlight {
    fn finish(self) -> Result<Slot> {
        self.pending.wait()?;
        self.unpack.map_or(Ok(()), |job| cpu::run(&job, true))?;
        Ok(self.slot)
    }
}

impl StagedTask {
    pub fn new(engine: &Engine, job: Job) -> Result<Self> {
        let way = job.direction();
        let (guide, threads) = (job.selections()[way.host_side()], engine.threads as u64);
        let share = (guide.bytes() / threads).clamp(LEAST_SLOT_BYTES, SLOT_BYTES);
        let tiling = Tiling::new(guide, share.min(engine.staging.budget() / 4));
        let layout = tiling.staging_layout(guide)?;
        let tiles_per_piece = (tiling.count() as u64 / (4 * threads)).clamp(1, MOST_TILES_PER_PIECE) as usize;
        Ok(Self { job, way, tiling, layout, tiles_per_piece, queue: engine.host_queue(way) })
    }

    fn tiles(&self, pieces: Range<usize>) -> Range<usize> {
        pieces.start * self.tiles_per_piece..self.tiling.count().min(pieces.end * self.tiles_per_piece)
    }

    /// Runs every tile on this thread.
    pub fn run_all(&self, engine: &Engine) -> Result<()> {
        let slot = engine.staging.take(self.layout.buffer_bytes(), || false)?;
        self.pass(engine, 0..self.tiling.count(), vec![slot])
    }

    fn pass(&self, engine: &Engine, tiles: Range<usize>, mut idle: Vec<Slot>) -> Result<()> {
        let mut flying = VecDeque::<InFlight>::new();
        for tile in tiles {
            if idle.is_empty() {
                idle.extend(flying.pop_front().map(InFlight::finish).transpose()?);
            }
            let slot = idle.pop().expect("a slot is idle or in flight");
            let window = self.tiling.tile(tile);
            let staging = Operand::within(self.tiling.staged(&self.layout, &window), slot.buffer(), 0);
            let [first, second] = self.job.narrow(&window).through(staging, self.way.host_side());
            flying.push_back(if self.way.host_side() == SRC {
                // Ordinary stores, since the copy engine can read the slot from the cache (`pageable`).
                cpu::run(&first, false)?;
                InFlight { pending: engine.start(second)?, unpack: None, slot }
            } else {
                InFlight { pending: engine.start(first)?, unpack: Some(second), slot }
            });
        }
        flying.into_iter().try_for_each(|tile| tile.finish().map(drop))
    }
}

impl Task for StagedTask {
    fn queue(&self) -> Queue {
        self.queue
    }

    fn pieces(&self) -> usize {
        self.tiling.count().div_ceil(self.tiles_per_piece)
    }

    fn positions(&self, pieces: Range<usize>) -> Range<usize> {
        self.tiling.positions(self.tiles(pieces), &self.job.dst.selection)
    }

    fn run(&self, piece: usize, worker: &Worker<'_>) -> Result<()> {
        let (tiles, bytes) = (self.tiles(piece..piece + 1), self.layout.buffer_bytes());
        let mut slots = vec![worker.slot(bytes)?];
        if tiles.len() > 1 {
            slots.extend(worker.spare_slot(bytes)?);
        }
        self.pass(worker.engine(), tiles, slots)
    }
}
