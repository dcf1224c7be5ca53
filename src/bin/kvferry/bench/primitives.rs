//! Batches of pointer pairs, checksums and casts.

use kvferry::raw::{BatchMode, CopyKind, Pairs};
use kvferry::{Buffer, Dtype, Order, Pattern, Side, Tier};

use super::routes::transfer;
use super::timing::median;
use super::{Bench, Case, LAYER_SEPARATE, Line, Pool, Shape, UNIVERSAL};
use crate::Result;

pub const CASES: &[Case] = &[
    Case::gpu(
        "scatter",
        "A batch of 4 KiB copies from pinned memory to the GPU, 512 for each of --blocks, listed in host arrays.",
        "A plain copy from pinned memory to the GPU.",
        |bench| Scatter::reference(bench, false).run(bench, "scatter").map(|line| vec![line]),
    ),
    Case::gpu(
        "scatter_device",
        "The batch of scatter, listed in tables on the GPU.",
        "A plain copy from pinned memory to the GPU.",
        |bench| Scatter::reference(bench, true).run(bench, "scatter_device").map(|line| vec![line]),
    ),
    Case::gpu(
        "checksum",
        "Checksums of layer-separate and of universal blocks on the GPU. Reports the worse layout.",
        "A kernel that only reads as many bytes.",
        checksum,
    ),
    Case::gpu(
        "cast",
        "An onboard from FP8 to BF16 with a scale for each (layer, kv), counting the BF16 bytes.",
        "A plain copy of the BF16 bytes from pinned memory to the GPU.",
        cast,
    ),
    Case::gpu(
        "batches",
        "Batches of several pair sizes, to, from and inside the GPU, by the kernel or by the driver.",
        "A plain copy between the same memories.",
        each_batch,
    )
    .on_request(),
];

const POISON: u8 = 0xa5;

/// Equal pairs between shuffled places of two buffers that are a quarter larger than what moves.
#[derive(Clone, Copy)]
struct Scatter {
    count: u64,
    size: u64,
    kind: CopyKind,
    mode: BatchMode,
    on_device: bool,
    /// Whether each pair is given its own size.
    sized: bool,
}

impl Scatter {
    /// 65,536 pairs of 4 KiB, at the default number of blocks.
    fn reference(bench: &Bench, on_device: bool) -> Self {
        let (count, kind) = (512 * bench.shape.blocks, CopyKind::HostToDevice);
        Self { count, size: 4096, kind, mode: BatchMode::Auto, on_device, sized: false }
    }

    fn run(self, bench: &Bench, case: &str) -> Result<Line> {
        let Self { count, size, kind, mode, on_device, sized } = self;
        let (context, baseline, places) = (&bench.context, bench.baseline()?, count + count.div_ceil(4));
        let tier = |on_host| if on_host { Tier::Pinned } else { Tier::Device };
        let src = random_buffer(bench, tier(kind == CopyKind::HostToDevice), places * size)?;
        let dst = context.allocate(places * size, tier(kind == CopyKind::DeviceToHost), &Default::default())?;
        let limit = median(|| baseline.copy(&src, &dst, count * size))?;
        context.memset_buffer((&dst, 0), POISON, dst.bytes(), Order::Unordered, &Default::default())?.wait(None)?;

        let [from, to] = [1, 2].map(|seed| {
            let mut chosen: Vec<_> = (0..places).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut chosen);
            chosen[..count as usize].to_vec()
        });
        let addresses = |buffer: &Buffer, places: &[u64]| {
            places.iter().map(|place| buffer.as_ptr() as u64 + place * size).collect()
        };
        let arrays: [Vec<u64>; 3] = [addresses(&src, &from), addresses(&dst, &to), vec![size; count as usize]];
        let tables = [upload(bench, &arrays[0])?, upload(bench, &arrays[1])?, upload(bench, &arrays[2])?];
        let [sources, destinations, sizes] =
            [0, 1, 2].map(|at| if on_device { tables[at].as_ptr().cast() } else { arrays[at].as_ptr() });
        let (sizes, each) = if sized { (sizes, 0) } else { (std::ptr::null(), size) };
        let mut pairs = Pairs::new(sources.cast(), destinations.cast(), count, each);
        (pairs.sizes, pairs.on_device, pairs.kind) = (sizes, on_device, kind);
        let seconds = median(|| {
            // SAFETY: the arrays name distinct places in the two buffers, and all of them outlive the wait.
            Ok(unsafe { context.copy_batch(&pairs, mode, baseline.stream(0)?, &Default::default()) }?.wait(None)?)
        })?;

