//! Ranks keys for eviction: by their last use, plus a bonus for each reuse.
//!
//! The keys with one count of reuses are a list, from the oldest to the newest, so the lowest rank is at the old end of
//! one of a few lists. All tiers share the lists, and each has a cursor in them, before which it has nothing to evict.

use super::arena::{Field, Index, NONE, Ref};
use super::records::entry::{IS_DIRTY, NEWER, OLDER, REUSES, USED_AT};
use super::root::{CLOCK, CURSOR, DISK_BUDGET, GHOST_COUNT, GHOSTS, MISSED_SHARE, NEWEST, ROOT};

/// More classes gain nothing (`store_hits`).
pub(super) const CLASSES: u64 = 5;
pub(crate) const MOST_REUSES: u64 = CLASSES - 1;
pub(super) const CURSORS: u64 = 5;

/// A reuse earns this much of a tier's size for each reuse that the tier misses against one that it serves. So a tier
/// that is too small favours proven prefixes, and an ample one is close to LRU (`store_hits`).
const BONUS_BY_ODDS: f64 = 1.25;
const LEAST_BONUS: f64 = 0.5;
const MOST_BONUS: f64 = 3.0;
/// About how many reuses those odds are taken from.
const RECENT_REUSES: u64 = 2048;
const WHOLE_SHARE: u64 = 1 << 30;
/// No bonus counts against a key that was used within this fraction of a tier's turnover.
const NEWEST_FRACTION: u64 = 8;

/// An evicted key, as 13 bits of its hash and one more than its reuses.
const GHOST: Field = Field::new(0, 16);
const GHOST_REUSE_BITS: u64 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cursor {
    Memory,
    Disk,
    /// Where the next pass of the disk's writer begins.
    Written,
    /// How far its present pass has come. Nothing rewinds this, or a put could restart the pass for each of its parts.
    Pass,
    Oldest,
}

impl Cursor {
    const ALL: [Self; CURSORS as usize] = [Self::Memory, Self::Disk, Self::Written, Self::Pass, Self::Oldest];

    fn field(self, class: u64) -> Field {
        CURSOR.nth(self as u64 * CLASSES + class)
    }
}

/// The lowest is evicted first.
pub(crate) fn rank(used_at: u64, reuses: u64, now: u64, tier_bytes: u64, bonus: f64) -> (bool, u64) {
    let is_newest = now.saturating_sub(used_at) < tier_bytes / NEWEST_FRACTION;
    let earned = if is_newest { 0 } else { (reuses as f64 * bonus * tier_bytes as f64) as u64 };
    (is_newest, used_at.saturating_add(earned))
}

