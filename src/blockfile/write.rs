//! Writes chunks and records them. While the disk empties some slots, this thread has another filled, and sums it.

use twox_hash::XxHash3_64;

use super::geometry::Access;
use super::tiles::{Cell, Outcomes, Staging, Tile, pack};
use super::volume::{Begun, Volume};
use crate::error::{Error, Result};
use crate::io::queue::{Direction, Extent};
use crate::pipeline::chain::{self, Step};
use crate::pipeline::fence::Fence;
use crate::pipeline::slots::Slot;

/// Where the bytes of a write come from.
pub(super) trait Source {
    /// Starts to fill `cells`. An error stops everything.
    fn fill(&self, cells: &[Cell], slot: &mut Slot, outcomes: &Outcomes) -> Result<Fence>;

    /// Whether it may fail single accesses, whose blocks should then keep what they hold.
    fn may_lack_blocks(&self) -> bool {
        false
    }

    /// The tag for an access that was given none. It is asked once the access's first cells are filled.
    fn inherited_tag(&self, _access: usize) -> Option<u64> {
        None
    }
}

struct Writer<'a> {
    volume: &'a Volume,
    accesses: &'a [Access],
    source: &'a dyn Source,
    outcomes: &'a Outcomes,
    /// The write of each access, once it has begun.
    begun: Vec<Option<Begun>>,
}

/// Gives an outcome for each access. Bytes that bypass the queue for the page cache are added to `cached_bytes`.
pub(super) fn write(
    volume: &Volume,
    staging: Staging<'_>,
    accesses: &[Access],
    source: &dyn Source,
    cached_bytes: &mut u64,
) -> Result<Vec<Result<()>>> {
    let _turn = volume.turns.take(accesses);
    let (outcomes, mut written) = (Outcomes::new(accesses.len()), Vec::new());
    let mut writer = Writer { volume, accesses, source, outcomes: &outcomes, begun: vec![None; accesses.len()] };
    let slot_bytes = staging.slots[0].capacity();
    let tiles = pack(&volume.geometry, accesses, &outcomes, slot_bytes, |_, chunks| Ok(vec![0; chunks.len()]));
    let mut fill = |tile: &mut Tile, slot: &mut Slot| source.fill(&tile.cells, slot, &outcomes);
    let mut store = |tile: &mut Tile, slot: &mut Slot| {
        writer.prepare(tile, slot);
        let mut extents = tile.extents(&volume.geometry, accesses, slot);
        *cached_bytes += writer.write_beside_table(&mut extents, slot);
        volume.bursts.stand_back();
        // SAFETY: the extents lie apart in the slot, which is left alone until its fence has passed.
        let (fence, batch) = unsafe { staging.queue.start(Direction::Write, extents) };
        tile.batch = batch;
        Ok(fence)
    };
    let mut note = |tile: &mut Tile, _: &mut Slot| {
        outcomes.note_io(tile, Direction::Write);
        written.append(&mut tile.cells);
        Ok(Fence::Passed)
    };
    let steps = &mut [Step::Host(&mut fill), Step::Host(&mut store), Step::Host(&mut note)];
    let result = chain::run(staging.gpu, staging.slots, tiles, steps);
    writer.commit(&written);
    result.map(|()| outcomes.into_results())
}

impl Writer<'_> {
    /// Sums a tile that is filled. Writes begin only now, so those that have no source lose nothing.
    fn prepare(&mut self, tile: &mut Tile, slot: &mut Slot) {
        self.outcomes.drop_failed(tile);
        for cell in &mut tile.cells {
            let stored = &mut slot.as_mut_slice()[cell.bytes.clone()];
            stored[self.volume.geometry.chunks[cell.chunk].bytes..].fill(0);
            cell.checksum = XxHash3_64::oneshot(stored);
        }
        let (Some(first), Some(last)) = (tile.cells.first(), tile.cells.last()) else { return };
        if self.begun[last.access].is_none() {
            let end = if self.source.may_lack_blocks() { last.access + 1 } else { self.accesses.len() };
            self.volume.bursts.run(|| (first.access..end).for_each(|access| self.begin(access)));
        }
        for run in tile.cells.chunk_by(Cell::precedes) {
            let Cell { access, chunk, .. } = run[0];
            let Some(begun) = self.begun[access].filter(|begun| begun.joined) else { continue };
            let sums: Vec<_> = run.iter().map(|cell| cell.checksum).collect();
            let void = || self.volume.void_if_changed(&self.accesses[access], begun, chunk, &sums);
            self.begun[access] = self.outcomes.attempt(access, void);
        }
        self.outcomes.drop_failed(tile);
    }

    fn begin(&mut self, access: usize) {
        if self.begun[access].is_none() {
            let Access { block, tag, .. } = self.accesses[access];
            let begin = || self.volume.begin(block, tag.or_else(|| self.source.inherited_tag(access)));
            self.begun[access] = self.outcomes.attempt(access, begin);
        }
    }

    /// A direct write into a page that a record has dirtied makes every later flush fail. So this takes such bytes
    /// from `extents`, writes them through the page cache, and gives their count.
    fn write_beside_table(&self, extents: &mut Vec<Extent>, slot: &mut Slot) -> u64 {
        let (devices, mut written) = (&self.volume.devices, 0);
        let boundary = self.volume.geometry.end_of_table_pages(devices.page_bytes);
        for extent in extents.iter_mut().filter(|extent| extent.offset < boundary && devices.payload.is_direct()) {
            let (at, length) = (extent.memory.addr() - slot.as_ptr().addr(), (boundary - extent.offset) as usize);
            let head = &slot.as_mut_slice()[at..][..length.min(extent.length)];
            match devices.table.write(head, extent.offset) {
                Ok(()) => written += head.len() as u64,
                Err(cause) => self.outcomes.fail(extent.label, Error::io("cannot write it", cause)),
            }
            (extent.memory, extent.offset) = (extent.memory.wrapping_add(head.len()), boundary);
            extent.length -= head.len();
        }
        extents.retain(|extent| extent.length > 0);
        written
    }

    /// Records what was written of each access that has not failed.
    fn commit(&self, written: &[Cell]) {
        self.volume.bursts.run(|| {
            for run in written.chunk_by(Cell::precedes) {
                let (Cell { access, chunk, .. }, sums) = (&run[0], run.iter().map(|cell| cell.checksum));
                let Some(Begun { version, .. }) = self.begun[*access] else { continue };
                self.outcomes
                    .attempt(*access, || self.volume.commit(self.accesses[*access].block, version, *chunk, sums));
            }
        });
    }
}
