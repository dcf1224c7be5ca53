//! Exact bytes between files and every tier, in random layouts, parts and ranges.

use std::ops::Range;
use std::os::fd::AsFd;
use std::time::Duration;

use fastrand::Rng;
use kvferry::{Cache, ContextOptions, Counter, DeviceIds, Stream, Tier};

use super::*;

fn random_axes(rng: &mut Rng) -> String {
    let mut axes = ["block", "layer", "kv", "token", "head"];
    rng.shuffle(&mut axes);
    axes.join(" ") + " dim"
}

fn random_range(rng: &mut Rng, extent: u64) -> Range<u64> {
    let start = rng.u64(..extent);
    if rng.bool() { 0..extent } else { start..rng.u64(start + 1..=extent) }
}

pub fn shuffled(rng: &mut Rng, count: u64) -> Vec<i64> {
    let mut ids = Vec::from_iter(0..count as i64);
    rng.shuffle(&mut ids);
    ids
}

/// A block file with random parts, or a caller's own file in a random layout.
fn random_file(bench: &Bench, rng: &mut Rng, geometry: Geometry) -> BlockFile {
    if rng.u8(..4) == 0 {
        let (own, layout) =
            (tempfile::tempfile().unwrap(), Layout::parse(&random_axes(rng), Dtype::BF16, geometry).unwrap());
        own.set_len(layout.buffer_bytes() + 6).unwrap();
        return BlockFile::from_descriptor(own.as_fd(), 6, &layout).unwrap();
    }
    let mut options = parts((rng.u64(..=geometry.layers), rng.u64(..=geometry.heads)));
    (options.overwrite, options.buffered) = (true, rng.u8(..4) == 0);
    BlockFile::create(bench.folder.path().join(rng.u64(..).to_string()), &layout(geometry), &options).unwrap()
}

/// Copies all of one cache to another of the same geometry.
pub fn mirror(bench: &Bench, src: &Cache, dst: &Cache) {
    let ids = Vec::from_iter(0..src.layout().geometry().blocks as i64);
    bench.copy(Side::blocks(src, &ids), Side::blocks(dst, &ids)).unwrap();
}

pub fn in_tier(bench: &Bench, pool: &Pool, tier: Tier) -> Cache {
    if tier == Tier::System {
        return Cache::clone(pool);
    }
    let cache = Cache::allocate(&bench.context, pool.layout(), tier, &Default::default()).unwrap();
    mirror(bench, pool, &cache);
    cache
}

/// Memory to a file, perhaps on to a file of another block size, and some of that back to memory of a third.
fn check_seed(bench: &Bench, seed: u64, tier: Tier) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let (layers, kv, heads, tokens) = (rng.u64(1..6), rng.u64(1..3), rng.u64(1..5), 12 * rng.u64(1..3));
    // The largest rows have parts cut along each axis in turn, and a job cut into several pieces.
    let dim = [1, 33, 64, 512, 1024, rng.u64(4000..50_000)][rng.usize(..if seed.is_multiple_of(4) { 6 } else { 5 })];
    let geometry = |rng: &mut Rng| {
        let per_block = [1, 2, 3, 4, 6, 12][rng.usize(..6)];
        Geometry { blocks: tokens / per_block, layers, kv, tokens: per_block, heads, dim }
    };
    let (first, second, third, last) = (geometry(rng), geometry(rng), geometry(rng), geometry(rng));
    let (source, source_ids) = (bench.pool(&random_axes(rng), first, seed), shuffled(rng, first.blocks));
    let (mut file, mut ids, mut held) = (random_file(bench, rng, second), shuffled(rng, second.blocks), second);
    bench.copy(Side::blocks(&in_tier(bench, &source, tier), &source_ids), Side::blocks(&file, &ids))?;
    if rng.bool() {
        let (next, next_ids) = (random_file(bench, rng, third), shuffled(rng, third.blocks));
        bench.copy(Side::blocks(&file, &ids), Side::blocks(&next, &next_ids))?;
        (file, ids, held) = (next, next_ids, third);
    }

    let ranges = [layers, kv, tokens, heads].map(|extent| random_range(rng, extent));
    let narrow = |side| {
        Side::layers(side, ranges[0].clone()).kv(ranges[1].clone()).tokens(ranges[2].clone()).heads(ranges[3].clone())
    };
    let (mut order, by_slots) = (Vec::from_iter(0..tokens), rng.u8(..3) == 0);
    if by_slots {
        rng.shuffle(&mut order[..tokens as usize / 2]);
    }
    let slot = |token: &u64| ids[(token / held.tokens) as usize] * held.tokens as i64 + (token % held.tokens) as i64;
    let (slots, axes, found_ids) =
        (Vec::from_iter(order.iter().map(slot)), random_axes(rng), shuffled(rng, last.blocks));
    let (found, mut expected) = (bench.pool(&axes, last, !seed), bench.pool(&axes, last, !seed));
    let target = in_tier(bench, &found, tier);
    let src = if by_slots { Side::slots(&file, &slots) } else { Side::blocks(&file, &ids) };
    bench.copy(narrow(src), narrow(Side::blocks(&target, &found_ids)))?;
    if tier != Tier::System {
        mirror(bench, &target, &found);
    }

    for (position, &block) in (0..).zip(&found_ids) {
        for row @ [_, layer, kv, token, head] in found.rows(block as u64) {
            let token = position * last.tokens + token;
            if ranges.iter().zip([layer, kv, token, head]).all(|(range, at)| range.contains(&at)) {
                let token = order[token as usize];
                let block = source_ids[(token / first.tokens) as usize] as u64;
                expected.set_row(row, source.row([block, layer, kv, token % first.tokens, head]));
            }
        }
    }
    assert!(found.bytes() == expected.bytes(), "seed {seed}, {tier}: wrong bytes");
    Ok(())
}

