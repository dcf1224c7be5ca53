//! A job with a packed side in host memory, on this thread. Its values pass unpacked through the CPU's cache.

use super::job::{Job, Memory, Op, Operand};
use super::streaming;
use crate::codec::pool::Packets;
use crate::error::{Result, error, try_vec};
use crate::layout::Axis;
use crate::memory::Tier;
use crate::metrics::counters::{Counter, Counters};
use crate::plan::{DST, Route, SRC, Tiling, each_run};

/// Stays in the second level of the CPU's cache, and is enough to hide the planning of its copy (`packed_cpu`).
const TILE_BYTES: u64 = 128 << 10;

/// Runs a job on this thread, with or without streaming stores.
type RunJob = fn(&Job, bool, &Counters) -> Result<()>;

/// `run_any` is given the job of the other side, which may be packed too.
pub(super) fn run(job: &Job, stream: bool, counters: &Counters, run_any: RunJob) -> Result<()> {
    if moves_whole_packets(job) {
        let (src, mut dst) = (packets_of(&job.src)?, packets_of(&job.dst)?);
        return each_run(job.selections(), |[from, to], bytes| {
            dst.copy_from(to, &src, from, bytes);
            Ok(())
        });
    }
    if job.dst.is_packed() {
        return pass_tiles(job, DST, stream, counters, run_any);
    }
    if job.src.has_block_ids() {
        return pass_tiles(job, SRC, stream, counters, run_any);
    }
    // Neighbouring slots are taken together, so that their packets are unpacked once.
    job.runs_of_slots().try_for_each(|part| pass_tiles(&part, SRC, stream, counters, run_any))
}

fn moves_whole_packets(job: &Job) -> bool {
    let are_alike = job.src.layout().extent(Axis::Token) == job.dst.layout().extent(Axis::Token);
    matches!(job.op, Op::Copy) && are_alike && job.src.has_whole_sheets() && job.dst.has_whole_sheets()
}

fn packets_of(side: &Operand) -> Result<Packets> {
    let (Some(areas), &[base]) = (side.areas(), side.bases()) else {
        return Err(error!(Internal, "a packed side is not one buffer of packets"));
    };
    // SAFETY: a packed operand's memory has the bytes of its areas, and its job holds it and may write a destination.
    Ok(unsafe {
        match side.apart() {
            Some(apart) => Packets::apart(areas, apart.areas.clone()),
            None => Packets::new(areas, base),
        }
    })
}

/// Packs or unpacks side `packed`, a tile at a time.
fn pass_tiles(job: &Job, packed: usize, stream: bool, counters: &Counters, run_any: RunJob) -> Result<()> {
    let pool = job.operands()[packed];
    // A tile that ended inside a packet would have it packed twice, and at first to a length that has found no room.
    let sheet_bytes = pool.areas().map_or(0, |areas| areas.sheet_bytes);
    let (tiling, mut packets) = (Tiling::new(&pool.selection, TILE_BYTES.max(sheet_bytes)), packets_of(pool)?);
    // Whoever changes another part of a packet next must see this thread's stores, so only whole ones are streamed.
    let streams_packets = stream && packed == DST && pool.has_whole_sheets();
    if streams_packets {
        packets.fill_places_with(streaming::copy_one);
    }
    let layout = tiling.staging_layout(&pool.selection)?;
    let mut unpacked = try_vec(layout.buffer_bytes() as usize, "bytes of unpacked values")?;
    unpacked.resize(layout.buffer_bytes() as usize, 0u8);
    for tile in (0..tiling.count()).map(|index| tiling.tile(index)).filter(|tile| tile.elements() > 0) {
        let memory = Memory::Flat { address: unpacked.as_mut_ptr() as u64, device_address: None, tier: Tier::System };
        let [fill, empty] = job.narrow(&tile).through(Operand::new(tiling.staged(&layout, &tile), memory), packed);
        if packed == SRC {
            each_run(fill.selections(), |[from, to], bytes| {
                packets.read(from, &mut unpacked[to as usize..][..bytes]);
                Ok(())
            })?;
            run_any(&empty, stream, counters)?;
        } else {
            run_any(&fill, false, counters)?;
            let lock = || pool.cache().map(|cache| cache.partial_writes.lock());
            each_run(empty.selections(), |[from, to], bytes| {
                packets.write(to, &unpacked[from as usize..][..bytes], lock);
                Ok(())
            })?;
        }
    }
    if streams_packets {
        streaming::fence();
    }
    counters.add(Counter::PackedRawBytes, Route::Cpu, packets.packed_raw_bytes);
    counters.add(Counter::PackedBytes, Route::Cpu, packets.packed_bytes);
    Ok(())
}
