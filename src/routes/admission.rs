//! Writes into a packed pool with a budget. Each piece is whole blocks: their packets are measured, each block finds
//! room or fails alone, and only then are the others written, by the route that any packed pool takes.

use std::ops::Range;

use super::mover::Mover;
use super::staged::StagedTask;
use crate::codec::format::{Areas, HEADER_BYTES, Keeping, sheet_layout};
use crate::codec::granules::Granules;
use crate::codec::pool::Packets;
use crate::error::{Error, Result, error, try_collect, try_push, try_vec};
use crate::layout::Axis;
use crate::memory::{OverflowHeap, Shortfall, WriteTurn};
use crate::pipeline::slots::Slot;
use crate::plan::{Direction, Selection, each_run};
use crate::schedule::task::{Task, WorkQueue, Worker};
use crate::steps::engine::Engine;
use crate::steps::job::{Job, Operand};
use crate::steps::packing_gpu;

/// Across the link, a piece this large hides the wait for its measure (`packed_budget`).
const LINK_PIECE_BYTES: u64 = 32 << 20;
/// The CPU reads a piece twice, and finds one of this size still in its cache.
const HOST_PIECE_BYTES: u64 = 2 << 20;

pub(crate) struct AdmissionTask {
    job: Job,
    blocks_per_piece: u64,
    /// Whether the pool is pageable and the source on the GPU, so that packets pass through staging.
    is_staged: bool,
    queue: WorkQueue,
}

fn refusal(cause: &str) -> Error {
    error!(Unsupported, "the destination is a pool with a budget, {cause}")
}

/// Refuses the writes whose blocks cannot be measured whole before they start.
pub(crate) fn check(job: &Job) -> Result<()> {
    if job.has_device_ids() {
        return Err(refusal("which cannot be written by ids on the GPU; pass them from the host"));
    }
    if job.src.has_backend() {
        return Err(refusal("which is written only from memory; copy through a pool that has no budget"));
    }
    let (tokens, most) = (job.dst.selection.tokens_per_id(), packing_gpu::most_tokens(job));
    if Mover::needs_gpu(job) && tokens > most {
        return Err(refusal(&format!(
            "whose blocks have {tokens} tokens, but the GPU gathers {most} by such ids at once"
        )));
    }
    heap_of(job)?.check_process()
}

pub(crate) fn refuse_held_layers() -> Error {
    refusal(
        "where held layers would change a block before the rest are known to fit; save after the last layer, or give \
         each range of layers a copy of its own",
    )
}

fn heap_of(job: &Job) -> Result<&OverflowHeap> {
    job.dst.overflow_heap().ok_or_else(|| error!(Internal, "the destination has no budget"))
}

fn areas_of(side: &Operand) -> Result<Areas> {
    side.areas().ok_or_else(|| error!(Internal, "a pool with a budget is not packed"))
}

/// The id of a side's first block.
fn id_of(side: &Operand) -> u64 {
    side.selection.ids.get(side.selection.positions().start as u64)
}

impl AdmissionTask {
    pub fn new(engine: &Engine, job: Job) -> Result<Self> {
        let (way, blocks) = (job.direction(), job.dst.selection.positions().len() as u64);
        let piece_bytes = if way == Direction::Host { HOST_PIECE_BYTES } else { LINK_PIECE_BYTES };
        let blocks_per_piece = (piece_bytes / (job.bytes() / blocks)).clamp(1, blocks);
        let is_staged = way != Direction::Host && job.dst.cache().is_some_and(|pool| pool.device_bases.is_none());
        let queue = match way == Direction::Host || is_staged {
            true => WorkQueue::of_host(way, engine.threads),
            false => WorkQueue::ADMISSIONS,
        };
        let task = Self { job, blocks_per_piece, is_staged, queue };
        engine.staging.reserve(headers_bytes(&task.part(0..blocks_per_piece))?, 1)?;
        if is_staged {
            StagedTask::new(engine, task.part(0..blocks_per_piece))?;
        }
        Mover::prepare(engine, &task.job)?;
        Ok(task)
    }

    /// The job of some of its blocks, counted from its first.
    fn part(&self, blocks: Range<u64>) -> Job {
        let per_block = self.job.dst.selection.tokens_per_id();
        self.job.narrow(&self.job.window().with(Axis::Token, blocks.start * per_block..blocks.end * per_block))
    }

    fn blocks_of(&self, pieces: Range<usize>) -> Range<u64> {
        let all = self.job.dst.selection.positions().len() as u64;
        let [start, end] = [pieces.start, pieces.end].map(|piece| all.min(piece as u64 * self.blocks_per_piece));
        start..end
    }

