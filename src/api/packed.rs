//! Packed pools: caches whose memory holds packets in place of values.

use std::sync::Arc;

use super::cache::Cache;
use super::request::Ids;
use crate::codec::Codec;
use crate::codec::format::{ALIGNMENT, Areas, Keeping, sheet_layout};
use crate::codec::pool::Packets;
use crate::error::{Result, error, require, try_collect};
use crate::layout::{Axis, Dtype, Layout, Placement};
use crate::memory::{AllocateOptions, OverflowHeap};
use crate::plan::IdList;

/// The layout of a pool with the dtype and geometry of `like`, and that of the plain bytes which it is kept in.
pub(crate) fn layouts_of_pool(like: &Layout, keeping: Keeping) -> Result<(Layout, Layout)> {
    let layout = sheet_layout(like.dtype(), |axis| like.extent(axis))?;
    let Some(areas) = Areas::of(&layout, keeping) else { return Ok((layout.clone(), layout)) };
    let mut axes: Vec<_> = Areas::AXES.into_iter().zip(areas.extents).collect();
    axes.extend([(Axis::Token, areas.format.packets), (Axis::Dim, areas.bytes().div_ceil(areas.packets()))]);
    Ok((layout, Layout::dense(Dtype::U8, &axes)?))
}

/// How a pool like `like` keeps its packets within `budget` bytes, or with 0 within any.
fn keeping_within(like: &Layout, budget: u64) -> Result<Keeping> {
    let (layout, roomy) = layouts_of_pool(like, Keeping::Places)?;
    if budget == 0 || budget >= roomy.buffer_bytes() {
        return Ok(Keeping::Places);
    }
    let (tightest, blocks) = (Areas::of(&layout, Keeping::Granules(0)), layout.extent(Axis::Block));
    let least = tightest.map_or(layout.buffer_bytes(), |areas| areas.bytes());
    let Some(areas) = tightest.filter(|_| budget >= least) else {
        let raw = if tightest.is_none() { ", since this dtype and size of block are kept raw" } else { "" };
        return Err(error!(
            InvalidArgument,
            "budget_bytes is {budget}, but {blocks} blocks take at least {least} bytes{raw}; it holds {} at most",
            budget / (least / blocks)
        ));
    };
    // The storage has a whole number of bytes for each packet.
    let spare = budget / areas.packets() * areas.packets() - least;
    Ok(Keeping::Granules(u32::try_from(spare / areas.format.granule_bytes).unwrap_or(u32::MAX)))
}

impl Cache {
    /// A cache as `options` ask for it, in what `make_storage` gives for a layout.
    pub(crate) fn with_codec(
        layout: &Layout,
        options: &AllocateOptions,
        make_storage: impl FnOnce(&Layout) -> Result<Self>,
    ) -> Result<Self> {
        if options.codec != Codec::None {
            return Self::pack(layout, keeping_within(layout, options.budget_bytes)?, make_storage);
        }
        require!(options.budget_bytes == 0, "budget_bytes is set, but only a pool with a codec takes a budget");
        make_storage(layout)
    }

    /// A pool with the dtype and geometry of `like`, in the new cache that `make_storage` gives for a layout.
    pub(crate) fn pack(
        like: &Layout,
        keeping: Keeping,
        make_storage: impl FnOnce(&Layout) -> Result<Self>,
    ) -> Result<Self> {
        let (layout, storage) = layouts_of_pool(like, keeping)?;
        let Self { bound, backend } = make_storage(&storage)?;
        let mut bound = Arc::into_inner(bound).ok_or_else(|| error!(Internal, "a pool's storage is in use already"))?;
        if !bound.placement.bases().iter().all(|base| base.is_multiple_of(ALIGNMENT)) {
            return Err(error!(Corrupt, "a packed pool's memory is not aligned to {ALIGNMENT} bytes"));
        }
        bound.packets = Areas::of(&layout, keeping).map(|_| keeping);
        if let Some(Keeping::Granules(count)) = bound.packets.filter(|_| !bound.read_only) {
            bound.overflow_heap = Some(OverflowHeap::new(count, layout.extent(Axis::Block))?);
        }
        bound.placement = Placement::new(&layout, bound.placement.bases().to_vec())?.packed_in(storage.buffer_bytes());
        (bound.codec, bound.layout) = (Codec::Lossless, layout);
        Ok(Self { bound: Arc::new(bound), backend })
    }

    /// The room that each of these blocks takes, with its headers and rounding. No write of them should be under way.
    ///
    /// It is the raw size unless the cache is packed. A file or a remote cache is refused.
    pub fn stored_bytes<'a>(&self, blocks: impl Into<Ids<'a>>) -> Result<Vec<u64>> {
        if self.backend.is_some() {
            return Err(error!(Unsupported, "stored_bytes reads memory, but this is a {} cache", self.tier()));
        }
        self.bound.check_present(format_args!("cache"))?;
        let (layout, block_bytes) = (self.layout(), self.layout().block_bytes());
        let limit = layout.extent(Axis::Block);
        let blocks = match blocks.into() {
            Ids::I32(ids) => IdList::checked(ids.iter().map(|&id| id.into()), limit, "blocks", "blocks")?,
            Ids::I64(ids) => IdList::checked(ids.iter().copied(), limit, "blocks", "blocks")?,
            Ids::Device(_) => return Err(error!(InvalidArgument, "blocks are on the GPU; pass them from the host")),
        };
        let areas = self.bound.packets.and_then(|keeping| Areas::of(layout, keeping));
        // SAFETY: the one buffer of a packed pool has the bytes of its areas, and nothing is written.
        let packets = areas.map(|areas| unsafe { Packets::new(areas, self.placement().bases()[0]) });
        let room = |position: usize| match &packets {
            Some(packets) => packets.stored_bytes(blocks.get(position as u64) * block_bytes, block_bytes as usize),
            None => block_bytes,
        };
        try_collect((0..blocks.len() as usize).map(room), "sizes")
    }
}
