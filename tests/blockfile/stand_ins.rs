//! Makes a local disk follow another file system's rules for one thread, as `flock(2)`, `open(2)` and `rename(2)`
//! give them. This program's own `flock` and `pread64` take the place of libc's.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::BorrowedFd;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};
use rustix::fs::{OFlags, fcntl_getfl, fstat};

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
        let unnamed = (libc::O_TMPFILE & !libc::O_DIRECTORY) as u32;
        let filtered = filter(libc::SYS_openat, Some((2, unnamed)), libc::SECCOMP_RET_ERRNO | libc::EOPNOTSUPP as u32)
            .and(filter(libc::SYS_renameat2, Some((4, u32::MAX)), libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32));
        if filtered.is_err() {
            super::skipped("without seccomp, only the locks are like NFS's");
        }
    }
}

pub fn can_filter() -> bool {
    on(FileSystem::Local, || refuse(libc::SYS_fsync, libc::EIO).is_ok())
}

/// Fails every such system call of this thread.
pub fn refuse(call: i64, errno: c_int) -> io::Result<()> {
    filter(call, None, libc::SECCOMP_RET_ERRNO | errno as u32)
}

/// Kills the process as this thread first makes that system call, and leaves no core.
pub fn kill_at(call: i64) {
    use rustix::process::{Resource, Rlimit, setrlimit};
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    filter(call, None, libc::SECCOMP_RET_KILL_PROCESS).unwrap();
}

/// Answers `call` with `action`: always, or if the argument of that number has one of those bits.
fn filter(call: i64, bits: Option<(usize, u32)>, action: u32) -> io::Result<()> {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    let mut steps = vec![load(0), step(BPF_JMP | BPF_JEQ, call as u32, if bits.is_some() { 3 } else { 1 })];
    if let Some((argument, bits)) = bits {
        steps
            .extend([load(std::mem::offset_of!(seccomp_data, args) + 8 * argument), step(BPF_JMP | BPF_JSET, bits, 1)]);
    }
    steps.extend([step(BPF_RET, action, 0), step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0)]);
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the kernel copies the program, which outlives the call.
    match unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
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
