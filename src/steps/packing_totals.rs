//! What a context's kernels have packed. Only they know how long each packet is, so they keep the totals.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::cuda::Entered;
use crate::error::Result;
use crate::memory::{Scratch, ScratchPool, Tier};
use crate::metrics::counters::{Counter, Counters};
use crate::plan::Route;

/// The totals, in the order of `kernels/packing.cu`.
const COUNTERS: [Counter; 2] = [Counter::PackedRawBytes, Counter::PackedBytes];
/// Those, and the count of thread blocks that are running.
const WORDS: usize = 3;

pub(super) struct PackingTotals {
    on_gpu: Scratch,
    /// A copy in pinned memory, which the kernels bring up to date whenever the last of them ends.
    published: Scratch,
    counted: [AtomicU64; 2],
}

impl PackingTotals {
    /// `copy` takes a destination, a source and a count of bytes, and is done when it returns.
    pub fn new(scratch: &ScratchPool, gpu: &Entered<'_>, copy: impl Fn(u64, u64, u64) -> Result<()>) -> Result<Self> {
        let take = |tier| scratch.take(gpu, tier, 8 * WORDS as u64);
        let totals = Self { on_gpu: take(Tier::Device)?, published: take(Tier::Pinned)?, counted: Default::default() };
        totals.published().iter().for_each(|word| word.store(0, Relaxed));
        copy(totals.on_gpu.address(), totals.published.address(), 8 * WORDS as u64)?;
        Ok(totals)
    }

    /// For kernels: the totals, and their copy.
    pub fn addresses(&self) -> (u64, u64) {
        (self.on_gpu.device_address(), self.published.device_address())
    }

    /// Adds what was packed since the last call.
    pub fn collect(&self, counters: &Counters) {
        for ((counter, published), counted) in COUNTERS.into_iter().zip(self.published()).zip(&self.counted) {
            let total = published.load(Relaxed);
            counters.add(counter, Route::Kernel, total.saturating_sub(counted.fetch_max(total, Relaxed)));
        }
    }

    fn published(&self) -> &[AtomicU64; WORDS] {
        // SAFETY: the scratch buffer is aligned host memory of at least this size, and lives as long as `self`.
        unsafe { &*(self.published.address() as *const [AtomicU64; WORDS]) }
    }
}
