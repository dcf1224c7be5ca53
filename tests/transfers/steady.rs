//! A warm context allocates nothing from the driver, and a long run leaks nothing.

use std::collections::VecDeque;

use kvferry::{Cache, CacheCopy, Order, Route, Side, Tier};

use crate::common::cases::one_of;
use crate::common::driver::{Lane, cu, has_gpu, sim};
use crate::common::oracle::{Pick, Shape};
use crate::common::pool::{Listed, allocate, layout_of, run, submit};
use crate::common::rig::{PATIENCE, Rig, in_child, process_status, scaled, tiers};
use crate::heap;
use crate::support::{Pair, borrow, every_route, needs_host_threads, options};

#[test]
fn a_warm_submit_neither_allocates_from_the_driver_nor_waits_for_it() {
    let Some(rig) = Rig::alone().simulated() else { return };
    let slow = [
        c"cuMemAlloc",
        c"cuMemAllocAsync",
        c"cuMemHostAlloc",
        c"cuMemHostRegister",
        c"cuMemFree",
        c"cuMemHostUnregister",
        c"cuEventCreate",
        c"cuStreamCreateWithPriority",
        c"cuModuleLoadData",
        c"cuStreamSynchronize",
        c"cuEventSynchronize",
    ];
    let (lane, pick) = (Lane::new(), Pick { on_device: true, ..Pick::blocks([0, 1]) });
    let listed = Listed::new(&rig, &pick);
    for (tiers, route) in every_route().filter(|(_, route)| !needs_host_threads(*route)) {
        let pair = Pair::new(&rig, tiers, [2, 2, 2, 2, 2, 8]);
        let mut copies = vec![pair.copy().route(route)];
        copies.extend((route == Route::Kernel).then(|| CacheCopy::new(listed.side(&pair.src.cache), pair.sides().1)));
        let round = || {
            for order in [Order::Unordered, Order::On(lane.stream()), Order::After(lane.stream())] {
                copies.chunks(1).for_each(|copy| submit(&rig, copy, order).unwrap().wait(PATIENCE).unwrap());
            }
            slow.map(|function| (function, sim::calls(Some(function))))
        };
        // The pool of events may grow by one while the monitor still holds a transfer that has just ended.
        let counts: Vec<_> = (0..8).map(|_| round()).collect();
        assert!(counts[1..].windows(3).any(|three| three[0] == three[2]), "{tiers:?} by {route}: {counts:?}");
    }
}

#[test]
fn the_cost_of_a_submit_does_not_grow_with_the_pool() {
    in_child(&[], || {
        let rig = Rig::shared();
        let cost = |blocks| {
            let layout = layout_of(&Shape::dense("block layer / dim", 2, [blocks, 2, 1, 1, 1, 8]));
            let tier = *tiers().last().unwrap();
            let [src, dst] = [0, 1].map(|_| Cache::allocate(&rig, &layout, tier, &Default::default()).unwrap());
            let copy = || run(&rig, Side::blocks(&src, &[3, 1]), Side::blocks(&dst, &[0, 2])).unwrap();
            (0..4).map(|_| heap::allocated_by(copy)).min().unwrap()
        };
        let (small, large) = (cost(4), cost(20_000));
        assert!(large <= small + 256, "a submit allocated {small} bytes for 4 blocks, and {large} for 20,000");
    });
}

#[test]
fn the_cost_of_binding_does_not_grow_with_registrations() {
    in_child(&[], || {
        let Some(rig) = Rig::shared().gpu() else { return };
        let (memory, count) = (allocate(&rig, Tier::System, 4 << 20), 4096);
        let layout = layout_of(&Shape::dense("block / dim", 1, [count, 1, 1, 1, 1, 1000]));
        let cost = |piece| {
            let pinned =
                borrow(&rig, &memory, |options| (options.register, options.register_piece_bytes) = (true, piece))
                    .unwrap();
            let buffers: Vec<_> = (0..count).map(|index| (pinned.clone(), 1000 * index)).collect();
            heap::allocated_by(|| drop(Cache::bind(&layout, &buffers).unwrap()))
        };
        let (whole, pieces) = (cost(0), cost(64 << 10));
        assert!(pieces < 2 * whole, "binding allocated {whole} bytes over one registration, and {pieces} over 64");
    });
}

