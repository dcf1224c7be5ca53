//! One copy with a stage for each layer.

use std::time::Duration;

use kvferry::{CacheCopy, Counter, ErrorKind, Order, Route, Tier};

use crate::common::driver::{Lane, sim};
use crate::common::oracle::{Extents, LAYER, Pick};
use crate::common::pool::{Listed, allocate, assert_same, noise, read, submit, write};
use crate::common::rig::{PATIENCE, Rig, invalid, refused, scaled};
use crate::support::{ENGINE, Pair, UNIVERSAL, every_route, held};

const LAYERS: u32 = 11;
/// A layer of all the blocks is 256 KiB, so groups have 4 layers and more.
const EXTENTS: Extents = [8, LAYERS as u64, 2, 8, 8, 128];
const OPERATIONAL: &str = "block layer kv token head dim";

fn expect_layer(pair: &mut Pair, layer: u32) {
    let picks = pair.ids.clone().map(|ids| Pick::blocks(ids).only(LAYER, layer.into()..(layer + 1).into()));
    pair.dst.expect(&pair.src, &picks);
}

#[test]
fn a_load_arrives_by_every_route_and_order() {
    let rig = Rig::shared();
    let lane = rig.device().map(|_| Lane::new());
    let on_streams = lane.iter().flat_map(|lane| [Order::After(lane.stream()), Order::On(lane.stream())]);
    let orders: Vec<_> = on_streams.chain([Order::Unordered]).collect();
    for (tiers, route) in every_route() {
        let mut pair = Pair::new(&rig, tiers, EXTENTS);
        for &order in &orders {
            let transfer = submit(&rig, &[pair.copy().route(route).by_layer()], order).unwrap();
            (0..LAYERS).rev().for_each(|layer| transfer.wait_stage(layer, PATIENCE).unwrap());
            pair.check_arrived((route, order));
            invalid(transfer.wait_stage(LAYERS, None), &["stage is 11"]);
            transfer.wait(PATIENCE).unwrap();
            assert_eq!(transfer.statuses(0), Ok(vec![None; 8]));
            pair.dst.scramble();
        }
    }
}

#[test]
fn a_stream_finds_each_layer_of_a_large_load_whole_and_a_copy_engine_carries_it() {
    let Some(rig) = Rig::alone().gpu() else { return };
    let (lane, layers) = (Lane::new(), scaled(24, 12));
    for pool in [UNIVERSAL, OPERATIONAL] {
        let mut pair = Pair::of(&rig, [Tier::Pinned, Tier::Device], [pool, ENGINE], [16, layers, 2, 16, 8, 128]);
        let seen = allocate(&rig, Tier::Device, pair.dst.memory.bytes());
        write(&seen, 0, &pair.dst.mirror);
        let (_late, before) = (sim::delay(200), rig.counter(Counter::Bytes, Some(Route::Ring)));
        let transfer = submit(&rig, &[pair.copy().by_layer()], Order::After(lane.stream())).unwrap();
        for (layer, &start) in (0..).zip(&pair.dst.starts) {
            transfer.wait_stage_stream(layer, lane.stream(), PATIENCE).unwrap();
            let [to, from] = [&seen, &pair.dst.memory].map(|buffer| buffer.as_ptr().wrapping_add(start as usize));
            lane.copy(to, from, pair.dst.shape.span() as usize);
        }
        lane.synchronize();
        transfer.wait(PATIENCE).unwrap();
        pair.check_arrived(pool);
        assert_same(&read(&seen, 0, seen.bytes()), &pair.dst.mirror, pool);
        assert_eq!(rig.counter(Counter::Bytes, Some(Route::Ring)) - before, layers << 20);
    }
}

#[test]
fn a_held_layer_that_is_awaited_goes_alone() {
    let rig = Rig::shared();
    for (tiers, route) in every_route() {
        let mut pair = Pair::new(&rig, tiers, EXTENTS);
        let transfer = rig.submit(&[pair.copy().route(route).by_layer().stage(5)], Order::Unordered, &held()).unwrap();
        for layer in [2, 0, 10, 1] {
            transfer.ready(5 + layer, None).unwrap();
            transfer.wait_stage(5 + layer, PATIENCE).unwrap();
            expect_layer(&mut pair, layer);
            pair.dst.check(format_args!("layer {layer} by {route}"));
        }
        (3..10).for_each(|layer| transfer.ready(5 + layer, None).unwrap());
        transfer.wait(PATIENCE).unwrap();
        pair.check_arrived(route);
    }
}

