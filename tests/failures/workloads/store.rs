//! A store: opening and closing it, puts and gets through each tier, and calls with very many keys.

use kvferry::store::{BindOptions, Binding, KeyedBlocks, Member, Store, StoreOptions};
use kvferry::{Context, ErrorKind, Order, Result, Tier, Transfer};

use super::{End, List, check_left_alone, slowly};
use crate::common::pool::Pool;
use crate::common::rig::{MIB, eventually};
use crate::faults::heap::LARGE;
use crate::support::UNIVERSAL;
use crate::sweep::Trial;

/// Two blocks that can be packed.
const SMALL: [u64; 6] = [2, 2, 2, 4, 2, 32];
/// Enough blocks for a table of eight bytes a key to be large.
const MANY: [u64; 6] = [LARGE as u64 / 8, 1, 1, 1, 1, 8];
/// Whether each has a memory tier, and a disk tier.
const KINDS: [(&str, [bool; 2]); 3] = [("in memory", [true, false]), ("on disk", [false, true]), BOTH];
const BOTH: (&str, [bool; 2]) = ("with both tiers", [true, true]);

pub fn add_small(list: &mut List) {
    list.add("a store that is made", create);
    list.add("a store that is reopened and pruned", |trial| reopen(trial, SMALL));
    list.add("a store that is joined", join);
    for (kind, tiers) in KINDS {
        for tier in [Tier::System, Tier::Device] {
            list.add(format!("a store {kind}, put into from {tier} memory"), move |trial| {
                put(trial, tiers, tier, SMALL)
            });
            list.add(format!("a store {kind}, read into {tier} memory"), move |trial| get(trial, tiers, tier, SMALL));
        }
    }
}

pub fn add_large(list: &mut List) {
    list.add("a store of many keys that is reopened and pruned", |trial| reopen(trial, MANY));
    for (kind, tiers) in [KINDS[0], BOTH] {
        list.add(format!("a store {kind}, given many keys"), move |trial| put(trial, tiers, Tier::System, MANY));
        list.add(format!("a store {kind}, asked for many keys"), move |trial| get(trial, tiers, Tier::System, MANY));
    }
}

/// A folder, an engine with a key for each of its blocks, and a second engine to get them into.
struct Scene<'a> {
    bench: &'a Context,
    folder: tempfile::TempDir,
    options: StoreOptions,
    src: Pool,
    dst: Pool,
    keys: Vec<[u8; 8]>,
    ids: Vec<i64>,
}

fn bind(store: &Store, context: &Context, pool: &Pool) -> Result<Binding> {
    let mut options = BindOptions::default();
    options.context = Some(context);
    store.bind("model", &[Member::of(&pool.cache)], &options)
}

impl<'a> Scene<'a> {
    fn new(trial: &'a Trial<'_>, tiers: [bool; 2], tier: Tier, extents: [u64; 6]) -> Self {
        let [memory_bytes, disk_bytes] = tiers.map(|is_on| u64::from(is_on) * (MIB + 2048 * extents[0]));
        let [src, dst] = [0; 2].map(|_| Pool::dense(&trial.bench, tier, UNIVERSAL, extents));
        let ids = Vec::from_iter(0..extents[0] as i64);
        let (options, keys) =
            (StoreOptions::with_budgets(memory_bytes, disk_bytes), ids.iter().map(|id| id.to_le_bytes()).collect());
        Self { bench: &trial.bench, folder: tempfile::tempdir().unwrap(), options, src, dst, keys, ids }
    }

    fn open(&self, context: &Context) -> Result<Store> {
        Store::open(context, self.folder.path().join("store"), &self.options)
    }

    fn put(&self, store: &Store, context: &Context) -> Result<Transfer> {
        let blocks = KeyedBlocks::new(&self.keys, &self.ids[..]);
        bind(store, context, &self.src)?.put(&blocks, Order::Unordered, &Default::default())
    }

    fn get(&self, store: &Store, context: &Context) -> Result<Transfer> {
        let blocks = KeyedBlocks::new(&self.keys, &self.ids[..]);
        bind(store, context, &self.dst)?.get(&blocks, Order::Unordered, &Default::default())
    }

    fn fill(&self, store: &Store) {
        End::of(&self.put(store, self.bench).unwrap(), 1).result.unwrap();
    }

    /// Each block that is said to have arrived is right, and nothing is written later.
    fn judge(&mut self, end: &End) {
        let sums = |pool: &Pool| self.bench.checksum(&pool.blocks(&self.ids[..]), Order::Unordered).unwrap();
        let (sent, found) = (sums(&self.src), sums(&self.dst));
        assert!(end.statuses.iter().enumerate().all(|(at, status)| status.is_some() || sent[at] == found[at]));
        check_left_alone(&mut self.dst);
    }

