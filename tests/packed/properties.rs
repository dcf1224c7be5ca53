//! Random shapes, ranges and distributions, packed from any tier and unpacked into any other.

use fastrand::Rng;
use kvferry::{Cache, CacheCopy, Context, Dtype, ErrorKind, Order, Route, Side, Tier, TransferOptions};

use crate::common::cases::{for_seeds, one_in, one_of, shape};
use crate::common::driver::{Lane, has_gpu};
use crate::common::oracle::{BLOCK, Extents, HEAD, KV, LAYER, Pick, TOKEN};
use crate::common::pool::{Listed, Pool, statuses_of};
use crate::common::rig::{MIB, PATIENCE, Rig, context, is_brief, refused, scaled, tiers};
use crate::pool::{Packed, SHEETS, raw, with_values};
use crate::values::PACKED_DTYPES;

fn host_tier(rng: &mut Rng) -> Tier {
    if has_gpu() && !one_in(rng, 4) { Tier::Pinned } else { Tier::System }
}

fn raw_tier(rng: &mut Rng) -> Tier {
    if has_gpu() && rng.bool() { Tier::Device } else { one_of(rng, tiers()) }
}

fn some_of(rng: &mut Rng, extent: u64) -> std::ops::Range<u64> {
    let count = if rng.bool() { extent } else { rng.u64(1..=extent) };
    let start = rng.u64(..=extent - count);
    start..start + count
}

/// A part of a pool that it takes as a destination, or with `is_read` any part.
fn pick_of_pool(rng: &mut Rng, extents: Extents, is_read: bool) -> (Pick, Extents) {
    let mut ids: Vec<_> = (0..extents[BLOCK] as i64).collect();
    rng.shuffle(&mut ids);
    ids.truncate(rng.usize(1..=ids.len()));
    let mut pick = Pick { ids, narrow: rng.bool(), slots: is_read && one_in(rng, 4), ..Pick::default() };
    if pick.slots {
        let (per_block, mut slots) = (extents[TOKEN] as i64, Vec::new());
        for _ in 0..rng.usize(1..6) {
            let (first, count) = (rng.i64(0..extents[BLOCK] as i64 * per_block), one_of(rng, &[1, 3, per_block, 70]));
            slots.extend(first..(first + count).min(extents[BLOCK] as i64 * per_block));
        }
        pick.ids = slots;
    }
    let mut counts = extents;
    counts[TOKEN] = pick.ids.len() as u64 * if pick.slots { 1 } else { extents[TOKEN] };
    for &axis in if is_read { &[LAYER, HEAD, KV, TOKEN][..] } else { &[LAYER, HEAD] } {
        let range = some_of(rng, counts[axis]);
        counts[axis] = range.end - range.start;
        pick.ranges[axis] = Some(range);
    }
    (pick, counts)
}

/// The extents of some cache, and a part of it with these counts.
fn pick_of_other(rng: &mut Rng, counts: Extents, block_sizes: &[u64]) -> (Pick, Extents) {
    let (mut extents, mut pick) = (counts, Pick { slots: one_in(rng, 5), narrow: rng.bool(), ..Pick::default() });
    for axis in [LAYER, KV, HEAD] {
        let start = if one_in(rng, 4) { rng.u64(..2) } else { 0 };
        extents[axis] += start;
        pick.ranges[axis] = Some(start..start + counts[axis]);
    }
    extents[TOKEN] = one_of(rng, block_sizes);
    let (lead, per_id) = (if one_in(rng, 4) { rng.u64(..9) } else { 0 }, if pick.slots { 1 } else { extents[TOKEN] });
    extents[BLOCK] = (lead + counts[TOKEN]).div_ceil(extents[TOKEN]) + rng.u64(..2);
    pick.ids = (0..(extents[BLOCK] * extents[TOKEN] / per_id) as i64).collect();
    if !one_in(rng, 4) {
        rng.shuffle(&mut pick.ids);
    }
    pick.ids.truncate((lead + counts[TOKEN]).div_ceil(per_id) as usize);
    (pick.only(TOKEN, lead..lead + counts[TOKEN]), extents)
}

