//! A file as the store behind a cache: who is using it, and its closing.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::device::Channel;
use super::header::Header;
use super::plain::Plain;
use super::queue::{Direction, Queue};
use super::task::FileTask;
use super::volume::Volume;
use crate::error::{Result, error, require};
use crate::memory::Tier;
use crate::metrics::counters::Counter;
use crate::metrics::log::LogLevel;
use crate::plan::Route;
use crate::schedule::task::{Backend, Task, WorkQueue};
use crate::steps::engine::Engine;
use crate::steps::job::Job;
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

    fn flush(&self) -> Result<()> {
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
    identity: Option<u64>,
    writable: bool,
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
    idle_queues: Vec<Queue>,
    /// Reads never wait behind writes, nor one file behind another.
    lines: HashMap<(Direction, usize), WorkQueue>,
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
        let state = State { backing, closing: false, leases: 0, idle_queues: Vec::new(), lines: HashMap::new() };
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

    /// A forked child shares the parent's rings and its lock, and would be a second writer.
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
        state.idle_queues.clear();
        drop(state);
        let flush = || {
            let backing = self.state.lock().backing.take();
            backing.map_or(Ok(()), |backing| backing.flush()).map_err(|cause| cause.within(&self.name))
        };
        self.closed.lock().get_or_insert_with(flush).clone()
    }

    /// The workers that move its blocks one way.
    pub fn line(&self, engine: &Engine, direction: Direction) -> (WorkQueue, usize) {
        let threads = engine.threads.min(WORKERS);
        (*self.state.lock().lines.entry((direction, threads)).or_insert_with(|| WorkQueue::new(threads)), threads)
    }
}

impl Drop for FileStore {
    fn drop(&mut self) {
        if self.check_process().is_err() {
            // Their threads exist only in the parent.
            std::mem::forget(std::mem::take(&mut self.state.get_mut().idle_queues));
        }
    }
}

impl Lease {
    pub fn store(&self) -> &FileStore {
        &self.user.0
    }

    /// Lends `work` an I/O queue, and counts in `engine` how its bytes moved.
    pub fn with_queue<T>(&self, engine: &Engine, work: impl FnOnce(&mut Queue) -> T) -> T {
        let (store, channel) = (self.store(), self.backing.payload());
        let idle = store.state.lock().idle_queues.pop();
        let mut queue = idle.unwrap_or_else(|| Queue::new(channel.clone()));
        let result = work(&mut queue);
        let bytes = if channel.is_direct() { Counter::DirectIoBytes } else { Counter::BufferedIoBytes };
        engine.counters.add(bytes, Route::File, std::mem::take(&mut queue.moved));
        engine.counters.add(Counter::BufferedIoBytes, Route::File, std::mem::take(&mut queue.moved_cached));
        store.state.lock().idle_queues.push(queue);
        let fallbacks = [
            (
                channel.direct_refused(),
                Counter::BufferedIoFallbacks,
                "direct I/O was refused, so it uses the page cache",
            ),
            (channel.ring_refused(), Counter::ThreadIoFallbacks, "io_uring was refused, so it uses threads"),
        ];
        for ((_, counter, words), warned) in fallbacks.into_iter().zip(&store.warned).filter(|((taken, ..), _)| *taken)
        {
            engine.counters.add(counter, Route::File, 1);
            if !warned.swap(true, Relaxed) {
                engine.log(LogLevel::Warning, format_args!("{}: {words}", store.name));
            }
        }
        result
    }
}

impl Backend for FileStore {
    fn tier(&self) -> Tier {
        Tier::File
    }

    fn route(&self) -> Route {
        Route::File
    }

    fn identity(&self) -> Option<u64> {
        self.identity
    }

    fn is_read_only(&self) -> bool {
        !self.writable
    }

    fn task(self: Arc<Self>, engine: &Arc<Engine>, mut jobs: Vec<Job>) -> Result<Arc<dyn Task>> {
        let job = jobs.remove(0);
        for (side, operand) in [("src", &job.src), ("dst", &job.dst)] {
            let file = operand.cache().and_then(|cache| cache.backend_as::<Self>());
            if file.is_none() && operand.has_backend() {
                return Err(error!(
                    Unsupported,
                    "a file and a remote cache cannot exchange blocks; copy through memory"
                ));
            }
            if let Some(file) = file.filter(|file| file.header.is_none()) {
                require!(
                    operand.tags.is_none(),
                    "{side}_tags are given, but {} holds plain bytes and no tags",
                    file.name
                );
            }
        }
        Ok(Arc::new(FileTask::new(engine, job)?))
    }
}
