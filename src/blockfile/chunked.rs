//! One piece of some jobs on a block file: the chunks that it moves, and the jobs between those and the other side.

use super::geometry::{Access, Extents, Geometry, HEAD, LAYER, Region, TOKEN};
use super::tiles::Cell;
use super::visits::{AXES, Failures, Visit, source_tokens};
use crate::error::{Result, try_push};
use crate::io::queue::Direction;
use crate::layout::{Axis, Layout, Stride};
use crate::pipeline::slots::Slot;
use crate::plan::Selection;
use crate::steps::job::{Job, Operand};

/// Follows the axes of a region in a [`Grid`].
const BLOCK: usize = 4;

/// The side of `job` that the file is on.
pub(super) fn file_side(job: &Job, direction: Direction) -> &Operand {
    if direction == Direction::Read { &job.src } else { &job.dst }
}

/// `job` with `staging` in the file's place.
pub(super) fn staged(job: Job, direction: Direction, staging: Operand) -> Job {
    if direction == Direction::Read { Job { src: staging, ..job } } else { Job { dst: staging, ..job } }
}

/// Chunks of one shape, evenly spaced in a slot, which one step can move. Small chunks would otherwise cost a plan,
/// and perhaps a kernel, each.
#[derive(Clone)]
struct Grid {
    /// The first chunk's access, and its offset in the slot.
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

pub(super) struct Piece<'a> {
    geometry: &'a Geometry,
    direction: Direction,
    /// They have the same visits, and want the same chunks.
    jobs: &'a [&'a Job],
    pub accesses: Vec<Access>,
    /// Those that each access serves.
    pub visits: Vec<&'a [Visit]>,
}

impl<'a> Piece<'a> {
    /// Visits that follow one another into the same or neighbouring chunks become one access.
    pub fn new(geometry: &'a Geometry, direction: Direction, jobs: &'a [&'a Job], visits: &'a [Visit]) -> Result<Self> {
        let widen = |visit: &Visit| geometry.dimensions.widen(&visit.region(file_side(jobs[0], direction)));
        let (mut piece, mut rest) = (Self { geometry, direction, jobs, accesses: vec![], visits: vec![] }, visits);
        while let Some(first) = rest.first() {
            let (mut access, mut count) = (Access { block: first.block, region: widen(first), tag: first.tag }, 1);
            for next in rest[1..].iter().take_while(|next| (next.block, next.tag) == (first.block, first.tag)) {
                let (held, wanted) = (&mut access.region.0[TOKEN], widen(next).0[TOKEN].clone());
                if !(held.start..=held.end).contains(&wanted.start) {
                    break;
                }
                held.end = held.end.max(wanted.end);
                count += 1;
            }
            try_push(&mut piece.accesses, access, "blocks")?;
            try_push(&mut piece.visits, &rest[..count], "blocks")?;
            rest = &rest[count..];
        }
        Ok(piece)
    }

    /// The parts of the jobs that `cells` hold, with `slot` in the file's place.
    pub fn jobs_for(&self, cells: &[Cell], slot: &Slot) -> Result<Vec<Job>> {
        let mut parts = Vec::new();
        for grid in self.grids(cells) {
            let layout = grid.layout(file_side(self.jobs[0], self.direction).layout())?;
            let staging = Operand::in_slot(Selection::whole(layout), slot, grid.at);
            for visit in self.visits[grid.access] {
                for part in self.jobs.iter().filter_map(|job| self.part_in(&grid, &staging, job, visit)) {
                    try_push(&mut parts, part, "runs of tokens")?;
                }
            }
        }
        Ok(parts)
    }

    /// The tokens that are lost, given the outcome of each access.
    pub fn failures(&self, outcomes: Vec<Result<()>>) -> Result<Failures> {
        let mut failures = Failures::new();
        for (visits, cause) in self.visits.iter().zip(outcomes).filter_map(|(visits, end)| Some((visits, end.err()?))) {
            let cause = cause.within(format_args!("block {}", visits[0].block));
            for visit in *visits {
                try_push(&mut failures, (source_tokens(self.jobs[0], &visit.tokens), cause.clone()), "failures")?;
            }
        }
        Ok(failures)
    }

    fn grids(&self, cells: &[Cell]) -> Vec<Grid> {
        let single = |cell: &Cell| {
            let (region, at) = (self.geometry.chunks[cell.chunk].region.clone(), cell.bytes.start as u64);
            Grid { access: cell.access, at, chunk: region.extents(), region, repeats: [(1, 0); 5] }
        };
        let mut grids: Vec<_> = cells.iter().map(single).collect();
        grids.dedup_by(|next, grid| grid.extend(next, HEAD));
        grids.dedup_by(|next, grid| grid.extend(next, LAYER));
        // Blocks spell one run of the job's tokens only if each has all of its own, and follows the one before.
        let per_block = self.geometry.dimensions.block[TOKEN];
        let first_token = |grid: &Grid| match self.visits[grid.access] {
            [only] if only.tokens.end - only.tokens.start == per_block && grid.chunk[TOKEN] == per_block => {
                Some(only.tokens.start)
            }
            _ => None,
        };
        grids.dedup_by(|next, grid| {
            let end = first_token(grid).map(|first| first + grid.repeats[BLOCK].0 * per_block);
            end.is_some() && first_token(next) == end && grid.extend(next, BLOCK)
        });
        grids
    }

    /// What `grid`, which lies in `staging`, holds of one visit of `job`.
    fn part_in(&self, grid: &Grid, staging: &Operand, job: &Job, visit: &Visit) -> Option<Job> {
        let visited = visit.region(file_side(job, self.direction));
        let wanted = grid.region.overlap(&visited)?;
        let (mut part, mut staging) = (job.window(), staging.clone());
        for (index, (axis, range)) in AXES.into_iter().zip(wanted.0).enumerate() {
            let (first, blocks) = if index == TOKEN { (visit.tokens.start, grid.repeats[BLOCK].0) } else { (0, 1) };
            let from = |start: u64| start..start + (range.end - range.start) * blocks;
            part = part.with(axis, from(first + range.start - visited.0[index].start));
            let window = &mut staging.selection.window;
            *window = window.with(axis, from(range.start - grid.region.0[index].start));
        }
        Some(staged(job.narrow(&part), self.direction, staging))
    }
}
