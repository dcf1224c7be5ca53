//! Turns a job's loop nests into kernel launches.

use std::ops::Range;

use super::{Engine, Job, Memory, Op, Operand};
use crate::cuda::{self, Divisor, Entered, Grid, IdForm, Stream, Walk, WalkKernel};
use crate::error::{Result, error};
use crate::layout::{Axis, AxisMap, Step};
use crate::numeric::pattern::Pattern;
use crate::plan::transpose::{Transpose, may_transpose};
use crate::plan::{DST, Direction, IdList, Nest, Nesting, SRC, Selection};

const WARP: u64 = 32;
/// Longer runs are cut into rows of at most this, so that work is shared out by bytes.
const ROW_BYTES: u64 = 2048;
/// Rows are cut at multiples of this many elements, which keeps them as aligned as their run.
const ROW_GRAIN: u64 = 128;
/// What a warp has in flight at once. Giving it less leaves lanes idle.
const LEAST_GROUP_BYTES: u64 = 2048;

/// What a kernel's accesses cross.
#[derive(Clone, Copy, Debug)]
pub(super) enum Reach {
    Local,
    Link { way: Direction, brief: bool },
}

pub(super) struct Launcher<'a> {
    pub engine: &'a Engine,
    pub gpu: &'a Entered<'a>,
    pub stream: Stream,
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
fn anchor(engine: &Engine, gpu: &Entered<'_>, operand: &Operand) -> Result<(u64, u64)> {
    match (&operand.memory, operand.device_bases()) {
        (Memory::Table(table), _) => Ok((0, *table)),
        (_, Some(&[base])) => Ok((base, 0)),
        (Memory::Cache(cache), Some(bases)) => Ok((0, cache.table(bases, engine, gpu)?)),
        _ => Err(error!(Internal, "a kernel was chosen for memory that it cannot address")),
    }
}

impl Launcher<'_> {
    /// Does the part of a first launch that allocates or may be slow.
    pub fn prepare(engine: &Engine, gpu: &Entered<'_>, job: &Job) -> Result<()> {
        kernel_for(&job.op).load(gpu)?;
        if matches!(job.op, Op::Copy) && may_transpose(job.selections()) {
            WalkKernel::Transpose(cuda::Tile::default()).load(gpu)?;
        }
        job.operands().into_iter().try_for_each(|operand| anchor(engine, gpu, operand).map(drop))
    }

    pub fn launch(&self, job: &Job) -> Result<()> {
        let kernel = kernel_for(&job.op);
        let nesting = match (&job.op, self.reach) {
            (Op::Scan { .. }, _) => Nesting::Following(SRC),
            (Op::Fill(_), _) => Nesting::Following(DST),
            (_, Reach::Link { way, .. }) => Nesting::Following(way.host_side()),
            (_, Reach::Local) => Nesting::Interleaved,
        };
        let anchors = [anchor(self.engine, self.gpu, &job.src)?, anchor(self.engine, self.gpu, &job.dst)?];
        let launch_nest = |kernel: WalkKernel, nest: &Nest| {
            describe(job, nest, anchors, kernel.most_words(), |mut walk, words| {
                (walk.report, walk.last_report) =
                    self.report.map_or((0, 0), |(flags, count)| (flags, count as u32 - 1));
                walk.totals = self.totals;
                let grid = self.size(&mut walk, kernel);
                // SAFETY: the job was checked against its caches, and its task outlives its work.
                unsafe { kernel.launch(self.gpu, grid, &walk, words, self.stream) }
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
            Reach::Link { brief: true, .. } => (512, 64, 8 << 10),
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
    mut launch: impl FnMut(Walk, &[u32]) -> Result<()>,
) -> Result<()> {
    let sides = job.selections();
    let widest = sides[SRC].layout.dtype().size().max(sides[DST].layout.dtype().size());
    let segment = nest.run.div_ceil(nest.run.div_ceil(ROW_BYTES / widest)).next_multiple_of(ROW_GRAIN).min(nest.run);
    let segments = nest.run.div_ceil(segment);
    let mut walk = Walk { run: nest.run, segment: segment as u32, segments: Divisor::new(segments), ..Walk::default() };
    let mut words = Vec::new();
    match &job.op {
        Op::Cast { scales, first, .. } => {
            words.extend(scales.iter().map(|scale| scale.to_bits()));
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
    let scale_words = words.len();
    let (turns, tokens) =
        nest.loops.iter().find(|each| each.tokens > 0).map_or((1, 0), |each| (each.extent, each.tokens));
    // A turn of the token loop reaches one id a side, and several turns may share it.
    let room = (most_words - scale_words) as u64 / 2 - 1;
    let turns_per_id = |side: &Selection| (side.tokens_per_id() / tokens.max(1)).max(1);
    let host_sides = sides.into_iter().filter(|side| matches!(side.ids, IdList::Host(_)));
    let most_turns = host_sides.map(|side| room * turns_per_id(side)).min().unwrap_or(turns);
    for first in (0..turns).step_by(most_turns as usize) {
        let count = most_turns.min(turns - first);
        words.truncate(scale_words);
        for side in [SRC, DST] {
            let token = nest.first_tokens[side] + first * tokens;
            let reached = token..token + (count - 1) * tokens + 1;
            walk.sides[side] = describe_side(sides[side], nest.origins[side], anchors[side], reached, &mut words);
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
        launch(walk, &words)?;
    }
    Ok(())
}

/// Describes one side for the `tokens` that a launch looks up, and appends their host ids to `words`.
fn describe_side(
    side: &Selection,
    origin: Step,
    (base, table): (u64, u64),
    tokens: Range<u64>,
    words: &mut Vec<u32>,
) -> cuda::Side {
    let (layout, per_id) = (&side.layout, side.tokens_per_id());
    let (id_form, ids) = match &side.ids {
        IdList::Counting(_) => (IdForm::Counting, 0),
        &IdList::Device { address, wide, .. } => (if wide { IdForm::I64 } else { IdForm::I32 }, address),
        IdList::Host(ids) => {
            let positions = (tokens.start / per_id) as usize..tokens.end.div_ceil(per_id) as usize;
            let bias = (words.len() as u32).wrapping_sub(positions.start as u32);
            words.extend(&ids[positions]);
            (IdForm::Inline, bias.into())
        }
    };
    let step = |step: Step| cuda::Step { bytes: step.bytes, buffers: step.buffers };
    let map = |map: &AxisMap| cuda::AxisMap {
        period: Divisor::new(map.period.unwrap_or(Divisor::NEVER)),
        unused: 0,
        high: step(map.high),
        low: step(map.low),
    };
    cuda::Side {
        base: base + origin.bytes,
        table,
        ids,
        id_form,
        id_limit: Selection::id_limit(layout, side.slots) as u32,
        first_token: tokens.start as u32,
        first_buffer: origin.buffers as u32,
        element: layout.dtype().size() as u32,
        dtype: layout.dtype() as u32,
        tokens_per_id: Divisor::new(per_id),
        slots_per_block: Divisor::new(layout.extent(Axis::Token) / per_id),
        block: map(layout.map(Axis::Block)),
        token: map(layout.map(Axis::Token)),
    }
}
