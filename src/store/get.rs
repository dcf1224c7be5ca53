//! Accepts a get or a prefetch. Blocks that lie whole in memory become ordinary copies, and tasks [`fetch`] the others.
//!
//! [`fetch`]: super::fetch

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::binding::Call;
use super::fetch::{FetchTask, Lookup};
use super::hold::Pinned;
use super::index::arena::{Index, Ref};
use super::index::extents::Extents;
use super::index::leases::Kind;
use super::index::records::part::{EXTENTS, ROOMS, SUM};
use super::index::rooms::Rooms;
use super::scope::{Scope, Sides, narrowed, runs};
use super::share::{self, Form, Share};
use super::stats::Count;
use crate::api::apart::{self, Place};
use crate::api::context::Context;
use crate::api::request::{Order, Request, TransferOptions};
use crate::api::transfer::Transfer;
use crate::codec::format::Keeping;
use crate::error::{Error, Result, try_collect, try_push, try_vec};
use crate::layout::Axis;
use crate::memory::{Buffer, Release, Tier};
use crate::metrics::flows::Flow;
use crate::plan::{Direction, Route};
use crate::schedule::task::WorkQueue;
use crate::steps::job::{Job, Op};

/// Past this many copies, counting each layer of those that go by layer, a task does better than the planner.
const MOST_COPIES: usize = 16_384;

pub(super) fn miss() -> Error {
    Error::miss("the store does not have the key")
}

/// What a call takes from one part of a key.
pub(super) struct Source {
    pub taken: Share,
    pub part: Ref,
    pub form: Form,
    pub sum: u64,
    /// Empty if it is not in memory. Then `extents` is not.
    pub rooms: Rooms,
    pub extents: Extents,
}

pub(super) type Sources = SmallVec<[Source; 1]>;

/// `None` if the key is void.
pub(super) fn sources_of(index: &Index<'_>, key: Ref, wanted: &[Share]) -> Option<Sources> {
    if index.is_void(key) {
        return None;
    }
    let (parts, shares): (SmallVec<[Ref; 8]>, _) = (index.parts_of(key).collect(), index.shares_of(key));
    let mut sources = Sources::new();
    for &share in wanted {
        sources.extend(share::sources(share, &shares)?.into_iter().map(|(place, taken)| {
            let (part, rooms) = (parts[place], index.rooms(index.get(parts[place], ROOMS)));
            let extents = if rooms.is_empty() { index.extents(index.get(part, EXTENTS)) } else { Extents::new() };
            Source { taken, part, form: index.form_of(part), sum: index.get(part, SUM), rooms, extents }
        }));
    }
    Some(sources)
}

impl Source {
    /// Its primary places and its tail, if each has one room.
    pub fn places<'a>(&self, memory: &'a Buffer) -> Option<[Place<'a>; 2]> {
        let (first, last) = self.rooms.first().zip(self.rooms.last())?;
        let is_whole = first.end - first.start == self.form.primary_bytes && self.rooms.len() <= 2;
        is_whole.then_some([(memory, first.start), (memory, last.start)])
    }
}

/// A key whose parts are all where a job can reach them.
pub(super) struct Located<'a> {
    pub position: usize,
    pub sources: SmallVec<[(&'a Source, [Place<'a>; 2]); 1]>,
}

impl Located<'_> {
    /// Whether the same jobs can serve this and the next.
    fn joins(&self, next: &Self) -> bool {
        let kind = |(source, _): &(&Source, _)| (source.taken, source.form.share, source.form.is_packed);
        self.position + 1 == next.position && self.sources.iter().map(kind).eq(next.sources.iter().map(kind))
    }
}

