//! The thread that notices GPU events which nobody is waiting for, and takes over what destroyed graphs held.
//!
//! It polls. Events complete in any order, so it cannot sleep on one, and a host function would stall its stream and
//! never run after a sticky error.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::task::WorkQueue;
use super::workers::Workers;
use crate::error::Result;
use crate::memory::Deferred;
use crate::sync::{Condvar, Mutex, MutexGuard, Thread};

/// Between polls, when work or a caller depends on the answer.
const URGENT_PAUSE: Duration = Duration::from_micros(30);
/// Between polls otherwise.
const IDLE_PAUSE: Duration = Duration::from_millis(1);
/// Idle polls before the thread parks. Until then, a submit need not wake it.
const LINGER: u32 = 200;

/// A transfer, as the monitor sees it.
pub(super) trait Watched: Send + Sync {
    /// Polls its events. Gives `None` once it has none, or else whether anything hangs on the next poll.
    fn check_in(self: Arc<Self>) -> Option<bool>;
}

#[derive(Default)]
pub(super) struct Monitor {
    state: Mutex<State>,
    wake: Condvar,
}

#[derive(Default)]
struct State {
    arrivals: Vec<Arc<dyn Watched>>,
    /// Live graphs. The thread outlasts its context for their sake.
    graphs: usize,
    leftovers: Vec<Box<dyn Any + Send>>,
    thread: Option<Thread>,
    started: bool,
    parked: bool,
    hurried: bool,
    dismissed: bool,
}

impl Monitor {
    /// Starts the thread, so that later calls cannot fail.
    pub fn start(self: &Arc<Self>, workers: &Arc<Workers>) -> Result<()> {
        let mut state = self.state.lock();
        if !state.started {
            let (monitor, workers) = (self.clone(), workers.clone());
            state.thread = Some(Thread::spawn("kvferry-monitor", move || monitor.serve(&workers))?);
            state.started = true;
        }
        Ok(())
    }

    /// Polls `transfer`, if given, until it has no event left. `hurry` cuts the present pause short.
    pub fn watch(&self, transfer: Option<Arc<dyn Watched>>, hurry: bool) {
        let mut state = self.state.lock();
        state.arrivals.extend(transfer);
        state.hurried |= hurry;
        if hurry || state.parked {
            self.wake.notify_one();
        }
    }

    /// Gives a notice that hands `held` to this thread, since the driver's own may neither call CUDA nor release memory.
    pub fn hold_for_graph(self: &Arc<Self>, held: Box<dyn Any + Send>) -> Box<dyn FnOnce() + Send> {
        self.state.lock().graphs += 1;
        let monitor = self.clone();
        Box::new(move || {
            monitor.state.lock().leftovers.push(held);
            monitor.wake.notify_one();
        })
    }

    pub fn dismiss(&self) {
        self.state.lock().dismissed = true;
        self.wake.notify_one();
    }

    pub fn join(&self) {
        let mut state = self.state.lock();
        let thread = if state.graphs == state.leftovers.len() { state.thread.take() } else { None };
        drop(state);
        thread.into_iter().for_each(Thread::join);
    }

    fn serve(&self, workers: &Arc<Workers>) {
        let (mut watched, mut idle_polls) = (Vec::new(), 0);
        let mut state = self.state.lock();
        loop {
            watched.append(&mut state.arrivals);
            let leftovers = std::mem::take(&mut state.leftovers);
            state.graphs -= leftovers.len();
            state.hurried = false;
            idle_polls = if watched.is_empty() { idle_polls + 1 } else { 0 };
            let mut is_urgent = false;
            MutexGuard::unlocked(&mut state, || {
                let memory = Deferred::from_dropping(leftovers);
                if !memory.is_empty() {
                    workers.send(WorkQueue::ERRANDS, Box::new(move || drop(memory)));
                }
                watched.retain(|transfer: &Arc<dyn Watched>| {
                    transfer.clone().check_in().inspect(|urgent| is_urgent |= urgent).is_some()
                });
            });
            if state.hurried || !state.leftovers.is_empty() {
                continue;
            }
            let empty = watched.is_empty() && state.arrivals.is_empty();
            if empty && state.dismissed && state.graphs == 0 {
                return;
            }
            state.parked = empty && idle_polls >= LINGER;
            if state.parked {
                self.wake.wait(&mut state);
                (state.parked, idle_polls) = (false, 0);
            } else {
                self.wake.wait_for(&mut state, if is_urgent { URGENT_PAUSE } else { IDLE_PAUSE });
            }
        }
    }
}
