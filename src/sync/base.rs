//! The primitives under the locks and threads. `model.rs` takes this file's place in `make test-models`.

pub(crate) use std::sync::{Condvar, Mutex, MutexGuard, atomic};
pub(crate) use std::{thread, thread_local};

/// Gives the guard back, and whether the time ran out.
pub(super) fn wait_for<'a, T>(
    condvar: &Condvar,
    _: &'a Mutex<T>,
    guard: MutexGuard<'a, T>,
    timeout: std::time::Duration,
) -> (MutexGuard<'a, T>, bool) {
    let (guard, result) = condvar.wait_timeout(guard, timeout).unwrap_or_else(std::sync::PoisonError::into_inner);
    (guard, result.timed_out())
}

pub(super) fn is_finished(thread: &thread::JoinHandle<()>) -> bool {
    thread.is_finished()
}
