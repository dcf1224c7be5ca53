//! By default a context takes as many threads as its cgroup's quota allows. `tests/transfers` has the affinity mask.

use std::fs::File;
use std::os::unix::fs::FileExt;

use kvferry::Tier;

use crate::common::pool::run;
use crate::common::rig::{eventually, host_context, in_child, skip};
use crate::support::{Pair, mebibytes};

const ROOT: &str = "KVFERRY_TEST_ROOT";

/// The process is shut in a folder that holds the files of a cgroup, so no real one is changed.
#[test]
fn the_default_thread_count_keeps_to_the_cgroups_quota() {
    let folder = std::env::var_os(ROOT).is_none().then(|| tempfile::tempdir().unwrap());
    let root = folder.as_ref().map_or("", |folder| folder.path().to_str().unwrap());
    in_child(&[(ROOT, root)], || {
        if rustix::thread::sched_getaffinity(None).unwrap().count() < 2 {
            return skip("it needs two cores").unwrap_or(());
        }
        let (pair, status) =
            (Pair::new(&host_context(), [Tier::System; 2], mebibytes(16)), File::open("/proc/self/status").unwrap());
        let threads = || {
            let mut text = [0; 8192];
            let length = status.read_at(&mut text, 0).unwrap();
            let text = String::from_utf8_lossy(&text[..length]).into_owned();
            text.lines().find_map(|line| line.strip_prefix("Threads:")?.trim().parse::<u64>().ok()).unwrap()
        };
        if std::os::unix::fs::chroot(std::env::var_os(ROOT).unwrap()).is_err() {
            return skip("it needs the right to chroot").unwrap_or(());
        }
        let write = |path: &str, text: &str| {
            std::fs::create_dir_all(std::path::Path::new(path).parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        write("/proc/self/cgroup", "0::/server\n");
        write("/sys/fs/cgroup/server/cgroup.controllers", "cpu\n");
        let before = threads();
        for (quota, expected) in [("50000", 1), ("100000", 1), ("200000", 2)] {
            write("/sys/fs/cgroup/server/cpu.max", &format!("{quota} 100000\n"));
            let (context, (src, dst)) = (host_context(), pair.sides());
            run(&context, src, dst).unwrap();
            assert_eq!(threads() - before, expected, "under a quota of {quota} in 100000");
            drop(context);
            eventually("the threads are gone", || threads() == before);
        }
    });
}
