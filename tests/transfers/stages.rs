//! Layer by layer.

use std::time::Duration;

use kvferry::{CacheCopy, ErrorKind, Order, Route, Tier};

use crate::common::driver::{Lane, sim};
use crate::common::oracle::{LAYER, Pick};
use crate::common::pool::{Listed, allocate, assert_same, noise, read, submit, write};
use crate::common::rig::{PATIENCE, Rig, invalid, refused};
use crate::support::{Pair, every_route, held};

const EXTENTS: [u64; 6] = [2, 4, 2, 2, 2, 32];
const BRIEFLY: Option<Duration> = Some(Duration::from_millis(1));

/// One copy a layer, in stages 0, 10, 20 and 30.
fn by_layer(pair: &Pair, route: Route) -> Vec<CacheCopy<'_>> {
    let copy = |layer: u64| {
        let (src, dst) = pair.sides();
        CacheCopy::new(src.layers(layer..layer + 1), dst.layers(layer..layer + 1)).stage(10 * layer as u32).route(route)
    };
    (0..4).map(copy).collect()
}

fn expect_layer(pair: &mut Pair, layer: u64) {
    let picks = pair.ids.clone().map(|ids| Pick::blocks(ids).only(LAYER, layer..layer + 1));
    pair.dst.expect(&pair.src, &picks);
}

#[test]
fn each_stage_goes_when_it_is_let_go_and_no_sooner() {
    let rig = Rig::shared();
    for (tiers, route) in every_route() {
        let mut pair = Pair::new(&rig, tiers, EXTENTS);
        let transfer = rig.submit(&by_layer(&pair, route), Order::Unordered, &held()).unwrap();
        invalid(transfer.ready(1, None), &["stage is 1"]);
        invalid(transfer.wait_stage(31, None), &["stage is 31"]);
        for layer in [2, 0, 3, 1] {
            let stage = 10 * layer as u32;
            refused(transfer.wait_stage(stage, BRIEFLY), ErrorKind::Timeout, &[]);
            assert_eq!(transfer.poll(), Ok(false));
            transfer.ready(stage, None).unwrap();
            invalid(transfer.ready(stage, None), &["not held"]);
            transfer.wait_stage(stage, PATIENCE).unwrap();
            expect_layer(&mut pair, layer);
            pair.dst.check(format_args!("layer {layer} by {route}"));
        }
        transfer.wait(PATIENCE).unwrap();
    }
}

#[test]
fn a_saved_layer_waits_for_the_kernel_that_writes_it() {
    let Some(rig) = Rig::alone().gpu().and_then(Rig::unwatched) else { return };
    let lane = Lane::new();
    for (tiers, route) in every_route().filter(|(tiers, _)| tiers[0] == Tier::Device) {
        let mut pair = Pair::warm(&rig, tiers, EXTENTS, route);
        let fresh = allocate(&rig, Tier::Device, pair.src.memory.bytes());
        pair.src.mirror = noise(fresh.bytes() as usize);
        write(&fresh, 0, &pair.src.mirror);
        let transfer = rig.submit(&by_layer(&pair, route), Order::Unordered, &held()).unwrap();
        let gate = lane.gate();
        for (layer, &start) in (0..).zip(&pair.src.starts) {
            let [to, from] = [&pair.src.memory, &fresh].map(|buffer| buffer.as_ptr().wrapping_add(start as usize));
            lane.copy(to, from, pair.src.shape.span() as usize);
            transfer.ready(10 * layer, Some(lane.stream())).unwrap();
        }
        refused(transfer.wait_stage(0, Some(Duration::from_millis(10))), ErrorKind::Timeout, &[]);
        gate.open();
        transfer.wait(PATIENCE).unwrap();
        pair.check_arrived(route);
    }
}

#[test]
fn a_stage_that_is_let_go_still_follows_the_transfers_own_stream() {
    let Some(rig) = Rig::alone().gpu().and_then(Rig::unwatched) else { return };
    let (lane, idle) = (Lane::new(), Lane::new());
    for (tiers, route) in every_route() {
        let mut pair = Pair::warm(&rig, tiers, EXTENTS, route);
        let gate = lane.gate();
        let transfer = rig.submit(&by_layer(&pair, route)[..2], Order::After(lane.stream()), &held()).unwrap();
        for (stage, after) in [(0, None), (10, Some(idle.stream()))] {
            transfer.ready(stage, after).unwrap();
            refused(transfer.wait_stage(stage, Some(Duration::from_millis(10))), ErrorKind::Timeout, &[]);
        }
        gate.open();
        transfer.wait(PATIENCE).unwrap();
        (0..2).for_each(|layer| expect_layer(&mut pair, layer));
        pair.dst.check(route);
    }
}

