//! What the disk's writer does to the file of blocks: it finds room for parts, and copies them there from memory.

use super::files::staged_bytes;
use super::format::{SPACE_PIECES, checksum};
use super::name::Name;
use super::records;
use crate::error::{Error, Result, try_collect, try_push};
use crate::io::queue::Direction;
use crate::memory::{AllocateOptions, Buffer, Tier};
use crate::store::index::arena::{Index, NONE, Ref};
use crate::store::index::extents::Extents;
use crate::store::index::keys::Level;
use crate::store::index::order::Cursor;
use crate::store::index::records::{lease, part, space};
use crate::store::index::rooms::Rooms;
use crate::store::index::root::{PROGRESS, ROOT};
use crate::store::leases::Leases;
use crate::store::shared::Shared;
use crate::store::space::Digest;
use crate::store::stats::Count;

/// Parts are staged and written together up to this size, or this count of keys.
const BATCH_BYTES: u64 = 16 << 20;
const BATCH_KEYS: usize = 2048;

/// A part on its way to the disk.
struct Outgoing<'a> {
    name: &'a Name,
    part: Ref,
    /// Its checksum, or the number that it has until it is written.
    sum: u64,
    bytes: u64,
    rooms: Rooms,
    draft: Ref,
    extents: Extents,
}

impl<'a> Outgoing<'a> {
    fn of(index: &Index<'_>, name: &'a Name, part: Ref) -> Self {
        Self {
            name,
            part,
            sum: index.get(part, part::SUM),
            bytes: index.form_of(part).bytes(),
            rooms: index.rooms(index.get(part, part::ROOMS)),
            draft: NONE,
            extents: index.extents(index.get(part, part::EXTENTS)),
        }
    }
}

pub(super) struct PartWriter<'a> {
    shared: &'a Shared,
    staging: Option<Buffer>,
}

impl<'a> PartWriter<'a> {
    pub fn new(shared: &'a Shared) -> Self {
        Self { shared, staging: None }
    }

    fn staging(&mut self, bytes: u64) -> Result<&mut [u8]> {
        let staging = match self.staging.take().filter(|staging| staging.bytes() >= bytes) {
            Some(staging) => staging,
            None => Buffer::allocate(None, Tier::System, bytes + bytes / 4, &AllocateOptions::default(), 1)?,
        };
        // SAFETY: the buffer has these bytes, and is borrowed for as long as they are.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.staging.insert(staging).as_ptr(), bytes as usize) })
    }

