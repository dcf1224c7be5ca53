//! Threads that run tasks' pieces, the most urgent transfer first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use super::progress::Progress;
use super::{Engine, Queue};
use crate::error::{Error, Result};
use crate::sync::{Condvar, Mutex, MutexGuard};

/// How long a thread waits for work before it ends.
const IDLE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Workers(Mutex<State>);

#[derive(Default)]
struct State {
    lines: HashMap<Queue, Line>,
    threads: Vec<JoinHandle<()>>,
    dismissed: bool,
}

/// It exists for as long as it has a thread.
#[derive(Default)]
struct Line {
    /// By priority, then by age.
    transfers: BTreeMap<(Reverse<i32>, u64), Arc<Progress>>,
    threads: usize,
    /// Threads that wait for work, and how many of those have been told of some.
    asleep: usize,
    roused: usize,
    wake: Arc<Condvar>,
}

/// Starts one of a context's threads.
pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.into()).spawn(work).map_err(|cause| Error::io("starting a thread", cause))
}

/// Waits for a dismissed thread, unless it is this one, as when a release callback frees the context.
pub(super) fn join(thread: JoinHandle<()>) {
    if thread.thread().id() != std::thread::current().id() {
        _ = thread.join();
    }
}

impl Workers {
    /// Tells `queue` that a transfer has pieces for it. Call it without the transfer's lock.
    pub fn offer(&self, queue: Queue, progress: &Arc<Progress>) -> Result<()> {
        let mut state = self.0.lock();
        state.rouse(queue, &progress.engine)?;
        state
            .lines
            .entry(queue)
            .or_default()
            .transfers
            .insert((Reverse(progress.priority), progress.number), progress.clone());
        Ok(())
    }

    pub fn dismiss(&self) {
        let mut state = self.0.lock();
        state.dismissed = true;
        state.lines.values().for_each(|line| line.wake.notify_all());
    }

    pub fn join(&self) {
        let threads = std::mem::take(&mut self.0.lock().threads);
        threads.into_iter().for_each(join);
    }

    fn serve(&self, queue: Queue, engine: &Arc<Engine>) {
        let mut state = self.0.lock();
        let mut tired = false;
        loop {
            let dismissed = state.dismissed;
            let line = state.lines.entry(queue).or_default();
            let Some(first) = line.transfers.first_entry() else {
                if !tired && !dismissed {
                    line.asleep += 1;
                    tired = line.wake.clone().wait_for(&mut state, IDLE);
                    let line = state.lines.entry(queue).or_default();
                    (line.asleep, line.roused) = (line.asleep - 1, line.roused.saturating_sub(1));
                    continue;
                }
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
                _ = state.rouse(queue, engine);
            }
            tired = false;
            MutexGuard::unlocked(&mut state, move || piece.map(|piece| progress.work(piece)));
        }
    }
}

impl State {
    /// Wakes an idle thread, or starts one if the queue has room. It fails only if the queue is left with none.
    fn rouse(&mut self, queue: Queue, engine: &Arc<Engine>) -> Result<()> {
        let running = match self.lines.get_mut(&queue) {
            Some(line) if line.roused < line.asleep => {
                line.roused += 1;
                line.wake.notify_one();
                return Ok(());
            }
            Some(line) if line.threads >= queue.threads => return Ok(()),
            line => line.map_or(0, |line| line.threads),
        };
        let engine = engine.clone();
        match spawn("kvferry-worker", move || engine.workers.serve(queue, &engine)) {
            Ok(thread) => {
                self.threads.retain(|thread| !thread.is_finished());
                self.threads.push(thread);
                self.lines.entry(queue).or_default().threads += 1;
                Ok(())
            }
            Err(_) if running > 0 => Ok(()),
            Err(error) => Err(error),
        }
    }
}
