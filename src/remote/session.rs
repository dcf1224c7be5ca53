//! A running NIXL agent: its connections, the memory that it serves, and its notifications.
//!
//! UCX connects to an address, not to a process. A peer that restarts on the same port would serve an old
//! descriptor's reads from its new memory, or crash on them. So before its first read or write, an importer sends a
//! greeting, which touches no memory, and waits for an answer from the agent that the descriptor names. Names are
//! random, and a connection that breaks is never used again.

use std::any::Any;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ffi::CString;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::descriptor::Span;
use super::nixl::{Nixl, Peer, Place, Request};
use crate::error::{Error, Result, error, try_gather, try_push};
use crate::sync::{Condvar, Mutex, MutexGuard};

/// The first byte of each NIXL notification that we send.
mod tag {
    /// Then the name that the sender expects us to have, and the sender's address.
    pub const GREETING: u8 = b'G';
    /// Then the name that the greeting expected.
    pub const ANSWER: u8 = b'A';
    /// Then the caller's message.
    pub const ARRIVED: u8 = b'+';
    pub const FAILED: u8 = b'-';
}

/// The most bytes in a notification.
pub const MAX_MESSAGE_BYTES: usize = 1024;
/// A waiting thread sleeps an eighth of what it has waited, within these bounds (`remote`).
const NAPS: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(2)];
const NAME_BYTES: usize = 32;
/// Notifications that nobody receives must not fill the memory.
const MAX_UNREAD: usize = 1 << 16;

/// Word from a process that imported one of this agent's caches.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// The sender's bytes.
    pub message: Vec<u8>,
    /// Whether every position of the sender's transfer arrived.
    pub arrived: bool,
}

#[derive(Default)]
struct Inbox {
    /// For each name that an import has greeted, whether the agent that answered bears it.
    answers: HashMap<Vec<u8>, Option<bool>>,
    unread: VecDeque<Notification>,
    dropped: u64,
}

pub(super) struct Session {
    // Declared first, so that it stops serving before `kept` is freed.
    nixl: Mutex<Nixl>,
    pub address: Vec<u8>,
    pub timeout: Duration,
    /// Registered regions by place and start. They are disjoint: NIXL's lookup misses nested ones.
    registered: Mutex<BTreeMap<(Place, u64), Span>>,
    kept: Mutex<Vec<Box<dyn Any + Send>>>,
    inbox: Mutex<Inbox>,
    news: Condvar,
}

impl Session {
    pub fn start(device: &str, library: Option<&Path>, timeout: Duration) -> Result<Arc<Self>> {
        let mut random = [0; NAME_BYTES / 2];
        getrandom::fill(&mut random).map_err(|cause| error!(Io, "cannot draw a name for the agent: {cause}"))?;
        let name = CString::new(hex::encode(random)).map_err(|_| error!(Internal, "a NUL among hex digits"))?;
        let mut nixl = Nixl::new(&name, device, library)?;
        let address = nixl.metadata(None, &[])?;
        let (registered, kept, inbox, news) = Default::default();
        Ok(Arc::new(Self { nixl: Mutex::new(nixl), address, timeout, registered, kept, inbox, news }))
    }

