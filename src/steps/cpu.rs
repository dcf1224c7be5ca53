//! A job in host memory, on this thread.

use std::mem::MaybeUninit;
use std::ptr::copy_nonoverlapping;
use std::slice::from_raw_parts;

use super::job::{Job, Memory, Op, Operand};
use super::{packing_cpu, streaming};
use crate::error::Result;
use crate::metrics::counters::Counters;
use crate::numeric::cast::convert;
use crate::numeric::checksum::Sum;
use crate::plan::{DST, Nesting, Runs, SRC};

/// A scan's sums that a thread gathers before it takes the lock of their totals.
const MOST_SUMS: usize = 1024;
/// Small enough to stay in the first level of the CPU's cache.
const CHUNK_BYTES: usize = 4096;

/// Two transfers may name the same block at once, so a cache's bytes are never borrowed as a slice. Whatever needs
/// slices works on chunks that are copied in and out of these.
struct Chunks {
    read: [MaybeUninit<u8>; CHUNK_BYTES],
    written: [u8; CHUNK_BYTES],
}

/// The side whose address order is followed. The prefetcher needs orderly reads more than stores need order.
pub(crate) fn guide(job: &Job) -> usize {
    if job.dst.is_packed() || matches!(job.op, Op::Fill(_)) { DST } else { SRC }
}

/// Runs a job on this thread. `stream` writes past the cache where the runs allow it.
pub(crate) fn run(job: &Job, stream: bool, counters: &Counters) -> Result<()> {
    if job.has_packed_side() { packing_cpu::run(job, stream, counters, run) } else { run_raw(job, stream) }
}

fn run_raw(job: &Job, stream: bool) -> Result<()> {
    let mut sums = Vec::new();
    let mut chunks = Chunks { read: [MaybeUninit::uninit(); CHUNK_BYTES], written: [0; CHUNK_BYTES] };
    for nest in job.nests(Nesting::Following(guide(job)))? {
        nest.walk(job.selections(), job.operands().map(Operand::bases), |runs| {
            // SAFETY: the job was checked against its caches, which it holds.
            unsafe {
                match job.op {
                    Op::Copy => {
                        streaming::copy(runs, (runs.elements * job.dst.layout().dtype().size()) as usize, stream)
                    }
                    _ => compute(job, runs, &mut chunks, &mut sums),
                }
            }
            if sums.len() == MOST_SUMS {
                hand_over(job, &mut sums);
            }
            Ok(())
        })?;
    }
    if stream {
        streaming::fence();
    }
    hand_over(job, &mut sums);
    Ok(())
}

fn hand_over(job: &Job, sums: &mut Vec<(usize, Sum)>) {
    if let Op::Scan { totals, .. } = &job.op {
        let mut totals = totals.lock();
        sums.drain(..).for_each(|(position, sum)| totals[position] += sum);
    }
}

/// Does a cast, fill or scan.
///
/// # Safety
/// The runs must be valid on each side that is not virtual.
unsafe fn compute(job: &Job, runs: Runs, chunks: &mut Chunks, sums: &mut Vec<(usize, Sum)>) {
    let (from, to) = (job.src.layout().dtype(), job.dst.layout().dtype());
    let per_chunk = CHUNK_BYTES as u64 / from.size().max(to.size());
    let mut sum = Sum::default();
    for [src, dst] in runs.pairs() {
        for first in (0..runs.elements).step_by(per_chunk as usize) {
            let elements = per_chunk.min(runs.elements - first);
            let (src, dst) = (src + first * from.size(), dst + first * to.size());
            let read = match job.op {
                Op::Fill(_) => &[],
                // SAFETY: the caller vouches for the run.
                _ => unsafe { bytes_at(&job.src, src, (elements * from.size()) as usize, &mut chunks.read) },
            };
            let written = &mut chunks.written[..(elements * to.size()) as usize];
            match &job.op {
                Op::Copy => written.copy_from_slice(read),
                Op::Cast { scales, first, .. } => {
                    convert(from, to, scales[*first as usize + runs.scale], read, written)
                }
                Op::Fill(pattern) => pattern.write(src, written),
                Op::Scan { pattern: Some(pattern), .. } => sum += Sum::from_raw(pattern.count_wrong(dst, read).into()),
                Op::Scan { pattern: None, .. } => sum.add(dst, read),
            }
            if !matches!(job.op, Op::Scan { .. }) {
                // SAFETY: likewise.
                unsafe { copy_nonoverlapping(written.as_ptr(), dst as *mut u8, written.len()) };
            }
        }
    }
    if matches!(job.op, Op::Scan { .. }) {
        let position = (runs.tokens[DST] / job.dst.selection.tokens_per_id()) as usize;
        match sums.last_mut() {
            Some((last, total)) if *last == position => *total += sum,
            _ => sums.push((position, sum)),
        }
    }
}

/// The bytes themselves where they are in staging, which only this job uses, and otherwise a copy in `chunk`.
///
/// # Safety
/// The range must be readable memory of `side`.
unsafe fn bytes_at<'a>(side: &Operand, address: u64, bytes: usize, chunk: &'a mut [MaybeUninit<u8>]) -> &'a [u8] {
    let copy = chunk[..bytes].as_mut_ptr().cast::<u8>();
    // SAFETY: the caller vouches for the range, and the chunk has room for it.
    unsafe {
        if matches!(side.memory, Memory::Flat { .. }) {
            return from_raw_parts(address as *const u8, bytes);
        }
        copy_nonoverlapping(address as *const u8, copy, bytes);
        from_raw_parts(copy, bytes)
    }
}
