//! Jobs in host memory, a tile at a time on each of several threads.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::{Engine, Job, Op, Operand, Queue, Task, Worker, streaming};
use crate::error::Result;
use crate::numeric::cast::convert;
use crate::numeric::checksum::Sum;
use crate::plan::{DST, Direction, Nesting, Runs, SRC, Tiling};

/// Whole blocks keep runs long on both sides, so tiles are as large as this where threads can still share the work
/// evenly (`cpu_permute`).
const TILE_BYTES: u64 = 8 << 20;
const TILES_PER_THREAD: u64 = 4;
/// Done sooner than a worker wakes.
const BRIEF_BYTES: u64 = 256 << 10;
/// A destination this large would not stay in the cache anyway, so its lines need not be read first (`cpu_permute`).
const STREAMING_BYTES: u64 = 8 << 20;
/// A scan's sums that a thread gathers before it takes the lock of their totals.
const MOST_SUMS: usize = 1024;

pub(super) struct CpuTask {
    job: Job,
    tiling: Tiling,
    queue: Queue,
}

impl CpuTask {
    pub fn new(engine: &Engine, job: Job) -> Self {
        let guide = job.selections()[guide(&job)];
        let share = guide.bytes() / (TILES_PER_THREAD * engine.threads as u64);
        let tiling = Tiling::new(guide, share.clamp(BRIEF_BYTES, TILE_BYTES));
        Self { job, tiling, queue: engine.host_queue(Direction::Host) }
    }
}

impl Task for CpuTask {
    fn queue(&self) -> Queue {
        self.queue
    }

    fn pieces(&self) -> usize {
        self.tiling.count()
    }

    fn positions(&self, pieces: Range<usize>) -> Range<usize> {
        self.tiling.positions(pieces, &self.job.dst.selection)
    }

    fn run(&self, piece: usize, _: &Worker<'_>) -> Result<()> {
        run(&self.job.narrow(&self.tiling.tile(piece)), self.job.bytes() >= STREAMING_BYTES)
    }

    fn is_brief(&self) -> bool {
        self.job.bytes() <= BRIEF_BYTES && self.pieces() == 1
    }
}

/// The side whose address order is followed. The prefetcher needs orderly reads more than stores need order.
fn guide(job: &Job) -> usize {
    if matches!(job.op, Op::Fill(_)) { DST } else { SRC }
}

/// Runs a job on this thread. `stream` writes past the cache where the runs allow it.
pub(super) fn run(job: &Job, stream: bool) -> Result<()> {
    let mut sums = Vec::new();
    for nest in job.nests(Nesting::Following(guide(job)))? {
        nest.walk(job.selections(), job.operands().map(Operand::bases), |runs| {
            // SAFETY: the job was checked against its caches, which it holds, and no other access races with it.
            unsafe { apply(job, runs, stream, &mut sums) };
            if sums.len() == MOST_SUMS {
                hand_over(job, &mut sums);
            }
            Ok(())
        })?;
    }
    if stream {
        streaming::fence();
    }
    hand_over(job, &mut sums);
    Ok(())
}

fn hand_over(job: &Job, sums: &mut Vec<(usize, Sum)>) {
    if let Op::Scan { totals, .. } = &job.op {
        let mut totals = totals.lock();
        sums.drain(..).for_each(|(position, sum)| totals[position] += sum);
    }
}

/// # Safety
/// The runs must be valid on each side that is not virtual, and nothing else may write them or read the destination.
unsafe fn apply(job: &Job, runs: Runs, stream: bool, sums: &mut Vec<(usize, Sum)>) {
    let (from, to) = (job.src.layout().dtype(), job.dst.layout().dtype());
    let (src_bytes, dst_bytes) = ((runs.elements * from.size()) as usize, (runs.elements * to.size()) as usize);
    // SAFETY: the caller vouches for the runs.
    let read = |address: u64| unsafe { from_raw_parts(address as *const u8, src_bytes) };
    // SAFETY: likewise.
    let write = |address: u64| unsafe { from_raw_parts_mut(address as *mut u8, dst_bytes) };
    match &job.op {
        // SAFETY: likewise.
        Op::Copy => unsafe { streaming::copy(runs, dst_bytes, stream) },
        Op::Cast { scales, first, .. } => {
            let scale = scales[*first as usize + runs.scale];
            runs.pairs().for_each(|[src, dst]| convert(from, to, scale, read(src), write(dst)));
        }
        Op::Fill(pattern) => runs.pairs().for_each(|[at, dst]| pattern.write(at, write(dst))),
        Op::Scan { pattern, .. } => {
            let mut sum = Sum::default();
            runs.pairs().for_each(|[src, at]| match pattern {
                Some(pattern) => sum += Sum::from_raw(pattern.count_wrong(at, read(src)).into()),
                None => sum.add(at, read(src)),
            });
            let position = (runs.tokens[DST] / job.dst.selection.tokens_per_id()) as usize;
            match sums.last_mut() {
                Some((last, total)) if *last == position => *total += sum,
                _ => sums.push((position, sum)),
            }
        }
    }
}
