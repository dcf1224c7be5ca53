//! Another file of equal size and modification time under a checkpoint's name, and changes that are harmless.

use std::fs::{self, File, Permissions};
use std::ops::ControlFlow;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::time::{Duration, SystemTime};

use kvferry::ErrorKind;
use kvferry::checkpoint::{Cast, Checkpoint};

use crate::files::{Folder, Stored, encode, random, refused};
use crate::load::sparse;
use crate::rig::{FILE, Rig, evict, quietly};

/// Puts the content under the path, which is a link to "blob".
type Swap = fn(&Path, &[u8]);

const SWAPS: [(&str, Swap); 4] = [
    ("rename", |path, content| {
        write(&path.with_file_name("new"), content);
        fs::rename(path.with_file_name("new"), path.with_file_name("blob")).unwrap();
    }),
    ("delete and create", |path, content| {
        fs::remove_file(path.with_file_name("blob")).unwrap();
        write(&path.with_file_name("blob"), content);
    }),
    ("another link", |path, content| {
        write(&path.with_file_name("new"), content);
        fs::remove_file(path).unwrap();
        symlink("new", path).unwrap();
    }),
    ("rewrite", write),
];

fn write(path: &Path, content: &[u8]) {
    fs::write(path, content).unwrap();
    File::open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30)).unwrap();
}

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Waits until a change of `path` would get a later time than its last one did.
fn await_next_tick(path: &Path) {
    let changed = |path: &Path| path.metadata().map(|status| (status.ctime(), status.ctime_nsec())).unwrap();
    let clock = path.with_file_name("clock");
    fs::write(&clock, b"1").unwrap();
    while changed(&clock) <= changed(path) {
        fs::write(&clock, b"1").unwrap();
    }
}

fn tensors() -> [Stored; 2] {
    [random("x", "U8", 8, &[20_000]), random("y", "U8", 8, &[20_000])]
}

fn opened() -> (Folder, Checkpoint) {
    let folder = Folder::new(&[]);
    write(&folder.path("blob"), &encode(&tensors()));
    symlink("blob", folder.path(FILE)).unwrap();
    let checkpoint = Checkpoint::open(folder.path("")).unwrap();
    (folder, checkpoint)
}

/// The same file but for its last byte, which no look at the header can show.
fn with_another_end() -> Vec<u8> {
    let mut content = encode(&tensors());
    *content.last_mut().unwrap() ^= 1;
    content
}

#[track_caller]
fn assert_refused(checkpoint: &Checkpoint, case: &str) {
    let result = Rig::host().load_all(checkpoint, Cast::None);
    assert!(result.is_err(), "{case} went unseen");
    assert_eq!(refused(result, &[FILE, "changed", "open the checkpoint again"]).kind(), ErrorKind::Corrupt);
}

#[test]
fn a_swap_before_the_load_is_refused() {
    for (name, swap) in SWAPS {
        let (folder, checkpoint) = opened();
        await_next_tick(&folder.path(FILE));
        swap(&folder.path(FILE), &with_another_end());
        assert_refused(&checkpoint, name);
    }
}

#[test]
fn a_chmod_hides_no_swap_that_moves_a_tensor_or_changes_every_value() {
    let ([x, y], [mut other_x, other_y]) = (tensors(), tensors());
    other_x.data.reverse();
    for content in [encode(&[y, x]), encode(&[other_x, other_y])] {
        for (name, swap) in SWAPS {
            let (folder, checkpoint) = opened();
            swap(&folder.path(FILE), &content);
            chmod(&folder.path(FILE), 0o400);
            assert_refused(&checkpoint, name);
        }
    }
}

#[test]
fn a_chmod_or_a_new_link_is_harmless_but_excuses_no_later_rewrite() {
    let ((folder, checkpoint), rig) = (opened(), Rig::host());
    let (path, mut bypassing) = (folder.path("blob"), rig.options());
    bypassing.bypass_page_cache = true;
    let changes: [&dyn Fn(); 3] =
        [&|| chmod(&path, 0o700), &|| fs::hard_link(&path, folder.path("twin")).unwrap(), &|| chmod(&path, 0o600)];
    for change in changes {
        change();
        evict(&folder, FILE);
        let upload = rig.upload(&checkpoint, &[]).unwrap();
        upload.enqueue_all(Cast::None).unwrap();
        rig.assert_holds(&upload.finish(&bypassing, quietly).unwrap(), &tensors());
    }
    await_next_tick(&path);
    write(&path, &with_another_end());
    assert_refused(&checkpoint, "a rewrite after a chmod");
}

/// A load that ends before it reports any progress shows nothing, so a larger one follows.
#[test]
fn a_rewrite_during_the_load_gives_the_old_bytes_or_an_error() {
    for bytes in [64 << 20, 256 << 20, 1 << 30, 4 << 30] {
        let ((folder, checkpoint), rig, mut was_rewritten) = (sparse(bytes, b"old"), Rig::host(), false);
        let file = File::options().write(true).open(folder.path(FILE)).unwrap();
        let status = file.metadata().unwrap();
        let upload = rig.upload(&checkpoint, &[]).unwrap();
        upload.enqueue_all(Cast::None).unwrap();
        let result = upload.finish(&rig.options(), |done, _| {
            if (1..bytes / 2).contains(&done) && !std::mem::replace(&mut was_rewritten, true) {
                file.write_all_at(b"new", status.len() - 3).unwrap();
                file.set_modified(status.modified().unwrap()).unwrap();
            }
            ControlFlow::Continue(())
        });
        match result {
            Ok(loaded) => assert_eq!(rig.read(loaded.all()[0].buffer(), bytes - 3, 3), b"old"),
            failed => return assert_eq!(refused(failed, &[FILE, "changed"]).kind(), ErrorKind::Corrupt),
        }
    }
    panic!("no load lasted until the rewrite");
}
