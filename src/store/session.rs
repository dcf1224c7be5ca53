//! Keeps a store open in this process, with the thread that looks after it.

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::budgets::Budgets;
use super::disk::writer::Writer;
use super::index::arena::Index;
use super::index::root::{NEEDS_RESCAN, PROGRESS, ROOT};
use super::leases::Leases;
use super::shared::Shared;
use super::wishes::{NAP, PATIENCE, Wish};
use crate::error::{Result, catch};
use crate::sync::Thread;

/// How often an idle store is made durable, and dead members are looked for.
const TICK: Duration = Duration::from_secs(1);
/// The writer is woken sooner by this much that was put, or by a sixteenth of the memory tier.
const WAKING_BYTES: u64 = 32 << 20;

/// Clones share it. The last one flushes the store, and leaves it.
#[derive(Clone)]
pub(crate) struct Session(Arc<Open>);

struct Open {
    shared: Arc<Shared>,
    thread: Option<Thread>,
}

impl Deref for Session {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0.shared
    }
}

impl Session {
    pub fn start(shared: Shared) -> Result<Self> {
        let shared = Arc::new(shared);
        let kept = shared.clone();
        let thread = Some(Thread::spawn("kvferry-store", move || look_after(&kept))?);
        Ok(Self(Arc::new(Open { shared, thread })))
    }

    pub fn is_last(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl Shared {
    pub fn note_put(&self, bytes: u64) {
        let mut local = self.local.lock();
        local.unwritten_bytes += bytes;
        let Budgets { memory_bytes, disk_bytes } = self.budgets;
        if memory_bytes > 0 && disk_bytes > 0 && local.unwritten_bytes >= WAKING_BYTES.min(memory_bytes / 16) {
            local.is_woken = true;
            self.changed.notify_all();
        }
    }

    /// A process that only looked at the store leaves that to the others, if there are any.
    pub fn flush_to_close(&self) -> Result<()> {
        self.index.presence.check_process()?;
        let is_active = self.local.lock().is_active;
        if is_active || self.index.presence.is_alone() { self.ask(self.lock()?, Wish::Flush) } else { Ok(()) }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let shared = &self.shared;
        if shared.index.presence.check_process().is_err() {
            // The parent's threads may have held any lock, so the child frees nothing.
            return std::mem::forget((shared.clone(), self.thread.take()));
        }
        if let Err(cause) = shared.flush_to_close() {
            shared.warn(format_args!("closing it: {cause}"));
        }
        let mut local = shared.local.lock();
        local.is_closing = true;
        shared.changed.notify_all();
        // A thread that a stalled disk holds keeps this process a member until it returns.
        let deadline = Instant::now() + if local.stalled_at.is_some() { TICK } else { PATIENCE };
        let is_stuck = shared.changed.wait_while_until(&mut local, |local| !local.has_closed, deadline);
        let context = local.context.take();
        drop((local, context));
        self.thread.take().filter(|_| !is_stuck).into_iter().for_each(Thread::join);
    }
}

fn look_after(shared: &Shared) {
    let (mut next_tick, mut is_failing) = (Instant::now() + TICK, false);
    loop {
        let mut local = shared.local.lock();
        let deadline = if local.waiters > 0 { next_tick.min(Instant::now() + NAP) } else { next_tick };
        shared.changed.wait_while_until(&mut local, |local| !local.is_woken && !local.is_closing, deadline);
        if local.is_closing {
            break;
        }
        let is_tick = Instant::now() >= next_tick;
        let was_put = std::mem::take(&mut local.is_woken) && std::mem::take(&mut local.unwritten_bytes) > 0;
        // A failing disk is tried again once a tick, or when somebody asks.
        let may_write = local.is_active && (is_tick || was_put && !is_failing);
        let may_serve = local.is_active || local.waiters > 0;
        let mut leftovers = Leases::new(shared);
        local.unreleased.drain(..).for_each(|lease| _ = leftovers.add(Some(lease)));
        drop((local, leftovers));
        if may_serve && shared.budgets.disk_bytes > 0 {
            match shared.index.presence.as_writer(|| Ok(write(shared, may_write))) {
                None => {}
                Some(Ok(written)) => is_failing = written.is_err(),
                // It could not even try, so those who wait have not been told.
                Some(Err(cause)) => {
                    [Wish::Erasure, Wish::Flush].into_iter().for_each(|wish| shared.refuse(wish, &cause));
                    shared.note_disk_error(&cause);
                    is_failing = true;
                }
            }
        }
        // The lock is lost only to a stopped process, and the next turn tries again.
        _ = catch(|| tidy(shared, is_tick));
        if is_tick {
            next_tick = Instant::now() + TICK;
        }
    }
    let is_its_job = shared.local.lock().is_active || shared.index.presence.is_alone();
    if is_its_job && let Some(Err(cause)) = shared.index.presence.as_writer(|| Writer::new(shared).settle()) {
        shared.note_disk_error(&cause);
    }
    shared.local.lock().has_closed = true;
    shared.changed.notify_all();
}

fn write(shared: &Shared, may_write: bool) -> Result<()> {
    // Taking up a wish is progress, so those who gave up on a stalled writer have their full patience with this one.
    let index = shared.lock()?;
    index.add(ROOT, PROGRESS, (Wish::Erasure.is_open(&index) || Wish::Flush.is_open(&index)).into());
    drop(index);
    let mut writer = Writer::new(shared);
    let erased = writer.serve_erasure();
    let is_wanted = Wish::Flush.is_open(&shared.lock()?);
    let has_work = |index: Index<'_>| index.has_unwritten() || index.has_retired() || index.is(ROOT, NEEDS_RESCAN);
    let written = if is_wanted || may_write && has_work(shared.lock()?) { writer.write_dirty() } else { Ok(()) };
    if let Err(cause) = &written {
        shared.refuse(Wish::Flush, cause);
    }
    shared.tell_waiters();
    erased.and(written).inspect_err(|cause| shared.note_disk_error(cause))
}

/// Takes back what dead members had, and frees the keys of cleared spaces while nobody waits for the writer.
fn tidy(shared: &Shared, is_tick: bool) -> Result<()> {
    let (mut index, mut turn) = (shared.lock()?, 0);
    if is_tick {
        index.reap();
        index.audit_if_asked();
    }
    while !Wish::Erasure.is_open(&index) && !Wish::Flush.is_open(&index) && index.has_unswept() {
        index = if index.sweep() { index.make_way(turn)? } else { index.make_way_now()? };
        turn += 1;
    }
    Ok(())
}
