//! Widens FP8 elements that lie in a slot of host staging, each times the scale of its block, on the CPU or the GPU.

use std::ops::Range;

use super::engine::Engine;
use super::lanes::{Feed, Lane, RING_SLOT_BYTES, SHARED_LANES};
use crate::cuda::scaled::{E8M0, GROUP, KERNEL, Scaled, ScaledLoop};
use crate::cuda::{Divisor, Entered, Event, Grid, Stream};
use crate::error::{Result, error};
use crate::layout::Dtype;
use crate::metrics::log::LogLevel;
use crate::numeric::blocks::{Blocks, ScaleFormat};
use crate::numeric::cast::convert;
use crate::pipeline::chain::{self, Step};
use crate::pipeline::slots::Slot;
use crate::plan::Direction;

const THREADS: u32 = 256;
/// How many elements that are not contiguous the CPU gathers, to convert them at once.
const GATHERED: usize = 256;
/// Elements and scales that lie closer than this go to the GPU in one copy, which costs less than a second.
const JOINED_GAP: u64 = 64 << 10;
/// A copy engine pays for each row, so shorter ones cross the link with their gaps.
const LEAST_ROW_BYTES: u64 = 256;

/// A count of turns, and what each moves: bytes in the slot and in the destination, and elements of the stored tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Loop {
    pub extent: u64,
    pub src: u64,
    pub dst: u64,
    pub elements: u64,
}

/// A loop nest from a slot to a destination.
#[derive(Clone, Debug)]
pub(crate) struct Nest {
    /// Where the first element is in the slot, and its address in the destination.
    pub src: u64,
    pub dst: u64,
    /// Its flat index in the stored tensor.
    pub element: u64,
    /// Outermost first, and at least one.
    pub loops: Vec<Loop>,
}

impl Nest {
    /// The flat index of its last element, which is also its highest.
    pub fn last_element(&self) -> u64 {
        self.element + self.loops.iter().map(|each| (each.extent - 1) * each.elements).sum::<u64>()
    }

    /// Its earlier and its later elements. It must have more than one.
    pub fn halves(mut self) -> [Self; 2] {
        let level = self.loops.iter().position(|each| each.extent > 1).expect("one element is never cut");
        let (outer, mut later) = (self.loops[level], self.clone());
        let turns = outer.extent / 2;
        self.loops[level].extent = turns;
        later.loops[level].extent -= turns;
        later.src += turns * outer.src;
        later.dst += turns * outer.dst;
        later.element += turns * outer.elements;
        [self, later]
    }

    fn staged(&self) -> Range<u64> {
        self.src..self.src + staged_bytes(&self.loops)
    }

    /// What a turn of the outer loop reads, if it pays to skip the gaps between turns, as in a shard of columns.
    fn sparse_row_bytes(&self) -> Option<u64> {
        let bytes = staged_bytes(&self.loops[1..]);
        (LEAST_ROW_BYTES..=self.loops[0].src / 2).contains(&bytes).then_some(bytes)
    }
}

/// From the first byte that these loops read to just past the last.
fn staged_bytes(loops: &[Loop]) -> u64 {
    loops.iter().map(|each| (each.extent - 1) * each.src).sum::<u64>() + 1
}

/// A nest, with the scales that it needs in the same slot.
pub(crate) struct ScaledJob<'a> {
    pub nest: Nest,
    pub dtypes: (Dtype, Dtype),
    pub blocks: &'a Blocks,
    pub format: ScaleFormat,
    /// Where the scales are in the slot: after every job's elements, and at a multiple of their size.
    pub scales: Range<u64>,
    /// The flat index of the first of them.
    pub first_scale: u64,
}