    pub fn nixl(&self) -> MutexGuard<'_, Nixl> {
        self.nixl.lock()
    }

    /// Registers `spans`, and returns the regions that cover them. `owner` is kept until the session ends.
    ///
    /// # Safety
    /// `owner` must keep the spans allocated.
    pub unsafe fn register(&self, place: Place, spans: &[Span], owner: impl Any + Send) -> Result<Vec<Span>> {
        let mut registered = self.registered.lock();
        let mut regions = Vec::new();
        let mut missing = Vec::new();
        for wanted in merged(spans)? {
            let first =
                registered.range((place, 0)..=(place, wanted.start)).next_back().map_or(wanted.start, |r| r.0.1);
            let mut at = wanted.start;
            for &known in registered.range((place, first)..(place, wanted.end())).map(|entry| entry.1) {
                if known.start > at {
                    try_push(&mut missing, Span { start: at, len: known.start - at }, "regions")?;
                }
                if known.end() > at {
                    try_push(&mut regions, known, "regions")?;
                    at = known.end();
                }
            }
            if at < wanted.end() {
                try_push(&mut missing, Span { start: at, len: wanted.end() - at }, "regions")?;
            }
        }
        if !missing.is_empty() {
            // SAFETY: `owner` keeps the memory, and `kept` outlives `nixl`.
            unsafe { self.nixl().register(place, &missing) }?;
            self.kept.lock().push(Box::new(owner));
            registered.extend(missing.iter().map(|&region| ((place, region.start), region)));
        }
        missing.into_iter().try_for_each(|region| try_push(&mut regions, region, "regions"))?;
        regions.sort_unstable();
        regions.dedup();
        Ok(regions)
    }

    /// Connects to the agent at `address`, and makes sure that it is still the one that gave out that address.
    pub fn connect(&self, address: &[u8]) -> Result<Peer> {
        let deadline = Instant::now() + self.timeout;
        if address == self.address {
            return Err(error!(InvalidArgument, "this agent exported the descriptor; use the cache itself"));
        }
        let peer = self.send_anew(address, |peer| self.greeting(peer))?;
        let name = peer.name.as_bytes();
        // A refused connection shows only at the next send, so greet again, ever more seldom.
        let mut pause = Duration::from_millis(20);
        let outcome = loop {
            let until = deadline.min(Instant::now() + pause);
            let mut inbox = self.inbox.lock();
            self.news.wait_while_until(&mut inbox, |inbox| !matches!(inbox.answers.get(name), Some(Some(_))), until);
            let answer = inbox.answers.get(name).copied().flatten();
            drop(inbox);
            match answer {
                Some(true) => break Ok(()),
                Some(false) => {
                    self.nixl().disconnect(&peer);
                    break Err(error!(Remote, "the peer has restarted since the export; ask it for a new descriptor"));
                }
                None if until == deadline => break Err(self.silence()),
                None => pause *= 2,
            }
            let greeting = self.greeting(&peer);
            if let Err(failure) = self.nixl().send(&peer, &greeting) {
                break Err(failure);
            }
        };
        self.inbox.lock().answers.remove(name);
        outcome.map(|()| peer)
    }

    fn greeting(&self, peer: &Peer) -> Vec<u8> {
        self.inbox.lock().answers.entry(peer.name.as_bytes().to_vec()).or_default();
        [&[tag::GREETING], peer.name.as_bytes(), &self.address].concat()
    }

    /// Sends to `address`, on a new connection if the one that we had has failed.
    fn send_anew(&self, address: &[u8], message: impl Fn(&Peer) -> Vec<u8>) -> Result<Peer> {
        let attempt = || {
            let peer = self.nixl().load(address)?;
            let message = message(&peer);
            self.nixl().send(&peer, &message).map(|()| peer)
        };
        attempt().or_else(|_| attempt())
    }

    /// Waits for a request that was posted at `start`. The outer error leaves it in flight; the inner is its outcome.
    pub fn finish(&self, request: Request, start: Instant, cancelled: &dyn Fn() -> bool) -> Result<Result<()>> {
        loop {
            if let Some(outcome) = self.nixl().poll(request) {
                return Ok(outcome);
            }
            self.nap(start, start + self.timeout, cancelled)?;
        }
    }

    /// One pause in a wait that began at `start`, or the reason to give up.
    pub fn nap(&self, start: Instant, deadline: Instant, cancelled: &dyn Fn() -> bool) -> Result<()> {
        let now = Instant::now();
        stop_if(cancelled)?;
        if now >= deadline {
            return Err(self.silence());
        }
        std::thread::sleep(((now - start) / 8).clamp(NAPS[0], NAPS[1]));
        Ok(())
    }

    /// The error for a peer that has said nothing for the whole timeout.
    fn silence(&self) -> Error {
        error!(
            Remote,
            "the peer has not answered in {:?}, the agent's timeout; it may be stopped or cut off", self.timeout
        )
    }

    pub fn notify(&self, peer: &Peer, arrived: bool, message: &[u8]) -> Result<()> {
        self.nixl().send(peer, &[&[if arrived { tag::ARRIVED } else { tag::FAILED }], message].concat())
    }

    /// Takes the oldest notification, waiting for one until `deadline`.
    pub fn receive(&self, deadline: Option<Instant>) -> Result<Notification> {
        let mut inbox = self.inbox.lock();
        match deadline {
            Some(end) => _ = self.news.wait_while_until(&mut inbox, |inbox| inbox.unread.is_empty(), end),
            None => self.news.wait_while(&mut inbox, |inbox| inbox.unread.is_empty()),
        }
        match std::mem::take(&mut inbox.dropped) {
            0 => inbox.unread.pop_front().ok_or_else(|| error!(Timeout, "no notification came in time")),
            n => Err(error!(Remote, "{n} notifications were dropped with {MAX_UNREAD} unread; receive them sooner")),
        }
    }

    /// Answers greetings and files everything else that has come. NIXL's C API can only be polled for this.
    pub fn read_mail(&self) {
        let messages = self.nixl().receive();
        for (sender, message) in messages.unwrap_or_default() {
            match message.split_first() {
                Some((&tag::GREETING, rest)) if rest.len() > NAME_BYTES => {
                    let (expected, address) = rest.split_at(NAME_BYTES);
                    // If this fails the importer greets again, or gives up at its timeout.
                    _ = self.send_anew(address, |_| [&[tag::ANSWER], expected].concat());
                }
                Some((&tag::ANSWER, expected)) => {
                    if let Some(answer) = self.inbox.lock().answers.get_mut(expected) {
                        *answer = Some(sender.as_bytes() == expected);
                    }
                }
                Some((&kind @ (tag::ARRIVED | tag::FAILED), message)) if message.len() <= MAX_MESSAGE_BYTES => {
                    let mut inbox = self.inbox.lock();
                    if inbox.unread.len() < MAX_UNREAD {
                        inbox
                            .unread
                            .push_back(Notification { message: message.to_vec(), arrived: kind == tag::ARRIVED });
                    } else {
                        inbox.dropped += 1;
                    }
                }
                _ => {}
            }
            self.news.notify_all();
        }
    }
}

pub(super) fn stop_if(cancelled: &dyn Fn() -> bool) -> Result<()> {
    if cancelled() { Err(error!(Cancelled, "the transfer was cancelled")) } else { Ok(()) }
}

/// `spans` in order, with those that overlap joined. Neighbours stay apart: they may be separate allocations.
pub(super) fn merged(spans: &[Span]) -> Result<Vec<Span>> {
    let mut spans = try_gather(spans.iter().copied().filter(|span| span.len > 0), "buffers")?;
    spans.sort_unstable();
    spans.dedup_by(|next, last| {
        let overlaps = next.start < last.end();
        if overlaps {
            last.len = last.end().max(next.end()) - last.start;
        }
        overlaps
    });
    Ok(spans)
}

#[cfg(test)]
mod tests;
