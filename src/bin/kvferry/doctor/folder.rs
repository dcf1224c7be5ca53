//! Whether a folder suits kvferry's files. It is tried with a file that has no name.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use kvferry::probe;

use super::{Finding, locks};
use crate::size;

/// Less than this holds only a few hundred blocks of a large model.
const LEAST_FREE_BYTES: u64 = 1 << 30;

enum Medium {
    Disk,
    Memory,
    Network,
    Overlay,
    Unknown,
}

pub fn check(folder: Option<&Path>) -> Vec<Finding> {
    let Some(folder) = folder else {
        let remedy = "run `kvferry doctor FOLDER` with the folder that is to hold kvferry's files";
        return vec![Finding::note("folder", "no folder was given, so no disk was checked", remedy)];
    };
    let unusable = |cause| {
        Finding::problem(
            "folder",
            format!("no file can be made in {folder:?}: {cause}"),
            "name a folder that exists and that this user may write, on a file system that is writable and not full",
        )
    };
    // With a slash after it, a path names a folder or nothing.
    let space = match rustix::fs::statfs(folder.join("")) {
        Ok(space) => space,
        Err(cause) => return vec![unusable(io::Error::from(cause))],
    };
    let mut findings = vec![check_file_system(&space), check_free_space(&space)];
    match open_unnamed(folder).or_else(|_| open_and_remove(folder)) {
        Ok([file, again]) => findings.extend([
            Finding::ok("folder", format!("files can be made in {folder:?}")),
            check_direct_io(&file),
            locks::check_ofd(&file, &again),
            locks::check_flock(&file, &again),
        ]),
        Err(cause) => findings.push(unusable(cause)),
    }
    findings
}

/// A new file, opened twice, because a lock shows only to another open file description.
fn open_unnamed(folder: &Path) -> io::Result<[File; 2]> {
    let file = read_write().custom_flags(libc::O_TMPFILE).open(folder)?;
    let again = read_write().open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    Ok([file, again])
}

/// The same where there is no `O_TMPFILE`, as on NFS, or no `/proc`.
fn open_and_remove(folder: &Path) -> io::Result<[File; 2]> {
    let path = folder.join(format!(".kvferry-doctor-{:016x}", fastrand::u64(..)));
    let file = read_write().create_new(true).open(&path)?;
    let again = read_write().open(&path);
    fs::remove_file(&path).map_err(|cause| io::Error::other(format!("{path:?} cannot be removed: {cause}")))?;
    Ok([file, again?])
}

fn read_write() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

fn check_file_system(space: &rustix::fs::StatFs) -> Finding {
    const CHECK: &str = "file_system";
    const REMEDY: &str = "use a folder on a local disk, with ext4 or XFS";
    let magic = space.f_type as u32;
    let unknown = format!("type {magic:#x}");
    let (name, medium) = match magic {
        0xef53 => ("ext4", Medium::Disk),
        0x5846_5342 => ("xfs", Medium::Disk),
        0x9123_683e => ("btrfs", Medium::Disk),
        0xf2f5_2010 => ("f2fs", Medium::Disk),
        0x2fc1_2fc1 => ("zfs", Medium::Disk),
        0x0102_1994 => ("tmpfs", Medium::Memory),
        0x8584_58f6 => ("ramfs", Medium::Memory),
        0x6969 => ("nfs", Medium::Network),
        0xff53_4d42 | 0xfe53_4d42 => ("smb", Medium::Network),
        0x0bd0_0bd0 => ("lustre", Medium::Network),
        0x00c3_6400 => ("ceph", Medium::Network),
        0x4750_4653 => ("gpfs", Medium::Network),
        0x0102_1997 => ("9p", Medium::Network),
        0x794c_7630 => ("overlay", Medium::Overlay),
        0x6573_5546 => ("fuse", Medium::Unknown),
        _ => (unknown.as_str(), Medium::Unknown),
    };
    let is_on = format!("the folder is on {name}");
    let finding = match medium {
        Medium::Disk => Finding::ok(CHECK, is_on),
        Medium::Memory => {
            Finding::warning(CHECK, format!("{is_on}, so its files take memory and do not outlast a reboot"), REMEDY)
        }
        Medium::Network => Finding::note(CHECK, format!("{is_on}, so its speed and locks depend on a server"), REMEDY),
        Medium::Overlay => {
            Finding::note(CHECK, format!("{is_on}, so its files may go with the container"), "use a mounted volume")
        }
        Medium::Unknown => Finding::note(CHECK, format!("{is_on}, which may not be a local disk"), REMEDY),
    };
    finding.with("type", name)
}

fn check_free_space(space: &rustix::fs::StatFs) -> Finding {
    const CHECK: &str = "free_space";
    const REMEDY: &str = "free some space, or use another disk; a block file reserves all its space when it is made";
    let [free, total] = [space.f_bavail, space.f_blocks].map(|blocks| blocks.saturating_mul(space.f_frsize as u64));
    if total == 0 {
        return Finding::note(CHECK, "the file system does not tell its size", "see that it has room for your files");
    }
    let message = format!("{} of {} are free", size::show(free), size::show(total));
    let finding = match free {
        0 => Finding::problem(CHECK, message, REMEDY),
        1..LEAST_FREE_BYTES => Finding::warning(CHECK, message, REMEDY),
        _ => Finding::ok(CHECK, message),
    };
    finding.with("free_bytes", free).with("total_bytes", total)
}

fn check_direct_io(file: &File) -> Finding {
    const CHECK: &str = "direct_io";
    match probe::direct_io(file) {
        Ok(true) => Finding::ok(CHECK, "a page was written and read back with direct I/O"),
        Ok(false) => Finding::warning(
            CHECK,
            "direct I/O is refused, so blocks go through the page cache, which costs a copy and memory",
            "use a file system that has O_DIRECT, such as ext4 or XFS",
        ),
        Err(error) => Finding::problem(
            CHECK,
            format!("a file of one page failed: {error}"),
            "check the disk's free space, quota and health, and `ulimit -f` and `ulimit -n`",
        ),
    }
}
