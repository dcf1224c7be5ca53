//! A file as the store behind a cache: who is using it, and its closing.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::header::Header;
use super::plain::Plain;
use super::volume::Volume;
use crate::error::{Result, error};
use crate::io::channel::Channel;
use crate::io::queue::{Direction, Queue};
use crate::metrics::counters::Counter;
use crate::metrics::log::LogLevel;
use crate::plan::Route;
use crate::schedule::task::{WorkQueue, Worker};
use crate::steps::engine::Engine;
use crate::sync::{Condvar, Mutex};

/// The most workers that read one file, and the most that write it, in each context. One sums and copies about
/// 4 GB/s (`file_read`).
const WORKERS: usize = 8;

pub(super) enum Backing {
    Chunked(Box<Volume>),
    Plain(Plain),
}

impl Backing {
    fn payload(&self) -> &Arc<Channel> {
        match self {
            Self::Chunked(volume) => &volume.devices.payload,
            Self::Plain(plain) => &plain.channel,
        }
    }

    pub fn flush(&self) -> Result<()> {
        match self {
            Self::Chunked(volume) => volume.flush(),
            Self::Plain(plain) if plain.writable => plain.channel.flush(),
            Self::Plain(_) => Ok(()),
        }
    }
}

pub(super) struct FileStore {
    /// How errors name it.
    pub name: String,
    pub header: Option<Header>,
    pub c_identity: CString,
    pub identity: Option<u64>,
    pub writable: bool,
    process: u32,
    state: Mutex<State>,
    unused: Condvar,
    /// Held while closing, and then the result.
    closed: Mutex<Option<Result<()>>>,
    /// Whether the fallbacks from direct I/O and from io_uring have been logged.
    warned: [AtomicBool; 2],
}

struct State {
    backing: Option<Arc<Backing>>,
    closing: bool,
    leases: usize,
    /// Reads never wait behind writes, nor one file behind another.
    queues: HashMap<(Direction, usize), WorkQueue>,
}

/// Keeps a file from being closed.
pub(super) struct Lease {
    pub backing: Arc<Backing>,
    /// Last, so that the file's lock is never held by a lease that a close has stopped waiting for.
    user: User,
}

struct User(Arc<FileStore>);

impl Drop for User {
    fn drop(&mut self) {
        self.0.state.lock().leases -= 1;
        self.0.unused.notify_all();
    }
}

impl FileStore {
    pub fn new(name: String, identity: Option<u64>, backing: Backing) -> Self {
        let (header, writable) = match &backing {
            Backing::Chunked(volume) => (Some(volume.header.clone()), volume.devices.writable),
            Backing::Plain(plain) => (None, plain.writable),
        };
        let backing = Some(Arc::new(backing));
        let state = State { backing, closing: false, leases: 0, queues: HashMap::new() };
        Self {
            name,
            c_identity: header.as_ref().and_then(|header| CString::new(&*header.identity).ok()).unwrap_or_default(),
            header,
            identity,
            writable,
            process: std::process::id(),
            state: Mutex::new(state),
            unused: Condvar::new(),
            closed: Mutex::new(None),
            warned: Default::default(),
        }
    }

    /// A forked child shares the parent's descriptors, and would be a second writer.
    fn check_process(&self) -> Result<()> {
        match self.process == std::process::id() {
            true => Ok(()),
            false => Err(error!(Unsupported, "{} was opened before a fork; open it again in the child", self.name)),
        }
    }

    pub fn lease(self: &Arc<Self>) -> Result<Lease> {
        self.check_process()?;
        let mut state = self.state.lock();
        let backing = state.backing.clone().filter(|_| !state.closing);
        let backing = backing.ok_or_else(|| error!(InvalidArgument, "{} is closed; open it again", self.name))?;
        state.leases += 1;
        Ok(Lease { backing, user: User(self.clone()) })
    }

    pub fn with_volume<T>(self: &Arc<Self>, work: impl FnOnce(&Volume) -> Result<T>) -> Result<T> {
        match &*self.lease()?.backing {
            Backing::Chunked(volume) => work(volume).map_err(|cause| cause.within(&self.name)),
            Backing::Plain(_) => {
                Err(error!(Unsupported, "{} holds plain bytes, and no record of its blocks", self.name))
            }
        }
    }

    pub fn flush(self: &Arc<Self>) -> Result<()> {
        self.lease()?.backing.flush().map_err(|cause| cause.within(&self.name))
    }

    pub fn close(&self, timeout: Option<Duration>) -> Result<()> {
        self.check_process()?;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut state = self.state.lock();
        state.closing = true;
        while let count @ 1.. = state.leases {
            match deadline {
                Some(deadline) if Instant::now() >= deadline => {
                    return Err(error!(Timeout, "{} still had {count} uses in flight at the deadline", self.name));
                }
                Some(deadline) => _ = self.unused.wait_until(&mut state, deadline),
                None => self.unused.wait(&mut state),
            }
        }
        drop(state);
        let flush = || {
            let backing = self.state.lock().backing.take();
            backing.map_or(Ok(()), |backing| backing.flush()).map_err(|cause| cause.within(&self.name))
        };
        self.closed.lock().get_or_insert_with(flush).clone()
    }

    /// The workers that move its blocks one way.
    pub fn workers(&self, engine: &Engine, direction: Direction) -> (WorkQueue, usize) {
        let threads = engine.threads.min(WORKERS);
        (*self.state.lock().queues.entry((direction, threads)).or_insert_with(|| WorkQueue::new(threads)), threads)
    }
}

impl Lease {
    pub fn store(&self) -> &FileStore {
        &self.user.0
    }

    /// Lends `work` an I/O queue, and counts how its bytes moved.
    pub fn with_queue<T>(&self, worker: &Worker<'_>, work: impl FnOnce(&Queue<'_>) -> T) -> T {
        let (engine, store, channel) = (worker.engine, self.store(), self.backing.payload());
        let send = |errand| worker.send_io(errand);
        let queue = Queue::new(channel.clone(), &send);
        let result = work(&queue);
        engine.counters.add(channel.counter(), Route::File, queue.moved_bytes());
        let fall_back = |counter, warned: &AtomicBool, words| {
            engine.counters.add(counter, Route::File, 1);
            if !warned.swap(true, Relaxed) {
                engine.log(LogLevel::Warning, format_args!("{}: {words}", store.name));
            }
        };
        if channel.direct_refused() {
            fall_back(
                Counter::BufferedIoFallbacks,
                &store.warned[0],
                "direct I/O was refused, so it uses the page cache",
            );
        }
        if queue.ring_refused() {
            fall_back(Counter::ThreadIoFallbacks, &store.warned[1], "io_uring was refused, so it uses threads");
        }
        result
    }
}
