//! Replays a trace of requests on a real store, to find the share of blocks that each budget hits.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use kvferry::store::{KeyedBlocks, StoreOptions};
use kvferry::{Cache, Codec, Dtype, ErrorKind, Geometry, Layout, Order, Tier};
use serde::Deserialize;

use super::store::{get, new_folder, open};
use super::{Bench, Case, Line, UNIVERSAL};
use crate::{Result, size};

pub const CASE: &str = "store_hits";
pub const CASES: &[Case] = &[Case::host(
    CASE,
    "The share of blocks that hit when --trace is replayed as a match and then a put, with memory for each of \
     --trace-blocks unpacked blocks.",
    "None. The note `lru` is the share of an ideal LRU cache of as many blocks.",
    replay_all,
)];

const MOST_TRACE_BYTES: u64 = 2 << 30;

#[derive(clap::Args)]
pub struct Replay {
    /// Requests to replay on a store, as JSON lines whose `hash_ids` name the blocks of each prefix
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The memory budgets to try, in blocks; may be repeated
    #[arg(long, value_name = "COUNT", requires = "trace", default_values_t = [2000, 5000, 10_000, 20_000])]
    trace_blocks: Vec<u32>,
    /// The size of a block in the replay
    #[arg(long, value_name = "SIZE", requires = "trace", default_value = "32KiB", allow_hyphen_values = true, value_parser = size::parse)]
    trace_block_bytes: u64,
}

pub struct Trace {
    /// The blocks of each, numbered from 0.
    requests: Vec<Vec<u64>>,
    budgets: Vec<u32>,
    block_bytes: u64,
}

#[derive(Deserialize)]
struct Request {
    hash_ids: Vec<Id>,
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
#[serde(untagged, expecting = "each of `hash_ids` must be a string, or a whole number of 64 bits")]
enum Id {
    Unsigned(u64),
    Signed(i64),
    Text(String),
}

impl Replay {
    pub fn read(&self) -> Result<Option<Trace>> {
        let Some(path) = &self.trace else { return Ok(None) };
        let block_bytes = self.trace_block_bytes;
        if !(8..=1 << 30).contains(&block_bytes) || !block_bytes.is_multiple_of(8) {
            return Err(format!("--trace-block-bytes is {block_bytes}, but needs a multiple of 8, up to 1 GiB").into());
        }
        let requests = read_requests(path).map_err(|cause| format!("cannot read the trace {path:?}: {cause}"))?;
        Ok(Some(Trace { requests, budgets: self.trace_blocks.clone(), block_bytes }))
    }
}

fn read_requests(path: &Path) -> Result<Vec<Vec<u64>>> {
    if path.metadata()?.len() > MOST_TRACE_BYTES {
        return Err(format!("it is larger than the limit of {}", size::show(MOST_TRACE_BYTES)).into());
    }
    let text = std::io::read_to_string(std::io::Read::take(std::fs::File::open(path)?, MOST_TRACE_BYTES))?;
    let (mut numbers, mut requests) = (HashMap::new(), Vec::new());
    for request in serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter::<Request>() {
        let request = request.map_err(|cause| {
            format!("{}; each line must be an object with `hash_ids`", cause.to_string().escape_debug())
        })?;
        let number = |id| {
            let next = numbers.len() as u64;
            *numbers.entry(id).or_insert(next)
        };
        requests.push(request.hash_ids.into_iter().map(number).collect::<Vec<_>>());
    }
    if numbers.is_empty() { Err("it names no block".into()) } else { Ok(requests) }
}

fn replay_all(bench: &Bench) -> Result<Vec<Line>> {
    let blank = Line { case: CASE.into(), ..Line::default() };
    let Some(trace) = &bench.trace else { return Ok(vec![blank.note("skipped", "it needs requests; give --trace")]) };
    let asked = trace.requests.iter().map(Vec::len).sum::<usize>() as f64;
    let line = |&blocks: &u32| {
        let (hits, wrong_bytes) = replay(bench, trace, blocks)?;
        let line = Line { ratio: Some(hits as f64 / asked), wrong_bytes, ..blank.clone() };
        Ok(line.note("blocks", blocks).note("lru", lru_hits(trace, blocks as usize) as f64 / asked))
    };
    trace.budgets.iter().map(line).collect()
}

/// It gives the hits, and the wrong bytes of what is left at the end. Each word of a block is its number.
fn replay(bench: &Bench, trace: &Trace, budget_blocks: u32) -> Result<(usize, u64)> {
    let (longest, words) = (trace.requests.iter().map(Vec::len).max().unwrap_or(0), trace.block_bytes as usize / 8);
    // No more of a request than this can be stored.
    let longest = longest.min(budget_blocks.max(1) as usize);
    let geometry = Geometry { blocks: longest as u64, layers: 1, kv: 1, tokens: 1, heads: 1, dim: trace.block_bytes };
    let layout = Layout::parse(UNIVERSAL, Dtype::U8, geometry)?;
    let buffer = bench.context.allocate(layout.buffer_bytes(), Tier::System, &Default::default())?;
    // SAFETY: the buffer has these blocks, and each is used only between transfers.
    let block =
        |id: usize| unsafe { std::slice::from_raw_parts_mut(buffer.as_ptr().cast::<u64>().add(id * words), words) };
    let (folder, mut options) =
        (new_folder()?, StoreOptions::with_budgets(u64::from(budget_blocks) * trace.block_bytes, 0));
    options.codec = Codec::None;
    let (_store, kv) = open(bench, &folder, &options, &Cache::bind(&layout, &[(buffer.clone(), 0)])?)?;

    let (ids, mut hits, mut wrong_bytes) = (Vec::from_iter(0..longest as i64), 0, 0);
    let keys_of = |numbers: &[u64]| Vec::from_iter(numbers.iter().take(longest).map(|number| number.to_le_bytes()));
    for numbers in &trace.requests {
        let keys = keys_of(numbers);
        let found = kv.matched(&keys)?;
        hits += found;
        (found..keys.len()).for_each(|id| block(id).fill(numbers[id]));
        match kv.put(&KeyedBlocks::new(&keys, &ids[..keys.len()]), Order::Unordered, &Default::default())?.wait(None) {
            Err(cause) if cause.kind() == ErrorKind::NoRoom => {}
            done => done?,
        }
    }
    // A get is a reuse, so the check comes last.
    for numbers in trace.requests.iter().rev() {
        let keys = keys_of(numbers);
        let found = kv.matched(&keys)?;
        (0..found).for_each(|id| block(id).fill(u64::MAX));
        get(&kv, &keys[..found], &ids[..found])?;
        let wrong_words = (0..found).map(|id| block(id).iter().filter(|&&word| word != numbers[id]).count());
        wrong_bytes += 8 * wrong_words.sum::<usize>() as u64;
    }
    Ok((hits, wrong_bytes))
}

/// It too evicts a prefix's tail before its head.
fn lru_hits(trace: &Trace, capacity: usize) -> usize {
    let (mut times, mut by_time, mut now, mut hits) = (HashMap::new(), BTreeMap::new(), 0u64, 0);
    for numbers in &trace.requests {
        hits += numbers.iter().take_while(|&number| times.contains_key(number)).count();
        for &number in numbers.iter().rev() {
            now += 1;
            times.insert(number, now).and_then(|before| by_time.remove(&before));
            by_time.insert(now, number);
        }
        while times.len() > capacity
            && let Some((_, oldest)) = by_time.pop_first()
        {
            times.remove(&oldest);
        }
    }
    hits
}
