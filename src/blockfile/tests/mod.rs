//! Tests below the public API, where a simulated disk can stand in for the file.

mod crashes;
mod faults;
mod format;
mod neighbours;
mod transfers;

use std::sync::Arc;

use super::geometry::{Access, Dimensions, Geometry, PAGE, Region};
use super::header::Header;
use super::tiles::{Cell, Outcomes, Staging};
use super::volume::{Devices, Volume};
use super::write::Source;
use crate::error::Result;
use crate::io::channel::{Caching, Channel};
use crate::io::queue::Queue;
use crate::io::simulated::SimulatedDisk;
use crate::layout::Dtype;
use crate::memory::Tier;
use crate::pipeline::fence::Fence;
use crate::pipeline::slots::{Slot, SlotPool};

impl<F: Fn(&Cell, &mut [u8]) -> Result<()>> Source for F {
    fn fill(&self, cells: &[Cell], slot: &mut Slot, _: &Outcomes) -> Result<Fence> {
        cells.iter().try_for_each(|cell| self(cell, &mut slot.as_mut_slice()[cell.bytes.clone()]))?;
        Ok(Fence::Passed)
    }
}

/// Blocks of 2 layers, K and V, 2 tokens and 2 heads, in 4 parts of 2 chunks that span several sectors each.
fn small(blocks: u64) -> Dimensions {
    let block = [2, 2, 2, 2];
    Dimensions { dtype: Dtype::U8, blocks, block, dim: 600, part_layers: 1, part_heads: 1, chunk: [1, 1, 2, 1] }
}

fn format_disk(dimensions: Dimensions) -> Arc<SimulatedDisk> {
    let mut bytes = Header::new(7, "model", dimensions).unwrap().encode().to_vec();
    bytes.resize(Geometry::new(dimensions).unwrap().file_bytes as usize, 0);
    SimulatedDisk::new(bytes)
}

fn mount(disk: &Arc<SimulatedDisk>, first_generation: u64) -> Result<Volume> {
    let table = Arc::new(Channel::new(disk.clone(), Caching::Buffered));
    let payload = Arc::new(Channel::new(disk.clone(), Caching::Direct));
    let length = disk.state().cached.len() as u64;
    Volume::open(Devices { table, payload, writable: true, inode: 0, page_bytes: PAGE }, length, None, first_generation)
}

fn whole(volume: &Volume, block: u64, tag: Option<u64>) -> Access {
    Access { block, region: volume.geometry.whole(), tag }
}

/// The bytes of a chunk of some content, which differ for each content and each chunk.
fn content_bytes(content: u64, chunk: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(content << 20 | chunk as u64).fill(&mut bytes);
    bytes
}

/// Lends `work` three slots of two chunks each, full of other bytes.
fn with_staging<T>(volume: &Volume, work: impl FnOnce(Staging<'_>) -> T) -> T {
    thread_local!(static POOL: Arc<SlotPool> = SlotPool::new(None, Tier::System, 64 << 20));
    let mut slots = POOL.with(|pool| pool.try_take(2 * volume.geometry.largest_chunk() as u64, 3)).unwrap();
    slots.iter_mut().for_each(|slot| slot.as_mut_slice().fill(0xa5));
    let queue = Queue::new(volume.devices.payload.clone(), &|errand| errand());
    work(Staging { queue: &queue, gpu: None, slots: &mut slots })
}

fn write_all(volume: &Volume, accesses: &[Access], source: &dyn Source) -> Result<Vec<Result<()>>> {
    with_staging(volume, |staging| super::write::write(volume, staging, accesses, source, &mut 0))
}

fn write(volume: &Volume, access: &Access, content: u64) -> Result<()> {
    volume.geometry.check_write(&access.region, access.tag.is_some())?;
    let fill = |cell: &Cell, stored: &mut [u8]| {
        let length = volume.geometry.chunks[cell.chunk].bytes;
        stored[..length].copy_from_slice(&content_bytes(content, cell.chunk, length));
        Ok(())
    };
    write_all(volume, std::slice::from_ref(access), &fill)?.remove(0)
}

/// The chunks that a read returned, by number.
struct Found(Vec<(usize, Vec<u8>)>);

impl Found {
    fn is(&self, content: u64) -> bool {
        self.0.iter().all(|(chunk, bytes)| *bytes == content_bytes(content, *chunk, bytes.len()))
    }
}

fn read_all(volume: &Volume, accesses: &[Access]) -> Vec<Result<Found>> {
    let mut found: Vec<_> = accesses.iter().map(|_| Found(Vec::new())).collect();
    let mut keep = |cells: &[Cell], slot: &mut Slot| {
        for cell in cells {
            let bytes = &slot.as_mut_slice()[cell.bytes.start..][..volume.geometry.chunks[cell.chunk].bytes];
            found[cell.access].0.push((cell.chunk, bytes.to_vec()));
        }
        Ok(Fence::Passed)
    };
    let read = |staging: Staging<'_>| super::read::read(volume, staging, accesses, &Default::default(), &mut keep);
    let outcomes = with_staging(volume, read).unwrap();
    let checked = outcomes.into_iter().zip(found).zip(accesses).map(|((outcome, found), access)| {
        outcome?;
        assert_eq!(found.0.len(), volume.geometry.chunks_in(&access.region).len(), "a read left chunks out");
        Ok(found)
    });
    checked.collect()
}

fn read(volume: &Volume, access: &Access) -> Result<Found> {
    read_all(volume, std::slice::from_ref(access)).remove(0)
}

/// One part of a `small` block.
fn part(block: u64, layer: u64, head: u64, tag: Option<u64>) -> Access {
    Access { block, region: Region([layer..layer + 1, 0..2, 0..2, head..head + 1]), tag }
}
