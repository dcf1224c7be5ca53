//! Accepts a put: pins its keys, finds those that lack this process's parts, and makes the tasks that [`save`] them.
//!
//! [`save`]: super::save

use std::sync::Arc;

use super::binding::Call;
use super::drafts::{Entry, Put, no_room};
use super::index::arena::{Index, Ref};
use super::index::leases::Kind;
use super::index::records::entry::IS_WHOLE;
use super::index::root::{COUNTS, SEED};
use super::leases::Leases;
use super::save::SaveTask;
use super::scope::{Scope, raise, runs};
use super::session::Session;
use super::shared::Trouble;
use super::stats::Count;
use crate::api::context::Context;
use crate::api::request::{Order, TransferOptions};
use crate::api::transfer::Transfer;
use crate::error::{Result, error, try_collect, try_push, try_vec};
use crate::memory::Tier;
use crate::metrics::flows::Flow;
use crate::plan::{Direction, Route};
use crate::schedule::task::WorkQueue;

/// About what a part takes of the index.
pub(super) const RECORD_BYTES: u64 = 200;
/// Across the link, a piece this large hides the host's work on the others (`store_memory`).
const LINK_PIECE_BYTES: u64 = 16 << 20;
const HOST_PIECE_BYTES: u64 = 4 << 20;

/// How many new keys of one call the tiers can take.
struct Limits {
    /// Memory holds this many, even if they do not shrink.
    sure: usize,
    most: usize,
}

impl Limits {
    fn of(scope: &Scope, is_layered: bool) -> Self {
        let (budgets, packs) = (scope.session.budgets, scope.session.packs);
        let shapes = || scope.own_shapes();
        let least: u64 = shapes().map(|shape| shape.primary_bytes(&shape.own, packs) + RECORD_BYTES / 2).sum();
        let most: u64 = shapes().map(|shape| shape.most_bytes(&shape.own, packs) + 2 * RECORD_BYTES).sum();
        let memory = budgets.memory_for_blocks();
        let sure = if memory == 0 { 0 } else { (memory / most).max(1) as usize };
        match budgets.disk_bytes {
            // All blocks of a put by layer are begun before the size of any is known.
            0 if is_layered => Self { sure, most: sure },
            0 => Self { sure, most: sure.max((memory / least) as usize) },
            disk => Self { sure, most: sure + (disk / least) as usize },
        }
    }
}

pub(super) fn submit(
    scope: &Arc<Scope>,
    context: &Context,
    call: &Call<'_>,
    order: Order,
    options: &TransferOptions<'_>,
) -> Result<Transfer> {
    let (engine, count, stages) = (context.engine(), call.keys.len(), scope.stages(call.by_layer));
    let blocks = call.blocks.ok_or_else(|| error!(Internal, "a put has no blocks"))?;
    let sides = scope.sides(engine, blocks, count, false)?;
    let mut batch = context.batch(order, options)?;
    let copy = batch.add_shared_copy(stages.clone(), count)?;
    let is_layered = call.by_layer && options.held;
    let limits = Limits::of(scope, is_layered);
    let (pins, mut entries, lost) = pin_keys(scope, &call.keys, limits.most)?;

    // What the memory tier could never hold of one call goes to the disk, or else finds room in strict order.
    let has_disk = scope.session.budgets.disk_bytes > 0;
    let is_in_order = !has_disk && entries.len() > limits.sure;
    let in_memory = if has_disk { limits.sure.min(entries.len()) } else { entries.len() };
    entries[in_memory..].iter_mut().for_each(|entry| entry.goes_to_disk = true);
    let uses_gpu = sides.iter().any(|(_, side)| side.tier() == Some(Tier::Device));
    let (route, flow, queue, piece_bytes) = match uses_gpu {
        true => (Route::Staged, Flow::FromDevice, WorkQueue::PUTS, LINK_PIECE_BYTES),
        false => (Route::Cpu, Flow::WithinHost, WorkQueue::of_host(Direction::Host, engine.threads), HOST_PIECE_BYTES),
    };
    let (queue, piece_bytes) = match is_in_order {
        true => (WorkQueue::new(1), piece_bytes.min(scope.session.budgets.memory_bytes / 64)),
        false => (queue, piece_bytes),
    };
    let key_bytes: u64 = scope.own_shapes().map(|shape| shape.like.block_bytes()).sum();
    let may_fill_disk = (entries.len() - in_memory) as u64 * key_bytes > scope.session.budgets.disk_bytes / 2;
    let disk_queue = if may_fill_disk { WorkQueue::new(1) } else { scope.session.disk_queue };
    let tiers = [
        (0..in_memory, (route, flow), queue, piece_bytes),
        (in_memory..entries.len(), (Route::File, Flow::Write), disk_queue, HOST_PIECE_BYTES),
    ];
    let put = Arc::new(Put::new(scope.clone(), sides, entries, pins)?);
    for (entries, way, queue, piece_bytes) in tiers.into_iter().filter(|tier| !tier.0.is_empty()) {
        for run in runs(put.entries[entries.clone()].iter().map(|entry| entry.position))? {
            batch.share_entry(copy, way, run, key_bytes)?;
        }
        for first in stages.clone().take(if is_layered { stages.len() } else { 1 }) {
            let (stages, layers) = match is_layered {
                true => (first..first + 1, u64::from(first)..u64::from(first) + 1),
                false => (stages.clone(), 0..u64::MAX),
            };
            let task = SaveTask::new(engine, &put, entries.clone(), layers, (queue, piece_bytes))?;
            batch.share_task(copy, Arc::new(task), stages)?;
        }
    }
    let failures = runs(lost.into_iter())?.into_iter().map(|run| (run, no_room()));
    batch.share_failures(copy, stages, try_collect(failures, "keys")?)?;
    // From here on only the tasks keep the pins, so those are given back before the end shows.
    drop(put);
    batch.submit()
}

