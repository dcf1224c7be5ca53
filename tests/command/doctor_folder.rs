//! `kvferry doctor FOLDER`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::report::Report;
use crate::seccomp::Flags;
use crate::{Output, kvferry};

fn names_in(folder: &Path) -> Vec<String> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn a_folder_is_left_as_it_was_with_or_without_unnamed_files() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("mine"), "kept").unwrap();
    let unnamed = Flags { argument: 2, any_of: libc::O_TMPFILE & !libc::O_DIRECTORY };
    let without = Report::refusing(libc::SYS_openat, Some(unnamed), libc::EOPNOTSUPP, folder.path());
    for report in without.into_iter().chain([Report::of_folder(folder.path())]) {
        for check in ["folder", "ofd_locks", "flock"] {
            report.expect(check, "ok", "");
        }
    }
    assert_eq!(names_in(folder.path()), ["mine"]);
    assert_eq!(fs::read(folder.path().join("mine")).unwrap(), b"kept");
}

#[test]
fn what_is_no_folder_is_a_problem() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("file");
    fs::write(&file, "kept").unwrap();
    Report::of_folder(&folder.path().join("missing")).expect("folder", "problem", "No such file");
    Report::of_folder(&file).expect("folder", "problem", "Not a directory");
    assert_eq!(names_in(folder.path()), ["file"]);
    assert_eq!(fs::read(file).unwrap(), b"kept");
}

#[test]
fn a_path_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(OsStr::from_bytes(b"a\x1b[2J\r\xff"));
    fs::create_dir(&path).unwrap();
    Report::of_folder(&path).expect("folder", "ok", "");
    let text = Output::of(kvferry("doctor").arg(&path).env("KVFERRY_NIXL_LIB", &path)).stdout;
    assert!(text.contains("[2J") && !text.replace('\n', "").contains(char::is_control), "{text:?}");
}

#[test]
fn locks_that_are_refused_or_keep_nobody_out_are_problems() {
    let folder = tempfile::tempdir().unwrap();
    // Of the commands that the doctor gives `fcntl`, only those for these locks have this bit.
    let ofd = Some(Flags { argument: 1, any_of: 32 });
    for (call, flags, check, other) in
        [(libc::SYS_fcntl, ofd, "ofd_locks", "flock"), (libc::SYS_flock, None, "flock", "ofd_locks")]
    {
        // With an errno of 0, the call succeeds and does nothing.
        for (errno, words) in [(libc::ENOLCK, "is refused"), (0, "two writers at once")] {
            let Some(report) = Report::refusing(call, flags, errno, folder.path()) else { return };
            report.expect(check, "problem", words);
            report.expect(other, "ok", "");
        }
    }
}

#[test]
fn a_small_file_system_in_memory_is_found() {
    let Some(report) = Report::in_container("mount -t tmpfs -o size=1m none \"$FOLDER\"") else { return };
    assert_eq!(report.expect("file_system", "warning", "take memory")["type"], "tmpfs");
    assert_eq!(report.expect("free_space", "warning", "")["free_bytes"], 1 << 20);
}

#[test]
fn a_file_system_with_no_direct_io_is_found() {
    let Some(report) = Report::in_container("mount -t ramfs none \"$FOLDER\"") else { return };
    report.expect("direct_io", "warning", "page cache");
    report.expect("free_space", "note", "does not tell");
}

#[test]
fn a_full_or_read_only_file_system_is_a_problem() {
    let fill = "mount -t tmpfs -o size=1m none \"$FOLDER\"; head -c 1048576 /dev/zero > \"$FOLDER/all\"";
    let Some(report) = Report::in_container(fill) else { return };
    report.expect("free_space", "problem", "0 B");
    report.expect("direct_io", "problem", "No space left");

    let report = Report::in_container("mount -t tmpfs -o ro none \"$FOLDER\"").unwrap();
    report.expect("folder", "problem", "Read-only");
}
