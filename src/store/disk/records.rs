//! What the disk's writer does to the index file: it writes records, erases them, and keeps the header true.

use std::collections::HashSet;

use super::format::{PartName, Record, State, preamble};
use super::name::Name;
use crate::error::{Result, try_push, try_vec};
use crate::store::index::arena::{Index, Ref};
use crate::store::index::keys::Level;
use crate::store::index::records::{entry, part, space};
use crate::store::index::root::{
    COUNTS, GENERATION, HAS_LOST_WRITES, IS_MARKED_OPEN, NEEDS_RESCAN, PROGRESS, ROOT, SERVED, WANTED,
};
use crate::store::shared::Shared;
use crate::store::wishes::Wish;

/// Durably erases the records of the retired extents, and frees those.
pub(super) fn erase(shared: &Shared) -> Result<()> {
    let index = shared.lock()?;
    let (ticket, slots) = (index.root(Wish::Erasure.of(WANTED)), index.begin_erasure());
    drop(index);
    let erased = match slots {
        Ok(slots) if slots.is_empty() => Ok(()),
        Ok(slots) => change(shared, || shared.files.erase_records(slots.into_iter())),
        Err(cause) => Err(cause),
    };
    erased.inspect_err(|cause| shared.refuse(Wish::Erasure, cause))?;
    let (mut index, mut turn) = (shared.lock()?, 0);
    while index.free_erased() {
        (index, turn) = (index.make_way(turn)?, turn + 1);
    }
    index.set_root(Wish::Erasure.of(SERVED), ticket);
    drop(index);
    shared.tell_waiters();
    Ok(())
}

/// Writes the records of these keys, and of their spaces. Only the writer frees a slot, so none is lost meanwhile.
pub(super) fn write(shared: &Shared, names: &[Name]) -> Result<()> {
    let (mut records, mut spaces, mut complete) = (Vec::new(), HashSet::new(), try_vec(names.len(), "keys")?);
    let mut index = shared.lock()?;
    for (turn, name) in names.iter().enumerate() {
        index = index.make_way(turn)?;
        let Some(key) = name.find(&index) else { continue };
        let record = index.get(key, entry::SPACE);
        let is_unrecorded = !index.is(record, space::IS_RECORDED) && index.is(record, space::SLOTS);
        if is_unrecorded && spaces.insert((name.space, index.get(record, space::ID))) {
            add_space_records(&index, record, &mut records)?;
        }
        add_key_records(&index, key, &mut records)?;
        complete.extend((index.is(record, space::SLOTS) && index.is_all_in(Level::Disk, key)).then_some(name));
    }
    drop(index);
    if !records.is_empty() {
        if let Err(cause) = shared.files.flush_blocks() {
            shared.lock()?.set_root(HAS_LOST_WRITES, 1);
            return Err(cause);
        }
        change(shared, || shared.files.write_records(records))?;
    }
    let mut index = shared.lock()?;
    for (digest, id) in spaces {
        if let Some(record) = index.space(&digest).filter(|&record| index.get(record, space::ID) == id) {
            index.set(record, space::IS_RECORDED, 1);
            index.commit();
        }
    }
    for (turn, name) in complete.into_iter().enumerate() {
        index = index.make_way(turn)?;
        if let Some(key) = name.find(&index).filter(|&key| index.get(key, entry::USED_AT) == name.used_at) {
            index.set(key, entry::IS_DIRTY, 0);
        }
    }
    Ok(())
}

/// For a repair: writes each page of the header anew, and empties each slot that holds no valid record.
pub(crate) fn erase_damage(shared: &Shared) -> Result<()> {
    shared.files.write_index(&preamble(), 0)?;
    // So that both copies of the state are written, one after the other.
    shared.lock()?.set_root(IS_MARKED_OPEN, 0);
    change(shared, || shared.files.erase_records(shared.files.damaged_slots()?.into_iter()))
}

/// Has the header give the latest counters, and say that any bad record is damage.
pub(super) fn settle(shared: &Shared) -> Result<()> {
    // A writer that failed or died may have left a record torn.
    if shared.lock()?.is(ROOT, NEEDS_RESCAN) {
        return Ok(());
    }
    erase(shared)?;
    let (settled_slots, written) = (Some(shared.files.slots()?), State::newest(&shared.files.read_header()?));
    let index = shared.lock()?;
    let state = State { generation: index.root(GENERATION), settled_slots, ..next_state(&index) };
    index.set_root(IS_MARKED_OPEN, 0);
    drop(index);
    // A store that was only looked at stays as it is.
    if written == Some(state) { Ok(()) } else { write_state(shared, settled_slots) }
}

/// Makes what `write` does to the slots durable, once the header says that they may be torn.
fn change(shared: &Shared, write: impl FnOnce() -> Result<()>) -> Result<()> {
    if !shared.lock()?.is(ROOT, IS_MARKED_OPEN) {
        write_state(shared, None)?;
        shared.lock()?.set_root(IS_MARKED_OPEN, 1);
    }
    write()?;
    // It has the latest counters, and its flush covers the records.
    write_state(shared, None)
}

/// Overwrites the older copy. The generation moves on only once that is durable, so one copy always is.
fn write_state(shared: &Shared, settled_slots: Option<u64>) -> Result<()> {
    let state = State { settled_slots, ..next_state(&shared.lock()?) };
    shared.files.write_state(&state)?;
    shared.files.flush_index()?;
    let index = shared.lock()?;
    index.set_root(GENERATION, state.generation);
    index.add(ROOT, PROGRESS, 1);
    Ok(())
}

fn next_state(index: &Index<'_>) -> State {
    let counts = std::array::from_fn(|place| index.root(COUNTS.nth(place as u64)));
    State { generation: index.root(GENERATION) + 1, counts, ..State::new(index.budgets()) }
}

fn add_space_records(index: &Index<'_>, record: Ref, records: &mut Vec<(u64, Record)>) -> Result<()> {
    let (id, description) = (index.get(record, space::ID), index.description_of(record));
    for (piece, placed) in index.extents(index.get(record, space::SLOTS)).into_iter().enumerate() {
        let sealed = Record::of_space(id, description.0, piece).sealed_for(placed.slot);
        try_push(records, (placed.slot, sealed), "records")?;
    }
    Ok(())
}

fn add_key_records(index: &Index<'_>, key: Ref, records: &mut Vec<(u64, Record)>) -> Result<()> {
    let space_id = index.get(index.get(key, entry::SPACE), space::ID);
    let age = (index.get(key, entry::USED_AT), index.get(key, entry::REUSES));
    for part in index.parts_of(key) {
        let name =
            PartName { space_id, key: index.name_of(key), form: index.form_of(part), sum: index.get(part, part::SUM) };
        let (record, mut offset) = (Record::of_part(name, age), 0);
        for placed in index.extents(index.get(part, part::EXTENTS)) {
            let sealed = record.with_extent(placed.sectors.clone(), offset).sealed_for(placed.slot);
            try_push(records, (placed.slot, sealed), "records")?;
            offset += placed.sectors.end - placed.sectors.start;
        }
    }
    Ok(())
}
