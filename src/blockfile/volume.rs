//! An open block file's table: which version each block holds, and what proves each of its chunks.
//!
//! A writer names the new version in the block's own record, writes chunks, and then records their checksums. A
//! reader accepts a chunk only if its record names that version and its bytes give that checksum. Neither depends on
//! the order in which writes reach the disk, so nothing waits for the disk except a flush.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use twox_hash::XxHash3_64;

use super::geometry::{Access, Chunk, Geometry, HEAD, LAYER, PAGE, RECORD};
use super::header::{HEADER_BYTES, Header};
use super::record::{Place, RawRecord, Record, Version};
use super::turns::{Bursts, Turns};
use crate::error::{Error, Result, error, require, try_collect, try_vec};
use crate::io::channel::Channel;
use crate::sync::Mutex;

/// A listing reads about this many records at a time.
const LISTING_RECORDS: usize = 8192;
/// Blocks share this many locks.
const STRIPES: usize = 64;
/// A discard holds up other work for this many blocks at a time.
const DISCARD_BURST: usize = 256;
/// How often damaged records that keep changing are read again.
const MOST_LOOKS: usize = 8;

/// One file, opened once for its header and table and once for its payloads.
pub(super) struct Devices {
    /// A writer's also holds the file's lock.
    pub table: Arc<Channel>,
    pub payload: Arc<Channel>,
    pub writable: bool,
    /// Tells the file from a copy of it.
    pub inode: u64,
    /// The least that the page cache holds of it.
    pub page_bytes: u64,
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

/// A write that has begun.
#[derive(Clone, Copy)]
pub(super) struct Begun {
    pub version: Version,
    /// Whether records of that version may prove the chunks that it overwrites.
    pub joined: bool,
}

pub(super) struct Volume {
    pub devices: Devices,
    pub header: Header,
    pub geometry: Geometry,
    pub turns: Turns,
    pub bursts: Bursts,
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
            turns: Turns::default(),
            bursts: Bursts::default(),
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

    /// Starts a write, and returns the version for its chunks. A write under the block's present tag joins the present
    /// version; any other voids what the block holds.
    pub fn begin(&self, block: u64, tag: Option<u64>) -> Result<Begun> {
        let _guard = self.stripe(block).lock();
        if tag.is_some()
            && let Record::Sealed { version, .. } = self.records(block, 0..1)?[0]
            && version.tag == tag
        {
            return Ok(Begun { version, joined: true });
        }
        self.begin_version(block, tag)
    }

    fn begin_version(&self, block: u64, tag: Option<u64>) -> Result<Begun> {
        let version = Version::new(self.next_generation.fetch_add(1, Relaxed), tag);
        self.put(block, 0, &[self.place(block, 0).encode(version, 0)])?;
        Ok(Begun { version, joined: false })
    }

    /// Comes before a write that joined a version overwrites neighbouring chunks, from `first` on. Their bytes should
    /// be the same, as their tag is. If they are not, what the write covers is voided first, so that neither a reader
    /// nor a crash finds it half old and half new.
    pub fn void_if_changed(&self, write: &Access, begun: Begun, first: usize, sums: &[u64]) -> Result<Begun> {
        let records = self.records(write.block, first + 1..first + 1 + sums.len())?;
        let differs = |(record, sum): (&Record, &u64)| match *record {
            Record::Sealed { version, checksum } => version == begun.version && checksum != *sum,
            Record::Empty | Record::Damaged => false,
        };
        if !records.iter().zip(sums).any(differs) {
            return Ok(begun);
        }
        if write.region == self.geometry.whole() {
            let _guard = self.stripe(write.block).lock();
            return self.begin_version(write.block, begun.version.tag);
        }
        for run in self.geometry.chunks_in(&write.region).chunk_by(|chunk, next| chunk + 1 == *next) {
            self.put(write.block, run[0] + 1, &vec![RawRecord::default(); run.len()])?;
        }
        Ok(Begun { joined: false, ..begun })
    }

    /// Records the checksums of neighbouring chunks, from `first` on, whose bytes have been written.
    pub fn commit(&self, block: u64, version: Version, first: usize, sums: impl Iterator<Item = u64>) -> Result<()> {
        let records = (first + 1..).zip(sums).map(|(index, sum)| self.place(block, index).encode(version, sum));
        self.put(block, first + 1, &records.collect::<Vec<_>>())
    }