/// Moves the ids of one or both sides to the GPU, and makes a few padding or bad.
fn put_ids_on_device(rng: &mut Rng, picks: &mut [Pick; 2]) {
    for &side in one_of(rng, &[&[0][..], &[1], &[0, 1]]) {
        picks[side].on_device = true;
        for _ in 0..rng.usize(..3) {
            let at = rng.usize(..picks[side].ids.len());
            picks[side].ids[at] = one_of(rng, &[-1, -1, -2, i32::MAX.into()]);
        }
    }
}

/// Runs one copy under some order, perhaps by layer or by a demanded route, and gives its statuses.
fn run(context: &Context, rng: &mut Rng, copy: CacheCopy<'_>) -> Vec<Option<ErrorKind>> {
    let lane = has_gpu().then(Lane::new);
    let stream = lane.as_ref().map(Lane::stream);
    let order = stream.map_or(Order::Unordered, |on| one_of(rng, &[Order::Unordered, Order::After(on), Order::On(on)]));
    let copy = if one_in(rng, 4) { copy.by_layer() } else { copy };
    let demanding = copy.clone().route(Route::Ring);
    let copy = if rng.bool() && context.explain(&demanding, order).is_ok() { demanding } else { copy };
    let mut options = TransferOptions::default();
    options.priority = rng.i32(0..2);
    let transfer = context.submit(&[copy], order, &options).unwrap();
    let (end, statuses) = (transfer.wait(PATIENCE), transfer.statuses(0).unwrap());
    assert_eq!(end.err().map(|error| error.kind()), statuses.iter().find_map(|&status| status));
    statuses
}

/// Runs a copy into a pool. Where that has a budget, any position may find no room.
fn run_into(context: &Context, rng: &mut Rng, copy: CacheCopy<'_>, src: &Pool, pool: &mut Packed, picks: &[Pick; 2]) {
    let (statuses, no_room) = (run(context, rng, copy), Some(ErrorKind::NoRoom).filter(|_| pool.has_budget()));
    let has_room = |position: usize| no_room.is_none() || statuses[position] != no_room;
    let failed = pool.model.expect_where(src, picks, has_room);
    let others: Vec<_> = statuses.iter().map(|&status| status.filter(|_| status != no_room)).collect();
    assert_eq!(others, statuses_of(&failed));
    pool.check(format!("{:?} into {:?}: {picks:?}", src.cache, pool.cache));
}

pub fn exchange(context: &Context, rng: &mut Rng, pool: &mut Packed, is_read: bool, ids_on_device: bool) {
    exchange_through(context, rng, &pool.cache.clone(), pool, is_read, ids_on_device);
}

/// Reads or writes a part of `pool`, through its `handle`, with a new raw cache on the other side.
pub fn exchange_through(
    context: &Context,
    rng: &mut Rng,
    handle: &Cache,
    pool: &mut Packed,
    is_read: bool,
    ids_on_device: bool,
) {
    let (extents, dtype) = (pool.extents(), pool.cache.layout().dtype());
    let (own, counts) = pick_of_pool(rng, extents, is_read);
    let (other, other_extents) = pick_of_other(rng, counts, &[1, 3, 16, extents[TOKEN], extents[TOKEN]]);
    let (shape, tier) = (shape(rng, dtype.size(), other_extents, false), raw_tier(rng));
    let mut engine = with_values(Pool::scattered(context, tier, shape, rng), dtype, rng);
    let mut picks = if is_read { [own, other] } else { [other, own] };
    if ids_on_device && (is_read || !pool.has_budget()) {
        put_ids_on_device(rng, &mut picks);
    }
    let what = format!("{:?} and {:?}: {picks:?}", pool.cache, engine.cache);
    let [from, to] = picks.each_ref().map(|pick| Listed::new(context, pick));
    if is_read {
        let failed = engine.expect(&pool.model, &picks);
        let statuses = run(context, rng, CacheCopy::new(from.side(handle), to.side(&engine.cache)));
        assert_eq!(statuses, statuses_of(&failed), "{what}");
    } else {
        run_into(context, rng, CacheCopy::new(from.side(&engine.cache), to.side(handle)), &engine, pool, &picks);
    }
    engine.check(&what);
}

