//! Whether a file system's locks keep a second writer out. Each check takes one file, opened twice.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::fs::{FlockOperation, flock};

use super::Finding;

pub fn check_ofd(file: &File, again: &File) -> Finding {
    let finding = judge("ofd_locks", "an open-file-description lock", file, again, |file| set_ofd(file, libc::F_WRLCK));
    // NFS makes `flock` out of these locks, so one that stayed would fail that check.
    _ = set_ofd(file, libc::F_UNLCK);
    finding
}

pub fn check_flock(file: &File, again: &File) -> Finding {
    judge("flock", "flock", file, again, |file| Ok(flock(file, FlockOperation::NonBlockingLockExclusive)?))
}

fn judge(check: &'static str, name: &str, file: &File, again: &File, lock: fn(&File) -> io::Result<()>) -> Finding {
    const REMEDY: &str = "use a local disk, mount Lustre with `flock`, or start NFS's lock service";
    if let Err(cause) = lock(file) {
        return Finding::problem(check, format!("{name} is refused, and a writer needs it: {cause}"), REMEDY);
    }
    match lock(again) {
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
            Finding::ok(check, format!("{name} keeps a second writer out"))
        }
        Err(cause) => Finding::problem(check, format!("{name} fails for a second writer: {cause}"), REMEDY),
        Ok(()) => Finding::problem(check, format!("{name} is granted to two writers at once"), REMEDY),
    }
}

/// Locks or unlocks the first byte.
fn set_ofd(file: &File, kind: i32) -> io::Result<()> {
    let lock = libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start: 0, l_len: 1, l_pid: 0 };
    // SAFETY: the descriptor is open, and the kernel only reads `lock`.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
