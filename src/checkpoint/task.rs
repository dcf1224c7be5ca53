//! Runs an upload on the context's workers. Each takes a pass of consecutive pieces and a window of two slots, and
//! reads into one while the GPU empties the other.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::catalog::Checkpoint;
use super::delivery::{self, Delivery};
use super::pace::{MOST_THREADS, Pace, SLOTS};
use super::pieces::{Piece, Schedule};
use super::reader::{PageCache, Reader, SLACK};
use super::scaling::{self, ScaledMove, Scaling};
use super::select::Selection;
use super::tensors::Place;
use crate::api::context::Context;
use crate::api::request::{Order, TransferOptions};
use crate::api::transfer::Transfer;
use crate::cuda::Stream;
use crate::error::{Error, ErrorKind, Result};
use crate::metrics::counters::Counter;
use crate::metrics::flows::Flow;
use crate::metrics::log::LogLevel;
use crate::pipeline::chain::{self, Step};
use crate::pipeline::fence::Fence;
use crate::pipeline::slots::Slot;
use crate::plan::Route;
use crate::routes::mover::Mover;
use crate::schedule::task::{Task, WorkQueue, Worker};
use crate::steps::engine::Engine;
use crate::steps::lanes::Feed;
use crate::sync::{Inherited, Mutex};

/// Bytes that have been written or queued.
pub(super) type Tally = AtomicU64;

pub(super) struct LoadTask {
    checkpoint: Checkpoint,
    selections: Vec<Selection>,
    /// For each entry, its tensor's position in the checkpoint and its destination.
    targets: Vec<(usize, Place)>,
    schedule: Schedule,
    /// Those that it reads, by their number.
    files: BTreeMap<usize, Mutex<Opened>>,
    pace: Pace,
    page_cache: PageCache,
    /// Whether no later load of the same stream reads its files.
    is_last_of_files: bool,
    queue: WorkQueue,
    tally: Arc<Tally>,
}

/// A shard is open from its first piece to its last.
struct Opened {
    reader: Option<Arc<Reader>>,
    pieces_left: u64,
}

/// Uploads share their threads, but not with copies, which a stalled disk would hold up.
fn queue(threads: usize) -> WorkQueue {
    static QUEUES: Inherited<[Option<WorkQueue>; MOST_THREADS]> = Inherited::new([None; MOST_THREADS]);
    QUEUES.with(|queues| *queues[threads - 1].get_or_insert_with(|| WorkQueue::new(threads)))
}

impl LoadTask {
    pub fn new(
        engine: &Engine,
        checkpoint: &Checkpoint,
        selections: Vec<Selection>,
        targets: Vec<(usize, Place)>,
        pace: Pace,
        page_cache: PageCache,
    ) -> Result<Self> {
        let capacity = pace.slot_bytes - SLACK - scaling::room(&selections, pace.slot_bytes);
        let schedule = Schedule::new(&selections, capacity)?;
        engine.staging.reserve(pace.slot_bytes, SLOTS)?;
        let on_gpu = selections.iter().zip(&targets).filter(|(_, (_, place))| place.buffer.device().is_some());
        delivery::prepare(engine, on_gpu.map(|(selection, _)| selection))?;
        let unopened = |(&shard, &pieces_left)| (shard, Mutex::new(Opened { reader: None, pieces_left }));
        Ok(Self {
            checkpoint: checkpoint.clone(),
            files: schedule.pieces_of_shard.iter().map(unopened).collect(),
            queue: queue(pace.threads),
            tally: Arc::default(),
            selections,
            targets,
            schedule,
            pace,
            page_cache,
            is_last_of_files: true,
        })
    }

    /// For a batch of a stream. Only a file's last does what is done once a file.
    pub fn last_of_files(self, is_last_of_files: bool) -> Self {
        Self { is_last_of_files, ..self }
    }

    pub fn tally(&self) -> Arc<Tally> {
        self.tally.clone()
    }

    /// Starts it, after the work now queued on a stream if there is one. The transfer's positions are the entries that
    /// are not empty, in the order of the files, and there must be one.
    pub fn submit(self, context: &Context, after: Option<Stream>) -> Result<Transfer> {
        let (positions, options) = (self.schedule.positions(0..self.schedule.pieces).end, TransferOptions::default());
        let bytes = self.selections.iter().map(|selection| selection.bytes).sum();
        let mut batch = context.batch(after.map_or(Order::Unordered, Order::After), &options)?;
        batch.add_task(Arc::new(self), Route::File, Flow::Read, positions, bytes)?;
        batch.submit()
    }

    fn pieces_of(&self, passes: Range<usize>) -> Range<u64> {
        let per_pass = self.pace.pieces_per_pass;
        passes.start as u64 * per_pass..self.schedule.pieces.min(passes.end as u64 * per_pass)
    }

    fn blame(&self, entry: usize, cause: Error) -> Error {
        let tensor = &self.checkpoint.tensors()[self.targets[entry].0];
        cause.within(format_args!("{:?}: tensor {:?}", self.checkpoint.shards()[tensor.shard].path, tensor.name))
    }

    fn open(&self, shard: usize) -> Result<Arc<Reader>> {
        let reader = &mut self.files[&shard].lock().reader;
        let opened = reader
            .take()
            .map_or_else(|| Reader::open(&self.checkpoint.shards()[shard], self.page_cache).map(Arc::new), Ok)?;
        Ok(reader.insert(opened).clone())
    }

