//! Checks all that a store has on disk, beside the processes that use it.

use std::io;
use std::time::Duration;

use super::disk::files::staged_bytes;
use super::disk::format::{State, checksum, has_preamble};
use super::disk::name::Name;
use super::disk::records;
use super::index::arena::{Index, Ref};
use super::index::extents::Extents;
use super::index::records::{entry, part};
use super::index::root::{BUCKETS, NEEDS_REWRITE, ROOT};
use super::shared::Shared;
use super::stats::{Count, Stats};
use super::wishes::Wish;
use crate::error::{Error, Result, error};
use crate::io::queue::Direction;
use crate::memory::{AllocateOptions, Buffer, Tier};

const BATCH_BYTES: u64 = 32 << 20;
const BATCH_BUCKETS: u64 = 2048;
/// A record that is being written can read as damaged, but not for this long.
const SETTLING: Duration = Duration::from_millis(100);

/// What [`super::Store::verify`] found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verification {
    /// The parts of keys that were read.
    pub parts: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Those of them that are damaged, or could not be read.
    pub damaged_parts: u64,
    /// The records of the index file that are damaged, and one more if its header is.
    pub damaged_records: u64,
}

struct OnDisk {
    name: Name,
    part: Ref,
    sum: u64,
    bytes: u64,
    extents: Extents,
}

pub(super) fn run(store: &Shared, repair: bool, progress: &mut dyn FnMut(u64, u64)) -> Result<Verification> {
    let all_bytes = Stats::read(&store.lock()?).disk_block_bytes;
    let damaged_records = damaged_records(store).map_err(|cause| store.blame(cause))?;
    let (mut found, mut bucket, mut staging) =
        (Verification { damaged_records, ..Default::default() }, 0, None::<Buffer>);
    progress(0, all_bytes);
    while let Some(batch) = next_batch(store.lock()?, &mut bucket) {
        let bytes = batch.iter().map(|part| staged_bytes(&part.extents)).sum::<u64>();
        let buffer = match staging.take().filter(|buffer| buffer.bytes() >= bytes) {
            Some(buffer) => buffer,
            None => Buffer::allocate(None, Tier::System, bytes.max(2 * BATCH_BYTES), &AllocateOptions::default(), 1)?,
        };
        // SAFETY: the buffer has these bytes, and is this thread's alone.
        let buffer = unsafe { std::slice::from_raw_parts_mut(staging.insert(buffer).as_ptr(), bytes as usize) };
        let failures =
            store.files.carry(Direction::Read, buffer, batch.iter().map(|part| &part.extents[..]), &|errand| errand());
        let mut offset = 0;
        for (part, failure) in batch.iter().zip(failures) {
            let is_sound = failure.is_none() && checksum(&buffer[offset..][..part.bytes as usize]) == part.sum;
            found.damaged_parts += u64::from(!is_sound && note_damage(store, part, failure, repair)?);
            (found.parts, found.bytes) = (found.parts + 1, found.bytes + part.bytes);
            offset += staged_bytes(&part.extents) as usize;
        }
        progress(found.bytes, all_bytes.max(found.bytes));
    }
    if repair && found.damaged_parts + found.damaged_records > 0 {
        mend(store, found.damaged_records > 0)?;
    }
    Ok(found)
}

/// Makes the dropping of damaged keys durable, and has a damaged index file written anew.
fn mend(store: &Shared, is_index_damaged: bool) -> Result<()> {
    if store.budgets.disk_bytes == 0 {
        // With no disk tier, no process serves a flush.
        let busy = || Err(error!(Busy, "another process is writing its index; try again"));
        let erased = store.index.presence.as_writer(|| records::erase_damage(store));
        return erased.unwrap_or_else(busy).map_err(|cause| store.blame(cause));
    }
    let index = store.lock()?;
    // A rewrite that is under way may have passed the damage, so one more is asked for.
    if is_index_damaged && index.root(NEEDS_REWRITE) < 2 {
        index.add(ROOT, NEEDS_REWRITE, 1);
    }
    store.ask(index, Wish::Flush)
}

fn damaged_records(store: &Shared) -> Result<u64> {
    let look = || {
        let header = store.files.read_header()?;
        let has_header = has_preamble(&header) == Ok(true) && State::newest(&header).is_some();
        Ok::<_, Error>((has_header, store.files.damaged_slots()?))
    };
    let (had_header, first) = look()?;
    if had_header && first.is_empty() {
        return Ok(0);
    }
    std::thread::sleep(SETTLING);
    let (has_header, second) = look()?;
    let lasting = second.iter().filter(|slot| first.binary_search(slot).is_ok()).count();
    Ok(lasting as u64 + u64::from(!had_header && !has_header))
}

/// The parts on disk of the keys in the next buckets, or `None` after the last.
fn next_batch(index: Index<'_>, bucket: &mut u64) -> Option<Vec<OnDisk>> {
    let (first, end, mut batch, mut bytes) = (*bucket, index.root(BUCKETS), Vec::new(), 0);
    while *bucket < end.min(first + BATCH_BUCKETS) && bytes < BATCH_BYTES {
        for key in index.entries_in(*bucket).filter(|&entry| index.is(entry, entry::SPACE) && !index.is_void(entry)) {
            for part in index.parts_of(key).filter(|&part| index.is(part, part::EXTENTS)) {
                let (sum, extents) = (index.get(part, part::SUM), index.extents(index.get(part, part::EXTENTS)));
                bytes += staged_bytes(&extents);
                batch.push(OnDisk {
                    name: Name::of(&index, key),
                    part,
                    sum,
                    bytes: index.form_of(part).bytes(),
                    extents,
                });
            }
        }
        *bucket += 1;
    }
    batch.sort_unstable_by_key(|part| part.extents[0].sectors.start);
    (first < end).then_some(batch)
}

/// Says whether a part that read wrong is still where it was, and so is damaged. A repair drops its key then.
fn note_damage(store: &Shared, part: &OnDisk, failure: Option<io::Error>, repair: bool) -> Result<bool> {
    let index = store.lock()?;
    let is_unmoved = |_: &Ref| index.extents(index.get(part.part, part::EXTENTS)) == part.extents;
    let Some(key) = part.name.find_part(&index, part.part, part.sum).filter(is_unmoved) else { return Ok(false) };
    index.count(Count::DiskErrors, failure.is_some_and(|cause| cause.kind() != io::ErrorKind::UnexpectedEof).into());
    if repair {
        index.count(Count::DamagedKeys, 1);
        index.drop_key(key);
    }
    Ok(true)
}
