//! Jobs with a file on one side or both, in pieces of whole file blocks.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use super::chunked::file_side;
use super::geometry::{PAGE, Region};
use super::passage::{End, Passage};
use super::read::Versions;
use super::store::FileStore;
use super::visits::{self, Failures, Visit};
use crate::error::{Result, error, require, try_collect, try_gather};
use crate::io::queue::Direction;
use crate::layout::Axis;
use crate::memory::Tier;
use crate::pipeline::fence::Fence;
use crate::plan::Route;
use crate::routes::mover::Mover;
use crate::schedule::task::{Backend, Task, WorkQueue, Worker};
use crate::steps::engine::Engine;
use crate::steps::job::{Job, Operand};

/// How far ahead a worker works.
struct Pace {
    slot_bytes: u64,
    slots: u64,
    /// Its I/O runs dry at the end of a piece, but only there can an urgent transfer overtake.
    piece_bytes: u64,
}

impl Pace {
    fn of(direction: Direction, uses_gpu: bool) -> Self {
        match direction {
            // Each tile costs several driver calls, which threads cannot make at once.
            Direction::Read if uses_gpu => Self { slot_bytes: 4 << 20, slots: 4, piece_bytes: 32 << 20 },
            Direction::Write if uses_gpu => Self { slot_bytes: 4 << 20, slots: 4, piece_bytes: 64 << 20 },
            // A slot is long enough for a disk's full speed. More or larger ones would fall out of the CPU's cache
            // between the sum and the copy (`file_read`).
            Direction::Read => Self { slot_bytes: 1 << 20, slots: 4, piece_bytes: 32 << 20 },
            // A write needs more depth, to ride out the disk's pauses (`file_write`).
            Direction::Write => Self { slot_bytes: 1 << 20, slots: 6, piece_bytes: 64 << 20 },
        }
    }
}

impl Backend for FileStore {
    fn tier(&self) -> Tier {
        Tier::File
    }

    fn route(&self) -> Route {
        Route::File
    }

    fn identity(&self) -> Option<u64> {
        self.identity
    }

    fn is_read_only(&self) -> bool {
        !self.writable
    }

    fn layer_grain(&self, is_written: bool) -> u64 {
        let dimensions = self.header.as_ref().map(|header| header.dimensions);
        dimensions.map_or(1, |each| if is_written { each.part_layers } else { each.read_layers() })
    }

    fn task(self: Arc<Self>, engine: &Arc<Engine>, jobs: Vec<Job>) -> Result<Arc<dyn Task>> {
        Ok(Arc::new(FileTask::new(engine, jobs)?))
    }
}

/// The file on one side of a job, if there is one. `name` starts that side's arguments.
fn end_of(side: &Operand, name: &str, direction: Direction) -> Result<Option<End>> {
    let Some(store) = side.cache().and_then(|cache| cache.backend_as::<FileStore>()) else {
        let refusal = || error!(Unsupported, "a file and a remote cache cannot exchange blocks; copy through memory");
        return if side.has_backend() { Err(refusal()) } else { Ok(None) };
    };
    let can_keep_tags = side.tags.is_none() || store.header.is_some();
    require!(can_keep_tags, "{name}_tags are given, but {} holds plain bytes and no tags", store.name);
    Ok(Some(End { lease: store.lease()?, direction, versions: Versions::default() }))
}

/// A block file's are gathered by block, and those of a write are checked.
fn visits_of(end: &End, job: &Job) -> Result<Vec<Visit>> {
    let side = file_side(job, end.direction);
    let Some(volume) = end.volume() else { return try_gather(visits::in_order(side), "runs of tokens") };
    for visit in visits::in_order(side).take_while(|_| end.direction == Direction::Write) {
        let checked = volume.geometry.check_write(&visit.region(side), visit.tag.is_some());
        checked.map_err(|cause| cause.within(format_args!("{}: block {}", end.lease.store().name, visit.block)))?;
    }
    visits::gathered(side)
}

struct FileTask {
    jobs: Vec<Job>,
    /// The destination if that is a file, and else the source.
    outer: End,
    /// The source, where both are files. It is read into the destination's slots.
    inner: Option<End>,
    /// Those of every job.
    visits: Vec<Visit>,
    /// Where each piece starts among them, and then where the last ends.
    cuts: Vec<usize>,
    /// For each file. Both share one window, because waiting for a second could deadlock.
    slots: usize,
    slot_bytes: u64,
    uses_gpu: bool,
    bytes: u64,
    queue: WorkQueue,
}

