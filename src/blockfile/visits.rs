//! A job's tokens as runs inside file blocks, and those as pieces for the workers. Pure.

use std::ops::Range;

use super::geometry::{PAGE, Region, TOKEN};
use crate::error::{Error, Result, try_gather, try_push};
use crate::layout::Axis;
use crate::steps::job::{Job, Operand};

/// The axes of a [`Region`].
pub(super) const AXES: [Axis; 4] = [Axis::Layer, Axis::Kv, Axis::Token, Axis::Head];
/// Keeps a piece's lists short where blocks are tiny.
const MOST_VISITS: u64 = 1024;

/// Tokens that lie in order in one block.
#[derive(Clone)]
pub(super) struct Visit {
    pub block: u64,
    pub tag: Option<u64>,
    /// The first one's place in the block.
    pub first: u64,
    /// Their places in the job.
    pub tokens: Range<u64>,
}

impl Visit {
    /// The rows of the block that `side` takes in this visit.
    pub fn region(&self, side: &Operand) -> Region {
        let mut region = Region(AXES.map(|axis| side.selection.window.range(axis)));
        region.0[TOKEN] = self.first..self.first + (self.tokens.end - self.tokens.start);
        region
    }
}

/// Tokens that did not arrive, counted along the source's sequence, which every part of a job shares.
pub(super) type Failures = Vec<(Range<u64>, Error)>;

/// Tokens in the job's own coordinates, as [`Failures`] counts them.
pub(super) fn source_tokens(job: &Job, tokens: &Range<u64>) -> Range<u64> {
    let first = job.src.selection.window.start(Axis::Token);
    first + tokens.start..first + tokens.end
}

pub(super) fn meet(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

/// In the order of the job's tokens.
pub(super) fn in_order(side: &Operand) -> impl Iterator<Item = Visit> {
    let (selection, per_block) = (&side.selection, side.layout().extent(Axis::Token));
    let tokens = selection.window.range(Axis::Token);
    let tag_at = move |token| side.tags.as_ref().map(|tags| tags[(token / selection.tokens_per_id()) as usize]);
    let mut next = tokens.start;
    std::iter::from_fn(move || {
        let start = Some(next).filter(|&start| start < tokens.end)?;
        let ((block, first), tag) = (selection.locate(start), tag_at(start));
        next = tokens.end.min(start + per_block - first);
        if selection.slots {
            let strays =
                |&token: &u64| selection.locate(token) != (block, first + token - start) || tag_at(token) != tag;
            next = (start..next).find(strays).unwrap_or(next);
        }
        Some(Visit { block, tag, first, tokens: start - tokens.start..next - tokens.start })
    })
}

/// If a list of slots has visits that share chunks, this brings them together, so that each chunk is read once.
pub(super) fn gathered(side: &Operand) -> Result<Vec<Visit>> {
    let mut visits = try_gather(in_order(side), "runs of tokens")?;
    let is_whole = |visit: &Visit| visit.tokens.end - visit.tokens.start == side.layout().extent(Axis::Token);
    if side.selection.slots && !visits.iter().all(is_whole) {
        visits.sort_unstable_by_key(|visit| (visit.block, visit.tag, visit.first));
    }
    Ok(visits)
}

/// The least range of the job's tokens that holds all of `visits`.
pub(super) fn hull(visits: &[Visit]) -> Range<u64> {
    let ranges = visits.iter().map(|visit| visit.tokens.clone());
    ranges.reduce(|hull, next| hull.start.min(next.start)..hull.end.max(next.end)).unwrap_or_default()
}

/// Where each piece of about `piece_bytes` starts among `visits`, and then where the last ends. Only slots that repeat
/// can make a cut fall inside a block.
pub(super) fn cuts(visits: &[Visit], token_bytes: u64, per_block: u64, piece_bytes: u64) -> Result<Vec<usize>> {
    let least = piece_bytes.div_ceil(MOST_VISITS).max(PAGE);
    let (mut cuts, mut start, mut filled) = (vec![0], 0, 0);
    for (place, visit) in visits.iter().enumerate() {
        let is_too_long = (place - start) as u64 >= MOST_VISITS + per_block;
        if filled >= piece_bytes && (visit.block != visits[place - 1].block || is_too_long) {
            try_push(&mut cuts, place, "pieces")?;
            (start, filled) = (place, 0);
        }
        filled += (token_bytes * (visit.tokens.end - visit.tokens.start)).max(least);
    }
    try_push(&mut cuts, visits.len(), "pieces")?;
    Ok(cuts)
}
