//! A container forbids some system calls and limits memory. Each test makes a child of its own look like one, with a
//! seccomp filter or a root folder that holds the kernel's files, so no real cgroup is changed.

use std::path::Path;
use std::sync::{Arc, Mutex};

use kvferry::remote::{self, Access};
use kvferry::{AllocateOptions, Buffer, Cache, Context, ErrorKind, Layout, LogLevel, Result, Tier};

use crate::common::driver::sim;
use crate::common::oracle::Shape;
use crate::common::pool::{allocate, assert_same, layout_of, noise, read, run, write};
use crate::common::rig::{MIB, context, host_context, in_child, invalid, refused, skip, tiers};
use crate::seccomp;
use crate::support::{Pair, borrow, mebibytes};
use crate::work::{PARTS, Work};

const ROOT: &str = "KVFERRY_TEST_ROOT";
/// What version 1 shows for a group with no limit.
const NO_LIMIT: u64 = 9_223_372_036_854_771_712;

type Log = Arc<Mutex<Vec<(LogLevel, String)>>>;

fn logging_context() -> (Context, Log) {
    let log = Log::default();
    let lines = log.clone();
    let logger = move |level, line: &str| lines.lock().unwrap().push((level, line.to_owned()));
    (context(|options| options.logger = Some(Arc::new(logger))), log)
}

#[track_caller]
fn assert_warned_once(log: &Log, words: &[&str]) {
    let lines = std::mem::take(&mut *log.lock().unwrap());
    let [(LogLevel::Warning, line)] = &lines[..] else { panic!("expected one warning, got {lines:?}") };
    assert!(words.iter().all(|word| line.contains(word)), "{words:?} are not all in: {line}");
}

/// Makes these system calls fail, or says that the test was skipped.
fn forbid(calls: &[i64], errno: i32) -> Option<()> {
    let forbidden = calls.iter().try_for_each(|&call| seccomp::refuse(call, None, errno));
    if forbidden.is_ok() { Some(()) } else { skip("it needs seccomp") }
}

fn on_node(context: &Context, bytes: u64, tier: Tier, node: u32) -> Result<Buffer> {
    let mut options = AllocateOptions::default();
    options.numa_node = Some(node);
    context.allocate(bytes, tier, &options)
}

#[test]
fn where_mbind_is_refused_the_memory_comes_with_a_warning() {
    in_child(&[], || {
        let (context, log) = logging_context();
        for (errno, remedy) in [(libc::EPERM, "CAP_SYS_NICE"), (libc::ENOSYS, "kernel with NUMA")] {
            let Some(()) = forbid(&[libc::SYS_mbind], errno) else { return };
            for &tier in tiers().iter().filter(|&&tier| tier != Tier::Device) {
                let (buffer, data) = (on_node(&context, MIB, tier, 0).unwrap(), noise(MIB as usize));
                write(&buffer, 0, &data);
                assert_same(&read(&buffer, 0, MIB), &data, tier);
                assert_eq!(buffer.tier(), tier);
                assert_warned_once(&log, &["numa_node is 0", "mbind", remedy]);

                invalid(on_node(&context, MIB, tier, 1023), &["numa_node is 1023", "no such node"]);
                allocate(&context, tier, MIB);
                assert_eq!(*log.lock().unwrap(), []);
            }
        }
    });
}

#[test]
fn work_needs_none_of_the_calls_that_containers_forbid() {
    in_child(&[], || {
        let calls = [
            libc::SYS_mbind,
            libc::SYS_get_mempolicy,
            libc::SYS_set_mempolicy,
            libc::SYS_process_vm_readv,
            libc::SYS_io_uring_setup,
            libc::SYS_mincore,
        ];
        let Some(()) = forbid(&calls, libc::EPERM) else { return };
        let (context, folder) = (host_context(), tempfile::tempdir().unwrap());
        let mut work = Work::new(&context, [Tier::System; 2], folder.path());
        for (name, part) in PARTS {
            part(&mut work, &context).expect(name);
        }
        assert_eq!(borrow(&context, &work.pair.src.memory, |_| {}).unwrap().tier(), Tier::System);
    });
}

/// Runs `body` in a child whose root folder is empty but for the figures of a machine with 64 GiB and no swap.
fn in_container(body: impl FnOnce(&Context, &Log)) {
    let folder = std::env::var_os(ROOT).is_none().then(|| tempfile::tempdir().unwrap());
    let root = folder.as_ref().map_or("", |folder| folder.path().to_str().unwrap());
    in_child(&[(ROOT, root)], || {
        // A real driver needs its files.
        let (context, log) = if sim::present() { logging_context() } else { (host_context(), Log::default()) };
        if std::os::unix::fs::chroot(std::env::var_os(ROOT).unwrap()).is_err() {
            return skip("it needs the right to chroot").unwrap_or(());
        }
        lay_machine(65_536, 0, 0);
        body(&context, &log);
    });
}

fn lay(path: impl AsRef<Path>, text: impl ToString) {
    std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    std::fs::write(path, text.to_string() + "\n").unwrap();
}

