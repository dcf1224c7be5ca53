//! The file interface. Everything above it is the same for a real file and for the simulators that tests put here.
//!
//! Direct I/O is a wish. Once it is refused, at the open or at any read or write, the file uses the page cache for good.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use super::ring::IdleRings;
use crate::error::{Result, error};
use crate::metrics::counters::Counter;
use crate::sync::Mutex;

/// An open file. Reads and writes may be short, as the system calls are.
pub(crate) trait Device: Send + Sync {
    fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize>;
    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<usize>;
    fn sync(&self) -> io::Result<()>;

    /// Sends later I/O through the page cache.
    fn leave_direct(&self) -> io::Result<()> {
        Ok(())
    }

    /// What io_uring may read and write. Without one, operations run one at a time and in order.
    fn descriptor(&self) -> Option<RawFd>;
}

impl Device for File {
    fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read_at(bytes, offset)
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        self.write_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn leave_direct(&self) -> io::Result<()> {
        Ok(fcntl_setfl(self, fcntl_getfl(self)? - OFlags::DIRECT)?)
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.as_raw_fd())
    }
}

/// How a device was opened.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caching {
    Direct,
    Buffered,
    /// Buffered, because direct I/O was refused.
    Refused,
}

/// Whether direct I/O that failed so may work through the page cache. `EFAULT` is how memory that a disk's DMA cannot
/// reach shows, as some drivers' pinned memory does.
pub(crate) fn is_refusal(errno: Option<i32>) -> bool {
    matches!(errno, Some(libc::EINVAL | libc::EOPNOTSUPP | libc::EFAULT))
}

/// Opens a file for direct I/O if its file system has that. `open` adds the flags that it is given to its own.
pub(crate) fn open_direct(open: impl Fn(OFlags) -> Result<File>) -> Result<(File, Caching)> {
    match open(OFlags::DIRECT) {
        Err(cause) if is_refusal(cause.raw_os_error()) => Ok((open(OFlags::empty())?, Caching::Refused)),
        opened => Ok((opened?, Caching::Direct)),
    }
}

/// A device whose reads and writes are whole, and which leaves direct I/O when that is refused.
pub(crate) struct Channel {
    device: Arc<dyn Device>,
    opened_direct: bool,
    direct_refused: AtomicBool,
    /// The kernel reports lost writes to one flush only, so the first failure is kept.
    flushed: Mutex<Result<()>>,
    pub(super) idle_rings: IdleRings,
}

impl Channel {
    pub fn new(device: Arc<dyn Device>, caching: Caching) -> Self {
        let (opened_direct, direct_refused) = (caching == Caching::Direct, (caching == Caching::Refused).into());
        Self { device, opened_direct, direct_refused, flushed: Mutex::new(Ok(())), idle_rings: IdleRings::default() }
    }

    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    pub fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_at_least(bytes.len(), bytes, offset)
    }

    /// For a direct read that was widened to whole pages, and so may reach past the end of the file.
    pub fn read_at_least(&self, needed: usize, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let ended =
            |at| io::Error::new(io::ErrorKind::UnexpectedEof, format!("the file is truncated before byte {at}"));
        self.repeat(needed, offset, |done, at| self.device.read(&mut bytes[done..], at), ended)
    }

    pub fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let ended = |at| io::Error::new(io::ErrorKind::WriteZero, format!("the disk accepts nothing at byte {at}"));
        self.repeat(bytes.len(), offset, |done, at| self.device.write(&bytes[done..], at), ended)
    }

    fn repeat(
        &self,
        length: usize,
        offset: u64,
        mut step: impl FnMut(usize, u64) -> io::Result<usize>,
        ended: impl Fn(u64) -> io::Error,
    ) -> io::Result<()> {
        // Not `is_direct`: another thread may have left direct I/O since this one was refused.
        let mut may_fall_back = self.opened_direct;
        let mut done = 0;
        while done < length {
            let at = offset + done as u64;
            match step(done, at) {
                Ok(0) => return Err(ended(at)),
                Ok(moved) => done += moved,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) if may_fall_back && is_refusal(cause.raw_os_error()) => {
                    may_fall_back = false;
                    self.device.leave_direct()?;
                    self.direct_refused.store(true, Relaxed);
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    /// Has the page cache start to fetch a range. It is only a hint.
    pub fn prefetch(&self, range: Range<u64>) {
        if let Some(descriptor) = self.device.descriptor() {
            let (offset, length) = (range.start as libc::off_t, (range.end - range.start) as libc::off_t);
            // SAFETY: the device keeps the descriptor open, and no memory is passed.
            unsafe { libc::posix_fadvise(descriptor, offset, length, libc::POSIX_FADV_WILLNEED) };
        }
    }

    pub fn flush(&self) -> Result<()> {
        self.flush_with(|| self.device.sync())
    }

    /// Counts `sync` as a flush, whose failure every later one repeats.
    pub fn flush_with(&self, sync: impl FnOnce() -> io::Result<()>) -> Result<()> {
        let mut flushed = self.flushed.lock();
        if flushed.is_ok() {
            *flushed = sync().map_err(|cause| {
                let errno = cause.raw_os_error().unwrap_or(libc::EIO);
                error!(Io, "a flush failed: {cause}; blocks written since the last good flush may be lost")
                    .with_errno(errno)
            });
        }
        flushed.clone()
    }

    pub fn is_direct(&self) -> bool {
        self.opened_direct && !self.direct_refused()
    }

    pub fn direct_refused(&self) -> bool {
        self.direct_refused.load(Relaxed)
    }

    /// What its bytes count as.
    pub fn counter(&self) -> Counter {
        if self.is_direct() { Counter::DirectIoBytes } else { Counter::BufferedIoBytes }
    }
}
