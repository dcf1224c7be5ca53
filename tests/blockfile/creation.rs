//! Creation is atomic, and a lock ends with its process, on local file systems and on stand-ins for others.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use kvferry::blockfile::BlockState;

use super::lifecycle::overwriting;
use super::processes::child;
use super::stand_ins::{self, FileSystem};
use super::*;

fn names(bench: &Bench) -> Vec<String> {
    fs::read_dir(&bench.folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// How many blocks the file holds: 4 for the old one, and 0 for the new.
fn blocks_held(bench: &Bench) -> usize {
    let states = bench.open().unwrap().list(0..4).unwrap();
    states.into_iter().filter(|state| *state != BlockState::Empty).count()
}

/// The system calls with which a file is built and named.
const STEPS: &[i64] = &[
    libc::SYS_flock,
    libc::SYS_fallocate,
    libc::SYS_pwrite64,
    libc::SYS_fdatasync,
    libc::SYS_linkat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
    libc::SYS_renameat2,
    libc::SYS_fsync,
];

#[test]
fn a_kill_at_any_step_leaves_the_old_file_or_the_new() {
    if let Ok(argument) = std::env::var("KVFERRY_TEST_CHILD") {
        let [step, system, path] = argument.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{argument}") };
        stand_ins::enter(if system == "Nfs" { FileSystem::Nfs } else { FileSystem::Local });
        seccomp::kill_at(step.parse().unwrap()).unwrap();
        return drop(BlockFile::create(path, &layout(SMALL), &overwriting()).unwrap());
    }
    if !stand_ins::can_filter() {
        return skipped("it needs seccomp");
    }
    let mut kills = 0;
    for system in [FileSystem::Local, FileSystem::Nfs] {
        for (&step, replaces) in STEPS.iter().flat_map(|step| [(step, false), (step, true)]) {
            let (bench, case) = (Bench::new(), format!("{system:?}, system call {step}, replacing: {replaces}"));
            if replaces {
                bench.filled((0, 0));
            }
            let argument = format!("{step} {system:?} {}", bench.path().display());
            let ended =
                child("creation::a_kill_at_any_step_leaves_the_old_file_or_the_new", argument).output().unwrap();
            let killed = ended.status.signal() == Some(libc::SIGSYS);
            assert!(killed || ended.status.success(), "{case}: {ended:?}");
            kills += usize::from(killed);
            let is_named = !killed || step == libc::SYS_fsync;
            if replaces || is_named {
                assert_eq!(blocks_held(&bench), if is_named { 0 } else { 4 }, "{case}");
            } else {
                assert!(!bench.path().exists(), "{case}");
                bench.create(SMALL, (0, 0));
            }
            assert_eq!(names(&bench), ["cache.kvf"], "{case}");
        }
    }
    assert!(kills >= 24, "only {kills} runs were killed");
}

#[test]
fn of_several_makers_of_one_file_one_succeeds() {
    for system in [FileSystem::Local, FileSystem::Nfs].repeat(20) {
        let bench = Bench::new();
        let create = || stand_ins::on(system, || BlockFile::create(bench.path(), &layout(SMALL), &Default::default()));
        let results =
            std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(create)).map(|each| each.join().unwrap()));
        assert_eq!(results.iter().flatten().count(), 1, "{results:?}");
        for error in results.iter().filter_map(|result| result.as_ref().err()) {
            assert!(matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Busy), "{error}");
        }
        assert_eq!(names(&bench), ["cache.kvf"]);
    }
}

#[test]
fn makers_that_ask_to_overwrite_are_never_told_to_ask_for_it() {
    for system in [FileSystem::Local, FileSystem::Nfs].repeat(20) {
        let bench = Bench::new();
        let create = || stand_ins::on(system, || BlockFile::create(bench.path(), &layout(SMALL), &overwriting()));
        let results =
            std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(create)).map(|each| each.join().unwrap()));
        assert_eq!(results.iter().flatten().count(), 1, "{results:?}");
        for error in results.iter().filter_map(|result| result.as_ref().err()) {
            assert_eq!(error.kind(), ErrorKind::Busy, "{error}");
        }
    }
}

