//! Several processes make random calls at once, and are killed and stopped in the middle of some. A [`Dictionary`]
//! judges every answer. A seed repeats each process's choices, though not their timing.

use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, from_value};

use crate::calls::{Answer, Call, Failure, Outcomes, Setup};
use crate::common::cases::{for_seeds, one_in, one_of};
use crate::common::rig::{MIB, eventually};
use crate::dictionary::{Dictionary, Time};
use crate::peer::{Peer, Site, segments, with_peers};
use crate::values::{BLOCKS, SPACES, Shard};

const SEATS: usize = 3;
const CALLS_A_SEAT: usize = 600;
/// How many keys each space has. They take 10 MiB.
const KEYS: [u32; 4] = [60, 60, 100, 36];
const ROOMY_BYTES: u64 = 64 * MIB;

struct World {
    site: Site,
    /// Nothing is ever evicted, and one process has the store open throughout.
    is_roomy: bool,
    dictionary: Mutex<Dictionary>,
    has_failed: AtomicBool,
    /// Stops that have begun, and those that have ended.
    stops: [AtomicU64; 2],
    kills: AtomicU64,
    hits: AtomicU64,
}

/// A process, and after its death the next.
struct Seat<'a> {
    world: &'a World,
    rng: Rng,
    peer: Peer,
    is_open: bool,
    /// Since when each hold has lasted, with its space and keys.
    holds: Vec<(Time, usize, Vec<u32>)>,
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.world.has_failed.fetch_or(std::thread::panicking(), SeqCst);
    }
}

/// The space and the number of each key that a call may add or remove.
fn changed_keys(call: &Call) -> Vec<(usize, u32)> {
    let all = |space: usize| (0..KEYS[space]).map(move |key| (space, key));
    match call {
        &Call::Put(Shard { space, .. }, ref keys, _) | &Call::Remove(space, ref keys) => {
            keys.iter().map(|&key| (space, key)).collect()
        }
        Call::Clear(Some(space)) => all(*space).collect(),
        Call::Clear(None) => (0..SPACES.len()).flat_map(all).collect(),
        _ => Vec::new(),
    }
}

