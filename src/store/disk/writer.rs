//! Writes the disk behind the memory tier. One process does so at a time, and any other takes over if it dies.
//!
//! A part's bytes are durable before its record is written, and a record's erasure before its sectors are used again.
//! So after a power cut every record names whole bytes of its own. The writer pins nothing, lest a stalled disk keep
//! memory from being evicted: it finds each key again by name, and drops what it wrote for one that is gone.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::name::Name;
use super::parts::PartWriter;
use super::records;
use crate::error::{Result, error, try_collect, try_push};
use crate::store::index::arena::Index;
use crate::store::index::records::{entry, space};
use crate::store::index::root::{HAS_LOST_WRITES, NEEDS_RESCAN, NEEDS_REWRITE, ROOT, SERVED, WANTED};
use crate::store::shared::Shared;
use crate::store::wishes::Wish;

/// Records follow after this much, or this many keys, since they cost two flushes of the disk.
const GROUP_BYTES: u64 = 512 << 20;
const GROUP_KEYS: usize = 1 << 16;

pub(crate) struct Writer<'a> {
    shared: &'a Shared,
    parts: PartWriter<'a>,
}

impl<'a> Writer<'a> {
    /// The caller must be the disk's one writer.
    pub fn new(shared: &'a Shared) -> Self {
        Self { shared, parts: PartWriter::new(shared) }
    }

    /// Makes durable all that was put or used before now, the newest first. What is evicted meanwhile is shed.
    pub fn write_dirty(&mut self) -> Result<()> {
        let index = self.shared.lock()?;
        let (ticket, is_rewrite) = (index.root(Wish::Flush.of(WANTED)), index.is(ROOT, NEEDS_REWRITE));
        let has_lost_writes = index.is(ROOT, HAS_LOST_WRITES);
        let names = dirty_keys(index, is_rewrite)?;
        if has_lost_writes {
            names.iter().try_for_each(|name| self.parts.write_again(name))?;
            self.shared.lock()?.set_root(HAS_LOST_WRITES, 0);
        }
        if is_rewrite {
            records::erase_damage(self.shared)?;
        }
        let mut rest = &names[..];
        while !rest.is_empty() {
            let written = self.write_group(rest);
            // If the disk is full, the keys that it has still get their records.
            records::write(self.shared, written.as_ref().map_or(rest, |&count| &rest[..count]))?;
            rest = &rest[written?..];
        }
        records::erase(self.shared)?;
        let index = self.shared.lock()?;
        index.set_root(NEEDS_RESCAN, 0);
        index.subtract(ROOT, NEEDS_REWRITE, is_rewrite.into());
        index.set_root(Wish::Flush.of(SERVED), ticket);
        Ok(())
    }

    /// Writes the parts of some of the first keys, and gives their count.
    fn write_group(&mut self, names: &[Name]) -> Result<usize> {
        let (mut keys, mut bytes) = (0, 0);
        while keys < names.len().min(GROUP_KEYS) && bytes < GROUP_BYTES {
            let (batch_keys, batch_bytes) = self.parts.write_batch(&names[keys..])?;
            (keys, bytes) = (keys + batch_keys, bytes + batch_bytes);
            self.serve_erasure()?;
        }
        Ok(keys)
    }

    /// Erases the retired extents if somebody waits for that.
    pub fn serve_erasure(&self) -> Result<()> {
        if Wish::Erasure.is_open(&self.shared.lock()?) { records::erase(self.shared) } else { Ok(()) }
    }

    /// For a process that closes the store: has the header say that any bad record is damage.
    pub fn settle(&self) -> Result<()> {
        records::settle(self.shared)
    }
}

/// The keys whose parts or age the disk lacks, or with `is_rewrite` all, the newest first.
fn dirty_keys(mut index: Index<'_>, is_rewrite: bool) -> Result<Vec<Name>> {
    if is_rewrite || index.is(ROOT, NEEDS_RESCAN) {
        index.reset_written(true);
    }
    index.set_root(NEEDS_RESCAN, 1);
    index.begin_pass();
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
    seen.try_reserve(names.len()).map_err(|_| error!(OutOfMemory, "out of memory for {} keys", names.len()))?;
    let mut is_first = try_collect(names.iter().map(|name| seen.insert((&name.space, &name.key))), "keys")?.into_iter();
    names.retain(|_| is_first.next() == Some(true));
    Ok(names)
}
