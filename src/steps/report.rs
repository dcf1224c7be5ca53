//! Flags in pinned memory, one for each destination position, which a kernel sets on an id out of range.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::cuda::Entered;
use crate::error::Result;
use crate::memory::{Scratch, ScratchPool, Tier};

pub(super) struct Report {
    flags: Scratch,
    count: usize,
}

impl Report {
    pub fn new(scratch: &ScratchPool, gpu: &Entered<'_>, count: usize) -> Result<Self> {
        let report = Self { flags: scratch.take(gpu, Tier::Pinned, count as u64)?, count };
        report.flags().iter().for_each(|flag| flag.store(0, Relaxed));
        Ok(report)
    }

    /// The flags' address for kernels, and their count.
    pub fn place(&self) -> (u64, usize) {
        (self.flags.device_address(), self.count)
    }

    pub fn is_set(&self, position: usize) -> bool {
        self.flags()[position].load(Relaxed) != 0
    }

    /// Clears a flag, and says whether it was set.
    pub fn clear(&self, position: usize) -> bool {
        self.flags()[position].swap(0, Relaxed) != 0
    }

    fn flags(&self) -> &[AtomicU8] {
        // SAFETY: the scratch buffer is host memory of at least `count` bytes, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.flags.address() as *const AtomicU8, self.count) }
    }
}
