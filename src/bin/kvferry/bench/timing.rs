//! Timing: warmed up, repeated, and reported as a median.

use std::time::{Duration, Instant};

use crate::Result;

const WARM_UPS: usize = 2;
const LEAST_RUNS: usize = 7;
const MOST_RUNS: usize = 201;
/// Quick work is repeated until this has passed.
const ENOUGH: Duration = Duration::from_millis(60);

/// Seconds that one run takes.
pub fn once(work: impl FnOnce() -> Result) -> Result<f64> {
    let started = Instant::now();
    work().map(|()| started.elapsed().as_secs_f64())
}

pub fn middle(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// The median of each figure, over runs that each give their own seconds.
fn medians_of<const N: usize>(mut run: impl FnMut() -> Result<[f64; N]>) -> Result<[f64; N]> {
    (0..WARM_UPS).try_for_each(|_| run().map(drop))?;
    let (started, mut runs) = (Instant::now(), Vec::new());
    while runs.len() < LEAST_RUNS || runs.len() < MOST_RUNS && started.elapsed() < ENOUGH {
        runs.push(run()?);
    }
    Ok(std::array::from_fn(|figure| middle(runs.iter().map(|run| run[figure]).collect())))
}

/// The median of runs that each give their own seconds.
pub fn median_of(mut run: impl FnMut() -> Result<f64>) -> Result<f64> {
    medians_of(|| Ok([run()?])).map(|[seconds]| seconds)
}

/// The median seconds of two works that take turns, so that a drift in the machine's speed touches both alike.
pub fn in_turns(mut first: impl FnMut() -> Result, mut second: impl FnMut() -> Result) -> Result<[f64; 2]> {
    medians_of(|| Ok([once(&mut first)?, once(&mut second)?]))
}

/// The median seconds of `work`.
pub fn median(mut work: impl FnMut() -> Result) -> Result<f64> {
    median_of(|| once(&mut work))
}
