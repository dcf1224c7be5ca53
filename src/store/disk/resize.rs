//! Fits a store's files to smaller budgets, while no other process has it open. A crash at any point loses no more.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use super::contents::{Contents, StoredKey};
use super::files::Files;
use super::folder::Folder;
use super::format::{Record, SECTOR_BYTES, SPACE_PIECES, State, most_sectors, most_slots};
use super::restore::{SPACE_BYTES, key_bytes};
use crate::error::{Error, Result, try_collect, try_gather, try_push, try_vec};
use crate::memory::{AllocateOptions, Buffer, Tier};
use crate::store::budgets::Budgets;
use crate::store::index::order::rank;
use crate::store::index::records::extent;
use crate::store::index::root::Division;

/// The rest of the heap is for free extents, of which there are no more than used ones.
const RESTORED_SHARE: f64 = 0.8;
const MOVE_BYTES: u64 = 8 << 20;
/// If the gaps split the moved extents into too many, this fraction of the keys goes too, from the lowest on.
const RETREAT_FRACTION: usize = 32;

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

fn heap_bytes<'a>(
    records: &[Record],
    contents: &Contents,
    keys: impl Iterator<Item = &'a StoredKey>,
    spaces: usize,
) -> u64 {
    keys.map(|key| key_bytes(records, contents.slots_of(key))).sum::<u64>() + SPACE_BYTES * spaces as u64
}

pub(crate) fn fits(records: &[Record], contents: &Contents, file_sectors: u64, budgets: Budgets) -> bool {
    let heap_bytes = heap_bytes(records, contents, contents.keys.iter(), contents.spaces.len());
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
    let mut keys = survivors(records, contents, state.budgets)?;
    let (kept, plan) = loop {
        let kept = records_of(&keys, records, contents)?;
        let spaces = kept.iter().filter(|record| record.is_space()).count() / SPACE_PIECES;
        let heap_bytes = heap_bytes(records, contents, keys.iter().copied(), spaces);
        match Plan::of(&kept, heap_bytes, state.budgets)? {
            Some(plan) => break (kept, plan),
            None => keys.truncate(keys.len() - keys.len().div_ceil(RETREAT_FRACTION)),
        }
    };
    if !plan.moves.is_empty() {
        // From here on, no record names the sectors that are about to be overwritten.
        folder.replace_index(state, &kept)?;
        carry_out(files, &plan.moves)?;
    }
    folder.replace_index(state, &plan.records)?;
    let end = plan.records.iter().filter_map(sectors_of).map(|sectors| sectors.end).max();
    folder.cut_blocks(end.unwrap_or(0) * SECTOR_BYTES)
}

fn sectors_of(record: &Record) -> Option<Range<u64>> {
    (!record.is_space()).then(|| record.sectors())
}

/// An extent that is moved may be split.
fn with_spare_slots(slots: u64) -> u64 {
    slots + slots / 8
}

/// The highest first.
fn survivors<'a>(records: &[Record], contents: &'a Contents, budgets: Budgets) -> Result<Vec<&'a StoredKey>> {
    let (now, division) = (contents.keys.last().map_or(0, |key| key.age.0), Division::of(budgets));
    let mut keys = try_collect(contents.keys.iter(), "keys")?;
    keys.sort_unstable_by_key(|key| Reverse(rank(key.age.0, key.age.1, now, budgets.disk_bytes, 1.0)));
    let (mut needs, mut spaces) = (Needs::default(), BTreeSet::new());
    let fits_too = |key: &&StoredKey| {
        let slots = contents.slots_of(key);
        let own = slots.iter().map(|&slot| records[slot as usize].sectors());
        let new_spaces = u64::from(spaces.insert(records[slots[0] as usize].space_id()));
        needs.sectors += own.map(|sectors| sectors.end - sectors.start).sum::<u64>();
        needs.slots += slots.len() as u64 + new_spaces * SPACE_PIECES as u64;
        needs.heap_bytes += key_bytes(records, slots) + new_spaces * SPACE_BYTES;
        let spare = with_spare_slots(needs.slots) - needs.slots;
        let generous =
            Needs { slots: needs.slots + spare, heap_bytes: needs.heap_bytes + extent::END * spare, ..needs };
        generous.fit(budgets.disk_bytes, &division)
    };
    keys.truncate(keys.iter().copied().take_while(fits_too).count());
    Ok(keys)
}

