//! Runs tiles through a chain of steps.
//!
//! A tile keeps one slot from its first step to its last. A step starts once the slot's fence has passed, or if it
//! runs on a stream, is queued behind that fence. So a chain of streams alone never makes its thread wait. Each step
//! sees the tiles in the order that they came.

use std::collections::VecDeque;

use super::fence::Fence;
use super::slots::Slot;
use crate::cuda::{Entered, Stream};
use crate::error::{Result, error};

/// One thing that is done to each tile. `T` is whatever the steps need to know of a tile.
pub(crate) enum Step<'a, T> {
    /// Works on this thread, or starts work elsewhere, and gives the fence behind it.
    Host(&'a mut dyn FnMut(&mut T, &mut Slot) -> Result<Fence>),
    /// Queues work on this stream.
    Stream(Stream, &'a mut dyn FnMut(&mut T, &mut Slot) -> Result<()>),
}

impl<T> Step<'_, T> {
    fn stream(&self) -> Option<Stream> {
        match self {
            Self::Host(_) => None,
            Self::Stream(stream, _) => Some(*stream),
        }
    }
}

/// A tile that has steps left.
struct InFlight<T> {
    tile: T,
    slot: usize,
    next_step: usize,
}

struct Executor<'a, 'b, T> {
    gpu: Option<&'a Entered<'a>>,
    slots: &'a mut [Slot],
    steps: &'a mut [Step<'b, T>],
    /// Oldest first.
    in_flight: VecDeque<InFlight<T>>,
}

