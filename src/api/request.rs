//! What a caller asks for, and the checks that turn it into jobs.

use std::ops::Range;
use std::sync::Arc;

use super::cache::Cache;
use super::transfer::Transfer;
use crate::codec::Codec;
use crate::cuda::Stream;
use crate::error::{Result, error, require, try_collect};
use crate::layout::Axis;
use crate::limits::{MAX_EXTENT, MAX_SCALES};
use crate::memory::Tier;
use crate::plan::{Access, IdList, Route, Selection};
use crate::schedule::task::Backend;
use crate::steps::engine::Engine;
use crate::steps::job::{Job, Memory, Op, Operand};

/// Ids in device or pinned memory, which are read in stream order.
///
/// -1 is padding and is skipped. An id out of range is skipped and fails its position. Repeats are not detected.
#[derive(Clone, Copy, Debug)]
pub struct DeviceIds {
    address: u64,
    count: u64,
    wide: bool,
}

impl DeviceIds {
    /// # Safety
    /// The ids must stay valid until the transfer ends, or for as long as a graph that captured it is replayed.
    pub unsafe fn from_i32(ids: *const i32, count: u64) -> Self {
        Self { address: ids as u64, count, wide: false }
    }

    /// # Safety
    /// As for [`Self::from_i32`].
    pub unsafe fn from_i64(ids: *const i64, count: u64) -> Self {
        Self { address: ids as u64, count, wide: true }
    }
}

/// A list of block ids or token slots.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Ids<'a> {
    /// On the host, checked and copied before the call returns.
    I32(&'a [i32]),
    /// Likewise.
    I64(&'a [i64]),
    /// On the GPU.
    Device(DeviceIds),
}

macro_rules! host_ids {
    ($($variant:ident $id:ty),*) => {$(
        impl<'a> From<&'a [$id]> for Ids<'a> {
            fn from(ids: &'a [$id]) -> Self {
                Self::$variant(ids)
            }
        }

        impl<'a> From<&'a Vec<$id>> for Ids<'a> {
            fn from(ids: &'a Vec<$id>) -> Self {
                Self::$variant(ids)
            }
        }

        impl<'a, const N: usize> From<&'a [$id; N]> for Ids<'a> {
            fn from(ids: &'a [$id; N]) -> Self {
                Self::$variant(ids)
            }
        }
    )*};
}

host_ids!(I32 i32, I64 i64);

impl From<DeviceIds> for Ids<'_> {
    fn from(ids: DeviceIds) -> Self {
        Self::Device(ids)
    }
}

/// A cache, ids into it, and optionally the ranges that take part.
#[derive(Clone, Debug)]
#[must_use]
pub struct Side<'a> {
    pub(crate) cache: &'a Cache,
    pub(crate) ids: Ids<'a>,
    pub(crate) slots: bool,
    /// Of layers, kv, tokens and heads.
    pub(crate) ranges: [Option<Range<u64>>; 4],
    pub(crate) tags: Option<&'a [u64]>,
}

impl<'a> Side<'a> {
    /// The tokens of these blocks, one block after another.
    pub fn blocks(cache: &'a Cache, ids: impl Into<Ids<'a>>) -> Self {
        Self { cache, ids: ids.into(), slots: false, ranges: Default::default(), tags: None }
    }

    /// These tokens, each named by `block * tokens_per_block + token`.
    pub fn slots(cache: &'a Cache, ids: impl Into<Ids<'a>>) -> Self {
        Self { slots: true, ..Self::blocks(cache, ids) }
    }

    /// Only these layers.
    pub fn layers(self, range: Range<u64>) -> Self {
        self.only(Axis::Layer, range)
    }

    /// Only keys (`0..1`) or only values (`1..2`).
    pub fn kv(self, range: Range<u64>) -> Self {
        self.only(Axis::Kv, range)
    }

    /// Only these heads.
    pub fn heads(self, range: Range<u64>) -> Self {
        self.only(Axis::Head, range)
    }

    /// Only these tokens, counted along the whole sequence that the ids spell.
    pub fn tokens(self, range: Range<u64>) -> Self {
        self.only(Axis::Token, range)
    }

    /// For a block file, one tag for each id: what a write stores, or what a read expects.
    pub fn tags(self, tags: &'a [u64]) -> Self {
        Self { tags: Some(tags), ..self }
    }

    fn only(mut self, axis: Axis, range: Range<u64>) -> Self {
        self.ranges[axis.index() - 1] = Some(range);
        self
    }

