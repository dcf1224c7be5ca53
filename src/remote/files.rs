//! The file descriptors that travel with a descriptor: sealed memory files, and leases.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::mpsc::{Sender, channel};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::descriptor::FileId;
use crate::error::{Error, Result, error, require};
use crate::memory::{Tier, check_room, check_size_limit};

pub(super) fn identify(file: impl AsFd) -> Result<FileId> {
    let stat = fs::fstat(file).map_err(|cause| Error::io("cannot examine a file descriptor", cause))?;
    Ok(FileId { device: stat.st_dev, inode: stat.st_ino })
}

/// Refuses `fds[index]` unless it is the file that was exported.
pub(super) fn expect<'a>(fds: &[BorrowedFd<'a>], index: usize, id: FileId) -> Result<BorrowedFd<'a>> {
    let file = fds[index];
    require!(
        identify(file)? == id,
        "fds[{index}] (number {}) is not the file that was exported with these bytes; send the export's file \
         descriptors over a Unix socket, in their order",
        file.as_raw_fd()
    );
    Ok(file)
}

pub(super) fn duplicate(file: impl AsFd) -> Result<OwnedFd> {
    file.as_fd().try_clone_to_owned().map_err(|cause| Error::io("cannot duplicate a file descriptor", cause))
}

/// A memory file, mapped whole. It has no name, so it ends with its last user however that exits, and its size is
/// sealed, so no holder can make another's access fault.
pub(super) struct Pool {
    file: OwnedFd,
    base: NonNull<u8>,
    len: usize,
    pub writable: bool,
}

// SAFETY: the mapping belongs to no thread, and this type never touches its bytes.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

impl Pool {
    /// A pool that is to be system or pinned memory, as `tier` says.
    pub fn create(bytes: u64, tier: Tier) -> Result<Self> {
        check_room(bytes, tier, None).map_err(|cause| cause.within("a shared pool"))?;
        let length = bytes.max(1).next_multiple_of(rustix::param::page_size() as u64);
        check_size_limit(length).map_err(|cause| cause.within("a shared pool"))?;
        let failed = |cause| Error::io(format_args!("cannot create a shared pool of {bytes} bytes"), cause);
        let file = fs::memfd_create("kvferry", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).map_err(failed)?;
        fs::ftruncate(&file, length).map_err(failed)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).map_err(failed)?;
        // Otherwise anyone with a read-only descriptor could reopen it for writing through /proc.
        fs::fchmod(&file, Mode::RUSR | Mode::RGRP | Mode::ROTH).map_err(failed)?;
        Self::map(file, true)
    }

    pub fn open(file: BorrowedFd<'_>, writable: bool) -> Result<Self> {
        let sealed = match fs::fcntl_get_seals(file) {
            Ok(seals) => seals.contains(SealFlags::SHRINK),
            Err(rustix::io::Errno::INVAL) => false,
            Err(cause) => return Err(Error::io("cannot examine a file descriptor", cause)),
        };
        require!(sealed, "file descriptor {} is not a sealed memory file, so not a shared pool", file.as_raw_fd());
        Self::map(duplicate(file)?, writable)
    }

    fn map(file: OwnedFd, writable: bool) -> Result<Self> {
        let failed = |cause| Error::io("cannot map a shared pool", cause);
        let len = fs::fstat(&file).map_err(failed)?.st_size as usize;
        let protection = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let base = unsafe { mm::mmap(null_mut(), len, protection, MapFlags::SHARED, &file, 0) }.map_err(failed)?;
        // SAFETY: the range was just mapped, and this advice changes no byte. Not every kernel takes it.
        _ = unsafe { mm::madvise(base, len, mm::Advice::LinuxHugepage) };
        let base = NonNull::new(base.cast()).ok_or_else(|| error!(Internal, "mmap returned address 0"))?;
        Ok(Self { file, base, len, writable })
    }

    pub fn address(&self) -> u64 {
        self.base.as_ptr() as u64
    }

    pub fn len(&self) -> u64 {
        self.len as u64
    }

    /// A file descriptor for another process. The kernel refuses writes through a read-only one.
    pub fn share(&self, writable: bool) -> Result<OwnedFd> {
        if writable {
            return duplicate(&self.file);
        }
        fs::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
            .map_err(|cause| Error::io("cannot reopen a shared pool read-only (is /proc mounted?)", cause))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and every user of it holds this pool.
        _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
    }
}