/// The jobs that bring keys into the engine's blocks, each with its first layer there. They move only these `layers`.
pub(super) fn jobs(
    scope: &Scope,
    sides: &Sides,
    located: &[Located<'_>],
    layers: &Range<u64>,
    release: impl Fn() -> Option<Release>,
) -> Result<Vec<(Job, u32)>> {
    let mut jobs = Vec::new();
    for run in located.chunk_by(Located::joins) {
        for (number, (source, _)) in run[0].sources.iter().enumerate() {
            let (shape, Form { share, is_packed, .. }) = (&scope.shapes[usize::from(source.taken.cache)], source.form);
            let layer = |at: u64| shape.own.layers[0] + at.min(shape.own.layer_count()) as u16;
            let moved = Share { layers: [layer(layers.start), layer(layers.end)], ..shape.own };
            let side = sides.iter().find(|(cache, _)| *cache == usize::from(share.cache));
            let Some((taken, (_, side))) = source.taken.common(&moved).zip(side) else { continue };

            let places = try_collect(run.iter().map(|key| key.sources[number].1), "blocks")?;
            let src =
                apart::operand(&shape.layout_of(&share)?, is_packed.then_some(Keeping::Tails), &places, release())?;
            let (mut dst, per_block) = (narrowed(side, taken.within(&shape.own)), shape.like.extent(Axis::Token));
            let first = run[0].position as u64;
            dst.selection.window =
                dst.selection.window.with(Axis::Token, first * per_block..(first + run.len() as u64) * per_block);
            let first_layer = dst.selection.window.start(Axis::Layer) as u32;
            let job = Job { op: Op::Copy, src: narrowed(&src, taken.within(&share)), dst };
            try_push(&mut jobs, (job, first_layer), "copies")?;
        }
    }
    Ok(jobs)
}

/// Pins the keys that are there, and counts the call. It gives what each has, by position.
pub(super) fn look_up(scope: &Scope, keys: &[&[u8]], is_a_get: bool) -> Result<(Pinned, Vec<Option<Sources>>)> {
    let (wanted, mut found) = (scope.wanted(), try_vec(keys.len(), "keys")?);
    found.resize_with(keys.len(), || None);
    let pinned = Pinned::new(scope, keys, (Kind::MemoryPins, false), |index, position, key| {
        found[position] = sources_of(index, key, &wanted);
        if is_a_get {
            scope.reuse(index, key);
        }
    })?;
    let index = scope.session.lock()?;
    scope.raise_heads(&index, pinned.keys.iter().flatten().copied());
    if is_a_get {
        let hits = found.iter().flatten().count() as u64;
        let in_memory = found.iter().flatten().filter(|sources| is_in_memory(sources)).count() as u64;
        index.count(Count::MemoryHits, in_memory);
        index.count(Count::DiskHits, hits - in_memory);
        index.count(Count::Misses, keys.len() as u64 - hits);
    }
    drop(index);
    Ok((pinned, found))
}

fn is_in_memory(sources: &Sources) -> bool {
    sources.iter().all(|source| !source.rooms.is_empty())
}

pub(super) fn submit(
    scope: &Arc<Scope>,
    context: &Context,
    call: &Call<'_>,
    order: Order,
    options: &TransferOptions<'_>,
) -> Result<Transfer> {
    let (engine, count, stages) = (context.engine(), call.keys.len(), scope.stages(call.by_layer));
    let sides =
        Arc::new(call.blocks.map(|blocks| scope.sides(engine, blocks, count, true)).transpose()?.unwrap_or_default());
    let mut batch = context.batch(order, options)?;
    let copy = batch.add_shared_copy(stages.clone(), count)?;
    let (mut in_pieces, mut on_disk) = (Vec::new(), Vec::new());

    let lookup = if options.after.is_some() {
        // The earlier transfer may be what stores the keys.
        on_disk = try_collect(0..count, "keys")?;
        Arc::new(Lookup::later(scope.clone(), &call.keys)?)
    } else {
        let (pinned, found) = look_up(scope, &call.keys, !sides.is_empty())?;
        let (lookup, memory) = (Arc::new(Lookup::done(scope.clone(), pinned)), scope.session.memory());
        let (mut located, mut missed) = (Vec::new(), Vec::new());
        for (position, sources) in found.iter().enumerate() {
            let Some(sources) = sources else {
                try_push(&mut missed, position, "keys")?;
                continue;
            };
            match sources.iter().map(|source| Some((source, source.places(memory)?))).collect() {
                _ if !is_in_memory(sources) => try_push(&mut on_disk, position, "keys")?,
                _ if sides.is_empty() => {}
                Some(sources) => try_push(&mut located, Located { position, sources }, "keys")?,
                None => try_push(&mut in_pieces, position, "keys")?,
            }
        }
        if located.chunk_by(Located::joins).map(|run| run[0].sources.len()).sum::<usize>() * stages.len() > MOST_COPIES
        {
            located.drain(..).try_for_each(|key| try_push(&mut in_pieces, key.position, "keys"))?;
            in_pieces.sort_unstable();
        }
        for (job, first_layer) in jobs(scope, &sides, &located, &(0..u64::MAX), || Some(lookup.release()))? {
            let stage = if call.by_layer { first_layer } else { 0 };
            batch.share_job(copy, Request { stage, by_layer: call.by_layer, ..Request::of(job) })?;
        }
        let missed = runs(missed.into_iter())?;
        for run in &missed {
            batch.share_entry(copy, (Route::Cpu, Flow::Read), run.clone(), 0)?;
        }
        let failures = try_collect(missed.into_iter().map(|run| (run, miss())), "keys")?;
        batch.share_failures(copy, stages.clone(), failures)?;
        lookup
    };

    let (way, direction) = match sides.iter().any(|(_, side)| side.tier() == Some(Tier::Device)) {
        true => ((Route::Staged, Flow::ToDevice), Direction::Up),
        false => ((Route::Cpu, Flow::WithinHost), Direction::Host),
    };
    let key_bytes: u64 =
        scope.wanted().iter().map(|share| scope.shapes[usize::from(share.cache)].primary_bytes(share, false)).sum();
    let is_layered = call.by_layer && options.held;
    // A prefetch that may fill the memory tier must reach the head of its prefix first.
    let is_in_order = sides.is_empty() && on_disk.len() as u64 * key_bytes > scope.session.budgets.memory_bytes / 2;
    let disk_queue = if is_in_order { WorkQueue::new(1) } else { scope.session.disk_queue };
    let tasks = [
        (in_pieces, way, WorkQueue::of_host(direction, engine.threads)),
        (on_disk, (Route::File, Flow::Read), disk_queue),
    ];
    for (positions, way, queue) in tasks.into_iter().filter(|task| !task.0.is_empty()) {
        for run in runs(positions.iter().copied())? {
            batch.share_entry(copy, way, run, key_bytes)?;
        }
        let positions = Arc::new(positions);
        for first in stages.clone().take(if is_layered { stages.len() } else { 1 }) {
            let (stages, layers) = match is_layered {
                true => (first..first + 1, u64::from(first)..u64::from(first) + 1),
                false => (stages.clone(), 0..u64::MAX),
            };
            let task = FetchTask::new(engine, &lookup, sides.clone(), (positions.clone(), layers), (queue, key_bytes))?;
            batch.share_task(copy, Arc::new(task), stages)?;
        }
    }
    // From here on only the jobs and the tasks keep the pins, so those are given back before the end shows.
    drop(lookup);
    batch.submit()
}
