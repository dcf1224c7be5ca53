//! The figures that are kept for each route and direction.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::plan::Direction;

/// Where a copy's bytes come from and go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    WithinHost,
    ToDevice,
    FromDevice,
    WithinDevice,
    /// From a file or a peer into memory.
    Read,
    /// To a file or a peer.
    Write,
    /// No bytes: a file is made durable. Its times would blur those of the writes.
    Flush,
}

impl Flow {
    pub const ALL: [Self; 7] =
        [Self::WithinHost, Self::ToDevice, Self::FromDevice, Self::WithinDevice, Self::Read, Self::Write, Self::Flush];

    /// What a snapshot calls this direction.
    pub fn name(self) -> &'static str {
        match self {
            Self::WithinHost => "host_to_host",
            Self::ToDevice => "host_to_device",
            Self::FromDevice => "device_to_host",
            Self::WithinDevice => "device_to_device",
            Self::Read => "read",
            Self::Write => "write",
            Self::Flush => "flush",
        }
    }
}

impl From<Direction> for Flow {
    fn from(direction: Direction) -> Self {
        match direction {
            Direction::Host => Self::WithinHost,
            Direction::Up => Self::ToDevice,
            Direction::Down => Self::FromDevice,
            Direction::Local => Self::WithinDevice,
        }
    }
}

/// How copies ended. Where they differ, the one that comes last here counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verdict {
    Arrived,
    Missed,
    Cancelled,
    Failed,
}

impl Verdict {
    pub const ALL: [Self; 4] = [Self::Arrived, Self::Missed, Self::Cancelled, Self::Failed];
}

/// The upper bounds of a histogram's buckets, in microseconds. One more bucket takes the rest.
pub(crate) const BUCKET_MICROSECONDS: [u64; 14] =
    [10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000, 10_000_000, 30_000_000];

#[derive(Default)]
pub(crate) struct Histogram {
    /// Each time is counted in one bucket only.
    pub buckets: [AtomicU64; BUCKET_MICROSECONDS.len() + 1],
    pub nanoseconds: AtomicU64,
}

impl Histogram {
    pub fn observe(&self, time: Duration) {
        let nanoseconds = time.as_nanos() as u64;
        self.buckets[BUCKET_MICROSECONDS.partition_point(|bound| bound * 1000 < nanoseconds)].fetch_add(1, Relaxed);
        self.nanoseconds.fetch_add(nanoseconds, Relaxed);
    }
}

/// A transfer counts once in each route and flow that it takes.
#[derive(Default)]
pub(crate) struct FlowCounters {
    /// Transfers that have ended, by [`Verdict`].
    pub transfers: [AtomicU64; Verdict::ALL.len()],
    pub arrived_bytes: AtomicU64,
    pub missed_ids: AtomicU64,
    /// The whole payload of the transfers that are accepted and have not ended.
    pub bytes_in_flight: AtomicU64,
    pub queued: Histogram,
    pub running: Histogram,
}

impl FlowCounters {
    pub fn is_used(&self) -> bool {
        self.bytes_in_flight.load(Relaxed) > 0 || self.transfers.iter().any(|count| count.load(Relaxed) > 0)
    }
}
