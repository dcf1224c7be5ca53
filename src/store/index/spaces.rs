//! The records of spaces. One exists for as long as it has keys.

use super::arena::{Index, NONE, Ref};
use super::feed::EventKind;
use super::records::chunk::LINK;
use super::records::entry::{IS_DEAD, NEWER, OLDER, SPACE, TEXT};
use super::records::space::{self, ENTRIES, ID, SLOTS};
use super::root::{BUCKETS, CLEARED_ENTRIES, RETIRED, ROOT, SPACES, SWEPT_BUCKET};
use crate::store::space::{DESCRIPTION_BYTES, Description, Digest};

/// One step of a sweep searches no more, lest a few cleared keys among millions keep the lock for seconds.
pub(super) const MOST_SWEPT_BUCKETS: u64 = 2048;

impl Index<'_> {
    pub fn space(&self, digest: &Digest) -> Option<Ref> {
        self.find(NONE, digest)
    }

    /// The newest first.
    pub fn spaces(&self) -> impl Iterator<Item = Ref> {
        self.chain(self.root(SPACES), OLDER)
    }

    /// The parts that are only in memory.
    pub fn unwritten_bytes(&self) -> u64 {
        self.spaces().map(|record| self.get(record, space::PART_BYTES) - self.get(record, space::DISK_BYTES)).sum()
    }

    pub fn description_of(&self, space: Ref) -> Description<&[u8]> {
        Description(self.text(space, TEXT, DESCRIPTION_BYTES as u64))
    }

    /// It must get its first key in the same transaction.
    pub fn new_space(&self, description: &Description, id: u64) -> Option<Ref> {
        let (space, older) = (self.new_entry(NONE, &description.digest(), space::END)?, self.root(SPACES));
        self.set_text(space, TEXT, &description.0);
        self.set(space, ID, id);
        self.set(space, OLDER, older);
        if older != NONE {
            self.set(older, NEWER, space);
        }
        self.set_root(SPACES, space);
        Some(space)
    }

    /// Puts all of a space's keys out of reach at once. [`Self::sweep`] frees them later.
    pub fn clear_space(&self, space: Ref) {
        self.announce(EventKind::Cleared, space);
        self.add(ROOT, CLEARED_ENTRIES, self.get(space, ENTRIES));
        self.set_root(SWEPT_BUCKET, 0);
        self.withdraw(space);
        self.commit();
    }

    fn withdraw(&self, space: Ref) {
        let (older, newer) = (self.get(space, OLDER), self.get(space, NEWER));
        if older != NONE {
            self.set(older, NEWER, newer);
        }
        match newer {
            NONE => self.set_root(SPACES, older),
            _ => self.set(newer, OLDER, older),
        }
        self.remove_entry(space);
        self.set(space, IS_DEAD, 1);
        self.prepend((ROOT, RETIRED), self.take(space, SLOTS), LINK);
    }

    /// For a key whose record is about to be freed. The space goes with its last.
    pub(super) fn leave_space(&self, space: Ref) {
        self.subtract(space, ENTRIES, 1);
        if self.is(space, IS_DEAD) {
            self.subtract(ROOT, CLEARED_ENTRIES, 1);
        } else if !self.is(space, ENTRIES) {
            self.withdraw(space);
        }
        if !self.is(space, ENTRIES) {
            self.free(space);
        }
    }

    /// Whether [`Self::sweep`] has buckets left to search.
    pub fn has_unswept(&self) -> bool {
        self.is(ROOT, CLEARED_ENTRIES) && self.root(SWEPT_BUCKET) < self.root(BUCKETS)
    }

    /// Drops a key of a cleared space if the next few buckets have one, and says whether it did. It may commit.
    ///
    /// Until then such a key stays in the order, so it can be evicted like any other.
    pub fn sweep(&self) -> bool {
        if !self.has_unswept() {
            return false;
        }
        let is_cleared = |&entry: &Ref| self.is(entry, SPACE) && self.is(self.get(entry, SPACE), IS_DEAD);
        let first = self.root(SWEPT_BUCKET);
        let end = self.root(BUCKETS).min(first + MOST_SWEPT_BUCKETS);
        let found = (first..end).find_map(|bucket| Some((bucket, self.entries_in(bucket).find(is_cleared)?)));
        let Some((bucket, key)) = found else {
            self.set_root(SWEPT_BUCKET, end);
            return false;
        };
        self.set_root(SWEPT_BUCKET, bucket);
        self.drop_key(key);
        true
    }
}