    /// `names` are the start of this side's arguments in errors, and the names of its blocks and its slots.
    #[inline(always)]
    pub(crate) fn check(&self, engine: &Engine, names: [&str; 3]) -> Result<Operand> {
        let (layout, side) = (self.cache.layout(), names[0]);
        let (name, unit) = if self.slots { (names[2], "slots") } else { (names[1], "blocks") };
        engine.check_reach(self.cache.device(), format_args!("{side}cache"))?;
        self.cache.bound.check_present(format_args!("{side}cache"))?;
        let limit = Selection::id_limit(layout, self.slots);
        require!(limit <= MAX_EXTENT, "{name} cannot address a cache of {limit} slots; the limit is {MAX_EXTENT}");
        let ids = match self.ids {
            Ids::I32(ids) => IdList::checked(ids.iter().map(|&id| id.into()), limit, name, unit)?,
            Ids::I64(ids) => IdList::checked(ids.iter().copied(), limit, name, unit)?,
            Ids::Device(DeviceIds { address, count, wide }) => {
                IdList::check_count(count, name)?;
                IdList::Device {
                    address: engine.check_device_ids(address, count, wide).map_err(|error| error.within(name))?,
                    count,
                    wide,
                }
            }
        };
        let tags = self.tags.map(|tags| {
            let tier = self.cache.tier();
            require!(tier == Tier::File, "{side}tags are given, but only a block file keeps tags, not {tier} memory");
            require!(tags.len() as u64 == ids.len(), "there are {} {side}tags for {} ids", tags.len(), ids.len());
            try_collect(tags.iter().copied(), "tags").map(Arc::new)
        });
        let tags = tags.transpose()?;
        let mut selection = Selection::new(layout.clone(), ids, self.slots);
        for (place, range) in self.ranges.iter().enumerate() {
            if let Some(range) = range {
                selection.restrict(Axis::INNER[place], range.clone(), side)?;
            }
        }
        selection.check_size(side)?;
        Ok(Operand {
            selection,
            memory: Memory::Cache(self.cache.bound.clone()),
            tags,
            packets: self.cache.bound.packets,
        })
    }

    pub(crate) fn check_writable(&self, written: &Selection) -> Result<()> {
        let layout = self.cache.layout();
        require!(!self.cache.is_read_only(), "the destination is read-only");
        if self.cache.codec() != Codec::None {
            check_packed_write(written)?;
        }
        layout.overlapping_axis().map_or(Ok(()), |axis| {
            Err(error!(
                InvalidArgument,
                "the destination overlaps itself: in \"{layout}\", the stride of {axis} is too short"
            ))
        })
    }
}

/// A packed pool takes any layers and heads, but of those everything.
fn check_packed_write(written: &Selection) -> Result<()> {
    let (per_block, kv) = (written.layout.extent(Axis::Token), written.layout.extent(Axis::Kv));
    let (tokens, written_kv) = (written.window.range(Axis::Token), written.window.range(Axis::Kv));
    let packed = "but a packed pool is written with";
    if written.bytes() == 0 {
        return Ok(());
    }
    require!(written.tokens_per_id() == per_block, "the destination has slots, {packed} block ids");
    require!(
        tokens.start.is_multiple_of(per_block) && tokens.end.is_multiple_of(per_block),
        "the destination's tokens are {tokens:?}, {packed} whole blocks of {per_block} tokens"
    );
    require!(written_kv == (0..kv), "the destination's kv is {written_kv:?}, {packed} all {kv} kv");
    Ok(())
}

/// One copy of a transfer.
#[derive(Clone, Debug)]
#[must_use]
pub struct CacheCopy<'a> {
    src: Side<'a>,
    dst: Side<'a>,
    scales: Option<&'a [f32]>,
    stage: u32,
    by_layer: bool,
    route: Option<Route>,
}

impl<'a> CacheCopy<'a> {
    /// Copies the tokens of `src` to those of `dst`, in order.
    pub fn new(src: Side<'a>, dst: Side<'a>) -> Self {
        Self { src, dst, scales: None, stage: 0, by_layer: false, route: None }
    }

    /// Converts between the two dtypes. The real value of an FP8 element is the stored value times its scale.
    ///
    /// `scales` is empty for a scale of 1, or holds one, or one for each (layer, kv) of the whole FP8 cache.
    pub fn cast(self, scales: &'a [f32]) -> Self {
        Self { scales: Some(scales), ..self }
    }

    /// Puts the copy in a stage, which can be released or awaited alone. Lower stages go first; the default is 0.
    pub fn stage(self, stage: u32) -> Self {
        Self { stage, ..self }
    }

    /// Gives each layer a stage of its own: the copy's layer `n` is stage `n`, or that many after [`Self::stage`].
    ///
    /// Layers travel in groups, so a held stage may wait for the next few to be let go, unless somebody waits for it.
    pub fn by_layer(self) -> Self {
        Self { by_layer: true, ..self }
    }

    /// Demands a route. If it cannot serve the copy, the transfer is refused.
    pub fn route(self, route: Route) -> Self {
        Self { route: Some(route), ..self }
    }

