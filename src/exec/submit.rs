//! Turns checked jobs into tasks, and starts them as one transfer. All that can be refused comes before any write.

use std::sync::Arc;

use super::cpu::CpuTask;
use super::device_ids::Stretch;
use super::gpu::GpuTask;
use super::monitor::Monitor;
use super::outcome::Outcome;
use super::progress::{Part, Progress};
use super::staged::StagedTask;
use super::task::Queued;
use super::{Engine, Job, LogLevel, Order, Task, Transfer, TransferOptions};
use crate::cuda::{Capture, Entered, Stream};
use crate::error::{Result, catch, error, require, try_collect, try_gather, try_push};
use crate::layout::Axis;
use crate::limits::MAX_COPIES;
use crate::plan::{Facts, Route, Setting};

/// A transfer that is being put together.
pub(crate) struct Batch<'a> {
    engine: &'a Arc<Engine>,
    order: Order,
    options: &'a TransferOptions<'a>,
    /// Entered when first needed, so that an empty transfer never touches the driver.
    gpu: Option<Entered<'a>>,
    capture: Option<Capture>,
    parts: Vec<Part>,
    /// The stage of each copy.
    stages: Vec<u32>,
    outcome: Outcome,
}

impl<'a> Batch<'a> {
    pub fn new(engine: &'a Arc<Engine>, order: Order, options: &'a TransferOptions<'a>) -> Result<Self> {
        engine.check_process()?;
        require!(
            !(options.held && matches!(order, Order::On(_))),
            "held stages run on the context's streams; order the transfer after the stream, not on it"
        );
        let (parts, stages) = (Vec::new(), Vec::new());
        Ok(Self { engine, order, options, gpu: None, capture: None, parts, stages, outcome: Outcome::default() })
    }

