//! A job's runs as the driver's own copies.

use super::{Counter, Engine, Job, Op, Operand};
use crate::cuda::{Entered, Stream};
use crate::error::Result;
use crate::numeric::pattern::Pattern;
use crate::plan::{DST, Nesting, Route, SRC};

/// The most copies in one batch call, which bounds its tables.
const BATCH: usize = 1024;

/// Queues a copy or a memset for each run. With `may_batch` they go by the driver's batch call where there is one,
/// which closes the gap of about 2 µs between single copies (`offload`, `routes`).
pub(super) fn queue(engine: &Engine, gpu: &Entered<'_>, job: &Job, stream: Stream, may_batch: bool) -> Result<()> {
    if let Op::Fill(Pattern::Constant(byte)) = job.op {
        // SAFETY: the job was checked against its caches, and they outlive its work.
        return for_each_span(job, |at, bytes| unsafe { gpu.memset(at[DST], byte, bytes, stream) });
    }
    let batches = may_batch && stream != Stream::LEGACY && gpu.device.has_batch_copy;
    let flush = |[src, dst, sizes]: &[Vec<u64>; 3]| {
        if batches && sizes.len() > 1 {
            // SAFETY: likewise, and the job has no race.
            if unsafe { gpu.copy_batch([src, dst, sizes], stream) }.is_ok() {
                return Ok(());
            }
            // Whatever it did queue is harmless to copy again.
            engine.counters.add(Counter::BatchFallbacks, Route::Plain, 1);
        }
        // SAFETY: likewise.
        (0..sizes.len()).try_for_each(|span| unsafe { gpu.copy(dst[span], src[span], sizes[span], stream) })
    };
    let mut columns = [Vec::new(), Vec::new(), Vec::new()];
    for_each_span(job, |at, bytes| {
        if columns[0].len() == BATCH {
            flush(&std::mem::take(&mut columns))?;
        }
        columns.iter_mut().zip([at[SRC], at[DST], bytes]).for_each(|(column, value)| column.push(value));
        Ok(())
    })?;
    flush(&columns)
}

/// Gives the job's runs, joined where they are neighbours on both sides, and cut where a registration ends.
fn for_each_span(job: &Job, mut visit: impl FnMut([u64; 2], u64) -> Result<()>) -> Result<()> {
    let seams = job.operands().map(|side| side.cache().map_or(&[][..], |cache| cache.seams()));
    let mut cut = |(mut at, mut left): ([u64; 2], u64)| {
        while left > 0 {
            let to_seam = |side: usize| {
                seams[side].get(seams[side].partition_point(|&seam| seam <= at[side])).map(|seam| seam - at[side])
            };
            let bytes = [SRC, DST].into_iter().filter_map(to_seam).fold(left, u64::min);
            visit(at, bytes)?;
            (at, left) = (at.map(|address| address + bytes), left - bytes);
        }
        Ok(())
    };
    // Separate buffers may be separate allocations that merely lie side by side, which one copy cannot span.
    let joinable = job.operands().iter().all(|side| side.bases().len() == 1);
    let (size, mut open) = (job.dst.layout().dtype().size(), ([0; 2], 0));
    for nest in job.nests(Nesting::Following(job.direction().host_side()))? {
        nest.walk(job.selections(), job.operands().map(Operand::bases), |runs| {
            runs.pairs().try_for_each(|at| {
                if !joinable || at != open.0.map(|address| address + open.1) {
                    cut(std::mem::replace(&mut open, (at, 0)))?;
                }
                open.1 += runs.elements * size;
                Ok(())
            })
        })?;
    }
    cut(open)
}
