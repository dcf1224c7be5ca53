//! Ends a transfer: counts it, gives up its memory, and only then lets the end show.

use std::sync::Arc;

use super::{Part, Progress, State, wait};
use crate::error::{ErrorKind, Result};
use crate::exec::outcome::Outcome;
use crate::exec::{Counter, LogLevel, Task};
use crate::memory::Deferred;
use crate::plan::Route;
use crate::sync::MutexGuard;

/// What the thread that saw the last piece done has still to do, outside the lock.
struct Ending {
    result: Result<()>,
    hooks: Vec<Box<dyn FnOnce(bool) + Send>>,
}

impl Progress {
    /// Tells waiters of a change, and ends the transfer if nothing is left.
    pub(super) fn settle(&self, state: &mut MutexGuard<'_, State>) {
        if let Some((tasks, ending)) = self.begin_end(state) {
            MutexGuard::unlocked(state, || self.end(tasks, ending));
        }
    }

    /// The same for a call that must not stall, such as a poll or a cancel. If this transfer is the last to hold some
    /// memory, a worker frees that and ends it.
    pub(super) fn settle_promptly(self: &Arc<Self>, state: &mut MutexGuard<'_, State>) {
        let Some((tasks, ending)) = self.begin_end(state) else { return };
        MutexGuard::unlocked(state, || {
            let memory = Deferred::from_dropping(tasks);
            if memory.is_empty() {
                return self.end(memory, ending);
            }
            let progress = self.clone();
            self.engine.workers.send(&self.engine, Box::new(move || progress.end(memory, ending)));
        });
    }

    fn begin_end(&self, state: &mut State) -> Option<(Vec<Arc<dyn Task>>, Ending)> {
        if state.left > 0 || std::mem::replace(&mut state.ending, true) {
            self.changed.notify_all();
            return None;
        }
        (0..state.parts.len()).for_each(|part| state.collect_reports(part));
        let State { parts, spent, outcome, on_end, .. } = state;
        spent.extend(parts.iter_mut().filter_map(|part| part.task.take()));
        self.count(parts, outcome);
        let result = outcome.summary(|_| true).map_err(|error| error.labelled(self.label.as_deref()));
        Some((std::mem::take(spent), Ending { result, hooks: std::mem::take(on_end) }))
    }

    fn end<T>(&self, memory: T, Ending { result, hooks }: Ending) {
        drop(memory);
        hooks.into_iter().for_each(|call| call(result.is_ok()));
        self.announce(&result);
        let mut state = self.state.lock();
        state.end = Some(result);
        state.signals.drain(..).for_each(|signal| wait::raise(&signal));
        self.changed.notify_all();
        // Under the lock, so that whoever sees the end finds the context drained of this transfer too.
        let was_last = self.engine.transfer_ended();
        drop(state);
        if was_last {
            self.engine.dismiss_threads();
        }
    }

    fn count(&self, parts: &[Part], outcome: &Outcome) {
        let (counters, failed) = (&self.engine.counters, |part: &Part| outcome.has_failed(part.copy));
        let nanoseconds = self.began.elapsed().as_nanos() as u64;
        for route in Route::ALL.into_iter().filter(|&route| parts.iter().any(|part| part.route == route)) {
            let on_route = || parts.iter().filter(|part| part.route == route);
            counters.add(Counter::Transfers, route, 1);
            counters.add(Counter::Nanoseconds, route, nanoseconds);
            counters.add(Counter::Failures, route, on_route().any(failed).into());
            counters.add(Counter::Bytes, route, on_route().filter(|part| !failed(part)).map(|part| part.bytes).sum());
        }
    }

    fn announce(&self, end: &Result<()>) {
        match end {
            Ok(()) => {
                self.engine.log(LogLevel::Debug, format_args!("{:?}: done", self.label.as_deref().unwrap_or_default()))
            }
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                self.engine.log(LogLevel::Debug, format_args!("{error}"))
            }
            Err(error) => self.engine.log(LogLevel::Error, format_args!("{error}")),
        }
    }
}
