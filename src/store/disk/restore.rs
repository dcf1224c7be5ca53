//! Fills a new index with what the disk has.

use std::collections::BTreeMap;

use super::contents::{Contents, StoredKey};
use super::format::{Record, State};
use crate::error::{Result, error, try_vec};
use crate::store::index::arena::{Index, NONE, Ref, WORD_BYTES};
use crate::store::index::extents::Placed;
use crate::store::index::keys::Level;
use crate::store::index::records::{chunk, entry, extent, part, space};
use crate::store::index::root::{CLOCK, COUNTS, FILE_SECTORS, FILE_SLOTS, GENERATION, IS_MARKED_OPEN};

/// What a space takes of the index's heap.
pub(crate) const SPACE_BYTES: u64 = space::END + 5 * extent::END;

/// The same for a key, with its share of the table, but not the free extents around it.
pub(crate) fn key_bytes(records: &[Record], slots: &[u32]) -> u64 {
    let parts = slots.iter().filter(|&&slot| records[slot as usize].offset() == 0).count() as u64;
    let name = records[slots[0] as usize].key().len() as u64;
    (entry::TEXT + name).next_multiple_of(WORD_BYTES) + 4 + parts * part::END + slots.len() as u64 * extent::END
}

pub(crate) fn restore(
    index: &Index<'_>,
    (state, records): (&State, &[Record]),
    contents: &Contents,
    file_sectors: u64,
) -> Result<()> {
    for (place, count) in (0..).zip(state.counts) {
        index.set_root(COUNTS.nth(place), count);
    }
    index.set_root(GENERATION, state.generation);
    index.set_root(IS_MARKED_OPEN, state.settled_slots.is_none().into());
    index.set_root(FILE_SECTORS, file_sectors);
    index.set_root(FILE_SLOTS, records.len() as u64);
    index.reserve_buckets(contents.keys.len() as u64);
    let mut extents = try_vec(records.len(), "records")?;
    extents.resize(records.len(), NONE);
    let mut restorer = Restorer { index, records, contents, extents, spaces: BTreeMap::new() };
    restorer.run().ok_or_else(|| error!(OutOfMemory, "its index does not fit in memory_bytes; raise that budget"))?;
    index.reset_written(false);
    Ok(())
}

struct Restorer<'a> {
    index: &'a Index<'a>,
    records: &'a [Record],
    contents: &'a Contents,
    /// By slot.
    extents: Vec<Ref>,
    /// By id.
    spaces: BTreeMap<u64, Ref>,
}

impl Restorer<'_> {
    fn run(&mut self) -> Option<()> {
        let Self { index, records, contents, .. } = *self;
        for &slot in &contents.by_start {
            let placed = Placed { slot: slot.into(), sectors: records[slot as usize].sectors() };
            self.extents[slot as usize] = index.restore_extent(&placed)?;
        }
        for (&id, stored) in &contents.spaces {
            let record = index.new_space(&stored.description, id)?;
            for slot in stored.slots {
                self.extents[slot as usize] = index.restore_extent(&Placed { slot: slot.into(), sectors: 0..0 })?;
            }
            index.set(record, space::SLOTS, self.linked(&stored.slots));
            index.set(record, space::IS_RECORDED, 1);
            self.spaces.insert(id, record);
        }
        contents.keys.iter().try_for_each(|key| self.restore_key(key))
    }

    /// Makes a list of these slots' extents, and gives the first.
    fn linked(&self, slots: &[u32]) -> Ref {
        for pair in slots.windows(2) {
            self.index.set(self.extents[pair[0] as usize], chunk::LINK, self.extents[pair[1] as usize]);
        }
        self.extents[slots[0] as usize]
    }

    fn restore_key(&self, stored: &StoredKey) -> Option<()> {
        let (Self { index, records, .. }, slots, (used_at, reuses)) =
            (self, self.contents.slots_of(stored), stored.age);
        let first = &records[slots[0] as usize];
        // A new key gets the clock's next time.
        index.set_root(CLOCK, index.root(CLOCK).max(used_at.saturating_sub(1)));
        let key = index.new_key(self.spaces[&first.space_id()], first.key(), reuses)?;
        index.set(key, entry::IS_DIRTY, 0);
        for slots in slots.chunk_by(|_, &next| records[next as usize].offset() > 0) {
            let record = &records[slots[0] as usize];
            index.attach(Level::Disk, key, index.new_part(key, &record.form(), record.sum())?, self.linked(slots));
        }
        Some(())
    }
}
