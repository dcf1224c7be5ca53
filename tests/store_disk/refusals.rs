//! Each refusal names its cause and its remedy, and changes nothing in the folder.

use xxhash_rust::xxh3::xxh3_64;

use super::common::rig::skip;
use super::reader::HEADER_BYTES;
use super::seccomp::Flags;
use super::*;

const KEYS: u64 = 20;

impl Bench {
    #[track_caller]
    fn assert_unchanged_by(&self, work: impl FnOnce()) {
        let before = self.contents();
        work();
        assert!(self.contents() == before, "the folder was changed");
    }
}

#[test]
fn a_budget_too_small_for_one_block_fails_at_the_bind_and_drops_nothing() {
    let bench = Bench::with_keys(KEYS);
    for (memory_bytes, disk_bytes, name) in [(32, 16 * MIB, "memory_bytes is 32"), (MIB, 100, "disk_bytes is 100")] {
        let words = [name, "too small for one block of 8192", "raise that budget"];
        bench.assert_unchanged_by(|| {
            let store = bench.open(memory_bytes, disk_bytes).unwrap();
            assert_warns(&store, "budgets stay as they were");
            invalid(bench.space(&store, 8 * KIB).scheduler(), &words);
        });
        let new = Bench::new();
        invalid(new.space(&new.open(memory_bytes, disk_bytes).unwrap(), 8 * KIB).scheduler(), &words);
        new.space(&new.open(MIB, MIB).unwrap(), 8 * KIB).put_durably(0..1);
    }
    bench.space(&bench.reopen().unwrap(), 8 * KIB).assert_whole(0..KEYS);
}

#[test]
fn budgets_that_cannot_be_had_are_refused() {
    for bench in [Bench::new(), Bench::with_keys(KEYS)] {
        bench.assert_unchanged_by(|| {
            invalid(bench.open(0, 0), &["both 0", "give one tier a budget"]);
            invalid(bench.open(MIB, 1 << 48), &["disk_bytes is 281474976710656", "its disk has", "lower that budget"]);
            invalid(bench.open(MIB, u64::MAX), &["disk_bytes is 18446744073709551615", "the limit is"]);
            invalid(bench.open(u64::MAX, MIB), &["memory_bytes is 18446744073709551615", "the limit is"]);
            refused(bench.open(1 << 42, MIB), ErrorKind::OutOfMemory, &["memory_bytes", "do not fit", "ask for less"]);
        });
    }
}

#[test]
fn what_is_no_store_is_refused() {
    let bench = Bench::new();
    refused(bench.reopen(), ErrorKind::NotFound, &["there is none", "give memory_bytes or disk_bytes"]);
    fs::write(bench.path("thesis.tex"), "years of work").unwrap();
    bench.assert_unchanged_by(|| {
        invalid(bench.open(MIB, MIB), &["holds \"thesis.tex\"", "name a new or empty folder"]);
        invalid(bench.repair(), &["holds \"thesis.tex\""]);
        for path in [bench.path("thesis.tex"), bench.path("thesis.tex/store")] {
            let opened = Store::open(&bench.context, path, &StoreOptions::with_budgets(MIB, MIB));
            invalid(opened, &["it is a file", "name a new or empty folder"]);
        }
    });
    assert_eq!(fs::read_dir(&bench.folder).unwrap().count(), 1);
}

#[test]
fn a_link_in_place_of_a_file_is_not_followed() {
    for name in [INDEX, BLOCKS, "kvferry.lock"] {
        let (bench, elsewhere) = (Bench::with_keys(KEYS), Bench::new());
        fs::rename(bench.path(name), elsewhere.path("moved")).unwrap();
        std::os::unix::fs::symlink(elsewhere.path("moved"), bench.path(name)).unwrap();
        elsewhere.assert_unchanged_by(|| invalid(bench.repair(), &[name, "is not a regular file", "another folder"]));
    }
}

#[test]
fn a_newer_format_is_refused_even_by_a_repair() {
    let (bench, preamble) = (Bench::with_keys(KEYS), b"KVFSTORE\x02\0\0\0\0\0\0\0");
    bench.file(INDEX).write_all_at(&[&preamble[..], &xxh3_64(preamble).to_le_bytes()].concat(), 0).unwrap();
    // It need not have the same files.
    fs::rename(bench.path(BLOCKS), bench.path("kvferry.blocks.0")).unwrap();
    bench.assert_unchanged_by(|| {
        for opened in [bench.reopen(), bench.open(MIB, MIB), bench.repair()] {
            refused(opened, ErrorKind::Unsupported, &["format version 2", "reads up to 1", "upgrade kvferry"]);
        }
    });
}

