//! How much moving blocks slows a model that runs beside them.

use std::time::Instant;

use kvferry::{Buffer, Order, Tier};

use super::routes::transfer;
use super::timing::middle;
use super::{Bench, Case, LAYER_SEPARATE, Line, UNIVERSAL};
use crate::Result;

pub const CASES: &[Case] = &[Case::gpu(
    "beside_decode",
    "Offloads, then onboards, beside memory-bound kernels: a line for each, and then the worse figures.",
    "A plain copy beside them. The ratio compares the kernels' time in the two runs, so lower is better.",
    beside_decode,
)];

const KERNELS: u64 = 800;
const KERNEL_BYTES: u64 = 128 << 20;
/// The kernels take turns on this many regions, so that none finds its data in the L2 cache.
const REGIONS: u64 = 4;
const DECODE_STREAM: usize = 2;
const ROUNDS: usize = 7;

/// Seconds that the kernels took, and that one move took meanwhile.
struct Beside {
    decode: f64,
    each_move: f64,
}

/// Runs the kernels on their own stream, and `work` over and over until they are done.
fn beside(bench: &Bench, weights: &Buffer, mut work: impl FnMut() -> Result) -> Result<Beside> {
    let baseline = bench.baseline()?;
    let decode = || -> Result<_> {
        baseline.attach()?;
        let began = Instant::now();
        (0..KERNELS).try_for_each(|kernel| {
            baseline.queue_read(weights, kernel % REGIONS * KERNEL_BYTES, KERNEL_BYTES, DECODE_STREAM)
        })?;
        baseline.synchronize(DECODE_STREAM).map(|()| (began, Instant::now()))
    };
    let (mut decodes, mut moves) = (Vec::new(), Vec::new());
    work()?;
    for _ in 0..ROUNDS {
        let mut marks = vec![Instant::now()];
        let (began, ended) = std::thread::scope(|scope| {
            let kernels = scope.spawn(decode);
            while !kernels.is_finished() {
                work()?;
                marks.push(Instant::now());
            }
            kernels.join().map_err(|_| "the kernels' thread panicked")?
        })?;
        decodes.push((ended - began).as_secs_f64());
        // A move that outlasts the kernels ran partly alone, so it counts only if it is the first.
        let inside = marks.windows(2).enumerate().filter(|(index, span)| *index == 0 || span[1] <= ended);
        moves.extend(inside.map(|(_, span)| (span[1] - span[0]).as_secs_f64()));
    }
    Ok(Beside { decode: middle(decodes), each_move: middle(moves) })
}

/// The ratio is the kernels' time beside our transfer over their time beside a plain copy, so lower is better.
fn beside_decode(bench: &Bench) -> Result<Vec<Line>> {
    let (gpu, host) = (bench.pool(LAYER_SEPARATE, Tier::Device)?, bench.pool(UNIVERSAL, Tier::Pinned)?);
    let weights = bench.context.allocate(REGIONS * KERNEL_BYTES, Tier::Device, &Default::default())?;
    bench
        .context
        .memset_buffer((&weights, 0), 0x3c, weights.bytes(), Order::Unordered, &Default::default())?
        .wait(None)?;
    let mut lines = Vec::new();
    for (way, src, dst) in [("offload", &gpu, &host), ("onboard", &host, &gpu)] {
        let plain = beside(bench, &weights, || bench.baseline()?.copy(&src.buffer, &dst.buffer, src.payload()))?;
        src.randomize().and(dst.poison())?;
        let ours = beside(bench, &weights, || transfer(bench, src.copy_to(dst), Order::Unordered))?;
        let line = Line::new(
            &format!("beside_decode_{way}"),
            src.payload(),
            ours.each_move,
            plain.each_move,
            dst.wrong_bytes(src)?,
        );
        let line = line.note("decode_ms", ours.decode * 1e3).note("decode_ms_beside_plain_copy", plain.decode * 1e3);
        lines.push(Line { ratio: Some(ours.decode / plain.decode), ..line });
    }
    // The summary takes the worse direction for each figure.
    let wrong_bytes = lines.iter().map(|line| line.wrong_bytes).sum();
    let pace = |line: &Line| line.gbps.zip(line.limit_gbps).map(|(gbps, limit)| gbps / limit);
    let Line { gbps, limit_gbps, .. } = lines[usize::from(pace(&lines[1]) < pace(&lines[0]))];
    let ratio = lines.iter().filter_map(|line| line.ratio).reduce(f64::max);
    lines.push(Line { case: "beside_decode".into(), gbps, limit_gbps, ratio, wrong_bytes, ..Line::default() });
    Ok(lines)
}
