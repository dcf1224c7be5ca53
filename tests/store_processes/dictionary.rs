//! What a store may answer, given the calls so far. Calls overlap, so each has a time at which it began and one at
//! which it ended, and either order of two that overlap is allowed.

use std::collections::HashMap;

use crate::values::Shard;

pub type Time = u64;
const NOT_YET: Time = Time::MAX;

#[derive(Clone, Copy, Debug)]
struct Span {
    began: Time,
    ended: Time,
    has_succeeded: bool,
}

#[derive(Debug, Default)]
struct History {
    /// Each with its version.
    puts: Vec<(Span, Shard, u32)>,
    removals: Vec<Span>,
}

#[derive(Default)]
pub struct Dictionary {
    now: Time,
    /// By space and key.
    keys: HashMap<(usize, u32), History>,
}

impl Dictionary {
    pub fn tick(&mut self) -> Time {
        self.now += 1;
        self.now
    }

    fn history(&mut self, space: usize, key: u32) -> &mut History {
        self.keys.entry((space, key)).or_default()
    }

    pub fn begin_put(&mut self, began: Time, shard: Shard, key: u32, version: u32) {
        let span = Span { began, ended: NOT_YET, has_succeeded: false };
        self.history(shard.space, key).puts.push((span, shard, version));
    }

    pub fn begin_removal(&mut self, began: Time, space: usize, key: u32) {
        self.history(space, key).removals.push(Span { began, ended: NOT_YET, has_succeeded: false });
    }

    /// Ends a key's put or removal. One that failed or was killed may have had its effect all the same.
    pub fn end(&mut self, began: Time, space: usize, key: u32, has_succeeded: bool) {
        let (ended, History { puts, removals }) = (self.tick(), self.history(space, key));
        let mut spans = puts.iter_mut().map(|put| &mut put.0).chain(removals);
        *spans.find(|span| span.began == began).unwrap() = Span { began, ended, has_succeeded };
    }

    /// The versions that a call that began at `asked` may find in a cell.
    fn versions(&mut self, asked: Time, space: usize, key: u32, cell: [u64; 2]) -> Vec<u32> {
        let History { puts, removals } = self.history(space, key);
        let done = removals.iter().filter(|removal| removal.has_succeeded && removal.ended < asked);
        let removed = done.map(|removal| removal.began).max().unwrap_or(0);
        let later = puts.iter().filter(|(span, shard, _)| span.ended > removed && shard.cells().any(|own| own == cell));
        later.map(|put| put.2).collect()
    }

    /// Checks a key that was found. A get also gives the versions of its shard's cells.
    pub fn check_hit(&mut self, asked: Time, shard: Shard, key: u32, found: &[u32]) {
        let space = shard.space;
        let is_whole = Shard::whole(space).cells().all(|cell| !self.versions(asked, space, key, cell).is_empty());
        let is_right = shard.cells().zip(found).all(|(cell, own)| self.versions(asked, space, key, cell).contains(own));
        let history = self.history(space, key);
        assert!(is_whole && is_right, "at {asked}, key {key} of {shard:?} had versions {found:?}, after {history:?}");
    }

    /// Checks a key that was missed, though it was held from `held` on.
    pub fn check_held_miss(&mut self, held: Time, space: usize, key: u32) {
        let history = self.history(space, key);
        let is_removed = history.removals.iter().any(|removal| removal.ended > held);
        assert!(is_removed, "key {key} of space {space} was held at {held}, but is gone, after {history:?}");
    }

    /// Checks a key that was missed by a store that never had to evict.
    pub fn check_roomy_miss(&mut self, asked: Time, space: usize, key: u32) {
        let history = self.history(space, key);
        let removed = history.removals.iter().map(|removal| removal.ended).max().unwrap_or(0);
        let sure =
            history.puts.iter().filter(|(put, ..)| put.has_succeeded && put.began > removed && put.ended < asked);
        let cells: Vec<_> = sure.flat_map(|(_, shard, _)| shard.cells()).collect();
        let is_whole = Shard::whole(space).cells().all(|cell| cells.contains(&cell));
        assert!(!is_whole, "at {asked}, key {key} of space {space} was missing, after {history:?}");
    }
}