        let (sent, arrived) = (download(bench, &src)?, download(bench, &dst)?);
        let mut expected = vec![POISON; arrived.len()];
        for (from, to) in from.iter().zip(&to) {
            expected[(to * size) as usize..][..size as usize]
                .copy_from_slice(&sent[(from * size) as usize..][..size as usize]);
        }
        Ok(Line::new(case, count * size, seconds, limit, differing(&arrived, &expected)))
    }
}

fn random_buffer(bench: &Bench, tier: Tier, bytes: u64) -> Result<Buffer> {
    let shape = Shape { dtype: Dtype::U8, layers: 1, tokens: 1, heads: 1, dim: bytes.div_ceil(4), blocks: 1 };
    let pool = Pool::new(&bench.context, UNIVERSAL, shape, tier)?;
    bench
        .context
        .fill(&Side::blocks(&pool.cache, &[0, 1]), Pattern::Random(3), Order::Unordered, &Default::default())?
        .wait(None)?;
    Ok(pool.buffer)
}

fn upload(bench: &Bench, entries: &[u64]) -> Result<Buffer> {
    let bytes = size_of_val(entries) as u64;
    let table = bench.context.allocate(bytes, Tier::Device, &Default::default())?;
    // SAFETY: both hold the bytes, and outlive the wait.
    unsafe { copy(bench, entries.as_ptr().cast(), table.as_ptr(), bytes) }.map(|()| table)
}

fn download(bench: &Bench, buffer: &Buffer) -> Result<Vec<u8>> {
    let mut bytes = vec![0; buffer.bytes() as usize];
    // SAFETY: both hold the bytes, and outlive the wait.
    unsafe { copy(bench, buffer.as_ptr(), bytes.as_mut_ptr(), buffer.bytes()) }.map(|()| bytes)
}

unsafe fn copy(bench: &Bench, src: *const u8, dst: *mut u8, bytes: u64) -> Result {
    // SAFETY: the caller vouches for both ranges.
    let transfer = unsafe {
        bench.context.copy_pointers(src, dst, bytes, CopyKind::Inferred, Order::Unordered, &Default::default())
    };
    Ok(transfer?.wait(None)?)
}

fn differing(found: &[u8], expected: &[u8]) -> u64 {
    found.iter().zip(expected).filter(|(found, expected)| found != expected).count() as u64
}

/// The kernel and the driver over pair sizes and directions: the figures behind the automatic mode.
fn each_batch(bench: &Bench) -> Result<Vec<Line>> {
    let whole = Scatter::reference(bench, true);
    let mut lines = Vec::new();
    for kind in [CopyKind::HostToDevice, CopyKind::DeviceToHost, CopyKind::DeviceToDevice] {
        let of = |size: u64| Scatter { kind, size, count: (whole.count * whole.size / 2 / size).max(1), ..whole };
        let driver = |size| Scatter { mode: BatchMode::BatchOrSingle, on_device: false, ..of(size) };
        let huge = of(whole.count * whole.size / 2);
        for batch in
            [of(512), of(4096), Scatter { sized: true, ..of(4096) }, of(4099), huge, driver(128 << 10), driver(1 << 20)]
        {
            let line = batch.run(bench, "batches")?.note("kind", kind.to_string()).note("pair_bytes", batch.size);
            lines.push(line.note("by", if batch.on_device { "kernel" } else { "driver" }).note("sized", batch.sized));
        }
    }
    Ok(lines)
}

