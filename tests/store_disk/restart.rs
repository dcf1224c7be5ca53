//! What outlives the last process.

use super::*;

#[test]
fn keys_spaces_and_counters_are_kept() {
    for memory_bytes in [0, MIB] {
        let bench = Bench::new();
        let store = bench.open(memory_bytes, 2 * MIB).unwrap();
        let [small, large] = [700, 20 * KIB].map(|bytes| bench.space(&store, bytes));
        large.put_durably(0..120);
        small.put_durably(0..30);
        small.scheduler().unwrap().remove(&names(10..12)).unwrap();
        store.flush().unwrap();
        // These change nothing but counters and ages.
        assert_eq!(small.scheduler().unwrap().matched(&names(0..30)).unwrap(), 10);
        assert_eq!(small.get(9..11), [None, Some(ErrorKind::NotFound)]);
        let (before, present) = (store.stats().unwrap(), [small.present(0..30), large.present(0..120)]);
        assert!(before.evictions > 0 && before.unwritten_bytes == 0, "{before:?}");
        store.close().unwrap();

        let store = bench.reopen().unwrap();
        assert_eq!(store.warnings(), [""; 0]);
        let lasting = |stats: kvferry::store::Stats| {
            let levels =
                ["memory_budget_bytes", "disk_budget_bytes", "disk_block_bytes", "spaces", "keys", "raw_bytes"];
            Vec::from_iter(stats.figures().into_iter().filter(|one| one.is_counter || levels.contains(&one.name)))
        };
        assert_eq!(lasting(store.stats().unwrap()), lasting(before));
        let [small, large] = [700, 20 * KIB].map(|bytes| bench.space(&store, bytes));
        assert_eq!([small.present(0..30), large.present(0..120)], present);
        small.assert_whole(12..30);
        large.assert_whole(present[1][0]..120);
    }
}

#[test]
fn counters_are_kept_after_a_clear_too() {
    let bench = Bench::with_keys(200);
    let store = bench.reopen().unwrap();
    store.clear(None).unwrap();
    assert_eq!(bench.space(&store, 8 * KIB).get(0..3), [Some(ErrorKind::NotFound); 3]);
    store.close().unwrap();
    let stats = bench.reopen().unwrap().stats().unwrap();
    assert_eq!((stats.keys, stats.spaces, stats.misses, stats.stored_keys), (0, 0, 3, 200));
}

/// The order in which new keys push out 100 old ones, of which some were used again.
fn eviction_order(restarts: bool) -> Vec<u64> {
    let bench = Bench::new();
    let mut store = bench.open(0, MIB).unwrap();
    bench.space(&store, 8 * KIB).put_durably(0..100);
    for key in [40, 3, 77, 3, 12] {
        bench.space(&store, 8 * KIB).assert_whole(key..key + 1);
    }
    if restarts {
        store.close().unwrap();
        store = bench.reopen().unwrap();
    }
    let (space, mut order) = (bench.space(&store, 8 * KIB), Vec::new());
    for new in 100..1000 {
        space.put(new..new + 1).unwrap();
        let present = space.present(0..100);
        order.extend(Vec::from_iter((0..100).filter(|key| !present.contains(key) && !order.contains(key))));
        if present.is_empty() {
            break;
        }
    }
    order
}

#[test]
fn keys_are_evicted_in_the_same_order_as_without_a_restart() {
    let order = eviction_order(true);
    assert_eq!(order, eviction_order(false));
    let (once, again) = order.split_at(96);
    assert!(once.is_sorted() && again.len() == 4 && again[3] == 3, "{order:?}");
    assert!([40, 77, 12].iter().all(|key| again.contains(key)), "{order:?}");
}

#[test]
fn a_store_that_is_only_looked_at_stays_as_it_is() {
    let bench = Bench::with_keys(20);
    let (before, store) = (bench.contents(), bench.reopen().unwrap());
    assert_eq!((store.stats().unwrap().keys, store.verify(false, |_, _| {}).unwrap().parts), (20, 20));
    store.close().unwrap();
    assert!(bench.contents() == before);
}

#[test]
fn the_folder_and_its_files_are_their_users_alone() {
    let (bench, options) = (Bench::new(), StoreOptions::with_budgets(MIB, MIB));
    let folder = bench.path("new/store");
    Store::open(&bench.context, &folder, &options).unwrap().close().unwrap();
    let mut files = Vec::from_iter(fs::read_dir(&folder).unwrap().map(Result::unwrap));
    files.sort_by_key(fs::DirEntry::file_name);
    assert_eq!(Vec::from_iter(files.iter().map(fs::DirEntry::file_name)), [BLOCKS, INDEX, "kvferry.lock"]);
    assert!(files.iter().all(|file| file.metadata().unwrap().mode() & 0o777 == 0o600));
    assert_eq!(fs::metadata(folder).unwrap().mode() & 0o777, 0o700);
}
