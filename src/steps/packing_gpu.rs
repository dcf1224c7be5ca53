//! A copy between a packed pool and the GPU, as launches of the kernels that pack and unpack.
//!
//! A kernel always reaches the overflow area by itself, since only it knows which packets have any. The primary places
//! pass through a slot of the ring, or else it reaches those too.

use super::job::{Job, Op, Operand};
use super::kernel::{Launcher, Reach, Words, anchor, describe_axis, describe_ids, describe_side, ids_per_word};
use crate::codec::format::{Areas, Keeping};
use crate::cuda::packing::{self, Launch, MOST_WORDS, Packing, SheetAxis, WARPS};
use crate::cuda::{Divisor, Stream};
use crate::error::{Result, error};
use crate::layout::{Axis, AxisMap, Dtype, Layout, Step};
use crate::limits::MAX_EXTENT;
use crate::pipeline::slots::Slot;
use crate::plan::{DST, IdList, SRC, Selection};

/// The widest access, which the kernels make where the raw side is contiguous for this long.
const CHUNK_BYTES: u64 = 16;
/// Thread blocks that keep enough packets in flight to fill the link.
const BLOCKS_ACROSS_THE_LINK: u32 = 48;
/// A block that lies apart has the addresses of its two areas among a launch's words.
const WORDS_OF_AREAS: usize = 4;
/// A sheet's axes, innermost first.
const SHEET_AXES: [Axis; 3] = [Axis::Kv, Axis::Head, Axis::Layer];

/// The copy engine's step of a tile: its primary places, between the pool and the slot.
pub(super) fn carry(tile: &Job, slot: &Slot) -> Result<Job> {
    let pool = tile.operands()[tile.direction().host_side()].carried()?;
    let count = |axis| pool.selection.window.count(if axis == Axis::Block { Axis::Token } else { axis });
    let axes = [Axis::Block, Axis::Layer, Axis::Head, Axis::Kv, Axis::Dim].map(|axis| (axis, count(axis)));
    let staged = Operand::in_slot(Selection::whole(Layout::dense(Dtype::U8, &axes)?), slot, 0);
    let (src, dst) = if tile.dst.is_packed() { (staged, pool) } else { (pool, staged) };
    Ok(Job { op: Op::Copy, src, dst })
}

/// Queues the kernel's step. With a `slot`, the primary places are where [`carry`] puts them.
pub(super) fn queue(launcher: &Launcher<'_>, job: &Job, slot: Option<&Slot>, stream: Stream) -> Result<()> {
    let (packed, raw) = if job.dst.is_packed() { (DST, SRC) } else { (SRC, DST) };
    let (sides, Launcher { engine, gpu, .. }) = (job.operands(), launcher);
    let areas = sides[packed].areas().ok_or_else(|| error!(Internal, "neither side of the copy is packed"))?;
    let anchors = [anchor(engine, gpu, &job.src)?, anchor(engine, gpu, &job.dst)?];
    let (pool, whole) = (&sides[packed].selection, job.window());
    let per_position = SHEET_AXES.map(|axis| whole.count(axis)).iter().product::<u64>() * areas.format.packets;
    let most_tokens = most_tokens(job).min(MAX_EXTENT / per_position * pool.tokens_per_id());
    if most_tokens == 0 {
        return Err(error!(Unsupported, "a block has {per_position} packets, more than a kernel counts"));
    }
    let most_blocks = match launcher.reach {
        Reach::Link { brief: false, .. } if !job.is_a_measure() => BLOCKS_ACROSS_THE_LINK.min(engine.max_thread_blocks),
        _ => engine.max_thread_blocks,
    };

    let mut packing = describe_sheets(job, [packed, raw], &areas);
    (packing.primary, packing.overflow) = (anchors[packed].0, anchors[packed].0 + areas.primary_bytes());
    if let Keeping::Granules(count) = areas.keeping {
        (packing.heads, packing.granules) = (anchors[packed].0 + areas.heads_start(), count);
    }
    (packing.totals, packing.published) = engine.packing_totals(gpu)?.addresses();
    (packing.report, packing.last_report) = launcher.report.map_or((0, 0), |(flags, count)| (flags, count as u32 - 1));
    let mut start = 0;
    while start < whole.count(Axis::Token) {
        // A launch ends with one of the pool's blocks, unless it has no room for the ids of one.
        let beyond_block = (pool.window.start(Axis::Token) + start + most_tokens) % pool.tokens_per_id();
        let tokens = if beyond_block < most_tokens { most_tokens - beyond_block } else { most_tokens };
        let end = whole.count(Axis::Token).min(start + tokens);
        let parts = sides.map(|side| side.selection.narrow(&whole.with(Axis::Token, start..end)));
        let mut words = Words { count: scale_words(job), ..Words::default() };
        let described = [SRC, DST].map(|side| {
            let part = &parts[side];
            words.ids[side] = (words.count, part.positions());
            let ids = describe_ids(part, part.positions(), &mut words.count);
            describe_side(part, Step::default(), anchors[side], part.window.start(Axis::Token), ids)
        });
        let every = |bytes| describe_axis(&AxisMap { period: None, high: Step::default(), low: Step::bytes(bytes) });
        (packing.raw, packing.pool) = (described[raw], described[packed]);
        (packing.pool.base, packing.pool.block, packing.pool.token) =
            (0, every(pool.layout.extent(Axis::Token)), every(1));
        let positions = parts[packed].positions();
        (packing.items, packing.tokens) = ((positions.len() as u64 * per_position) as u32, (end - start) as u32);
        let skipped = (positions.start - pool.positions().start) as u64 * per_position * areas.format.primary_bytes();
        packing.staged = slot.map_or(0, |slot| slot.as_ptr() as u64 + skipped);

        let (apart, first_area) = (sides[packed].apart(), words.count);
        packing.first_area = first_area as u32;
        words.count += apart.map_or(0, |_| WORDS_OF_AREAS * positions.len());
        let write = &|out: &mut [u32]| {
            words.write(job, out);
            if let Some(apart) = apart {
                let areas = positions.clone().flat_map(|at| apart.device_areas[pool.ids.get(at as u64) as usize]);
                let halves = areas.flat_map(|address| [address as u32, (address >> 32) as u32]);
                out[first_area..].iter_mut().zip(halves).for_each(|(word, half)| *word = half);
            }
        };
        let blocks = packing.items.div_ceil(WARPS).min(most_blocks);
        let launch = Launch { packs: packed == DST, blocks, packing: &packing, words: words.count, write };
        // SAFETY: the job was checked against its caches, which its transfer keeps, and the slot holds its tile.
        unsafe { launch.queue(gpu, stream) }?;
        start = end;
    }
    Ok(())
}

