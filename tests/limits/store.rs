//! Stores with a usual number of keys and with ten times that. The keys are the longest, and the blocks tiny.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

use kvferry::store::{Binding, KeyedBlocks, MAX_KEY_BYTES, Member, Store, StoreOptions};
use kvferry::{Context, Dtype, Order};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use tempfile::TempDir;

use crate::cost::Meter;
use crate::{cache, host};

const USUAL_KEYS: u64 = 500;
/// Enough for a key in either tier, with its records.
const KEY_BYTES: u64 = 8 << 10;

fn keys(numbers: Range<u64>) -> Vec<Vec<u8>> {
    numbers.map(|number| number.to_le_bytes().repeat(MAX_KEY_BYTES / 8)).collect()
}

struct Bench {
    kv: Binding,
    store: Store,
    ids: Vec<i64>,
    folder: TempDir,
}

impl Bench {
    /// An empty store, for calls of `count` keys. Each budget is for one key.
    fn new(context: &Context, count: u64, [memory_bytes, disk_bytes]: [u64; 2]) -> Self {
        let (folder, engine) =
            (tempfile::tempdir().unwrap(), cache(context, "universal", Dtype::U8, [count, 1, 2, 2, 2, 8]));
        let options = StoreOptions::with_budgets(count * memory_bytes, count * disk_bytes);
        let store = Store::open(context, &folder, &options).unwrap();
        let kv = store.bind("model", &[Member::of(&engine)], &Default::default()).unwrap();
        Self { kv, store, ids: (0..count as i64).collect(), folder }
    }

    fn filled(context: &Context, count: u64, budgets: [u64; 2]) -> Self {
        let bench = Self::new(context, count, budgets);
        bench.put(&keys(0..count));
        bench
    }

    fn put(&self, keys: &[Vec<u8>]) {
        self.put_unflushed(keys);
        self.store.flush().unwrap();
    }

    fn put_unflushed(&self, keys: &[Vec<u8>]) {
        let blocks = KeyedBlocks::new(keys, &self.ids[..keys.len()]);
        self.kv.put(&blocks, Order::Unordered, &Default::default()).unwrap().wait(None).unwrap();
    }

    /// Flushes once, after `work`. The store also does so each second, which only the larger job would last for, so
    /// the writer's lock is held meanwhile (docs/store-format.md).
    fn flush_after(&self, work: impl FnOnce()) {
        let file = File::options().write(true).open(self.folder.path().join("kvferry.lock")).unwrap();
        let writer = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 1, l_len: 1, l_pid: 0 };
        // SAFETY: the file is open, and the kernel only reads the struct.
        assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLKW, &raw const writer) }, 0);
        work();
        drop(file);
        self.store.flush().unwrap();
    }

    /// Neighbours on the disk are read together. The pieces of a larger put would race for sectors, and mix their keys.
    fn put_in_order(&self, keys: &[Vec<u8>]) {
        keys.chunks(USUAL_KEYS as usize / 4).for_each(|keys| self.put(keys));
    }

    fn close(self) -> TempDir {
        self.folder
    }
}

