//! A real file system that fills up, and a made-up cgroup, each in namespaces of the test's own.

use std::process::Command;

use super::common::rig::skip;
use super::*;

const CHILD: &str = "KVFERRY_TEST_CONTAINER";

/// Runs the calling test again in new user and mount namespaces, where `body` follows the shell's `setup`.
fn in_container(setup: &str, body: impl FnOnce()) {
    if std::env::var_os(CHILD).is_some() {
        return body();
    }
    let (folder, test) = (tempfile::tempdir().unwrap(), std::thread::current());
    let shell = |script: &str| {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-ec", script]).env("TMPDIR", folder.path());
        command
    };
    if !shell(setup).output().is_ok_and(|output| output.status.success()) {
        return skip("it needs unshare, and the right to mount in a user namespace").unwrap_or(());
    }
    let mut child = shell(&format!("{setup}\nexec \"$0\" --exact \"$1\""));
    let output =
        child.arg(std::env::current_exe().unwrap()).arg(test.name().unwrap()).env(CHILD, "1").output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && out.contains("1 passed"), "{}\n{out}\n{err}", output.status);
}

/// Takes all the room that is left, until it is dropped.
fn fill_the_disk() -> File {
    let mut filler = tempfile::tempfile().unwrap();
    let full = std::io::copy(&mut std::io::repeat(1), &mut filler).unwrap_err();
    assert_eq!(full.raw_os_error(), Some(libc::ENOSPC));
    filler
}

#[test]
fn a_store_on_a_full_file_system_goes_on_reopens_and_recovers() {
    in_container("mount -t tmpfs -o size=8m none \"$TMPDIR\"", || {
        let bench = Bench::new();
        invalid(bench.open(MIB, 9 * MIB), &["disk_bytes is 9437184", "room for 8388608", "lower that budget"]);
        let store = bench.open(2 * MIB, 4 * MIB).unwrap();
        let space = bench.space(&store, 8 * KIB);
        space.put_durably(0..50);
        let filler = fill_the_disk();
        space.put(50..100).unwrap();
        refused(store.flush(), ErrorKind::Io, &["No space left", "goes on from memory"]);
        space.assert_whole(0..100);
        space.scheduler().unwrap().remove(&names(0..1)).unwrap();
        assert!(store.stats().unwrap().disk_errors > 0);
        refused(store.close(), ErrorKind::Io, &["No space left"]);

        refused(bench.open(2 * MIB, 256 * KIB), ErrorKind::Io, &["No space left", "; free "]);
        let store = bench.open(2 * MIB, 4 * MIB).unwrap();
        let space = bench.space(&store, 8 * KIB);
        assert_eq!(space.present(0..50), Vec::from_iter(1..50));
        space.put(50..100).unwrap();
        drop(filler);
        // An attempt that began before may still fail this flush.
        store.flush().or_else(|_| store.flush()).unwrap();
        store.close().unwrap();
        bench.space(&bench.reopen().unwrap(), 8 * KIB).assert_whole(1..100);
    });
}

#[test]
fn a_memory_budget_above_the_cgroups_limit_is_refused() {
    let setup = "mount -t tmpfs none /sys; mkdir -p /sys/fs/cgroup
        echo 67108864 > /sys/fs/cgroup/memory.max; echo 0 > /sys/fs/cgroup/memory.swap.max
        echo active_anon 0 > /sys/fs/cgroup/memory.stat
        mount -t tmpfs none /proc; mkdir /proc/self; echo 0::/ > /proc/self/cgroup";
    in_container(setup, || {
        for bench in [Bench::new(), Bench::with_keys(20)] {
            let (before, words) = (bench.contents(), ["memory_bytes", "limited to 67108864", "memory limit"]);
            refused(bench.open(65 * MIB, 16 * MIB), ErrorKind::OutOfMemory, &words);
            assert!(bench.contents() == before);
            bench.open(60 * MIB, 16 * MIB).unwrap();
        }
    });
}