#[test]
fn a_damaged_index_is_refused_until_a_repair_has_saved_what_it_can() {
    const LAST_RECORD: u64 = HEADER_BYTES + 128 * (4 + KEYS - 1);
    /// What is done, what the error says, and how many keys a repair saves.
    type Case = (fn(&Bench), &'static str, u64);
    let cases: [Case; 13] = [
        (|bench| bench.flip(INDEX, 0), "no valid header", KEYS),
        (|bench| bench.flip(INDEX, 8), "no valid header", KEYS),
        (|bench| bench.file(INDEX).write_all_at(&[7; 8192], 4096).unwrap(), "no valid header", KEYS),
        (|bench| bench.flip(INDEX, LAST_RECORD + 60), "1 records are not valid", KEYS - 1),
        (|bench| bench.flip(INDEX, HEADER_BYTES + 60), "1 records are not valid", 0),
        (|bench| bench.file(INDEX).set_len(LAST_RECORD).unwrap(), "is cut short", KEYS - 1),
        (|bench| bench.file(INDEX).set_len(LAST_RECORD + 20).unwrap(), "1 records are not valid", KEYS - 1),
        (|bench| bench.file(INDEX).set_len(5000).unwrap(), "no valid header", 0),
        (|bench| bench.file(INDEX).set_len(0).unwrap(), "no valid header", 0),
        (|bench| fs::remove_file(bench.path(INDEX)).unwrap(), "kvferry.index is missing", 0),
        (|bench| fs::write(bench.path(INDEX), common::pool::noise(50_001)).unwrap(), "no valid header", 0),
        (|bench| bench.file(BLOCKS).set_len((KEYS - 2) * 8 * KIB + 1).unwrap(), "kvferry.blocks lacks", KEYS - 2),
        (|bench| fs::remove_file(bench.path(BLOCKS)).unwrap(), "kvferry.blocks is missing", 0),
    ];
    for (number, (harm, cause, saved)) in cases.into_iter().enumerate() {
        println!("case {number}");
        let bench = Bench::with_keys(KEYS);
        harm(&bench);
        bench.assert_unchanged_by(|| {
            for opened in [bench.reopen(), bench.open(MIB, MIB)] {
                refused(opened, ErrorKind::Corrupt, &["is damaged", cause, "verify --repair"]);
            }
        });
        let store = bench.repair().unwrap();
        assert_eq!((store.stats().unwrap().keys, store.warnings().is_empty()), (saved, false));
        store.close().unwrap();

        let store = bench.reopen().unwrap();
        let (space, found) = (bench.space(&store, 8 * KIB), store.verify(false, |_, _| {}).unwrap());
        assert_eq!((found.parts, found.damaged_parts, found.damaged_records), (saved, 0, 0));
        assert_eq!(store.warnings(), [""; 0]);
        space.put_durably(0..2 * KEYS);
        space.assert_whole(0..2 * KEYS);
    }
}

#[test]
fn a_repair_that_is_refused_for_its_budgets_changes_nothing() {
    let (bench, mut options) = (Bench::with_keys(KEYS), StoreOptions::with_budgets(MIB, 1 << 48));
    options.repair = true;
    let open = || invalid(Store::open(&bench.context, &bench.folder, &options), &["disk_bytes"]);
    bench.flip(INDEX, 0);
    bench.assert_unchanged_by(open);
    fs::remove_file(bench.path(INDEX)).unwrap();
    bench.assert_unchanged_by(open);
}

#[test]
fn a_file_system_that_cannot_lock_is_refused() {
    // Of the commands in use, only those for locks on open files have this bit.
    let locks = Flags { argument: 1, any_of: libc::F_OFD_GETLK & libc::F_OFD_SETLK & !0xf };
    for (bench, errno) in [(Bench::new(), libc::ENOLCK), (Bench::with_keys(KEYS), libc::ENOSYS)] {
        bench.assert_unchanged_by(|| {
            let open = || seccomp::refuse(libc::SYS_fcntl, Some(locks), errno).map(|()| bench.open(MIB, MIB));
            match std::thread::scope(|scope| scope.spawn(open).join().unwrap()) {
                Ok(opened) => refused(opened, ErrorKind::Io, &["cannot lock", "use a local disk"]),
                Err(_) => skip("it needs seccomp").unwrap_or(()),
            }
        });
    }
}
