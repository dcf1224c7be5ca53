//! Puts and gets under the options of any transfer.

use kvferry::store::KeyedBlocks;
use kvferry::{Codec, ErrorKind, Order, Tier, TransferOptions};

use crate::common::driver::Lane;
use crate::common::pool::{allocate, write};
use crate::common::rig::{MIB, PATIENCE, Rig, invalid, refused};
use crate::rig::{ARRIVED, Engine, MISS, Model, ended, engine_tier, held, keys, open};

const MODEL: Model = Model { layers: 4, ..Model::SMALL };
const TIERS: [(u64, u64); 2] = [(4 * MIB, 0), (0, 4 * MIB)];

#[test]
fn a_held_put_reads_each_layer_only_between_its_release_and_its_end() {
    let rig = Rig::shared();
    for (memory, disk) in TIERS {
        let (store, keys) = (open(&rig, memory, disk, Codec::Lossless), keys(0..2));
        let mut engine = Engine::whole(&rig, engine_tier(&rig), MODEL, 2);
        let kv = engine.bind(&store);
        let put = kv.put(&KeyedBlocks::new(&keys, &[0, 1]).by_layer(), Order::Unordered, &held()).unwrap();
        for layer in 0..4 {
            assert_eq!(kv.matched(&keys), Ok(0));
            engine.pool.scramble();
            (0..2).for_each(|block| engine.expect_layers(&keys[block], block as i64, layer..layer + 1));
            engine.compute();
            put.ready(layer as u32, None).and_then(|()| put.wait_stage(layer as u32, PATIENCE)).unwrap();
        }
        invalid(put.wait_stage(4, None), &["stage is 4"]);
        assert_eq!(ended(put), [ARRIVED; 2]);
        assert_eq!(engine.get(&kv, &keys), [ARRIVED; 2]);
    }
}

#[test]
fn a_held_get_writes_each_layer_when_it_is_let_go_and_each_stage_tells_of_a_miss() {
    let rig = Rig::shared();
    for (memory, disk) in TIERS {
        let (store, keys) = (open(&rig, memory, disk, Codec::Lossless), keys(0..2));
        let mut engine = Engine::whole(&rig, engine_tier(&rig), MODEL, 2);
        let kv = engine.bind(&store);
        engine.put(&kv, &keys[..1]);
        engine.pool.scramble();
        let get = kv.get(&KeyedBlocks::new(&keys, &[1, 0]).by_layer(), Order::Unordered, &held()).unwrap();
        for layer in [2, 0, 1, 3] {
            get.ready(layer, None).unwrap();
            refused(get.wait_stage(layer, PATIENCE), ErrorKind::NotFound, &["position 1"]);
            engine.expect_layers(&keys[0], 1, layer.into()..(layer + 1).into());
            engine.pool.check(layer);
        }
        assert_eq!(ended(get), [ARRIVED, MISS]);
    }
}

#[test]
fn a_get_after_a_put_finds_its_keys() {
    let rig = Rig::shared();
    for (memory, disk) in TIERS {
        let (store, keys) = (open(&rig, memory, disk, Codec::Lossless), keys(0..3));
        let [mut from, mut to] = [(); 2].map(|()| Engine::whole(&rig, engine_tier(&rig), MODEL, 3));
        from.expect(&keys[..2], &[0, 1]);
        from.compute();
        let put = from.bind(&store).put(&KeyedBlocks::new(&keys[..2], &[0, 1]), Order::Unordered, &held()).unwrap();
        let mut options = TransferOptions::default();
        options.after = Some(&put);
        let get = to.bind(&store).get(&KeyedBlocks::new(&keys, &[2, 1, 0]), Order::Unordered, &options).unwrap();
        put.ready(0, None).unwrap();
        let statuses = ended(get);
        assert_eq!(statuses, [ARRIVED, ARRIVED, MISS]);
        to.check_arrived(&keys, &[2, 1, 0], &statuses);
    }
}

