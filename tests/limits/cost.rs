//! What a piece of work costs the whole process: allocations, heap bytes and, under callgrind, instructions.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// Set by `make test-limits` to callgrind's output file, beside which each call of `measured` leaves a numbered one.
const CALLGRIND: &str = "KVFERRY_CALLGRIND_OUT";

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
static LIVE: AtomicU64 = AtomicU64::new(0);
static PEAK: AtomicU64 = AtomicU64::new(0);

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let bytes = layout.size() as u64;
        ALLOCATIONS.fetch_add(1, Relaxed);
        PEAK.fetch_max(LIVE.fetch_add(bytes, Relaxed).wrapping_add(bytes), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size() as u64, Relaxed);
        // SAFETY: likewise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub allocations: u64,
    pub peak_bytes: u64,
    pub instructions: Option<u64>,
}

/// The right to run, which one test has at a time. It counts the measurements so far.
pub struct Meter(MutexGuard<'static, u64>);

impl Meter {
    pub fn take() -> Self {
        static TURN: Mutex<u64> = Mutex::new(0);
        Self(TURN.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn cost(&mut self, mut work: impl FnMut()) -> Cost {
        let (allocations, live) = (ALLOCATIONS.load(Relaxed), LIVE.load(Relaxed));
        PEAK.store(live, Relaxed);
        *self.0 += 1;
        measured(&mut work);
        let (allocations, peak_bytes) = (ALLOCATIONS.load(Relaxed) - allocations, PEAK.load(Relaxed) - live);
        Cost { allocations, peak_bytes, instructions: instructions(*self.0) }
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured(work: &mut dyn FnMut()) {
    work();
    std::hint::black_box(());
}

pub fn counts_instructions() -> bool {
    std::env::var_os(CALLGRIND).is_some()
}

fn instructions(number: u64) -> Option<u64> {
    let Ok(output) = std::env::var(CALLGRIND) else {
        static SAID: Once = Once::new();
        // Past the harness's capture, so that it shows for tests that pass.
        let line = b"skipped: the limits' counts of instructions, which `make test-limits` takes\n";
        SAID.call_once(|| std::io::Write::write_all(&mut std::io::stderr(), line).unwrap());
        return None;
    };
    let dump = std::fs::read_to_string(format!("{output}.{number}")).unwrap();
    Some(dump.lines().find_map(|line| line.strip_prefix("totals: ")).unwrap().trim().parse().unwrap())
}
