//! Writes the disk behind the memory tier. One process does so at a time, and any other takes over if it dies.
//!
//! A part's bytes are durable before its record is written, and a record's erasure before its sectors are used again.
//! So after a power cut every record names whole bytes of its own. The writer pins nothing, lest a stalled disk keep
//! memory from being evicted: it finds each key again by name, and drops what it wrote for one that is gone.

use std::cmp::Reverse;
use std::collections::HashSet;

use arrayvec::ArrayVec;

use super::files::staged_bytes;
use super::format::{PartName, Record, SPACE_PIECES, State, checksum};
use crate::error::{Error, Result, try_push};
use crate::io::queue::Direction;
use crate::memory::{AllocateOptions, Buffer, Tier};
use crate::store::MAX_KEY_BYTES;
use crate::store::index::arena::{Index, Ref};
use crate::store::index::extents::{Extents, Search};
use crate::store::index::keys::Level;
use crate::store::index::leases::Kind;
use crate::store::index::order::Cursor;
use crate::store::index::records::{entry, lease, part, space};
use crate::store::index::rooms::Rooms;
use crate::store::index::root::{
    COUNTS, GENERATION, IS_MARKED_OPEN, NEEDS_RESCAN, NEEDS_REWRITE, PROGRESS, ROOT, SERVED, WANTED,
};
use crate::store::leases::Leases;
use crate::store::shared::Shared;
use crate::store::space::Digest;
use crate::store::wishes::Wish;

/// Parts are staged and written together up to this size, or this count.
const BATCH_BYTES: u64 = 16 << 20;
const BATCH_PARTS: usize = 2048;
/// Records follow after this much, or this many keys, since they cost two flushes of the disk.
const GROUP_BYTES: u64 = 512 << 20;
const GROUP_KEYS: usize = 1 << 16;

/// A key, as it can be found again.
pub(crate) struct Name {
    space: Digest,
    key: ArrayVec<u8, MAX_KEY_BYTES>,
    used_at: u64,
}

impl Name {
    pub fn of(index: &Index<'_>, key: Ref) -> Self {
        Self {
            space: index.description_of(index.get(key, entry::SPACE)).digest(),
            key: index.name_of(key).iter().copied().collect(),
            used_at: index.get(key, entry::USED_AT),
        }
    }

    pub fn find(&self, index: &Index<'_>) -> Option<Ref> {
        index.find(index.space(&self.space)?, &self.key)
    }

    /// The key and its part with this number, if they are still there.
    pub fn find_part(&self, index: &Index<'_>, part: Ref, sum: u64) -> Option<Ref> {
        self.find(index).filter(|&key| index.parts_of(key).any(|own| own == part && index.get(own, part::SUM) == sum))
    }
}

/// A part on its way to the disk.
struct Outgoing<'a> {
    name: &'a Name,
    part: Ref,
    number: u64,
    bytes: u64,
    rooms: Rooms,
    draft: Ref,
    extents: Extents,
}

pub(crate) struct Writer<'a> {
    shared: &'a Shared,
    staging: Option<Buffer>,
}

impl<'a> Writer<'a> {
    /// The caller must be the disk's one writer.
    pub fn new(shared: &'a Shared) -> Self {
        Self { shared, staging: None }
    }

    /// Makes durable all that was put or used before now, the newest first. What is evicted meanwhile is shed.
    pub fn write_dirty(&mut self) -> Result<()> {
        let index = self.shared.lock()?;
        let (ticket, is_rewrite) = (index.root(Wish::Flush.of(WANTED)), index.is(ROOT, NEEDS_REWRITE));
        let names = dirty_keys(index, is_rewrite)?;
        if is_rewrite {
            self.erase_damage()?;
        }
        let mut rest = &names[..];
        while !rest.is_empty() {
            let (mut group, mut bytes, mut written) = (0, 0, Ok(()));
            while written.is_ok() && group < rest.len().min(GROUP_KEYS) && bytes < GROUP_BYTES {
                written =
                    self.write_batch(&rest[group..]).map(|batch| (group, bytes) = (group + batch.0, bytes + batch.1));
                self.serve_erasure()?;
            }
            // If the disk is full, the keys that it has still get their records.
            self.record(if written.is_ok() { &rest[..group] } else { rest })?;
            written?;
            rest = &rest[group..];
        }
        self.erase()?;
        let index = self.shared.lock()?;
        index.set_root(NEEDS_RESCAN, 0);
        index.subtract(ROOT, NEEDS_REWRITE, is_rewrite.into());
        index.set_root(Wish::Flush.of(SERVED), ticket);
        Ok(())
    }

