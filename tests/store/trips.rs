//! What some ranks put, others get, in any layout, sharding and tier.

use std::ops::Range;

use fastrand::Rng;
use kvferry::store::{KeyedBlocks, Member};
use kvferry::{Codec, Dtype, Order, Tier};

use crate::common::cases::{for_seeds, one_in, one_of};
use crate::common::rig::{MIB, PATIENCE, Rig, scaled, tiers};
use crate::rig::{ARRIVED, Engine, HND, MISS, Model, NHD, ended, engine_tier, held, keys, open};
use crate::values::{Distribution, PACKED_DTYPES};

const LAYOUTS: [&str; 4] = [NHD, HND, "layer kv / block head dim token", "block head layer kv token dim"];

fn some_model(rng: &mut Rng) -> Model {
    let (tokens, dim) = one_of(rng, &[(16, 128), (16, 64), (1, 576), (5, 24), (32, 80), (1, 8)]);
    let dtype = if one_in(rng, 6) { Dtype::U8 } else { one_of(rng, &PACKED_DTYPES) };
    Model { dtype, layers: rng.u64(1..4), kv: rng.u64(1..3), tokens, heads: rng.u64(1..5), dim, values: None }
}

fn some_range(rng: &mut Rng, total: u64) -> Range<u64> {
    let start = rng.u64(..total);
    if rng.bool() { 0..total } else { start..rng.u64(start + 1..=total) }
}

fn some_ids(rng: &mut Rng, count: usize, blocks: i64) -> Vec<i64> {
    let mut ids: Vec<_> = (0..blocks).collect();
    rng.shuffle(&mut ids);
    ids[..count].to_vec()
}

#[test]
fn any_shards_put_a_key_and_any_others_get_it() {
    let rig = Rig::shared();
    for_seeds(70, scaled(150, 25), |rng| {
        let (memory, disk) = one_of(rng, &[(16 * MIB, 0), (16 * MIB, 16 * MIB), (0, 16 * MIB)]);
        let store = open(&rig, memory, disk, one_of(rng, &[Codec::Lossless, Codec::Lossless, Codec::None]));
        let (model, keys) = (some_model(rng), keys(0..rng.u64(1..5)));
        let some_engine = |rng: &mut Rng| {
            let share = [some_range(rng, model.layers), some_range(rng, model.heads)];
            Engine::shard(&rig, one_of(rng, tiers()), one_of(rng, &LAYOUTS), model, 6, share)
        };
        let mut is_put = vec![vec![false; (model.layers * model.heads) as usize]; keys.len()];
        for _ in 0..rng.u32(1..6) {
            let (mut engine, first) = (some_engine(rng), rng.usize(..keys.len()) * usize::from(rng.bool()));
            let (kv, blocks) = (engine.bind(&store), some_ids(rng, keys.len() - first, 6));
            engine.expect(&keys[first..], &blocks);
            engine.compute();
            let put = KeyedBlocks::new(&keys[first..], &blocks);
            let transfer = if rng.bool() {
                let transfer = kv.put(&put.by_layer(), Order::Unordered, &held()).unwrap();
                engine
                    .layers
                    .clone()
                    .rev()
                    .for_each(|layer| transfer.ready((layer - engine.layers.start) as u32, None).unwrap());
                transfer
            } else {
                kv.put(&put, Order::Unordered, &Default::default()).unwrap()
            };
            transfer.wait(PATIENCE).unwrap();
            for (cells, layer) in
                is_put[first..].iter_mut().flat_map(|cells| cells.chunks_mut(model.heads as usize).zip(0..))
            {
                cells[engine.heads.start as usize..engine.heads.end as usize]
                    .iter_mut()
                    .for_each(|cell| *cell |= engine.layers.contains(&layer));
            }

            let is_there: Vec<_> = is_put.iter().map(|cells| cells.iter().all(|&cell| cell)).collect();
            assert_eq!(kv.contains(&keys).unwrap(), is_there);
            let mut reader = some_engine(rng);
            let blocks = some_ids(rng, keys.len(), 6);
            let get = KeyedBlocks::new(&keys, &blocks);
            let get = if rng.bool() { get.by_layer() } else { get };
            let statuses = ended(reader.bind(&store).get(&get, Order::Unordered, &Default::default()).unwrap());
            assert_eq!(
                statuses,
                is_there.iter().map(|&is_there| if is_there { ARRIVED } else { MISS }).collect::<Vec<_>>()
            );
            reader.check_arrived(&keys, &blocks, &statuses);
        }
    });
}

