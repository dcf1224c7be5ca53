//! The pieces of a put. Each finds room for its blocks, packs them there, and makes parts of those that it completes.
//!
//! Nothing is measured first. A block's primary places have a fixed size, so the GPU writes them straight into the
//! store. Its overflow, which is a thousandth of a real cache, lands in staging, and is gathered into a tail.

use std::ops::Range;
use std::sync::Arc;

use super::backlog::IfUnwritten;
use super::drafts::{Finished, Put, Target};
use super::leases::Leases;
use super::scope::narrowed;
use super::share::{Form, Share};
use super::shared::Shared;
use crate::api::apart::{self, Place};
use crate::codec::format::Keeping;
use crate::codec::tail;
use crate::error::Result;
use crate::memory::{Releaser, Tier};
use crate::plan::Selection;
use crate::routes::mover::Mover;
use crate::schedule::task::{Task, WorkQueue, Worker};
use crate::steps::engine::Engine;
use crate::steps::job::{Job, Op, Operand};

/// A piece of host memory this small is done sooner than a worker wakes.
const BRIEF_BYTES: u64 = 256 << 10;
/// Bounds how long a piece of tiny blocks has the index, and keeps its lists small.
const MOST_PIECE_KEYS: u64 = 256;
/// More than a disk rounds a part up by.
const PAGE_BYTES: u64 = 4096;

/// Some layers of some of a put's entries.
pub(super) struct SaveTask {
    put: Arc<Put>,
    entries: Range<usize>,
    /// Counted from this process's first.
    layers: Range<u64>,
    entries_per_piece: usize,
    queue: WorkQueue,
    /// Whether much of the memory tier was still to be written when it was made.
    is_disk_behind: bool,
    /// The payload of the whole task.
    bytes: u64,
    /// Keeps the put from being dropped, which takes the index's lock, by a thread that must not wait.
    _last: Releaser,
}

impl SaveTask {
    pub fn new(
        engine: &Engine,
        put: &Arc<Put>,
        entries: Range<usize>,
        layers: Range<u64>,
        (queue, piece_bytes): (WorkQueue, u64),
    ) -> Result<Self> {
        let store = put.store();
        let is_disk_behind =
            store.budgets.disk_bytes > 0 && store.lock()?.unwritten_bytes() > store.budgets.memory_bytes / 4;
        let kept = put.clone();
        let last = Releaser::new(Some(Box::new(move || drop(kept))));
        let mut task = Self {
            put: put.clone(),
            entries,
            layers,
            entries_per_piece: 1,
            queue,
            is_disk_behind,
            bytes: 0,
            _last: last,
        };
        let shares = (0..put.sides.len()).filter_map(|side| Some((side, task.share_of(side)?)));
        let mut entry_bytes: u64 =
            shares.map(|(side, share)| put.shape(side).most_bytes(&share, put.is_packed(side))).sum();
        task.bytes = entry_bytes * task.entries.len() as u64;
        if put.entries[task.entries.start].goes_to_disk {
            // Whole parts pass through staging.
            let whole = |side| put.shape(side).most_bytes(&put.shape(side).own, put.is_packed(side)) + PAGE_BYTES;
            entry_bytes = (0..put.sides.len()).map(whole).sum();
        }
        let per_piece = (piece_bytes.min(engine.staging.budget() / 4) / entry_bytes).clamp(1, MOST_PIECE_KEYS);
        task.entries_per_piece = task.entries.len().min(per_piece as usize);
        engine.staging.reserve(task.entries_per_piece as u64 * entry_bytes, 1)?;
        task.queue = queue.within_staging(engine, task.entries_per_piece as u64 * entry_bytes);
        for side in (0..put.sides.len()).filter(|&side| put.is_on_gpu(side)) {
            Mover::prepare_packing(engine, &put.sides[side].1, put.is_packed(side))?;
        }
        Ok(task)
    }

    /// What it moves of one side, if anything.
    fn share_of(&self, side: usize) -> Option<Share> {
        let own = self.put.shape(side).own;
        let layer = |at: u64| own.layers[0] + at.min(own.layer_count()) as u16;
        Some(Share { layers: [layer(self.layers.start), layer(self.layers.end)], ..own })
            .filter(|share| share.cells() > 0)
    }

    fn entries_of(&self, pieces: Range<usize>) -> Range<usize> {
        let edge = |piece: usize| self.entries.end.min(self.entries.start + piece * self.entries_per_piece);
        edge(pieces.start)..edge(pieces.end)
    }

    /// Packs one side's layers of some entries into their drafts, and gives the drafts that are then complete.
    /// `leases` takes theirs.
    fn fill(
        &self,
        entries: Range<usize>,
        side: usize,
        leases: &mut Leases<&Shared>,
        worker: &Worker<'_>,
    ) -> Result<Vec<Finished<'_>>> {
        let (put, shape, is_packed) = (&*self.put, self.put.shape(side), self.put.is_packed(side));
        let Some(share) = self.share_of(side) else { return Ok(Vec::new()) };
        let before = Share { layers: [shape.own.layers[0], share.layers[0]], ..share };
        let (start, bytes) = (shape.primary_bytes(&before, is_packed), shape.primary_bytes(&share, is_packed));
        let format = shape.format.filter(|_| is_packed);
        let overflow_bytes = format.map_or(0, |format| shape.packets(&share) * format.overflow_bytes());

