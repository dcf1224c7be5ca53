//! `kvferry demo`.

use kvferry::Tier;
use serde_json::json;

use crate::bench::{Bench, LAYER_SEPARATE, Line, Shape, Trip, UNIVERSAL, compare};
use crate::{Result, say};

/// A real cache's exponents are spread almost as these are. `kvferry bench --sample` measures a real one.
const VALUES: &str = "BF16 values drawn from a normal distribution, not from a model";

fn normal_values() -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut draw = || (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos();
    (0..1021 * 2048).flat_map(|_| half::bf16::from_f32(draw()).to_le_bytes()).collect()
}

fn say_speed(Line { case, gbps, limit_gbps, ratio, .. }: Line, limit_name: &str) -> Result {
    let [gbps, limit, ratio] = [gbps, limit_gbps, ratio].map(Option::unwrap_or_default);
    say(format_args!("{case}  {gbps:5.1} GB/s, {ratio:.2} of {limit_name}'s {limit:.1} GB/s"))
}

pub fn run(json: bool) -> Result {
    let bench = Bench::new(Shape { layers: 32, blocks: 64, ..Shape::REFERENCE })?;
    let on_gpu = bench.gpu.is_ok();
    let (near, far) = if on_gpu { (Tier::Device, Tier::Pinned) } else { (Tier::System, Tier::System) };
    let (engine, pool) = (bench.pool(LAYER_SEPARATE, near)?, bench.pool(UNIVERSAL, far)?);
    let (blocks, mib) = (bench.shape.blocks, engine.payload() >> 20);
    if !json {
        match &bench.gpu {
            Ok(_) => say(format_args!("Running on the GPU: {}", bench.machine))?,
            Err(reason) => say(format_args!("Running on the CPU ({}), because {reason}", bench.machine))?,
        }
        say(format_args!("Moving {blocks} blocks ({mib} MiB) of a Llama 3.1 8B cache"))?;
        say(format_args!("  from {near} memory as \"{LAYER_SEPARATE}\"\n  into {far} memory as \"{UNIVERSAL}\"\n"))?;
    }
    // Each comparison wipes its destination first, and checks it against its source afterwards.
    engine.randomize()?;
    let offload = compare(&bench, "offload", &engine, &pool)?;
    let restore = compare(&bench, "restore", &pool, &engine)?;
    let bytes = engine.payload();
    drop((engine, pool));
    let trip = Trip::new(&bench, near)?;
    trip.fill(&normal_values())?;
    let (pack, unpack, size_ratio) = (trip.offload("offload")?, trip.onboard("restore")?, trip.size_ratio()?);
    let wrong: u64 = [&offload, &restore, &pack, &unpack].iter().map(|line| line.wrong_bytes).sum();
    if json {
        let place = if on_gpu { "gpu" } else { "cpu" };
        let packed = json!({ "values": VALUES, "offload": pack, "restore": unpack, "size_ratio": size_ratio });
        say(json!({
            "ran_on": place, "machine": bench.machine, "bytes": bytes, "offload": offload, "restore": restore,
            "packed": packed, "wrong_bytes": wrong,
        }))?;
    } else {
        [offload, restore].into_iter().try_for_each(|line| say_speed(line, "a plain copy"))?;
        say(format_args!("\nWith a packed pool, and {VALUES}:\n"))?;
        let limit = if on_gpu { "a plain copy" } else { "a raw pool" };
        [pack, unpack].into_iter().try_for_each(|line| say_speed(line, limit))?;
        say(format_args!("The blocks take {size_ratio:.2} times less room."))?;
        say(format_args!("\nThe cache was wiped before each restore, and every byte was checked: {wrong} wrong."))?;
    }
    if wrong == 0 { Ok(()) } else { Err(format!("{wrong} bytes were wrong").into()) }
}