/// A lease makes an open for writing wait, as a file server that does not answer would.
#[test]
fn an_open_that_waits_holds_up_no_other_file() {
    let (bench, other) = (Bench::new(), Bench::new());
    bench.create(SMALL, (0, 0));
    let leased = fs::File::open(bench.path()).unwrap();
    // SAFETY: these commands take a number, and no memory.
    let control = |command: i32, argument: i32| unsafe { libc::fcntl(leased.as_raw_fd(), command, argument) };
    // The notice of a waiting open would otherwise be SIGIO, which kills.
    const F_SETSIG: i32 = 10;
    control(F_SETSIG, libc::SIGURG);
    while control(libc::F_SETLEASE, libc::F_RDLCK) != 0 {
        // Another test's child may have the writer's descriptor until its exec.
        if std::io::Error::last_os_error().kind() != std::io::ErrorKind::WouldBlock {
            return skipped("it needs leases");
        }
    }
    std::thread::scope(|scope| {
        let opening = scope.spawn(|| bench.open());
        while control(libc::F_GETLEASE, 0) == libc::F_RDLCK {
            std::thread::yield_now();
        }
        other.create(SMALL, (0, 0)).close(None).unwrap();
        assert_eq!(control(libc::F_SETLEASE, libc::F_UNLCK), 0, "the other file waited until the lease ran out");
        opening.join().unwrap().unwrap();
    });
}

#[test]
fn the_lock_ends_with_its_writer_though_a_forked_child_lives_on() {
    if let Ok(path) = std::env::var("KVFERRY_TEST_CHILD") {
        let _file = BlockFile::create(path, &layout(SMALL), &Default::default()).unwrap();
        // SAFETY: the forked child makes only system calls, and both end without running destructors.
        unsafe {
            if libc::fork() == 0 {
                libc::write(1, c"\nforked\n".as_ptr().cast(), 8);
                libc::read(0, [0u8].as_mut_ptr().cast(), 1);
            }
            libc::_exit(0);
        }
    }
    let (bench, test) = (Bench::new(), "creation::the_lock_ends_with_its_writer_though_a_forked_child_lives_on");
    let mut writer = child(test, bench.path().display().to_string()).stdin(Stdio::piped()).spawn().unwrap();
    let _keeps_the_forked_child_alive = writer.stdin.take();
    assert!(BufReader::new(writer.stdout.take().unwrap()).lines().any(|line| line.unwrap() == "forked"));
    writer.wait().unwrap();
    bench.open().unwrap();
}

#[test]
fn on_nfs_a_file_is_created_and_replaced() {
    let bench = Bench::new();
    stand_ins::on(FileSystem::Nfs, || {
        bench.filled((0, 0));
        assert_eq!(blocks_held(&bench), 4);
        let again = BlockFile::create(bench.path(), &layout(SMALL), &Default::default());
        assert_fails(again, ErrorKind::InvalidArgument, &["exists already"]);
        BlockFile::create(bench.path(), &layout(SMALL), &overwriting()).unwrap();
        assert_eq!((blocks_held(&bench), names(&bench).len()), (0, 1));
    });
}

#[test]
fn where_locks_are_missing_or_bind_other_descriptors_the_error_has_the_remedy() {
    for (system, remedy) in [(FileSystem::LustreWithoutLocks, "mount Lustre with `flock`"), (FileSystem::Smb, "nobrl")]
    {
        let (bench, empty) = (Bench::new(), Bench::new());
        bench.filled((0, 0));
        stand_ins::on(system, || {
            assert_fails(bench.open(), ErrorKind::Io, &[remedy]);
            for path in [bench.path(), empty.path()] {
                assert_fails(BlockFile::create(path, &layout(SMALL), &overwriting()), ErrorKind::Io, &[remedy]);
            }
            BlockFile::open(bench.path(), &read_only()).unwrap();
        });
        assert_eq!((blocks_held(&bench), names(&bench).len(), names(&empty).len()), (4, 1, 0));
    }
}
