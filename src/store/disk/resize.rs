//! Fits a store's files to smaller budgets, while no other process has it open. A crash at any point loses no more.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use super::contents::Contents;
use super::files::Files;
use super::folder::Folder;
use super::format::{Record, SECTOR_BYTES, SPACE_PIECES, State, most_sectors, most_slots};
use super::restore::{SPACE_BYTES, key_bytes};
use crate::error::{Error, Result};
use crate::memory::{AllocateOptions, Buffer, Tier};
use crate::store::budgets::Budgets;
use crate::store::index::order::rank;
use crate::store::index::root::Division;

/// The rest of the heap is for free extents, of which there are no more than used ones.
const RESTORED_SHARE: f64 = 0.8;
const MOVE_BYTES: u64 = 8 << 20;

/// What some keys take.
#[derive(Clone, Copy, Default)]
struct Needs {
    sectors: u64,
    slots: u64,
    heap_bytes: u64,
}

impl Needs {
    fn fit(&self, disk_bytes: u64, division: &Division) -> bool {
        self.sectors <= most_sectors(disk_bytes, 0)
            && self.slots <= most_slots(disk_bytes, self.sectors).min(division.slots)
            && self.heap_bytes as f64 <= RESTORED_SHARE * division.heap_bytes() as f64
    }
}

pub(crate) fn fits(records: &[Record], contents: &Contents, file_sectors: u64, budgets: Budgets) -> bool {
    let of_keys: u64 = contents.keys.iter().map(|key| key_bytes(records, contents.slots_of(key))).sum();
    let heap_bytes = of_keys + SPACE_BYTES * contents.spaces.len() as u64;
    Needs { sectors: file_sectors, slots: records.len() as u64, heap_bytes }
        .fit(budgets.disk_bytes, &Division::of(budgets))
}

/// Keeps the highest keys that fit the state's budgets, moves them to the front of both files, and cuts those.
pub(crate) fn shrink(
    folder: &Folder,
    files: &Files,
    state: &State,
    records: &[Record],
    contents: &Contents,
) -> Result<()> {
    let kept = survivors(records, contents, state.budgets);
    // From here on, no record names the sectors that are about to be overwritten.
    folder.replace_index(state, &kept)?;
    let (disk_bytes, used) = (state.budgets.disk_bytes, kept.iter().filter_map(sectors_of));
    let needed: u64 = used.clone().map(|sectors| sectors.end - sectors.start).sum();
    let limit = most_sectors(disk_bytes, with_spare_slots(kept.len() as u64)).max(needed);
    let mut mover = Relocation {
        files,
        gaps: gaps(used.collect(), limit),
        buffer: Buffer::allocate(None, Tier::System, MOVE_BYTES, &AllocateOptions::default(), 1)?,
        spare_slots: most_slots(disk_bytes, limit)
            .min(Division::of(state.budgets).slots)
            .saturating_sub(kept.len() as u64),
    };
    let mut moved = Vec::new();
    for record in &kept {
        match sectors_of(record) {
            Some(sectors) if sectors.end > limit => mover.relocate(record, limit, &mut moved)?,
            _ => moved.push(*record),
        }
    }
    files.flush_blocks()?;
    folder.replace_index(state, &moved)?;
    folder.cut_blocks(moved.iter().filter_map(sectors_of).map(|sectors| sectors.end).max().unwrap_or(0) * SECTOR_BYTES)
}

fn sectors_of(record: &Record) -> Option<Range<u64>> {
    (!record.is_space()).then(|| record.sectors())
}

/// An extent that is moved may be split.
fn with_spare_slots(slots: u64) -> u64 {
    slots + slots / 8
}

