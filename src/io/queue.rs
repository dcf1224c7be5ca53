//! Several reads or writes in flight at once: with io_uring, or where that is refused, on the context's threads.
//!
//! Whoever waits for an operation that no thread has taken does it itself. So a disk that stalls all the shared threads
//! stops no other file.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use io_uring::{opcode, squeue, types::Fd};

use super::channel::{Channel, is_refusal};
use super::ring::Ring;
use crate::error::Result;
use crate::pipeline::fence::{Completion, Fence};
use crate::schedule::task::Errand;
use crate::sync::{Condvar, Mutex, MutexGuard};

/// The most threads that stand in for one ring.
const MOST_HELPERS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    Read,
    Write,
}

impl Direction {
    pub fn verb(self) -> &'static str {
        if self == Self::Read { "read" } else { "write" }
    }
}

/// Bytes that are contiguous both in memory and in the file.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub memory: *mut u8,
    pub length: usize,
    pub offset: u64,
    /// The caller's name for it, which comes back if it fails.
    pub label: usize,
}

// SAFETY: `Queue::start` requires that the memory is the extent's alone, whichever thread moves it.
unsafe impl Send for Extent {}

/// Extents that were started together.
#[derive(Clone, Default)]
pub(crate) struct Batch(Arc<Mutex<BatchState>>);

#[derive(Default)]
struct BatchState {
    unfinished: usize,
    failures: Vec<(Extent, io::Error)>,
}

impl Batch {
    /// Once its fence has passed: the extents that failed, each alone.
    pub fn take_failures(&self) -> Vec<(Extent, io::Error)> {
        std::mem::take(&mut self.0.lock().failures)
    }

    fn is_finished(&self) -> bool {
        self.0.lock().unfinished == 0
    }
}

struct Operation {
    channel: Arc<Channel>,
    direction: Direction,
    extent: Extent,
    batch: Batch,
}

impl Operation {
    fn entry(&self) -> Option<squeue::Entry> {
        let Extent { memory, length, offset, .. } = self.extent;
        let (file, length) = (Fd(self.channel.device().descriptor()?), length.min(1 << 30) as u32);
        Some(match self.direction {
            Direction::Read => opcode::Read::new(file, memory, length).offset(offset).build(),
            Direction::Write => opcode::Write::new(file, memory, length).offset(offset).build(),
        })
    }

    /// Moves, on this thread, all that a ring which gave `ring_result` has not.
    fn finish(&self, ring_result: i32) -> io::Result<()> {
        // Short operations and refusals are rare, and the channel knows what to do about each.
        let done = match -ring_result {
            ..=0 => ring_result as usize,
            libc::EINTR | libc::EAGAIN | libc::ECANCELED => 0,
            errno if is_refusal(Some(errno)) => 0,
            errno => return Err(io::Error::from_raw_os_error(errno)),
        };
        let Extent { memory, length, offset, .. } = self.extent;
        // SAFETY: `Queue::start` requires that the memory is valid and this extent's alone.
        let bytes = unsafe { std::slice::from_raw_parts_mut(memory.add(done), length - done) };
        match self.direction {
            Direction::Read => self.channel.read(bytes, offset + done as u64),
            Direction::Write => self.channel.write(bytes, offset + done as u64),
        }
    }
}

/// What a queue shares with its fences and its helpers.
#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    finished: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Operation>,
    /// While it works there are no helpers, so nobody minds that a wait for it holds the lock.
    ring: Option<Ring<Operation>>,
    helpers: usize,
    moved_bytes: u64,
}

impl State {
    fn feed_ring(&mut self) {
        if let Some(ring) = &mut self.ring {
            // SAFETY: an operation's channel keeps its descriptor open, and `Queue::start` vouches for its memory.
            unsafe { ring.submit(&mut self.waiting, Operation::entry) };
        }
    }

    fn has_ring(&self) -> bool {
        self.ring.as_ref().is_some_and(|ring| !ring.is_broken)
    }
}

