//! What reads and writes of chunks have in common: how chunks are packed into slots, and how each access has fared.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;

use super::geometry::{Access, Geometry};
use crate::cuda::Entered;
use crate::error::{Error, Result};
use crate::io::queue::{Batch, Direction, Extent, Queue};
use crate::pipeline::slots::Slot;

/// What one thread moves a file's bytes with. Each slot holds the largest chunk.
pub(super) struct Staging<'a> {
    pub queue: &'a Queue<'a>,
    pub gpu: Option<&'a Entered<'a>>,
    pub slots: &'a mut [Slot],
}

/// One chunk of one access, in a slot.
#[derive(Clone, Debug)]
pub(super) struct Cell {
    pub access: usize,
    pub chunk: usize,
    /// Where it lies in the slot, with its padding.
    pub bytes: Range<usize>,
    pub checksum: u64,
}

impl Cell {
    /// Whether `next` follows it in the same block.
    pub fn precedes(&self, next: &Self) -> bool {
        self.access == next.access && self.chunk + 1 == next.chunk
    }
}

/// The chunks in one slot.
#[derive(Default)]
pub(super) struct Tile {
    pub cells: Vec<Cell>,
    /// Their reads or writes.
    pub batch: Batch,
}

impl Tile {
    /// Neighbouring chunks of a block are one extent. Two blocks never are, so that a bad sector fails only its own.
    pub fn extents(&self, geometry: &Geometry, accesses: &[Access], slot: &Slot) -> Vec<Extent> {
        let extent = |run: &[Cell]| {
            let (first, end) = (&run[0], run[run.len() - 1].bytes.end);
            assert!(end as u64 <= slot.capacity(), "a chunk does not fit its slot");
            Extent {
                memory: slot.as_ptr().wrapping_add(first.bytes.start),
                length: end - first.bytes.start,
                offset: geometry.chunk_offset(accesses[first.access].block, first.chunk),
                label: first.access,
            }
        };
        self.cells.chunk_by(Cell::precedes).map(extent).collect()
    }
}

/// How each access has fared. One that has failed moves no further chunks.
pub(super) struct Outcomes(RefCell<Vec<Result<()>>>);

impl Outcomes {
    pub fn new(accesses: usize) -> Self {
        Self(RefCell::new(vec![Ok(()); accesses]))
    }

    pub fn is_ok(&self, access: usize) -> bool {
        self.0.borrow()[access].is_ok()
    }

    /// Does `work` unless the access has failed, and fails it if `work` does.
    pub fn attempt<T>(&self, access: usize, work: impl FnOnce() -> Result<T>) -> Option<T> {
        if !self.is_ok(access) {
            return None;
        }
        work().map_err(|cause| self.fail(access, cause)).ok()
    }

    pub fn fail(&self, access: usize, cause: Error) {
        if self.is_ok(access) {
            self.0.borrow_mut()[access] = Err(cause);
        }
    }

    /// Takes note of the extents of a tile that the disk failed.
    pub fn note_io(&self, tile: &Tile, direction: Direction) {
        for (extent, cause) in tile.batch.take_failures() {
            self.fail(extent.label, Error::io(format_args!("cannot {} it", direction.verb()), cause));
        }
    }

    pub fn drop_failed(&self, tile: &mut Tile) {
        tile.cells.retain(|cell| self.is_ok(cell.access));
    }

    pub fn into_results(self) -> Vec<Result<()>> {
        self.0.into_inner()
    }
}

/// Packs the chunks of `accesses` into tiles of at most `slot_bytes`. As an access comes up, `checksums_of` gives what
/// its chunks must sum to, or fails it.
pub(super) fn pack<'a>(
    geometry: &'a Geometry,
    accesses: &'a [Access],
    outcomes: &'a Outcomes,
    slot_bytes: u64,
    mut checksums_of: impl FnMut(usize, &[usize]) -> Result<Vec<u64>> + 'a,
) -> impl Iterator<Item = Result<Tile>> + 'a {
    let (mut unpacked, mut access, mut backlog) = (0..accesses.len(), 0, VecDeque::new());
    std::iter::from_fn(move || {
        let (mut tile, mut used) = (Tile::default(), 0);
        loop {
            let Some(&(chunk, checksum)) = backlog.front().filter(|_| outcomes.is_ok(access)) else {
                let Some(next) = unpacked.next() else { break };
                let chunks = geometry.chunks_in(&accesses[next].region);
                let checksums = outcomes.attempt(next, || checksums_of(next, &chunks)).unwrap_or_default();
                (access, backlog) = (next, chunks.into_iter().zip(checksums).collect());
                continue;
            };
            let bytes = used..used + geometry.chunks[chunk].stored();
            if used > 0 && bytes.end as u64 > slot_bytes {
                break;
            }
            used = bytes.end;
            tile.cells.push(Cell { access, chunk, bytes, checksum });
            backlog.pop_front();
        }
        (used > 0).then_some(Ok(tile))
    })
}
