//! Creating, opening and closing.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use kvferry::TransferOptions;

use super::*;
use ErrorKind::{Busy, Corrupt, InvalidArgument, Io, NotFound, Timeout};

pub fn overwriting() -> CreateOptions<'static> {
    let mut options = CreateOptions::default();
    options.overwrite = true;
    options
}

#[test]
fn a_restart_reads_another_layout_but_not_under_another_identity() {
    let bench = Bench::new();
    let (pool, mut options) = (bench.pool(NHD, SMALL, 1), parts((2, 1)));
    options.identity = "llama\n@1";
    let file = BlockFile::create(bench.path(), pool.layout(), &options).unwrap();
    bench.copy(Side::blocks(&pool, &ALL), Side::blocks(&file, &ALL)).and(file.close(None)).unwrap();
    let open = |identity| {
        let mut options = OpenOptions::default();
        options.identity = identity;
        BlockFile::open(bench.path(), &options)
    };
    assert_fails(open(Some("qwen")), InvalidArgument, &[r#""qwen""#, r#""llama\n@1""#]);
    assert_fails(open(Some("")), InvalidArgument, &["identity"]);
    for identity in [None, Some(options.identity)] {
        let file = open(identity).unwrap();
        assert_eq!((file.identity(), file.part(), file.layout()), (options.identity, (2, 1), &layout(SMALL)));
        assert_eq!(bench.read_back(&file, &pool), [None; 4]);
    }
}

#[test]
fn one_handle_writes_and_any_number_read() {
    let bench = Bench::new();
    let (pool, file) = bench.filled((0, 0));
    assert_fails(bench.open(), Busy, &["another handle"]);
    assert_fails(BlockFile::create(bench.path(), pool.layout(), &overwriting()), Busy, &["another handle"]);
    let reader = BlockFile::open(bench.path(), &read_only()).unwrap();
    assert_eq!(bench.read_back(&reader, &pool), [None; 4]);
    assert_fails(bench.fill(&Side::blocks(&reader, &[0]), Pattern::Sequence), InvalidArgument, &["read-only"]);
    assert_fails(reader.discard(&[0]), InvalidArgument, &["read-only"]);
    drop(file);
    bench.open().unwrap();
}

#[test]
fn create_reserves_its_space_and_overwrites_only_when_asked() {
    let bench = Bench::new();
    fs::write(bench.path(), "precious").unwrap();
    assert_fails(BlockFile::create(bench.path(), &layout(SMALL), &Default::default()), InvalidArgument, &["exists"]);
    let huge = layout(Geometry { blocks: 1 << 24, dim: 1 << 15, ..SMALL });
    assert_fails(BlockFile::create(bench.path(), &huge, &overwriting()), Io, &["bytes"]);
    assert_eq!(fs::read(bench.path()).unwrap(), b"precious");
    assert_eq!(fs::read_dir(&bench.folder).unwrap().count(), 1);

    BlockFile::create(bench.path(), &layout(Geometry { blocks: 1000, ..SMALL }), &overwriting()).unwrap();
    let found = fs::metadata(bench.path()).unwrap();
    assert!(found.len() > 1000 * 4096 && found.blocks() * 512 >= found.len(), "{found:?}");
    assert_eq!(fs::read_dir(&bench.folder).unwrap().count(), 1);
}

#[test]
fn bad_arguments_are_named_and_leave_no_file() {
    let bench = Bench::new();
    let create = |options| BlockFile::create(bench.path(), &layout(SMALL), &options);
    assert_fails(create(parts((5, 0))), InvalidArgument, &["part_layers is 5", "4 layers"]);
    assert_fails(create(parts((0, u64::MAX))), InvalidArgument, &["part_heads"]);
    let (long, mut options) = ("x".repeat(2049), CreateOptions::default());
    options.identity = &long;
    assert_fails(create(options), InvalidArgument, &["identity has 2049 bytes"]);
    assert_fails(bench.open(), NotFound, &["cache.kvf"]);

    let (pool, file) = bench.filled((0, 0));
    assert_fails(file.list(2..5), InvalidArgument, &["2..5", "4 blocks"]);
    assert_fails(file.discard(&[0, 4]), InvalidArgument, &["blocks[1] is 4"]);
    assert_fails(BlockFile::try_from(&*pool), InvalidArgument, &["not a file"]);
    assert_eq!(bench.read_back(&file, &pool), [None; 4]);
}

#[test]
fn a_row_larger_than_the_staging_is_refused() {
    let mut options = kvferry::ContextOptions::default();
    options.staging_bytes = 1 << 20;
    let bench = Bench::on(Context::new(None, &options).unwrap());
    let file = bench.create(Geometry { blocks: 1, layers: 1, kv: 1, tokens: 1, heads: 1, dim: 1 << 20 }, (0, 0));
    assert_fails(bench.fill(&Side::blocks(&file, &[0]), Pattern::Sequence), InvalidArgument, &["raise staging_bytes"]);
}

#[test]
fn what_is_not_a_whole_block_file_is_refused() {
    let bench = Bench::new();
    let (pool, file) = bench.filled((0, 0));
    rules::raw(&bench).set_len(rules::payload(2) + 100).unwrap();
    assert_eq!(bench.read_back(&file, &pool), [None, None, Some(Io), Some(Io)]);
    drop(file);
    assert_fails(bench.open(), Corrupt, &["truncated", "16484", "24576"]);
    fs::write(bench.path(), "\x1b[2Jtext").unwrap();
    assert_fails(bench.open(), Corrupt, &["not a kvferry block file", "\\x1b"]);
    fs::remove_file(bench.path()).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, bench.path(), rustix::fs::Mode::RWXU).unwrap();
    for path in [bench.path(), bench.folder.path().into()] {
        assert_fails(BlockFile::open(&path, &read_only()), InvalidArgument, &["not a regular file"]);
        assert_fails(BlockFile::create(&path, pool.layout(), &overwriting()), InvalidArgument, &["not a regular file"]);
    }
}

#[test]
fn close_waits_for_transfers_and_then_refuses_everything() {
    let bench = Bench::new();
    let (pool, file, mut held) = (bench.pool(NHD, SMALL, 1), bench.create(SMALL, (0, 0)), TransferOptions::default());
    held.held = true;
    let copy = CacheCopy::new(Side::blocks(&pool, &ALL), Side::blocks(&file, &ALL));
    let transfer = bench.context.submit(&[copy], Order::Unordered, &held).unwrap();
    assert_fails(file.close(Some(Duration::from_millis(5))), Timeout, &["in flight"]);
    assert_fails(bench.open(), Busy, &[]);
    transfer.ready(0, None).and(file.close(None)).and(file.close(None)).unwrap();
    assert_eq!(bench.read_back(&bench.open().unwrap(), &pool), [None; 4]);
    assert_fails(bench.submit(Side::blocks(&file, &ALL), Side::blocks(&pool, &ALL)), InvalidArgument, &["closed"]);
    assert_fails(file.flush(), InvalidArgument, &["closed"]);
    assert_fails(file.list(0..1), InvalidArgument, &["closed"]);
}
