//! The slowest permutes among the layouts that servers use.

use kvferry::{Buffer, Dtype, Order, Tier};

use super::routes::{compare, transfer};
use super::timing::{median, once};
use super::{Bench, Case, Line, Pool, Shape};
use crate::Result;

pub const CASES: &[Case] = &[
    Case::gpu(
        "permute_worst",
        "The slowest pair of servers' layouts inside the GPU: a line for each length of row, and then the worst.",
        "A plain copy inside the GPU.",
        permute_worst,
    ),
    Case::gpu(
        "permute_transposed",
        "Universal blocks to paged V, whose dim is not contiguous, and back, inside the GPU. Reports the worse \
         direction.",
        "A plain copy inside the GPU.",
        permute_transposed,
    ),
    Case::gpu(
        "transposes",
        "To and from paged V with other elements and extents, and with either side in pinned memory.",
        "A plain copy between the same memories.",
        transposes,
    )
    .on_request(),
];

/// The values of old paged attention, and a universal pool for values alone.
const PAGED_V: &str = "layer / block head dim token";
const UNIVERSAL_V: &str = "block head layer token dim";

/// Tokens in a block, where that is the whole sequence.
const SEQUENCE: u64 = 0;

/// Each layout with contiguous `dim`, and its tokens in a block.
const LAYOUTS: [(&str, u64); 22] = [
    ("block layer kv / token head dim", 16),
    ("block layer kv / head token dim", 16),
    ("block layer kv token head dim", 16),
    ("block head layer kv token dim", 16),
    ("layer / kv block token head dim", 16),
    ("layer / kv block head token dim", 16),
    ("layer / block kv token head dim", 16),
    ("layer / block kv head token dim", 16),
    ("layer block token head kv dim", 16),
    ("layer block head token kv dim", 16),
    ("layer head block token kv dim", 16),
    ("block layer head token kv dim", 16),
    ("block layer token head kv dim", 16),
    ("block head layer token kv dim", 16),
    ("kv layer / block head dim", 1),
    ("kv layer block head dim", 1),
    ("kv block layer head dim", 1),
    ("kv block layer token head dim", 16),
    ("kv block head token layer dim", 16),
    ("block layer kv head token dim", 16),
    ("block / kv layer token head dim", 256),
    ("layer kv / block head token dim", SEQUENCE),
];

/// Only the length of a row matters to a copy, so these stand for every dtype of 1, 2 and 4 bytes at dims 64 to 256.
/// Rows that are no power of two are the hardest, and the shortest of them are all here.
const ROWS: [(Dtype, u64); 8] = [
    (Dtype::U8, 64),
    (Dtype::U8, 80),
    (Dtype::U8, 96),
    (Dtype::U8, 128),
    (Dtype::BF16, 80),
    (Dtype::BF16, 96),
    (Dtype::BF16, 128),
    (Dtype::F32, 256),
];

/// How many of a row length's slowest pairs are measured again with care.
const FINALISTS: usize = 3;

/// A pool of each layout whose blocks the tokens fill, all over the same memory.
fn pools(bench: &Bench, shape: Shape, buffer: &Buffer) -> Result<Vec<Pool>> {
    let total = shape.blocks * shape.tokens;
    let layouts = LAYOUTS.iter().map(|&(axes, tokens)| (axes, if tokens == SEQUENCE { total } else { tokens }));
    let fitting = layouts.filter(|(_, tokens)| total.is_multiple_of(*tokens));
    let pool = |(axes, tokens)| {
        let shape = Shape { tokens, blocks: total / tokens, ..shape };
        Pool::over(&bench.context, buffer, &shape.layout(axes)?, shape.blocks)
    };
    fitting.map(pool).collect()
}

