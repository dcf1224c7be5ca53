//! The handle of a layout that is bound to its memory.

use std::fmt;
use std::sync::Arc;

use crate::codec::Codec;
use crate::error::{Result, error, try_collect};
use crate::layout::{Layout, Placement};
use crate::memory::{Bound, Buffer, Tier, tail};
use crate::schedule::task::Backend;

/// A layout bound to memory, checked once so that no index in range can leave it. Clones share it.
///
/// A cache in host memory serves every context, and one in device memory every context of its GPU.
#[derive(Clone)]
pub struct Cache {
    pub(crate) bound: Arc<Bound>,
    pub(crate) backend: Option<Arc<dyn Backend>>,
}

impl Cache {
    /// Binds `layout` to one buffer for each of its own, each with the offset where the layout starts in it.
    pub fn bind(layout: &Layout, buffers: &[(Buffer, u64)]) -> Result<Self> {
        let mut bound = Bound::new(layout, buffers.iter().map(|(buffer, offset)| tail(buffer, *offset, layout)))?;
        bound.buffers = try_collect(buffers.iter().map(|(buffer, _)| buffer.clone()), "buffers")?;
        bound.read_only = bound.buffers.iter().any(Buffer::is_read_only);
        Ok(Self::of_memory(bound))
    }

    pub(super) fn of_memory(bound: Bound) -> Self {
        Self { bound: Arc::new(bound), backend: None }
    }

    /// A cache whose bytes `backend` keeps. `layout` gives its dtype and geometry.
    pub(crate) fn of_backend(layout: &Layout, backend: Arc<dyn Backend>) -> Result<Self> {
        let mut bound = Bound::bare(layout, backend.tier(), Vec::new())?;
        if let Some(identity) = backend.identity() {
            bound.placement = bound.placement.known_as(identity);
        }
        (bound.read_only, bound.backend) = (backend.is_read_only(), Some(backend.clone() as _));
        Ok(Self { bound: Arc::new(bound), backend: Some(backend) })
    }

    /// How its elements are arranged.
    pub fn layout(&self) -> &Layout {
        &self.bound.layout
    }

    /// Where it lives. Host buffers that are not all pinned count as system memory.
    pub fn tier(&self) -> Tier {
        self.bound.tier
    }

    /// The GPU that holds a cache in device memory.
    pub fn device(&self) -> Option<u32> {
        self.bound.device
    }

    /// Whether it is refused as a destination.
    pub fn is_read_only(&self) -> bool {
        self.bound.read_only
    }

    /// How it keeps its values.
    pub fn codec(&self) -> Codec {
        self.bound.codec
    }

    /// The address of a (block, layer, kv) region's first element.
    pub fn locate(&self, block: u64, layer: u64, kv: u64) -> Result<*mut u8> {
        if self.codec() != Codec::None {
            return Err(error!(
                Unsupported,
                "a packed pool's values have no addresses; copy its blocks into a raw cache"
            ));
        }
        let region = self.layout().locate(block, layer, kv)?;
        let base = self.placement().bases().get(region.buffer as usize).ok_or_else(|| {
            error!(Unsupported, "a {} cache cannot be addressed directly; copy its blocks into memory", self.tier())
        })?;
        Ok((base + region.offset) as *mut u8)
    }

    pub(crate) fn placement(&self) -> &Placement {
        &self.bound.placement
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cache({} {} \"{}\")", self.tier(), self.layout().dtype(), self.layout())
    }
}