fn check_seeds(seeds: Range<u64>, tier: Tier, context: &Context) {
    for seed in seeds {
        check_seed(&Bench::on(context.clone()), seed, tier)
            .unwrap_or_else(|cause| panic!("seed {seed}, {tier}: {cause}"));
    }
}

#[test]
fn random_copies_match_the_oracle() {
    check_seeds(0..120, Tier::System, &Bench::new().context);
}

#[test]
fn the_least_staging_serves_many_threads() {
    let mut options = ContextOptions::default();
    (options.staging_bytes, options.threads) = (1 << 20, 8);
    let context = Context::new(None, &options).unwrap();
    check_seeds(1000..1040, Tier::System, &context);
    assert!(context.counter(Counter::StagingPeakBytes, None) <= 1 << 20);
}

#[test]
fn random_copies_match_the_oracle_on_the_gpu() {
    let Some(bench) = Bench::with_gpu() else { return };
    check_seeds(2000..2040, Tier::Device, &bench.context);
    check_seeds(3000..3010, Tier::Pinned, &bench.context);
    check_seeds(4000..4005, Tier::System, &bench.context);
}

#[test]
fn streams_order_file_transfers_and_their_waits_report_bad_blocks() {
    let Some(bench) = Bench::with_gpu() else { return };
    let (context, options, on) = (&bench.context, Default::default(), Order::On(Stream::LEGACY));
    let (gpu, file) = (in_tier(&bench, &bench.pool(NHD, SMALL, 1), Tier::Device), bench.create(SMALL, (1, 1)));
    let (blocks, stored) = (Side::blocks(&gpu, &[0, 1, 2]), Side::blocks(&file, &[0, 1, 2]));
    let filling = context.fill(&blocks, Pattern::Random(5), on, &options).unwrap();
    let saving =
        context.submit(&[CacheCopy::new(blocks.clone(), stored.clone())], Order::After(Stream::LEGACY), &options);
    saving.unwrap().wait(None).and(filling.wait(None)).unwrap();
    context.verify(&stored, Pattern::Random(5), Order::Unordered).unwrap();

    let wiping = context.fill(&blocks, Pattern::Constant(0), on, &options).unwrap();
    let loading =
        context.submit(&[CacheCopy::new(Side::blocks(&file, &ALL), Side::blocks(&gpu, &ALL))], on, &options).unwrap();
    assert_fails(loading.wait_stream(Stream::PER_THREAD, None), ErrorKind::NotFound, &["block 3", "never written"]);
    context.verify(&blocks, Pattern::Random(5), on).and(wiping.wait(None)).unwrap();
}

#[test]
fn ids_that_the_gpu_holds_name_file_blocks_with_their_tags() {
    let Some(bench) = Bench::with_gpu() else { return };
    let (pool, file) = (bench.pool(NHD, SMALL, 1), bench.create(SMALL, (0, 0)));
    let table = bench.context.allocate(16, Tier::Pinned, &Default::default()).unwrap();
    // SAFETY: the buffer has room for four ids, and outlives the transfer.
    let ids = unsafe {
        table.as_ptr().cast::<[i32; 4]>().write([0, -1, 2, 3]);
        DeviceIds::from_i32(table.as_ptr().cast(), 4)
    };
    bench.copy(Side::blocks(&pool, &ALL), Side::blocks(&file, ids).tags(&[10, 11, 12, 13])).unwrap();
    use kvferry::blockfile::BlockState::{Complete, Empty};
    assert_eq!(file.list(0..4).unwrap(), [Complete(Some(10)), Empty, Complete(Some(12)), Complete(Some(13))]);
    assert_eq!(bench.read_back(&file, &pool), [None, Some(ErrorKind::NotFound), None, None]);
}

