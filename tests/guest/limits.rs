//! An unprivileged user with few descriptors, no lockable memory or no more threads gets the work done, or an error
//! that says what ran out. Nothing leaks, and the context works again once the limit is lifted.

use std::fs::File;
use std::os::fd::AsRawFd;

use kvferry::{Context, Tier};
use rustix::process::{DumpableBehavior, Resource, Rlimit, geteuid, getrlimit, set_dumpable_behavior, setrlimit};

use crate::common::rig::{context, eventually, host_context, in_child, skip, tiers};
use crate::work::{PARTS, Work};

const NOBODY: u32 = 65534;

/// Gives up root, which the limits do not bind, and gives a folder that is still writable.
fn become_unprivileged() -> Option<tempfile::TempDir> {
    if geteuid().is_root() {
        // SAFETY: neither takes a pointer.
        if unsafe { libc::setgid(NOBODY) != 0 || libc::setuid(NOBODY) != 0 } {
            return skip("this process cannot change its user");
        }
        // Or else its own `/proc` would stay root's.
        set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
    }
    tempfile::tempdir().ok().or_else(|| skip("an unprivileged user cannot write in TMPDIR"))
}

fn under<T>(resource: Resource, limit: u64, work: impl FnOnce() -> T) -> T {
    let before = getrlimit(resource);
    setrlimit(resource, Rlimit { current: Some(limit), ..before }).unwrap();
    let result = work();
    setrlimit(resource, before).unwrap();
    result
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn every_limit_on_descriptors_gives_the_right_bytes_or_names_the_cause() {
    in_child(&[], || {
        let Some(folder) = become_unprivileged() else { return };
        let context = host_context();
        let mut work = Work::new(&context, [Tier::System; 2], folder.path());
        let (before, first_free) = (descriptors(), File::open(folder.path()).unwrap().as_raw_fd() as u64);
        for (name, part) in PARTS {
            let mut refusals = 0;
            // Past the first success too, since a spare descriptor changes what is tried.
            for limit in first_free..first_free + 9 {
                if let Err(error) = under(Resource::Nofile, limit, || part(&mut work, &context)) {
                    assert!(error.message().contains("Too many open files"), "{name}, under {limit}: {error}");
                    refusals += 1;
                }
                eventually("the descriptors are given back", || descriptors() == before);
            }
            assert!((1..9).contains(&refusals), "{name} was refused {refusals} times of 9");
        }
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2, "a temporary file was left behind");
    });
}

#[test]
fn a_closed_file_leaves_no_descriptor_with_the_workers() {
    in_child(&[], || {
        let (folder, context) = (tempfile::tempdir().unwrap(), host_context());
        let (mut work, before) = (Work::new(&context, [Tier::System; 2], folder.path()), descriptors());
        work.through_a_file(&context).unwrap();
        assert_eq!(descriptors(), before);
    });
}

#[test]
fn no_lockable_memory_is_needed() {
    in_child(&[], || {
        // The driver is started first, since its device files may be root's.
        let context = context(|_| {});
        let Some(folder) = become_unprivileged() else { return };
        let mut work = Work::new(&context, [Tier::System; 2], folder.path());
        for limit in [0, 64 << 10] {
            under(Resource::Memlock, limit, || {
                let host = host_context();
                PARTS.into_iter().for_each(|(name, part)| part(&mut work, &host).expect(name));
                // Whether the driver pins past the limit is its own affair, but a refusal must be an error.
                if let Err(error) = context.allocate(4 << 20, tiers()[tiers().len() / 2], &Default::default()) {
                    assert!(error.message().contains("pinning"), "{error}");
                }
            });
        }
    });
}

#[test]
fn with_no_thread_to_be_had_work_is_refused_and_with_one_it_arrives() {
    in_child(&[], || {
        let Some(folder) = become_unprivileged() else { return };
        if under(Resource::Nproc, 0, || std::thread::Builder::new().spawn(|| {}).is_ok()) {
            return skip("this kernel does not enforce RLIMIT_NPROC").unwrap_or(());
        }
        let with_threads = |threads| {
            let mut options = kvferry::ContextOptions::default();
            options.threads = threads;
            Context::new(None, &options).unwrap()
        };
        let mut work = Work::new(&host_context(), [Tier::System; 2], folder.path());
        for (name, part) in PARTS {
            let context = with_threads(4);
            let error = under(Resource::Nproc, 0, || part(&mut work, &context)).expect_err(name);
            assert!(error.message().contains("starting a thread"), "{name}: {error}");
            part(&mut work, &context).expect(name);
        }
        let (context, ids) = (with_threads(4), [0]);
        let one_block = |pool| crate::common::pool::Pool::blocks(pool, &ids);
        crate::common::pool::run(&context, one_block(&work.pair.src), one_block(&work.pair.dst)).unwrap();
        under(Resource::Nproc, 0, || work.copy(&context)).unwrap();
    });
}
