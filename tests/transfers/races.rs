//! A transfer is refused exactly when two of its accesses share a byte and one of them writes.

use fastrand::Rng;
use kvferry::{Cache, CacheCopy, Order, Side, Tier};

use crate::common::cases::{for_seeds, one_in, one_of, shape};
use crate::common::oracle::{BLOCK, HEAD, KV, LAYER, Pick, Shape, TOKEN, each_row};
use crate::common::pool::{Listed, Pool, allocate, assert_same, layout_of, noise, read, run, submit, write};
use crate::common::rig::{PATIENCE, Rig, host_context, invalid, tiers};
use crate::support::{ENGINE, TINY, UNIVERSAL};

const ARENA: u64 = 1 << 14;

/// One of several caches that may overlap each other, or themselves, in one buffer.
struct View {
    shape: Shape,
    starts: Vec<u64>,
}

fn draw_views(rng: &mut Rng) -> Vec<View> {
    let (element, dim) = (one_of(rng, &[1, 2, 4]), rng.u64(1..4));
    let mut views = Vec::<View>::new();
    for _ in 0..rng.u32(1..4) {
        let extents = [rng.u64(2..7), 2, rng.u64(1..3), rng.u64(1..4), 2, dim];
        let mut shape = shape(rng, element, extents, false);
        let spread = one_of(rng, &[1, 1, 2, 3]);
        shape.parts.iter_mut().for_each(|part| part.stride *= spread);
        let pitch = one_of(rng, &[shape.span(), shape.span(), shape.span(), shape.span() - 1, element, 1, 0]);
        let first = rng.u64(..) % one_of(rng, &[8, 200, 4000]);
        let view = match views.last() {
            // The same pattern a little further on, as the groups of a hybrid model lie.
            Some(last) if one_in(rng, 3) => {
                let shift = rng.u64(..3 * element);
                View { shape: last.shape.clone(), starts: last.starts.iter().map(|start| start + shift).collect() }
            }
            _ => View { starts: (0..shape.buffers()).map(|index| first + index * pitch).collect(), shape },
        };
        if view.starts.iter().all(|start| start + view.shape.span() <= ARENA) {
            views.push(view);
        }
    }
    views
}

/// Any ids, repeated or not, for a window of these counts of layer, kv, token and head.
fn draw_pick(rng: &mut Rng, shape: &Shape, counts: [u64; 4]) -> Pick {
    let (slots, lead) = (one_in(rng, 3), rng.u64(..2));
    let per_id = if slots { 1 } else { shape.extent(TOKEN) };
    let limit = (shape.extent(BLOCK) * shape.extent(TOKEN) / per_id) as i64;
    let ids = (0..(lead + counts[2]).div_ceil(per_id)).map(|_| rng.i64(0..limit));
    let mut pick = Pick { slots, ..Pick::blocks(ids) }.only(TOKEN, lead..lead + counts[2]);
    for axis in [LAYER, KV, HEAD] {
        let start = rng.u64(..=shape.extent(axis) - counts[axis - 1]);
        pick = pick.only(axis, start..start + counts[axis - 1]);
    }
    pick
}

