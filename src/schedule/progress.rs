//! One running transfer: it feeds events to the machine, and does what the machine asks. No callback runs, and no work
//! is queued, under its lock.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::monitor::Watched;
use super::pending::{Claims, Meaning, Pending};
use super::scheduler::Scheduler;
use super::task::{Errand, Owner, WorkQueue, Worker};
use super::work::PartWork;
use super::workers::Offer;
use crate::cuda::{self, Entered, Stream};
use crate::error::{Error, Result, catch, error};
use crate::steps::engine::Engine;
use crate::sync::{Condvar, Mutex, MutexGuard, Startup};
use crate::transfer::events::{Action, Claim, Event, Gate, Room};
use crate::transfer::machine::Machine;

/// Is told how a transfer or a stage ended.
pub(crate) type Notice = Box<dyn FnOnce(&Result<()>) + Send>;

/// Parts, each behind its first stage, with the lowest on top.
type Offered = BinaryHeap<Reverse<(usize, usize)>>;

/// What stays the same through a transfer's life.
pub(crate) struct Terms {
    pub priority: i32,
    /// The caller's stream, if the GPU's work goes on that.
    pub on_stream: Option<Stream>,
    pub label: Option<String>,
}

pub(crate) struct Progress {
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) terms: Terms,
    /// Orders transfers by age.
    pub(super) number: u64,
    pub(super) submitted: Instant,
    /// The machine's own flag, for pieces to read without the lock.
    is_abandoned: AtomicBool,
    /// Held, outside `state`, by the one thread that queues stages in order.
    pub(super) hurrying: Mutex<()>,
    pub(super) state: Mutex<State>,
    pub(super) changed: Condvar,
}

pub(super) struct State {
    pub machine: Machine<PartWork>,
    pub pending: Pending,
    /// For each queue, the parts that its workers may take pieces of.
    offers: Vec<(WorkQueue, Offered)>,
    /// Most transfers have none.
    pub listeners: Option<Box<Listeners>>,
    /// When its first piece was claimed.
    pub began: Option<Instant>,
    is_watched: bool,
    /// Whether the hooks have been taken.
    pub is_ending: bool,
    pub end: Option<End>,
}

#[derive(Default)]
pub(super) struct Listeners {
    /// Told before anyone can see the end.
    pub hooks: Vec<Notice>,
    /// Told under the lock, so that nobody sees the end before they have.
    pub signals: Vec<Notice>,
    pub stage_signals: BTreeMap<usize, Vec<Notice>>,
    /// Told last.
    pub successors: Vec<Notice>,
    /// Whether somebody is kept waiting until one of these is told.
    pub is_urgent: bool,
}

#[derive(Clone)]
pub(crate) struct End {
    pub result: Result<()>,
    pub arrived_bytes: u64,
    pub queued: Duration,
    pub running: Duration,
}

pub(super) type Locked<'a> = MutexGuard<'a, State>;

/// What the thread that acts for a transfer may be made to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Patience {
    /// Nothing that could stall it. It polls or cancels.
    None,
    /// It may run a brief task. It lets a stage go.
    Brief,
    /// It may free memory too. It submits, or is a worker.
    Any,
}

/// NVTX starts at its first call, and makes other callers spin meanwhile, so a forked child does without.
fn has_nvtx() -> bool {
    static NVTX: Startup<()> = Startup::new();
    NVTX.get(|| error!(Unsupported, "NVTX cannot be used after a fork"), || Ok(())).is_ok()
}

/// Does work inside an NVTX range under the caller's label, which profilers extend to the GPU work queued in it.
pub(crate) fn profiled<T>(label: Option<&str>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let Some(label) = label.filter(|_| has_nvtx()) else { return catch(work) };
    nvtx::range_push!("{}", label.escape_debug());
    let done = catch(work);
    nvtx::range_pop!();
    done
}

