//! Turns a job's loop nests into kernel launches.

use std::ops::Range;

use super::engine::Engine;
use super::job::{Job, Memory, Op, Operand};
use crate::cuda::{self, Divisor, Entered, Grid, IdForm, Stream, Walk, WalkKernel};
use crate::error::{Result, error};
use crate::layout::{Axis, AxisMap, Step};
use crate::memory::Tier;
use crate::numeric::pattern::Pattern;
use crate::plan::transpose::{Transpose, may_transpose};
use crate::plan::{DST, Direction, Facts, IdList, Nest, Nesting, SRC, Selection};

const WARP: u64 = 32;
/// Longer runs are cut into rows of at most this, so that work is shared out by bytes.
const ROW_BYTES: u64 = 2048;
/// Rows are cut at multiples of this many elements, which keeps them as aligned as their run.
const ROW_GRAIN: u64 = 128;
/// What a warp has in flight at once. Giving it less leaves lanes idle.
const LEAST_GROUP_BYTES: u64 = 2048;

/// What a kernel's accesses cross.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Reach {
    Local,
    Link { way: Direction, brief: bool },
}

impl Reach {
    pub fn of(facts: &Facts) -> Self {
        match facts.direction {
            Direction::Local => Self::Local,
            way => Self::Link { way, brief: facts.is_small() },
        }
    }
}

/// One launch, but for its ids and scales. It serves every job that differs only in their values.
#[derive(Clone)]
pub(crate) struct Launch {
    kernel: WalkKernel,
    grid: Grid,
    walk: Walk,
    words: Words,
}

/// What follows the walk in a launch's parameters: a cast's scales, and then each side's ids from the host.
#[derive(Clone, Default)]
pub(super) struct Words {
    /// For each side, the first word of its ids, and their positions in its list.
    pub ids: [(usize, Range<usize>); 2],
    pub count: usize,
}

impl Words {
    pub fn write(&self, job: &Job, words: &mut [u32]) {
        if let Op::Cast { scales, .. } = &job.op {
            words.iter_mut().zip(scales.iter()).for_each(|(word, scale)| *word = scale.to_bits());
        }
        for (side, (first, positions)) in job.selections().into_iter().zip(&self.ids) {
            let IdList::Host(ids) = &side.ids else { continue };
            let (ids, words) = (&ids[positions.clone()], &mut words[*first..]);
            if ids_per_word(side) == 1 {
                words[..ids.len()].copy_from_slice(ids);
                continue;
            }
            let (pairs, rest) = ids.as_chunks();
            words.iter_mut().zip(pairs).for_each(|(word, [low, high])| *word = low | high << 16);
            words[pairs.len()..][..rest.len()].copy_from_slice(rest);
        }
    }
}

/// The driver's cost grows with a launch's parameters, so ids that fit take half a word (`permute_worst`).
pub(super) fn ids_per_word(side: &Selection) -> usize {
    if Selection::id_limit(&side.layout, side.slots) <= 1 << 16 { 2 } else { 1 }
}

impl Launch {
    /// # Safety
    /// `job` must have the memory, windows and kinds of ids that this was planned for, and outlive the launch.
    pub unsafe fn queue(&self, gpu: &Entered<'_>, job: &Job, stream: Stream) -> Result<()> {
        let write = |walk: &mut Walk, words: &mut [u32]| {
            for (described, side) in walk.sides.iter_mut().zip(job.selections()) {
                if let IdList::Counting { first, .. } = side.ids {
                    described.ids = first;
                }
            }
            self.words.write(job, words);
        };
        // SAFETY: the job was checked against its caches, and the caller keeps them.
        unsafe { self.kernel.launch(gpu, self.grid, &self.walk, self.words.count, &write, stream) }
    }
}

pub(crate) struct Launcher<'a> {
    pub engine: &'a Engine,
    pub gpu: &'a Entered<'a>,
    pub reach: Reach,
    /// The address and count of the flags for ids out of range.
    pub report: Option<(u64, usize)>,
    /// The address of a scan's totals.
    pub totals: u64,
}