impl Shared {
    fn finish(&self, state: &mut MutexGuard<'_, State>, operation: Operation, ring_result: i32) {
        let (extent, batch) = (operation.extent, operation.batch.clone());
        // The operation is dropped in here, so that no helper keeps a file open after its batch has ended.
        match MutexGuard::unlocked(state, move || operation.finish(ring_result)) {
            Ok(()) => state.moved_bytes += extent.length as u64,
            Err(cause) => batch.0.lock().failures.push((extent, cause)),
        }
        batch.0.lock().unfinished -= 1;
        self.finished.notify_all();
    }

    /// Finishes what the ring has ended until `batch` is done, and says whether it is.
    fn reap(&self, state: &mut MutexGuard<'_, State>, batch: &Batch, may_wait: bool) -> bool {
        while !batch.is_finished() {
            let Some((operation, result)) = state.ring.as_mut().and_then(|ring| ring.reap(may_wait)) else {
                return false;
            };
            self.finish(state, operation, result);
            state.feed_ring();
        }
        true
    }

    fn help(&self) {
        let mut state = self.state.lock();
        while let Some(operation) = state.waiting.pop_front() {
            self.finish(&mut state, operation, 0);
        }
        state.helpers -= 1;
    }
}

struct InFlight {
    shared: Arc<Shared>,
    batch: Batch,
}

impl Completion for InFlight {
    fn is_done(&mut self) -> bool {
        self.shared.reap(&mut self.shared.state.lock(), &self.batch, false)
    }

    fn wait(&mut self) -> Result<()> {
        let mut state = self.shared.state.lock();
        while !self.shared.reap(&mut state, &self.batch, true) {
            let own = state.waiting.iter().position(|operation| Arc::ptr_eq(&operation.batch.0, &self.batch.0));
            match own.and_then(|place| state.waiting.remove(place)) {
                Some(operation) => self.shared.finish(&mut state, operation, 0),
                None => self.shared.finished.wait(&mut state),
            }
        }
        Ok(())
    }
}

/// One thread's reads or writes of one channel.
pub(crate) struct Queue<'a> {
    channel: Arc<Channel>,
    shared: Arc<Shared>,
    send: &'a dyn Fn(Errand),
}

impl<'a> Queue<'a> {
    /// `send` hands an errand to another thread.
    pub fn new(channel: Arc<Channel>, send: &'a dyn Fn(Errand)) -> Self {
        let shared = Arc::<Shared>::default();
        shared.state.lock().ring = channel.device().descriptor().and_then(|_| Ring::take(&channel.idle_rings));
        Self { channel, shared, send }
    }

    /// Starts to move `extents`. The fence itself never fails: the batch says which extents did.
    ///
    /// # Safety
    /// The memory of each must stay valid, and be used by nothing else, until this thread has seen the fence pass.
    pub unsafe fn start(&self, direction: Direction, extents: Vec<Extent>) -> (Fence, Batch) {
        let batch = Batch::default();
        batch.0.lock().unfinished = extents.len();
        let operation = |extent| Operation { channel: self.channel.clone(), direction, extent, batch: batch.clone() };
        let mut state = self.shared.state.lock();
        state.waiting.extend(extents.into_iter().map(operation));
        state.feed_ring();
        let wanted = if self.needs_threads(&state) { state.waiting.len().min(MOST_HELPERS - state.helpers) } else { 0 };
        state.helpers += wanted;
        drop(state);
        for _ in 0..wanted {
            let shared = self.shared.clone();
            (self.send)(Box::new(move || shared.help()));
        }
        (Fence::Io(Box::new(InFlight { shared: self.shared.clone(), batch: batch.clone() })), batch)
    }

    /// The bytes of all extents that have arrived.
    pub fn moved_bytes(&self) -> u64 {
        self.shared.state.lock().moved_bytes
    }

    pub fn ring_refused(&self) -> bool {
        self.needs_threads(&self.shared.state.lock())
    }

    fn needs_threads(&self, state: &State) -> bool {
        !state.has_ring() && self.channel.device().descriptor().is_some()
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        // After a panic, a fence may outlive the queue, and needs the ring.
        if let Some(ring) = state.ring.take_if(|ring| ring.is_idle()) {
            ring.give_back(&self.channel.idle_rings);
        }
    }
}
