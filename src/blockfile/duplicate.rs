//! Our descriptors for a caller's file.
//!
//! Closing any descriptor of a file drops all of the process's `fcntl` and `lockf` locks on it. So a descriptor whose
//! file may have such a lock is parked, and either used again or closed by a later call that finds the lock gone.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, RangeInclusive};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::{OFlags, fcntl_getfl, fstat};

use crate::sync::Inherited;

/// How many parked descriptors each closing looks at again, so that its cost does not grow with their number.
const RETRIED: usize = 4;
/// The flags that change what a read or a write does. `SYNC` includes the bit of `O_DSYNC`.
const FLAGS_THAT_MATTER: OFlags =
    OFlags::ACCMODE.union(OFlags::PATH).union(OFlags::APPEND).union(OFlags::DIRECT).union(OFlags::SYNC);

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
        Ok(Self { device: found.st_dev, inode: found.st_ino, flags: fcntl_getfl(descriptor)? & FLAGS_THAT_MATTER })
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
        let (writable, synced) = (key.flags.contains(OFlags::RDWR), (key.flags & OFlags::SYNC).bits() as i32);
        Self::parked_or(key, || File::options().read(true).write(writable).custom_flags(synced).open(path))
    }

    pub fn flags(&self) -> OFlags {
        self.key.flags
    }

    fn parked_or(key: Key, open: impl FnOnce() -> io::Result<File>) -> io::Result<Self> {
        // A parked duplicate shares its flags with an earlier caller, who may have changed them since.
        let fits = |(parked_key, file): &(Key, File)| {
            *parked_key == key && fcntl_getfl(file).is_ok_and(|flags| flags & FLAGS_THAT_MATTER == key.flags)
        };
        let parked = PARKED.with(|parked| parked.remove(parked.iter().position(fits)?));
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
        unused.retain(|(_, file)| may_hold_record_lock(file.as_fd()));
        PARKED.with(|parked| parked.extend(unused));
    }
}

/// Whether this process may have a record lock on the file. A parked duplicate prolongs the caller's `flock`, so the
/// locks of others must not count where they can be told apart.
fn may_hold_record_lock(descriptor: BorrowedFd<'_>) -> bool {
    let mut unsearched = vec![0..=i64::MAX];
    while let Some(bytes) = unsearched.pop() {
        let Some(lock) = any_lock_in(descriptor, &bytes) else { continue };
        // The kernel names only one lock, and under another's shared lock there may be one of ours.
        if lock.l_pid == std::process::id() as libc::pid_t || lock.l_type == libc::F_RDLCK as libc::c_short {
            return true;
        }
        if lock.l_start > *bytes.start() {
            unsearched.push(*bytes.start()..=lock.l_start - 1);
        }
        let last = if lock.l_len == 0 { i64::MAX } else { lock.l_start + (lock.l_len - 1) };
        if last < *bytes.end() {
            unsearched.push(last + 1..=*bytes.end());
        }
    }
    false
}

fn any_lock_in(descriptor: BorrowedFd<'_>, bytes: &RangeInclusive<i64>) -> Option<libc::flock> {
    let (l_type, l_whence) = (libc::F_WRLCK as libc::c_short, libc::SEEK_SET as libc::c_short);
    // A length of 0 means to the end.
    let l_len = if *bytes.end() == i64::MAX { 0 } else { bytes.end() - bytes.start() + 1 };
    let mut lock = libc::flock { l_type, l_whence, l_start: *bytes.start(), l_len, l_pid: 0 };
    // Unlike F_GETLK, this also reports the process's own locks.
    // SAFETY: the descriptor is open, and the call writes only to `lock`.
    let status = unsafe { libc::fcntl(descriptor.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) };
    (status == 0 && lock.l_type != libc::F_UNLCK as libc::c_short).then_some(lock)
}