impl Index<'_> {
    /// Moves the clock on, and gives its new time.
    pub fn tick(&self, amount: u64) -> u64 {
        self.add(ROOT, CLOCK, amount);
        self.root(CLOCK)
    }

    /// Lists a key as the newest of its class.
    pub(super) fn enlist(&self, key: Ref, reuses: u64) {
        let newest = self.root(NEWEST.nth(reuses));
        self.set(key, REUSES, reuses);
        self.set(key, USED_AT, self.tick(1));
        self.set(key, IS_DIRTY, self.is(ROOT, DISK_BUDGET).into());
        self.set(key, OLDER, newest);
        self.set(key, NEWER, NONE);
        if newest != NONE {
            self.set(newest, NEWER, key);
        }
        self.set_root(NEWEST.nth(reuses), key);
        for cursor in Cursor::ALL.map(|cursor| cursor.field(reuses)) {
            if self.root(cursor) == NONE {
                self.set_root(cursor, key);
            }
        }
    }

    pub(super) fn delist(&self, key: Ref) {
        let (class, older, newer) = (self.get(key, REUSES), self.get(key, OLDER), self.get(key, NEWER));
        for cursor in Cursor::ALL.map(|cursor| cursor.field(class)) {
            if self.root(cursor) == key {
                self.set_root(cursor, newer);
            }
        }
        if older != NONE {
            self.set(older, NEWER, newer);
        }
        match newer {
            NONE => self.set_root(NEWEST.nth(class), older),
            _ => self.set(newer, OLDER, older),
        }
    }

    /// Makes a key the newest, with this many reuses.
    pub fn touch(&self, key: Ref, reuses: u64) {
        self.delist(key);
        self.enlist(key, reuses);
    }

    /// Brings a cursor back to a key that it may have passed.
    pub fn rewind(&self, cursor: Cursor, key: Ref) {
        let field = cursor.field(self.get(key, REUSES));
        if self.root(field) == NONE || self.get(key, USED_AT) < self.get(self.root(field), USED_AT) {
            self.set_root(field, key);
        }
    }

    /// Has the writer's next pass begin before all keys, or after them.
    pub fn reset_written(&self, to_oldest: bool) {
        for class in 0..CLASSES {
            let key = if to_oldest { self.root(Cursor::Oldest.field(class)) } else { NONE };
            self.set_root(Cursor::Written.field(class), key);
        }
    }

    /// Has the disk's writer look at a key again, without making it newer.
    pub fn mark_dirty(&self, key: Ref) {
        if self.is(ROOT, DISK_BUDGET) {
            self.set(key, IS_DIRTY, 1);
            self.rewind(Cursor::Written, key);
        }
    }

    pub fn has_unwritten(&self) -> bool {
        (0..CLASSES).any(|class| self.is(ROOT, Cursor::Written.field(class)))
    }

    /// The writer takes on all that is unwritten now. If it does not finish, a rescan must follow.
    pub fn begin_pass(&self) {
        for class in 0..CLASSES {
            self.set_root(Cursor::Pass.field(class), self.take(ROOT, Cursor::Written.field(class)));
        }
    }

    /// The next key of the pass, which also gets those that are used before it ends.
    pub fn next_unwritten(&self) -> Option<Ref> {
        (0..CLASSES).find_map(|class| self.pop((ROOT, Cursor::Pass.field(class)), NEWER))
    }

    /// The lowest key of a tier for which `may_go` holds. The cursor passes the others for good, so whatever changes
    /// that answer must touch the key or rewind to it.
    pub(super) fn lowest(&self, tier: Cursor, may_go: impl Fn(Ref) -> bool) -> Option<Ref> {
        let tier_bytes = if tier == Cursor::Memory { self.heap_bytes() } else { self.root(DISK_BUDGET) };
        let missed = self.root(MISSED_SHARE.nth(tier as u64));
        let bonus = (BONUS_BY_ODDS * missed as f64 / (WHOLE_SHARE + 1 - missed) as f64).clamp(LEAST_BONUS, MOST_BONUS);
        let oldest_of_each = (0..CLASSES).filter_map(|class| {
            let oldest = self.chain(self.root(tier.field(class)), NEWER).find(|&key| may_go(key));
            self.set_root(tier.field(class), oldest.unwrap_or(NONE));
            oldest
        });
        let now = self.root(CLOCK);
        oldest_of_each.min_by_key(|&key| rank(self.get(key, USED_AT), self.get(key, REUSES), now, tier_bytes, bonus))
    }

    /// Notes whether the memory tier, and any tier, still had a key that was used again.
    pub fn note_reuse(&self, was_in_memory: bool, was_there: bool) {
        for (tier, was_served) in [(Cursor::Memory, was_in_memory), (Cursor::Disk, was_there)] {
            let (field, latest) = (MISSED_SHARE.nth(tier as u64), if was_served { 0 } else { WHOLE_SHARE });
            self.set_root(field, (self.root(field) * (RECENT_REUSES - 1) + latest) / RECENT_REUSES);
        }
    }

    /// Where a key would be remembered, and the bits that tell it from the others of that place.
    fn ghost_of(&self, key: Ref) -> (Field, u64) {
        let hash = self.hash_of(key);
        (GHOST.nth(hash % self.root(GHOST_COUNT)), hash >> (48 + GHOST_REUSE_BITS) << GHOST_REUSE_BITS)
    }

    pub(super) fn remember(&self, key: Ref) {
        let (place, mark) = self.ghost_of(key);
        self.set(self.root(GHOSTS), place, mark + self.get(key, REUSES) + 1);
    }

    /// The reuses that a key had when it was evicted, if that is still known.
    pub fn recall(&self, key: Ref) -> Option<u64> {
        let (place, mark) = self.ghost_of(key);
        self.get(self.root(GHOSTS), place).checked_sub(mark + 1).filter(|&reuses| reuses < CLASSES)
    }
}
