//! Copies that take a few layers at a time.

use std::ops::Range;

use kvferry::{Tier, TransferOptions};

use super::copies::{in_tier, mirror};
use super::*;

/// A layer has 64 KiB in each block, so a chunk holds up to four.
const DEEP: Geometry = Geometry { blocks: 4, layers: 22, kv: 2, tokens: 16, heads: 4, dim: 256 };
const TAGS: [u64; 4] = [10, 11, 12, 13];

fn benches() -> impl Iterator<Item = (Bench, Tier)> {
    [(Bench::new(), Tier::System)].into_iter().chain(Bench::with_gpu().map(|bench| (bench, Tier::Device)))
}

fn saved(bench: &Bench, part: (u64, u64)) -> (Pool, BlockFile) {
    _ = std::fs::remove_file(bench.path());
    let (pool, file) = (bench.pool(NHD, DEEP, 1), bench.create(DEEP, part));
    bench.copy(Side::blocks(&pool, &ALL), Side::blocks(&file, &ALL).tags(&TAGS)).unwrap();
    (pool, file)
}

/// Runs a copy by layer, and waits for each stage before it lets the next go.
fn by_layer(bench: &Bench, src: Side<'_>, dst: Side<'_>, held: bool) -> Result<()> {
    let mut options = TransferOptions::default();
    options.held = held;
    let transfer = bench.context.submit(&[CacheCopy::new(src, dst).by_layer()], Order::Unordered, &options)?;
    for layer in 0..DEEP.layers as u32 {
        if held {
            transfer.ready(layer, None)?;
        }
        transfer.wait_stage(layer, None)?;
    }
    transfer.wait(None)
}

fn rows<'a>(file: &'a BlockFile, found: &'a kvferry::Cache, layer: u64, heads: Range<u64>) -> CacheCopy<'a> {
    let side = |cache| Side::blocks(cache, &ALL).layers(layer..layer + 1).heads(heads.clone());
    CacheCopy::new(side(file), side(found)).stage(layer as u32)
}

#[test]
fn a_load_by_layer_or_in_a_copy_for_each_layer_reads_each_chunk_once() {
    for (bench, tier) in benches() {
        // Parts of five layers are cut into chunks of three and two.
        for (part, is_one_copy) in [(0, 0), (5, 0), (8, 1), (1, 0)].into_iter().flat_map(|p| [(p, true), (p, false)]) {
            let ((pool, file), found) = (saved(&bench, part), bench.pool(NHD, DEEP, 2));
            let (target, before) = (in_tier(&bench, &found, tier), bench.io_bytes());
            if is_one_copy {
                by_layer(&bench, Side::blocks(&file, &ALL), Side::blocks(&target, &ALL), false).unwrap();
            } else {
                let copies = Vec::from_iter((0..DEEP.layers).map(|layer| rows(&file, &target, layer, 0..4)));
                bench.context.submit(&copies, Order::Unordered, &Default::default()).unwrap().wait(None).unwrap();
            }
            assert_eq!(bench.io_bytes() - before, pool.bytes().len() as u64, "{tier}, {part:?}, {is_one_copy}");
            if tier != Tier::System {
                mirror(&bench, &target, &found);
            }
            assert!(found.bytes() == pool.bytes(), "{tier}, {part:?}, {is_one_copy}");
        }
    }
}

#[test]
fn copies_that_share_a_read_fail_only_for_the_parts_that_they_need() {
    let bench = Bench::new();
    let ((pool, file), found) = (saved(&bench, (0, 2)), bench.pool(NHD, DEEP, 2));
    let half = |cache| Side::blocks(cache, &[2]).heads(0..2);
    bench.copy(half(&pool), half(&file).tags(&[99])).unwrap();
    let copies = [(0, 0..2), (0, 2..4), (1, 2..4), (1, 0..2)].map(|(layer, heads)| rows(&file, &found, layer, heads));
    let transfer = bench.context.submit(&copies, Order::Unordered, &Default::default()).unwrap();
    assert_fails(transfer.wait(None), ErrorKind::NotFound, &["block 2", "incomplete"]);
    let (all, lacking) = ([None; 4], [None, None, Some(ErrorKind::NotFound), None]);
    assert_eq!([0, 1, 2, 3].map(|copy| transfer.statuses(copy).unwrap()), [all, lacking, lacking, all]);
    let untouched = bench.pool(NHD, DEEP, 2);
    for row @ [block, layer, _, _, head] in (0..4).flat_map(|block| found.rows(block)) {
        let expected = if layer < 2 && (block != 2 || head < 2) { &pool } else { &untouched };
        assert!(found.row(row) == expected.row(row), "{row:?}");
    }
}

#[test]
fn a_held_load_by_layer_arrives() {
    let bench = Bench::new();
    let ((pool, file), found) = (saved(&bench, (0, 0)), bench.pool(NHD, DEEP, 2));
    by_layer(&bench, Side::blocks(&file, &ALL), Side::blocks(&found, &ALL), true).unwrap();
    assert!(found.bytes() == pool.bytes());
}

#[test]
fn a_save_by_layer_goes_in_whole_parts_and_if_held_needs_parts_of_one_layer() {
    for (bench, tier) in benches() {
        for (part_layers, held) in [0, 1, 5, 8].into_iter().flat_map(|layers| [(layers, false), (layers, true)]) {
            let ((old, file), new) = (saved(&bench, (part_layers, 0)), bench.pool(NHD, DEEP, 2));
            let (source, stored) = (in_tier(&bench, &new, tier), Side::blocks(&file, &ALL).tags(&[1, 2, 3, 4]));
            let result = by_layer(&bench, Side::blocks(&source, &ALL), stored, held);
            let is_refused = held && part_layers != 1;
            match is_refused {
                true => assert_fails(result, ErrorKind::InvalidArgument, &["smaller part_layers"]),
                false => result.unwrap(),
            }
            assert_eq!(bench.read_back(&file, if is_refused { &old } else { &new }), [None; 4]);
        }
    }
}
