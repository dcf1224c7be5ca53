//! The records of keys and of their parts.

use smallvec::SmallVec;

use super::arena::{Field, Index, NONE, Ref};
use super::feed::EventKind;
use super::records::chunk::LINK;
use super::records::entry::{self, IS_DEAD, IS_WHOLE, PARTS, PINS, SPACE};
use super::records::part::{self, EXTENTS, IS_PACKED, PRIMARY_BYTES, ROOMS, SHARE, SUM, TAIL_BYTES};
use super::records::space::{DISK_BYTES, ENTRIES, MEMORY_BYTES, PART_BYTES, WHOLE_BYTES, WHOLE_KEYS};
use super::root::{DEAD_KEYS, DEAD_ROOMS, RETIRED, ROOT};
use crate::store::share::{self, Form, Share};

/// Where a part's bytes can be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Level {
    Memory,
    Disk,
}

impl Level {
    /// The part's list of rooms or extents.
    fn list(self) -> Field {
        if self == Self::Memory { ROOMS } else { EXTENTS }
    }

    fn bytes_of_space(self) -> Field {
        if self == Self::Memory { MEMORY_BYTES } else { DISK_BYTES }
    }
}

impl Index<'_> {
    /// A key with no parts. Pin it, or give it one, in the same transaction.
    pub fn new_key(&self, space: Ref, name: &[u8], reuses: u64) -> Option<Ref> {
        let key = self.new_entry(space, name, entry::TEXT + name.len() as u64)?;
        self.add(space, ENTRIES, 1);
        self.enlist(key, reuses);
        Some(key)
    }

    /// A key that has all its parts.
    pub fn whole_key(&self, space: Option<Ref>, name: &[u8]) -> Option<Ref> {
        self.find(space?, name).filter(|&key| self.is(key, IS_WHOLE))
    }

    /// Whether a pinned key was dropped, or its space cleared.
    pub fn is_void(&self, key: Ref) -> bool {
        self.is(key, IS_DEAD) || self.is(self.get(key, SPACE), IS_DEAD)
    }

    pub fn parts_of(&self, key: Ref) -> impl Iterator<Item = Ref> + Clone {
        self.chain(self.get(key, PARTS), LINK)
    }

    pub fn form_of(&self, part: Ref) -> Form {
        Form {
            share: self.share_of(part),
            is_packed: self.is(part, IS_PACKED),
            primary_bytes: self.get(part, PRIMARY_BYTES),
            tail_bytes: self.get(part, TAIL_BYTES),
        }
    }

    fn share_of(&self, part: Ref) -> Share {
        Share::from_numbers(std::array::from_fn(|place| self.get(part, SHARE.nth(place as u64)) as u16))
    }

    pub fn shares_of(&self, key: Ref) -> SmallVec<[Share; 8]> {
        self.parts_of(key).map(|part| self.share_of(part)).collect()
    }

    /// Whether a key's parts have all of `share` between them.
    pub fn covers(&self, key: Ref, share: Share) -> bool {
        self.is(key, IS_WHOLE) || share::sources(share, &self.shares_of(key)).is_some()
    }

    fn bytes_of(&self, part: Ref) -> u64 {
        self.get(part, PRIMARY_BYTES) + self.get(part, TAIL_BYTES)
    }

    pub fn is_in(&self, level: Level, part: Ref) -> bool {
        self.is(part, level.list())
    }

    pub fn is_all_in(&self, level: Level, key: Ref) -> bool {
        self.parts_of(key).all(|part| self.is_in(level, part))
    }

    pub fn is_any_in(&self, level: Level, key: Ref) -> bool {
        self.parts_of(key).any(|part| self.is_in(level, part))
    }

    /// Adds a part that is in no tier yet. Attach it to one in the same transaction.
    pub fn new_part(&self, key: Ref, form: &Form, sum: u64) -> Option<Ref> {
        let (part, space) = (self.new_record(part::END)?, self.get(key, SPACE));
        for (place, number) in (0..).zip(form.share.numbers()) {
            self.set(part, SHARE.nth(place), number.into());
        }
        self.set(part, SUM, sum);
        self.set(part, IS_PACKED, form.is_packed.into());
        self.set(part, PRIMARY_BYTES, form.primary_bytes);
        self.set(part, TAIL_BYTES, form.tail_bytes);
        match self.parts_of(key).last() {
            Some(last) => self.set(last, LINK, part),
            None => self.set(key, PARTS, part),
        }
        self.add(space, PART_BYTES, form.bytes());
        if !self.is(key, IS_WHOLE) && share::cells(&self.shares_of(key)) == self.description_of(space).cells() {
            self.set(key, IS_WHOLE, 1);
            self.add(space, WHOLE_KEYS, 1);
            self.add(space, WHOLE_BYTES, self.parts_of(key).map(|part| self.bytes_of(part)).sum());
        }
        Some(part)
    }

    pub fn announce_stored(&self, key: Ref) {
        self.announce(EventKind::Stored, key);
    }

    /// Gives a part the rooms or extents that start with `first`.
    pub fn attach(&self, level: Level, key: Ref, part: Ref, first: Ref) {
        self.set(part, level.list(), first);
        self.add(self.get(key, SPACE), level.bytes_of_space(), self.bytes_of(part));
    }

    /// Takes all of a key's parts out of one tier, and commits.
    pub(super) fn detach(&self, level: Level, key: Ref) {
        for part in self.parts_of(key).filter(|&part| self.is_in(level, part)) {
            let list = if level == Level::Memory { DEAD_ROOMS } else { RETIRED };
            self.prepend((ROOT, list), self.take(part, level.list()), LINK);
            self.subtract(self.get(key, SPACE), level.bytes_of_space(), self.bytes_of(part));
            self.commit();
        }
    }

    /// Puts a key out of reach, and commits. Its extents are retired now, and its rooms freed with its last pin.
    pub fn drop_key(&self, key: Ref) {
        let space = self.get(key, SPACE);
        if self.is(key, IS_WHOLE) {
            self.subtract(space, WHOLE_KEYS, 1);
            self.subtract(space, WHOLE_BYTES, self.parts_of(key).map(|part| self.bytes_of(part)).sum());
            if !self.is(space, IS_DEAD) {
                self.announce(EventKind::Evicted, key);
            }
        }
        self.remove_entry(key);
        self.delist(key);
        self.set(key, IS_DEAD, 1);
        self.bury(key);
    }

    /// For a dead key, when it dies and when it loses its last pin. It commits.
    pub(super) fn bury(&self, key: Ref) {
        self.set(key, LINK, NONE);
        self.prepend((ROOT, DEAD_KEYS), key, LINK);
        self.free_garbage();
    }

    pub(super) fn has_garbage(&self) -> bool {
        self.is(ROOT, DEAD_KEYS) || self.is(ROOT, DEAD_ROOMS)
    }

    /// Commits, and then frees dead keys and rooms in as many transactions as that takes.
    pub(super) fn free_garbage(&self) {
        self.commit();
        while let key @ 1.. = self.root(DEAD_KEYS) {
            self.detach(Level::Disk, key);
            if !self.is(key, PINS) {
                self.free_parts(key);
            }
            self.pop((ROOT, DEAD_KEYS), LINK);
            if !self.is(key, PINS) {
                self.leave_space(self.get(key, SPACE));
                self.free(key);
            }
            self.commit();
        }
        while let Some(room) = self.pop((ROOT, DEAD_ROOMS), LINK) {
            self.free_room(room);
            self.commit();
        }
    }

    fn free_parts(&self, key: Ref) {
        self.detach(Level::Memory, key);
        while let Some(part) = self.pop((key, PARTS), LINK) {
            self.subtract(self.get(key, SPACE), PART_BYTES, self.bytes_of(part));
            self.free(part);
            self.commit();
        }
    }
}
