//! Calls Python's log and progress functions for as long as the interpreter can run them.

use std::ffi::{c_char, c_int, c_void};
use std::time::{Duration, Instant};

use super::{Runtime, Ticket};
use crate::sync::{Condvar, Mutex};

/// How long an exiting interpreter waits for the callbacks that have begun.
const GRACE: Duration = Duration::from_secs(1);

type Log = unsafe extern "C-unwind" fn(*const Ticket, u32, *const c_char);
type Progress = unsafe extern "C-unwind" fn(*const Ticket, u64, u64) -> c_int;

#[derive(Default)]
struct Calls {
    running: usize,
    stopped: bool,
}

pub(super) struct Gate {
    calls: Mutex<Calls>,
    ended: Condvar,
}

impl Gate {
    pub fn new() -> Self {
        Self { calls: Mutex::new(Calls::default()), ended: Condvar::new() }
    }

    fn enter(&self) -> bool {
        let mut calls = self.calls.lock();
        if !calls.stopped {
            calls.running += 1;
        }
        !calls.stopped
    }

    fn leave(&self) {
        self.calls.lock().running -= 1;
        self.ended.notify_all();
    }
}

/// Stops a thread that is being unwound, for good.
///
/// An exiting CPython ends a thread that wants the GIL with `pthread_exit`. If that unwound the library's frames, the
/// process would abort.
struct HaltUnwinding;

impl Drop for HaltUnwinding {
    fn drop(&mut self) {
        loop {
            std::thread::sleep(Duration::MAX);
        }
    }
}

/// Runs `call`, unless the interpreter is exiting. It is a frame of its own, since an `extern "C"` one may not unwind.
#[inline(never)]
fn into_python<T>(runtime: &Runtime, call: impl FnOnce() -> T) -> Option<T> {
    if !runtime.process.is_current() || !runtime.gate.enter() {
        return None;
    }
    let halt = HaltUnwinding;
    let result = call();
    std::mem::forget(halt);
    runtime.gate.leave();
    Some(result)
}

/// A kvf_log_callback.
pub(super) unsafe extern "C" fn log(ticket: &Ticket, level: u32, line: *const c_char) {
    // SAFETY: Python made the ticket's callback with this signature, and keeps it with the ticket.
    into_python(ticket.runtime, || unsafe {
        std::mem::transmute::<*const c_void, Log>(ticket.callback)(ticket, level, line)
    });
}

/// A kvf_progress_callback. A load goes on when nobody is left to tell.
pub(super) unsafe extern "C" fn progress(ticket: &Ticket, done: u64, total: u64) -> c_int {
    // SAFETY: as in `log`.
    let report = || unsafe { std::mem::transmute::<*const c_void, Progress>(ticket.callback)(ticket, done, total) };
    into_python(ticket.runtime, report).unwrap_or(0)
}

/// Lets no more callbacks begin, and gives those that have begun a moment to end.
pub(super) extern "C" fn stop(runtime: &Runtime) {
    if !runtime.process.is_current() {
        return;
    }
    let mut calls = runtime.gate.calls.lock();
    calls.stopped = true;
    runtime.gate.ended.wait_while_until(&mut calls, |calls| calls.running > 0, Instant::now() + GRACE);
}
