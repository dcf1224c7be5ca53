//! The store behind a cache that was imported through an agent.

use std::sync::Arc;

use super::agent::Agent;
use super::descriptor::{Served, Span, leaves_memory};
use super::nixl::{Peer, Place};
use super::session::MAX_MESSAGE_BYTES;
use crate::api::cache::Cache;
use crate::api::transfer::Transfer;
use crate::error::{Result, error, require, try_collect};
use crate::layout::Layout;
use crate::schedule::task::WorkQueue;

/// Pieces in flight to one import, so that the link stays busy while some are being permuted (`remote`).
pub(super) const THREADS: usize = 4;

pub(super) struct Link {
    pub agent: Agent,
    pub peer: Peer,
    pub place: Place,
    /// The address of each buffer in the peer.
    pub bases: Vec<u64>,
    pub regions: Vec<Span>,
    /// Threads of its own, so that a stalled peer holds up no other.
    pub queue: WorkQueue,
    pub writable: bool,
}

pub(super) fn import(agent: Option<&Agent>, layout: &Layout, memory: Served, writable: bool) -> Result<Cache> {
    check(layout, &memory)?;
    let agent = agent.ok_or_else(|| error!(InvalidArgument, "the export used an agent, so the import needs one"))?;
    let session = agent.session()?;
    let peer = session.connect(&memory.address)?;
    if session.nixl().load(&memory.keys)? != peer {
        return Err(error!(Remote, "the link to the peer dropped during the import; try again"));
    }
    let bases = try_collect(memory.buffers.iter().map(|buffer| buffer.start), "buffers")?;
    let (agent, queue) = (agent.clone(), WorkQueue::new(THREADS));
    Cache::of_backend(
        layout,
        Arc::new(Link { agent, peer, place: memory.gpu, bases, regions: memory.regions, queue, writable }),
    )
}

/// Refuses a layout that any index could take outside the registered regions.
fn check(layout: &Layout, memory: &Served) -> Result<()> {
    let mut covered = try_collect(memory.regions.iter().copied(), "regions")?;
    let ordered =
        covered.is_sorted_by(|a, b| a.end() <= b.start) && covered.iter().all(|region| region.end() < u64::MAX);
    if !ordered || memory.buffers.len() as u64 != layout.buffer_count() {
        return Err(error!(
            Corrupt,
            "the descriptor's buffers do not match its layout \"{layout}\"; export the cache anew"
        ));
    }
    covered.dedup_by(|next, last| {
        let touches = last.end() == next.start;
        last.len += if touches { next.len } else { 0 };
        touches
    });
    let inside = |buffer: &Span| {
        let region = covered.get(covered.partition_point(|region| region.end() <= buffer.start));
        buffer.len >= layout.buffer_bytes() && region.is_some_and(|region| region.contains(*buffer))
    };
    memory.buffers.iter().position(|buffer| !inside(buffer)).map_or(Ok(()), |index| Err(leaves_memory(layout, index)))
}

/// Sends `message` to the agent that exported `cache`, which gets it from [`Agent::receive`].
///
/// With a transfer, it is sent when that ends, however it does, and says whether everything arrived. The call does
/// not wait, and nothing acknowledges the message.
pub fn notify(cache: &Cache, after: Option<&Transfer>, message: &[u8]) -> Result<()> {
    let link = cache.bound.backend_as::<Link>().ok_or_else(|| {
        error!(
            InvalidArgument,
            "the cache is {} memory, but only one imported through an agent has a peer",
            cache.tier()
        )
    })?;
    let count = message.len();
    require!(count <= MAX_MESSAGE_BYTES, "the message has {count} bytes, but the limit is {MAX_MESSAGE_BYTES}");
    let message = message.to_vec();
    let send = move |arrived| link.agent.session()?.notify(&link.peer, arrived, &message);
    match after {
        // A peer that cannot be told has failed the transfer too, or will fail the next.
        Some(transfer) => transfer.on_end(Box::new(move |arrived| _ = send(arrived))),
        None => send(true),
    }
}
