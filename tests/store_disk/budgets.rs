//! The disk's budget: never exceeded, mostly blocks, and changed by a reopening.

use super::*;

/// Checks that the keys are the newest of `0..end`, and whole. It gives their count.
#[track_caller]
fn assert_newest(space: &Space<'_>, end: u64) -> u64 {
    let present = space.present(0..end);
    let first = end - present.len() as u64;
    assert_eq!(present, Vec::from_iter(first..end));
    space.assert_whole(first..end);
    end - first
}

#[test]
fn a_smaller_disk_budget_keeps_the_newest_keys_and_the_files_obey_it() {
    // The second has wrapped around, so its newest keys lie at both ends of the file.
    for count in [1500, 2400] {
        let bench = Bench::with_keys(count);
        let store = bench.open(MIB, 4 * MIB).unwrap();
        assert_warns(&store, "do not fit the budgets");
        assert!(bench.folder_bytes() <= 4 * MIB);
        let space = bench.space(&store, 8 * KIB);
        assert!(assert_newest(&space, count) * 8 * KIB >= 4 * MIB * 85 / 100);
        space.put_durably(count..count + 600);
        store.close().unwrap();
        assert!(bench.folder_bytes() <= 4 * MIB);
        let store = bench.reopen().unwrap();
        assert_eq!((store.stats().unwrap().disk_budget_bytes, store.warnings()), (4 * MIB, &[][..]));
        bench.space(&store, 8 * KIB).assert_whole(count + 550..count + 600);
    }
}

#[test]
fn blocks_that_are_moved_into_smaller_gaps_stay_whole() {
    let bench = Bench::new();
    let store = bench.open(0, 16 * MIB).unwrap();
    let [small, large] = [3 * KIB, 100 * KIB].map(|bytes| bench.space(&store, bytes));
    small.put_durably(0..1400);
    large.put_durably(0..15);
    let odd = Vec::from_iter(names(0..1400).into_iter().skip(1).step_by(2));
    small.scheduler().unwrap().remove(&odd).unwrap();
    store.close().unwrap();

    let store = bench.open(0, 4 * MIB).unwrap();
    assert!(bench.folder_bytes() <= 4 * MIB);
    bench.space(&store, 100 * KIB).assert_whole(0..15);
    // The pieces need more slots than there are, and it is the oldest keys that make way.
    let (small, first) = (bench.space(&store, 3 * KIB), bench.space(&store, 3 * KIB).present(0..1400)[0]);
    assert!((1..400).contains(&first), "{first}");
    assert_eq!(small.get(first..1400), [None, Some(ErrorKind::NotFound)].repeat(700 - first as usize / 2));
}

#[test]
fn a_larger_disk_budget_keeps_all_and_is_used() {
    let bench = Bench::with_keys(1800);
    let store = bench.open(2 * MIB, 24 * MIB).unwrap();
    let space = bench.space(&store, 8 * KIB);
    space.put_durably(1800..2700);
    assert_eq!((assert_newest(&space, 2700), store.warnings()), (2700, &[][..]));
    assert!((16 * MIB..=24 * MIB).contains(&bench.folder_bytes()));
}

#[test]
fn the_memory_tier_comes_and_goes_with_no_key_lost() {
    let bench = Bench::with_keys(300);
    for memory_bytes in [0, 8 * MIB, 256 * KIB] {
        let store = bench.open(memory_bytes, 16 * MIB).unwrap();
        assert_eq!(assert_newest(&bench.space(&store, 8 * KIB), 300), 300);
        let stats = store.stats().unwrap();
        assert_eq!((stats.memory_budget_bytes, stats.memory_block_bytes > 0), (memory_bytes, memory_bytes > 0));
    }
}

#[test]
fn a_memory_budget_too_small_for_the_index_keeps_the_newest_keys() {
    let bench = Bench::with_keys(1500);
    let store = bench.open(128 * KIB, 16 * MIB).unwrap();
    assert_warns(&store, "do not fit the budgets");
    let present = bench.space(&store, 8 * KIB).present(0..1500);
    assert!(present.len() > 400 && present == Vec::from_iter(present[0]..1500), "{present:?}");
    assert!(store.stats().unwrap().memory_used_bytes <= 128 * KIB);
    bench.space(&store, 8 * KIB).assert_whole(1400..1500);
}

#[test]
fn turning_the_disk_off_gives_its_room_back() {
    let bench = Bench::with_keys(300);
    let store = bench.open(MIB, 0).unwrap();
    assert_warns(&store, "300 of its 300 keys");
    let space = bench.space(&store, 8 * KIB);
    space.put_durably(0..50);
    space.assert_whole(0..50);
    store.close().unwrap();
    assert!(bench.folder_bytes() <= 16 * KIB);
    let stats = bench.open(MIB, 16 * MIB).unwrap().stats().unwrap();
    assert_eq!((stats.keys, stats.stored_keys), (0, 350));
}

/// Puts twice the budget in blocks of these sizes. Once the disk is full, it must stay so.
fn assert_well_used(memory_bytes: u64, sizes: &[u64]) {
    const BUDGET: u64 = 16 * MIB;
    let (bench, mut rng, mut put, mut key) = (Bench::new(), fastrand::Rng::with_seed(1), 0, 0);
    let store = bench.open(memory_bytes, BUDGET).unwrap();
    while put < 2 * BUDGET {
        let bytes = sizes[rng.usize(..sizes.len())];
        let count = (128 * KIB / bytes).max(1);
        bench.space(&store, bytes).put_durably(key..key + count);
        (put, key) = (put + count * bytes, key + count);
        let stats = store.stats().unwrap();
        assert!(bench.folder_bytes() <= BUDGET && stats.disk_used_bytes <= BUDGET, "{sizes:?}: {stats:?}");
        assert!(stats.disk_evictions == 0 || stats.disk_block_bytes >= BUDGET * 85 / 100, "{sizes:?}: {stats:?}");
    }
    assert!(store.stats().unwrap().disk_evictions > 0);
}

#[test]
fn blocks_of_one_size_fill_most_of_the_budget() {
    for (memory_bytes, bytes) in [(0, 4 * KIB), (4 * MIB, 33_000), (0, 1_130_000), (8 * MIB, 2_300_000)] {
        assert_well_used(memory_bytes, &[bytes]);
    }
}

#[test]
fn blocks_of_mixed_sizes_fill_most_of_the_budget() {
    for memory_bytes in [0, 4 * MIB] {
        assert_well_used(memory_bytes, &[4 * KIB, 9000, 70_000, 300_001, MIB]);
    }
}

#[test]
fn the_records_of_tiny_blocks_stay_within_the_budget() {
    let bench = Bench::new();
    let store = bench.open(0, MIB).unwrap();
    for bytes in [1, 40 * KIB, 1] {
        let space = bench.space(&store, bytes);
        let count = (MIB / bytes).min(2000);
        (0..count).step_by(10).for_each(|first| space.put(first..first + 10).unwrap());
        store.flush().unwrap();
        assert!(bench.folder_bytes() <= MIB);
        space.assert_whole(count - 5..count);
    }
}
