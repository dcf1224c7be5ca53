//! What the driver is asked to do, and what it must never be asked.

use std::collections::HashMap;

use kvferry::raw::{BatchMode, Pairs};
use kvferry::remote::SharedEvent;
use kvferry::{CacheCopy, DeviceIds, ErrorKind, Order, Pattern, Route, Side, Tier, limits};

use crate::common::driver::{Lane, cu, raw, sim};
use crate::common::oracle::Pick;
use crate::common::pool::{Listed, allocate, run, submit, write};
use crate::common::rig::{MIB, PATIENCE, Rig, context, in_child, invalid, refused, skip};
use crate::support::{Pair, TINY, borrow, every_route, options};

#[test]
fn max_thread_blocks_caps_every_kernel() {
    let Some(rig) = Rig::alone().simulated() else { return };
    let widest = || raw!(simgpu_widest_grid() -> u64);
    let [local, up] =
        [Tier::Device, Tier::Pinned].map(|src| Pair::new(&rig, [src, Tier::Device], [16, 4, 2, 16, 2, 64]));
    let (from, to) = ([up.src.memory.as_ptr().cast_const()], [up.dst.memory.as_ptr()]);
    let pairs = Pairs::new(from.as_ptr(), to.as_ptr(), 1, MIB / 2);
    let grids = [0, 2].map(|cap| {
        let (context, lane, plain) =
            (context(|options| options.max_thread_blocks = cap), Lane::new(), Default::default());
        let copy = |pair: &Pair, route| submit(&context, &[pair.copy().route(route)], Order::Unordered)?.wait(PATIENCE);
        let calls: [&dyn Fn() -> kvferry::Result<()>; 6] = [
            &|| copy(&local, Route::Kernel),
            &|| copy(&up, Route::Kernel),
            &|| copy(&up, Route::Ring),
            &|| context.fill(&local.sides().1, Pattern::Random(1), Order::Unordered, &plain)?.wait(PATIENCE),
            &|| context.checksum(&local.sides().1, Order::Unordered).map(drop),
            // SAFETY: both pools have that many bytes, and outlive the transfer.
            &|| unsafe { context.copy_batch(&pairs, BatchMode::Kernel, lane.stream(), &plain) }?.wait(PATIENCE),
        ];
        widest();
        calls.map(|call| call().map(|()| widest()).unwrap())
    });
    assert!(grids[0].iter().all(|&blocks| blocks > 2) && grids[1] == [2; 6], "{grids:?}");
}

#[test]
fn a_labelled_transfers_work_is_queued_inside_an_nvtx_range() {
    if !sim::present() {
        return skip("it needs the simulated driver").unwrap_or(());
    }
    let output = in_child(&[("NVTX_INJECTION64_PATH", "libcuda.so.1"), ("KVFERRY_SIMGPU_TRACE", "1")], || {
        let rig = Rig::shared();
        for (tiers, route) in every_route() {
            let pair = Pair::warm(&rig, tiers, TINY, route);
            eprintln!("begin {route}");
            let labelled = options(|options| options.label = Some("layer\n7"));
            rig.submit(&[pair.copy().route(route)], Order::Unordered, &labelled).unwrap().wait(PATIENCE).unwrap();
            eprintln!("end");
        }
    });
    let Some(output) = output else { return };
    let trace = String::from_utf8(output.stderr).unwrap();
    let (unlabelled, labelled) = trace.split_once("begin ").unwrap();
    assert!(!unlabelled.contains("] push"));
    for steps in labelled.split("begin ").map(|rest| rest.split_once("end\n").unwrap().0) {
        let (mut depths, mut queued) = (HashMap::<&str, i32>::new(), 0);
        for (thread, step) in steps.lines().filter_map(|line| line.split_once("] ")) {
            let depth = depths.entry(thread).or_default();
            *depth += i32::from(step == r"push layer\n7") - i32::from(step == "pop");
            let moves = step.starts_with("cuMemcpy") || step.starts_with("cuLaunchKernel");
            assert!(*depth >= i32::from(moves), "{step} is outside the range: {steps}");
            queued += usize::from(moves);
        }
        assert!(steps.contains("] push") && depths.values().all(|&depth| depth == 0), "{steps}");
        assert_eq!(queued == 0, steps.starts_with("cpu"), "{steps}");
    }
}

#[test]
fn pinned_ids_may_lie_in_two_registrations() {
    const PIECE: u64 = 1 << 16;
    let Some(rig) = Rig::shared().gpu() else { return };
    let (mut pair, memory) =
        (Pair::new(&rig, [Tier::Device, Tier::System], TINY), allocate(&rig, Tier::System, 2 * PIECE));
    let pinned =
        borrow(&rig, &memory, |options| (options.register, options.register_piece_bytes) = (true, PIECE)).unwrap();
    write(&memory, PIECE - 24, &pair.ids[0].iter().flat_map(|id| id.to_ne_bytes()).collect::<Vec<_>>());
    // SAFETY: the eight ids were just written there, and outlive the transfer.
    let ids = unsafe { DeviceIds::from_i64(pinned.as_ptr().add(PIECE as usize - 24).cast(), 8) };
    run(&rig, Side::blocks(&pair.src.cache, ids), pair.sides().1).unwrap();
    pair.check_arrived("with ids across a seam");
}

#[test]
fn mapped_memory_that_was_never_opened_is_refused() {
    const BYTES: u64 = 2 << 20;
    let Some(rig) = Rig::alone().simulated() else { return };
    // CUmemAllocationProp: pinned, on device 0.
    let (properties, mut base, mut handle) = ([1u32, 0, 1, 0, 0, 0, 0, 0], 0, 0);
    cu!(cuMemAddressReserve(&mut base => *mut u64, BYTES => u64, 0 => u64, 0 => u64, 0 => u64));
    cu!(cuMemCreate(&mut handle => *mut u64, BYTES => u64, properties.as_ptr() => *const u32, 0 => u64));
    cu!(cuMemMap(base => u64, BYTES => u64, 0 => u64, handle => u64, 0 => u64));
    // SAFETY: the memory is never unmapped.
    invalid(unsafe { rig.borrow(base as *mut u8, BYTES, Default::default()) }, &["cuMemSetAccess"]);
}

#[test]
fn a_shared_event_leaves_a_capture_alone() {
    let Some(rig) = Rig::alone().gpu() else { return };
    let (event, lane) = (SharedEvent::new(&rig).unwrap(), Lane::new());
    lane.capture(|| {
        refused(event.record(lane.stream()), ErrorKind::Unsupported, &["captured"]);
        refused(event.wait_stream(lane.stream()), ErrorKind::Unsupported, &["captured"]);
    });
}

#[test]
fn ids_with_more_gaps_than_a_transfer_has_copies_are_refused_on_a_host_route() {
    let Some(rig) = Rig::shared().gpu() else { return };
    let blocks = 2 * limits::MAX_COPIES + 1;
    let pair = Pair::of(&rig, [Tier::System; 2], ["block dim"; 2], [blocks, 1, 1, 1, 1, 1]);
    let pick = Pick { on_device: true, ..Pick::blocks((0..blocks as i64).map(|id| if id % 2 == 0 { id } else { -1 })) };
    let listed = Listed::new(&rig, &pick);
    let copy = CacheCopy::new(listed.side(&pair.src.cache), pair.sides().1);
    invalid(submit(&rig, &[copy], Order::Unordered), &["gaps", "65536"]);
    pair.dst.check("a refusal");
}
