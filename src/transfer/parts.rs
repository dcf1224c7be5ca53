//! What a transfer is made of, gathered before it starts.
//!
//! A copy is one or more parts, each a piece of work that belongs to one or more stages. A part starts once all its
//! stages are let go, and a stage ends once all its parts have.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::ledger::Entry;
use super::outcome::Outcome;
use crate::error::{Result, require, try_grow, try_push};
use crate::limits::MAX_COPIES;

/// What the machine asks of a part's work.
pub(crate) trait Work {
    fn pieces(&self) -> usize;

    /// The destination positions that these pieces write any part of, in the part's `job`th copy.
    fn positions(&self, job: usize, pieces: Range<usize>) -> Range<usize>;

    /// For work that any thread can queue on a stream, the bytes that it sends across the link.
    fn link_bytes(&self) -> Option<u64>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Plain,
    /// Layers of a load that a model is waiting for. They are queued in order, without waiting for each other.
    InOrder,
    /// Held layers that travel together. It is followed by one spare for each of its stages.
    Group,
    /// One layer of a group. It runs only if the group is split, because somebody waits for a stage before the rest
    /// of the group is let go.
    Spare,
    /// A group that was split.
    Replaced,
}

pub(super) struct Part {
    pub copies: SmallVec<[u32; 2]>,
    /// Rising. They are numbers until the machine is made, and then places in its list.
    pub stages: SmallVec<[u32; 2]>,
    pub role: Role,
    pub link_bytes: Option<u64>,
    pub unclaimed: Range<usize>,
    /// Pieces that are neither on a stream nor done.
    pub unqueued: usize,
    pub unfinished: usize,
    /// Its stages that are held, and one more until the transfer starts.
    pub holds: u32,
    /// The caller's events that it must follow, and that are not yet seen done.
    pub closed_gates: u32,
    /// Whether it goes to the workers once its gates are open.
    pub awaits_gates: bool,
    /// Whether it is to be queued as soon as it is let go.
    pub is_hurried: bool,
    pub may_have_failed: bool,
}

impl Part {
    pub fn new(work: &impl Work, role: Role, copies: SmallVec<[u32; 2]>, stages: SmallVec<[u32; 2]>) -> Self {
        let pieces = work.pieces();
        Self {
            copies,
            stages,
            role,
            link_bytes: work.link_bytes(),
            unclaimed: 0..pieces,
            unqueued: pieces,
            unfinished: pieces,
            holds: 1,
            closed_gates: 0,
            awaits_gates: false,
            is_hurried: false,
            // A part without pieces may stand for ids that were out of range.
            may_have_failed: pieces == 0,
        }
    }

    pub fn is_live(&self) -> bool {
        !matches!(self.role, Role::Spare | Role::Replaced)
    }
}

pub(crate) struct Parts<W> {
    pub(super) parts: SmallVec<[Part; 1]>,
    /// One for each part.
    pub(super) work: SmallVec<[W; 1]>,
    /// With repeats.
    pub(super) stage_numbers: SmallVec<[u32; 2]>,
    pub(super) entries: SmallVec<[Entry; 1]>,
    /// The stage number and the number of each copy that shares a part with others.
    pub(super) sharers: Vec<(u32, u32)>,
    pub outcome: Outcome,
    /// Pairs of a stage and a part that is not a spare.
    live_links: u64,
}

impl<W: Work> Parts<W> {
    pub fn new() -> Self {
        let (parts, work, stage_numbers, entries) = (smallvec![], smallvec![], smallvec![], smallvec![]);
        Self { parts, work, stage_numbers, entries, sharers: Vec::new(), outcome: Outcome::default(), live_links: 0 }
    }

    /// Adds a copy that has these stages and this many destination ids, and gives its number.
    pub fn add_copy(&mut self, stages: impl ExactSizeIterator<Item = u32>, positions: usize) -> Result<usize> {
        let count = self.stage_numbers.len() + stages.len();
        require!(
            count as u64 <= MAX_COPIES,
            "there are {count} copies, counting each layer of those that go by layer, but the limit is {MAX_COPIES}"
        );
        try_grow(&mut self.stage_numbers, stages.len(), "stages")?;
        self.stage_numbers.extend(stages);
        self.outcome.add_copy(positions)
    }

    pub fn add_entry(&mut self, entry: Entry) -> Result<()> {
        try_grow(&mut self.entries, 1, "copies")?;
        self.entries.push(entry);
        Ok(())
    }

    /// `copies` has the number of each of the work's jobs. If there are several, `stages` has the stage of each.
    pub fn add_part(
        &mut self,
        work: W,
        role: Role,
        copies: impl ExactSizeIterator<Item = u32>,
        stages: impl ExactSizeIterator<Item = u32>,
    ) -> Result<()> {
        self.live_links += if role == Role::Spare { 0 } else { stages.len() as u64 };
        require!(
            self.live_links <= MAX_COPIES,
            "padding and bad ids cut the copies into more than the limit of {MAX_COPIES}; pass fewer gaps, or use \
             pinned or device memory on both sides"
        );
        let mut part = Part::new(&work, role, smallvec![], smallvec![]);
        try_grow(&mut part.copies, copies.len(), "copies")?;
        try_grow(&mut part.stages, stages.len(), "stages")?;
        part.copies.extend(copies);
        part.stages.extend(stages);
        for (&stage, &copy) in part.stages.iter().zip(&part.copies).filter(|_| part.copies.len() > 1) {
            try_push(&mut self.sharers, (stage, copy), "copies")?;
        }
        part.stages.sort_unstable();
        part.stages.dedup();
        try_grow(&mut self.parts, 1, "copies")?;
        try_grow(&mut self.work, 1, "copies")?;
        self.parts.push(part);
        self.work.push(work);
        Ok(())
    }

    pub fn work(&self) -> &[W] {
        &self.work
    }
}
