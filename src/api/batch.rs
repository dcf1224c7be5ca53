//! Turns checked jobs into the parts of one transfer, and starts it. All that can be refused comes before any write.

use std::iter::once;
use std::ops::Range;
use std::sync::Arc;

use super::direct::{Plans, is_direct};
use super::layers;
use super::request::{Order, Request, TransferOptions};
use super::shared_reads::{SharedRead, SharedReads, reads_part_of_a_grain};
use super::transfer::Transfer;
use crate::cuda::{Capture, Entered, Event, Stream};
use crate::error::{Error, Result, error, require, try_collect};
use crate::layout::Axis;
use crate::metrics::flows::Flow;
use crate::metrics::log::LogLevel;
use crate::plan::{self, Facts, Route, RouteChoice, Setting};
use crate::routes::admission::{self, AdmissionTask};
use crate::routes::host::CpuTask;
use crate::routes::staged::StagedTask;
use crate::schedule::progress::{Progress, Terms, profiled};
use crate::schedule::scheduler::Scheduler;
use crate::schedule::task::Task;
use crate::schedule::work::{Kept, PartWork};
use crate::steps::device_ids::Stretch;
use crate::steps::engine::Engine;
use crate::steps::gpu::GpuJob;
use crate::steps::job::{Job, Memory};
use crate::steps::lanes::LaneRequest;
use crate::transfer::events::Room;
use crate::transfer::ledger::{Entry, Shares};
use crate::transfer::machine::Machine;
use crate::transfer::parts::{Parts, Role};

/// A transfer that is being put together.
pub(crate) struct Batch<'a> {
    scheduler: &'a Arc<Scheduler>,
    engine: &'a Arc<Engine>,
    order: Order,
    options: &'a TransferOptions<'a>,
    /// Entered when first needed, so that an empty transfer never touches the driver.
    gpu: Option<Entered<'a>>,
    capture: Option<Capture>,
    parts: Parts<PartWork>,
    shared_reads: SharedReads,
}

/// The route of a request, with the facts behind it where both sides are memory.
pub(super) fn choose(engine: &Engine, request: &Request, setting: Setting) -> Result<(RouteChoice, Option<Facts>)> {
    if request.job.dst.overflow_heap().is_some() {
        admission::check(&request.job)?;
        return Ok((plan::choose_admitted(request.job.direction(), setting, request.demand)?, None));
    }
    if let Some(backend) = &request.backend {
        return Ok((plan::choose_stored(backend.route(), setting, request.demand)?, None));
    }
    let facts = request.job.facts(engine.device.as_deref(), setting)?;
    Ok((plan::choose(&facts, request.demand)?, Some(facts)))
}

/// Puts the ids in the order of those in host memory, where that may turn short spans into long ones. It gives the
/// caller's position of each.
pub(super) fn sort_ids(request: &mut Request, setting: Setting) -> Result<Option<Vec<u32>>> {
    let (way, job) = (request.job.direction(), &mut request.job);
    let is_pinned = job.operands().iter().all(|side| side.cache().is_some_and(|cache| cache.device_bases.is_some()));
    if !way.crosses_the_link()
        || !is_pinned
        || job.bytes() <= setting.small_bytes()
        || request.demand == Some(Route::Kernel)
    {
        return Ok(None);
    }
    let sides = job.selections();
    let Some(order) = plan::host_order(sides[way.host_side()], sides[1 - way.host_side()])? else { return Ok(None) };
    for side in [&mut job.src.selection, &mut job.dst.selection] {
        side.ids = side.ids.in_order(&order)?;
    }
    Ok(Some(order))
}

fn entry(copy: usize, job: &Job, route: Route) -> Entry {
    let flow = match (job.src.has_backend(), job.dst.has_backend()) {
        (_, true) => Flow::Write,
        (true, false) => Flow::Read,
        (false, false) => job.direction().into(),
    };
    let shares =
        Shares { tokens: job.dst.selection.window.range(Axis::Token), per_id: job.dst.selection.tokens_per_id() };
    Entry { copy, route, flow, bytes: job.bytes(), shares: Some(shares) }
}