/// Sizes are in MiB, here and below.
fn lay_machine(total: u64, used: u64, free_swap: u64) {
    let [total, used, swap] = [total, used, free_swap].map(|size| size * 1024);
    let text = format!("MemTotal:  {total} kB\nActive:  {total} kB\nActive(anon):  {used} kB\nSwapFree:  {swap} kB");
    lay("/proc/meminfo", text);
}

/// A group that is full: of its limit `used` cannot be reclaimed, and the rest is page cache.
fn lay_v2(folder: &str, limit: u64, used: u64) {
    let (limit, used, folder) = (limit * MIB, used * MIB, Path::new(folder));
    let (half, quarter, cache) = (used / 2, used / 4, limit - used);
    lay(folder.join("memory.max"), limit);
    lay(folder.join("memory.current"), limit);
    lay(
        folder.join("memory.stat"),
        format!(
            "anon {used}\nfile {cache}\ninactive_anon {half}\nactive_anon {quarter}\ninactive_file 0\n\
             active_file {cache}\nunevictable {quarter}"
        ),
    );
}

/// `inherited` is the least limit of the group and those above it. These limits are in bytes.
fn lay_v1(folder: &str, limit: u64, inherited: u64, used: u64) {
    let (used, folder) = (used * MIB, Path::new(folder));
    lay(folder.join("memory.limit_in_bytes"), limit);
    lay(folder.join("memory.use_hierarchy"), 1);
    lay(
        folder.join("memory.stat"),
        format!(
            "inactive_anon 0\nhierarchical_memory_limit {inherited}\ntotal_cache {inherited}\n\
             total_inactive_anon {used}\ntotal_active_anon 0\ntotal_unevictable 0"
        ),
    );
}

fn layout(size: u64) -> Layout {
    layout_of(&Shape::dense("block dim", 1, [size, 1, 1, 1, 1, MIB]))
}

fn page_faults() -> i64 {
    // SAFETY: the struct is plain data, which the call fills in.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
        usage.ru_minflt
    }
}

/// Checks that every kind of pool is granted `room` MiB, and refused one more with these `words`.
#[track_caller]
fn assert_room(context: &Context, room: u64, words: &[&str]) {
    let shared = |size, tier| remote::allocate_shared(context, &layout(size), tier);
    refused(shared(room + 1, Tier::System), ErrorKind::OutOfMemory, words);
    shared(room, Tier::System).unwrap();
    if context.device().is_some() {
        let private = |size| Cache::allocate(context, &layout(size), Tier::Pinned, &Default::default());
        refused(private(room + 1), ErrorKind::OutOfMemory, words);
        refused(shared(room + 1, Tier::Pinned), ErrorKind::OutOfMemory, words);
        private(room).unwrap();
        shared(room, Tier::Pinned).unwrap();
    }
}

#[test]
fn a_pool_keeps_to_the_tightest_version_2_group() {
    in_container(|context, _| {
        lay("/proc/self/cgroup", "0::/pod/server");
        lay("/sys/fs/cgroup/pod/memory.max", "max");
        lay_v2("/sys/fs/cgroup/pod/server", 16, 4);
        lay_v2("/sys/fs/cgroup/pod/neighbour", 4, 4);
        assert_room(context, 12, &["13631488 bytes", "cgroup /sys/fs/cgroup/pod/server,", "16777216", "raise"]);
        lay_v2("/sys/fs/cgroup/pod", 32, 24);
        assert_room(context, 8, &["cgroup /sys/fs/cgroup/pod,", "33554432", "25165824", "memory.max"]);

        // In a cgroup namespace the container's own group is the root, and a process outside it is not bound by it.
        lay_v2("/sys/fs/cgroup", 4, 0);
        lay("/proc/self/cgroup", "0::/");
        assert_room(context, 4, &["cgroup /sys/fs/cgroup,"]);
        lay("/proc/self/cgroup", "0::/../elsewhere");
        remote::allocate_shared(context, &layout(64), Tier::System).unwrap();
    });
}

#[test]
fn a_pool_keeps_to_the_tightest_version_1_group_wherever_that_is_mounted() {
    in_container(|context, _| {
        lay("/proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/box\\x2d1/worker\n0::/");
        lay(
            "/proc/self/mountinfo",
            "37 36 0:33 / /groups rw - cgroup cgroup rw,cpu,cpuacct\n\
             40 36 0:36 /box\\134x2d1 /groups/memory ro,nosuid master:17 - cgroup cgroup rw,memory",
        );
        lay_v1("/groups/memory", 32 * MIB, 32 * MIB, 8);
        lay_v1("/groups/memory/worker", 16 * MIB, 16 * MIB, 4);
        assert_room(context, 12, &["cgroup /groups/memory/worker,", "16777216", "memory.limit_in_bytes"]);

        // A limit that was set above the mount, and is mostly used by the worker's neighbours.
        lay_v1("/groups/memory", NO_LIMIT, 32 * MIB, 24);
        lay_v1("/groups/memory/worker", NO_LIMIT, 32 * MIB, 4);
        assert_room(context, 8, &["cgroup /groups/memory,", "33554432"]);

        lay_v1("/groups/memory/worker", NO_LIMIT, NO_LIMIT, 4);
        lay("/groups/memory/memory.use_hierarchy", 0);
        remote::allocate_shared(context, &layout(64), Tier::System).unwrap();
    });
}

