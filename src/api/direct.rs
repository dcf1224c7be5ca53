//! Plans for copies that the submitting thread queues by itself. They depend on the two caches and the ranges, but not
//! on the ids, so they are kept.

use std::sync::Arc;

use crate::cuda::{Entered, Stream};
use crate::error::Result;
use crate::layout::Axis;
use crate::plan::{self, Direction, Facts, IdList, Nest, Route, RouteChoice, Setting};
use crate::steps::copy_engine;
use crate::steps::engine::Engine;
use crate::steps::job::{Job, Op};
use crate::steps::kernel::{Launch, Launcher, Reach};
use crate::sync::Mutex;

/// An engine has a plan for each count of blocks, and may have one for each layer.
const PLACES: usize = 1024;
/// A plan with more launches or nests than this is not worth its room.
const MOST_STEPS: usize = 8;

/// All that a plan depends on.
type Key = [u64; 25];

pub(super) struct Plan {
    key: Key,
    pub choice: RouteChoice,
    facts: Facts,
    steps: Steps,
}

enum Steps {
    Launches(Vec<Launch>),
    Copies(Vec<Nest>),
}

/// Each key has one place, where it replaces whatever was there.
#[derive(Default)]
pub(super) struct Plans(Mutex<Vec<Option<Arc<Plan>>>>);

/// Whether the job is a plain copy between two caches that is queued whole: inside the GPU, or small.
pub(super) fn is_direct(job: &Job, setting: Setting) -> bool {
    let is_brief = match job.direction() {
        Direction::Host => false,
        Direction::Local => true,
        Direction::Up | Direction::Down => job.bytes() <= setting.small_bytes(),
    };
    let is_reachable = job.operands().iter().all(|side| side.cache().is_some_and(|cache| cache.device_bases.is_some()));
    let is_plain = matches!(job.op, Op::Copy) && !job.has_packed_side();
    is_plain && is_brief && is_reachable && !job.has_device_ids() && setting != Setting::Capture
}

fn key_of(job: &Job, setting: Setting, demand: Option<Route>) -> Key {
    let mut key = [0; 25];
    for (words, side) in key.as_chunks_mut::<12>().0.iter_mut().zip(job.operands()) {
        let selection = &side.selection;
        words[0] = side.cache().map_or(0, |cache| cache.placement.id());
        words[1] = u64::from(selection.slots) + 2 * u64::from(matches!(selection.ids, IdList::Host(_)));
        words[2..7].copy_from_slice(&Axis::INNER.map(|axis| selection.window.start(axis)));
        words[7..].copy_from_slice(&Axis::INNER.map(|axis| selection.window.count(axis)));
    }
    key[24] = setting as u64 + 8 * demand.map_or(0, |route| route as u64);
    key
}

fn place_of(key: &Key) -> usize {
    let folded = key.iter().fold(0u64, |folded, word| folded.rotate_left(7) ^ word);
    (folded.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54) as usize % PLACES
}

impl Plans {
    /// The plan of a job that [`is_direct`], unless its route takes more than one stream.
    pub fn get(
        &self,
        engine: &Engine,
        gpu: &Entered<'_>,
        job: &Job,
        setting: Setting,
        demand: Option<Route>,
    ) -> Result<Option<Arc<Plan>>> {
        let key = key_of(job, setting, demand);
        let place = place_of(&key);
        if let Some(Some(plan)) = self.0.lock().get(place)
            && plan.key == key
        {
            return Ok(Some(plan.clone()));
        }
        let facts = job.facts(Some(gpu.device), setting)?;
        let choice = plan::choose(&facts, demand)?;
        if job.nests(plan::Nesting::Any)?.len() > MOST_STEPS {
            return Ok(None);
        }
        let steps = match choice.route {
            Route::Plain => Steps::Copies(copy_engine::nests(job)?),
            Route::Kernel => {
                Launcher::prepare(engine, gpu, job)?;
                let mut launches = Vec::new();
                Launcher { reach: Reach::of(&facts), ..Launcher::local(engine, gpu) }.plan(job, |launch| {
                    launches.extend((launches.len() <= MOST_STEPS).then_some(launch));
                    Ok(())
                })?;
                if launches.len() > MOST_STEPS {
                    return Ok(None);
                }
                Steps::Launches(launches)
            }
            _ => return Ok(None),
        };
        let (plan, mut plans) = (Arc::new(Plan { key, choice, facts, steps }), self.0.lock());
        plans.resize(PLACES, None);
        plans[place] = Some(plan.clone());
        Ok(Some(plan))
    }
}

impl Plan {
    /// # Safety
    /// This must be the plan that [`Plans::get`] gave for `job`, whose caches must outlive the work.
    pub unsafe fn queue(&self, engine: &Engine, gpu: &Entered<'_>, job: &Job, stream: Stream) -> Result<()> {
        match &self.steps {
            Steps::Launches(launches) => {
                // SAFETY: jobs with equal keys differ only in the values of their ids.
                launches.iter().try_for_each(|launch| unsafe { launch.queue(gpu, job, stream) })
            }
            Steps::Copies(nests) => copy_engine::queue_nests(engine, gpu, job, nests, &self.facts, stream),
        }
    }
}
