//! This process's end of the network, and the staging that its transfers pass through.

use std::fmt;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use super::descriptor::{Served, Span};
use super::nixl::{Direction, Move, Peer, Place, Request};
use super::session::{Notification, Session, stop_if};
use crate::error::{Result, error, require};
use crate::steps::engine::Engine;
use crate::sync::{Mutex, Thread};
use crate::{Buffer, Cache, Tier};

/// Long enough to hide a request's round trip, and short enough to be permuted from the CPU's cache (`remote`).
pub(super) const SLOT_BYTES: u64 = 1 << 20;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
const MAIL_INTERVAL: Duration = Duration::from_millis(1);
/// How long a request may take before a cancel abandons it. Its process may exit next, and UCX can abort a peer whose
/// TCP connection is reset in the middle of a reply.
const CANCEL_GRACE: Duration = Duration::from_millis(500);

/// Options of an agent.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct AgentOptions {
    /// How long a peer may leave an import, or one piece of a transfer, unanswered. The default is 30 seconds.
    pub timeout: Option<Duration>,
}

/// A NIXL endpoint that serves this process's exports and reaches other agents'. Clones share it.
///
/// It ends once it and the caches imported through it are gone. Only then does it let go of what it exported.
#[derive(Clone)]
pub struct Agent(Arc<Running>);

struct Running {
    session: ManuallyDrop<Arc<Session>>,
    mail: Option<(Sender<()>, Thread)>,
    /// One slot is made for each piece that runs at once, whatever its peer.
    idle: Mutex<Vec<Buffer>>,
    abandoned: Mutex<Vec<Abandoned>>,
    process: u32,
}

/// A request that nobody waits for any more. NIXL cannot take it back, so its slot stays out of use until it ends.
struct Abandoned {
    peer: Peer,
    request: Request,
    slot: Buffer,
    deadline: Instant,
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
        unsafe { ManuallyDrop::drop(&mut self.session) };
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
        let (session, process, (idle, abandoned)) =
            (ManuallyDrop::new(session), std::process::id(), Default::default());
        Ok(Self(Arc::new(Running { session, mail, idle, abandoned, process })))
    }

    /// Takes the oldest notification, waiting for one. It fails with `Timeout` if none comes.
    pub fn receive(&self, timeout: Option<Duration>) -> Result<Notification> {
        self.session()?.receive(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub(super) fn session(&self) -> Result<&Session> {
        if self.0.process != std::process::id() {
            return Err(error!(
                Unsupported,
                "the agent belongs to the process before a fork; start one with exec or spawn"
            ));
        }
        Ok(&self.0.session)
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
        let regions = unsafe { session.register(gpu, if one { &hull } else { &buffers }, cache.clone()) }?;
        let keys = session.nixl().metadata(gpu, &regions)?;
        Ok(Served { address: session.address.clone(), keys, gpu, regions, buffers })
    }

    /// Registered staging of [`SLOT_BYTES`], for use with `peer`.
    ///
    /// It first waits out that peer's abandoned requests. So a stalled peer costs a bounded number of slots, and a
    /// late write cannot land on top of a newer one.
    pub(super) fn slot(
        &self,
        engine: &Engine,
        tier: Tier,
        peer: &Peer,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Slot<'_>> {
        let (session, start) = (self.session()?, Instant::now());
        while let Some(deadline) = self.reap(session, peer) {
            session.nap(start, deadline, cancelled)?;
        }
        let mut idle = self.0.idle.lock();
        let found = idle.iter().rposition(|slot| slot.tier() == tier).map(|at| idle.remove(at));
        drop(idle);
        let buffer = match found {
            Some(buffer) => buffer,
            None => {
                let buffer =
                    Buffer::allocate(engine.enter_if_any()?.as_ref(), tier, SLOT_BYTES, &Default::default(), 1)?;
                let span = Span { start: buffer.as_ptr() as u64, len: SLOT_BYTES };
                // SAFETY: a buffer keeps its memory.
                unsafe { session.register(None, &[span], buffer.clone()) }?;
                buffer
            }
        };
        Ok(Slot { agent: self, peer: peer.clone(), buffer, in_flight: None })
    }

    /// Takes back the slots of abandoned requests that have ended, and gives the first deadline of those left to `peer`.
    fn reap(&self, session: &Session, peer: &Peer) -> Option<Instant> {
        let mut abandoned = self.0.abandoned.lock();
        for ended in abandoned.extract_if(.., |each| session.nixl().poll(each.request).is_some()) {
            self.0.idle.lock().push(ended.slot);
        }
        abandoned.iter().filter(|each| each.peer == *peer).map(|each| each.deadline).min()
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent").field("timeout", &self.0.session.timeout).finish_non_exhaustive()
    }
}

/// Staging that one piece holds. The network never touches the caller's memory, so a piece can always give up.
pub(super) struct Slot<'a> {
    agent: &'a Agent,
    peer: Peer,
    pub buffer: Buffer,
    in_flight: Option<(Request, Instant)>,
}

impl Slot<'_> {
    /// Moves bytes between this slot and the peer. The slot comes back only if they have all moved.
    pub fn exchange(
        mut self,
        way: Direction,
        place: Place,
        moves: &[Move],
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Self> {
        let (session, start) = (self.agent.session()?, Instant::now());
        stop_if(cancelled)?;
        let own = Span { start: self.buffer.as_ptr() as u64, len: self.buffer.bytes() };
        assert!(moves.iter().all(|each| own.contains(Span { start: each.local, ..each.remote })));
        // SAFETY: the bytes are this slot's, and it is not handed on while the request is in flight.
        let request = unsafe { session.nixl().post(&self.peer, way, place, moves) }?;
        self.in_flight = Some((request, start + session.timeout));
        let outcome = session.finish(request, start, &|| cancelled() && start.elapsed() > CANCEL_GRACE)?;
        self.in_flight = None;
        outcome.map(|()| self)
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let (agent, slot) = (&self.agent.0, self.buffer.clone());
        match self.in_flight {
            Some((request, deadline)) => {
                agent.abandoned.lock().push(Abandoned { peer: self.peer.clone(), request, slot, deadline })
            }
            None => agent.idle.lock().push(slot),
        }
    }
}
