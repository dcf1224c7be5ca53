//! The handle that transfers are submitted to.

use std::fmt;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use super::batch::{Batch, choose, sort_ids};
use super::direct::Plans;
use super::request::{CacheCopy, Order, TransferOptions};
use super::transfer::Transfer;
use crate::codec::Codec;
use crate::error::{Error, Result, require, try_vec};
use crate::layout::Layout;
use crate::limits::{MAX_COPIES, MAX_THREADS};
use crate::memory::{AllocateOptions, BorrowOptions, Buffer, Tier, pin_piece_bytes};
use crate::metrics::counters::Counter;
use crate::metrics::log::{LogLevel, Logger};
use crate::metrics::snapshot::Snapshot;
use crate::plan::{Route, RouteChoice, Setting, check_race_of_one, check_races};
use crate::schedule::scheduler::Scheduler;
use crate::steps::engine::{Budget, Engine};

const DEFAULT_STAGING: u64 = 512 << 20;
const LEAST_STAGING: u64 = 1 << 20;
/// More threads than this add nothing to a PCIe 5 link (`pageable`).
const DEFAULT_THREADS: usize = 16;

/// Options of a context. Zero means the default.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ContextOptions {
    /// Host threads for each route. The default is what the affinity mask and the cgroup's quota allow, up to 16.
    pub threads: u32,
    /// The most host staging, at least 1 MiB. The default is 512 MiB, allocated only as it is needed.
    pub staging_bytes: u64,
    /// The most thread blocks in any kernel, which caps how much of the GPU a transfer takes. The default is no cap.
    pub max_thread_blocks: u32,
    /// Where log lines go. The default is nowhere.
    pub logger: Option<Logger>,
    /// The least important level that is logged.
    pub log_level: LogLevel,
}

/// One GPU or none, with its streams, threads, staging and counters. Clones share it.
///
/// Dropping it never waits for a transfer: those in flight run to their end. To shut down, [`Context::drain`] first.
#[derive(Clone)]
pub struct Context(Arc<Open>);

struct Open {
    scheduler: Arc<Scheduler>,
    plans: Plans,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.scheduler.close();
        if self.scheduler.engine.check_process().is_err() {
            // One of the parent's threads may have been changing them.
            std::mem::forget(std::mem::take(&mut self.plans));
        }
    }
}

impl ContextOptions {
    fn budget(&self) -> Result<Budget> {
        let &Self { threads, staging_bytes, max_thread_blocks, .. } = self;
        require!(u64::from(threads) <= MAX_THREADS, "threads is {threads}, but the limit is {MAX_THREADS}");
        require!(
            staging_bytes == 0 || staging_bytes >= LEAST_STAGING,
            "staging_bytes is {staging_bytes}, but the least is {LEAST_STAGING}"
        );
        Ok(Budget {
            threads: match threads {
                0 => std::thread::available_parallelism().map_or(1, NonZero::get).min(DEFAULT_THREADS),
                given => given as usize,
            },
            staging_bytes: if staging_bytes == 0 { DEFAULT_STAGING } else { staging_bytes },
            max_thread_blocks: match max_thread_blocks {
                0 => i32::MAX as u32,
                given => given.min(i32::MAX as u32),
            },
        })
    }
}

impl Context {
    /// A context on GPU `device`, or with `None` one for host memory and files, which needs no driver.
    pub fn new(device: Option<u32>, options: &ContextOptions) -> Result<Self> {
        let logger = options.logger.clone().map(|logger| (logger, options.log_level));
        let scheduler = Scheduler::new(Engine::new(device, &options.budget()?, logger)?);
        Ok(Self(Arc::new(Open { scheduler, plans: Plans::default() })))
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.scheduler().engine
    }

    pub(crate) fn scheduler(&self) -> &Arc<Scheduler> {
        &self.0.scheduler
    }