    /// Erases the retired extents if somebody waits for that.
    pub fn serve_erasure(&self) -> Result<()> {
        if Wish::Erasure.is_open(&self.shared.lock()?) { self.erase() } else { Ok(()) }
    }

    fn erase(&self) -> Result<()> {
        let index = self.shared.lock()?;
        let (ticket, slots) = (index.root(Wish::Erasure.of(WANTED)), index.begin_erasure());
        drop(index);
        if !slots.is_empty() {
            let erased = self.change_records(|| self.shared.files.erase_records(slots.into_iter()));
            erased.inspect_err(|cause| self.shared.refuse(Wish::Erasure, cause))?;
        }
        let (mut index, mut turn) = (self.shared.lock()?, 0);
        while index.free_erased() {
            (index, turn) = (index.make_way(turn)?, turn + 1);
        }
        index.set_root(Wish::Erasure.of(SERVED), ticket);
        drop(index);
        self.shared.tell_waiters();
        Ok(())
    }

    /// A draft with this much of the disk, for a key that was last used at `used_at`.
    fn reserve(&self, drafts: &mut Leases<&Shared>, bytes: u64, slots: usize, used_at: u64) -> Result<Option<Ref>> {
        self.shared.reserve_on_disk(drafts, (bytes, slots), used_at, || self.erase())
    }

    /// Writes the parts that the disk lacks, of some of the first keys. It gives their count, and the bytes.
    fn write_batch(&mut self, names: &[Name]) -> Result<(usize, u64)> {
        let (mut drafts, mut batch, mut keys, mut bytes) = (Leases::new(self.shared), Vec::new(), 0, 0);
        while keys < names.len().min(BATCH_PARTS) && bytes < BATCH_BYTES {
            let name = &names[keys];
            self.give_slots(&name.space)?;
            let parts = unwritten_parts(&self.shared.lock()?, name);
            for mut outgoing in parts {
                let Some(draft) = self.reserve(&mut drafts, outgoing.bytes, 1, name.used_at)? else { break };
                let index = self.shared.lock()?;
                (outgoing.draft, outgoing.extents) = (draft, index.extents(index.get(draft, lease::DRAFT)));
                bytes += staged_bytes(&outgoing.extents);
                batch.push(outgoing);
            }
            keys += 1;
        }
        let sums = self.write_parts(&batch, bytes)?;
        let index = self.shared.lock()?;
        for (Outgoing { name, part, number, draft, .. }, sum) in batch.into_iter().zip(sums) {
            // A part that is not on disk keeps its rooms for as long as it is there, so the right bytes were read.
            if let Some(key) = name.find_part(&index, part, number) {
                index.set(part, part::SUM, sum);
                index.attach(Level::Disk, key, part, index.take(draft, lease::DRAFT));
                index.rewind(Cursor::Disk, key);
                index.rewind(Cursor::Memory, key);
                index.commit();
            }
        }
        index.add(ROOT, PROGRESS, 1);
        drafts.release(&index);
        Ok((keys, bytes))
    }

