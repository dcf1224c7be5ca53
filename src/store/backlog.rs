//! Lets a burst wait for the disk's writer, where it would otherwise evict keys that are not written yet.
//!
//! The waits come out of an allowance. So a sound disk gets all of a burst, while one that is always too slow costs a
//! tenth of the time, and sheds the rest.

use std::time::{Duration, Instant};

use super::index::arena::Ref;
use super::index::records::lease::DRAFT;
use super::index::root::PROGRESS;
use super::shared::Shared;
use crate::error::Result;
use crate::sync::Mutex;

const MOST_ALLOWANCE: Duration = Duration::from_secs(3);
/// The allowance grows by this fraction of the time that passes.
const EARNED_FRACTION: u32 = 10;
/// A writer that finishes no step for this long is not waited for, until it does.
const STALL: Duration = Duration::from_millis(500);
const NAP: Duration = Duration::from_millis(1);

/// What a block does when the next key to be evicted is not on disk yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfUnwritten {
    GiveUp,
    Shed,
    WaitThenShed,
}

/// One for all of a process's threads, whose waits count once where they overlap.
#[derive(Default)]
pub(crate) struct Backlog(Mutex<Option<Allowance>>);

struct Allowance {
    left: Duration,
    earned_until: Instant,
    paid_until: Instant,
    /// The writer's progress, and how long it has been waited for at that.
    progress: u64,
    fruitless: Duration,
}

impl Allowance {
    fn new(now: Instant) -> Self {
        Self { left: MOST_ALLOWANCE, earned_until: now, paid_until: now, progress: 0, fruitless: Duration::ZERO }
    }

    /// Pays for a nap from `now` on, if that is allowed.
    fn pay(&mut self, now: Instant, progress: u64) -> bool {
        self.left = MOST_ALLOWANCE.min(self.left + now.saturating_duration_since(self.earned_until) / EARNED_FRACTION);
        self.earned_until = now;
        if progress != self.progress {
            (self.progress, self.fruitless) = (progress, Duration::ZERO);
        }
        if self.left < NAP || self.fruitless >= STALL {
            return false;
        }
        let cost = (now + NAP).saturating_duration_since(self.paid_until.max(now));
        (self.left, self.fruitless, self.paid_until) = (self.left - cost, self.fruitless + cost, now + NAP);
        true
    }
}

impl Shared {
    /// Adds rooms for `bytes` more to a draft, and says whether there were any. Hold no lock of the index meanwhile.
    pub fn reserve_in_memory(&self, draft: Ref, bytes: u64, if_unwritten: IfUnwritten) -> Result<bool> {
        let mut index = self.lock()?;
        if self.budgets.disk_bytes == 0 || if_unwritten == IfUnwritten::Shed {
            return Ok(index.extend_in_memory(draft, bytes));
        }
        let wanted = index.room_bytes(index.get(draft, DRAFT)) + bytes;
        while !index.extend_without_shedding(draft, wanted - index.room_bytes(index.get(draft, DRAFT))) {
            if if_unwritten == IfUnwritten::GiveUp {
                return Ok(false);
            }
            let progress = index.root(PROGRESS);
            drop(index);
            let may_wait = self.backlog.pay(progress);
            if may_wait {
                self.note_put(self.budgets.memory_bytes);
                std::thread::sleep(NAP);
            }
            index = self.lock()?;
            if !may_wait {
                return Ok(index.extend_in_memory(draft, wanted - index.room_bytes(index.get(draft, DRAFT))));
            }
        }
        Ok(true)
    }
}

impl Backlog {
    fn pay(&self, progress: u64) -> bool {
        let mut allowance = self.0.lock();
        let now = Instant::now();
        allowance.get_or_insert_with(|| Allowance::new(now)).pay(now, progress)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `naps` in a row, from each of three threads, are allowed.
    fn allowed(naps: u32, progress: impl Fn(u32) -> u64) -> usize {
        let start = Instant::now();
        let mut allowance = Allowance::new(start);
        (0..naps).filter(|&nap| [(); 3].map(|()| allowance.pay(start + NAP * nap, progress(nap)))[0]).count()
    }

    #[test]
    fn a_slow_disk_is_waited_for_a_tenth_of_the_time_and_a_stalled_one_once() {
        assert_eq!(allowed(3000, |nap| u64::from(nap / 100)), 3000);
        assert!((12_990..=13_000).contains(&allowed(100_000, |nap| u64::from(nap / 100))));
        assert_eq!(allowed(100_000, |_| 7), 500);
    }
}