    /// Begins to put a transfer together.
    pub(crate) fn batch<'a>(&'a self, order: Order, options: &'a TransferOptions<'a>) -> Result<Batch<'a>> {
        Batch::new(self.scheduler(), order, options)
    }

    /// Its GPU, if it has one.
    pub fn device(&self) -> Option<u32> {
        self.engine().ordinal()
    }

    /// Allocates system, pinned or device memory. Host memory comes zeroed, on huge pages where the system allows.
    ///
    /// Pinned memory that the cgroup's limit or the machine has no room for is refused with `OutOfMemory`.
    pub fn allocate(&self, bytes: u64, tier: Tier, options: &AllocateOptions) -> Result<Buffer> {
        require!(
            options.codec == Codec::None && options.budget_bytes == 0,
            "a codec or a budget is set, but only a cache can be packed, not a buffer"
        );
        self.allocate_for(None, bytes, tier, options)
    }

    /// The same for a `cache`: its layout, and the distance from one of its buffers to the next.
    pub(super) fn allocate_for(
        &self,
        cache: Option<(&Layout, u64)>,
        bytes: u64,
        tier: Tier,
        options: &AllocateOptions,
    ) -> Result<Buffer> {
        let engine = self.engine();
        let piece_bytes = if tier == Tier::Pinned { pin_piece_bytes(bytes, cache)? } else { 0 };
        let buffer = {
            let gpu = if tier == Tier::System { None } else { engine.enter_if_any()? };
            Buffer::allocate_in_pieces(gpu.as_ref(), tier, bytes, options, engine.threads, piece_bytes)?
        };
        if let Some(warning) = buffer.numa_warning() {
            engine.log(LogLevel::Warning, format_args!("{warning}"));
        }
        Ok(buffer)
    }

    /// Borrows the caller's memory, after finding out what it really is.
    ///
    /// # Safety
    /// The memory must stay valid, and be writable unless `read_only` is set, until the buffer and every cache and
    /// transfer that uses it are gone. That is when the release callback runs.
    pub unsafe fn borrow(&self, pointer: *mut u8, bytes: u64, options: BorrowOptions) -> Result<Buffer> {
        // SAFETY: the caller vouches for the memory.
        unsafe { Buffer::borrow(self.engine().enter_if_any()?.as_ref(), pointer as u64, bytes, options, ()) }
    }

    /// Checks the copies and starts them. A refused transfer writes nothing.
    pub fn submit(&self, copies: &[CacheCopy<'_>], order: Order, options: &TransferOptions<'_>) -> Result<Transfer> {
        self.submit_copies(copies, order, options).map_err(|error| error.labelled(options.label))
    }

    fn submit_copies(&self, copies: &[CacheCopy<'_>], order: Order, options: &TransferOptions<'_>) -> Result<Transfer> {
        let (engine, count) = (self.engine(), copies.len());
        if let [copy] = copies {
            let request = copy.check(engine)?;
            request.accesses(None).map_or(Ok(()), check_race_of_one)?;
            let mut batch = self.batch(order, options)?;
            if let Some(transfer) = batch.submit_directly(&request, &self.0.plans)? {
                return Ok(transfer);
            }
            batch.add(request)?;
            return batch.submit();
        }
        require!(count as u64 <= MAX_COPIES, "there are {count} copies, but the limit is {MAX_COPIES}");
        let blame = |index: usize| move |error: Error| error.within(format_args!("copies[{index}]"));
        let (mut requests, mut accesses) = (try_vec(count, "copies")?, try_vec(2 * count, "copies")?);
        for (index, copy) in copies.iter().enumerate() {
            requests.push(copy.check(engine).map_err(blame(index))?);
        }
        for (index, request) in requests.iter().enumerate() {
            accesses.extend(request.accesses(Some(index)).into_iter().flatten());
        }
        check_races(accesses)?;
        let mut batch = self.batch(order, options)?;
        for (index, request) in requests.into_iter().enumerate() {
            batch.add(request).map_err(blame(index))?;
        }
        batch.submit()
    }

    /// The route that `copy` would take under `order` at the default priority, and why. Nothing is moved.
    pub fn explain(&self, copy: &CacheCopy<'_>, order: Order) -> Result<RouteChoice> {
        let engine = self.engine();
        let setting = match order {
            Order::On(stream) if engine.enter()?.capture_of(stream)?.is_some() => Setting::Capture,
            Order::On(_) => Setting::CallersStream,
            _ => Setting::ContextStreams,
        };
        let mut request = copy.check(engine)?;
        sort_ids(&mut request, setting)?;
        Ok(choose(engine, &request, setting)?.0)
    }

    /// Waits until no transfer is in flight. A `Timeout` means that some still are, and still use their memory.
    pub fn drain(&self, timeout: Option<Duration>) -> Result<()> {
        self.scheduler().drain(timeout)
    }

    /// A counter's value for one route, or over all.
    pub fn counter(&self, counter: Counter, route: Option<Route>) -> u64 {
        let engine = self.engine();
        match counter {
            Counter::StagingPeakBytes => return engine.staging.peak(),
            Counter::ReplayIdErrors => engine.collect_replay_report(),
            Counter::PackedRawBytes | Counter::PackedBytes => engine.collect_packing_totals(),
            _ => {}
        }
        engine.counters.read(counter, route)
    }

    /// Reads every figure. `name` is any text of 256 bytes at most, and tells this context from others in
    /// [`crate::prometheus_text`].
    ///
    /// Transfers are not held up, so one that ends meanwhile may be in some figures and not yet in others.
    pub fn snapshot(&self, name: &str) -> Result<Snapshot> {
        let engine = self.engine();
        engine.check_process()?;
        engine.collect_replay_report();
        engine.collect_packing_totals();
        Snapshot::take(name, &engine.counters, engine.staging.peak())
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("device", &self.device()).finish_non_exhaustive()
    }
}