/// Heap bytes, resident KiB, descriptors, bytes of GPU memory, and the simulated driver's events and streams.
fn resources() -> [i64; 6] {
    let (mut free, mut total) = (0, 0);
    if has_gpu() && !sim::present() {
        cu!(cuMemGetInfo_v2(&mut free => *mut usize, &mut total => *mut usize));
    }
    let live = |kind| if sim::present() { sim::live(kind) } else { 0 };
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count() as i64;
    let device_bytes = (total - free) as i64 + live(c"device_bytes");
    [
        heap::live_bytes() as i64,
        process_status("VmRSS") as i64,
        descriptors,
        device_bytes,
        live(c"events"),
        live(c"streams"),
    ]
}

#[test]
fn a_hundred_thousand_mixed_transfers_leave_everything_flat() {
    // No other test may use the GPU's memory meanwhile.
    let rig = Rig::alone();
    in_child(&[], || {
        let mut ways: Vec<_> =
            every_route().map(|(tiers, route)| (Pair::new(&rig, tiers, [4, 1, 1, 1, 2, 16]), route)).collect();
        let (lane, mut rng) = (has_gpu().then(Lane::new), fastrand::Rng::with_seed(1));
        let streams = lane.iter().map(Lane::stream);
        let orders: Vec<_> =
            streams.flat_map(|stream| [Order::After(stream), Order::On(stream)]).chain([Order::Unordered]).collect();
        let pick = Pick { on_device: has_gpu(), ..Pick::blocks(0..4) };
        let listed = Listed::new(&rig, &pick);
        let mut churn = |count| {
            let mut flying = VecDeque::new();
            for (pair, route) in ways.iter().cycle().take(count) {
                let (order, kind) = (one_of(&mut rng, &orders), rng.u32(..10));
                let copy = match kind {
                    0 => CacheCopy::new(listed.side(&pair.src.cache), pair.sides().1),
                    _ => pair.copy().route(*route),
                };
                let held = kind > 7 && !matches!(order, Order::On(_));
                let chosen = options(|options| {
                    (options.held, options.priority, options.label) = (held, rng.i32(-1..2), Some("churn"))
                });
                let transfer = rig.submit(&[copy], order, &chosen).unwrap();
                match kind {
                    1 => drop(transfer.event_fd().unwrap()),
                    2 | 8 => transfer.cancel().unwrap(),
                    9 if held => transfer.ready(0, lane.as_ref().map(Lane::stream)).unwrap(),
                    _ => {}
                }
                flying.extend((kind != 3).then_some(transfer));
                if flying.len() > 8 {
                    let end = flying.pop_front().unwrap().wait(PATIENCE);
                    assert!(
                        end.as_ref().err().is_none_or(|error| error.kind() == kvferry::ErrorKind::Cancelled),
                        "{end:?}"
                    );
                }
            }
            rig.drain(PATIENCE).unwrap();
            drop(flying);
            resources()
        };
        // Pools grow by steps, to the most that was ever in flight, whereas a leak shows in every stretch.
        let stretch = scaled(20_000, 800);
        let levels: Vec<_> = (0..6).map(|index| churn(if index == 0 { stretch / 4 } else { stretch })).collect();
        for (index, slack) in [stretch as i64 / 2, 512, 0, 0, 8, 0].into_iter().enumerate() {
            let flat = levels.windows(2).filter(|two| two[1][index] - two[0][index] <= slack).count();
            assert!(flat >= 2, "figure {index} keeps growing: {levels:?}");
        }
        ways.iter_mut().for_each(|(pair, route)| pair.check_arrived(*route));
    });
}
