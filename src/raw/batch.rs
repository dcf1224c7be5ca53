//! Batches of pointer pairs, queued on the caller's stream by the driver or by one kernel.

use super::plan::{BatchMode, Span};
use super::spans::Spans;
use super::{CopyKind, reach_table};
use crate::api::batch::Batch;
use crate::api::context::Context;
use crate::api::request::{Order, TransferOptions};
use crate::api::transfer::Transfer;
use crate::cuda::batch::PairTables;
use crate::cuda::{Entered, Stream};
use crate::error::{Result, error, require, try_collect};
use crate::limits::{MAX_BYTES, MAX_IDS};
use crate::memory::{Detector, Scratch, Tier};
use crate::metrics::counters::Counter;
use crate::metrics::log::LogLevel;
use crate::plan::{DST, Direction, Route, SRC};
use crate::steps::engine::Engine;

/// Thread blocks that fill the link when reading host memory (`scatter_device`).
const READING_BLOCKS: u64 = 8;
/// The same when writing it. More only slow the kernels beside them (`beside_decode`).
const WRITING_BLOCKS: u64 = 2;
/// A thread block's 16 warps each take at least one pair, or one row of a long pair.
const PAIRS_PER_BLOCK: u64 = 16;
const BYTES_PER_BLOCK: u64 = PAIRS_PER_BLOCK * 4096;

/// Many copies, each from `src[i]` to `dst[i]`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Pairs {
    /// The sources.
    pub src: *const *const u8,
    /// The destinations.
    pub dst: *const *mut u8,
    /// The size of each pair, or NULL where all have `size`.
    pub sizes: *const u64,
    /// The size of every pair, or 0 where `sizes` is given.
    pub size: u64,
    /// The entries in each array.
    pub count: u64,
    /// Whether the arrays are tables in device or pinned memory, which the kernel reads in stream order.
    pub on_device: bool,
    /// The direction of every pair. Host arrays are checked against it; for tables it only sizes the kernel.
    pub kind: CopyKind,
}

impl Pairs {
    /// `count` pairs of `size` bytes each, from host arrays, in whichever direction their pointers say.
    pub fn new(src: *const *const u8, dst: *const *mut u8, count: u64, size: u64) -> Self {
        Self { src, dst, sizes: std::ptr::null(), size, count, on_device: false, kind: CopyKind::Inferred }
    }

    fn check_counts(&self) -> Result<()> {
        let Self { count, size, .. } = *self;
        require!(count <= MAX_IDS, "count is {count}, but the limit is {MAX_IDS}");
        require!(self.sizes.is_null() || size == 0, "size is {size} and sizes is given too; pass only one of them");
        require!(
            count.saturating_mul(size) <= MAX_BYTES,
            "count is {count} and size is {size}, which overflows the limit of {MAX_BYTES} bytes"
        );
        Ok(())
    }

    /// Whether the batch is known to move nothing.
    ///
    /// # Safety
    /// As for [`Context::copy_batch`].
    pub(crate) unsafe fn is_empty(&self) -> Result<bool> {
        if self.count == 0 || self.sizes.is_null() && self.size == 0 {
            return Ok(true);
        }
        self.check_counts()?;
        // SAFETY: the caller vouches for the array.
        Ok(!self.on_device
            && !self.sizes.is_null()
            && unsafe { self.array(None, self.sizes, "sizes") }?.iter().all(|&size| size == 0))
    }

    /// # Safety
    /// Unless it is NULL, `array` must have `count` entries in host memory.
    unsafe fn array<T>(&self, gpu: Option<&Entered<'_>>, array: *const T, name: &str) -> Result<&[T]> {
        require!(!array.is_null(), "{name} is NULL, but count is {}", self.count);
        require!(array.is_aligned(), "{name} is {array:p}, which is not aligned to its entries of 8 bytes");
        // A table in device memory would crash the process here, were it taken for a host array.
        Detector::new(gpu).detect(array as u64, 8 * self.count, Some(Tier::System)).map_err(|cause| {
            match cause.kind() {
                crate::ErrorKind::InvalidArgument => error!(
                    InvalidArgument,
                    "{name} is not {} readable entries in host memory; is it a table on the device?", self.count
                ),
                _ => cause.within(name),
            }
        })?;
        // SAFETY: the caller vouches for the length, which is within the limit.
        Ok(unsafe { std::slice::from_raw_parts(array, self.count as usize) })
    }