    /// Loads consecutive pieces of one shard.
    fn load_all(&self, pieces: &[Piece], slots: &mut [Slot], mover: &Mover<'_>, worker: &Worker<'_>) -> Result<()> {
        let (first, last) = (&pieces[0], &pieces[pieces.len() - 1]);
        // It is also the one that a failure of the GPU is laid to, which shows only at a later wait.
        let mut latest = first;
        let loaded = self.open(first.reads.shard).and_then(|reader| {
            let mut load = |number: &mut usize, slot: &mut Slot| {
                latest = &pieces[*number];
                self.load(latest, &reader, slot, mover, worker.engine)
            };
            let numbers = (0..pieces.len()).map(|number| worker.check_cancelled().map(|()| number));
            chain::run(mover.gpu(), slots, numbers, &mut [Step::Host(&mut load)])?;
            if self.page_cache == PageCache::Release {
                reader.release(first.reads.span().start..last.reads.span().end);
            }
            self.retire(pieces, worker.engine)
        });
        loaded.map_err(|cause| self.blame(latest.moves[0].entry, cause))
    }

    /// Reads on this thread, since a read from the page cache is a copy by the CPU, and starts the delivery.
    fn load(
        &self,
        piece: &Piece,
        reader: &Reader,
        slot: &mut Slot,
        mover: &Mover<'_>,
        engine: &Engine,
    ) -> Result<Fence> {
        let (reads, mut jobs) = (&piece.reads, Vec::new());
        let shard = &self.checkpoint.shards()[reads.shard];
        let deliveries = Delivery::of(piece, &self.selections, |entry| &self.targets[entry].1);
        let (mut direct, mut start) = (reader.is_cold(reads), 0);
        match &deliveries[..] {
            [only] if !direct && only.is_plain_copy_to_host(reads.bytes()) => {
                // SAFETY: the range was checked to lie in a writable buffer, which no other piece or entry touches.
                let memory =
                    unsafe { std::slice::from_raw_parts_mut(only.address() as *mut u8, reads.bytes() as usize) };
                reader.read_buffered(shard, reads, memory)?;
            }
            _ => {
                let staged = reader.stage(shard, reads, direct, slot.as_mut_slice())?;
                (direct, start) = (staged.direct, staged.start as u64);
                deliveries.iter().try_for_each(|delivery| delivery.add_jobs(slot, start, &mut jobs))?;
            }
        }
        let scaled = ScaledMove::of(piece, &self.selections, |entry| &self.targets[entry].1, start);
        let (checkpoint, page_cache) = (&self.checkpoint, self.page_cache);
        let scaling = Scaling { engine, mover, checkpoint, page_cache, open: (reads.shard, reader) };
        let fence = scaling.start(scaled, slot, start + reads.bytes(), mover.start(jobs)?)?;
        let counter = if direct { Counter::DirectIoBytes } else { Counter::BufferedIoBytes };
        engine.counters.add(counter, Route::File, reads.bytes());
        self.tally.fetch_add(deliveries.iter().map(Delivery::bytes).sum(), Relaxed);
        Ok(fence)
    }

    /// Counts pieces of a shard as read, and closes it after its last.
    fn retire(&self, pieces: &[Piece], engine: &Engine) -> Result<()> {
        let number = pieces[0].reads.shard;
        let (shard, mut file) = (&self.checkpoint.shards()[number], self.files[&number].lock());
        file.pieces_left -= pieces.len() as u64;
        let Some(reader) = (file.pieces_left == 0).then(|| file.reader.take()).flatten() else { return Ok(()) };
        drop(file);
        if self.is_last_of_files && reader.direct_refused() {
            engine.counters.add(Counter::BufferedIoFallbacks, Route::File, 1);
            engine.log(
                LogLevel::Warning,
                format_args!("{:?}: direct I/O was refused; the page cache served", shard.path),
            );
        }
        if self.is_last_of_files && self.page_cache == PageCache::Release {
            // Large folios that straddle two passes are left until now.
            reader.release(0..shard.bytes);
        }
        reader.check_unchanged(shard)
    }
}

impl Task for LoadTask {
    fn queue(&self) -> WorkQueue {
        self.queue
    }

    fn pieces(&self) -> usize {
        self.schedule.pieces.div_ceil(self.pace.pieces_per_pass) as usize
    }

    fn positions(&self, _: usize, passes: Range<usize>) -> Range<usize> {
        self.schedule.positions(self.pieces_of(passes))
    }

    fn run(&self, pass: usize, worker: &Worker<'_>) -> Result<()> {
        let numbers = self.pieces_of(pass..pass + 1);
        let pieces: Vec<Piece> = numbers.map(|number| self.schedule.piece(&self.selections, number)).collect();
        let mut slots = worker.window(self.pace.slot_bytes, SLOTS)?;
        let mover = Mover::new(worker.engine, self.pace.to_gpu, u64::MAX)?.with_feed(Feed::LOADER);
        let mut by_shard = pieces.chunk_by(|a, b| a.reads.shard == b.reads.shard);
        by_shard.try_for_each(|pieces| self.load_all(pieces, &mut slots, &mover, worker))
    }
}

/// After the end of a load's transfer: why the first tensor failed that was not merely cancelled.
pub(super) fn first_failure(transfer: &Transfer) -> Option<Error> {
    let statuses = transfer.statuses(0).ok()?;
    let position = statuses.iter().position(|status| status.is_some_and(|kind| kind != ErrorKind::Cancelled))?;
    transfer.reason(0, position).ok()?
}
