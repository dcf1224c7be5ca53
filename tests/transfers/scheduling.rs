//! Priorities, cancelling, draining, and waiting from several threads.

use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use kvferry::{Cache, CacheCopy, Counter, ErrorKind, Order, Route, Side, Tier};

use crate::common::cases::for_seeds;
use crate::common::driver::{Lane, sim};
use crate::common::oracle::{HEAD, Pick, Shape};
use crate::common::pool::{Pool, layout_of, run, submit};
use crate::common::rig::{PATIENCE, Rig, context, invalid, is_brief, refused, scaled, skip, tiers};
use crate::support::{Pair, TINY, UNIVERSAL, every_route, held, lend, mebibytes, options, stall_worker};

#[test]
fn waiting_transfers_run_by_priority_and_then_by_age() {
    let _rig = Rig::shared();
    let context = context(|options| options.threads = 1);
    for &tier in tiers().iter().filter(|&&tier| tier != Tier::Pinned) {
        let (pair, ended) =
            (Pair::of(&context, [Tier::System, tier], [UNIVERSAL; 2], mebibytes(4)), Arc::new(Mutex::new(Vec::new())));
        let stall = stall_worker(&context, tier);
        for (index, priority) in [0, -1, 0, 5, i32::MAX, i32::MIN, 5].into_iter().enumerate() {
            let ended = ended.clone();
            let src = lend(&context, &pair.src, move || ended.lock().unwrap().push(index));
            let copy = CacheCopy::new(Side::blocks(&src, &pair.ids[0]), pair.sides().1);
            drop(context.submit(&[copy], Order::Unordered, &options(|options| options.priority = priority)).unwrap());
        }
        drop(stall);
        context.drain(PATIENCE).unwrap();
        assert_eq!(*ended.lock().unwrap(), [4, 3, 6, 0, 2, 1, 5], "{tier}");
    }
}

#[test]
fn an_urgent_block_overtakes_a_large_onboard() {
    let Some(rig) = Rig::alone().gpu().and_then(Rig::unwatched) else { return };
    let blocks = scaled(4096, 128);
    let src = Pool::dense(&rig, Tier::Pinned, UNIVERSAL, mebibytes(2));
    let layout = layout_of(&Shape::dense(UNIVERSAL, 2, mebibytes(blocks)));
    let pool = Cache::allocate(&rig, &layout, Tier::Device, &Default::default()).unwrap();
    let (from, to) = (vec![0; blocks as usize], Vec::from_iter(0..blocks as i64));
    let mut small = Pool::dense(&rig, Tier::Device, UNIVERSAL, mebibytes(1));
    let urgent = options(|options| options.priority = 1);
    let _slow = sim::delay(2000);
    for route in &[Route::Plain, Route::Ring, Route::Kernel][..scaled(3, 1)] {
        // A busy machine may hold this thread up, but not every time.
        let trials = [0; 5].map(|_| {
            let start = Instant::now();
            let copy = CacheCopy::new(src.blocks(&from), Side::blocks(&pool, &to)).route(*route);
            let large = submit(&rig, &[copy], Order::Unordered).unwrap();
            std::thread::sleep(Duration::from_millis(3));
            let copy = CacheCopy::new(src.blocks(&[1]), small.blocks(&[0]));
            rig.submit(&[copy], Order::Unordered, &urgent).unwrap().wait(PATIENCE).unwrap();
            let (in_flight, small_end) = (large.poll() == Ok(false), start.elapsed());
            large.wait(PATIENCE).unwrap();
            (in_flight, small_end, start.elapsed())
        });
        assert!(trials.iter().filter(|trial| trial.0).count() >= scaled(3, 1), "behind route {route}: {trials:?}");
    }
    small.expect_blocks(&src, &[1], &[0]);
    small.check("the urgent block");
}