fn any_pool(context: &Context, rng: &mut Rng, dtype: Dtype, extents: Extents, may_have_budget: bool) -> Packed {
    match host_tier(rng) {
        tier if may_have_budget && one_in(rng, 3) => Packed::chained(context, tier, dtype, extents),
        tier => Packed::new(context, tier, dtype, extents, None),
    }
}

pub fn random_pool(context: &Context, rng: &mut Rng, may_have_budget: bool) -> Packed {
    let dtype =
        if one_in(rng, 12) { Dtype::I16 } else { one_of(rng, &[&PACKED_DTYPES[..], &[Dtype::BF16; 3]].concat()) };
    let (tokens, dim) = match rng.u32(..8) {
        0 => (rng.u64(1..40), rng.u64(1..150)),
        1 => (1, one_of(rng, &[64, 128, 576, 2049, 5000])),
        2 => (one_of(rng, &[48, 100]), one_of(rng, &[24, 64])),
        _ => (one_of(rng, &[8, 16]), one_of(rng, &[64, 80, 128, 132])),
    };
    let extents = [rng.u64(1..5), rng.u64(1..4), rng.u64(1..3), tokens, rng.u64(1..4), dim];
    any_pool(context, rng, dtype, extents, may_have_budget)
}

fn check_family(context: &Context, family: u64, count: u64, ids_on_device: bool) {
    for_seeds(family, if is_brief() { count.div_ceil(4) } else { count }, |rng| {
        let mut pool = random_pool(context, rng, true);
        for is_read in [false, false, true, false, true] {
            exchange(context, rng, &mut pool, is_read, ids_on_device);
        }
    });
}

#[test]
fn any_write_and_any_read_match_the_oracle() {
    check_family(&Rig::shared(), 1, scaled(300, 120), false);
}

#[test]
fn ids_on_the_gpu_skip_padding_and_report_bad_ones() {
    let Some(rig) = Rig::shared().gpu() else { return };
    check_family(&rig, 2, scaled(150, 60), true);
}

#[test]
fn a_tight_context_gives_the_same_bytes() {
    let _rig = Rig::shared();
    let tight = context(|options| (options.threads, options.staging_bytes, options.max_thread_blocks) = (3, MIB, 1));
    check_family(&tight, 3, 20, false);
}

#[test]
fn one_packed_pool_is_copied_into_another_of_any_block_size() {
    let rig = Rig::shared();
    for_seeds(4, 100, |rng| {
        let mut src = random_pool(&rig, rng, true);
        (0..3).for_each(|_| exchange(&rig, rng, &mut src, false, false));
        let extents = src.extents();
        let (from, mut counts) = pick_of_pool(rng, extents, true);
        let tokens = counts[TOKEN];
        counts[TOKEN] = if tokens.is_multiple_of(extents[TOKEN]) && !one_in(rng, 4) { extents[TOKEN] } else { tokens };
        counts[BLOCK] = tokens / counts[TOKEN];
        let mut dst = any_pool(&rig, rng, src.cache.layout().dtype(), counts, true);
        let picks = [from, Pick::blocks((0..counts[BLOCK] as i64).rev())];
        let [from, to] = picks.each_ref().map(|pick| Listed::new(&rig, pick));
        let handle = dst.cache.clone();
        run_into(&rig, rng, CacheCopy::new(from.side(&src.cache), to.side(&handle)), &src.model, &mut dst, &picks);
    });
}