fn kernel_for(op: &Op) -> WalkKernel {
    match op {
        Op::Copy => WalkKernel::Copy,
        Op::Cast { .. } => WalkKernel::Cast,
        Op::Fill(_) => WalkKernel::Fill,
        Op::Scan { pattern: Some(_), .. } => WalkKernel::Verify,
        Op::Scan { pattern: None, .. } => WalkKernel::Checksum,
    }
}

/// An operand's base address, and the address of its table of buffers or 0.
pub(super) fn anchor(engine: &Engine, gpu: &Entered<'_>, operand: &Operand) -> Result<(u64, u64)> {
    match (&operand.memory, operand.device_bases()) {
        (Memory::Table(table), _) => Ok((0, *table)),
        (_, Some(&[base])) => Ok((base, 0)),
        (Memory::Cache(cache), Some(bases)) => {
            let upload = || {
                let bytes = size_of_val(bases) as u64;
                let table = engine.scratch.take(gpu, Tier::Device, bytes)?;
                // SAFETY: both ranges have `bytes` bytes.
                unsafe { engine.copy_now(gpu, table.address(), bases.as_ptr() as u64, bytes) }?;
                Ok(table)
            };
            Ok((0, cache.table(gpu.device.ordinal, upload)?))
        }
        _ => Err(error!(Internal, "a kernel was chosen for memory that it cannot address")),
    }
}

impl<'a> Launcher<'a> {
    /// For a copy inside the GPU, with ids from the host.
    pub fn local(engine: &'a Engine, gpu: &'a Entered<'a>) -> Self {
        Self { engine, gpu, reach: Reach::Local, report: None, totals: 0 }
    }

    /// Does the part of a first launch that allocates or may be slow.
    pub fn prepare(engine: &Engine, gpu: &Entered<'_>, job: &Job) -> Result<()> {
        kernel_for(&job.op).load(gpu)?;
        if job.has_packed_side() {
            Self::prepare_packing(engine, gpu)?;
        }
        if matches!(job.op, Op::Copy) && may_transpose(job.selections()) {
            WalkKernel::Transpose(cuda::Tile::default()).load(gpu)?;
        }
        let mut reachable = job.operands().into_iter().filter(|operand| operand.device_bases().is_some());
        reachable.try_for_each(|operand| anchor(engine, gpu, operand).map(drop))
    }

    pub fn prepare_packing(engine: &Engine, gpu: &Entered<'_>) -> Result<()> {
        cuda::packing::load(gpu)?;
        engine.packing_totals(gpu).map(drop)
    }

    pub fn queue(&self, job: &Job, stream: Stream) -> Result<()> {
        // SAFETY: it is the job that was planned, and its transfer keeps its memory until the launch is done.
        self.plan(job, |launch| unsafe { launch.queue(self.gpu, job, stream) })
    }

    pub fn plan(&self, job: &Job, mut visit: impl FnMut(Launch) -> Result<()>) -> Result<()> {
        debug_assert!(!job.has_packed_side(), "these kernels would take packets for values");
        let kernel = kernel_for(&job.op);
        let nesting = match (&job.op, self.reach) {
            (Op::Scan { .. }, _) => Nesting::Following(SRC),
            (Op::Fill(_), _) => Nesting::Following(DST),
            (_, Reach::Link { way, .. }) => Nesting::Following(way.host_side()),
            (_, Reach::Local) => Nesting::Interleaved,
        };
        let anchors = [anchor(self.engine, self.gpu, &job.src)?, anchor(self.engine, self.gpu, &job.dst)?];
        let mut launch_nest = |kernel: WalkKernel, nest: &Nest| {
            describe(job, nest, anchors, kernel.most_words(), |mut walk, words| {
                (walk.report, walk.last_report) =
                    self.report.map_or((0, 0), |(flags, count)| (flags, count as u32 - 1));
                walk.totals = self.totals;
                let grid = self.size(&mut walk, kernel);
                visit(Launch { kernel, grid, walk, words })
            })
        };
        for nest in job.nests(nesting)? {
            if kernel == WalkKernel::Copy
                && let Some(transpose) = Transpose::find(&nest, job.src.layout().dtype().size(), nesting)
            {
                for (tiled, tile) in transpose.tiled_nests() {
                    let tile = cuda::Tile::new(tile.unit_bytes, tile.lengths, tile.pitches);
                    launch_nest(WalkKernel::Transpose(tile), &tiled)?;
                }
            } else {
                launch_nest(kernel, &nest)?;
            }
        }
        Ok(())
    }

