//! The speed of each route between two memories.

use kvferry::{CacheCopy, Order, Route, Tier};

use super::baseline::best_memcpy;
use super::timing::{in_turns, median, middle, once};
use super::{Bench, Case, LAYER_SEPARATE, Line, Pool, Shape, UNIVERSAL};
use crate::Result;

pub const CASES: &[Case] = &[
    Case::gpu(
        "permute",
        "Layer-separate blocks to universal ones and back, inside the GPU. Reports the worse direction.",
        "A plain copy inside the GPU.",
        |bench| both_ways(bench, "permute", Tier::Device),
    ),
    Case::gpu(
        "offload",
        "Layer-separate blocks on the GPU to universal ones in pinned memory.",
        "A plain copy from the GPU to pinned memory.",
        |bench| one_way(bench, "offload", (LAYER_SEPARATE, Tier::Device), (UNIVERSAL, Tier::Pinned)),
    ),
    Case::gpu(
        "onboard",
        "Universal blocks in pinned memory to layer-separate ones on the GPU.",
        "A plain copy from pinned memory to the GPU.",
        |bench| one_way(bench, "onboard", (UNIVERSAL, Tier::Pinned), (LAYER_SEPARATE, Tier::Device)),
    ),
    Case::gpu(
        "duplex",
        "An offload and an onboard at once, counting the bytes of both.",
        "Two plain copies at once, one each way between the GPU and pinned memory.",
        |bench| duplex(bench, "duplex", Tier::Pinned),
    ),
    Case::gpu(
        "pageable",
        "An onboard from ordinary host memory.",
        "A plain copy from pinned memory to the GPU.",
        |bench| one_way(bench, "pageable", (UNIVERSAL, Tier::System), (LAYER_SEPARATE, Tier::Device)),
    ),
    Case::gpu(
        "pageable_offload",
        "An offload to ordinary host memory.",
        "A plain copy from the GPU to pinned memory.",
        |bench| one_way(bench, "pageable_offload", (LAYER_SEPARATE, Tier::Device), (UNIVERSAL, Tier::System)),
    ),
    Case::gpu(
        "pageable_duplex",
        "An offload and an onboard at once, with ordinary host memory, counting the bytes of both.",
        "Two plain copies at once, one each way between the GPU and pinned memory.",
        |bench| duplex(bench, "pageable_duplex", Tier::System),
    ),
    Case::gpu(
        "pin_alloc",
        "Allocating pinned memory: 16 MiB for each of --blocks.",
        "The same allocation by cuMemHostAlloc.",
        pin_alloc,
    ),
    Case::host(
        "cpu_permute",
        "Layer-separate blocks to universal ones and back, in host memory. Reports the worse direction.",
        "The fastest memcpy that this machine's cores reach.",
        |bench| both_ways(bench, "cpu_permute", Tier::System),
    ),
    Case::gpu(
        "routes",
        "Offloads and onboards of several shapes, by the kernel and by the ring. Marks the planner's choice.",
        "A plain copy between the GPU and pinned memory, in the same direction.",
        each_route,
    )
    .on_request(),
];

/// The whole public call, from submit to completion.
pub fn transfer(bench: &Bench, copy: CacheCopy<'_>, order: Order) -> Result {
    Ok(bench.context.submit(&[copy], order, &Default::default())?.wait(None)?)
}

/// Seconds of a plain copy of the payload between the same tiers, with pinned memory in place of pageable, and seconds
/// of `work`. Afterwards `dst` holds what `work` makes of poison.
pub fn beside_limit(bench: &Bench, src: &Pool, dst: &Pool, work: impl Fn() -> Result) -> Result<[f64; 2]> {
    let bytes = src.payload();
    let seconds = if [src, dst].iter().any(|pool| pool.buffer.tier() == Tier::Device) {
        let (baseline, from, to) = (bench.baseline()?, pinned(bench, src)?, pinned(bench, dst)?);
        in_turns(|| baseline.copy(&from, &to, bytes), &work)?
    } else {
        [best_memcpy(&src.buffer, &dst.buffer, bytes)?, median(&work)?]
    };
    dst.poison().and_then(|()| work()).map(|()| seconds)
}

fn pinned(bench: &Bench, pool: &Pool) -> Result<kvferry::Buffer> {
    match pool.buffer.tier() {
        Tier::System => Ok(bench.context.allocate(pool.payload(), Tier::Pinned, &Default::default())?),
        _ => Ok(pool.buffer.clone()),
    }
}

/// Times a plain copy and the transfer, and checks its every byte.
pub fn compare(bench: &Bench, case: &str, src: &Pool, dst: &Pool) -> Result<Line> {
    let [limit, seconds] = beside_limit(bench, src, dst, || transfer(bench, src.copy_to(dst), Order::Unordered))?;
    let route = bench.context.explain(&src.copy_to(dst), Order::Unordered)?.route;
    Ok(Line::new(case, src.payload(), seconds, limit, dst.wrong_bytes(src)?).note("route", route.to_string()))
}

