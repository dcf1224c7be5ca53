//! What a context counts.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::flows::{Flow, FlowCounters, Verdict};
use crate::error::{Error, Result, error};
use crate::plan::Route;

/// A figure that a context keeps. Each value is also the C ABI's constant for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Counter {
    /// Payload of the copies, fills, verifies and checksums that ended whole, as their destinations hold it.
    Bytes = 1,
    /// Transfers that have ended. One that took several routes counts for each.
    Transfers = 2,
    /// Those of them that failed or were cancelled.
    Failures = 3,
    /// Time from each submit until its end was seen.
    Nanoseconds = 4,
    /// The most host staging that was ever allocated at once. It has no route.
    StagingPeakBytes = 5,
    /// Batches that fell back from the driver's batch call to single copies.
    BatchFallbacks = 6,
    /// Times that direct I/O was refused, and buffered I/O served.
    BufferedIoFallbacks = 7,
    /// Times that io_uring was refused, and threads served.
    ThreadIoFallbacks = 8,
    /// Bytes read or written with direct I/O.
    DirectIoBytes = 9,
    /// Bytes read or written through the page cache.
    BufferedIoBytes = 10,
    /// How often a reading of this counter found that graph replays had skipped ids out of range since the last.
    ReplayIdErrors = 11,
    /// Destination ids that did not arrive because a file lacks their block, or holds it under another tag.
    Misses = 12,
    /// Payload that arrived. Unlike `Bytes`, it counts the ids that did arrive in a copy where others did not.
    ArrivedBytes = 13,
    /// Bytes of values that were packed: under the kernel route if the GPU did it, and else under the CPU's.
    PackedRawBytes = 14,
    /// What those came to. The difference is what packing saved.
    PackedBytes = 15,
}

impl Counter {
    pub(super) const ALL: [Self; 15] = [
        Self::Bytes,
        Self::Transfers,
        Self::Failures,
        Self::Nanoseconds,
        Self::StagingPeakBytes,
        Self::BatchFallbacks,
        Self::BufferedIoFallbacks,
        Self::ThreadIoFallbacks,
        Self::DirectIoBytes,
        Self::BufferedIoBytes,
        Self::ReplayIdErrors,
        Self::Misses,
        Self::ArrivedBytes,
        Self::PackedRawBytes,
        Self::PackedBytes,
    ];
}

impl TryFrom<u32> for Counter {
    type Error = Error;

    fn try_from(value: u32) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|&counter| counter as u32 == value);
        found.ok_or_else(|| error!(InvalidArgument, "counter is {value}, which names no counter"))
    }
}

/// What the copies of one transfer came to, on one route and in one flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tally {
    pub route: Route,
    pub flow: Flow,
    pub verdict: Verdict,
    /// All their payload, that of the copies which arrived whole, and that of the ids which arrived.
    pub bytes: u64,
    pub whole_bytes: u64,
    pub arrived_bytes: u64,
    pub missed_ids: u64,
}

#[derive(Default)]
pub(crate) struct Counters {
    by_route: [[AtomicU64; Route::ALL.len()]; Counter::ALL.len()],
    by_flow: [[FlowCounters; Flow::ALL.len()]; Route::ALL.len()],
}

impl Counters {
    pub fn add(&self, counter: Counter, route: Route, amount: u64) {
        add(&self.by_route[counter as usize - 1][route.index()], amount);
    }

    pub fn read(&self, counter: Counter, route: Option<Route>) -> u64 {
        let wanted = Route::ALL.into_iter().filter(|&each| route.is_none_or(|route| route == each));
        wanted.map(|route| self.by_route[counter as usize - 1][route.index()].load(Relaxed)).fold(0, u64::wrapping_add)
    }

    pub fn of_flow(&self, route: Route, flow: Flow) -> &FlowCounters {
        &self.by_flow[route.index()][flow as usize]
    }

    pub fn copy_accepted(&self, route: Route, flow: Flow, bytes: u64) {
        add(&self.of_flow(route, flow).bytes_in_flight, bytes);
    }

    pub fn transfer_ended(&self, tallies: &[Tally], queued: Duration, running: Duration) {
        for (index, tally) in tallies.iter().enumerate() {
            let (route, counters) = (tally.route, self.of_flow(tally.route, tally.flow));
            add(&counters.transfers[tally.verdict as usize], 1);
            add(&counters.arrived_bytes, tally.arrived_bytes);
            add(&counters.missed_ids, tally.missed_ids);
            counters.bytes_in_flight.fetch_sub(tally.bytes, Relaxed);
            counters.queued.observe(queued);
            counters.running.observe(running);

            self.add(Counter::Bytes, route, tally.whole_bytes);
            self.add(Counter::ArrivedBytes, route, tally.arrived_bytes);
            self.add(Counter::Misses, route, tally.missed_ids);
            let is_first_of_route = tallies[..index].iter().all(|other| other.route != route);
            if is_first_of_route {
                let failed = tallies.iter().any(|other| other.route == route && other.verdict != Verdict::Arrived);
                self.add(Counter::Transfers, route, 1);
                self.add(Counter::Failures, route, failed.into());
                self.add(Counter::Nanoseconds, route, (queued + running).as_nanos() as u64);
            }
        }
    }
}

fn add(counter: &AtomicU64, amount: u64) {
    if amount > 0 {
        counter.fetch_add(amount, Relaxed);
    }
}
