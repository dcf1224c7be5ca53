//! The layouts that servers really use, and the faults that people have hit with them.

use kvferry::{CacheCopy, Dtype, Geometry, Layout, Order, Tier};

use crate::common::driver::sim;
use crate::common::oracle::{DIM, Extents, HEAD, KV, LAYER, Pick, Shape, TOKEN};
use crate::common::pool::{Listed, Pool, allocate, copy_and_check, layout_of, run, submit, write};
use crate::common::rig::{PATIENCE, Rig, invalid, is_brief, tier_pairs, tiers};
use crate::support::{ENGINE, UNIVERSAL, borrow, every_route};

const IN_USE: [&str; 27] = [
    "block layer kv / token head dim",
    "block layer kv / head token dim",
    "block layer kv token head dim",
    "block head layer kv token dim",
    "block / head layer kv token dim",
    "layer / kv block token head dim",
    "layer / kv block head token dim",
    "layer / block kv token head dim",
    "layer / block kv head token dim",
    "layer block token head kv dim",
    "layer block head token kv dim",
    "layer head block token kv dim",
    "block layer head token kv dim",
    "block layer token head kv dim",
    "block head layer token kv dim",
    "layer / block token dim",
    "kv layer / block head dim",
    "kv layer block head dim",
    "kv block layer head dim",
    "kv block layer token head dim",
    "kv block head token layer dim",
    "block layer kv head token dim",
    "block / kv layer token head dim",
    "layer kv / block head token dim",
    "layer / block head dim token dim",
    "layer / block head dim token",
    "block token layer kv head dim",
];
const TOKENS: u64 = 24;

/// A cache for twice `TOKENS` tokens, with extent 1 on the axes that `axes` leaves out.
fn extents_for(axes: &str, per_block: u64) -> Extents {
    let extent = |name, extent| if axes.contains(name) { extent } else { 1 };
    let per_block = extent("token", per_block);
    [2 * TOKENS / per_block, 3, extent("kv", 2), per_block, extent("head", 2), 16]
}

fn geometry_of([blocks, layers, kv, tokens, heads, dim]: Extents) -> Geometry {
    Geometry { blocks, layers, kv, tokens, heads, dim }
}

#[test]
fn each_axis_string_parses_to_the_oracles_strides() {
    for axes in IN_USE {
        let extents = extents_for(axes, 4);
        let parsed = Layout::parse(axes, Dtype::BF16, geometry_of(extents)).unwrap();
        assert_eq!(parsed, layout_of(&Shape::dense(axes, 2, extents)), "{axes}");
    }
}

#[test]
fn every_layout_converts_to_and_from_every_other() {
    let rig = Rig::shared();
    let pairs: Vec<_> = tier_pairs().collect();
    let pools = |sizes: [u64; 2]| -> Vec<Vec<Pool>> {
        let of =
            |tier, (index, axes): (usize, &&str)| Pool::dense(&rig, tier, axes, extents_for(axes, sizes[index % 2]));
        tiers().iter().map(|&tier| IN_USE.iter().enumerate().map(|each| of(tier, each)).collect()).collect()
    };
    let (sources, mut destinations) = (pools([4, 12]), pools([4, 8]));
    let tier_index = |tier| tiers().iter().position(|&each| each == tier).unwrap();
    for index in (0..IN_USE.len().pow(2)).step_by(if is_brief() { 7 } else { 1 }) {
        let (from, to) = (index / IN_USE.len(), index % IN_USE.len());
        // A real GPU runs each pair of layouts on every pair of tiers. The simulated one takes them in turn.
        let turn = (from + to) % pairs.len();
        for tiers in if sim::present() || is_brief() { &pairs[turn..=turn] } else { &pairs[..] } {
            let (src, dst) = (&sources[tier_index(tiers[0])][from], &mut destinations[tier_index(tiers[1])][to]);
            let pick = |own: &Shape, other: &Shape, first: i64| {
                let mut pick = Pick::blocks((0..(TOKENS / own.extent(TOKEN)) as i64).rev().map(|id| 2 * id + first));
                for axis in [KV, HEAD].into_iter().filter(|&axis| own.extent(axis) > other.extent(axis)) {
                    pick = pick.only(axis, 1..2);
                }
                pick
            };
            let picks = [pick(&src.shape, &dst.shape, 0), pick(&dst.shape, &src.shape, 1)];
            copy_and_check(&rig, src, dst, picks);
        }
    }
}