/// Runs every tile through `steps`, and waits for the end. After an error too, nothing is left running in `slots`.
///
/// `tiles` is asked for a tile only when there is a slot for it, so it may stop for a cancel by yielding an error.
pub(crate) fn run<T>(
    gpu: Option<&Entered<'_>>,
    slots: &mut [Slot],
    tiles: impl Iterator<Item = Result<T>>,
    steps: &mut [Step<'_, T>],
) -> Result<()> {
    let mut result = start(gpu, slots, tiles, steps);
    for slot in slots {
        result = result.and(slot.fence.wait(gpu));
    }
    result
}

/// As [`run`], but returns once the last step has started. The slots keep their fences, and are rotated so that the
/// one which was used longest ago comes first.
pub(crate) fn start<T>(
    gpu: Option<&Entered<'_>>,
    slots: &mut [Slot],
    tiles: impl Iterator<Item = Result<T>>,
    steps: &mut [Step<'_, T>],
) -> Result<()> {
    let mut executor = Executor { gpu, slots, steps, in_flight: VecDeque::new() };
    let (mut tiles, mut next_slot, mut has_tiles) = (tiles, 0, true);
    while has_tiles || !executor.in_flight.is_empty() {
        let has_room = has_tiles && executor.in_flight.len() < executor.slots.len();
        // A new tile goes first, since that is what keeps a disk or a link busy.
        if has_room && (executor.in_flight.is_empty() || executor.can_start(0, next_slot)?) {
            match tiles.next().transpose()? {
                Some(tile) => {
                    executor.in_flight.push_back(InFlight { tile, slot: next_slot, next_step: 0 });
                    executor.advance(executor.in_flight.len() - 1)?;
                    next_slot = (next_slot + 1) % executor.slots.len();
                }
                None => has_tiles = false,
            }
        } else {
            let ready = executor.first_ready()?;
            executor.advance(ready.unwrap_or(0))?;
        }
    }
    executor.slots.rotate_left(next_slot);
    Ok(())
}

impl<T> Executor<'_, '_, T> {
    fn can_start(&mut self, step: usize, slot: usize) -> Result<bool> {
        let fence = &mut self.slots[slot].fence;
        let is_queued_behind = self.steps[step].stream().is_some() && matches!(fence, Fence::Gpu(_));
        Ok(is_queued_behind || fence.poll(self.gpu)?)
    }

    /// Whether the tile at this place in flight can take its next step without overtaking the one before it.
    fn is_next_in_line(&self, place: usize) -> bool {
        place == 0 || self.in_flight[place].next_step < self.in_flight[place - 1].next_step
    }

    /// The oldest tile that can go on without a wait.
    fn first_ready(&mut self) -> Result<Option<usize>> {
        for place in 0..self.in_flight.len() {
            let InFlight { slot, next_step, .. } = self.in_flight[place];
            if self.is_next_in_line(place) && self.can_start(next_step, slot)? {
                return Ok(Some(place));
            }
        }
        Ok(None)
    }

    /// Starts a tile's next step, waiting if it must, and then each further one that needs no wait or poll.
    fn advance(&mut self, place: usize) -> Result<()> {
        loop {
            self.start_step(place)?;
            let InFlight { slot, next_step, .. } = self.in_flight[place];
            let Some(step) = self.steps.get(next_step) else {
                debug_assert_eq!(place, 0, "tiles end in the order that they came");
                self.in_flight.pop_front();
                return Ok(());
            };
            let can_go_on = match self.slots[slot].fence {
                Fence::Passed => true,
                Fence::Gpu(_) => step.stream().is_some(),
                Fence::Io(_) => false,
            };
            if !can_go_on || !self.is_next_in_line(place) {
                return Ok(());
            }
        }
    }

    fn start_step(&mut self, place: usize) -> Result<()> {
        let InFlight { tile, slot, next_step } = &mut self.in_flight[place];
        let (slot, step) = (&mut self.slots[*slot], *next_step);
        *next_step += 1;
        let next_stream = self.steps.get(step + 1).and_then(Step::stream);
        match &mut self.steps[step] {
            Step::Host(start) => {
                slot.fence.wait(self.gpu)?;
                slot.fence = start(tile, slot)?;
            }
            Step::Stream(stream, queue) => {
                let gpu = self.gpu.ok_or_else(|| error!(Internal, "a step has a stream, but no GPU"))?;
                slot.fence.hold(gpu, *stream)?;
                queue(tile, slot)?;
                // The stream's own order needs no event.
                slot.fence =
                    if next_stream == Some(*stream) { Fence::Passed } else { Fence::Gpu(gpu.record(*stream)?) };
            }
        }
        debug_assert!(slot.used <= slot.capacity(), "a step says that it overfilled its slot");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;
    use crate::memory::Tier;
    use crate::pipeline::fence::Completion;
    use crate::pipeline::slots::SlotPool;

    /// Work that ends after some polls, or at a wait.
    struct Pending {
        polls: usize,
        running: Arc<AtomicUsize>,
    }

    impl Completion for Pending {
        fn is_done(&mut self) -> bool {
            self.polls = self.polls.saturating_sub(1);
            self.polls == 0
        }

        fn wait(&mut self) -> Result<()> {
            self.running.fetch_sub(1, SeqCst);
            Ok(())
        }
    }

    #[test]
    fn each_step_sees_the_tiles_in_order_in_their_own_slots_and_nothing_outlasts_the_run() {
        for seed in 0..500 {
            let rng = RefCell::new(fastrand::Rng::with_seed(seed));
            let below = |bound: usize| rng.borrow_mut().usize(..bound);
            let (count, failing) = (below(12), (below(4), below(30)));
            let mut window = SlotPool::new(None, Tier::System, 1 << 20).take(4096, 1 + below(4), || false).unwrap();
            let (seen, running) = (RefCell::new([0; 4]), Arc::new(AtomicUsize::new(0)));
            let step = |step: usize| {
                let (seen, running, below) = (&seen, &running, &below);
                move |tile: &mut usize, slot: &mut Slot| {
                    assert_eq!(std::mem::replace(&mut seen.borrow_mut()[step], *tile + 1), *tile, "seed {seed}");
                    assert!(step == 0 || slot.used == (10 * *tile + step) as u64, "seed {seed}");
                    slot.used = (10 * *tile + step + 1) as u64;
                    if failing == (step, *tile) {
                        return Err(error!(Io, "planned"));
                    }
                    if below(3) == 0 {
                        return Ok(Fence::Passed);
                    }
                    running.fetch_add(1, SeqCst);
                    Ok(Fence::Io(Box::new(Pending { polls: below(6), running: running.clone() })))
                }
            };
            let mut steps = [0, 1, 2, 3].map(step);
            let result = run(None, &mut window, (0..count).map(Ok), &mut steps.each_mut().map(|step| Step::Host(step)));
            assert_eq!(result.is_err(), failing.1 < count, "seed {seed}");
            assert!(result.is_err() || *seen.borrow() == [count; 4], "seed {seed}");
            assert_eq!(running.load(SeqCst), 0, "seed {seed}");
        }
    }

    #[test]
    fn the_whole_window_is_in_flight_before_the_first_wait() {
        let mut window = SlotPool::new(None, Tier::System, 1 << 20).take(4096, 3, || false).unwrap();
        let (running, mut depths) = (Arc::new(AtomicUsize::new(0)), Vec::new());
        let mut read = |_: &mut usize, _: &mut Slot| {
            depths.push(running.fetch_add(1, SeqCst) + 1);
            Ok(Fence::Io(Box::new(Pending { polls: usize::MAX, running: running.clone() })))
        };
        let mut deliver = |_: &mut usize, _: &mut Slot| Ok(Fence::Passed);
        run(None, &mut window, (0..6).map(Ok), &mut [Step::Host(&mut read), Step::Host(&mut deliver)]).unwrap();
        assert_eq!(depths, [1, 2, 3, 3, 3, 3]);
    }
}