    /// Checks host arrays.
    ///
    /// # Safety
    /// As for [`Context::copy_batch`].
    unsafe fn spans(&self, engine: &Engine, gpu: &Entered<'_>) -> Result<Spans> {
        // SAFETY: the caller vouches for the arrays.
        let (src, dst, sizes) = unsafe {
            let sizes = if self.sizes.is_null() { None } else { Some(self.array(Some(gpu), self.sizes, "sizes")?) };
            (self.array(Some(gpu), self.src, "src")?, self.array(Some(gpu), self.dst, "dst")?, sizes)
        };
        let pair = |index: usize| [src[index] as u64, dst[index] as u64, sizes.map_or(self.size, |sizes| sizes[index])];
        Spans::check(engine, gpu, (0..src.len()).map(pair), self.kind)
    }
}

impl Context {
    /// Queues a batch of copies on `stream`. They run in any order. A batch of no bytes never touches the driver.
    ///
    /// Host arrays are checked as [`Self::copy_pointers`] checks one pair, and for overlap between pairs, and are free
    /// once the call returns. Tables on the device need the kernel, and their entries are not checked.
    ///
    /// # Safety
    /// Each array must have `count` entries. The memory that they name, and tables on the device, must stay valid until
    /// the transfer ends. In tables, each pair must be device or pinned memory and no write may overlap another access.
    pub unsafe fn copy_batch(
        &self,
        pairs: &Pairs,
        mode: BatchMode,
        stream: Stream,
        options: &TransferOptions<'_>,
    ) -> Result<Transfer> {
        let submit = || {
            // SAFETY: the caller vouches for the arrays.
            if unsafe { pairs.is_empty() }? {
                return self.nothing(options);
            }
            let (engine, batch) = (self.engine(), self.batch(Order::On(stream), options)?);
            let queue = Queue { engine, gpu: &engine.enter()?, stream, count: pairs.count as usize, options };
            if pairs.on_device {
                return queue.tables(batch, pairs, mode);
            }
            // SAFETY: the caller vouches for the arrays.
            queue.spans(batch, &unsafe { pairs.spans(engine, queue.gpu) }?, mode)
        };
        submit().map_err(|error: crate::Error| error.labelled(options.label))
    }
}

/// Where a batch goes. Its methods trust the memory that [`Context::copy_batch`]'s caller vouched for.
struct Queue<'a> {
    engine: &'a Engine,
    gpu: &'a Entered<'a>,
    stream: Stream,
    count: usize,
    options: &'a TransferOptions<'a>,
}