#[test]
fn a_cancelled_put_stores_nothing_and_gives_its_room_back() {
    let rig = Rig::shared();
    let (store, keys) = (open(&rig, 4 * MIB, 0, Codec::Lossless), keys(0..2));
    let (before, kv) = (store.stats().unwrap(), Engine::whole(&rig, engine_tier(&rig), MODEL, 2).bind(&store));
    let put = kv.put(&KeyedBlocks::new(&keys, &[0, 1]).by_layer(), Order::Unordered, &held()).unwrap();
    put.ready(0, None).and_then(|()| put.wait_stage(0, PATIENCE)).unwrap();
    assert!(store.stats().unwrap().memory_used_bytes > before.memory_used_bytes + MODEL.block_bytes());
    put.cancel().unwrap();
    assert_eq!(ended(put), [Some(ErrorKind::Cancelled); 2]);
    assert_eq!(store.stats().unwrap(), before);
}

#[test]
fn a_get_in_flight_keeps_its_blocks_through_a_remove_and_any_eviction() {
    let rig = Rig::shared();
    let (store, old) = (open(&rig, MIB, 0, Codec::Lossless), keys(0..4));
    let [mut reader, mut writer] = [(); 2].map(|()| Engine::whole(&rig, engine_tier(&rig), MODEL, 4));
    let kv = writer.bind(&store);
    writer.put(&kv, &old);
    let get = reader.bind(&store).get(&KeyedBlocks::new(&old, &[0, 1, 2, 3]), Order::Unordered, &held()).unwrap();
    kv.remove(&old[..2]).unwrap();
    (1..12).for_each(|turn| assert_eq!(writer.put(&kv, &keys(4 * turn..4 * turn + 4)), [ARRIVED; 4]));
    get.ready(0, None).unwrap();
    assert_eq!(ended(get), [ARRIVED; 4]);
    reader.check_arrived(&old, &[0, 1, 2, 3], &[ARRIVED; 4]);
}

#[test]
fn puts_and_gets_follow_a_stream_and_a_get_from_memory_does_not_wait_for_it() {
    let Some(rig) = Rig::alone().gpu().and_then(Rig::unwatched) else { return };
    let (store, keys, lane) = (open(&rig, 4 * MIB, 0, Codec::Lossless), keys(0..2), Lane::new());
    let mut engine = Engine::whole(&rig, Tier::Device, MODEL, 2);
    let (kv, blocks) = (engine.bind(&store), KeyedBlocks::new(&keys, &[0, 1]));
    engine.put(&kv, &[[9; 8]]);
    engine.get(&kv, &[[9; 8]]);
    engine.expect(&keys, &[0, 1]);
    let computed = allocate(&rig, Tier::Pinned, engine.pool.memory.bytes());
    write(&computed, 0, &engine.pool.mirror);

    let gate = lane.gate();
    lane.copy(engine.pool.memory.as_ptr(), computed.as_ptr(), computed.bytes() as usize);
    let put = kv.put(&blocks, Order::After(lane.stream()), &Default::default()).unwrap();
    assert_eq!((put.poll(), kv.matched(&keys)), (Ok(false), Ok(0)));
    gate.open();
    assert_eq!(ended(put), [ARRIVED; 2]);

    engine.pool.scramble();
    let (gate, mut options) = (lane.gate(), TransferOptions::default());
    options.nonblocking = true;
    let get = kv.get(&blocks.by_layer(), Order::On(lane.stream()), &options).unwrap();
    assert_eq!(get.poll(), Ok(false));
    refused(
        kv.put(&KeyedBlocks::new(&[[5; 8]], &[0]), Order::On(lane.stream()), &options),
        ErrorKind::Busy,
        &["host threads"],
    );
    gate.open();
    assert_eq!(ended(get), [ARRIVED; 2]);
    engine.check_arrived(&keys, &[0, 1], &[ARRIVED; 2]);
    lane.capture(|| {
        refused(kv.get(&blocks, Order::On(lane.stream()), &Default::default()), ErrorKind::Unsupported, &["graph"])
    });
}
