//! One transfer, submitted in a random way and brought to its end in another, while other threads meddle.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvferry::{Cache, CacheCopy, Context, ErrorKind, Order, Result, Route, Tier, Transfer, TransferOptions};
use rustix::event::{PollFd, PollFlags, poll};

use crate::common::cases::{one_in, one_of};
use crate::common::driver::Lane;
use crate::common::oracle::Pick;
use crate::common::pool::Listed;
use crate::world::{PATIENCE, Seat};

pub struct Flight {
    transfer: Transfer,
    /// Set before any cancel, so that a transfer which says it was cancelled for no reason fails the test.
    doomed: AtomicBool,
}

/// A cache and its blocks. The handle is freed as soon as the transfer has been submitted.
pub struct End<'a> {
    pub cache: Cache,
    pub ids: &'a [i64],
    pub tags: &'a [u64],
}

impl Flight {
    fn cancel(&self) {
        self.doomed.store(true, Ordering::SeqCst);
        self.transfer.cancel().unwrap();
    }

    /// Whether a call says that it has ended.
    #[track_caller]
    fn ended(&self, result: Result<()>) -> bool {
        match result {
            Ok(()) => true,
            Err(error) if error.kind() == ErrorKind::Timeout => false,
            Err(error) if error.kind() == ErrorKind::Cancelled && self.doomed.load(Ordering::SeqCst) => true,
            Err(error) => panic!("{error}"),
        }
    }

    fn poll(&self) -> bool {
        let polled = self.transfer.poll();
        !matches!(polled, Ok(false)) && self.ended(polled.map(drop))
    }

    fn meddle(&self, rng: &mut Rng) {
        match rng.u32(..8) {
            0 => self.cancel(),
            1 => drop(self.transfer.event_fd().unwrap()),
            2 | 3 => _ = self.poll(),
            _ => _ = self.ended(self.transfer.wait(Some(Duration::from_micros(rng.u64(..100))))),
        }
    }

    fn see_out(&self, stages: u32, lane: Option<&Lane>, rng: &mut Rng) {
        let (transfer, began, patience) = (&self.transfer, Instant::now(), Some(PATIENCE));
        match (rng.u32(..6), lane) {
            (0, _) => {
                while !self.poll() {
                    assert!(began.elapsed() < PATIENCE, "polling never saw the end");
                    std::thread::sleep(began.elapsed() / 4);
                }
            }
            (1, _) => {
                let descriptor = transfer.event_fd().unwrap();
                let ready = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&PATIENCE.try_into().unwrap()));
                assert!(ready == Ok(1) && self.poll(), "the descriptor did not tell the end");
            }
            (2, _) => (0..stages).for_each(|stage| assert!(self.ended(transfer.wait_stage(stage, patience)))),
            (3, Some(lane)) => {
                assert!(self.ended(transfer.wait_stage_stream(rng.u32(..stages), lane.stream(), patience)));
                assert!(self.ended(transfer.wait_stream(lane.stream(), patience)));
            }
            _ => {}
        }
        assert!(self.ended(transfer.wait(patience)), "the transfer never ended");
    }
}

/// Copies blocks, and says for each whether it arrived. With `forget`, the transfer's handle is freed in flight and
/// nothing is cancelled, and that function must return once the destination has been released.
pub fn fly(
    seat: &mut Seat<'_>,
    context: Context,
    [src, dst]: [End<'_>; 2],
    forget: Option<&dyn Fn()>,
    rng: &mut Rng,
) -> Vec<bool> {
    let (lane, tiers, count) = (seat.lane.as_ref(), [src.cache.tier(), dst.cache.tier()], dst.ids.len());
    let stream = lane.map(Lane::stream);
    let order = stream.map_or(Order::Unordered, |it| one_of(rng, &[Order::Unordered, Order::After(it), Order::On(it)]));
    let mut options = TransferOptions::default();
    options.held = !matches!(order, Order::On(_)) && one_in(rng, 3);
    (options.priority, options.label) = (rng.i32(-1..2), rng.bool().then_some("soak"));

    let per_stage = count.div_ceil(one_of(rng, &[1, 1, 2, 3]));
    let on_device = stream.is_some() && !options.held && !tiers.contains(&Tier::File) && one_in(rng, 12);
    let pick = |ids: &[i64]| Pick { on_device, narrow: per_stage % 2 == 1, ..Pick::blocks(ids.iter().copied()) };
    let picks = [&src, &dst].map(|end| end.ids.chunks(per_stage).map(pick).collect::<Vec<_>>());
    let lists = picks.each_ref().map(|picks| picks.iter().map(|pick| Listed::new(&context, pick)).collect::<Vec<_>>());
    let stages = picks[0].len();
    let copy = |stage: usize| {
        let [from, to] = [(&src, &lists[0]), (&dst, &lists[1])].map(|(end, lists)| {
            let side = lists[stage].side(&end.cache);
            if end.cache.tier() == Tier::File {
                side.tags(end.tags.chunks(per_stage).nth(stage).unwrap())
            } else {
                side
            }
        });
        let copy = CacheCopy::new(from, to).stage(stage as u32);
        let demanding = copy.clone().route(one_of(rng, &[Route::Plain, Route::Kernel, Route::Ring, Route::Staged]));
        if rng.bool() && context.explain(&demanding, order).is_ok() { demanding } else { copy }
    };
    let transfer = context.submit(&(0..stages).map(copy).collect::<Vec<_>>(), order, &options).unwrap();
    drop((src, dst, context));
    seat.tally.count_transfer(tiers);

    let flight = Arc::new(Flight { transfer, doomed: AtomicBool::new(false) });
    let mut held: Vec<_> = (0..if options.held { stages as u32 } else { 0 }).collect();
    rng.shuffle(&mut held);
    if forget.is_none() {
        seat.show(&flight);
    }
    for stage in held.into_iter().map(Some).chain([None]) {
        if let Some(other) = seat.world.any_flight(rng) {
            other.meddle(rng);
        }
        if forget.is_none() && one_in(rng, 8) {
            flight.cancel();
        }
        if let Some(stage) = stage {
            assert!(flight.ended(flight.transfer.ready(stage, stream.filter(|_| rng.bool()))));
        }
    }
    if let Some(await_release) = forget {
        drop(flight);
        await_release();
        return vec![true; count];
    }

    flight.see_out(stages as u32, lane, rng);
    let statuses: Vec<_> = (0..stages).flat_map(|copy| flight.transfer.statuses(copy).unwrap()).collect();
    assert!(statuses.iter().flatten().all(|&kind| kind == ErrorKind::Cancelled), "{statuses:?}");
    let arrived: Vec<_> = statuses.iter().map(Option::is_none).collect();
    assert_eq!(flight.transfer.poll().is_ok(), !arrived.contains(&false), "the end and the statuses disagree");
    seat.tally.cancelled += u64::from(arrived.contains(&false));
    arrived
}
