//! Delivers the parts of a piece that have scales.
//!
//! The scales that a piece needs are read into its slot, behind the weights, so they take no memory of their own.
//! Where they do not all fit, the piece is delivered in rounds.

use super::catalog::Checkpoint;
use super::pieces::{Move, Piece, Reads};
use super::reader::{PageCache, Reader, SLACK};
use super::scale::Scale;
use super::select::Selection;
use super::tensors::Place;
use crate::error::{Result, error};
use crate::layout::Dtype;
use crate::metrics::counters::Counter;
use crate::pipeline::fence::Fence;
use crate::pipeline::slots::Slot;
use crate::plan::Route;
use crate::routes::mover::Mover;
use crate::steps::engine::Engine;
use crate::steps::scaled::{self, Loop, Nest, ScaledJob};

/// A read of scales starts at a multiple of this in the slot, as direct I/O asks.
const PAGE: u64 = 4096;

/// What pieces must leave free of a slot, for their scales. An eighth holds an F32 for each 32 weights.
pub(super) fn room(selections: &[Selection], slot_bytes: u64) -> u64 {
    if selections.iter().any(|selection| selection.scale.is_some()) { slot_bytes / 8 + SLACK } else { 0 }
}

/// One move of a piece, or a part of one.
pub(super) struct ScaledMove<'a> {
    nest: Nest,
    scale: &'a Scale,
    dtypes: (Dtype, Dtype),
    to_gpu: bool,
}

impl<'a> ScaledMove<'a> {
    /// Those moves of a piece whose entries have a scale. The piece is staged at `staged` in its slot.
    pub fn of(
        piece: &Piece,
        selections: &'a [Selection],
        place: impl Fn(usize) -> &'a Place,
        staged: u64,
    ) -> Vec<Self> {
        let scaled = |step: &Move| Self::new(piece, step, &selections[step.entry], place(step.entry), staged);
        piece.moves.iter().filter_map(scaled).collect()
    }

    fn new(piece: &Piece, step: &Move, selection: &'a Selection, place: &Place, staged: u64) -> Option<Self> {
        let (scale, dtypes) = (selection.scale.as_deref()?, selection.conversion?);
        // A move has the inner loops of its selection, but steps through the slot and not through the file.
        let in_file = &selection.dims[selection.dims.len() - step.dims.len()..];
        let mut loops = Vec::new();
        for (dim, stored) in step.dims.iter().zip(in_file).filter(|(dim, _)| dim.extent > 1) {
            loops.push(Loop { extent: dim.extent, src: dim.from, dst: dim.to, elements: stored.from });
        }
        if loops.is_empty() {
            loops.push(Loop { extent: 1, src: 1, dst: dtypes.1.size(), elements: 1 });
        }
        let element = piece.reads.offsets[0] + step.from - scale.weight_offset;
        let nest = Nest { src: staged + step.from, dst: place.address() + step.to, element, loops };
        Some(Self { nest, scale, dtypes, to_gpu: place.buffer.device().is_some() })
    }
}

/// What the scaled moves of one piece work with.
pub(super) struct Scaling<'a, 'b> {
    pub engine: &'a Engine,
    pub mover: &'a Mover<'b>,
    pub checkpoint: &'a Checkpoint,
    pub page_cache: PageCache,
    /// The piece's shard, which mostly has the scales too, and its reader.
    pub open: (usize, &'a Reader),
}

impl Scaling<'_, '_> {
    /// Starts `moves`, whose weights lie in `slot` before `staged_end`, and gives a fence that follows `earlier` and
    /// them. After an error, nothing is still running.
    pub fn start(
        &self,
        mut moves: Vec<ScaledMove<'_>>,
        slot: &mut Slot,
        staged_end: u64,
        mut earlier: Fence,
    ) -> Result<Fence> {
        if moves.is_empty() {
            return Ok(earlier);
        }
        // These may go on another stream, so their fence would not cover it.
        earlier.wait(self.mover.gpu())?;
        let (first_free, end) = (staged_end.next_multiple_of(PAGE), slot.capacity() - SLACK);
        let (mut free, mut on_gpu) = (first_free, Vec::new());
        moves.reverse();
        while let Some(next) = moves.pop() {
            let Scale { blocks, format, .. } = next.scale;
            let needed = blocks.reach(next.nest.element, next.nest.last_element());
            let bytes = (needed.end - needed.start) * format.size();
            if first_free + bytes > end {
                let [first, second] = next.nest.halves();
                moves.extend([ScaledMove { nest: second, ..next }, ScaledMove { nest: first, ..next }]);
                continue;
            }
            if free + bytes > end {
                self.queue(slot, &std::mem::take(&mut on_gpu))?.wait(self.mover.gpu())?;
                free = first_free;
            }
            let start = free + self.read(next.scale, needed.start, bytes, &mut slot.as_mut_slice()[free as usize..])?;
            let (nest, dtypes, scales) = (next.nest, next.dtypes, start..start + bytes);
            let job = ScaledJob { nest, dtypes, blocks, format: *format, scales, first_scale: needed.start };
            if next.to_gpu {
                free = job.scales.end.next_multiple_of(PAGE);
                on_gpu.push(job);
            } else {
                // SAFETY: the destination was checked to lie in a writable buffer, and no other move touches it.
                unsafe { job.run_on_cpu(slot.as_mut_slice()) };
            }
        }
        self.queue(slot, &on_gpu)
    }

    fn queue(&self, slot: &Slot, jobs: &[ScaledJob<'_>]) -> Result<Fence> {
        if jobs.is_empty() {
            return Ok(Fence::Passed);
        }
        let gpu = self.mover.gpu().ok_or_else(|| error!(Internal, "a scaled move needs the GPU, but has none"))?;
        // SAFETY: the task keeps the destinations, and the slot is not used again before its fence has passed.
        unsafe { scaled::queue(self.engine, gpu, slot, jobs) }.map(Fence::Gpu)
    }

    /// Reads `bytes` of scales, from number `first` on, and gives where in `memory` they start.
    fn read(&self, scale: &Scale, first: u64, bytes: u64, memory: &mut [u8]) -> Result<u64> {
        let (tensor, shard) = (&scale.tensor, &self.checkpoint.shards()[scale.tensor.shard]);
        let offsets = vec![tensor.offset + first * scale.format.size()];
        let reads = Reads { shard: tensor.shard, offsets, length: bytes };
        let mut read = || {
            if tensor.shard == self.open.0 {
                return self.open.1.stage(shard, &reads, self.open.1.is_cold(&reads), memory);
            }
            let reader = Reader::open(shard, self.page_cache)?;
            let staged = reader.stage(shard, &reads, reader.is_cold(&reads), memory)?;
            if self.page_cache == PageCache::Release {
                reader.release(reads.span());
            }
            reader.check_unchanged(shard).map(|()| staged)
        };
        let staged =
            read().map_err(|cause| cause.within(format_args!("scale {:?} in {:?}", tensor.name, shard.path)))?;
        let counter = if staged.direct { Counter::DirectIoBytes } else { Counter::BufferedIoBytes };
        self.engine.counters.add(counter, Route::File, bytes);
        Ok(staged.start as u64)
    }
}
