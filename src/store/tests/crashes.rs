//! Seeded histories with kills and power cuts at any call of the disk, judged by a model that knows no format.
//!
//! `KVFERRY_SCHEDULES` sets how many run. `KVFERRY_SEED` replays one, but for the timing of the store's own thread.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;

use super::Space;
use super::machine::Machine;
use crate::io::simulated::Call;
use crate::store::disk::folder::{BLOCKS, INDEX};
use crate::store::disk::format::HEADER_BYTES;
use crate::store::{Store, StoreOptions};
use crate::sync::Mutex;
use crate::{Context, ErrorKind};

const KEYS: u8 = 16;
const LIVES: usize = 5;
const MOST_STEPS: usize = 120;
/// It holds about half of the keys.
const MEMORY_BYTES: u64 = 80 << 10;
/// These hold a quarter of them, half, and all.
const DISK_BYTES: [u64; 3] = [56 << 10, 72 << 10, 1 << 20];
/// Less than any part takes.
const LEAST_PART_BYTES: u64 = 700;
const ASTRAY: [isize; 8] = [128, -128, 512, -512, 1536, -1536, 4096, -4096];

type Key = (Space, u8);

#[derive(Default, Debug)]
struct Tally {
    arrived: u64,
    missed: u64,
    demanded: u64,
    stayed_gone: u64,
    evictions: u64,
}

/// What else goes wrong in a schedule.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Disk {
    Sound,
    /// Writes that a power cut catches may land elsewhere.
    Misdirecting,
    /// Some writes and flushes fail, and the store goes on.
    Flaky,
    /// The flushes of this file are left out, which the store cannot survive.
    Unflushed(&'static str),
}

/// When the process dies.
struct Fuse {
    rng: Rng,
    /// `None` while the store is being judged.
    calls: Option<u32>,
    disk: Disk,
}

impl Fuse {
    fn allow(&mut self, file: &str, call: Call) -> io::Result<usize> {
        let is_left_out = call == Call::Sync && matches!(self.disk, Disk::Unflushed(name) if name == file);
        let may_fail = self.disk == Disk::Flaky && !matches!(call, Call::Read { .. });
        self.calls = self.calls.map(|calls| calls.saturating_sub(1));
        match self.calls {
            Some(0) => Err(io::Error::other("killed")),
            _ if is_left_out => Ok(0),
            Some(1) => Ok(self.rng.usize(1..3000)),
            Some(_) if may_fail && self.rng.u8(..10) == 0 => Err(io::Error::from_raw_os_error(libc::EIO)),
            _ => Ok(usize::MAX),
        }
    }
}

/// What the promises allow and demand.
#[derive(Default)]
struct Model {
    /// The content of each key that was put since it was last removed. After a removal it gets a new one.
    contents: BTreeMap<Key, u64>,
    removed: BTreeSet<Key>,
    flushed: BTreeSet<Key>,
    /// The store's count of evictions from the disk before that flush, and how many keys may be lost since.
    evictions: u64,
    excused: u64,
}

struct Schedule<'a> {
    rng: Rng,
    context: &'a Context,
    machine: Machine,
    fuse: Arc<Mutex<Fuse>>,
    disk: Disk,
    disk_bytes: u64,
    model: Model,
}

fn keys_of(space: Space) -> impl Iterator<Item = Key> {
    (0..KEYS).map(move |key| (space, key))
}

