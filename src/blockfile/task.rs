//! A job with a file on one side or both, in pieces of whole file blocks.

use std::ops::Range;

use super::chunked::{self, Memo, Source, Versions, visits};
use super::geometry::PAGE;
use super::queue::Direction;
use super::store::{Backing, FileStore, Lease};
use crate::error::{Error, Result, error, require, try_vec};
use crate::layout::Axis;
use crate::memory::Buffer;
use crate::plan::Selection;
use crate::routes::mover::Mover;
use crate::schedule::task::{Task, WorkQueue, Worker};
use crate::steps::engine::Engine;
use crate::steps::job::{Job, Operand};

/// Long enough for a disk's full speed, and short enough to stay in the CPU's cache from its sum to its copy
/// (`file_read`).
const WINDOW_BYTES: usize = 1 << 20;
/// Keeps a piece's lists short where blocks are tiny.
const MOST_VISITS: u64 = 1024;

/// How far ahead a worker works.
struct Pace {
    /// Windows in flight.
    windows: usize,
    /// Its I/O runs dry at the end of a piece, but only there can an urgent transfer overtake.
    piece_bytes: u64,
}

impl Pace {
    /// More windows push a read's bytes out of the CPU's cache (`file_read`). A write has done with its window by
    /// then, and needs the depth to ride out the disk's pauses (`file_write`).
    fn of(direction: Direction) -> Self {
        match direction {
            Direction::Read => Self { windows: 4, piece_bytes: 32 << 20 },
            Direction::Write => Self { windows: 8, piece_bytes: 64 << 20 },
        }
    }
}

/// Tokens that did not arrive, counted along the source's sequence, which every step of a job shares.
pub(super) type Failures = Vec<(Range<u64>, Error)>;

/// Runs jobs in which staging has taken the file's place. An error fails everything that is unfinished.
pub(super) type Step<'a> = dyn FnMut(Vec<Job>) -> Result<Failures> + 'a;

/// One file's share of a staging slot.
pub(super) struct Area<'a> {
    pub buffer: &'a Buffer,
    /// Where `bytes` start in `buffer`.
    pub offset: usize,
    pub bytes: &'a mut [u8],
    pub window_bytes: usize,
}

/// The side of `job` that the file is on.
pub(super) fn file_side(job: &Job, direction: Direction) -> &Operand {
    if direction == Direction::Read { &job.src } else { &job.dst }
}

/// `job` with `selection`, laid over `buffer` from `offset` on, in the file's place.
pub(super) fn staged(job: Job, direction: Direction, selection: Selection, buffer: &Buffer, offset: usize) -> Job {
    let staging = Operand::within(selection, buffer, offset as u64);
    if direction == Direction::Read { Job { src: staging, ..job } } else { Job { dst: staging, ..job } }
}

/// Tokens in the job's own coordinates, as [`Failures`] counts them.
pub(super) fn source_tokens(job: &Job, tokens: &Range<u64>) -> Range<u64> {
    let first = job.src.selection.window.start(Axis::Token);
    first + tokens.start..first + tokens.end
}

pub(super) fn meet(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

/// A file that the job reads or writes.
struct End {
    lease: Lease,
    direction: Direction,
    /// Kept where one block may be read in several runs.
    versions: Option<Versions>,
    window_bytes: usize,
    windows: usize,
}

impl End {
    /// Sizes its windows for `room` bytes of staging.
    fn new(lease: Lease, direction: Direction, room: u64, revisits: bool) -> Result<Self> {
        let least = match &*lease.backing {
            Backing::Chunked(volume) => volume.geometry.largest_chunk(),
            Backing::Plain(_) => PAGE as usize,
        };
        let (name, room) = (&lease.store().name, (room - room % PAGE) as usize);
        require!(least <= room, "{name} moves {least} bytes at a time, but has {room} of staging; raise staging_bytes");
        let most = Pace::of(direction).windows;
        let window_bytes = WINDOW_BYTES.min(room / most).next_multiple_of(PAGE as usize).max(least);
        let windows = most.min(room / window_bytes);
        Ok(Self { lease, direction, versions: revisits.then(Versions::default), window_bytes, windows })
    }

    fn staging_bytes(&self) -> usize {
        self.windows * self.window_bytes
    }

    fn as_source(&self) -> Option<Source<'_>> {
        let Backing::Chunked(volume) = &*self.lease.backing else { return None };
        Some(Source { volume, versions: self.versions.as_ref()? })
    }

    /// `source` is the file that `step` reads, if it reads one.
    fn run(
        &self,
        engine: &Engine,
        job: &Job,
        area: Area<'_>,
        source: Option<&Self>,
        step: &mut Step<'_>,
    ) -> Result<Failures> {
        let memo = Memo { versions: self.versions.as_ref(), source: source.and_then(Self::as_source) };
        let failures = self.lease.with_queue(engine, |queue| match &*self.lease.backing {
            Backing::Chunked(volume) => Ok(chunked::run(volume, queue, self.direction, job, area, memo, step)),
            Backing::Plain(plain) => plain.run(queue, self.direction, job, area, step),
        })?;
        Ok(failures.into_iter().map(|(tokens, cause)| (tokens, cause.within(&self.lease.store().name))).collect())
    }
}

