//! Judging from a file's status whether it may hold other bytes than it did.
//!
//! Size and modification time do not suffice, since `cp -p`, `rsync -t` and `touch -r` set the time. Nobody can set the
//! change time, but `chmod`, `chown` and `link` move it too, and those are harmless.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The coarsest clock of a file system, that of FAT. Changes within one tick get the same time.
const TICK: Duration = Duration::from_secs(2);

/// FUSE, CIFS, SMB2 and 9P, which may give a file another inode number once the kernel has forgotten it.
const RENUMBERING_FILE_SYSTEMS: [u32; 4] = [0x6573_5546, 0xff53_4d42, 0xfe53_4d42, 0x0102_1997];

/// A file's status at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    device: u64,
    /// None where numbers do not last.
    inode: Option<u64>,
    /// It tells a new file from a deleted one whose number it took.
    born: Option<SystemTime>,
    modified: (i64, i64),
    changed: (i64, i64),
    attributes: Attributes,
    /// Whether any later change is sure to move `changed`.
    is_settled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Attributes {
    mode: u32,
    owner: (u32, u32),
    links: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Same,
    /// The status allows a harmless cause, such as a `chmod` or a remount. The header must confirm it.
    Doubtful,
    Replaced,
    Changed,
}

impl Stamp {
    pub fn of(file: &File, status: &Metadata) -> Self {
        let is_renumbered =
            rustix::fs::fstatfs(file).is_ok_and(|system| RENUMBERING_FILE_SYSTEMS.contains(&(system.f_type as u32)));
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self {
            device: status.dev(),
            inode: (!is_renumbered).then(|| status.ino()),
            born: status.created().ok(),
            modified: (status.mtime(), status.mtime_nsec()),
            changed: (status.ctime(), status.ctime_nsec()),
            attributes: Attributes { mode: status.mode(), owner: (status.uid(), status.gid()), links: status.nlink() },
            is_settled: now.as_secs().abs_diff(status.ctime().max(0) as u64) > TICK.as_secs(),
        }
    }

    /// Judges a later status of what should be the same file.
    pub fn compare(&self, now: &Self) -> Verdict {
        let is_same_mount = now.device == self.device;
        let is_reborn = matches!((self.born, now.born), (Some(then), Some(now)) if then != now);
        let was_deleted = self.attributes.links == 0 && now.attributes.links > 0;
        let is_other_inode = now.inode != self.inode || is_reborn || was_deleted;
        if now.modified != self.modified {
            Verdict::Changed
        } else if is_other_inode && (is_same_mount || now.changed != self.changed) {
            Verdict::Replaced
        } else if now.changed != self.changed && now.attributes == self.attributes {
            Verdict::Changed
        } else if self.is_settled && now == self {
            Verdict::Same
        } else {
            Verdict::Doubtful
        }
    }
}

/// The cases that take a network file system, or a clock with long ticks.
#[cfg(test)]
mod tests {
    use super::*;

    const OLD: Stamp = Stamp {
        device: 40,
        inode: Some(7),
        born: None,
        modified: (100, 0),
        changed: (200, 0),
        attributes: Attributes { mode: 0o644, owner: (1, 1), links: 1 },
        is_settled: true,
    };

    #[test]
    fn a_remount_may_renumber_the_device_and_the_inode_but_moves_no_time() {
        assert_eq!(OLD.compare(&OLD), Verdict::Same);
        assert_eq!(OLD.compare(&Stamp { device: 41, ..OLD }), Verdict::Doubtful);
        assert_eq!(OLD.compare(&Stamp { device: 41, inode: Some(8), ..OLD }), Verdict::Doubtful);
        assert_eq!(OLD.compare(&Stamp { device: 41, changed: (201, 0), ..OLD }), Verdict::Changed);
        assert_eq!(OLD.compare(&Stamp { device: 41, inode: Some(8), changed: (201, 0), ..OLD }), Verdict::Replaced);
    }

    #[test]
    fn equal_times_prove_nothing_within_a_tick() {
        let fresh = Stamp { is_settled: false, ..OLD };
        assert_eq!(fresh.compare(&fresh), Verdict::Doubtful);
        assert_eq!(fresh.compare(&OLD), Verdict::Doubtful);
        assert_eq!(fresh.compare(&Stamp { inode: Some(8), ..fresh }), Verdict::Replaced);
    }

    #[test]
    fn a_file_that_takes_a_deleted_ones_number_is_another() {
        let deleted = Stamp { attributes: Attributes { links: 0, ..OLD.attributes }, ..OLD };
        assert_eq!(deleted.compare(&Stamp { changed: (201, 0), ..OLD }), Verdict::Replaced);
    }
}
