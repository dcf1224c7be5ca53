//! What the engine runs, and what a feature implements to add a tier.

use std::any::Any;
use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::gpu::GpuTask;
use super::progress::Progress;
use super::{Engine, Job};
use crate::cuda::Event;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Slot, Tier};
use crate::plan::Route;

/// A line of tasks that may have this many threads, whatever other lines have. So a stall in one holds up no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Queue {
    key: u64,
    pub(super) threads: usize,
}

impl Queue {
    /// A queue that differs from every other, for one route, file or peer.
    pub fn new(threads: usize) -> Self {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
        Self { key: NEXT_KEY.fetch_add(1, Ordering::Relaxed), threads: threads.max(1) }
    }
}

/// Work in pieces. They start in order, on several threads at once; priority and cancel act between them.
///
/// A task is dropped before its transfer reports an end.
pub(crate) trait Task: Send + Sync {
    fn queue(&self) -> Queue;

    fn pieces(&self) -> usize;

    /// The destination positions that these pieces write any part of.
    fn positions(&self, pieces: Range<usize>) -> Range<usize>;

    /// Runs one piece, and returns only when nothing more can touch the caller's memory.
    ///
    /// An error fails the piece and abandons the rest of the transfer. [`Worker::fail`] fails positions alone.
    fn run(&self, piece: usize, worker: &Worker<'_>) -> Result<()>;

    /// Whether the task is over so soon that the submitting thread should run it.
    fn is_brief(&self) -> bool {
        false
    }

    /// The task as work that any thread can queue on a stream.
    fn as_gpu(&self) -> Option<&GpuTask> {
        None
    }
}

/// One piece that is on a stream already, with what it needs kept until it is done.
pub(super) struct Queued<T> {
    pub positions: usize,
    pub _held: T,
}

impl<T: Send + Sync> Task for Queued<T> {
    fn queue(&self) -> Queue {
        Queue::new(1)
    }

    fn pieces(&self) -> usize {
        1
    }

    fn positions(&self, _: Range<usize>) -> Range<usize> {
        0..self.positions
    }

    fn run(&self, _: usize, _: &Worker<'_>) -> Result<()> {
        Err(Error::new(ErrorKind::Internal, "a worker was given a piece that is on a stream already"))
    }
}

/// What backs a cache that is not in this process's memory.
pub(crate) trait Store: Any + Send + Sync {
    fn tier(&self) -> Tier;

    fn route(&self) -> Route;

    fn is_read_only(&self) -> bool;

    /// A value that is equal for all handles to the same blocks, so that races between them are found.
    fn identity(&self) -> Option<u64> {
        None
    }

    /// Checks a job that has this store on one side or both, and makes its task. It must write nothing.
    ///
    /// The job is not empty, and its ids are on the host. With two stores, the destination's is asked.
    fn task(self: Arc<Self>, engine: &Arc<Engine>, job: Job) -> Result<Arc<dyn Task>>;
}

/// What a piece may ask of the thread that runs it.
pub(crate) struct Worker<'a> {
    pub(super) progress: &'a Progress,
    pub(super) part: usize,
    /// The event behind a piece that was left running on the GPU.
    pub(super) queued: Cell<Option<Arc<Event>>>,
}

impl Worker<'_> {
    pub fn engine(&self) -> &Arc<Engine> {
        &self.progress.engine
    }

    /// Whether the transfer was cancelled or abandoned. A long piece may then stop with a `Cancelled` error.
    pub fn is_cancelled(&self) -> bool {
        self.progress.is_abandoned()
    }

    /// Waits for staging. Hold no other slot meanwhile.
    pub fn slot(&self, bytes: u64) -> Result<Slot> {
        self.engine().staging.take(bytes, || self.is_cancelled())
    }

    /// Staging, if there is room now.
    pub fn spare_slot(&self, bytes: u64) -> Result<Option<Slot>> {
        match self.engine().staging.take(bytes, || true) {
            Err(error) if error.kind() == ErrorKind::Cancelled => Ok(None),
            taken => taken.map(Some),
        }
    }

    /// Records that these destination positions did not arrive. The rest of the transfer goes on.
    pub fn fail(&self, positions: Range<usize>, error: Error) {
        self.progress.fail(self.part, positions, error);
    }
}
