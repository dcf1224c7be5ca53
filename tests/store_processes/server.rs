//! A peer's own side: it makes each call that comes, and checks every byte that it gets.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use fastrand::Rng;
use kvferry::store::{Binding, Hold, HoldOptions, KeyedBlocks, Member, Store, StoreOptions};
use kvferry::{
    Buffer, Cache, Codec, Context, ContextOptions, ErrorKind, Order, Result, Tier, Transfer, TransferOptions,
};
use serde_json::{Value, json};

use crate::calls::{Answer, Call, Failure, Levels, Outcomes, Setup, Stats, Tally};
use crate::common::pool::{allocate, read, write};
use crate::common::rig::{PATIENCE, process_status, refused};
use crate::values::{BLOCKS, SPACES, Shard, names};

/// Beyond those that any test puts.
const FIRST_FILLING_KEY: u32 = 1 << 30;
/// How many keys of each space a churn draws from. They take 45 MiB.
const CHURNED_KEYS: [u32; 4] = [2000, 1000, 600, 120];

/// Answers calls on the standard input, which is a socket, until the test hangs up.
pub fn serve() -> ! {
    // The library catches panics, those of the audit too.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let mut open = None;
    // Byte by byte, so that a churn sees the next call waiting.
    for line in BufReader::with_capacity(1, &socket).lines().map_while(|line| line.ok()) {
        let answer: Answer = answer(&mut open, serde_json::from_str(&line).unwrap()).map_err(Failure::from);
        _ = (&socket).write_all(format!("{}\n", json!(answer)).as_bytes());
    }
    drop(open);
    std::process::exit(0)
}

fn answer(open: &mut Option<Open>, call: Call) -> Result<Value> {
    match call {
        Call::Signalled { signal, micros, call } => {
            send_later(signal, micros);
            answer(open, *call)
        }
        Call::Open(setup) => Ok(json!(open.insert(Open::new(&setup)?).store.warnings())),
        Call::Close => {
            let Open { store, engines, holds, unfinished, .. } = open.take().unwrap();
            drop((engines, holds, unfinished));
            store.close().map(|()| Value::Null)
        }
        Call::Levels => Ok(json!(levels())),
        Call::Fork => Ok(json!(fork(open))),
        call => open.as_mut().unwrap().answer(call),
    }
}

fn send_later(signal: i32, micros: u64) {
    // SAFETY: zero is valid for these structs, and each call gets those that it takes.
    unsafe {
        let (mut event, mut timer, mut time): (libc::sigevent, libc::timer_t, libc::itimerspec) = std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, signal);
        time.it_value.tv_nsec = (1 + 1000 * micros) as _;
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
        assert_eq!(libc::timer_settime(timer, 0, &time, std::ptr::null_mut()), 0);
    }
}

fn poll_socket(events: i16, milliseconds: i32) -> bool {
    // SAFETY: there is one struct.
    unsafe { libc::poll(&mut libc::pollfd { fd: 0, events, revents: 0 }, 1, milliseconds) > 0 }
}

fn levels() -> Levels {
    // SAFETY: the first only returns free pages to the system, and the second reads the allocator's totals.
    let (_, malloc) = unsafe { (libc::malloc_trim(0), libc::mallinfo2()) };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let segment = maps.lines().find(|line| line.contains("/SYSV")).map(|line| {
        let words: Vec<_> = line.split([' ', '-']).collect();
        let [start, end] = [words[0], words[1]].map(|word| u64::from_str_radix(word, 16).unwrap());
        [line.split_whitespace().nth(4).unwrap().parse().unwrap(), end - start]
    });
    Levels {
        heap_kib: (malloc.uordblks + malloc.hblkhd) as u64 >> 10,
        resident_kib: process_status("RssAnon"),
        threads: process_status("Threads"),
        descriptors: std::fs::read_dir("/proc/self/fd").unwrap().count() as u64,
        mappings: maps.lines().count() as u64,
        segment,
    }
}

