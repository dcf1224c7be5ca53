//! Whichever driver call fails, the caller gets an error or the right bytes, and nothing leaks, hangs or writes late.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use kvferry::{CacheCopy, Context, ErrorKind, Order, Result, Route, Tier, Transfer};

use crate::common::driver::{Lane, cu, current_context, sim};
use crate::common::oracle::Pick;
use crate::common::pool::{Listed, submit};
use crate::common::rig::{PATIENCE, Rig, context, in_child, refused, skip};
use crate::support::{Pair, UNIVERSAL, every_route, held, mebibytes};

const UNKNOWN: i32 = 999;
const ILLEGAL_ADDRESS: i32 = 700;
const EXTENTS: [u64; 6] = [2, 2, 1, 1, 2, 8];

/// Checks that the driver holds no more after `work` than before.
pub fn leaving_nothing(what: impl std::fmt::Debug, work: impl FnOnce()) {
    const KINDS: [&CStr; 8] = [
        c"device_allocations",
        c"host_allocations",
        c"registrations",
        c"events",
        c"streams",
        c"modules",
        c"user_objects",
        c"context_retains",
    ];
    let (before, start) = (KINDS.map(sim::live), Instant::now());
    work();
    // A context's last thread may still be on its way out.
    while let Some((kind, _)) = KINDS.into_iter().zip(before).find(|&(kind, before)| sim::live(kind) > before) {
        assert!(start.elapsed() < Duration::from_secs(30), "{kind:?} leaked: {what:?}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Faults strike the whole process, so these tests have one each.
fn on_own_driver(test: impl FnOnce(&Rig)) {
    if !sim::present() {
        return skip("it needs the simulated driver").unwrap_or(());
    }
    in_child(&[], || {
        let rig = Rig::alone();
        // The tests' own stream is made at its first use, and is no leak.
        Pair::new(&rig, [Tier::Device; 2], EXTENTS);
        test(&rig);
    });
}

/// Fails the first call that a cold `start` and its wait make, then the second, and so on.
fn fail_each_call(rig: &Rig, tiers: [Tier; 2], what: &str, start: impl Fn(&Context, &Pair) -> Result<Transfer>) {
    for nth in 1..200 {
        let mut happened = true;
        leaving_nothing((what, nth), || {
            let (context, mut pair) = (context(|_| {}), Pair::new(rig, tiers, EXTENTS));
            let late = sim::delay(200);
            sim::fail(None, nth, UNKNOWN, false);
            // Pausing keeps the number of polls, each of which makes calls, small.
            let transfer =
                start(&context, &pair).inspect(|_| std::thread::sleep(Duration::from_micros(100 * (nth % 16))));
            let end = transfer.as_ref().map_err(Clone::clone).and_then(|transfer| transfer.wait(PATIENCE));
            happened = sim::recover();
            drop(late);
            let what = format!("{what}, call {nth}: {end:?}");
            assert!(end.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Cuda), "{what}");
            assert_eq!(current_context(), 0, "{what}");
            match &transfer {
                Ok(transfer) => assert_eq!(pair.check_statuses(transfer, &what) == 2, end.is_ok(), "{what}"),
                Err(_) => pair.dst.check(&what),
            }
            pair.dst.scramble();
            cu!(cuCtxSynchronize());
            pair.dst.check(format_args!("written after the end: {what}"));
            context.drain(PATIENCE).unwrap();
            start(&context, &pair).unwrap().wait(PATIENCE).unwrap();
            pair.check_arrived(format_args!("the next transfer: {what}"));
        });
        if !happened || nth > 90 {
            return;
        }
    }
}

#[test]
fn any_call_of_a_transfer_may_fail() {
    on_own_driver(|rig| {
        let lane = Lane::new();
        let (down, up) = ([Tier::Device, Tier::Pinned], [Tier::Pinned, Tier::Device]);
        let (after, on) = (Order::After(lane.stream()), Order::On(lane.stream()));
        for (tiers, route, order) in [
            (down, Route::Plain, Order::Unordered),
            (down, Route::Kernel, on),
            (down, Route::Ring, after),
            (up, Route::Ring, on),
            ([Tier::System, Tier::Device], Route::Staged, after),
            ([Tier::Device, Tier::System], Route::Staged, on),
        ] {
            let what = format!("{tiers:?} by {route}, {order:?}");
            fail_each_call(rig, tiers, &what, |context, pair| submit(context, &[pair.copy().route(route)], order));
        }
    });
}

#[test]
fn any_call_of_a_transfer_with_ids_on_the_gpu_may_fail() {
    on_own_driver(|rig| {
        let pick = Pick { on_device: true, ..Pick::blocks([0, 1]) };
        let listed = Listed::new(rig, &pick);
        for host in [Tier::Pinned, Tier::System] {
            fail_each_call(rig, [Tier::Device, host], &format!("ids on the GPU, to {host}"), |context, pair| {
                submit(context, &[CacheCopy::new(listed.side(&pair.src.cache), pair.sides().1)], Order::Unordered)
            });
        }
    });
}

#[test]
fn any_call_of_starting_and_allocating_may_fail() {
    on_own_driver(|_| {
        let failures = (1..).take_while(|&nth| {
            let mut happened = false;
            leaving_nothing(nth, || {
                sim::fail(None, nth, UNKNOWN, false);
                let made = Context::new(Some(0), &Default::default()).and_then(|context| {
                    let allocate = |tier| context.allocate(tier, 64, &Default::default());
                    Ok((allocate(Tier::Pinned)?, allocate(Tier::Device)?, context))
                });
                happened = sim::recover();
                assert!(
                    made.as_ref().err().is_none_or(|error| error.message().contains("999")),
                    "call {nth}: {made:?}"
                );
            });
            happened
        });
        assert!(failures.count() > 10);
    });
}

#[test]
fn a_ruined_context_ends_every_transfer_and_releases_every_waiter() {
    on_own_driver(|rig| {
        let lane = Lane::new();
        for (tiers, route) in every_route().filter(|(_, route)| *route != Route::Cpu) {
            let pair = Pair::warm(rig, tiers, EXTENTS, route);
            let copy = |at: usize| {
                let copy =
                    CacheCopy::new(pair.src.blocks(&pair.ids[0][at..=at]), pair.dst.blocks(&pair.ids[1][at..=at]));
                copy.route(route).stage(at as u32)
            };
            let transfer = rig.submit(&[copy(0), copy(1)], Order::Unordered, &held()).unwrap();
            std::thread::scope(|scope| {
                let waiter = scope.spawn(|| transfer.wait_stage(1, PATIENCE));
                sim::fail(Some(c"cuEventRecord"), 1, ILLEGAL_ADDRESS, true);
                _ = transfer.ready(0, None);
                refused(waiter.join().unwrap(), ErrorKind::Cuda, &["700"]);
            });
            refused(transfer.wait(PATIENCE), ErrorKind::Cuda, &["2 of 2 positions"]);
            refused(transfer.wait_stream(lane.stream(), PATIENCE), ErrorKind::Cuda, &[]);
            rig.drain(PATIENCE).unwrap();
            assert!(sim::recover());
        }
    });
}

#[test]
fn a_failure_midway_says_which_blocks_arrived() {
    on_own_driver(|rig| {
        for (host, blocks, route) in [(Tier::Pinned, 66, Route::Plain), (Tier::System, 16, Route::Staged)] {
            let mut pair = Pair::of(rig, [Tier::Device, host], [UNIVERSAL; 2], mebibytes(blocks));
            let function = Some(c"cuEventRecord");
            let go = |pair: &Pair| submit(rig, &[pair.copy().route(route)], Order::Unordered).unwrap();
            let before = sim::calls(function);
            go(&pair).wait(PATIENCE).unwrap();
            let last = sim::calls(function) - before;
            pair.dst.scramble();
            sim::fail(function, last, UNKNOWN, false);
            let transfer = go(&pair);
            refused(transfer.wait(PATIENCE), ErrorKind::Cuda, &["positions did not arrive"]);
            assert!(sim::recover());
            let arrived = pair.check_statuses(&transfer, route);
            assert!((1..blocks as usize).contains(&arrived), "{arrived} arrived by {route}");
        }
    });
}
