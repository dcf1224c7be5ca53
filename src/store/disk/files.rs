//! Reads and writes of a store's two open files.

use std::io;
use std::sync::Arc;

use super::format::{HEADER_BYTES, MOST_SLOTS, RECORD_BYTES, Record, SECTOR_BYTES, State};
use crate::error::{Error, Result, try_collect, try_gather, try_push, try_vec};
use crate::io::channel::Channel;
use crate::io::queue::{Direction, Extent, Queue};
use crate::schedule::task::Errand;
use crate::store::index::extents::Placed;
use crate::sync::UninheritedFile;

/// The most records in one write.
const RUN_RECORDS: usize = 8192;
/// Neighbouring parts are joined into reads and writes of up to this size, of which several are in flight.
const JOINED_BYTES: usize = 1 << 20;

pub(crate) struct Files {
    pub index: Channel,
    pub blocks: Arc<Channel>,
    /// What `index` is open on.
    pub index_file: Arc<UninheritedFile>,
}

/// What a part takes of a buffer that it passes through.
pub(crate) fn staged_bytes(extents: &[Placed]) -> u64 {
    extents.iter().map(|placed| placed.sectors.end - placed.sectors.start).sum::<u64>() * SECTOR_BYTES
}

impl Files {
    fn index_bytes(&self) -> Result<u64> {
        Ok(self.index_file.metadata().map_err(|cause| Error::io("cannot examine its index", cause))?.len())
    }

    /// How many slots the index file has. A power cut may have left only some of the last, and the rest reads as zeros.
    pub fn slots(&self) -> Result<u64> {
        Ok(self.index_bytes()?.saturating_sub(HEADER_BYTES).div_ceil(RECORD_BYTES))
    }

    /// As much of the header as there is.
    pub fn read_header(&self) -> Result<Vec<u8>> {
        let mut header = vec![0; self.index_bytes()?.min(HEADER_BYTES) as usize];
        self.index.read(&mut header, 0).map_err(|cause| Error::io("cannot read its index", cause))?;
        Ok(header)
    }

    /// Calls `visit` with the records of one run of slots after another, and the first slot of each.
    fn each_run(
        &self,
        slots: u64,
        mut visit: impl FnMut(u64, &[[u8; RECORD_BYTES as usize]]) -> Result<()>,
    ) -> Result<()> {
        let empty = std::iter::repeat_n(Record::EMPTY.0, RUN_RECORDS.min(slots as usize));
        let (length, mut run) = (self.index_bytes()?, try_collect(empty, "records")?);
        for first in (0..slots).step_by(RUN_RECORDS) {
            let run = &mut run[..RUN_RECORDS.min((slots - first) as usize)];
            let (bytes, offset) = (run.as_flattened_mut(), HEADER_BYTES + first * RECORD_BYTES);
            let (present, missing) = bytes.split_at_mut(bytes.len().min(length.saturating_sub(offset) as usize));
            missing.fill(0);
            let read = self.index.read(present, offset);
            read.map_err(|cause| Error::io("cannot read its index", cause))?;
            visit(first, run)?;
        }
        Ok(())
    }

    /// The slots that are not empty, and hold no valid record.
    pub fn damaged_slots(&self) -> Result<Vec<u64>> {
        let mut damaged = Vec::new();
        self.each_run(self.slots()?.min(MOST_SLOTS), |first, run| {
            let records = (first..).zip(run.iter().copied().map(Record));
            let is_damaged = |(slot, record): &(u64, Record)| !record.is_empty() && !record.is_valid(*slot);
            records.filter(is_damaged).try_for_each(|(slot, _)| try_push(&mut damaged, slot, "slots"))
        })?;
        Ok(damaged)
    }

    /// Those of the first `count` slots.
    pub fn read_records(&self, count: u64) -> Result<Vec<Record>> {
        let mut records = try_vec(count as usize, "records")?;
        self.each_run(count, |_, run| {
            records.extend(run.iter().copied().map(Record));
            Ok(())
        })?;
        Ok(records)
    }

    /// A slot that cannot be read has none.
    pub fn has_record(&self, slot: u64) -> bool {
        let mut record = Record::EMPTY;
        self.index.read(&mut record.0, HEADER_BYTES + slot * RECORD_BYTES).is_ok() && record.is_valid(slot)
    }

    /// Writes each record to its slot, as it is.
    pub fn write_records(&self, mut records: Vec<(u64, Record)>) -> Result<()> {
        records.sort_unstable_by_key(|&(slot, _)| slot);
        for run in records.chunk_by(|a, b| a.0 + 1 == b.0).flat_map(|run| run.chunks(RUN_RECORDS)) {
            let bytes = try_collect(run.iter().map(|(_, record)| record.0), "records")?;
            self.write_index(bytes.as_flattened(), HEADER_BYTES + run[0].0 * RECORD_BYTES)?;
        }
        Ok(())
    }

    pub fn erase_records(&self, slots: impl Iterator<Item = u64>) -> Result<()> {
        self.write_records(try_gather(slots.map(|slot| (slot, Record::EMPTY)), "records")?)
    }

    pub fn write_state(&self, state: &State) -> Result<()> {
        self.write_index(&state.to_page(), state.offset())
    }

    pub fn write_index(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.index.write(bytes, offset).map_err(|cause| Error::io("cannot write its index", cause))
    }

    /// A failure is not kept, as a channel keeps it, so a store recovers with its disk. But no later flush makes up for
    /// it: what it should have covered must be written again.
    pub fn flush_index(&self) -> Result<()> {
        self.index.device().sync().map_err(|cause| Error::io("cannot flush its index", cause))
    }

    /// The same for the file of blocks.
    pub fn flush_blocks(&self) -> Result<()> {
        self.blocks.device().sync().map_err(|cause| Error::io("cannot flush its blocks", cause))
    }

    /// Moves parts, which follow each other in `buffer`, between that and the disk. It gives the failure of each.
    pub fn carry<'a>(
        &self,
        direction: Direction,
        buffer: &mut [u8],
        parts: impl Iterator<Item = &'a [Placed]>,
        send: &dyn Fn(Errand),
    ) -> Vec<Option<io::Error>> {
        let (mut extents, mut ends, mut used) = (Vec::<Extent>::new(), Vec::new(), 0);
        let (base, capacity) = (buffer.as_mut_ptr(), buffer.len());
        for part in parts {
            for Placed { sectors, .. } in part {
                let (offset, length) =
                    (sectors.start * SECTOR_BYTES, ((sectors.end - sectors.start) * SECTOR_BYTES) as usize);
                match extents.last_mut() {
                    Some(last)
                        if last.offset + last.length as u64 == offset && last.length + length <= JOINED_BYTES =>
                    {
                        last.length += length;
                    }
                    _ => extents.push(Extent { memory: base.wrapping_add(used), length, offset, label: used }),
                }
                used += length;
            }
            ends.push(used);
        }
        assert!(used <= capacity);
        let queue = Queue::new(self.blocks.clone(), send);
        // SAFETY: the extents are separate stretches of `buffer`, which is borrowed until the fence has passed.
        let (mut fence, batch) = unsafe { queue.start(direction, extents) };
        _ = fence.wait(None);

        let mut failures: Vec<_> = ends.iter().map(|_| None).collect();
        for (Extent { label: start, length, .. }, cause) in batch.take_failures() {
            let hit = ends.partition_point(|&end| end <= start)..=ends.partition_point(|&end| end < start + length);
            let again = || cause.raw_os_error().map_or_else(|| cause.kind().into(), io::Error::from_raw_os_error);
            failures[hit].fill_with(|| Some(again()));
        }
        failures
    }
}