fn scale_words(job: &Job) -> usize {
    if let Op::Cast { scales, .. } = &job.op { scales.len() } else { 0 }
}

/// How many tokens of a job have ids that fit in one launch. A block with more is packed in several goes.
pub(crate) fn most_tokens(job: &Job) -> u64 {
    let words = MOST_WORDS - scale_words(job);
    // Each side has half, and may reach into one more id at each end.
    let of_side = |side: &Selection| (words as u64 / 2 - 2) * ids_per_word(side) as u64 * side.tokens_per_id();
    let listed = job.selections().into_iter().filter(|side| matches!(side.ids, IdList::Host(_)));
    let of_areas = |side: &Operand| (words / 2 / WORDS_OF_AREAS - 2) as u64 * side.selection.tokens_per_id();
    let apart = job.operands().into_iter().filter(|side| side.apart().is_some());
    listed.map(of_side).chain(apart.map(of_areas)).min().unwrap_or(MAX_EXTENT)
}

/// The parameters that depend on neither the tokens nor the memory.
fn describe_sheets(job: &Job, sides: [usize; 2], areas: &Areas) -> Packing {
    let ([pool, raw], format) = (sides.map(|side| job.selections()[side]), areas.format);
    let (first_scale, [layer_step, kv_step]) =
        if let Op::Cast { first, steps, .. } = job.op { (first, steps) } else { (0, [0; 2]) };
    let describe = |axis: Axis, scale_step: u64| SheetAxis {
        count: Divisor::new(pool.window.count(axis)),
        raw_start: raw.window.start(axis) as u32,
        pool_start: pool.window.start(axis) as u32,
        pool_extent: pool.layout.extent(axis) as u32,
        scale_step: scale_step as u32,
        unused: 0,
        raw: describe_axis(raw.layout.map(axis)),
    };
    let (dim, along_dim) = (pool.layout.extent(Axis::Dim), raw.layout.map(Axis::Dim));
    debug_assert_eq!(pool.window.count(Axis::Dim), dim, "a tile has whole sheets");
    let is_contiguous = along_dim.low == Step::bytes(format.element_bytes)
        && (along_dim.period.unwrap_or(dim) * format.element_bytes).is_multiple_of(CHUNK_BYTES);
    Packing {
        first_scale: first_scale as u32,
        granule_words: format.granule_bytes as u32 / 4,
        is_apart: matches!(areas.keeping, Keeping::Apart | Keeping::Tails).into(),
        has_tails: (areas.keeping == Keeping::Tails).into(),
        is_a_measure: job.is_a_measure().into(),
        has_slots: (pool.tokens_per_id() < pool.layout.extent(Axis::Token)).into(),
        has_chunks: (is_contiguous && matches!(job.op, Op::Copy)).into(),
        format: packing::Format {
            element: format.element_bytes as u32,
            exponent_bits: format.exponent_bits as u32,
            values: format.values as u32,
            primary_bytes: format.primary_bytes() as u32,
            overflow_bytes: format.overflow_bytes() as u32,
        },
        packets: Divisor::new(format.packets),
        dim: Divisor::new(dim),
        block_tokens: Divisor::new(pool.layout.extent(Axis::Token)),
        axes: [describe(Axis::Kv, kv_step), describe(Axis::Head, 0), describe(Axis::Layer, layer_step)],
        raw_dim: describe_axis(along_dim),
        ..Packing::default()
    }
}