#[test]
fn a_stream_reads_each_loaded_layer_while_later_ones_are_in_flight() {
    let Some(rig) = Rig::alone().gpu() else { return };
    let lane = Lane::new();
    for (tiers, route) in every_route().filter(|(tiers, _)| tiers[1] == Tier::Device) {
        let mut pair = Pair::new(&rig, tiers, EXTENTS);
        let seen = allocate(&rig, Tier::Device, pair.dst.memory.bytes());
        let transfer = rig.submit(&by_layer(&pair, route), Order::Unordered, &held()).unwrap();
        let _late = sim::delay(300);
        for layer in 0..4 {
            refused(transfer.wait_stage_stream(10 * layer, lane.stream(), BRIEFLY), ErrorKind::Timeout, &[]);
            transfer.ready(10 * layer, None).unwrap();
            transfer.wait_stage_stream(10 * layer, lane.stream(), PATIENCE).unwrap();
            lane.copy(seen.as_ptr(), pair.dst.memory.as_ptr(), seen.bytes() as usize);
            lane.synchronize();
            expect_layer(&mut pair, layer.into());
            assert_same(&read(&seen, 0, seen.bytes()), &pair.dst.mirror, format_args!("layer {layer} by {route}"));
        }
        transfer.wait(PATIENCE).unwrap();
    }
}

#[test]
fn a_cancel_releases_every_waiter_with_its_error() {
    let rig = Rig::shared();
    let lane = rig.device().map(|_| Lane::new());
    for (tiers, route) in every_route() {
        let mut pair = Pair::new(&rig, tiers, EXTENTS);
        let transfer = &rig.submit(&by_layer(&pair, route), Order::Unordered, &held()).unwrap();
        transfer.ready(0, None).unwrap();
        transfer.wait_stage(0, PATIENCE).unwrap();
        std::thread::scope(|scope| {
            let mut waiters =
                vec![scope.spawn(|| transfer.wait(PATIENCE)), scope.spawn(|| transfer.wait_stage(10, PATIENCE))];
            if let Some(stream) = lane.as_ref().map(Lane::stream) {
                waiters.push(scope.spawn(move || transfer.wait_stage_stream(20, stream, PATIENCE)));
                waiters.push(scope.spawn(move || transfer.wait_stream(stream, PATIENCE)));
            }
            std::thread::sleep(Duration::from_millis(2));
            transfer.cancel().unwrap();
            waiters
                .into_iter()
                .for_each(|waiter| refused(waiter.join().unwrap(), ErrorKind::Cancelled, &["cancelled"]));
        });
        refused(transfer.ready(30, None), ErrorKind::Cancelled, &[]);
        assert_eq!(transfer.wait_stage(0, None), Ok(()));
        let statuses = [0, 1, 2, 3].map(|copy| transfer.statuses(copy).unwrap());
        assert_eq!(statuses, [0, 1, 2, 3].map(|copy| vec![(copy > 0).then_some(ErrorKind::Cancelled); 2]));
        expect_layer(&mut pair, 0);
        pair.dst.check(route);
        lane.iter().for_each(Lane::synchronize);
    }
}

#[test]
fn freeing_a_transfer_cancels_only_the_stages_that_are_held() {
    let rig = Rig::shared();
    for (tiers, route) in every_route() {
        let mut pair = Pair::new(&rig, tiers, EXTENTS);
        rig.submit(&by_layer(&pair, route), Order::Unordered, &held()).unwrap().ready(20, None).unwrap();
        rig.drain(PATIENCE).unwrap();
        expect_layer(&mut pair, 2);
        pair.dst.check(route);
    }
}

#[test]
fn a_bad_id_on_the_gpu_fails_its_own_stage() {
    let Some(rig) = Rig::shared().gpu() else { return };
    for host in [Tier::Pinned, Tier::System] {
        let (pair, pick) =
            (Pair::new(&rig, [host, Tier::Device], EXTENTS), Pick { on_device: true, ..Pick::blocks([2]) });
        let bad = Listed::new(&rig, &pick);
        let copies = [
            CacheCopy::new(pair.src.blocks(&[0]), pair.dst.blocks(&[0])),
            CacheCopy::new(pair.src.blocks(&[1]), bad.side(&pair.dst.cache)).stage(1),
        ];
        let transfer = submit(&rig, &copies, Order::Unordered).unwrap();
        invalid(transfer.wait_stage(1, PATIENCE), &["copy 1, position 0"]);
        assert_eq!(transfer.wait_stage(0, PATIENCE), Ok(()));
        invalid(transfer.wait(PATIENCE), &["1 of 2 positions"]);
    }
}
