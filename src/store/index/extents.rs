//! The allocator of the disk: sectors of the file of blocks, and for each extent a slot of the index file.
//!
//! Either file may grow while the two stay within the budget. An extent that loses its part is retired, and becomes
//! free only once the erasure of its record is durable. So no record on disk ever names another part's bytes.

use std::ops::Range;

use smallvec::SmallVec;

use super::arena::{Field, Index, NONE, Ref};
use super::bins::Bins;
use super::records::chunk::LINK;
use super::records::extent::{self, AFTER, BEFORE, IS_FREE, SLOT, START};
use super::records::lease::DRAFT;
use super::root::{
    DISK_BINS, DISK_BUDGET, DISK_MASKS, ERASING, FILE_SECTORS, FILE_SLOTS, FIRST_FREE_SLOT, GRAIN, LAST_EXTENT,
    RETIRED, ROOT, SLOT_BITS, SLOT_COUNT, USED_SECTORS,
};
use crate::error::{Result, try_gather};
use crate::store::disk::format::{SECTOR_BYTES, most_sectors, most_slots};

pub(super) const FREE_EXTENTS: Bins =
    Bins { heads: DISK_BINS, masks: DISK_MASKS, size_of: |index, free| index.sectors_of(free) };
const SLOT_BIT: Field = Field::new(0, 1);
pub(super) const SLOT_WORD: Field = Field::new(0, 64);
/// An erasure costs a flush of the disk, so each frees this fraction of what is used.
const EVICTED_FRACTION: u64 = 48;
/// Parts this large take whole pages of the disk (`store_disk`). No grain is larger than a page.
const LARGE_BYTES: u64 = 64 << 10;
const PAGE_SECTORS: u64 = 8;

/// An extent in use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placed {
    pub slot: u64,
    pub sectors: Range<u64>,
}

pub(crate) type Extents = SmallVec<[Placed; 1]>;

/// How a search for room on the disk ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Search {
    Found,
    /// There may be room once the retired extents are erased.
    AwaitsErasure,
    NoRoom,
}

