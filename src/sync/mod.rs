//! Locks and threads, and what becomes of them in a forked child.
//!
//! A child has every lock of its parent, in whatever state, and none of the threads that held them. So a lock belongs
//! to something that refuses the child, such as a context, or is only ever tried, or is one of the types in `fork`.

#[cfg(not(all(test, feature = "model-check")))]
mod base;
mod fork;
mod lock;
#[cfg(all(test, feature = "model-check"))]
pub(crate) mod model;
mod threads;

#[cfg(all(test, feature = "model-check"))]
use model as base;

pub(crate) use base::thread_local;
pub(crate) use fork::{Inherited, Process, Startup, UninheritedFile};
pub(crate) use lock::{Condvar, Mutex, MutexGuard};
pub(crate) use threads::{Thread, without_host_signals};
