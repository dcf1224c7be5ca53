//! Signals interrupt the library's system calls and waits, and those for the process are left to the host.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use kvferry::remote::{self, Access};
use kvferry::{ErrorKind, Order, Tier};

use crate::common::driver::sim;
use crate::common::rig::{context, eventually, in_child, refused, tiers};
use crate::support::held;
use crate::work::{PARTS, Work, threads_named};

static HANDLED: AtomicU64 = AtomicU64::new(0);

extern "C" fn count(_: libc::c_int) {
    HANDLED.fetch_add(1, Relaxed);
}

/// Runs `work` while this thread and the library's get a profiler's signal, whose handler restarts no system call.
fn in_a_storm(work: impl FnOnce()) {
    // SAFETY: the handler only adds to an atomic.
    let (process, caller) = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = count as *const () as usize;
        assert_eq!(libc::sigaction(libc::SIGPROF, &action, std::ptr::null_mut()), 0);
        (libc::getpid(), libc::gettid())
    };
    let calm = AtomicBool::new(false);
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !calm.load(Relaxed) {
                for thread in threads_named("kvferry").into_iter().chain([caller]) {
                    // SAFETY: the signal has a handler, and goes to no other process.
                    unsafe { libc::syscall(libc::SYS_tgkill, process, thread, libc::SIGPROF) };
                }
                std::thread::sleep(Duration::from_micros(50));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        calm.store(true, Relaxed);
        outcome
    });
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

#[test]
fn interrupted_work_arrives_and_an_interrupted_wait_keeps_its_deadline() {
    in_child(&[], || {
        let (context, folder) = (context(|_| {}), tempfile::tempdir().unwrap());
        let mut work = Work::new(&context, [*tiers().last().unwrap(), Tier::System], folder.path());
        in_a_storm(|| {
            while HANDLED.load(Relaxed) < 5000 {
                for (name, part) in PARTS {
                    part(&mut work, &context).expect(name);
                }
            }
            let transfer = context.submit(&[work.pair.copy()], Order::Unordered, &held()).unwrap();
            let timeout = Duration::from_millis(50);
            for wait in [&|| transfer.wait(Some(timeout)), &(|| context.drain(Some(timeout))) as &dyn Fn() -> _] {
                let began = Instant::now();
                refused(wait(), ErrorKind::Timeout, &[]);
                assert!(began.elapsed() >= timeout, "a signal cut a wait short");
            }
        });
    });
}

/// The signals that a thread of this process blocks.
fn blocked_by(thread: i32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/self/task/{thread}/status")).unwrap();
    u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap().trim(), 16).unwrap()
}

#[test]
fn the_librarys_threads_take_no_signal_that_is_meant_for_the_process() {
    in_child(&[], || {
        let (context, folder) = (context(|_| {}), tempfile::tempdir().unwrap());
        let mut work = Work::new(&context, [*tiers().last().unwrap(), Tier::System], folder.path());
        let caller = rustix::thread::gettid().as_raw_nonzero().get();
        let before = blocked_by(caller);
        work.through_a_file(&context).unwrap();
        // Device memory that is freed while a peer may still hold it is left to a thread.
        let peers_lease = sim::present().then(|| {
            let export = remote::export(&work.pair.src.cache, None, Access::ReadOnly).unwrap();
            export.fds().iter().map(|fd| fd.try_clone_to_owned().unwrap()).collect::<Vec<_>>()
        });
        if peers_lease.is_some() {
            eventually("the lease has a thread", || !threads_named("kvferry-lease").is_empty());
        }
        assert_eq!(blocked_by(caller), before);
        let bits = |signals: &[i32]| signals.iter().map(|signal| 1 << (signal - 1)).sum::<u64>();
        let hosts = bits(&[libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGALRM, libc::SIGCHLD, libc::SIGUSR1]);
        let own = bits(&[libc::SIGSEGV, libc::SIGBUS, libc::SIGPROF]);
        let threads = threads_named("kvferry");
        assert!(!threads.is_empty());
        // The C library blocks everything for a moment while a thread starts another.
        eventually("each blocks the host's signals alone", || {
            threads.iter().all(|&thread| blocked_by(thread) & (hosts | own) == hosts)
        });
    });
}
