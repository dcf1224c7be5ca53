//! The pieces of a get or a prefetch whose parts pass through staging: from the disk, or from several rooms.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrayvec::ArrayVec;
use once_cell::sync::OnceCell;

use super::MAX_KEY_BYTES;
use super::backlog::IfUnwritten;
use super::disk::files::staged_bytes;
use super::disk::format::checksum;
use super::drafts::no_room;
use super::get::{self, Located, Source, Sources, miss, sources_of};
use super::hold::Pinned;
use super::index::arena::{Index, Ref};
use super::index::keys::Level;
use super::index::leases::Kind;
use super::index::records::lease::DRAFT;
use super::leases::Leases;
use super::scope::{Scope, Sides};
use super::stats::Count;
use crate::error::{Error, ErrorKind, Result, catch, error, try_collect};
use crate::io::queue::Direction;
use crate::memory::{Release, Releaser, Tier};
use crate::pipeline::slots::Slot;
use crate::routes::mover::Mover;
use crate::schedule::task::{Task, WorkQueue, Worker};
use crate::steps::engine::Engine;

/// Large enough for the disk, and small enough that the last piece's checks add little (`store_disk`).
const PIECE_BYTES: u64 = 8 << 20;
/// Keeps the lists of a piece small.
const MOST_PIECE_KEYS: u64 = 256;
/// More than a disk rounds a part up by.
const PAGE_BYTES: u64 = 4096;

/// The keys of one call, which are pinned at its submit or by its first piece.
pub(super) struct Lookup {
    names: Vec<ArrayVec<u8, MAX_KEY_BYTES>>,
    pinned: OnceCell<Pinned>,
    /// The first position that found no room in memory. Later ones would find none either.
    first_lost: AtomicUsize,
    scope: Arc<Scope>,
}

impl Lookup {
    pub fn done(scope: Arc<Scope>, pinned: Pinned) -> Self {
        Self { names: Vec::new(), pinned: pinned.into(), first_lost: usize::MAX.into(), scope }
    }

    pub fn later(scope: Arc<Scope>, keys: &[&[u8]]) -> Result<Self> {
        let names = try_collect(keys.iter().map(|key| key.iter().copied().collect()), "keys")?;
        Ok(Self { names, pinned: OnceCell::new(), first_lost: usize::MAX.into(), scope })
    }

    /// Keeps the pins until it runs, which is never on a thread that must not wait for the index's lock.
    pub fn release(self: &Arc<Self>) -> Release {
        let kept = self.clone();
        Box::new(move || drop(kept))
    }

    fn keys(&self, is_a_get: bool) -> Result<&[Option<Ref>]> {
        let look_up = || {
            let names = try_collect(self.names.iter().map(|name| &name[..]), "keys")?;
            get::look_up(&self.scope, &names, is_a_get).map(|(pinned, _)| pinned)
        };
        self.pinned.get_or_try_init(look_up).map(|pinned| &pinned.keys[..])
    }
}

/// A key that is there, as a piece finds it.
struct Found {
    position: usize,
    key: Ref,
    sources: Sources,
}

/// A part in a piece's slot.
struct Staged<'a> {
    found: &'a Found,
    source: &'a Source,
    offset: u64,
}

impl Staged<'_> {
    fn payload<'b>(&self, slot: &'b [u8]) -> &'b [u8] {
        &slot[self.offset as usize..][..self.source.form.bytes() as usize]
    }
}

pub(super) struct FetchTask {
    lookup: Arc<Lookup>,
    /// None, for a prefetch.
    sides: Arc<Sides>,
    positions: Arc<Vec<usize>>,
    /// Counted from this process's first.
    layers: Range<u64>,
    keys_per_piece: usize,
    slot_bytes: u64,
    /// Parts are kept in memory only before this position.
    end_of_kept: usize,
    /// The payload of the whole task.
    bytes: u64,
    queue: WorkQueue,
    _last: Releaser,
}

impl FetchTask {
    pub fn new(
        engine: &Engine,
        lookup: &Arc<Lookup>,
        sides: Arc<Sides>,
        (positions, layers): (Arc<Vec<usize>>, Range<u64>),
        (queue, key_bytes): (WorkQueue, u64),
    ) -> Result<Self> {
        let (shapes, piece_bytes) = (&lookup.scope.shapes, PIECE_BYTES.min(engine.staging.budget() / 4));
        // A part may have all heads and layers, whichever are wanted.
        let whole_bytes: u64 = shapes.iter().map(|shape| shape.most_bytes(&shape.whole, true) + PAGE_BYTES).sum();
        let keys_per_piece = positions.len().min((piece_bytes / key_bytes).clamp(1, MOST_PIECE_KEYS) as usize);
        let slot_bytes = (keys_per_piece as u64 * whole_bytes).min(piece_bytes).max(whole_bytes);
        engine.staging.reserve(slot_bytes, 1)?;
        for (number, side) in sides.iter().filter(|(_, side)| side.tier() == Some(Tier::Device)) {
            Mover::prepare_packing(engine, side, shapes[*number].format.is_some())?;
        }
        // A get pins what it keeps until it ends, so it leaves half of the memory tier to others.
        let memory_bytes = lookup.scope.session.budgets.memory_bytes;
        let kept = if sides.is_empty() && memory_bytes > 0 { u64::MAX } else { memory_bytes / 2 / key_bytes };
        let end_of_kept = positions.get(kept as usize).copied().unwrap_or(usize::MAX);
        let (bytes, last) = (key_bytes * positions.len() as u64, Releaser::new(Some(lookup.release())));
        Ok(Self {
            lookup: lookup.clone(),
            sides,
            positions,
            layers,
            keys_per_piece,
            slot_bytes,
            end_of_kept,
            bytes,
            queue: queue.within_staging(engine, slot_bytes),
            _last: last,
        })
    }