    /// It gives the checksum of each.
    fn write_parts(&mut self, batch: &[Outgoing<'_>], bytes: u64) -> Result<Vec<u64>> {
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        let staging = match self.staging.take().filter(|staging| staging.bytes() >= bytes) {
            Some(staging) => staging,
            None => Buffer::allocate(None, Tier::System, bytes + bytes / 4, &AllocateOptions::default(), 1)?,
        };
        // SAFETY: the buffer has these bytes, and is this thread's alone.
        let buffer = unsafe { std::slice::from_raw_parts_mut(self.staging.insert(staging).as_ptr(), bytes as usize) };
        let (mut sums, mut rest) = (Vec::new(), &mut *buffer);
        for outgoing in batch {
            let staged;
            (staged, rest) = rest.split_at_mut(staged_bytes(&outgoing.extents) as usize);
            let (payload, padding) = staged.split_at_mut(outgoing.bytes as usize);
            self.shared.read_rooms(&outgoing.rooms, payload);
            padding.fill(0);
            sums.push(checksum(payload));
        }
        let parts = batch.iter().map(|outgoing| &outgoing.extents[..]);
        match self.shared.files.carry(Direction::Write, buffer, parts, &|errand| errand()).into_iter().flatten().next()
        {
            Some(cause) => Err(Error::io("cannot write its blocks", cause)),
            None => Ok(sums),
        }
    }

    /// Finds slots for a space's records, unless it has them.
    fn give_slots(&self, digest: &Digest) -> Result<()> {
        let lacking = |index: &Index<'_>| index.space(digest).filter(|&record| !index.is(record, space::SLOTS));
        if lacking(&self.shared.lock()?).is_none() {
            return Ok(());
        }
        let mut drafts = Leases::new(self.shared);
        let draft = self.reserve(&mut drafts, 0, SPACE_PIECES, u64::MAX)?;
        let index = self.shared.lock()?;
        if let Some((record, draft)) = lacking(&index).zip(draft) {
            index.set(record, space::SLOTS, index.take(draft, lease::DRAFT));
        }
        drafts.release(&index);
        Ok(())
    }

    /// Writes the records of these keys, and of their spaces. Only the writer frees a slot, so none is lost meanwhile.
    fn record(&self, names: &[Name]) -> Result<()> {
        let (mut index, mut records, mut spaces) = (self.shared.lock()?, Vec::new(), Vec::new());
        let mut settled = Vec::new();
        for (turn, name) in names.iter().enumerate() {
            index = index.make_way(turn)?;
            let Some(key) = name.find(&index) else { continue };
            let record = index.get(key, entry::SPACE);
            let named = (name.space, index.get(record, space::ID));
            if !index.is(record, space::IS_RECORDED) && index.is(record, space::SLOTS) && !spaces.contains(&named) {
                spaces.push(named);
                add_space_records(&index, record, &mut records);
            }
            add_key_records(&index, key, &mut records);
            settled.extend((index.is(record, space::SLOTS) && index.is_all_in(Level::Disk, key)).then_some(name));
        }
        drop(index);
        if !records.is_empty() {
            self.shared.files.flush_blocks()?;
            self.change_records(|| self.shared.files.write_records(records))?;
        }
        let mut index = self.shared.lock()?;
        for (digest, id) in spaces {
            if let Some(record) = index.space(&digest).filter(|&record| index.get(record, space::ID) == id) {
                index.set(record, space::IS_RECORDED, 1);
                index.commit();
            }
        }
        for (turn, name) in settled.into_iter().enumerate() {
            index = index.make_way(turn)?;
            if let Some(key) = name.find(&index).filter(|&key| index.get(key, entry::USED_AT) == name.used_at) {
                index.set(key, entry::IS_DIRTY, 0);
            }
        }
        Ok(())
    }

    /// Makes what `write` does to the slots durable, once the header says that they may be torn.
    fn change_records(&self, write: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.shared.lock()?.is(ROOT, IS_MARKED_OPEN) {
            self.write_state(false)?;
            self.shared.lock()?.set_root(IS_MARKED_OPEN, 1);
        }
        write()?;
        // It has the latest counters, and its flush covers the records.
        self.write_state(false)
    }

    /// For a process that closes the store: has the header say that any bad record is damage.
    pub fn settle(&self) -> Result<()> {
        let index = self.shared.lock()?;
        // A writer that failed or died may have left a record torn.
        let is_settled = !index.is(ROOT, NEEDS_RESCAN) && !index.has_retired();
        if is_settled {
            index.set_root(IS_MARKED_OPEN, 0);
        }
        drop(index);
        if is_settled { self.write_state(true) } else { Ok(()) }
    }

    /// Overwrites the older copy. The generation moves on only once that is durable, so one copy always is.
    fn write_state(&self, is_settled: bool) -> Result<()> {
        let files = &self.shared.files;
        let state = next_state(&self.shared.lock()?);
        let settled_slots = is_settled.then(|| files.slots()).transpose()?;
        files.write_state(&State { settled_slots, ..state.clone() })?;
        files.index.flush()?;
        let index = self.shared.lock()?;
        index.set_root(GENERATION, state.generation);
        index.add(ROOT, PROGRESS, 1);
        Ok(())
    }

    /// For a repair: writes the header anew, and empties each slot that holds no valid record.
    fn erase_damage(&self) -> Result<()> {
        let (files, state) = (&self.shared.files, next_state(&self.shared.lock()?));
        files.write_index(&state.to_header(), 0)?;
        self.shared.lock()?.set_root(GENERATION, state.generation);
        let damaged = files.damaged_slots()?;
        self.change_records(|| files.erase_records(damaged.into_iter()))
    }
}

fn next_state(index: &Index<'_>) -> State {
    let counts = std::array::from_fn(|place| index.root(COUNTS.nth(place as u64)));
    State { generation: index.root(GENERATION) + 1, counts, ..State::new(index.budgets()) }
}

/// The keys whose parts or age the disk lacks, or with `is_rewrite` all, the newest first.
fn dirty_keys(mut index: Index<'_>, is_rewrite: bool) -> Result<Vec<Name>> {
    if is_rewrite || index.is(ROOT, NEEDS_RESCAN) {
        index.reset_written(true);
    }
    index.set_root(NEEDS_RESCAN, 1);
    for record in index.spaces().filter(|_| is_rewrite) {
        index.set(record, space::IS_RECORDED, 0);
        index.commit();
    }
    let (mut names, mut turn) = (Vec::new(), 0);
    while let Some(key) = index.next_unwritten() {
        if (is_rewrite || index.is(key, entry::IS_DIRTY)) && index.is(key, entry::PARTS) && !index.is_void(key) {
            try_push(&mut names, Name::of(&index, key), "keys")?;
        }
        (index, turn) = (index.make_way(turn)?, turn + 1);
    }
    drop(index);
    names.sort_unstable_by_key(|name| Reverse(name.used_at));
    // A key that was used again meanwhile is listed twice, and one batch must not write it twice.
    let mut seen = HashSet::new();
    let is_first: Vec<bool> = names.iter().map(|name| seen.insert((&name.space, &name.key))).collect();
    Ok(names.into_iter().zip(is_first).filter_map(|(name, is_first)| is_first.then_some(name)).collect())
}

/// Each still needs its draft.
fn unwritten_parts<'a>(index: &Index<'_>, name: &'a Name) -> Vec<Outgoing<'a>> {
    let outgoing = |part: Ref| Outgoing {
        name,
        part,
        number: index.get(part, part::SUM),
        bytes: index.form_of(part).bytes(),
        rooms: index.rooms(index.get(part, part::ROOMS)),
        draft: 0,
        extents: Extents::new(),
    };
    let parts = name.find(index).into_iter().flat_map(|key| index.parts_of(key));
    parts.filter(|&part| !index.is_in(Level::Disk, part)).map(outgoing).collect()
}

fn add_space_records(index: &Index<'_>, record: Ref, records: &mut Vec<(u64, Record)>) {
    let (id, description) = (index.get(record, space::ID), index.description_of(record));
    for (piece, placed) in index.extents(index.get(record, space::SLOTS)).into_iter().enumerate() {
        records.push((placed.slot, Record::of_space(id, description.0, piece).sealed_for(placed.slot)));
    }
}

fn add_key_records(index: &Index<'_>, key: Ref, records: &mut Vec<(u64, Record)>) {
    let space_id = index.get(index.get(key, entry::SPACE), space::ID);
    let age = (index.get(key, entry::USED_AT), index.get(key, entry::REUSES));
    for part in index.parts_of(key) {
        let name =
            PartName { space_id, key: index.name_of(key), form: index.form_of(part), sum: index.get(part, part::SUM) };
        let (record, mut offset) = (Record::of_part(name, age), 0);
        for placed in index.extents(index.get(part, part::EXTENTS)) {
            records.push((placed.slot, record.with_extent(placed.sectors.clone(), offset).sealed_for(placed.slot)));
            offset += placed.sectors.end - placed.sectors.start;
        }
    }
}

impl Shared {
    /// A draft with `bytes` of the disk in at least so many extents, or `None` if only keys that are held, or were used
    /// after `used_at`, could make room. `erase` has the retired extents erased.
    pub fn reserve_on_disk(
        &self,
        drafts: &mut Leases<&Shared>,
        (bytes, slots): (u64, usize),
        used_at: u64,
        erase: impl Fn() -> Result<()>,
    ) -> Result<Option<Ref>> {
        let mut index = self.lock()?;
        let Some(draft) = drafts.add(index.new_lease(Kind::Extents, 0, false)) else { return Ok(None) };
        loop {
            match index.extend_on_disk(draft, index.sectors_for(bytes), slots, used_at) {
                Search::Found => return Ok(Some(draft)),
                Search::NoRoom => {
                    drafts.release_last(&index);
                    return Ok(None);
                }
                Search::AwaitsErasure => {
                    drop(index);
                    erase()?;
                    index = self.lock()?;
                }
            }
        }
    }
}