        // Each block that is still wanted, and where in the store it can be written directly.
        let memory = put.store().memory();
        let is_reachable = !put.is_on_gpu(side) || memory.tier() == Tier::Pinned;
        let blocks: Vec<(usize, Option<u64>)> = entries
            .filter_map(|entry| match &put.draft(entry, side).lock().target {
                Target::Memory { rooms, .. } if is_reachable && rooms.len() == 1 => {
                    Some((entry, Some(rooms[0].start + start)))
                }
                Target::Memory { .. } | Target::Private(_) => Some((entry, None)),
                Target::Unstarted | Target::Over => None,
            })
            .collect();
        if blocks.is_empty() {
            return Ok(Vec::new());
        }
        let step = overflow_bytes + if blocks.iter().all(|(_, direct)| direct.is_some()) { 0 } else { bytes };
        let window = worker.window(step * self.entries_per_piece as u64, 1)?;
        let (staging, first) = window[0].place();
        let places = (0..).zip(&blocks).map(|(number, (_, direct)): (u64, _)| {
            let overflow = first + number * step;
            [direct.map_or((staging, overflow + overflow_bytes), |offset| (memory, offset)), (staging, overflow)]
        });
        let places: Vec<[Place<'_>; 2]> = places.collect();

        let dst = apart::operand(&shape.layout_of(&share)?, format.map(|_| Keeping::Apart), &places, None)?;
        let positions: Vec<_> = blocks.iter().map(|&(entry, _)| put.entries[entry].position as u32).collect();
        let src = narrowed(&picked(&put.sides[side].1, &positions)?, share.within(&shape.own));
        let mover = Mover::new(worker.engine, put.is_on_gpu(side), self.bytes)?;
        mover.start([Job { op: Op::Copy, src, dst }])?.wait(mover.gpu())?;

        let mut finished = Vec::new();
        for (&(entry, direct), places) in blocks.iter().zip(places) {
            let addresses = places.map(|(buffer, offset)| buffer.as_ptr().wrapping_add(offset as usize).cast_const());
            let mut draft = put.draft(entry, side).lock();
            if let Some(format) = &format {
                let packets = shape.packets(&before)..shape.packets(&before) + shape.packets(&share);
                // SAFETY: the job has filled these places, which are this piece's alone.
                unsafe { tail::gather(format, addresses, packets, shape.packets(&shape.own), &mut draft.tail) }?;
            }
            let primary_bytes = shape.primary_bytes(&shape.own, is_packed);
            if direct.is_none() {
                // SAFETY: likewise.
                let staged = unsafe { std::slice::from_raw_parts(addresses[0], bytes as usize) };
                draft.target.write(put.store(), start, staged, primary_bytes)?;
            }
            draft.layers_left -= share.layer_count();
            if draft.layers_left == 0 {
                let form = Form { share: shape.own, is_packed, primary_bytes, tail_bytes: draft.tail.len() as u64 };
                if let Target::Memory { lease, .. } = draft.target {
                    leases.add(Some(lease));
                }
                finished.push(Finished { entry: &put.entries[entry], form, draft: std::mem::take(&mut *draft) });
            }
        }
        Ok(finished)
    }
}

/// A side with only the blocks at these positions.
fn picked(side: &Operand, positions: &[u32]) -> Result<Operand> {
    let selection = Selection::new(side.layout().clone(), side.selection.ids.in_order(positions)?, false);
    Ok(Operand::new(selection, side.memory.clone()))
}

impl Task for SaveTask {
    fn queue(&self) -> WorkQueue {
        self.queue
    }

    fn pieces(&self) -> usize {
        self.entries.len().div_ceil(self.entries_per_piece)
    }

    fn positions(&self, _: usize, pieces: Range<usize>) -> Range<usize> {
        let entries = &self.put.entries[self.entries_of(pieces)];
        entries.first().zip(entries.last()).map_or(0..0, |(first, last)| first.position..last.position + 1)
    }

    fn run(&self, piece: usize, worker: &Worker<'_>) -> Result<()> {
        let (put, entries, mut lost) = (&self.put, self.entries_of(piece..piece + 1), Vec::new());
        let (mut drafts, mut finished) = (Leases::new(put.store()), Vec::new());
        // A brief task runs on the caller's thread, which must not wait for the disk.
        let haste = if self.is_brief() { IfUnwritten::Shed } else { IfUnwritten::WaitThenShed };
        put.begin(entries.clone(), haste, &mut lost)?;
        for side in 0..put.sides.len() {
            finished.extend(self.fill(entries.clone(), side, &mut drafts, worker)?);
        }
        finished.sort_by_key(|part| part.entry.position);
        put.finish_in_memory(&finished, &mut drafts, haste, &mut lost)?;
        put.finish_on_disk(&finished, worker, &mut lost)?;
        lost.into_iter().for_each(|(position, error)| worker.fail(0, position..position + 1, error));
        Ok(())
    }

    fn is_brief(&self) -> bool {
        let is_in_host_memory = !(0..self.put.sides.len()).any(|side| self.put.is_on_gpu(side));
        is_in_host_memory
            && !self.is_disk_behind
            && !self.put.entries[self.entries.start].goes_to_disk
            && self.bytes <= BRIEF_BYTES
            && self.pieces() == 1
    }
}
