//! All of a context's figures, read in one call.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::catalog::{METRICS, Metric, Phase, Source};
use super::counters::{Counter, Counters};
use super::flows::{BUCKET_MICROSECONDS, Flow, FlowCounters, Histogram};
use crate::error::{Result, require};
use crate::plan::Route;

/// The name is repeated on every line of Prometheus text.
const MAX_NAME_BYTES: usize = 256;

/// One figure of a [`Snapshot`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sample {
    /// What it counts, such as `arrived_bytes`. The manual's page on metrics lists the names.
    pub name: &'static str,
    /// Its route, unless it is of the whole context.
    pub route: Option<Route>,
    /// Its direction, such as `host_to_device` or `read`, unless it is of the whole route.
    pub direction: Option<&'static str>,
    /// In a histogram, the value counts the transfers that took this long at most. The last bound is `Duration::MAX`.
    pub bound: Option<Duration>,
    /// The figure.
    pub value: u64,
}

/// A context's figures at one time. Routes and directions that it has never taken are left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    name: String,
    samples: Vec<Sample>,
}

impl Snapshot {
    pub(crate) fn take(name: &str, counters: &Counters, staging_peak_bytes: u64) -> Result<Self> {
        require!(name.len() <= MAX_NAME_BYTES, "name has {} bytes, but the limit is {MAX_NAME_BYTES}", name.len());
        require!(!name.contains('\0'), "name is {name:?}, which holds a NUL");
        let flows: Vec<_> = Route::ALL
            .into_iter()
            .flat_map(|route| Flow::ALL.map(|flow| (route, flow)))
            .filter(|&(route, flow)| counters.of_flow(route, flow).is_used())
            .collect();
        let routes: Vec<_> = Route::ALL
            .into_iter()
            .filter(|&route| {
                let has_counted = Counter::ALL.into_iter().any(|counter| counters.read(counter, Some(route)) > 0);
                has_counted || flows.iter().any(|&(used, _)| used == route)
            })
            .collect();
        let mut samples = Vec::new();
        for metric in &METRICS {
            let blank = Sample { name: metric.name, route: None, direction: None, bound: None, value: 0 };
            match metric.source {
                Source::StagingPeak => samples.push(Sample { value: staging_peak_bytes, ..blank }),
                Source::ByRoute(counter) => {
                    for route in routes.iter().copied().map(Some) {
                        samples.push(Sample { route, value: counters.read(counter, route), ..blank });
                    }
                }
                _ => {
                    for &(route, flow) in &flows {
                        let blank = Sample { route: Some(route), direction: Some(flow.name()), ..blank };
                        read_flow(metric, counters.of_flow(route, flow), blank, &mut samples);
                    }
                }
            }
        }
        Ok(Self { name: name.to_owned(), samples })
    }

    /// The name that it was taken under.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Every figure. The buckets of a histogram come in order, and are followed by the sum of its times.
    pub fn samples(&self) -> &[Sample] {
        &self.samples
    }
}

fn read_flow(metric: &Metric, counters: &FlowCounters, blank: Sample, samples: &mut Vec<Sample>) {
    let mut read = |counter: &AtomicU64| samples.push(Sample { value: counter.load(Relaxed), ..blank });
    match metric.source {
        Source::Transfers(verdict) => read(&counters.transfers[verdict as usize]),
        Source::ArrivedBytes => read(&counters.arrived_bytes),
        Source::Misses => read(&counters.missed_ids),
        Source::BytesInFlight => read(&counters.bytes_in_flight),
        Source::Times { phase: Phase::Queued, sum } => read_histogram(&counters.queued, sum, blank, samples),
        Source::Times { phase: Phase::Running, sum } => read_histogram(&counters.running, sum, blank, samples),
        Source::StagingPeak | Source::ByRoute(_) => {}
    }
}

fn read_histogram(histogram: &Histogram, sum: &'static str, blank: Sample, samples: &mut Vec<Sample>) {
    let bounds = BUCKET_MICROSECONDS.into_iter().map(Duration::from_micros).chain([Duration::MAX]);
    let mut value = 0;
    for (bucket, bound) in histogram.buckets.iter().zip(bounds) {
        value += bucket.load(Relaxed);
        samples.push(Sample { bound: Some(bound), value, ..blank });
    }
    samples.push(Sample { name: sum, value: histogram.nanoseconds.load(Relaxed), ..blank });
}