/// Large enough for the ring, and for more blocks than one launch has words for.
#[test]
fn large_calls_arrive_with_tails_of_every_size() {
    let rig = Rig::shared();
    let many_small = (Model { layers: 1, kv: 1, heads: 1, ..Model::SMALL }, scaled(3000, 1100));
    for (model, count) in [(Model { layers: 8, heads: 8, ..Model::SMALL }, scaled(100, 25)), many_small] {
        for codec in [Codec::Lossless, Codec::None] {
            let (store, keys) = (open(&rig, 128 * MIB, 0, codec), keys(0..count));
            let mut engine = Engine::whole(&rig, engine_tier(&rig), model, count);
            let kv = engine.bind(&store);
            assert_eq!(engine.put(&kv, &keys), vec![ARRIVED; keys.len()]);
            assert_eq!(engine.get(&kv, &keys), vec![ARRIVED; keys.len()]);
            let mut host = Engine::shard(&rig, Tier::System, HND, model, count, [0..1, 0..1]);
            assert_eq!(host.get(&host.bind(&store), &keys), vec![ARRIVED; keys.len()]);
        }
    }
}

#[test]
fn a_key_has_several_caches_in_any_order_and_a_process_may_have_only_some() {
    let rig = Rig::shared();
    let (store, keys) = (open(&rig, 16 * MIB, 0, Codec::Lossless), keys(0..3));
    let mut values = Engine::whole(&rig, engine_tier(&rig), Model::SMALL, 3);
    let mut scales =
        Engine::whole(&rig, Tier::System, Model { dtype: Dtype::F32, layers: 3, dim: 1, ..Model::SMALL }, 3);
    let bind = |members: &[Member<'_>]| store.bind("model", members, &Default::default()).unwrap();
    let only_values =
        bind(&[values.member().named("values"), Member::like(scales.pool.cache.layout()).named("scales")]);
    let both = bind(&[scales.member().named("scales"), values.member().named("values")]);
    assert_eq!(values.put(&only_values, &keys), [ARRIVED; 3]);
    assert_eq!(both.matched(&keys), Ok(0));
    assert_eq!(scales.put(&both, &keys), [ARRIVED; 3]);
    values.pool.scramble();
    assert_eq!(scales.get(&both, &keys), [ARRIVED; 3]);
    values.check_arrived(&keys, &[0, 1, 2], &[ARRIVED; 3]);
}

#[test]
fn blocks_arrive_from_the_disk_and_are_then_kept_in_memory() {
    let rig = Rig::shared();
    let (store, old) = (open(&rig, MIB, 16 * MIB, Codec::Lossless), keys(0..8));
    let mut engine = Engine::whole(&rig, engine_tier(&rig), Model::SMALL, 8);
    let kv = engine.bind(&store);
    for first in (0..80).step_by(8) {
        assert_eq!(engine.put(&kv, &keys(first..first + 8)), [ARRIVED; 8]);
        store.flush().unwrap();
    }
    let hits = || store.stats().map(|stats| (stats.disk_hits, stats.memory_hits)).unwrap();
    let mut half = Engine::shard(&rig, engine_tier(&rig), HND, Model::SMALL, 8, [0..2, 1..2]);
    assert_eq!((half.get(&half.bind(&store), &old), hits()), (vec![ARRIVED; 8], (8, 0)));
    assert_eq!((engine.get(&kv, &old), hits()), (vec![ARRIVED; 8], (8, 8)));
}

#[test]
fn a_large_block_takes_the_scattered_room_of_small_ones() {
    let rig = Rig::shared();
    let store = open(&rig, 4 * MIB, 0, Codec::Lossless);
    let mut small = Engine::whole(&rig, Tier::System, Model::SMALL.of(Distribution::Narrow), 1);
    let small_kv = small.bind_without_prefix(&store);
    (0..170).for_each(|number| assert_eq!(small.put(&small_kv, &keys(number..number + 1)), [ARRIVED]));
    let every_other: Vec<_> = keys(0..170).into_iter().step_by(2).collect();
    let hold = small_kv.hold(&every_other, &Default::default()).unwrap();

    let mut large = Engine::whole(&rig, engine_tier(&rig), Model { layers: 6, heads: 8, ..Model::SMALL }, 3);
    let large_kv = large.bind(&store);
    assert_eq!(large.put(&large_kv, &keys(0..3)), [ARRIVED; 3]);
    assert_eq!(large.get(&large_kv, &keys(0..3)), [ARRIVED; 3]);
    assert!(hold.held().filter(|&is_held| is_held).count() > 75);
    for (key, is_held) in every_other.iter().zip(hold.held()) {
        assert_eq!(small.get(&small_kv, &[*key]), [if is_held { ARRIVED } else { MISS }]);
    }
}
