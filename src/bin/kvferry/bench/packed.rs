//! Copies to and from a packed pool, on the values of a real model's cache.

use std::path::Path;

use kvferry::{AllocateOptions, Cache, CacheCopy, Codec, Order, Pattern, Side, Tier};

use super::routes::transfer;
use super::timing::in_turns;
use super::{Bench, Case, LAYER_SEPARATE, Line, Pool};
use crate::Result;

pub const CASES: &[Case] = &[
    Case::host(
        "packed_size",
        "The raw bytes of blocks of --sample, over the room that they take in a packed pool.",
        "The raw bytes.",
        |bench| on_sample(bench, "packed_size", size),
    ),
    Case::gpu(
        "packed_offload",
        "Layer-separate blocks of --sample on the GPU to a packed pool in pinned memory, counting raw bytes.",
        "A plain copy from the GPU to pinned memory.",
        |bench| on_sample(bench, "packed_offload", |trip, case| trip.offload(case)),
    ),
    Case::gpu("packed_onboard", "The reverse.", "A plain copy from pinned memory to the GPU.", |bench| {
        on_sample(bench, "packed_onboard", |trip, case| trip.onboard(case))
    }),
    Case::gpu(
        "packed_by_layer",
        "The same with a stage for each layer, which a stream waits for.",
        "A plain copy from pinned memory to the GPU.",
        |bench| on_sample(bench, "packed_by_layer", by_layer),
    ),
    Case::gpu(
        "packed_budget",
        "To and from a pool whose budget is the raw size over 1.42. Reports the worse direction.",
        "A plain copy between the GPU and pinned memory, in the same direction.",
        |bench| on_sample(bench, "packed_budget", |trip, case| both_ways(&trip.within_budget()?, case)),
    ),
    Case::gpu(
        "packed_random",
        "Random bytes on the GPU to a packed pool and back. Reports the worse direction.",
        "A plain copy between the GPU and pinned memory, in the same direction.",
        |bench| {
            let trip = Trip::new(bench, Tier::Device)?;
            trip.engine.randomize()?;
            Ok(vec![both_ways(&trip, "packed_random")?])
        },
    ),
    Case::host(
        "packed_cpu",
        "Layer-separate blocks of --sample in host memory to a packed pool and back. Reports the worse direction.",
        "The same copy with a raw pool.",
        |bench| on_sample(bench, "packed_cpu", |trip, case| both_ways(&trip, case)),
    ),
];

/// The order in which a packed pool takes its values, so that those of one head's block stay together.
const SHEETS: &str = "block layer head kv token dim";
/// The values of one layer, kv and head in a block of the reference cache.
const SHEET_BYTES: usize = 4096;
/// How many times as many blocks as raw memory the pool of `packed_budget` holds.
const BUDGET_GAIN: f64 = 1.42;
const MOST_SAMPLE_BYTES: u64 = 1 << 30;

/// Reads BF16 values, which come 2,048 at a time from one layer, kv and head.
pub fn read_sample(path: &Path) -> Result<Vec<u8>> {
    let unreadable = |cause| format!("cannot read the sample {path:?}: {cause}");
    let bytes = path.metadata().map_err(unreadable)?.len();
    if !(1..=MOST_SAMPLE_BYTES).contains(&bytes) || !bytes.is_multiple_of(SHEET_BYTES as u64) {
        let rule = format!("a multiple of {SHEET_BYTES}, up to {MOST_SAMPLE_BYTES}");
        return Err(format!("the sample {path:?} has {bytes} bytes, but needs {rule}").into());
    }
    Ok(std::fs::read(path).map_err(unreadable)?)
}

/// An engine's cache and a packed pool, with a raw pool like it for the limit and the checks.
pub struct Trip<'a> {
    pub(super) bench: &'a Bench,
    pub(super) engine: Pool,
    pub(super) raw: Pool,
    packed: Cache,
}

impl<'a> Trip<'a> {
    /// The engine's cache is in `tier`.
    pub fn new(bench: &'a Bench, tier: Tier) -> Result<Self> {
        let host = if tier == Tier::Device { Tier::Pinned } else { Tier::System };
        let (engine, raw) = (bench.pool(LAYER_SEPARATE, tier)?, bench.pool(SHEETS, host)?);
        Ok(Self { bench, packed: packed_like(bench, &raw.cache, 0)?, engine, raw })
    }

    /// The same with a pool that has a budget. Its other blocks are written too, so that it is as full as in use.
    fn within_budget(self) -> Result<Self> {
        let (layout, Self { bench, engine, raw, .. }) = (self.raw.cache.layout().clone(), self);
        let packed = packed_like(bench, &raw.cache, (layout.buffer_bytes() as f64 / BUDGET_GAIN) as u64)?;
        let all = Vec::from_iter(0..layout.geometry().blocks as i64);
        let sources = Vec::from_iter(engine.ids.iter().copied().cycle().take(all.len()));
        let trip = Self { bench, engine, raw, packed };
        trip.run(CacheCopy::new(Side::blocks(&trip.engine.cache, &sources), Side::blocks(&trip.packed, &all)))?;
        Ok(trip)
    }