impl Schedule<'_> {
    fn is_dead(&self) -> bool {
        self.fuse.lock().calls == Some(0)
    }

    fn light_fuse(&mut self, calls: Range<u32>) {
        self.fuse.lock().calls = Some(self.rng.u32(calls));
    }

    fn step(&mut self, store: &Store) -> crate::Result<()> {
        let (space, key, on) = (Space::ALL[self.rng.usize(..2)], self.rng.u8(..KEYS), (self.context, store));
        match self.rng.u8(..64) {
            0..44 => {
                let content = *self.model.contents.entry((space, key)).or_insert(self.rng.u64(..));
                space.put(on, key, content, [None, None, None, Some(0), Some(1)][self.rng.usize(..5)])
            }
            44..49 => {
                match space.get(on, key) {
                    Ok(bytes) => assert!(bytes == space.block(self.model.contents[&(space, key)])),
                    // A stray write may have hit a lone head, which no get reads until its key is whole.
                    Err(ErrorKind::Corrupt) if self.disk == Disk::Misdirecting => {}
                    Err(kind) => {
                        assert!(kind == ErrorKind::NotFound || kind == ErrorKind::Io && self.is_dead(), "{kind:?}")
                    }
                }
                Ok(())
            }
            49..54 => self.remove(&[(space, key)], || space.scheduler(store).remove(&[[key]])),
            54 => self.remove(&Vec::from_iter(keys_of(space)), || space.scheduler(store).clear()),
            _ => self.flush(store),
        }
    }

    fn remove(&mut self, keys: &[Key], call: impl FnOnce() -> crate::Result<()>) -> crate::Result<()> {
        self.model.flushed.retain(|key| !keys.contains(key));
        call()?;
        self.model.removed.extend(keys.iter().filter(|key| self.model.contents.remove(key).is_some()));
        Ok(())
    }

    fn flush(&mut self, store: &Store) -> crate::Result<()> {
        let evictions = store.stats()?.disk_evictions;
        store.flush()?;
        self.note_durable(store, evictions);
        Ok(())
    }

    fn note_durable(&mut self, store: &Store, evictions: u64) {
        let is_there = |&(space, key): &Key| space.scheduler(store).contains(&[[key]]).unwrap()[0];
        self.model.flushed = Space::ALL.into_iter().flat_map(keys_of).filter(is_there).collect();
        // A key that the disk has evicted may still be in memory.
        let unwritten = store.stats().unwrap().unwritten_bytes.div_ceil(LEAST_PART_BYTES);
        (self.model.evictions, self.model.excused) = (evictions, unwritten);
    }

    /// Opens the store, perhaps with other budgets, and perhaps after a process has died doing so.
    fn open(&mut self) -> Result<Store, String> {
        let memory_bytes = if self.rng.bool() { MEMORY_BYTES } else { 0 };
        if self.rng.u8(..5) == 0 {
            let old = std::mem::replace(&mut self.disk_bytes, DISK_BYTES[self.rng.usize(..3)]);
            self.model.flushed.retain(|_| self.disk_bytes >= old);
        }
        let mut options = StoreOptions::with_budgets(memory_bytes, self.disk_bytes);
        // A stray write may hit the header.
        options.repair = self.disk == Disk::Misdirecting;
        if self.rng.u8(..3) == 0 {
            self.light_fuse(1..14);
            drop(self.machine.open(self.context, &options));
            self.crash();
        }
        self.fuse.lock().calls = None;
        self.machine.open(self.context, &options).map_err(|cause| format!("the store does not open: {cause}"))
    }

    fn crash(&mut self) {
        // After a failed flush, the page cache of a machine that stays up is not what the next process takes it for.
        if self.disk == Disk::Flaky || self.rng.u8(..3) > 0 {
            self.machine.cut_power(&mut self.rng, if self.disk == Disk::Misdirecting { &ASTRAY } else { &[] });
        }
    }

    fn judge(&mut self, store: &Store, tally: &mut Tally) -> Result<(), String> {
        let (model, is_misdirecting, mut lost) = (&self.model, self.disk == Disk::Misdirecting, Vec::new());
        for key @ (space, number) in Space::ALL.into_iter().flat_map(keys_of) {
            match (space.get((self.context, store), number), model.contents.get(&key)) {
                (Ok(_), None) => return Err(format!("{key:?} is back")),
                (Ok(bytes), Some(&content)) if bytes == space.block(content) => tally.arrived += 1,
                (Ok(_), _) => return Err(format!("{key:?} is wrong")),
                (Err(kind), content)
                    if kind == ErrorKind::NotFound || kind == ErrorKind::Corrupt && is_misdirecting =>
                {
                    lost.extend(model.flushed.get(&key));
                    tally.missed += 1;
                    tally.stayed_gone += u64::from(content.is_none() && model.removed.contains(&key));
                }
                (Err(kind), _) => return Err(format!("{key:?} gives {kind:?}")),
            }
        }
        if is_misdirecting {
            return Ok(());
        }
        tally.demanded += (model.flushed.len() as u64).saturating_sub(model.excused);
        match lost.len() as u64 > model.excused {
            true => Err(format!("{:?} are lost, but only {} were evicted", lost as Vec<&Key>, model.excused)),
            false => Ok(()),
        }
    }

    /// Uses the store until its process dies, which may be while it closes, or never.
    fn live(&mut self, store: Store, tally: &mut Tally) {
        self.note_durable(&store, store.stats().unwrap().disk_evictions);
        self.light_fuse(1..160);
        for _ in 0..self.rng.usize(1..MOST_STEPS) {
            if let Err(cause) = self.step(&store) {
                let may_fail = self.is_dead() || self.disk == Disk::Flaky;
                assert!(may_fail && cause.kind() == ErrorKind::Io, "{cause}");
            }
            if self.is_dead() {
                break;
            }
        }
        // What a close writes may evict, and nobody could count that afterwards.
        if self.flush(&store).is_err() {
            self.light_fuse(0..1);
        } else if self.rng.bool() {
            self.light_fuse(1..6);
        }
        let stats = store.stats().unwrap();
        self.model.excused += stats.disk_evictions - self.model.evictions;
        tally.evictions += stats.disk_evictions - self.model.evictions;
    }
}

