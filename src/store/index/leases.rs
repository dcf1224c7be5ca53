//! What each member has for itself: pins on keys, and drafts, which are the room of parts that are not finished.

use std::collections::HashMap;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::arena::{Index, NONE, Ref};
use super::records::chunk::LINK;
use super::records::entry::{IS_DEAD, MEMORY_PINS, PARTS, PINS, REUSES};
use super::records::lease::{self, COUNT, DRAFT, HAS_DMA, KEYS, KIND, MEMBER, NEWER, ORPHANED_AT};
use super::root::{DEAD_ROOMS, LEASES, ROOT};

pub(crate) const MOST_PINS_IN_A_LEASE: usize = 64;
/// No call tells when the driver has stopped a dead process's copy engines. It does so while the process exits.
const DMA_GRACE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Keys stay in some tier.
    Pins,
    /// They stay in the tiers that they are in, or come into.
    MemoryPins,
    Rooms,
    Extents,
}

impl Index<'_> {
    /// A lease of this process's, with room for so many pins. `has_dma` says whether a GPU will write its rooms.
    pub fn new_lease(&self, kind: Kind, pins: usize, has_dma: bool) -> Option<Ref> {
        self.with_room(|| {
            let lease = self.new_record(lease::END.max(KEYS.nth(pins as u64).first_bit() / 8))?;
            self.set(lease, MEMBER, self.shared.presence.member().into());
            self.set(lease, KIND, kind as u64);
            self.set(lease, HAS_DMA, has_dma.into());
            if let older @ 1.. = self.root(LEASES) {
                self.set(older, NEWER, lease);
            }
            self.prepend((ROOT, LEASES), lease, LINK);
            Some(lease)
        })
    }

    pub(super) fn kind_of(&self, lease: Ref) -> Kind {
        [Kind::Pins, Kind::MemoryPins, Kind::Rooms, Kind::Extents][self.get(lease, KIND) as usize]
    }

    /// The lease must have room for it.
    pub fn pin(&self, lease: Ref, key: Ref) {
        self.set(lease, KEYS.nth(self.get(lease, COUNT)), key);
        self.add(lease, COUNT, 1);
        self.add(key, PINS, 1);
        self.add(key, MEMORY_PINS, (self.kind_of(lease) == Kind::MemoryPins).into());
    }

    /// Gives a lease back, and commits. Its keys are touched from the last to the first, so a prefix's tail is older
    /// than its head.
    pub fn release(&self, lease: Ref) {
        let kind = self.kind_of(lease);
        while let Some(place) = self.get(lease, COUNT).checked_sub(1) {
            self.set(lease, COUNT, place);
            self.unpin(self.get(lease, KEYS.nth(place)), kind);
        }
        while kind == Kind::Extents
            && let Some(extent) = self.pop((lease, DRAFT), LINK)
        {
            self.free_extent(extent);
            self.commit();
        }
        self.prepend((ROOT, DEAD_ROOMS), self.take(lease, DRAFT), LINK);
        let (older, newer) = (self.get(lease, LINK), self.get(lease, NEWER));
        if older != NONE {
            self.set(older, NEWER, newer);
        }
        match newer {
            NONE => self.set_root(LEASES, older),
            _ => self.set(newer, LINK, older),
        }
        self.free(lease);
        self.free_garbage();
    }

    fn unpin(&self, key: Ref, kind: Kind) {
        self.subtract(key, PINS, 1);
        self.subtract(key, MEMORY_PINS, (kind == Kind::MemoryPins).into());
        let is_last = !self.is(key, PINS);
        match self.is(key, IS_DEAD) {
            true if is_last => self.bury(key),
            true => {}
            false if is_last && !self.is(key, PARTS) => self.drop_key(key),
            false => self.touch(key, self.get(key, REUSES)),
        }
        self.commit();
    }

    /// Takes back what dead members had, as far as that is safe, and says whether there was any. It commits.
    pub fn reap(&self) -> bool {
        let presence = &self.shared.presence;
        let (mut alive, mut has_reaped) = (HashMap::from([(presence.member(), true)]), false);
        let mut next = self.root(LEASES);
        while next != NONE {
            let (lease, member) = (next, self.get(next, MEMBER) as u32);
            next = self.get(lease, LINK);
            if *alive.entry(member).or_insert_with(|| presence.is_alive(member)) {
                continue;
            }
            let is_safe = match self.kind_of(lease) {
                Kind::Rooms if self.is(lease, HAS_DMA) => self.orphaned_for(lease) >= DMA_GRACE,
                Kind::Extents => !presence.may_still_write(member),
                _ => true,
            };
            if is_safe {
                self.release(lease);
                has_reaped = true;
            }
            self.commit();
        }
        self.commit();
        has_reaped
    }

    fn orphaned_for(&self, lease: Ref) -> Duration {
        let now = clock_gettime(ClockId::Monotonic);
        let now = 1 + now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000;
        if !self.is(lease, ORPHANED_AT) {
            self.set(lease, ORPHANED_AT, now);
        }
        Duration::from_millis(now.saturating_sub(self.get(lease, ORPHANED_AT)))
    }
}