    #[inline(always)]
    pub(super) fn check(&self, engine: &Engine) -> Result<Request> {
        let src = self.src.check(engine, ["src_", "src_blocks", "src_slots"])?;
        let dst = self.dst.check(engine, ["dst_", "dst_blocks", "dst_slots"])?;
        self.dst.check_writable(&dst.selection)?;
        let op = check_cast(&src.selection, &dst.selection, self.scales)?;
        src.selection.check_same_shape(&dst.selection)?;
        let Self { stage, by_layer, route: demand, .. } = *self;
        let layers = src.selection.window.count(Axis::Layer);
        require!(
            !by_layer || u64::from(stage) + layers <= 1 << 32,
            "stage is {stage}, so the stages of {layers} layers would pass the largest, {}",
            u32::MAX
        );
        let backend = self.dst.cache.backend.clone().or_else(|| self.src.cache.backend.clone());
        Ok(Request { job: Job { op, src, dst }, backend, stage, by_layer, demand })
    }
}

/// A checked job, and how its caller wants it run.
#[derive(Clone)]
pub(crate) struct Request {
    pub job: Job,
    /// The destination's, or else the source's.
    pub backend: Option<Arc<dyn Backend>>,
    pub stage: u32,
    pub by_layer: bool,
    pub demand: Option<Route>,
}

impl Request {
    /// A job between two memories, with every default.
    pub fn of(job: Job) -> Self {
        Self { job, backend: None, stage: 0, by_layer: false, demand: None }
    }

    pub(super) fn stages(&self) -> impl ExactSizeIterator<Item = u32> + use<> {
        let (first, layers) = (self.stage, self.job.src.selection.window.count(Axis::Layer) as u32);
        (0..if self.by_layer { layers } else { 1 }).map(move |layer| first + layer)
    }

    /// What it reads and what it writes, where both are caches. `copy` is its number, if the transfer has several.
    pub(super) fn accesses(&self, copy: Option<usize>) -> Option<[Access<'_>; 2]> {
        let (Job { src, dst, .. }, writes) = (&self.job, true);
        let read = Access { placement: &src.cache()?.placement, selection: &src.selection, copy, writes: false };
        Some([read, Access { placement: &dst.cache()?.placement, selection: &dst.selection, copy, writes }])
    }
}

fn check_cast(src: &Selection, dst: &Selection, scales: Option<&[f32]>) -> Result<Op> {
    let (from, to) = (src.layout.dtype(), dst.layout.dtype());
    require!(
        from == to || scales.is_some(),
        "the source has dtype {from} and the destination {to}; ask for a cast to convert"
    );
    require!(
        from == to || from.is_castable() && to.is_castable(),
        "there is no cast from dtype {from} to {to}; casts are among F32, F16, BF16, F8_E4M3 and F8_E5M2"
    );
    let Some(scales) = scales.filter(|scales| !scales.is_empty()) else {
        return Ok(Op::converting(&src.layout, &dst.layout));
    };
    require!(
        from.is_fp8() != to.is_fp8(),
        "scales are given from {from} to {to}, but they need FP8 on exactly one side"
    );
    let scaled = if from.is_fp8() { src } else { dst };
    let (count, layers, kv) = (scales.len() as u64, scaled.layout.extent(Axis::Layer), scaled.layout.extent(Axis::Kv));
    require!(count <= MAX_SCALES, "there are {count} scales, but the limit is {MAX_SCALES}");
    require!(
        count == 1 || count == layers * kv,
        "there are {count} scales; give 1, or {} for the FP8 cache's {layers} layers and {kv} kv",
        layers * kv
    );
    for (index, scale) in scales.iter().enumerate() {
        require!(scale.is_finite() && *scale > 0.0, "scales[{index}] is {scale}, but a scale is positive and finite");
    }
    let steps = if count == 1 { [0; 2] } else { [kv, 1] };
    let first = scaled.window.start(Axis::Layer) * steps[0] + scaled.window.start(Axis::Kv) * steps[1];
    Ok(Op::Cast { scales: scales.into(), first, steps })
}

/// How a transfer is ordered with the caller's GPU work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// On the context's streams and threads, starting at once.
    Unordered,
    /// On the context's streams and threads, after the work now queued on this stream.
    After(Stream),
    /// On this stream, like any kernel. A route that needs host threads holds the call until they are done.
    On(Stream),
}

impl Order {
    pub(crate) fn stream(self) -> Option<Stream> {
        match self {
            Self::Unordered => None,
            Self::After(stream) | Self::On(stream) => Some(stream),
        }
    }
}

/// Options of one transfer.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct TransferOptions<'a> {
    /// On the context's streams, a higher priority overtakes a lower. Above 0 is urgent.
    pub priority: i32,
    /// Hold each stage until [`crate::Transfer::ready`] lets it go.
    pub held: bool,
    /// Fail with `Busy` where the submit would have to wait for the GPU or for host threads.
    pub nonblocking: bool,
    /// Names the transfer in errors, logs and NVTX ranges.
    pub label: Option<&'a str>,
    /// Start once this transfer, of any context, has arrived whole. If it ends otherwise, this one is cancelled.
    pub after: Option<&'a Transfer>,
}
