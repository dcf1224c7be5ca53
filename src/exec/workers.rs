//! Threads that run tasks' pieces, the most urgent transfer first.
//!
//! A thread serves one queue until that is empty, and then any. So files and peers that come and go leave none behind.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::progress::Progress;
use super::{Engine, Queue};
use crate::error::Result;
use crate::sync::{Condvar, Mutex, MutexGuard, Thread};

/// How long a thread waits for work before it ends.
const IDLE: Duration = Duration::from_secs(10);
/// Errands mostly wait, for the driver or for the caller's callback.
const ERRAND_THREADS: usize = 8;

type Errand = Box<dyn FnOnce() + Send>;

pub(super) struct Workers {
    state: Mutex<State>,
    wake: Condvar,
    errands: Queue,
}

impl Default for Workers {
    fn default() -> Self {
        Self { state: Mutex::default(), wake: Condvar::new(), errands: Queue::new(ERRAND_THREADS) }
    }
}

#[derive(Default)]
struct State {
    lines: HashMap<Queue, Line>,
    threads: Vec<Thread>,
    asleep: usize,
    /// Queues that count one of the sleepers as theirs already.
    summons: VecDeque<Queue>,
    dismissed: bool,
}

/// It exists for as long as it has a thread.
#[derive(Default)]
struct Line {
    /// By priority, then by age.
    transfers: BTreeMap<(Reverse<i32>, u64), Arc<Progress>>,
    errands: VecDeque<Errand>,
    threads: usize,
}

impl Workers {
    /// Tells `queue` that a transfer has pieces for it. Call it without the transfer's lock.
    pub fn offer(&self, queue: Queue, progress: &Arc<Progress>) -> Result<()> {
        let mut state = self.state.lock();
        self.rouse(&mut state, queue, &progress.engine)?;
        let line = state.lines.entry(queue).or_default();
        line.transfers.insert((Reverse(progress.priority), progress.number), progress.clone());
        Ok(())
    }

    /// Has a worker do what might stall this thread, or does it here if none can be started.
    pub fn send(&self, engine: &Arc<Engine>, errand: Errand) {
        let mut state = self.state.lock();
        match self.rouse(&mut state, self.errands, engine) {
            Ok(()) => state.lines.entry(self.errands).or_default().errands.push_back(errand),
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
    fn rouse(&self, state: &mut State, queue: Queue, engine: &Arc<Engine>) -> Result<()> {
        let running = state.lines.get(&queue).map_or(0, |line| line.threads);
        if running >= queue.threads {
            return Ok(());
        }
        if state.summons.len() < state.asleep {
            state.summons.push_back(queue);
            self.wake.notify_one();
        } else {
            let engine = engine.clone();
            let thread = match Thread::spawn("kvferry-worker", move || engine.workers.live(queue, &engine)) {
                Ok(thread) => thread,
                Err(_) if running > 0 => return Ok(()),
                Err(error) => return Err(error),
            };
            state.threads.retain(|thread| !thread.is_finished());
            state.threads.push(thread);
        }
        state.lines.entry(queue).or_default().threads += 1;
        Ok(())
    }

    fn live(&self, first: Queue, engine: &Arc<Engine>) {
        let (mut state, mut next) = (self.state.lock(), Some(first));
        while let Some(queue) = next {
            self.serve(&mut state, queue, engine);
            state.asleep += 1;
            while state.summons.is_empty() && !state.dismissed && !self.wake.wait_for(&mut state, IDLE) {}
            state.asleep -= 1;
            next = state.summons.pop_front();
        }
    }

    /// Runs a queue's pieces or errands until it has none.
    fn serve(&self, state: &mut MutexGuard<'_, State>, queue: Queue, engine: &Arc<Engine>) {
        loop {
            let line = state.lines.entry(queue).or_default();
            if let Some(errand) = line.errands.pop_front() {
                MutexGuard::unlocked(state, errand);
                continue;
            }
            let Some(first) = line.transfers.first_entry() else {
                line.threads -= 1;
                if line.threads == 0 {
                    state.lines.remove(&queue);
                }
                return;
            };
            let (piece, more) = first.get().claim(queue);
            let progress = if more { first.get().clone() } else { first.remove() };
            if !line.transfers.is_empty() {
                // Each thread rouses the next, so that a submit pays for one at most. Fewer threads still serve.
                _ = self.rouse(state, queue, engine);
            }
            MutexGuard::unlocked(state, move || piece.map(|piece| progress.work(piece)));
        }
    }
}