    /// Measures these blocks, and makes room for each that fits. It gives the runs of those, and fails the others.
    fn admit(&self, blocks: Range<u64>, turn: &WriteTurn<'_>, worker: &Worker<'_>) -> Result<Vec<Range<u64>>> {
        let part = self.part(blocks.clone());
        let slots = worker.window(headers_bytes(&part)?, 1)?;
        let measure = Job { dst: Operand::packed_in_slot(headers_of(&part)?, &slots[0], Keeping::Headers), ..part };
        run_to_its_end(worker.engine, measure.clone(), measure.bytes())?;

        let (per_block, mut runs) = (measure.dst.selection.tokens_per_id(), Vec::<Range<u64>>::new());
        for (index, block) in (0..).zip(blocks) {
            let tokens = index * per_block..(index + 1) * per_block;
            let headers = measure.narrow(&measure.window().with(Axis::Token, tokens)).dst;
            let written = self.part(block..block + 1).dst;
            if let Err(Shortfall { needed, free }) = make_room(&written, &headers, &slots[0], turn)? {
                let granule_bytes = areas_of(&written)?.format.granule_bytes;
                let (id, needed, free) = (id_of(&written), needed * granule_bytes, free * granule_bytes);
                let cause = format!("block {id} needs {needed} more bytes, but the pool's budget has {free} left");
                worker.fail(0, written.selection.positions(), error!(NoRoom, "{cause}; it keeps what it held"));
            } else if let Some(run) = runs.last_mut().filter(|run| run.end == block) {
                run.end += 1;
            } else {
                try_push(&mut runs, block..block + 1, "blocks")?;
            }
        }
        Ok(runs)
    }

    fn write(&self, part: Job, worker: &Worker<'_>) -> Result<()> {
        if !self.is_staged {
            return run_to_its_end(worker.engine, part, self.job.bytes());
        }
        let staged = StagedTask::new(worker.engine, part)?;
        (0..staged.pieces()).try_for_each(|piece| staged.run(piece, worker))
    }

    /// Fails a block whose packets have outgrown their measure. A cut packet would spoil values that did not change.
    fn check_written(&self, block: u64, worker: &Worker<'_>) -> Result<()> {
        let written = self.part(block..block + 1).dst;
        // SAFETY: the job holds the pool, and nothing is written.
        let (packets, mut is_whole) = (unsafe { Packets::new(areas_of(&written)?, written.bases()[0]) }, true);
        each_run([&written.selection; 2], |[offset, _], bytes| {
            is_whole &= packets.are_whole(offset, bytes);
            Ok(())
        })?;
        if !is_whole {
            let cause = format!("the source of block {} changed after it was measured", id_of(&written));
            let error = error!(InvalidArgument, "{cause}; the block is undefined until it is saved again");
            worker.fail(0, written.selection.positions(), error);
        }
        Ok(())
    }
}

fn run_to_its_end(engine: &Engine, job: Job, whole_bytes: u64) -> Result<()> {
    let mover = Mover::new(engine, Mover::needs_gpu(&job), whole_bytes)?;
    mover.start([job])?.wait(mover.gpu())
}

/// The sheets that a part writes, as a cache of their own.
fn headers_of(part: &Job) -> Result<Selection> {
    let written = &part.dst.selection;
    let layout = sheet_layout(written.layout.dtype(), |axis| match axis {
        Axis::Block => written.positions().len() as u64,
        Axis::Token => written.tokens_per_id(),
        _ => written.window.count(axis),
    })?;
    Ok(Selection::whole(layout))
}

fn headers_bytes(part: &Job) -> Result<u64> {
    let areas = Areas::of(&headers_of(part)?.layout, Keeping::Headers);
    Ok(areas.map_or(HEADER_BYTES as u64, |areas| areas.bytes()))
}

/// Gives the packets of one block the granules that their new `headers`, which are in `slot`, call for.
fn make_room(written: &Operand, headers: &Operand, slot: &Slot, turn: &WriteTurn<'_>) -> Result<Result<(), Shortfall>> {
    let (pool, measured) = (areas_of(written)?, areas_of(headers)?);
    // SAFETY: the job holds the pool and may write it, and the slot has the headers' areas.
    let (granules, packets) =
        unsafe { (Granules::new(&pool, written.bases()[0]), Packets::new(measured, slot.as_ptr() as u64)) };
    let mut wanted = try_vec(pool.first_packet(written.selection.bytes()) as usize, "packets")?;
    each_run([&written.selection, &headers.selection], |[in_pool, in_slot], bytes| {
        let counts = packets.lengths(in_slot, bytes).map(|length| pool.format.granules(length as u64) as usize);
        wanted.extend((pool.first_packet(in_pool)..).zip(counts));
        Ok(())
    })?;
    let granules = granules.ok_or_else(|| error!(Internal, "a pool with a budget has no granules"))?;
    // SAFETY: they are the pool's granules, and the turn covers the block.
    Ok(unsafe { turn.make_room(&granules, &wanted) })
}

impl Task for AdmissionTask {
    fn queue(&self) -> WorkQueue {
        self.queue
    }

    fn pieces(&self) -> usize {
        self.job.dst.selection.positions().len().div_ceil(self.blocks_per_piece as usize)
    }

    fn positions(&self, _: usize, pieces: Range<usize>) -> Range<usize> {
        let (first, blocks) = (self.job.dst.selection.positions().start, self.blocks_of(pieces));
        first + blocks.start as usize..first + blocks.end as usize
    }

    fn run(&self, piece: usize, worker: &Worker<'_>) -> Result<()> {
        let id_at = |position: usize| self.job.dst.selection.ids.get(position as u64);
        let ids = try_collect(self.positions(0, piece..piece + 1).map(id_at), "ids")?;
        let turn = heap_of(&self.job)?.take_turn(&ids);
        let admitted = self.admit(self.blocks_of(piece..piece + 1), &turn, worker)?;
        for mut blocks in admitted {
            self.write(self.part(blocks.clone()), worker)?;
            blocks.try_for_each(|block| self.check_written(block, worker))?;
        }
        Ok(())
    }
}
