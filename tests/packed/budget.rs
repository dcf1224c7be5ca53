//! Pools with a budget: what fits, what fails alone, and that no room is lost.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fastrand::Rng;
use kvferry::{Cache, CacheCopy, Context, Dtype, ErrorKind, Order, Pattern, Side, Tier};

use crate::common::cases::{for_seeds, one_of};
use crate::common::oracle::{BLOCK, Extents, HEAD, Pick};
use crate::common::pool::{Listed, Pool, noise, run, submit, write};
use crate::common::rig::{MIB, PATIENCE, Rig, context, eventually, invalid, scaled, tiers};
use crate::forged::contents;
use crate::pool::{Packed, SHEETS, layout_as, raw, within};
use crate::values::{Distribution, PACKED_DTYPES, fill_with, widths};

/// Eight blocks of 32 KiB, with eight packets each.
const EXTENTS: Extents = [8, 2, 2, 16, 2, 128];
const BLOCK_BYTES: usize = 32 << 10;
/// What a block takes whatever it holds, and what random bytes take beyond that.
const LEAST: u64 = 8 * (2816 + 4);
const RANDOM_EXTRA: u64 = 8 * 14 * 96;
const NO_ROOM: Option<ErrorKind> = Some(ErrorKind::NoRoom);

/// A raw cache whose blocks have these distributions.
fn source(context: &Context, tier: Tier, rng: &mut Rng, distributions: [Distribution; 8]) -> Pool {
    let mut src = raw(context, tier, SHEETS, Dtype::BF16, EXTENTS, rng);
    for (block, distribution) in src.mirror[src.starts[0] as usize..].chunks_mut(BLOCK_BYTES).zip(distributions) {
        fill_with(rng, distribution, widths(Dtype::BF16), block);
    }
    write(&src.memory, 0, &src.mirror);
    src
}

/// Copies into the pool, checks that blocks which found no room kept what they held, and gives the statuses.
fn try_to_write(context: &Context, src: &Pool, pool: &mut Packed, picks: [Pick; 2]) -> Vec<Option<ErrorKind>> {
    let [from, to] = picks.each_ref().map(|pick| Listed::new(context, pick));
    let copy = CacheCopy::new(from.side(&src.cache), to.side(&pool.cache));
    let transfer = submit(context, &[copy], Order::Unordered).unwrap();
    let (end, statuses) = (transfer.wait(PATIENCE), transfer.statuses(0).unwrap());
    assert_eq!(end.err().map(|error| error.kind()), statuses.iter().find_map(|&status| status));
    pool.model.expect_where(src, &picks, |position| statuses[position].is_none());
    pool.check(format_args!("{picks:?}: {statuses:?}"));
    statuses
}

fn blocks(from: &[i64], to: &[i64]) -> [Pick; 2] {
    [from, to].map(|ids| Pick::blocks(ids.iter().copied()))
}

fn tier_pairs() -> impl Iterator<Item = (Tier, Tier)> {
    tiers().iter().flat_map(|&src| tiers().iter().take(2).map(move |&pool| (src, pool)))
}

#[test]
fn a_block_that_finds_no_room_fails_alone_and_keeps_what_it_held() {
    use Distribution::{Random, Wide, Zeros};
    let (rig, rng) = (Rig::shared(), &mut Rng::with_seed(1));
    for (src_tier, pool_tier) in tier_pairs() {
        let src = source(&rig, src_tier, rng, [Wide(1), Random, Wide(1), Random, Wide(1), Random, Zeros, Wide(0)]);
        let mut pool = Packed::new(&rig, pool_tier, Dtype::BF16, EXTENTS, Some(8 * LEAST + 2 * RANDOM_EXTRA));
        let mut write = |from: &[i64], to: &[i64]| try_to_write(&rig, &src, &mut pool, blocks(from, to));
        assert_eq!(write(&[7; 8], &[0, 1, 2, 3, 4, 5, 6, 7]), [None; 8]);
        assert_eq!(write(&[1, 0, 3, 5, 2], &[7, 6, 5, 4, 3]), [None, None, None, NO_ROOM, None]);
        // A full pool takes a block in the place of one as large, and gives the room of one that shrinks to another.
        assert_eq!(write(&[5], &[7]), [None]);
        assert_eq!(write(&[5], &[0]), [NO_ROOM]);
        assert_eq!(write(&[6, 5], &[5, 0]), [None, None]);

        let refused = run(&rig, src.blocks(&[1]), Side::blocks(&pool.cache, &[2])).unwrap_err();
        assert!(refused.message().contains("block 2 needs 10752 more bytes, but the pool's budget has 0 left"));
        let rooms = pool.cache.stored_bytes(&[0, 1, 7]).unwrap();
        assert_eq!(rooms, [LEAST + RANDOM_EXTRA, LEAST, LEAST + RANDOM_EXTRA]);
    }
}

