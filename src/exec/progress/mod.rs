//! The state of one transfer: which pieces are waiting, running, queued on the GPU, or done.
//!
//! A piece is claimed once, and then either run to its end on the host, or queued on a stream
//! under a mark. Whoever sees the last piece done ends the transfer. No callback runs under the lock.

mod end;
#[cfg(all(test, feature = "model-check"))]
mod model;
mod release;
mod wait;

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use super::outcome::Outcome;
use super::{Engine, Order, Queue, Task, TransferOptions, Worker};
use crate::cuda::Event;
use crate::error::{Error, Result, catch, error, try_collect, try_vec};
use crate::plan::Route;
use crate::sync::{Condvar, Mutex, MutexGuard, Startup};

pub(super) struct Progress {
    pub engine: Arc<Engine>,
    pub priority: i32,
    /// Orders transfers by age.
    pub number: u64,
    order: Order,
    label: Option<String>,
    began: Instant,
    abandoned: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

/// One task of a copy.
pub(super) struct Part {
    /// Gone once the transfer ends, and with it the caches.
    task: Option<Arc<dyn Task>>,
    copy: usize,
    stage: usize,
    pub route: Route,
    bytes: u64,
    /// How the bytes are shared among the positions, where that is by their tokens.
    shares: Option<Shares>,
    unclaimed: Range<usize>,
}

/// The tokens that a part writes along its destination's ids, and how many belong to each id.
struct Shares {
    tokens: Range<u64>,
    per_id: u64,
}

impl Part {
    pub fn new(copy: usize, task: Arc<dyn Task>, route: Route, bytes: u64) -> Self {
        Self { unclaimed: 0..task.pieces(), task: Some(task), copy, stage: 0, route, bytes, shares: None }
    }

    /// Says that it writes these tokens of ids that have `per_id` each, so that it can be counted id by id.
    pub fn of_tokens(self, tokens: Range<u64>, per_id: u64) -> Self {
        Self { shares: Some(Shares { tokens, per_id }), ..self }
    }

    /// Stands for a copy that has nothing left to move, so that its route counts it.
    pub fn empty(copy: usize, route: Route) -> Self {
        Self { unclaimed: 0..0, task: None, copy, stage: 0, route, bytes: 0, shares: None }
    }

    pub fn task(&self) -> Option<Arc<dyn Task>> {
        self.task.clone()
    }

    pub fn is_gpu(&self) -> bool {
        self.task.as_ref().is_some_and(|task| task.as_gpu().is_some())
    }
}

#[derive(Default)]
struct Stage {
    number: u32,
    parts: Range<usize>,
    held: bool,
    /// How its pieces are ordered after the caller's work: the stream, and events that are not yet seen done.
    after: Option<crate::Stream>,
    gates: Vec<Arc<Event>>,
    /// Whether its pieces go to the workers once the gates are open.
    gated: bool,
    /// Pieces that are neither done nor under a mark.
    unqueued: usize,
    marks: VecDeque<Mark>,
}

impl Stage {
    fn is_done(&self) -> bool {
        self.unqueued == 0 && self.marks.is_empty()
    }
}

/// Pieces that are queued on a stream, and the event behind them.
struct Mark {
    event: Arc<Event>,
    pieces: Vec<(usize, Range<usize>)>,
}

struct State {
    /// In order of stage.
    parts: Vec<Part>,
    /// Room for their tasks, so that ending allocates nothing.
    spent: Vec<Arc<dyn Task>>,
    stages: Vec<Stage>,
    /// The stage number of each copy.
    stage_of: Vec<u32>,
    /// Parts that workers may take pieces of.
    offered: Vec<(Queue, VecDeque<usize>)>,
    outcome: Outcome,
    /// Pieces that are not done.
    left: usize,
    /// Marks and gated stages.
    events: usize,
    watched: bool,
    ending: bool,
    end: Option<Result<()>>,
    signals: Vec<OwnedFd>,
    on_end: Vec<Box<dyn FnOnce(bool) + Send>>,
    has_urgent_hook: bool,
}

/// One piece that a worker has claimed.
pub(super) struct Piece {
    task: Arc<dyn Task>,
    part: usize,
    index: usize,
}

/// NVTX starts at its first call, and makes other callers spin meanwhile, so a forked child does without.
fn has_nvtx() -> bool {
    static NVTX: Startup<()> = Startup::new();
    NVTX.get(|| error!(Unsupported, "NVTX cannot be used after a fork"), || Ok(())).is_ok()
}

impl State {
    fn fail_pieces(&mut self, part: usize, pieces: Range<usize>, error: &Error) {
        let Part { task, copy, .. } = &self.parts[part];
        if let Some(task) = task.as_ref().filter(|_| !pieces.is_empty()) {
            self.outcome.fail(*copy, task.positions(pieces), error.clone());
        }
    }

