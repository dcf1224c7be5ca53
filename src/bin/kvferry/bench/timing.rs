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

/// The median of runs that each give their own seconds.
pub fn median_of(mut run: impl FnMut() -> Result<f64>) -> Result<f64> {
    (0..WARM_UPS).try_for_each(|_| run().map(drop))?;
    let (started, mut seconds) = (Instant::now(), Vec::new());
    while seconds.len() < LEAST_RUNS || seconds.len() < MOST_RUNS && started.elapsed() < ENOUGH {
        seconds.push(run()?);
    }
    Ok(middle(seconds))
}

/// The median seconds of `work`.
pub fn median(mut work: impl FnMut() -> Result) -> Result<f64> {
    median_of(|| once(&mut work))
}