    fn scope(&self) -> &Scope {
        &self.lookup.scope
    }

    fn positions_of(&self, pieces: Range<usize>) -> &[usize] {
        let edge = |piece: usize| self.positions.len().min(piece * self.keys_per_piece);
        &self.positions[edge(pieces.start)..edge(pieces.end)]
    }

    fn uses_gpu(&self) -> bool {
        self.sides.iter().any(|(_, side)| side.tier() == Some(Tier::Device))
    }

    /// The parts of a key that must be staged, each once.
    fn to_stage<'a>(&self, found: &'a Found) -> impl Iterator<Item = &'a Source> {
        let memory = self.scope().session.memory();
        let is_reachable = !self.uses_gpu() || memory.tier() == Tier::Pinned;
        let is_at_hand = move |source: &Source| match self.sides.is_empty() {
            true => !source.rooms.is_empty(),
            false => is_reachable && source.places(memory).is_some(),
        };
        let is_first =
            |place: usize| found.sources[..place].iter().all(|other| other.part != found.sources[place].part);
        found
            .sources
            .iter()
            .enumerate()
            .filter(move |&(place, source)| is_first(place) && !is_at_hand(source))
            .map(|(_, source)| source)
    }

    fn bytes_to_stage(&self, found: &Found) -> u64 {
        self.to_stage(found).map(room_in_slot).sum()
    }

    /// Fetches keys whose parts fit in one slot.
    fn fetch(&self, keys: &[Found], worker: &Worker<'_>) -> Result<()> {
        let (store, mut offset) = (&self.scope().session, 0);
        let mut parts: Vec<_> =
            keys.iter().flat_map(|found| self.to_stage(found).map(move |source| (found, source))).collect();
        // Those from the disk come first, so that they are aligned, and follow each other.
        parts.sort_by_key(|(_, source)| source.extents.is_empty());
        let place = |(found, source)| {
            offset += room_in_slot(source);
            Staged { found, source, offset: offset - room_in_slot(source) }
        };
        let staged: Vec<_> = parts.into_iter().map(place).collect();
        let (from_disk, from_memory) = staged.split_at(staged.partition_point(|part| !part.source.extents.is_empty()));

        let mut window = worker.window(self.slot_bytes.max(offset), 1)?;
        let slot = window[0].as_mut_slice();
        for Staged { source, offset, .. } in from_memory {
            store.read_rooms(&source.rooms, &mut slot[*offset as usize..][..source.form.bytes() as usize]);
        }
        let lost = self.read_and_verify(from_disk, slot, worker)?;
        let has_arrived = |found: &Found| lost.binary_search(&found.position).is_err();

        let mover = Mover::new(worker.engine, self.uses_gpu(), self.bytes)?;
        let located: Vec<_> = keys
            .iter()
            .filter(|found| has_arrived(found))
            .map(|found| self.locate(found, &staged, &window[0]))
            .collect();
        let jobs = get::jobs(self.scope(), &self.sides, &located, &self.layers, || None)?;
        let mut fence = mover.start(jobs.into_iter().map(|(job, _)| job))?;
        // SAFETY: the slot has these bytes, and the jobs only read them.
        let slot = unsafe { std::slice::from_raw_parts(window[0].as_ptr(), offset as usize) };
        let promoted = catch(|| self.promote(from_disk.iter().filter(|part| has_arrived(part.found)), slot));
        fence.wait(mover.gpu())?;
        if self.sides.is_empty() {
            promoted?.into_iter().for_each(|position| worker.fail(0, position..position + 1, no_room()));
        }
        Ok(())
    }

    /// Fails and drops the keys whose parts are not what the index says. It gives their positions, in order.
    fn read_and_verify(&self, parts: &[Staged<'_>], slot: &mut [u8], worker: &Worker<'_>) -> Result<Vec<usize>> {
        let (scope, mut lost) = (self.scope(), Vec::new());
        let (extents, send) = (parts.iter().map(|part| &part.source.extents[..]), |errand| worker.send_io(errand));
        let failures = if parts.is_empty() {
            Vec::new()
        } else {
            scope.session.files.carry(Direction::Read, slot, extents, &send)
        };
        for (part, failure) in parts.iter().zip(failures) {
            let (Source { form, sum, .. }, &Found { key, position, .. }) = (part.source, part.found);
            let is_sound =
                |bytes| checksum(bytes) == *sum && scope.shapes[usize::from(form.share.cache)].is_sound(form, bytes);
            let cause = match failure {
                None if is_sound(part.payload(slot)) => continue,
                Some(cause) if cause.kind() != io::ErrorKind::UnexpectedEof => Error::io("cannot read a block", cause),
                _ => error!(Corrupt, "a block on its disk is damaged"),
            };
            if lost.last() == Some(&position) {
                continue;
            }
            lost.push(position);
            if cause.kind() != ErrorKind::Corrupt {
                scope.session.note_disk_error(&cause);
            }
            let index = scope.session.lock()?;
            // The sectors of a key that was removed meanwhile may be another's by now.
            let error = if index.is_void(key) {
                miss()
            } else {
                index.count(Count::DamagedKeys, 1);
                index.drop_key(key);
                scope.session.blame(cause).followed_by("; its key is dropped, and can be put again")
            };
            drop(index);
            worker.fail(0, position..position + 1, error);
        }
        Ok(lost)
    }

    fn locate<'a>(&'a self, found: &'a Found, staged: &[Staged<'_>], slot: &'a Slot) -> Located<'a> {
        let ((staging, start), memory) = (slot.place(), self.scope().session.memory());
        let places = |source: &'a Source| match staged.iter().find(|part| part.source.part == source.part) {
            Some(part) => Some((source, [0, source.form.primary_bytes].map(|at| (staging, start + part.offset + at)))),
            None => Some((source, source.places(memory)?)),
        };
        Located { position: found.position, sources: found.sources.iter().filter_map(places).collect() }
    }

    /// Copies verified parts into the memory tier, and gives the positions of those that find no room.
    fn promote<'a>(&self, parts: impl Iterator<Item = &'a Staged<'a>>, slot: &[u8]) -> Result<Vec<usize>> {
        let (store, mut lost) = (&*self.scope().session, Vec::new());
        // Only a prefetch is worth a key that is not on disk yet.
        let haste = if self.sides.is_empty() { IfUnwritten::WaitThenShed } else { IfUnwritten::GiveUp };
        for part in parts {
            let (Found { key, position, .. }, Source { part: record, form, .. }) = (part.found, part.source);
            let is_wanted = |index: &Index<'_>| !index.is_void(*key) && !index.is_in(Level::Memory, *record);
            let mut draft = Leases::new(store);
            let index = store.lock()?;
            if !is_wanted(&index) {
                continue;
            }
            let may_try = *position < self.end_of_kept.min(self.lookup.first_lost.load(Relaxed));
            let lease = draft.add(may_try.then(|| index.new_lease(Kind::Rooms, 0, false)).flatten());
            drop(index);
            let reserve = |lease, bytes| store.reserve_in_memory(lease, bytes, haste);
            match lease {
                Some(lease) if reserve(lease, form.primary_bytes)? && reserve(lease, form.tail_bytes)? => {
                    let rooms = store.lock().map(|index| index.rooms(index.get(lease, DRAFT)))?;
                    store.write_rooms(&rooms, 0, part.payload(slot));
                    let index = store.lock()?;
                    if is_wanted(&index) {
                        index.attach(Level::Memory, *key, *record, index.take(lease, DRAFT));
                        index.tick(form.bytes());
                    }
                    draft.release(&index);
                }
                _ => {
                    self.lookup.first_lost.fetch_min(*position, Relaxed);
                    lost.push(*position);
                }
            }
        }
        Ok(lost)
    }
}