#[test]
fn races_are_found_byte_for_byte() {
    let context = host_context();
    let (memory, before) = (allocate(&context, Tier::System, ARENA), noise(ARENA as usize));
    let mut verdicts = [0; 2];
    for_seeds(300, 5000, |rng| {
        let views = draw_views(rng);
        if views.is_empty() {
            return;
        }
        let bind = |view: &View| {
            let buffers: Vec<_> = view.starts.iter().map(|&start| (memory.clone(), start)).collect();
            Cache::bind(&layout_of(&view.shape), &buffers).unwrap()
        };
        let caches: Vec<_> = views.iter().map(bind).collect();
        let (mut reads, mut writes, mut expected) =
            (vec![0u8; ARENA as usize], vec![0u8; ARENA as usize], before.clone());
        let (mut copies, mut racy) = (Vec::new(), false);
        for _ in 0..rng.u32(1..4) {
            let chosen = [0, 1].map(|_| rng.usize(..views.len()));
            let [src, dst] = chosen.map(|index| &views[index]);
            let kv = rng.u64(1..=src.shape.extent(KV).min(dst.shape.extent(KV)));
            let counts = [rng.u64(1..3), kv, rng.u64(1..4), rng.u64(1..3)];
            let picks = [src, dst].map(|view| draw_pick(rng, &view.shape, counts));
            let rows = [src.shape.row(), dst.shape.row()];
            each_row((&src.shape, &picks[0]), (&dst.shape, &picks[1]), |row| {
                for (dim, byte) in
                    (0..rows[0].len()).flat_map(|dim| (0..src.shape.element).map(move |byte| (dim, byte)))
                {
                    let from = (src.starts[row.src.0] + row.src.1 + rows[0][dim] + byte) as usize;
                    let to = (dst.starts[row.dst.0] + row.dst.1 + rows[1][dim] + byte) as usize;
                    racy |= writes[to] + reads[to] + writes[from] > 0 || from == to;
                    (reads[from], writes[to], expected[to]) = (1, 1, before[from]);
                }
            });
            copies.push((chosen, picks));
        }
        let lists: Vec<_> =
            copies.iter().map(|(_, picks)| picks.each_ref().map(|pick| Listed::new(&context, pick))).collect();
        let sides = copies
            .iter()
            .zip(&lists)
            .map(|(([src, dst], _), [from, to])| CacheCopy::new(from.side(&caches[*src]), to.side(&caches[*dst])));
        write(&memory, 0, &before);
        let result =
            submit(&context, &sides.collect::<Vec<_>>(), Order::Unordered).and_then(|transfer| transfer.wait(PATIENCE));
        assert_eq!(result.is_err(), racy, "{result:?}: {caches:?} {copies:?}");
        if racy {
            invalid(result, &["race"]);
        }
        assert_same(&read(&memory, 0, ARENA), if racy { &before } else { &expected }, "a transfer inside one buffer");
        verdicts[usize::from(racy)] += 1;
    });
    let replaying = std::env::var_os("KVFERRY_SEED").is_some();
    assert!(replaying || verdicts.iter().all(|&count| count > 500), "the cases are lopsided: {verdicts:?}");
}

#[test]
fn one_cache_may_be_on_both_sides_with_distinct_ids() {
    let rig = Rig::shared();
    for &tier in tiers() {
        let mut pool = Pool::dense(&rig, tier, ENGINE, TINY);
        invalid(run(&rig, pool.blocks(&[0, 1]), pool.blocks(&[2, 0])), &["src_blocks[0]", "dst_blocks[1]", "race"]);
        invalid(run(&rig, pool.blocks(&[0, 1]), pool.blocks(&[2, 2])), &["dst_blocks[0]", "dst_blocks[1]", "race"]);
        run(&rig, pool.blocks(&[5, 5, 1]), pool.blocks(&[2, 0, 7])).unwrap();
        let before =
            Pool { mirror: pool.mirror.clone(), starts: pool.starts.clone(), ..Pool::dense(&rig, tier, ENGINE, TINY) };
        pool.expect_blocks(&before, &[5, 5, 1], &[2, 0, 7]);
        pool.check("a copy inside one cache");
    }
}