/// The child tries each call, drops all that it has inherited, and lingers.
fn fork(open: &mut Option<Open>) -> i32 {
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    // SAFETY: the child only uses the library, which is made for that, and the allocator.
    let child = unsafe { libc::fork() };
    if child != 0 {
        drop(writer);
        reader.read_exact(&mut [0]).expect("the child was refused everything");
        return child;
    }
    let Open { store, engines, .. } = open.as_ref().unwrap();
    let (Engine { binding, cache, .. }, keys) = (engines.values().next().unwrap(), names(&[0]));
    let (blocks, options) = (KeyedBlocks::new(&keys, &[0]), TransferOptions::default());
    let results = [
        binding.put(&blocks, Order::Unordered, &options).map(drop),
        binding.get(&blocks, Order::Unordered, &options).map(drop),
        binding.prefetch(&keys, &options).map(drop),
        binding.matched(&keys).map(drop),
        binding.contains(&keys).map(drop),
        binding.hold(&keys, &Default::default()).map(drop),
        binding.feed(0, 1).map(drop),
        binding.remove(&keys),
        binding.clear(),
        store.bind("other", &[Member::of(cache)], &Default::default()).map(drop),
        store.stats().map(drop),
        store.verify(false, |_, _| ()).map(drop),
        store.flush(),
    ];
    results.into_iter().for_each(|result| refused(result, ErrorKind::Unsupported, &["fork"]));
    *open = None;
    writer.write_all(&[1]).unwrap();
    while !poll_socket(libc::POLLRDHUP, -1) {}
    // SAFETY: it ends the process.
    unsafe { libc::_exit(0) }
}

struct Engine {
    binding: Binding,
    cache: Cache,
    memory: Buffer,
}

struct Open {
    context: Context,
    store: Store,
    engines: HashMap<Shard, Engine>,
    holds: Vec<Hold>,
    unfinished: Option<(Shard, Transfer)>,
}

fn outcomes(transfer: &Transfer, arrived: impl Fn(usize) -> Vec<u32>) -> Outcomes {
    _ = transfer.wait(PATIENCE);
    let count = transfer.statuses(0).expect("the transfer hangs").len();
    let outcome = |at| transfer.reason(0, at).unwrap().map_or_else(|| Ok(arrived(at)), |error| Err(error.into()));
    (0..count).map(outcome).collect()
}

impl Open {
    fn new(setup: &Setup) -> Result<Self> {
        let mut options = ContextOptions::default();
        options.threads = 2;
        let context = Context::new(setup.is_on_gpu.then_some(0), &options)?;
        let mut options = StoreOptions::with_budgets(setup.memory_bytes, setup.disk_bytes);
        options.codec = if setup.packs { Codec::Lossless } else { Codec::None };
        let store = Store::open(&context, &setup.folder, &options)?;
        Ok(Self { context, store, engines: HashMap::new(), holds: Vec::new(), unfinished: None })
    }

    fn engine(&mut self, shard: Shard) -> &Engine {
        self.engines.entry(shard).or_insert_with(|| {
            let tier = if self.context.device().is_some() { Tier::Device } else { Tier::System };
            let memory = allocate(&self.context, tier, (BLOCKS * shard.block_bytes()) as u64);
            let cache = Cache::bind(&shard.layout(), &[(memory.clone(), 0)]).unwrap();
            let [layers, heads, ..] = SPACES[shard.space];
            let member = Member::of(&cache).layers(shard.layers[0], layers).heads(shard.heads[0], heads);
            Engine { binding: self.store.bind("model", &[member], &Default::default()).unwrap(), cache, memory }
        })
    }

    fn binding(&mut self, space: usize) -> &Binding {
        &self.engine(Shard::whole(space)).binding
    }

    fn submit_put(&mut self, shard: Shard, keys: &[u32], version: u32, is_held: bool) -> Result<Transfer> {
        let (engine, names, ids) = (self.engine(shard), names(keys), Vec::from_iter(0..keys.len() as i64));
        write(&engine.memory, 0, &keys.iter().map(|&key| shard.block(key, version)).collect::<Vec<_>>().concat());
        let (blocks, mut options) = (KeyedBlocks::new(&names, &ids[..]), TransferOptions::default());
        options.held = is_held;
        engine.binding.put(&if is_held { blocks.by_layer() } else { blocks }, Order::Unordered, &options)
    }

    fn put(&mut self, shard: Shard, keys: &[u32], version: u32) -> Result<Outcomes> {
        Ok(outcomes(&self.submit_put(shard, keys, version, false)?, |_| Vec::new()))
    }

    fn get(&mut self, shard: Shard, keys: &[u32]) -> Result<Outcomes> {
        let (engine, names, ids) = (self.engine(shard), names(keys), Vec::from_iter(0..keys.len() as i64));
        let bytes = shard.block_bytes();
        write(&engine.memory, 0, &vec![0xa5; keys.len() * bytes]);
        let transfer =
            engine.binding.get(&KeyedBlocks::new(&names, &ids[..]), Order::Unordered, &Default::default())?;
        Ok(outcomes(&transfer, |at| shard.versions(keys[at], &read(&engine.memory, (at * bytes) as u64, bytes as u64))))
    }

    fn hold(&mut self, space: usize, keys: &[u32], in_memory: bool) -> Result<usize> {
        let mut options = HoldOptions::default();
        options.in_memory = in_memory;
        let hold = self.binding(space).hold(&names(keys), &options)?;
        let count = hold.count();
        self.holds.push(hold);
        Ok(count)
    }