fn room_in_slot(source: &Source) -> u64 {
    if source.extents.is_empty() { source.form.bytes().next_multiple_of(256) } else { staged_bytes(&source.extents) }
}

impl Task for FetchTask {
    fn queue(&self) -> WorkQueue {
        self.queue
    }

    fn pieces(&self) -> usize {
        self.positions.len().div_ceil(self.keys_per_piece)
    }

    fn positions(&self, _: usize, pieces: Range<usize>) -> Range<usize> {
        let positions = self.positions_of(pieces);
        positions.first().zip(positions.last()).map_or(0..0, |(&first, last)| first..last + 1)
    }

    fn run(&self, piece: usize, worker: &Worker<'_>) -> Result<()> {
        let (keys, wanted) = (self.lookup.keys(!self.sides.is_empty())?, self.scope().wanted());
        let (index, mut found, mut missed) = (self.scope().session.lock()?, Vec::new(), Vec::new());
        for &position in self.positions_of(piece..piece + 1) {
            match keys[position].and_then(|key| Some((key, sources_of(&index, key, &wanted)?))) {
                Some((key, sources)) => found.push(Found { position, key, sources }),
                None => missed.push(position),
            }
        }
        drop(index);
        missed.into_iter().for_each(|position| worker.fail(0, position..position + 1, miss()));
        let mut rest = &found[..];
        while !rest.is_empty() {
            let mut bytes = 0;
            let fitting = rest.iter().take_while(|found| {
                bytes += self.bytes_to_stage(found);
                bytes <= self.slot_bytes
            });
            let keys;
            (keys, rest) = rest.split_at(fitting.count().max(1));
            worker.check_cancelled()?;
            self.fetch(keys, worker)?;
        }
        Ok(())
    }
}