#[test]
fn unaligned_buffers_and_block_sizes_move_exactly() {
    let one_row = Geometry { blocks: 3, layers: 1, kv: 1, tokens: 1, heads: 1, dim: 3_098_112 / 2 };
    for geometry in [one_row, Geometry { layers: 3, tokens: 16, dim: 32_272, ..one_row }] {
        let bench = Bench::new();
        let (pool, file) = (bench.pool(NHD, geometry, 1), bench.create(geometry, (0, 0)));
        assert_eq!(file.layout().block_bytes(), 3_098_112);
        mirror(&bench, &pool, &file);
        assert_eq!(bench.read_back(&file, &pool), [None; 3]);
    }
}

#[test]
fn fills_verifies_and_checksums_agree_with_memory() {
    let bench = Bench::new();
    let geometry = Geometry { layers: 6, tokens: 16, dim: 520, ..SMALL };
    let (pool, file) = (bench.pool(HND, geometry, 1), bench.create(geometry, (4, 3)));
    let (memory, disk) = (Side::blocks(&pool, &[3, 0, 2]), Side::blocks(&file, &[3, 0, 2]));
    for pattern in [Pattern::Sequence, Pattern::Constant(7), Pattern::Random(3)] {
        bench.fill(&disk, pattern).unwrap();
        bench.context.verify(&disk, pattern, Order::Unordered).unwrap();
    }
    bench.fill(&memory, Pattern::Random(3)).unwrap();
    assert_eq!(bench.read_back(&file, &pool), [None, Some(ErrorKind::NotFound), None, None]);
    let checksum = |side: Side<'_>| bench.context.checksum(&side, Order::Unordered);
    assert_eq!(checksum(disk.clone()).unwrap(), checksum(memory.clone()).unwrap());
    assert_eq!(
        checksum(disk.clone().layers(1..5).heads(2..4)).unwrap(),
        checksum(memory.layers(1..5).heads(2..4)).unwrap()
    );
    assert_fails(bench.context.verify(&disk, Pattern::Random(4), Order::Unordered), ErrorKind::Corrupt, &["block 3"]);
    assert_fails(checksum(Side::blocks(&file, &[0, 1])), ErrorKind::NotFound, &["block 1"]);
}

#[test]
fn casts_into_and_out_of_files_equal_those_in_memory() {
    let bench = Bench::new();
    let (source, expected) = (bench.pool(NHD, SMALL, 1), bench.pool(NHD, SMALL, 2));
    let narrow = Layout::parse("nhd", Dtype::F8E4M3, SMALL).unwrap();
    let memory = Cache::allocate(&bench.context, &narrow, Tier::System, &Default::default()).unwrap();
    let small = BlockFile::create(bench.folder.path().join("fp8"), &narrow, &parts((1, 2))).unwrap();
    let wide = bench.create(SMALL, (3, 0));
    let scales = [0.5, 1.0, 2.0, 3.0, 4.0, 0.25, 8.0, 100.0];
    for (src, dst) in [(&*source, &memory), (&memory, &*expected), (&*source, &*small), (&*small, &*wide)] {
        let copy = CacheCopy::new(Side::blocks(src, &ALL), Side::blocks(dst, &ALL)).cast(&scales);
        bench.context.submit(&[copy], Order::Unordered, &Default::default()).unwrap().wait(None).unwrap();
    }
    assert_eq!(bench.read_back(&wide, &expected), [None; 4]);
}

#[test]
fn a_cancelled_write_says_which_blocks_arrived() {
    let bench = Bench::new();
    let geometry = Geometry { blocks: 256, dim: 1024, ..SMALL };
    let (pool, file, ids) = (bench.pool(NHD, geometry, 1), bench.create(geometry, (0, 0)), Vec::from_iter(0..256i64));
    let transfer = bench.submit(Side::blocks(&pool, &ids), Side::blocks(&file, &ids)).unwrap();
    _ = transfer.wait(Some(Duration::from_millis(3)));
    transfer.cancel().unwrap();
    _ = transfer.wait(None);
    let arrived = |statuses: Vec<Option<ErrorKind>>| Vec::from_iter(statuses.iter().map(Option::is_none));
    assert_eq!(arrived(bench.read_back(&file, &pool)), arrived(transfer.statuses(0).unwrap()));
}
