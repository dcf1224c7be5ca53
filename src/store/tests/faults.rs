//! A disk that is full, fails or stalls costs hits, and never the process.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::Space::Raw;
use super::machine::Machine;
use crate::io::simulated::Call;
use crate::store::disk::folder::{BLOCKS, INDEX};
use crate::store::{Store, StoreOptions};
use crate::sync::Mutex;
use crate::{Context, ContextOptions, ErrorKind, Result};

const MIB: u64 = 1 << 20;

struct Bench {
    store: Store,
    context: Context,
    machine: Machine,
    log: Arc<Mutex<String>>,
}

impl Bench {
    /// The store has keys 0 to 9, and has flushed them.
    fn new(memory_bytes: u64) -> Self {
        let (log, machine) = (Arc::<Mutex<String>>::default(), Machine::new());
        let lines = log.clone();
        let logger = Arc::new(move |_, line: &str| lines.lock().push_str(line));
        let context = Context::new(None, &ContextOptions { logger: Some(logger), ..Default::default() }).unwrap();
        let store = machine.open(&context, &StoreOptions::with_budgets(memory_bytes, MIB)).unwrap();
        let bench = Self { store, context, machine, log };
        bench.put(0..10).unwrap();
        bench.store.flush().unwrap();
        bench
    }

    fn put(&self, mut keys: Range<u8>) -> Result<()> {
        keys.try_for_each(|key| Raw.put((&self.context, &self.store), key, key.into(), None))
    }

    fn remove(&self, key: u8) -> Result<()> {
        Raw.scheduler(&self.store).remove(&[[key]])
    }

    /// Those that arrive, each with its own bytes. All others miss.
    fn keys(&self) -> Vec<u8> {
        let arrives = |&key: &u8| match Raw.get((&self.context, &self.store), key) {
            Err(ErrorKind::NotFound) => false,
            found => {
                assert_eq!(found, Ok(Raw.block(key.into())), "key {key}");
                true
            }
        };
        (0..=u8::MAX).filter(arrives).collect()
    }

    fn fail(&self, errno: i32, is_hit: impl Fn(&str, Call) -> bool + Send + Sync + 'static) {
        let fault = move |file: &str, call| match is_hit(file, call) {
            true => Err(io::Error::from_raw_os_error(errno)),
            false => Ok(usize::MAX),
        };
        self.machine.inject(fault);
    }

    fn awaits_warning(&self, words: &str) {
        eventually(words, || self.log.lock().contains(words));
    }

    /// The store as the next process finds it, with no close before.
    fn after_a_power_cut(self) -> Self {
        self.machine.inject(|_, _| Err(io::Error::other("killed")));
        let Self { store, context, machine, log } = self;
        drop(store);
        machine.heal();
        machine.cut_power(&mut Rng::with_seed(0), &[]);
        Self { store: machine.open(&context, &StoreOptions::default()).unwrap(), context, machine, log }
    }
}

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came to {what:?}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
fn assert_not_durable(result: Result<()>, kind: ErrorKind, errno: Option<i32>) {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.raw_os_error()), (kind, errno), "{error}");
    assert!(error.message().contains("goes on from memory, but this is not durable"), "{error}");
}

fn is_write(call: Call) -> bool {
    matches!(call, Call::Write { .. })
}

#[test]
fn whichever_call_fails_the_store_goes_on_says_so_and_recovers() {
    let is_flush: fn(Call) -> bool = |call| call == Call::Sync;
    let calls = [(libc::EIO, is_flush), (libc::EIO, is_write), (libc::ENOSPC, is_write)];
    for (failing, (errno, is_hit)) in [BLOCKS, INDEX].into_iter().flat_map(|file| calls.map(|call| (file, call))) {
        let bench = Bench::new(MIB);
        bench.fail(errno, move |file, call| file == failing && is_hit(call));
        bench.put(10..20).unwrap();
        assert_not_durable(bench.store.flush(), ErrorKind::Io, Some(errno));
        match failing {
            INDEX => assert_not_durable(bench.remove(0), ErrorKind::Io, Some(errno)),
            _ => bench.remove(0).unwrap(),
        }
        assert_eq!(bench.keys(), Vec::from_iter(1..20));
        bench.awaits_warning("the store goes on from memory");
        assert!(bench.store.stats().unwrap().disk_errors > 0);

        bench.machine.heal();
        // An attempt that began before may still fail this flush.
        bench.store.flush().or_else(|_| bench.store.flush()).unwrap();
        assert_eq!(bench.store.stats().unwrap().unwritten_bytes, 0);
        assert_eq!(bench.after_a_power_cut().keys(), Vec::from_iter(1..20), "errno {errno} of {failing}");
    }
}

