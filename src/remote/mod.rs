//! Caches of other processes and machines.
//!
//! [`export`] describes a cache, the caller carries the description over its own channel, and [`import`] gives a
//! cache for it. On one machine that is ordinary memory (`pools`, `device`). Through an [`Agent`] it is a store
//! (`link`) whose copies pass through staging (`tiles`, `task`, `staging`) and NIXL (`session`, `nixl`).
//!
//! ```
//! use kvferry::remote::{self, Access};
//! use kvferry::{Context, Dtype, Geometry, Layout, Order, Pattern, Side, Tier};
//!
//! let context = Context::new(None, &Default::default())?;
//! let geometry = Geometry { blocks: 8, layers: 4, kv: 2, tokens: 16, heads: 8, dim: 64 };
//! let pool = remote::allocate_shared(&context, &Layout::parse("universal", Dtype::BF16, geometry)?, Tier::System)?;
//! let export = remote::export(&pool, None, Access::ReadOnly)?;
//!
//! // In the process that received the bytes and the file descriptors:
//! let theirs = remote::import(&context, None, export.bytes(), &export.fds())?;
//!
//! context.fill(&Side::blocks(&pool, &[3]), Pattern::Random(7), Order::Unordered, &Default::default())?.wait(None)?;
//! context.verify(&Side::blocks(&theirs, &[3]), Pattern::Random(7), Order::Unordered)?;
//! # Ok::<(), kvferry::Error>(())
//! ```

mod agent;
mod descriptor;
mod device;
mod event;
mod files;
mod link;
mod nixl;
mod packed;
mod plain;
mod pools;
mod session;
mod staging;
mod task;
mod tiles;

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub use agent::{Agent, AgentOptions};
use descriptor::{CacheDescriptor, Descriptor, Memory, Part, Served, Span, leaves_memory};
pub use event::SharedEvent;
use files::Lease;
pub use link::notify;
pub use plain::plain_read;
pub use pools::{allocate_shared, allocate_shared_with};
pub use session::{MAX_MESSAGE_BYTES, Notification};

use crate::api::cache::Cache;
use crate::api::context::Context;
use crate::api::packed::layouts_of_pool;
use crate::codec::Codec;
use crate::codec::format::{self, Keeping};
use crate::error::{ErrorKind, Result, error, require, try_collect, try_vec};
use crate::layout::Layout;
use crate::memory::{Buffer, Tier};

/// What the holder of a descriptor may do. Each value is also the C ABI's constant for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Use the cache as a source.
    ReadOnly = 1,
    /// Use it as a source and as a destination.
    Writable = 2,
}

/// A cache's descriptor: bytes, and on one machine file descriptors too. It may be dropped once they are sent.
pub struct Export {
    bytes: Vec<u8>,
    // Closed before the lease looks for holders.
    files: Vec<OwnedFd>,
    _lease: Option<Lease<Cache>>,
}

impl Export {
    /// The bytes to send.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The file descriptors to send with them, in order. An export through an agent has none.
    pub fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.files.iter().map(AsFd::as_fd).collect()
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Export({} bytes, {} file descriptors)", self.bytes.len(), self.files.len())
    }
}

