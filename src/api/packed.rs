//! Packed pools: caches whose memory holds packets in place of values.

use std::sync::Arc;

use super::cache::Cache;
use super::request::Ids;
use crate::codec::Codec;
use crate::codec::format::{ALIGNMENT, Areas, sheet_layout};
use crate::codec::pool::Packets;
use crate::error::{Result, error, try_collect};
use crate::layout::{Axis, Dtype, Layout, Placement};
use crate::plan::IdList;

/// The layout of a pool with the dtype and geometry of `like`, and that of the plain bytes which it is kept in.
pub(crate) fn layouts_of_pool(like: &Layout) -> Result<(Layout, Layout)> {
    let layout = sheet_layout(like.dtype(), |axis| like.extent(axis))?;
    let Some(Areas { format, extents, .. }) = Areas::of(&layout) else { return Ok((layout.clone(), layout)) };
    let mut axes: Vec<_> = Areas::AXES.into_iter().zip(extents).collect();
    axes.extend([(Axis::Token, format.packets), (Axis::Dim, format.primary_bytes() + format.overflow_bytes())]);
    Ok((layout, Layout::dense(Dtype::U8, &axes)?))
}

impl Cache {
    /// A pool with the dtype and geometry of `like`, in the new cache that `make_storage` gives for a layout.
    pub(crate) fn pack(
        like: &Layout,
        codec: Codec,
        make_storage: impl FnOnce(&Layout) -> Result<Self>,
    ) -> Result<Self> {
        let (layout, storage) = layouts_of_pool(like)?;
        let Self { bound, backend } = make_storage(&storage)?;
        let mut bound = Arc::into_inner(bound).ok_or_else(|| error!(Internal, "a pool's storage is in use already"))?;
        if !bound.placement.bases().iter().all(|base| base.is_multiple_of(ALIGNMENT)) {
            return Err(error!(Corrupt, "a packed pool's memory is not aligned to {ALIGNMENT} bytes"));
        }
        // The values' own addresses lie inside the storage, which is larger. Races are found by them.
        bound.placement = Placement::new(&layout, bound.placement.bases().to_vec())?;
        (bound.is_packed, bound.codec, bound.layout) = (Areas::of(&layout).is_some(), codec, layout);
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
        let areas = Areas::of(layout).filter(|_| self.bound.is_packed);
        // SAFETY: the one buffer of a packed pool has the bytes of its areas, and nothing is written.
        let packets = areas.map(|areas| unsafe { Packets::new(areas, self.placement().bases()[0]) });
        let room = |position: usize| match &packets {
            Some(packets) => packets.stored_bytes(blocks.get(position as u64) * block_bytes, block_bytes as usize),
            None => block_bytes,
        };
        try_collect((0..blocks.len() as usize).map(room), "sizes")
    }
}
