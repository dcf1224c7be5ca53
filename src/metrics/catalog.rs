//! The name and meaning of every figure in a snapshot. Programs and dashboards rely on the names.

use super::counters::Counter;
use super::flows::Verdict;

pub(super) struct Metric {
    /// In a snapshot.
    pub name: &'static str,
    /// In Prometheus text, after `kvferry_`.
    pub exposed_as: &'static str,
    pub source: Source,
    pub help: &'static str,
}

/// Where a metric is kept. All but the first two have a value for each route and direction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    StagingPeak,
    ByRoute(Counter),
    Transfers(Verdict),
    ArrivedBytes,
    Misses,
    BytesInFlight,
    /// A histogram. `sum` names the total of its times.
    Times {
        phase: Phase,
        sum: &'static str,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Queued,
    Running,
}

pub(super) const METRICS: [Metric; 22] = [
    Metric {
        name: "bytes",
        exposed_as: "bytes_total",
        source: Source::ByRoute(Counter::Bytes),
        help: "Payload of the copies, fills, verifies and checksums that ended whole.",
    },
    Metric {
        name: "transfers",
        exposed_as: "transfers_total",
        source: Source::ByRoute(Counter::Transfers),
        help: "Transfers that have ended.",
    },
    Metric {
        name: "failures",
        exposed_as: "failures_total",
        source: Source::ByRoute(Counter::Failures),
        help: "Transfers that did not arrive whole, by a miss, a cancel or a failure.",
    },
    Metric {
        name: "nanoseconds",
        exposed_as: "transfer_seconds_total",
        source: Source::ByRoute(Counter::Nanoseconds),
        help: "Time from each submit until its end was seen.",
    },
    Metric {
        name: "staging_peak_bytes",
        exposed_as: "staging_peak_bytes",
        source: Source::StagingPeak,
        help: "The most host staging that was ever allocated at once.",
    },
    Metric {
        name: "batch_fallbacks",
        exposed_as: "batch_fallbacks_total",
        source: Source::ByRoute(Counter::BatchFallbacks),
        help: "Batches that fell back from the driver's batch call to single copies.",
    },
    Metric {
        name: "buffered_io_fallbacks",
        exposed_as: "buffered_io_fallbacks_total",
        source: Source::ByRoute(Counter::BufferedIoFallbacks),
        help: "Times that direct I/O was refused.",
    },
    Metric {
        name: "thread_io_fallbacks",
        exposed_as: "thread_io_fallbacks_total",
        source: Source::ByRoute(Counter::ThreadIoFallbacks),
        help: "Times that io_uring was refused.",
    },
    Metric {
        name: "direct_io_bytes",
        exposed_as: "direct_io_bytes_total",
        source: Source::ByRoute(Counter::DirectIoBytes),
        help: "Bytes read or written with direct I/O.",
    },
    Metric {
        name: "buffered_io_bytes",
        exposed_as: "buffered_io_bytes_total",
        source: Source::ByRoute(Counter::BufferedIoBytes),
        help: "Bytes read or written through the page cache.",
    },
    Metric {
        name: "replay_id_errors",
        exposed_as: "replay_id_errors_total",
        source: Source::ByRoute(Counter::ReplayIdErrors),
        help: "Readings that found that graph replays had skipped ids out of range since the last.",
    },
    Metric {
        name: "packed_raw_bytes",
        exposed_as: "packed_raw_bytes_total",
        source: Source::ByRoute(Counter::PackedRawBytes),
        help: "Bytes of values that were packed.",
    },
    Metric {
        name: "packed_bytes",
        exposed_as: "packed_bytes_total",
        source: Source::ByRoute(Counter::PackedBytes),
        help: "What the values that were packed came to.",
    },
    Metric {
        name: "misses",
        exposed_as: "misses_total",
        source: Source::Misses,
        help: "Destination ids whose block a file lacks, or holds under another tag.",
    },
    Metric {
        name: "arrived_bytes",
        exposed_as: "arrived_bytes_total",
        source: Source::ArrivedBytes,
        help: "Payload that arrived, also in copies where some ids did not.",
    },
    Metric {
        name: "bytes_in_flight",
        exposed_as: "in_flight_bytes",
        source: Source::BytesInFlight,
        help: "The whole payload of the transfers that are accepted and have not ended.",
    },
    Metric {
        name: "transfers_arrived",
        exposed_as: "transfers_arrived_total",
        source: Source::Transfers(Verdict::Arrived),
        help: "Transfers that arrived whole.",
    },
    Metric {
        name: "transfers_missed",
        exposed_as: "transfers_missed_total",
        source: Source::Transfers(Verdict::Missed),
        help: "Transfers that arrived whole but for misses.",
    },
    Metric {
        name: "transfers_cancelled",
        exposed_as: "transfers_cancelled_total",
        source: Source::Transfers(Verdict::Cancelled),
        help: "Transfers that were cancelled, and in which nothing failed.",
    },
    Metric {
        name: "transfers_failed",
        exposed_as: "transfers_failed_total",
        source: Source::Transfers(Verdict::Failed),
        help: "Transfers that failed other than by a miss or a cancel.",
    },
    Metric {
        name: "queued_bucket",
        exposed_as: "queued_seconds",
        source: Source::Times { phase: Phase::Queued, sum: "queued_nanoseconds" },
        help: "Time from each submit until the transfer's first piece started.",
    },
    Metric {
        name: "running_bucket",
        exposed_as: "running_seconds",
        source: Source::Times { phase: Phase::Running, sum: "running_nanoseconds" },
        help: "Time from each transfer's first piece until its end was seen.",
    },
];
