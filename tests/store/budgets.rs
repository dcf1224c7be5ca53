//! How much of a budget holds blocks.

use kvferry::store::HoldOptions;
use kvferry::{Codec, Tier};

use crate::common::cases::{for_seeds, one_of};
use crate::common::rig::{MIB, Rig};
use crate::rig::{ARRIVED, Engine, Model, NO_ROOM, ended, engine_tier, keys, open, put_as_it_is};
use crate::values::Distribution;

#[test]
fn blocks_of_any_mix_of_sizes_fill_85_percent_of_the_memory_and_no_more_than_all() {
    let rig = Rig::shared();
    let sizes = [(1, 1, 64), (2, 2, 128), (3, 5, 128), (8, 8, 128)];
    for_seeds(72, 4, |rng| {
        let store = open(&rig, 16 * MIB, 0, one_of(rng, &[Codec::None, Codec::Lossless]));
        let spaces = sizes.map(|(layers, heads, dim)| {
            let mut engine = Engine::whole(&rig, Tier::System, Model { layers, heads, dim, ..Model::SMALL }, 4);
            let kv = engine.bind(&store);
            engine.put(&kv, &keys(0..4));
            kv
        });
        for turn in 1..1500 {
            // Each size has the store to itself for a while, and then they mix.
            let (kv, count) = (&spaces[if turn < 1000 { turn as usize / 250 } else { rng.usize(..4) }], rng.u64(1..5));
            assert_eq!(put_as_it_is(kv, &keys(4 * turn..4 * turn + count)), vec![ARRIVED; count as usize]);
            let stats = store.stats().unwrap();
            assert!(stats.memory_used_bytes <= 16 * MIB);
            assert!(stats.evictions == 0 || stats.memory_block_bytes >= 16 * MIB * 85 / 100, "turn {turn}: {stats:?}");
        }
    });
}

#[test]
fn packed_blocks_take_less_of_the_budget_even_in_one_call() {
    let rig = Rig::shared();
    let model = Model { heads: 8, ..Model::SMALL };
    let raw_count = 16 * MIB / model.block_bytes();
    for (values, least, most) in [(Distribution::Narrow, 1.36, 1.46), (Distribution::Random, 0.94, 1.0)] {
        let store = open(&rig, 16 * MIB, 0, Codec::Lossless);
        let (mut engine, keys) =
            (Engine::whole(&rig, Tier::System, model.of(values), 2 * raw_count), keys(0..2 * raw_count));
        let kv = engine.bind(&store);
        let statuses = engine.put(&kv, &keys);
        let count = kv.matched(&keys).unwrap();
        assert_eq!(statuses, [vec![ARRIVED; count], vec![NO_ROOM; keys.len() - count]].concat());
        assert!((least..most).contains(&(count as f64 / raw_count as f64)), "{count} of {raw_count}");
        assert!((least..most).contains(&store.stats().unwrap().packing_ratio()));
    }
}

#[test]
fn a_call_larger_than_the_memory_tier_goes_to_the_disk_and_comes_back() {
    let rig = Rig::shared();
    let (store, keys) = (open(&rig, MIB, 16 * MIB, Codec::Lossless), keys(0..100));
    let mut engine = Engine::whole(&rig, engine_tier(&rig), Model::SMALL.of(Distribution::Random), 100);
    let kv = engine.bind(&store);
    assert_eq!(engine.put(&kv, &keys), [ARRIVED; 100]);
    assert_eq!(engine.get(&kv, &keys), [ARRIVED; 100]);
    let prefetched = ended(kv.prefetch(&keys, &Default::default()).unwrap());
    assert_eq!((prefetched[0], prefetched[99]), (ARRIVED, NO_ROOM));
}

