//! The ways to make a cache that need a context: over new memory, or over the caller's.

use super::cache::Cache;
use super::context::Context;
use crate::codec::Codec;
use crate::error::{Result, error, require};
use crate::layout::Layout;
use crate::memory::{AllocateOptions, BorrowOptions, Bound, Detector, Releaser, Tier, tail};

/// Keeps the widest accesses aligned in every buffer of a cache that we allocate.
const BUFFER_ALIGNMENT: u64 = 256;

impl Cache {
    /// Allocates every buffer of `layout`, in one allocation.
    pub fn allocate(context: &Context, layout: &Layout, tier: Tier, options: &AllocateOptions) -> Result<Self> {
        let is_raw = options.codec == Codec::None;
        require!(is_raw || tier != Tier::Device, "tier is device, but a packed pool is system or pinned memory");
        Self::with_codec(layout, options, |storage| Self::allocate_raw(context, storage, tier, options))
    }

    fn allocate_raw(context: &Context, layout: &Layout, tier: Tier, options: &AllocateOptions) -> Result<Self> {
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
}
