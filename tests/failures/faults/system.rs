//! Fails system calls with a seccomp notifier, which also sees those that bypass libc and those that start threads.
//!
//! The filter binds the calling thread and the threads that it starts. One thread outside it answers for them, and
//! neither allocates nor locks, since the thread that waits for its answer may hold any lock.

use std::ffi::c_int;
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64, AtomicU64};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data, seccomp_notif, sock_filter};

use super::countdown::Countdown;
use crate::common::driver::symbol;

/// Calls that cannot fail as the library makes them, and those of libc's and std's own housekeeping. All others do.
const SPARED: &[i64] = &[
    libc::SYS_futex,
    libc::SYS_sched_yield,
    libc::SYS_clock_nanosleep,
    libc::SYS_clock_gettime,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_close,
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_geteuid,
    libc::SYS_prlimit64,
    libc::SYS_sysinfo,
    // Only to an eventfd, and to the test's own output.
    libc::SYS_write,
    libc::SYS_brk,
    libc::SYS_mremap,
    libc::SYS_mprotect,
    libc::SYS_rseq,
    libc::SYS_set_robust_list,
    libc::SYS_sigaltstack,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_tgkill,
];
const NUMBERS: usize = 1024;
/// Hands the processor straight to the other thread, where the kernel can.
const SYNC_WAKE_UP: u64 = 1;

pub static COUNTDOWN: Countdown = Countdown::new();
/// Stands for a sandbox without io_uring, where file reads and writes are system calls that can be failed.
pub static NO_IO_URING: AtomicBool = AtomicBool::new(false);
static TARGET: AtomicI64 = AtomicI64::new(-1);
static ERRNO: AtomicI32 = AtomicI32::new(0);
static CALLS: [AtomicU64; NUMBERS] = [const { AtomicU64::new(0) }; NUMBERS];
static MAPPED: AtomicI64 = AtomicI64::new(0);

pub fn fail(number: i64, nth: u64, errno: i32, lasts: bool) {
    TARGET.store(number, SeqCst);
    ERRNO.store(errno, SeqCst);
    COUNTDOWN.start(nth, lasts);
}

pub fn calls() -> impl Iterator<Item = (i64, u64)> {
    (0..).zip(CALLS.iter().map(|calls| calls.load(SeqCst))).filter(|&(_, calls)| calls > 0)
}

/// The bytes that the library has mapped for itself and not unmapped.
pub fn mapped_bytes() -> i64 {
    MAPPED.load(SeqCst)
}

/// What a call gives when it runs out of what it needs.
pub fn exhaustion(number: i64) -> i32 {
    use libc::{SYS_eventfd2, SYS_fcntl, SYS_io_uring_setup, SYS_memfd_create, SYS_openat, SYS_socketpair};
    #[allow(non_upper_case_globals)]
    match number {
        libc::SYS_mmap | libc::SYS_madvise | libc::SYS_mbind | libc::SYS_ppoll => libc::ENOMEM,
        libc::SYS_clone | libc::SYS_clone3 | libc::SYS_io_uring_enter => libc::EAGAIN,
        SYS_openat | SYS_fcntl | SYS_eventfd2 | SYS_memfd_create | SYS_socketpair | SYS_io_uring_setup => libc::EMFILE,
        libc::SYS_pwrite64 | libc::SYS_fallocate | libc::SYS_ftruncate => libc::ENOSPC,
        libc::SYS_flock => libc::ENOLCK,
        _ => libc::EIO,
    }
}

/// Puts this thread under the filter.
pub fn watch() -> io::Result<()> {
    static LISTENER: AtomicI32 = AtomicI32::new(-1);
    // SAFETY: the type is the one in simgpu.h.
    let in_driver = unsafe { symbol::<extern "C" fn() -> c_int>("simgpu_busy_thread") };
    let (ready, started) = std::sync::mpsc::channel();
    let answerer = std::thread::spawn(move || {
        _ = ready.send(());
        while LISTENER.load(SeqCst) < 0 {
            std::thread::park();
        }
        answer(LISTENER.load(SeqCst), |thread| in_driver.is_some_and(|busy| busy() == thread as c_int));
    });
    started.recv().unwrap();
    LISTENER.store(install()?, SeqCst);
    answerer.thread().unpark();
    Ok(())
}

