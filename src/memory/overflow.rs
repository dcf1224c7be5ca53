//! Shares out the granules of a packed pool with a budget, in the one process that writes it.

use crate::codec::granules::{FreeGranules, Granules};
use crate::error::{Result, error, try_collect};
use crate::sync::{Condvar, Mutex, Process};

pub(crate) struct OverflowHeap {
    state: Mutex<HeapState>,
    turn_ended: Condvar,
    process: Process,
}

struct HeapState {
    free: FreeGranules,
    /// For each block.
    is_being_written: Vec<bool>,
}

/// The right to write some blocks. Without it, one writer could free granules that another is still filling, and so
/// damage the third block that gets them.
pub(crate) struct WriteTurn<'a> {
    heap: &'a OverflowHeap,
    blocks: &'a [u64],
}

/// The granules that a write lacks, and those that are free.
pub(crate) struct Shortfall {
    pub needed: u64,
    pub free: u64,
}

impl OverflowHeap {
    pub fn new(granules: u32, blocks: u64) -> Result<Self> {
        let is_being_written = try_collect((0..blocks as usize).map(|_| false), "blocks")?;
        let state = Mutex::new(HeapState { free: FreeGranules::all(granules), is_being_written });
        Ok(Self { state, turn_ended: Condvar::default(), process: Process::current() })
    }

    /// Refuses a forked child, whose list of free granules would part from its parent's.
    pub fn check_process(&self) -> Result<()> {
        if self.process.is_current() {
            return Ok(());
        }
        Err(error!(Unsupported, "a pool with a budget is written only by the process that made it, not after a fork"))
    }

    /// Waits until nobody writes any of `blocks`. Hold no other turn and no staging meanwhile.
    pub fn take_turn<'a>(&'a self, blocks: &'a [u64]) -> WriteTurn<'a> {
        let mut state = self.state.lock();
        let is_taken = |state: &mut HeapState| blocks.iter().any(|&block| state.is_being_written[block as usize]);
        self.turn_ended.wait_while(&mut state, is_taken);
        blocks.iter().for_each(|&block| state.is_being_written[block as usize] = true);
        WriteTurn { heap: self, blocks }
    }
}

impl WriteTurn<'_> {
    /// Gives each of these packets its count of granules, or changes nothing if too few are free.
    ///
    /// # Safety
    /// `granules` must be the heap's, and the packets those of the turn's blocks.
    pub unsafe fn make_room(&self, granules: &Granules, wanted: &[(u64, usize)]) -> Result<(), Shortfall> {
        // SAFETY: the caller vouches for the packets. Only the turn's holder changes their chains, which all end.
        let held = |packet: u64| unsafe { granules.chain(packet) }.count();
        let growth: i64 = wanted.iter().map(|&(packet, count)| count as i64 - held(packet) as i64).sum();
        let free = &mut self.heap.state.lock().free;
        if growth > free.count().into() {
            return Err(Shortfall { needed: growth as u64, free: free.count().into() });
        }
        // Those that shrink go first, since the others may need what they give back.
        let shrinking = wanted.iter().filter(|&&(packet, count)| count < held(packet));
        let growing = wanted.iter().filter(|&&(packet, count)| count > held(packet));
        for &(packet, count) in shrinking.chain(growing) {
            // SAFETY: likewise, and this is the heap's only list.
            unsafe { granules.resize(packet, count, free) };
        }
        Ok(())
    }
}

impl Drop for WriteTurn<'_> {
    fn drop(&mut self) {
        let mut state = self.heap.state.lock();
        self.blocks.iter().for_each(|&block| state.is_being_written[block as usize] = false);
        self.heap.turn_ended.notify_all();
    }
}
