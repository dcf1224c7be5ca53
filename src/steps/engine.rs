//! What the steps of a context's transfers work with: its GPU, streams, staging, counters and log.

use std::fmt;
use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::lanes::Lanes;
use super::packing_totals::PackingTotals;
use super::report::Report;
use crate::cuda::{Device, Entered, OwnedStream, Urgency};
use crate::error::{Result, error};
use crate::memory::{ScratchPool, Tier};
use crate::metrics::counters::{Counter, Counters};
use crate::metrics::log::{LogLevel, Logger};
use crate::pipeline::slots::SlotPool;
use crate::plan::Route;
use crate::sync::Process;

/// A context's limits, with the defaults filled in.
pub(crate) struct Budget {
    pub threads: usize,
    pub staging_bytes: u64,
    pub max_thread_blocks: u32,
}

pub(crate) struct Engine {
    pub device: Option<Arc<Device>>,
    pub threads: usize,
    pub max_thread_blocks: u32,
    /// Pinned where there is a GPU.
    pub staging: Arc<SlotPool>,
    pub scratch: ScratchPool,
    pub counters: Counters,
    pub lanes: Lanes,
    small_copies: OnceCell<OwnedStream>,
    replay_report: OnceCell<Arc<Report>>,
    packing_totals: OnceCell<PackingTotals>,
    logger: Option<(Logger, LogLevel)>,
    process: Process,
}

impl Engine {
    pub fn new(device: Option<u32>, budget: &Budget, logger: Option<(Logger, LogLevel)>) -> Result<Arc<Self>> {
        let device = device.map(Device::open).transpose()?;
        let staging_tier = if device.is_some() { Tier::Pinned } else { Tier::System };
        Ok(Arc::new(Self {
            threads: budget.threads,
            max_thread_blocks: budget.max_thread_blocks,
            staging: SlotPool::with_threads(device.clone(), staging_tier, budget.staging_bytes, budget.threads),
            scratch: ScratchPool::default(),
            counters: Counters::default(),
            lanes: Lanes::new(device.clone()),
            small_copies: OnceCell::new(),
            replay_report: OnceCell::new(),
            packing_totals: OnceCell::new(),
            device,
            logger,
            process: Process::current(),
        }))
    }

    pub fn ordinal(&self) -> Option<u32> {
        self.device.as_ref().map(|device| device.ordinal)
    }

    pub fn enter(&self) -> Result<Entered<'_>> {
        self.gpu()?.enter()
    }

    /// See [`Device::enter_to_queue`].
    pub fn enter_to_queue(&self, may_be_current: bool) -> Result<Entered<'_>> {
        self.gpu()?.enter_to_queue(may_be_current)
    }

    pub fn gpu(&self) -> Result<&Arc<Device>> {
        let missing = || error!(NoGpu, "streams and device memory need a GPU, and this context has none");
        self.device.as_ref().ok_or_else(missing)
    }

    /// Enters the GPU's context only to query events or wait for them, which works even where [`Self::enter`] fails.
    pub fn enter_to_wait(&self) -> Option<Entered<'_>> {
        self.device.as_ref()?.enter_to_wait().ok()
    }

    pub fn enter_if_any(&self) -> Result<Option<Entered<'_>>> {
        self.device.as_ref().map(Device::enter).transpose()
    }

    /// Refuses memory on a GPU that is not this context's. `name` says what it is.
    pub fn check_reach(&self, holder: Option<u32>, name: impl fmt::Display) -> Result<()> {
        match (holder, self.ordinal()) {
            (Some(holder), None) => Err(error!(NoGpu, "the {name} is on GPU {holder}, but the context has no GPU")),
            (Some(holder), Some(own)) if holder != own => {
                Err(error!(Unsupported, "the {name} is on GPU {holder}, but the context has GPU {own}"))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a forked child, which has the context's locks but not its threads.
    pub fn check_process(&self) -> Result<()> {
        if self.process.is_current() {
            return Ok(());
        }
        Err(error!(Unsupported, "the context belongs to the process before a fork; make a new one in the child"))
    }

    pub fn log(&self, level: LogLevel, line: fmt::Arguments<'_>) {
        if let Some((logger, _)) = self.logger.as_ref().filter(|(_, least)| level <= *least) {
            _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| logger(level, &line.to_string())));
        }
    }

    /// A small copy that is done when it returns, on a stream that never waits for anyone's work.
    ///
    /// # Safety
    /// Both ranges must be valid, and each lie in one allocation.
    pub unsafe fn copy_now(&self, gpu: &Entered<'_>, dst: u64, src: u64, bytes: u64) -> Result<()> {
        let stream = self.small_copies.get_or_try_init(|| gpu.create_stream(Urgency::Urgent))?.get();
        // SAFETY: the caller vouches for the ranges, and the copy is done before they can go.
        unsafe { gpu.copy(dst, src, bytes, stream) }?;
        gpu.synchronize(stream)
    }

    /// The one flag that all replays set on an id out of range, having no transfer to report to.
    pub(super) fn replay_report(&self, gpu: &Entered<'_>) -> Result<Arc<Report>> {
        self.replay_report.get_or_try_init(|| Report::new(&self.scratch, gpu, 1).map(Arc::new)).cloned()
    }

    pub fn collect_replay_report(&self) {
        let found = self.process.is_current() && self.replay_report.get().is_some_and(|report| report.clear(0));
        self.counters.add(Counter::ReplayIdErrors, Route::Kernel, found.into());
    }

    pub(super) fn packing_totals(&self, gpu: &Entered<'_>) -> Result<&PackingTotals> {
        // SAFETY: the totals give ranges of their own buffers.
        let copy = |dst, src, bytes| unsafe { self.copy_now(gpu, dst, src, bytes) };
        self.packing_totals.get_or_try_init(|| PackingTotals::new(&self.scratch, gpu, copy))
    }

    pub fn collect_packing_totals(&self) {
        if let Some(totals) = self.packing_totals.get().filter(|_| self.process.is_current()) {
            totals.collect(&self.counters);
        }
    }
}
