//! Anonymous host memory, on huge pages where the system grants them.

use std::ffi::c_void;
use std::ptr::null_mut;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use rustix::param::page_size;

use super::numa::{self, Binding};
use crate::error::{Error, Result};
use crate::sync::{Process, without_host_signals};

const HUGE_PAGE: u64 = 2 << 20;
/// The least that one more thread is started to touch (`load_tmpfs`).
const TOUCH_SHARE: u64 = 8 << 20;

/// Zeroed pages, unmapped on drop. The size is rounded up to a page and no further.
pub(super) struct Mapping {
    address: u64,
    bytes: u64,
    /// The one process that has the pages, if forked children do not.
    only_in: Option<Process>,
    /// Set if a NUMA node was asked for.
    binding: Option<Binding>,
}

impl Mapping {
    pub fn new(bytes: u64, alignment: u64, numa_node: Option<u32>) -> Result<Self> {
        let page = page_size() as u64;
        let alignment = alignment.max(if bytes >= HUGE_PAGE { HUGE_PAGE } else { page });
        let (rounded, slack) = (bytes.next_multiple_of(page), alignment - page);
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that nothing uses.
        let start = unsafe { mmap_anonymous(null_mut(), (rounded + slack) as usize, protection, MapFlags::PRIVATE) }
            .map_err(|cause| Error::io(format_args!("allocating {bytes} bytes of host memory"), cause))?
            as u64;
        let address = start.next_multiple_of(alignment);
        let own = |address, bytes| Self { address, bytes, only_in: None, binding: None };
        drop(own(start, address - start));
        drop(own(address + rounded, slack - (address - start)));
        let mut mapping = own(address, rounded);
        // Huge pages are a wish: a kernel without them refuses, and small pages serve.
        // SAFETY: the range is this mapping, and the advice does not change its contents.
        _ = unsafe { madvise(address as *mut c_void, rounded as usize, Advice::LinuxHugepage) };
        if let Some(node) = numa_node {
            mapping.binding = Some(numa::bind(address, rounded, node)?);
        }
        Ok(mapping)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// For pages that will be pinned. A fork would copy them all since Linux 5.9, and before that the parent's next
    /// write would move it off the page that the GPU uses.
    pub fn withhold_from_forks(&mut self) -> Result<()> {
        self.only_in = Some(Process::current());
        // SAFETY: the range is this mapping, and the advice does not change its contents.
        unsafe { madvise(self.address as *mut c_void, self.bytes as usize, Advice::LinuxDontFork) }
            .map_err(|cause| Error::io("keeping pinned memory out of forks", cause))
    }

    /// Whether this is a forked child that does not have the pages. Their addresses may be in other use.
    pub fn is_absent(&self) -> bool {
        self.only_in.is_some_and(|process| !process.is_current())
    }

    /// The NUMA node that all its pages come from, if there is one.
    pub fn node(&self) -> Option<u32> {
        match self.binding {
            Some(Binding::Bound(node)) => Some(node),
            _ => None,
        }
    }

    /// Why it is not bound to the NUMA node that was asked for.
    pub fn numa_warning(&self) -> Option<&str> {
        match &self.binding {
            Some(Binding::Refused(warning)) => Some(warning),
            _ => None,
        }
    }

    /// Faults the pages in from several threads. Pinning would do it from one, which is most of its cost.
    ///
    /// They write, since `MADV_POPULATE_WRITE` holds a lock that starting the next thread needs.
    pub fn touch(&self, threads: usize) {
        let share = self.bytes.div_ceil(threads as u64).max(TOUCH_SHARE).next_multiple_of(HUGE_PAGE);
        let touch = move |start: u64| {
            for offset in (start..self.bytes.min(start + share)).step_by(page_size()) {
                // SAFETY: the byte is inside this mapping, which is still all zero.
                unsafe { ((self.address + offset) as *mut u8).write_volatile(0) };
            }
        };
        std::thread::scope(|scope| {
            for start in (share..self.bytes).step_by(share as usize) {
                // Pages that no thread could be started for fault when they are pinned.
                _ = without_host_signals(|| std::thread::Builder::new().spawn_scoped(scope, move || touch(start)));
            }
            touch(0);
        });
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.bytes > 0 && !self.is_absent() {
            // SAFETY: the pages are ours, and nothing refers to them any more.
            _ = unsafe { munmap(self.address as *mut c_void, self.bytes as usize) };
        }
    }
}
