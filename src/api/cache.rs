//! The handle of a layout that is bound to its memory.

use std::fmt;
use std::sync::Arc;

use super::context::Context;
use crate::error::{Result, error, require, try_collect};
use crate::layout::{Layout, Placement};
use crate::memory::{AllocateOptions, BorrowOptions, Bound, Buffer, Detector, Releaser, Tier, tail};
use crate::schedule::task::Backend;

/// Keeps the widest accesses aligned in every buffer of a cache that we allocate.
const BUFFER_ALIGNMENT: u64 = 256;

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

    /// Allocates every buffer of `layout`, in one allocation.
    pub fn allocate(context: &Context, layout: &Layout, tier: Tier, options: &AllocateOptions) -> Result<Self> {
        let count = layout.buffer_count();
        let pitch = layout.buffer_bytes().checked_next_multiple_of(options.alignment.max(BUFFER_ALIGNMENT));
        let bytes = pitch.and_then(|pitch| pitch.checked_mul(count - 1)?.checked_add(layout.buffer_bytes()));
        let (pitch, bytes) = pitch.zip(bytes).ok_or_else(|| error!(InvalidArgument, "the cache's size overflows"))?;
        let buffer = context.allocate_for(Some((layout, pitch)), bytes, tier, options)?;
        let mut bound =
            Bound::new(layout, (0..count as usize).map(|index| tail(&buffer, index as u64 * pitch, layout)))?;
        bound.buffers = vec![buffer];
        Ok(Self::of_memory(bound))
    }

    /// Binds `layout` to the caller's own pointers, each to `bytes` bytes. The release callback runs once for all.
    ///
    /// # Safety
    /// The memory must stay valid, and be writable unless `read_only` is set, until the cache and every transfer that
    /// uses it are gone.
    pub unsafe fn borrow(
        context: &Context,
        layout: &Layout,
        pointers: &[*mut u8],
        bytes: u64,
        options: BorrowOptions,
    ) -> Result<Self> {
        require!(!options.register, "register is set, but it applies to buffers; borrow those, then bind them");
        let gpu = context.engine().enter_if_any()?;
        let mut detector = Detector::new(gpu.as_ref());
        let mut bound =
            Bound::new(layout, pointers.iter().map(|&pointer| detector.detect(pointer as u64, bytes, options.tier)))?;
        (bound.read_only, bound.release) = (options.read_only, Releaser::new(options.release));
        Ok(Self::of_memory(bound))
    }

    fn of_memory(bound: Bound) -> Self {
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

    /// The address of a (block, layer, kv) region's first element.
    pub fn locate(&self, block: u64, layer: u64, kv: u64) -> Result<*mut u8> {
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