impl Progress {
    /// Accepts a transfer. Its parts follow `gate`, once it is started.
    #[inline(always)]
    pub fn new(
        scheduler: &Arc<Scheduler>,
        terms: Terms,
        machine: Machine<PartWork>,
        gate: Option<cuda::Event>,
    ) -> Arc<Self> {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        for entry in machine.entries() {
            scheduler.engine.counters.copy_accepted(entry.route, entry.flow, entry.bytes);
        }
        scheduler.transfer_began();
        let mut progress = Arc::new(Self {
            scheduler: scheduler.clone(),
            terms,
            number: NEXT_NUMBER.fetch_add(1, Relaxed),
            submitted: Instant::now(),
            is_abandoned: AtomicBool::new(false),
            hurrying: Mutex::default(),
            changed: Condvar::new(),
            state: Mutex::new(State {
                machine,
                pending: Pending::default(),
                offers: Vec::new(),
                listeners: None,
                began: None,
                is_watched: false,
                is_ending: false,
                end: None,
            }),
        });
        if let Some(event) = gate
            && let Some(progress) = Arc::get_mut(&mut progress)
        {
            progress.state.get_mut().close_gate(Gate::Start, event);
        }
        progress
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.scheduler.engine
    }

    pub(super) fn label(&self) -> Option<&str> {
        self.terms.label.as_deref()
    }

    pub fn start(self: &Arc<Self>, gpu: Option<&Entered<'_>>) {
        let room = if self.terms.on_stream.is_some() { Room::Unlimited } else { self.scheduler.room() };
        let mut state = self.state.lock();
        if let Some(gpu) = gpu.filter(|_| room != Room::Unlimited) {
            self.take_in_events(&mut state, gpu);
        }
        state.machine.apply(Event::Started(room));
        self.go_on(&mut state, gpu, Patience::Any);
    }

    /// Starts a transfer whose one piece is behind an event already, or could not be queued.
    pub fn follow(self: &Arc<Self>, claim: Claim, queued: Result<cuda::Event>) {
        let mut state = self.state.lock();
        state.began = Some(self.submitted);
        self.note_queued(&mut state, Claims::from_buf([claim]), queued);
        self.act(&mut state, Patience::Any);
    }

    /// Starts it once `earlier` has arrived, or cancels it if that ends otherwise.
    pub fn start_after(self: &Arc<Self>, earlier: &Arc<Self>) {
        let this = self.clone();
        earlier.add_successor(Box::new(move |result| {
            let (workers, result) = (this.scheduler.workers.clone(), result.clone());
            // On a worker, since a long chain would otherwise end by recursion.
            workers.send(
                WorkQueue::STARTS,
                Box::new(move || match result {
                    Ok(()) => this.start(None),
                    Err(cause) => this.abandon(cause.into_cause_of_cancel()),
                }),
            );
        }));
    }

    /// Lets a held stage go, after the work now queued on `after`.
    pub fn ready(self: &Arc<Self>, number: u32, after: Option<Stream>) -> Result<()> {
        let gpu = after.map(|_| self.engine().enter()).transpose()?;
        let mut gate = None;
        if let Some((gpu, stream)) = gpu.as_ref().zip(after) {
            gpu.refuse_capture(stream, "letting a stage go")?;
            gate = Some(gpu.record(stream)?);
        }
        let mut state = self.state.lock();
        let stage = state.machine.held_stage(number)?;
        if let Some(event) = gate.filter(|_| !state.is_ending) {
            state.close_gate(Gate::Stage(stage), event);
        }
        state.machine.apply(Event::Released { stage, room: self.scheduler.room() });
        self.go_on(&mut state, gpu.as_ref(), Patience::Brief);
        if state.machine.is_abandoned() { self.result_of(&state, Some(stage)) } else { Ok(()) }
    }

    pub fn cancel(self: &Arc<Self>) {
        self.abandon(error!(Cancelled, "the transfer was cancelled"));
    }

    fn abandon(self: &Arc<Self>, error: Error) {
        let mut state = self.state.lock();
        state.machine.apply(Event::Abandoned(error));
        self.act(&mut state, Patience::None);
    }

    /// Cancels the stages that are still held, once nobody is left who could let them go.
    pub fn cancel_held(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if state.machine.has_held_stages() && !state.is_ending {
            state.machine.apply(Event::Orphaned(self.scheduler.room()));
            self.go_on(&mut state, None, Patience::None);
        }
    }

    /// After an event that may have let parts go: queues those that this thread should, and acts on the rest.
    pub(super) fn go_on(self: &Arc<Self>, state: &mut Locked<'_>, gpu: Option<&Entered<'_>>, patience: Patience) {
        self.queue_due(state, gpu);
        if let Some(gpu) = gpu.filter(|_| state.machine.awaits_gates()) {
            self.take_in_events(state, gpu);
        }
        if state.machine.awaits_gates() {
            self.watch(state, true);
        }
        self.act(state, patience);
    }

