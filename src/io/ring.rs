//! An io_uring, which a file keeps from one use to the next, and closes with itself.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use io_uring::{IoUring, squeue};

use crate::sync::Mutex;

/// The most operations that the kernel has at once. Only small, scattered extents reach it.
const DEPTH: usize = 64;

#[derive(Default)]
pub(super) struct IdleRings(Mutex<Vec<IoUring>>);

pub(super) struct Ring<T> {
    ring: IoUring,
    /// What the kernel holds, by its user data.
    flying: [Option<T>; DEPTH],
    /// An entry that the kernel refused is still in the ring, and must never be submitted.
    pub is_broken: bool,
}

/// A new ring that can read and write, or why there is none.
pub(crate) fn create() -> io::Result<IoUring> {
    let ring = IoUring::new(DEPTH as u32)?;
    // This feature came with the read and write operations, in Linux 5.6. An older ring would refuse each one.
    if !ring.params().is_feature_rw_cur_pos() {
        return Err(io::Error::new(io::ErrorKind::Unsupported, "the kernel is older than Linux 5.6"));
    }
    Ok(ring)
}

impl<T> Ring<T> {
    /// `None` where io_uring is refused.
    pub fn take(idle: &IdleRings) -> Option<Self> {
        let kept = idle.0.lock().pop();
        let ring = kept.or_else(|| create().ok())?;
        Some(Self { ring, flying: [const { None }; DEPTH], is_broken: false })
    }

    pub fn is_idle(&self) -> bool {
        self.flying.iter().all(Option::is_none)
    }

    /// Keeps an idle ring for the next use.
    pub fn give_back(self, idle: &IdleRings) {
        if !self.is_broken {
            idle.0.lock().push(self.ring);
        }
    }

    /// Gives the kernel as much of `waiting` as it will take.
    ///
    /// # Safety
    /// The descriptor and the memory in each entry must stay valid until [`Self::reap`] has returned its operation.
    pub unsafe fn submit(&mut self, waiting: &mut VecDeque<T>, entry_of: impl Fn(&T) -> Option<squeue::Entry>) {
        if self.is_broken {
            return;
        }
        let mut pushed = Vec::new();
        for (index, place) in self.flying.iter_mut().enumerate().filter(|(_, place)| place.is_none()) {
            let Some(entry) = waiting.front().and_then(&entry_of) else { break };
            // SAFETY: the caller vouches for the entry.
            if unsafe { self.ring.submission().push(&entry.user_data(index as u64)) }.is_err() {
                break;
            }
            *place = waiting.pop_front();
            pushed.push(index);
        }
        while !self.is_broken && !self.ring.submission().is_empty() {
            self.is_broken = self.ring.submit().is_err_and(|cause| cause.kind() != io::ErrorKind::Interrupted);
        }
        let refused = self.ring.submission().len();
        waiting.extend(pushed.iter().rev().take(refused).filter_map(|&index| self.flying[index].take()));
    }

    /// An operation that has ended, and the kernel's result for it. If it `may_wait`, `None` means that none is left.
    pub fn reap(&mut self, may_wait: bool) -> Option<(T, i32)> {
        loop {
            if let Some(entry) = self.ring.completion().next() {
                return Some((self.flying[entry.user_data() as usize].take()?, entry.result()));
            }
            if !may_wait || self.is_idle() {
                return None;
            }
            // The kernel may still write to the memory, so there is no giving up.
            if self.is_broken || self.ring.submit_and_wait(1).is_err() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}