fn one_way(bench: &Bench, case: &str, src: (&str, Tier), dst: (&str, Tier)) -> Result<Vec<Line>> {
    let (src, dst) = (bench.pool(src.0, src.1)?, bench.pool(dst.0, dst.1)?);
    src.randomize()?;
    Ok(vec![compare(bench, case, &src, &dst)?])
}

fn both_ways(bench: &Bench, case: &str, tier: Tier) -> Result<Vec<Line>> {
    let (separate, universal) = (bench.pool(LAYER_SEPARATE, tier)?, bench.pool(UNIVERSAL, tier)?);
    separate.randomize()?;
    let there = compare(bench, case, &separate, &universal)?.note("direction", "to universal");
    universal.randomize()?;
    Ok(vec![there.worse(compare(bench, case, &universal, &separate)?.note("direction", "from universal"))])
}

fn duplex(bench: &Bench, case: &str, host: Tier) -> Result<Vec<Line>> {
    let down = [bench.pool(LAYER_SEPARATE, Tier::Device)?, bench.pool(UNIVERSAL, host)?];
    let up = [bench.pool(UNIVERSAL, host)?, bench.pool(LAYER_SEPARATE, Tier::Device)?];
    let (baseline, bytes) = (bench.baseline()?, down[0].payload());
    let (down_to, up_from) = (pinned(bench, &down[1])?, pinned(bench, &up[0])?);
    let plain = || {
        baseline.queue_copy(&down[0].buffer, &down_to, bytes, 0)?;
        baseline.queue_copy(&up_from, &up[1].buffer, bytes, 1)?;
        baseline.synchronize(0).and(baseline.synchronize(1))
    };
    let both = || {
        let offload = bench.context.submit(&[down[0].copy_to(&down[1])], Order::Unordered, &Default::default())?;
        transfer(bench, up[0].copy_to(&up[1]), Order::Unordered)?;
        Ok(offload.wait(None)?)
    };
    down[0].randomize().and(up[0].randomize())?;
    let [limit, seconds] = in_turns(plain, both)?;
    down[1].poison().and(up[1].poison()).and_then(|()| both())?;
    Ok(vec![Line::new(case, 2 * bytes, seconds, limit, down[1].wrong_bytes(&down[0])? + up[1].wrong_bytes(&up[0])?)])
}

/// The ratio is how many times faster than `cuMemHostAlloc`. The last allocation then takes an offload.
fn pin_alloc(bench: &Bench) -> Result<Vec<Line>> {
    let bytes = bench.shape.blocks * (16 << 20);
    let (mut ours, mut drivers, mut kept) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..3 {
        kept.clear();
        drivers.push(bench.baseline()?.time_pinned_allocation(bytes)?);
        ours.push(once(|| {
            kept.push(bench.context.allocate(bytes, Tier::Pinned, &Default::default())?);
            Ok(())
        })?);
    }
    let src = bench.pool(LAYER_SEPARATE, Tier::Device)?;
    let dst = Pool::over(&bench.context, &kept[0], &bench.shape.layout(UNIVERSAL)?, bench.shape.blocks)?;
    src.randomize().and(dst.poison())?;
    transfer(bench, src.copy_to(&dst), Order::Unordered)?;
    Ok(vec![Line::new("pin_alloc", bytes, middle(ours), middle(drivers), dst.wrong_bytes(&src)?)])
}

/// Every route across the link, over run lengths and sizes: the figures behind the planner's choice.
fn each_route(bench: &Bench) -> Result<Vec<Line>> {
    let whole = bench.shape;
    let shapes = [
        (UNIVERSAL, whole),
        (UNIVERSAL, Shape { blocks: 4, ..whole }),
        (UNIVERSAL, Shape { blocks: 1, ..whole }),
        (UNIVERSAL, Shape { layers: 32, ..whole }),
        (UNIVERSAL, Shape { heads: 1, ..whole }),
        (UNIVERSAL, Shape { heads: 1, blocks: 4, ..whole }),
        (UNIVERSAL, Shape { tokens: 1, ..whole }),
        (LAYER_SEPARATE, Shape { layers: 16, ..whole }),
    ];
    let (order, mut lines) = (Order::On(bench.baseline()?.stream(0)?), Vec::new());
    for (axes, shape) in shapes {
        let gpu = Pool::new(&bench.context, LAYER_SEPARATE, shape, Tier::Device)?;
        let host = Pool::new(&bench.context, axes, shape, Tier::Pinned)?;
        for (way, src, dst) in [("offload", &gpu, &host), ("onboard", &host, &gpu)] {
            let chosen = bench.context.explain(&src.copy_to(dst), order)?.route;
            src.randomize()?;
            for route in [Route::Kernel, Route::Ring] {
                let work = || transfer(bench, src.copy_to(dst).route(route), order);
                let [limit, seconds] = beside_limit(bench, src, dst, work)?;
                let line = Line::new("routes", src.payload(), seconds, limit, dst.wrong_bytes(src)?);
                let line = line.note("direction", way).note("route", route.to_string()).note("chosen", route == chosen);
                lines.push(line.note("blocks", shape.blocks).note("host_layout", host.cache.layout().to_string()));
            }
        }
    }
    Ok(lines)
}
