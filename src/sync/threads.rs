//! Starting and ending the library's threads.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use super::base::{self, thread};
use crate::error::{Error, Result};

/// Signals that report on the thread which gets them, to a crash handler or a profiler.
const OWN_SIGNALS: [libc::c_int; 8] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGABRT,
    libc::SIGPROF,
];

/// Threads that `start` starts take no signal that is meant for the process. A host that blocks SIGTERM in its own
/// threads, to read it from a descriptor, would otherwise be killed through ours.
pub(crate) fn without_host_signals<T>(start: impl FnOnce() -> T) -> T {
    struct Restore(MaybeUninit<libc::sigset_t>);

    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: the set was filled when the signals were blocked.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, self.0.as_ptr(), null_mut()) };
        }
    }

    let (mut blocked, mut before) = (MaybeUninit::uninit(), Restore(MaybeUninit::uninit()));
    // SAFETY: `blocked` is filled before it is read.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        OWN_SIGNALS.into_iter().for_each(|signal| _ = libc::sigdelset(blocked.as_mut_ptr(), signal));
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.0.as_mut_ptr());
    }
    start()
}

/// Dropping it lets the thread run on.
pub(crate) struct Thread(thread::JoinHandle<()>);

impl Thread {
    pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<Self> {
        let started = without_host_signals(|| thread::Builder::new().name(name.into()).spawn(work));
        started.map(Self).map_err(|cause| Error::io("starting a thread", cause))
    }

    pub fn is_finished(&self) -> bool {
        base::is_finished(&self.0)
    }

    /// Waits for its end, unless it is this one, as when a release callback frees the context.
    pub fn join(self) {
        if self.0.thread().id() != thread::current().id() {
            _ = self.0.join();
        }
    }
}
