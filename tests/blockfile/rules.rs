//! Parts, tags and generations, and blocks that fail alone.

use std::os::unix::fs::FileExt;

use kvferry::blockfile::BlockState::{Complete, Empty, Incomplete};

use super::*;
use ErrorKind::{Corrupt, InvalidArgument, NotFound};

/// Where a `SMALL` block starts in a file with one part a block.
pub fn payload(block: u64) -> u64 {
    8192 + 4096 * block
}

pub fn raw(bench: &Bench) -> std::fs::File {
    std::fs::File::options().read(true).write(true).open(bench.path()).unwrap()
}

#[test]
fn ranks_in_their_own_contexts_write_one_block_layer_by_layer() {
    let bench = Bench::new();
    let (pool, file) = (bench.pool(NHD, SMALL, 1), bench.create(SMALL, (1, 1)));
    for round in 0..20 {
        let tags = [0, 1, 2, 3].map(|block| 10 * round + block);
        std::thread::scope(|scope| {
            for head in 0..4 {
                let (pool, file, tags) = (&pool, &file, &tags);
                scope.spawn(move || {
                    let rank = Bench::new();
                    for layer in 0..4 {
                        let part = |cache| Side::blocks(cache, &ALL).layers(layer..layer + 1).heads(head..head + 1);
                        rank.copy(part(pool), part(file).tags(tags)).unwrap();
                    }
                });
            }
        });
        assert_eq!(file.list(0..4).unwrap(), tags.map(|tag| Complete(Some(tag))));
    }
    assert_eq!(bench.read_back(&file, &pool), [None; 4]);
}

