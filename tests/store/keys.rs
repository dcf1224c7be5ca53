//! Keys, spaces, removal, the feed and the figures.

use std::sync::{Arc, Mutex};

use kvferry::store::{EventKind, KeyedBlocks, Member};
use kvferry::{Codec, Dtype, Order, Tier};

use crate::common::rig::{MIB, PATIENCE, Rig, context, eventually};
use crate::rig::{ARRIVED, Engine, HND, MISS, Model, ended, engine_tier, held, keys, open, put_as_it_is};

#[test]
fn keys_are_compared_whole() {
    let rig = Rig::shared();
    let store = open(&rig, MIB, 0, Codec::Lossless);
    let kv = Engine::whole(&rig, Tier::System, Model::SMALL, 2).bind(&store);
    let (long, mut other) = ([7; 64], [7; 64]);
    other[63] = 8;
    kv.put(&KeyedBlocks::new(&[&long[..], &[0]], &[0, 1]), Order::Unordered, &Default::default())
        .unwrap()
        .wait(PATIENCE)
        .unwrap();
    let asked = [&long[..], &[0], &other, &long[..63], &[0, 0], &long];
    assert_eq!(kv.contains(&asked).unwrap(), [true, true, false, false, false, true]);
    assert_eq!(kv.matched(&asked), Ok(2));
    assert_eq!(kv.matched(&asked[..0]), Ok(0));
}

#[test]
fn a_space_is_its_identity_names_and_geometry_but_not_its_layout_or_shards() {
    let rig = Rig::shared();
    let (store, model) = (open(&rig, MIB, 0, Codec::Lossless), Model::SMALL);
    let mut engine = Engine::whole(&rig, Tier::System, model, 1);
    engine.put(&engine.bind(&store), &keys(0..1));
    let sees = |identity: &str, member: Member<'_>| {
        store.bind(identity, &[member], &Default::default()).unwrap().matched(&keys(0..1)) == Ok(1)
    };
    assert!(sees("model", Engine::shard(&rig, Tier::System, HND, model, 9, [1..2, 0..1]).member()));
    assert!(sees("model", Member::like(engine.pool.cache.layout())));
    assert!(!sees("model ", engine.member()) && !sees("model", engine.member().named("values")));
    let others = [
        Model { dtype: Dtype::F16, ..model },
        Model { layers: 4, heads: 1, ..model },
        Model { kv: 1, ..model },
        Model { tokens: 32, dim: 64, ..model },
    ];
    for other in others {
        assert!(!sees("model", Engine::whole(&rig, Tier::System, other, 1).member()), "{other:?}");
    }
    let long = "m".repeat(1000);
    let [a, b] =
        ["a", "b"].map(|end| store.bind(&(long.clone() + end), &[engine.member()], &Default::default()).unwrap());
    engine.put(&a, &keys(0..1));
    assert_eq!((a.matched(&keys(0..1)), b.matched(&keys(0..1))), (Ok(1), Ok(0)));
}

#[test]
fn the_first_finished_part_wins_and_no_put_waits_for_another() {
    let rig = Rig::shared();
    let (store, keys) = (open(&rig, MIB, 0, Codec::Lossless), keys(0..2));
    let (slow, mut quick) =
        (Engine::whole(&rig, engine_tier(&rig), Model::SMALL, 2), Engine::whole(&rig, Tier::System, Model::SMALL, 2));
    let (slow_kv, quick_kv) = (slow.bind(&store), quick.bind(&store));
    let late = slow_kv.put(&KeyedBlocks::new(&keys, &[0, 1]).by_layer(), Order::Unordered, &held()).unwrap();
    late.ready(0, None).unwrap();
    late.wait_stage(0, PATIENCE).unwrap();
    assert_eq!(quick_kv.matched(&keys), Ok(0));
    assert_eq!(quick.put(&quick_kv, &keys), [ARRIVED; 2]);
    let used = store.stats().unwrap().memory_block_bytes;
    late.ready(1, None).unwrap();
    assert_eq!(ended(late), [ARRIVED; 2]);
    assert_eq!(put_as_it_is(&slow_kv, &keys), [ARRIVED; 2]);
    assert_eq!((quick.get(&quick_kv, &keys), store.stats().unwrap().memory_block_bytes), (vec![ARRIVED; 2], used));
}

#[test]
fn a_miss_fails_its_position_alone_and_is_no_fault() {
    let _rig = Rig::shared();
    let lines = Arc::new(Mutex::new(Vec::new()));
    let logged = lines.clone();
    let context =
        context(|options| options.logger = Some(Arc::new(move |_, line| logged.lock().unwrap().push(line.to_owned()))));
    let store = open(&context, MIB, 0, Codec::Lossless);
    let mut engine = Engine::whole(&context, engine_tier(&context), Model::SMALL, 4);
    let kv = engine.bind(&store);
    engine.put(&kv, &[keys(1..2), keys(3..4)].concat());
    assert_eq!(engine.get(&kv, &keys(0..4)), [MISS, ARRIVED, MISS, ARRIVED]);
    let transfer =
        kv.get(&KeyedBlocks::new(&keys(0..4), &[0, 1, 2, 3]), Order::Unordered, &Default::default()).unwrap();
    transfer.wait(PATIENCE).unwrap_err();
    assert_eq!(transfer.info().unwrap().arrived_bytes, 2 * Model::SMALL.block_bytes());
    let stats = store.stats().unwrap();
    assert_eq!((stats.misses, stats.memory_hits, stats.damaged_keys, stats.disk_errors), (4, 4, 0, 0));
    let snapshot = context.snapshot("").unwrap();
    let sum =
        |name| snapshot.samples().iter().filter(|sample| sample.name == name).map(|sample| sample.value).sum::<u64>();
    assert_eq!((sum("misses"), sum("transfers_missed") > 0, sum("transfers_failed")), (4, true, 0));
    assert_eq!(*lines.lock().unwrap(), [""; 0]);
}

