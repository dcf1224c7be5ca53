//! The one lock of a store's index, which outlives a holder that is killed and gives up on one that is stopped.
//!
//! A robust mutex of the C library names its holder by thread id, which two containers may both have.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

use super::arena::{Head, Index};
use super::patience::Waited;
use crate::error::{Result, error};
use crate::store::presence::Presence;
use crate::store::segment::Segment;

const HAS_WAITERS: u32 = 1 << 31;
const SPINS: u32 = 200;
/// How often a waiter asks whether the holder lives.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 2_000_000 };
/// A holder that commits nothing for this long counts as stopped.
const PATIENCE: Duration = Duration::from_secs(2);

/// One process's handle to the index.
pub(crate) struct SharedIndex {
    // Dropped first, so that whoever finds this member present can still attach the memory.
    pub presence: Presence,
    pub segment: Arc<Segment>,
    /// The count of commits at which a wait last gave up. While it stands, others need not wait as long.
    stalled_at: AtomicU64,
}

impl Head {
    pub fn of(segment: &Segment) -> &Self {
        assert!(segment.bytes() >= size_of::<Self>() as u64);
        // SAFETY: the segment is aligned and large enough, and any bytes are valid atomics.
        unsafe { &*segment.as_ptr().cast() }
    }
}

impl SharedIndex {
    pub fn new(segment: Segment, presence: Presence) -> Self {
        Self { presence, segment: Arc::new(segment), stalled_at: AtomicU64::new(u64::MAX) }
    }

    pub(super) fn head(&self) -> &Head {
        Head::of(&self.segment)
    }

    /// Fails with `Busy` if a stopped process has the lock.
    pub fn lock(&self) -> Result<Index<'_>> {
        self.presence.check_process()?;
        let is_inherited = !self.try_briefly() && self.wait()?;
        let index = Index { shared: self, is_logged: true };
        if is_inherited {
            index.roll_back();
        }
        // A thread that panicked may have left some too.
        if index.has_garbage() {
            index.free_garbage();
        }
        if is_inherited {
            index.audit_if_asked();
        }
        Ok(index)
    }

    /// For building an index that no other process can find yet. Nothing can be undone.
    pub fn lock_unshared(&self) -> Index<'_> {
        Index { shared: self, is_logged: false }
    }

    fn swap_holder(&self, from: u32, to: u32) -> bool {
        self.head().lock.compare_exchange(from, to, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    fn try_briefly(&self) -> bool {
        (0..SPINS).any(|_| {
            let is_free = self.head().lock.load(Ordering::Relaxed) == 0;
            if !is_free {
                std::hint::spin_loop();
            }
            is_free && self.swap_holder(0, self.presence.member())
        })
    }

    /// Takes the lock, and says whether its last holder died with it.
    fn wait(&self) -> Result<bool> {
        let (head, own) = (self.head(), self.presence.member());
        let (mut commits, mut waited) = (head.commits.load(Ordering::Relaxed), Waited::new());
        loop {
            let word = head.lock.load(Ordering::Relaxed);
            let holder = word & !HAS_WAITERS;
            if holder == 0 {
                if self.swap_holder(word, own | HAS_WAITERS) {
                    return Ok(false);
                }
                continue;
            }
            if word == holder && !self.swap_holder(word, word | HAS_WAITERS) {
                continue;
            }
            let woken = futex::wait(&head.lock, Flags::empty(), holder | HAS_WAITERS, Some(&NAP));
            if holder == own || matches!(woken, Ok(()) | Err(rustix::io::Errno::AGAIN)) {
                continue;
            }
            if !self.presence.is_alive(holder) && self.swap_holder(holder | HAS_WAITERS, own | HAS_WAITERS) {
                return Ok(true);
            }
            let latest = head.commits.load(Ordering::Relaxed);
            if latest != commits {
                (commits, waited) = (latest, Waited::new());
            } else if waited.so_far() > PATIENCE || self.stalled_at.load(Ordering::Relaxed) == commits {
                self.stalled_at.store(commits, Ordering::Relaxed);
                return Err(error!(
                    Busy,
                    "another process was stopped while it used the store; continue it, or kill it"
                ));
            }
        }
    }

    pub(super) fn unlock(&self) {
        if self.head().lock.swap(0, Ordering::Release) & HAS_WAITERS != 0 {
            _ = futex::wake(&self.head().lock, Flags::empty(), 1);
        }
    }
}

impl Index<'_> {
    /// In a debug build with `KVFERRY_AUDIT_STORE` set, panics unless the whole index is consistent.
    pub fn audit_if_asked(&self) {
        #[cfg(debug_assertions)]
        if std::env::var_os("KVFERRY_AUDIT_STORE").is_some() {
            self.audit();
        }
    }

    /// Lets others have the lock now and then, in a loop whose turn number this is. Unpinned records may go meanwhile.
    pub fn make_way(self, turn: usize) -> Result<Self> {
        const TURNS: usize = 2048;
        if turn % TURNS == TURNS - 1 {
            return self.make_way_now();
        }
        self.commit();
        Ok(self)
    }

    /// The same after a step that was long by itself.
    pub fn make_way_now(self) -> Result<Self> {
        let shared = self.shared;
        if shared.head().lock.load(Ordering::Relaxed) & HAS_WAITERS == 0 {
            self.commit();
            return Ok(self);
        }
        drop(self);
        // Long enough for the waiter to wake.
        std::thread::sleep(Duration::from_micros(50));
        shared.lock()
    }
}
