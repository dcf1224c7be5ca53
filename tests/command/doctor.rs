//! `kvferry doctor`: its report, and its checks of limits, shared memory, system calls and NIXL.

use crate::report::{Report, skip};
use crate::{Output, assert_fails_calmly_into_a_closed_pipe, kvferry};

#[test]
fn a_machine_with_no_gpu_has_findings_and_no_failure() {
    let report = Report::of(kvferry("doctor --json").env("CUDA_VISIBLE_DEVICES", ""));
    let checks = "gpu mbind memory huge_pages locked_memory file_size descriptors shared_memory shared_limits \
                  shared_huge_pages ipc_namespace memfd io_uring folder nixl";
    assert_eq!(report.checks().join(" "), checks);
    report.expect("gpu", "warning", "no GPU");
    report.expect("folder", "note", "kvferry doctor FOLDER");
    report.expect("shared_memory", "ok", "");
    report.expect("memfd", "ok", "");

    let output = Output::of(kvferry("doctor").env("CUDA_VISIBLE_DEVICES", ""));
    assert!(output.status == Some(0) && output.stdout.contains("remedy: install an NVIDIA driver"), "{output:?}");
}

#[test]
fn a_closed_pipe_is_no_panic() {
    assert_fails_calmly_into_a_closed_pipe(&mut kvferry("doctor"));
    assert_fails_calmly_into_a_closed_pipe(&mut kvferry("doctor --json"));
}

#[test]
fn each_refused_system_call_is_found() {
    let folder = tempfile::tempdir().unwrap();
    for (call, check, level) in [
        (libc::SYS_mbind, "mbind", "note"),
        (libc::SYS_io_uring_setup, "io_uring", "warning"),
        (libc::SYS_io_uring_enter, "io_uring", "warning"),
        (libc::SYS_shmget, "shared_memory", "problem"),
        (libc::SYS_shmat, "shared_memory", "problem"),
        (libc::SYS_shmctl, "shared_memory", "problem"),
        (libc::SYS_shmctl, "nixl", "note"),
        (libc::SYS_memfd_create, "memfd", "problem"),
    ] {
        let Some(report) = Report::refusing(call, None, libc::EPERM, folder.path()) else { return };
        report.expect(check, level, "seccomp");
    }
}

#[test]
fn low_resource_limits_are_found() {
    // Files are limited to less than a page, so writing one would raise SIGXFSZ.
    let report = Report::after("ulimit -n 64; ulimit -f 2");
    assert_eq!(report.expect("descriptors", "warning", "ulimit -n")["limit"], 64);
    report.expect("file_size", "warning", "ulimit -f");
    report.expect("direct_io", "problem", "ulimit -f");

    let Some(report) = Report::in_container("ulimit -l 64") else { return };
    assert_eq!(report.expect("locked_memory", "note", "ulimit -l")["limit_bytes"], 65536);
}

#[test]
fn a_small_cgroup_is_found() {
    let setup = "mount -t tmpfs none /sys; mkdir -p /sys/fs/cgroup
        echo 536870912 > /sys/fs/cgroup/memory.max; echo active_anon 4096 > /sys/fs/cgroup/memory.stat
        mount -t tmpfs none /proc; mkdir /proc/self; echo 0::/ > /proc/self/cgroup";
    let Some(report) = Report::in_container(setup) else { return };
    let facts = report.expect("memory", "warning", "raise the container's memory limit");
    assert_eq!([&facts["limit_bytes"], &facts["room_bytes"]], [536_870_912, 536_866_816]);
    // The rest of /proc is missing, which the other checks must bear.
    report.expect("shared_limits", "note", "cannot be read");
    report.expect("ofd_locks", "ok", "");
}

#[test]
fn limits_on_segments_are_found() {
    let page = rustix::param::page_size();
    let Some(report) = Report::in_container("echo 33554432 > /proc/sys/kernel/shmmax") else { return };
    assert_eq!(report.expect("shared_limits", "warning", "sysctl kernel.shmmax=")["largest_segment_bytes"], 32 << 20);
    report.expect("shared_memory", "ok", "");
    report.expect("ipc_namespace", "note", "--ipc=host");

    let report = Report::in_container("echo 10 > /proc/sys/kernel/shmall").unwrap();
    assert_eq!(report.expect("shared_limits", "warning", "sysctl kernel.shmall=")["largest_segment_bytes"], 10 * page);
    for limit in ["shmmax", "shmall", "shmmni"] {
        let report = Report::in_container(&format!("echo 0 > /proc/sys/kernel/{limit}")).unwrap();
        report.expect("shared_memory", "problem", limit);
    }
}

#[test]
fn no_segment_is_left_behind() {
    // There is room for one segment, so the second run would find none.
    let setup = "echo 1 > /proc/sys/kernel/shmmni; \"$0\" doctor > /dev/null";
    let Some(report) = Report::in_container(setup) else { return };
    report.expect("shared_memory", "ok", "");
}

#[test]
fn each_mode_of_huge_pages_is_read() {
    for (private, shared, levels) in [("never", "advise", ["note", "ok"]), ("always", "deny", ["ok", "note"])] {
        let setup = format!(
            "to=/sys/kernel/mm/transparent_hugepage; mount -t tmpfs none /sys; mkdir -p $to
            echo 'madvise [{private}]' > $to/enabled; echo '[{shared}] force' > $to/shmem_enabled"
        );
        let Some(report) = Report::in_container(&setup) else { return };
        assert_eq!(report.expect("huge_pages", levels[0], "")["mode"], private);
        assert_eq!(report.expect("shared_huge_pages", levels[1], "")["mode"], shared);
    }
}

#[test]
fn nixl_is_found_exactly_where_an_agent_starts() {
    let report = Report::of(&mut kvferry("doctor --json"));
    if kvferry::remote::Agent::new("lo", &Default::default()).is_err() {
        report.expect("nixl", "note", "pip install");
        return skip("NIXL is not installed, so only its absence was tried");
    }
    report.expect("nixl", "ok", "");
    Report::of(kvferry("doctor --json").env("UCX_TLS", "nothing")).expect("nixl", "warning", "starts no agent");
}
