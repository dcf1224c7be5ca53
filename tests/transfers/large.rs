//! Offsets past 32 bits, and copies large enough to go piece by piece.

use kvferry::{Cache, CacheCopy, Order, Route, Side, Tier};

use crate::common::driver::sim;
use crate::common::oracle::{Pick, Shape, TOKEN};
use crate::common::pool::{Listed, Pool, allocate, assert_same, layout_of, noise, read, submit, write};
use crate::common::rig::{PATIENCE, Rig, tiers};
use crate::support::{Pair, UNIVERSAL, every_route, mebibytes, routes};

#[test]
fn offsets_past_32_bits_are_exact() {
    const BLOCK: u64 = 32 << 10;
    const IDS: [i64; 3] = [65_535, 65_536, 131_072];
    let Some(rig) = Rig::shared().unwatched() else { return };
    let extents = |blocks| [blocks, 2, 2, 16, 2, 128];
    // Only the pages that are touched take memory, except for pinned ones, which are left to a real GPU's machine.
    for &tier in tiers().iter().filter(|&&tier| !sim::present() || tier == Tier::System) {
        let memory = allocate(&rig, tier, 131_200 * BLOCK);
        let shape = Shape::dense("block layer kv token head dim", 2, extents(131_200));
        let huge = Cache::bind(&layout_of(&shape), &[(memory.clone(), 0)]).unwrap();
        for &other in tiers() {
            for &route in routes([tier, other]) {
                let [src, mut back] = [0, 1].map(|_| Pool::dense(&rig, other, UNIVERSAL, extents(3)));
                // An offset that is cut to 31 or 32 bits lands in one of the first two.
                let bystanders = [0, 1, 65_534, 65_537, 131_071, 131_073].map(|id| (id * BLOCK, noise(BLOCK as usize)));
                bystanders.iter().for_each(|(offset, bytes)| write(&memory, *offset, bytes));
                let (small, big) = (|pool| Side::blocks(pool, &[0, 1, 2]), Side::blocks(&huge, &IDS));
                for copy in [CacheCopy::new(small(&src.cache), big.clone()), CacheCopy::new(big, small(&back.cache))] {
                    submit(&rig, &[copy.route(route)], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
                }
                let mut expected = Pool::dense(&rig, Tier::System, "block layer kv token head dim", extents(3));
                expected.expect_blocks(&src, &[0, 1, 2], &[0, 1, 2]);
                for (id, block) in
                    IDS.into_iter().zip(expected.mirror[expected.starts[0] as usize..].chunks(BLOCK as usize))
                {
                    assert_same(
                        &read(&memory, id as u64 * BLOCK, BLOCK),
                        block,
                        format_args!("{tier} block {id}, {route}"),
                    );
                }
                for (offset, bytes) in &bystanders {
                    assert_same(&read(&memory, *offset, BLOCK), bytes, format_args!("{tier} at {offset}, {route}"));
                }
                back.expect_blocks(&src, &[0, 1, 2], &[0, 1, 2]);
                back.check(route);
            }
        }
    }
}

#[test]
fn offloads_and_onboards_run_at_once_through_little_staging() {
    let Some(_rig) = Rig::shared().gpu() else { return };
    let budget = 2 << 20;
    let context = crate::common::rig::context(|options| (options.threads, options.staging_bytes) = (8, budget));
    let ways = [[Tier::System, Tier::Device], [Tier::Device, Tier::System]];
    let mut pairs = ways.map(|tiers| Pair::new(&context, tiers, mebibytes(8)));
    let transfers = pairs.each_ref().map(|pair| submit(&context, &[pair.copy()], Order::Unordered).unwrap());
    transfers.iter().for_each(|transfer| transfer.wait(PATIENCE).unwrap());
    pairs.iter_mut().for_each(|pair| pair.check_arrived("both ways at once"));
    let peak = context.counter(kvferry::Counter::StagingPeakBytes, None);
    assert!((1..=budget).contains(&peak), "staging peaked at {peak}");
}

#[test]
fn a_few_tokens_across_two_huge_blocks_leave_most_tiles_empty() {
    let _rig = Rig::shared();
    let context = crate::common::rig::context(|options| options.staging_bytes = 1 << 20);
    for (tiers, route) in every_route().filter(|(tiers, _)| tiers[0] != tiers[1] || tiers[0] == Tier::System) {
        // Only the ring needs blocks larger than its slots.
        let tokens = if route == Route::Ring { 4352 } else { 512 };
        let [src, mut dst] = tiers.map(|tier| {
            let extents = [2, 1, 2, if tier == Tier::Device { 4 } else { tokens }, 8, 128];
            Pool::dense(&context, tier, "block token kv head dim", extents)
        });
        let picks = [&src, &dst].map(|pool| {
            let edge = pool.shape.extent(TOKEN);
            Pick::blocks([1, 0]).only(TOKEN, edge - 2..edge + 1)
        });
        let [from, to] = picks.each_ref().map(|pick| Listed::new(&context, pick));
        let copy = CacheCopy::new(from.side(&src.cache), to.side(&dst.cache)).route(route);
        submit(&context, &[copy], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
        dst.expect(&src, &picks);
        dst.check(route);
    }
}

#[test]
fn long_runs_go_piece_by_piece() {
    let Some(rig) = Rig::shared().gpu() else { return };
    let (up, down) = ([Tier::Pinned, Tier::Device], [Tier::Device, Tier::Pinned]);
    for (tiers, route) in [(up, Route::Plain), (up, Route::Ring), (down, Route::Kernel)] {
        let mut pair = Pair::of(&rig, tiers, [UNIVERSAL; 2], mebibytes(34));
        submit(&rig, &[pair.copy().route(route)], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
        pair.check_arrived(tiers);
    }
}
