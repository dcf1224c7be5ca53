//! The right to write a block file.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::RawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use crate::error::{Error, Result, error, require};
use crate::io::channel::Device;
use crate::sync::UninheritedFile;

/// An open file under an exclusive `flock`, which also holds against other handles in this process. No forked child
/// shares it, so the kernel releases the lock when this process dies.
pub(super) struct LockedFile(UninheritedFile);

impl LockedFile {
    /// Locks a file that was opened for writing, as NFS demands.
    pub fn take(file: UninheritedFile) -> Result<Self> {
        match file.try_lock() {
            Ok(()) => Ok(Self(file)),
            Err(TryLockError::WouldBlock) => Err(error!(
                Busy,
                "another handle has it open for writing; close that one, open this one read-only, or give each \
                 process a file of its own"
            )),
            Err(TryLockError::Error(cause)) => Err(explain_failed_lock(cause)),
        }
    }

    /// Locks the file that `path` names, in order to replace or remove it.
    pub fn take_to_remove(path: &Path) -> Result<Self> {
        let open = |writable| {
            UninheritedFile::open(File::options().read(true).write(writable).custom_flags(libc::O_NONBLOCK), path)
        };
        // Whoever may not write a file may still replace it, and a local disk locks it through any descriptor.
        let file = match open(true) {
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => open(false),
            opened => opened,
        };
        let locked = Self::take(file.map_err(|cause| Error::io("cannot open it", cause))?)?;
        check_same(locked.file(), fs::metadata(path))?;
        Ok(locked)
    }

    pub fn file(&self) -> &File {
        &self.0
    }
}

impl Drop for LockedFile {
    fn drop(&mut self) {
        // Closing is not enough while a child that is about to call exec shares the open file.
        if self.0.is_open_here() {
            let _ = self.0.unlock();
        }
    }
}

impl Device for LockedFile {
    fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        self.file().read(bytes, offset)
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        self.file().write(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.file().sync()
    }

    fn descriptor(&self) -> Option<RawFd> {
        self.file().descriptor()
    }
}

fn explain_failed_lock(cause: io::Error) -> Error {
    let remedy = match cause.raw_os_error() {
        Some(libc::ENOSYS | libc::EOPNOTSUPP | libc::ENOLCK) => {
            "; its file system gives no locks, and a writer needs one: mount Lustre with `flock`, start NFS's lock \
             service, use a local disk, or open it read-only"
        }
        Some(libc::EBADF) => "; NFS locks only files that may be written, so make it writable, or remove it",
        _ => "",
    };
    Error::io("cannot lock it", cause).followed_by(remedy)
}

/// Refuses a descriptor that a writer's lock keeps from reading. SMB's locks do that to every descriptor but their own.
pub(super) fn check_not_locked_out(file: &File) -> Result<()> {
    /// Fit for direct I/O.
    #[repr(align(4096))]
    struct Page([u8; 4096]);

    match file.read(&mut Page([0; 4096]).0, 0) {
        Err(cause) if cause.raw_os_error() == Some(libc::EACCES) => Err(Error::io("cannot read it", cause)
            .followed_by(
                "; on SMB a writer's lock shuts out every other descriptor, so use a local disk, or mount with `nobrl` \
                 and write from one machine only",
            )),
        // Any other failure shows again, where it is dealt with.
        _ => Ok(()),
    }
}

/// Refuses a file that lost its name to another between two steps.
pub(super) fn check_same(file: &File, other: io::Result<fs::Metadata>) -> Result<()> {
    let id = |found: io::Result<fs::Metadata>| {
        found.map(|found| (found.dev(), found.ino())).map_err(|cause| Error::io("cannot inspect it", cause))
    };
    if id(file.metadata())? != id(other)? {
        return Err(error!(Busy, "it was replaced while it was being opened; try again"));
    }
    Ok(())
}

/// Asked before a file is opened, because opening a pipe would wait for its other end.
pub(super) fn check_regular(path: &Path) -> Result<()> {
    let found = fs::metadata(path).map_err(|cause| Error::io("cannot open it", cause))?;
    require!(found.is_file(), "it is not a regular file");
    Ok(())
}
