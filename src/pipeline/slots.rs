//! Staging within a budget, allocated on first use and then reused: pinned, on the GPU, or registered for a network.

#[cfg(all(test, feature = "model-check"))]
mod model;

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::fence::Fence;
use crate::cuda::Device;
use crate::error::{Result, error, require};
use crate::memory::{AllocateOptions, Buffer, Tier};
use crate::sync::{Condvar, Mutex};

/// Buffers come in multiples of this, so that near sizes share them.
const GRAIN: u64 = 64 << 10;
/// Slots start at multiples of this, as direct I/O asks.
const PAGE: u64 = 4096;
/// How often a waiter looks whether it is still wanted.
const PATIENCE: Duration = Duration::from_millis(5);

/// The room for one tile, with arbitrary contents.
pub(crate) struct Slot {
    buffer: Buffer,
    offset: u64,
    capacity: u64,
    /// How many of its bytes hold the tile. A step that fills the slot, or changes their number, says so here.
    pub used: u64,
    /// Behind the last step that was started on it.
    pub(super) fence: Fence,
}

impl Slot {
    /// The buffer that it lies in, and where.
    pub fn place(&self) -> (&Buffer, u64) {
        (&self.buffer, self.offset)
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.buffer.as_ptr().wrapping_add(self.offset as usize)
    }

    /// All the bytes of a slot in host memory.
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        assert!(self.buffer.tier() != Tier::Device && matches!(self.fence, Fence::Passed));
        // SAFETY: this is mapped host memory, which no other slot shares and no step is still using.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.capacity as usize) }
    }
}

/// Equal slots that one thread works through. They are one buffer, since to wait for a second could deadlock.
pub(crate) struct Window {
    slots: Vec<Slot>,
    /// What it counts for in the budget.
    bytes: u64,
    pool: Arc<SlotPool>,
}

impl Deref for Window {
    type Target = [Slot];

    fn deref(&self) -> &[Slot] {
        &self.slots
    }
}

impl DerefMut for Window {
    fn deref_mut(&mut self) -> &mut [Slot] {
        &mut self.slots
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // After a panic too, nobody else may get memory that a device still writes.
        for slot in &mut self.slots {
            _ = slot.fence.wait(None);
        }
        let mut state = self.pool.state.lock();
        match self.slots.pop() {
            Some(slot) => state.idle.push(slot.buffer),
            None => state.held -= self.bytes,
        }
        drop(state);
        self.pool.returned.notify_all();
    }
}

type Allocate = Box<dyn Fn(u64) -> Result<Buffer> + Send + Sync>;

pub(crate) struct SlotPool {
    allocate: Allocate,
    budget: u64,
    /// Outside the lock, since a forked child may read it.
    peak: AtomicU64,
    state: Mutex<State>,
    returned: Condvar,
}

#[derive(Default)]
struct State {
    idle: Vec<Buffer>,
    /// Bytes in buffers, idle or taken.
    held: u64,
    /// The size of the largest of them, or 0 where that is not known.
    largest: u64,
    /// The addresses of the one allocation that [`SlotPool::stock`] cut into buffers, which can go only together.
    stock: Range<u64>,
    /// Waiters in order of arrival, so that small requests cannot starve a large one.
    line: VecDeque<u64>,
    tickets: u64,
}

/// How a request is served.
enum Claim {
    Idle(Buffer),
    /// There is room for a new buffer once these are freed.
    Room(Vec<Buffer>),
}

impl SlotPool {
    /// A pool of plain memory of one tier.
    pub fn new(device: Option<Arc<Device>>, tier: Tier, budget: u64) -> Arc<Self> {
        Self::with_threads(device, tier, budget, 1)
    }

    /// The same, whose large pinned buffers `threads` touch.
    pub fn with_threads(device: Option<Arc<Device>>, tier: Tier, budget: u64, threads: usize) -> Arc<Self> {
        let allocate = move |bytes| {
            let gpu = device.as_ref().map(Device::enter).transpose()?;
            Buffer::allocate(gpu.as_ref(), tier, bytes, &AllocateOptions::default(), threads)
        };
        Self::with_allocator(Box::new(allocate), budget)
    }