    pub(super) fn act(self: &Arc<Self>, state: &mut Locked<'_>, patience: Patience) {
        loop {
            self.is_abandoned.store(state.machine.is_abandoned(), Relaxed);
            if state.machine.take_news() {
                self.changed.notify_all();
            }
            match state.machine.next_action() {
                None => return,
                Some(Action::Offer(part)) => self.offer(state, part, patience),
                Some(Action::HurryAll) => {
                    let this = self.clone();
                    let errand = Box::new(move || this.hurry_all());
                    MutexGuard::unlocked(state, || self.scheduler.workers.send(WorkQueue::STARTS, errand));
                }
                Some(Action::StageEnded(stage)) => {
                    if let Some(signals) = state.listeners().stage_signals.remove(&stage) {
                        let result = self.result_of(state, Some(stage));
                        signals.into_iter().for_each(|signal| signal(&result));
                    }
                }
                Some(Action::End) => self.end(state, patience),
            }
        }
    }

    fn offer(self: &Arc<Self>, state: &mut Locked<'_>, part: usize, patience: Patience) {
        let Some(work) = state.machine.work(part).filter(|_| state.machine.has_unclaimed(part)) else { return };
        let is_brief = matches!(work, PartWork::Host(task) if task.is_brief()) && state.machine.part_count() == 1;
        let Some(queue) = work.queue() else { return };
        if is_brief && patience != Patience::None {
            state.machine.claim_piece(part).into_iter().for_each(|claim| _ = self.run(state, claim));
        } else if let Err(error) = self.add_offer(state, queue, part) {
            state.machine.apply(Event::Abandoned(error));
        }
    }

    fn add_offer(self: &Arc<Self>, state: &mut Locked<'_>, queue: WorkQueue, part: usize) -> Result<()> {
        let first_stage = state.machine.stages_of(part).next().unwrap_or(0);
        let place = state.offers.iter().position(|(offered, _)| *offered == queue).unwrap_or_else(|| {
            state.offers.push((queue, BinaryHeap::new()));
            state.offers.len() - 1
        });
        let parts = &mut state.offers[place].1;
        parts.try_reserve(1).map_err(|_| error!(OutOfMemory, "out of memory for the queue of copies"))?;
        parts.push(Reverse((first_stage, part)));
        MutexGuard::unlocked(state, || self.scheduler.workers.offer(queue, self.clone()))
    }

    /// Runs a piece without the lock. If it is left on the GPU, this gives the event behind it.
    fn run(self: &Arc<Self>, state: &mut Locked<'_>, claim: Claim) -> Option<cuda::Event> {
        let (engine, part, work) = (self.engine(), claim.part, state.machine.work(claim.part).cloned());
        state.began.get_or_insert_with(Instant::now);
        let report =
            |job, positions, error| self.state.lock().machine.apply(Event::Missed { part, job, positions, error });
        let worker = Worker { engine, owner: self.clone(), report: &report };
        // The work is dropped in here, before the machine can hear of its end.
        let run = || match work {
            Some(PartWork::Host(task)) => task.run(claim.pieces.start, &worker).map(|()| None),
            Some(PartWork::Gpu(job)) => job.queue_shared(engine, &engine.enter()?, claim.pieces.clone()).map(Some),
            _ => Err(error!(Internal, "a worker was given a piece that it cannot run")),
        };
        match MutexGuard::unlocked(state, || profiled(self.label(), run)) {
            Ok(Some(event)) => {
                self.note_queued(state, Claims::from_buf([claim]), Ok(event.clone()));
                Some(event)
            }
            result => {
                state.machine.apply(Event::Finished(claim, result.map(drop)));
                None
            }
        }
    }

    pub(super) fn note_queued(self: &Arc<Self>, state: &mut State, claims: Claims, queued: Result<cuda::Event>) {
        match queued {
            Ok(event) => {
                claims.iter().for_each(|claim| state.machine.apply(Event::Queued(claim.clone())));
                self.scheduler.pending.fetch_add(claims.len(), Relaxed);
                state.pending.add_pieces(claims, event);
                self.watch(state, false);
            }
            Err(error) => {
                claims.into_iter().for_each(|claim| state.machine.apply(Event::Finished(claim, Err(error.clone()))));
            }
        }
    }

