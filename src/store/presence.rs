//! Who has a store open, as locks on single bytes of its files.
//!
//! Each belongs to an open file, so the kernel releases it however its process ends, and no process id is involved.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use crate::error::{Error, Result, catch, error};
use crate::sync::UninheritedFile;

/// Held by the one process that is opening the store.
const GATE: i64 = 0;
/// Held by the one that is writing the disk behind the memory tier.
const WRITER: i64 = 1;
/// A member's byte is this plus its number.
const MEMBERS: i64 = 2;

/// Runs a command of `fcntl` on `length` bytes, or with 0 on all from `start` on, and gives the kind that comes back.
fn control(file: &File, command: i32, kind: i32, start: i64, length: i64) -> io::Result<i32> {
    let mut lock =
        libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: start, l_len: length, l_pid: 0 };
    // SAFETY: these commands take that struct.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn explain(cause: io::Error) -> Error {
    Error::io("cannot lock its files", cause).followed_by(
        "; its file system must give locks on ranges of bytes: use a local disk, or mount Lustre with `flock`, or \
         start NFS's lock service",
    )
}

fn try_lock(file: &File, byte: i64) -> Result<bool> {
    match control(file, libc::F_OFD_SETLK, libc::F_WRLCK, byte, 1) {
        Ok(_) => Ok(true),
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
        Err(cause) => Err(explain(cause)),
    }
}

fn unlock(file: &File, start: i64, length: i64) {
    _ = control(file, libc::F_OFD_SETLK, libc::F_UNLCK, start, length);
}

/// Whether another open file has a lock there.
fn is_locked(file: &File, start: i64, length: i64) -> io::Result<bool> {
    control(file, libc::F_OFD_GETLK, libc::F_WRLCK, start, length).map(|kind| kind != libc::F_UNLCK)
}

/// Takes the right to open the store, until [`Presence::open_gate`] or until the file is closed.
pub(crate) fn try_close_gate(lock_file: &File) -> Result<bool> {
    try_lock(lock_file, GATE)
}

/// Whether another process has a member's byte of the lock file, or of the file of blocks.
pub(crate) fn has_members(file: &File) -> Result<bool> {
    is_locked(file, MEMBERS, 0).map_err(explain)
}

/// This process's place among the members.
pub(crate) struct Presence {
    lock_file: UninheritedFile,
    /// A write that the kernel still has keeps this open file, and so its lock, past the death of the process.
    blocks: Arc<UninheritedFile>,
    member: u32,
}

impl Presence {
    /// `member` must never have been given out for this memory before.
    pub fn enter(lock_file: UninheritedFile, blocks: Arc<UninheritedFile>, member: u32) -> Result<Self> {
        let presence = Self { lock_file, blocks, member };
        let byte = MEMBERS + i64::from(member);
        if member >= 1 << 31 || !(try_lock(&presence.lock_file, byte)? && try_lock(&presence.blocks, byte)?) {
            return Err(error!(
                Busy,
                "member number {member} cannot be had; close the store everywhere, and open it again"
            ));
        }
        Ok(presence)
    }

    pub fn lock_file(&self) -> &File {
        &self.lock_file
    }

    pub fn open_gate(&self) {
        unlock(&self.lock_file, GATE, 1);
    }

    pub fn member(&self) -> u32 {
        self.member
    }

    pub fn check_process(&self) -> Result<()> {
        if self.lock_file.is_open_here() {
            return Ok(());
        }
        Err(error!(Unsupported, "the store belongs to the process before a fork; open it again in the child"))
    }

    /// For another member. One that cannot be asked about counts as alive.
    pub fn is_alive(&self, member: u32) -> bool {
        is_locked(&self.lock_file, MEMBERS + i64::from(member), 1).unwrap_or(true)
    }

    /// Whether a write of a dead member's may still land in the file of blocks.
    pub fn may_still_write(&self, member: u32) -> bool {
        is_locked(&self.blocks, MEMBERS + i64::from(member), 1).unwrap_or(true)
    }

    pub fn is_alone(&self) -> bool {
        has_members(&self.lock_file) == Ok(false)
    }

    /// Does `work` as the disk's one writer, unless another process is that now.
    pub fn as_writer<T>(&self, work: impl FnOnce() -> Result<T>) -> Option<Result<T>> {
        match try_lock(&self.lock_file, WRITER) {
            Ok(true) => {
                let done = catch(work);
                unlock(&self.lock_file, WRITER, 1);
                Some(done)
            }
            Ok(false) => None,
            Err(cause) => Some(Err(cause)),
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        // Closing is not enough while a child that is about to call exec shares the open files.
        if self.lock_file.is_open_here() {
            unlock(&self.blocks, 0, 0);
            unlock(&self.lock_file, 0, 0);
        }
    }
}
