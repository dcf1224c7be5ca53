//! Threads that run tasks' pieces, the most urgent transfer first.
//!
//! A thread serves one queue until that is empty, and then any. So files and peers that come and go leave none behind.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::task::{Errand, WorkQueue};
use crate::error::Result;
use crate::sync::{Condvar, Mutex, MutexGuard, Thread};
use crate::transfer::events::Claim;

/// How long a thread waits for work before it ends.
const IDLE: Duration = Duration::from_secs(10);

/// A transfer, as the workers see it.
pub(super) trait Offer: Send + Sync {
    /// The lowest goes first.
    fn rank(&self) -> (Reverse<i32>, u64);

    /// The next piece for `queue`, and whether there may be more. It is called under the workers' lock.
    fn claim(&self, queue: WorkQueue) -> (Option<Claim>, bool);

    fn work(self: Arc<Self>, claim: Claim);
}

#[derive(Default)]
pub(super) struct Workers {
    state: Mutex<State>,
    wake: Condvar,
}

#[derive(Default)]
struct State {
    backlogs: HashMap<WorkQueue, Backlog>,
    threads: Vec<Thread>,
    asleep: usize,
    /// Queues for which a sleeping worker was woken but has not started yet.
    pending_wakeups: VecDeque<WorkQueue>,
    dismissed: bool,
}

/// What waits in one queue. It exists for as long as it has a thread.
#[derive(Default)]
struct Backlog {
    /// By priority, then by age.
    transfers: BTreeMap<(Reverse<i32>, u64), Arc<dyn Offer>>,
    errands: VecDeque<Errand>,
    threads: usize,
}

impl Workers {
    /// Tells `queue` that a transfer has pieces for it. Call it without the transfer's lock.
    pub fn offer(self: &Arc<Self>, queue: WorkQueue, transfer: Arc<dyn Offer>) -> Result<()> {
        let mut state = self.state.lock();
        self.add_thread(&mut state, queue)?;
        let backlog = state.backlogs.entry(queue).or_default();
        backlog.transfers.insert(transfer.rank(), transfer);
        Ok(())
    }

    /// Has a worker do what might stall this thread, or does it here if none can be started.
    pub fn send(self: &Arc<Self>, queue: WorkQueue, errand: Errand) {
        let mut state = self.state.lock();
        match self.add_thread(&mut state, queue) {
            Ok(()) => state.backlogs.entry(queue).or_default().errands.push_back(errand),
            Err(_) => MutexGuard::unlocked(&mut state, errand),
        }
    }

    pub fn dismiss(&self) {
        self.state.lock().dismissed = true;
        self.wake.notify_all();
    }

    pub fn join(&self) {
        let threads = std::mem::take(&mut self.state.lock().threads);
        threads.into_iter().for_each(Thread::join);
    }

    /// Gives a queue that has room an idle thread, or a new one. It fails only if the queue is left with none.
    fn add_thread(self: &Arc<Self>, state: &mut State, queue: WorkQueue) -> Result<()> {
        let running = state.backlogs.get(&queue).map_or(0, |backlog| backlog.threads);
        if running >= queue.threads {
            return Ok(());
        }
        if state.pending_wakeups.len() < state.asleep {
            state.pending_wakeups.push_back(queue);
            self.wake.notify_one();
        } else {
            let workers = self.clone();
            let thread = match Thread::spawn("kvferry-worker", move || workers.live(queue)) {
                Ok(thread) => thread,
                Err(_) if running > 0 => return Ok(()),
                Err(error) => return Err(error),
            };
            state.threads.retain(|thread| !thread.is_finished());
            state.threads.push(thread);
        }
        state.backlogs.entry(queue).or_default().threads += 1;
        Ok(())
    }

    fn live(self: &Arc<Self>, first: WorkQueue) {
        let (mut state, mut next) = (self.state.lock(), Some(first));
        while let Some(queue) = next {
            self.serve(&mut state, queue);
            state.asleep += 1;
            while state.pending_wakeups.is_empty() && !state.dismissed && !self.wake.wait_for(&mut state, IDLE) {}
            state.asleep -= 1;
            next = state.pending_wakeups.pop_front();
        }
    }

    /// Runs a queue's pieces or errands until it has none.
    fn serve(self: &Arc<Self>, state: &mut MutexGuard<'_, State>, queue: WorkQueue) {
        loop {
            let backlog = state.backlogs.entry(queue).or_default();
            if let Some(errand) = backlog.errands.pop_front() {
                MutexGuard::unlocked(state, errand);
                continue;
            }
            let Some(first) = backlog.transfers.first_entry() else {
                backlog.threads -= 1;
                if backlog.threads == 0 {
                    state.backlogs.remove(&queue);
                }
                return;
            };
            let (claim, more) = first.get().claim(queue);
            let transfer = if more { first.get().clone() } else { first.remove() };
            if !backlog.transfers.is_empty() {
                // Each thread wakes the next, so that a submit pays for one at most. Fewer threads still serve.
                _ = self.add_thread(state, queue);
            }
            MutexGuard::unlocked(state, move || claim.map(|claim| transfer.work(claim)));
        }
    }
}