/// Every pair is timed briefly and compared by checksum. The slowest are then measured and checked as other cases are.
fn worst_pair(bench: &Bench, shape: Shape) -> Result<Line> {
    let room = 2 * shape.blocks * shape.layout(LAYOUTS[0].0)?.block_bytes();
    let allocate = || bench.context.allocate(room, Tier::Device, &Default::default());
    let (sources, destinations) = (pools(bench, shape, &allocate()?)?, pools(bench, shape, &allocate()?)?);
    sources[sources.len() - 1].randomize()?;
    let (mut timed, mut wrong_bytes) = (Vec::new(), 0);
    for src in &sources {
        // Checksums are by block, so the source is compared in each destination's block size.
        let mut expected = std::collections::HashMap::new();
        for dst in &destinations {
            let run = || once(|| transfer(bench, src.copy_to(dst), Order::Unordered));
            dst.poison()?;
            timed.push((run()?.min(run()?), src, dst));
            let found = bench.context.checksum(&dst.side(), Order::Unordered)?;
            let tokens = dst.cache.layout().geometry().tokens;
            if tokens == src.cache.layout().geometry().tokens && !expected.contains_key(&tokens) {
                expected.insert(tokens, bench.context.checksum(&src.side(), Order::Unordered)?);
            }
            let wanted = expected.entry(tokens).or_insert_with(|| found.clone());
            let wrong_blocks = found.iter().zip(wanted).filter(|(found, wanted)| found != wanted).count();
            wrong_bytes += wrong_blocks as u64 * dst.cache.layout().block_bytes();
        }
    }
    timed.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut finalists = Vec::new();
    for &(_, src, dst) in timed.iter().take(FINALISTS) {
        finalists.push((median(|| transfer(bench, src.copy_to(dst), Order::Unordered))?, src, dst));
    }
    let (_, src, dst) = finalists.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).ok_or("there are no pairs")?;
    let line = compare(bench, "permute_row_worst", src, dst)?.note("dtype", shape.dtype.name()).note("dim", shape.dim);
    let line = line.note("from", src.cache.layout().to_string()).note("to", dst.cache.layout().to_string());
    Ok(Line { wrong_bytes: line.wrong_bytes + wrong_bytes, ..line })
}

fn permute_worst(bench: &Bench) -> Result<Vec<Line>> {
    let lines = ROWS.iter().map(|&(dtype, dim)| worst_pair(bench, Shape { dtype, dim, ..bench.shape }));
    let mut lines = lines.collect::<Result<Vec<_>>>()?;
    lines.extend(lines.iter().cloned().reduce(Line::worse).map(|line| Line { case: "permute_worst".into(), ..line }));
    Ok(lines)
}

/// To paged V and back. `tiers` are those of the universal pool and of the paged one.
fn transpose_both_ways(bench: &Bench, case: &str, shape: Shape, tiers: [Tier; 2]) -> Result<[Line; 2]> {
    let universal = Pool::new(&bench.context, UNIVERSAL_V, shape, tiers[0])?;
    let paged = Pool::new(&bench.context, PAGED_V, shape, tiers[1])?;
    universal.randomize()?;
    let there = compare(bench, case, &universal, &paged)?.note("direction", "to paged");
    paged.randomize()?;
    Ok([there, compare(bench, case, &paged, &universal)?.note("direction", "from paged")])
}

fn permute_transposed(bench: &Bench) -> Result<Vec<Line>> {
    let [there, back] = transpose_both_ways(bench, "permute_transposed", bench.shape, [Tier::Device; 2])?;
    Ok(vec![there.worse(back)])
}

fn transposes(bench: &Bench) -> Result<Vec<Line>> {
    let (usual, local) = (bench.shape, [Tier::Device; 2]);
    let long_blocks = Shape { tokens: 256, blocks: usual.blocks.div_ceil(16), ..usual };
    let variants = [
        (Shape { dtype: Dtype::U8, ..usual }, local),
        (Shape { dtype: Dtype::F32, ..usual }, local),
        (Shape { dim: 80, ..usual }, local),
        (Shape { tokens: 15, dim: 127, ..usual }, local),
        (long_blocks, local),
        (usual, [Tier::Pinned, Tier::Device]),
        (usual, [Tier::Device, Tier::Pinned]),
        (Shape { heads: 1, ..long_blocks }, [Tier::Device, Tier::Pinned]),
    ];
    let mut lines = Vec::new();
    for (shape, tiers) in variants {
        for line in transpose_both_ways(bench, "transposes", shape, tiers)? {
            let line = line.note("dtype", shape.dtype.name()).note("tokens", shape.tokens).note("dim", shape.dim);
            lines.push(line.note("universal", tiers[0].to_string()).note("paged", tiers[1].to_string()));
        }
    }
    Ok(lines)
}
