//! Copies in which one axis is contiguous on the source and another on the destination, which kernels move in tiles.

use fastrand::Rng;
use kvferry::{CacheCopy, Context, Order, Route, Tier};

use crate::common::cases::{Case, for_seeds, one_in, one_of};
use crate::common::oracle::{BLOCK, Extents, HEAD, Pick, Shape, TOKEN};
use crate::common::pool::{Listed, Pool, statuses_of, submit};
use crate::common::rig::{PATIENCE, Rig, context, scaled};

const ROWS: &str = "block head layer token dim";
const PAGED_V: &str = "layer / block head dim token";
const PAGED_K: &str = "layer / block head dim token dim";

/// The pairs of tiers that a kernel serves and a planner gives it.
const TIERS: [[Tier; 2]; 3] = [[Tier::Device; 2], [Tier::Device, Tier::Pinned], [Tier::Pinned, Tier::Device]];

/// Runs one copy by `route`, and compares its statuses and all of the destination's memory with the oracle's.
#[track_caller]
fn check(context: &Context, src: &Pool, dst: &mut Pool, picks: &[Pick; 2], route: Route) {
    let [from, to] = picks.each_ref().map(|pick| Listed::new(context, pick));
    let copy = CacheCopy::new(from.side(&src.cache), to.side(&dst.cache)).route(route);
    let transfer = submit(context, &[copy], Order::Unordered).unwrap();
    let (end, failed) = (transfer.wait(PATIENCE), dst.expect(src, picks));
    assert_eq!(end.is_err(), failed.contains(&true), "{end:?}");
    assert_eq!(transfer.statuses(0).unwrap(), statuses_of(&failed));
    dst.check(format_args!("by {route} from {:?}", src.cache));
}

/// Every block, into the blocks in reverse.
fn reversal(extents: Extents) -> [Pick; 2] {
    let blocks = 0..extents[BLOCK] as i64;
    [Pick::blocks(blocks.clone()), Pick::blocks(blocks.rev())]
}

/// Extents around the edges of a tile, some padding, and a range of tokens or heads.
fn draw_case(rng: &mut Rng) -> Case {
    const PAIRS: [[&str; 2]; 5] = [
        [ROWS, PAGED_V],
        ["layer / block token head dim", PAGED_V],
        ["block layer token dim head", PAGED_V],
        ["block layer token dim head", ROWS],
        // With a short dim, the unit that is transposed is a whole row.
        ["block layer token head dim", ROWS],
    ];
    let (mut axes, element) = (one_of(rng, &PAIRS), one_of(rng, &[1, 2, 4, 8]));
    let short_rows = axes.iter().all(|axes| axes.ends_with("dim"));
    let tokens = one_of(rng, &[2, 3, 4, 8, 16, 16, 17, 32, 48, 70, 130]);
    let (heads, dim) = match short_rows {
        true => (one_of(rng, &[2, 5, 8, 36]), one_of(rng, &[1, 2, 4, 8, 16])),
        false => (rng.u64(1..4), one_of(rng, &[2, 5, 16, 33, 64, 80, 128, 150])),
    };
    let extents = [rng.u64(1..5), rng.u64(1..3), 1, tokens, heads, dim];
    rng.shuffle(&mut axes);
    let mut shapes = axes.map(|axes| Shape::dense(axes, element, extents));
    for shape in &mut shapes {
        if one_in(rng, 3) {
            pad(shape, one_of(rng, &[1, 2, 4, 8, 16]));
        }
    }
    let mut picks = reversal(extents);
    if one_in(rng, 3) {
        let all = extents[BLOCK] * tokens;
        let count = rng.u64(1..=all);
        picks = picks.map(|pick| {
            let start = if rng.bool() { all - count } else { 0 };
            pick.only(TOKEN, start..start + count)
        });
    }
    if heads > 1 && one_in(rng, 4) {
        let [src, dst] = picks;
        picks = [src.only(HEAD, 1..heads), dst.only(HEAD, 0..heads - 1)];
    }
    picks.iter_mut().for_each(|pick| pick.narrow = rng.bool());
    Case { shapes, copies: vec![picks] }
}

/// Puts `gap` bytes after each line of the innermost axis.
fn pad(shape: &mut Shape, gap: u64) {
    let (innermost, outer) = shape.parts[shape.choosers..].split_last_mut().unwrap();
    let mut stride = innermost.extent * innermost.stride + gap;
    for part in outer.iter_mut().rev() {
        part.stride = stride;
        stride *= part.extent;
    }
}

fn check_random(context: &Context, rng: &mut Rng, case: &Case, tiers: [Tier; 2], route: Route) {
    let [src, mut dst] = [0, 1].map(|side| match rng.bool() {
        true => Pool::aligned(context, tiers[side], case.shapes[side].clone()),
        false => Pool::scattered(context, tiers[side], case.shapes[side].clone(), rng),
    });
    check(context, &src, &mut dst, &case.copies[0], route);
}

#[test]
fn paged_keys_and_values_match_the_oracle() {
    let Some(rig) = Rig::shared().gpu() else { return };
    let extents = [3, 2, 1, 16, 2, 128];
    for axes in [[ROWS, PAGED_V], [PAGED_V, ROWS], [ROWS, PAGED_K], [PAGED_K, ROWS], [PAGED_K, PAGED_V]] {
        for element in [1, 2, 4, 8] {
            for tiers in TIERS {
                let pool = |side: usize| Pool::aligned(&rig, tiers[side], Shape::dense(axes[side], element, extents));
                check(&rig, &pool(0), &mut pool(1), &reversal(extents), Route::Kernel);
            }
        }
    }
}

#[test]
fn ragged_tiles_at_any_alignment_match_the_oracle() {
    let Some(rig) = Rig::shared().gpu() else { return };
    for_seeds(700, scaled(1000, 200), |rng| {
        let (case, tiers) = (draw_case(rng), one_of(rng, &TIERS));
        let route = if tiers[0] != tiers[1] && one_in(rng, 4) { Route::Ring } else { Route::Kernel };
        check_random(&rig, rng, &case, tiers, route);
    });
}

#[test]
fn tiles_skip_padding_and_report_bad_ids() {
    let Some(rig) = Rig::shared().gpu() else { return };
    for_seeds(701, scaled(400, 80), |rng| {
        let (mut case, tiers) = (draw_case(rng), one_of(rng, &TIERS));
        case.put_ids_on_device(rng);
        check_random(&rig, rng, &case, tiers, Route::Kernel);
    });
}

#[test]
fn one_thread_block_moves_more_ids_than_a_launch_carries() {
    let Some(_rig) = Rig::shared().gpu() else { return };
    let tight = context(|options| options.max_thread_blocks = 1);
    let extents = [3000, 1, 1, 8, 1, 24];
    for tiers in TIERS {
        let src = Pool::dense(&tight, tiers[0], ROWS, extents);
        check(&tight, &src, &mut Pool::dense(&tight, tiers[1], PAGED_V, extents), &reversal(extents), Route::Kernel);
    }
}
