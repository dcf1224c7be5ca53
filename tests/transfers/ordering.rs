//! Transfers and the caller's streams: no stale bytes, no early ones, and no wait that was not asked for.

use std::time::{Duration, Instant};

use kvferry::{CacheCopy, ErrorKind, Order, Route, Tier};

use crate::common::driver::{Lane, sim};
use crate::common::oracle::{Pick, Shape};
use crate::common::pool::{Listed, Pool, allocate, assert_same, noise, read, submit, write};
use crate::common::rig::{PATIENCE, Rig, refused};
use crate::support::{Pair, TINY, UNIVERSAL, every_route, mebibytes, needs_host_threads, options};

const SPIN: Duration = Duration::from_millis(50);
const BRIEFLY: Option<Duration> = Some(Duration::from_millis(5));

fn touching_the_gpu() -> impl Iterator<Item = ([Tier; 2], Route)> {
    every_route().filter(|(tiers, _)| *tiers != [Tier::System; 2])
}

#[test]
fn eight_small_copies_are_exact_on_each_kind_of_stream() {
    let Some(rig) = Rig::shared().gpu() else { return };
    let ids = [3, 1, 4, 0, 5, 7, 2, 6];
    for lane in [Lane::LEGACY, Lane::PER_THREAD, Lane::new()] {
        for (tiers, route) in every_route() {
            let [src, mut dst] =
                tiers.map(|tier| Pool::aligned(&rig, tier, Shape::dense("block / dim", 1, [8, 1, 1, 1, 1, 8])));
            for order in [Order::On(lane.stream()), Order::After(lane.stream())] {
                dst.scramble();
                let copy = CacheCopy::new(src.blocks(&[0, 1, 2, 3, 4, 5, 6, 7]), dst.blocks(&ids)).route(route);
                let transfer = submit(&rig, &[copy], order).unwrap();
                transfer.wait_stream(lane.stream(), PATIENCE).unwrap();
                lane.synchronize();
                dst.expect_blocks(&src, &[0, 1, 2, 3, 4, 5, 6, 7], &ids);
                dst.check(format_args!("{route}, {order:?}"));
            }
        }
    }
}

/// Queues a spin, a write of the source and a read of the destination; then the transfer; then another read.
fn check_between_neighbours(rig: &Rig, lane: &Lane, pair: &mut Pair, route: Route, order: Order) {
    let (src_bytes, dst_bytes) = (pair.src.memory.bytes(), pair.dst.memory.bytes());
    let [fresh, early, late] = [src_bytes, dst_bytes, dst_bytes].map(|bytes| allocate(rig, Tier::Device, bytes));
    pair.dst.scramble();
    pair.src.mirror = noise(src_bytes as usize);
    let (on_stream, before) =
        ([&pair.src, &pair.dst].map(|pool| pool.memory.tier() != Tier::System), pair.dst.mirror.clone());
    write(if on_stream[0] { &fresh } else { &pair.src.memory }, 0, &pair.src.mirror);
    let spin = lane.stall(SPIN);
    if on_stream[0] {
        lane.copy(pair.src.memory.as_ptr(), fresh.as_ptr(), src_bytes as usize);
    }
    if on_stream[1] {
        lane.copy(early.as_ptr(), pair.dst.memory.as_ptr(), dst_bytes as usize);
    }
    let transfer = submit(rig, &[pair.copy().route(route)], order).unwrap();
    if !matches!(order, Order::On(_)) {
        transfer.wait_stream(lane.stream(), PATIENCE).unwrap();
    }
    lane.copy(late.as_ptr(), pair.dst.memory.as_ptr(), dst_bytes as usize);
    lane.synchronize();
    transfer.wait(PATIENCE).unwrap();
    drop(spin);
    let what = format!("{:?} to {:?} by {route}, {order:?}", pair.src.cache, pair.dst.cache);
    pair.check_arrived(&what);
    assert_same(&read(&late, 0, dst_bytes), &pair.dst.mirror, format_args!("a later read: {what}"));
    if on_stream[1] {
        assert_same(&read(&early, 0, dst_bytes), &before, format_args!("an earlier read: {what}"));
    }
}

#[test]
fn a_copy_never_overtakes_the_work_before_it_nor_trails_the_work_after() {
    let Some(rig) = Rig::alone().gpu() else { return };
    let lane = Lane::new();
    for (tiers, route) in touching_the_gpu() {
        let mut pair = Pair::warm(&rig, tiers, [2, 2, 2, 2, 2, 32], route);
        let _late = sim::delay(100);
        for order in [Order::On(lane.stream()), Order::After(lane.stream())] {
            check_between_neighbours(&rig, &lane, &mut pair, route, order);
        }
    }
}

#[test]
fn a_copy_in_many_pieces_is_ordered_too() {
    let Some(rig) = Rig::alone().gpu() else { return };
    let mut pair = Pair::of(&rig, [Tier::Device, Tier::Pinned], [UNIVERSAL; 2], mebibytes(34));
    let lane = Lane::new();
    check_between_neighbours(&rig, &lane, &mut pair, Route::Plain, Order::After(lane.stream()));
    check_between_neighbours(&rig, &lane, &mut pair, Route::Ring, Order::On(lane.stream()));
}

