//! Random operations on an index by itself, with a kill after every change.

mod kills;
mod user;

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use fastrand::Rng;

use super::arena::{Field, Index, LOG_ENTRIES, Ref};
use super::keys::Level;
use super::leases::Kind;
use super::lock::SharedIndex;
use super::records::{chunk, entry, extent, lease, part, room, space};
use super::root::{self, Division, ROOT};
use super::spaces::MOST_SWEPT_BUCKETS;
use super::table::BUCKETS_IN_A_PAGE;
use crate::store::budgets::Budgets;
use crate::store::presence::Presence;
use crate::store::segment::Segment;
use crate::sync::UninheritedFile;
pub(super) use kills::watch;
use user::{User, description, pin_or_make};

const KIB: u64 = 1 << 10;

/// An index with files of its own, so every other member counts as dead.
fn new_index(budgets: Budgets, member: u32, grain_sectors: u64) -> SharedIndex {
    let folder = tempfile::tempdir().unwrap();
    let open = |name| {
        UninheritedFile::open(File::options().read(true).write(true).create(true), &folder.path().join(name)).unwrap()
    };
    let segment = Segment::create(Division::of(budgets).bytes, rustix::process::geteuid().as_raw()).unwrap();
    let shared = SharedIndex::new(segment, Presence::enter(open("lock"), Arc::new(open("blocks")), member).unwrap());
    shared.lock_unshared().format(budgets, grain_sectors, 7, 1);
    shared
}

/// Clears everything, after which only the table and the last extent may be left.
fn check_nothing_leaks(index: &Index<'_>) {
    while let Some(space) = index.spaces().next() {
        index.clear_space(space);
    }
    while index.has_unswept() {
        index.sweep();
    }
    user::erase(index);
    index.audit();
    assert_eq!([root::ENTRIES, root::ROOM_WORDS, root::USED_SECTORS, root::LEASES].map(|f| index.root(f)), [0; 4]);
    assert!(index.record_bytes() <= 64 + 512 * index.root(root::BUCKETS).div_ceil(BUCKETS_IN_A_PAGE));
}

fn for_seeds(count: u64, mut test: impl FnMut(&mut Rng)) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    for seed in number("KVFERRY_SEED").map_or(0..count * number("KVFERRY_SEEDS").unwrap_or(1), |seed| seed..seed + 1) {
        let passed = catch_unwind(AssertUnwindSafe(|| test(&mut Rng::with_seed(seed)))).is_ok();
        assert!(passed, "replay with KVFERRY_SEED={seed}");
    }
}

#[test]
fn random_operations_keep_the_index_consistent() {
    let mut most_pieces = [0; 2];
    for_seeds(24, |rng| {
        let memory_bytes = [32, 64, 256, 2048][rng.usize(..4)] * KIB;
        let budgets = Budgets { memory_bytes, disk_bytes: [0, 32, 256, 4096][rng.usize(..4)] * KIB };
        let shared = new_index(budgets, 1, [1, 8][rng.usize(..2)]);
        let (index, mut user) = (shared.lock().unwrap(), User::new(rng.fork(), memory_bytes));
        for step in 0..4000 {
            user.step(&index);
            if step % 16 == 0 {
                index.audit();
            }
        }
        user.leave(&index);
        check_nothing_leaks(&index);
        most_pieces = [0, 1].map(|tier| user.most_pieces[tier].max(most_pieces[tier]));
    });
    let is_replay = std::env::var_os("KVFERRY_SEED").is_some();
    assert!(
        is_replay || most_pieces.iter().all(|&pieces| pieces > 1),
        "a tier never put a block in pieces: {most_pieces:?}"
    );
}

#[test]
fn a_kill_after_any_change_leaves_the_last_commit_and_leaks_nothing() {
    let mut kills = 0;
    for_seeds(6, |rng| {
        let memory_bytes = [32, 64][rng.usize(..2)] * KIB;
        let budgets = Budgets { memory_bytes, disk_bytes: [0, 40, 64, 256][rng.usize(..4)] * KIB };
        let shared = new_index(budgets, 1, 1);
        let (index, mut user) = (shared.lock().unwrap(), User::new(rng.fork(), memory_bytes));
        (0..rng.u32(..2000)).for_each(|_| user.step(&index));
        kills += kills::after_each_change(&index, || (0..300).for_each(|_| user.step(&index))).kills;
    });
    println!("{kills} kills");
    assert!(kills > 5000, "there were only {kills} kills");
}

