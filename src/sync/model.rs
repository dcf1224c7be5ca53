//! Stands in for `base.rs` in `make test-models`: shuttle's primitives, whose scheduler picks who runs at each step.

use std::cell::Cell;
use std::time::Duration;

use shuttle::rand::{Rng, thread_rng};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
pub(crate) use shuttle::sync::{Condvar, Mutex, MutexGuard, atomic};
use shuttle::{Config, FailurePersistence, Runner};
pub(crate) use shuttle::{thread, thread_local};

/// A wait shorter than this is the pause of a poll.
const PAUSE: Duration = Duration::from_secs(1);
/// How many preemptions at the worst moments the second scheduler aims for.
const DEPTH: usize = 4;
/// The second scheduler learns a model's length from its first schedules, so a seed stands for a run of them.
const SCHEDULES_PER_SEED: usize = 100;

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
///
/// `KVFERRY_SEEDS=N` runs N times as many, and `KVFERRY_SEED` only those of one seed.
pub(crate) fn check(schedules: usize, pauses: Pauses, model: fn()) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect("a whole number"));
    let seeds = match number("KVFERRY_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..schedules.div_ceil(SCHEDULES_PER_SEED) as u64 * number("KVFERRY_SEEDS").unwrap_or(1),
    };
    PAUSES.set(pauses);
    for seed in seeds {
        let passed = std::panic::catch_unwind(|| check_seed(seed, model)).is_ok();
        assert!(passed, "the model failed; replay with KVFERRY_SEED={seed} make test-models");
    }
}

fn check_seed(seed: u64, model: fn()) {
    let mut config = Config::new();
    // Shuttle takes every atomic for sequentially consistent. Ours are ordered by the locks around them.
    config.silence_warnings = true;
    config.failure_persistence = FailurePersistence::None;
    let each = SCHEDULES_PER_SEED / 2;
    let ran = Runner::new(RandomScheduler::new_from_seed(seed, each), config.clone()).run(model)
        + Runner::new(PctScheduler::new_from_seed(seed, DEPTH, each), config).run(model);
    assert_eq!(ran, SCHEDULES_PER_SEED);
}

/// The waiter does not look whether the notice came before it.
#[test]
#[should_panic(expected = "replay with KVFERRY_SEED=")]
fn a_lost_wake_up_fails_the_check() {
    check(SCHEDULES_PER_SEED, Pauses::NeedNotice, || {
        let shared = std::sync::Arc::new((super::Mutex::new(()), super::Condvar::new()));
        let waiter = shared.clone();
        thread::spawn(move || waiter.1.wait_for(&mut waiter.0.lock(), Duration::from_millis(1)));
        let _lock = shared.0.lock();
        shared.1.notify_all();
    });
}
