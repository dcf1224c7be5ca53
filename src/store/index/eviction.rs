//! Makes room, first from what is of no use to anyone, and then from the lowest keys.

use super::arena::{Index, Ref};
use super::keys::Level;
use super::order::Cursor;
use super::records::entry::{IS_DIRTY, IS_WHOLE, MEMORY_PINS, PINS, USED_AT};
use super::root::{DISK_BUDGET, ROOT, spare_bytes};
use crate::store::stats::Count;

/// Past this share of the heap, the records of keys on disk make way for those of new keys.
pub(crate) const MOST_RECORD_SHARE: f64 = 0.75;

impl Index<'_> {
    /// Runs a transaction that makes records, and while it fails, undoes it and evicts. It commits before and after.
    ///
    /// So `attempt` must not commit, and may use only the records that it finds itself, or that are pinned.
    pub fn with_room<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        self.commit();
        if self.record_bytes() as f64 > MOST_RECORD_SHARE * self.heap_bytes() as f64 && !self.sweep() {
            self.evict_from_disk(u64::MAX);
        }
        loop {
            self.commit();
            if let Some(made) = attempt() {
                self.commit();
                return Some(made);
            }
            self.roll_back();
            if !(self.evict_from_memory(true) || self.evict_from_disk(u64::MAX)) {
                return None;
            }
        }
    }

    /// Frees some memory for a block of `bytes`, and says whether it could.
    pub(super) fn evict_for_block(&self, bytes: u64, may_shed: bool) -> bool {
        // A block in pieces needs a little more.
        let needed = bytes + bytes / 8 + spare_bytes(self.heap_bytes());
        let are_records_in_the_way = || self.record_bytes() + needed > self.heap_bytes() && needed < self.heap_bytes();
        self.evict_from_memory(may_shed) || are_records_in_the_way() && self.evict_from_disk(u64::MAX)
    }

    fn evict_from_memory(&self, may_shed: bool) -> bool {
        if self.sweep() {
            return true;
        }
        let may_go = |key: Ref| {
            let is_free = !self.is(key, PINS) || !self.is(key, MEMORY_PINS) && self.is_all_in(Level::Disk, key);
            is_free && self.is_any_in(Level::Memory, key)
        };
        let Some(key) = self.lowest(Cursor::Memory, may_go) else { return self.reap() };
        let is_on_disk = self.is_all_in(Level::Disk, key);
        let is_shed = !is_on_disk && self.is(ROOT, DISK_BUDGET) && self.is(key, IS_DIRTY);
        if is_shed && !may_shed {
            return false;
        }
        self.count(Count::MemoryEvictions, 1);
        self.count(Count::ShedWrites, is_shed.into());
        if is_on_disk {
            self.detach(Level::Memory, key);
            self.free_garbage();
        } else {
            self.evict(key);
        }
        true
    }

    /// Retires the extents of the lowest key on disk, unless that was used after `used_at`. It says whether it did.
    pub fn evict_from_disk(&self, used_at: u64) -> bool {
        let lowest = self.lowest(Cursor::Disk, |key| !self.is(key, PINS) && self.is_any_in(Level::Disk, key));
        let Some(key) = lowest.filter(|&key| self.get(key, USED_AT) < used_at) else { return false };
        self.count(Count::DiskEvictions, 1);
        if self.is_all_in(Level::Memory, key) {
            self.detach(Level::Disk, key);
        } else {
            self.evict(key);
        }
        true
    }

    fn evict(&self, key: Ref) {
        if self.is(key, IS_WHOLE) {
            self.count(Count::Evictions, 1);
            self.remember(key);
        }
        self.drop_key(key);
    }
}
