//! Lets a stage go: small GPU work is queued at once, and the rest goes to the workers when its gates are open.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::{Mark, Part, Piece, Progress, State};
use crate::cuda::{Entered, Event, Stream};
use crate::error::{Result, error, require};
use crate::exec::Order;
use crate::exec::lanes::Placing;
use crate::plan::Direction;
use crate::sync::MutexGuard;

/// Up to this much crosses the link without a worker's help, which saves two thread wake-ups. It takes under a
/// millisecond, so priority and cancel lose little.
const EAGER_BYTES: u64 = 32 << 20;
/// Keeps the lists of a mark short, since there is no way to refuse a transfer here for want of memory.
const PARTS_A_MARK: usize = 1024;

type Locked<'a> = MutexGuard<'a, State>;

fn direction(part: &Part) -> Option<Direction> {
    Some(part.task.as_ref()?.as_gpu()?.direction())
}

fn count(pieces: &[(usize, Range<usize>)]) -> usize {
    pieces.iter().map(|(_, range)| range.len()).sum()
}

fn link_bytes(parts: &[Part]) -> u64 {
    parts.iter().filter(|part| direction(part).is_some_and(|way| way != Direction::Local)).map(|part| part.bytes).sum()
}

impl Progress {
    /// Starts a new transfer.
    pub fn release_unheld(self: &Arc<Self>, gpu: Option<&Entered<'_>>) {
        let mut state = self.state.lock();
        let small = link_bytes(&state.parts) <= EAGER_BYTES;
        for stage in 0..state.stages.len() {
            if !state.stages[stage].held {
                self.release(&mut state, gpu, stage, small);
            }
        }
        self.settle(&mut state);
    }

    /// Starts a new transfer whose one piece is behind an event already, or failed to be queued.
    pub fn follow(self: &Arc<Self>, queued: Result<Event>) -> Result<()> {
        let mut state = self.state.lock();
        let pieces = vec![(0, std::mem::take(&mut state.parts[0].unclaimed))];
        let followed = queued.as_ref().map(drop).map_err(Clone::clone);
        self.mark_or_fail(&mut state, 0, pieces, queued.map(Arc::new));
        self.settle(&mut state);
        followed
    }

    /// Lets a held stage go, after the work now queued on `after`.
    pub fn ready(self: &Arc<Self>, number: u32, after: Option<Stream>) -> Result<()> {
        let gpu = if after.is_some() { Some(self.engine.enter()?) } else { self.engine.enter_if_any()? };
        let gate = gpu.as_ref().zip(after).map(|(gpu, stream)| {
            gpu.refuse_capture(stream, "letting a stage go")?;
            gpu.record(stream).map(Arc::new)
        });
        let gate = gate.transpose()?;
        let mut state = self.state.lock();
        let index = state.stage(number)?;
        let stage = &mut state.stages[index];
        require!(stage.held, "stage {number} is not held: it was let go already, or the transfer holds no stages");
        stage.held = false;
        stage.after = after.or(stage.after);
        stage.gates.extend(gate);
        let small = link_bytes(&state.parts[state.stages[index].parts.clone()]) <= EAGER_BYTES;
        self.release(&mut state, gpu.as_ref(), index, small);
        self.settle_promptly(&mut state);
        if self.is_abandoned() { self.result_of(&state, Some(index)) } else { Ok(()) }
    }

    fn release(self: &Arc<Self>, state: &mut Locked<'_>, gpu: Option<&Entered<'_>>, stage: usize, small: bool) {
        if let Some(gpu) = gpu {
            if matches!(self.order, Order::On(_)) {
                self.push(state, gpu, stage, |_| true);
            } else if self.engine.lanes.has_room_for(state.stages[stage].parts.len()) {
                self.push(state, gpu, stage, |way| small || way == Direction::Local);
            }
        }
        if state.stages[stage].unqueued == 0 {
            return;
        }
        if gpu.is_none_or(|gpu| self.gates_are_open(state, gpu, stage)) {
            return self.offer(state, stage, true);
        }
        state.stages[stage].gated = true;
        self.add_event(state, true);
    }

    /// Queues the stage's unclaimed GPU pieces, of the directions that `wanted` picks, from this thread.
    pub(super) fn push(
        self: &Arc<Self>,
        state: &mut Locked<'_>,
        gpu: &Entered<'_>,
        stage: usize,
        wanted: impl Fn(Direction) -> bool,
    ) {
        let Range { start, end } = state.stages[stage].parts;
        let ways =
            [Direction::Local, Direction::Up, Direction::Down, Direction::Host].into_iter().filter(|&way| wanted(way));
        for (way, first) in ways.flat_map(|way| (start..end).step_by(PARTS_A_MARK).map(move |first| (way, first))) {
            let (mut pieces, mut tasks) = (Vec::new(), Vec::new());
            for index in first..end.min(first + PARTS_A_MARK) {
                let part = &mut state.parts[index];
                if !part.unclaimed.is_empty() && direction(part) == Some(way) {
                    pieces.push((index, std::mem::take(&mut part.unclaimed)));
                    tasks.extend(part.task());
                }
            }
            if pieces.is_empty() {
                continue;
            }
            let (gates, after) = (state.stages[stage].gates.clone(), state.stages[stage].after);
            let placing = Placing {
                way,
                urgent: self.priority > 0,
                on_callers: matches!(self.order, Order::On(_)),
                after,
                gates: &gates,
            };
            let queued = MutexGuard::unlocked(state, || {
                let tasks = tasks;
                let work =
                    tasks.iter().filter_map(|task| task.as_gpu()).zip(pieces.iter().map(|(_, range)| range.clone()));
                self.profiled(|| self.engine.lanes.queue_tracked(&self.engine, gpu, &placing, work))
            });
            self.mark_or_fail(state, stage, pieces, queued);
        }
    }

