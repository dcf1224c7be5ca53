//! The parts of one put, from finding their room until every process can find them.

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
    pub fn begin(&self, entries: Range<usize>, lost: &mut Vec<(usize, Error)>) -> Result<()> {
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
    pub fn finish_in_memory(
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