    /// Fetches the records of these blocks together. One by one, each that is not cached would wait behind the payloads
    /// in flight, while its thread started no more (`file_read`).
    pub fn prefetch_records(&self, blocks: impl Iterator<Item = u64>) {
        let pages = |block| {
            let (start, end) = (self.geometry.record_offset(block, 0), self.geometry.record_offset(block + 1, 0));
            start - start % PAGE..end.next_multiple_of(PAGE)
        };
        let mut ranges: Vec<_> = blocks.map(pages).collect();
        ranges.dedup();
        ranges.into_iter().for_each(|range| self.devices.table.prefetch(range));
    }

    /// Starts a read: the version that a block holds.
    pub fn version(&self, block: u64) -> Result<Version> {
        let _guard = self.stripe(block).lock();
        match self.records(block, 0..1)?[0] {
            Record::Empty => Err(Error::miss("it was never written, or was discarded")),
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
            _ => Err(Error::miss(format!("it is incomplete: {} are missing from its latest write", self.name(chunk)))),
        };
        chunks.iter().map(checksum).collect()
    }

    /// Checks a chunk of `version` as it was read, padding included.
    pub fn prove(&self, block: u64, version: Version, chunk: usize, stored: &[u8], expected: u64) -> Result<()> {
        #[cfg(test)]
        if self.without == Some(Check::Payload) {
            return Ok(());
        }
        if XxHash3_64::oneshot(stored) == expected {
            return Ok(());
        }
        // A writer voids a record before it changes the bytes behind it. So if the records stand, the disk is at fault.
        let still_proved = Record::Sealed { version, checksum: expected };
        if self.version(block)? != version || self.records(block, chunk + 1..chunk + 2)?[0] != still_proved {
            return Err(Error::miss("it was written again while it was being read"));
        }
        Err(error!(Corrupt, "it is damaged: {} do not match their checksum", self.name(chunk)))
    }

    /// The state of each of `blocks`, from the table alone.
    pub fn list(&self, blocks: Range<u64>) -> Result<Vec<BlockState>> {
        let mut states = try_vec((blocks.end - blocks.start) as usize, "block states")?;
        let entry = self.geometry.entry_records();
        let step = LISTING_RECORDS.div_ceil(entry);
        for first in blocks.clone().step_by(step) {
            let records = self.records(first, 0..entry * step.min((blocks.end - first) as usize))?;
            states.extend(records.chunks(entry).map(Self::state));
        }
        Ok(states)
    }

    /// A number that changes whenever one of the block's records does.
    pub fn revision(&self, block: u64) -> Result<u64> {
        Ok(XxHash3_64::oneshot(self.get(block, 0, self.geometry.entry_records())?.as_flattened()))
    }

    fn state(entry: &[Record]) -> BlockState {
        let mut records = entry.iter().copied();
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

    pub fn discard(&self, mut blocks: impl Iterator<Item = u64>) -> Result<()> {
        let zeros = try_collect(std::iter::repeat_n(RawRecord::default(), self.geometry.entry_records()), "records")?;
        loop {
            let whole = |block| Access { block, region: self.geometry.whole(), tag: None };
            let burst: Vec<_> = blocks.by_ref().take(DISCARD_BURST).map(whole).collect();
            if burst.is_empty() {
                return Ok(());
            }
            let _turn = self.turns.take(&burst);
            self.bursts.run(|| {
                burst.iter().try_for_each(|&Access { block, .. }| {
                    let _guard = self.stripe(block).lock();
                    self.put(block, 0, &zeros).map_err(|cause| cause.within(format_args!("block {block}")))
                })
            })?;
        }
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

    /// Records counted from a block's own, which may go on into the next blocks.
    fn records(&self, block: u64, indices: Range<usize>) -> Result<Vec<Record>> {
        let entry = self.geometry.entry_records();
        let decode =
            |(index, raw): (usize, &RawRecord)| self.place(block + (index / entry) as u64, index % entry).decode(raw);
        let mut raw = self.get(block, indices.start, indices.len())?;
        let mut records = try_collect(indices.clone().zip(&raw).map(decode), "records")?;
        // A read may catch a record half written. Only damage is still the same at a second look.
        for _ in 0..MOST_LOOKS {
            if !records.contains(&Record::Damaged) {
                break;
            }
            std::thread::yield_now();
            let again = self.get(block, indices.start, indices.len())?;
            if (0..raw.len()).all(|at| records[at] != Record::Damaged || again[at] == raw[at]) {
                break;
            }
            raw = again;
            records = try_collect(indices.clone().zip(&raw).map(decode), "records")?;
        }
        Ok(records)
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