    /// Counts claimed pieces of a part as done.
    fn retire(&mut self, part: usize, pieces: usize) {
        self.stages[self.parts[part].stage].unqueued -= pieces;
        self.left -= pieces;
    }

    /// Takes in what the part's kernels found, such as ids out of range. Its pieces must be done.
    fn collect_reports(&mut self, part: usize) {
        let Part { task, copy, .. } = &self.parts[part];
        for (position, error) in task.iter().filter_map(|task| task.as_gpu()).flat_map(|task| task.collect()) {
            self.outcome.fail(*copy, position..position + 1, error);
        }
    }

    /// Whether a stage has GPU pieces that may go and are not yet claimed.
    fn can_push(&self, stage: usize) -> bool {
        let Stage { held, unqueued, parts, .. } = &self.stages[stage];
        !held
            && *unqueued > 0
            && self.parts[parts.clone()].iter().any(|part| !part.unclaimed.is_empty() && part.is_gpu())
    }

    fn stage(&self, number: u32) -> Result<usize> {
        let found = self.stages.binary_search_by_key(&number, |stage| stage.number);
        found.map_err(|_| error!(InvalidArgument, "stage is {number}, but no copy of the transfer is in that stage"))
    }
}

impl Progress {
    pub fn begin(
        engine: &Arc<Engine>,
        options: &TransferOptions<'_>,
        order: Order,
        gate: Option<Arc<Event>>,
        mut parts: Vec<Part>,
        stage_of: Vec<u32>,
        outcome: Outcome,
    ) -> Result<Arc<Self>> {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let mut numbers = try_collect(stage_of.iter().copied(), "copies")?;
        numbers.sort_unstable();
        numbers.dedup();
        parts.sort_unstable_by_key(|part| (stage_of[part.copy], part.copy));
        let mut next = 0;
        let stages = numbers.into_iter().enumerate().map(|(index, number)| {
            let (first, mut unqueued) = (next, 0);
            for part in parts[first..].iter_mut().take_while(|part| stage_of[part.copy] == number) {
                part.stage = index;
                unqueued += part.unclaimed.len();
                next += 1;
            }
            let (held, after, gates) = (options.held, order.stream(), gate.iter().cloned().collect());
            Stage { number, parts: first..next, held, after, gates, unqueued, ..Stage::default() }
        });
        let (stages, spent) = (try_collect(stages, "stages")?, try_vec(parts.len(), "copies")?);
        let left = stages.iter().map(|stage| stage.unqueued).sum();
        engine.transfer_began();
        Ok(Arc::new(Self {
            engine: engine.clone(),
            priority: options.priority,
            number: NEXT_NUMBER.fetch_add(1, Ordering::Relaxed),
            order,
            label: options.label.map(str::to_owned),
            began: Instant::now(),
            abandoned: AtomicBool::new(false),
            changed: Condvar::new(),
            state: Mutex::new(State {
                parts,
                spent,
                stages,
                stage_of,
                offered: Vec::new(),
                outcome,
                left,
                events: 0,
                watched: false,
                ending: false,
                end: None,
                signals: Vec::new(),
                on_end: Vec::new(),
                has_urgent_hook: false,
            }),
        }))
    }

