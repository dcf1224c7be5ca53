//! Ends a transfer: counts it, gives up its memory, and only then lets the end show.

use std::sync::Arc;

use super::{Part, Progress, Shares, State, wait};
use crate::error::{Error, ErrorKind, Result};
use crate::exec::outcome::Outcome;
use crate::exec::{Counter, LogLevel, Task};
use crate::memory::Deferred;
use crate::plan::Route;
use crate::sync::MutexGuard;

/// What the thread that saw the last piece done has still to do, outside the lock.
struct Ending {
    result: Result<()>,
    /// What is logged as an error. A cancellation and a cache miss are none.
    fault: Option<Error>,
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
        let fault = match &result {
            Err(error) if error.is_miss() => outcome.fault().map(|fault| fault.labelled(self.label.as_deref())),
            Err(error) if error.kind() != ErrorKind::Cancelled => Some(error.clone()),
            _ => None,
        };
        Some((std::mem::take(spent), Ending { result, fault, hooks: std::mem::take(on_end) }))
    }

    fn end<T>(&self, memory: T, Ending { result, fault, hooks }: Ending) {
        drop(memory);
        hooks.into_iter().for_each(|call| call(result.is_ok()));
        self.announce(&result, fault);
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
        for part in parts {
            let (arrived_bytes, misses) = if failed(part) { part.count_by_id(outcome) } else { (part.bytes, 0) };
            counters.add(Counter::ArrivedBytes, part.route, arrived_bytes);
            counters.add(Counter::Misses, part.route, misses);
        }
    }

    fn announce(&self, end: &Result<()>, fault: Option<Error>) {
        match (end, fault) {
            (_, Some(fault)) => self.engine.log(LogLevel::Error, format_args!("{fault}")),
            (Err(error), None) => self.engine.log(LogLevel::Debug, format_args!("{error}")),
            (Ok(()), None) => {
                self.engine.log(LogLevel::Debug, format_args!("{:?}: done", self.label.as_deref().unwrap_or_default()))
            }
        }
    }
}

impl Part {
    /// The bytes that arrived, and the ids that were misses.
    fn count_by_id(&self, outcome: &Outcome) -> (u64, u64) {
        let Some(Shares { tokens, per_id }) = &self.shares else { return (0, 0) };
        let (mut arrived_tokens, mut misses) = (0, 0);
        for position in tokens.start / per_id..tokens.end.div_ceil(*per_id) {
            if outcome.has_arrived(self.copy, position as usize) {
                arrived_tokens += tokens.end.min((position + 1) * per_id) - tokens.start.max(position * per_id);
            }
            misses += u64::from(outcome.is_miss(self.copy, position as usize));
        }
        (self.bytes / (tokens.end - tokens.start) * arrived_tokens, misses)
    }
}
