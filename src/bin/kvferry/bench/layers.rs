//! Loads in which a stream waits for each layer in turn, as a model's does.

use std::cell::RefCell;
use std::time::Instant;

use kvferry::{Order, Tier};

use super::routes::beside_limit;
use super::timing::{median_of, middle};
use super::{Bench, Case, LAYER_SEPARATE, Line, Pool, Shape, UNIVERSAL};
use crate::Result;

pub const CASES: &[Case] = &[
    Case::gpu(
        "by_layer",
        "An onboard with a stage for each layer, which a stream waits for: a line for a universal pool, one for an \
         operational pool, and then the worse.",
        "A plain copy from pinned memory to the GPU.",
        |bench| from_each_pool(bench, "by_layer", bench.shape),
    ),
    Case::gpu(
        "by_layer_small",
        "The same with an eighth of the blocks.",
        "A plain copy from pinned memory to the GPU.",
        |bench| {
            from_each_pool(bench, "by_layer_small", Shape { blocks: bench.shape.blocks.div_ceil(8), ..bench.shape })
        },
    ),
];

const OPERATIONAL: &str = "block layer kv token head dim";

fn from_each_pool(bench: &Bench, case: &str, shape: Shape) -> Result<Vec<Line>> {
    let mut lines = Vec::new();
    for (name, axes) in [("universal", UNIVERSAL), ("operational", OPERATIONAL)] {
        lines.push(load(bench, &format!("{case}_{name}"), axes, shape)?);
    }
    lines.extend(lines.iter().cloned().reduce(Line::worse).map(|line| Line { case: case.into(), ..line }));
    Ok(lines)
}

/// The notes say how long the submit takes its caller, and how soon after it the first layer is there.
fn load(bench: &Bench, case: &str, axes: &str, shape: Shape) -> Result<Line> {
    let src = Pool::new(&bench.context, axes, shape, Tier::Pinned)?;
    let dst = Pool::new(&bench.context, LAYER_SEPARATE, shape, Tier::Device)?;
    let (stream, submit_seconds) = (bench.baseline()?.stream(0)?, RefCell::new(Vec::new()));
    let submit = || {
        let began = Instant::now();
        let transfer = bench.context.submit(&[src.copy_to(&dst).by_layer()], Order::After(stream), &Default::default());
        submit_seconds.borrow_mut().push(began.elapsed().as_secs_f64());
        transfer
    };
    let whole = || {
        let transfer = submit()?;
        (0..shape.layers as u32).try_for_each(|layer| transfer.wait_stage_stream(layer, stream, None))?;
        Ok(transfer.wait(None)?)
    };
    src.randomize()?;
    let [limit, seconds] = beside_limit(bench, &src, &dst, whole)?;
    let line = Line::new(case, src.payload(), seconds, limit, dst.wrong_bytes(&src)?);
    let first_layer = median_of(|| {
        let (began, transfer) = (Instant::now(), submit()?);
        transfer.wait_stage(0, None)?;
        let seconds = began.elapsed().as_secs_f64();
        Ok(transfer.wait(None).map(|()| seconds)?)
    })?;
    let microseconds = |seconds: f64| (seconds * 1e6).round();
    let submit = middle(submit_seconds.take());
    Ok(line.note("submit_us", microseconds(submit)).note("first_layer_us", microseconds(first_layer)))
}