    /// A draft with this much of the disk, for a key that was last used at `used_at`.
    fn reserve(&self, drafts: &mut Leases<&Shared>, bytes: u64, slots: usize, used_at: u64) -> Result<Option<Ref>> {
        self.shared.reserve_on_disk(drafts, (bytes, slots), used_at, || records::erase(self.shared))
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

    /// Writes the parts that the disk lacks, of some of the first keys. It gives their count, and the bytes.
    ///
    /// If some parts fail, the others stay written, so that neither a bad sector nor a full disk stops them all.
    pub fn write_batch(&mut self, names: &[Name]) -> Result<(usize, u64)> {
        let (mut drafts, mut batch, mut keys, mut bytes) = (Leases::new(self.shared), Vec::new(), 0, 0);
        while keys < names.len().min(BATCH_KEYS) && bytes < BATCH_BYTES {
            let name = &names[keys];
            self.give_slots(&name.space)?;
            let parts = unwritten_parts(&self.shared.lock()?, name);
            for mut outgoing in parts {
                let Some(draft) = self.reserve(&mut drafts, outgoing.bytes, 1, name.used_at)? else { break };
                let index = self.shared.lock()?;
                (outgoing.draft, outgoing.extents) = (draft, index.extents(index.get(draft, lease::DRAFT)));
                bytes += staged_bytes(&outgoing.extents);
                try_push(&mut batch, outgoing, "parts")?;
            }
            keys += 1;
        }
        let sums = self.write_parts(&batch, bytes)?;
        let index = self.shared.lock()?;
        for (outgoing, sum) in batch.iter().zip(&sums) {
            // A part that is not on disk keeps its rooms for as long as it is there, so the right bytes were read.
            if let (Some(key), Ok(sum)) = (outgoing.name.find_part(&index, outgoing.part, outgoing.sum), sum) {
                index.set(outgoing.part, part::SUM, *sum);
                index.attach(Level::Disk, key, outgoing.part, index.take(outgoing.draft, lease::DRAFT));
                index.rewind(Cursor::Disk, key);
                index.rewind(Cursor::Memory, key);
                index.commit();
            }
        }
        index.add(ROOT, PROGRESS, 1);
        drafts.release(&index);
        sums.into_iter().try_for_each(|sum| sum.map(drop)).map(|()| (keys, bytes))
    }

    /// It gives the checksum of each, or its failure.
    fn write_parts(&mut self, batch: &[Outgoing<'_>], bytes: u64) -> Result<Vec<Result<u64>>> {
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        let (shared, buffer) = (self.shared, self.staging(bytes)?);
        let (mut sums, mut rest) = (Vec::new(), &mut *buffer);
        for outgoing in batch {
            let staged;
            (staged, rest) = rest.split_at_mut(staged_bytes(&outgoing.extents) as usize);
            sums.push(stage(shared, outgoing, staged));
        }
        let parts = batch.iter().map(|outgoing| &outgoing.extents[..]);
        let failures = shared.files.carry(Direction::Write, buffer, parts, &|errand| errand());
        try_collect(sums.into_iter().zip(failures).map(|(sum, failure)| written(failure).map(|()| sum)), "parts")
    }

    /// After a failed flush: writes again each of a key's parts that has sectors, but no record yet. Only the writer
    /// frees those, so they stay the part's meanwhile. The key is dropped if no tier has the right bytes any more.
    pub fn write_again(&mut self, name: &Name) -> Result<()> {
        let (shared, index) = (self.shared, self.shared.lock()?);
        let parts = name.find(&index).into_iter().flat_map(|key| index.parts_of(key));
        let parts: Vec<_> = parts.map(|part| Outgoing::of(&index, name, part)).collect();
        index.add(ROOT, PROGRESS, 1);
        drop(index);
        for outgoing in parts.iter().filter(|outgoing| !outgoing.extents.is_empty()) {
            if shared.files.has_record(outgoing.extents[0].slot) {
                continue;
            }
            let staged = self.staging(staged_bytes(&outgoing.extents))?;
            let carry = |direction, staged: &mut [u8]| {
                shared.files.carry(direction, staged, [&outgoing.extents[..]].into_iter(), &|errand| errand()).remove(0)
            };
            let is_in_memory = !outgoing.rooms.is_empty() && stage(shared, outgoing, staged) == outgoing.sum;
            let is_at_hand = is_in_memory
                || carry(Direction::Read, staged).is_none()
                    && checksum(&staged[..outgoing.bytes as usize]) == outgoing.sum;
            if is_at_hand {
                written(carry(Direction::Write, staged))?;
                continue;
            }
            let index = shared.lock()?;
            if let Some(key) = name.find_part(&index, outgoing.part, outgoing.sum) {
                index.count(Count::DamagedKeys, 1);
                index.drop_key(key);
            }
        }
        Ok(())
    }
}

fn written(failure: Option<std::io::Error>) -> Result<()> {
    failure.map_or(Ok(()), |cause| Err(Error::io("cannot write its blocks", cause)))
}

/// Copies a part from memory, pads it, and gives its checksum.
fn stage(shared: &Shared, outgoing: &Outgoing<'_>, staged: &mut [u8]) -> u64 {
    let (payload, padding) = staged.split_at_mut(outgoing.bytes as usize);
    shared.read_rooms(&outgoing.rooms, payload);
    padding.fill(0);
    checksum(payload)
}

/// Each still needs its draft.
fn unwritten_parts<'a>(index: &Index<'_>, name: &'a Name) -> Vec<Outgoing<'a>> {
    let outgoing = |part: Ref| {
        // One that was on disk before still has its checksum, which a part that takes its place may have too.
        index.set(part, part::SUM, index.tick(1));
        index.commit();
        Outgoing::of(index, name, part)
    };
    let parts = name.find(index).into_iter().flat_map(|key| index.parts_of(key));
    parts.filter(|&part| !index.is_in(Level::Disk, part)).map(outgoing).collect()
}