impl ScaledJob<'_> {
    /// # Safety
    /// The destination must be host memory that nothing else touches meanwhile.
    pub unsafe fn run_on_cpu(&self, slot: &[u8]) {
        let Nest { src, dst, element, loops } = &self.nest;
        let (inner, outer) = loops.split_last().expect("a nest has a loop");
        for run in 0..outer.iter().map(|each| each.extent).product() {
            let (mut rest, mut src, mut dst, mut element): (u64, _, _, _) = (run, *src, *dst, *element);
            for each in outer.iter().rev() {
                let turn = rest % each.extent;
                rest /= each.extent;
                src += turn * each.src;
                dst += turn * each.dst;
                element += turn * each.elements;
            }
            // SAFETY: it is one run of the destination, for which the caller vouches.
            unsafe { self.widen_run(slot, inner, src, dst, element) };
        }
    }

    /// # Safety
    /// As for [`Self::run_on_cpu`], from `dst` on.
    unsafe fn widen_run(&self, slot: &[u8], run: &Loop, src: u64, dst: u64, element: u64) {
        let ((from, to), size) = (self.dtypes, self.dtypes.1.size() as usize);
        let scales = &slot[self.scales.start as usize..self.scales.end as usize];
        let is_contiguous = run.src == 1 && run.dst == to.size();
        let (mut narrow, mut wide) = ([0; GATHERED], [0; 4 * GATHERED]);
        let mut done = 0;
        while done < run.extent {
            let (index, sharing) = self.blocks.locate(element + done * run.elements);
            let scale = self.format.decode(scales, index - self.first_scale);
            let mut count = sharing.div_ceil(run.elements).min(run.extent - done) as usize;
            let (source, target) = (&slot[(src + done * run.src) as usize..], (dst + done * run.dst) as *mut u8);
            if is_contiguous {
                // SAFETY: these are elements of the run.
                let target = unsafe { std::slice::from_raw_parts_mut(target, count * size) };
                convert(from, to, scale, &source[..count], target);
            } else {
                count = count.min(GATHERED);
                for (at, byte) in narrow[..count].iter_mut().enumerate() {
                    *byte = source[at * run.src as usize];
                }
                convert(from, to, scale, &narrow[..count], &mut wide[..count * size]);
                for (at, value) in wide[..count * size].chunks_exact(size).enumerate() {
                    // SAFETY: this is an element of the run.
                    unsafe { target.add(at * run.dst as usize).copy_from_nonoverlapping(value.as_ptr(), size) };
                }
            }
            done += count as u64;
        }
    }

    /// The kernel's parameter, where it finds the bytes of the slot from `base` on.
    fn parameter(&self, base: u64) -> Scaled {
        let (nest, axes) = (&self.nest, self.blocks.axes());
        let mut scaled = Scaled {
            src: base + nest.src,
            dst: nest.dst,
            scales: base + self.scales.start,
            first_element: nest.element,
            first_scale: self.first_scale,
            groups: 1,
            run: nest.loops[nest.loops.len() - 1].extent as u32,
            src_dtype: self.dtypes.0 as u32,
            dst_dtype: self.dtypes.1 as u32,
            scale_dtype: if let ScaleFormat::Float(dtype) = self.format { dtype as u32 } else { E8M0 },
            dst_size: self.dtypes.1.size() as u32,
            loop_count: nest.loops.len() as u32,
            axis_count: axes.len() as u32,
            ..Scaled::default()
        };
        scaled.axes[..axes.len()].copy_from_slice(axes);
        for (level, &Loop { extent, src, dst, elements }) in nest.loops.iter().rev().enumerate() {
            let turns = if level == 0 { extent.div_ceil(GROUP) } else { extent };
            scaled.loops[level] = ScaledLoop { turns: Divisor::new(turns), src: src as u32, dst, elements };
            scaled.groups *= turns as u32;
        }
        scaled
    }
}

/// Before an upload is accepted: loads the kernel, which is all that these jobs need besides their slot.
pub(crate) fn prepare(engine: &Engine) -> Result<()> {
    engine.enter()?.load(&KERNEL)
}

/// Queues one launch for each job on a shared lane, and gives the event behind them. After an error, none is running.
///
/// # Safety
/// There must be a job. Each one's destination must be GPU memory, and it and the slot must last until the event.
pub(crate) unsafe fn queue(engine: &Engine, gpu: &Entered<'_>, slot: &Slot, jobs: &[ScaledJob<'_>]) -> Result<Event> {
    let mut lane = engine.lanes.shared(Direction::Up, SHARED_LANES, Feed::LOADER);
    let stream = lane.stream(gpu)?;
    // SAFETY: the caller vouches for the memory.
    let queued = unsafe { queue_on_lane(engine, gpu, slot, jobs, &mut lane) };
    queued.and_then(|()| gpu.record_for(Feed::LOADER.wait, stream)).inspect_err(|_| lane.drain(gpu))
}

