//! Reading a shard's payload: through the page cache, or on request around it where it is not cached.

use std::fs::File;
use std::io::ErrorKind;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rustix::fs::{Advice, OFlags};

use super::pieces::Reads;
use super::residency::Residency;
use super::shard::Shard;
use crate::error::{Error, Result, error};
use crate::io::channel::{Caching, Channel, open_direct};

/// Direct reads are aligned to this in the file and in memory. A disk that wants more refuses them, and is read
/// through the cache.
const DIRECT_ALIGN: usize = 4096;

/// What a slot needs beyond a piece's bytes: a direct read starts at an aligned address and widens at both ends.
pub(super) const SLACK: u64 = 3 * DIRECT_ALIGN as u64;

/// The widest element. Staged bytes start at a multiple of it.
const ELEMENT_ALIGN: usize = 8;

/// What a load does to the page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PageCache {
    /// The kernel reads each page once, however many processes ask for it at a time.
    Fill,
    /// What it lacks is read directly.
    Bypass,
    /// The same, and what it has is dropped once it is read.
    Release,
}

impl PageCache {
    /// From the options' two flags.
    pub fn of(release: bool, bypass: bool) -> Self {
        match (release, bypass) {
            (true, _) => Self::Release,
            (false, true) => Self::Bypass,
            (false, false) => Self::Fill,
        }
    }
}

/// An open shard. Many threads read through one.
pub(super) struct Reader {
    file: Arc<File>,
    cached: Channel,
    residency: Residency,
    /// Opened at the first cold read. If that fails, the page cache serves.
    direct: OnceLock<Option<Channel>>,
}

/// Where staged bytes start in their slot, and how they came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Staged {
    pub start: usize,
    pub direct: bool,
}

impl Reader {
    pub fn open(shard: &Shard, page_cache: PageCache) -> Result<Self> {
        let file = Arc::new(shard.reopen(OFlags::empty())?);
        let in_memory = rustix::fs::fstatfs(&file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC);
        let is_always_buffered = in_memory || page_cache == PageCache::Fill;
        let residency = if is_always_buffered { Residency::Unknown } else { Residency::new(shard, &file) };
        Ok(Self { cached: Channel::new(file.clone(), Caching::Buffered), file, residency, direct: OnceLock::new() })
    }

    /// Whether `reads` should bypass the page cache.
    pub fn is_cold(&self, reads: &Reads) -> bool {
        let middle = reads.offsets[reads.offsets.len() / 2];
        !self.direct_refused() && self.residency.is_cold(middle..middle + reads.length)
    }

    /// Whether the file system has refused direct I/O.
    pub fn direct_refused(&self) -> bool {
        self.direct.get().is_some_and(|direct| direct.as_ref().is_none_or(Channel::direct_refused))
    }

    /// Lays `reads` end to end in `slot`, which is page-aligned and has [`SLACK`] to spare.
    pub fn stage(&self, shard: &Shard, reads: &Reads, cold: bool, slot: &mut [u8]) -> Result<Staged> {
        let open = || {
            let (file, caching) = open_direct(|flags| shard.reopen(flags)).ok()?;
            Some(Channel::new(Arc::new(file), caching))
        };
        if cold && let Some(channel) = self.direct.get_or_init(open) {
            let start = read_aligned(channel, reads, slot).map_err(|cause| self.failure(shard, cause))?;
            return Ok(Staged { start, direct: channel.is_direct() });
        }
        self.read_buffered(shard, reads, slot)?;
        Ok(Staged { start: 0, direct: false })
    }

    /// Lays `reads` end to end at the start of `memory`, through the page cache.
    pub fn read_buffered(&self, shard: &Shard, reads: &Reads, memory: &mut [u8]) -> Result<()> {
        let length = reads.length as usize;
        for (&offset, run) in reads.offsets.iter().zip(memory[..reads.offsets.len() * length].chunks_mut(length)) {
            self.cached.read(run, offset).map_err(|cause| self.failure(shard, cause))?;
        }
        Ok(())
    }

    /// Drops `range` from the page cache, as far as it is clean and nobody has it mapped.
    pub fn release(&self, range: Range<u64>) {
        if let Some(length) = NonZeroU64::new(range.end.saturating_sub(range.start)) {
            let _ = rustix::fs::fadvise(&self.file, range.start, Some(length), Advice::DontNeed);
        }
    }

    /// To be called after the last read: a file that was rewritten meanwhile gave a mix of old and new bytes.
    pub fn check_unchanged(&self, shard: &Shard) -> Result<()> {
        shard.check_unchanged(&self.file)
    }

    fn failure(&self, shard: &Shard, cause: std::io::Error) -> Error {
        match shard.check_unchanged(&self.file) {
            Err(change) => change,
            Ok(()) if cause.kind() == ErrorKind::UnexpectedEof => error!(Corrupt, "the file is truncated"),
            Ok(()) => Error::io("cannot read the file", cause),
        }
    }
}

/// Returns where in `slot` the bytes start. A lone, aligned read stays where it lands, and others are moved up close.
fn read_aligned(channel: &Channel, reads: &Reads, slot: &mut [u8]) -> std::io::Result<usize> {
    let length = reads.length as usize;
    for (index, &offset) in reads.offsets.iter().enumerate() {
        let head = (offset % DIRECT_ALIGN as u64) as usize;
        let landing = (index * length).next_multiple_of(DIRECT_ALIGN);
        let window = &mut slot[landing..][..(head + length).next_multiple_of(DIRECT_ALIGN)];
        channel.read_at_least(head + length, window, offset - head as u64)?;
        if reads.offsets.len() == 1 && head.is_multiple_of(ELEMENT_ALIGN) {
            return Ok(head);
        }
        slot.copy_within(landing + head..landing + head + length, index * length);
    }
    Ok(0)
}
