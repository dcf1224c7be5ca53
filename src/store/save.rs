//! The pieces of a put. Each finds room for its blocks, packs them there, and makes parts of those that it completes.
//!
//! Nothing is measured first. A block's primary places have a fixed size, so the GPU writes them straight into the
//! store. Its overflow, which is a thousandth of a real cache, lands in staging, and is gathered into a tail.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::disk::files::staged_bytes;
use super::disk::format::checksum;
use super::index::arena::{Index, Ref};
use super::index::keys::Level;
use super::index::leases::Kind;
use super::index::records::entry::IS_WHOLE;
use super::index::records::lease::DRAFT;
use super::index::rooms::Rooms;
use super::leases::Leases;
use super::put::RECORD_BYTES;
use super::scope::{Scope, Sides, narrowed};
use super::session::Session;
use super::share::{Form, Share};
use super::shared::Shared;
use super::space::Shape;
use super::stats::Count;
use super::wishes::Wish;
use crate::api::apart::{self, Place};
use crate::codec::format::Keeping;
use crate::codec::tail;
use crate::error::{Error, Result, error, try_collect, try_vec};
use crate::io::queue::Direction;
use crate::memory::{Releaser, Tier};
use crate::plan::Selection;
use crate::routes::mover::Mover;
use crate::schedule::task::{Task, WorkQueue, Worker};
use crate::steps::engine::Engine;
use crate::steps::job::{Job, Op, Operand};
use crate::sync::Mutex;

/// A piece of host memory this small is done sooner than a worker wakes.
const BRIEF_BYTES: u64 = 256 << 10;
/// Bounds how long a piece of tiny blocks has the index.
const MOST_PIECE_KEYS: u64 = 1024;
/// More than a disk rounds a part up by.
const PAGE_BYTES: u64 = 4096;

pub(super) fn no_room() -> Error {
    error!(NoRoom, "the store has no room: all that it could evict is held, or is being put; raise its budget")
}

/// A key that lacks some of this process's parts.
pub(super) struct Entry {
    pub position: usize,
    pub key: Ref,
    pub goes_to_disk: bool,
}

/// Where a part's primary places, or its values, are being put together.
#[derive(Default)]
enum Target {
    Unstarted,
    Memory {
        lease: Ref,
        rooms: Rooms,
    },
    /// On their way to the disk.
    Private(Vec<u8>),
    /// It is finished, has failed, or is not needed.
    #[default]
    Over,
}

#[derive(Default)]
struct Draft {
    target: Target,
    tail: Vec<u8>,
    layers_left: u64,
}

/// A draft that has all its layers.
struct Finished<'a> {
    entry: &'a Entry,
    form: Form,
    draft: Draft,
}

/// What the tasks of one put share.
pub(super) struct Put {
    pub entries: Vec<Entry>,
    sides: Sides,
    /// For each entry, one for each side.
    drafts: Vec<Mutex<Draft>>,
    /// The first position that found no room in memory. Later ones do not try, lest they take it from earlier ones.
    first_lost: AtomicUsize,
    pins: Option<Leases<Session>>,
    scope: Arc<Scope>,
}

impl Put {
    pub fn new(scope: Arc<Scope>, sides: Sides, entries: Vec<Entry>, pins: Leases<Session>) -> Result<Self> {
        let unstarted = |place: usize| {
            let layers_left = scope.shapes[sides[place % sides.len()].0].own.layer_count();
            Mutex::new(Draft { target: Target::Unstarted, tail: Vec::new(), layers_left })
        };
        let drafts = try_collect((0..entries.len() * sides.len()).map(unstarted), "keys")?;
        Ok(Self { entries, sides, drafts, first_lost: AtomicUsize::new(usize::MAX), pins: Some(pins), scope })
    }

    fn store(&self) -> &Shared {
        &self.scope.session
    }

    fn shape(&self, side: usize) -> &Shape {
        &self.scope.shapes[self.sides[side].0]
    }

    fn is_packed(&self, side: usize) -> bool {
        self.store().packs && self.shape(side).format.is_some()
    }

