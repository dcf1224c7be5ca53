//! Does to an index, at random, what puts, gets, holds, removals and the disk's writer do.

use fastrand::Rng;

use crate::store::disk::format::SPACE_PIECES;
use crate::store::index::arena::{Index, Ref};
use crate::store::index::extents::Search;
use crate::store::index::keys::Level;
use crate::store::index::leases::{Kind, MOST_PINS_IN_A_LEASE};
use crate::store::index::order::{Cursor, MOST_REUSES};
use crate::store::index::records::{entry, lease, part, space};
use crate::store::share::{Form, Share};
use crate::store::space::{DESCRIPTION_BYTES, Description};

const SPACES: u8 = 4;
const HEADS: u16 = 2;

/// A space of one layer with so many heads.
pub fn description(number: u8, heads: u16) -> Description {
    let mut bytes = [number + 1; DESCRIPTION_BYTES];
    bytes[16..24].copy_from_slice(&u64::from(heads).to_le_bytes());
    Description(bytes)
}

pub fn pin_or_make(index: &Index<'_>, description: &Description, name: &[u8], pins: Ref) -> Option<Ref> {
    index.with_room(|| {
        let space = index.space(&description.digest()).or_else(|| index.new_space(description, index.tick(1)))?;
        let key = index.find(space, name).or_else(|| index.new_key(space, name, 0))?;
        index.pin(pins, key);
        Some(key)
    })
}

pub fn erase(index: &Index<'_>) {
    index.begin_erasure().unwrap();
    while index.free_erased() {
        index.commit();
    }
}

pub struct User {
    rng: Rng,
    /// The largest part of each space.
    sizes: [u64; SPACES as usize],
    key_count: u16,
    /// Leases, with the keys that they pin.
    leases: Vec<(Ref, Vec<Ref>)>,
    /// The most rooms, and the most extents, that a part was given.
    pub most_pieces: [usize; 2],
}

impl User {
    pub fn new(mut rng: Rng, memory_bytes: u64) -> Self {
        let (sizes, key_count) = ([32, 600, memory_bytes / 40, memory_bytes / 8], [20, 200, 2000][rng.usize(..3)]);
        Self { rng, sizes, key_count, leases: Vec::new(), most_pieces: [0; 2] }
    }

    pub fn pinned(&self) -> impl Iterator<Item = Ref> {
        self.leases.iter().flat_map(|(_, keys)| keys.iter().copied())
    }

    pub fn leave(&mut self, index: &Index<'_>) {
        self.leases.drain(..).for_each(|(lease, _)| index.release(lease));
    }

    pub fn step(&mut self, index: &Index<'_>) {
        let held: Vec<_> = self.pinned().filter(|&key| !index.is_void(key)).collect();
        let key = self.rng.choice(&held).copied();
        match (self.rng.u32(..1000), key) {
            (0..2, Some(key)) => return index.clear_space(index.get(key, entry::SPACE)),
            (2..20, Some(key)) => return index.drop_key(key),
            (20..400, Some(key)) => self.put(index, key),
            (400..450, Some(key)) => self.promote(index, key),
            (450..500, Some(key)) => index.touch(key, self.rng.u64(..=MOST_REUSES)),
            (500..700, _) if index.budgets().disk_bytes > 0 => self.write_behind(index),
            (700..710, _) => _ = index.begin_erasure(),
            (710..720, _) => erase(index),
            (720..740, _) => _ = index.sweep(),
            _ if self.leases.len() > self.rng.usize(..6) => {
                return index.release(self.leases.swap_remove(self.rng.usize(..self.leases.len())).0);
            }
            _ => self.pin(index),
        }
        index.commit();
        assert!(held.iter().all(|&key| !index.is_void(key)), "a pinned key was evicted");
    }

    fn pin(&mut self, index: &Index<'_>) {
        let count = if self.rng.u8(..40) == 0 { MOST_PINS_IN_A_LEASE } else { self.rng.usize(1..4) };
        let kind = if self.rng.bool() { Kind::Pins } else { Kind::MemoryPins };
        let Some(pins) = index.new_lease(kind, count, false) else { return };
        let description = description(self.rng.u8(..SPACES), HEADS);
        let pin = |_| {
            let number = self.rng.u16(..self.key_count);
            pin_or_make(index, &description, &number.to_le_bytes().repeat(1 + usize::from(number % 32)), pins)
        };
        let keys = (0..count).filter_map(pin).collect();
        self.leases.push((pins, keys));
    }