fn simulate(context: &Context, seed: u64, disk: Disk, tally: &mut Tally) -> Result<(), String> {
    let (mut rng, machine) = (Rng::with_seed(seed), Machine::new());
    let fuse = Arc::new(Mutex::new(Fuse { rng: rng.fork(), calls: None, disk }));
    let (lit, disk_bytes) = (fuse.clone(), DISK_BYTES[rng.usize(..3)]);
    machine.inject(move |file, call| lit.lock().allow(file, call));
    let mut schedule = Schedule { rng, context, machine, fuse, disk, disk_bytes, model: Model::default() };
    for life in 0..=LIVES {
        let blame = |cause| format!("after {life} lives, {cause}");
        let store = schedule.open().map_err(blame)?;
        schedule.judge(&store, tally).map_err(blame)?;
        if life < LIVES {
            schedule.live(store, tally);
            schedule.crash();
        }
    }
    Ok(())
}

fn seeds() -> Range<u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    number("KVFERRY_SEED").map_or(0..number("KVFERRY_SCHEDULES").unwrap_or(200), |seed| seed..seed + 1)
}

#[test]
fn no_schedule_gives_a_wrong_block_loses_a_flushed_one_or_brings_one_back() {
    let (context, mut tally) = (Context::new(None, &Default::default()).unwrap(), Tally::default());
    for seed in seeds() {
        let disk = [Disk::Sound, Disk::Sound, Disk::Misdirecting, Disk::Flaky][seed as usize % 4];
        let outcome = crate::error::catch(|| Ok(simulate(&context, seed, disk, &mut tally)));
        let outcome = outcome.unwrap_or_else(|panic| Err(panic.to_string()));
        outcome.unwrap_or_else(|cause| panic!("KVFERRY_SEED={seed}: {cause}"));
    }
    println!("{} schedules: {tally:?}", seeds().count());
    let Tally { arrived, missed, demanded, stayed_gone, evictions } = tally;
    let least = seeds().count() as u64 - 1;
    assert!([arrived, missed, demanded, stayed_gone, evictions].iter().all(|&count| count >= least), "{tally:?}");
}

#[test]
fn the_simulator_finds_the_harm_when_a_flush_is_left_out() {
    let context = Context::new(None, &Default::default()).unwrap();
    for (file, harm) in [(BLOCKS, "gives Corrupt"), (INDEX, "are lost"), (INDEX, "is back")] {
        let fails = |seed| simulate(&context, seed, Disk::Unflushed(file), &mut Tally::default()).err();
        assert!((0..500).filter_map(fails).any(|cause| cause.contains(harm)), "without {file}'s, no key {harm}");
    }
}

/// Few schedules cut the power just where the flush of the first state matters.
#[test]
fn the_first_put_after_a_close_writes_in_the_manuals_order() {
    let (context, machine) = (Context::new(None, &Default::default()).unwrap(), Machine::new());
    let open = || machine.open(&context, &StoreOptions::with_budgets(0, DISK_BYTES[2])).unwrap();
    Space::Raw.put((&context, &open()), 0, 0, None).unwrap();
    let calls = Arc::new(Mutex::new(Vec::new()));
    let noted = calls.clone();
    machine.inject(move |file, call| {
        noted.lock().extend(match (file, call) {
            (BLOCKS, Call::Write { .. }) => Some("part"),
            (BLOCKS, Call::Sync) => Some("flush of blocks"),
            (_, Call::Write { offset, .. }) => Some(if offset < HEADER_BYTES { "state" } else { "record" }),
            (_, call) => (call == Call::Sync).then_some("flush"),
        });
        Ok(usize::MAX)
    });
    Space::Raw.put((&context, &open()), 1, 1, None).unwrap();
    assert_eq!(calls.lock()[..8], ["flush", "part", "flush of blocks", "state", "flush", "record", "state", "flush"]);
}
