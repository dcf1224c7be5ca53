//! A store's puts, gets and look-ups, and its opening.

use std::collections::HashSet;
use std::hint::black_box;
use std::ops::Range;

use kvferry::store::{Binding, KeyedBlocks, Member, Store, StoreOptions};
use kvferry::{Cache, Dtype, Geometry, Layout, Order, Tier};
use tempfile::TempDir;

use super::file::{READ_LIMIT, beside_the_disk, folder, race};
use super::packed::on_sample;
use super::routes::transfer;
use super::timing::{in_turns, middle, once};
use super::{Bench, Case, Line, Trip, UNIVERSAL};
use crate::Result;

pub const CASES: &[Case] = &[
    Case::gpu(
        "store_memory",
        "A put of new keys from the GPU to a store's full memory tier, with blocks of --sample, and a get. Reports the \
         worse direction.",
        "A plain copy between the GPU and pinned memory, in the same direction.",
        |bench| on_sample(bench, "store_memory", memory),
    ),
    Case::gpu(
        "store_disk",
        "A get of blocks of --sample to the GPU from a store's uncached disk tier under TMPDIR, verified, and kept in \
         its memory tier. It counts raw bytes.",
        READ_LIMIT,
        |bench| on_sample(bench, "store_disk", disk),
    ),
    Case::host(
        "store_match",
        "A match of 1,024 keys of 32 bytes among 8,192 for each of --blocks. The ratio is of times, so lower is better.",
        "As many look-ups in a hash set of this process's.",
        |bench| Ok(vec![matching(bench)?]),
    ),
    Case::host(
        "store_open",
        "The seconds to open a store under TMPDIR with 8,192 keys of 64 bytes for each of --blocks, and the bytes a key \
         of its index.",
        "None.",
        |bench| Ok(vec![opening(bench)?]),
    )
    .on_request(),
];

const KEYS_FOR_A_BLOCK: u64 = 8192;
const MATCHED_KEYS: u64 = 1024;
/// The keys of one put of small blocks.
const PUT_KEYS: u64 = 4096;

/// A folder that goes with its handle.
pub fn new_folder() -> Result<TempDir> {
    Ok(tempfile::Builder::new().prefix("kvferry-bench-").tempdir_in(folder())?)
}

/// Keys that look like hashes.
fn keys<const BYTES: usize>(numbers: Range<u64>) -> Vec<[u8; BYTES]> {
    let key = |number| {
        let mut key = [0; BYTES];
        fastrand::Rng::with_seed(number).fill(&mut key);
        key
    };
    numbers.map(key).collect()
}

fn put(kv: &Binding, keys: &[impl AsRef<[u8]>], blocks: &[i64]) -> Result {
    Ok(kv.put(&KeyedBlocks::new(keys, blocks), Order::Unordered, &Default::default())?.wait(None)?)
}

pub fn get(kv: &Binding, keys: &[impl AsRef<[u8]>], blocks: &[i64]) -> Result {
    Ok(kv.get(&KeyedBlocks::new(keys, blocks), Order::Unordered, &Default::default())?.wait(None)?)
}

pub fn open(bench: &Bench, folder: &TempDir, options: &StoreOptions, engine: &Cache) -> Result<(Store, Binding)> {
    let store = Store::open(&bench.context, folder, options)?;
    let kv = store.bind("bench", &[Member::of(engine)], &Default::default())?;
    Ok((store, kv))
}

/// Room for this many calls' packed blocks, and for the index.
fn room_for(trip: &Trip<'_>, calls: u64) -> u64 {
    calls * trip.engine.payload() * 3 / 4 + (16 << 20)
}

fn memory(trip: Trip<'_>, case: &str) -> Result<Line> {
    let (Trip { bench, engine, raw, .. }, folder) = (&trip, new_folder()?);
    let (store, kv) = open(bench, &folder, &StoreOptions::with_budgets(room_for(&trip, 4), 0), &engine.cache)?;
    let (count, mut used) = (engine.ids.len() as u64, 0);
    let mut put_new = || {
        used += count;
        put(&kv, &keys::<32>(used - count..used), &engine.ids)
    };
    while store.stats()?.evictions == 0 {
        put_new()?;
    }
    let [limit, seconds] = in_turns(|| trip.limit(engine, raw), put_new)?;
    let putting = Line::new(case, engine.payload(), seconds, limit, 0);

    // The limit has overwritten the blocks that the checks compare with.
    transfer(bench, engine.copy_to(raw), Order::Unordered)?;
    let latest = keys::<32>(used - count..used);
    let [limit, seconds] = in_turns(|| trip.limit(raw, engine), || get(&kv, &latest, &engine.ids))?;
    engine.poison().and_then(|()| get(&kv, &latest, &engine.ids))?;
    let getting = Line::new(case, engine.payload(), seconds, limit, engine.wrong_bytes(raw)?);

    let stream = bench.baseline()?.stream(0)?;
    let get_by_layer = || {
        let transfer =
            kv.get(&KeyedBlocks::new(&latest, &engine.ids).by_layer(), Order::After(stream), &Default::default())?;
        (0..bench.shape.layers as u32).try_for_each(|layer| transfer.wait_stage_stream(layer, stream, None))?;
        Ok(transfer.wait(None)?)
    };
    let [limit, seconds] = in_turns(|| trip.limit(raw, engine), get_by_layer)?;
    engine.poison().and_then(|()| get_by_layer())?;
    let getting = Line { wrong_bytes: getting.wrong_bytes + engine.wrong_bytes(raw)?, ..getting };

    let (put, get, packing) = (putting.ratio, getting.ratio, store.stats()?.packing_ratio());
    Ok(putting
        .worse(getting)
        .note("put", put)
        .note("get", get)
        .note("get_by_layer", limit / seconds)
        .note("packing_ratio", packing))
}