impl Index<'_> {
    /// The extent of a space's slot has none, and no neighbours.
    pub(super) fn sectors_of(&self, extent: Ref) -> u64 {
        match self.get(extent, AFTER) {
            NONE => 0,
            after => self.get(after, START) - self.get(extent, START),
        }
    }

    /// The list that starts with `first`.
    pub fn extents(&self, first: Ref) -> Extents {
        let placed = |extent: Ref| {
            let start = self.get(extent, START);
            Placed { slot: self.get(extent, SLOT), sectors: start..start + self.sectors_of(extent) }
        };
        self.chain(first, LINK).map(placed).collect()
    }

    pub fn sectors_for(&self, bytes: u64) -> u64 {
        let grain = if bytes >= LARGE_BYTES { PAGE_SECTORS } else { self.root(GRAIN) };
        bytes.div_ceil(SECTOR_BYTES).next_multiple_of(grain)
    }

    /// Extends a draft until it has `sectors` and at least `slots` extents. It evicts only keys that were last used
    /// before `used_at`.
    pub fn extend_on_disk(&self, draft: Ref, sectors: u64, slots: usize, used_at: u64) -> Search {
        let held = self.chain(self.get(draft, DRAFT), LINK);
        let mut left = sectors - held.clone().map(|extent| self.sectors_of(extent)).sum::<u64>();
        let (mut count, mut last) = (held.clone().count(), held.last());
        while left > 0 || count < slots {
            let extend = || {
                let Some((slot, free)) = self.free_slot().zip(self.free_sectors(left)) else { return Some(None) };
                let extent = self.take_extent(free, slot)?;
                match last {
                    Some(before) => self.set(before, LINK, extent),
                    None => self.set(draft, DRAFT, extent),
                }
                Some(Some(extent))
            };
            match self.with_room(extend) {
                Some(Some(extent)) => (left, count, last) = (left - self.sectors_of(extent), count + 1, Some(extent)),
                Some(None) => return self.retire_some(left, used_at),
                None => return Search::NoRoom,
            }
        }
        Search::Found
    }

    pub fn has_retired(&self) -> bool {
        self.is(ROOT, RETIRED) || self.is(ROOT, ERASING)
    }

    fn retire_some(&self, needed: u64, used_at: u64) -> Search {
        if self.has_retired() {
            return Search::AwaitsErasure;
        }
        let has_reaped = self.reap();
        let (wanted, mut retired) = (needed.max(self.root(USED_SECTORS) / EVICTED_FRACTION).max(1), 0);
        while retired < wanted {
            let counted = self.root(RETIRED);
            if !(self.sweep() || self.evict_from_disk(used_at)) {
                break;
            }
            let latest = self.chain(self.root(RETIRED), LINK).take_while(|&extent| extent != counted);
            retired += latest.map(|extent| self.sectors_of(extent)).sum::<u64>();
        }
        if has_reaped || self.has_retired() { Search::AwaitsErasure } else { Search::NoRoom }
    }

    fn free_slot(&self) -> Option<u64> {
        let limit = most_slots(self.root(DISK_BUDGET), self.root(FILE_SECTORS)).min(self.root(SLOT_COUNT));
        (self.root(FIRST_FREE_SLOT) / 64..limit.div_ceil(64))
            .map(|word| (word, self.get(self.root(SLOT_BITS), SLOT_WORD.nth(word))))
            .find(|&(_, used)| used != u64::MAX)
            .map(|(word, used)| 64 * word + u64::from(used.trailing_ones()))
            .filter(|&slot| slot < limit)
    }

    /// A free extent, and how many of `wanted` sectors it has.
    fn free_sectors(&self, wanted: u64) -> Option<(Ref, u64)> {
        if wanted == 0 {
            return Some((NONE, 0));
        }
        let (last, grain) = (self.root(LAST_EXTENT), self.root(GRAIN));
        let limit = most_sectors(self.root(DISK_BUDGET), self.root(FILE_SLOTS) + 1).max(self.root(FILE_SECTORS));
        let unused = limit.saturating_sub(self.get(last, START)) / grain * grain;
        match FREE_EXTENTS.fitting(self, wanted).or_else(|| FREE_EXTENTS.largest(self).filter(|_| unused < wanted)) {
            Some(free) => Some((free, self.sectors_of(free).min(wanted))),
            None => (unused > 0).then_some((last, unused.min(wanted))),
        }
    }

    /// Puts the first sectors of a free extent, or with `NONE` none, to use.
    fn take_extent(&self, (free, sectors): (Ref, u64), slot: u64) -> Option<Ref> {
        let taken = if free == NONE { self.new_record(extent::END)? } else { free };
        if free == self.root(LAST_EXTENT) {
            self.split(free, sectors)?;
        } else if free != NONE {
            FREE_EXTENTS.remove(self, free);
            if sectors < self.sectors_of(free) {
                self.list_as_free(self.split(free, sectors)?);
            }
        }
        self.set(taken, IS_FREE, 0);
        self.set(taken, LINK, NONE);
        self.set(taken, SLOT, slot);
        self.set(self.root(SLOT_BITS), SLOT_BIT.nth(slot), 1);
        self.set_root(FIRST_FREE_SLOT, slot + 1);
        self.set_root(FILE_SLOTS, self.root(FILE_SLOTS).max(slot + 1));
        self.add(ROOT, USED_SECTORS, sectors);
        Some(taken)
    }

    /// Ends an extent after `sectors`, and gives a new one that has the rest.
    fn split(&self, extent: Ref, sectors: u64) -> Option<Ref> {
        let (rest, after) = (self.new_record(extent::END)?, self.get(extent, AFTER));
        self.set(rest, START, self.get(extent, START) + sectors);
        self.set(rest, BEFORE, extent);
        self.set(rest, AFTER, after);
        self.set(extent, AFTER, rest);
        if after == NONE {
            self.set_root(LAST_EXTENT, rest);
            self.set_root(FILE_SECTORS, self.root(FILE_SECTORS).max(self.get(rest, START)));
        } else {
            self.set(after, BEFORE, rest);
        }
        Some(rest)
    }

    fn list_as_free(&self, extent: Ref) {
        self.set(extent, IS_FREE, 1);
        FREE_EXTENTS.insert(self, extent);
    }

    /// Gives an extent the sectors of the one after it.
    fn absorb_next(&self, extent: Ref) {
        let next = self.get(extent, AFTER);
        self.set(extent, AFTER, self.get(next, AFTER));
        match self.get(next, AFTER) {
            NONE => self.set_root(LAST_EXTENT, extent),
            after => self.set(after, BEFORE, extent),
        }
        self.free(next);
    }

    pub(super) fn free_extent(&self, mut extent: Ref) {
        let (slot, before, after) = (self.get(extent, SLOT), self.get(extent, BEFORE), self.get(extent, AFTER));
        self.set(self.root(SLOT_BITS), SLOT_BIT.nth(slot), 0);
        self.set_root(FIRST_FREE_SLOT, self.root(FIRST_FREE_SLOT).min(slot));
        if after == NONE {
            return self.free(extent);
        }
        self.subtract(ROOT, USED_SECTORS, self.sectors_of(extent));
        if self.is(after, IS_FREE) {
            FREE_EXTENTS.remove(self, after);
        }
        if self.is(after, IS_FREE) || after == self.root(LAST_EXTENT) {
            self.absorb_next(extent);
        }
        if before != NONE && self.is(before, IS_FREE) {
            FREE_EXTENTS.remove(self, before);
            self.absorb_next(before);
            extent = before;
        }
        if extent == self.root(LAST_EXTENT) {
            self.set(extent, IS_FREE, 0);
        } else {
            self.list_as_free(extent);
        }
    }

    /// The slots that the disk's writer is to erase now.
    pub fn begin_erasure(&self) -> Result<Vec<u64>> {
        self.prepend((ROOT, ERASING), self.take(ROOT, RETIRED), LINK);
        self.commit();
        try_gather(self.chain(self.root(ERASING), LINK).map(|extent| self.get(extent, SLOT)), "slots")
    }

    /// Frees one of their extents once that is durable, and says whether any was left.
    pub fn free_erased(&self) -> bool {
        self.pop((ROOT, ERASING), LINK).inspect(|&extent| self.free_extent(extent)).is_some()
    }

    /// For an index that is being built: an extent that lies after all the others so far.
    pub fn restore_extent(&self, Placed { slot, sectors }: &Placed) -> Option<Ref> {
        let last = self.root(LAST_EXTENT);
        if !sectors.is_empty() && sectors.start > self.get(last, START) {
            self.split(last, sectors.start - self.get(last, START))?;
            self.list_as_free(last);
        }
        let free = if sectors.is_empty() { NONE } else { self.root(LAST_EXTENT) };
        let extent = self.take_extent((free, sectors.end - sectors.start), *slot)?;
        self.set_root(FIRST_FREE_SLOT, 0);
        Some(extent)
    }
}
