//! Runs an upload on the context's workers. Each takes a pass of consecutive pieces and a window of two slots, and
//! reads into one while the GPU empties the other.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::catalog::Checkpoint;
use super::delivery::{self, Delivery};
use super::pieces::{Piece, Schedule};
use super::reader::{PageCache, Reader, SLACK};
use super::select::Selection;
use super::tensors::Place;
use crate::error::{Error, Result, try_collect};
use crate::metrics::counters::Counter;
use crate::metrics::log::LogLevel;
use crate::pipeline::chain::{self, Step};
use crate::pipeline::fence::Fence;
use crate::pipeline::slots::Slot;
use crate::plan::Route;
use crate::routes::mover::Mover;
use crate::schedule::task::{Task, WorkQueue, Worker};
use crate::steps::engine::Engine;
use crate::sync::{Inherited, Mutex};

const SLOTS: usize = 2;
/// With slots of 1 MiB the threads queue for the driver's lock, and larger ones fall out of the cache (`load_tmpfs`).
const SLOT_BYTES: u64 = 2 << 20;
/// A small budget or a small upload is cut finer, down to this, so that every thread has a share.
const LEAST_SLOT_BYTES: u64 = 64 << 10;
/// A pass ends with a wait for the GPU, which this many pieces hide (`load_tmpfs`).
const MOST_PIECES_PER_PASS: u64 = 8;
const MOST_THREADS: usize = 64;
/// Enough to use up the memory's bandwidth, and on 16 cores it leaves one for the driver's thread (`load_tmpfs`).
const MOST_GPU_THREADS: usize = 15;

/// Bytes that have been written or queued.
pub(super) type Tally = AtomicU64;

pub(super) struct LoadTask {
    checkpoint: Checkpoint,
    selections: Vec<Selection>,
    /// For each entry, its tensor's position in the checkpoint and its destination.
    targets: Vec<(usize, Place)>,
    schedule: Schedule,
    files: Vec<Mutex<Opened>>,
    slot_bytes: u64,
    to_gpu: bool,
    pieces_per_pass: u64,
    page_cache: PageCache,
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
        page_cache: PageCache,
    ) -> Result<Self> {
        let to_gpu = targets.iter().any(|(_, place)| place.buffer.device().is_some());
        let threads = engine.threads.min(if to_gpu { MOST_GPU_THREADS } else { MOST_THREADS }) as u64;
        let bytes: u64 = selections.iter().map(|selection| selection.bytes).sum();
        // A cast makes more driver calls a piece, so it takes fewer pieces.
        let casts = to_gpu && selections.iter().any(|selection| selection.conversion.is_some());
        let most = if casts { 2 * SLOT_BYTES } else { SLOT_BYTES };
        let share = (bytes.min(engine.staging.budget()) / threads / SLOTS as u64).clamp(LEAST_SLOT_BYTES, most);
        let slot_bytes = 1 << share.ilog2();
        let schedule = Schedule::new(&selections, checkpoint.shards().len(), slot_bytes - SLACK)?;
        engine.staging.reserve(slot_bytes, SLOTS)?;
        let on_gpu = selections.iter().zip(&targets).filter(|(_, (_, place))| place.buffer.device().is_some());
        delivery::prepare(engine, on_gpu.map(|(selection, _)| selection))?;
        let files =
            schedule.pieces_of_shard.iter().map(|&pieces_left| Mutex::new(Opened { reader: None, pieces_left }));
        Ok(Self {
            checkpoint: checkpoint.clone(),
            files: try_collect(files, "shards")?,
            pieces_per_pass: (schedule.pieces / (4 * threads)).clamp(1, MOST_PIECES_PER_PASS),
            queue: queue(threads as usize),
            tally: Arc::default(),
            selections,
            targets,
            schedule,
            slot_bytes,
            to_gpu,
            page_cache,
        })
    }

    pub fn tally(&self) -> Arc<Tally> {
        self.tally.clone()
    }

    /// How many entries are not empty. They are the transfer's positions, in the order of the files.
    pub fn entries(&self) -> usize {
        self.schedule.positions(0..self.schedule.pieces).end
    }

    fn pieces_of(&self, passes: Range<usize>) -> Range<u64> {
        passes.start as u64 * self.pieces_per_pass..self.schedule.pieces.min(passes.end as u64 * self.pieces_per_pass)
    }

    fn blame(&self, entry: usize, cause: Error) -> Error {
        let tensor = &self.checkpoint.tensors()[self.targets[entry].0];
        cause.within(format_args!("{:?}: tensor {:?}", self.checkpoint.shards()[tensor.shard].path, tensor.name))
    }

    fn open(&self, shard: usize) -> Result<Arc<Reader>> {
        let reader = &mut self.files[shard].lock().reader;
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
        let mut direct = reader.is_cold(reads);
        match &deliveries[..] {
            [only] if !direct && only.is_plain_copy_to_host(reads.bytes()) => {
                // SAFETY: the range was checked to lie in a writable buffer, which no other piece or entry touches.
                let memory =
                    unsafe { std::slice::from_raw_parts_mut(only.address() as *mut u8, reads.bytes() as usize) };
                reader.read_buffered(shard, reads, memory)?;
            }
            _ => {
                let staged = reader.stage(shard, reads, direct, slot.as_mut_slice())?;
                direct = staged.direct;
                deliveries.iter().try_for_each(|delivery| delivery.add_jobs(slot, staged.start as u64, &mut jobs))?;
            }
        }
        let fence = mover.start(jobs)?;
        let counter = if direct { Counter::DirectIoBytes } else { Counter::BufferedIoBytes };
        engine.counters.add(counter, Route::File, reads.bytes());
        self.tally.fetch_add(deliveries.iter().map(Delivery::bytes).sum(), Relaxed);
        Ok(fence)
    }

    /// Counts pieces of a shard as read, and closes it after its last.
    fn retire(&self, pieces: &[Piece], engine: &Engine) -> Result<()> {
        let number = pieces[0].reads.shard;
        let (shard, mut file) = (&self.checkpoint.shards()[number], self.files[number].lock());
        file.pieces_left -= pieces.len() as u64;
        let Some(reader) = (file.pieces_left == 0).then(|| file.reader.take()).flatten() else { return Ok(()) };
        drop(file);
        if reader.direct_refused() {
            engine.counters.add(Counter::BufferedIoFallbacks, Route::File, 1);
            engine.log(
                LogLevel::Warning,
                format_args!("{:?}: direct I/O was refused; the page cache served", shard.path),
            );
        }
        if self.page_cache == PageCache::Release {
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
        self.schedule.pieces.div_ceil(self.pieces_per_pass) as usize
    }

    fn positions(&self, _: usize, passes: Range<usize>) -> Range<usize> {
        self.schedule.positions(self.pieces_of(passes))
    }

    fn run(&self, pass: usize, worker: &Worker<'_>) -> Result<()> {
        let numbers = self.pieces_of(pass..pass + 1);
        let pieces: Vec<Piece> = numbers.map(|number| self.schedule.piece(&self.selections, number)).collect();
        let mut slots = worker.window(self.slot_bytes, SLOTS)?;
        let mover = Mover::new(worker.engine, self.to_gpu, u64::MAX)?;
        let mut by_shard = pieces.chunk_by(|a, b| a.reads.shard == b.reads.shard);
        by_shard.try_for_each(|pieces| self.load_all(pieces, &mut slots, &mover, worker))
    }
}
