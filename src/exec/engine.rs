//! What a context's transfers and threads share. It lives until the last of them is gone.

use std::fmt;
use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;

use super::counters::Counters;
use super::gpu::{GpuTask, Report};
use super::lanes::{Lanes, SHARED_LANES};
use super::monitor::Monitor;
use super::workers::Workers;
use super::{ContextOptions, Counter, Job, LogLevel, Logger, Queue, cpu, staged::StagedTask};
use crate::cuda::{Device, Entered, Event, OwnedStream, Urgency};
use crate::error::{Result, error, require};
use crate::limits::MAX_THREADS;
use crate::memory::{ScratchPool, Staging};
use crate::plan::{self, Direction, Facts, Route, RouteChoice, Setting};
use crate::sync::{Condvar, Mutex, Process};

const DEFAULT_STAGING: u64 = 512 << 20;
const LEAST_STAGING: u64 = 1 << 20;
/// More threads than this add nothing to a PCIe 5 link (`pageable`).
const DEFAULT_THREADS: usize = 16;

pub(crate) struct Engine {
    pub device: Option<Arc<Device>>,
    pub threads: usize,
    pub max_thread_blocks: u32,
    pub staging: Arc<Staging>,
    pub scratch: ScratchPool,
    pub counters: Counters,
    pub(super) lanes: Lanes,
    pub(super) workers: Workers,
    pub(super) monitor: Monitor,
    /// For host threads, and for threads that feed the GPU, by direction.
    host_queues: [Queue; 4],
    gpu_queues: [Queue; 4],
    errands: OnceCell<OwnedStream>,
    replay_report: OnceCell<Arc<Report>>,
    logger: Option<(Logger, LogLevel)>,
    process: Process,
    activity: Mutex<Activity>,
    quiet: Condvar,
}

#[derive(Default)]
struct Activity {
    transfers: usize,
    closed: bool,
}

/// A job that may still be running on the GPU. Dropping it waits.
#[must_use]
pub(crate) struct Pending(Option<Box<(Arc<Device>, Event, GpuTask)>>);

impl Pending {
    pub fn wait(mut self) -> Result<()> {
        self.finish()
    }

    fn finish(&mut self) -> Result<()> {
        let Some(running) = self.0.take() else { return Ok(()) };
        let (device, event, _task) = &*running;
        event.wait(&device.enter_to_wait()?)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        _ = self.finish();
    }
}

/// When a wait of `timeout` that starts now gives up.
pub(super) fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}

impl Engine {
    pub(super) fn new(device: Option<u32>, options: &ContextOptions) -> Result<Arc<Self>> {
        let &ContextOptions { threads, staging_bytes, max_thread_blocks, log_level, .. } = options;
        require!(u64::from(threads) <= MAX_THREADS, "threads is {threads}, but the limit is {MAX_THREADS}");
        require!(
            staging_bytes == 0 || staging_bytes >= LEAST_STAGING,
            "staging_bytes is {staging_bytes}, but the least is {LEAST_STAGING}"
        );
        let threads = match threads {
            0 => std::thread::available_parallelism().map_or(1, NonZero::get).min(DEFAULT_THREADS),
            given => given as usize,
        };
        let device = device.map(Device::open).transpose()?;
        Ok(Arc::new(Self {
            staging: Staging::new(device.clone(), if staging_bytes == 0 { DEFAULT_STAGING } else { staging_bytes }),
            device,
            threads,
            max_thread_blocks: if max_thread_blocks == 0 {
                i32::MAX as u32
            } else {
                max_thread_blocks.min(i32::MAX as u32)
            },
            scratch: ScratchPool::default(),
            counters: Counters::default(),
            lanes: Lanes::default(),
            workers: Workers::default(),
            monitor: Monitor::default(),
            host_queues: std::array::from_fn(|_| Queue::new(threads)),
            gpu_queues: std::array::from_fn(|_| Queue::new(SHARED_LANES)),
            errands: OnceCell::new(),
            replay_report: OnceCell::new(),
            logger: options.logger.clone().map(|logger| (logger, log_level)),
            process: Process::current(),
            activity: Mutex::default(),
            quiet: Condvar::new(),
        }))
    }

    pub fn ordinal(&self) -> Option<u32> {
        self.device.as_ref().map(|device| device.ordinal)
    }