#[test]
fn a_stalled_pageable_route_starves_no_other() {
    let Some(_rig) = Rig::shared().gpu() else { return };
    let context = context(|options| options.threads = 1);
    let mut pinned = Pair::of(&context, [Tier::Pinned, Tier::Device], [UNIVERSAL; 2], mebibytes(34));
    let mut down = Pair::new(&context, [Tier::Device, Tier::System], TINY);
    let mut behind = Pair::of(&context, [Tier::System, Tier::Device], [UNIVERSAL; 2], mebibytes(4));
    let stall = stall_worker(&context, Tier::Device);
    let waiting = submit(&context, &[behind.copy()], Order::Unordered).unwrap();
    for pair in [&mut pinned, &mut down] {
        submit(&context, &[pair.copy()], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
        pair.check_arrived("beside a stall");
    }
    assert_eq!(waiting.poll(), Ok(false));
    drop(stall);
    waiting.wait(PATIENCE).unwrap();
    behind.check_arrived("after the stall");
}

#[test]
fn a_cancelled_transfer_that_never_started_writes_nothing() {
    let rig = Rig::shared();
    for (tiers, route) in every_route() {
        let pair = Pair::new(&rig, tiers, TINY);
        let transfer = rig.submit(&[pair.copy().route(route)], Order::Unordered, &held()).unwrap();
        refused(transfer.wait(Some(Duration::from_millis(1))), ErrorKind::Timeout, &["still"]);
        refused(rig.drain(Some(Duration::from_millis(1))), ErrorKind::Timeout, &["in flight"]);
        assert_eq!((transfer.poll(), transfer.cancel(), transfer.cancel()), (Ok(false), Ok(()), Ok(())));
        refused(transfer.wait(Some(Duration::MAX)), ErrorKind::Cancelled, &["8 of 8 positions"]);
        refused(transfer.poll(), ErrorKind::Cancelled, &[]);
        assert_eq!(transfer.statuses(0), Ok(vec![Some(ErrorKind::Cancelled); 8]));
        assert_eq!(transfer.reason(0, 7).unwrap().map(|error| error.kind()), Some(ErrorKind::Cancelled));
        invalid(transfer.reason(0, 8), &["position is 8"]);
        invalid(transfer.statuses(1), &["copy is 1"]);
        rig.drain(PATIENCE).unwrap();
        pair.dst.check(route);
    }
}

#[test]
fn a_cancel_does_not_wait_for_a_stalled_stream() {
    let Some(rig) = Rig::alone().gpu().and_then(Rig::unwatched) else { return };
    let pair = |(host, blocks)| Pair::of(&rig, [Tier::Device, host], [UNIVERSAL; 2], mebibytes(blocks));
    let (mut pairs, lane) = ([(Tier::System, 1), (Tier::Pinned, 34)].map(pair), Lane::new());
    for pair in &mut pairs {
        // Loading a kernel may wait for the GPU.
        submit(&rig, &[pair.copy()], Order::After(lane.stream())).unwrap().wait(PATIENCE).unwrap();
        pair.dst.scramble();
        let gate = lane.gate();
        let transfer = submit(&rig, &[pair.copy()], Order::After(lane.stream())).unwrap();
        transfer.cancel().unwrap();
        refused(transfer.wait(PATIENCE), ErrorKind::Cancelled, &[]);
        gate.open();
        lane.synchronize();
        pair.dst.check("a cancelled transfer");
    }
}

#[test]
fn transfers_behind_stalled_streams_hold_up_no_other() {
    // A real GPU has few hardware queues, so its streams may wait for each other whatever the library does.
    let Some(rig) = Rig::alone().simulated() else { return };
    for route in [Route::Plain, Route::Kernel, Route::Ring] {
        let pair = || Pair::new(&rig, [Tier::Device, Tier::Pinned], TINY);
        let (mut stalled, mut free): (Vec<_>, _) = ((0..9).map(|_| (Lane::new(), pair())).collect(), pair());
        let gates: Vec<_> = stalled.iter().map(|(lane, _)| lane.gate()).collect();
        let start = |pair: &Pair, order| submit(&rig, &[pair.copy().route(route)], order).unwrap();
        let waiting: Vec<_> = stalled.iter().map(|(lane, pair)| start(pair, Order::After(lane.stream()))).collect();
        let idle = Lane::new();
        for order in [Order::Unordered, Order::After(idle.stream()), Order::On(idle.stream())] {
            start(&free, order).wait(PATIENCE).unwrap();
            free.check_arrived(order);
            free.dst.scramble();
        }
        for ((gate, transfer), (_, pair)) in gates.into_iter().zip(waiting).zip(&mut stalled).rev() {
            assert_eq!(transfer.poll(), Ok(false));
            gate.open();
            transfer.wait(PATIENCE).unwrap();
            pair.check_arrived(route);
        }
    }
}

#[test]
fn stages_that_are_let_go_backwards_behind_a_stall_take_few_streams() {
    let Some(rig) = Rig::alone().simulated() else { return };
    let (mut pair, lane) = (Pair::new(&rig, [Tier::Device; 2], [300, 1, 1, 1, 1, 16]), Lane::new());
    let copy =
        |at: usize| CacheCopy::new(pair.src.blocks(&pair.ids[0][at..=at]), pair.dst.blocks(&pair.ids[1][at..=at]));
    let copies: Vec<_> = (0..300).map(|at| copy(at).stage(at as u32)).collect();
    let transfer = rig.submit(&copies, Order::Unordered, &held()).unwrap();
    let (gate, before) = (lane.gate(), sim::live(c"streams"));
    (0..300).rev().for_each(|stage| transfer.ready(stage, Some(lane.stream())).unwrap());
    transfer.wait_stream(lane.stream(), PATIENCE).unwrap();
    assert!(sim::live(c"streams") - before <= 8);
    gate.open();
    transfer.wait(PATIENCE).unwrap();
    pair.check_arrived("backwards");
}

#[test]
fn after_a_cancel_in_flight_the_statuses_tell_what_arrived() {
    let _rig = Rig::shared();
    let context = context(|options| options.threads = 1);
    let ways = every_route().filter(|(tiers, route)| match route {
        Route::Cpu => *tiers == [Tier::System; 2],
        Route::Staged => tiers.contains(&Tier::System),
        _ => scaled(*tiers == [Tier::Device, Tier::Pinned], false),
    });
    for (tiers, route) in ways {
        let blocks = if matches!(route, Route::Cpu | Route::Staged) { 20 } else { 160 };
        let mut pair = Pair::of(&context, tiers, [UNIVERSAL; 2], mebibytes(blocks));
        for_seeds(400, scaled(3, 2), |rng| {
            let transfer = submit(&context, &[pair.copy().route(route)], Order::Unordered).unwrap();
            std::thread::sleep(Duration::from_micros(rng.u64(..2000)));
            transfer.cancel().unwrap();
            let end = transfer.wait(PATIENCE).map_err(|error| error.kind());
            let arrived = pair.check_statuses(&transfer, (tiers, route));
            assert_eq!(end, if arrived == blocks as usize { Ok(()) } else { Err(ErrorKind::Cancelled) });
            pair.dst.scramble();
        });
    }
}

#[test]
fn a_cancel_after_the_end_changes_nothing() {
    let rig = Rig::shared();
    let pair = Pair::new(&rig, [Tier::System; 2], TINY);
    let transfer = submit(&rig, &[pair.copy()], Order::Unordered).unwrap();
    assert_eq!([transfer.wait(PATIENCE), transfer.cancel(), transfer.wait(None)], [Ok(()), Ok(()), Ok(())]);
    assert_eq!((transfer.statuses(0), transfer.reason(0, 0)), (Ok(vec![None; 8]), Ok(None)));
    assert_eq!((rig.counter(Counter::Transfers, None), rig.counter(Counter::Failures, None)), (1, 0));
}

#[test]
fn an_event_descriptor_becomes_readable_at_the_end_with_nobody_polling() {
    let rig = Rig::shared();
    let readable = |descriptor: &std::os::fd::OwnedFd, milliseconds| {
        let mut wanted = libc::pollfd { fd: descriptor.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the kernel writes one local.
        unsafe { libc::poll(&mut wanted, 1, milliseconds) == 1 }
    };
    for (tiers, route) in every_route() {
        let mut pair = Pair::new(&rig, tiers, TINY);
        let transfer = rig.submit(&[pair.copy().route(route)], Order::Unordered, &held()).unwrap();
        let early = transfer.event_fd().unwrap();
        assert!(!readable(&early, 0));
        transfer.ready(0, None).unwrap();
        assert!(readable(&early, 60_000) && readable(&transfer.event_fd().unwrap(), 0));
        pair.check_arrived(route);
    }
}

#[test]
fn threads_may_release_cancel_and_await_one_transfer_at_once() {
    let rig = Rig::shared();
    let ways: Vec<_> =
        every_route().map(|(tiers, route)| (Pair::new(&rig, tiers, [2, 2, 2, 2, 2, 8]), route)).collect();
    let stream = rig.device().map(|_| Lane::new());
    let stream = stream.as_ref().map(Lane::stream);
    let mut rounds = 0;
    for_seeds(401, if is_brief() { 10 } else { scaled(300, 100) }, |rng| {
        let mut copies: Vec<_> = ways.iter().map(|(pair, route)| pair.copy().route(*route)).collect();
        rng.shuffle(&mut copies);
        let copies: Vec<_> = copies.into_iter().zip(0..4).map(|(copy, stage)| copy.stage(stage)).collect();
        let (transfer, cancels) = (&rig.submit(&copies, Order::Unordered, &held()).unwrap(), rng.bool());
        let allowed = |result: kvferry::Result<()>| {
            assert!(
                result.as_ref().err().is_none_or(|error| cancels && error.kind() == ErrorKind::Cancelled),
                "{result:?}"
            );
        };
        std::thread::scope(|scope| {
            for stage in 0..copies.len() as u32 {
                let after = stream.filter(|_| rng.bool());
                scope.spawn(move || {
                    allowed(transfer.ready(stage, after).and_then(|()| transfer.wait_stage(stage, PATIENCE)))
                });
            }
            scope.spawn(|| allowed(stream.map_or(Ok(()), |stream| transfer.wait_stream(stream, PATIENCE))));
            scope.spawn(|| cancels.then(|| transfer.cancel().unwrap()));
            allowed(transfer.wait(PATIENCE));
        });
        rounds += 1;
    });
    rig.drain(PATIENCE).unwrap();
    assert!(rig.counter(Counter::Transfers, None) >= rounds);
}

#[test]
fn threads_share_one_context_and_its_ring() {
    let rig = Rig::shared();
    std::thread::scope(|scope| {
        for (tiers, route) in every_route().chain(every_route().filter(|(_, route)| *route == Route::Ring)) {
            let context = &rig.context;
            scope.spawn(move || {
                let (mut pair, lane) =
                    (Pair::new(context, tiers, [4, 2, 2, 2, 2, 64]), context.device().map(|_| Lane::new()));
                let orders = lane.iter().flat_map(|lane| [Order::On(lane.stream()), Order::After(lane.stream())]);
                for order in orders.chain([Order::Unordered]).cycle().take(scaled(60, 9)) {
                    pair.src.scramble();
                    submit(context, &[pair.copy().route(route)], order).unwrap().wait(PATIENCE).unwrap();
                    pair.check_arrived((route, order));
                }
            });
        }
    });
}

#[test]
fn eight_contexts_share_one_pinned_pool() {
    if std::env::var_os("KVFERRY_SANITIZER").is_some_and(|tool| tool == "racecheck") {
        return skip("racecheck loses track of kernels that several threads launch at once").unwrap_or(());
    }
    let rig = Rig::shared();
    let (host, device) =
        if rig.device().is_some() { (Tier::Pinned, Tier::Device) } else { (Tier::System, Tier::System) };
    // The context that made the pool is gone before the others use it.
    let mut pool = Pool::dense(&context(|_| {}), host, "block / head layer kv token dim", [8, 4, 2, 4, 16, 32]);
    let all = Vec::from_iter(0..8);
    let ranks: Vec<_> = std::thread::scope(|scope| {
        let rank = |rank: u64| {
            let context = context(|_| {});
            let mut pair = Pair::new(&context, [device; 2], TINY);
            let shard = || pool.blocks(&all).heads(2 * rank..2 * rank + 2);
            for _ in 0..scaled(20, 3) {
                pair.src.scramble();
                run(&context, pair.sides().0, shard()).unwrap();
                run(&context, shard(), pair.sides().1).unwrap();
                pair.check_arrived(rank);
            }
            pair.src
        };
        let threads: Vec<_> = (0..8).map(|index| scope.spawn(move || rank(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    for (rank, src) in (0..).zip(&ranks) {
        pool.expect(src, &[Pick::blocks(0..8), Pick::blocks(0..8).only(HEAD, 2 * rank..2 * rank + 2)]);
    }
    pool.check("eight shards");
}
