//! How long a thread has waited for another process.

use std::time::{Duration, Instant};

/// A longer gap between two looks means that this process did not run either.
const LONGEST_GAP: Duration = Duration::from_millis(100);

/// Leaves out the time for which the waiter was stopped itself. Otherwise the processes of a paused container would
/// give up on each other as soon as they go on.
pub(crate) struct Waited {
    last_look: Instant,
    total: Duration,
}

impl Waited {
    pub fn new() -> Self {
        Self { last_look: Instant::now(), total: Duration::ZERO }
    }

    /// Call it every few milliseconds.
    pub fn so_far(&mut self) -> Duration {
        self.look_at(Instant::now())
    }

    fn look_at(&mut self, now: Instant) -> Duration {
        self.total += (now - self.last_look).min(LONGEST_GAP);
        self.last_look = now;
        self.total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_of_the_waiter_hardly_counts() {
        let mut waited = Waited::new();
        let start = waited.last_look;
        let looks = [2, 5, 60_005, 60_007].map(|at| waited.look_at(start + Duration::from_millis(at)).as_millis());
        assert_eq!(looks, [2, 5, 105, 107]);
    }
}