/// Describes `cache` for another process.
///
/// With no agent, that process is on this machine, and the cache lies in device memory or in a pool from
/// [`allocate_shared`]. With an agent it may be anywhere, any memory serves, and the agent keeps it until it ends.
pub fn export(cache: &Cache, agent: Option<&Agent>, access: Access) -> Result<Export> {
    let (tier, writable) = (cache.tier(), access == Access::Writable);
    if cache.backend.is_some() {
        return Err(error!(Unsupported, "a {tier} cache cannot be exported; pass on its path or its own descriptor"));
    }
    require!(
        !(writable && cache.is_read_only()),
        "access is writable, but the cache is read-only; export it read-only"
    );
    let keeping = cache.bound.packets.unwrap_or(Keeping::Places);
    let granules = if let Keeping::Granules(count) = keeping { Some(count) } else { None };
    if granules.is_some() && (writable || agent.is_some()) {
        return Err(error!(Unsupported, "a pool with a budget is exported only read-only, and with no agent"));
    }
    let packed = (cache.codec() != Codec::None).then_some(format::VERSION);
    let storage = if packed.is_some() { layouts_of_pool(cache.layout(), keeping)?.1 } else { cache.layout().clone() };
    let len = storage.buffer_bytes();
    let buffers = try_collect(cache.placement().bases().iter().map(|&start| Span { start, len }), "buffers")?;
    let (memory, files, _lease) = match (agent, tier) {
        (Some(agent), _) => (Memory::Served(agent.serve(cache, buffers)?), Vec::new(), None),
        (None, Tier::Device) => {
            device::export(cache, &buffers).map(|(memory, files, lease)| (memory, files, Some(lease)))?
        }
        (None, _) => pools::export(&buffers, writable).map(|(memory, files)| (memory, files, None))?,
    };
    let bytes = CacheDescriptor { layout: cache.layout().to_bytes(), writable, memory, packed, granules }.to_bytes()?;
    Ok(Export { bytes, files, _lease })
}

/// The cache that a descriptor describes. `fds` stay the caller's, and may be closed at once.
///
/// A descriptor made through an agent needs one here too, and the call waits for the peer to answer.
pub fn import(context: &Context, agent: Option<&Agent>, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Result<Cache> {
    let CacheDescriptor { layout, writable, memory, packed, granules } = CacheDescriptor::from_bytes(bytes)?;
    let layout = Layout::from_bytes(&layout)?;
    let (given, needed) = (fds.len(), memory.file_count());
    require!(
        given == needed,
        "{given} file descriptors were given, but the export has {needed}; send them all, over a Unix socket"
    );
    if matches!((&memory, packed), (Memory::Device(_) | Memory::Served(Served { gpu: Some(_), .. }), Some(_))) {
        return Err(error!(Corrupt, "the descriptor puts a packed pool in device memory; export the cache anew"));
    }
    if granules.is_some() && (writable || packed.is_none() || !matches!(memory, Memory::Pools { .. })) {
        return Err(error!(
            Corrupt,
            "the descriptor has a budget, but no read-only packed pool; export the cache anew"
        ));
    }
    let open = |layout: &Layout| match memory {
        Memory::Pools { pools, buffers } => {
            bind(layout, &pools::import(context, layout, &pools, fds, writable)?, &buffers)
        }
        Memory::Device(memory) => bind(layout, &device::import(context, &memory, fds, writable)?, &memory.buffers),
        Memory::Served(memory) => link::import(agent, layout, memory, writable),
    };
    match packed {
        None => open(&layout),
        Some(format::VERSION) => Cache::pack(&layout, granules.map_or(Keeping::Places, Keeping::Granules), open),
        Some(version) => Err(error!(
            Unsupported,
            "the pool has packed format {version}, but this kvferry reads format {}; upgrade it",
            format::VERSION
        )),
    }
}

/// Lays `layout` over parts of imported memory.
fn bind(layout: &Layout, wholes: &[Buffer], parts: &[Part]) -> Result<Cache> {
    let mut buffers = try_vec(parts.len(), "buffers")?;
    for (index, &Part { whole, span }) in parts.iter().enumerate() {
        let holds = |whole: &&Buffer| Span { start: 0, len: whole.bytes() }.contains(span);
        let whole = wholes.get(whole).filter(holds).filter(|_| span.len >= layout.buffer_bytes());
        buffers.push((whole.ok_or_else(|| leaves_memory(layout, index))?.clone(), span.start));
    }
    Cache::bind(layout, &buffers).map_err(|cause| match cause.kind() {
        ErrorKind::OutOfMemory => cause,
        _ => error!(Corrupt, "the descriptor's layout does not fit: {cause}"),
    })
}
