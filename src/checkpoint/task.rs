//! Runs an upload on the context's workers. Each takes a pass of consecutive pieces and one staging slot, and reads
//! into one half of the slot while the GPU empties the other.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Checkpoint;
use super::delivery::Delivery;
use super::pieces::{Piece, Schedule};
use super::reader::{Reader, SLACK};
use super::select::Selection;
use super::tensors::Place;
use crate::Route;
use crate::error::{Error, Result, error, try_collect};
use crate::metrics::counters::Counter;
use crate::metrics::log::LogLevel;
use crate::pipeline::fence::Fence;
use crate::pipeline::slots::Window;
use crate::routes::mover::Mover;
use crate::schedule::task::{Task, WorkQueue, Worker};
use crate::steps::engine::Engine;
use crate::sync::{Inherited, Mutex};

/// With halves of 1 MiB the threads queue for the driver's lock, and larger ones fall out of the cache (`load_tmpfs`).
const SLOT_BYTES: u64 = 4 << 20;
/// A small budget or a small upload is cut finer, down to this, so that every thread has a share.
const LEAST_SLOT_BYTES: u64 = 128 << 10;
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
    pieces_per_pass: u64,
    release_cache: bool,
    queue: WorkQueue,
    tally: Arc<Tally>,
}

/// A shard is open from its first piece to its last.
struct Opened {
    reader: Option<Arc<Reader>>,
    pieces_left: u64,
}

/// A worker's slot. Fields drop in this order, so the slot outlives the GPU's reading of it.
#[derive(Default)]
struct Halves {
    /// The queued moves, with their entries, of the half whose turn it is and of the other.
    pending: [Vec<(Fence, usize)>; 2],
    turn: usize,
    slot: Option<Window>,
}

impl Drop for Halves {
    fn drop(&mut self) {
        self.pending.iter_mut().flatten().for_each(|(fence, _)| _ = fence.wait(None));
    }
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
        release_cache: bool,
    ) -> Result<Self> {
        let to_gpu = targets.iter().any(|(_, place)| place.buffer.device().is_some());
        let threads = engine.threads.min(if to_gpu { MOST_GPU_THREADS } else { MOST_THREADS }) as u64;
        let bytes: u64 = selections.iter().map(|selection| selection.bytes).sum();
        // A cast makes more driver calls a piece, so it takes fewer pieces.
        let casts = to_gpu && selections.iter().any(|selection| selection.conversion.is_some());
        let most = if casts { 2 * SLOT_BYTES } else { SLOT_BYTES };
        let share = (bytes.min(engine.staging.budget()) / threads).clamp(LEAST_SLOT_BYTES, most);
        let slot_bytes = 1 << share.ilog2();
        let schedule = Schedule::new(&selections, checkpoint.shards().len(), slot_bytes / 2 - SLACK)?;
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
            release_cache,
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
        let opened = reader.take().map_or_else(|| Reader::open(&self.checkpoint.shards()[shard]).map(Arc::new), Ok)?;
        Ok(reader.insert(opened).clone())
    }

    /// Loads consecutive pieces of one shard.
    fn load_all(&self, pieces: &[Piece], halves: &mut Halves, worker: &Worker<'_>) -> Result<()> {
        let (first, last) = (&pieces[0], &pieces[pieces.len() - 1]);
        let reader = self.open(first.reads.shard).map_err(|cause| self.blame(first.moves[0].entry, cause))?;
        for piece in pieces {
            if worker.is_cancelled() {
                return Err(error!(Cancelled, "the upload was cancelled"));
            }
            halves.pending.swap(0, 1);
            halves.turn ^= 1;
            self.wait(&mut halves.pending[0])?;
            self.load(piece, &reader, halves, worker).map_err(|cause| self.blame(piece.moves[0].entry, cause))?;
        }
        if self.release_cache {
            reader.release(first.reads.span().start..last.reads.span().end);
        }
        self.retire(pieces, worker.engine).map_err(|cause| self.blame(last.moves[0].entry, cause))
    }

    fn wait(&self, pending: &mut Vec<(Fence, usize)>) -> Result<()> {
        pending.drain(..).try_for_each(|(mut step, entry)| step.wait(None).map_err(|cause| self.blame(entry, cause)))
    }

    fn load(&self, piece: &Piece, reader: &Reader, halves: &mut Halves, worker: &Worker<'_>) -> Result<()> {
        let (engine, reads) = (worker.engine, &piece.reads);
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
                let slot = halves.slot.take().map_or_else(|| worker.window(self.slot_bytes, 1), Ok)?;
                let (slot, half) = (halves.slot.insert(slot), self.slot_bytes as usize / 2);
                let start = halves.turn * half;
                // SAFETY: this half lies in the slot, and the GPU is done with it. The other half is not borrowed.
                let memory = unsafe { std::slice::from_raw_parts_mut(slot[0].place().0.as_ptr().add(start), half) };
                let staged = reader.stage(shard, reads, direct, memory)?;
                direct = staged.direct;
                for delivery in &deliveries {
                    delivery.jobs(slot[0].place().0, (start + staged.start) as u64, &mut |job| {
                        halves.pending[0].push((
                            Mover::new(engine, job.direction() != crate::plan::Direction::Host, u64::MAX)?
                                .start([job])?,
                            delivery.entry,
                        ));
                        Ok(())
                    })?;
                }
            }
        }
        let counter = if direct { Counter::DirectIoBytes } else { Counter::BufferedIoBytes };
        engine.counters.add(counter, Route::File, reads.bytes());
        self.tally.fetch_add(deliveries.iter().map(Delivery::bytes).sum(), Relaxed);
        Ok(())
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
        if self.release_cache {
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
        let mut halves = Halves::default();
        for of_one_shard in pieces.chunk_by(|a, b| a.reads.shard == b.reads.shard) {
            self.load_all(of_one_shard, &mut halves, worker)?;
        }
        halves.pending.iter_mut().try_for_each(|pending| self.wait(pending))
    }
}
