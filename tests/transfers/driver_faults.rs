//! What a transfer reports when the driver fails. `tests/failures` fails every call in turn.

use kvferry::{CacheCopy, ErrorKind, Order, Route, Tier};

use crate::common::driver::{Lane, sim};
use crate::common::pool::submit;
use crate::common::rig::{PATIENCE, Rig, in_child, refused, skip};
use crate::support::{Pair, UNIVERSAL, every_route, held, mebibytes};

const UNKNOWN: i32 = 999;
const ILLEGAL_ADDRESS: i32 = 700;
const EXTENTS: [u64; 6] = [2, 2, 1, 1, 2, 8];

/// Faults strike the whole process, so these tests have one each.
fn on_own_driver(test: impl FnOnce(&Rig)) {
    if !sim::present() {
        return skip("it needs the simulated driver").unwrap_or(());
    }
    in_child(&[], || test(&Rig::alone()));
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
                refused(waiter.join().unwrap(), ErrorKind::Cuda, &["700", "until the process restarts"]);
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