    /// Fills the engine's blocks with `sample`, over and over. Each packet is coded alone, so none gains by that.
    pub fn fill(&self, sample: &[u8]) -> Result {
        // SAFETY: the buffer is host memory of this size, and no transfer is running.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(self.raw.buffer.as_ptr(), self.raw.buffer.bytes() as usize) };
        bytes.chunks_mut(sample.len()).for_each(|part| part.copy_from_slice(&sample[..part.len()]));
        self.run(self.raw.copy_to(&self.engine))
    }

    fn run(&self, copy: CacheCopy<'_>) -> Result {
        transfer(self.bench, copy, Order::Unordered)
    }

    fn side(&self) -> Side<'_> {
        Side::blocks(&self.packed, &self.raw.ids)
    }

    fn pack(&self) -> Result {
        self.run(CacheCopy::new(self.engine.side(), self.side()))
    }

    /// The raw bytes over the room that they take.
    pub fn size_ratio(&self) -> Result<f64> {
        Ok(self.engine.payload() as f64 / self.packed.stored_bytes(&self.raw.ids)?.iter().sum::<u64>() as f64)
    }

    /// A plain copy across the link, or in host memory the same copy between raw caches.
    pub(super) fn limit(&self, src: &Pool, dst: &Pool) -> Result {
        match self.engine.buffer.tier() {
            Tier::Device => self.bench.baseline()?.copy(&src.buffer, &dst.buffer, src.payload()),
            _ => self.run(src.copy_to(dst)),
        }
    }

    /// Packs the engine's blocks over poison, and counts the bytes that differ once the CPU has unpacked them.
    fn check_packing(&self) -> Result<u64> {
        let context = &self.bench.context;
        context.fill(&self.side(), Pattern::Constant(0xa5), Order::Unordered, &Default::default())?.wait(None)?;
        self.pack()?;
        self.raw.poison()?;
        self.run(CacheCopy::new(self.side(), self.raw.side()))?;
        self.raw.wrong_bytes(&self.engine)
    }

    pub fn offload(&self, case: &str) -> Result<Line> {
        let [limit, seconds] = in_turns(|| self.limit(&self.engine, &self.raw), || self.pack())?;
        Ok(Line::new(case, self.engine.payload(), seconds, limit, self.check_packing()?))
    }

    pub fn onboard(&self, case: &str) -> Result<Line> {
        self.load(case, |copy| self.run(copy))
    }

    fn load(&self, case: &str, run: impl Fn(CacheCopy<'_>) -> Result) -> Result<Line> {
        let (packed_wrong, unpack) = (self.check_packing()?, || run(CacheCopy::new(self.side(), self.engine.side())));
        let [limit, seconds] = in_turns(|| self.limit(&self.raw, &self.engine), unpack)?;
        self.engine.poison().and_then(|()| unpack())?;
        Ok(Line::new(case, self.engine.payload(), seconds, limit, packed_wrong + self.engine.wrong_bytes(&self.raw)?))
    }
}

fn packed_like(bench: &Bench, raw: &Cache, budget_bytes: u64) -> Result<Cache> {
    let mut options = AllocateOptions::default();
    (options.codec, options.budget_bytes) = (Codec::Lossless, budget_bytes);
    Ok(Cache::allocate(&bench.context, raw.layout(), raw.tier(), &options)?)
}

pub(super) fn on_sample(bench: &Bench, case: &str, measure: fn(Trip<'_>, &str) -> Result<Line>) -> Result<Vec<Line>> {
    let Some(sample) = &bench.sample else {
        let blank = Line { case: case.into(), ..Line::default() };
        return Ok(vec![blank.note("skipped", "it needs a real model's values; give --sample")]);
    };
    let needs_gpu = !CASES.iter().any(|each| each.name == case && !each.needs_gpu);
    let trip = Trip::new(bench, if needs_gpu { Tier::Device } else { Tier::System })?;
    trip.fill(sample)?;
    Ok(vec![measure(trip, case)?])
}

fn size(trip: Trip<'_>, case: &str) -> Result<Line> {
    let wrong_bytes = trip.check_packing()?;
    Ok(Line { case: case.into(), ratio: Some(trip.size_ratio()?), wrong_bytes, ..Line::default() })
}

fn both_ways(trip: &Trip<'_>, case: &str) -> Result<Line> {
    let (there, back) = (trip.offload(case)?, trip.onboard(case)?);
    let (packing, unpacking) = (there.ratio, back.ratio);
    Ok(there.worse(back).note("packing", packing).note("unpacking", unpacking))
}

fn by_layer(trip: Trip<'_>, case: &str) -> Result<Line> {
    let (bench, stream) = (trip.bench, trip.bench.baseline()?.stream(0)?);
    trip.load(case, |copy| {
        let transfer = bench.context.submit(&[copy.by_layer()], Order::After(stream), &Default::default())?;
        (0..bench.shape.layers as u32).try_for_each(|layer| transfer.wait_stage_stream(layer, stream, None))?;
        Ok(transfer.wait(None)?)
    })
}
