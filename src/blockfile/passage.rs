//! Runs one piece through a file, and trades each slot with the jobs' other side: memory, or a second file.

use super::chunked::Piece;
use super::plain::Exchange;
use super::read::{Versions, read};
use super::store::{Backing, Lease};
use super::tiles::{Cell, Outcomes, Staging};
use super::visits::{self, Failures, Visit, meet, source_tokens};
use super::volume::Volume;
use super::write::{Source, write};
use crate::cuda::Entered;
use crate::error::Result;
use crate::io::queue::Direction;
use crate::layout::Axis;
use crate::metrics::counters::Counter;
use crate::pipeline::fence::Fence;
use crate::pipeline::slots::Slot;
use crate::plan::Route;
use crate::schedule::task::Worker;
use crate::steps::job::{Job, Op};

/// A file that a task reads or writes.
pub(super) struct End {
    pub lease: Lease,
    pub direction: Direction,
    pub versions: Versions,
}

impl End {
    pub fn volume(&self) -> Option<&Volume> {
        if let Backing::Chunked(volume) = &*self.lease.backing { Some(volume) } else { None }
    }
}

pub(super) struct Passage<'a> {
    pub worker: &'a Worker<'a>,
    pub gpu: Option<&'a Entered<'a>>,
    pub end: &'a End,
    pub exchange: &'a Exchange<'a>,
    /// The file that `exchange` reads, if it reads one.
    pub source: Option<&'a End>,
}

impl Passage<'_> {
    /// Moves these visits of `jobs`, which all want the same chunks. Only a read of a block file has several.
    pub fn run(&self, slots: &mut [Slot], jobs: &[&Job], visits: &[Visit]) -> Result<Failures> {
        let End { lease, direction, .. } = self.end;
        let failures = lease.with_queue(self.worker, |queue| {
            let staging = Staging { queue, gpu: self.gpu, slots };
            match &*lease.backing {
                Backing::Chunked(volume) => self.run_chunks(volume, staging, jobs, visits),
                Backing::Plain(plain) => {
                    let job = jobs[0].narrow(&jobs[0].window().with(Axis::Token, visits::hull(visits)));
                    plain.run(staging, *direction, &job, self.exchange)
                }
            }
        })?;
        Ok(failures.into_iter().map(|(tokens, cause)| (tokens, cause.within(&lease.store().name))).collect())
    }

    fn run_chunks(&self, volume: &Volume, staging: Staging<'_>, jobs: &[&Job], visits: &[Visit]) -> Result<Failures> {
        let piece = Piece::new(&volume.geometry, self.end.direction, jobs, visits)?;
        if self.end.direction == Direction::Read {
            let mut deliver = |cells: &[Cell], slot: &mut Slot| Ok((self.exchange)(piece.jobs_for(cells, slot)?)?.0);
            return piece.failures(read(volume, staging, &piece.accesses, &self.end.versions, &mut deliver)?);
        }
        let (source, mut cached_bytes) = (Filling { passage: self, volume, piece: &piece, job: jobs[0] }, 0);
        let outcomes = write(volume, staging, &piece.accesses, &source, &mut cached_bytes);
        self.worker.engine.counters.add(Counter::BufferedIoBytes, Route::File, cached_bytes);
        piece.failures(outcomes?)
    }
}

/// The source of a piece that is written to `volume`.
struct Filling<'a> {
    passage: &'a Passage<'a>,
    volume: &'a Volume,
    piece: &'a Piece<'a>,
    job: &'a Job,
}

impl Source for Filling<'_> {
    fn fill(&self, cells: &[Cell], slot: &mut Slot, outcomes: &Outcomes) -> Result<Fence> {
        let (fence, failures) = (self.passage.exchange)(self.piece.jobs_for(cells, slot)?)?;
        for (lost, cause) in failures {
            let is_harmed = |visit: &Visit| meet(&source_tokens(self.job, &visit.tokens), &lost);
            for cell in cells.iter().filter(|cell| self.piece.visits[cell.access].iter().any(is_harmed)) {
                outcomes.fail(cell.access, cause.clone());
            }
        }
        Ok(fence)
    }

    fn may_lack_blocks(&self) -> bool {
        self.passage.source.is_some()
    }

    /// A tag says what a block holds, so it follows a whole block that arrives unchanged.
    fn inherited_tag(&self, access: usize) -> Option<u64> {
        let (source, [visit]) = (self.passage.source?, self.piece.visits[access]) else { return None };
        let (from, to) = (&source.volume()?.geometry, &self.volume.geometry.dimensions);
        let part = self.job.narrow(&self.job.window().with(Axis::Token, visit.tokens.clone()));
        let read = visits::in_order(&part.src).next()?;
        let is_alike = (from.dimensions.dtype, from.dimensions.block) == (to.dtype, to.block);
        let is_unchanged = matches!(part.op, Op::Copy) && is_alike && read.region(&part.src) == from.whole();
        source.versions.get(read.block).ok().filter(|_| is_unchanged)?.tag
    }
}
