//! How many threads a load takes, and in what portions they work. Pure.

use super::select::Selection;
use crate::steps::engine::Engine;

/// A thread reads into one while the GPU empties the other.
pub(super) const SLOTS: usize = 2;
/// With slots of 1 MiB the threads queue for the driver's lock, and larger ones fall out of the cache (`load_tmpfs`).
const SLOT_BYTES: u64 = 2 << 20;
/// A small budget or a small upload is cut finer, down to this, so that every thread has a share.
const LEAST_SLOT_BYTES: u64 = 64 << 10;
/// A pass ends with a wait for the GPU, which this many pieces hide (`load_tmpfs`).
const MOST_PIECES_PER_PASS: u64 = 8;
pub(super) const MOST_THREADS: usize = 64;
/// Enough to use up the memory's bandwidth, and on 16 cores it leaves one for the driver's thread (`load_tmpfs`).
const MOST_GPU_THREADS: usize = 15;

#[derive(Clone, Copy, Debug)]
pub(super) struct Pace {
    pub threads: usize,
    /// How many of them the load has work for.
    pub busy_threads: usize,
    pub slot_bytes: u64,
    pub pieces_per_pass: u64,
    pub to_gpu: bool,
}

/// What a load may use.
pub(super) struct Allowance {
    /// Of staging, within the context's own limit. One thread's least slots are taken regardless.
    pub staging_bytes: u64,
    /// Of the tensors that are being read at a time.
    pub ahead_bytes: u64,
}

impl Allowance {
    pub const UNLIMITED: Self = Self { staging_bytes: u64::MAX, ahead_bytes: u64::MAX };
}

impl Pace {
    pub fn new(engine: &Engine, selections: &[Selection], to_gpu: bool, allowance: &Allowance) -> Self {
        let staging = allowance.staging_bytes.min(engine.staging.budget());
        let most_threads = engine.threads.min(if to_gpu { MOST_GPU_THREADS } else { MOST_THREADS });
        let threads = (staging / SLOTS as u64 / LEAST_SLOT_BYTES).clamp(1, most_threads as u64);
        let total = selections.iter().fold(0, |sum: u64, selection| sum.saturating_add(selection.bytes));
        let ahead = total.min(allowance.ahead_bytes);
        // A cast makes more driver calls a piece, so it takes fewer pieces.
        let casts = to_gpu && selections.iter().any(|selection| selection.conversion.is_some());
        let most = if casts { 2 * SLOT_BYTES } else { SLOT_BYTES };
        let share = (ahead.min(staging) / threads / SLOTS as u64).clamp(LEAST_SLOT_BYTES, most);
        let slot_bytes = 1 << share.ilog2();
        let pieces_per_pass = (ahead / slot_bytes / (4 * threads)).clamp(1, MOST_PIECES_PER_PASS);
        let busy_threads = ahead.div_ceil(slot_bytes).min(threads) as usize;
        Self { threads: threads as usize, busy_threads, slot_bytes, pieces_per_pass, to_gpu }
    }

    /// The most staging that its threads hold together.
    pub fn staging_bytes(&self) -> u64 {
        (self.threads * SLOTS) as u64 * self.slot_bytes
    }
}
