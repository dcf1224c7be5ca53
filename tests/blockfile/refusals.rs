//! System calls that the kernel refuses, as a container or a file system would. A seccomp filter on the test's own
//! thread, which the context's threads inherit, does the refusing.

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use kvferry::{ContextOptions, Counter};

use super::seccomp::{self, Flags};
use super::stand_ins::{self, FileSystem};
use super::*;

/// Runs `test` on a thread where `call` fails with `errno`: always, or when it is given one of `flags`.
fn refusing(call: i64, flags: Option<Flags>, errno: i32, test: impl FnOnce() + Send) {
    stand_ins::on(FileSystem::Local, || match seccomp::refuse(call, flags, errno) {
        Ok(()) => test(),
        Err(_) => skipped("it needs seccomp"),
    });
}

/// Writes and reads 8 MiB, and gives the context and what it logged.
fn round_trip() -> (Context, Vec<String>) {
    let (lines, mut options) = (Arc::new(Mutex::new(Vec::new())), ContextOptions::default());
    let log = lines.clone();
    options.logger = Some(Arc::new(move |_, line| log.lock().unwrap().push(line.to_owned())));
    let (bench, geometry) = (Bench::on(Context::new(None, &options).unwrap()), Geometry { dim: 8192, ..SMALL });
    let (pool, file) = (bench.pool(NHD, geometry, 1), bench.create(geometry, (1, 1)));
    bench.copy(Side::blocks(&pool, &ALL), Side::blocks(&file, &ALL)).unwrap();
    assert_eq!(bench.read_back(&file, &pool), [None; 4]);
    (bench.context, lines.lock().unwrap().clone())
}

#[test]
fn direct_io_is_used_where_it_is_allowed() {
    let (context, lines) = round_trip();
    if !lines.is_empty() {
        return skipped(lines.join("; "));
    }
    let counters =
        [Counter::DirectIoBytes, Counter::BufferedIoBytes, Counter::BufferedIoFallbacks, Counter::ThreadIoFallbacks];
    // Payloads that share a page with the table are written through the page cache.
    let page = tempfile::tempfile().unwrap().metadata().unwrap().blksize().max(rustix::param::page_size() as u64);
    let cached = rules::payload(0).next_multiple_of(page) - rules::payload(0);
    assert_eq!(counters.map(|counter| context.counter(counter, None)), [(16 << 20) - cached, cached, 0, 0]);
}

#[test]
fn direct_io_refused_at_open_falls_back_and_is_counted() {
    refusing(libc::SYS_openat, Some(Flags { argument: 2, any_of: libc::O_DIRECT }), libc::EINVAL, || {
        let (context, lines) = round_trip();
        let count = |counter| context.counter(counter, None);
        assert_eq!([Counter::DirectIoBytes, Counter::BufferedIoBytes].map(count), [0, 16 << 20]);
        assert!(count(Counter::BufferedIoFallbacks) > 0);
        assert_eq!(lines.iter().filter(|line| line.contains("direct I/O was refused")).count(), 1);
    });
}

#[test]
fn io_uring_refused_at_set_up_or_later_falls_back_and_is_counted() {
    for call in [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter] {
        refusing(call, None, libc::EPERM, || assert!(round_trip().0.counter(Counter::ThreadIoFallbacks, None) > 0));
    }
}

#[test]
fn a_full_disk_or_a_failed_flush_at_creation_loses_nothing() {
    for (call, code, words) in
        [(libc::SYS_fallocate, libc::ENOSPC, "No space"), (libc::SYS_fdatasync, libc::EIO, "flush")]
    {
        let bench = Bench::new();
        let pool = bench.filled((0, 0)).0;
        refusing(call, None, code, || {
            for path in [bench.path(), bench.folder.path().join("new")] {
                assert_fails(
                    BlockFile::create(path, pool.layout(), &lifecycle::overwriting()),
                    ErrorKind::Io,
                    &[words],
                );
            }
        });
        assert_eq!(std::fs::read_dir(&bench.folder).unwrap().count(), 1);
        assert_eq!(bench.read_back(&bench.open().unwrap(), &pool), [None; 4]);
    }
}

#[test]
fn a_failed_flush_fails_the_close_but_frees_the_lock() {
    let bench = Bench::new();
    let file = bench.filled((0, 0)).1;
    refusing(libc::SYS_fdatasync, None, libc::EIO, || {
        assert_fails(file.close(None), ErrorKind::Io, &["cache.kvf", "flush failed"]);
        bench.open().unwrap();
    });
}

#[test]
fn a_name_that_cannot_be_flushed_fails_the_flush_and_not_the_creation() {
    let bench = Bench::new();
    bench.filled((0, 0));
    refusing(libc::SYS_fsync, None, libc::EIO, || {
        let file = BlockFile::create(bench.path(), &layout(SMALL), &lifecycle::overwriting()).unwrap();
        assert_fails(file.flush(), ErrorKind::Io, &["a flush failed", "os error 5"]);
    });
}
