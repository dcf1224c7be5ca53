//! Jobs between pageable and device memory. Each thread passes tiles through pinned slots, filling or emptying one
//! while the GPU works on another.

use std::ops::Range;

use super::mover::Mover;
use crate::codec::format::{Areas, Keeping};
use crate::error::Result;
use crate::layout::Layout;
use crate::pipeline::chain::{self, Step};
use crate::pipeline::slots::Slot;
use crate::plan::{DST, SRC, Tiling, Window};
use crate::schedule::task::{Task, WorkQueue, Worker};
use crate::steps::engine::Engine;
use crate::steps::job::{Job, Operand};
use crate::steps::lanes::Feed;

/// Larger slots fall out of the CPU's cache, and with smaller ones the threads queue for the driver (`pageable`).
const SLOT_BYTES: u64 = 2 << 20;
const PIECES_PER_THREAD: u64 = 4;
const SLOTS: usize = 2;
const MOST_PIECE_BYTES: u64 = 32 << 20;

pub(crate) struct StagedTask {
    job: Job,
    tiling: Tiling,
    layout: Layout,
    /// Whether slots hold packets, so that the GPU does the packing and fewer bytes cross the link.
    is_packed: bool,
    slot_bytes: u64,
    tiles_per_piece: usize,
    slots: usize,
    queue: WorkQueue,
}

impl StagedTask {
    pub fn new(engine: &Engine, job: Job) -> Result<Self> {
        let way = job.direction();
        let (guide, threads) = (job.selections()[way.host_side()], engine.threads as u64);
        // A pool with a budget is written in whole packets.
        let least_bytes = job.dst.overflow_heap().and(job.dst.areas()).map_or(0, |areas| areas.sheet_bytes);
        let tile_bytes = SLOT_BYTES.min(engine.staging.budget() / 4).max(least_bytes);
        let tiling = Tiling::new(guide, tile_bytes);
        let (layout, host) = (tiling.staging_layout(guide)?, job.operands()[way.host_side()]);
        let is_packed = host.has_whole_sheets() && host.areas().is_some_and(|areas| areas.sheet_bytes <= tile_bytes);
        let areas = Areas::of(&layout, Keeping::Places).filter(|_| is_packed);
        let slot_bytes = areas.map_or(layout.buffer_bytes(), |areas| areas.bytes());
        let most_tiles = (MOST_PIECE_BYTES / layout.buffer_bytes()).max(1);
        let tiles_per_piece = (tiling.count() as u64 / (PIECES_PER_THREAD * threads)).clamp(1, most_tiles) as usize;
        let slots = SLOTS.min(tiles_per_piece);
        engine.staging.reserve(slot_bytes, slots)?;
        Mover::prepare(engine, &job)?;
        Ok(Self {
            job,
            tiling,
            layout,
            is_packed,
            slot_bytes,
            tiles_per_piece,
            slots,
            queue: WorkQueue::of_host(way, engine.threads),
        })
    }

    fn tiles(&self, pieces: Range<usize>) -> Range<usize> {
        pieces.start * self.tiles_per_piece..self.tiling.count().min(pieces.end * self.tiles_per_piece)
    }
}

impl Task for StagedTask {
    fn queue(&self) -> WorkQueue {
        self.queue
    }

    fn pieces(&self) -> usize {
        self.tiling.count().div_ceil(self.tiles_per_piece)
    }

    fn positions(&self, _: usize, pieces: Range<usize>) -> Range<usize> {
        self.tiling.positions(self.tiles(pieces), &self.job.dst.selection)
    }

    fn run(&self, piece: usize, worker: &Worker<'_>) -> Result<()> {
        let mut slots = worker.window(self.slot_bytes, self.slots)?;
        let mover = Mover::new(worker.engine, true, self.job.bytes())?.with_feed(Feed::SPINNING);
        let start_side = |side: usize, tile: &Window, slot: &Slot| {
            let staged = self.tiling.staged(&self.layout, tile);
            let staged = if self.is_packed {
                Operand::packed_in_slot(staged, slot, Keeping::Places)
            } else {
                Operand::in_slot(staged, slot, 0)
            };
            let [fill, empty] = self.job.narrow(tile).through(staged, self.job.direction().host_side());
            mover.start([if side == SRC { fill } else { empty }])
        };
        let mut fill = |tile: &mut Window, slot: &mut Slot| start_side(SRC, tile, slot);
        let mut empty = |tile: &mut Window, slot: &mut Slot| start_side(DST, tile, slot);
        let tiles = self.tiles(piece..piece + 1).map(|tile| Ok(self.tiling.tile(tile)));
        chain::run(mover.gpu(), &mut slots, tiles, &mut [Step::Host(&mut fill), Step::Host(&mut empty)])
    }
}
