//! A transfer's states under the model checker, with the context's real workers, monitor and staging.

use std::iter::once;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use super::progress::{Progress, Terms};
use super::task::{Task, WorkQueue, Worker};
use super::work::PartWork;
use crate::error::{ErrorKind, Result, error};
use crate::metrics::flows::Flow;
use crate::sync::model::{Pauses, below, check, thread};
use crate::transfer::events::Room;
use crate::transfer::ledger::Entry;
use crate::transfer::machine::Machine;
use crate::transfer::parts::{Parts, Role};
use crate::{
    BorrowOptions, Cache, CacheCopy, Context, ContextOptions, Counter, Dtype, Geometry, Layout, Order, Route, Side,
    Stream, Tier, Transfer, TransferOptions,
};

const SCHEDULES: usize = 4000;
const STAGES: usize = 2;
const PIECES: usize = 2;
/// Two pieces cannot have this much at once.
const SLOT_BYTES: u64 = 640 << 10;

/// What a stage's task did, by its own account.
#[derive(Default)]
struct Record {
    started: [AtomicBool; PIECES],
    arrived: [AtomicBool; PIECES],
    let_go: AtomicBool,
    dropped: AtomicBool,
}

/// A task that moves nothing, with one position for each piece.
struct Probe {
    record: Arc<Record>,
    queue: WorkQueue,
    failing: Option<usize>,
}

impl Task for Probe {
    fn queue(&self) -> WorkQueue {
        self.queue
    }

    fn pieces(&self) -> usize {
        PIECES
    }

    fn positions(&self, _: usize, pieces: Range<usize>) -> Range<usize> {
        pieces
    }

    fn run(&self, piece: usize, worker: &Worker<'_>) -> Result<()> {
        // A panic here would only fail the piece, with a kind that `check_end` does not allow.
        assert!(!self.record.started[piece].swap(true, SeqCst), "a piece ran twice");
        assert!(self.record.let_go.load(SeqCst), "a piece ran while its stage was held");
        let _slot = worker.window(SLOT_BYTES, 1)?;
        if self.failing == Some(piece) {
            return Err(error!(Io, "planned"));
        }
        self.record.arrived[piece].store(true, SeqCst);
        Ok(())
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        thread::sleep(Duration::ZERO);
        self.record.dropped.store(true, SeqCst);
    }
}

fn context(device: Option<u32>) -> Context {
    Context::new(device, &ContextOptions { threads: 2, staging_bytes: 1 << 20, ..Default::default() }).unwrap()
}

fn flip() -> bool {
    below(2) == 0
}

/// A transfer of probes, and what they record.
struct Trial {
    transfer: Transfer,
    records: [Arc<Record>; STAGES],
    /// How the transfer may fail.
    excuses: Vec<ErrorKind>,
}

impl Trial {
    fn start(context: &Context, held: bool, failing: Option<usize>, cancelled: bool) -> Arc<Self> {
        let (trial, progress) = Self::accept(context, held, failing, cancelled);
        progress.start(None);
        trial
    }

    fn accept(context: &Context, held: bool, failing: Option<usize>, cancelled: bool) -> (Arc<Self>, Arc<Progress>) {
        let records = [(); STAGES].map(|()| Arc::new(Record { let_go: (!held).into(), ..Record::default() }));
        let (mut parts, queue) = (Parts::new(), WorkQueue::of_host(crate::plan::Direction::Host, 2));
        for (stage, record) in (0u32..).zip(&records) {
            let failing = failing.and_then(|piece: usize| piece.checked_sub(stage as usize * PIECES));
            let work = PartWork::Host(Arc::new(Probe { record: record.clone(), queue, failing }));
            let copy = parts.add_copy(once(stage), PIECES).unwrap();
            parts.add_entry(Entry { copy, route: Route::Cpu, flow: Flow::WithinHost, bytes: 1, shares: None }).unwrap();
            parts.add_part(work, Role::Plain, once(stage), once(stage)).unwrap();
        }
        let terms = Terms { priority: below(2) as i32, on_stream: None, label: None };
        let progress = Progress::new(context.scheduler(), terms, Machine::new(parts, held).unwrap(), None);
        // A failure also cancels the pieces that wait for staging.
        let excuses = [(failing.is_some(), ErrorKind::Io), (failing.is_some() || cancelled, ErrorKind::Cancelled)];
        let excuses = excuses.into_iter().filter_map(|(possible, kind)| possible.then_some(kind)).collect();
        (Arc::new(Self { transfer: Transfer::running(progress.clone()), records, excuses }), progress)
    }

    fn let_go(&self, stage: usize) {
        self.records[stage].let_go.store(true, SeqCst);
        self.excuse(self.transfer.ready(stage as u32, None));
    }

