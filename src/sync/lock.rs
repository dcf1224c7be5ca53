//! The standard library's locks, without poisoning, and with a guard that can let go for a while.
//!
//! Each is a futex of its own. `parking_lot` will not do: it queues sleepers in one table for the whole process, where
//! a forked child finds buckets locked, and entries on stacks that its own threads then reuse.

use std::ops::{Deref, DerefMut};
use std::sync::{PoisonError, TryLockError};
use std::time::{Duration, Instant};

use super::base;
use super::base::atomic::{AtomicU32, Ordering::Relaxed};

/// The longest that [`MutexGuard::unlocked_fair`] stands back, which is ample for a sleeper to wake.
const COURTESY: Duration = Duration::from_micros(200);

#[derive(Debug, Default)]
pub(crate) struct Mutex<T> {
    inner: base::Mutex<T>,
    contenders: AtomicU32,
}

pub(crate) struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    /// Absent only while a call that borrows the guard has let go.
    held: Option<base::MutexGuard<'a, T>>,
}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self { inner: base::Mutex::new(value), contenders: AtomicU32::new(0) }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| {
            self.contenders.fetch_add(1, Relaxed);
            let held = self.inner.lock().unwrap_or_else(PoisonError::into_inner);
            self.contenders.fetch_sub(1, Relaxed);
            MutexGuard { mutex: self, held: Some(held) }
        })
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        let held = match self.inner.try_lock() {
            Ok(held) => held,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        Some(MutexGuard { mutex: self, held: Some(held) })
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.inner.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> MutexGuard<'_, T> {
    /// Does `work` without the lock, and takes it again even if that panics.
    pub fn unlocked<R>(guard: &mut Self, work: impl FnOnce() -> R) -> R {
        struct Relock<'a, 'b, T>(&'a mut MutexGuard<'b, T>);

        impl<T> Drop for Relock<'_, '_, T> {
            fn drop(&mut self) {
                *self.0 = self.0.mutex.lock();
            }
        }

        guard.held = None;
        let _relock = Relock(guard);
        work()
    }

    /// As [`Self::unlocked`], but others who want the lock go first. A loop would otherwise retake it before they wake.
    pub fn unlocked_fair(guard: &mut Self, work: impl FnOnce()) {
        let contenders = &guard.mutex.contenders;
        Self::unlocked(guard, || {
            work();
            let mut until = None;
            while contenders.load(Relaxed) > 0
                && Instant::now() < *until.get_or_insert_with(|| Instant::now() + COURTESY)
            {
                base::thread::yield_now();
            }
        });
    }
}

const HELD: &str = "a guard has its lock except inside a call that borrows it";

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.held.as_ref().expect(HELD)
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.held.as_mut().expect(HELD)
    }
}

/// A wait may end for no reason. A notice must follow a change that was made under the waiters' lock.
#[derive(Default)]
pub(crate) struct Condvar {
    inner: base::Condvar,
    /// Spares a submit the system call of a notice that nobody waits for.
    waiters: AtomicU32,
}

impl Condvar {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn notify_one(&self) {
        if self.waiters.load(Relaxed) > 0 {
            self.inner.notify_one();
        }
    }

    pub fn notify_all(&self) {
        if self.waiters.load(Relaxed) > 0 {
            self.inner.notify_all();
        }
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        self.waiters.fetch_add(1, Relaxed);
        guard.held = guard.held.take().map(|held| self.inner.wait(held).unwrap_or_else(PoisonError::into_inner));
        self.waiters.fetch_sub(1, Relaxed);
    }

    /// Says whether the time ran out.
    pub fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, timeout: Duration) -> bool {
        self.waiters.fetch_add(1, Relaxed);
        let held = guard.held.take().expect(HELD);
        let (held, timed_out) = base::wait_for(&self.inner, &guard.mutex.inner, held, timeout);
        guard.held = Some(held);
        self.waiters.fetch_sub(1, Relaxed);
        timed_out
    }

    /// Says whether the time ran out.
    pub fn wait_until<T>(&self, guard: &mut MutexGuard<'_, T>, deadline: Instant) -> bool {
        self.wait_for(guard, deadline.saturating_duration_since(Instant::now()))
    }

    pub fn wait_while<T>(&self, guard: &mut MutexGuard<'_, T>, mut pending: impl FnMut(&mut T) -> bool) {
        while pending(guard) {
            self.wait(guard);
        }
    }

    /// Says whether the time ran out first.
    pub fn wait_while_until<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        mut pending: impl FnMut(&mut T) -> bool,
        deadline: Instant,
    ) -> bool {
        while pending(guard) && !self.wait_until(guard, deadline) {}
        pending(guard)
    }
}
