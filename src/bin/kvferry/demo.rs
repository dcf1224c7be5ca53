//! `kvferry demo`.

use kvferry::Tier;
use serde_json::json;

use crate::bench::{Bench, LAYER_SEPARATE, Line, Shape, UNIVERSAL, compare};
use crate::{Result, say};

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
    let wrong = offload.wrong_bytes + restore.wrong_bytes;
    if json {
        let place = if on_gpu { "gpu" } else { "cpu" };
        say(
            json!({ "ran_on": place, "machine": bench.machine, "bytes": engine.payload(), "offload": offload, "restore": restore, "wrong_bytes": wrong }),
        )?;
    } else {
        for Line { case, gbps, limit_gbps, ratio, .. } in [offload, restore] {
            let [gbps, limit, ratio] = [gbps, limit_gbps, ratio].map(Option::unwrap_or_default);
            say(format_args!("{case}  {gbps:5.1} GB/s, {ratio:.2} of a plain copy's {limit:.1} GB/s"))?;
        }
        say(format_args!("\nThe cache was wiped before the restore, and every byte was checked: {wrong} wrong."))?;
    }
    if wrong == 0 { Ok(()) } else { Err(format!("{wrong} bytes were wrong").into()) }
}
