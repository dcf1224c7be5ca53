//! Picks the nth of some calls, with no lock and no allocation.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

pub struct Countdown {
    left: AtomicU64,
    lasts: AtomicBool,
    reached: AtomicBool,
}

impl Countdown {
    pub const fn new() -> Self {
        Self { left: AtomicU64::new(0), lasts: AtomicBool::new(false), reached: AtomicBool::new(false) }
    }

    /// With `lasts`, every call after the nth is picked too.
    pub fn start(&self, nth: u64, lasts: bool) {
        self.reached.store(false, SeqCst);
        self.lasts.store(lasts, SeqCst);
        self.left.store(nth, SeqCst);
    }

    /// Counts a call, and says whether it is picked.
    pub fn picks(&self) -> bool {
        let step = |left: u64| if left == 1 && self.lasts.load(SeqCst) { Some(1) } else { left.checked_sub(1) };
        let picked = self.left.fetch_update(SeqCst, SeqCst, step) == Ok(1);
        self.reached.fetch_or(picked, SeqCst);
        picked
    }

    /// Says whether a call was picked.
    pub fn stop(&self) -> bool {
        self.left.store(0, SeqCst);
        self.reached.load(SeqCst)
    }
}