impl<'a> Batch<'a> {
    pub fn new(scheduler: &'a Arc<Scheduler>, order: Order, options: &'a TransferOptions<'a>) -> Result<Self> {
        let engine = &scheduler.engine;
        engine.check_process()?;
        let is_on_stream = matches!(order, Order::On(_));
        require!(
            !(options.held && is_on_stream),
            "held stages run on the context's streams; order the transfer after the stream, not on it"
        );
        if let Some(earlier) = options.after {
            earlier.progress().map_err(|error| error.within("after"))?;
            require!(
                !is_on_stream,
                "after is set, but a transfer that follows another runs on the context's streams, not on the caller's"
            );
        }
        let (parts, shared_reads) = (Parts::new(), SharedReads::default());
        Ok(Self { scheduler, engine, order, options, gpu: None, capture: None, parts, shared_reads })
    }

    fn enter(&mut self) -> Result<&Entered<'a>> {
        let gpu = self.gpu.take().map_or_else(|| self.engine.enter_to_queue(self.order != Order::Unordered), Ok)?;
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

    fn log_route(&self, copy: usize, bytes: u64, RouteChoice { route, reason, .. }: &RouteChoice) {
        let label = self.options.label.unwrap_or_default();
        self.engine
            .log(LogLevel::Debug, format_args!("{label:?}: copy {copy}, {bytes} bytes by route {route}: {reason}"));
    }

    /// Adds the next copy. Its maker has ruled out races.
    pub fn add(&mut self, mut request: Request) -> Result<()> {
        let copy = self.parts.add_copy(request.stages(), request.job.dst.selection.ids.len() as usize)?;
        if request.job.bytes() == 0 {
            return Ok(());
        }
        let setting = self.setting()?;
        if let Some(order) = sort_ids(&mut request, setting)? {
            self.parts.outcome.reorder(copy, order);
        }
        let (choice, facts) = choose(self.engine, &request, setting)?;
        self.log_route(copy, request.job.bytes(), &choice);
        if choice.route.is_gpu_only() || !request.job.has_device_ids() {
            self.add_routed(copy, request, choice.route, facts)
        } else {
            self.add_with_fetched_ids(copy, request, choice.route)
        }
    }

    fn add_with_fetched_ids(&mut self, copy: usize, request: Request, route: Route) -> Result<()> {
        if self.options.nonblocking {
            return Err(error!(Busy, "route {route} would wait for the GPU to fetch the ids; pass them from the host"));
        }
        let early = "reads ids on the GPU at once, so it cannot";
        require!(!self.options.held, "route {route} {early} be held; pass them from the host");
        require!(
            self.options.after.is_none(),
            "route {route} {early} follow another transfer; pass them from the host"
        );
        // These stand for the copy even if nothing is left of it.
        self.parts.add_entry(Entry { bytes: 0, shares: None, ..entry(copy, &request.job, route) })?;
        let (engine, after, mut has_bad_ids) = (self.engine, self.order.stream(), false);
        engine.fetch_job(self.enter()?, request.job.clone(), after)?.each_stretch(|stretch| match stretch {
            Stretch::Good(job) => self.add_routed(copy, Request { job: job.clone(), ..request.clone() }, route, None),
            Stretch::Bad(at, error) => {
                self.parts.outcome.fail(copy, at..at + 1, error);
                has_bad_ids = true;
                Ok(())
            }
        })?;
        match has_bad_ids {
            true => self.parts.add_part(PartWork::Nothing, Role::Plain, once(copy as u32), request.stages()),
            false => Ok(()),
        }
    }

    fn add_routed(&mut self, copy: usize, request: Request, route: Route, facts: Option<Facts>) -> Result<()> {
        self.check_nonblocking(route)?;
        self.parts.add_entry(entry(copy, &request.job, route))?;
        if request.job.dst.overflow_heap().is_some() {
            return self.add_admitted(copy, request);
        }
        if request.by_layer {
            return self.add_layers(copy, &request, route, facts);
        }
        let work = match request.backend {
            Some(backend) if !self.options.held && reads_part_of_a_grain(&request.job, backend.layer_grain(false)) => {
                return self.shared_reads.add(backend, request.job, copy as u32, request.stage);
            }
            Some(backend) => PartWork::Host(backend.task(self.engine, vec![request.job])?),
            None => self.work_in_memory(request.job, route, facts)?,
        };
        self.parts.add_part(work, Role::Plain, once(copy as u32), once(request.stage))
    }

