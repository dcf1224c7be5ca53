//! Host memory that several processes map, and each may pin.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use super::descriptor::{FileId, Memory, Part, Span};
use super::files::{self, Pool};
use crate::api::cache::Cache;
use crate::api::context::Context;
use crate::error::{Result, error, require, try_collect, try_vec};
use crate::layout::Layout;
use crate::memory::{AllocateOptions, BorrowOptions, Buffer, Tier, pin_piece_bytes};
use crate::metrics::log::LogLevel;
use crate::sync::Inherited;

/// Keeps the widest accesses aligned in every buffer.
const BUFFER_ALIGNMENT: u64 = 256;

/// This process's pools by address, so that a cache laid over any part of one can be exported.
static POOLS: Inherited<BTreeMap<u64, Weak<Pool>>> = Inherited::new(BTreeMap::new());

/// Allocates a zeroed cache in system or pinned memory that [`export`](super::export) can share with no agent.
pub fn allocate_shared(context: &Context, layout: &Layout, tier: Tier) -> Result<Cache> {
    require!(
        matches!(tier, Tier::System | Tier::Pinned),
        "tier is {tier}, but a shared pool is system or pinned memory; device memory is shareable as it is"
    );
    let (count, pitch) = (layout.buffer_count(), pitch(layout));
    let pool = Arc::new(Pool::create(pitch.saturating_mul(count), tier)?);
    let whole = buffer(context, &pool, layout, tier == Tier::Pinned)?;
    Cache::bind(layout, &try_collect((0..count as usize).map(|at| (whole.clone(), at as u64 * pitch)), "buffers")?)
}

/// The same with options, of which a shared pool takes only the codec and the budget.
pub fn allocate_shared_with(
    context: &Context,
    layout: &Layout,
    tier: Tier,
    options: &AllocateOptions,
) -> Result<Cache> {
    require!(
        options.alignment == 0 && options.numa_node.is_none(),
        "a shared pool takes no alignment and no numa_node"
    );
    Cache::with_codec(layout, options, |storage| allocate_shared(context, storage, tier))
}

/// The distance from one buffer of a pool to the next.
fn pitch(layout: &Layout) -> u64 {
    layout.buffer_bytes().next_multiple_of(BUFFER_ALIGNMENT)
}

fn buffer(context: &Context, pool: &Arc<Pool>, layout: &Layout, pin: bool) -> Result<Buffer> {
    let gpu = if pin { context.engine().enter_if_any()? } else { None };
    let mut options = BorrowOptions { read_only: !pool.writable, register: pin, ..Default::default() };
    if pin {
        options.register_piece_bytes = pin_piece_bytes(pool.len(), Some((layout, pitch(layout))))?;
    }
    // SAFETY: the pool keeps its mapping.
    let buffer = unsafe { Buffer::borrow(gpu.as_ref(), pool.address(), pool.len(), options, pool.clone()) }?;
    POOLS.with(|pools| {
        pools.retain(|_, pool| pool.strong_count() > 0);
        pools.insert(pool.address(), Arc::downgrade(pool));
    });
    Ok(buffer)
}

fn pool_holding(span: Span) -> Option<Arc<Pool>> {
    let pool = POOLS.with(|pools| pools.range(..=span.start).rev().find_map(|(_, pool)| pool.upgrade()))?;
    Span { start: pool.address(), len: pool.len() }.contains(span).then_some(pool)
}

pub(super) fn export(spans: &[Span], writable: bool) -> Result<(Memory, Vec<OwnedFd>)> {
    let (mut files, mut places, mut buffers) = (Vec::new(), HashMap::new(), try_vec(spans.len(), "buffers")?);
    for (index, &span) in spans.iter().enumerate() {
        let pool = pool_holding(span).ok_or_else(|| {
            error!(
                Unsupported,
                "buffers[{index}] is private host memory; allocate the cache as shared, or export it through an agent"
            )
        })?;
        require!(pool.writable || !writable, "access is writable, but buffers[{index}] was imported read-only");
        let whole = *places.entry(pool.address()).or_insert(files.len());
        if whole == files.len() {
            files.push(pool.share(writable)?);
        }
        buffers.push(Part { whole, span: Span { start: span.start - pool.address(), ..span } });
    }
    let pools = files.iter().map(files::identify).collect::<Result<_>>()?;
    Ok((Memory::Pools { pools, buffers }, files))
}

/// Maps each pool, and pins it if the context has a GPU.
pub(super) fn import(
    context: &Context,
    layout: &Layout,
    pools: &[FileId],
    fds: &[BorrowedFd<'_>],
    writable: bool,
) -> Result<Vec<Buffer>> {
    let open = |(index, &id)| {
        let pool = Arc::new(Pool::open(files::expect(fds, index, id)?, writable)?);
        buffer(context, &pool, layout, context.device().is_some()).or_else(|cause| {
            context.engine().log(LogLevel::Warning, format_args!("an imported pool stays pageable: {cause}"));
            buffer(context, &pool, layout, false)
        })
    };
    pools.iter().enumerate().map(open).collect()
}
