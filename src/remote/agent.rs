//! This process's end of the network.

use std::fmt;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use super::descriptor::{Served, Span};
use super::session::{Notification, Session};
use super::staging::Staging;
use crate::api::cache::Cache;
use crate::error::{Result, error, require};
use crate::sync::Thread;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
const MAIL_INTERVAL: Duration = Duration::from_millis(1);

/// Options of an agent.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct AgentOptions {
    /// How long a peer may leave an import, or one request of a transfer, unanswered. The default is 30 seconds.
    pub timeout: Option<Duration>,
}

/// A NIXL endpoint that serves this process's exports and reaches other agents'. Clones share it.
///
/// It ends once it and the caches imported through it are gone. Only then does it let go of what it exported.
#[derive(Clone)]
pub struct Agent(Arc<Running>);

struct Running {
    staging: ManuallyDrop<Staging>,
    mail: Option<(Sender<()>, Thread)>,
    process: u32,
}

impl Drop for Running {
    fn drop(&mut self) {
        // A forked child has the sockets but not the threads, and must leave the parent's connections alone.
        if self.process != std::process::id() {
            return std::mem::forget(self.mail.take());
        }
        if let Some((stop, thread)) = self.mail.take() {
            drop(stop);
            thread.join();
        }
        // SAFETY: this is its last use.
        unsafe { ManuallyDrop::drop(&mut self.staging) };
    }
}

impl Agent {
    /// Loads NIXL and starts listening on one network `device`, such as `"lo"`, `"eth0"` or `"mlx5_0:1"`.
    pub fn new(device: &str, options: &AgentOptions) -> Result<Self> {
        Self::start(device, None, options)
    }

    /// The same, but looks for NIXL first at `library`, which is its `libnixl_capi.so` or that file's folder.
    ///
    /// `KVFERRY_NIXL_LIB` still comes before it. A process loads NIXL once, so its first agent decides.
    pub fn with_nixl_library(device: &str, library: impl AsRef<Path>, options: &AgentOptions) -> Result<Self> {
        let library = library.as_ref();
        require!(library != Path::new(""), "nixl_library is empty, but must be the path of libnixl_capi.so");
        Self::start(device, Some(library), options)
    }

    fn start(device: &str, library: Option<&Path>, options: &AgentOptions) -> Result<Self> {
        let timeout = options.timeout.unwrap_or(DEFAULT_TIMEOUT);
        require!(!timeout.is_zero(), "timeout is 0, which no peer could meet; leave it unset for the default");
        let session = Session::start(device, library, timeout.min(LONGEST_TIMEOUT))?;
        let ((stop, stopped), reader) = (channel(), session.clone());
        let read = move || {
            while stopped.recv_timeout(MAIL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                reader.read_mail();
            }
        };
        let mail = Some((stop, Thread::spawn("kvferry-agent", read)?));
        let (staging, process) = (ManuallyDrop::new(Staging::new(session)), std::process::id());
        Ok(Self(Arc::new(Running { staging, mail, process })))
    }

    /// Takes the oldest notification, waiting for one. It fails with `Timeout` if none comes.
    pub fn receive(&self, timeout: Option<Duration>) -> Result<Notification> {
        self.session()?.receive(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub(super) fn session(&self) -> Result<&Session> {
        Ok(&self.staging()?.session)
    }

    pub(super) fn staging(&self) -> Result<&Staging> {
        if self.0.process != std::process::id() {
            return Err(error!(
                Unsupported,
                "the agent belongs to the process before a fork; start one with exec or spawn"
            ));
        }
        Ok(&self.0.staging)
    }

    /// Opens a cache's `buffers` to peers.
    pub(super) fn serve(&self, cache: &Cache, buffers: Vec<Span>) -> Result<Served> {
        let (session, gpu, hull) = (self.session()?, cache.device(), cache.placement().hull());
        // Buffers cut from one allocation take one key, not thousands.
        let one = cache
            .bound
            .buffers
            .first()
            .is_some_and(|first| cache.bound.buffers.iter().all(|b| b.as_ptr() == first.as_ptr()));
        let hull = [Span { start: hull.start, len: hull.end - hull.start }];
        let device = gpu.map(crate::cuda::Device::open).transpose()?;
        let _current = device.as_ref().map(|device| device.enter()).transpose()?;
        // SAFETY: a cache keeps its memory.
        let regions =
            unsafe { session.register(gpu, if one && buffers.len() > 1 { &hull } else { &buffers }, cache.clone()) }?;
        let keys = session.nixl().metadata(gpu, &regions)?;
        Ok(Served { address: session.address.clone(), keys, gpu, regions, buffers })
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent").field("timeout", &self.0.staging.session.timeout).finish_non_exhaustive()
    }
}