/// Copies all of an engine's cache into a pool by shuffled ids, and back into another cache.
fn round_trip(context: &Context, rng: &mut Rng, pool: Extents, engine_tokens: u64) {
    let mut extents = pool;
    (extents[BLOCK], extents[TOKEN]) = (pool[BLOCK] * pool[TOKEN] / engine_tokens, engine_tokens);
    let mut shuffled = |count: u64| {
        let mut ids: Vec<_> = (0..count as i64).collect();
        rng.shuffle(&mut ids);
        Pick::blocks(ids)
    };
    let [there, here] = [shuffled(pool[BLOCK]), shuffled(extents[BLOCK])];
    for (tier, has_budget) in tiers().iter().take(2).flat_map(|&tier| [(tier, false), (tier, true)]) {
        let engine_tier = *tiers().last().unwrap();
        let [src, mut dst] =
            [0; 2].map(|_| raw(context, engine_tier, "layer / kv block token head dim", Dtype::BF16, extents, rng));
        let mut packed = match has_budget {
            true => Packed::chained(context, tier, Dtype::BF16, pool),
            false => Packed::new(context, tier, Dtype::BF16, pool, None),
        };
        let handle = packed.cache.clone();
        let save = CacheCopy::new(src.blocks(&here.ids), Side::blocks(&handle, &there.ids));
        if has_budget && has_gpu() && pool[TOKEN] / engine_tokens > 7896 {
            refused(context.explain(&save, Order::Unordered), ErrorKind::Unsupported, &["budget", "gathers 7896"]);
            continue;
        }
        run_into(context, rng, save, &src, &mut packed, &[here.clone(), there.clone()]);
        let failed = dst.expect(&packed.model, &[there.clone(), here.clone()]);
        let load = CacheCopy::new(Side::blocks(&handle, &there.ids), dst.blocks(&here.ids));
        assert_eq!(run(context, rng, load), statuses_of(&failed));
        dst.check(tier);
    }
}

#[test]
fn copies_of_many_slots_and_pieces_arrive() {
    let Some(rig) = Rig::shared().unwatched() else { return };
    for_seeds(5, scaled(2, 1), |rng| round_trip(&rig, rng, [scaled(40, 18), 16, 2, 16, 8, 128], 16));
}

#[test]
fn part_of_a_block_that_is_larger_than_the_rings_slot_arrives() {
    let Some(rig) = Rig::shared().gpu().and_then(Rig::unwatched) else { return };
    let (rng, extents) = (&mut Rng::with_seed(0), [1, 24, 2, 256, 8, 128]);
    let mut pool = Packed::new(&rig, Tier::Pinned, Dtype::BF16, extents, None);
    let src = raw(&rig, Tier::System, SHEETS, Dtype::BF16, extents, rng);
    let whole = [Pick::blocks([0]), Pick::blocks([0])];
    let handle = pool.cache.clone();
    let save = CacheCopy::new(src.blocks(&[0]), Side::blocks(&handle, &[0]));
    run_into(&rig, rng, save, &src, &mut pool, &whole);

    let mut dst = raw(&rig, Tier::Device, "layer / kv block token head dim", Dtype::BF16, extents, rng);
    // Whole sheets cross the link only where most of them is wanted.
    for (tokens, route) in [(0..16, Route::Kernel), (100..200, Route::Kernel), (50..250, Route::Ring)] {
        let picks = whole.clone().map(|pick| pick.only(TOKEN, tokens.clone()));
        let [from, to] = picks.each_ref().map(|pick| Listed::new(&rig, pick));
        let failed = dst.expect(&pool.model, &picks);
        let load = CacheCopy::new(from.side(&handle), to.side(&dst.cache));
        assert_eq!(rig.explain(&load, Order::Unordered).unwrap().route, route);
        let transfer = rig.submit(&[load], Order::Unordered, &Default::default()).unwrap();
        transfer.wait(PATIENCE).unwrap();
        assert_eq!(transfer.statuses(0).unwrap(), statuses_of(&failed));
        dst.check(route);
    }
}

#[test]
fn more_ids_than_one_launch_carries_arrive() {
    let Some(rig) = Rig::shared().unwatched() else { return };
    for_seeds(6, 1, |rng| {
        round_trip(&rig, rng, [700, 1, 1, 16, 1, 32], 1);
        // Even one of the pool's blocks has too many, and it is larger than a tile of the CPU's.
        round_trip(&rig, rng, [2, 1, 1, 9001, 1, 24], 1);
    });
}
