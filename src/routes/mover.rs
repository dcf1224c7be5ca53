//! The step between a slot of host staging and the caller's memory, for any route that stages its tiles.

use std::cell::RefCell;

use crate::cuda::Entered;
use crate::error::{Result, error};
use crate::pipeline::fence::Fence;
use crate::plan::{self, Direction, Facts, Setting};
use crate::steps::cpu;
use crate::steps::engine::Engine;
use crate::steps::gpu::GpuJob;
use crate::steps::job::{Job, Op, Operand};
use crate::steps::kernel::Launcher;
use crate::steps::lanes::Feed;

/// Bounds the list of plans, and how long a stream is kept from other threads, where a slot holds many tiny jobs.
const MOST_JOBS: usize = 128;

/// Serves one thread for one piece.
pub(crate) struct Mover<'a> {
    engine: &'a Engine,
    gpu: Option<Entered<'a>>,
    /// The size of the whole copy.
    whole_bytes: u64,
    feed: Feed,
    /// The latest tile on the GPU. Most are like the one before, and need no plan of their own.
    latest: RefCell<Option<GpuJob>>,
}

impl<'a> Mover<'a> {
    pub fn needs_gpu(job: &Job) -> bool {
        job.direction() != Direction::Host
    }

    /// Before a copy is accepted: loads the kernels and tables that its tiles may need.
    pub fn prepare(engine: &Engine, job: &Job) -> Result<()> {
        if !Self::needs_gpu(job) {
            return Ok(());
        }
        Launcher::prepare(engine, &engine.enter()?, job)
    }

    /// The same for copies between a side on the GPU and blocks that are not known yet, and that may be packed.
    pub fn prepare_packing(engine: &Engine, side: &Operand, is_packed: bool) -> Result<()> {
        let gpu = engine.enter()?;
        if is_packed {
            Launcher::prepare_packing(engine, &gpu)?;
        }
        Launcher::prepare(engine, &gpu, &Job { op: Op::Copy, src: side.clone(), dst: side.clone() })
    }

    /// For a copy of `whole_bytes`. Only one that `uses_gpu` calls the driver.
    pub fn new(engine: &'a Engine, uses_gpu: bool, whole_bytes: u64) -> Result<Self> {
        let gpu = uses_gpu.then(|| engine.enter()).transpose()?;
        Ok(Self { engine, gpu, whole_bytes, feed: Feed::SLEEPING, latest: RefCell::new(None) })
    }

    pub fn with_feed(self, feed: Feed) -> Self {
        Self { feed, ..self }
    }

    /// What the chain needs to poll this mover's fences.
    pub fn gpu(&self) -> Option<&Entered<'a>> {
        self.gpu.as_ref()
    }

    /// Starts jobs whose ids are on the host, and gives the fence behind them all. Their memory must last until then.
    /// After an error, none of them is still running.
    pub fn start(&self, jobs: impl IntoIterator<Item = Job>) -> Result<Fence> {
        let (mut jobs, mut fence) = (jobs.into_iter().filter(|job| job.bytes() > 0).peekable(), Fence::Passed);
        while jobs.peek().is_some() {
            // The next jobs may go on another stream, so their fence would not cover these.
            fence.wait(self.gpu())?;
            fence = self.start_together(jobs.by_ref().take(MOST_JOBS))?;
        }
        Ok(fence)
    }

    fn start_together(&self, jobs: impl Iterator<Item = Job>) -> Result<Fence> {
        let mut on_gpu = Vec::new();
        for job in jobs {
            if job.direction() == Direction::Host {
                // A slot gets ordinary stores, since whatever reads it next can do so from the CPU's cache.
                cpu::run(&job, job.dst.cache().is_some(), &self.engine.counters)?;
            } else {
                on_gpu.push(self.plan(job)?);
            }
        }
        let (Some(gpu), Some(last)) = (&self.gpu, on_gpu.last()) else { return Ok(Fence::Passed) };
        let event = GpuJob::queue_all_shared(self.engine, gpu, &on_gpu, last.lane_direction(), self.feed)?;
        self.latest.replace(on_gpu.pop());
        Ok(Fence::Gpu(event))
    }

    fn plan(&self, job: Job) -> Result<GpuJob> {
        let gpu = self.gpu.as_ref().ok_or_else(|| error!(Internal, "a tile needs the GPU, but its piece has none"))?;
        if let Some(latest) = self.latest.borrow().as_ref().filter(|latest| latest.is_like(&job)) {
            return Ok(latest.sibling(job));
        }
        let facts = job.facts(Some(gpu.device), Setting::ContextStreams)?;
        let facts = Facts { whole_bytes: self.whole_bytes.max(facts.bytes), ..facts };
        match plan::choose(&facts, None)?.route {
            route if route.is_gpu_only() => GpuJob::new(self.engine, gpu, job, route, facts),
            _ => Err(error!(Unsupported, "this GPU's kernels cannot address pinned memory")),
        }
    }
}