#[test]
fn odd_rows_and_head_sizes_move_whole() {
    let rig = Rig::shared();
    for tiers in tier_pairs() {
        let rows = [132, 260, 352, 584, 656].map(|dim| (1, dim));
        for (element, dim) in rows.into_iter().chain([64, 80, 96, 128, 192, 256, 576].map(|dim| (2, dim))) {
            let shape = |axes| Shape::dense(axes, element, [3, 2, 2, 3, 3, dim]);
            let src = Pool::aligned(&rig, tiers[0], shape(ENGINE));
            let mut dst = Pool::aligned(&rig, tiers[1], shape(UNIVERSAL));
            copy_and_check(&rig, &src, &mut dst, [Pick::blocks([2, 0]), Pick::blocks([1, 2])]);
        }
    }
}

#[test]
fn interleaved_and_split_kv_of_equal_size_are_told_apart() {
    let rig = Rig::shared();
    for tiers in tier_pairs() {
        let extents = [2, 1, 2, 16, 2, 128];
        let mut src = Pool::dense(&rig, tiers[0], "block token head kv dim", extents);
        let dst = Pool::dense(&rig, tiers[1], "block token kv head dim", extents);
        let (start, count) = (src.starts[0] as usize, 2 * 2 * 16 * 2 * 128);
        src.mirror.splice(start..start + 2 * count, (0..count as u16).flat_map(u16::to_le_bytes));
        write(&src.memory, 0, &src.mirror);
        run(&rig, src.blocks(&[0, 1]), dst.blocks(&[0, 1])).unwrap();
        for (index, found) in dst.contents()[start..start + 2 * count].chunks(2).enumerate() {
            let (token, kv, head, dim) = (index / 512, index / 256 % 2, index / 128 % 2, index % 128);
            assert_eq!(found, ((token * 512 + head * 256 + kv * 128 + dim) as u16).to_le_bytes(), "{tiers:?}");
        }
    }
}

/// Runs copies between several pools as one transfer. Each names its source and its destination by index.
fn run_group(rig: &Rig, sources: &[Pool], destinations: &mut [Pool], copies: &[(usize, usize, [Pick; 2])]) {
    let lists: Vec<_> =
        copies.iter().map(|(_, _, picks)| picks.each_ref().map(|pick| Listed::new(rig, pick))).collect();
    let sides = copies.iter().zip(&lists).map(|(&(src, dst, _), [from, to])| {
        CacheCopy::new(from.side(&sources[src].cache), to.side(&destinations[dst].cache))
    });
    submit(rig, &sides.collect::<Vec<_>>(), Order::Unordered).unwrap().wait(PATIENCE).unwrap();
    for (src, dst, picks) in copies {
        destinations[*dst].expect(&sources[*src], picks);
    }
    destinations.iter().for_each(|pool| pool.check("a group of copies"));
}

#[test]
fn two_heads_go_to_four_ranks_and_back() {
    let rig = Rig::shared();
    for [near, far] in tier_pairs() {
        let whole = [Pool::dense(&rig, near, ENGINE, [2, 3, 2, 4, 2, 16])];
        let mut ranks: Vec<_> = (0..4).map(|_| Pool::dense(&rig, far, UNIVERSAL, [2, 3, 2, 4, 1, 16])).collect();
        let all = || Pick::blocks([0, 1]);
        let head = |rank: usize| all().only(HEAD, rank as u64 / 2..rank as u64 / 2 + 1);
        run_group(&rig, &whole, &mut ranks, &[0, 1, 2, 3].map(|rank| (0, rank, [head(rank), all()])));
        let mut back = [Pool::dense(&rig, near, ENGINE, [2, 3, 2, 4, 2, 16])];
        run_group(&rig, &ranks, &mut back, &[1, 2].map(|rank| (rank, 0, [all(), head(rank)])));
        for &start in &back[0].starts {
            let payload = start as usize..(start + back[0].shape.span()) as usize;
            assert!(back[0].mirror[payload.clone()] == whole[0].mirror[payload], "poison is left");
        }
    }
}

#[test]
fn a_source_with_stride_zero_replicates_its_head() {
    let rig = Rig::shared();
    for tiers in tier_pairs() {
        let mut shape = Shape::dense("block layer kv token head dim", 2, [2, 2, 2, 4, 1, 16]);
        (shape.parts[HEAD].extent, shape.parts[HEAD].stride) = (3, 0);
        let src = Pool::aligned(&rig, tiers[0], shape);
        let mut dst = Pool::dense(&rig, tiers[1], UNIVERSAL, [2, 2, 2, 4, 3, 16]);
        copy_and_check(&rig, &src, &mut dst, [Pick::blocks([0, 1]), Pick::blocks([1, 0])]);
    }
}