    pub fn with_allocator(allocate: Allocate, budget: u64) -> Arc<Self> {
        let (budget, peak) = (budget - budget % GRAIN, AtomicU64::new(0));
        Arc::new(Self { allocate, budget, peak, state: Mutex::default(), returned: Condvar::new() })
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    /// The most that was ever allocated at once.
    pub fn peak(&self) -> u64 {
        self.peak.load(Ordering::Relaxed)
    }

    /// Before a transfer is accepted: makes sure that there is memory for one such window, which is all that it needs
    /// to end. It does not wait, since a budget that is full has its memory already.
    pub fn reserve(self: &Arc<Self>, slot_bytes: u64, slots: usize) -> Result<()> {
        let bytes = self.window_bytes(slot_bytes, slots)?;
        let mut state = self.state.lock();
        let claim = if state.largest < bytes { state.claim(bytes, self.budget, true) } else { None };
        drop(state);
        claim.map_or(Ok(()), |claim| self.open(claim, bytes, slot_bytes, slots).map(drop))
    }

    /// Gives an empty pool the memory for some `windows` in one allocation, if it can. Threads that each pin their own
    /// at once keep every copy waiting for the driver meanwhile (`load_tmpfs`).
    pub fn stock(&self, slot_bytes: u64, slots: usize, windows: usize) {
        let Ok(each) = self.window_bytes(slot_bytes, slots) else { return };
        let bytes = each * windows as u64;
        {
            let mut state = self.state.lock();
            if state.held > 0 || bytes > self.budget {
                return;
            }
            state.held = bytes;
        }
        let allocated = (self.allocate)(bytes);
        let mut state = self.state.lock();
        if let Ok(whole) = allocated {
            state.stock = whole.as_ptr() as u64..whole.as_ptr() as u64 + bytes;
            state.idle.extend((0..windows as u64).map(|index| whole.part(index * each, each, ())));
            state.largest = state.largest.max(each);
            self.peak.fetch_max(state.held, Ordering::Relaxed);
        } else {
            state.held -= bytes;
        }
        drop(state);
        self.returned.notify_all();
    }

    /// Fails where [`Self::take`] would wait.
    pub fn try_take(self: &Arc<Self>, slot_bytes: u64, slots: usize) -> Result<Window> {
        let bytes = self.window_bytes(slot_bytes, slots)?;
        let claim = self.state.lock().claim(bytes, self.budget, true);
        self.open(claim.ok_or_else(|| error!(Busy, "all the staging is in use"))?, bytes, slot_bytes, slots)
    }

    /// Waits for room, until `abandoned` says to stop. A thread that waits while it holds a window may deadlock.
    pub fn take(self: &Arc<Self>, slot_bytes: u64, slots: usize, abandoned: impl Fn() -> bool) -> Result<Window> {
        let bytes = self.window_bytes(slot_bytes, slots)?;
        let cancelled = || error!(Cancelled, "cancelled while waiting for staging");
        let claim = self.wait_for(bytes, true, &abandoned).ok_or_else(cancelled)?;
        let failure = match self.open(claim, bytes, slot_bytes, slots) {
            Ok(window) => return Ok(window),
            Err(failure) => failure,
        };
        // The system has no more to give, so take turns with what was reserved.
        match self.wait_for(bytes, false, &abandoned) {
            Some(claim) => self.open(claim, bytes, slot_bytes, slots),
            None if abandoned() => Err(cancelled()),
            None => Err(failure),
        }
    }

    fn window_bytes(&self, slot_bytes: u64, slots: usize) -> Result<u64> {
        let (bytes, budget) = (slot_bytes.max(1).next_multiple_of(PAGE) * slots as u64, self.budget);
        require!(bytes <= budget, "one step needs {bytes} bytes of staging, but staging_bytes is {budget}");
        Ok(bytes.next_multiple_of(GRAIN))
    }

    /// Gives the claim once this thread is first in line and can be served.
    fn wait_for(&self, bytes: u64, may_allocate: bool, abandoned: &dyn Fn() -> bool) -> Option<Claim> {
        let mut state = self.state.lock();
        state.tickets += 1;
        let ticket = state.tickets;
        state.line.push_back(ticket);
        let claim = loop {
            let is_first = state.line.front() == Some(&ticket);
            let claim = if is_first { state.claim(bytes, self.budget, may_allocate) } else { None };
            let is_hopeless = !may_allocate && state.largest < bytes;
            if claim.is_some() || is_hopeless || abandoned() {
                break claim;
            }
            self.returned.wait_for(&mut state, PATIENCE);
        };
        state.line.retain(|&waiter| waiter != ticket);
        drop(state);
        self.returned.notify_all();
        claim
    }

    fn open(self: &Arc<Self>, claim: Claim, bytes: u64, slot_bytes: u64, slots: usize) -> Result<Window> {
        // With no slots, dropping it gives the room back.
        let mut window = Window { slots: Vec::with_capacity(slots), bytes, pool: self.clone() };
        let buffer = match claim {
            Claim::Idle(buffer) => buffer,
            Claim::Room(evicted) => {
                drop(evicted);
                let buffer = (self.allocate)(bytes).map_err(|error| error.within("staging"))?;
                let mut state = self.state.lock();
                state.largest = state.largest.max(bytes);
                self.peak.fetch_max(state.held, Ordering::Relaxed);
                buffer
            }
        };
        let capacity = slot_bytes.max(1).next_multiple_of(PAGE);
        let slot =
            |index| Slot { buffer: buffer.clone(), offset: index * capacity, capacity, used: 0, fence: Fence::Passed };
        window.slots.extend((0..slots as u64).map(slot));
        Ok(window)
    }
}

impl State {
    /// An idle buffer of about this size; or else unused budget; or else a larger buffer; or else the room of smaller
    /// ones. So a buffer goes only to make way for a larger one, and what was reserved stays.
    fn claim(&mut self, bytes: u64, budget: u64, may_allocate: bool) -> Option<Claim> {
        let has_room = may_allocate && self.held + bytes <= budget;
        let most = if has_room { 2 * bytes } else { u64::MAX };
        if let Some(at) = self.idle.iter().rposition(|idle| (bytes..=most).contains(&idle.bytes())) {
            return Some(Claim::Idle(self.idle.remove(at)));
        }
        if !may_allocate || self.held - self.evictable_bytes() + bytes > budget {
            return None;
        }
        let mut evicted = Vec::new();
        while self.held + bytes > budget {
            evicted.extend(self.evict());
        }
        self.held += bytes;
        Some(Claim::Room(evicted))
    }