#[test]
fn writes_of_less_than_a_part_are_refused_and_write_nothing() {
    let bench = Bench::new();
    let (pool, file) = bench.filled((2, 2));
    let other = bench.pool(NHD, SMALL, 2);
    type Narrow = fn(Side<'_>) -> Side<'_>;
    let cases: [(Narrow, &str); 5] = [
        (|side| side.layers(0..3), "layers 0..3, but the file stores parts of 2 layers"),
        (|side| side.heads(1..4), "heads 1..4, but the file stores parts of 2 heads"),
        (|side| side.kv(0..1), "kv 0..1"),
        (|side| side.tokens(0..15), "block 3: the write covers tokens 0..3"),
        (|side| side.tokens(1..16), "block 0: the write covers tokens 1..4"),
    ];
    for (narrow, words) in cases {
        let dst = narrow(Side::blocks(&file, &ALL).tags(&[1, 2, 3, 4]));
        assert_fails(bench.submit(narrow(Side::blocks(&other, &ALL)), dst), InvalidArgument, &[words]);
    }
    assert_fails(
        bench.fill(&Side::blocks(&file, &ALL).layers(0..2), Pattern::Constant(0)),
        InvalidArgument,
        &["no tags"],
    );
    assert_fails(
        bench.submit(Side::blocks(&other, &[0]), Side::slots(&file, &[0, 1, 3, 2])),
        InvalidArgument,
        &["tokens"],
    );
    assert_fails(bench.submit(Side::blocks(&other, &[0, 1]), Side::blocks(&file, &[2, 2])), InvalidArgument, &["race"]);
    assert_fails(bench.submit(Side::blocks(&file, &[0, 1]), Side::blocks(&file, &[1, 2])), InvalidArgument, &["race"]);
    assert_eq!(bench.read_back(&file, &pool), [None; 4]);
}

#[test]
fn a_new_tag_voids_the_older_parts() {
    let bench = Bench::new();
    let (mut pool, file) = bench.filled((2, 0));
    let newer = bench.pool(NHD, SMALL, 2);
    let half = |cache, layers| Side::blocks(cache, &[1]).layers(layers);
    bench.copy(half(&newer, 0..2), half(&file, 0..2).tags(&[0])).unwrap();
    assert_eq!(file.list(0..2).unwrap(), [Complete(None), Incomplete(Some(0))]);
    assert_eq!(bench.read_back(&file, &pool), [None, Some(NotFound), None, None]);
    let checksum = |side| bench.context.checksum(&side, Order::Unordered);
    assert_eq!(checksum(half(&file, 0..2)).unwrap(), checksum(half(&newer, 0..2)).unwrap());
    assert_fails(checksum(half(&file, 2..4)), NotFound, &["block 1", "incomplete", "layers 2..4"]);

    // The rest may come after a restart.
    file.close(None).unwrap();
    let reopened = bench.open().unwrap();
    bench.copy(half(&newer, 2..4), half(&reopened, 2..4).tags(&[0])).unwrap();
    newer.rows(1).for_each(|row| pool.set_row(row, newer.row(row)));
    assert_eq!(bench.read_back(&reopened, &pool), [None; 4]);
}

#[test]
fn each_bad_block_fails_by_position_with_its_reason() {
    let bench = Bench::new();
    let (pool, file) = bench.filled((0, 0));
    bench.copy(Side::blocks(&pool, &[1, 2]), Side::blocks(&file, &[1, 2]).tags(&[11, 12])).unwrap();
    file.discard(&[3]).unwrap();
    assert_eq!(file.list(0..4).unwrap(), [Complete(None), Complete(Some(11)), Complete(Some(12)), Empty]);
    let found = bench.pool(HND, SMALL, 2);
    let transfer =
        bench.submit(Side::blocks(&file, &[3, 2, 1, 0]).tags(&[13, 12, 7, 0]), Side::blocks(&found, &ALL)).unwrap();
    assert_fails(transfer.wait(None), NotFound, &["cache.kvf", "3 of 4"]);
    for (position, words) in [(0, "block 3: it was never written"), (2, "tag 11, but tag 7"), (3, "no tag, but tag 0")]
    {
        assert_fails::<()>(Err(transfer.reason(0, position).unwrap().unwrap()), NotFound, &[words]);
    }
    assert!(transfer.reason(0, 1).unwrap().is_none() && found.block(1) == pool.block(2));
}

#[test]
fn a_flipped_bit_and_swapped_blocks_fail_and_the_rest_arrive() {
    let bench = Bench::new();
    let (pool, file) = bench.filled((0, 0));
    let mut flipped = pool.block(0);
    flipped[4095] ^= 0x80;
    raw(&bench).write_all_at(&flipped, payload(0)).unwrap();
    assert_eq!(bench.read_back(&file, &pool), [Some(Corrupt), None, None, None]);
    raw(&bench).write_all_at(&pool.block(1), payload(3)).unwrap();
    raw(&bench).write_all_at(&pool.block(3), payload(1)).unwrap();
    assert_eq!(bench.read_back(&file, &pool), [Some(Corrupt), Some(Corrupt), None, Some(Corrupt)]);
}

#[test]
fn damage_does_not_spread_to_another_file() {
    let (bench, other) = (Bench::new(), Bench::new());
    let (pool, file) = bench.filled((0, 0));
    raw(&bench).write_all_at(b"damage", payload(2)).unwrap();
    let doubled = other.create(Geometry { blocks: 2, tokens: 8, ..SMALL }, (1, 1));
    let transfer = bench.submit(Side::blocks(&file, &ALL), Side::blocks(&doubled, &[1, 0])).unwrap();
    assert_fails(transfer.wait(None), Corrupt, &["block 2: it is damaged"]);
    assert_eq!(transfer.statuses(0).unwrap(), [None, Some(Corrupt)]);
    assert_eq!(doubled.list(0..2).unwrap(), [Empty, Complete(None)]);

    // Within one file, too, a block whose source is bad keeps what it held.
    assert_fails(bench.copy(Side::blocks(&file, &[2]), Side::blocks(&file, &[0])), Corrupt, &["block 2"]);
    assert_eq!(bench.read_back(&file, &pool), [None, None, Some(Corrupt), None]);
}

#[test]
fn a_reader_beside_a_writer_sees_one_version_or_an_error() {
    let bench = Bench::new();
    let geometry = Geometry { blocks: 1, dim: 8192, ..SMALL };
    let (file, pools) = (bench.create(geometry, (1, 1)), [1, 2].map(|seed| bench.pool(NHD, geometry, seed)));
    let (reader, found) = (BlockFile::open(bench.path(), &read_only()).unwrap(), bench.pool(NHD, geometry, 3));
    // Out of order, so that the block is read in several runs.
    let slots = [3, 1, 2, 0];
    let read = || bench.copy(Side::slots(&reader, &slots), Side::slots(&found, &slots));
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for round in 0..40 {
                bench.copy(Side::blocks(&pools[round % 2], &[0]), Side::blocks(&file, &[0])).unwrap();
                std::thread::sleep(std::time::Duration::from_micros(200 * round as u64));
            }
        });
        while !writer.is_finished() {
            assert!(read().is_err() || pools.iter().any(|pool| pool.bytes() == found.bytes()));
        }
    });
    assert!(read().is_ok() && found.bytes() == pools[1].bytes());
}