fn survivors(records: &[Record], contents: &Contents, budgets: Budgets) -> Vec<Record> {
    let (now, division) = (contents.keys.last().map_or(0, |key| key.age.0), Division::of(budgets));
    let mut keys: Vec<_> = contents.keys.iter().collect();
    keys.sort_unstable_by_key(|key| Reverse(rank(key.age.0, key.age.1, now, budgets.disk_bytes, 1.0)));
    let (mut needs, mut spaces, mut kept) = (Needs::default(), BTreeSet::new(), Vec::new());
    for slots in keys.into_iter().map(|key| contents.slots_of(key)) {
        let own = slots.iter().map(|&slot| records[slot as usize]);
        let id = records[slots[0] as usize].space_id();
        let new_spaces = u64::from(!spaces.contains(&id));
        needs.sectors += own.clone().map(|record| record.sectors().end - record.sectors().start).sum::<u64>();
        needs.slots += slots.len() as u64 + new_spaces * SPACE_PIECES as u64;
        needs.heap_bytes += key_bytes(records, slots) + new_spaces * SPACE_BYTES;
        let spare = with_spare_slots(needs.slots) - needs.slots;
        let generous = Needs { slots: needs.slots + spare, heap_bytes: needs.heap_bytes + 32 * spare, ..needs };
        if !generous.fit(budgets.disk_bytes, &division) {
            break;
        }
        if spaces.insert(id) {
            kept.extend(contents.spaces[&id].slots.map(|slot| records[slot as usize]));
        }
        kept.extend(own);
    }
    kept
}

/// What `used` leaves free below `limit`, with the longest last.
fn gaps(mut used: Vec<Range<u64>>, limit: u64) -> Vec<Range<u64>> {
    used.sort_unstable_by_key(|sectors| sectors.start);
    let (mut gaps, mut end) = (Vec::new(), 0);
    for sectors in used.into_iter().chain(std::iter::once(limit..limit)) {
        gaps.extend(Some(end..sectors.start.min(limit)).filter(|gap| !gap.is_empty()));
        end = sectors.end;
    }
    gaps.sort_unstable_by_key(|gap| gap.end - gap.start);
    gaps
}

struct Relocation<'a> {
    files: &'a Files,
    gaps: Vec<Range<u64>>,
    buffer: Buffer,
    spare_slots: u64,
}

impl Relocation<'_> {
    /// Moves what an extent has past `limit`, and adds its new records. If slots run out, the part is left incomplete.
    fn relocate(&mut self, record: &Record, limit: u64, moved: &mut Vec<Record>) -> Result<()> {
        let (Range { start, end }, mut pieces) = (record.sectors(), Vec::new());
        pieces.extend((start < limit).then(|| record.with_extent(start..limit, record.offset())));
        let mut next = start.max(limit);
        while next < end {
            let Some(gap) = self.gaps.pop() else { return Ok(()) };
            let target = gap.start..gap.end.min(gap.start + end - next);
            self.gaps.extend((target.end < gap.end).then_some(target.end..gap.end));
            self.copy(next, target.clone()).map_err(|cause| Error::io("cannot move a block", cause))?;
            pieces.push(record.with_extent(target.clone(), record.offset() + next - start));
            next += target.end - target.start;
        }
        if let Some(left) = self.spare_slots.checked_sub(pieces.len() as u64 - 1) {
            self.spare_slots = left;
            moved.append(&mut pieces);
        }
        Ok(())
    }

    fn copy(&self, from: u64, to: Range<u64>) -> std::io::Result<()> {
        let all = (to.end - to.start) * SECTOR_BYTES;
        for done in (0..all).step_by(MOVE_BYTES as usize) {
            // SAFETY: the buffer has `MOVE_BYTES`, and is this thread's alone.
            let bytes =
                unsafe { std::slice::from_raw_parts_mut(self.buffer.as_ptr(), MOVE_BYTES.min(all - done) as usize) };
            self.files.blocks.read(bytes, from * SECTOR_BYTES + done)?;
            self.files.blocks.write(bytes, to.start * SECTOR_BYTES + done)?;
        }
        Ok(())
    }
}