impl Seat<'_> {
    fn draw(&mut self) -> Call {
        let rng = &mut self.rng;
        if !self.is_open {
            return Call::Open(Setup { packs: rng.bool(), ..self.world.site.setup.clone() });
        }
        let space = rng.usize(..SPACES.len());
        let (shard, first) = (Shard::random(rng, space), rng.u32(..KEYS[space]));
        let most = if space == 3 && !one_in(rng, 8) { 3 } else { BLOCKS as u32 };
        let count = rng.u32(1..=most);
        let keys = Vec::from_iter(first..KEYS[space].min(first + count));
        match (rng.u32(..200), rng.choice(&self.holds)) {
            (0, _) => Call::Clear((!one_in(rng, 4)).then_some(space)),
            (1..4, _) => Call::Close,
            (4..8, _) => Call::Flush,
            (8..16, _) => Call::Remove(space, keys),
            (16..24, _) => Call::Match(space, keys),
            (24..32, _) => Call::Contains(space, keys),
            (32..40, _) => Call::Prefetch(shard, keys),
            (40..46, _) => Call::Release,
            (46..66, _) if self.holds.len() < 3 => Call::Hold { space, keys, in_memory: rng.bool() },
            (46..86, Some((_, space, keys))) => Call::Get(Shard::random(rng, *space), keys.clone()),
            (46..120, _) => Call::Get(shard, keys),
            _ => Call::Put(shard, keys, rng.u32(..)),
        }
    }

    fn step(&mut self) {
        let (world, call) = (self.world, self.draw());
        let changed = changed_keys(&call);
        let mut dictionary = world.dictionary.lock().unwrap();
        let began = dictionary.tick();
        for &(space, key) in &changed {
            match call {
                Call::Put(shard, _, version) => dictionary.begin_put(began, shard, key, version),
                _ => dictionary.begin_removal(began, space, key),
            }
        }
        drop(dictionary);

        let ended_stops = world.stops[1].load(SeqCst);
        let (answer, is_killed) = self.make(&call);
        let has_met_a_stop = world.stops[0].load(SeqCst) > ended_stops;
        // A disk that others use can stall too.
        let check = |failure: &Failure, expected: &[&str]| {
            let is_stall = failure.kind == "Timeout" || failure.kind == "Busy" && has_met_a_stop;
            assert!(is_stall || expected.contains(&&*failure.kind), "{call:?} failed: {failure:?}");
        };
        let value = answer.and_then(|answer| answer.inspect_err(|failure| check(failure, &[])).ok());
        let outcomes: Outcomes = match (&call, &value) {
            (Call::Put(..) | Call::Get(..) | Call::Prefetch(..), Some(value)) => from_value(value.clone()).unwrap(),
            _ => Vec::new(),
        };
        let expected: &[_] = match call {
            Call::Put(..) if world.is_roomy => &[],
            Call::Put(..) => &["NoRoom"],
            Call::Prefetch(..) => &["NotFound", "NoRoom"],
            _ => &["NotFound"],
        };
        outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).for_each(|failure| check(failure, expected));

        let mut dictionary = world.dictionary.lock().unwrap();
        for (position, (space, key)) in changed.into_iter().enumerate() {
            dictionary.end(began, space, key, value.is_some() && outcomes.get(position).is_none_or(Result::is_ok));
        }
        if let Some(value) = &value {
            self.judge(&mut dictionary, began, &call, value, &outcomes);
        }
        drop(dictionary);
        if is_killed || matches!(call, Call::Close | Call::Release) {
            self.holds.clear();
        }
        self.is_open = match call {
            _ if is_killed => false,
            Call::Open(_) => value.is_some(),
            Call::Close => false,
            _ => true,
        };
        if is_killed {
            self.peer = Peer::start();
        }
    }

    /// Gives the answer, if one came, and whether the process was killed.
    fn make(&mut self, call: &Call) -> (Option<Answer>, bool) {
        let is_rare = matches!(call, Call::Open(_) | Call::Close | Call::Clear(_) | Call::Remove(..) | Call::Flush);
        if !one_in(&mut self.rng, if is_rare { 6 } else { 20 }) {
            self.peer.send(call);
            return (Some(self.peer.receive().unwrap_or_else(|| panic!("the process died in {call:?}"))), false);
        }
        let (signal, micros) = (one_of(&mut self.rng, &[libc::SIGKILL, libc::SIGSTOP]), self.rng.f64() * 9.0 + 3.0);
        self.world.stops[0].fetch_add((signal == libc::SIGSTOP).into(), SeqCst);
        self.peer.send(&Call::Signalled { signal, micros: micros.exp2() as u64, call: Box::new(call.clone()) });
        self.peer.wait_for_signal();
        let is_killed = signal == libc::SIGKILL || one_in(&mut self.rng, 4);
        if signal == libc::SIGSTOP {
            std::thread::sleep(Duration::from_millis(self.rng.u64(..60)));
        }
        if is_killed {
            self.peer.kill();
        } else {
            self.peer.resume();
        }
        self.world.kills.fetch_add(is_killed.into(), SeqCst);
        let answer = self.peer.receive();
        self.world.stops[1].fetch_add((signal == libc::SIGSTOP).into(), SeqCst);
        assert!(answer.is_some() || is_killed, "the process died in {call:?}");
        (answer, is_killed)
    }

    fn judge(&mut self, dictionary: &mut Dictionary, began: Time, call: &Call, value: &Value, outcomes: &Outcomes) {
        // For each key that the answer tells of: its versions, as far as they are known, or `None` for a miss.
        let leading = |count| (0..=count).map(|position| (position < count).then(Vec::new)).collect();
        let (shard, keys, found): (_, _, Vec<Option<Vec<u32>>>) = match call {
            Call::Get(shard, keys) | Call::Prefetch(shard, keys) => {
                let known = outcomes.iter().take_while(|own| own.as_ref().err().is_none_or(|f| f.kind == "NotFound"));
                (*shard, keys, known.map(|outcome| outcome.clone().ok()).collect())
            }
            Call::Contains(space, keys) => {
                let found: Vec<bool> = from_value(value.clone()).unwrap();
                (Shard::whole(*space), keys, found.into_iter().map(|is_there| is_there.then(Vec::new)).collect())
            }
            Call::Match(space, keys) | Call::Hold { space, keys, .. } => {
                (Shard::whole(*space), keys, leading(value.as_u64().unwrap()))
            }
            _ => return,
        };
        for (&key, found) in keys.iter().zip(found) {
            if let Some(versions) = found {
                self.world.hits.fetch_add((!versions.is_empty()).into(), SeqCst);
                dictionary.check_hit(began, shard, key, &versions);
                continue;
            }
            for (since, ..) in self.holds.iter().filter(|(_, space, keys)| *space == shard.space && keys.contains(&key))
            {
                dictionary.check_held_miss(*since, shard.space, key);
            }
            if self.world.is_roomy {
                dictionary.check_roomy_miss(began, shard.space, key);
            }
        }
        if let (Call::Hold { .. }, Some(count @ 1..)) = (call, value.as_u64()) {
            self.holds.push((began, shard.space, keys[..count as usize].to_vec()));
        }
    }
}

