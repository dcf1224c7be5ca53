//! A store's folder, through the public API: restarts, budgets, damage, refusals and the format.

mod budgets;
#[allow(dead_code)]
#[path = "../common/mod.rs"]
mod common;
mod containers;
mod damage;
#[allow(dead_code)]
#[path = "../packed/decoder.rs"]
mod decoder;
mod format;
mod reader;
mod refusals;
mod restart;
#[allow(dead_code)]
#[path = "../common/seccomp.rs"]
mod seccomp;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use kvferry::store::{BindOptions, Binding, KeyedBlocks, Member, Store, StoreOptions};
use kvferry::{Cache, Context, Dtype, ErrorKind, Geometry, Layout, Order, Result};
use tempfile::TempDir;

use common::rig::{MIB, PATIENCE, host_context, invalid, refused};

const INDEX: &str = "kvferry.index";
const BLOCKS: &str = "kvferry.blocks";
const KIB: u64 = 1 << 10;

struct Bench {
    context: Context,
    folder: TempDir,
}

impl Bench {
    fn new() -> Self {
        Self { context: host_context(), folder: tempfile::tempdir().unwrap() }
    }

    fn open(&self, memory_bytes: u64, disk_bytes: u64) -> Result<Store> {
        Store::open(&self.context, &self.folder, &StoreOptions::with_budgets(memory_bytes, disk_bytes))
    }

    /// With the store's own budgets.
    fn reopen(&self) -> Result<Store> {
        Store::open(&self.context, &self.folder, &StoreOptions::default())
    }

    fn repair(&self) -> Result<Store> {
        let mut options = StoreOptions::default();
        options.repair = true;
        Store::open(&self.context, &self.folder, &options)
    }

    /// The space whose blocks have so many bytes.
    fn space<'a>(&'a self, store: &'a Store, block_bytes: u64) -> Space<'a> {
        Space { context: &self.context, store, block_bytes }
    }

    /// Leaves a closed store with keys `0..count`, in blocks of 8 KiB.
    fn with_keys(count: u64) -> Self {
        let bench = Self::new();
        let store = bench.open(MIB, 16 * MIB).unwrap();
        bench.space(&store, 8 * KIB).put_durably(0..count);
        store.close().unwrap();
        bench
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn file(&self, name: &str) -> File {
        File::options().read(true).write(true).open(self.path(name)).unwrap()
    }

    fn flip(&self, name: &str, offset: u64) {
        let (file, mut byte) = (self.file(name), [0]);
        file.read_exact_at(&mut byte, offset).unwrap();
        file.write_all_at(&[byte[0] ^ 0x10], offset).unwrap();
        file.sync_all().unwrap();
    }

    /// Each file but the lock file, which holds nothing that lasts.
    fn contents(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let paths = fs::read_dir(&self.folder).unwrap().map(|entry| entry.unwrap().path());
        paths
            .filter(|path| !path.ends_with("kvferry.lock"))
            .map(|path| (path.clone(), fs::read(path).unwrap()))
            .collect()
    }

    /// What the files take: their lengths, or their room if that is more.
    fn folder_bytes(&self) -> u64 {
        let files = fs::read_dir(&self.folder).unwrap().map(|entry| entry.unwrap().metadata().unwrap());
        files.map(|file| file.len().max(512 * file.blocks())).sum()
    }
}

/// Binds `bytes` as a cache for as long as `work` runs, which must wait for its transfers.
fn over<T>(context: &Context, layout: &Layout, bytes: &mut [u8], work: impl FnOnce(&Cache) -> T) -> T {
    // SAFETY: the bytes are borrowed until `work` has returned.
    let cache =
        unsafe { Cache::borrow(context, layout, &[bytes.as_mut_ptr()], bytes.len() as u64, Default::default()) };
    work(&cache.unwrap())
}

/// Blocks that do not pack, under keys that are numbers. In one call, a later key counts as newer.
struct Space<'a> {
    context: &'a Context,
    store: &'a Store,
    block_bytes: u64,
}

fn names(keys: Range<u64>) -> Vec<[u8; 8]> {
    keys.map(u64::to_le_bytes).collect()
}

impl Space<'_> {
    fn layout(&self, blocks: u64) -> Layout {
        let geometry = Geometry { blocks, layers: 1, kv: 1, tokens: 1, heads: 1, dim: self.block_bytes };
        Layout::parse("block dim", Dtype::U8, geometry).unwrap()
    }

    fn bind(&self, member: Member<'_>) -> Result<Binding> {
        let mut options = BindOptions::default();
        options.no_prefix = true;
        self.store.bind("model", &[member], &options)
    }

    /// For calls that move no block.
    fn scheduler(&self) -> Result<Binding> {
        self.bind(Member::like(&self.layout(1)))
    }

    fn block(&self, key: u64) -> Vec<u8> {
        let mut bytes = vec![0; self.block_bytes as usize];
        fastrand::Rng::with_seed(self.block_bytes << 32 | key).fill(&mut bytes);
        bytes
    }

    fn put(&self, keys: Range<u64>) -> Result<()> {
        let mut bytes = Vec::from_iter(keys.clone().map(|key| self.block(key))).concat();
        let (ids, names) = (Vec::from_iter(0..(keys.end - keys.start) as i64), names(keys));
        over(self.context, &self.layout(ids.len() as u64), &mut bytes, |cache| {
            let kv = self.bind(Member::of(cache))?;
            kv.put(&KeyedBlocks::new(&names, &ids), Order::Unordered, &Default::default())?.wait(PATIENCE)
        })
    }

    /// Flushes after each half MiB, so that no write is shed.
    fn put_durably(&self, keys: Range<u64>) {
        let step = (MIB / 2 / self.block_bytes).max(1);
        for first in keys.clone().step_by(step as usize) {
            self.put(first..keys.end.min(first + step)).unwrap();
            self.store.flush().unwrap();
        }
    }

    /// Why each key did not arrive. Those that did have their own bytes.
    fn get(&self, keys: Range<u64>) -> Vec<Option<ErrorKind>> {
        let ids = Vec::from_iter(0..(keys.end - keys.start) as i64);
        let (mut bytes, names) = (vec![0; ids.len() * self.block_bytes as usize], names(keys.clone()));
        let statuses = over(self.context, &self.layout(ids.len() as u64), &mut bytes, |cache| {
            let kv = self.bind(Member::of(cache)).unwrap();
            let transfer = kv.get(&KeyedBlocks::new(&names, &ids), Order::Unordered, &Default::default()).unwrap();
            _ = transfer.wait(PATIENCE);
            transfer.statuses(0).unwrap()
        });
        for ((key, block), status) in keys.zip(bytes.chunks(self.block_bytes as usize)).zip(&statuses) {
            assert!(status.is_some() || block == self.block(key), "key {key} has wrong bytes");
        }
        statuses
    }

    #[track_caller]
    fn assert_whole(&self, keys: Range<u64>) {
        let failures = Vec::from_iter(keys.clone().zip(self.get(keys)).filter(|(_, status)| status.is_some()));
        assert_eq!(failures, []);
    }

    /// Those of `keys` that are there. It is no use of them.
    fn present(&self, keys: Range<u64>) -> Vec<u64> {
        let found = self.scheduler().unwrap().contains(&names(keys.clone())).unwrap();
        keys.zip(found).filter_map(|(key, is_there)| is_there.then_some(key)).collect()
    }
}

#[track_caller]
fn assert_warns(store: &Store, words: &str) {
    assert!(store.warnings().iter().any(|warning| warning.contains(words)), "{:?}", store.warnings());
}