#[test]
fn two_handles_to_one_file_race_but_a_copy_of_it_does_not() {
    let bench = Bench::new();
    let (_pool, file) = bench.filled((0, 0));
    let reader = BlockFile::open(bench.path(), &read_only()).unwrap();
    let swap = |src| bench.submit(Side::blocks(src, &[0, 1]), Side::blocks(&file, &[1, 0]));
    assert_fails(swap(&reader), InvalidArgument, &["race"]);
    let spare = bench.path().with_extension("spare");
    std::fs::copy(bench.path(), &spare).unwrap();
    let spare = BlockFile::open(spare, &read_only()).unwrap();
    swap(&spare).unwrap().wait(None).unwrap();
}

#[test]
fn tags_follow_whole_blocks_that_arrive_unchanged_in_another_file() {
    let (bench, other) = (Bench::new(), Bench::new());
    let (pool, file) = bench.filled((0, 0));
    bench.copy(Side::blocks(&pool, &[0, 1, 2]), Side::blocks(&file, &[0, 1, 2]).tags(&[0, 11, 12])).unwrap();
    let spare = other.create(SMALL, (1, 2));
    let tags_after = |src: Side<'_>, dst: Side<'_>| {
        spare.discard(&ALL).and(bench.copy(src, dst)).unwrap();
        spare.list(0..4).unwrap()
    };
    let reversed = tags_after(Side::blocks(&file, &ALL), Side::blocks(&spare, &[3, 2, 1, 0]));
    assert_eq!(reversed, [None, Some(12), Some(11), Some(0)].map(Complete));
    let first = || Side::blocks(&spare, &[0]);
    assert_eq!(tags_after(Side::blocks(&file, &[1]), first().tags(&[5]))[0], Complete(Some(5)));
    assert_eq!(tags_after(Side::slots(&file, &[4, 5, 6, 7]), first())[0], Complete(Some(11)));
    assert_eq!(tags_after(Side::slots(&file, &[4, 5, 7, 6]), first())[0], Complete(None));
    assert_eq!(tags_after(Side::blocks(&file, &[1, 2]).tokens(2..6), first())[0], Complete(None));

    drop(spare);
    let halves = Layout::parse("operational", Dtype::F16, SMALL).unwrap();
    let cast = BlockFile::create(other.path(), &halves, &lifecycle::overwriting()).unwrap();
    let copy = CacheCopy::new(Side::blocks(&file, &[1]), Side::blocks(&cast, &[0])).cast(&[]);
    bench.context.submit(&[copy], Order::Unordered, &Default::default()).unwrap().wait(None).unwrap();
    assert_eq!(cast.list(0..1).unwrap(), [Complete(None)]);
}