    fn mark_or_fail(
        self: &Arc<Self>,
        state: &mut State,
        stage: usize,
        pieces: Vec<(usize, Range<usize>)>,
        queued: Result<Arc<Event>>,
    ) {
        match queued {
            Ok(event) => self.mark(state, stage, Mark { event, pieces }),
            Err(error) => {
                state.stages[stage].unqueued -= count(&pieces);
                self.retire_queued(state, &pieces, Err(error));
            }
        }
    }

    pub(super) fn mark(self: &Arc<Self>, state: &mut State, stage: usize, mark: Mark) {
        state.stages[stage].unqueued -= count(&mark.pieces);
        self.engine.lanes.pending_changed(mark.pieces.len() as isize);
        state.stages[stage].marks.push_back(mark);
        self.add_event(state, false);
    }

    fn retire_queued(&self, state: &mut State, pieces: &[(usize, Range<usize>)], result: Result<()>) {
        for (part, range) in pieces {
            state.left -= range.len();
            _ = result.as_ref().inspect_err(|error| state.fail_pieces(*part, range.clone(), error));
        }
        _ = result.inspect_err(|error| self.abandon(state, error, |_| true));
    }

    fn add_event(self: &Arc<Self>, state: &mut State, hurry: bool) {
        state.events += 1;
        let newly_watched = !std::mem::replace(&mut state.watched, true);
        if newly_watched || hurry {
            self.engine.monitor.watch(newly_watched.then(|| self.clone()), hurry);
        }
        // A waiter that was asleep now has an event to poll.
        self.changed.notify_all();
    }

    /// A gate that fails abandons the transfer, and then counts as open.
    fn gates_are_open(&self, state: &mut State, gpu: &Entered<'_>, stage: usize) -> bool {
        while let Some(gate) = state.stages[stage].gates.last() {
            match gate.is_done(gpu) {
                Ok(false) => return false,
                Ok(true) => {}
                Err(error) => self.abandon(state, &error, |_| true),
            }
            state.stages[stage].gates.pop();
        }
        true
    }

    /// Hands the stage's unclaimed pieces to the workers. With `here`, this thread runs a brief task itself, or queues
    /// the first piece on an idle GPU, which then works while they wake. Its caller settles the transfer.
    fn offer(self: &Arc<Self>, state: &mut Locked<'_>, stage: usize, here: bool) {
        for part in state.stages[stage].parts.clone() {
            let Some(task) = state.parts[part].task() else { continue };
            let leads =
                task.as_gpu().is_some() && self.engine.lanes.is_idle() || state.parts.len() == 1 && task.is_brief();
            let queue = task.queue();
            match (here && leads).then(|| state.parts[part].unclaimed.next()).flatten() {
                Some(index) => _ = MutexGuard::unlocked(state, || self.run(Piece { task, part, index }, |_| {})),
                None => drop(task),
            }
            if state.parts[part].unclaimed.is_empty() {
                continue;
            }

            let at = state.offered.iter().position(|(offered, _)| *offered == queue).unwrap_or_else(|| {
                state.offered.push((queue, VecDeque::new()));
                state.offered.len() - 1
            });
            let line = &mut state.offered[at].1;
            let offered = line.try_reserve(1).map_err(|_| error!(OutOfMemory, "out of memory for the queue of copies"));
            let offered = offered.map(|()| line.insert(line.partition_point(|&other| other < part), part));
            if let Err(error) =
                offered.and_then(|()| MutexGuard::unlocked(state, || self.engine.workers.offer(queue, self)))
            {
                self.abandon(state, &error, |_| true);
            }
        }
    }

    /// Retires the marks that the GPU has passed, and offers the stages whose gates have opened.
    pub(super) fn poll(self: &Arc<Self>, state: &mut Locked<'_>) {
        if state.events == 0 {
            return;
        }
        if let Some(gpu) = self.engine.enter_to_wait() {
            self.poll_entered(state, &gpu);
        }
    }

    pub(super) fn poll_entered(self: &Arc<Self>, state: &mut Locked<'_>, gpu: &Entered<'_>) {
        let (mut changed, mut blocked_gate) = (false, None);
        for stage in 0..state.stages.len() {
            while let Some(mark) = state.stages[stage].marks.front() {
                let done = mark.event.is_done(gpu);
                let Some(mark) = state.stages[stage].marks.pop_front_if(|_| done != Ok(false)) else { break };
                self.retire_queued(state, &mark.pieces, done.map(drop));
                self.engine.lanes.pending_changed(-(mark.pieces.len() as isize));
                (state.events, changed) = (state.events - 1, true);
            }
            let gate = state.stages[stage].gates.last().map(Arc::as_ptr);
            if !state.stages[stage].gated || gate.is_some() && gate == blocked_gate && state.stages[stage].unqueued > 0
            {
                continue;
            }
            if state.stages[stage].unqueued == 0 || self.gates_are_open(state, gpu, stage) {
                state.stages[stage].gated = false;
                (state.events, changed) = (state.events - 1, true);
                self.offer(state, stage, false);
            } else {
                blocked_gate = gate;
            }
        }

        if changed {
            self.settle_promptly(state);
        }
    }

    /// The monitor's poll: `None` once there is nothing to watch, or else whether anything hangs on the next poll.
    pub fn check_in(self: &Arc<Self>) -> Option<bool> {
        let mut state = self.state.lock();
        self.poll(&mut state);
        state.watched = state.events > 0;
        state
            .watched
            .then(|| !state.signals.is_empty() || state.has_urgent_hook || state.stages.iter().any(|stage| stage.gated))
    }
}
