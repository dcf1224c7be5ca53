//! An allocator that counts. Read it only inside `in_child`, where one test has the process to itself.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};

static LIVE: AtomicIsize = AtomicIsize::new(0);
static TOTAL: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The main thread is the harness's. It allocates after it has started a test, which on a busy machine is any time.
    static IS_COUNTED: bool = rustix::thread::gettid() != rustix::process::getpid();
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if IS_COUNTED.with(|counted| *counted) {
            LIVE.fetch_add(layout.size() as isize, Relaxed);
            TOTAL.fetch_add(layout.size(), Relaxed);
            ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        }
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        if IS_COUNTED.with(|counted| *counted) {
            LIVE.fetch_sub(layout.size() as isize, Relaxed);
        }
        // SAFETY: likewise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn live_bytes() -> isize {
    LIVE.load(Relaxed)
}

/// How often this thread allocates during `work`.
pub fn allocations_by(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

/// The bytes that the process allocates during `work`.
pub fn allocated_by(work: impl FnOnce()) -> usize {
    let before = TOTAL.load(Relaxed);
    work();
    TOTAL.load(Relaxed) - before
}
