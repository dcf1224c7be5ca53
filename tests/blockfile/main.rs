//! Block files on a real disk, through the public API. The crash simulator is in `src/blockfile/tests`.

mod command;
mod copies;
mod costs;
mod creation;
mod descriptor;
mod format;
mod layers;
mod lifecycle;
mod misses;
mod overlaps;
mod pool;
mod processes;
mod refusals;
mod rules;
#[path = "../common/seccomp.rs"]
mod seccomp;
mod stand_ins;

use std::path::PathBuf;

use kvferry::blockfile::{BlockFile, CreateOptions, OpenOptions};
use kvferry::{
    CacheCopy, Context, Counter, Dtype, ErrorKind, Geometry, Layout, Order, Pattern, Result, Side, Transfer,
};
use pool::Pool;

const SMALL: Geometry = Geometry { blocks: 4, layers: 4, kv: 2, tokens: 4, heads: 4, dim: 16 };
const ALL: [i64; 4] = [0, 1, 2, 3];
const NHD: &str = "layer kv block token head dim";
const HND: &str = "layer kv block head token dim";

/// A context with no GPU, and a place for files.
struct Bench {
    context: Context,
    folder: tempfile::TempDir,
}

impl Bench {
    fn new() -> Self {
        Self::on(Context::new(None, &Default::default()).unwrap())
    }

    fn on(context: Context) -> Self {
        Self { context, folder: tempfile::tempdir().unwrap() }
    }

    /// The same on GPU 0, or `None` after saying that the test was skipped.
    fn with_gpu() -> Option<Self> {
        match Context::new(Some(0), &Default::default()) {
            Ok(context) => Some(Self::on(context)),
            Err(cause) => {
                assert!(std::env::var("KVFERRY_REQUIRE_GPU").as_deref() != Ok("1"), "{cause}");
                skipped(cause);
                None
            }
        }
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("cache.kvf")
    }

    /// A file whose parts have these layers and heads.
    fn create(&self, geometry: Geometry, part: (u64, u64)) -> BlockFile {
        BlockFile::create(self.path(), &layout(geometry), &parts(part)).unwrap()
    }

    fn open(&self) -> Result<BlockFile> {
        BlockFile::open(self.path(), &Default::default())
    }

    /// A pool of random bytes, and a file that holds the same.
    fn filled(&self, part: (u64, u64)) -> (Pool, BlockFile) {
        let (pool, file) = (self.pool(NHD, SMALL, 1), self.create(SMALL, part));
        self.copy(Side::blocks(&pool, &ALL), Side::blocks(&file, &ALL)).unwrap();
        (pool, file)
    }

    fn pool(&self, axes: &str, geometry: Geometry, seed: u64) -> Pool {
        Pool::new(&self.context, axes, geometry, seed)
    }

    fn submit(&self, src: Side<'_>, dst: Side<'_>) -> Result<Transfer> {
        self.context.submit(&[CacheCopy::new(src, dst)], Order::Unordered, &Default::default())
    }

    fn copy(&self, src: Side<'_>, dst: Side<'_>) -> Result<()> {
        self.submit(src, dst)?.wait(None)
    }

    /// The payload bytes that this context has read from files and written to them.
    fn io_bytes(&self) -> u64 {
        [Counter::DirectIoBytes, Counter::BufferedIoBytes]
            .map(|counter| self.context.counter(counter, None))
            .iter()
            .sum()
    }

    fn fill(&self, dst: &Side<'_>, pattern: Pattern) -> Result<()> {
        self.context.fill(dst, pattern, Order::Unordered, &Default::default())?.wait(None)
    }

    /// Reads every block into another layout. Those that arrive must equal `expected`'s.
    fn read_back(&self, file: &BlockFile, expected: &Pool) -> Vec<Option<ErrorKind>> {
        let geometry = file.layout().geometry();
        let (found, ids) = (self.pool(HND, geometry, 99), Vec::from_iter(0..geometry.blocks as i64));
        let transfer = self.submit(Side::blocks(file, &ids), Side::blocks(&found, &ids)).unwrap();
        let (result, statuses) = (transfer.wait(None), transfer.statuses(0).unwrap());
        assert_eq!(result.is_ok(), statuses.iter().all(Option::is_none));
        for (block, _) in (0..).zip(&statuses).filter(|(_, status)| status.is_none()) {
            assert!(found.block(block) == expected.block(block), "block {block} is wrong");
        }
        statuses
    }
}

fn layout(geometry: Geometry) -> Layout {
    Layout::parse("operational", Dtype::BF16, geometry).unwrap()
}

fn parts((layers, heads): (u64, u64)) -> CreateOptions<'static> {
    let mut options = CreateOptions::default();
    (options.part_layers, options.part_heads) = (layers, heads);
    options
}

fn read_only() -> OpenOptions<'static> {
    let mut options = OpenOptions::default();
    options.read_only = true;
    options
}

/// Says so past the harness, which hides what a passing test prints.
fn skipped(why: impl std::fmt::Display) {
    use std::io::Write;
    _ = writeln!(std::io::stderr(), "skipped {}: {why}", std::thread::current().name().unwrap_or("a test"));
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = result else { panic!("it succeeded, but should say {words:?}") };
    assert!(error.kind() == kind && words.iter().all(|word| error.message().contains(word)), "{error:?}");
}
