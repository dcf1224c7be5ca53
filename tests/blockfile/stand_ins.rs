//! Makes a local disk follow another file system's rules for one thread, as `flock(2)`, `open(2)` and `rename(2)`
//! give them. This program's own `flock` and `pread64` take the place of libc's.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;

use rustix::fs::{OFlags, fcntl_getfl, fstat};

use super::seccomp::{self, Flags};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileSystem {
    Local,
    /// An exclusive lock needs a descriptor that can write. It has no unnamed files, and a rename takes no flags.
    Nfs,
    LustreWithoutLocks,
    /// A lock refuses reads through every other descriptor.
    Smb,
}

thread_local! {
    static SYSTEM: Cell<FileSystem> = const { Cell::new(FileSystem::Local) };
    /// The descriptor and the inode of each lock on SMB.
    static LOCKS: RefCell<Vec<(c_int, u64)>> = const { RefCell::new(Vec::new()) };
}

/// Runs `work` on a thread of its own.
pub fn on<T: Send>(system: FileSystem, work: impl FnOnce() -> T + Send) -> T {
    let named = std::thread::Builder::new().name(std::thread::current().name().unwrap_or("a test").into());
    std::thread::scope(|scope| {
        let running = named.spawn_scoped(scope, || {
            enter(system);
            work()
        });
        running.unwrap().join().unwrap()
    })
}

pub fn enter(system: FileSystem) {
    SYSTEM.set(system);
    if system == FileSystem::Nfs {
        let unnamed = Flags { argument: 2, any_of: libc::O_TMPFILE & !libc::O_DIRECTORY };
        let any_flag = Flags { argument: 4, any_of: !0 };
        let filtered = seccomp::refuse(libc::SYS_openat, Some(unnamed), libc::EOPNOTSUPP).and(seccomp::refuse(
            libc::SYS_renameat2,
            Some(any_flag),
            libc::EINVAL,
        ));
        if filtered.is_err() {
            super::skipped("without seccomp, only the locks are like NFS's");
        }
    }
}

pub fn can_filter() -> bool {
    on(FileSystem::Local, || seccomp::refuse(libc::SYS_fsync, None, libc::EIO).is_ok())
}

fn failure(errno: c_int) -> c_int {
    // SAFETY: each thread has its own errno.
    unsafe { *libc::__errno_location() = errno };
    -1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn flock(descriptor: c_int, operation: c_int) -> c_int {
    // SAFETY: the caller's descriptor is open.
    let (file, exclusive) = (unsafe { BorrowedFd::borrow_raw(descriptor) }, operation & libc::LOCK_EX != 0);
    match SYSTEM.get() {
        FileSystem::Nfs if exclusive && !fcntl_getfl(file).unwrap().contains(OFlags::RDWR) => {
            return failure(libc::EBADF);
        }
        FileSystem::LustreWithoutLocks => return failure(libc::ENOSYS),
        FileSystem::Smb if exclusive => {
            LOCKS.with_borrow_mut(|locks| locks.push((descriptor, fstat(file).unwrap().st_ino)))
        }
        FileSystem::Smb => LOCKS.with_borrow_mut(|locks| locks.retain(|(holder, _)| *holder != descriptor)),
        _ => {}
    }
    // SAFETY: the arguments are the caller's.
    unsafe { libc::syscall(libc::SYS_flock, descriptor, operation) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pread64(descriptor: c_int, bytes: *mut c_void, count: usize, offset: i64) -> isize {
    if SYSTEM.get() == FileSystem::Smb {
        // SAFETY: the caller's descriptor is open.
        let inode = fstat(unsafe { BorrowedFd::borrow_raw(descriptor) }).unwrap().st_ino;
        if LOCKS.with_borrow(|locks| locks.iter().any(|&(holder, locked)| locked == inode && holder != descriptor)) {
            return failure(libc::EACCES) as isize;
        }
    }
    // SAFETY: the arguments are the caller's.
    unsafe { libc::syscall(libc::SYS_pread64, descriptor, bytes, count, offset) as isize }
}