    fn enter(&mut self) -> Result<&Entered<'a>> {
        let gpu = self.gpu.take().map_or_else(|| self.engine.enter(), Ok)?;
        Ok(self.gpu.insert(gpu))
    }

    /// Examines the caller's stream, once.
    fn setting(&mut self) -> Result<Setting> {
        match self.order {
            _ if self.gpu.is_some() => {}
            Order::Unordered => {}
            Order::After(stream) => self.enter()?.refuse_capture(stream, "a transfer on the context's streams")?,
            Order::On(stream) => self.capture = self.enter()?.capture_of(stream)?,
        }
        Ok(match self.order {
            Order::On(_) if self.capture.is_some() => Setting::Capture,
            Order::On(_) => Setting::CallersStream,
            _ if self.options.priority > 0 => Setting::Urgent,
            _ => Setting::ContextStreams,
        })
    }

    fn add_copy(&mut self, stage: u32, positions: usize) -> Result<usize> {
        try_push(&mut self.stages, stage, "copies")?;
        self.outcome.add_copy(positions)
    }

    /// Adds a job as the next copy. Its maker has ruled out races.
    pub fn add_job(&mut self, job: Job, stage: u32, demand: Option<Route>) -> Result<()> {
        let copy = self.add_copy(stage, job.dst.selection.ids.len() as usize)?;
        if job.bytes() == 0 {
            return Ok(());
        }
        let (engine, setting) = (self.engine, self.setting()?);
        let (choice, facts) = engine.choose(&job, setting, demand)?;
        let (route, label) = (choice.route, self.options.label.unwrap_or_default());
        engine.log(
            LogLevel::Debug,
            format_args!("{label:?}: copy {copy}, {} bytes by route {route}: {}", job.bytes(), choice.reason),
        );
        if route.is_gpu_only() || !job.has_device_ids() {
            return self.add_routed(copy, job, route, facts);
        }
        if self.options.nonblocking {
            return Err(error!(Busy, "route {route} would wait for the GPU to fetch the ids; pass them from the host"));
        }
        require!(
            !self.options.held,
            "route {route} reads ids on the GPU at once, so it cannot be held; pass them from the host"
        );
        let after = self.order.stream();
        let parts_before = self.parts.len();
        engine.fetch_job(self.enter()?, job, after)?.each_stretch(|stretch| match stretch {
            Stretch::Good(job) => self.add_routed(copy, job.clone(), route, None),
            Stretch::Bad(at, error) => {
                self.outcome.fail(copy, at..at + 1, error);
                Ok(())
            }
        })?;
        if self.parts.len() == parts_before { self.push(Part::empty(copy, route)) } else { Ok(()) }
    }

    fn add_routed(&mut self, copy: usize, job: Job, route: Route, facts: Option<Facts>) -> Result<()> {
        let (engine, bytes) = (self.engine, job.bytes());
        let (tokens, per_id) = (job.dst.selection.window.range(Axis::Token), job.dst.selection.tokens_per_id());
        let task: Arc<dyn Task> = match (job.dst.store().or(job.src.store()).cloned(), facts) {
            (Some(store), _) => store.task(engine, job)?,
            (_, Some(facts)) if route.is_gpu_only() => {
                Arc::new(GpuTask::new(engine, self.enter()?, job, route, facts)?)
            }
            _ if route == Route::Staged => Arc::new(StagedTask::new(engine, job)?),
            _ => Arc::new(CpuTask::new(engine, job)),
        };
        self.add_part(Part::new(copy, task, route, bytes).of_tokens(tokens, per_id))
    }

    /// Adds a feature's own task as the next copy, with this many positions and bytes.
    pub fn add_task(&mut self, task: Arc<dyn Task>, route: Route, positions: usize, bytes: u64) -> Result<()> {
        let copy = self.add_copy(0, positions)?;
        crate::plan::choose_stored(route, self.setting()?, None)?;
        self.add_part(Part::new(copy, task, route, bytes))
    }

    fn add_part(&mut self, part: Part) -> Result<()> {
        if self.options.nonblocking && !part.is_gpu() && matches!(self.order, Order::On(_)) {
            return Err(error!(
                Busy,
                "route {} needs host threads, so on the caller's stream the call would wait", part.route
            ));
        }
        self.push(part)
    }

    fn push(&mut self, part: Part) -> Result<()> {
        require!(
            (self.parts.len() as u64) < MAX_COPIES,
            "padding and bad ids cut the copies into more than the limit of {MAX_COPIES}; pass fewer gaps, or use \
             pinned or device memory on both sides"
        );
        try_push(&mut self.parts, part, "copies")
    }

    /// Submits work that `queue` itself puts on the caller's stream, as one copy. `held` lives until it is done.
    pub fn queue_own(
        mut self,
        route: Route,
        positions: usize,
        bytes: u64,
        held: impl Send + Sync + 'static,
        queue: impl FnOnce() -> Result<()>,
    ) -> Result<Transfer> {
        let (engine, copy) = (self.engine, self.add_copy(0, positions)?);
        self.setting()?;
        let (Some(gpu), Order::On(stream)) = (&self.gpu, self.order) else {
            return Err(error!(Internal, "work that queues itself needs the caller's stream"));
        };
        engine.monitor.start(engine)?;
        let label = self.options.label.unwrap_or_default();
        engine.log(LogLevel::Debug, format_args!("{label:?}: {positions} pairs, {bytes} bytes by route {route}"));
        if let Some(capture) = self.capture {
            gpu.on_graph_destroyed(capture, Monitor::hold_for_graph(engine, Box::new(held)))?;
            return queue().map(|()| Transfer::captured());
        }
        let parts = vec![Part::new(copy, Arc::new(Queued { positions, _held: held }), route, bytes)];
        let progress = Progress::begin(engine, self.options, self.order, None, parts, self.stages, self.outcome)?;
        let queued = catch(queue).and_then(|()| gpu.record(stream)).inspect_err(|_| _ = gpu.synchronize(stream));
        progress.follow(queued).map(|()| Transfer::running(progress))
    }

    pub fn submit(self) -> Result<Transfer> {
        let Self { engine, order, options, gpu, capture, parts, stages, outcome } = self;
        if gpu.is_some() || options.held && engine.device.is_some() {
            engine.monitor.start(engine)?;
        }
        if let (Some(gpu), Some(capture), Order::On(stream)) = (&gpu, capture, order) {
            return record_in_graph(engine, gpu, capture, &parts, stream);
        }
        let needs_host = parts.iter().any(|part| !part.is_gpu());
        let gate = match (&gpu, order) {
            (Some(gpu), Order::After(stream)) => Some(Arc::new(gpu.record(stream)?)),
            (Some(gpu), Order::On(stream)) if needs_host => {
                gpu.record(stream)?.wait(gpu)?;
                None
            }
            _ => None,
        };
        let progress = Progress::begin(engine, options, order, gate, parts, stages, outcome)?;
        progress.release_unheld(gpu.as_ref());
        drop(gpu);
        if needs_host && matches!(order, Order::On(_)) {
            progress.wait_until_queued();
        }
        Ok(Transfer::running(progress))
    }
}

fn record_in_graph(
    engine: &Arc<Engine>,
    gpu: &Entered<'_>,
    capture: Capture,
    parts: &[Part],
    stream: Stream,
) -> Result<Transfer> {
    let tasks = try_gather(parts.iter().filter_map(Part::task), "copies")?;
    let held = try_collect(tasks.iter().cloned(), "copies")?;
    gpu.on_graph_destroyed(capture, Monitor::hold_for_graph(engine, Box::new(held)))?;
    for task in tasks.iter().filter_map(|task| task.as_gpu()) {
        task.queue_direct(engine, gpu, 0..task.piece_count(), stream)?;
    }
    Ok(Transfer::captured())
}