    #[track_caller]
    fn excuse(&self, result: Result<()>) {
        assert!(result.as_ref().err().is_none_or(|error| self.excuses.contains(&error.kind())), "{result:?}");
    }

    fn arrivals(&self, stage: usize) -> Vec<bool> {
        self.records[stage].arrived.iter().map(|arrived| arrived.load(SeqCst)).collect()
    }

    /// What must hold at the very moment that anyone sees the end.
    fn check_end(&self, end: Result<()>) {
        assert!(self.records.iter().all(|record| record.dropped.load(SeqCst)), "the end shows before the release");
        assert_eq!(end.is_ok(), (0..STAGES).all(|stage| !self.arrivals(stage).contains(&false)));
        self.excuse(end);
        for stage in 0..STAGES {
            let statuses = self.transfer.statuses(stage).unwrap();
            assert_eq!(statuses.iter().map(Option::is_none).collect::<Vec<_>>(), self.arrivals(stage));
            assert!(statuses.iter().flatten().all(|kind| self.excuses.contains(kind)), "{statuses:?}");
        }
    }

    fn beside(self: &Arc<Self>, act: impl FnOnce(&Self) + Send + 'static) -> thread::JoinHandle<()> {
        let trial = self.clone();
        thread::spawn(move || act(&trial))
    }
}

#[test]
fn a_transfer_ends_once_and_tells_the_truth_whoever_waits_lets_go_or_cancels() {
    check(SCHEDULES, Pauses::Expire, || {
        let (context, held, cancelled) = (context(None), flip(), flip());
        let trial = Trial::start(&context, held, flip().then(|| below(STAGES * PIECES)), cancelled);
        let hooked = Arc::new(AtomicUsize::new(0));
        let hook = hooked.clone();
        let mut threads = vec![
            trial.beside(|trial| trial.check_end(trial.transfer.wait(None))),
            trial.beside(|trial| {
                let stage = below(STAGES);
                let end = trial.transfer.wait_stage(stage as u32, None);
                assert_eq!(end.is_ok(), !trial.arrivals(stage).contains(&false));
            }),
            trial.beside(|trial| {
                trial.transfer.on_end(Box::new(move |_| _ = hook.fetch_add(1, SeqCst))).unwrap();
                let signal = trial.transfer.event_fd().unwrap();
                trial.check_end(trial.transfer.wait(None));
                assert_eq!(rustix::io::read(signal, &mut [0; 8]), Ok(8), "the descriptor was not raised");
            }),
        ];
        threads.extend((0..STAGES).filter(|_| held).map(|stage| trial.beside(move |trial| trial.let_go(stage))));
        threads.extend(cancelled.then(|| trial.beside(|trial| trial.transfer.cancel().unwrap())));
        context.drain(None).unwrap();
        trial.check_end(trial.transfer.poll().map(|ended| assert!(ended, "the context drained before the end")));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!((hooked.load(SeqCst), context.counter(Counter::Transfers, None)), (1, 1));
    });
}

/// Each stage goes only after the wait for the one before, so no later change makes up for a missing notice.
#[test]
fn the_end_of_a_stage_wakes_its_waiter() {
    check(SCHEDULES / 10, Pauses::Expire, || {
        let context = context(None);
        let trial = Trial::start(&context, true, None, false);
        for stage in 0..STAGES {
            trial.let_go(stage);
            trial.transfer.wait_stage(stage as u32, None).unwrap();
            assert_eq!(trial.arrivals(stage), [true; PIECES]);
        }
        trial.check_end(trial.transfer.wait(None));
    });
}

