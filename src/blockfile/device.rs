//! The file interface. Everything above it is the same for a real file and for the simulators that tests put here.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

/// An open file. Reads and writes may be short, as the system calls are.
pub(super) trait Device: Send + Sync {
    fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize>;
    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<usize>;
    fn sync(&self) -> io::Result<()>;

    /// Sends later I/O through the page cache.
    fn leave_direct(&self) -> io::Result<()> {
        Ok(())
    }

    /// How to keep several operations in flight.
    fn depth(&self) -> Depth;
}

#[derive(Clone, Copy)]
pub(super) enum Depth {
    /// With io_uring on this descriptor, or with threads where that is refused.
    Ring(RawFd),
    /// Not at all, so that a seed fixes the order of operations.
    #[cfg(test)]
    None,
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

    fn depth(&self) -> Depth {
        Depth::Ring(self.as_raw_fd())
    }
}

/// How a file's payload has moved since it was opened. Bytes include each chunk's padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileCounters {
    /// Bytes read or written with direct I/O.
    pub direct_bytes: u64,
    /// Bytes read or written through the page cache.
    pub buffered_bytes: u64,
    /// Times that direct I/O was refused, so that the file went on with buffered I/O.
    pub direct_fallbacks: u64,
    /// Times that io_uring was refused, so that threads took its place.
    pub ring_fallbacks: u64,
}

/// A device whose reads and writes are whole, and which leaves direct I/O when that is refused.
pub(super) struct Channel {
    device: Arc<dyn Device>,
    opened_direct: bool,
    direct: AtomicBool,
    direct_bytes: AtomicU64,
    buffered_bytes: AtomicU64,
    direct_refused: AtomicBool,
    ring_refused: AtomicBool,
}

/// How a device was opened.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caching {
    Direct,
    Buffered,
    /// Buffered, because direct I/O was refused.
    Refused,
}

impl Channel {
    pub fn new(device: Arc<dyn Device>, caching: Caching) -> Self {
        Self {
            device,
            opened_direct: caching == Caching::Direct,
            direct: (caching == Caching::Direct).into(),
            direct_bytes: 0.into(),
            buffered_bytes: 0.into(),
            direct_refused: (caching == Caching::Refused).into(),
            ring_refused: false.into(),
        }
    }

    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    pub fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let ended =
            |at| io::Error::new(io::ErrorKind::UnexpectedEof, format!("the file is truncated before byte {at}"));
        self.repeat(bytes.len(), offset, |done, at| self.device.read(&mut bytes[done..], at), ended)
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
        // Not `self.direct`: another thread may have left direct I/O since this one was refused.
        let mut may_fall_back = self.opened_direct;
        let mut done = 0;
        while done < length {
            let at = offset + done as u64;
            match step(done, at) {
                Ok(0) => return Err(ended(at)),
                Ok(moved) => {
                    self.count(moved);
                    done += moved;
                }
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) && may_fall_back => {
                    may_fall_back = false;
                    self.device.leave_direct()?;
                    self.direct.store(false, Relaxed);
                    self.direct_refused.store(true, Relaxed);
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    pub fn count(&self, bytes: usize) {
        let counter = if self.direct.load(Relaxed) { &self.direct_bytes } else { &self.buffered_bytes };
        counter.fetch_add(bytes as u64, Relaxed);
    }

    pub fn ring_refused(&self) -> bool {
        self.ring_refused.load(Relaxed)
    }

    pub fn refuse_ring(&self) {
        self.ring_refused.store(true, Relaxed);
    }

    pub fn counters(&self) -> FileCounters {
        FileCounters {
            direct_bytes: self.direct_bytes.load(Relaxed),
            buffered_bytes: self.buffered_bytes.load(Relaxed),
            direct_fallbacks: self.direct_refused.load(Relaxed).into(),
            ring_fallbacks: self.ring_refused().into(),
        }
    }
}
