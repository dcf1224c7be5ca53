//! What a context counts.

use std::sync::atomic::{AtomicU64, Ordering};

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
}

impl Counter {
    const ALL: [Self; 13] = [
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
    ];
}

impl TryFrom<u32> for Counter {
    type Error = Error;

    fn try_from(value: u32) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|&counter| counter as u32 == value);
        found.ok_or_else(|| error!(InvalidArgument, "counter is {value}, which names no counter"))
    }
}

#[derive(Default)]
pub(crate) struct Counters([[AtomicU64; Route::ALL.len()]; Counter::ALL.len()]);

impl Counters {
    pub fn add(&self, counter: Counter, route: Route, amount: u64) {
        self.0[counter as usize - 1][route.index()].fetch_add(amount, Ordering::Relaxed);
    }

    pub(super) fn read(&self, counter: Counter, route: Option<Route>) -> u64 {
        let wanted = Route::ALL.into_iter().filter(|&each| route.is_none_or(|route| route == each));
        wanted
            .map(|route| self.0[counter as usize - 1][route.index()].load(Ordering::Relaxed))
            .fold(0, u64::wrapping_add)
    }
}
