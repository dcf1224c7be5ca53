//! Our descriptors for a caller's file.
//!
//! Closing any descriptor of a file drops all of the process's `fcntl` and `lockf` locks on it. So a descriptor whose
//! file has such a lock is parked, and either used again or closed by a later call that finds the lock gone.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::fs::{OFlags, fcntl_getfl, fstat};

use crate::sync::Inherited;

/// How many parked descriptors each closing looks at again, so that its cost does not grow with their number.
const RETRIED: usize = 4;

static PARKED: Inherited<VecDeque<(Key, File)>> = Inherited::new(VecDeque::new());

/// Descriptors with equal keys are as good as each other, since none is used through its position.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Key {
    device: u64,
    inode: u64,
    flags: OFlags,
}

impl Key {
    fn of(descriptor: BorrowedFd<'_>) -> io::Result<Self> {
        let found = fstat(descriptor)?;
        Ok(Self { device: found.st_dev, inode: found.st_ino, flags: fcntl_getfl(descriptor)? })
    }
}

pub(super) struct Duplicate {
    key: Key,
    file: ManuallyDrop<File>,
}

impl Duplicate {
    pub fn of(descriptor: BorrowedFd<'_>) -> io::Result<Self> {
        Self::parked_or(Key::of(descriptor)?, || Ok(descriptor.try_clone_to_owned()?.into()))
    }

    /// The same file without direct I/O. A duplicate shares its flags with the caller, so this takes another open.
    pub fn buffered(&self) -> io::Result<Self> {
        let key = Key { flags: self.key.flags - OFlags::DIRECT, ..self.key };
        let path = format!("/proc/self/fd/{}", self.as_raw_fd());
        Self::parked_or(key, || File::options().read(true).write(key.flags.contains(OFlags::RDWR)).open(path))
    }

    pub fn flags(&self) -> OFlags {
        self.key.flags
    }

    fn parked_or(key: Key, open: impl FnOnce() -> io::Result<File>) -> io::Result<Self> {
        let parked = PARKED.with(|parked| {
            let place = parked.iter().position(|(each, _)| *each == key)?;
            parked.remove(place)
        });
        let file = match parked {
            Some((_, file)) => file,
            None => open()?,
        };
        Ok(Self { key, file: ManuallyDrop::new(file) })
    }
}

impl Deref for Duplicate {
    type Target = File;

    fn deref(&self) -> &File {
        &self.file
    }
}

impl Drop for Duplicate {
    fn drop(&mut self) {
        let mut unused: Vec<_> = PARKED.with(|parked| parked.drain(..parked.len().min(RETRIED)).collect());
        // SAFETY: the field is not used again.
        unused.push((self.key, unsafe { ManuallyDrop::take(&mut self.file) }));
        unused.retain(|(_, file)| has_record_lock(file.as_fd()));
        PARKED.with(|parked| parked.extend(unused));
    }
}

/// Whether anyone has one. The kernel names only one lock, and another process's may hide this one's.
fn has_record_lock(descriptor: BorrowedFd<'_>) -> bool {
    let (l_type, l_whence) = (libc::F_WRLCK as libc::c_short, libc::SEEK_SET as libc::c_short);
    let mut lock = libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 };
    // Unlike F_GETLK, this also reports the process's own locks.
    // SAFETY: the descriptor is open, and the call writes only to `lock`.
    let status = unsafe { libc::fcntl(descriptor.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) };
    status == 0 && lock.l_type != libc::F_UNLCK as libc::c_short
}