    pub fn enter(&self) -> Result<Entered<'_>> {
        self.enter_if_any()?
            .ok_or_else(|| error!(NoGpu, "streams and device memory need a GPU, and this context has none"))
    }

    /// Enters the GPU's context only to query events or wait for them, which works even where [`Self::enter`] fails.
    pub(super) fn enter_to_wait(&self) -> Option<Entered<'_>> {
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

    pub(super) fn host_queue(&self, direction: Direction) -> Queue {
        self.host_queues[direction as usize]
    }

    pub(super) fn gpu_queue(&self, direction: Direction) -> Queue {
        self.gpu_queues[direction as usize]
    }

    /// The route of a job, with the facts behind it where both sides are memory.
    pub(super) fn choose(
        &self,
        job: &Job,
        setting: Setting,
        demand: Option<Route>,
    ) -> Result<(RouteChoice, Option<Facts>)> {
        if let Some(store) = job.dst.store().or(job.src.store()) {
            return Ok((plan::choose_stored(store.route(), setting, demand)?, None));
        }
        let facts = job.facts(self.device.is_some(), setting)?;
        Ok((plan::choose(&facts, demand)?, Some(facts)))
    }

    /// Starts a job between two memories, with ids on the host, as one step of a feature's piece.
    ///
    /// Host work is done on this thread before it returns. Staging is taken only between pageable and device memory.
    pub fn start(&self, job: Job) -> Result<Pending> {
        let facts = job.facts(self.device.is_some(), Setting::Pipeline)?;
        match plan::choose(&facts, None)?.route {
            _ if facts.bytes == 0 => {}
            Route::Cpu => cpu::run(&job, job.dst.cache().is_some())?,
            Route::Staged => StagedTask::new(self, job)?.run_all(self)?,
            route => {
                let gpu = self.enter()?;
                let task = GpuTask::new(self, &gpu, job, route, facts)?;
                let event = self.lanes.queue_shared(self, &gpu, &task, 0..task.piece_count())?;
                return Ok(Pending(Some(Box::new((gpu.device.clone(), event, task)))));
            }
        }
        Ok(Pending(None))
    }

    /// Runs such a job to its end.
    pub fn run(&self, job: Job) -> Result<()> {
        self.start(job)?.wait()
    }

    /// A small copy that is done when it returns, on a stream that never waits for anyone's work.
    ///
    /// # Safety
    /// Both ranges must be valid, and each lie in one allocation.
    pub unsafe fn copy_now(&self, gpu: &Entered<'_>, dst: u64, src: u64, bytes: u64) -> Result<()> {
        let stream = self.errands.get_or_try_init(|| gpu.create_stream(Urgency::Urgent))?.get();
        // SAFETY: the caller vouches for the ranges, and the copy is done before they can go.
        unsafe { gpu.copy(dst, src, bytes, stream) }?;
        gpu.synchronize(stream)
    }

    /// The one flag that all replays set on an id out of range, having no transfer to report to.
    pub(super) fn replay_report(&self, gpu: &Entered<'_>) -> Result<Arc<Report>> {
        self.replay_report.get_or_try_init(|| Report::new(self, gpu, 1).map(Arc::new)).cloned()
    }

    pub(super) fn collect_replay_report(&self) {
        let found =
            self.replay_report.get().filter(|_| self.process.is_current()).map_or(0, |report| report.take().count());
        self.counters.add(Counter::ReplayIdErrors, Route::Kernel, found as u64);
    }

    pub(super) fn transfer_began(&self) {
        self.activity.lock().transfers += 1;
    }

    /// Says whether that was the last transfer of a closed context, whose threads the caller must then dismiss.
    pub(super) fn transfer_ended(&self) -> bool {
        let mut activity = self.activity.lock();
        activity.transfers -= 1;
        if activity.transfers == 0 {
            self.quiet.notify_all();
        }
        activity.transfers == 0 && activity.closed
    }

    pub(super) fn drain(&self, timeout: Option<Duration>) -> Result<()> {
        self.check_process()?;
        let deadline = deadline(timeout);
        let mut activity = self.activity.lock();
        while let count @ 1.. = activity.transfers {
            match deadline {
                Some(deadline) if Instant::now() >= deadline => {
                    return Err(error!(Timeout, "{count} transfers were still in flight at the deadline"));
                }
                Some(deadline) => _ = self.quiet.wait_until(&mut activity, deadline),
                None => self.quiet.wait(&mut activity),
            }
        }
        Ok(())
    }

    /// Ends the threads now if nothing is in flight, and otherwise after the last transfer.
    pub(super) fn close(self: &Arc<Self>) {
        if self.check_process().is_err() {
            // The parent's threads may have held any lock, so the child frees nothing.
            return std::mem::forget(self.clone());
        }
        let mut activity = self.activity.lock();
        activity.closed = true;
        if activity.transfers == 0 {
            drop(activity);
            self.dismiss_threads();
            self.workers.join();
            self.monitor.join();
        }
    }

    pub(super) fn dismiss_threads(&self) {
        self.workers.dismiss();
        self.monitor.dismiss();
    }
}
