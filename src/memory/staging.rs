//! Host staging within a budget: pinned where there is a GPU, allocated on first use and then reused.

#[cfg(all(test, feature = "model-check"))]
mod model;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::{AllocateOptions, Buffer, Tier};
use crate::cuda::Device;
use crate::error::{Result, error};
use crate::sync::{Condvar, Mutex};

/// Slots come in multiples of this, so that near sizes share them.
const GRAIN: u64 = 64 << 10;
/// How often a waiter looks whether it is still wanted.
const PATIENCE: Duration = Duration::from_millis(5);

pub(crate) struct Staging {
    device: Option<Arc<Device>>,
    budget: u64,
    /// Outside the lock, since a forked child may read it.
    peak: AtomicU64,
    state: Mutex<State>,
    returned: Condvar,
}

#[derive(Default)]
struct State {
    idle: Vec<Buffer>,
    /// Bytes in slots, idle or taken.
    held: u64,
    /// Waiters in order of arrival, so that small requests cannot starve a large one.
    line: VecDeque<u64>,
    tickets: u64,
}

/// Page-aligned staging with arbitrary contents. Keep it until no device and no I/O can touch it.
pub(crate) struct Slot {
    buffer: Option<Buffer>,
    bytes: u64,
    pool: Arc<Staging>,
}

impl Staging {
    pub fn new(device: Option<Arc<Device>>, budget: u64) -> Arc<Self> {
        let (budget, peak) = (budget - budget % GRAIN, AtomicU64::new(0));
        Arc::new(Self { device, budget, peak, state: Mutex::default(), returned: Condvar::new() })
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    /// The most that was ever allocated at once.
    pub fn peak(&self) -> u64 {
        self.peak.load(Ordering::Relaxed)
    }

    /// Waits for room, until `abandoned` says to stop. A thread that waits while it holds a slot may deadlock.
    pub fn take(self: &Arc<Self>, bytes: u64, abandoned: impl Fn() -> bool) -> Result<Slot> {
        if bytes > self.budget {
            let budget = self.budget;
            return Err(error!(
                InvalidArgument,
                "one step needs {bytes} bytes of staging, but staging_bytes is {budget}"
            ));
        }
        let bytes = bytes.max(1).next_multiple_of(GRAIN);
        let mut state = self.state.lock();
        state.tickets += 1;
        let ticket = state.tickets;
        state.line.push_back(ticket);
        let claim = loop {
            let claim = if state.line.front() == Some(&ticket) { state.claim(bytes, self.budget) } else { None };
            if claim.is_some() || abandoned() {
                break claim;
            }
            self.returned.wait_for(&mut state, PATIENCE);
        };
        self.peak.fetch_max(state.held, Ordering::Relaxed);
        state.line.retain(|&waiter| waiter != ticket);
        drop(state);
        self.returned.notify_all();
        let (buffer, evicted) = claim.ok_or_else(|| error!(Cancelled, "cancelled while waiting for staging"))?;
        drop(evicted);
        let mut slot = Slot { bytes: buffer.as_ref().map_or(bytes, Buffer::bytes), buffer, pool: self.clone() };
        if slot.buffer.is_none() {
            slot.buffer = Some(self.allocate(bytes).map_err(|error| error.within("staging"))?);
        }
        Ok(slot)
    }

    fn allocate(&self, bytes: u64) -> Result<Buffer> {
        let gpu = self.device.as_ref().map(Device::enter).transpose()?;
        let tier = if gpu.is_some() { Tier::Pinned } else { Tier::System };
        Buffer::allocate(gpu.as_ref(), tier, bytes, &AllocateOptions::default(), 1)
    }
}

impl State {
    /// An idle slot that fits, or else room for a new one together with the idle slots that must go for it.
    fn claim(&mut self, bytes: u64, budget: u64) -> Option<(Option<Buffer>, Vec<Buffer>)> {
        if let Some(at) = self.idle.iter().rposition(|idle| (bytes..=2 * bytes).contains(&idle.bytes())) {
            return Some((Some(self.idle.remove(at)), Vec::new()));
        }
        if self.held - self.idle.iter().map(Buffer::bytes).sum::<u64>() + bytes > budget {
            return None;
        }
        let mut evicted = Vec::new();
        while self.held + bytes > budget {
            let oldest = self.idle.remove(0);
            self.held -= oldest.bytes();
            evicted.push(oldest);
        }
        self.held += bytes;
        Some((None, evicted))
    }
}

impl Slot {
    pub fn buffer(&self) -> &Buffer {
        self.buffer.as_ref().expect("`take` hands out only slots with a buffer")
    }

    /// All its bytes: at least as many as were asked for.
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the slot is mapped host memory, which its holder alone uses.
        unsafe { std::slice::from_raw_parts_mut(self.buffer().as_ptr(), self.bytes as usize) }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        match self.buffer.take() {
            Some(buffer) => state.idle.push(buffer),
            None => state.held -= self.bytes,
        }
        drop(state);
        self.pool.returned.notify_all();
    }
}