#[test]
fn swap_makes_room_but_holds_no_pinned_page() {
    in_container(|context, _| {
        lay("/proc/self/cgroup", "0::/");
        lay_v2("/sys/fs/cgroup", 16, 12);
        lay_machine(65_536, 0, 6);
        assert_room(context, 10, &["cgroup"]);
        lay("/sys/fs/cgroup/memory.swap.max", 3 * MIB);
        lay("/sys/fs/cgroup/memory.swap.current", MIB);
        assert_room(context, 6, &["cgroup"]);

        lay("/sys/fs/cgroup/memory.swap.max", "max");
        lay_machine(65_536, 0, 1024);
        remote::allocate_shared(context, &layout(64), Tier::System).unwrap();
        if context.device().is_some() {
            allocate(context, Tier::Pinned, 16 * MIB);
            refused(context.allocate(17 * MIB, Tier::Pinned, &Default::default()), ErrorKind::OutOfMemory, &["cgroup"]);
        }

        lay("/proc/self/cgroup", "4:memory:/");
        lay("/sys/fs/cgroup/memory/memory.limit_in_bytes", 16 * MIB);
        let stat = format!("hierarchical_memsw_limit {}\ntotal_swap {MIB}\ntotal_active_anon {}", 20 * MIB, 12 * MIB);
        lay("/sys/fs/cgroup/memory/memory.stat", stat);
        assert_room(context, 7, &["memory.limit_in_bytes"]);
    });
}

#[test]
fn a_pool_keeps_to_the_machine_and_to_its_numa_node() {
    in_container(|context, _| {
        lay_machine(32, 20, 0);
        assert_room(context, 12, &["this machine", "33554432", "20971520"]);
        if context.device().is_none() {
            return;
        }
        lay("/sys/devices/system/node/node0/meminfo", "Node 0 MemTotal:  8192 kB\nNode 0 Unevictable:  2048 kB");
        // SAFETY: with no place for an answer, this only shows whether the call is allowed.
        if unsafe { libc::syscall(libc::SYS_get_mempolicy, 0u64, 0u64, 0u64, 0u64, 0u64) } != 0 {
            return skip("this process may not set NUMA policies").unwrap_or(());
        }
        on_node(context, 6 * MIB, Tier::Pinned, 0).unwrap();
        refused(on_node(context, 7 * MIB, Tier::Pinned, 0), ErrorKind::OutOfMemory, &["NUMA node 0", "numa_node"]);
    });
}

#[test]
fn whatever_would_pin_new_pages_past_the_limit_is_stopped_before_it_touches_one() {
    in_container(|context, log| {
        if context.device().is_none() {
            return skip("it needs the simulated driver").unwrap_or(());
        }
        // So that each page that is touched counts as a fault.
        rustix::thread::disable_transparent_huge_pages(true).unwrap();
        let pool = remote::allocate_shared(context, &layout(16), Tier::System).unwrap();
        let mut pair = Pair::new(context, [Tier::System, Tier::Device], mebibytes(4));
        lay("/proc/self/cgroup", "0::/");
        lay_v2("/sys/fs/cgroup", 16, 8);

        let before = page_faults();
        refused(context.allocate(16 * MIB, Tier::Pinned, &Default::default()), ErrorKind::OutOfMemory, &["cgroup"]);
        assert!(page_faults() - before < 256, "{} pages were touched", page_faults() - before);

        // System memory may stay sparse. Pinning it needs room only for the pages that it lacks.
        let memory = allocate(context, Tier::System, 24 * MIB);
        let pin = || borrow(context, &memory, |options| options.register = true);
        write(&memory, 0, &noise(15 << 20));
        refused(pin(), ErrorKind::OutOfMemory, &["pinned memory", "cgroup"]);
        write(&memory, 23 * MIB, &noise(1 << 20));
        assert_eq!(pin().unwrap().tier(), Tier::Pinned);

        let export = remote::export(&pool, None, Access::Writable).unwrap();
        assert_eq!(remote::import(context, None, export.bytes(), &export.fds()).unwrap().tier(), Tier::System);
        assert_warned_once(log, &["stays pageable", "cgroup"]);

        lay_v2("/sys/fs/cgroup", 16, 16);
        refused(run(context, pair.sides().0, pair.sides().1), ErrorKind::OutOfMemory, &["staging", "cgroup"]);
        lay_v2("/sys/fs/cgroup", 16, 8);
        run(context, pair.sides().0, pair.sides().1).unwrap();
        pair.check_arrived("once there is room");
    });
}
