//! The handle that transfers are submitted to.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Batch, CacheCopy, Counter, Engine, Order, Transfer, TransferOptions};
use crate::error::{Result, require, try_vec};
use crate::layout::Layout;
use crate::limits::MAX_COPIES;
use crate::memory::{AllocateOptions, BorrowOptions, Buffer, Tier, pin_piece_bytes};
use crate::plan::{Access, Route, RouteChoice, Setting, check_races};

/// How much a log line matters. Each value is also the C ABI's constant for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum LogLevel {
    /// A transfer failed, other than by a miss or a cancel.
    Error = 1,
    /// A slower way was taken.
    #[default]
    Warning = 2,
    /// A transfer was submitted, or has ended.
    Debug = 3,
}

/// Takes log lines, on any thread. It must not wait for a transfer.
pub type Logger = Arc<dyn Fn(LogLevel, &str) + Send + Sync>;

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

struct Open(Arc<Engine>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Context {
    /// A context on GPU `device`, or with `None` one for host memory and files, which needs no driver.
    pub fn new(device: Option<u32>, options: &ContextOptions) -> Result<Self> {
        Ok(Self(Arc::new(Open(Engine::new(device, options)?))))
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.0.0
    }

    /// Its GPU, if it has one.
    pub fn device(&self) -> Option<u32> {
        self.engine().ordinal()
    }

    /// Allocates system, pinned or device memory. Host memory comes zeroed, on huge pages where the system allows.
    ///
    /// Pinned memory that the cgroup's limit or the machine has no room for is refused with `OutOfMemory`.
    pub fn allocate(&self, bytes: u64, tier: Tier, options: &AllocateOptions) -> Result<Buffer> {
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
        require!(count as u64 <= MAX_COPIES, "there are {count} copies, but the limit is {MAX_COPIES}");
        let numbered = |index: usize| (count > 1).then_some(index);
        let blame = |index, error: crate::Error| match numbered(index) {
            Some(index) => error.within(format_args!("copies[{index}]")),
            None => error,
        };
        let mut jobs = try_vec(count, "copies")?;
        for (index, copy) in copies.iter().enumerate() {
            jobs.push(copy.check(engine).map_err(|error| blame(index, error))?);
        }
        let mut accesses = try_vec(2 * count, "copies")?;
        for (index, job) in jobs.iter().enumerate() {
            for (operand, writes) in [(&job.src, false), (&job.dst, true)] {
                let (selection, copy) = (&operand.selection, numbered(index));
                accesses.extend(operand.cache().map(|cache| Access {
                    placement: cache.placement(),
                    selection,
                    copy,
                    writes,
                }));
            }
        }
        check_races(accesses)?;
        let mut batch = Batch::new(engine, order, options)?;
        for (index, (job, copy)) in jobs.into_iter().zip(copies).enumerate() {
            batch.add_job(job, copy.stage, copy.route).map_err(|error| blame(index, error))?;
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
        Ok(engine.choose(&copy.check(engine)?, setting, copy.route)?.0)
    }

    /// Waits until no transfer is in flight. A `Timeout` means that some still are, and still use their memory.
    pub fn drain(&self, timeout: Option<Duration>) -> Result<()> {
        self.engine().drain(timeout)
    }

    /// A counter's value for one route, or over all.
    pub fn counter(&self, counter: Counter, route: Option<Route>) -> u64 {
        let engine = self.engine();
        match counter {
            Counter::StagingPeakBytes => return engine.staging.peak(),
            Counter::ReplayIdErrors => engine.collect_replay_report(),
            _ => {}
        }
        engine.counters.read(counter, route)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("device", &self.device()).finish_non_exhaustive()
    }
}
