//! The first page of a file, specified in `docs/file-format.md`.

use std::ops::Range;

use twox_hash::XxHash3_64;

use super::geometry::{Dimensions, PAGE};
use crate::error::{Result, error, require};

/// The newest format that this library reads, and the one that it writes.
pub(super) const VERSION: u32 = 1;
/// The longest identity, in bytes.
pub const MAX_IDENTITY_BYTES: usize = 2048;

pub(super) const HEADER_BYTES: usize = PAGE as usize;
const MAGIC: &[u8; 8] = b"\x89KVFERRY";
const VERSION_AT: usize = 8;
const GROUPS_AT: usize = 12;
const FILE_ID_AT: usize = 16;
const IDENTITY_BYTES_AT: usize = 24;
const DTYPE: Range<usize> = 32..48;
const NUMBERS_AT: usize = 48;
const IDENTITY_AT: usize = 1024;
const CHECKSUM_AT: usize = HEADER_BYTES - 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// Random, so that a record of another file proves nothing in this one.
    pub file_id: u64,
    pub identity: String,
    pub dimensions: Dimensions,
}

impl Header {
    pub fn new(file_id: u64, identity: &str, dimensions: Dimensions) -> Result<Self> {
        require!(
            identity.len() <= MAX_IDENTITY_BYTES,
            "identity has {} bytes, but at most {MAX_IDENTITY_BYTES} are stored; pass a hash of it",
            identity.len()
        );
        require!(!identity.contains('\0'), "identity is {identity:?}, which holds a NUL; pass text without one");
        Ok(Self { file_id, identity: identity.to_owned(), dimensions })
    }

    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        let Dimensions { dtype, blocks, block, dim, part_layers, part_heads, chunk } = self.dimensions;
        let numbers = [&[blocks][..], &block, &[dim, part_layers, part_heads], &chunk].concat();
        let mut page = [0; HEADER_BYTES];
        let mut put = |at: usize, bytes: &[u8]| page[at..at + bytes.len()].copy_from_slice(bytes);
        put(0, MAGIC);
        put(VERSION_AT, &VERSION.to_le_bytes());
        put(GROUPS_AT, &1u32.to_le_bytes());
        put(FILE_ID_AT, &self.file_id.to_le_bytes());
        put(IDENTITY_BYTES_AT, &(self.identity.len() as u64).to_le_bytes());
        put(DTYPE.start, dtype.name().as_bytes());
        for (index, number) in numbers.iter().enumerate() {
            put(NUMBERS_AT + 8 * index, &number.to_le_bytes());
        }
        put(IDENTITY_AT, self.identity.as_bytes());
        let checksum = XxHash3_64::oneshot(&page[..CHECKSUM_AT]);
        page[CHECKSUM_AT..].copy_from_slice(&checksum.to_le_bytes());
        page
    }

    /// Reads the start of a file, which is `HEADER_BYTES` long unless the file is shorter.
    pub fn decode(page: &[u8]) -> Result<Self> {
        if !page.starts_with(MAGIC) {
            let start = page[..page.len().min(MAGIC.len())].escape_ascii();
            return Err(error!(Corrupt, "not a kvferry block file: it starts with \"{start}\""));
        }
        if page.len() < HEADER_BYTES {
            return Err(error!(Corrupt, "truncated to {} bytes, within its header of {HEADER_BYTES}", page.len()));
        }
        let u32_at = |at| u32::from_le_bytes(array_at(page, at));
        let u64_at = |at| u64::from_le_bytes(array_at(page, at));
        // A later version may keep its checksum elsewhere, so the version is judged first.
        let (version, groups) = (u32_at(VERSION_AT), u32_at(GROUPS_AT));
        if version > VERSION {
            return Err(error!(
                Unsupported,
                "its format is version {version}, but this kvferry reads up to version {VERSION}; upgrade kvferry"
            ));
        }
        if version == 0 || u64_at(CHECKSUM_AT) != XxHash3_64::oneshot(&page[..CHECKSUM_AT]) {
            return Err(error!(Corrupt, "its header is damaged; create the file again"));
        }
        if groups != 1 {
            return Err(error!(Unsupported, "it holds {groups} groups, but this kvferry reads files of 1 group"));
        }
        let length = usize::try_from(u64_at(IDENTITY_BYTES_AT)).unwrap_or(usize::MAX);
        let identity =
            page[IDENTITY_AT..][..MAX_IDENTITY_BYTES].get(..length).and_then(|text| str::from_utf8(text).ok());
        let identity = identity.filter(|text| !text.contains('\0'));
        let identity = identity.ok_or_else(|| error!(Corrupt, "its identity of {length} bytes is not valid text"))?;
        let dtype = String::from_utf8_lossy(&page[DTYPE]);
        let dtype = dtype.trim_end_matches('\0');
        let number = |index: usize| u64_at(NUMBERS_AT + 8 * index);
        let dimensions = Dimensions {
            dtype: dtype.parse().map_err(|_| error!(Unsupported, "its dtype {dtype:?} is unknown; upgrade kvferry"))?,
            blocks: number(0),
            block: [1, 2, 3, 4].map(number),
            dim: number(5),
            part_layers: number(6),
            part_heads: number(7),
            chunk: [8, 9, 10, 11].map(number),
        };
        Ok(Self { file_id: u64_at(FILE_ID_AT), identity: identity.to_owned(), dimensions })
    }
}

pub(super) fn array_at<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}