    /// Has the monitor poll the transfer's events. `hurry` cuts its present pause short.
    pub(super) fn watch(self: &Arc<Self>, state: &mut State, hurry: bool) {
        if state.pending.is_empty() {
            return;
        }
        let is_new = !std::mem::replace(&mut state.is_watched, true);
        let hurry = hurry || is_new && state.has_urgent_listener();
        if is_new || hurry {
            self.scheduler.monitor.watch(is_new.then(|| self.clone() as Arc<dyn Watched>), hurry);
        }
    }

    pub(super) fn poll(self: &Arc<Self>, state: &mut Locked<'_>) {
        if !state.pending.is_empty()
            && let Some(gpu) = self.engine().enter_to_wait()
        {
            self.take_in_events(state, &gpu);
            self.act(state, Patience::None);
        }
    }

    /// Tells the machine of the events that the GPU has passed. A gate that fails abandons the transfer.
    pub(super) fn take_in_events(&self, state: &mut State, gpu: &Entered<'_>) {
        let State { machine, pending, .. } = state;
        pending.poll(gpu, |meaning, result| match meaning {
            Meaning::Gate(gate) => {
                if let Err(error) = result {
                    machine.apply(Event::Abandoned(error));
                }
                machine.apply(Event::GateOpened(gate));
            }
            Meaning::Pieces(claims) => {
                self.scheduler.pending.fetch_sub(claims.len(), Relaxed);
                for claim in claims {
                    if let Some(job) = machine.work(claim.part).and_then(PartWork::as_gpu).cloned() {
                        for (at, error) in job.collect(claim.pieces.clone()) {
                            machine.apply(Event::Missed { part: claim.part, job: 0, positions: at..at + 1, error });
                        }
                    }
                    machine.apply(Event::Passed(claim, result.clone()));
                }
            }
        });
    }

    /// What is known so far about one stage, or about all.
    pub(super) fn result_of(&self, state: &State, stage: Option<usize>) -> Result<()> {
        state.machine.result(stage).map_err(|error| error.labelled(self.label()))
    }
}

impl State {
    pub fn listeners(&mut self) -> &mut Listeners {
        self.listeners.get_or_insert_default()
    }

    fn has_urgent_listener(&self) -> bool {
        self.listeners.as_ref().is_some_and(|listeners| listeners.is_urgent)
    }

    fn close_gate(&mut self, gate: Gate, event: cuda::Event) {
        self.machine.apply(Event::GateClosed(gate));
        self.pending.add_gate(gate, event);
    }
}

impl Owner for Progress {
    fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }

    fn send(&self, queue: WorkQueue, errand: Errand) {
        self.scheduler.workers.send(queue, errand);
    }
}

impl Offer for Progress {
    fn rank(&self) -> (Reverse<i32>, u64) {
        (Reverse(self.terms.priority), self.number)
    }

    fn claim(&self, queue: WorkQueue) -> (Option<Claim>, bool) {
        let State { offers, machine, .. } = &mut *self.state.lock();
        let Some((_, parts)) = offers.iter_mut().find(|(offered, _)| *offered == queue) else { return (None, false) };
        let mut claim = None;
        while let Some(&Reverse((_, part))) = parts.peek() {
            claim = claim.or_else(|| machine.claim_piece(part));
            if machine.has_unclaimed(part) {
                break;
            }
            parts.pop();
        }
        (claim, !parts.is_empty())
    }

    /// A piece that is left on the GPU gets an event, so that a waiter sees its end first hand. The worker sleeps until
    /// then, so that no more pieces are queued than there are workers.
    fn work(self: Arc<Self>, claim: Claim) {
        let mut state = self.state.lock();
        let queued = self.run(&mut state, claim);
        self.act(&mut state, Patience::Any);
        if let Some(event) = queued {
            // A failure shows again in the poll.
            MutexGuard::unlocked(&mut state, || _ = event.wait(None));
            self.poll(&mut state);
        }
    }
}

impl Watched for Progress {
    fn check_in(self: Arc<Self>) -> Option<bool> {
        let mut state = self.state.lock();
        self.poll(&mut state);
        state.is_watched = !state.pending.is_empty();
        state.is_watched.then(|| state.has_urgent_listener() || state.machine.awaits_gates())
    }
}
