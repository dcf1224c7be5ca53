//! Small pinned and device buffers for tables, reports and totals, kept so that a warm call allocates none.

use std::sync::Arc;

use super::{AllocateOptions, Buffer, Tier};
use crate::cuda::Entered;
use crate::error::{Result, error};
use crate::sync::{Mutex, Process};

const SMALLEST: u64 = 4096;
/// What the pool keeps idle. Beyond it, a returned buffer is freed.
const KEPT_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub(crate) struct ScratchPool(Arc<Mutex<Vec<Buffer>>>);

/// A buffer with arbitrary contents that goes back to its pool on drop. Keep it until the GPU is done with it.
pub(crate) struct Scratch {
    buffer: Buffer,
    pool: Arc<Mutex<Vec<Buffer>>>,
    process: Process,
}

impl ScratchPool {
    pub fn take(&self, gpu: &Entered<'_>, tier: Tier, bytes: u64) -> Result<Scratch> {
        let bytes = bytes.max(SMALLEST).next_power_of_two();
        let idle = {
            let mut idle = self.0.lock();
            idle.iter()
                .rposition(|buffer| (buffer.tier(), buffer.bytes()) == (tier, bytes))
                .map(|at| idle.swap_remove(at))
        };
        let buffer =
            idle.map_or_else(|| Buffer::allocate(Some(gpu), tier, bytes, &AllocateOptions::default(), 1), Ok)?;
        if buffer.extent().device_address.is_none() {
            return Err(error!(Unsupported, "this GPU's kernels cannot address pinned memory"));
        }
        Ok(Scratch { buffer, pool: self.0.clone(), process: Process::current() })
    }
}

impl Scratch {
    pub fn address(&self) -> u64 {
        self.buffer.extent().address
    }

    /// The address for kernels. `take` has checked that there is one.
    pub fn device_address(&self) -> u64 {
        self.buffer.extent().device_address.unwrap_or_default()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // A forked child can free a cache that holds one, and may find the pool locked for ever.
        if !self.process.is_current() {
            return;
        }
        let mut idle = self.pool.lock();
        if idle.iter().chain([&self.buffer]).map(Buffer::bytes).sum::<u64>() <= KEPT_BYTES {
            idle.push(self.buffer.clone());
        }
    }
}