/// With those of their spaces.
fn records_of(keys: &[&StoredKey], records: &[Record], contents: &Contents) -> Result<Vec<Record>> {
    let (mut spaces, mut kept) = (BTreeSet::new(), Vec::new());
    for slots in keys.iter().map(|key| contents.slots_of(key)) {
        let id = records[slots[0] as usize].space_id();
        let of_space = if spaces.insert(id) { &contents.spaces[&id].slots[..] } else { &[] };
        of_space.iter().chain(slots).try_for_each(|&slot| try_push(&mut kept, records[slot as usize], "records"))?;
    }
    Ok(kept)
}

/// What `used` leaves free below `limit`, with the longest last.
fn gaps(mut used: Vec<Range<u64>>, limit: u64) -> Result<Vec<Range<u64>>> {
    used.sort_unstable_by_key(|sectors| sectors.start);
    let (mut gaps, mut end) = (try_vec(used.len() + 1, "extents")?, 0);
    for sectors in used.into_iter().chain(std::iter::once(limit..limit)) {
        gaps.extend(Some(end..sectors.start.min(limit)).filter(|gap| !gap.is_empty()));
        end = sectors.end;
    }
    gaps.sort_unstable_by_key(|gap| gap.end - gap.start);
    Ok(gaps)
}

/// Sectors that are copied from `from` on.
struct Move {
    from: u64,
    to: Range<u64>,
}

/// How extents get from past the new end of the file into the gaps before it.
#[derive(Default)]
struct Plan {
    moves: Vec<Move>,
    /// As they are afterwards.
    records: Vec<Record>,
}

impl Plan {
    /// `None` if it splits extents into more than the budgets allow. The records take `heap_bytes` before that.
    fn of(kept: &[Record], heap_bytes: u64, budgets: Budgets) -> Result<Option<Self>> {
        let (used, slots) = (kept.iter().filter_map(sectors_of), with_spare_slots(kept.len() as u64));
        let needed: u64 = used.clone().map(|sectors| sectors.end - sectors.start).sum();
        let limit = most_sectors(budgets.disk_bytes, slots).max(needed);
        let (mut plan, mut gaps) = (Self::default(), gaps(try_gather(used, "extents")?, limit)?);
        for record in kept {
            match sectors_of(record) {
                Some(sectors) if sectors.end > limit => plan.relocate(record, limit, &mut gaps)?,
                _ => try_push(&mut plan.records, *record, "records")?,
            }
        }
        let heap_bytes = heap_bytes + extent::END * (plan.records.len() - kept.len()) as u64;
        let needs = Needs { sectors: limit, slots: plan.records.len() as u64, heap_bytes };
        Ok(needs.fit(budgets.disk_bytes, &Division::of(budgets)).then_some(plan))
    }

    /// Moves what an extent has past `limit`, and adds its new records.
    fn relocate(&mut self, record: &Record, limit: u64, gaps: &mut Vec<Range<u64>>) -> Result<()> {
        let Range { start, end } = record.sectors();
        if start < limit {
            try_push(&mut self.records, record.with_extent(start..limit, record.offset()), "records")?;
        }
        let mut from = start.max(limit);
        while from < end {
            let gap = gaps.pop().expect("the limit leaves room for all that is kept");
            let to = gap.start..gap.end.min(gap.start + end - from);
            gaps.extend((to.end < gap.end).then_some(to.end..gap.end));
            try_push(&mut self.records, record.with_extent(to.clone(), record.offset() + from - start), "records")?;
            try_push(&mut self.moves, Move { from, to: to.clone() }, "extents")?;
            from += to.end - to.start;
        }
        Ok(())
    }
}

fn carry_out(files: &Files, moves: &[Move]) -> Result<()> {
    let buffer = Buffer::allocate(None, Tier::System, MOVE_BYTES, &AllocateOptions::default(), 1)?;
    // SAFETY: the buffer has these bytes, and is this thread's alone.
    let buffer = unsafe { std::slice::from_raw_parts_mut(buffer.as_ptr(), MOVE_BYTES as usize) };
    for Move { from, to } in moves {
        let all = (to.end - to.start) * SECTOR_BYTES;
        for done in (0..all).step_by(MOVE_BYTES as usize) {
            let bytes = &mut buffer[..MOVE_BYTES.min(all - done) as usize];
            let failed = |cause| Error::io("cannot move a block", cause);
            files.blocks.read(bytes, from * SECTOR_BYTES + done).map_err(failed)?;
            files.blocks.write(bytes, to.start * SECTOR_BYTES + done).map_err(failed)?;
        }
    }
    files.flush_blocks()
}