#[test]
fn the_index_of_a_large_disk_stays_within_a_small_memory_budget() {
    let rig = Rig::shared();
    let store = open(&rig, MIB, 256 * MIB, Codec::None);
    let tiny = Model { layers: 1, heads: 1, tokens: 1, dim: 32, ..Model::SMALL };
    let mut engine = Engine::whole(&rig, Tier::System, tiny, 250);
    let kv = engine.bind(&store);
    for first in (0..20_000).step_by(250) {
        assert_eq!(engine.put(&kv, &keys(first..first + 250)), [ARRIVED; 250]);
        store.flush().unwrap();
    }
    let stats = store.stats().unwrap();
    assert!(stats.memory_used_bytes <= MIB && (4000..8000).contains(&stats.keys), "{stats:?}");
    assert_eq!(engine.get(&kv, &keys(17_000..17_250)), [ARRIVED; 250]);
}

#[test]
fn a_get_of_more_keys_than_memory_has_room_to_pin_evicts_none_of_them() {
    let rig = Rig::shared();
    let (store, all) = (open(&rig, 2 * MIB, 32 * MIB, Codec::None), keys(0..2700));
    let mut engine = Engine::whole(&rig, Tier::System, Model { layers: 1, heads: 1, ..Model::SMALL }, 2700);
    let kv = engine.bind_without_prefix(&store);
    for some in all.chunks(150) {
        engine.put(&kv, some);
        store.flush().unwrap();
    }
    assert_eq!(engine.get(&kv, &all), [ARRIVED; 2700]);
}

#[test]
fn a_burst_waits_for_a_sound_disk_and_a_growing_prefix_makes_room_in_its_own_head() {
    let rig = Rig::shared();
    for grows in [false, true] {
        let store = open(&rig, 4 * MIB, 64 * MIB, Codec::None);
        let kv = Engine::whole(&rig, Tier::System, Model::SMALL, 300).bind(&store);
        for end in (100..=300).step_by(100) {
            let some = keys(if grows { 0 } else { end - 100 }..end);
            let statuses = put_as_it_is(&kv, &some);
            assert!(statuses.iter().filter(|&&status| status == ARRIVED).count() > some.len() - 100);
        }
        // Only a writer that a busy machine held up for half a second loses any, and that is counted.
        let (stats, there) = (store.stats().unwrap(), kv.contains(&keys(0..300)).unwrap());
        assert_eq!(there.iter().filter(|&&is_there| !is_there).count() as u64, stats.shed_writes + stats.no_room);
        assert!(stats.keys > 150, "{stats:?}");
    }
}

#[test]
fn a_put_or_a_prefetch_that_is_too_large_keeps_the_head_of_its_prefix() {
    let rig = Rig::shared();
    let (store, all) = (open(&rig, 0, 16 * MIB, Codec::None), keys(0..1000));
    let engine = Engine::whole(&rig, Tier::System, Model::SMALL, 1000);
    let kv = engine.bind(&store);
    let stored = put_as_it_is(&kv, &all).iter().filter(|&&status| status == ARRIVED).count();
    assert!(stored > 440 && kv.matched(&all) == Ok(stored), "{stored}");

    let store = open(&rig, 12 * MIB, 64 * MIB, Codec::None);
    let kv = engine.bind(&store);
    for first in [0, 1000] {
        put_as_it_is(&kv, &keys(first..first + 1000));
        store.flush().unwrap();
    }
    let mut options = HoldOptions::default();
    options.in_memory = true;
    let hold = kv.hold(&all, &options).unwrap();
    let kept =
        ended(kv.prefetch(&all, &Default::default()).unwrap()).iter().filter(|&&status| status == ARRIVED).count();
    assert!(kept > 330 && hold.count_in_memory() == Ok(kept), "{kept}");
}

#[test]
fn a_hold_of_every_key_of_a_tier_full_of_tiny_blocks_evicts_none() {
    let rig = Rig::shared();
    let store = open(&rig, 4 * MIB, 0, Codec::None);
    let kv = Engine::whole(&rig, Tier::System, Model { layers: 1, heads: 1, tokens: 1, ..Model::SMALL }, 100)
        .bind_without_prefix(&store);
    (0..8000).step_by(100).for_each(|first| _ = put_as_it_is(&kv, &keys(first..first + 100)));
    let there = kv.contains(&keys(0..8000)).unwrap();
    assert!(!there[0] && kv.hold(&keys(0..8000), &Default::default()).unwrap().held().eq(there));
}