#[test]
fn a_transfer_starts_only_after_the_one_before_has_arrived() {
    check(SCHEDULES / 2, Pauses::Expire, || {
        let (context, cancelled) = (context(None), flip());
        let first = Trial::start(&context, false, None, cancelled);
        let (second, progress) = Trial::accept(&context, false, None, cancelled);
        let canceller = cancelled.then(|| first.beside(|trial| trial.transfer.cancel().unwrap()));
        // The hook runs before the first one's end shows, so only from then on may the second one's pieces run.
        second.records.iter().for_each(|record| record.let_go.store(false, SeqCst));
        let records = second.records.clone();
        first
            .transfer
            .on_end(Box::new(move |arrived| records.iter().for_each(|it| it.let_go.store(arrived, SeqCst))))
            .unwrap();
        progress.start_after(first.transfer.progress().unwrap());
        drop((progress, context));
        let end = second.transfer.wait(None);
        assert_eq!(end.is_ok(), first.transfer.poll() == Ok(true));
        second.check_end(end);
        canceller.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// The checker waits for every thread, so a worker that outlives its context is a deadlock.
#[test]
fn transfers_outlive_their_handles_and_their_context_and_leave_no_thread() {
    check(SCHEDULES, Pauses::Expire, || {
        let context = context(None);
        let (engine, kept) = (Arc::downgrade(context.engine()), Trial::start(&context, false, None, false));
        let submitter = context.clone();
        let freed = thread::spawn(move || {
            let trial = Trial::start(&submitter, true, None, true);
            trial.let_go(0);
            trial.records.clone()
        });
        drop(context);
        kept.check_end(kept.transfer.wait(None));
        let [first, second] = freed.join().unwrap();
        drop(kept);
        while engine.strong_count() > 0 {
            thread::yield_now();
        }
        let arrived = |record: &Record| record.arrived.iter().filter(|arrived| arrived.load(SeqCst)).count();
        assert_eq!([arrived(&first), arrived(&second)], [PIECES, 0]);
        assert!(first.dropped.load(SeqCst) && second.dropped.load(SeqCst));
    });
}

/// The driver's streams run on real threads, so a failure here may not replay.
#[test]
fn marks_and_gates_are_retired_once_whoever_polls_them() {
    const BYTES: usize = 64;
    // The checker's threads are one to the driver, so the context stays current under them all, in every schedule.
    let device = crate::cuda::Device::open(0).expect("`make test-models` gives it the simulated driver");
    std::mem::forget(Box::leak(Box::new(device)).enter().unwrap());
    check(SCHEDULES / 5, Pauses::Expire, || {
        let (context, released, cancelled) = (context(Some(0)), Arc::new(AtomicBool::new(false)), flip());
        let geometry = Geometry { blocks: STAGES as u64, layers: 1, kv: 1, tokens: 1, heads: 1, dim: BYTES as u64 };
        let layout = Layout::parse("block dim", Dtype::U8, geometry).unwrap();
        let memory = context.allocate(2 * (STAGES * BYTES) as u64, Tier::Pinned, &Default::default()).unwrap();
        // SAFETY: the first half is the source, which nothing uses yet.
        unsafe { memory.as_ptr().write_bytes(7, STAGES * BYTES) };
        let on_release = released.clone();
        let release =
            BorrowOptions { release: Some(Box::new(move || on_release.store(true, SeqCst))), ..Default::default() };
        // SAFETY: `memory` outlives the transfer.
        let src = unsafe { Cache::borrow(&context, &layout, &[memory.as_ptr()], memory.bytes(), release) }.unwrap();
        let dst = Cache::bind(&layout, &[(memory.clone(), (STAGES * BYTES) as u64)]).unwrap();
        let ids = [[0], [1]];
        let copies = [0, 1].map(|stage| {
            let copy = CacheCopy::new(Side::blocks(&src, &ids[stage]), Side::blocks(&dst, &ids[stage]));
            copy.stage(stage as u32).route(if flip() { Route::Kernel } else { Route::Cpu })
        });
        let options = TransferOptions { held: true, ..Default::default() };
        let transfer = Arc::new(context.submit(&copies, Order::After(Stream::LEGACY), &options).unwrap());
        drop(src);

        let beside = |act: Box<dyn FnOnce(&Transfer) + Send>| {
            let transfer = transfer.clone();
            thread::spawn(move || act(&transfer))
        };
        let allowed = move |result: Result<()>| {
            assert!(
                result.as_ref().err().is_none_or(|error| cancelled && error.kind() == ErrorKind::Cancelled),
                "{result:?}"
            );
        };
        let let_go = |stage| beside(Box::new(move |it| allowed(it.ready(stage, flip().then_some(Stream::LEGACY)))));
        let mut threads = vec![let_go(0), let_go(1), beside(Box::new(|it| _ = it.poll()))];
        threads.extend(flip().then(|| beside(Box::new(move |it| allowed(it.wait_stream(Stream::LEGACY, None))))));
        threads.extend(cancelled.then(|| beside(Box::new(|it| it.cancel().unwrap()))));
        // With a drain, the monitor may be the only one who polls.
        allowed(if flip() { transfer.wait(None) } else { context.drain(None) });
        assert!(released.load(SeqCst), "the end shows before the release");
        for stage in 0..STAGES {
            // SAFETY: the block is in the second half, and the transfer has ended.
            let found = unsafe { std::slice::from_raw_parts(memory.as_ptr().add((STAGES + stage) * BYTES), BYTES) };
            let status = transfer.statuses(stage).unwrap()[0];
            assert_eq!(found, [if status.is_none() { 7 } else { 0 }; BYTES], "{status:?}");
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert!(
            matches!(context.scheduler().room(), Room::Limited { is_idle: true, .. })
                && context.counter(Counter::Transfers, None) > 0
        );
    });
}