    /// The next piece for `queue`, and whether there may be more.
    pub fn claim(&self, queue: Queue) -> (Option<Piece>, bool) {
        let State { offered, parts, .. } = &mut *self.state.lock();
        let Some((_, line)) = offered.iter_mut().find(|(offered, _)| *offered == queue) else { return (None, false) };
        let mut piece = None;
        while let Some(&part) = line.front() {
            if piece.is_none() {
                piece = parts[part].unclaimed.next().zip(parts[part].task()).map(|(index, task)| Piece {
                    task,
                    part,
                    index,
                });
            }
            if !parts[part].unclaimed.is_empty() {
                break;
            }
            line.pop_front();
        }
        (piece, !line.is_empty())
    }

    /// Runs a piece on a worker. One that is left on the GPU gets a mark, so that a waiter sees its end first hand,
    /// and the worker sleeps until then, so that no more pieces are queued than there are workers.
    pub fn work(self: &Arc<Self>, piece: Piece) {
        if let Some(event) = self.run(piece, |state| self.settle(state)) {
            // A failure shows again in the poll.
            _ = self.engine.enter_to_wait().map(|gpu| event.wait(&gpu));
            self.poll(&mut self.state.lock());
        }
    }

    /// `settle` is called if that leaves nothing of its stage to queue.
    fn run(self: &Arc<Self>, piece: Piece, settle: impl FnOnce(&mut MutexGuard<'_, State>)) -> Option<Arc<Event>> {
        let Piece { task, part, index } = piece;
        let worker = Worker { progress: self, part, queued: Cell::new(None) };
        let done = self.profiled(|| task.run(index, &worker));
        drop(task);
        let mut state = self.state.lock();
        let stage = state.parts[part].stage;
        if let Some(event) = worker.queued.take() {
            self.mark(&mut state, stage, Mark { event: event.clone(), pieces: vec![(part, index..index + 1)] });
            return Some(event);
        }
        if let Err(error) = done {
            state.fail_pieces(part, index..index + 1, &error);
            self.abandon(&mut state, &error, |_| true);
        }
        state.retire(part, 1);
        if state.stages[stage].unqueued == 0 {
            settle(&mut state);
        }
        None
    }

    /// Does work inside an NVTX range under the caller's label, which profilers extend to the GPU work queued in it.
    fn profiled<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(label) = self.label.as_ref().filter(|_| has_nvtx()) else { return catch(work) };
        nvtx::range_push!("{}", label.escape_debug());
        let done = catch(work);
        nvtx::range_pop!();
        done
    }

    pub fn fail(&self, part: usize, positions: Range<usize>, error: Error) {
        let mut state = self.state.lock();
        let copy = state.parts[part].copy;
        state.outcome.fail(copy, positions, error);
    }

    pub fn is_abandoned(&self) -> bool {
        self.abandoned.load(Ordering::Relaxed)
    }

    /// Fails every unclaimed piece of the stages that `doomed` picks.
    fn abandon(&self, state: &mut State, error: &Error, doomed: impl Fn(&Stage) -> bool) {
        if state.stages.iter().all(&doomed) {
            self.abandoned.store(true, Ordering::Relaxed);
        }
        for part in 0..state.parts.len() {
            if doomed(&state.stages[state.parts[part].stage]) {
                let pieces = std::mem::take(&mut state.parts[part].unclaimed);
                state.fail_pieces(part, pieces.clone(), error);
                state.retire(part, pieces.len());
            }
        }
        self.changed.notify_all();
    }

    pub fn cancel(self: &Arc<Self>) {
        let mut state = self.state.lock();
        self.abandon(&mut state, &error!(Cancelled, "the transfer was cancelled"), |_| true);
        self.settle_promptly(&mut state);
    }

    /// Cancels the stages that are still held, once nobody is left who could let them go.
    pub fn cancel_held(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if state.stages.iter().any(|stage| stage.held) {
            self.abandon(&mut state, &error!(Cancelled, "the transfer was freed with stages held"), |stage| stage.held);
            self.settle_promptly(&mut state);
        }
    }
}
