//! The thread that notices GPU events which nobody is waiting for, and takes over what destroyed graphs held.
//!
//! It polls. Events complete in any order, so it cannot sleep on one, and a host function would stall its stream and
//! never run after a sticky error.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use super::progress::Progress;
use crate::error::Result;
use crate::memory::Deferred;
use crate::sync::{Condvar, Mutex, MutexGuard, Thread};

/// Between polls, when work or a caller depends on the answer.
const KEEN: Duration = Duration::from_micros(30);
/// Between polls otherwise.
const CALM: Duration = Duration::from_millis(1);
/// Idle polls before the thread parks. Until then, a submit need not wake it.
const LINGER: u32 = 200;

#[derive(Default)]
pub(super) struct Monitor {
    state: Mutex<State>,
    wake: Condvar,
}

#[derive(Default)]
struct State {
    arrivals: Vec<Arc<Progress>>,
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
    pub fn start(&self, engine: &Arc<Engine>) -> Result<()> {
        let mut state = self.state.lock();
        if !state.started {
            let engine = engine.clone();
            state.thread = Some(Thread::spawn("kvferry-monitor", move || engine.monitor.serve(&engine))?);
            state.started = true;
        }
        Ok(())
    }

    /// Polls `progress`, if given, until it has no event left. `hurry` cuts the present pause short.
    pub fn watch(&self, progress: Option<Arc<Progress>>, hurry: bool) {
        let mut state = self.state.lock();
        state.arrivals.extend(progress);
        state.hurried |= hurry;
        if hurry || state.parked {
            self.wake.notify_one();
        }
    }

    /// Gives a notice that hands `held` to this thread, since the driver's own may neither call CUDA nor release memory.
    pub fn hold_for_graph(engine: &Arc<Engine>, held: Box<dyn Any + Send>) -> Box<dyn FnOnce() + Send> {
        engine.monitor.state.lock().graphs += 1;
        let engine = engine.clone();
        Box::new(move || {
            // The engine goes along, so that the last reference to it is not dropped here.
            let shared = Arc::as_ptr(&engine);
            // SAFETY: the engine is alive while this holds it, and the monitor's thread holds it until it has the lock.
            let monitor = unsafe { &(*shared).monitor };
            let mut state = monitor.state.lock();
            state.leftovers.push(Box::new((held, engine)));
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

    fn serve(&self, engine: &Arc<Engine>) {
        let (mut watched, mut idle_polls) = (Vec::new(), 0);
        let mut state = self.state.lock();
        loop {
            watched.append(&mut state.arrivals);
            let leftovers = std::mem::take(&mut state.leftovers);
            state.graphs -= leftovers.len();
            state.hurried = false;
            idle_polls = if watched.is_empty() { idle_polls + 1 } else { 0 };
            let mut keen = false;
            MutexGuard::unlocked(&mut state, || {
                let memory = Deferred::from_dropping(leftovers);
                if !memory.is_empty() {
                    engine.workers.send(engine, Box::new(move || drop(memory)));
                }
                watched.retain(|progress| progress.check_in().inspect(|urgent| keen |= urgent).is_some());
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
                self.wake.wait_for(&mut state, if keen { KEEN } else { CALM });
            }
        }
    }
}
