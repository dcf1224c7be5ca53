//! Who waits for whom in one file: writers of one block, and payloads behind records.

use std::collections::BTreeMap;

use super::geometry::Access;
use crate::sync::{Condvar, Mutex};

/// Makes the writers of one block take turns. Side by side, each would overwrite some of the other's chunks and
/// records, and both would succeed in leaving no block at all.
#[derive(Default)]
pub(super) struct Turns {
    state: Mutex<TurnState>,
    turn_ended: Condvar,
}

#[derive(Default)]
struct TurnState {
    /// The writes under way, by their block and the number of their turn.
    writing: BTreeMap<(u64, u64), Access>,
    turns_begun: u64,
}

/// The right to make some writes.
pub(super) struct Turn<'a> {
    turns: &'a Turns,
    writes: &'a [Access],
    number: u64,
}

impl TurnState {
    /// Only writes of different parts under one tag can share a block.
    fn is_in_the_way_of(&self, write: &Access) -> bool {
        let mut others = self.writing.range((write.block, 0)..=(write.block, u64::MAX)).map(|(_, other)| other);
        others
            .any(|other| write.tag.is_none() || other.tag != write.tag || other.region.overlap(&write.region).is_some())
    }
}

impl Turns {
    /// Waits until all of `writes` can go. Whoever waits holds no turn, so this cannot deadlock.
    pub fn take<'a>(&'a self, writes: &'a [Access]) -> Turn<'a> {
        let mut state = self.state.lock();
        self.turn_ended.wait_while(&mut state, |state| writes.iter().any(|write| state.is_in_the_way_of(write)));
        let number = state.turns_begun;
        state.turns_begun += 1;
        state.writing.extend(writes.iter().map(|write| ((write.block, number), write.clone())));
        Turn { turns: self, writes, number }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = self.turns.state.lock();
        for write in self.writes {
            state.writing.remove(&(write.block, self.number));
        }
        self.turns.turn_ended.notify_all();
    }
}

/// On ext4 a buffered write waits for the file's direct I/O to drain (`file_write`). So records are written in short
/// bursts, and new payload I/O stands back for a burst, which then waits only once. No promise depends on this.
#[derive(Default)]
pub(super) struct Bursts {
    counts: Mutex<BurstCounts>,
    burst_ended: Condvar,
}

#[derive(Default)]
struct BurstCounts {
    begun: u64,
    ended: u64,
}

impl Bursts {
    pub fn run<T>(&self, write_records: impl FnOnce() -> T) -> T {
        struct Running<'a>(&'a Bursts);

        impl Drop for Running<'_> {
            fn drop(&mut self) {
                self.0.counts.lock().ended += 1;
                self.0.burst_ended.notify_all();
            }
        }

        self.counts.lock().begun += 1;
        let _running = Running(self);
        write_records()
    }

    /// Waits for as many bursts as are running now, and not for those that follow them.
    pub fn stand_back(&self) {
        let mut counts = self.counts.lock();
        let begun = counts.begun;
        self.burst_ended.wait_while(&mut counts, |counts| counts.ended < begun);
    }
}