    /// Keys that have reached the disk make room in memory, so a put is tried again after a flush.
    fn fill(&mut self, space: usize) -> Result<u32> {
        let (mut count, mut is_flushed) = (0, false);
        loop {
            let key = [FIRST_FILLING_KEY + count];
            match self.put(Shard::whole(space), &key, 0)?.remove(0) {
                Ok(_) => (count, is_flushed) = (count + self.hold(space, &key, false)? as u32, false),
                Err(failure) => {
                    assert_eq!(failure.kind, "NoRoom", "{failure:?}");
                    if std::mem::replace(&mut is_flushed, true) {
                        return Ok(count);
                    }
                    self.store.flush()?;
                }
            }
        }
    }

    fn churn(&mut self, rng: &mut Rng) -> Tally {
        let mut tally = Tally::default();
        while !poll_socket(libc::POLLIN, 0) {
            let outcomes = self.churn_once(rng, &mut tally).unwrap_or_else(|error| vec![Err(error.into())]);
            for failure in outcomes.into_iter().filter_map(Result::err) {
                assert!(["NotFound", "NoRoom", "Busy", "Timeout"].contains(&&*failure.kind), "{failure:?}");
                tally.stalls += u64::from(["Busy", "Timeout"].contains(&&*failure.kind));
            }
            self.holds.clear();
            tally.calls += 1;
        }
        tally
    }

    fn churn_once(&mut self, rng: &mut Rng, tally: &mut Tally) -> Result<Outcomes> {
        let space = rng.usize(..SPACES.len());
        let (shard, first) = (Shard::random(rng, space), rng.u32(..CHURNED_KEYS[space]));
        let keys = Vec::from_iter(first..first + rng.u32(1..=if space == 3 { 3 } else { BLOCKS as u32 }));
        match rng.u32(..2000) {
            0 => self.binding(space).clear().map(|()| Vec::new()),
            1..5 => self.store.flush().map(|()| Vec::new()),
            5..20 => self.binding(space).remove(&names(&keys)).map(|()| Vec::new()),
            20..100 => Ok(outcomes(&self.binding(space).prefetch(&names(&keys), &Default::default())?, |_| Vec::new())),
            100..1000 => self.put(shard, &keys, rng.u32(..)),
            _ => {
                self.hold(space, &keys, rng.bool())?;
                let found = self.get(shard, &keys)?;
                tally.checked_bytes += (found.iter().flatten().count() * shard.block_bytes()) as u64;
                Ok(found)
            }
        }
    }

    fn answer(&mut self, call: Call) -> Result<Value> {
        Ok(match call {
            Call::Put(shard, keys, version) => json!(self.put(shard, &keys, version)?),
            Call::BeginPut(shard, keys, version) => {
                let transfer = self.submit_put(shard, &keys, version, true)?;
                transfer.ready(0, None)?;
                transfer.wait_stage(0, PATIENCE)?;
                self.unfinished = Some((shard, transfer));
                Value::Null
            }
            Call::FinishPut => {
                let (shard, transfer) = self.unfinished.take().unwrap();
                (1..shard.layers[1] as u32).try_for_each(|layer| transfer.ready(layer, None))?;
                json!(transfer.wait(PATIENCE)?)
            }
            Call::Get(shard, keys) => json!(self.get(shard, &keys)?),
            Call::Prefetch(shard, keys) => {
                json!(outcomes(&self.engine(shard).binding.prefetch(&names(&keys), &Default::default())?, |_| vec![]))
            }
            Call::Match(space, keys) => json!(self.binding(space).matched(&names(&keys))?),
            Call::Contains(space, keys) => json!(self.binding(space).contains(&names(&keys))?),
            Call::Hold { space, keys, in_memory } => json!(self.hold(space, &keys, in_memory)?),
            Call::Release => json!(self.holds.drain(..).count()),
            Call::Remove(space, keys) => json!(self.binding(space).remove(&names(&keys))?),
            Call::Clear(Some(space)) => json!(self.binding(space).clear()?),
            Call::Clear(None) => json!(self.store.clear(None)?),
            Call::Flush => json!(self.store.flush()?),
            Call::Stats => {
                json!(
                    self.store.stats()?.figures().iter().map(|each| (each.name.into(), each.value)).collect::<Stats>()
                )
            }
            Call::Fill(space) => json!(self.fill(space)?),
            Call::Churn { seed } => json!(self.churn(&mut Rng::with_seed(seed))),
            Call::Open(_) | Call::Close | Call::Levels | Call::Fork | Call::Signalled { .. } => unreachable!(),
        })
    }
}