impl World {
    /// Starts the processes, and kills them at the end.
    fn play(&self, rng: &mut Rng) {
        let play = |rng| {
            let mut seat = Seat { world: self, rng, peer: Peer::start(), is_open: false, holds: Vec::new() };
            for _ in (0..CALLS_A_SEAT / 2).take_while(|_| !self.has_failed.load(SeqCst)) {
                seat.step();
                self.site.checked_disk_bytes();
            }
        };
        std::thread::scope(|scope| {
            for rng in [(); SEATS].map(|()| rng.fork()) {
                let named = std::thread::Builder::new().name(std::thread::current().name().unwrap().into());
                named.spawn_scoped(scope, move || play(rng)).unwrap();
            }
        });
    }

    /// After all is cleared, a process that has seen the others die must find the room of a new store.
    fn check_room(&self, survivor: &mut Peer) {
        const SPACE: usize = 2;
        survivor.tell(&Call::Clear(None));
        let new = Site::new(self.site.setup.memory_bytes, self.site.setup.disk_bytes).open().stats();
        // The table of keys does not shrink.
        let most = new["memory_used_bytes"] + 1024;
        eventually("the memory is free", || {
            survivor.tell(&Call::Flush);
            survivor.stats()["memory_used_bytes"] <= most
        });
        if !self.is_roomy {
            let (count, expected) = (survivor.ask::<u32>(&Call::Fill(SPACE)), self.site.capacity(SPACE));
            assert!(count + 1 >= expected, "it holds {count} keys, but a new store {expected}");
        }
    }
}

fn run(family: u64, has_memory: bool, has_disk: bool) {
    let (mut totals, mut runs) = ([0; 3], 0);
    for_seeds(family, 3, |rng| {
        let is_roomy = one_in(rng, 3);
        let [memory, disk] = if is_roomy { [ROOMY_BYTES; 2] } else { [rng.u64(MIB..3 * MIB), rng.u64(MIB..6 * MIB)] };
        let site = Site::new(if has_memory { memory } else { 0 }, if has_disk { disk } else { 0 });
        let (dictionary, has_failed, stops, kills, hits) = Default::default();
        let world = World { site, is_roomy, dictionary, has_failed, stops, kills, hits };

        // The first half ends with the death of all, unless the store is roomy.
        let mut survivor = Peer::start();
        for half in 0..2 {
            if half == usize::from(!is_roomy) {
                survivor.tell(&Call::Open(world.site.setup.clone()));
            }
            world.play(rng);
        }
        world.check_room(&mut survivor);
        world.site.checked_disk_bytes();
        let segment = survivor.segment();
        assert!(!has_memory || segment.bytes <= memory, "the segment has {} bytes of {memory}", segment.bytes);
        survivor.kill();
        eventually("the segment is gone", || segments().iter().all(|row| row.id != segment.id));
        let counts = [&world.kills, &world.stops[0], &world.hits].map(|count| count.load(SeqCst));
        assert!(counts.iter().all(|&count| count > 0), "kills, stops and hits: {counts:?}");
        totals.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
        runs += 1;
    });
    let ([kills, stops, hits], calls) = (totals, runs * SEATS * CALLS_A_SEAT);
    _ = writeln!(std::io::stderr(), "store model: {calls} calls, {kills} kills, {stops} stops, {hits} blocks checked");
}

#[test]
fn a_store_in_memory_agrees_with_a_dictionary() {
    with_peers(|| run(1, true, false));
}

#[test]
fn a_store_on_disk_agrees_with_a_dictionary() {
    with_peers(|| run(2, false, true));
}

#[test]
fn a_store_with_both_tiers_agrees_with_a_dictionary() {
    with_peers(|| run(3, true, true));
}
