//! An allocator that counts, and that can refuse a large request.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use super::countdown::Countdown;

/// The size from which an allocation counts as sized by the input.
pub const LARGE: usize = 128 << 10;

pub static COUNTDOWN: Countdown = Countdown::new();
static LIVE: AtomicI64 = AtomicI64::new(0);
static LARGE_ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

/// Counts a block's change of size, unless it is refused.
fn grant(old: usize, new: usize) -> bool {
    if new >= LARGE && new > old {
        LARGE_ALLOCATIONS.fetch_add(1, Relaxed);
        if COUNTDOWN.picks() {
            return false;
        }
    }
    LIVE.fetch_add(new as i64 - old as i64, Relaxed);
    true
}

// SAFETY: every call goes to the system's allocator, or fails as an allocator may.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        if grant(0, layout.size()) { unsafe { System.alloc(layout) } } else { std::ptr::null_mut() }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: likewise.
        if grant(layout.size(), size) { unsafe { System.realloc(pointer, layout, size) } } else { std::ptr::null_mut() }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        grant(layout.size(), 0);
        // SAFETY: likewise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn live_bytes() -> i64 {
    LIVE.load(Relaxed)
}

pub fn large_allocations() -> u64 {
    LARGE_ALLOCATIONS.load(Relaxed)
}
