//! Waiting for a transfer or one of its stages: on the host, on a stream, or by being told.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::progress::{End, Locked, Notice, Patience, Progress};
use super::scheduler::deadline;
use crate::cuda::{Entered, Stream};
use crate::error::{Result, error};
use crate::sync::MutexGuard;
use crate::transfer::events::Event;
use crate::transfer::outcome::Outcome;

/// The driver has no wait with a deadline, so a waiter polls: without pause for this long, where latency shows.
const SPIN: Duration = Duration::from_millis(2);
/// And then with this pause.
const NAP: Duration = Duration::from_micros(30);

/// How a wait stands.
#[derive(PartialEq, Eq)]
enum Outlook {
    Reached,
    /// The next event may end it.
    Near,
    /// Pieces are still waiting for the workers, so to spin would gain nothing.
    Far,
}

impl Outlook {
    fn of(is_reached: bool, is_near: bool) -> Self {
        match (is_reached, is_near) {
            (true, _) => Self::Reached,
            (false, true) => Self::Near,
            (false, false) => Self::Far,
        }
    }
}

impl Progress {
    /// Polls and sleeps until `look`, which may also do work, says that the wait is over.
    fn wait_for(
        self: &Arc<Self>,
        state: &mut Locked<'_>,
        timeout: Option<Duration>,
        entered: Option<&Entered<'_>>,
        mut look: impl FnMut(&mut Locked<'_>) -> Outlook,
    ) -> Result<()> {
        let (mut near_since, deadline, mut own_entry) = (None, deadline(timeout), None);
        loop {
            let outlook = look(state);
            if outlook == Outlook::Reached {
                return Ok(());
            }
            if !state.pending.is_empty() {
                if entered.is_none() && own_entry.is_none() {
                    own_entry = self.engine().enter_to_wait();
                }
                entered.or(own_entry.as_ref()).into_iter().for_each(|gpu| self.take_in_events(state, gpu));
                self.act(state, Patience::None);
                if look(state) == Outlook::Reached {
                    return Ok(());
                }
            }
            let (now, has_events) = (Instant::now(), !state.pending.is_empty());
            let spins = outlook == Outlook::Near && now - *near_since.get_or_insert(now) < SPIN;
            match deadline {
                Some(deadline) if now >= deadline => {
                    let error =
                        error!(Timeout, "the transfer was still in flight at the deadline, and still uses its memory");
                    return Err(error.labelled(self.label()));
                }
                _ if has_events && spins => MutexGuard::unlocked_fair(state, std::hint::spin_loop),
                _ if has_events => _ = self.changed.wait_for(state, NAP),
                Some(deadline) => _ = self.changed.wait_until(state, deadline),
                None => self.changed.wait(state),
            }
        }
    }

    pub fn wait(self: &Arc<Self>, timeout: Option<Duration>) -> Result<()> {
        let mut state = self.state.lock();
        let look = |state: &mut Locked<'_>| Outlook::of(state.end.is_some(), state.machine.is_queued(None));
        self.wait_for(&mut state, timeout, None, look)?;
        state.end.as_ref().map_or(Ok(()), |end| end.result.clone())
    }

    pub fn poll_end(self: &Arc<Self>) -> Option<End> {
        let mut state = self.state.lock();
        self.poll(&mut state);
        state.end.clone()
    }

    /// Finds a stage that somebody is about to wait for.
    fn need(self: &Arc<Self>, state: &mut Locked<'_>, number: u32, gpu: Option<&Entered<'_>>) -> Result<usize> {
        let stage = state.machine.stage(number)?;
        state.machine.apply(Event::Needed(stage));
        self.go_on(state, gpu, Patience::None);
        Ok(stage)
    }

    pub fn wait_stage(self: &Arc<Self>, number: u32, timeout: Option<Duration>) -> Result<()> {
        let mut state = self.state.lock();
        let stage = self.need(&mut state, number, None)?;
        let look = |state: &mut Locked<'_>| {
            Outlook::of(state.machine.has_stage_ended(stage), state.machine.is_queued(Some(stage)))
        };
        self.wait_for(&mut state, timeout, None, look)?;
        self.result_of(&state, Some(stage))
    }

