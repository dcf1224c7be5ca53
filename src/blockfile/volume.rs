//! An open block file's table: which version each block holds, and what proves each of its chunks.
//!
//! A writer names the new version in the block's own record, writes chunks, and then records their checksums. A
//! reader accepts a chunk only if its record names that version and its bytes give that checksum. Neither depends on
//! the order in which writes reach the disk, so nothing waits for the disk except a flush.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use xxhash_rust::xxh3::xxh3_64;

use super::device::Channel;
use super::geometry::{Chunk, Geometry, HEAD, LAYER, RECORD};
use super::header::{HEADER_BYTES, Header};
use super::open::WriteLock;
use super::record::{Place, RawRecord, Record, Version};
use crate::error::{Error, Result, error, require, try_collect, try_vec};
use crate::sync::{Mutex, RwLock};

/// A listing reads about this many records at a time.
const LISTING_RECORDS: usize = 8192;
/// Blocks share this many locks.
const STRIPES: usize = 64;

/// One file, opened once for its header and table and once for its payloads.
pub(super) struct Devices {
    pub table: Channel,
    pub payload: Arc<Channel>,
    pub writable: bool,
    pub _lock: Option<WriteLock>,
}

/// What the table says of a block. Its payload may still turn out to be damaged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockState {
    /// Never written, or discarded.
    Empty,
    /// Every part was written, with this tag if any.
    Complete(Option<u64>),
    /// Some parts of its latest write are missing.
    Incomplete(Option<u64>),
    /// Its records are damaged.
    Damaged,
}

/// A check that a test takes out, to show that the crash simulator then finds wrong blocks.
#[cfg(test)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Check {
    Payload,
    Version,
}

pub(super) struct Volume {
    pub devices: Devices,
    pub header: Header,
    pub geometry: Geometry,
    /// On ext4 a buffered write waits for the file's direct I/O to drain (`file_write`). So records are written in
    /// bursts, and a burst holds this against new payload I/O, to wait only once. No promise depends on it.
    pub gate: RwLock<()>,
    /// Starts at random, so that no generation of an earlier run comes up again.
    next_generation: AtomicU64,
    /// Held to read or change a block's own record.
    stripes: [Mutex<()>; STRIPES],
    #[cfg(test)]
    pub without: Option<Check>,
}

impl Volume {
    pub fn new(devices: Devices, header: Header, geometry: Geometry, first_generation: u64) -> Self {
        Self {
            devices,
            header,
            geometry,
            gate: RwLock::new(()),
            next_generation: first_generation.into(),
            stripes: [const { Mutex::new(()) }; STRIPES],
            #[cfg(test)]
            without: None,
        }
    }

