//! Waiting for a transfer or one of its stages: on the host, on a stream, or through a file descriptor.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};

use super::{Progress, State};
use crate::cuda::Stream;
use crate::error::{Error, Result, error};
use crate::exec::engine::deadline;
use crate::exec::outcome::Outcome;
use crate::sync::MutexGuard;

/// The driver has no wait with a deadline, so a waiter polls: without pause for this long, where latency shows.
const SPIN: Duration = Duration::from_millis(2);
/// And then with this pause.
const NAP: Duration = Duration::from_micros(30);

pub(super) fn raise(signal: &OwnedFd) {
    _ = rustix::io::write(signal, &1u64.to_ne_bytes());
}

impl State {
    /// The indexes of one numbered stage, or of all.
    fn span(&self, number: Option<u32>) -> Result<Range<usize>> {
        number.map_or(Ok(0..self.stages.len()), |number| self.stage(number).map(|index| index..index + 1))
    }
}

impl Progress {
    /// Polls and sleeps until `reached`, which may also do work under the lock.
    fn wait_for(
        self: &Arc<Self>,
        state: &mut MutexGuard<'_, State>,
        timeout: Option<Duration>,
        mut reached: impl FnMut(&mut MutexGuard<'_, State>) -> bool,
    ) -> Result<()> {
        let (mut started, deadline, mut gpu) = (Instant::now(), deadline(timeout), None);
        loop {
            if state.events > 0 {
                gpu = gpu.or_else(|| self.engine.enter_to_wait());
                gpu.iter().for_each(|gpu| self.poll_entered(state, gpu));
            }
            if reached(state) {
                return Ok(());
            }
            let now = Instant::now();
            // The spin is for the end, which cannot come while pieces wait for the workers.
            if matches!(&state.stages[..], [only] if only.unqueued > 0) {
                started = now;
            }
            match deadline {
                Some(deadline) if now >= deadline => {
                    let error =
                        error!(Timeout, "the transfer was still in flight at the deadline, and still uses its memory");
                    return Err(error.labelled(self.label.as_deref()));
                }
                _ if state.events > 0 && now > started && now - started < SPIN => {
                    MutexGuard::unlocked_fair(state, std::hint::spin_loop)
                }
                _ if state.events > 0 => _ = self.changed.wait_for(state, NAP),
                Some(deadline) => _ = self.changed.wait_until(state, deadline),
                None => self.changed.wait(state),
            }
        }
    }

    /// What is known so far about one stage, or about all.
    pub(super) fn result_of(&self, state: &State, stage: Option<usize>) -> Result<()> {
        let number = stage.map(|stage| state.stages[stage].number);
        let summary = state.outcome.summary(|copy| number.is_none_or(|number| state.stage_of[copy] == number));
        summary.map_err(|error| error.labelled(self.label.as_deref()))
    }

    pub fn wait(self: &Arc<Self>, timeout: Option<Duration>) -> Result<()> {
        let mut state = self.state.lock();
        self.wait_for(&mut state, timeout, |state| state.end.is_some())?;
        state.end.clone().unwrap_or(Ok(()))
    }

    pub fn has_ended(self: &Arc<Self>) -> Option<Result<()>> {
        let mut state = self.state.lock();
        self.poll(&mut state);
        state.end.clone()
    }

    pub fn wait_stage(self: &Arc<Self>, number: u32, timeout: Option<Duration>) -> Result<()> {
        let mut state = self.state.lock();
        let stage = state.stage(number)?;
        self.wait_for(&mut state, timeout, |state| state.stages[stage].is_done())?;
        for part in state.stages[stage].parts.clone() {
            state.collect_reports(part);
        }
        self.result_of(&state, Some(stage))
    }

    /// Waits until every piece is done or queued on the GPU.
    pub fn wait_until_queued(self: &Arc<Self>) {
        _ = self.wait_for(&mut self.state.lock(), None, |state| state.stages.iter().all(|stage| stage.unqueued == 0));
    }

    /// Holds `stream` until one stage, or all, have arrived.
    ///
    /// GPU pieces up to that stage are queued now instead of one by one, so the host waits only for host threads.
    pub fn hold_stream(self: &Arc<Self>, number: Option<u32>, stream: Stream, timeout: Option<Duration>) -> Result<()> {
        let gpu = self.engine.enter()?;
        gpu.refuse_capture(stream, "a wait for a transfer")?;
        let mut state = self.state.lock();
        let span = state.span(number)?;
        self.wait_for(&mut state, timeout, |state| {
            let mut pushed = false;
            while let Some(stage) = (0..span.end).find(|&stage| state.can_push(stage)) {
                self.push(state, &gpu, stage, |_| true);
                pushed = true;
            }
            if pushed {
                self.settle_promptly(state);
            }
            state.stages[span.clone()].iter().all(|stage| stage.unqueued == 0)
        })?;
        state.stages[span.clone()]
            .iter()
            .flat_map(|stage| &stage.marks)
            .try_for_each(|mark| gpu.hold(stream, &mark.event))?;
        self.result_of(&state, number.map(|_| span.start))
    }

    pub fn on_end(&self, call: Box<dyn FnOnce(bool) + Send>, urgent: bool) {
        let mut state = self.state.lock();
        if !state.ending {
            state.on_end.push(call);
            state.has_urgent_hook |= urgent;
            return self.engine.monitor.watch(None, urgent && state.events > 0);
        }
        let arrived = state.outcome.summary(|_| true).is_ok();
        drop(state);
        call(arrived);
    }

    pub fn signal(&self) -> Result<OwnedFd> {
        let made = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(std::io::Error::from);
        let (theirs, ours) = made
            .and_then(|theirs| Ok((theirs.try_clone()?, theirs)))
            .map_err(|cause| Error::io("making an eventfd", cause))?;
        let mut state = self.state.lock();
        if state.end.is_some() {
            raise(&ours);
        } else {
            state.signals.push(ours);
            self.engine.monitor.watch(None, state.events > 0);
        }
        Ok(theirs)
    }

    pub fn with_outcome<T>(self: &Arc<Self>, read: impl FnOnce(&Outcome) -> Result<T>) -> Result<T> {
        if self.has_ended().is_none() {
            return Err(error!(Busy, "the transfer has not ended; wait for it before asking what arrived"));
        }
        read(&self.state.lock().outcome)
    }
}
