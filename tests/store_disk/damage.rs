//! Damage under an open store: what a get, a verification and a repair make of it.

use super::reader::{self, HEADER_BYTES};
use super::*;

const KEYS: u64 = 12;

/// Where a key's first byte is in the file of blocks, and its record in the index.
fn places_of(bench: &Bench, key: u64) -> [u64; 2] {
    let extent = reader::extents(&fs::read(bench.path(INDEX)).unwrap())
        .into_iter()
        .find(|extent| extent.key == key.to_le_bytes());
    extent.map(|extent| [512 * extent.start, HEADER_BYTES + 128 * extent.slot]).unwrap()
}

/// The damaged parts and records.
fn verify(store: &Store, repair: bool) -> (u64, u64) {
    let found = store.verify(repair, |_, _| {}).unwrap();
    (found.damaged_parts, found.damaged_records)
}

#[test]
fn a_flipped_bit_fails_its_position_alone_and_the_key_can_be_put_again() {
    for (memory_bytes, offset) in [(0, 0), (MIB, 4321), (MIB, 8 * KIB - 1)] {
        let bench = Bench::with_keys(KEYS);
        bench.flip(BLOCKS, places_of(&bench, 5)[0] + offset);
        let store = bench.open(memory_bytes, 16 * MIB).unwrap();
        let (space, mut statuses) = (bench.space(&store, 8 * KIB), [None; KEYS as usize]);
        for kind in [ErrorKind::Corrupt, ErrorKind::NotFound] {
            statuses[5] = Some(kind);
            assert_eq!(space.get(0..KEYS), statuses);
        }
        let stats = store.stats().unwrap();
        assert_eq!((stats.damaged_keys, stats.disk_errors, stats.keys), (1, 0, KEYS - 1));
        space.put(0..KEYS).unwrap();
        store.close().unwrap();
        bench.space(&bench.reopen().unwrap(), 8 * KIB).assert_whole(0..KEYS);
    }
}

#[test]
fn blocks_that_are_cut_off_under_an_open_store_are_corrupt() {
    let bench = Bench::with_keys(KEYS);
    let store = bench.reopen().unwrap();
    bench.file(BLOCKS).set_len(0).unwrap();
    let space = bench.space(&store, 8 * KIB);
    assert_eq!(space.get(0..KEYS), [Some(ErrorKind::Corrupt); KEYS as usize]);
    space.put_durably(0..KEYS);
    assert_eq!(verify(&store, false), (0, 0));
}

#[test]
fn a_verification_reads_all_and_tells_its_progress() {
    let (bench, mut told) = (Bench::with_keys(KEYS), Vec::new());
    let found = bench.reopen().unwrap().verify(false, |done, all| told.push((done, all))).unwrap();
    let bytes = KEYS * 8 * KIB;
    assert_eq!((found.parts, found.bytes, found.damaged_parts, found.damaged_records), (KEYS, bytes, 0, 0));
    assert!(told.is_sorted() && told[0] == (0, bytes) && told.ends_with(&[(bytes, bytes)]), "{told:?}");
}

#[test]
fn a_repair_drops_damaged_blocks_and_mends_the_index_alone_and_beside_another_handle() {
    for has_neighbour in [false, true] {
        let bench = Bench::with_keys(KEYS);
        let neighbour = has_neighbour.then(|| bench.reopen().unwrap());
        neighbour.iter().for_each(|neighbour| bench.space(neighbour, 8 * KIB).put_durably(KEYS..KEYS + 1));
        let store = bench.reopen().unwrap();
        [2, 7].into_iter().for_each(|key| bench.flip(BLOCKS, places_of(&bench, key)[0] + 99));
        let record = places_of(&bench, 4)[1];
        // A key's record, the first of its space, and the magic.
        [record + 20, HEADER_BYTES + 50, 3].into_iter().for_each(|offset| bench.flip(INDEX, offset));

        let before = bench.contents();
        assert_eq!((verify(&store, false), store.stats().unwrap().damaged_keys), ((2, 3), 0));
        assert!(bench.contents() == before);
        assert_eq!([verify(&store, true), verify(&store, false)], [(2, 3), (0, 0)]);
        let left = Vec::from_iter((0..KEYS).filter(|key| ![2, 7].contains(key)));
        assert_eq!(bench.space(neighbour.as_ref().unwrap_or(&store), 8 * KIB).present(0..KEYS), left);
        drop((store, neighbour));

        let store = bench.reopen().unwrap();
        assert_eq!((bench.space(&store, 8 * KIB).present(0..KEYS), store.warnings()), (left, &[][..]));
        bench.space(&store, 8 * KIB).assert_whole(3..7);
    }
}

#[test]
fn a_repair_mends_the_header_of_a_store_with_no_disk_tier() {
    let bench = Bench::new();
    let store = bench.open(MIB, 0).unwrap();
    bench.flip(INDEX, 3);
    assert_eq!([verify(&store, true), verify(&store, false)], [(0, 1), (0, 0)]);
}

#[test]
fn a_verification_beside_puts_and_evictions_finds_no_damage() {
    let bench = Bench::new();
    let [busy, store] = [(); 2].map(|()| bench.open(MIB, 2 * MIB).unwrap());
    bench.space(&busy, 8 * KIB).put_durably(0..300);
    std::thread::scope(|scope| {
        let puts = scope.spawn(|| bench.space(&busy, 8 * KIB).put_durably(300..3000));
        loop {
            assert_eq!(verify(&store, true), (0, 0));
            if puts.is_finished() {
                break;
            }
        }
    });
}

#[test]
fn either_copy_of_the_state_serves_alone() {
    for offset in [4096 + 9, 8192 + 9] {
        let bench = Bench::with_keys(KEYS);
        bench.flip(INDEX, offset);
        bench.space(&bench.reopen().unwrap(), 8 * KIB).assert_whole(0..KEYS);
    }
}

#[test]
fn a_damaged_age_makes_a_key_the_oldest_and_costs_nothing_else() {
    let bench = Bench::with_keys(200);
    bench.flip(INDEX, places_of(&bench, 199)[1] + 120);
    assert_eq!(bench.reopen().unwrap().stats().unwrap().keys, 200);
    assert_eq!(bench.space(&bench.open(MIB, MIB).unwrap(), 8 * KIB).present(198..200), [198]);
}