    fn is_on_gpu(&self, side: usize) -> bool {
        self.sides[side].1.tier() == Some(Tier::Device)
    }

    fn draft(&self, entry: usize, side: usize) -> &Mutex<Draft> {
        &self.drafts[entry * self.sides.len() + side]
    }

    /// Adds `bytes` of memory to an entry's draft, or notes that there are none.
    fn extend(&self, index: &Index<'_>, entry: &Entry, lease: Option<Ref>, bytes: u64) -> Option<Ref> {
        let may_try = entry.position < self.first_lost.load(Relaxed);
        let extended = lease.filter(|&lease| may_try && index.extend_in_memory(lease, bytes));
        if extended.is_none() {
            self.first_lost.fetch_min(entry.position, Relaxed);
            index.count(Count::NoRoom, 1);
        }
        extended
    }

    /// Gives a target to each draft of these entries that has none yet.
    fn begin(&self, entries: Range<usize>, lost: &mut Vec<(usize, Error)>) -> Result<()> {
        let index = self.store().lock()?;
        for (number, entry) in entries.clone().zip(&self.entries[entries]) {
            for side in 0..self.sides.len() {
                let (shape, mut draft) = (self.shape(side), self.draft(number, side).lock());
                if !matches!(draft.target, Target::Unstarted) {
                    continue;
                }
                draft.target = Target::Over;
                if index.is_void(entry.key) || index.covers(entry.key, shape.own) {
                    continue;
                }
                if entry.goes_to_disk {
                    draft.target = Target::Private(Vec::new());
                    continue;
                }
                let made = index.new_lease(Kind::Rooms, 0, self.is_on_gpu(side));
                match self.extend(&index, entry, made, shape.primary_bytes(&shape.own, self.is_packed(side))) {
                    Some(lease) => draft.target = Target::Memory { lease, rooms: index.rooms(index.get(lease, DRAFT)) },
                    None => {
                        made.into_iter().for_each(|lease| index.release(lease));
                        lost.push((entry.position, no_room()));
                    }
                }
            }
        }
        Ok(())
    }

