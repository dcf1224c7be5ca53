//! The limit that `kvferry bench` holds remote copies to.

use super::descriptor::Span;
use super::link::Link;
use super::nixl::{Direction, Move};
use crate::api::cache::Cache;
use crate::error::{Result, error, require};
use crate::memory::Buffer;

/// One contiguous NIXL read of the first `bytes` of a peer's memory, straight into host memory, which the agent keeps.
///
/// It is for the benchmark, and no part of the stable interface.
#[doc(hidden)]
pub fn plain_read(src: &Cache, dst: &Buffer, bytes: u64) -> Result<()> {
    let link =
        src.bound.backend_as::<Link>().ok_or_else(|| error!(InvalidArgument, "the source is not a remote cache"))?;
    let region = link.regions.first().filter(|region| bytes <= region.len.min(dst.bytes()));
    let remote = Span { len: bytes, ..*region.ok_or_else(|| error!(InvalidArgument, "{bytes} bytes do not fit"))? };
    require!(dst.device().is_none() && !dst.is_read_only(), "the destination is not writable host memory");
    let (session, local, start) = (link.agent.session()?, dst.as_ptr() as u64, std::time::Instant::now());
    // SAFETY: a buffer keeps its memory, and gives its bytes out only as a raw pointer.
    let request = unsafe {
        session.register(None, &[Span { start: local, len: dst.bytes() }], dst.clone())?;
        session.nixl().post(&link.peer, Direction::Read, link.place, &[Move { local, remote }])?
    };
    session.finish(request, start, &|| false)?
}