    /// Chooses the grid, and how many rows a warp takes at a time.
    fn size(&self, walk: &mut Walk, kernel: WalkKernel) -> Grid {
        let multiprocessors = u64::from(self.gpu.device.info.multiprocessors);
        let (threads, most_blocks, group_bytes) = match self.reach {
            // A scan ends each group with a reduction, so its groups are large (`checksum`).
            Reach::Local if walk.totals != 0 => (256, u64::MAX, 64 << 10),
            // Small groups keep the GPU within a narrow window of memory (`permute`).
            Reach::Local => (256, u64::MAX, 4 << 10),
            // Over too soon to slow a model, so it spreads out to end sooner (`routes`).
            Reach::Link { brief: true, .. } => (256, 128, 8 << 10),
            // A cast has a quarter of a copy's bytes in flight for each thread, or less.
            Reach::Link { .. } if kernel == WalkKernel::Cast => (512, 32, 32 << 10),
            // Just enough to fill the link: more only slows the kernels beside it (`beside_decode`).
            Reach::Link { way: Direction::Down, .. } => (512, 4, 32 << 10),
            Reach::Link { .. } => (512, 6, 32 << 10),
        };
        let most_blocks = most_blocks.min(self.engine.max_thread_blocks.into());
        let row_bytes = u64::from(walk.segment * walk.sides[SRC].element.max(walk.sides[DST].element));
        let warps = threads / WARP;
        let fair_share = walk.rows.div_ceil(warps * most_blocks.min(4 * multiprocessors));
        let rows = fair_share.min(group_bytes / row_bytes).max(LEAST_GROUP_BYTES / row_bytes).clamp(1, WARP);
        walk.rows_per_warp = rows as u32;
        Grid { blocks: walk.rows.div_ceil(rows * warps).min(most_blocks) as u32, threads: threads as u32 }
    }
}

