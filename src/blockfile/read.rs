//! Reads chunks and proves them. While the disk fills some slots, this thread sums another and hands it over.

use std::collections::HashMap;

use super::geometry::Access;
use super::record::Version;
use super::tiles::{Cell, Outcomes, Staging, Tile, pack};
use super::volume::Volume;
use crate::error::{Result, error};
use crate::io::queue::Direction;
use crate::pipeline::chain::{self, Step};
use crate::pipeline::fence::Fence;
use crate::pipeline::slots::Slot;
use crate::sync::Mutex;

/// The version in which a job first found each block, which is the one that it must find from then on.
#[derive(Default)]
pub(super) struct Versions(Mutex<HashMap<u64, Version>>);

impl Versions {
    pub fn get(&self, block: u64) -> Result<Version> {
        self.0.lock().get(&block).copied().ok_or_else(|| error!(Internal, "block {block} was not looked up"))
    }

    fn first(&self, block: u64, found: Version) -> Result<Version> {
        let mut versions = self.0.lock();
        versions.try_reserve(1).map_err(|_| error!(OutOfMemory, "out of memory for the versions of its blocks"))?;
        Ok(*versions.entry(block).or_insert(found))
    }
}

/// Gives an outcome for each access. `deliver` starts to take proved cells from their slot, and its error stops all.
pub(super) fn read(
    volume: &Volume,
    staging: Staging<'_>,
    accesses: &[Access],
    versions: &Versions,
    deliver: &mut dyn FnMut(&[Cell], &mut Slot) -> Result<Fence>,
) -> Result<Vec<Result<()>>> {
    volume.prefetch_records(accesses.iter().map(|access| access.block));
    let outcomes = Outcomes::new(accesses.len());
    let tiles = pack(&volume.geometry, accesses, &outcomes, staging.slots[0].capacity(), |access, chunks| {
        let Access { block, tag, .. } = accesses[access];
        volume.checksums(block, versions.first(block, volume.version(block)?)?.expect(tag)?, chunks)
    });
    let mut load = |tile: &mut Tile, slot: &mut Slot| {
        let extents = tile.extents(&volume.geometry, accesses, slot);
        volume.bursts.stand_back();
        // SAFETY: the extents lie apart in the slot, which is left alone until its fence has passed.
        let (fence, batch) = unsafe { staging.queue.start(Direction::Read, extents) };
        tile.batch = batch;
        Ok(fence)
    };
    let mut prove = |tile: &mut Tile, slot: &mut Slot| {
        outcomes.note_io(tile, Direction::Read);
        for cell in &tile.cells {
            let (block, stored) = (accesses[cell.access].block, &slot.as_mut_slice()[cell.bytes.clone()]);
            outcomes
                .attempt(cell.access, || volume.prove(block, versions.get(block)?, cell.chunk, stored, cell.checksum));
        }
        outcomes.drop_failed(tile);
        deliver(&tile.cells, slot)
    };
    chain::run(staging.gpu, staging.slots, tiles, &mut [Step::Host(&mut load), Step::Host(&mut prove)])?;
    Ok(outcomes.into_results())
}