/// A copy engine carries the bytes to the lane's ring, since the kernel's reads are too small to fill the link.
///
/// # Safety
/// As for [`queue`].
unsafe fn queue_on_lane(
    engine: &Engine,
    gpu: &Entered<'_>,
    slot: &Slot,
    jobs: &[ScaledJob<'_>],
    lane: &mut Lane,
) -> Result<()> {
    assert!(slot.capacity() <= RING_SLOT_BYTES);
    let stream = lane.stream(gpu)?;
    let ring = match lane.ring(gpu) {
        Ok(ring) => ring,
        Err(cause) => {
            engine.log(LogLevel::Warning, format_args!("a kernel takes the place of the ring: {cause}"));
            let (buffer, offset) = slot.place();
            let unreachable = || error!(Unsupported, "this GPU's kernels cannot address pinned memory");
            let base = buffer.extent().device_address.ok_or_else(unreachable)? + offset;
            // SAFETY: that is the slot as kernels see it, and the caller vouches for the rest.
            return unsafe { launch(engine, gpu, jobs, base, stream) };
        }
    };
    let mut carry_and_widen = |(): &mut (), on_gpu: &mut Slot| {
        let (from, to) = (slot.as_ptr() as u64, on_gpu.as_ptr() as u64);
        // SAFETY: the ring's slot is no smaller than this one.
        unsafe { carry(gpu, jobs, from, to, stream) }?;
        // SAFETY: the ring's slot now mirrors what the jobs read, and the caller vouches for the rest.
        unsafe { launch(engine, gpu, jobs, to, stream) }
    };
    chain::start(Some(gpu), &mut ring.slots, [Ok(())].into_iter(), &mut [Step::Stream(stream, &mut carry_and_widen)])
}

/// Copies what the jobs read of the slot at `from` to the same places from `to` on.
///
/// # Safety
/// Both must have the slot's size, and last until the stream has passed the copies.
unsafe fn carry(gpu: &Entered<'_>, jobs: &[ScaledJob<'_>], from: u64, to: u64, stream: Stream) -> Result<()> {
    let cover = |a: Range<u64>, b: Range<u64>| a.start.min(b.start)..a.end.max(b.end);
    let elements = jobs.iter().map(|job| job.nest.staged()).reduce(cover).unwrap_or_default();
    let scales = jobs.iter().map(|job| job.scales.clone()).reduce(cover).unwrap_or_default();
    // SAFETY: each range lies in the slot.
    let copy = |Range { start, end }| unsafe { gpu.copy(to + start, from + start, end - start, stream) };
    if let [ScaledJob { nest, .. }] = jobs
        && let Some(bytes) = nest.sparse_row_bytes()
    {
        let (rows, first) = (nest.loops[0], [from + nest.src, to + nest.src]);
        // SAFETY: the rows lie in the slot.
        unsafe { gpu.copy_rows(first, [rows.src; 2], bytes, rows.extent, stream) }?;
    } else if scales.start < elements.end + JOINED_GAP {
        return copy(cover(elements, scales));
    } else {
        copy(elements)?;
    }
    copy(scales)
}

/// # Safety
/// As for [`queue`], and kernels must find what the jobs read of their slot from `base` on.
unsafe fn launch(engine: &Engine, gpu: &Entered<'_>, jobs: &[ScaledJob<'_>], base: u64, stream: Stream) -> Result<()> {
    for job in jobs {
        let scaled = job.parameter(base);
        let grid = Grid { blocks: scaled.groups.div_ceil(THREADS).min(engine.max_thread_blocks), threads: THREADS };
        // SAFETY: this is the kernel's parameter, and the caller vouches for its addresses.
        unsafe { gpu.launch(&KERNEL, grid, &scaled, stream) }?;
    }
    Ok(())
}