impl FileTask {
    fn new(engine: &Engine, jobs: Vec<Job>) -> Result<Self> {
        let src = end_of(&jobs[0].src, "src", Direction::Read)?;
        let (outer, inner) = match end_of(&jobs[0].dst, "dst", Direction::Write)? {
            Some(dst) => (dst, src),
            None => (src.ok_or_else(|| error!(Internal, "a file's task has no file"))?, None),
        };
        let uses_gpu = jobs.iter().any(Mover::needs_gpu);
        let (pace, files) = (Pace::of(outer.direction, uses_gpu), 1 + inner.iter().len());
        let room = engine.staging.budget() / files as u64;
        let mut slot_bytes = pace.slot_bytes.min(room / pace.slots).next_multiple_of(PAGE);
        for end in inner.iter().chain([&outer]) {
            let least = end.volume().map_or(PAGE, |volume| volume.geometry.largest_chunk() as u64);
            let name = &end.lease.store().name;
            require!(
                least <= room,
                "{name} moves {least} bytes at a time, but has {room} of staging; raise staging_bytes"
            );
            slot_bytes = slot_bytes.max(least);
        }
        let slots = pace.slots.min(room / slot_bytes) as usize;

        let (queue, threads) = outer.lease.store().workers(engine, outer.direction);
        let bytes =
            jobs.iter().map(|job| file_side(job, outer.direction).selection.bytes()).fold(0, u64::saturating_add);
        let piece_bytes = (bytes / threads as u64).clamp(pace.slot_bytes, pace.piece_bytes);
        let per_block = file_side(&jobs[0], outer.direction).layout().extent(Axis::Token);
        let visits = visits_of(&outer, &jobs[0])?;
        let cuts = visits::cuts(&visits, bytes / jobs[0].window().count(Axis::Token), per_block, piece_bytes)?;

        engine.staging.reserve(slot_bytes, files * slots)?;
        jobs.iter().try_for_each(|job| Mover::prepare(engine, job))?;
        Ok(Self { jobs, outer, inner, visits, cuts, slots, slot_bytes, uses_gpu, bytes, queue })
    }

    fn visits_in(&self, pieces: Range<usize>) -> &[Visit] {
        &self.visits[self.cuts[pieces.start]..self.cuts[pieces.end]]
    }

    /// The destination positions that hold these tokens of a job.
    fn positions_of(&self, job: usize, tokens: Range<u64>) -> Range<usize> {
        let job = &self.jobs[job];
        job.dst.selection.narrow(&job.window().with(Axis::Token, tokens)).positions()
    }

    /// The rows of the chunks that a job reads in its first visit. Where these are equal, so are all its chunks.
    fn chunks_of(&self, job: usize) -> Option<[(u64, u64); 4]> {
        let region = self.visits[0].region(file_side(&self.jobs[job], self.outer.direction));
        let Region(rows) = self.outer.volume()?.geometry.dimensions.widen(&region);
        Some(rows.map(|rows| (rows.start, rows.end)))
    }
}

impl Task for FileTask {
    fn queue(&self) -> WorkQueue {
        self.queue
    }

    fn pieces(&self) -> usize {
        self.cuts.len() - 1
    }

    fn positions(&self, job: usize, pieces: Range<usize>) -> Range<usize> {
        self.positions_of(job, visits::hull(self.visits_in(pieces)))
    }

    fn run(&self, piece: usize, worker: &Worker<'_>) -> Result<()> {
        let mut window = worker.window(self.slot_bytes, self.slots * (1 + self.inner.iter().len()))?;
        let (slots, inner_slots) = window.split_at_mut(self.slots);
        let (mover, inner_slots) = (Mover::new(worker.engine, self.uses_gpu, self.bytes)?, RefCell::new(inner_slots));
        worker.check_cancelled()?;
        let with_memory = |jobs: Vec<Job>| {
            // A write voids its blocks as it begins, so stopping would leave them neither old nor new.
            if self.outer.direction == Direction::Read {
                worker.check_cancelled()?;
            }
            Ok((mover.start(jobs)?, Failures::new()))
        };
        let exchange = |jobs: Vec<Job>| {
            let Some(end) = &self.inner else { return with_memory(jobs) };
            let passage = Passage { worker, gpu: None, end, exchange: &with_memory, source: None };
            let mut failures = Failures::new();
            for job in &jobs {
                failures.extend(passage.run(&mut inner_slots.borrow_mut(), &[job], &visits_of(end, job)?)?);
            }
            Ok((Fence::Passed, failures))
        };
        let (end, source) = (&self.outer, self.inner.as_ref());
        let passage = Passage { worker, gpu: mover.gpu(), end, exchange: &exchange, source };

        // Jobs that want other chunks go apart, so that none fails for a chunk that it does not need.
        let mut numbers = try_collect(0..self.jobs.len(), "copies")?;
        numbers.sort_unstable_by_key(|&job| self.chunks_of(job));
        let first = self.jobs[0].src.selection.window.start(Axis::Token);
        for alike in numbers.chunk_by(|&a, &b| self.chunks_of(a) == self.chunks_of(b)) {
            let jobs = try_collect(alike.iter().map(|&job| &self.jobs[job]), "copies")?;
            for (tokens, cause) in passage.run(slots, &jobs, self.visits_in(piece..piece + 1))? {
                for &job in alike {
                    worker.fail(job, self.positions_of(job, tokens.start - first..tokens.end - first), cause.clone());
                }
            }
        }
        Ok(())
    }
}
