//! Tells a forked child from its parent without a system call, and keeps process-wide state fit for it.

use std::fs::{File, OpenOptions};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use once_cell::sync::OnceCell;

use crate::error::{Error, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);
/// Changes whenever this process has forked a child.
static CHILDREN: AtomicU32 = AtomicU32::new(0);
/// Held over a fork, and while any [`Inherited`] is in use. It is libc's, since two handlers share one locking.
static mut GATE: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;

extern "C" fn close_gate() {
    // SAFETY: the mutex is static, and only libc touches it.
    unsafe { libc::pthread_mutex_lock(&raw mut GATE) };
}

extern "C" fn open_gate() {
    // SAFETY: this thread closed it.
    unsafe { libc::pthread_mutex_unlock(&raw mut GATE) };
}

extern "C" fn resume_parent() {
    CHILDREN.fetch_add(1, Ordering::SeqCst);
    open_gate();
}

extern "C" fn begin_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    for descriptor in UNINHERITED.0.lock().drain(..) {
        // SAFETY: its owner sees that the process has changed, and neither uses nor closes it.
        unsafe { libc::close(descriptor) };
    }
    open_gate();
}

fn watch_forks() {
    // Unlike the standard library's, this starts again in a child that was forked in the middle of it.
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;

    extern "C" fn register() {
        if FORKS.load(Ordering::Relaxed) == 0 {
            // SAFETY: the library is never unloaded.
            unsafe { libc::pthread_atfork(Some(close_gate), Some(resume_parent), Some(begin_child)) };
        }
    }

    // SAFETY: the control is static, and only libc touches it.
    unsafe { libc::pthread_once(&raw mut ONCE, register) };
}

/// The process that something was made in. Neither CUDA nor threads survive a fork.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        watch_forks();
        Self(FORKS.load(Ordering::Relaxed))
    }

    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// State that a forked child gets whole, because a fork waits for whoever is using it.
pub(crate) struct Inherited<T>(super::Mutex<T>);

impl<T> Inherited<T> {
    pub const fn new(value: T) -> Self {
        Self(super::Mutex::new(value))
    }

    /// `work` must be brief, and neither fork nor use another of these.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        struct Closed;

        impl Drop for Closed {
            fn drop(&mut self) {
                open_gate();
            }
        }

        watch_forks();
        close_gate();
        let _closed = Closed;
        work(&mut self.0.lock())
    }
}

/// The descriptor of each [`UninheritedFile`].
static UNINHERITED: Inherited<Vec<RawFd>> = Inherited::new(Vec::new());

/// A file that a forked child closes at once, so that a lock on it ends with this process.
pub(crate) struct UninheritedFile {
    file: ManuallyDrop<File>,
    process: Process,
}

impl UninheritedFile {
    /// It may open the file twice, so `options` must not ask for `create_new`.
    pub fn open(options: &OpenOptions, path: &Path) -> std::io::Result<Self> {
        let process = Process::current();
        let children = CHILDREN.load(Ordering::SeqCst);
        // An open may take long, so the first try holds up neither forks nor other files.
        let mut file = options.open(path)?;
        UNINHERITED.with(|descriptors| {
            if CHILDREN.load(Ordering::SeqCst) != children {
                // A child may share that one. No fork can come between this one and its listing.
                file = options.open(path)?;
            }
            descriptors.push(file.as_raw_fd());
            Ok(Self { file: ManuallyDrop::new(file), process })
        })
    }

    /// False in a forked child, which must not use it.
    pub fn is_open_here(&self) -> bool {
        self.process.is_current()
    }
}

impl std::ops::Deref for UninheritedFile {
    type Target = File;

    fn deref(&self) -> &File {
        &self.file
    }
}

impl Drop for UninheritedFile {
    fn drop(&mut self) {
        if self.is_open_here() {
            UNINHERITED.with(|descriptors| descriptors.retain(|&each| each != self.file.as_raw_fd()));
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

/// A foreign library that is started once. A child forked during or after its start is refused it.
pub(crate) struct Startup<T> {
    started: OnceCell<T>,
    /// Starts that have not failed, and the process of the last.
    attempts: AtomicU32,
    process: AtomicU32,
}

impl<T> Startup<T> {
    pub const fn new() -> Self {
        Self { started: OnceCell::new(), attempts: AtomicU32::new(0), process: AtomicU32::new(0) }
    }

    /// A failure is not remembered.
    pub fn get(&self, refusal: impl FnOnce() -> Error, start: impl FnOnce() -> Result<T>) -> Result<&T> {
        if self.attempts.load(Ordering::SeqCst) > 0 && !Process(self.process.load(Ordering::SeqCst)).is_current() {
            return Err(refusal());
        }
        if let Some(started) = self.started.get() {
            return Ok(started);
        }
        self.process.store(Process::current().0, Ordering::SeqCst);
        self.attempts.fetch_add(1, Ordering::SeqCst);
        self.started.get_or_try_init(start).inspect_err(|_| _ = self.attempts.fetch_sub(1, Ordering::SeqCst))
    }
}
