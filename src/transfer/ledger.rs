//! What a transfer's copies come to, for the counters.

use std::ops::Range;

use smallvec::SmallVec;

use super::outcome::Outcome;
use crate::metrics::counters::Tally;
use crate::metrics::flows::{Flow, Verdict};
use crate::plan::Route;

/// A copy, or a stretch of one between ids that are padding.
pub(crate) struct Entry {
    pub copy: usize,
    pub route: Route,
    pub flow: Flow,
    pub bytes: u64,
    /// How the bytes are shared among the positions, where that is by their tokens.
    pub shares: Option<Shares>,
}

/// The tokens that are written along the destination's ids, and how many belong to each id.
pub(crate) struct Shares {
    pub tokens: Range<u64>,
    pub per_id: u64,
}

impl Entry {
    /// The bytes that arrived, and the ids that were misses.
    fn count_by_id(&self, outcome: &Outcome) -> (u64, u64) {
        let Some(Shares { tokens, per_id }) = &self.shares else { return (0, 0) };
        let (mut arrived_tokens, mut misses) = (0, 0);
        for position in tokens.start / per_id..tokens.end.div_ceil(*per_id) {
            if outcome.has_arrived(self.copy, position as usize) {
                arrived_tokens += tokens.end.min((position + 1) * per_id) - tokens.start.max(position * per_id);
            }
            misses += u64::from(outcome.is_miss(self.copy, position as usize));
        }
        (self.bytes / (tokens.end - tokens.start) * arrived_tokens, misses)
    }
}

/// One tally for each route and flow among `entries`.
pub(crate) fn tally(entries: &[Entry], outcome: &Outcome) -> SmallVec<[Tally; 1]> {
    let mut tallies = SmallVec::<[Tally; 1]>::new();
    for entry in entries {
        let (route, flow, verdict) = (entry.route, entry.flow, outcome.verdict(entry.copy));
        let place = tallies.iter().position(|tally| (tally.route, tally.flow) == (route, flow)).unwrap_or_else(|| {
            tallies.push(Tally { route, flow, verdict, bytes: 0, whole_bytes: 0, arrived_bytes: 0, missed_ids: 0 });
            tallies.len() - 1
        });
        let is_whole = verdict == Verdict::Arrived;
        let (arrived_bytes, missed_ids) = if is_whole { (entry.bytes, 0) } else { entry.count_by_id(outcome) };
        let tally = &mut tallies[place];
        tally.verdict = tally.verdict.max(verdict);
        tally.bytes += entry.bytes;
        tally.whole_bytes += if is_whole { entry.bytes } else { 0 };
        tally.arrived_bytes += arrived_bytes;
        tally.missed_ids += missed_ids;
    }
    tallies
}