#[test]
fn a_disk_that_recovers_is_written_with_nobody_asking() {
    let bench = Bench::new(MIB);
    bench.fail(libc::ENOSPC, |_, call| is_write(call));
    bench.put(10..20).unwrap();
    bench.awaits_warning("No space left on device");
    assert!(bench.store.stats().unwrap().unwritten_bytes > 0);
    bench.machine.heal();
    eventually("no unwritten byte", || bench.store.stats().unwrap().unwritten_bytes == 0);
}

#[test]
fn what_a_failed_flush_lost_is_written_again_without_a_memory_tier_too() {
    let bench = Bench::new(0);
    bench.fail(libc::EIO, |file, call| file == BLOCKS && call == Call::Sync);
    bench.put(10..20).unwrap();
    assert_not_durable(bench.store.flush(), ErrorKind::Io, Some(libc::EIO));
    bench.machine.heal();
    bench.store.flush().or_else(|_| bench.store.flush()).unwrap();
    assert_eq!(bench.after_a_power_cut().keys(), Vec::from_iter(0..20));
}

#[test]
fn without_a_memory_tier_a_put_fails_with_its_disk() {
    let bench = Bench::new(0);
    bench.fail(libc::ENOSPC, |_, call| is_write(call));
    assert_eq!(bench.put(10..11).unwrap_err().raw_os_error(), Some(libc::ENOSPC));
    assert_eq!(bench.keys(), Vec::from_iter(0..10));
    bench.machine.heal();
    bench.put(10..11).unwrap();
    assert_eq!(bench.keys(), Vec::from_iter(0..11));
}

#[test]
fn keys_that_memory_evicts_meanwhile_are_shed_and_counted() {
    let bench = Bench::new(128 << 10);
    bench.fail(libc::ENOSPC, |file, call| file == BLOCKS && is_write(call));
    bench.put(10..200).unwrap();
    let (stats, keys) = (bench.store.stats().unwrap(), bench.keys());
    assert_eq!(stats.shed_writes, 200 - stats.keys);
    assert!(stats.shed_writes > 0 && keys.starts_with(&Vec::from_iter(0..10)), "{keys:?}");
    bench.awaits_warning("evicted unwritten");
}

#[test]
fn a_block_that_cannot_be_read_is_dropped_and_can_be_put_again() {
    let bench = Bench::new(0);
    bench.fail(libc::EIO, |file, call| file == BLOCKS && matches!(call, Call::Read { .. }));
    assert_eq!(Raw.get((&bench.context, &bench.store), 3), Err(ErrorKind::Io));
    bench.machine.heal();
    let stats = bench.store.stats().unwrap();
    assert_eq!((stats.disk_errors, stats.damaged_keys, stats.keys), (1, 1, 9));
    bench.put(3..4).unwrap();
    assert_eq!(bench.keys(), Vec::from_iter(0..10));
}

#[test]
fn a_stalled_disk_holds_up_only_flush_and_remove_and_those_not_for_good() {
    let (bench, is_stalled) = (Bench::new(MIB), Arc::new(AtomicBool::new(true)));
    let stalls = is_stalled.clone();
    bench.machine.inject(move |_, _| {
        eventually("the end of the stall", || !stalls.load(Relaxed));
        Ok(usize::MAX)
    });
    bench.put(10..20).unwrap();
    assert_not_durable(bench.store.flush(), ErrorKind::Timeout, None);
    assert_not_durable(bench.remove(0), ErrorKind::Timeout, None);
    bench.put(20..30).unwrap();
    assert_eq!(bench.keys(), Vec::from_iter(1..30));
    assert!(bench.store.stats().unwrap().unwritten_bytes > 0);

    is_stalled.store(false, Relaxed);
    eventually("a flush", || bench.store.flush().is_ok());
    assert_eq!(bench.after_a_power_cut().keys(), Vec::from_iter(1..30));
}

#[test]
fn a_clear_is_durable_after_the_same_few_writes_for_any_number_of_keys() {
    /// Two copies of the state, and the records of one space.
    const BYTES: usize = 2 * 4096 + 4 * 128;
    for keys in [20, 200] {
        let (bench, written) = (Bench::new(MIB), AtomicUsize::new(0));
        bench.put(10..keys).unwrap();
        bench.store.flush().unwrap();
        let is_past = move |length| written.fetch_add(length, Relaxed) + length > BYTES;
        bench.fail(libc::ENOSPC, move |_, call| matches!(call, Call::Write { length, .. } if is_past(length)));
        Raw.scheduler(&bench.store).clear().unwrap();
        assert_eq!(bench.after_a_power_cut().keys(), [0; 0]);
    }
}