#[test]
fn groups_interleaved_in_one_allocation_do_not_race() {
    let rig = Rig::shared();
    for &tier in tiers() {
        let src = Pool::dense(&rig, tier, UNIVERSAL, TINY);
        let mut shape = src.shape.clone();
        shape.parts[0].stride *= 2;
        let mut first = Pool::over(allocate(&rig, tier, 16 * 4096), shape, vec![0]);
        let shifted = |offset| Cache::bind(first.cache.layout(), &[(first.memory.clone(), offset)]).unwrap();
        let both = |second: &Cache| {
            let copies = [(&[0, 1], &first.cache), (&[2, 3], second)];
            let copies = copies.map(|(ids, cache)| CacheCopy::new(src.blocks(ids), Side::blocks(cache, &[0, 1])));
            submit(&rig, &copies, Order::Unordered)?.wait(PATIENCE)
        };
        invalid(both(&shifted(4095)), &["copies[0]", "copies[1]", "race"]);
        both(&shifted(4096)).unwrap();
        first.expect_blocks(&src, &[0, 1], &[0, 1]);
        first.starts[0] = 4096;
        first.expect_blocks(&src, &[2, 3], &[0, 1]);
        first.check("interleaved groups");
    }
}

#[test]
fn a_repeated_destination_is_found_in_a_pool_of_any_size() {
    let context = host_context();
    for blocks in [70, 100_000] {
        let pool = || Pool::dense(&context, Tier::System, UNIVERSAL, [blocks, 1, 1, 1, 1, 1]);
        let (src, dst, last) = (pool(), pool(), blocks as i64 - 1);
        let copy = |ids: &[i64]| run(&context, src.blocks(&[0, 0, 0, 0]), dst.blocks(ids));
        invalid(copy(&[last, 3, 67, last]), &["dst_blocks[0]", "dst_blocks[3]", "race"]);
        copy(&[last, 3, 67, 0]).unwrap();
    }
}

#[test]
fn a_race_inside_one_cache_names_the_axis_that_overlaps() {
    let context = host_context();
    let extents = [4, 3, 2, 4, 2, 8];
    let (src, memory) =
        (Pool::dense(&context, Tier::System, UNIVERSAL, extents), allocate(&context, Tier::System, ARENA));
    let bind = |shape: &Shape, starts: &[u64]| {
        let buffers: Vec<_> = starts.iter().map(|&start| (memory.clone(), start)).collect();
        Cache::bind(&layout_of(shape), &buffers).unwrap()
    };
    let restore = |dst: &Cache| run(&context, src.blocks(&[0, 1]), Side::blocks(dst, &[2, 3]));

    let layered = Shape::dense("layer / block kv token head dim", src.shape.element, extents);
    let shared = bind(&layered, &[0, layered.span(), 0]);
    invalid(restore(&shared), &["dst_blocks[0] (id 2) races with itself", "(layer 0) and (layer 2) share memory"]);
    let by_layer = [0, 1, 2].map(|layer| {
        let layers = layer..layer + 1;
        CacheCopy::new(src.blocks(&[0]).layers(layers.clone()), Side::blocks(&shared, &[2]).layers(layers))
    });
    let words = ["copies[0].dst_blocks[0] (id 2) and copies[2].dst_blocks[0] (id 2) race", "(layer 0) and (layer 2)"];
    invalid(submit(&context, &by_layer, Order::Unordered), &words);

    let paged = Shape::dense("block / layer kv token head dim", src.shape.element, extents);
    let words = ["dst_blocks[0] (id 2) and dst_blocks[1] (id 3) race", "(block 2) and (block 3)"];
    invalid(restore(&bind(&paged, &[0, 0, paged.span(), paged.span()])), &words);

    // The values start at the keys' last token.
    let halves = Shape::dense("kv / block layer token head dim", src.shape.element, extents);
    let three_tokens = 3 * halves.parts[3].stride;
    invalid(restore(&bind(&halves, &[0, three_tokens])), &["(kv 0, token 3) and (kv 1, token 0)"]);

    let [one, other] = [0, 1].map(|_| bind(&src.shape, &[0]));
    let result = run(&context, Side::blocks(&one, &[2]), Side::blocks(&other, &[2]));
    invalid(result, &["src_blocks[0] (id 2) and dst_blocks[0] (id 2) race", "two caches share"]);
}