    /// Whether each key is there, with the right bytes.
    fn found(&mut self, store: &Store) -> Vec<bool> {
        let end = End::of(&self.get(store, self.bench).unwrap(), 1);
        assert!(end.statuses.iter().flatten().all(|&kind| kind == ErrorKind::NotFound), "{:?}", end.result);
        self.judge(&end);
        end.statuses.iter().map(Option::is_none).collect()
    }

    /// The store takes all keys again, gives back all their room when it is cleared, and its memory when it is closed.
    fn finish(mut self, store: Store) {
        self.fill(&store);
        assert!(!self.found(&store).contains(&false));
        store.clear(None).unwrap();
        let new = Store::open(self.bench, tempfile::tempdir().unwrap(), &self.options).unwrap().stats().unwrap();
        // The table of keys does not shrink.
        let most = new.memory_used_bytes + 16 + 4 * self.keys.len() as u64;
        eventually("the store's room is free", || store.flush().and(store.stats()).unwrap().memory_used_bytes <= most);
        store.close().unwrap();
        wait_until_closed();
    }
}

/// A transfer's thread may be the last to have a store.
fn wait_until_closed() {
    eventually("the store's memory is gone", || !std::fs::read_to_string("/proc/self/maps").unwrap().contains("/SYSV"));
}

fn create(trial: &Trial<'_>) -> Result<()> {
    let scene = Scene::new(trial, BOTH.1, Tier::System, SMALL);
    let made = trial.risk(|context| scene.open(context)?.close());
    let store = scene.open(&trial.bench).unwrap();
    scene.finish(store);
    made
}

/// It halves the disk's budget, and removes all keys but the last.
fn reopen(trial: &Trial<'_>, extents: [u64; 6]) -> Result<()> {
    let mut scene = Scene::new(trial, BOTH.1, Tier::System, extents);
    scene.fill(&scene.open(&trial.bench).unwrap());
    wait_until_closed();
    scene.options.disk_bytes = scene.options.disk_bytes.map(|bytes| bytes / 2);
    let pruned = trial.risk(|context| {
        let store = scene.open(context)?;
        bind(&store, context, &scene.src)?.remove(&scene.keys[..scene.keys.len() - 1])?;
        store.close()
    });
    let store = scene.open(&trial.bench).unwrap();
    let mut found = scene.found(&store);
    assert!(found.pop().unwrap() && (pruned.is_err() || !found.contains(&true)), "{pruned:?}");
    scene.finish(store);
    pruned
}

fn join(trial: &Trial<'_>) -> Result<()> {
    let mut scene = Scene::new(trial, KINDS[0].1, Tier::System, SMALL);
    let store = scene.open(&trial.bench).unwrap();
    scene.fill(&store);
    let held = trial.risk(|context| {
        let joined = scene.open(context)?;
        Ok(bind(&joined, context, &scene.src)?.hold(&scene.keys, &Default::default())?.count())
    });
    assert!(!scene.found(&store).contains(&false));
    scene.finish(store);
    held.map(|count| assert_eq!(count, 2))
}

/// What is said to be stored is there, and what is said to be flushed is on disk.
fn put(trial: &Trial<'_>, tiers: [bool; 2], tier: Tier, extents: [u64; 6]) -> Result<()> {
    let mut scene = Scene::new(trial, tiers, tier, extents);
    let (store, mut flushed) = (scene.open(&trial.bench).unwrap(), Ok(()));
    let end = slowly(|| {
        trial.risk(|context| {
            let end = scene.put(&store, context).map(|transfer| End::of(&transfer, 1));
            flushed = store.flush();
            end
        })
    });
    let found = scene.found(&store);
    match &end {
        Ok(end) => assert!(found.iter().zip(&end.statuses).all(|(&is_there, status)| is_there || status.is_some())),
        Err(error) => assert!(!found.contains(&true), "{error}"),
    }
    let unwritten = store.stats().unwrap().unwritten_bytes;
    assert!(unwritten == 0 || flushed.is_err() || !end.as_ref().is_ok_and(|end| end.result.is_ok()));
    scene.finish(store);
    end?.result.and(flushed)
}

/// With a disk, the keys are only there.
fn get(trial: &Trial<'_>, tiers: [bool; 2], tier: Tier, extents: [u64; 6]) -> Result<()> {
    let mut scene = Scene::new(trial, tiers, tier, extents);
    let mut store = scene.open(&trial.bench).unwrap();
    scene.fill(&store);
    if tiers[1] {
        store.close().unwrap();
        wait_until_closed();
        store = scene.open(&trial.bench).unwrap();
    }
    let end = slowly(|| trial.risk(|context| Ok(End::of(&scene.get(&store, context)?, 1))));
    match &end {
        Ok(end) => scene.judge(end),
        Err(error) => scene.dst.check(error),
    }
    scene.finish(store);
    end?.result
}
