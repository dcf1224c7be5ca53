//! What the records of an index file add up to. Pure.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use smallvec::SmallVec;
use twox_hash::XxHash3_64;

use super::format::{Age, Record, SECTOR_BYTES, SPACE_PIECES};
use crate::error::{Result, try_gather, try_vec};
use crate::store::share::{self, Share};
use crate::store::space::{DESCRIPTION_BYTES, Description};

/// No disk rounds a part up by more.
const MOST_PADDING_BYTES: u64 = 64 << 10;

pub(crate) struct StoredSpace {
    pub description: Description,
    pub slots: [u32; SPACE_PIECES],
}

pub(crate) struct StoredKey {
    /// Its stretch of [`Contents::slots`].
    pub slots: Range<u32>,
    pub age: Age,
}

#[derive(Default)]
pub(crate) struct Contents {
    /// By their ids. Each has a key.
    pub spaces: BTreeMap<u64, StoredSpace>,
    /// The oldest first.
    pub keys: Vec<StoredKey>,
    /// Key by key and part by part, the slot of each extent.
    pub slots: Vec<u32>,
    /// The same slots, by where their extents start.
    pub by_start: Vec<u32>,
    /// Slots that are neither empty nor of use.
    pub junk: Vec<u32>,
    /// How many of those hold no valid record.
    pub damaged: usize,
    /// And how many name sectors past the end of the file of blocks, which no crash brings about.
    pub past_the_end: usize,
}

impl Contents {
    /// `file_sectors` is the length of the file of blocks.
    pub fn of(records: &[Record], file_sectors: u64) -> Result<Self> {
        let (mut contents, mut pieces, mut extents) = (Self::default(), Vec::new(), try_vec(records.len(), "records")?);
        for (slot, record) in (0..).zip(records).filter(|(_, record)| !record.is_empty()) {
            if !record.is_valid(slot.into()) {
                contents.damaged += 1;
            } else if record.is_space() {
                pieces.push(slot);
            } else if record.sectors().end > file_sectors {
                contents.past_the_end += 1;
            } else {
                extents.push((record.sectors().start, slot));
            }
        }
        contents.gather_spaces(records, pieces);

        extents.sort_unstable();
        let (mut by_key, mut end) = (try_vec(extents.len(), "records")?, 0);
        for &(start, slot) in &extents {
            let record = &records[slot as usize];
            if start >= end && contents.spaces.contains_key(&record.space_id()) {
                by_key.push((XxHash3_64::oneshot_with_seed(record.space_id(), record.key()), slot));
                end = record.sectors().end;
            }
        }
        contents.gather_keys(records, by_key)?;

        let mut is_used = try_vec(records.len(), "records")?;
        is_used.resize(records.len(), false);
        contents.slots.iter().for_each(|&slot| is_used[slot as usize] = true);
        contents.by_start = try_vec(contents.slots.len(), "records")?;
        contents.by_start.extend(extents.iter().map(|&(_, slot)| slot).filter(|&slot| is_used[slot as usize]));
        contents.drop_empty_spaces(records, &is_used);
        contents.spaces.values().flat_map(|space| space.slots).for_each(|slot| is_used[slot as usize] = true);
        let is_junk = |&slot: &u32| !is_used[slot as usize] && !records[slot as usize].is_empty();
        contents.junk = try_gather((0..records.len() as u32).filter(is_junk), "records")?;
        Ok(contents)
    }

    pub fn slots_of(&self, key: &StoredKey) -> &[u32] {
        &self.slots[key.slots.start as usize..key.slots.end as usize]
    }

    fn gather_spaces(&mut self, records: &[Record], mut pieces: Vec<u32>) {
        let name = |slot: &u32| (records[*slot as usize].space_id(), records[*slot as usize].piece().0);
        pieces.sort_unstable_by_key(name);
        pieces.dedup_by_key(|slot| name(slot));
        let mut digests = HashSet::new();
        for slots in pieces.chunk_by(|a, b| name(a).0 == name(b).0) {
            let Ok(slots) = <[u32; SPACE_PIECES]>::try_from(slots) else { continue };
            let bytes = slots.map(|slot| records[slot as usize].piece().1).concat();
            let description = Description(std::array::from_fn::<_, DESCRIPTION_BYTES, _>(|place| bytes[place]));
            if digests.insert(description.digest()) {
                self.spaces.insert(name(&slots[0]).0, StoredSpace { description, slots });
            }
        }
    }

    /// `by_key` has a hash of each extent's space and key.
    fn gather_keys(&mut self, records: &[Record], mut by_key: Vec<(u64, u32)>) -> Result<()> {
        let key_of = |&(_, slot): &(u64, u32)| (records[slot as usize].space_id(), records[slot as usize].key());
        let part_of = |&(_, slot): &(u64, u32)| (records[slot as usize].form(), records[slot as usize].sum());
        let place_of = |extent: &(u64, u32)| (key_of(extent), part_of(extent), records[extent.1 as usize].offset());
        by_key.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| place_of(a).cmp(&place_of(b))));
        (self.keys, self.slots) = (try_vec(by_key.len(), "keys")?, try_vec(by_key.len(), "records")?);
        for key in by_key.chunk_by(|a, b| a.0 == b.0 && key_of(a) == key_of(b)) {
            let (first, mut shares) = (self.slots.len(), SmallVec::<[Share; 8]>::new());
            for part in key.chunk_by(|a, b| part_of(a) == part_of(b)) {
                let share = part_of(&part[0]).0.share;
                // Only forged ranges add to a key that is whole.
                let is_whole = !shares.is_empty() && share::cells(&shares) == self.cells_of(key_of(&key[0]).0);
                if !is_whole && share::sources(share, &shares).is_none() && self.add_part(records, part) {
                    shares.push(share);
                }
            }
            if let Some(age) = self.slots[first..].iter().map(|&slot| records[slot as usize].age()).max() {
                self.keys.push(StoredKey { slots: first as u32..self.slots.len() as u32, age });
            }
        }
        self.keys.sort_unstable_by_key(|key| key.age);
        Ok(())
    }

    fn cells_of(&self, space_id: u64) -> u64 {
        self.spaces[&space_id].description.cells()
    }

    /// Adds a part's extents, if they are all there.
    fn add_part(&mut self, records: &[Record], extents: &[(u64, u32)]) -> bool {
        let (first, bytes, mut sectors) = (self.slots.len(), records[extents[0].1 as usize].form().bytes(), 0);
        for &(_, slot) in extents {
            let record = &records[slot as usize];
            if record.offset() == sectors {
                sectors += record.sectors().end - record.sectors().start;
                self.slots.push(slot);
            }
        }
        let is_whole = bytes > 0 && (bytes..bytes + MOST_PADDING_BYTES).contains(&(sectors * SECTOR_BYTES));
        if !is_whole {
            self.slots.truncate(first);
        }
        is_whole
    }

    fn drop_empty_spaces(&mut self, records: &[Record], is_used: &[bool]) {
        let (mut ids, mut last) = (HashSet::new(), None);
        for (record, _) in records.iter().zip(is_used).filter(|(_, is_used)| **is_used) {
            if last.replace(record.space_id()) != last {
                ids.insert(record.space_id());
            }
        }
        self.spaces.retain(|id, _| ids.contains(id));
    }
}