fn install() -> io::Result<c_int> {
    let step = |code: u32, skip, k| sock_filter { code: code as u16, jt: skip, jf: 0, k };
    let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, std::mem::offset_of!(seccomp_data, nr) as u32)];
    let skips = (1..=SPARED.len() as u8).rev();
    filter.extend(SPARED.iter().zip(skips).map(|(&number, skip)| step(BPF_JMP | BPF_JEQ, skip, number as u32)));
    filter.extend([libc::SECCOMP_RET_USER_NOTIF, libc::SECCOMP_RET_ALLOW].map(|action| step(BPF_RET, 0, action)));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the kernel copies the program, which outlives the call.
    let listener = unsafe {
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
        libc::syscall(libc::SYS_seccomp, mode, flags, &program)
    };
    if listener < 0 { Err(io::Error::last_os_error()) } else { Ok(listener as c_int) }
}

fn answer(listener: c_int, in_driver: impl Fn(u32) -> bool) -> ! {
    // SAFETY: each request gets the struct or the value that the kernel expects, and zero is valid for both structs.
    unsafe {
        libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP);
        loop {
            let mut call: seccomp_notif = std::mem::zeroed();
            if libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) != 0 {
                continue;
            }
            let errno = if in_driver(call.pid) { None } else { verdict(&call.data) };
            let flags = if errno.is_some() { 0 } else { libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 };
            let reply = libc::seccomp_notif_resp { id: call.id, val: 0, error: -errno.unwrap_or(0), flags };
            if libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &reply) == 0 && errno.is_none() {
                tally_mapping(&call.data);
            }
        }
    }
}

/// The error that a call gets, if any.
fn verdict(call: &seccomp_data) -> Option<i32> {
    let number = i64::from(call.nr);
    let spared = match number {
        libc::SYS_io_uring_setup if NO_IO_URING.load(SeqCst) => return Some(libc::ENOSYS),
        libc::SYS_munmap | libc::SYS_shmdt => true,
        // Nothing else could remove the segment.
        libc::SYS_shmctl => call.args[1] as c_int == libc::IPC_RMID,
        // The heap and the stacks.
        libc::SYS_mmap => !is_direct(call) && call.args[3] as c_int & libc::MAP_ANONYMOUS != 0,
        libc::SYS_madvise => !is_direct(call),
        // Seeds for std's hash maps.
        libc::SYS_getrandom => call.args[2] != 0,
        // A debug build of std checks each descriptor that it closes.
        libc::SYS_fcntl => call.args[1] as c_int == libc::F_GETFD,
        _ => false,
    };
    CALLS.get(number as usize).filter(|_| !spared)?.fetch_add(1, SeqCst);
    (number == TARGET.load(SeqCst) && COUNTDOWN.picks()).then(|| ERRNO.load(SeqCst))
}

fn tally_mapping(call: &seccomp_data) {
    let sign = match i64::from(call.nr) {
        libc::SYS_mmap if is_direct(call) => 1,
        libc::SYS_munmap if is_direct(call) => -1,
        _ => return,
    };
    MAPPED.fetch_add(sign * call.args[1].next_multiple_of(rustix::param::page_size() as u64) as i64, SeqCst);
}

/// Whether this program made the call itself, as rustix does, and not through libc.
fn is_direct(call: &seccomp_data) -> bool {
    unsafe extern "C" {
        static __ehdr_start: u8;
        static _end: u8;
    }
    (&raw const __ehdr_start as u64..&raw const _end as u64).contains(&call.instruction_pointer)
}