#[test]
fn paged_keys_values_and_a_scale_plane_travel_in_one_transfer() {
    let rig = Rig::shared();
    for tiers in tier_pairs() {
        let (half, plane) = ([4, 2, 1, 8, 2, 32], [4, 2, 2, 8, 2, 1]);
        let sources = [
            Pool::dense(&rig, tiers[0], "layer / block head dim token dim", half),
            Pool::dense(&rig, tiers[0], "layer / block head dim token", half),
            Pool::aligned(&rig, tiers[0], Shape::dense("layer / kv block token head", 4, plane)),
        ];
        let mut destinations = [
            Pool::dense(&rig, tiers[1], UNIVERSAL, [4, 2, 2, 8, 2, 32]),
            Pool::aligned(&rig, tiers[1], Shape::dense("block head layer kv token", 4, plane)),
        ];
        let (from, to) = (|| Pick::blocks([3, 1]), || Pick::blocks([0, 2]));
        let copies =
            [(0, 0, [from(), to().only(KV, 0..1)]), (1, 0, [from(), to().only(KV, 1..2)]), (2, 1, [from(), to()])];
        run_group(&rig, &sources, &mut destinations, &copies);
    }
}

#[test]
fn the_padding_of_pages_is_never_written() {
    let rig = Rig::shared();
    let mut shape = Shape::dense("block token dim", 1, [5, 1, 1, 64, 1, 584]);
    shape.parts[0].stride = 37_440;
    for (tiers, route) in every_route() {
        let [src, mut dst] = tiers.map(|tier| Pool::aligned(&rig, tier, shape.clone()));
        assert_eq!(dst.cache.layout().block_bytes(), 37_376);
        let copy = CacheCopy::new(src.blocks(&[0, 1, 2]), dst.blocks(&[2, 3, 4])).route(route);
        submit(&rig, &[copy], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
        invalid(run(&rig, src.blocks(&[3, 4]), dst.blocks(&[0, 5])), &["dst_blocks[1] is 5", "5 blocks (0 to 4)"]);
        dst.expect_blocks(&src, &[0, 1, 2], &[2, 3, 4]);
        dst.check(route);
    }
}

#[test]
fn a_half_filled_block_needs_a_token_range() {
    let rig = Rig::shared();
    for tiers in tier_pairs() {
        let src = Pool::dense(&rig, tiers[0], ENGINE, [2, 2, 2, 16, 2, 8]);
        let mut dst = Pool::dense(&rig, tiers[1], UNIVERSAL, [2, 2, 2, 32, 2, 8]);
        invalid(run(&rig, src.blocks(&[0]), dst.blocks(&[0])), &["16 tokens", "32 tokens"]);
        copy_and_check(&rig, &src, &mut dst, [Pick::blocks([0]), Pick::blocks([1]).only(TOKEN, 16..32)]);
    }
}

#[test]
fn blocks_cross_the_seams_between_registrations() {
    let Some(rig) = Rig::shared().gpu() else { return };
    let shape = Shape::dense("block layer dim", 1, [12, 2, 1, 1, 1, 20_992]);
    assert_eq!(shape.extent(LAYER) * shape.extent(DIM), 41_984);
    let memory = allocate(&rig, Tier::System, 12 * 41_984 + 100);
    let pinned =
        borrow(&rig, &memory, |options| (options.register, options.register_piece_bytes) = (true, 65_536)).unwrap();
    // Memory that someone else registered in pieces has its seams found, too.
    let found = borrow(&rig, &memory, |_| {}).unwrap();
    for buffer in [&pinned, &found] {
        assert!(buffer.tier() == Tier::Pinned);
        for (tiers, route) in every_route().filter(|(tiers, _)| tiers.contains(&Tier::Pinned) && tiers[0] != tiers[1]) {
            let [src, mut dst] = tiers.map(|tier| match tier {
                Tier::Pinned => Pool::over(buffer.clone(), shape.clone(), vec![48]),
                _ => Pool::aligned(&rig, tier, shape.clone()),
            });
            let ids = [0, 1, 2, 3, 4, 5, 9, 7, 11];
            let copy = CacheCopy::new(src.blocks(&ids), dst.blocks(&ids)).route(route);
            submit(&rig, &[copy], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
            dst.expect_blocks(&src, &ids, &ids);
            dst.check(route);
        }
    }
}