    /// Adds the tails, and makes parts of drafts in memory.
    fn finish_in_memory(
        &self,
        finished: &[Finished<'_>],
        drafts: &mut Leases<&Shared>,
        lost: &mut Vec<(usize, Error)>,
    ) -> Result<()> {
        let (store, mut complete) = (self.store(), Vec::new());
        let index = store.lock()?;
        for part in finished {
            let Target::Memory { lease, .. } = part.draft.target else { continue };
            if part.form.tail_bytes == 0 || self.extend(&index, part.entry, Some(lease), part.form.tail_bytes).is_some()
            {
                complete.push((part, lease, index.rooms(index.get(lease, DRAFT))));
            } else {
                lost.push((part.entry.position, no_room()));
            }
        }
        drop(index);
        for (part, _, rooms) in &complete {
            store.write_rooms(rooms, part.form.primary_bytes, &part.draft.tail);
        }
        let index = store.lock()?;
        for (part, lease, _) in complete {
            lost.extend(publish(&index, part, Level::Memory, lease, None));
        }
        drafts.release(&index);
        Ok(())
    }

    /// Writes private drafts to the disk, and makes parts of them.
    fn finish_on_disk(
        &self,
        finished: &[Finished<'_>],
        worker: &Worker<'_>,
        lost: &mut Vec<(usize, Error)>,
    ) -> Result<()> {
        let (store, mut placed) = (self.store(), Vec::new());
        let mut drafts = Leases::new(store);
        for part in finished {
            let Target::Private(primary) = &part.draft.target else { continue };
            let erase = || store.ask(store.lock()?, Wish::Erasure);
            match store.reserve_on_disk(&mut drafts, (part.form.bytes(), 1), u64::MAX, erase)? {
                Some(lease) => {
                    let index = store.lock()?;
                    placed.push((part, primary, lease, index.extents(index.get(lease, DRAFT))));
                }
                None => {
                    store.lock()?.count(Count::NoRoom, 1);
                    lost.push((part.entry.position, no_room()));
                }
            }
        }
        if placed.is_empty() {
            return Ok(());
        }
        let mut window = worker.window(placed.iter().map(|(.., extents)| staged_bytes(extents)).sum(), 1)?;
        let (mut rest, mut sums) = (window[0].as_mut_slice(), Vec::new());
        for (part, primary, _, extents) in &placed {
            let staged;
            (staged, rest) = rest.split_at_mut(staged_bytes(extents) as usize);
            let (payload, padding) = staged.split_at_mut(part.form.bytes() as usize);
            payload[..primary.len()].copy_from_slice(primary);
            payload[primary.len()..].copy_from_slice(&part.draft.tail);
            padding.fill(0);
            sums.push(checksum(payload));
        }
        let (parts, send) = (placed.iter().map(|(.., extents)| &extents[..]), |errand| worker.send_io(errand));
        let failures = store.files.carry(Direction::Write, window[0].as_mut_slice(), parts, &send);
        for (((part, _, lease, _), sum), failure) in placed.iter().zip(sums).zip(failures) {
            match failure.map(|cause| Error::io("cannot write its blocks", cause)) {
                Some(cause) => {
                    store.note_disk_error(&cause);
                    lost.push((part.entry.position, store.blame(cause)));
                }
                None => lost.extend(publish(&store.lock()?, part, Level::Disk, *lease, Some(sum))),
            }
        }
        Ok(())
    }
}

/// Gives a lease's room to a new part, unless the key is void, or another writer was first. It gives any failure.
fn publish(
    index: &Index<'_>,
    part: &Finished<'_>,
    level: Level,
    lease: Ref,
    sum: Option<u64>,
) -> Option<(usize, Error)> {
    let (&Entry { key, position, .. }, form) = (part.entry, &part.form);
    let published = index.with_room(|| {
        if index.is_void(key) || index.covers(key, form.share) {
            return Some(());
        }
        let now = index.tick(form.bytes() + RECORD_BYTES);
        index.attach(level, key, index.new_part(key, form, sum.unwrap_or(now))?, index.take(lease, DRAFT));
        if index.is(key, IS_WHOLE) {
            index.announce_stored(key);
            index.count(Count::StoredKeys, 1);
        }
        Some(())
    });
    published.is_none().then(|| (position, no_room()))
}

impl Drop for Put {
    fn drop(&mut self) {
        let store: &Shared = &self.scope.session;
        let mut unfinished = Leases::new(store);
        for draft in &mut self.drafts {
            if let Target::Memory { lease, .. } = draft.get_mut().target {
                unfinished.add(Some(lease));
            }
        }
        // The disk's writer finds the keys once their pins are gone.
        drop((unfinished, self.pins.take()));
        let key_bytes: u64 = self.scope.own_shapes().map(|shape| shape.like.block_bytes()).sum();
        store.note_put(self.entries.len() as u64 * key_bytes);
    }
}

/// Some layers of some of a put's entries.
pub(super) struct SaveTask {
    put: Arc<Put>,
    entries: Range<usize>,
    /// Counted from this process's first.
    layers: Range<u64>,
    entries_per_piece: usize,
    queue: WorkQueue,
    /// The payload of the whole task.
    bytes: u64,
    /// Keeps the put from being dropped, which takes the index's lock, by a thread that must not wait.
    _last: Releaser,
}

impl SaveTask {
    pub fn new(
        engine: &Engine,
        put: &Arc<Put>,
        entries: Range<usize>,
        layers: Range<u64>,
        (queue, piece_bytes): (WorkQueue, u64),
    ) -> Result<Self> {
        let kept = put.clone();
        let last = Releaser::new(Some(Box::new(move || drop(kept))));
        let mut task = Self { put: put.clone(), entries, layers, entries_per_piece: 1, queue, bytes: 0, _last: last };
        let shares = (0..put.sides.len()).filter_map(|side| Some((side, task.share_of(side)?)));
        let mut entry_bytes: u64 =
            shares.map(|(side, share)| put.shape(side).most_bytes(&share, put.is_packed(side))).sum();
        task.bytes = entry_bytes * task.entries.len() as u64;
        if put.entries[task.entries.start].goes_to_disk {
            // Whole parts pass through staging.
            let whole = |side| put.shape(side).most_bytes(&put.shape(side).own, put.is_packed(side)) + PAGE_BYTES;
            entry_bytes = (0..put.sides.len()).map(whole).sum();
        }
        let per_piece = (piece_bytes.min(engine.staging.budget() / 4) / entry_bytes).clamp(1, MOST_PIECE_KEYS);
        task.entries_per_piece = task.entries.len().min(per_piece as usize);
        engine.staging.reserve(task.entries_per_piece as u64 * entry_bytes, 1)?;
        for side in (0..put.sides.len()).filter(|&side| put.is_on_gpu(side)) {
            Mover::prepare_packing(engine, &put.sides[side].1, put.is_packed(side))?;
        }
        Ok(task)
    }

    /// What it moves of one side, if anything.
    fn share_of(&self, side: usize) -> Option<Share> {
        let own = self.put.shape(side).own;
        let layer = |at: u64| own.layers[0] + at.min(own.layer_count()) as u16;
        Some(Share { layers: [layer(self.layers.start), layer(self.layers.end)], ..own })
            .filter(|share| share.cells() > 0)
    }

    fn entries_of(&self, pieces: Range<usize>) -> Range<usize> {
        let edge = |piece: usize| self.entries.end.min(self.entries.start + piece * self.entries_per_piece);
        edge(pieces.start)..edge(pieces.end)
    }

    /// Packs one side's layers of some entries into their drafts, and gives the drafts that are then complete.
    fn fill(&self, entries: Range<usize>, side: usize, worker: &Worker<'_>) -> Result<Vec<Finished<'_>>> {
        let (put, shape, is_packed) = (&*self.put, self.put.shape(side), self.put.is_packed(side));
        let Some(share) = self.share_of(side) else { return Ok(Vec::new()) };
        let before = Share { layers: [shape.own.layers[0], share.layers[0]], ..share };
        let (start, bytes) = (shape.primary_bytes(&before, is_packed), shape.primary_bytes(&share, is_packed));
        let format = shape.format.filter(|_| is_packed);
        let overflow_bytes = format.map_or(0, |format| shape.packets(&share) * format.overflow_bytes());

        // Each block that is still wanted, and where in the store it can be written directly.
        let memory = put.store().memory();
        let is_reachable = !put.is_on_gpu(side) || memory.tier() == Tier::Pinned;
        let blocks: Vec<(usize, Option<u64>)> = entries
            .filter_map(|entry| match &put.draft(entry, side).lock().target {
                Target::Memory { rooms, .. } if is_reachable && rooms.len() == 1 => {
                    Some((entry, Some(rooms[0].start + start)))
                }
                Target::Memory { .. } | Target::Private(_) => Some((entry, None)),
                Target::Unstarted | Target::Over => None,
            })
            .collect();
        if blocks.is_empty() {
            return Ok(Vec::new());
        }
        let step = overflow_bytes + if blocks.iter().all(|(_, direct)| direct.is_some()) { 0 } else { bytes };
        let window = worker.window(step * self.entries_per_piece as u64, 1)?;
        let (staging, first) = window[0].place();
        let places = (0..).zip(&blocks).map(|(number, (_, direct)): (u64, _)| {
            let overflow = first + number * step;
            [direct.map_or((staging, overflow + overflow_bytes), |offset| (memory, offset)), (staging, overflow)]
        });
        let places: Vec<[Place<'_>; 2]> = places.collect();

        let dst = apart::operand(&shape.layout_of(&share)?, format.map(|_| Keeping::Apart), &places, None)?;
        let positions: Vec<_> = blocks.iter().map(|&(entry, _)| put.entries[entry].position as u32).collect();
        let src = narrowed(&picked(&put.sides[side].1, &positions)?, share.within(&shape.own));
        let mover = Mover::new(worker.engine, put.is_on_gpu(side), self.bytes)?;
        mover.start([Job { op: Op::Copy, src, dst }])?.wait(mover.gpu())?;

        let mut finished = Vec::new();
        for (&(entry, direct), places) in blocks.iter().zip(places) {
            let addresses = places.map(|(buffer, offset)| buffer.as_ptr().wrapping_add(offset as usize).cast_const());
            let mut draft = put.draft(entry, side).lock();
            if let Some(format) = &format {
                let packets = shape.packets(&before)..shape.packets(&before) + shape.packets(&share);
                // SAFETY: the job has filled these places, which are this piece's alone.
                unsafe { tail::gather(format, addresses, packets, shape.packets(&shape.own), &mut draft.tail) }?;
            }
            let primary_bytes = shape.primary_bytes(&shape.own, is_packed);
            if direct.is_none() {
                // SAFETY: likewise.
                let staged = unsafe { std::slice::from_raw_parts(addresses[0], bytes as usize) };
                draft.target.write(put.store(), start, staged, primary_bytes)?;
            }
            draft.layers_left -= share.layer_count();
            if draft.layers_left == 0 {
                let form = Form { share: shape.own, is_packed, primary_bytes, tail_bytes: draft.tail.len() as u64 };
                finished.push(Finished { entry: &put.entries[entry], form, draft: std::mem::take(&mut *draft) });
            }
        }
        Ok(finished)
    }
}

impl Target {
    fn write(&mut self, store: &Shared, start: u64, bytes: &[u8], whole_bytes: u64) -> Result<()> {
        match self {
            Self::Memory { rooms, .. } => store.write_rooms(rooms, start, bytes),
            Self::Private(whole) => {
                if whole.is_empty() {
                    *whole = try_vec(whole_bytes as usize, "bytes of a block")?;
                    whole.resize(whole_bytes as usize, 0);
                }
                whole[start as usize..][..bytes.len()].copy_from_slice(bytes);
            }
            Self::Unstarted | Self::Over => {}
        }
        Ok(())
    }
}

/// A side with only the blocks at these positions.
fn picked(side: &Operand, positions: &[u32]) -> Result<Operand> {
    let selection = Selection::new(side.layout().clone(), side.selection.ids.in_order(positions)?, false);
    Ok(Operand::new(selection, side.memory.clone()))
}

impl Task for SaveTask {
    fn queue(&self) -> WorkQueue {
        self.queue
    }

    fn pieces(&self) -> usize {
        self.entries.len().div_ceil(self.entries_per_piece)
    }

    fn positions(&self, _: usize, pieces: Range<usize>) -> Range<usize> {
        let entries = &self.put.entries[self.entries_of(pieces)];
        entries.first().zip(entries.last()).map_or(0..0, |(first, last)| first.position..last.position + 1)
    }

    fn run(&self, piece: usize, worker: &Worker<'_>) -> Result<()> {
        let (put, entries, mut lost) = (&self.put, self.entries_of(piece..piece + 1), Vec::new());
        let (mut drafts, mut finished) = (Leases::new(put.store()), Vec::new());
        put.begin(entries.clone(), &mut lost)?;
        for side in 0..put.sides.len() {
            for part in self.fill(entries.clone(), side, worker)? {
                if let Target::Memory { lease, .. } = part.draft.target {
                    drafts.add(Some(lease));
                }
                finished.push(part);
            }
        }
        finished.sort_by_key(|part| part.entry.position);
        put.finish_in_memory(&finished, &mut drafts, &mut lost)?;
        put.finish_on_disk(&finished, worker, &mut lost)?;
        lost.into_iter().for_each(|(position, error)| worker.fail(0, position..position + 1, error));
        Ok(())
    }

    fn is_brief(&self) -> bool {
        let is_in_host_memory = !(0..self.put.sides.len()).any(|side| self.put.is_on_gpu(side));
        is_in_host_memory
            && !self.put.entries[self.entries.start].goes_to_disk
            && self.bytes <= BRIEF_BYTES
            && self.pieces() == 1
    }
}