/// Each wrong checksum counts as its 8 bytes. The right ones are the CPU's, of a checked copy in another layout.
fn checksum(bench: &Bench) -> Result<Vec<Line>> {
    let (baseline, host) = (bench.baseline()?, bench.pool(UNIVERSAL, Tier::System)?);
    let measure = |axes: &'static str| -> Result<Line> {
        let pool = bench.pool(axes, Tier::Device)?;
        pool.randomize().and(host.poison())?;
        let limit =
            median(|| baseline.queue_read(&pool.buffer, 0, pool.payload(), 0).and_then(|()| baseline.synchronize(0)))?;
        let time = |pool: &Pool| {
            let mut sums = Vec::new();
            let seconds =
                median(|| Ok(bench.context.checksum(&pool.side(), Order::Unordered).map(|found| sums = found)?));
            seconds.map(|seconds| (seconds, sums))
        };
        let (seconds, sums) = time(&pool)?;
        transfer(bench, pool.copy_to(&host), Order::Unordered)?;
        let (cpu_seconds, right) = time(&host)?;
        let wrong =
            8 * sums.iter().zip(right).filter(|(sum, right)| *sum != right).count() as u64 + host.wrong_bytes(&pool)?;
        let line = Line::new("checksum", pool.payload(), seconds, limit, wrong).note("layout", axes);
        Ok(line.note("cpu_gbps", (pool.payload() as f64 / cpu_seconds / 1e8).round() / 10.0))
    };
    Ok(vec![measure(LAYER_SEPARATE)?.worse(measure(UNIVERSAL)?)])
}

/// The BF16 bits of an E4M3 value times a power of two, which is exact.
fn widened(stored: u8, scale: f32) -> u16 {
    let (exponent, mantissa) = (i32::from(stored >> 3 & 15), f32::from(stored & 7));
    let magnitude = if exponent == 0 { mantissa / 512.0 } else { (8.0 + mantissa) * 2f32.powi(exponent - 10) };
    if stored & 0x7f == 0x7f {
        0x7fff
    } else {
        ((magnitude * scale).to_bits() >> 16) as u16 | u16::from(stored & 0x80) << 8
    }
}

/// An onboard from FP8 with a scale for each (layer, kv), counting the BF16 bytes.
fn cast(bench: &Bench) -> Result<Vec<Line>> {
    let (baseline, Shape { layers, tokens, heads, .. }) = (bench.baseline()?, bench.shape);
    let src = Pool::new(&bench.context, UNIVERSAL, Shape { dtype: Dtype::F8E4M3, ..bench.shape }, Tier::Pinned)?;
    let dst = bench.pool(LAYER_SEPARATE, Tier::Device)?;
    let wide = bench.context.allocate(dst.payload(), Tier::Pinned, &Default::default())?;
    let limit = median(|| baseline.copy(&wide, &dst.buffer, dst.payload()))?;
    src.randomize().and(dst.poison())?;
    let scales: Vec<_> = (0..2 * layers as i32).map(|region| 2f32.powi(region % 7 - 3)).collect();
    let seconds = median(|| transfer(bench, src.copy_to(&dst).cast(&scales), Order::Unordered))?;

    let (from, to, mut wrong) = (src.snapshot()?, dst.snapshot()?, 0);
    for (region, &scale) in (0..).zip(&scales) {
        let table: [u16; 256] = std::array::from_fn(|stored| widened(stored as u8, scale));
        for block in 0..dst.cache.layout().geometry().blocks {
            let source = dst.ids.iter().position(|&id| id as u64 == block).map(|position| src.ids[position] as u64);
            for row in 0..tokens * heads {
                let at = |block| [block, region / 2, region % 2, row / heads, row % heads];
                let found = to.row(at(block));
                wrong += match source {
                    None => found.iter().filter(|&&byte| byte != POISON).count() as u64,
                    Some(source) => {
                        let elements = found.as_chunks::<2>().0.iter().zip(from.row(at(source)));
                        elements
                            .map(|(found, &stored)| differing(found, &table[usize::from(stored)].to_le_bytes()))
                            .sum()
                    }
                };
            }
        }
    }
    let route = bench.context.explain(&src.copy_to(&dst).cast(&scales), Order::Unordered)?.route;
    Ok(vec![Line::new("cast", dst.payload(), seconds, limit, wrong).note("route", route.to_string())])
}