#[test]
fn ids_on_the_gpu_are_read_in_stream_order() {
    let Some(rig) = Rig::alone().gpu() else { return };
    let lane = Lane::new();
    for host in [Tier::Pinned, Tier::System] {
        for order in [Order::On(lane.stream()), Order::After(lane.stream())] {
            let mut pair = Pair::new(&rig, [Tier::Device, host], TINY);
            let [stale, fresh] = [[0i32, 1], [6, 3]].map(|ids| {
                let buffer = allocate(&rig, Tier::Device, 8);
                write(&buffer, 0, ids.map(i32::to_le_bytes).as_flattened());
                buffer
            });
            // SAFETY: the buffer outlives the transfers.
            let ids = unsafe { kvferry::DeviceIds::from_i32(stale.as_ptr().cast(), 2) };
            let copy = [CacheCopy::new(pair.src.blocks(ids), pair.dst.blocks(&[4, 5]))];
            submit(&rig, &copy, order).unwrap().wait(PATIENCE).unwrap();
            let _spin = lane.stall(SPIN);
            lane.copy(stale.as_ptr(), fresh.as_ptr(), 8);
            submit(&rig, &copy, order).unwrap().wait(PATIENCE).unwrap();
            pair.dst.expect_blocks(&pair.src, &[6, 3], &[4, 5]);
            pair.dst.check(format_args!("{order:?}"));
        }
    }
}

#[test]
fn a_stalled_stream_holds_its_transfer_but_neither_the_caller_nor_other_transfers() {
    let Some(rig) = Rig::alone().gpu().and_then(Rig::unwatched) else { return };
    let lane = Lane::new();
    for (tiers, route) in every_route() {
        let [mut pair, mut other] = [0, 1].map(|_| Pair::warm(&rig, tiers, [2, 2, 2, 2, 2, 32], route));
        for order in [Order::After(lane.stream()), Order::On(lane.stream())] {
            let what = (tiers, route, order);
            let gate = lane.gate();
            let submitted =
                rig.submit(&[pair.copy().route(route)], order, &options(|options| options.nonblocking = true));
            if needs_host_threads(route) && matches!(order, Order::On(_)) {
                refused(submitted, ErrorKind::Busy, &[&route.to_string()]);
                gate.open();
                rig.drain(PATIENCE).unwrap();
                pair.dst.check("a busy submit");
                continue;
            }
            let (transfer, start) = (submitted.unwrap(), Instant::now());
            refused(transfer.wait(BRIEFLY), ErrorKind::Timeout, &["still"]);
            assert!(Some(start.elapsed()) >= BRIEFLY);
            refused(transfer.wait(Some(Duration::ZERO)), ErrorKind::Timeout, &[]);
            refused(transfer.statuses(0), ErrorKind::Busy, &["not ended"]);
            refused(rig.drain(Some(Duration::ZERO)), ErrorKind::Timeout, &["1 transfers"]);
            // A real GPU feeds all streams through a few queues, where one that waits can hold up another.
            if sim::present() {
                submit(&rig, &[other.copy().route(route)], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
                other.check_arrived(what);
                pair.dst.check("before the stream got there");
            }
            assert_eq!(transfer.poll(), Ok(false), "{what:?}");
            gate.open();
            rig.drain(PATIENCE).unwrap();
            assert_eq!((transfer.poll(), transfer.statuses(0)), (Ok(true), Ok(vec![None; 2])), "{what:?}");
            pair.check_arrived(what);
            pair.dst.scramble();
        }
    }
}

#[test]
fn a_submit_that_would_fetch_ids_is_busy() {
    let Some(rig) = Rig::shared().gpu() else { return };
    let (pair, pick) =
        (Pair::new(&rig, [Tier::Device, Tier::System], TINY), Pick { on_device: true, ..Pick::blocks(0..8) });
    let listed = Listed::new(&rig, &pick);
    let copy = CacheCopy::new(listed.side(&pair.src.cache), pair.sides().1);
    let submitted =
        rig.submit(&[copy], Order::After(kvferry::Stream::LEGACY), &options(|options| options.nonblocking = true));
    refused(submitted, ErrorKind::Busy, &["ids"]);
    pair.dst.check("a busy submit");
}

#[test]
fn many_transfers_pile_up_behind_a_stream_without_holding_the_caller() {
    let Some(rig) = Rig::alone().gpu().and_then(Rig::unwatched) else { return };
    let (mut pair, lane) =
        (Pair::warm(&rig, [Tier::Device, Tier::Pinned], [1500, 1, 1, 2, 2, 8], Route::Kernel), Lane::new());
    let gate = lane.gate();
    let one =
        |at: usize| CacheCopy::new(pair.src.blocks(&pair.ids[0][at..=at]), pair.dst.blocks(&pair.ids[1][at..=at]));
    let transfers: Vec<_> =
        (0..1500).map(|at| submit(&rig, &[one(at)], Order::After(lane.stream())).unwrap()).collect();
    gate.open();
    rig.drain(PATIENCE).unwrap();
    assert!(transfers.iter().all(|transfer| transfer.poll() == Ok(true)));
    pair.check_arrived("a pile of transfers");
}