/// No granule is in two chains, and no chain is longer than its packet needs.
fn check_chains(pool: &Packed) {
    let (format, (memory, _)) = (pool.format.as_ref().unwrap(), contents(&pool.cache));
    let (total, mut seen) = (pool.sheets() * format.packets, HashSet::new());
    for number in 0..total {
        let length = format.decode(&format.packet(&memory, total, number)).0;
        let chain: Vec<_> = format.chain(&memory, total, number).take(30).collect();
        assert_eq!(chain.len(), length.saturating_sub(format.primary).div_ceil(format.granule - 4));
        assert!(chain.into_iter().all(|start| seen.insert(start)));
    }
}

#[test]
fn rewriting_at_other_sizes_neither_leaks_nor_fragments_the_room() {
    use Distribution::{Narrow, Outliers, Random, Wide, Zeros};
    let rig = Rig::shared();
    for_seeds(8, scaled(6, 2), |rng| {
        let (src_tier, pool_tier) = one_of(rng, &Vec::from_iter(tier_pairs()));
        let src =
            source(&rig, src_tier, rng, [Zeros, Random, Narrow, Wide(3), Wide(5), Wide(6), Outliers(5), Outliers(9)]);
        let budget = 8 * LEAST + 2 * RANDOM_EXTRA;
        let mut pool = Packed::new(&rig, pool_tier, Dtype::BF16, EXTENTS, Some(budget));
        let mut refusals = 0;
        for _ in 0..scaled(100, 40) {
            let (first, head) = (rng.i64(0..6), rng.u64(0..2));
            let picks = blocks(&[0; 3].map(|_| rng.i64(0..8)), &[first + 2, first, first + 1]);
            let picks = if rng.bool() { picks.map(|pick| pick.only(HEAD, head..head + 1)) } else { picks };
            refusals += try_to_write(&rig, &src, &mut pool, picks).iter().flatten().count();
            check_chains(&pool);
        }
        assert!(refusals > 0);
        // Exactly what fitted in the new pool fits again.
        let all = Vec::from_iter(0..8);
        assert_eq!(try_to_write(&rig, &src, &mut pool, blocks(&[0; 8], &all)), [None; 8]);
        assert_eq!(try_to_write(&rig, &src, &mut pool, blocks(&[1; 3], &all[..3])), [None, None, NO_ROOM]);
        assert_eq!(pool.cache.stored_bytes(&all).unwrap().iter().sum::<u64>(), budget);
    });
}