pub(super) struct FileTask {
    job: Job,
    /// The destination if that is a file, and else the source.
    outer: End,
    /// The source, where both are files. It is read into the destination's windows.
    inner: Option<End>,
    /// Where each piece starts among the job's tokens, and then where the last ends.
    cuts: Vec<u64>,
    queue: WorkQueue,
}

impl FileTask {
    pub fn new(engine: &Engine, job: Job) -> Result<Self> {
        let [src, dst] = job.operands().map(|side| side.cache().and_then(|cache| cache.backend_as::<FileStore>()));
        let both = src.is_some() && dst.is_some();
        let room = engine.staging.budget() / if both { 2 } else { 1 };
        let revisits = both || job.src.selection.slots;
        let src = src.map(|store| End::new(store.lease()?, Direction::Read, room, revisits)).transpose()?;
        let dst = dst.map(|store| End::new(store.lease()?, Direction::Write, room, false)).transpose()?;
        let (outer, inner) = match (dst, src) {
            (Some(dst), src) => (dst, src),
            (None, src) => (src.ok_or_else(|| error!(Internal, "a file's task has no file"))?, None),
        };
        let (queue, threads) = outer.lease.store().line(engine, outer.direction);
        let cuts = cut(&job, &outer, threads as u64).map_err(|cause| cause.within(&outer.lease.store().name))?;
        Ok(Self { job, outer, inner, cuts, queue })
    }

    /// The destination positions that hold these tokens of the job.
    fn positions_of(&self, tokens: Range<u64>) -> Range<usize> {
        self.job.dst.selection.narrow(&self.job.window().with(Axis::Token, tokens)).positions()
    }
}

/// Checks each write, and cuts the job between blocks so that every worker has a share.
fn cut(job: &Job, end: &End, threads: u64) -> Result<Vec<u64>> {
    let side = file_side(job, end.direction);
    let (bytes, tokens) = (side.selection.bytes(), job.window().count(Axis::Token));
    let piece_bytes = (bytes / threads).clamp(WINDOW_BYTES as u64, Pace::of(end.direction).piece_bytes);
    let least = piece_bytes.div_ceil(MOST_VISITS).max(PAGE);
    let most = (bytes + side.selection.ids.len() * least) / piece_bytes + 2;
    let (mut cuts, mut filled) = (try_vec(most as usize, "pieces")?, piece_bytes);
    for (access, visited) in visits(side) {
        if let (Backing::Chunked(volume), Direction::Write) = (&*end.lease.backing, end.direction) {
            let checked = volume.geometry.check_write(&access.region, access.tag.is_some());
            checked.map_err(|cause| cause.within(format_args!("block {}", access.block)))?;
        }
        if filled >= piece_bytes {
            cuts.push(visited.start);
            filled = 0;
        }
        filled += (bytes / tokens * (visited.end - visited.start)).max(least);
    }
    cuts.push(tokens);
    Ok(cuts)
}

impl Task for FileTask {
    fn queue(&self) -> WorkQueue {
        self.queue
    }

    fn pieces(&self) -> usize {
        self.cuts.len() - 1
    }

    fn positions(&self, _: usize, pieces: Range<usize>) -> Range<usize> {
        self.positions_of(self.cuts[pieces.start]..self.cuts[pieces.end])
    }

    fn run(&self, piece: usize, worker: &Worker<'_>) -> Result<()> {
        let (engine, split) = (worker.engine, self.outer.staging_bytes());
        let total = split + self.inner.as_ref().map_or(0, End::staging_bytes);
        // One slot for both files, because waiting for a second could deadlock.
        let mut window = worker.window(total as u64, 1)?;
        let slot = &mut window[0];
        let buffer = &slot.place().0.clone();
        let mover = Mover::new(engine, self.job.direction() != crate::plan::Direction::Host, self.job.bytes())?;
        let (outer_bytes, inner_bytes) = slot.as_mut_slice()[..total].split_at_mut(split);
        let mut may_stop = true;
        let mut in_memory = |jobs: Vec<Job>| {
            if may_stop && worker.is_cancelled() {
                return Err(error!(Cancelled, "the transfer was cancelled"));
            }
            // A write voids its blocks as it begins, so stopping would leave them neither old nor new.
            may_stop = self.outer.direction == Direction::Read;
            mover.start(jobs)?.wait(mover.gpu()).map(|()| Failures::new())
        };
        let mut step = |jobs: Vec<Job>| {
            let Some(inner) = &self.inner else { return in_memory(jobs) };
            let mut failures = Failures::new();
            for job in jobs {
                let area = Area { buffer, offset: split, bytes: inner_bytes, window_bytes: inner.window_bytes };
                failures.extend(inner.run(engine, &job, area, None, &mut in_memory)?);
            }
            Ok(failures)
        };
        let job = self.job.narrow(&self.job.window().with(Axis::Token, self.cuts[piece]..self.cuts[piece + 1]));
        let area = Area { buffer, offset: 0, bytes: outer_bytes, window_bytes: self.outer.window_bytes };
        let first = self.job.src.selection.window.start(Axis::Token);
        for (tokens, cause) in self.outer.run(engine, &job, area, self.inner.as_ref(), &mut step)? {
            worker.fail(0, self.positions_of(tokens.start - first..tokens.end - first), cause);
        }
        Ok(())
    }
}
