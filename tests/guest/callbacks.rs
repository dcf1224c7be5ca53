//! Callbacks call the library, on whichever thread runs them, and free the very handles that they were called for.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use kvferry::checkpoint::Entry;
use kvferry::{CacheCopy, Context, Counter, ErrorKind, LogLevel, Order, Side, Tier, Transfer};

use crate::common::pool::submit;
use crate::common::rig::{PATIENCE, Rig, context, eventually, host_context, invalid, refused, tiers};
use crate::support::{Pair, TINY, every_route, held, lend, mebibytes};
use crate::work::Work;

/// The handles that a callback finds, and a copy of its own to make.
struct Handles {
    context: Context,
    transfer: Arc<Transfer>,
    side_job: Pair,
}

impl Handles {
    /// Makes every kind of call that does not wait, frees the handles, and gives back the copy that it started.
    fn use_and_free(self) -> (Transfer, Pair) {
        let Self { context, transfer, side_job } = self;
        assert_eq!(transfer.poll(), Ok(false), "the end shows before the callback has returned");
        refused(transfer.statuses(0), ErrorKind::Busy, &[]);
        refused(context.drain(Some(Duration::ZERO)), ErrorKind::Timeout, &[]);
        drop((transfer.event_fd().unwrap(), transfer.cancel().unwrap()));
        context.counter(Counter::StagingPeakBytes, None);
        context.allocate(4096, *tiers().last().unwrap(), &Default::default()).unwrap();
        drop(host_context());
        (submit(&context, &[side_job.copy()], Order::Unordered).unwrap(), side_job)
    }
}

#[derive(Clone, Copy, Debug)]
enum Callback {
    Release,
    Log,
}

/// The transfer ends with nobody waiting: on the thread that lets it go, on a worker, or where the GPU is polled.
fn reenter(callback: Callback) {
    let _rig = Rig::shared();
    let ways = every_route().map(|(tiers, route)| (tiers, Some(route), TINY));
    for (tiers, route, extents) in ways.chain([([Tier::System; 2], None, mebibytes(2))]) {
        let (handles, (report, reports)) = (Arc::new(Mutex::new(None::<Handles>)), mpsc::channel());
        let found = handles.clone();
        let call = Arc::new(move || {
            let handles = found.lock().unwrap().take();
            // The library swallows a callback's panic, which then shows as a missing report.
            handles.into_iter().for_each(|handles| report.send(handles.use_and_free()).unwrap());
        });
        let on_log = call.clone();
        let context = context(|options| {
            options.log_level = LogLevel::Debug;
            options.logger = matches!(callback, Callback::Log).then(|| Arc::new(move |_, _: &str| on_log()) as _);
        });
        let (mut pair, side_job) = (Pair::new(&context, tiers, extents), Pair::new(&context, tiers, TINY));
        let lent = lend(&context, &pair.src, move || matches!(callback, Callback::Release).then(&*call).unwrap_or(()));
        let copy = CacheCopy::new(Side::blocks(&lent, &pair.ids[0]), pair.sides().1);
        let copy = route.into_iter().fold(copy, CacheCopy::route);
        let transfer = Arc::new(context.submit(&[copy], Order::Unordered, &held()).unwrap());
        drop(lent);
        let end = transfer.event_fd().unwrap();
        *handles.lock().unwrap() = Some(Handles { context, transfer: transfer.clone(), side_job });
        transfer.ready(0, None).unwrap();
        drop(transfer);
        let what = (callback, tiers, route);
        let (started, mut side_job) = reports.recv_timeout(PATIENCE.unwrap()).unwrap_or_else(|_| panic!("{what:?}"));
        started.wait(PATIENCE).unwrap();
        side_job.check_arrived(what);
        eventually("the transfer has ended", || rustix::io::read(&end, &mut [0; 8]).is_ok());
        pair.check_arrived(what);
    }
}

#[test]
fn a_release_callback_may_call_the_library() {
    reenter(Callback::Release);
}

#[test]
fn a_log_callback_may_call_the_library() {
    reenter(Callback::Log);
}

#[test]
fn a_progress_callback_may_wait_for_other_work_and_cancel_its_own_upload() {
    let (rig, folder) = (Rig::shared(), tempfile::tempdir().unwrap());
    let mut work = Work::new(&rig, [Tier::System, *tiers().last().unwrap()], folder.path());
    let (upload, calls) = (work.upload(&rig).unwrap(), Cell::new(0));
    let tensors = upload.finish(&Default::default(), |_, _| {
        invalid(upload.enqueue(&Entry::new("w")), &["finish"]);
        invalid(upload.finish(&Default::default(), |_, _| unreachable!()).map(drop), &["finish"]);
        work.copy(&rig).unwrap();
        work.load(&rig).unwrap();
        calls.set(calls.get() + 1);
        ControlFlow::Continue(())
    });
    work.check_loaded(&tensors.unwrap());
    assert!(calls.get() >= 2);

    let upload = work.upload(&rig).unwrap();
    let cancelled = upload.finish(&Default::default(), |_, _| {
        upload.cancel();
        ControlFlow::Continue(())
    });
    refused(cancelled.map(drop), ErrorKind::Cancelled, &[]);
}
