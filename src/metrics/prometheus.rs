//! Snapshots in Prometheus's text exposition format, version 0.0.4.

use std::collections::HashSet;
use std::time::Duration;

use super::catalog::{METRICS, Metric, Source};
use super::counters::Counter;
use super::snapshot::{Sample, Snapshot};
use crate::error::{Result, error, require};

/// Renders snapshots as one page for Prometheus. The name of each is its label `context`, so the names must differ.
pub fn prometheus_text(snapshots: &[&Snapshot]) -> Result<String> {
    let mut names = HashSet::new();
    for (index, name) in snapshots.iter().map(|snapshot| snapshot.name()).enumerate() {
        require!(names.insert(name), "snapshots[{index}] is named {name:?}, as an earlier one is; name them apart");
    }
    let mut text = String::new();
    // The format wants all the lines of a metric together, under one header.
    for metric in &METRICS {
        let Metric { exposed_as, help, .. } = metric;
        let header = format!("# HELP kvferry_{exposed_as} {help}\n# TYPE kvferry_{exposed_as} {}\n", type_of(metric));
        append(&mut text, &header)?;
        for snapshot in snapshots {
            for sample in snapshot.samples().iter().filter(|sample| belongs_to(sample, metric)) {
                append(&mut text, &lines(metric, &labels(snapshot.name(), sample), sample))?;
            }
        }
    }
    Ok(text)
}

fn append(text: &mut String, lines: &str) -> Result<()> {
    text.try_reserve(lines.len()).map_err(|_| error!(OutOfMemory, "out of memory for the text of the snapshots"))?;
    text.push_str(lines);
    Ok(())
}

fn type_of(metric: &Metric) -> &'static str {
    match metric.source {
        Source::StagingPeak | Source::BytesInFlight => "gauge",
        Source::Times { .. } => "histogram",
        _ => "counter",
    }
}

fn belongs_to(sample: &Sample, metric: &Metric) -> bool {
    sample.name == metric.name || matches!(metric.source, Source::Times { sum, .. } if sample.name == sum)
}

/// To Prometheus an empty value is the same as no label, so a snapshot with no name needs no case of its own.
fn labels(context: &str, sample: &Sample) -> String {
    let escaped = context.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    let mut labels = format!("context=\"{escaped}\"");
    if let Some(route) = sample.route {
        labels += &format!(",route=\"{route}\"");
    }
    if let Some(direction) = sample.direction {
        labels += &format!(",direction=\"{direction}\"");
    }
    labels
}

fn lines(metric: &Metric, labels: &str, sample: &Sample) -> String {
    let (name, value) = (metric.exposed_as, sample.value);
    let line = |suffix: &str, value: String| format!("kvferry_{name}{suffix}{{{labels}}} {value}\n");
    let bucket = |bound: &str| format!("kvferry_{name}_bucket{{{labels},le=\"{bound}\"}} {value}\n");
    match (metric.source, sample.bound) {
        (_, Some(Duration::MAX)) => bucket("+Inf") + &line("_count", value.to_string()),
        (_, Some(bound)) => bucket(&bound.as_secs_f64().to_string()),
        (Source::Times { .. }, None) => line("_sum", seconds(value)),
        (Source::ByRoute(Counter::Nanoseconds), None) => line("", seconds(value)),
        (_, None) => line("", value.to_string()),
    }
}

fn seconds(nanoseconds: u64) -> String {
    format!("{}.{:09}", nanoseconds / 1_000_000_000, nanoseconds % 1_000_000_000)
}