    /// All the layers of a block find room together, so they are one part.
    fn add_admitted(&mut self, copy: usize, request: Request) -> Result<()> {
        if request.by_layer && self.options.held {
            return Err(admission::refuse_held_layers());
        }
        let stages = request.stages();
        let work = PartWork::Host(Arc::new(AdmissionTask::new(self.engine, request.job)?));
        self.parts.add_part(work, Role::Plain, once(copy as u32), stages)
    }

    fn work_in_memory(&mut self, job: Job, route: Route, facts: Option<Facts>) -> Result<PartWork> {
        let engine = self.engine;
        Ok(match facts {
            Some(facts) if route.is_gpu_only() => {
                PartWork::Gpu(Arc::new(GpuJob::new(engine, self.enter()?, job, route, facts)?))
            }
            _ if route == Route::Staged => PartWork::Host(Arc::new(StagedTask::new(engine, job)?)),
            _ => PartWork::Host(Arc::new(CpuTask::new(engine, job))),
        })
    }

    fn add_layers(&mut self, copy: usize, request: &Request, route: Route, whole: Option<Facts>) -> Result<()> {
        let grain = request.backend.as_ref().map_or(1, |backend| backend.layer_grain(request.job.dst.has_backend()));
        // The first job of each size, whose plan serves the others.
        let mut models = Vec::<Arc<GpuJob>>::new();
        for part in layers::cut(&request.job, route, whole.as_ref(), grain, self.options.held)? {
            let job = request.job.narrow(&request.job.window().with(Axis::Layer, part.layers.clone()));
            let work = match (&request.backend, whole, models.iter().find(|model| model.is_like(&job))) {
                (Some(backend), ..) => PartWork::Host(backend.clone().task(self.engine, vec![job])?),
                (None, _, Some(model)) => PartWork::Gpu(Arc::new(model.sibling(job))),
                (None, Some(whole), None) if route.is_gpu_only() => {
                    let facts = job.facts(self.engine.device.as_deref(), whole.setting)?;
                    let facts = Facts { whole_bytes: whole.bytes, ..facts };
                    let work = self.work_in_memory(job, plan::choose(&facts, request.demand)?.route, Some(facts))?;
                    models.extend(work.as_gpu().cloned());
                    work
                }
                (None, ..) => self.work_in_memory(job, route, None)?,
            };
            let Range { start, end } = part.layers;
            let stages = (start as u32..end as u32).map(|layer| request.stage + layer);
            self.parts.add_part(work, part.role, once(copy as u32), stages)?;
        }
        Ok(())
    }

    /// Adds a feature's own task as the next copy, with this many positions and bytes.
    pub fn add_task(
        &mut self,
        task: Arc<dyn Task>,
        route: Route,
        flow: Flow,
        positions: usize,
        bytes: u64,
    ) -> Result<()> {
        plan::choose_stored(route, self.setting()?, None)?;
        self.check_nonblocking(route)?;
        let copy = self.parts.add_copy(once(0), positions)?;
        self.parts.add_entry(Entry { copy, route, flow, bytes, shares: None })?;
        self.parts.add_part(PartWork::Host(task), Role::Plain, once(copy as u32), once(0))
    }

    /// Adds the next copy, with these stages and this many positions, for jobs and tasks to serve between them.
    pub fn add_shared_copy(&mut self, stages: Range<u32>, positions: usize) -> Result<usize> {
        plan::choose_stored(Route::Cpu, self.setting()?, None)?;
        self.parts.add_copy(stages, positions)
    }

    /// Adds a job between two memories to such a copy. Its destination has all the copy's ids.
    pub fn share_job(&mut self, copy: usize, request: Request) -> Result<()> {
        let (choice, facts) = choose(self.engine, &request, self.setting()?)?;
        self.log_route(copy, request.job.bytes(), &choice);
        self.add_routed(copy, request, choice.route, facts)
    }

    /// Adds a task to such a copy. [`Self::share_entry`] says what it counts as.
    pub fn share_task(&mut self, copy: usize, task: Arc<dyn Task>, stages: Range<u32>) -> Result<()> {
        self.parts.add_part(PartWork::Host(task), Role::Plain, once(copy as u32), stages)
    }