    fn is_from_stock(&self, buffer: &Buffer) -> bool {
        self.stock.contains(&(buffer.as_ptr() as u64))
    }

    /// The idle bytes, without the stock if any of that is taken.
    fn evictable_bytes(&self) -> u64 {
        let idle: u64 = self.idle.iter().map(Buffer::bytes).sum();
        let idle_stock: u64 = self.idle.iter().filter(|idle| self.is_from_stock(idle)).map(Buffer::bytes).sum();
        if idle_stock == self.stock.end - self.stock.start { idle } else { idle - idle_stock }
    }

    /// Takes out the oldest idle buffer, or when only the stock is left, all of that.
    fn evict(&mut self) -> Vec<Buffer> {
        let evicted = match self.idle.iter().position(|idle| !self.is_from_stock(idle)) {
            Some(oldest) => vec![self.idle.remove(oldest)],
            None => {
                self.stock = 0..0;
                std::mem::take(&mut self.idle)
            }
        };
        for buffer in &evicted {
            self.held -= buffer.bytes();
            if buffer.bytes() == self.largest {
                self.largest = 0;
            }
        }
        evicted
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    #[test]
    fn the_stock_is_one_allocation_that_makes_way_only_when_all_of_it_is_idle() {
        let sizes = Arc::new(std::sync::Mutex::new(Vec::new()));
        let allocated = sizes.clone();
        let allocate = move |bytes| {
            allocated.lock().unwrap().push(bytes / GRAIN);
            Buffer::allocate(None, Tier::System, bytes, &AllocateOptions::default(), 1)
        };
        let pool = SlotPool::with_allocator(Box::new(allocate), 4 * GRAIN);
        pool.stock(GRAIN, 1, 3);
        let mut windows = Vec::from_iter((0..4).map(|_| pool.try_take(GRAIN, 1).unwrap()));
        windows.truncate(1);
        assert_eq!(pool.try_take(GRAIN, 2).err().map(|error| error.kind()), Some(ErrorKind::Busy));
        windows.clear();
        pool.try_take(GRAIN, 4).unwrap();
        assert_eq!((&sizes.lock().unwrap()[..], pool.peak()), (&[3, 1, 4][..], 4 * GRAIN));
    }
}
