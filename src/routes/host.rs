//! Jobs in host memory, a tile at a time on each of several threads.

use std::ops::Range;

use crate::error::Result;
use crate::plan::Tiling;
use crate::schedule::task::{Task, WorkQueue, Worker};
use crate::steps::cpu;
use crate::steps::engine::Engine;
use crate::steps::job::Job;

/// Whole blocks keep runs long on both sides, so tiles are as large as this where threads can still share the work
/// evenly (`cpu_permute`).
const TILE_BYTES: u64 = 8 << 20;
const TILES_PER_THREAD: u64 = 4;
/// Done sooner than a worker wakes.
const BRIEF_BYTES: u64 = 256 << 10;
/// A destination this large would not stay in the cache anyway, so its lines need not be read first (`cpu_permute`).
const STREAMING_BYTES: u64 = 8 << 20;

pub(crate) struct CpuTask {
    job: Job,
    tiling: Tiling,
    queue: WorkQueue,
}

impl CpuTask {
    pub fn new(engine: &Engine, job: Job) -> Self {
        let guide = job.selections()[cpu::guide(&job)];
        let share = guide.bytes() / (TILES_PER_THREAD * engine.threads as u64);
        let tiling = Tiling::new(guide, share.clamp(BRIEF_BYTES, TILE_BYTES));
        Self { queue: WorkQueue::of_host(job.direction(), engine.threads), job, tiling }
    }
}

impl Task for CpuTask {
    fn queue(&self) -> WorkQueue {
        self.queue
    }

    fn pieces(&self) -> usize {
        self.tiling.count()
    }

    fn positions(&self, _: usize, pieces: Range<usize>) -> Range<usize> {
        self.tiling.positions(pieces, &self.job.dst.selection)
    }

    fn run(&self, piece: usize, worker: &Worker<'_>) -> Result<()> {
        let stream = self.job.bytes() >= STREAMING_BYTES;
        cpu::run(&self.job.narrow(&self.tiling.tile(piece)), stream, &worker.engine.counters)
    }

    fn is_brief(&self) -> bool {
        self.job.bytes() <= BRIEF_BYTES && self.pieces() == 1
    }
}
