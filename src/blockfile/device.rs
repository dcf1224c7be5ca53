//! The file interface. Everything above it is the same for a real file and for the simulators that tests put here.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use crate::error::{Result, error};
use crate::sync::Mutex;

/// An open file. Reads and writes may be short, as the system calls are.
pub(super) trait Device: Send + Sync {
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

/// A device whose reads and writes are whole, and which leaves direct I/O when that is refused.
pub(super) struct Channel {
    device: Arc<dyn Device>,
    opened_direct: bool,
    direct_refused: AtomicBool,
    ring_refused: AtomicBool,
    /// The kernel reports lost writes to one flush only, so the first failure is kept.
    flushed: Mutex<Result<()>>,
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
            direct_refused: (caching == Caching::Refused).into(),
            ring_refused: false.into(),
            flushed: Mutex::new(Ok(())),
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
        // Not `is_direct`: another thread may have left direct I/O since this one was refused.
        let mut may_fall_back = self.opened_direct;
        let mut done = 0;
        while done < length {
            let at = offset + done as u64;
            match step(done, at) {
                Ok(0) => return Err(ended(at)),
                Ok(moved) => done += moved,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) && may_fall_back => {
                    may_fall_back = false;
                    self.device.leave_direct()?;
                    self.direct_refused.store(true, Relaxed);
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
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

    pub fn ring_refused(&self) -> bool {
        self.ring_refused.load(Relaxed)
    }

    pub fn refuse_ring(&self) {
        self.ring_refused.store(true, Relaxed);
    }
}
