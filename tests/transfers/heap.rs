//! An allocator that counts, and that can refuse a large request.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};

/// The size from which an allocation counts as sized by the input.
const LARGE: usize = 256 << 10;

static LIVE: AtomicIsize = AtomicIsize::new(0);
static TOTAL: AtomicUsize = AtomicUsize::new(0);
static UNTIL_REFUSAL: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: every call goes to the system's allocator, or fails as an allocator may.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() >= LARGE && UNTIL_REFUSAL.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1) {
            return std::ptr::null_mut();
        }
        LIVE.fetch_add(layout.size() as isize, Relaxed);
        TOTAL.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: likewise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn live_bytes() -> isize {
    LIVE.load(Relaxed)
}

/// The bytes that the process allocates during `work`.
pub fn allocated_by(work: impl FnOnce()) -> usize {
    let before = TOTAL.load(Relaxed);
    work();
    TOTAL.load(Relaxed) - before
}

/// Runs `work` with the process's `nth` large allocation refused. `None` if it made fewer.
pub fn refusing<T>(nth: usize, work: impl FnOnce() -> T) -> Option<T> {
    UNTIL_REFUSAL.store(nth, Relaxed);
    let result = work();
    (UNTIL_REFUSAL.swap(0, Relaxed) == 0).then_some(result)
}
