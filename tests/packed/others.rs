//! A packed pool beside the library's other features: it gives what a raw pool gives.

use fastrand::Rng;
use kvferry::TransferOptions;
use kvferry::blockfile::BlockFile;
use kvferry::remote::{self, Access};
use kvferry::{Cache, CacheCopy, Codec, Context, Counter, Dtype, ErrorKind, Order, Pattern, Route, Side, Tier};

use crate::common::oracle::{Extents, HEAD, LAYER, Pick};
use crate::common::pool::{Pool, run, submit};
use crate::common::rig::{PATIENCE, Rig, refused, tiers};
use crate::pool::{Packed, raw};

const ENGINE: &str = "layer / kv block token head dim";
/// Sheets of two packets, the second with filling.
const EXTENTS: Extents = [4, 3, 2, 19, 2, 136];
const ALL: [i64; 4] = [0, 1, 2, 3];
const SHUFFLED: [i64; 4] = [2, 0, 3, 1];

/// A pool in each host tier, with room for any data and with a budget that has nearly as much.
fn pools(context: &Context, dtype: Dtype) -> impl Iterator<Item = Packed> {
    let both = move |&tier: &Tier| {
        [Packed::new(context, tier, dtype, EXTENTS, None), Packed::chained(context, tier, dtype, EXTENTS)]
    };
    tiers().iter().take(2).flat_map(both)
}

fn engine(context: &Context, tier: Tier, dtype: Dtype, seed: u64) -> Pool {
    raw(context, tier, ENGINE, dtype, EXTENTS, &mut Rng::with_seed(seed))
}

fn sums(context: &Context, side: Side<'_>) -> Vec<u64> {
    context.checksum(&side, Order::Unordered).unwrap()
}

#[test]
fn checksums_fills_and_verifies_are_those_of_a_raw_pool() {
    let rig = Rig::shared();
    for pool in pools(&rig, Dtype::BF16) {
        let plain = &pool.model.cache;
        for pattern in [Pattern::Constant(0x3f), Pattern::Sequence, Pattern::Random(9)] {
            for cache in [plain, &pool.cache] {
                let side = Side::blocks(cache, &[3, 1]).layers(1..3);
                rig.fill(&side, pattern, Order::Unordered, &Default::default()).unwrap().wait(PATIENCE).unwrap();
                rig.verify(&side, pattern, Order::Unordered).unwrap();
            }
            let [of_plain, of_packed] =
                [plain, &pool.cache].map(|cache| sums(&rig, Side::blocks(cache, &[1, 3]).layers(1..3).kv(1..2)));
            assert_eq!(of_plain, of_packed);
            let unwritten = rig.verify(&Side::blocks(&pool.cache, &[1]).heads(1..2), pattern, Order::Unordered);
            refused(unwritten, ErrorKind::Corrupt, &["block 1, layer 0, kv 0, token 0, head 1"]);
        }
    }
}

