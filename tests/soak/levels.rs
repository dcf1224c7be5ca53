//! What the process holds, and the rules for how that may change.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use kvferry::Tier;

use crate::common::driver::{has_gpu, sim};
use crate::common::pool::{Pool, run};
use crate::common::rig::{context, process_status, tier_pairs};

static HEAP_BYTES: AtomicI64 = AtomicI64::new(0);

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size() as i64, Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size() as i64, Relaxed);
        // SAFETY: likewise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[derive(Debug)]
pub struct Levels {
    heap_bytes: i64,
    /// Without the simulated GPU's memory, which is a shared mapping.
    resident_mib: i64,
    /// What `malloc` has handed out, to the driver too, and what it keeps free. They explain a rise of the above.
    #[expect(dead_code, reason = "it is only printed")]
    malloc_mib: [usize; 2],
    /// The library's own.
    threads: i64,
    /// Without those of the GPU's device files.
    descriptors: i64,
    /// The simulated driver's allocations, registrations, events and streams.
    driver_objects: i64,
}

/// Counts the entries of a folder in `/proc` that `wanted` picks.
fn count(folder: &str, wanted: impl Fn(std::path::PathBuf) -> std::io::Result<bool>) -> i64 {
    std::fs::read_dir(folder).unwrap().flatten().filter(|entry| wanted(entry.path()).unwrap_or(false)).count() as i64
}

impl Levels {
    /// The levels with no context, once the driver and the tests' own helpers have made what they keep.
    pub fn at_start() -> Self {
        // Otherwise each of the allocator's arenas keeps as much as the largest copy that a check ever made.
        // SAFETY: it only sets a threshold.
        unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) };
        let context = context(|_| {});
        for tiers in tier_pairs() {
            let [src, dst] = tiers.map(|tier: Tier| Pool::dense(&context, tier, "block dim", [1, 1, 1, 1, 1, 64]));
            run(&context, src.blocks(&[0]), dst.blocks(&[0])).unwrap();
        }
        drop(context);
        Self::now()
    }

    pub fn now() -> Self {
        // SAFETY: it only returns free pages to the system.
        unsafe { libc::malloc_trim(0) };
        // SAFETY: it only reads the allocator's totals.
        let malloc = unsafe { libc::mallinfo2() };
        let kinds = [c"device_allocations", c"registrations", c"events", c"streams"];
        Self {
            heap_bytes: HEAP_BYTES.load(Relaxed),
            resident_mib: process_status("RssAnon") as i64 >> 10,
            malloc_mib: [malloc.uordblks + malloc.hblkhd, malloc.fordblks].map(|bytes| bytes >> 20),
            threads: count("/proc/self/task", |task| Ok(std::fs::read(task.join("comm"))?.starts_with(b"kvferry"))),
            descriptors: count("/proc/self/fd", |entry| {
                let target = entry.read_link()?.to_string_lossy().into_owned();
                Ok(!target.starts_with("/dev/nvidia") && !target.contains("simgpu"))
            }),
            driver_objects: if sim::present() { kinds.map(sim::live).iter().sum() } else { 0 },
        }
    }

    /// Everything comes back to these levels once the last handle is freed.
    pub fn check_regained(&self) {
        // A real driver opens descriptors of its own as streams and sleepers are added, and keeps them.
        let drivers = if has_gpu() && !sim::present() { 64 } else { 0 };
        let began = Instant::now();
        loop {
            let now = Self::now();
            if now.threads == 0
                && now.descriptors <= self.descriptors + drivers
                && now.driver_objects <= self.driver_objects
                && now.heap_bytes <= self.heap_bytes + (16 << 10)
            {
                return crate::report(format_args!("{self:?} at the start, and {now:?} at the end"));
            }
            assert!(began.elapsed() < Duration::from_secs(30), "{self:?} at the start, but {now:?} at the end");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

/// Pools grow to the most that was ever in use, which has a bound. A leak passes any bound in a long run.
pub fn check_flat(empty: &Levels, levels: &[Levels]) {
    // By then, staging and the driver's own queues have mostly been made.
    let first = &levels[1];
    for now in levels {
        let flat = now.heap_bytes <= first.heap_bytes + (512 << 10)
            && now.resident_mib <= first.resident_mib + 256
            && now.threads <= 160
            && now.descriptors <= empty.descriptors + 128
            && now.driver_objects <= first.driver_objects + 512;
        assert!(flat, "from {first:?}, the process grew to {now:?}");
    }
}
