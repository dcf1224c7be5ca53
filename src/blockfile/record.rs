//! The records that say what each block holds, specified in `docs/file-format.md`.

use twox_hash::XxHash3_64;

use super::geometry::RECORD;
use super::header::array_at;
use crate::error::{Error, Result};

pub(super) type RawRecord = [u8; RECORD as usize];

/// The top bit of a stored generation says that the tag is present, so that 0 is a tag like any other.
const TAGGED: u64 = 1 << 63;

/// One occupant of a block's slot. Chunks belong together only if their versions are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Version {
    generation: u64,
    pub tag: Option<u64>,
}

impl Version {
    pub fn new(generation: u64, tag: Option<u64>) -> Self {
        Self { generation: generation & !TAGGED, tag }
    }

    /// Itself, if it has the tag that a read expects.
    pub fn expect(self, tag: Option<u64>) -> Result<Self> {
        match (tag, self.tag) {
            (Some(tag), None) => Err(Error::miss(format!("it has no tag, but tag {tag} was expected"))),
            (Some(tag), Some(held)) if tag != held => {
                Err(Error::miss(format!("it has tag {held}, but tag {tag} was expected")))
            }
            _ => Ok(self),
        }
    }
}

/// Where a record belongs. It is sealed into the record, so a record found elsewhere counts as damaged.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub file_id: u64,
    pub block: u64,
    /// 0 for the block's own record, which names its present version; then one for each chunk.
    pub index: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Record {
    Empty,
    Damaged,
    /// `checksum` is that of the chunk's bytes, and 0 in a block's own record.
    Sealed {
        version: Version,
        checksum: u64,
    },
}

impl Place {
    pub fn encode(self, version: Version, checksum: u64) -> RawRecord {
        let generation = version.generation | version.tag.map_or(0, |_| TAGGED);
        let fields = [generation, version.tag.unwrap_or(0), checksum];
        let words = [fields[0], fields[1], fields[2], self.seal(fields)].map(u64::to_le_bytes);
        array_at(words.as_flattened(), 0)
    }

    pub fn decode(self, raw: &RawRecord) -> Record {
        match [0, 8, 16, 24].map(|at| u64::from_le_bytes(array_at(raw, at))) {
            [0, 0, 0, 0] => Record::Empty,
            // Such a record has a version of its own, which `Version` could not tell from the one with no tag.
            [generation, tag, ..] if generation & TAGGED == 0 && tag != 0 => Record::Damaged,
            [generation, tag, checksum, seal] if seal == self.seal([generation, tag, checksum]) => Record::Sealed {
                version: Version::new(generation, (generation & TAGGED != 0).then_some(tag)),
                checksum,
            },
            _ => Record::Damaged,
        }
    }

    fn seal(self, [generation, tag, checksum]: [u64; 3]) -> u64 {
        let words = [self.file_id, self.block, self.index as u64, generation, tag, checksum];
        XxHash3_64::oneshot(words.map(u64::to_le_bytes).as_flattened())
    }
}
