//! How a caller waits for the disk's writer, which may be in any process, and may be stalled or stopped.

use std::io;
use std::time::Duration;

use super::index::arena::{Field, Index};
use super::index::patience::Waited;
use super::index::root::{FAILED, LAST_ERRNO, PROGRESS, ROOT, SERVED, WANTED};
use super::shared::{Shared, Trouble};
use super::stats::Count;
use crate::error::{Error, ErrorKind, Result, error};

/// A writer that finishes no step for this long counts as stalled.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
/// How long a later wait gives it to go on.
const SECOND_PATIENCE: Duration = Duration::from_millis(200);
/// How often a wait looks for the work of another process.
pub(crate) const NAP: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wish {
    /// That the records of retired extents be durably gone.
    Erasure,
    /// That all that was put or used be durable.
    Flush,
}

impl Wish {
    /// Its element of one of the root's arrays of tickets.
    pub fn of(self, tickets: Field) -> Field {
        tickets.nth(self as u64)
    }

    pub fn is_open(self, index: &Index<'_>) -> bool {
        index.root(self.of(WANTED)) > index.root(self.of(SERVED)).max(index.root(self.of(FAILED)))
    }
}

impl Shared {
    pub fn wake_writer(&self) {
        self.local.lock().is_woken = true;
        self.changed.notify_all();
    }

    pub fn tell_waiters(&self) {
        drop(self.local.lock());
        self.changed.notify_all();
    }

    /// Waits until a wish that is made now has been served.
    pub fn ask(&self, index: Index<'_>, wish: Wish) -> Result<()> {
        if self.budgets.disk_bytes == 0 || wish == Wish::Erasure && !index.has_retired() {
            return Ok(());
        }
        index.add(ROOT, wish.of(WANTED), 1);
        let ticket = index.root(wish.of(WANTED));
        drop(index);
        self.local.lock().waiters += 1;
        self.wake_writer();
        let served = self.wait_for(wish, ticket);
        self.local.lock().waiters -= 1;
        served
    }

    fn wait_for(&self, wish: Wish, ticket: u64) -> Result<()> {
        let (mut seen, mut waited) = (None, Waited::new());
        loop {
            let index = self.lock()?;
            if index.root(wish.of(SERVED)) >= ticket {
                return Ok(());
            }
            if index.root(wish.of(FAILED)) >= ticket {
                let cause = io::Error::from_raw_os_error(index.root(LAST_ERRNO) as i32);
                let is_memory = cause.kind() == io::ErrorKind::OutOfMemory;
                let what = if is_memory { "the disk's writer ran out of memory" } else { "its disk cannot be written" };
                let failure = Error::io(what, cause);
                return Err(self.blame(failure.followed_by("; the store goes on from memory, but this is not durable")));
            }
            let progress = Some(index.root(PROGRESS));
            drop(index);
            if progress != seen {
                (seen, waited) = (progress, Waited::new());
            }
            let mut local = self.local.lock();
            if waited.so_far() > if local.stalled_at == progress { SECOND_PATIENCE } else { PATIENCE } {
                local.stalled_at = progress;
                return Err(self.blame(error!(
                    Timeout,
                    "its disk is stalled, or the process that writes it is stopped; the store goes on from memory, but \
                     this is not durable yet"
                )));
            }
            self.changed.wait_for(&mut local, NAP);
        }
    }

    /// Tells those who wait for a wish that the disk failed.
    pub fn refuse(&self, wish: Wish, cause: &Error) {
        // Where the index is what failed, they find that out themselves.
        if cause.kind() != ErrorKind::Busy
            && let Ok(index) = self.lock()
        {
            let like = if cause.kind() == ErrorKind::OutOfMemory { libc::ENOMEM } else { libc::EIO };
            index.set_root(LAST_ERRNO, cause.raw_os_error().unwrap_or(like) as u64);
            index.set_root(wish.of(FAILED), index.root(wish.of(WANTED)));
        }
        self.tell_waiters();
    }

    pub fn note_disk_error(&self, cause: &Error) {
        if cause.kind() != ErrorKind::Busy {
            _ = self.lock().map(|index| index.count(Count::DiskErrors, 1));
            self.warn_of(Trouble::FailingDisk, format_args!("{cause}; the store goes on from memory"));
        }
    }
}
