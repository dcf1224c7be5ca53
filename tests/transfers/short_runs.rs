//! Pools whose runs in host memory are short, which a copy engine takes by rows.

use kvferry::{Cache, CacheCopy, ErrorKind, Order, Route, Side, Tier};

use crate::common::cases::for_seeds;
use crate::common::driver::sim;
use crate::common::oracle::Extents;
use crate::common::pool::{Pool, submit};
use crate::common::rig::{PATIENCE, Rig, refused, scaled};
use crate::support::{ENGINE, borrow};

const LAYER_FIRST: &str = "kv layer block token head dim";
/// One-token blocks of 320 KiB, in runs of 2 KiB.
const EXTENTS: Extents = [144, 80, 2, 1, 8, 128];

/// Shuffled ids of most of the blocks.
fn most_blocks(rng: &mut fastrand::Rng) -> Vec<i64> {
    let mut ids: Vec<_> = (0..EXTENTS[0] as i64).collect();
    rng.shuffle(&mut ids);
    ids.split_off(24)
}

#[test]
fn shuffled_one_token_blocks_take_the_ring_both_ways_and_across_registrations() {
    let Some(rig) = Rig::shared().gpu() else { return };
    let mut engine = Pool::dense(&rig, Tier::Device, ENGINE, EXTENTS);
    let mut host = Pool::dense(&rig, Tier::System, LAYER_FIRST, EXTENTS);
    for_seeds(1300, scaled(2, 1), |rng| {
        let piece_bytes = [0, (3 << 20) + 4096][rng.usize(..2)];
        let pinned =
            borrow(&rig, &host.memory, |it| (it.register, it.register_piece_bytes) = (true, piece_bytes)).unwrap();
        let pool = Cache::bind(host.cache.layout(), &[(pinned, host.starts[0])]).unwrap();
        for is_load in [true, false] {
            let (from, to) = (most_blocks(rng), most_blocks(rng));
            let [src, dst] = if is_load { [&pool, &engine.cache] } else { [&engine.cache, &pool] };
            let copy = CacheCopy::new(Side::blocks(src, &from), Side::blocks(dst, &to));
            assert_eq!(rig.explain(&copy, Order::Unordered).unwrap().route, Route::Ring);
            submit(&rig, &[copy], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
            let (src, dst) = if is_load { (&host, &mut engine) } else { (&engine, &mut host) };
            dst.expect_blocks(src, &from, &to);
            dst.check(format_args!("load: {is_load}, pieces of {piece_bytes}"));
        }
    });
}

#[test]
fn a_failure_among_sorted_ids_shows_at_the_callers_positions() {
    let Some(rig) = Rig::alone().simulated() else { return };
    let (src, mut dst) =
        (Pool::dense(&rig, Tier::Pinned, LAYER_FIRST, EXTENTS), Pool::dense(&rig, Tier::Device, ENGINE, EXTENTS));
    let mut rng = fastrand::Rng::with_seed(1);
    let (from, to) = (most_blocks(&mut rng), most_blocks(&mut rng));
    // The first piece has two tiles, and so two launches.
    sim::fail(Some(c"cuLaunchKernel"), 3, 2, false);
    let transfer = submit(&rig, &[CacheCopy::new(src.blocks(&from), dst.blocks(&to))], Order::Unordered).unwrap();
    refused(transfer.wait(PATIENCE), ErrorKind::OutOfMemory, &[]);
    assert!(sim::recover());
    let statuses = transfer.statuses(0).unwrap();
    assert!(statuses.contains(&None));
    let is_lost = |position: &usize| statuses[*position].is_some();
    let [lost_from, lost_to] =
        [&from, &to].map(|ids| (0..ids.len()).filter(is_lost).map(|at| ids[at]).collect::<Vec<_>>());
    let again = CacheCopy::new(src.blocks(&lost_from), dst.blocks(&lost_to));
    submit(&rig, &[again], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
    dst.expect_blocks(&src, &from, &to);
    dst.check("what arrived, and the rest again");
}
