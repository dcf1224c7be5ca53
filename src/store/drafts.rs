//! The parts of one put, from finding their room until every process can find them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::backlog::IfUnwritten;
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
use super::scope::{Scope, Sides};
use super::session::Session;
use super::share::Form;
use super::shared::Shared;
use super::space::Shape;
use super::stats::Count;
use super::wishes::Wish;
use crate::error::{Error, Result, error, try_collect, try_vec};
use crate::io::queue::Direction;
use crate::memory::Tier;
use crate::schedule::task::Worker;
use crate::sync::Mutex;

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
pub(super) enum Target {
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
pub(super) struct Draft {
    pub target: Target,
    pub tail: Vec<u8>,
    pub layers_left: u64,
}

/// A draft that has all its layers.
pub(super) struct Finished<'a> {
    pub entry: &'a Entry,
    pub form: Form,
    pub draft: Draft,
}

/// What the tasks of one put share.
pub(super) struct Put {
    pub entries: Vec<Entry>,
    pub sides: Sides,
    /// For each entry, one for each side.
    drafts: Vec<Mutex<Draft>>,
    /// The first position that found no room in memory, and on disk. Later ones do not try, lest they leave a gap.
    first_lost: [AtomicUsize; 2],
    _pins: Leases<Session>,
    scope: Arc<Scope>,
}

impl Put {
    pub fn new(scope: Arc<Scope>, sides: Sides, entries: Vec<Entry>, pins: Leases<Session>) -> Result<Self> {
        let unstarted = |place: usize| {
            let layers_left = scope.shapes[sides[place % sides.len()].0].own.layer_count();
            Mutex::new(Draft { target: Target::Unstarted, tail: Vec::new(), layers_left })
        };
        let drafts = try_collect((0..entries.len() * sides.len()).map(unstarted), "keys")?;
        Ok(Self { entries, sides, drafts, first_lost: [usize::MAX; 2].map(AtomicUsize::new), _pins: pins, scope })
    }

    pub fn store(&self) -> &Shared {
        &self.scope.session
    }

    pub fn shape(&self, side: usize) -> &Shape {
        &self.scope.shapes[self.sides[side].0]
    }

    pub fn is_packed(&self, side: usize) -> bool {
        self.store().packs && self.shape(side).format.is_some()
    }

    pub fn is_on_gpu(&self, side: usize) -> bool {
        self.sides[side].1.tier() == Some(Tier::Device)
    }

    pub fn draft(&self, entry: usize, side: usize) -> &Mutex<Draft> {
        &self.drafts[entry * self.sides.len() + side]
    }

    /// Notes that an entry found no room in its tier, and says so.
    fn lose(&self, entry: &Entry) -> Result<(usize, Error)> {
        self.first_lost[usize::from(entry.goes_to_disk)].fetch_min(entry.position, Relaxed);
        self.store().lock()?.count(Count::NoRoom, 1);
        Ok((entry.position, no_room()))
    }

    fn may_try(&self, entry: &Entry) -> bool {
        entry.position < self.first_lost[usize::from(entry.goes_to_disk)].load(Relaxed)
    }

    /// Gives a target to each draft of these entries that has none yet.
    pub fn begin(&self, entries: Range<usize>, haste: IfUnwritten, lost: &mut Vec<(usize, Error)>) -> Result<()> {
        for (number, entry) in entries.clone().zip(&self.entries[entries]) {
            for side in 0..self.sides.len() {
                // Its lock comes before the index's, and keeps the pieces of other layers waiting for the target.
                let mut draft = self.draft(number, side).lock();
                if matches!(draft.target, Target::Unstarted) {
                    let target = self.find_target(entry, side, haste)?;
                    lost.extend(target.is_none().then(|| self.lose(entry)).transpose()?);
                    draft.target = target.unwrap_or_default();
                }
            }
        }
        Ok(())
    }

    fn find_target(&self, entry: &Entry, side: usize, haste: IfUnwritten) -> Result<Option<Target>> {
        let (store, shape) = (self.store(), self.shape(side));
        let mut made = Leases::new(store);
        let index = store.lock()?;
        if index.is_void(entry.key) || index.covers(entry.key, shape.own) {
            return Ok(Some(Target::Over));
        }
        if !self.may_try(entry) {
            return Ok(None);
        }
        if entry.goes_to_disk {
            return Ok(Some(Target::Private(Vec::new())));
        }
        let Some(lease) = made.add(index.new_lease(Kind::Rooms, 0, self.is_on_gpu(side))) else { return Ok(None) };
        drop(index);
        if !store.reserve_in_memory(lease, shape.primary_bytes(&shape.own, self.is_packed(side)), haste)? {
            return Ok(None);
        }
        let index = store.lock()?;
        made.keep_all();
        Ok(Some(Target::Memory { lease, rooms: index.rooms(index.get(lease, DRAFT)) }))
    }

    /// Adds the tails, and makes parts of drafts in memory.
    pub fn finish_in_memory(
        &self,
        finished: &[Finished<'_>],
        drafts: &mut Leases<&Shared>,
        haste: IfUnwritten,
        lost: &mut Vec<(usize, Error)>,
    ) -> Result<()> {
        let (store, mut bytes) = (self.store(), 0);
        for part in finished {
            let (Target::Memory { lease, .. }, tail) = (&part.draft.target, &part.draft.tail) else { continue };
            if !tail.is_empty() {
                if !(self.may_try(part.entry) && store.reserve_in_memory(*lease, tail.len() as u64, haste)?) {
                    lost.push(self.lose(part.entry)?);
                    continue;
                }
                let rooms = store.lock().map(|index| index.rooms(index.get(*lease, DRAFT)))?;
                store.write_rooms(&rooms, part.form.primary_bytes, tail);
            }
            lost.extend(publish(&store.lock()?, part, Level::Memory, *lease, None));
            bytes += part.form.bytes();
        }
        drafts.release(&store.lock()?);
        store.note_put(bytes);
        Ok(())
    }

    /// Writes private drafts to the disk, and makes parts of them.
    pub fn finish_on_disk(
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
            let reserve = || store.reserve_on_disk(&mut drafts, (part.form.bytes(), 1), u64::MAX, erase);
            match self.may_try(part.entry).then(reserve).transpose()?.flatten() {
                Some(lease) => {
                    let index = store.lock()?;
                    placed.push((part, primary, lease, index.extents(index.get(lease, DRAFT))));
                }
                None => lost.push(self.lose(part.entry)?),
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
        index.mark_dirty(key);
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
    }
}

impl Target {
    pub fn write(&mut self, store: &Shared, start: u64, bytes: &[u8], whole_bytes: u64) -> Result<()> {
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
