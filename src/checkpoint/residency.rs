//! Whether a range of a file is in the page cache.
//!
//! `cachestat` would be simpler, but it sees nothing through overlayfs, where containers keep their models.

use std::fs::File;
use std::io::IoSliceMut;
use std::ops::Range;

use rustix::fs::{Advice, OFlags};
use rustix::io::{Errno, ReadWriteFlags};
use rustix::mm::{MapFlags, ProtFlags};

use super::shard::Shard;

/// Pages that stand for a range. The cache fills and empties in long runs, so a few say as much as all.
const SAMPLE_PAGES: usize = 16;

pub(super) enum Residency {
    Mapped(Mapping),
    /// Linux answers `mincore` truthfully only to those who own a file or may write it. Others learn from a read
    /// that refuses to wait.
    Probed(File),
    /// Ordinary reads are right wherever nothing can be learned.
    Unknown,
}

impl Residency {
    pub fn new(shard: &Shard, file: &File) -> Self {
        Mapping::new(file, shard.bytes).map_or_else(|| Self::probed(shard), Self::Mapped)
    }

    pub fn probed(shard: &Shard) -> Self {
        let Ok(file) = shard.reopen(OFlags::empty()) else { return Self::Unknown };
        // A probe that misses starts a read, which this keeps to one page.
        let _ = rustix::fs::fadvise(&file, 0, None, Advice::Random);
        Self::Probed(file)
    }

    /// Whether most of `range`, which is not empty, would have to come from the disk.
    pub fn is_cold(&self, range: Range<u64>) -> bool {
        let length = range.end - range.start;
        match self {
            Self::Mapped(mapping) => {
                let page = rustix::param::page_size() as u64;
                let pages = length.div_ceil(page).min(SAMPLE_PAGES as u64);
                let first = (range.start + length.saturating_sub(pages * page) / 2) / page;
                mapping.resident(first, pages as usize).is_some_and(|resident| 2 * resident <= pages as usize)
            }
            Self::Probed(file) => {
                // A fixed place would find the page that the last load's probe brought in.
                let offset = range.start + getrandom::u64().unwrap_or(0) % length;
                let read = rustix::io::preadv2(file, &mut [IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT);
                read == Err(Errno::AGAIN)
            }
            Self::Unknown => false,
        }
    }
}

/// A mapping that is only ever asked about. Nothing touches it, so a truncated file cannot raise SIGBUS.
pub(super) struct Mapping {
    address: usize,
    length: usize,
}

impl Mapping {
    /// Nothing if the file cannot be mapped, or the kernel claims that a page far past its end is cached.
    fn new(file: &File, bytes: u64) -> Option<Self> {
        // Further than the largest folio can reach beyond the end.
        const BEYOND: u64 = 1 << 30;
        let page = rustix::param::page_size() as u64;
        let absent_page = (bytes + BEYOND) / page;
        let length = usize::try_from((absent_page + 1) * page).ok()?;
        // SAFETY: the kernel picks a free address, and the mapping allows no access.
        let mapped =
            unsafe { rustix::mm::mmap(std::ptr::null_mut(), length, ProtFlags::empty(), MapFlags::SHARED, file, 0) };
        let mapping = Self { address: mapped.ok()? as usize, length };
        (mapping.resident(absent_page, 1) == Some(0)).then_some(mapping)
    }

    fn resident(&self, first_page: u64, pages: usize) -> Option<usize> {
        let page = rustix::param::page_size();
        let states = &mut [0u8; SAMPLE_PAGES][..pages];
        let start = self.address + first_page as usize * page;
        // SAFETY: the call writes one byte a page, and `states` has that many. It checks the range itself.
        let status = unsafe { libc::mincore(start as *mut _, pages * page, states.as_mut_ptr()) };
        (status == 0).then(|| states.iter().filter(|&state| state & 1 == 1).count())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and nothing refers into it.
        let _ = unsafe { rustix::mm::munmap(self.address as *mut _, self.length) };
    }
}
