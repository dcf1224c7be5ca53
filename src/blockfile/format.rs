//! What `kvferry inspect` shows of a header beyond the stable interface.

use super::BlockFile;
use super::geometry::PAGE;
use super::header::VERSION;
use crate::error::Result;

/// How a block file is laid out on the disk. It is for the command, and no part of the stable interface.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Format {
    /// The version of the format.
    pub version: u32,
    /// The random number that seals its records.
    pub file_id: u64,
    /// A chunk's extents along layer, kv, token and head.
    pub chunk: [u64; 4],
    /// The chunks in a block, each of which has a checksum.
    pub chunks_per_block: usize,
    /// The largest chunk, with its padding.
    pub chunk_bytes: usize,
    /// The table, with its padding.
    pub table_bytes: u64,
    /// The header, the table and the payloads together.
    pub file_bytes: u64,
}

impl Format {
    /// Describes an open block file.
    pub fn of(file: &BlockFile) -> Result<Self> {
        file.store.with_volume(|volume| {
            let geometry = &volume.geometry;
            Ok(Self {
                // The header keeps no version, since only one opens.
                version: VERSION,
                file_id: volume.header.file_id,
                chunk: geometry.dimensions.chunk,
                chunks_per_block: geometry.chunks.len(),
                chunk_bytes: geometry.largest_chunk(),
                table_bytes: geometry.table_padding().end - PAGE,
                file_bytes: geometry.file_bytes,
            })
        })
    }
}