#[test]
fn remove_and_clear_void_puts_in_flight_and_give_all_room_back() {
    let rig = Rig::shared();
    for (clears, memory, disk) in [(false, MIB, 0), (true, MIB, 0), (false, 0, MIB), (true, MIB, MIB)] {
        let (store, keys) = (open(&rig, memory, disk, Codec::Lossless), keys(0..3));
        let empty = store.stats().unwrap().memory_used_bytes;
        let mut engine = Engine::whole(&rig, engine_tier(&rig), Model::SMALL, 3);
        let (kv, other) = (engine.bind(&store), store.bind("other", &[engine.member()], &Default::default()).unwrap());
        engine.put(&other, &keys);
        engine.put(&kv, &keys[..1]);
        let hold = kv.hold(&keys, &Default::default()).unwrap();
        let put = kv.put(&KeyedBlocks::new(&keys, &[0, 1, 2]).by_layer(), Order::Unordered, &held()).unwrap();
        put.ready(0, None).and_then(|()| put.wait_stage(0, PATIENCE)).unwrap();
        if clears { kv.clear() } else { kv.remove(&keys[..2]) }.unwrap();
        put.ready(1, None).unwrap();
        assert_eq!(ended(put), [ARRIVED; 3]);
        assert_eq!(engine.get(&kv, &keys), [MISS, MISS, if clears { MISS } else { ARRIVED }]);
        assert_eq!(other.matched(&keys), Ok(3));
        assert_eq!(engine.put(&kv, &keys), [ARRIVED; 3]);
        drop(hold);
        assert_eq!(engine.get(&kv, &keys), [ARRIVED; 3]);

        store.clear(Some(&other.space())).unwrap();
        assert_eq!((other.matched(&keys), kv.matched(&keys)), (Ok(0), Ok(3)));
        store.clear(None).unwrap();
        assert_eq!((store.stats().unwrap().keys, store.spaces().unwrap().len()), (0, 0));
        eventually("the room is back", || store.stats().unwrap().memory_used_bytes == empty);
    }
}

#[test]
fn the_feed_lists_a_spaces_changes_and_says_when_it_has_dropped_some() {
    let rig = Rig::shared();
    let store = open(&rig, 16 * MIB, 0, Codec::None);
    let [mut left, mut right] =
        [0..1, 1..2].map(|heads| Engine::shard(&rig, Tier::System, HND, Model::SMALL, 8, [0..2, heads]));
    let (kv, other) =
        (left.bind(&store), store.bind("other", &[Member::of(&left.pool.cache)], &Default::default()).unwrap());
    left.put(&kv, &keys(0..2));
    put_as_it_is(&other, &keys(5..6));
    assert_eq!(kv.feed(0, 10).unwrap().events, []);
    right.put(&right.bind(&store), &keys(0..2));
    kv.remove(&keys(1..2)).and_then(|()| kv.clear()).unwrap();

    let (first, mut seen) = (kv.feed(0, 3).unwrap(), Vec::new());
    let rest = kv.feed(first.cursor, 3).unwrap();
    seen.extend(first.events.iter().chain(&rest.events).map(|event| (event.kind, event.key.clone())));
    let key = |number: u64| number.to_le_bytes().to_vec();
    assert_eq!(
        seen,
        [
            (EventKind::Stored, key(0)),
            (EventKind::Stored, key(1)),
            (EventKind::Evicted, key(1)),
            (EventKind::Cleared, vec![])
        ]
    );
    assert!(!first.has_dropped && !rest.has_dropped && kv.feed(1, 1).unwrap().has_dropped);

    let (mut cursor, mut mirror) = (other.feed(0, 10).unwrap().cursor, std::collections::HashSet::from([key(5)]));
    for first in (100..2100).step_by(8) {
        put_as_it_is(&other, &keys(first..first + 8));
        let feed = other.feed(cursor, usize::MAX).unwrap();
        assert!(!feed.has_dropped);
        for event in feed.events {
            assert!(if event.kind == EventKind::Stored { mirror.insert(event.key) } else { mirror.remove(&event.key) });
        }
        cursor = feed.cursor;
    }
    assert_eq!(
        other.contains(&keys(0..2100)).unwrap(),
        (0..2100).map(|number| mirror.contains(&key(number))).collect::<Vec<_>>()
    );
    assert!(kv.feed(rest.cursor, 1).unwrap().has_dropped && mirror.len() < 1100);
}

#[test]
fn bindings_holds_and_transfers_outlive_the_stores_handle() {
    let rig = Rig::shared();
    let folder = tempfile::tempdir().unwrap();
    let store =
        kvferry::store::Store::open(&rig, &folder, &kvferry::store::StoreOptions::with_budgets(MIB, MIB)).unwrap();
    let (mut engine, keys) = (Engine::whole(&rig, engine_tier(&rig), Model::SMALL, 2), keys(0..2));
    let kv = engine.bind(&store);
    drop(store);
    engine.expect(&keys, &[0, 1]);
    engine.compute();
    let put = kv.put(&KeyedBlocks::new(&keys, &[0, 1]), Order::Unordered, &held()).unwrap();
    drop(kv);
    put.ready(0, None).unwrap();
    assert_eq!(ended(put), [ARRIVED; 2]);

    let store = kvferry::store::Store::open(&rig, &folder, &Default::default()).unwrap();
    assert_eq!(engine.get(&engine.bind(&store), &keys), [ARRIVED; 2]);
    assert_eq!(store.stats().unwrap().disk_hits, 2);
}