impl Queue<'_> {
    fn tables(&self, batch: Batch<'_>, pairs: &Pairs, mode: BatchMode) -> Result<Transfer> {
        if !matches!(mode, BatchMode::Auto | BatchMode::Kernel) {
            return Err(error!(
                Unsupported,
                "mode is {mode:?}, but only the kernel reads tables on the device; pass host arrays"
            ));
        }
        let Pairs { count, size, .. } = *pairs;
        let (src, dst) =
            (reach_table(self.gpu, pairs.src, count, "src")?, reach_table(self.gpu, pairs.dst, count, "dst")?);
        let sizes = if pairs.sizes.is_null() { 0 } else { reach_table(self.gpu, pairs.sizes, count, "sizes")? };
        let (tables, direction) = (PairTables { src, dst, sizes, row_ends: 0, count, size }, pairs.kind.direction());
        self.kernel(batch, tables, (sizes == 0).then_some(count * size), direction.unwrap_or(Direction::Local), None)
    }

    fn spans(&self, batch: Batch<'_>, all: &Spans, mode: BatchMode) -> Result<Transfer> {
        let (count, unreachable) = (all.spans.len() as u64, all.unreachable());
        let captured = self.gpu.capture_of(self.stream)?.is_some();
        let mode = match mode {
            BatchMode::Auto if captured && count > 1 => BatchMode::Kernel,
            BatchMode::Auto => BatchMode::automatic(count, all.bytes, all.direction, unreachable.is_none()),
            given => given,
        };
        if let Some(index) = unreachable {
            let reason = format_args!("pair {index} has a side that is not device or pinned memory");
            match mode {
                _ if captured => return Err(error!(Unsupported, "the stream is being captured, but {reason}")),
                BatchMode::Kernel => {
                    return Err(error!(Unsupported, "mode is Kernel, but {reason}; pin it, or use another mode"));
                }
                _ if self.options.nonblocking => return Err(error!(Busy, "{reason}, so the driver may wait")),
                _ => {}
            }
        }
        match mode {
            BatchMode::Kernel => return self.kernel_on_spans(batch, all),
            BatchMode::BatchOnly => self.gpu.refuse_capture(self.stream, "the driver's batch call")?,
            _ => {}
        }
        batch.queue_own((Route::Plain, all.direction.into()), self.count, all.bytes, (), || match mode {
            BatchMode::BatchOnly => self.batch_call(&all.spans),
            BatchMode::BatchOrSingle if !captured => self.batch_call(&all.spans).or_else(|error| {
                self.engine.counters.add(Counter::BatchFallbacks, Route::Plain, 1);
                self.engine.log(
                    LogLevel::Warning,
                    format_args!("{}; making single copies", error.labelled(self.options.label)),
                );
                // No pair writes what another reads, so repeating those that were queued does no harm.
                self.singly(&all.spans)
            }),
            _ => self.singly(&all.spans),
        })
    }

    fn batch_call(&self, spans: &[Span]) -> Result<()> {
        let column = |field: fn(&Span) -> u64| try_collect(spans.iter().map(field), "pairs");
        let (src, dst, sizes) = (column(|span| span.src)?, column(|span| span.dst)?, column(|span| span.bytes)?);
        // SAFETY: each span was checked to lie in one allocation, and apart from the others.
        unsafe { self.gpu.copy_batch([&src, &dst, &sizes], self.stream) }
    }

    fn singly(&self, spans: &[Span]) -> Result<()> {
        spans.iter().try_for_each(|&Span { src, dst, bytes, index, .. }| {
            // SAFETY: each span was checked to lie in one allocation.
            unsafe { self.gpu.copy(dst, src, bytes, self.stream) }
                .map_err(|error| error.within(format_args!("only the pairs before pair {index} were copied")))
        })
    }

    /// The kernel reads each entry about once, so the tables stay in pinned memory and need no upload.
    fn kernel_on_spans(&self, batch: Batch<'_>, all: &Spans) -> Result<Transfer> {
        let (count, size) = (all.spans.len(), all.spans[0].bytes);
        let scratch = self.engine.scratch.take(self.gpu, Tier::Pinned, 24 * count as u64)?;
        // SAFETY: the scratch is ours alone, page-aligned, and has room for three columns.
        let columns = unsafe { std::slice::from_raw_parts_mut(scratch.address() as *mut u64, 3 * count) };
        for (at, &Span { for_kernels, bytes, .. }) in all.spans.iter().enumerate() {
            (columns[at], columns[count + at], columns[2 * count + at]) = (for_kernels[SRC], for_kernels[DST], bytes);
        }
        let [src, dst, sizes] = [0, 1, 2].map(|column| scratch.device_address() + 8 * column * count as u64);
        let sizes = if all.spans.iter().all(|span| span.bytes == size) { 0 } else { sizes };
        let tables = PairTables { src, dst, sizes, row_ends: 0, count: count as u64, size };
        self.kernel(batch, tables, Some(all.bytes), all.direction, Some(scratch))
    }

    /// `bytes` is `None` where only the GPU knows it.
    fn kernel(
        &self,
        batch: Batch<'_>,
        mut tables: PairTables,
        bytes: Option<u64>,
        direction: Direction,
        held: Option<Scratch>,
    ) -> Result<Transfer> {
        let row_ends = (tables.sizes != 0)
            .then(|| self.engine.scratch.take(self.gpu, Tier::Device, 8 * tables.count))
            .transpose()?;
        tables.row_ends = row_ends.as_ref().map_or(0, Scratch::address);
        let most = match direction {
            Direction::Local => 2 * u64::from(self.gpu.device.info.multiprocessors),
            Direction::Down => WRITING_BLOCKS,
            Direction::Up | Direction::Host => READING_BLOCKS,
        };
        let useful =
            bytes.map_or(most, |bytes| bytes.div_ceil(BYTES_PER_BLOCK).max(tables.count.div_ceil(PAIRS_PER_BLOCK)));
        let blocks = useful.min(most).min(self.engine.max_thread_blocks.into()) as u32;
        batch.queue_own((Route::Kernel, direction.into()), self.count, bytes.unwrap_or(0), (held, row_ends), || {
            // SAFETY: the transfer holds our tables until the stream has passed the kernel.
            unsafe { self.gpu.copy_pairs(&tables, blocks, self.stream) }
        })
    }
}
