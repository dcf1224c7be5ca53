//! Counts everything that could leak.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use crate::common::driver::sim;
use crate::faults::{heap, system};

const IN_DRIVER: [&CStr; 12] = [
    c"device_allocations",
    c"registrations",
    c"imports",
    c"mappings",
    c"handles",
    c"reservations",
    c"events",
    c"streams",
    c"modules",
    c"graphs",
    c"user_objects",
    c"context_retains",
];
const IN_PROCESS: [&CStr; 3] = [c"threads", c"descriptors", c"mapped bytes"];
/// A context's last thread may still be on its way out.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Census {
    counts: [i64; IN_DRIVER.len() + IN_PROCESS.len()],
    heap_bytes: i64,
}

fn entries(folder: &str) -> impl Iterator<Item = std::path::PathBuf> {
    std::fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path())
}

/// Those that the library names, and those that have not yet named themselves.
fn threads() -> usize {
    let name = |task: std::path::PathBuf| std::fs::read_to_string(task.join("comm")).ok();
    entries("/proc/self/task")
        .filter_map(name)
        .filter(|name| !name.starts_with("simgpu") && !name.starts_with("iou-"))
        .count()
}

impl Census {
    pub fn take() -> Self {
        let in_process = [threads() as i64, entries("/proc/self/fd").count() as i64, system::mapped_bytes()];
        let in_driver = IN_DRIVER.map(sim::live);
        let mut counts = in_process.into_iter().chain(in_driver);
        Self { counts: std::array::from_fn(|_| counts.next().unwrap()), heap_bytes: heap::live_bytes() }
    }

    /// Waits until nothing is more than it was, and gives the heap's growth, which may be a table's that stays.
    pub fn check(&self) -> i64 {
        let start = Instant::now();
        loop {
            let now = Self::take();
            let mut kinds = IN_PROCESS.iter().chain(&IN_DRIVER).zip(self.counts.iter().zip(now.counts));
            let Some((kind, (before, after))) = kinds.find(|(_, (before, after))| after > *before) else {
                return now.heap_bytes - self.heap_bytes;
            };
            assert!(start.elapsed() < PATIENCE, "{kind:?} leaked: there were {before}, and are {after}");
            std::thread::sleep(Duration::from_micros(500));
        }
    }
}