#[test]
fn a_saved_group_waits_for_the_kernels_of_all_its_layers() {
    let Some(rig) = Rig::alone().gpu().and_then(Rig::unwatched) else { return };
    let lanes = [Lane::new(), Lane::new()];
    // A plain copy for each short run would overfill the stalled stream, and the driver would then hold this thread.
    for (tiers, route) in every_route().filter(|&(tiers, route)| tiers[0] == Tier::Device && route != Route::Plain) {
        let mut pair = Pair::warm(&rig, tiers, EXTENTS, route);
        let fresh = allocate(&rig, Tier::Device, pair.src.memory.bytes());
        pair.src.mirror = noise(fresh.bytes() as usize);
        write(&fresh, 0, &pair.src.mirror);
        let transfer = rig.submit(&[pair.copy().route(route).by_layer()], Order::Unordered, &held()).unwrap();
        // Only layer 1 is late.
        let gate = lanes[1].gate();
        for (layer, &start) in (0..).zip(&pair.src.starts) {
            let [to, from] = [&pair.src.memory, &fresh].map(|buffer| buffer.as_ptr().wrapping_add(start as usize));
            let lane = &lanes[usize::from(layer == 1)];
            lane.copy(to, from, pair.src.shape.span() as usize);
            transfer.ready(layer, Some(lane.stream())).unwrap();
        }
        refused(transfer.wait_stage(1, Some(Duration::from_millis(10))), ErrorKind::Timeout, &[]);
        gate.open();
        transfer.wait(PATIENCE).unwrap();
        pair.check_arrived(route);
    }
}

#[test]
fn freeing_a_save_keeps_the_layers_that_were_let_go_and_a_cancel_spares_those_that_arrived() {
    let rig = Rig::shared();
    for (tiers, route) in every_route() {
        let mut pair = Pair::new(&rig, tiers, EXTENTS);
        let save = |pair: &Pair| rig.submit(&[pair.copy().route(route).by_layer()], Order::Unordered, &held()).unwrap();
        save(&pair).ready(1, None).unwrap();
        rig.drain(PATIENCE).unwrap();
        expect_layer(&mut pair, 1);
        pair.dst.check(route);

        let transfer = save(&pair);
        transfer.ready(0, None).and_then(|()| transfer.wait_stage(0, PATIENCE)).unwrap();
        transfer.cancel().unwrap();
        refused(transfer.wait(PATIENCE), ErrorKind::Cancelled, &["8 of 8 positions"]);
        refused(transfer.wait_stage(1, None), ErrorKind::Cancelled, &[]);
        assert_eq!(transfer.wait_stage(0, None), Ok(()));
    }
}

#[test]
fn stages_count_from_the_first_layer_of_a_range() {
    let rig = Rig::shared();
    let mut pair = Pair::new(&rig, [Tier::System; 2], EXTENTS);
    let (src, dst) = pair.sides();
    let copy = CacheCopy::new(src.layers(7..9), dst.layers(7..9)).by_layer();
    invalid(submit(&rig, &[copy.clone().stage(u32::MAX)], Order::Unordered), &["stage is 4294967295", "2 layers"]);
    let transfer = rig.submit(&[copy], Order::Unordered, &held()).unwrap();
    invalid(transfer.ready(7, None), &["stage is 7"]);
    transfer.ready(1, None).and_then(|()| transfer.wait_stage(1, PATIENCE)).unwrap();
    expect_layer(&mut pair, 8);
    pair.dst.check("the range's second layer");
}

#[test]
fn a_bad_id_on_the_gpu_fails_every_layer() {
    let Some(rig) = Rig::shared().gpu() else { return };
    for host in [Tier::Pinned, Tier::System] {
        let pair = Pair::new(&rig, [host, Tier::Device], EXTENTS);
        let pick = Pick { on_device: true, ..Pick::blocks([0, 1, 2, 99, 4, 5, 6, 7]) };
        let listed = Listed::new(&rig, &pick);
        let copy = CacheCopy::new(pair.sides().0, listed.side(&pair.dst.cache)).by_layer();
        let transfer = submit(&rig, &[copy], Order::Unordered).unwrap();
        (0..LAYERS).for_each(|layer| invalid(transfer.wait_stage(layer, PATIENCE), &["position 3; 1 of 8"]));
        invalid(transfer.wait(PATIENCE), &["position 3; 1 of 8"]);
    }
}
