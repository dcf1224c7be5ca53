//! Transfers captured into CUDA graphs.

use kvferry::{CacheCopy, Counter, ErrorKind, Order, Route, Side, Tier};

use crate::common::driver::Lane;
use crate::common::oracle::Pick;
use crate::common::pool::{Listed, run, submit};
use crate::common::rig::{PATIENCE, Rig, context, eventually, is_brief, refused};
use crate::support::{Pair, Releases, TINY, every_route, held, lend};

const DOWN: [Tier; 2] = [Tier::Device, Tier::Pinned];

#[test]
fn each_replay_moves_the_bytes_that_are_there_then() {
    let Some(rig) = Rig::alone().gpu() else { return };
    let lane = Lane::new();
    let direct = every_route().filter(|(_, route)| matches!(route, Route::Plain | Route::Kernel));
    // More ids than one launch carries, by the planner's route.
    let cases = direct.map(|(tiers, route)| (tiers, Some(route), [2, 2, 2, 4, 2, 32])).chain([(
        DOWN,
        None,
        [9000, 1, 1, 1, 2, 4],
    )]);
    // Destroying a graph frees memory on another thread, and under compute-sanitizer that would fall in the next capture.
    let mut graphs = Vec::new();
    for (tiers, route, extents) in cases {
        // The context is new, so the capture also holds its first use of every kernel and table.
        let context = context(|_| {});
        let [mut pair, mut other] = [0, 1].map(|_| Pair::new(&context, tiers, extents));
        other.ids[1].reverse();
        if is_brief() {
            // The sanitizer makes calls of its own when it first sees a kernel, which a capture may not allow.
            submit(&context, &[other.copy()], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
        }
        let graph = lane.capture(|| {
            let copy = route.into_iter().fold(pair.copy(), CacheCopy::route);
            let transfer = submit(&context, &[copy], Order::On(lane.stream())).unwrap();
            for refusal in
                [transfer.poll().map(drop), transfer.wait(None), transfer.cancel(), transfer.statuses(0).map(drop)]
            {
                refused(refusal, ErrorKind::Unsupported, &["graph"]);
            }
        });
        context.drain(PATIENCE).unwrap();
        pair.dst.check("a capture alone");
        for replay in 0..3 {
            pair.src.scramble();
            submit(&context, &[other.copy()], Order::On(lane.stream())).unwrap().wait(PATIENCE).unwrap();
            submit(&rig, &[other.copy()], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
            graph.replay(&lane);
            pair.check_arrived((route, replay));
        }
        other.check_arrived("between replays");
        graphs.push(graph);
    }
}

#[test]
fn each_replay_reads_the_ids_that_are_there_then() {
    let Some(rig) = Rig::alone().gpu() else { return };
    let (mut pair, lane) = (Pair::new(&rig, DOWN, TINY), Lane::new());
    let pick = Pick { on_device: true, narrow: true, ..Pick::blocks([0, 0, 0]) };
    let listed = Listed::new(&rig, &pick);
    let graph = lane.capture(|| {
        let copy = CacheCopy::new(pair.src.blocks(&[1, 2, 3]), listed.side(&pair.dst.cache));
        drop(submit(&rig, &[copy], Order::On(lane.stream())).unwrap());
    });
    for (ids, errors) in [([7, 0, 3], 0), ([-1, 5, -1], 0), ([8, 1, 2], 1), ([4, 6, -1], 1)] {
        listed.upload(&ids);
        pair.src.scramble();
        graph.replay(&lane);
        pair.dst.expect_blocks(&pair.src, &[1, 2, 3], &ids);
        pair.dst.check(format_args!("{ids:?}"));
        assert_eq!(rig.counter(Counter::ReplayIdErrors, None), errors);
    }
}

#[test]
fn a_graph_holds_its_caches_and_outlives_its_context() {
    let Some(rig) = Rig::alone().gpu() else { return };
    let (mut pair, lane, releases) = (Pair::new(&rig, DOWN, TINY), Lane::new(), Releases::default());
    let graph = {
        let context = context(|_| {});
        let [src, dst] = [&pair.src, &pair.dst].map(|pool| lend(&context, pool, releases.callback()));
        let copy = CacheCopy::new(Side::blocks(&src, &pair.ids[0]), Side::blocks(&dst, &pair.ids[1]));
        lane.capture(|| drop(submit(&context, &[copy], Order::On(lane.stream())).unwrap()))
    };
    graph.replay(&lane);
    pair.check_arrived("after the context was freed");
    assert_eq!(releases.count(), 0);
    drop(graph);
    eventually("both caches are released", || releases.count() == 2);
}

#[test]
fn what_cannot_be_captured_is_refused_without_spoiling_the_capture() {
    let Some(rig) = Rig::alone().gpu() else { return };
    let [mut pair, mut outside, spare] = [0, 1, 2].map(|_| Pair::new(&rig, DOWN, TINY));
    let (pageable, lane) = (Pair::new(&rig, [Tier::Device, Tier::System], TINY), Lane::new());
    let (stream, waiting) = (lane.stream(), rig.submit(&[outside.copy()], Order::Unordered, &held()).unwrap());
    let graph = lane.capture(|| {
        let no = |result: kvferry::Result<()>| refused(result, ErrorKind::Unsupported, &["graph"]);
        no(submit(&rig, &[spare.copy(), pageable.copy()], Order::On(stream)).map(drop));
        no(submit(&rig, &[spare.copy().route(Route::Ring)], Order::On(stream)).map(drop));
        no(submit(&rig, &[spare.copy()], Order::After(stream)).map(drop));
        no(waiting.ready(0, Some(stream)));
        no(waiting.wait_stage_stream(0, stream, PATIENCE));
        no(waiting.wait_stream(stream, PATIENCE));
        // Work that is no part of the graph goes on meanwhile, allocations and all.
        waiting.ready(0, None).unwrap();
        waiting.wait(PATIENCE).unwrap();
        run(&rig, pageable.src.blocks(&[0]), pageable.dst.blocks(&[0])).unwrap();
        drop(submit(&rig, &[pair.copy()], Order::On(stream)).unwrap());
    });
    graph.replay(&lane);
    pair.check_arrived("the captured copy");
    outside.check_arrived("beside the capture");
    spare.dst.check("refused copies");
}
