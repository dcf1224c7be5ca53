//! Puts a transfer's GPU pieces on streams at once, behind their gates, instead of leaving them to the workers.

use std::sync::Arc;
use std::time::Instant;

use super::pending::{Claims, Events};
use super::progress::{Locked, Patience, Progress, profiled};
use super::work::PartWork;
use crate::cuda::{self, Entered, Stream};
use crate::error::Result;
use crate::steps::gpu::{GpuJob, Overlap};
use crate::steps::lanes::{LaneRequest, LentLane};
use crate::sync::MutexGuard;
use crate::transfer::events::{Event, Gate};

/// Keeps the lists behind one event short, since there is no way to refuse a transfer here for want of memory.
const MOST_CLAIMS: usize = 1024;
/// A lane with this much on it is worth going around.
const LONG_BYTES: u64 = 32 << 20;

/// Pieces of the same stages and direction, which share one event.
struct Bundle {
    claims: Claims,
    jobs: Vec<Arc<GpuJob>>,
    gates: Events,
    is_long: bool,
}

impl Progress {
    /// Queues whatever the machine has for this thread.
    pub(super) fn queue_due(self: &Arc<Self>, state: &mut Locked<'_>, gpu: Option<&Entered<'_>>) {
        while let Some(bundle) = next_bundle(state) {
            state.began.get_or_insert_with(Instant::now);
            let queue = || match gpu {
                Some(gpu) => self.queue_bundle(gpu, &bundle),
                None => self.queue_bundle(&self.engine().enter()?, &bundle),
            };
            let queued = MutexGuard::unlocked(state, || profiled(self.label(), queue));
            let Bundle { claims, jobs, .. } = bundle;
            drop(jobs);
            self.note_queued(state, claims, queued);
        }
    }

    /// Queues the GPU pieces of the first `stages` stages, in order. `turn` is the lock `hurrying`.
    pub(super) fn hurry(
        self: &Arc<Self>,
        state: &mut Locked<'_>,
        gpu: Option<&Entered<'_>>,
        stages: usize,
        turn: MutexGuard<'_, ()>,
    ) {
        while state.machine.hurried_stages() < stages {
            state.machine.apply(Event::Hurried);
            self.queue_due(state, gpu);
            self.act(state, Patience::None);
        }
        drop(turn);
        // Another waiter may want later stages queued.
        self.changed.notify_all();
    }

    pub(super) fn hurry_all(self: &Arc<Self>) {
        // A failure shows again when the first pieces are queued.
        let gpu = self.engine().enter().ok();
        let turn = self.hurrying.lock();
        let mut state = self.state.lock();
        let stages = state.machine.stage_count();
        self.hurry(&mut state, gpu.as_ref(), stages, turn);
    }

    fn queue_bundle(&self, gpu: &Entered<'_>, bundle: &Bundle) -> Result<cuda::Event> {
        let mut lane = None;
        let queued = self.queue_jobs(gpu, bundle, &mut lane);
        match (&queued, &mut lane) {
            (Ok(event), Some(lane)) if bundle.is_long => lane.mark_long(self.number, event),
            (Ok(_), _) => {}
            (Err(_), _) => {
                lane.iter().for_each(|lane| lane.drain(gpu));
                self.terms.on_stream.iter().for_each(|&stream| _ = gpu.synchronize(stream));
            }
        }
        queued
    }

    /// On a caller's stream, only the ring needs a lane.
    fn queue_jobs<'a>(
        &'a self,
        gpu: &Entered<'_>,
        bundle: &Bundle,
        lent: &mut Option<LentLane<'a>>,
    ) -> Result<cuda::Event> {
        let (engine, callers) = (self.engine(), self.terms.on_stream);
        let needs_lane = |job: &GpuJob| callers.is_none() || job.uses_the_ring();
        let mut lanes_stream: Option<Stream> = None;
        if let Some(job) = bundle.jobs.iter().find(|job| needs_lane(job)) {
            let (way, is_urgent) = (job.direction(), self.terms.priority > 0);
            let wants_ring = bundle.jobs.iter().any(|job| job.uses_the_ring());
            let request = LaneRequest { way, is_urgent, transfer: Some(self.number), wants_ring, gates: &bundle.gates };
            lanes_stream = Some(lent.insert(engine.lanes.ordered(gpu, &request)).stream_behind(gpu, &bundle.gates)?);
        }
        let overlap = Overlap::WithinLane(&bundle.gates);
        for (job, claim) in bundle.jobs.iter().zip(&bundle.claims) {
            match (lent.as_mut().filter(|_| needs_lane(job)), callers) {
                (Some(lane), _) => _ = job.queue_on_lane(engine, gpu, claim.pieces.clone(), lane, overlap)?,
                (None, Some(stream)) => job.queue_on_stream(engine, gpu, claim.pieces.clone(), stream)?,
                (None, None) => unreachable!("work without a caller's stream has a lane"),
            }
        }
        if let Some((callers, ours)) = callers.zip(lanes_stream) {
            gpu.order_after(callers, ours)?;
        }
        gpu.record(callers.or(lanes_stream).expect("a bundle has a job"))
    }
}

fn next_bundle(state: &mut Locked<'_>) -> Option<Bundle> {
    let machine = &mut state.machine;
    let first = machine.claim_to_queue(None, |_| true)?;
    let (part, direction_of) = (first.part, |work: &PartWork| work.as_gpu().map(|job| job.direction()));
    let direction = machine.work(part).and_then(direction_of);
    let mut claims = Claims::from_buf([first]);
    while claims.len() < MOST_CLAIMS
        && let Some(claim) = machine.claim_to_queue(Some(part), |work| direction_of(work) == direction)
    {
        claims.push(claim);
    }
    let jobs: Vec<_> = claims.iter().filter_map(|claim| machine.work(claim.part)?.as_gpu().cloned()).collect();
    debug_assert_eq!(jobs.len(), claims.len(), "only GPU work is queued");
    let is_long = jobs.iter().any(|job| job.link_bytes() > 0 && job.whole_bytes() > LONG_BYTES);
    let gates = state.pending.of_gates(state.machine.stages_of(part).map(Gate::Stage).chain([Gate::Start]));
    Some(Bundle { claims, jobs, gates, is_long })
}