#[test]
fn the_longest_transaction_leaves_a_quarter_of_the_log_free() {
    let shared = new_index(Budgets { memory_bytes: 64 * KIB, disk_bytes: 0 }, 1, 1);
    let index = shared.lock().unwrap();
    let make = |space: u8, name: &[u8]| {
        let pins = index.new_lease(Kind::Pins, 1, false).unwrap();
        pin_or_make(&index, &description(space, 1), name, pins).unwrap();
    };
    // Where a block has been, each word of a new record is a change.
    let draft = index.new_lease(Kind::Rooms, 0, false).unwrap();
    while index.extend_in_memory(draft, 4 * KIB) {}
    for range in index.rooms(index.get(draft, lease::DRAFT)) {
        // SAFETY: the room is in the segment, and nothing else uses it.
        unsafe {
            shared.segment.as_ptr().add(range.start as usize).write_bytes(0xee, (range.end - range.start) as usize)
        };
    }
    index.release(draft);
    let mut names = 0u32..;
    while index.root(root::BUCKETS) < BUCKETS_IN_A_PAGE {
        make(1, &names.next().unwrap().to_le_bytes());
    }
    let longest = kills::after_each_change(&index, || make(2, &[0xab; 64])).longest_transaction;
    assert!(index.root(root::BUCKETS) > BUCKETS_IN_A_PAGE, "it made no page");
    println!("{longest} changes");
    assert!((200..=LOG_ENTRIES * 3 / 4).contains(&longest), "it has {longest} changes");
}

#[test]
fn a_step_of_the_sweep_searches_only_a_few_buckets() {
    let shared = new_index(Budgets { memory_bytes: 4096 * KIB, disk_bytes: 0 }, 1, 1);
    let index = shared.lock().unwrap();
    for number in 0..10_000u32 {
        let pins = index.new_lease(Kind::Pins, 1, false).unwrap();
        pin_or_make(&index, &description((number == 0).into(), 1), &number.to_le_bytes(), pins).unwrap();
    }
    index.clear_space(index.space(&description(1, 1).digest()).unwrap());
    let mut dropped = 0;
    while index.has_unswept() {
        let before = index.root(root::SWEPT_BUCKET);
        dropped += u32::from(index.sweep());
        assert!(index.root(root::SWEPT_BUCKET) - before <= MOST_SWEPT_BUCKETS);
    }
    assert!(dropped == 1 && index.root(root::BUCKETS) > 2 * MOST_SWEPT_BUCKETS);
}

#[test]
fn parts_that_arrive_behind_the_writer_wait_for_its_next_pass() {
    let shared = new_index(Budgets { memory_bytes: 1024 * KIB, disk_bytes: 1024 * KIB }, 1, 1);
    let index = shared.lock().unwrap();
    let make = |number: u32| {
        let pins = index.new_lease(Kind::Pins, 1, false).unwrap();
        pin_or_make(&index, &description(0, 1), &number.to_le_bytes(), pins).unwrap()
    };
    let keys: Vec<_> = (0..100).map(make).collect();
    let next = || {
        index.commit();
        index.next_unwritten()
    };

    // A put of all the keys stores their parts from the newest to the oldest, while the writer lists them.
    index.begin_pass();
    let mut listed = Vec::new();
    for &key in keys.iter().rev() {
        listed.extend(std::iter::from_fn(next).take(30));
        index.mark_dirty(key);
    }
    assert_eq!(listed.len(), keys.len(), "the pass went over keys again");
    assert_eq!(listed, keys);

    assert!(index.has_unwritten());
    index.begin_pass();
    assert_eq!(Vec::from_iter(std::iter::from_fn(next)), keys);
    assert!(!index.has_unwritten());
}

#[test]
fn the_audit_finds_planted_faults() {
    let shared = new_index(Budgets { memory_bytes: 256 * KIB, disk_bytes: 1024 * KIB }, 1, 1);
    let (index, mut user) = (shared.lock().unwrap(), User::new(Rng::with_seed(1), 256 * KIB));
    let in_both = |&key: &Ref| {
        !index.is_void(key)
            && index.is(key, entry::IS_WHOLE)
            && [Level::Memory, Level::Disk].iter().all(|&level| index.is_all_in(level, key))
    };
    let key = loop {
        user.step(&index);
        if let Some(key) = user.pinned().find(in_both) {
            break key;
        }
    };
    let (own_space, own_part) = (index.get(key, entry::SPACE), index.get(key, entry::PARTS));
    let [own_room, own_extent] = [part::ROOMS, part::EXTENTS].map(|list| index.get(own_part, list));
    let faults: [(Ref, Field); 15] = [
        (ROOT, root::FREE_WORDS),
        (ROOT, root::ROOM_WORDS),
        (ROOT, root::ENTRIES),
        (ROOT, root::USED_SECTORS),
        (ROOT, root::CLEARED_ENTRIES),
        (key, chunk::FOLLOWS_FREE),
        (key, entry::PINS),
        (key, entry::IS_WHOLE),
        (key, entry::REUSES),
        (key, entry::NEWER),
        (own_space, space::DISK_BYTES),
        (own_part, part::TAIL_BYTES),
        (own_room, room::BYTES),
        (own_extent, extent::SLOT),
        (own_extent, extent::IS_FREE),
    ];
    let is_found = |plant: &dyn Fn()| {
        index.audit();
        plant();
        let is_found = catch_unwind(AssertUnwindSafe(|| index.audit())).is_err();
        index.roll_back();
        is_found
    };
    for (number, (record, field)) in faults.into_iter().enumerate() {
        assert!(is_found(&|| index.set(record, field, index.get(record, field) ^ 1)), "fault {number}");
    }
    assert!(is_found(&|| _ = index.new_record(64).unwrap()), "a leaked record");
}