    /// Has some positions of such a copy counted, with this many bytes each.
    pub fn share_entry(&mut self, copy: usize, way: (Route, Flow), positions: Range<usize>, bytes: u64) -> Result<()> {
        if bytes > 0 {
            self.check_nonblocking(way.0)?;
        }
        let shares = Some(Shares { tokens: positions.start as u64..positions.end as u64, per_id: 1 });
        self.parts.add_entry(Entry { copy, route: way.0, flow: way.1, bytes: bytes * positions.len() as u64, shares })
    }

    /// Fails positions of such a copy from the start, in all of its `stages`.
    pub fn share_failures(&mut self, copy: usize, stages: Range<u32>, lost: Vec<(Range<usize>, Error)>) -> Result<()> {
        if lost.is_empty() {
            return Ok(());
        }
        lost.into_iter().for_each(|(positions, error)| self.parts.outcome.fail(copy, positions, error));
        self.parts.add_part(PartWork::Nothing, Role::Plain, once(copy as u32), stages)
    }

    fn check_nonblocking(&self, route: Route) -> Result<()> {
        if self.options.nonblocking && !route.is_gpu_only() && matches!(self.order, Order::On(_)) {
            return Err(error!(
                Busy,
                "route {route} needs host threads, so on the caller's stream the call would wait"
            ));
        }
        Ok(())
    }

    fn terms(&self) -> Terms {
        let on_stream = if let Order::On(stream) = self.order { Some(stream) } else { None };
        Terms { priority: self.options.priority, on_stream, label: self.options.label.map(str::to_owned) }
    }

    /// Submits a transfer of one copy that is small or inside the GPU, by queueing it before anything else is done. It
    /// gives nothing, and does nothing, for any other copy.
    pub(super) fn submit_directly(&mut self, request: &Request, plans: &Plans) -> Result<Option<Transfer>> {
        let (engine, job, bytes) = (self.engine, &request.job, request.job.bytes());
        let has_room =
            matches!(self.order, Order::On(_)) || !matches!(self.scheduler.room(), Room::Limited { parts: 0, .. });
        let starts_now = !self.options.held && self.options.after.is_none() && has_room;
        let (Memory::Cache(src), Memory::Cache(dst)) = (&job.src.memory, &job.dst.memory) else { return Ok(None) };
        if !starts_now || request.by_layer || bytes == 0 {
            return Ok(None);
        }
        let setting = self.setting()?;
        if !is_direct(job, setting) {
            return Ok(None);
        }
        let Some(plan) = plans.get(engine, self.enter()?, job, setting, request.demand)? else { return Ok(None) };
        self.log_route(0, bytes, &plan.choice);
        self.scheduler.start_monitor()?;
        // SAFETY: it is the job's plan, and the transfer keeps the caches.
        let queued = self.queue_directly(job, |gpu, stream| unsafe { plan.queue(engine, gpu, job, stream) });
        let (entry, positions) = (entry(0, job, plan.choice.route), job.dst.selection.ids.len() as usize);
        let kept = Kept::Caches { _caches: [src.clone(), dst.clone()] };
        Ok(Some(self.follow(entry, request.stage, positions, kept, queued)))
    }