    /// Reads and checks the header of a file of `length` bytes.
    pub fn open(devices: Devices, length: u64, identity: Option<&str>, first_generation: u64) -> Result<Self> {
        let read = |range: Range<u64>| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let result = devices.table.read(&mut bytes, range.start);
            result.map(|()| bytes).map_err(|cause| Error::io("cannot read it", cause))
        };
        let header = Header::decode(&read(0..length.min(HEADER_BYTES as u64))?)?;
        let geometry = Geometry::new(header.dimensions);
        let geometry = geometry.map_err(|cause| error!(Corrupt, "its header is impossible: {cause}"))?;
        if length < geometry.file_bytes {
            let needed = geometry.file_bytes;
            return Err(error!(Corrupt, "truncated: it has {length} bytes, but its header describes {needed}"));
        }
        if let Some(identity) = identity {
            require!(
                identity == header.identity,
                "identity is {identity:?}, but the file was created for {:?}; use another file, or overwrite this one",
                header.identity
            );
        }
        if read(geometry.table_padding())?.iter().any(|&byte| byte != 0) {
            return Err(error!(Corrupt, "the end of its table is damaged; create the file again"));
        }
        Ok(Self::new(devices, header, geometry, first_generation))
    }

    /// Starts a write, and returns the version for its chunks. Only a partial write under the block's present tag
    /// joins the present version; any other voids what the block holds.
    pub fn begin(&self, block: u64, tag: Option<u64>, whole: bool) -> Result<Version> {
        let _guard = self.stripe(block).lock();
        if !whole
            && let Record::Sealed { version, .. } = self.records(block, 0..1)?[0]
            && version.tag == tag
        {
            return Ok(version);
        }
        let version = Version::new(self.next_generation.fetch_add(1, Relaxed), tag);
        self.put(block, 0, &[self.place(block, 0).encode(version, 0)])?;
        Ok(version)
    }

    /// Records the checksums of neighbouring chunks, from `first` on, whose bytes have been written.
    pub fn commit(&self, block: u64, version: Version, first: usize, sums: impl Iterator<Item = u64>) -> Result<()> {
        let records = (first + 1..).zip(sums).map(|(index, sum)| self.place(block, index).encode(version, sum));
        self.put(block, first + 1, &records.collect::<Vec<_>>())
    }

    /// Starts a read: the version that a block holds.
    pub fn version(&self, block: u64) -> Result<Version> {
        let _guard = self.stripe(block).lock();
        match self.records(block, 0..1)?[0] {
            Record::Empty => Err(error!(NotFound, "it was never written, or was discarded")),
            Record::Damaged => Err(error!(Corrupt, "its record is damaged")),
            Record::Sealed { version, .. } => Ok(version),
        }
    }

    /// The checksum that each of `chunks`, which ascend, must have. All must belong to `version`.
    pub fn checksums(&self, block: u64, version: Version, chunks: &[usize]) -> Result<Vec<u64>> {
        let (Some(&first), Some(&last)) = (chunks.first(), chunks.last()) else { return Ok(Vec::new()) };
        let records = self.records(block, first + 1..last + 2)?;
        let checksum = |&chunk: &usize| match records[chunk - first] {
            Record::Sealed { version: held, checksum } if held == version => Ok(checksum),
            #[cfg(test)]
            Record::Sealed { checksum, .. } if self.without == Some(Check::Version) => Ok(checksum),
            Record::Damaged => Err(error!(Corrupt, "the record of {} is damaged", self.name(chunk))),
            _ => Err(error!(NotFound, "it is incomplete: {} are missing from its latest write", self.name(chunk))),
        };
        chunks.iter().map(checksum).collect()
    }

    /// Checks a chunk as it was read, padding included.
    pub fn prove(&self, chunk: usize, stored: &[u8], expected: u64) -> Result<()> {
        #[cfg(test)]
        if self.without == Some(Check::Payload) {
            return Ok(());
        }
        match xxh3_64(stored) == expected {
            true => Ok(()),
            false => Err(error!(Corrupt, "it is damaged: {} do not match their checksum", self.name(chunk))),
        }
    }

    /// The state of each of `blocks`, from the table alone.
    pub fn list(&self, blocks: Range<u64>) -> Result<Vec<BlockState>> {
        let mut states = try_vec((blocks.end - blocks.start) as usize, "block states")?;
        let entry = self.geometry.entry_records();
        let step = LISTING_RECORDS.div_ceil(entry);
        for first in blocks.clone().step_by(step) {
            let raw = self.get(first, 0, entry * step.min((blocks.end - first) as usize))?;
            states.extend((first..).zip(raw.chunks(entry)).map(|(block, raw)| self.state(block, raw)));
        }
        Ok(states)
    }

    fn state(&self, block: u64, raw: &[RawRecord]) -> BlockState {
        let mut records = raw.iter().enumerate().map(|(index, raw)| self.place(block, index).decode(raw));
        let mut state = match records.next() {
            Some(Record::Sealed { version, .. }) => Some((version, true)),
            Some(Record::Empty) => None,
            _ => return BlockState::Damaged,
        };
        let mut orphans = false;
        for record in records {
            match (record, &mut state) {
                (Record::Damaged, _) => return BlockState::Damaged,
                (Record::Sealed { version, .. }, Some((present, _))) if version == *present => {}
                (_, Some((_, complete))) => *complete = false,
                (record, None) => orphans |= record != Record::Empty,
            }
        }
        match state {
            Some((version, true)) => BlockState::Complete(version.tag),
            Some((version, false)) => BlockState::Incomplete(version.tag),
            None if orphans => BlockState::Incomplete(None),
            None => BlockState::Empty,
        }
    }

    pub fn discard(&self, block: u64) -> Result<()> {
        let _guard = self.stripe(block).lock();
        self.put(block, 0, &vec![RawRecord::default(); self.geometry.entry_records()])
    }

    /// Makes every finished write and discard last through a power cut.
    pub fn flush(&self) -> Result<()> {
        if self.devices.writable { self.devices.table.flush() } else { Ok(()) }
    }

    fn stripe(&self, block: u64) -> &Mutex<()> {
        &self.stripes[block as usize % STRIPES]
    }

    fn place(&self, block: u64, index: usize) -> Place {
        Place { file_id: self.header.file_id, block, index }
    }

    fn name(&self, chunk: usize) -> String {
        let Chunk { region, .. } = &self.geometry.chunks[chunk];
        format!("layers {:?}, heads {:?}", region.0[LAYER], region.0[HEAD])
    }

    fn records(&self, block: u64, indices: Range<usize>) -> Result<Vec<Record>> {
        let raw = self.get(block, indices.start, indices.len())?;
        Ok(indices.zip(&raw).map(|(index, raw)| self.place(block, index).decode(raw)).collect())
    }

    fn get(&self, block: u64, first: usize, count: usize) -> Result<Vec<RawRecord>> {
        let mut raw = try_collect(std::iter::repeat_n([0; RECORD as usize], count), "records")?;
        let result = self.devices.table.read(raw.as_flattened_mut(), self.geometry.record_offset(block, first));
        result.map(|()| raw).map_err(|cause| Error::io("cannot read its records", cause))
    }

    fn put(&self, block: u64, first: usize, raw: &[RawRecord]) -> Result<()> {
        let result = self.devices.table.write(raw.as_flattened(), self.geometry.record_offset(block, first));
        result.map_err(|cause| Error::io("cannot write its records", cause))
    }
}
