//! Ends a transfer: counts it, gives up its memory, and only then lets the end show.

use std::sync::Arc;
use std::time::Instant;

use super::pending::Pending;
use super::progress::{End, Locked, Notice, Patience, Progress};
use super::task::WorkQueue;
use crate::error::{Error, ErrorKind};
use crate::memory::Deferred;
use crate::metrics::log::LogLevel;
use crate::sync::MutexGuard;

/// What the thread that saw the last piece done has still to do, outside the lock.
struct Ending {
    end: End,
    /// What is logged as an error. A cancellation and a cache miss are none.
    fault: Option<Error>,
    hooks: Vec<Notice>,
}

impl Progress {
    /// If this transfer is the last to hold some memory, and this thread must not stall, a worker frees it.
    pub(super) fn end(self: &Arc<Self>, state: &mut Locked<'_>, patience: Patience) {
        state.is_ending = true;
        // Only gates can be left.
        state.pending = Pending::default();
        let (tallies, work) = state.machine.wind_up();
        let now = Instant::now();
        let began = state.began.unwrap_or(now);
        let (queued, running) = (began - self.submitted, now - began);
        self.engine().counters.transfer_ended(&tallies, queued, running);
        let result = self.result_of(state, None);
        let fault = match &result {
            Err(error) if error.is_miss() => state.machine.outcome().fault().map(|fault| fault.labelled(self.label())),
            Err(error) if error.kind() != ErrorKind::Cancelled => Some(error.clone()),
            _ => None,
        };
        let end = End { result, arrived_bytes: tallies.iter().map(|tally| tally.arrived_bytes).sum(), queued, running };
        let hooks = state.listeners.as_mut().map(|listeners| std::mem::take(&mut listeners.hooks));
        let ending = Ending { end, fault, hooks: hooks.unwrap_or_default() };
        MutexGuard::unlocked(state, || {
            let memory = Deferred::from_dropping(work);
            if memory.is_empty() || patience == Patience::Any {
                return self.show_end(memory, ending);
            }
            let this = self.clone();
            self.scheduler.workers.send(WorkQueue::ERRANDS, Box::new(move || this.show_end(memory, ending)));
        });
    }

    fn show_end(&self, memory: Deferred, Ending { end, fault, hooks }: Ending) {
        drop(memory);
        let result = end.result.clone();
        hooks.into_iter().for_each(|hook| hook(&result));
        match (&result, fault) {
            (_, Some(fault)) => self.engine().log(LogLevel::Error, format_args!("{fault}")),
            (Err(error), None) => self.engine().log(LogLevel::Debug, format_args!("{error}")),
            (Ok(()), None) => {
                self.engine().log(LogLevel::Debug, format_args!("{:?}: done", self.label().unwrap_or_default()))
            }
        }
        let (successors, was_last) = {
            let mut state = self.state.lock();
            state.end = Some(end);
            let mut successors = Vec::new();
            if let Some(listeners) = &mut state.listeners {
                listeners.signals.drain(..).for_each(|signal| signal(&result));
                successors.append(&mut listeners.successors);
            }
            self.changed.notify_all();
            // Under the lock, so that whoever sees the end finds the context drained of this transfer too.
            (successors, self.scheduler.transfer_ended())
        };
        successors.into_iter().for_each(|successor| successor(&result));
        if was_last {
            self.scheduler.dismiss_threads();
        }
    }
}