/// Keeps memory for as long as any process holds the other end of a socket pair. The kernel closes that end however
/// an importer exits, and closes this one however the exporter does.
pub(super) struct Lease<T: Send + 'static> {
    held: Option<(OwnedFd, T)>,
    /// To the thread that waits for the last holder. It starts with the lease, when a failure can still be reported.
    keeper: Sender<(OwnedFd, T)>,
}

impl<T: Send + 'static> Lease<T> {
    /// The lease, and the end to hand out.
    pub fn new(memory: T) -> Result<(Self, OwnedFd)> {
        let failed = |cause| Error::io("cannot create a lease", cause);
        let ((ours, theirs), (keeper, given)) = (std::os::unix::net::UnixStream::pair().map_err(failed)?, channel());
        crate::sync::Thread::spawn("kvferry-lease", move || {
            _ = given.recv().map(|(end, _memory): (OwnedFd, T)| while !hung_up(&end, None) {});
        })?;
        Ok((Self { held: Some((ours.into(), memory)), keeper }, theirs.into()))
    }
}

impl<T: Send + 'static> Drop for Lease<T> {
    fn drop(&mut self) {
        if let Some(held) = self.held.take().filter(|(end, _)| !hung_up(end, Some(&Timespec::default()))) {
            _ = self.keeper.send(held);
        }
    }
}

/// Whether every copy of a lease's other end has been closed, waiting up to `timeout` for that.
pub(super) fn hung_up(end: impl AsFd, timeout: Option<&Timespec>) -> bool {
    let mut poll = [PollFd::new(&end, PollFlags::empty())];
    rustix::event::poll(&mut poll, timeout).is_ok() && poll[0].revents().contains(PollFlags::HUP)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{RecvTimeoutError, channel};
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_kernel_refuses_writes_through_a_read_only_share_and_resizing_through_any() {
        let pool = Pool::create(10_000, Tier::System).unwrap();
        let (read_only, writable) = (pool.share(false).unwrap(), pool.share(true).unwrap());
        assert!(Pool::open(read_only.as_fd(), true).is_err());
        assert!(rustix::io::write(&read_only, b"x").is_err());
        assert!(fs::ftruncate(&writable, 0).is_err());
        rustix::io::pwrite(&writable, b"x", 9_999).unwrap();
        let view = Pool::open(read_only.as_fd(), false).unwrap();
        drop(pool);
        // SAFETY: the view has at least 10,000 bytes.
        assert_eq!(unsafe { view.base.add(9_999).read() }, b'x');
    }

    #[test]
    fn an_ordinary_file_and_an_impossible_size_are_refused() {
        let file = tempfile::tempfile().unwrap();
        assert!(Pool::open(file.as_fd(), false).err().unwrap().message().contains("sealed"));
        assert_eq!(Pool::create(u64::MAX, Tier::System).err().unwrap().kind(), crate::error::ErrorKind::OutOfMemory);
    }

    #[test]
    fn a_lease_keeps_its_memory_until_the_last_holder_lets_go() {
        let (memory, freed) = channel::<()>();
        let (lease, end) = Lease::new(memory).unwrap();
        let second = duplicate(&end).unwrap();
        drop((lease, end));
        assert_eq!(freed.recv_timeout(Duration::from_millis(50)), Err(RecvTimeoutError::Timeout));
        assert!(!hung_up(&second, Some(&Timespec::default())));
        drop(second);
        assert_eq!(freed.recv_timeout(Duration::from_secs(30)), Err(RecvTimeoutError::Disconnected));
    }
}