    /// Has `queue` put a job's work on the stream that the order calls for, and gives the event behind it.
    fn queue_directly(&self, job: &Job, queue: impl FnOnce(&Entered<'_>, Stream) -> Result<()>) -> Result<Event> {
        let gpu = self.gpu.as_ref().ok_or_else(|| error!(Internal, "a job was planned without its GPU"))?;
        let queue_on = |stream| {
            let queued = profiled(self.options.label, || queue(gpu, stream)).and_then(|()| gpu.record(stream));
            queued.inspect_err(|_| _ = gpu.synchronize(stream))
        };
        let gate = match self.order {
            Order::On(stream) => return queue_on(stream),
            Order::After(stream) => Some(gpu.record(stream)?),
            Order::Unordered => None,
        };
        let (way, is_urgent, gates) = (job.direction(), self.options.priority > 0, gate.as_slice());
        let mut lane =
            self.engine.lanes.ordered(gpu, &LaneRequest { way, is_urgent, transfer: None, wants_ring: false, gates });
        queue_on(lane.stream_behind(gpu, gates)?)
    }

    /// Makes the transfer of one copy that is on a stream already, or failed to get there.
    fn follow(&self, entry: Entry, stage: u32, positions: usize, kept: Kept, queued: Result<Event>) -> Transfer {
        let (machine, claim) =
            Machine::of_one_claimed(PartWork::Queued { positions, _kept: kept }, entry, stage, positions);
        let progress = Progress::new(self.scheduler, self.terms(), machine, None);
        progress.follow(claim, queued);
        Transfer::running(progress)
    }

    /// Submits work that `queue` itself puts on the caller's stream, as one copy. `held` lives until it is done.
    pub fn queue_own(
        mut self,
        (route, flow): (Route, Flow),
        positions: usize,
        bytes: u64,
        held: impl Send + Sync + 'static,
        queue: impl FnOnce() -> Result<()>,
    ) -> Result<Transfer> {
        self.setting()?;
        let (Some(gpu), Order::On(stream)) = (&self.gpu, self.order) else {
            return Err(error!(Internal, "work that queues itself needs the caller's stream"));
        };
        self.scheduler.start_monitor()?;
        let label = self.options.label.unwrap_or_default();
        self.engine.log(LogLevel::Debug, format_args!("{label:?}: {positions} pairs, {bytes} bytes by route {route}"));
        if let Some(capture) = self.capture {
            self.scheduler.tie_to_graph(gpu, capture, held)?;
            return queue().map(|()| Transfer::captured());
        }
        let queued = profiled(self.options.label, queue).and_then(|()| gpu.record(stream));
        let refusal = queued.as_ref().err().inspect(|_| _ = gpu.synchronize(stream)).cloned();
        let entry = Entry { copy: 0, route, flow, bytes, shares: None };
        let transfer = self.follow(entry, 0, positions, Kept::Other { _value: Arc::new(held) }, queued);
        refusal.map_or(Ok(transfer), Err)
    }

    pub fn submit(mut self) -> Result<Transfer> {
        for SharedRead { backend, jobs, owners } in std::mem::take(&mut self.shared_reads.reads) {
            let blame = |error: Error| match self.parts.outcome.copies().len() {
                1 => error,
                _ => error.within(format_args!("copies[{}]", owners[0].0)),
            };
            let work = PartWork::Host(backend.task(self.engine, jobs).map_err(blame)?);
            let (copies, stages) = (owners.iter().map(|owner| owner.0), owners.iter().map(|owner| owner.1));
            self.parts.add_part(work, Role::Plain, copies, stages)?;
        }
        if self.gpu.is_some() || self.options.held && self.engine.device.is_some() {
            self.scheduler.start_monitor()?;
        }
        if let (Some(gpu), Some(capture), Order::On(stream)) = (&self.gpu, self.capture, self.order) {
            return self.record_in_graph(gpu, capture, stream);
        }
        let needs_host = self.parts.work().iter().any(|work| matches!(work, PartWork::Host(_)));
        let uses_the_ring = self.parts.work().iter().filter_map(PartWork::as_gpu).any(|job| job.uses_the_ring());
        let gate = match (&self.gpu, self.order) {
            (Some(gpu), Order::On(stream)) if needs_host => gpu.record(stream)?.wait(Some(gpu)).map(|()| None)?,
            (Some(gpu), Order::On(stream)) if uses_the_ring => Some(gpu.record(stream)?),
            (Some(gpu), Order::After(stream)) => Some(gpu.record(stream)?),
            _ => None,
        };
        let (terms, earlier) = (self.terms(), self.options.after.map(Transfer::progress).transpose()?);
        let progress = Progress::new(self.scheduler, terms, Machine::new(self.parts, self.options.held)?, gate);
        match earlier {
            Some(earlier) => progress.start_after(earlier),
            None => progress.start(self.gpu.as_ref()),
        }
        drop(self.gpu);
        if needs_host && matches!(self.order, Order::On(_)) {
            progress.wait_until_queued();
        }
        Ok(Transfer::running(progress))
    }

    fn record_in_graph(&self, gpu: &Entered<'_>, capture: Capture, stream: Stream) -> Result<Transfer> {
        self.scheduler.tie_to_graph(gpu, capture, try_collect(self.parts.work().iter().cloned(), "copies")?)?;
        for job in self.parts.work().iter().filter_map(PartWork::as_gpu) {
            job.queue_on_stream(self.engine, gpu, 0..job.pieces(), stream)?;
        }
        Ok(Transfer::captured())
    }
}
