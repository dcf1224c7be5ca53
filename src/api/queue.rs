//! Tells an event loop of any number of transfers and stages through one descriptor.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use super::transfer::Transfer;
use crate::error::{Error, ErrorKind, Result, error, require, try_vec};
use crate::schedule::scheduler::deadline;
use crate::sync::{Condvar, Mutex, Process};

/// The end of a transfer or stage that a [`CompletionQueue`] was watching.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The token of the watch.
    pub token: u64,
    /// `None` if everything arrived, or else the kind of the error that a wait gives.
    pub status: Option<ErrorKind>,
}

/// Collects the ends of transfers and stages, of any contexts. Its descriptor is readable while it holds any.
///
/// Dropping it forgets its watches, and leaves the transfers alone.
pub struct CompletionQueue {
    shared: Arc<Shared>,
    process: Process,
}

// No panic leaves its state half changed.
impl UnwindSafe for CompletionQueue {}
impl RefUnwindSafe for CompletionQueue {}

struct Shared {
    /// Written and read only under the lock of `state`, so that it always agrees with `completions`.
    descriptor: OwnedFd,
    /// Taken under a transfer's lock, so no transfer is called under this one.
    state: Mutex<State>,
    filled: Condvar,
}

#[derive(Default)]
struct State {
    completions: VecDeque<Completion>,
    /// Watches that have not completed. `completions` has room for them all, since an end must not fail.
    watches: usize,
}

impl CompletionQueue {
    /// An empty queue. It takes one descriptor.
    pub fn new() -> Result<Self> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::io("making an eventfd", cause))?;
        let shared = Shared { descriptor, state: Mutex::default(), filled: Condvar::new() };
        Ok(Self { shared: Arc::new(shared), process: Process::current() })
    }

    fn shared(&self) -> Result<&Arc<Shared>> {
        if !self.process.is_current() {
            return Err(error!(Unsupported, "the queue belongs to the process before a fork; make a new one"));
        }
        Ok(&self.shared)
    }

    /// The descriptor to poll for reading. Only the queue may read or write it.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.shared()?.descriptor.as_fd())
    }

    /// Adds one completion with `token` when `transfer`, or that `stage` of it, ends, or now if it has.
    ///
    /// The watch outlives the transfer's handle. Tokens need not differ.
    pub fn watch(&self, transfer: &Transfer, stage: Option<u32>, token: u64) -> Result<()> {
        let (shared, progress) = (self.shared()?, transfer.progress()?);
        shared.reserve()?;
        let queue = Arc::downgrade(shared);
        let signal = move |result: &Result<()>| {
            if let Some(queue) = queue.upgrade() {
                queue.complete(Completion { token, status: result.as_ref().err().map(Error::kind) });
            }
        };
        progress.add_signal(stage, Box::new(signal)).inspect_err(|_| shared.state.lock().watches -= 1)
    }

    /// Takes the oldest completions, `capacity` at most. It waits for the first, and gives none after `timeout`.
    pub fn reap(&self, capacity: usize, timeout: Option<Duration>) -> Result<Vec<Completion>> {
        let shared = self.shared()?;
        require!(capacity > 0, "capacity is 0; leave room for at least one completion");
        let is_empty = |state: &mut State| state.completions.is_empty();
        let mut state = shared.state.lock();
        match deadline(timeout) {
            _ if timeout == Some(Duration::ZERO) => {}
            Some(deadline) => _ = shared.filled.wait_while_until(&mut state, is_empty, deadline),
            None => shared.filled.wait_while(&mut state, is_empty),
        }
        let count = capacity.min(state.completions.len());
        let mut reaped = try_vec(count, "completions")?;
        reaped.extend(state.completions.drain(..count));
        if count > 0 && state.completions.is_empty() {
            _ = rustix::io::read(&shared.descriptor, &mut [0; 8]);
        }
        Ok(reaped)
    }
}

impl Shared {
    fn reserve(&self) -> Result<()> {
        let mut state = self.state.lock();
        let watches = state.watches + 1;
        state.completions.try_reserve(watches).map_err(|_| error!(OutOfMemory, "out of memory for completions"))?;
        state.watches = watches;
        Ok(())
    }

    fn complete(&self, completion: Completion) {
        let mut state = self.state.lock();
        state.watches -= 1;
        state.completions.push_back(completion);
        if state.completions.len() == 1 {
            _ = rustix::io::write(&self.descriptor, &1u64.to_ne_bytes());
            self.filled.notify_all();
        }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // A thread of the parent may have been changing it at the fork.
            std::mem::forget(self.shared.clone());
        }
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("fd", &self.shared.descriptor).finish_non_exhaustive()
    }
}
