//! Stands in for `base.rs` in `make model-check`: shuttle's primitives, whose scheduler picks who runs at each step.

use std::cell::Cell;
use std::time::Duration;

use shuttle::rand::{Rng, thread_rng};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
pub(crate) use shuttle::sync::{Condvar, Mutex, MutexGuard, atomic};
use shuttle::{Config, Runner};
pub(crate) use shuttle::{thread, thread_local};

/// A wait shorter than this is the pause of a poll.
const PAUSE: Duration = Duration::from_secs(1);
/// How many preemptions at the worst moments the second scheduler aims for.
const DEPTH: usize = 4;

/// What ends a pause.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pauses {
    Expire,
    /// Only a notice does, so that a missing one is a deadlock and not merely slow.
    NeedNotice,
}

std::thread_local! {
    /// The whole model runs on one real thread.
    static PAUSES: Cell<Pauses> = const { Cell::new(Pauses::Expire) };
}

/// The model has no clock. A wait that is not a pause either times out at once or never.
pub(super) fn wait_for<'a, T>(
    condvar: &Condvar,
    mutex: &'a Mutex<T>,
    guard: MutexGuard<'a, T>,
    timeout: Duration,
) -> (MutexGuard<'a, T>, bool) {
    let expires = if timeout < PAUSE { PAUSES.get() == Pauses::Expire } else { below(4) == 0 };
    if !expires {
        return (condvar.wait(guard).unwrap(), false);
    }
    drop(guard);
    thread::yield_now();
    (mutex.lock().unwrap(), true)
}

pub(super) fn is_finished(_: &thread::JoinHandle<()>) -> bool {
    false
}

/// A choice that is part of the schedule.
pub(crate) fn below(bound: usize) -> usize {
    thread_rng().gen_range(0..bound)
}

/// Runs `model` under this many schedules, and fails on a panic, a deadlock, or a thread that never ends.
pub(crate) fn check(schedules: usize, pauses: Pauses, model: fn()) {
    let mut config = Config::new();
    // Shuttle takes every atomic for sequentially consistent. Ours are ordered by the locks around them.
    config.silence_warnings = true;
    PAUSES.set(pauses);
    let ran = Runner::new(RandomScheduler::new(schedules / 2), config.clone()).run(model)
        + Runner::new(PctScheduler::new(DEPTH, schedules / 2), config).run(model);
    assert_eq!(ran, schedules);
}
