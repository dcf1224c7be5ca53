//! The registered slots that an agent's transfers pass through, and the requests on them.
//!
//! The network never touches the caller's memory, so a piece can always give up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::descriptor::Span;
use super::nixl::{Direction, Move, Peer, Place, Request};
use super::session::{Session, stop_if};
use crate::cuda::Device;
use crate::error::{Result, catch};
use crate::memory::{Buffer, Tier};
use crate::pipeline::fence::{Completion, Fence};
use crate::pipeline::slots::{Slot, SlotPool, Window};
use crate::schedule::task::{Owner, Worker};
use crate::sync::Mutex;

/// A window's slots: one is permuted while the other is on the network.
const SLOTS: usize = 2;
/// Registered memory stays until the agent ends, so a pool must never free a window to make room.
const NO_BUDGET: u64 = u64::MAX / 2;
/// Bounds what UCX allocates for one request when the peer's runs are tiny.
const MOVES_PER_REQUEST: usize = 4096;
/// How long a request may take before a cancel abandons it. Its process may exit next, and UCX can abort a peer whose
/// TCP connection is reset in the middle of a reply.
const CANCEL_GRACE: Duration = Duration::from_millis(500);

/// Long enough to hide a request's round trip, and short enough to be permuted from the CPU's cache (`remote`). With a
/// GPU, each tile costs several driver calls instead.
pub(super) fn slot_bytes(uses_gpu: bool) -> u64 {
    if uses_gpu { 2 << 20 } else { 1 << 20 }
}

pub(super) struct Staging {
    pub session: Arc<Session>,
    /// By the GPU that each is pinned for. One window is made for each piece that runs at once, whatever its peer.
    pools: Mutex<HashMap<Option<u32>, Arc<SlotPool>>>,
    abandoned: Mutex<Vec<Abandoned>>,
}

/// Requests that nobody waits for any more. NIXL cannot take them back, so their window stays out of use meanwhile.
struct Abandoned {
    peer: Peer,
    /// Each with when it was posted.
    requests: Vec<(Request, Instant)>,
    _window: Window,
}

impl Staging {
    pub fn new(session: Arc<Session>) -> Self {
        Self { session, pools: Mutex::default(), abandoned: Mutex::default() }
    }

    /// Before a transfer is accepted: makes sure that there is a window for it. `gpu` is that of its local side.
    pub fn reserve(&self, gpu: Option<&Arc<Device>>) -> Result<()> {
        self.pool(gpu).reserve(slot_bytes(gpu.is_some()), SLOTS)
    }

    fn pool(&self, gpu: Option<&Arc<Device>>) -> Arc<SlotPool> {
        let (session, device) = (self.session.clone(), gpu.cloned());
        let allocate = move |len| {
            let gpu = device.as_ref().map(Device::enter).transpose()?;
            let tier = if gpu.is_some() { Tier::Pinned } else { Tier::System };
            let buffer = Buffer::allocate(gpu.as_ref(), tier, len, &Default::default(), 1)?;
            // SAFETY: a buffer keeps its memory.
            unsafe { session.register(None, &[Span { start: buffer.as_ptr() as u64, len }], buffer.clone()) }?;
            Ok(buffer)
        };
        let create = || SlotPool::with_allocator(Box::new(allocate), NO_BUDGET);
        self.pools.lock().entry(gpu.map(|gpu| gpu.ordinal)).or_insert_with(create).clone()
    }

    /// Lends `work` slots, and the means to exchange them with `peer`.
    ///
    /// It first waits out that peer's abandoned requests. So a stalled peer costs a bounded number of slots, and a
    /// late write cannot land on top of a newer one.
    pub fn with_window(
        &self,
        gpu: Option<&Arc<Device>>,
        peer: &Peer,
        worker: &Worker<'_>,
        work: impl FnOnce(&mut [Slot], &Arc<Requests>) -> Result<()>,
    ) -> Result<()> {
        let (session, start) = (&self.session, Instant::now());
        while let Some(posted) = self.reap(peer) {
            session.nap(start, posted + session.timeout, &|| worker.is_cancelled())?;
        }
        // This waits only if memory has run out, and then the window that was reserved may be with a stalled peer.
        let gives_up = || worker.is_cancelled() || start.elapsed() > session.timeout;
        let mut window = self.pool(gpu).take(slot_bytes(gpu.is_some()), SLOTS, gives_up)?;
        let (session, owner, unfinished) = (session.clone(), worker.owner.clone(), Mutex::default());
        let requests = Arc::new(Requests { session, peer: peer.clone(), owner, unfinished });
        let result = catch(|| work(&mut window, &requests));
        let requests = std::mem::take(&mut *requests.unfinished.lock());
        if !requests.is_empty() {
            self.abandoned.lock().push(Abandoned { peer: peer.clone(), requests, _window: window });
        }
        result
    }

    /// Takes back the windows whose abandoned requests have ended, and says when the oldest left to `peer` was posted.
    fn reap(&self, peer: &Peer) -> Option<Instant> {
        let mut abandoned = self.abandoned.lock();
        abandoned.retain_mut(|each| {
            each.requests.retain(|&(request, _)| self.session.nixl().poll(request).is_none());
            !each.requests.is_empty()
        });
        abandoned.iter().filter(|each| each.peer == *peer).map(|each| each.requests[0].1).min()
    }
}

/// One piece's requests to its peer.
pub(super) struct Requests {
    session: Arc<Session>,
    peer: Peer,
    owner: Arc<dyn Owner>,
    /// Those that have not been seen to end, oldest first.
    unfinished: Mutex<Vec<(Request, Instant)>>,
}

impl Requests {
    /// Starts to move bytes between the peer and `slot`, which is one of those that came with these requests.
    pub fn start(self: &Arc<Self>, way: Direction, place: Place, moves: &[Move], slot: &Slot) -> Result<Fence> {
        let own = Span { start: slot.as_ptr() as u64, len: slot.capacity() };
        assert!(moves.iter().all(|each| own.contains(Span { start: each.local, ..each.remote })));
        let mut fence = Fence::Passed;
        for moves in moves.chunks(MOVES_PER_REQUEST) {
            fence.wait(None)?;
            stop_if(&|| self.owner.is_abandoned())?;
            // SAFETY: the bytes are the slot's, and its window is not handed on while the request is unfinished.
            let request = unsafe { self.session.nixl().post(&self.peer, way, place, moves) }?;
            let posted = Instant::now();
            self.unfinished.lock().push((request, posted));
            fence = Fence::Io(Box::new(InFlight { requests: self.clone(), request, posted, outcome: None }));
        }
        Ok(fence)
    }
}

struct InFlight {
    requests: Arc<Requests>,
    request: Request,
    posted: Instant,
    /// NIXL gives it only once.
    outcome: Option<Result<()>>,
}

impl Completion for InFlight {
    fn is_done(&mut self) -> bool {
        self.outcome = self.outcome.take().or_else(|| self.requests.session.nixl().poll(self.request));
        self.outcome.is_some()
    }

    /// At a timeout or a cancel it leaves the request unfinished.
    fn wait(&mut self) -> Result<()> {
        let Requests { session, owner, unfinished, .. } = &*self.requests;
        let gives_up = || owner.is_abandoned() && self.posted.elapsed() > CANCEL_GRACE;
        let outcome = self.outcome.take().map_or_else(|| session.finish(self.request, self.posted, &gives_up), Ok)?;
        unfinished.lock().retain(|(request, _)| *request != self.request);
        outcome
    }
}