    fn draft_in_memory(&mut self, index: &Index<'_>, form: &Form) -> Option<Ref> {
        let draft = index.new_lease(Kind::Rooms, 0, false)?;
        if !(index.extend_in_memory(draft, form.primary_bytes) && index.extend_in_memory(draft, form.tail_bytes)) {
            index.release(draft);
            return None;
        }
        let pieces = index.rooms(index.get(draft, lease::DRAFT)).len() - usize::from(form.tail_bytes > 0);
        self.most_pieces[0] = self.most_pieces[0].max(pieces);
        Some(draft)
    }

    fn draft_on_disk(&mut self, index: &Index<'_>, bytes: u64, slots: usize, used_at: u64) -> Option<Ref> {
        let draft = index.new_lease(Kind::Extents, 0, false)?;
        loop {
            match index.extend_on_disk(draft, index.sectors_for(bytes), slots, used_at) {
                Search::Found => break,
                Search::AwaitsErasure => erase(index),
                Search::NoRoom => {
                    index.release(draft);
                    return None;
                }
            }
        }
        let pieces = index.extents(index.get(draft, lease::DRAFT)).len() + 1 - slots;
        self.most_pieces[1] = self.most_pieces[1].max(pieces);
        Some(draft)
    }

    fn put(&mut self, index: &Index<'_>, key: Ref) {
        let number = index.description_of(index.get(key, entry::SPACE)).digest()[0] - 1;
        let share = Share { cache: 0, layers: [0, 1], heads: [[0, 1], [1, HEADS], [0, HEADS]][self.rng.usize(..3)] };
        let primary_bytes = self.rng.u64(1..=self.sizes[usize::from(number)]);
        let form = Form { share, is_packed: true, primary_bytes, tail_bytes: 16 * self.rng.u64(..3) };
        let (level, draft) = if index.budgets().disk_bytes > 0 && self.rng.u8(..4) == 0 {
            (Level::Disk, self.draft_on_disk(index, form.bytes(), 1, u64::MAX))
        } else {
            (Level::Memory, self.draft_in_memory(index, &form))
        };
        let Some(draft) = draft else { return };
        if self.rng.u8(..16) == 0 {
            // It stays unfinished for a while.
            return self.leases.push((draft, Vec::new()));
        }
        if !index.covers(key, share) {
            index.with_room(|| {
                let part = index.new_part(key, &form, index.tick(form.bytes()))?;
                index.attach(level, key, part, index.take(draft, lease::DRAFT));
                index.announce_stored(key);
                Some(())
            });
        }
        index.release(draft);
    }

    fn promote(&mut self, index: &Index<'_>, key: Ref) {
        let Some(part) = index.parts_of(key).find(|&part| !index.is_in(Level::Memory, part)) else { return };
        if let Some(draft) = self.draft_in_memory(index, &index.form_of(part)) {
            index.attach(Level::Memory, key, part, index.take(draft, lease::DRAFT));
            index.release(draft);
        }
    }

    /// Like the writer, it pins nothing, and finds the key again by its name.
    fn write_behind(&mut self, index: &Index<'_>) {
        let Some(key) = index.next_unwritten() else { return index.begin_pass() };
        if index.is_void(key) {
            return;
        }
        let (digest, name) = (index.description_of(index.get(key, entry::SPACE)).digest(), index.name_of(key).to_vec());
        let used_at = index.get(key, entry::USED_AT);
        let lacks_slots = || index.space(&digest).filter(|&record| !index.is(record, space::SLOTS));
        if let Some(draft) = lacks_slots().and_then(|_| self.draft_on_disk(index, 0, SPACE_PIECES, u64::MAX)) {
            if let Some(record) = lacks_slots() {
                index.set(record, space::SLOTS, index.take(draft, lease::DRAFT));
            }
            index.release(draft);
        }
        let unwritten = || {
            let key = index.find(index.space(&digest)?, &name)?;
            Some((key, index.parts_of(key).find(|&part| !index.is(part, part::EXTENTS))?))
        };
        while let Some((key, part)) = unwritten() {
            let Some(draft) = self.draft_on_disk(index, index.form_of(part).bytes(), 1, used_at) else { return };
            if unwritten() == Some((key, part)) {
                index.attach(Level::Disk, key, part, index.take(draft, lease::DRAFT));
                index.rewind(Cursor::Disk, key);
                index.rewind(Cursor::Memory, key);
            }
            index.release(draft);
        }
    }
}