    /// Waits until every piece is done or queued on the GPU.
    pub fn wait_until_queued(self: &Arc<Self>) {
        let look = |state: &mut Locked<'_>| Outlook::of(state.machine.is_queued(None), false);
        _ = self.wait_for(&mut self.state.lock(), None, None, look);
    }

    /// Holds `stream` until one stage, or all, have arrived.
    ///
    /// GPU pieces up to that stage are queued now instead of one by one, so the host waits only for host threads.
    pub fn hold_stream(self: &Arc<Self>, number: Option<u32>, stream: Stream, timeout: Option<Duration>) -> Result<()> {
        let gpu = self.engine().enter_to_queue(true)?;
        gpu.refuse_capture(stream, "a wait for a transfer")?;
        let mut state = self.state.lock();
        let stage = number.map(|number| self.need(&mut state, number, Some(&gpu))).transpose()?;
        let stages = stage.map_or(state.machine.stage_count(), |stage| stage + 1);
        self.wait_for(&mut state, timeout, Some(&gpu), |state| {
            // A thread that has the turn is queueing the same pieces.
            if state.machine.hurried_stages() < stages
                && let Some(turn) = self.hurrying.try_lock()
            {
                self.hurry(state, Some(&gpu), stages, turn);
            }
            Outlook::of(state.machine.is_queued(stage), true)
        })?;
        let events = match stage {
            Some(stage) => state.pending.of_parts(state.machine.parts_of(stage)),
            None => state.pending.of_parts(0..state.machine.part_count()),
        };
        let result = self.result_of(&state, stage);
        drop(state);
        events.iter().try_for_each(|event| gpu.hold(stream, event)).and(result)
    }

    /// Tells `hook` of the end before any waiter sees it, or now if that has come. Unless it `is_urgent`, the GPU is not
    /// watched any more closely for its sake.
    pub fn add_hook(self: &Arc<Self>, hook: Notice, is_urgent: bool) {
        let mut state = self.state.lock();
        if state.is_ending {
            let result = self.result_of(&state, None);
            return MutexGuard::unlocked(&mut state, || hook(&result));
        }
        state.listeners().hooks.push(hook);
        if is_urgent {
            self.watch_closely(&mut state);
        }
    }

    /// Tells `signal` when one stage or the whole transfer ends, or now if it has. It runs under the transfer's lock,
    /// so it must be brief and must not call the transfer.
    pub fn add_signal(self: &Arc<Self>, number: Option<u32>, signal: Notice) -> Result<()> {
        let mut state = self.state.lock();
        let stage = number.map(|number| self.need(&mut state, number, None)).transpose()?;
        match (stage, &state.end) {
            (None, Some(end)) => signal(&end.result),
            (None, None) => state.listeners().signals.push(signal),
            (Some(stage), _) if state.machine.has_stage_ended(stage) => signal(&self.result_of(&state, Some(stage))),
            (Some(stage), _) => state.listeners().stage_signals.entry(stage).or_default().push(signal),
        }
        self.watch_closely(&mut state);
        Ok(())
    }

    pub(super) fn add_successor(self: &Arc<Self>, successor: Notice) {
        let mut state = self.state.lock();
        match state.end.clone() {
            Some(end) => MutexGuard::unlocked(&mut state, || successor(&end.result)),
            None => {
                state.listeners().successors.push(successor);
                self.watch_closely(&mut state);
            }
        }
    }

    fn watch_closely(self: &Arc<Self>, state: &mut Locked<'_>) {
        let was_urgent = std::mem::replace(&mut state.listeners().is_urgent, true);
        self.watch(state, !was_urgent);
    }

    pub fn with_outcome<T>(self: &Arc<Self>, read: impl FnOnce(&Outcome) -> Result<T>) -> Result<T> {
        if self.poll_end().is_none() {
            return Err(error!(Busy, "the transfer has not ended; wait for it before asking what arrived"));
        }
        read(self.state.lock().machine.outcome())
    }
}
