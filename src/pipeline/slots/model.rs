//! The staging pool under the model checker.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use super::{GRAIN, SlotPool, Window};
use crate::error::ErrorKind;
use crate::memory::{Buffer, Tier};
use crate::sync::model::{Pauses, below, check, thread};

const GRAINS: u64 = 4;
const SCHEDULES: usize = 4000;

struct Pool {
    staging: Arc<SlotPool>,
    /// Bytes in slots that threads hold, by their own count.
    in_use: AtomicU64,
}

impl Pool {
    /// Runs `user` on three threads, and then checks that the whole budget is there again.
    fn share(user: impl Fn(&Self, u8) + Send + Sync + 'static) {
        let shared = Arc::new((
            Self { staging: SlotPool::new(None, Tier::System, GRAINS * GRAIN), in_use: AtomicU64::new(0) },
            user,
        ));
        let threads = [1, 2, 3].map(|mark| {
            let shared = shared.clone();
            thread::spawn(move || shared.1(&shared.0, mark))
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        let staging = &shared.0.staging;
        let state = staging.state.lock();
        assert_eq!(state.held, state.idle.iter().map(Buffer::bytes).sum::<u64>());
        assert!(state.line.is_empty() && staging.peak() <= staging.budget());
        drop(state);
        staging.take(staging.budget(), 1, || true).unwrap();
    }

    /// Holds a slot while others run, and checks that nobody else has it and that all fit the budget.
    fn hold(&self, mut window: Window, asked: u64, mark: u8, meanwhile: impl FnOnce()) {
        let slot = &mut window[0];
        let bytes = slot.place().0.bytes();
        assert!(bytes >= asked);
        assert!(self.in_use.fetch_add(bytes, SeqCst) + bytes <= self.staging.budget(), "the budget is overdrawn");
        slot.as_mut_slice()[0] = mark;
        thread::sleep(Default::default());
        meanwhile();
        assert_eq!(slot.as_mut_slice()[0], mark, "two threads share a slot");
        self.in_use.fetch_sub(bytes, SeqCst);
    }
}

fn any_size() -> u64 {
    (below(GRAINS as usize) as u64 + 1) * GRAIN - below(2) as u64
}

#[test]
fn slots_are_exclusive_and_within_budget_and_every_waiter_is_woken() {
    check(SCHEDULES, Pauses::NeedNotice, || {
        Pool::share(|pool, mark| {
            for bytes in [any_size(), any_size()] {
                pool.hold(pool.staging.take(bytes, 1, || false).unwrap(), bytes, mark, || {
                    // A second window, if there is room now.
                    pool.staging.reserve(any_size(), 1).unwrap();
                    _ = pool.staging.take(GRAIN, 1, || true).map(|spare| pool.hold(spare, GRAIN, mark + 3, || {}));
                });
            }
        });
    });
}

#[test]
fn a_waiter_that_gives_up_leaves_the_line_to_the_others() {
    check(SCHEDULES, Pauses::Expire, || {
        let cancelled = AtomicBool::new(false);
        Pool::share(move |pool, mark| {
            let bytes = any_size();
            match pool.staging.take(bytes, 1, || mark == 1 && cancelled.load(SeqCst)) {
                Ok(slot) => pool.hold(slot, bytes, mark, || cancelled.store(true, SeqCst)),
                Err(error) => assert_eq!((mark, error.kind()), (1, ErrorKind::Cancelled)),
            }
        });
    });
}

#[test]
fn small_requests_do_not_overtake_a_large_one() {
    check(SCHEDULES / 10, Pauses::NeedNotice, || {
        let staging = SlotPool::new(None, Tier::System, GRAINS * GRAIN);
        let (first, served) = (staging.take(GRAIN, 1, || false).unwrap(), Arc::new(AtomicU64::new(0)));
        let start = |(turn, grains): (u64, u64)| {
            let (pool, served) = (staging.clone(), served.clone());
            let thread = thread::spawn(move || {
                let _slot = pool.take(grains * GRAIN, 1, || false).unwrap();
                assert_eq!(served.fetch_add(1, SeqCst), turn, "a request was served out of turn");
            });
            while staging.state.lock().tickets < turn + 2 {
                thread::yield_now();
            }
            thread
        };
        let threads = [(0, GRAINS), (1, 1)].map(start);
        drop(first);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// No slot comes back after the first two, so only the waiter before it can wake the second.
#[test]
fn room_for_two_waiters_serves_both() {
    check(SCHEDULES / 10, Pauses::NeedNotice, || {
        let (staging, both) =
            (SlotPool::new(None, Tier::System, GRAINS * GRAIN), Arc::new(shuttle::sync::Barrier::new(2)));
        let halves = [(); 2].map(|()| staging.take(GRAINS / 2 * GRAIN, 1, || false).unwrap());
        let threads = [(); 2].map(|()| {
            let (staging, both) = (staging.clone(), both.clone());
            thread::spawn(move || {
                let _slot = staging.take(GRAIN, 1, || false).unwrap();
                both.wait();
            })
        });
        drop(halves);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}
