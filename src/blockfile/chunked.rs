//! One piece of a job on a block file: which blocks it visits, and the steps between their chunks and its other side.

use std::collections::HashMap;
use std::ops::Range;

use super::geometry::{Extents, HEAD, LAYER, Region, TOKEN};
use super::pipeline::{self, Access, Cell, Outcomes, Peer};
use super::queue::{Direction, Queue};
use super::record::Version;
use super::task::{Area, Failures, Step, file_side, meet, source_tokens, staged};
use super::volume::Volume;
use crate::error::{Result, error};
use crate::layout::{Axis, Layout, Stride};
use crate::memory::Buffer;
use crate::plan::Selection;
use crate::steps::job::{Job, Op, Operand};
use crate::sync::Mutex;

/// The axes of a [`Region`].
const AXES: [Axis; 4] = [Axis::Layer, Axis::Kv, Axis::Token, Axis::Head];
/// Follows those in a [`Grid`].
const BLOCK: usize = 4;

/// The version in which a job first found each block.
pub(super) type Versions = Mutex<HashMap<u64, Version>>;

/// The block file that a write reads from.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub volume: &'a Volume,
    pub versions: &'a Versions,
}

/// What a job remembers of the blocks that it has read.
#[derive(Clone, Copy, Default)]
pub(super) struct Memo<'a> {
    /// For a read, where one block may be read in several runs.
    pub versions: Option<&'a Versions>,
    /// For a write.
    pub source: Option<Source<'a>>,
}

/// Each run of tokens that lies in order in one block, with its place among the job's tokens.
pub(super) fn visits(side: &Operand) -> impl Iterator<Item = (Access, Range<u64>)> {
    let (selection, per_block) = (&side.selection, side.layout().extent(Axis::Token));
    let tokens = selection.window.range(Axis::Token);
    let tag_at = move |token| side.tags.as_ref().map(|tags| tags[(token / selection.tokens_per_id()) as usize]);
    let mut next = tokens.start;
    std::iter::from_fn(move || {
        let start = Some(next).filter(|&start| start < tokens.end)?;
        let ((block, first), tag) = (selection.locate(start), tag_at(start));
        next = tokens.end.min(start + per_block - first);
        if selection.slots {
            let strays =
                |&token: &u64| selection.locate(token) != (block, first + token - start) || tag_at(token) != tag;
            next = (start..next).find(strays).unwrap_or(next);
        }
        let mut region = Region(AXES.map(|axis| selection.window.range(axis)));
        region.0[TOKEN] = first..first + next - start;
        Some((Access { block, region, tag }, start - tokens.start..next - tokens.start))
    })
}

pub(super) fn run(
    volume: &Volume,
    queue: &mut Queue,
    direction: Direction,
    job: &Job,
    area: Area<'_>,
    memo: Memo<'_>,
    step: &mut Step<'_>,
) -> Failures {
    let (accesses, tokens): (Vec<_>, Vec<_>) = visits(file_side(job, direction)).unzip();
    let Area { buffer, offset, bytes, window_bytes } = area;
    let mut trade = Trade {
        volume,
        direction,
        job,
        accesses: &accesses,
        tokens: &tokens,
        buffer,
        offset,
        window_bytes,
        memo,
        step,
    };
    let windows = bytes.chunks_exact_mut(window_bytes).collect();
    let outcomes = pipeline::run(volume, queue, direction, &accesses, windows, &mut trade);
    let failed = outcomes.into_iter().enumerate().filter_map(|(index, outcome)| {
        let cause = outcome.err()?.within(format_args!("block {}", accesses[index].block));
        Some((source_tokens(job, &tokens[index]), cause))
    });
    failed.collect()
}

/// Chunks of one shape, evenly spaced in a window, which one step can move. Small chunks would otherwise cost a plan,
/// and perhaps a kernel, each.
#[derive(Clone)]
struct Grid {
    /// The first chunk's access, and its offset in the window.
    access: usize,
    at: u64,
    chunk: Extents,
    /// What the chunks of one access hold.
    region: Region,
    /// The count of chunks and the bytes between them, along each axis of a region and then from block to block.
    repeats: [(u64, u64); 5],
}

impl Grid {
    /// Takes in `next`, if it is one more repeat along `axis`.
    fn extend(&mut self, next: &Self, axis: usize) -> bool {
        let (count, stride) = self.repeats[axis];
        let stride = if count == 1 { next.at - self.at } else { stride };
        let others = || (0..5).filter(|&other| other != axis);
        let fits = next.at == self.at + count * stride
            && next.chunk == self.chunk
            && next.access == self.access + if axis == BLOCK { count as usize } else { 0 }
            && others().all(|other| next.repeats[other] == self.repeats[other])
            && others().all(|other| next.region.0.get(other) == self.region.0.get(other))
            && (axis == BLOCK || next.region.0[axis].start == self.region.0[axis].end);
        if fits {
            self.repeats[axis] = (count + 1, stride);
            if axis != BLOCK {
                self.region.0[axis].end = next.region.0[axis].end;
            }
        }
        fits
    }

