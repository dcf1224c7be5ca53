//! What host threads run, and what a feature implements to add a tier.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::error::{Error, Result, error};
use crate::memory::Tier;
use crate::pipeline::slots::Window;
use crate::plan::{Direction, Route};
use crate::steps::engine::Engine;
use crate::steps::job::Job;
use crate::steps::lanes::SHARED_LANES;

/// Pieces that may have this many threads, whatever other queues have. So a stall in one holds up no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WorkQueue {
    key: QueueKey,
    pub(super) threads: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum QueueKey {
    Errands,
    Starts,
    Io,
    Admissions,
    Puts,
    Host(Direction),
    Gpu(Direction),
    Flushes(usize),
    Own(u64),
}

impl WorkQueue {
    /// Errands mostly wait, for the driver or for the caller's callback.
    pub(super) const ERRANDS: Self = Self { key: QueueKey::Errands, threads: 8 };
    /// For queueing work behind a caller's stream, where the driver may hold a thread for as long as that is stalled.
    pub(super) const STARTS: Self = Self { key: QueueKey::Starts, threads: 64 };

    /// For writes across the link into pools with a budget. Some measure while the others keep the link full
    /// (`packed_budget`).
    pub const ADMISSIONS: Self = Self { key: QueueKey::Admissions, threads: 4 };

    /// For puts across the link into a store. Some find room and finish blocks while the others keep the link full
    /// (`store_memory`).
    pub const PUTS: Self = Self { key: QueueKey::Puts, threads: 6 };

    /// For the reads and writes of all files, where io_uring is refused.
    const IO: Self = Self { key: QueueKey::Io, threads: 32 };

    /// A queue that differs from every other, for one file or peer.
    pub fn new(threads: usize) -> Self {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
        Self { key: QueueKey::Own(NEXT_KEY.fetch_add(1, Relaxed)), threads: threads.max(1) }
    }

    /// The same with so few threads that their windows leave half of the staging to others, should they all stall.
    pub fn within_staging(self, engine: &Engine, window_bytes: u64) -> Self {
        let windows = engine.staging.budget() / 2 / window_bytes.max(1);
        // Few counts, since each makes a queue of its own.
        Self { threads: self.threads.min(1 << windows.max(1).ilog2()), ..self }
    }

    pub fn of_host(direction: Direction, threads: usize) -> Self {
        Self { key: QueueKey::Host(direction), threads }
    }

    /// For the flushes of the file at this address, which gain nothing from running side by side.
    pub fn of_flushes(file: usize) -> Self {
        Self { key: QueueKey::Flushes(file), threads: 1 }
    }

    pub(super) fn of_gpu(direction: Direction) -> Self {
        Self { key: QueueKey::Gpu(direction), threads: SHARED_LANES }
    }
}

/// Work in pieces. They start in order, on several threads at once; priority and cancel act between them.
///
/// A task is dropped before its transfer reports an end.
pub(crate) trait Task: Send + Sync {
    fn queue(&self) -> WorkQueue;

    fn pieces(&self) -> usize;

    /// The destination positions of its `job`th job that these pieces write any part of.
    fn positions(&self, job: usize, pieces: Range<usize>) -> Range<usize>;

    /// Runs one piece, and returns only when nothing more can touch the caller's memory.
    ///
    /// An error fails the piece and abandons the rest of the transfer. [`Worker::fail`] fails positions alone.
    fn run(&self, piece: usize, worker: &Worker<'_>) -> Result<()>;

    /// Whether the task is over so soon that the submitting thread should run it.
    fn is_brief(&self) -> bool {
        false
    }
}

/// What keeps the bytes of a cache that is not in this process's memory.
pub(crate) trait Backend: Any + Send + Sync {
    fn tier(&self) -> Tier;

    fn route(&self) -> Route;

    fn is_read_only(&self) -> bool;

    /// A value that is equal for all handles to the same blocks, so that races between them are found.
    fn identity(&self) -> Option<u64> {
        None
    }

    /// How many layers it reads as one, or if it `is_written` writes as one, from layer 0 on. Asking for fewer costs
    /// as much, or is refused.
    fn layer_grain(&self, _is_written: bool) -> u64 {
        1
    }

    /// Checks jobs that have this backend on one side or both, reserves their staging, and makes their task. It must
    /// write nothing. With two backends, the destination's is asked.
    ///
    /// No job is empty, and their ids are on the host. There are several only where the layer grain is above 1: then
    /// all go into memory, and read the same ids, tokens and tags from the same grains of layers.
    fn task(self: Arc<Self>, engine: &Arc<Engine>, jobs: Vec<Job>) -> Result<Arc<dyn Task>>;
}

/// Work that belongs to no queue of pieces, such as freeing memory.
pub(crate) type Errand = Box<dyn FnOnce() + Send>;

/// A transfer, as its pieces see it.
pub(crate) trait Owner: Send + Sync {
    fn is_abandoned(&self) -> bool;

    fn send(&self, queue: WorkQueue, errand: Errand);
}

/// What a piece may ask of the thread that runs it.
pub(crate) struct Worker<'a> {
    pub engine: &'a Arc<Engine>,
    /// A fence may keep it, but not past the piece's end.
    pub owner: Arc<dyn Owner>,
    pub(super) report: &'a dyn Fn(usize, Range<usize>, Error),
}

impl Worker<'_> {
    /// Whether the transfer was cancelled or abandoned. A long piece may then stop with a `Cancelled` error.
    pub fn is_cancelled(&self) -> bool {
        self.owner.is_abandoned()
    }

    pub fn check_cancelled(&self) -> Result<()> {
        if self.is_cancelled() { Err(error!(Cancelled, "the transfer was cancelled")) } else { Ok(()) }
    }

    /// Has another of the context's threads wait for a disk, or does it here if none can be started.
    pub fn send_io(&self, errand: Errand) {
        self.owner.send(WorkQueue::IO, errand);
    }

    /// Waits for staging. Hold no other window meanwhile.
    pub fn window(&self, slot_bytes: u64, slots: usize) -> Result<Window> {
        self.engine.staging.take(slot_bytes, slots, || self.is_cancelled())
    }

    /// Records that these destination positions of the `job`th job did not arrive. The rest of the transfer goes on.
    pub fn fail(&self, job: usize, positions: Range<usize>, error: Error) {
        (self.report)(job, positions, error);
    }
}