fn disk(trip: Trip<'_>, case: &str) -> Result<Line> {
    let (Trip { bench, engine, raw, .. }, folder) = (&trip, new_folder()?);
    let (options, keys) =
        (StoreOptions::with_budgets(room_for(&trip, 2), room_for(&trip, 2)), keys::<32>(0..engine.ids.len() as u64));
    let (store, kv) = open(bench, &folder, &options, &engine.cache)?;
    let writing = once(|| put(&kv, &keys, &engine.ids).and_then(|()| Ok(store.flush()?)))?;
    drop((store, kv));
    // A store that has just been opened has nothing in memory.
    let read = || {
        let (_store, kv) = open(bench, &folder, &options, &engine.cache)?;
        for file in std::fs::read_dir(&folder)? {
            rustix::fs::fadvise(std::fs::File::open(file?.path())?, 0, None, rustix::fs::Advice::DontNeed)?;
        }
        engine.poison()?;
        once(|| get(&kv, &keys, &engine.ids))
    };
    read()?;
    let (seconds, best) = race(bench, Some(&folder.path().join("plain")), engine.payload(), false, read)?;
    let line = Line { wrong_bytes: engine.wrong_bytes(raw)?, ..beside_the_disk(case, engine.payload(), seconds, best) };
    Ok(line.note("put_and_flush_gbps", engine.payload() as f64 / writing / 1e9))
}

/// A store with many keys, whose blocks have 64 bytes.
fn crowded<const BYTES: usize>(bench: &Bench, folder: &TempDir, disk_bytes: u64) -> Result<(Store, Binding)> {
    let (count, blocks) = (bench.shape.blocks * KEYS_FOR_A_BLOCK, Vec::from_iter(0..PUT_KEYS as i64));
    let geometry = Geometry { blocks: PUT_KEYS, layers: 1, kv: 2, tokens: 1, heads: 1, dim: 16 };
    let engine = Cache::allocate(
        &bench.context,
        &Layout::parse(UNIVERSAL, Dtype::BF16, geometry)?,
        Tier::System,
        &Default::default(),
    )?;
    let (store, kv) = open(bench, folder, &StoreOptions::with_budgets(count * 384 + (16 << 20), disk_bytes), &engine)?;
    (0..count)
        .step_by(PUT_KEYS as usize)
        .try_for_each(|first| put(&kv, &keys::<BYTES>(first..first + PUT_KEYS), &blocks))?;
    Ok((store, kv))
}

fn matching(bench: &Bench) -> Result<Line> {
    let (count, folder) = (bench.shape.blocks * KEYS_FOR_A_BLOCK, new_folder()?);
    let ((_store, kv), all) = (crowded::<32>(bench, &folder, 0)?, keys::<32>(0..count));
    let set: HashSet<_> = all.iter().copied().collect();
    // Each run asks for other keys, so that neither side finds them in the CPU's cache.
    let prompts = || all.chunks(MATCHED_KEYS as usize).cycle().step_by(3);
    let (mut for_set, mut for_store, mut missed) = (prompts(), prompts(), 0);
    let look_up = || {
        black_box(for_set.next().into_iter().flatten().take_while(|&key| set.contains(key)).count());
        Ok(())
    };
    let match_keys = || {
        missed += MATCHED_KEYS - kv.matched(for_store.next().unwrap_or_default())? as u64;
        Ok(())
    };
    let [limit, seconds] = in_turns(look_up, match_keys)?;
    let line =
        Line { case: "store_match".into(), ratio: Some(seconds / limit), wrong_bytes: 32 * missed, ..Line::default() };
    Ok(line.note("keys", count).note("microseconds", seconds * 1e6).note("limit_microseconds", limit * 1e6))
}

fn opening(bench: &Bench) -> Result<Line> {
    const ROUNDS: usize = 3;
    let (count, folder) = (bench.shape.blocks * KEYS_FOR_A_BLOCK, new_folder()?);
    crowded::<64>(bench, &folder, count * 4608 + (16 << 20))?.0.close()?;
    let (mut seconds, mut stats) = (Vec::new(), Default::default());
    for _ in 0..ROUNDS {
        let start = std::time::Instant::now();
        let store = Store::open(&bench.context, &folder, &Default::default())?;
        seconds.push(start.elapsed().as_secs_f64());
        stats = store.stats()?;
    }
    let line = Line { case: "store_open".into(), wrong_bytes: 64 * count.abs_diff(stats.keys), ..Line::default() };
    Ok(line
        .note("keys", count)
        .note("seconds", middle(seconds))
        .note("index_bytes_a_key", stats.index_bytes as f64 / count as f64))
}
