//! A job's runs as the driver's own copies: single, batched or pitched.

use arrayvec::ArrayVec;

use super::engine::Engine;
use super::job::{Job, Op, Operand};
use crate::cuda::{Entered, Stream};
use crate::error::Result;
use crate::metrics::counters::Counter;
use crate::numeric::pattern::Pattern;
use crate::plan::{DST, Facts, Nest, Nesting, Route, SRC, Setting, row_loop};

/// The copies in one batch call. The driver prepares a whole batch before it starts any of it (`by_layer`).
const BATCH: usize = 128;

/// Evenly spaced rows that are each contiguous on both sides.
#[derive(Clone, Copy)]
struct Span {
    at: [u64; 2],
    bytes: u64,
    rows: u64,
    pitches: [u64; 2],
}

impl Span {
    fn skip_rows(&mut self, rows: u64) {
        self.at = [SRC, DST].map(|side| self.at[side] + rows * self.pitches[side]);
        self.rows -= rows;
    }
}

struct CopyQueue<'a> {
    engine: &'a Engine,
    gpu: &'a Entered<'a>,
    stream: Stream,
    /// The byte to set, for a fill.
    constant: Option<u8>,
    /// Where each side's registrations end. No copy can cross one.
    seams: [&'a [u64]; 2],
    /// The batch call closes the gap of about 2 µs between single copies (`offload`, `routes`).
    may_batch: bool,
    /// The sources, destinations and sizes of the copies that are not queued yet.
    batch: [ArrayVec<u64, BATCH>; 3],
}

/// Queues `job`, which is all or a part of the copy that `facts` describe. Its memory must outlive the work.
pub(super) fn queue(engine: &Engine, gpu: &Entered<'_>, job: &Job, facts: &Facts, stream: Stream) -> Result<()> {
    queue_nests(engine, gpu, job, &nests(job)?, facts, stream)
}

pub(crate) fn nests(job: &Job) -> Result<Vec<Nest>> {
    job.nests(Nesting::Following(job.direction().host_side()))
}

/// As [`queue`], with the job's [`nests`] at hand.
pub(crate) fn queue_nests(
    engine: &Engine,
    gpu: &Entered<'_>,
    job: &Job,
    nests: &[Nest],
    facts: &Facts,
    stream: Stream,
) -> Result<()> {
    let constant = if let Op::Fill(Pattern::Constant(byte)) = job.op { Some(byte) } else { None };
    let mut queue = CopyQueue {
        engine,
        gpu,
        stream,
        constant,
        seams: job.operands().map(|side| side.cache().map_or(&[][..], |cache| &cache.seams)),
        may_batch: facts.setting != Setting::Capture && stream != Stream::LEGACY && gpu.device.has_batch_copy,
        batch: Default::default(),
    };
    each_span(job, nests, constant.is_none() && facts.spans.are_pitched(), |span| queue.add(span))?;
    queue.flush()
}

/// Gives the job's runs, joined where they are neighbours on both sides. Only `pitched` spans have several rows.
fn each_span(job: &Job, nests: &[Nest], pitched: bool, mut visit: impl FnMut(Span) -> Result<()>) -> Result<()> {
    // Separate buffers may be separate allocations that merely lie side by side, which one copy cannot span.
    let starts_buffer = |at: [u64; 2]| {
        let mut sides = job.operands().into_iter().zip(at);
        sides.any(|(side, address)| side.cache().is_some_and(|cache| cache.placement.starts_buffer(address)))
    };
    let size = job.dst.layout().dtype().size();
    for mut nest in nests.iter().cloned() {
        let rows = row_loop(&nest).filter(|_| pitched).map(|index| nest.loops.remove(index));
        let (rows, pitches) = rows.map_or((1, [u64::MAX; 2]), |rows| (rows.extent, rows.steps.map(|step| step.bytes)));
        let mut open: Option<Span> = None;
        nest.walk(job.selections(), job.operands().map(Operand::bases), |runs| {
            let bytes = runs.elements * size;
            for at in runs.pairs() {
                match &mut open {
                    Some(span) if at == span.at.map(|start| start + span.bytes) && !starts_buffer(at) => {
                        span.bytes += bytes;
                    }
                    _ => open.replace(Span { at, bytes, rows, pitches }).map_or(Ok(()), &mut visit)?,
                }
            }
            Ok(())
        })?;
        open.map_or(Ok(()), &mut visit)?;
    }
    Ok(())
}

impl CopyQueue<'_> {
    fn add(&mut self, mut span: Span) -> Result<()> {
        if span.rows == 1 {
            return self.add_row(span.at, span.bytes);
        }
        while span.rows > 0 {
            let rows = self.rows_of_one_copy(&span);
            if rows > 1 {
                // SAFETY: the job was checked against its caches, they outlive its work, and no seam is crossed.
                unsafe { self.gpu.copy_rows(span.at, span.pitches, span.bytes, rows, self.stream) }?;
            } else {
                self.add_row(span.at, span.bytes)?;
            }
            span.skip_rows(rows.max(1));
        }
        Ok(())
    }

    /// How many of the span's first rows a pitched copy can take: they cross no seam, and do not overlap.
    fn rows_of_one_copy(&self, span: &Span) -> u64 {
        let on_side = |side: usize| match self.bytes_to_seam(side, span.at[side]).checked_sub(span.bytes) {
            Some(room) if span.bytes <= span.pitches[side] => 1 + room / span.pitches[side],
            _ => 0,
        };
        span.rows.min(on_side(SRC)).min(on_side(DST))
    }

    fn bytes_to_seam(&self, side: usize, address: u64) -> u64 {
        let seams = self.seams[side];
        seams.get(seams.partition_point(|&seam| seam <= address)).map_or(u64::MAX, |seam| seam - address)
    }

    fn add_row(&mut self, mut at: [u64; 2], mut left: u64) -> Result<()> {
        while left > 0 {
            let bytes = left.min(self.bytes_to_seam(SRC, at[SRC])).min(self.bytes_to_seam(DST, at[DST]));
            self.batch.iter_mut().zip([at[SRC], at[DST], bytes]).for_each(|(column, value)| column.push(value));
            if self.batch[0].is_full() {
                self.flush()?;
            }
            (at, left) = (at.map(|address| address + bytes), left - bytes);
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let queued = self.queue_batch();
        self.batch.iter_mut().for_each(ArrayVec::clear);
        queued
    }

    fn queue_batch(&self) -> Result<()> {
        let ([src, dst, sizes], gpu, stream) = (&self.batch, self.gpu, self.stream);
        if self.may_batch && self.constant.is_none() && sizes.len() > 1 {
            // SAFETY: the job was checked against its caches, they outlive its work, and it has no race.
            if unsafe { gpu.copy_batch([src, dst, sizes], stream) }.is_ok() {
                return Ok(());
            }
            // Whatever it did queue is harmless to copy again.
            self.engine.counters.add(Counter::BatchFallbacks, Route::Plain, 1);
        }
        // SAFETY: likewise.
        (0..sizes.len()).try_for_each(|copy| unsafe {
            match self.constant {
                Some(byte) => gpu.memset(dst[copy], byte, sizes[copy], stream),
                None => gpu.copy(dst[copy], src[copy], sizes[copy], stream),
            }
        })
    }
}