#[test]
fn writers_that_race_for_some_blocks_damage_no_other() {
    use Distribution::{Random, Wide, Zeros};
    let (rig, rng) = (Rig::shared(), &mut Rng::with_seed(2));
    let (src_tier, pool_tier) = tier_pairs().last().unwrap();
    let src = source(&rig, src_tier, rng, [Zeros, Random, Wide(4), Wide(5), Wide(6), Zeros, Random, Wide(3)]);
    let mut pool = Packed::new(&rig, pool_tier, Dtype::BF16, EXTENTS, Some(8 * LEAST + 5 * RANDOM_EXTRA));
    let cache = pool.cache.clone();
    std::thread::scope(|scope| {
        for writer in 0..3 {
            let (cache, src, own) = (&cache, &src.cache, context(|_| {}));
            scope.spawn(move || {
                for round in 0..scaled(300, 30) {
                    let from = [(round + writer) % 8, (3 * round + writer) % 8];
                    run(&own, Side::blocks(src, &from), Side::blocks(cache, &[0, 1])).unwrap();
                }
            });
        }
        for round in 0..scaled(300, 30) {
            let mut back = raw(&rig, Tier::System, SHEETS, Dtype::BF16, EXTENTS, rng);
            run(&rig, src.blocks(&[round % 8]), Side::blocks(&cache, &[2])).unwrap();
            run(&rig, Side::blocks(&cache, &[2]), back.blocks(&[0])).unwrap();
            back.expect_blocks(&src, &[round % 8], &[0]);
            back.check(round);
        }
    });
    check_chains(&pool);
    assert_eq!(try_to_write(&rig, &src, &mut pool, blocks(&[1; 6], &[0, 1, 2, 3, 4, 5]))[4..], [None, NO_ROOM]);
}

#[test]
fn a_block_larger_than_all_the_staging_is_measured_whole() {
    let Some(_rig) = Rig::shared().unwatched() else { return };
    let (tight, extents) = (context(|options| options.staging_bytes = MIB), [2, 3, 1, 700, 2, 200]);
    for (src_tier, pool_tier) in tier_pairs() {
        let mut src = raw(&tight, src_tier, SHEETS, Dtype::BF16, extents, &mut Rng::with_seed(3));
        src.scramble();
        let mut pool = Packed::new(&tight, pool_tier, Dtype::BF16, extents, Some(src.shape.span() * 9 / 10));
        assert_eq!(try_to_write(&tight, &src, &mut pool, blocks(&[0], &[1])), [None]);
        assert_eq!(try_to_write(&tight, &src, &mut pool, blocks(&[1], &[0])), [NO_ROOM]);
    }
}

#[test]
fn fills_and_other_pools_find_room_as_copies_do() {
    let rig = Rig::shared();
    let budget = Some(8 * LEAST + RANDOM_EXTRA);
    let [a, b] = [0; 2].map(|_| Packed::new(&rig, Tier::System, Dtype::BF16, EXTENTS, budget).cache);
    let fill = rig.fill(&Side::blocks(&a, &[3, 4]), Pattern::Random(1), Order::Unordered, &Default::default()).unwrap();
    assert_eq!((fill.wait(PATIENCE).is_ok(), fill.statuses(0).unwrap()), (false, vec![None, NO_ROOM]));
    run(&rig, Side::blocks(&a, &[4, 3]), Side::blocks(&b, &[4, 3])).unwrap();
    rig.verify(&Side::blocks(&b, &[3]), Pattern::Random(1), Order::Unordered).unwrap();
    assert_eq!(run(&rig, Side::blocks(&b, &[3]), Side::blocks(&b, &[4])).unwrap_err().kind(), ErrorKind::NoRoom);
    rig.verify(&Side::blocks(&b, &[4]), Pattern::Constant(0), Order::Unordered).unwrap();
}

#[test]
fn the_memory_is_within_the_budget_and_one_that_is_too_small_says_what_it_holds() {
    let rig = Rig::shared();
    for budget in [8 * LEAST, 8 * LEAST + 95, 8 * LEAST + 5000, 8 * BLOCK_BYTES as u64] {
        let pool = Packed::new(&rig, Tier::System, Dtype::BF16, EXTENTS, Some(budget));
        assert!((budget - 160..=budget).contains(&(contents(&pool.cache).0.len() as u64)));
    }
    let roomy = Packed::new(&rig, Tier::System, Dtype::BF16, EXTENTS, Some(u64::MAX));
    assert_eq!(contents(&roomy.cache).1, None);

    let allocate = |dtype, budget| {
        Cache::allocate(&rig, &layout_as(&roomy.model.shape, dtype), Tier::System, &within(Some(budget)))
    };
    invalid(allocate(Dtype::BF16, 8 * LEAST - 1), &["8 blocks take at least 180480 bytes", "holds 7 at most"]);
    invalid(allocate(Dtype::I16, EXTENTS[BLOCK] * BLOCK_BYTES as u64 - 1), &["kept raw", "holds 7 at most"]);
    allocate(Dtype::I16, EXTENTS[BLOCK] * BLOCK_BYTES as u64).unwrap();
}

