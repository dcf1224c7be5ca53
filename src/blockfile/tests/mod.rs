//! Tests below the public API, where a simulated disk can stand in for the file.

mod crashes;
mod disk;
mod faults;
mod format;
mod neighbours;
mod transfers;

use std::sync::Arc;

use super::device::{Caching, Channel};
use super::geometry::{Dimensions, Geometry, PAGE, Region};
use super::header::Header;
use super::pipeline::{self, Access, Cell, Outcomes, Peer};
use super::queue::{Direction, Queue};
use super::volume::{Devices, Volume};
use crate::error::Result;
use crate::layout::Dtype;
use disk::SimulatedDisk;

impl<F: FnMut(usize, &mut [u8], &[Cell], &mut Outcomes) -> Result<()>> Peer for F {
    fn exchange(&mut self, window: usize, bytes: &mut [u8], cells: &[Cell], outcomes: &mut Outcomes) -> Result<()> {
        self(window, bytes, cells, outcomes)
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

/// Runs accesses through three windows of two chunks each, showing `visit` each chunk.
fn run(
    volume: &Volume,
    direction: Direction,
    accesses: &[Access],
    mut visit: impl FnMut(&Cell, &mut [u8]),
) -> Vec<Result<()>> {
    let window = 2 * volume.geometry.largest_chunk();
    let mut memory = vec![0xa5; 3 * window + PAGE as usize];
    let skip = memory.as_ptr().align_offset(PAGE as usize);
    let windows = memory[skip..].chunks_exact_mut(window).collect();
    let mut peer = |_: usize, bytes: &mut [u8], cells: &[Cell], _: &mut Outcomes| {
        cells.iter().for_each(|cell| visit(cell, &mut bytes[cell.at..][..volume.geometry.chunks[cell.chunk].bytes]));
        Ok(())
    };
    pipeline::run(volume, &mut Queue::new(volume.devices.payload.clone()), direction, accesses, windows, &mut peer)
}

fn write(volume: &Volume, access: &Access, content: u64) -> Result<()> {
    volume.geometry.check_write(&access.region, access.tag.is_some())?;
    let fill = |cell: &Cell, bytes: &mut [u8]| bytes.copy_from_slice(&content_bytes(content, cell.chunk, bytes.len()));
    run(volume, Direction::Write, std::slice::from_ref(access), fill).remove(0)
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
    let keep = |cell: &Cell, bytes: &mut [u8]| found[cell.access].0.push((cell.chunk, bytes.to_vec()));
    let outcomes = run(volume, Direction::Read, accesses, keep);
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
