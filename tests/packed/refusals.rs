//! What a packed pool cannot do is refused by its cause, before any write.

use fastrand::Rng;
use kvferry::blockfile::BlockFile;
use kvferry::remote::{self, Access};
use kvferry::{AllocateOptions, Cache, CacheCopy, Codec, Dtype, ErrorKind, Order, Route, Side, Tier, TransferOptions};

use crate::common::driver::Lane;
use crate::common::oracle::{Extents, Pick};
use crate::common::pool::{Listed, Pool, run, submit};
use crate::common::rig::{Rig, invalid, refused};
use crate::pool::{Packed, SHEETS, raw, within};

const EXTENTS: Extents = [4, 2, 2, 16, 2, 64];

fn source(rig: &Rig, tier: Tier) -> Pool {
    raw(rig, tier, SHEETS, Dtype::BF16, EXTENTS, &mut Rng::with_seed(1))
}

#[track_caller]
fn unsupported<T: std::fmt::Debug>(result: kvferry::Result<T>, words: &[&str]) {
    refused(result, ErrorKind::Unsupported, words);
}

#[test]
fn a_write_of_less_than_all_tokens_and_kv_is_refused_even_where_values_are_kept_raw() {
    let rig = Rig::shared();
    for dtype in [Dtype::BF16, Dtype::I16] {
        let mut pool = Packed::new(&rig, Tier::System, dtype, EXTENTS, None);
        let src = raw(&rig, Tier::System, SHEETS, dtype, EXTENTS, &mut Rng::with_seed(1));
        let (from, to, slots) = (src.blocks(&[0, 1]), Side::blocks(&pool.cache, &[2, 3]), Vec::from_iter(0..32i64));
        invalid(run(&rig, from.clone().tokens(0..31), to.clone().tokens(0..31)), &["0..31", "whole blocks of 16"]);
        invalid(run(&rig, from.clone().tokens(0..16), to.clone().tokens(8..24)), &["8..24"]);
        invalid(run(&rig, from.clone().kv(1..2), to.kv(1..2)), &["kv is 1..2", "all 2 kv"]);
        invalid(run(&rig, from, Side::slots(&pool.cache, &slots)), &["slots", "block ids"]);
        unsupported(pool.cache.locate(0, 0, 0), &["no addresses"]);
        pool.check(dtype);
    }
}

#[test]
fn options_that_make_no_pool_are_refused() {
    let rig = Rig::shared();
    let src = source(&rig, Tier::System);
    let mut only_budget = AllocateOptions::default();
    only_budget.budget_bytes = 1 << 30;
    invalid(Cache::allocate(&rig, src.cache.layout(), Tier::Device, &within(None)), &["tier is device"]);
    invalid(Cache::allocate(&rig, src.cache.layout(), Tier::System, &only_budget), &["budget_bytes", "codec"]);
    invalid(remote::allocate_shared_with(&rig, src.cache.layout(), Tier::System, &only_budget), &["budget_bytes"]);
    for options in [within(None), only_budget] {
        invalid(rig.allocate(4096, Tier::System, &options), &["only a cache can be packed"]);
    }
    invalid(Codec::try_from(2), &["codec is 2"]);
}

#[test]
fn stored_bytes_checks_its_ids_and_serves_any_memory() {
    let (rig, folder) = (Rig::shared(), tempfile::tempdir().unwrap());
    let (src, pool) = (source(&rig, Tier::System), Packed::new(&rig, Tier::System, Dtype::BF16, EXTENTS, None));
    assert_eq!(src.cache.stored_bytes(&[3, 3]).unwrap(), [16384; 2]);
    assert_eq!(pool.cache.stored_bytes(&[0i64; 0]).unwrap(), [0u64; 0]);
    invalid(pool.cache.stored_bytes(&[0, 4]), &["blocks[1] is 4"]);
    let file = BlockFile::create(folder.path().join("f"), src.cache.layout(), &Default::default()).unwrap();
    unsupported(file.stored_bytes(&[0]), &["file cache"]);
}

#[test]
fn a_capture_and_a_route_that_cannot_pack_are_refused() {
    let Some(rig) = Rig::alone().gpu() else { return };
    let (src, lane) = (source(&rig, Tier::Device), Lane::new());
    for mut pool in [Packed::new(&rig, Tier::Pinned, Dtype::BF16, EXTENTS, None), chained(&rig, Tier::Pinned)] {
        let [engine, packed] = [&src.cache, &pool.cache].map(|cache| Side::blocks(cache, &[0]));
        for copy in [CacheCopy::new(engine.clone(), packed.clone()), CacheCopy::new(packed, engine)] {
            unsupported(submit(&rig, &[copy.clone().route(Route::Plain)], Order::Unordered), &["plain was demanded"]);
            lane.capture(|| unsupported(submit(&rig, &[copy], Order::On(lane.stream())), &["captured in a graph"]));
        }
        pool.check("after refusals");
    }
}

fn chained(rig: &Rig, tier: Tier) -> Packed {
    Packed::chained(rig, tier, Dtype::BF16, EXTENTS)
}

#[test]
fn a_pool_with_a_budget_refuses_writes_that_it_cannot_measure_whole() {
    let (rig, folder) = (Rig::shared(), tempfile::tempdir().unwrap());
    let (src, mut pool) = (source(&rig, Tier::System), chained(&rig, Tier::System));
    let (to, mut held) = (Side::blocks(&pool.cache, &[0]), TransferOptions::default());
    held.held = true;
    let by_layer = CacheCopy::new(src.blocks(&[0]), to.clone()).by_layer();
    unsupported(rig.submit(&[by_layer], Order::Unordered, &held), &["budget", "held layers"]);
    let file = BlockFile::create(folder.path().join("f"), src.cache.layout(), &Default::default()).unwrap();
    unsupported(run(&rig, Side::blocks(&file, &[0]), to.clone()), &["budget", "only from memory"]);
    unsupported(remote::export(&pool.cache, None, Access::Writable), &["budget", "read-only"]);
    if rig.device().is_some() {
        let on_device = Pick { on_device: true, ..Pick::blocks([0]) };
        unsupported(run(&rig, Listed::new(&rig, &on_device).side(&src.cache), to), &["budget", "ids on the GPU"]);
    }
    pool.check("after refusals");
}