/// Gives `launch` a nest's parameters: once, or in several stretches of tokens if its host ids exceed `most_words`.
/// `anchors` holds each side's base address and table.
pub(super) fn describe(
    job: &Job,
    nest: &Nest,
    anchors: [(u64, u64); 2],
    most_words: usize,
    mut launch: impl FnMut(Walk, Words) -> Result<()>,
) -> Result<()> {
    let sides = job.selections();
    let widest = sides[SRC].layout.dtype().size().max(sides[DST].layout.dtype().size());
    let segment = nest.run.div_ceil(nest.run.div_ceil(ROW_BYTES / widest)).next_multiple_of(ROW_GRAIN).min(nest.run);
    let segments = nest.run.div_ceil(segment);
    let mut walk = Walk { run: nest.run, segment: segment as u32, segments: Divisor::new(segments), ..Walk::default() };
    let mut scale_words = 0;
    match &job.op {
        Op::Cast { scales, first, .. } => {
            scale_words = scales.len();
            walk.first_scale = (first + nest.first_scale) as u32;
        }
        Op::Fill(pattern) | Op::Scan { pattern: Some(pattern), .. } => {
            (walk.pattern, walk.seed) = match *pattern {
                Pattern::Constant(byte) => (0, byte.into()),
                Pattern::Sequence => (1, 0),
                Pattern::Random(seed) => (2, seed),
            };
        }
        Op::Copy | Op::Scan { .. } => {}
    }
    let (turns, tokens) =
        nest.loops.iter().find(|each| each.tokens > 0).map_or((1, 0), |each| (each.extent, each.tokens));
    // A turn of the token loop reaches one id a side, and several turns may share it.
    let room = (most_words - scale_words) as u64 / 2 - 1;
    let turns_per_id = |side: &Selection| (side.tokens_per_id() / tokens.max(1)).max(1);
    let host_sides = sides.into_iter().filter(|side| matches!(side.ids, IdList::Host(_)));
    let most_turns =
        host_sides.map(|side| room * ids_per_word(side) as u64 * turns_per_id(side)).min().unwrap_or(turns);
    for first in (0..turns).step_by(most_turns as usize) {
        let count = most_turns.min(turns - first);
        let mut words = Words { count: scale_words, ..Words::default() };
        for side in [SRC, DST] {
            let token = nest.first_tokens[side] + first * tokens;
            let reached = token..token + (count - 1) * tokens + 1;
            let per_id = sides[side].tokens_per_id();
            let positions = (reached.start / per_id) as usize..reached.end.div_ceil(per_id) as usize;
            words.ids[side] = (words.count, positions.clone());
            let ids = describe_ids(sides[side], positions, &mut words.count);
            walk.sides[side] = describe_side(sides[side], nest.origins[side], anchors[side], token, ids);
        }
        walk.rows = nest.runs() / turns * count * segments;
        walk.loop_count = nest.loops.len() as u32;
        for (described, each) in walk.loops.iter_mut().zip(&nest.loops) {
            *described = cuda::Loop {
                extent: Divisor::new(if each.tokens > 0 { count } else { each.extent }),
                tokens: each.tokens as u32,
                bytes: each.steps.map(|step| step.bytes),
                buffers: each.steps.map(|step| step.buffers as u32),
                scales: each.scales as u32,
                unused: 0,
            };
        }
        launch(walk, words)?;
    }
    Ok(())
}

/// Says where a launch finds the ids at these positions, and adds what they take to the count of its `words`.
pub(super) fn describe_ids(side: &Selection, positions: Range<usize>, words: &mut usize) -> (IdForm, u64) {
    match side.ids {
        IdList::Counting { first, .. } => (IdForm::Counting, first),
        IdList::Device { address, wide, .. } => (if wide { IdForm::I64 } else { IdForm::I32 }, address),
        IdList::Host(_) => {
            let per_word = ids_per_word(side);
            let bias = ((*words * per_word) as u32).wrapping_sub(positions.start as u32);
            *words += positions.len().div_ceil(per_word);
            (if per_word == 1 { IdForm::Inline } else { IdForm::InlineShort }, bias.into())
        }
    }
}

pub(super) fn describe_side(
    side: &Selection,
    origin: Step,
    (base, table): (u64, u64),
    first_token: u64,
    (id_form, ids): (IdForm, u64),
) -> cuda::Side {
    let (layout, per_id) = (&side.layout, side.tokens_per_id());
    cuda::Side {
        base: base + origin.bytes,
        table,
        ids,
        id_form,
        id_limit: Selection::id_limit(layout, side.slots) as u32,
        first_token: first_token as u32,
        first_buffer: origin.buffers as u32,
        element: layout.dtype().size() as u32,
        dtype: layout.dtype() as u32,
        tokens_per_id: Divisor::new(per_id),
        slots_per_block: Divisor::new(layout.extent(Axis::Token) / per_id),
        block: describe_axis(layout.map(Axis::Block)),
        token: describe_axis(layout.map(Axis::Token)),
    }
}

pub(super) fn describe_axis(map: &AxisMap) -> cuda::AxisMap {
    let step = |step: Step| cuda::Step { bytes: step.bytes, buffers: step.buffers };
    let period = Divisor::new(map.period.unwrap_or(Divisor::NEVER));
    cuda::AxisMap { period, unused: 0, high: step(map.high), low: step(map.low) }
}