#[test]
fn casts_on_the_way_in_and_out_are_those_of_a_raw_pool() {
    let (rig, scales) = (Rig::shared(), [0.5, 2.0, 3.0, 0.25, 1.5, 8.0]);
    let cast = |src: Side<'_>, dst: Side<'_>, scales: &[f32]| {
        let copy = CacheCopy::new(src.layers(1..3), dst.layers(1..3)).cast(scales);
        submit(&rig, &[copy], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
    };
    let pairs = [(Dtype::BF16, Dtype::F8E4M3), (Dtype::F8E5M2, Dtype::F16), (Dtype::F32, Dtype::BF16)];
    for ((outer, inner), &tier) in pairs.into_iter().flat_map(|pair| tiers().iter().map(move |tier| (pair, tier))) {
        let scales = if inner == Dtype::BF16 { &[][..] } else { &scales };
        for pool in pools(&rig, inner) {
            let (src, plain) = (engine(&rig, tier, outer, 1), engine(&rig, Tier::System, inner, 2));
            let [through_plain, through_packed] = [&plain.cache, &pool.cache].map(|cache| {
                let dst = engine(&rig, tier, outer, 3);
                cast(src.blocks(&ALL), Side::blocks(cache, &SHUFFLED), scales);
                cast(Side::blocks(cache, &ALL), dst.blocks(&ALL), scales);
                [cache, &dst.cache].map(|cache| sums(&rig, Side::blocks(cache, &ALL).layers(1..3)))
            });
            assert_eq!(through_plain, through_packed, "{outer} in {tier} memory through {:?}", pool.cache);
        }
    }
}

#[test]
fn ranks_and_held_stages_fill_one_block_between_them() {
    let rig = Rig::shared();
    let src = engine(&rig, *tiers().last().unwrap(), Dtype::BF16, 4);
    let mut held = TransferOptions::default();
    held.held = true;
    for mut pool in pools(&rig, Dtype::BF16) {
        let cache = pool.cache.clone();
        let save = |head: u64| {
            let copy = |layer: u64| {
                let sides = [(&src.cache, &ALL), (&cache, &SHUFFLED)];
                let [from, to] = sides.map(|(cache, ids)| Side::blocks(cache, ids).heads(head..head + 1));
                CacheCopy::new(from.layers(layer..layer + 1), to.layers(layer..layer + 1)).stage(layer as u32)
            };
            rig.submit(&[0, 1, 2].map(copy), Order::Unordered, &held).unwrap()
        };
        let ranks = [save(0), save(1)];
        for layer in 0..2 {
            ranks.iter().for_each(|rank| rank.ready(layer, None).unwrap());
            ranks.iter().for_each(|rank| rank.wait_stage(layer, PATIENCE).unwrap());
            pool.model.expect(&src, &[ALL, SHUFFLED].map(|ids| Pick::blocks(ids).only(LAYER, 0..layer as u64 + 1)));
            pool.check(layer);
        }
        ranks[0].cancel().unwrap();
        ranks[1].ready(2, None).unwrap();
        assert_eq!(ranks.each_ref().map(|rank| rank.wait(PATIENCE).is_ok()), [false, true]);
        assert_eq!(ranks[0].statuses(2).unwrap(), [Some(ErrorKind::Cancelled); 4]);
        pool.model.expect(&src, &[ALL, SHUFFLED].map(|ids| Pick::blocks(ids).only(HEAD, 1..2)));
        pool.check("after a cancel");
    }
}

#[test]
fn a_held_save_by_layer_arrives() {
    let rig = Rig::shared();
    let mut held = TransferOptions::default();
    held.held = true;
    for (&tier, seed) in tiers().iter().zip(0..) {
        let mut pool = Packed::new(&rig, tiers()[tiers().len() / 2], Dtype::BF16, EXTENTS, None);
        let src = engine(&rig, tier, Dtype::BF16, seed);
        let copy = CacheCopy::new(src.blocks(&ALL), Side::blocks(&pool.cache, &SHUFFLED)).by_layer();
        let save = rig.submit(&[copy], Order::Unordered, &held).unwrap();
        save.ready(0, None).and_then(|()| save.wait_stage(0, PATIENCE)).unwrap();
        (1..3).try_for_each(|layer| save.ready(layer, None)).and_then(|()| save.wait(PATIENCE)).unwrap();
        pool.model.expect_blocks(&src, &ALL, &SHUFFLED);
        pool.check(tier);
    }
}

#[test]
fn blocks_go_to_a_file_and_come_back() {
    let (rig, folder) = (Rig::shared(), tempfile::tempdir().unwrap());
    let src = engine(&rig, Tier::System, Dtype::BF16, 5);
    for (index, pool) in pools(&rig, Dtype::BF16).enumerate() {
        let path = folder.path().join(index.to_string());
        let file = BlockFile::create(path, src.cache.layout(), &Default::default()).unwrap();
        run(&rig, src.blocks(&ALL), Side::blocks(&pool.cache, &ALL)).unwrap();
        run(&rig, Side::blocks(&pool.cache, &ALL[..3]), Side::blocks(&file, &ALL[..3])).unwrap();

        let mut back = Packed::new(&rig, pool.cache.tier(), Dtype::BF16, EXTENTS, None);
        let copy = CacheCopy::new(Side::blocks(&file, &ALL), Side::blocks(&back.cache, &SHUFFLED));
        let load = submit(&rig, &[copy], Order::Unordered).unwrap();
        assert!(load.wait(PATIENCE).is_err());
        assert_eq!(load.statuses(0).unwrap(), [None, None, None, Some(ErrorKind::NotFound)]);
        back.model.expect_blocks(&src, &ALL[..3], &SHUFFLED[..3]);
        back.check(index);
    }
}

#[test]
fn an_import_reads_what_the_exporter_wrote_and_a_writable_one_writes() {
    let rig = Rig::shared();
    let import = |cache: &Cache, access| {
        let export = remote::export(cache, None, access).unwrap();
        remote::import(&rig, None, export.bytes(), &export.fds()).unwrap()
    };
    let src = engine(&rig, *tiers().last().unwrap(), Dtype::BF16, 6);
    for pool in pools(&rig, Dtype::BF16) {
        let (theirs, mut dst) = (import(&pool.cache, Access::ReadOnly), engine(&rig, src.cache.tier(), Dtype::BF16, 7));
        assert_eq!((theirs.codec(), theirs.is_read_only()), (Codec::Lossless, true));
        run(&rig, src.blocks(&ALL), Side::blocks(&pool.cache, &ALL)).unwrap();
        run(&rig, Side::blocks(&theirs, &ALL), dst.blocks(&SHUFFLED)).unwrap();
        dst.expect_blocks(&src, &ALL, &SHUFFLED);
        dst.check("through an import");
        assert_eq!(theirs.stored_bytes(&ALL), pool.cache.stored_bytes(&ALL));
    }
    let mut pool = Packed::new(&rig, Tier::System, Dtype::BF16, EXTENTS, None);
    run(&rig, src.blocks(&ALL), Side::blocks(&import(&pool.cache, Access::Writable), &SHUFFLED)).unwrap();
    pool.model.expect_blocks(&src, &ALL, &SHUFFLED);
    pool.check("by an importer");
}

#[test]
fn the_counters_show_what_was_packed_and_what_it_came_to() {
    let _rig = Rig::shared();
    for (&tier, index) in tiers().iter().flat_map(|tier| (0..2 * tiers().len().min(2)).map(move |index| (tier, index)))
    {
        let own = crate::common::rig::context(|_| {});
        let (pool, src) = (pools(&own, Dtype::BF16).nth(index).unwrap(), engine(&own, tier, Dtype::BF16, 8));
        let roomy = Packed::new(&own, Tier::System, Dtype::BF16, EXTENTS, None).cache;
        for _ in 0..2 {
            run(&own, src.blocks(&ALL), Side::blocks(&pool.cache, &ALL)).unwrap();
        }
        // Neither of these packs anything.
        run(&own, Side::blocks(&pool.cache, &ALL), Side::blocks(&roomy, &ALL)).unwrap();
        run(&own, Side::blocks(&pool.cache, &ALL), src.blocks(&ALL)).unwrap();

        let route = Some(if tier == Tier::Device { Route::Kernel } else { Route::Cpu });
        let expected = [4 * roomy.layout().block_bytes(), roomy.stored_bytes(&ALL).unwrap().iter().sum()];
        let snapshot = own.snapshot("").unwrap();
        let sample = |name| snapshot.samples().iter().find(|each| (each.name, each.route) == (name, route)).unwrap();
        assert_eq!(
            ["packed_raw_bytes", "packed_bytes"].map(|name| sample(name).value),
            expected.map(|bytes| 2 * bytes)
        );
        assert_eq!(own.counter(Counter::PackedBytes, None), 2 * expected[1], "{tier} to {:?}", pool.cache);
    }
}