    fn layout(&self, file: &Layout) -> Result<Layout> {
        let repeats = AXES.into_iter().chain([Axis::Block]).zip(self.repeats);
        let mut strides: Vec<_> = repeats.map(|(axis, (extent, bytes))| Stride { axis, extent, bytes }).collect();
        let chunk: Vec<_> = AXES.into_iter().zip(self.chunk).chain([(Axis::Dim, file.extent(Axis::Dim))]).collect();
        strides.extend(Layout::dense(file.dtype(), &chunk)?.strides());
        Layout::from_strides(&strides, file.dtype(), 0)
    }
}

struct Trade<'a, 'b> {
    volume: &'a Volume,
    direction: Direction,
    job: &'a Job,
    accesses: &'a [Access],
    /// Each access's place among the job's tokens.
    tokens: &'a [Range<u64>],
    buffer: &'a Buffer,
    offset: usize,
    window_bytes: usize,
    memo: Memo<'a>,
    step: &'a mut Step<'b>,
}

impl Trade<'_, '_> {
    fn grids(&self, cells: &[Cell]) -> Vec<Grid> {
        let single = |cell: &Cell| {
            let region = self.volume.geometry.chunks[cell.chunk].region.clone();
            Grid { access: cell.access, at: cell.at as u64, chunk: region.extents(), region, repeats: [(1, 0); 5] }
        };
        let mut grids: Vec<_> = cells.iter().map(single).collect();
        grids.dedup_by(|next, grid| grid.extend(next, HEAD));
        grids.dedup_by(|next, grid| grid.extend(next, LAYER));
        // Blocks spell one run of the job's tokens only if each has all of its own.
        let all = 0..self.volume.header.dimensions.block[TOKEN];
        let is_full = |grid: &Grid| grid.region.0[TOKEN] == all && self.accesses[grid.access].region.0[TOKEN] == all;
        grids.dedup_by(|next, grid| is_full(grid) && is_full(next) && grid.extend(next, BLOCK));
        grids
    }

    /// The part of the job that `grid` holds, with the grid in the file's place.
    fn job_for(&self, grid: &Grid, window: usize) -> Result<Job> {
        let access = &self.accesses[grid.access];
        let wanted = grid.region.overlap(&access.region).ok_or_else(|| error!(Internal, "a needless chunk"))?;
        let mut staging = Selection::whole(grid.layout(file_side(self.job, self.direction).layout())?);
        let mut part = self.job.window();
        for (index, (axis, range)) in AXES.into_iter().zip(wanted.0).enumerate() {
            let (count, mut start) = (range.end - range.start, range.start - access.region.0[index].start);
            let count = if index == TOKEN { count * grid.repeats[BLOCK].0 } else { count };
            start += if index == TOKEN { self.tokens[grid.access].start } else { 0 };
            part = part.with(axis, start..start + count);
            let start = range.start - grid.region.0[index].start;
            staging.window = staging.window.with(axis, start..start + count);
        }
        let offset = self.offset + window * self.window_bytes + grid.at as usize;
        Ok(staged(self.job.narrow(&part), self.direction, staging, self.buffer, offset))
    }
}

impl Peer for Trade<'_, '_> {
    fn exchange(&mut self, window: usize, _: &mut [u8], cells: &[Cell], outcomes: &mut Outcomes) -> Result<()> {
        let jobs = self.grids(cells).iter().map(|grid| self.job_for(grid, window)).collect::<Result<_>>()?;
        for (lost, cause) in (self.step)(jobs)? {
            let harmed = cells.iter().filter(|cell| meet(&source_tokens(self.job, &self.tokens[cell.access]), &lost));
            harmed.for_each(|cell| outcomes.fail(cell.access, cause.clone()));
        }
        Ok(())
    }

    fn may_lack_blocks(&self) -> bool {
        self.job.src.has_backend()
    }

    /// A tag says what a block holds, so it follows a whole block that arrives unchanged.
    fn inherited_tag(&self, access: usize) -> Option<u64> {
        let source = self.memo.source?;
        let (from, to) = (&source.volume.header.dimensions, &self.volume.header.dimensions);
        if !matches!(self.job.op, Op::Copy) || (from.dtype, from.block) != (to.dtype, to.block) {
            return None;
        }
        let part = self.job.narrow(&self.job.window().with(Axis::Token, self.tokens[access].clone()));
        let (read, _) = visits(&part.src).next()?;
        if read.region != source.volume.geometry.whole() {
            return None;
        }
        source.versions.lock().get(&read.block)?.tag
    }

    fn version(&mut self, volume: &Volume, block: u64) -> Result<Version> {
        let found = volume.version(block)?;
        let Some(mut versions) = self.memo.versions.map(Mutex::lock) else { return Ok(found) };
        versions.try_reserve(1).map_err(|_| error!(OutOfMemory, "out of memory for the versions of its blocks"))?;
        Ok(*versions.entry(block).or_insert(found))
    }
}