/// Pins each key, making those that are not there, up to `most` that need parts. It gives those, and the positions for
/// which there is no room, both in order.
fn pin_keys(scope: &Scope, names: &[&[u8]], most: usize) -> Result<(Leases<Session>, Vec<Entry>, Vec<usize>)> {
    let session = &scope.session;
    let (mut pins, mut entries, mut lost) = (Leases::new(session.clone()), Vec::new(), Vec::new());
    let mut pinned = try_vec(names.len(), "keys")?;
    let mut index = session.lock()?;
    for turn in 0..names.len() {
        index = index.make_way(turn)?;
        let position = scope.position_to_pin(turn, names.len());
        let is_lacking = |key: Ref| scope.own_shapes().any(|shape| !index.covers(key, shape.own));
        let find = || scope.space(&index).and_then(|space| index.find(space, names[position]));
        let is_hopeless = (entries.len() >= most || !lost.is_empty()) && find().is_none_or(is_lacking);
        let lease = (!is_hopeless).then(|| pins.room_to_pin(&index, Kind::Pins, names.len() - turn)).flatten();
        let Some((key, is_new)) = lease.and_then(|lease| pin_or_make(&index, scope, names[position], lease)) else {
            try_push(&mut lost, position, "keys")?;
            continue;
        };
        pins.count_pin();
        pinned.push(key);
        if is_new && let Some(earlier) = index.recall(key) {
            index.note_reuse(false, false);
            raise(&index, key, earlier + 1);
        } else if index.is(key, IS_WHOLE) {
            scope.reuse(&index, key);
        }
        if is_lacking(key) {
            try_push(&mut entries, Entry { position, key, goes_to_disk: false }, "keys")?;
        }
    }
    scope.raise_heads(&index, pinned.into_iter());
    index.count(Count::NoRoom, lost.len() as u64);
    let shed = index.root(COUNTS.nth(Count::ShedWrites as u64));
    drop(index);
    if session.local.lock().shed_writes.replace(shed).is_some_and(|before| shed > before) {
        session
            .warn_of(Trouble::SlowDisk, format_args!("its disk does not keep up: {shed} keys were evicted unwritten"));
    }
    entries.sort_unstable_by_key(|entry| entry.position);
    lost.sort_unstable();
    Ok((pins, entries, lost))
}

/// It also says whether the key is new.
fn pin_or_make(index: &Index<'_>, scope: &Scope, name: &[u8], lease: Ref) -> Option<(Ref, bool)> {
    index.with_room(|| {
        // The seed is drawn for each run, so no record on disk has this id, whatever was cleared before.
        let space =
            scope.space(index).or_else(|| index.new_space(&scope.description, index.root(SEED) ^ index.tick(1)))?;
        let found = index.find(space, name);
        let key = found.or_else(|| index.new_key(space, name, 0))?;
        index.pin(lease, key);
        Some((key, found.is_none()))
    })
}