/// Pieces that race for sectors need a write for each key, and a larger put has more of them at once where there are
/// cores. Threads that `work` starts stay on its core too.
fn on_one_core<T>(work: impl FnOnce() -> T) -> T {
    let (all, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    one.set(sched_getcpu());
    sched_setaffinity(None, &one).unwrap();
    let result = work();
    sched_setaffinity(None, &all).unwrap();
    result
}

#[test]
fn keys_in_use() {
    let (mut meter, context) = (Meter::take(), host());
    for (tiers, budgets) in [("both tiers", [KEY_BYTES; 2]), ("the disk alone", [0, KEY_BYTES])] {
        meter.grows_evenly(&format!("keys to put in {tiers}"), USUAL_KEYS, |meter, count| {
            on_one_core(|| {
                let (bench, keys) = (Bench::new(&host(), count, budgets), keys(0..count));
                meter.cost(|| bench.flush_after(|| bench.put_unflushed(&keys)))
            })
        });
        meter.grows_evenly(&format!("keys to hold, get and remove in {tiers}"), USUAL_KEYS, |meter, count| {
            let (bench, keys) = (Bench::new(&context, count, budgets), keys(0..count));
            bench.put_in_order(&keys);
            meter.cost(|| {
                bench.flush_after(|| {
                    assert_eq!(bench.kv.hold(&keys, &Default::default()).unwrap().count(), keys.len());
                    let blocks = KeyedBlocks::new(&keys, &bench.ids);
                    bench.kv.get(&blocks, Order::Unordered, &Default::default()).unwrap().wait(None).unwrap();
                });
                bench.kv.remove(&keys).unwrap();
            })
        });
    }
    meter.grows_evenly("keys to evict", USUAL_KEYS, |meter, count| {
        let (bench, keys) = (Bench::new(&context, count, [0, 700]), keys(0..3 * count));
        let cost = meter.cost(|| keys.chunks(count as usize / 10).for_each(|keys| bench.put(keys)));
        assert!(bench.store.stats().unwrap().evictions > count);
        cost
    });
}

#[test]
fn keys_at_rest() {
    let (mut meter, context) = (Meter::take(), host());
    for (name, disk_bytes) in [("keys to open", KEY_BYTES), ("keys to fit to a smaller budget", 400)] {
        meter.grows_evenly(name, USUAL_KEYS, |meter, count| {
            let folder = Bench::filled(&context, count, [0, KEY_BYTES]).close();
            meter.cost(|| {
                let store = Store::open(&context, &folder, &StoreOptions::with_budgets(0, count * disk_bytes)).unwrap();
                let kept = store.stats().unwrap().keys;
                assert!(kept > 0 && (kept == count) == (disk_bytes == KEY_BYTES), "{kept} of {count}");
            })
        });
    }
    meter.grows_evenly("keys to verify", USUAL_KEYS, |meter, count| {
        let bench = Bench::new(&context, count, [0, KEY_BYTES]);
        bench.put_in_order(&keys(0..count));
        // A small store has more of its neighbours in one batch, so none are left.
        bench.kv.remove(&Vec::from_iter(keys(0..count).into_iter().step_by(2))).unwrap();
        meter.cost(|| assert_eq!(bench.store.verify(false, |_, _| {}).unwrap().parts, count / 2))
    });
}

#[test]
fn the_index_takes_under_200_bytes_a_key() {
    let (_meter, context, count) = (Meter::take(), host(), 10 * USUAL_KEYS);
    let bench = Bench::filled(&context, count, [0, KEY_BYTES]);
    let (before, folder) = (bench.store.stats().unwrap(), bench.close());
    for stats in [before, Store::open(&context, &folder, &Default::default()).unwrap().stats().unwrap()] {
        assert!(stats.keys == count && stats.index_bytes < 200 * count, "{stats:?}");
    }
    assert!(folder.path().join("kvferry.index").metadata().unwrap().len() < 200 * count);
}

#[test]
fn a_clear_costs_the_same_for_any_number_of_keys() {
    /// The store's thread frees the keys afterwards, and callgrind may give it a turn before the call returns. That is
    /// a few hundred keys' worth, and the least of three tries seldom has it.
    const OTHER_THREADS_INSTRUCTIONS: u64 = 3_000_000;
    let (mut meter, context) = (Meter::take(), host());
    let mut clear = |count| {
        let bench = Bench::filled(&context, count, [KEY_BYTES, 0]);
        let cost = meter.cost(|| bench.kv.clear().unwrap());
        assert_eq!(bench.store.stats().unwrap().keys, 0);
        cost
    };
    let least = |count| (0..3).map(|_| clear(count)).min_by_key(|cost| (cost.instructions, cost.allocations)).unwrap();
    let [small, large] = [USUAL_KEYS, 10 * USUAL_KEYS].map(least);
    println!("a clear: {small:?}, and with ten times the keys {large:?}");
    assert!(large.allocations <= small.allocations + 16 && large.peak_bytes <= small.peak_bytes + 4096);
    assert!(large.instructions <= small.instructions.map(|small| small + OTHER_THREADS_INSTRUCTIONS));
}