#[test]
fn random_values_take_at_most_three_percent_more_room_in_any_shape() {
    let (rig, mut packed_shapes) = (Rig::shared(), 0);
    let usual = [(1, 128), (1, 576), (16, 64), (16, 80), (16, 96), (16, 112), (16, 128), (16, 576), (64, 80), (7, 77)];
    for (dtype, (tokens, dim)) in PACKED_DTYPES.into_iter().flat_map(|dtype| usual.map(|sheet| (dtype, sheet))) {
        let (extents, raw_bytes) = ([8, 1, 1, tokens, 1, dim], tokens * dim * dtype.size());
        let roomy = Packed::new(&rig, Tier::System, dtype, extents, None);
        assert!(roomy.format.is_some() || tokens < 16, "{dtype} {extents:?}");
        assert!(100 * contents(&roomy.cache).0.len() as u64 <= 103 * 8 * raw_bytes, "{dtype} {extents:?}");
        let pool = Packed::chained(&rig, Tier::System, dtype, extents);
        let fill =
            rig.fill(&Side::blocks(&pool.cache, &[3]), Pattern::Random(1), Order::Unordered, &Default::default());
        fill.unwrap().wait(PATIENCE).unwrap();
        assert!(100 * pool.cache.stored_bytes(&[3]).unwrap()[0] <= 103 * raw_bytes, "{dtype} {extents:?}");
        packed_shapes += usize::from(pool.has_budget());
    }
    assert!(packed_shapes >= 30);
}

#[test]
fn a_save_whose_source_changes_fails_or_keeps_the_values_that_did_not() {
    let rig = Rig::shared();
    let src = source(&rig, Tier::System, &mut Rng::with_seed(1), [Distribution::Narrow; 8]);
    let dst = raw(&rig, Tier::System, SHEETS, Dtype::BF16, EXTENTS, &mut Rng::with_seed(2));
    let pool = Packed::chained(&rig, Tier::System, Dtype::BF16, EXTENTS);
    // The second half of the first packet turns into noise and back, over and over.
    let (start, is_over) = (src.starts[0] as usize, AtomicBool::new(false));
    let change = || {
        let versions = [&src.mirror[start + 2048..][..2048], &noise(2048)];
        let meanwhile = versions.into_iter().cycle().take_while(|_| !is_over.load(Relaxed));
        meanwhile.for_each(|bytes| write(&src.memory, src.starts[0] + 2048, bytes));
    };
    let save_is_refused = || match run(&rig, src.blocks(&[0]), Side::blocks(&pool.cache, &[0])) {
        Ok(()) => {
            run(&rig, Side::blocks(&pool.cache, &[0]), dst.blocks(&[0])).unwrap();
            assert!(dst.contents()[dst.starts[0] as usize..][..2048] == src.mirror[start..][..2048]);
            false
        }
        failed => {
            invalid(failed, &["source of block 0 changed"]);
            true
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(change);
        let outcome = catch_unwind(AssertUnwindSafe(|| eventually("a save meets a change", save_is_refused)));
        is_over.store(true, Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn neighbouring_pools_are_not_taken_for_a_race() {
    let rig = Rig::shared();
    let shape = Packed::new(&rig, Tier::System, Dtype::BF16, EXTENTS, None).model.shape;
    let allocate = |_| Cache::allocate(&rig, &layout_as(&shape, Dtype::BF16), Tier::System, &within(Some(8 * LEAST)));
    let (pools, all) = ([0; 6].map(|_| allocate(0).unwrap()), Vec::from_iter(0..8i64));
    let fill = |pair: &[Cache]| run(&rig, Side::blocks(&pair[0], &all), Side::blocks(&pair[1], &all));
    pools.windows(2).try_for_each(fill).unwrap();
}
