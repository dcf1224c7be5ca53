//! A warm context allocates nothing from the driver, and a long run leaks nothing.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_void};

use arrayvec::ArrayVec;
use kvferry::{Cache, CacheCopy, Context, ErrorKind, Order, Route, Side, Tier};

use crate::common::cases::one_of;
use crate::common::driver::{Lane, cu, entered, has_gpu, raw, sim};
use crate::common::oracle::{Pick, Shape};
use crate::common::pool::{Listed, allocate, layout_of, run, submit};
use crate::common::rig::{PATIENCE, Rig, context, eventually, in_child, process_status, scaled, tiers};
use crate::heap;
use crate::support::{ENGINE, Pair, TINY, UNIVERSAL, borrow, every_route, needs_host_threads, options};

/// Waits until the monitor has let go of the transfers that have ended.
///
/// It holds each until its next poll, and with it an event, so a submit before then may have to create another. It
/// polls in order of arrival, and it alone can end a transfer that nobody waits for or polls.
struct MonitorFence<'a> {
    context: &'a Context,
    pair: Pair,
}

impl<'a> MonitorFence<'a> {
    fn new(context: &'a Context) -> Self {
        Self { context, pair: Pair::new(context, [Tier::Device; 2], [1, 1, 1, 1, 1, 16]) }
    }

    fn wait(&self) {
        let transfer = submit(self.context, &[self.pair.copy()], Order::Unordered).unwrap();
        let ended = transfer.event_fd().unwrap();
        eventually("the monitor ends a transfer", || rustix::io::read(&ended, &mut [0; 8]).is_ok());
    }
}

/// The driver's functions that neither allocate, free nor wait.
const QUICK: [&str; 13] = [
    "cuCtxGetCurrent",
    "cuCtxPopCurrent",
    "cuCtxPushCurrent",
    "cuEventQuery",
    "cuEventRecord",
    "cuLaunchKernel",
    "cuMemcpy2DAsync",
    "cuMemcpyAsync",
    "cuMemcpyBatchAsync",
    "cuPointerGetAttributes",
    "cuStreamGetCaptureInfo",
    "cuStreamWaitEvent",
    "cuThreadExchangeStreamCaptureMode",
];
const WARM_ROUNDS: usize = 8;

/// How often the process has called each of the simulated driver's functions.
fn driver_calls() -> BTreeMap<&'static str, u64> {
    let names = (0..).map(|index| raw!(simgpu_function(index => u64) -> *const c_char));
    // SAFETY: the driver keeps its names for good.
    let names = names.take_while(|name| !name.is_null()).map(|name| unsafe { CStr::from_ptr(name) });
    names.map(|name| (name.to_str().unwrap(), sim::calls(Some(name)))).collect()
}

/// Runs `round` once to warm up. Gives the functions, other than the quick ones, that any later round calls.
fn slow_calls_once_warm(mut round: impl FnMut()) -> Vec<&'static str> {
    round();
    let before = driver_calls();
    (0..WARM_ROUNDS).for_each(|_| round());
    let called = driver_calls().into_iter().filter(|(name, count)| before.get(name) != Some(count));
    called.map(|(name, _)| name).filter(|name| !QUICK.contains(name)).collect()
}

/// How many events are held at once depends on timing, so their pools may grow in any round. But they must stop.
fn slow_calls_once_events_suffice(mut round: impl FnMut()) -> Vec<&'static str> {
    const MOST_TRIES: usize = 10;
    let only_events = vec!["cuEventCreate"];
    let mut tries = (0..MOST_TRIES).map(|_| slow_calls_once_warm(&mut round));
    tries.find(|slow| *slow != only_events).unwrap_or(only_events)
}

#[test]
fn a_warm_submit_neither_allocates_from_the_driver_nor_waits_for_it() {
    // The counts are the whole process's, and other tests' threads free memory late.
    in_child(&[], || {
        let Some(rig) = Rig::shared().simulated() else { return };
        let (lane, pick) = (Lane::new(), Pick { on_device: true, ..Pick::blocks([0, 1]) });
        let (listed, fence) = (Listed::new(&rig, &pick), MonitorFence::new(&rig));
        for (tiers, route) in every_route().filter(|(_, route)| !needs_host_threads(*route)) {
            let pair = Pair::new(&rig, tiers, [2, 2, 2, 2, 2, 8]);
            let mut copies = vec![pair.copy().route(route)];
            if route == Route::Kernel {
                copies.push(CacheCopy::new(listed.side(&pair.src.cache), pair.sides().1));
            }
            let slow = slow_calls_once_events_suffice(|| {
                for order in [Order::Unordered, Order::On(lane.stream()), Order::After(lane.stream())] {
                    for copy in copies.chunks(1) {
                        submit(&rig, copy, order).unwrap().wait(PATIENCE).unwrap();
                        fence.wait();
                    }
                }
            });
            assert!(slow.is_empty(), "a warm submit of {tiers:?} by route {route} called {slow:?}");
        }
    });
}

#[test]
fn a_warm_submit_of_one_block_takes_one_allocation_and_four_driver_calls() {
    in_child(&[], || {
        let Some(rig) = Rig::shared().simulated() else { return };
        let (lane, fence) = (Lane::new(), MonitorFence::new(&rig));
        let ways = [[Tier::Device; 2], [Tier::Device, Tier::Pinned], [Tier::Pinned, Tier::Device]];
        for (tiers, axes) in ways.into_iter().flat_map(|tiers| [(tiers, ENGINE), (tiers, UNIVERSAL)]) {
            let mut pair = Pair::of(&rig, tiers, [axes, UNIVERSAL], TINY);
            for order in [Order::Unordered, Order::On(lane.stream())] {
                let costs = [0, 1, 2, 3, 4, 5, 6, 7].map(|block| {
                    let ids = [[block], [7 - block]];
                    let copy = [CacheCopy::new(pair.src.blocks(&ids[0]), pair.dst.blocks(&ids[1]))];
                    let (mut transfer, mut calls) = (None, 0);
                    // A program that has a stream has its context current.
                    let allocations = entered(|| {
                        let before = sim::calls_of_this_thread();
                        let allocations = heap::allocations_by(|| transfer = submit(&rig, &copy, order).ok());
                        calls = sim::calls_of_this_thread() - before;
                        allocations
                    });
                    transfer.unwrap().wait(PATIENCE).unwrap();
                    fence.wait();
                    (allocations, calls)
                });
                // The C ABI adds one allocation, for its handle.
                assert_eq!(costs[1..], [(1, 4); 7], "{tiers:?} from {axes}, {order:?}");
                pair.check_arrived(order);
                pair.dst.scramble();
            }
        }
    });
}

#[test]
fn a_slow_call_is_found_in_whichever_warm_round_it_comes() {
    in_child(&[], || {
        let Some(_rig) = Rig::shared().simulated() else { return };
        let lane = Lane::new();
        for faulty in 1..=WARM_ROUNDS {
            let mut rounds = 0..;
            let slow = slow_calls_once_warm(|| {
                if rounds.next() == Some(faulty) {
                    lane.synchronize();
                }
            });
            assert_eq!(slow, ["cuStreamSynchronize"], "round {faulty}");
        }
    });
}

#[test]
fn a_round_that_always_creates_an_event_is_found() {
    in_child(&[], || {
        let Some(_rig) = Rig::shared().simulated() else { return };
        let round = || cu!(cuEventCreate(&mut std::ptr::null_mut() => *mut *mut c_void, 2 => u32));
        assert_eq!(slow_calls_once_events_suffice(round), ["cuEventCreate"]);
    });
}

#[test]
fn the_cost_of_a_submit_does_not_grow_with_the_pool() {
    in_child(&[], || {
        let rig = Rig::shared();
        let warm_costs = |blocks| {
            let layout = layout_of(&Shape::dense("block layer / dim", 2, [blocks, 2, 1, 1, 1, 8]));
            let tier = *tiers().last().unwrap();
            let [src, dst] = [0, 1].map(|_| Cache::allocate(&rig, &layout, tier, &Default::default()).unwrap());
            let copy = || run(&rig, Side::blocks(&src, &[3, 1]), Side::blocks(&dst, &[0, 2])).unwrap();
            // The first submit may build the tables of the caches' buffers.
            copy();
            [(); WARM_ROUNDS].map(|()| heap::allocated_by(copy))
        };
        let (small, large) = (warm_costs(4), warm_costs(200_000));
        // Any submit may also start a worker or grow a queue. One bit for each block would be 25,000 bytes.
        let limit = small.iter().min().unwrap() + 2048;
        assert!(
            large.iter().all(|&bytes| bytes <= limit),
            "submits allocated {small:?} bytes for 4 blocks, and {large:?} for 200,000"
        );
    });
}

#[test]
fn the_cost_of_binding_does_not_grow_with_registrations() {
    in_child(&[], || {
        let Some(rig) = Rig::shared().gpu() else { return };
        let (memory, count) = (allocate(&rig, Tier::System, 4 << 20), 4096);
        let layout = layout_of(&Shape::dense("block / dim", 1, [count, 1, 1, 1, 1, 1000]));
        let cost = |piece| {
            let pinned =
                borrow(&rig, &memory, |options| (options.register, options.register_piece_bytes) = (true, piece))
                    .unwrap();
            let buffers: Vec<_> = (0..count).map(|index| (pinned.clone(), 1000 * index)).collect();
            heap::allocated_by(|| drop(Cache::bind(&layout, &buffers).unwrap()))
        };
        let (whole, pieces) = (cost(0), cost(64 << 10));
        assert!(pieces < 2 * whole, "binding allocated {whole} bytes over one registration, and {pieces} over 64");
    });
}

/// The most transfers that the long run has in flight, and its context's threads for each route.
const BATCH: i64 = 16;
const THREADS: i64 = 2;
const STRETCHES: usize = 5;

/// How much of one resource the process holds.
struct Level {
    name: &'static str,
    amount: i64,
    /// How far it may rise above its level in a warm context, however long the run. Pools grow to the most that was
    /// ever in use at once, which depends on timing but is bounded by [`BATCH`] and [`THREADS`].
    allowance: i64,
    /// Whether all of it comes back with the context. `malloc` and a real driver keep some.
    returns: bool,
}

/// The list is not on the heap, which it measures.
fn levels() -> ArrayVec<Level, 7> {
    let real_gpu = has_gpu() && !sim::present();
    let level = |name, amount, allowance, returns| Level { name, amount, allowance, returns };
    let mut levels = ArrayVec::new();
    // A worker's thread, a slot and a scratch buffer each take some hundred bytes.
    levels.push(level("heap bytes", heap::live_bytes() as i64, 8 << 10, true));
    levels.push(level("resident KiB", process_status("RssAnon") as i64, if real_gpu { 4096 } else { 2048 }, false));
    // A real driver opens descriptors of its own as threads sleep in it, and keeps them.
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count() as i64;
    levels.push(level("descriptors", descriptors, if real_gpu { 64 } else { 0 }, !real_gpu));
    if real_gpu {
        let (mut free, mut total) = (0, 0);
        cu!(cuMemGetInfo_v2(&mut free => *mut usize, &mut total => *mut usize));
        // It takes memory for its own use in pages of 2 MiB.
        levels.push(level("device bytes", (total - free) as i64, 2 << 20, false));
    }
    if sim::present() {
        levels.push(level("device bytes", sim::live(c"device_bytes"), 0, true));
        levels.push(level("streams", sim::live(c"streams"), 0, true));
        // A transfer has up to two events before it and one behind. A staged route's worker has one, and one slot.
        levels.push(level("events", sim::live(c"events"), 3 * BATCH + 2 * THREADS, true));
        // A transfer with ids on the GPU has a pinned report.
        levels.push(level("pinned buffers", sim::live(c"registrations"), BATCH + 2 * THREADS, true));
    }
    levels
}

/// Runs `stretch` once to warm up, and then fails if any later one ends above the allowance over that one level.
fn check_flat(mut stretch: impl FnMut()) -> Result<(), String> {
    stretch();
    let warm = levels();
    for number in 1..=STRETCHES {
        stretch();
        for (Level { name, amount, allowance, .. }, now) in warm.iter().zip(levels()) {
            let rise = now.amount - amount;
            if rise > *allowance {
                return Err(format!("{name} rose by {rise} in {number} stretches, but pools explain only {allowance}"));
            }
        }
    }
    Ok(())
}

/// Fails if `work` leaves anything at all behind. The library must have been used before.
fn check_returned(work: impl FnOnce()) -> Result<(), String> {
    let before = levels();
    work();
    for (before, now) in before.iter().zip(levels()) {
        if now.returns && now.amount > before.amount {
            return Err(format!("{} {} outlived their context", now.amount - before.amount, now.name));
        }
    }
    Ok(())
}

/// Makes a context, gives `drive` a function that runs about `count` mixed transfers on it, and frees it.
fn with_mixed_transfers(count: i64, drive: impl FnOnce(&mut dyn FnMut())) {
    let context = context(|options| options.threads = THREADS as u32);
    let mut ways: Vec<_> =
        every_route().map(|(tiers, route)| (Pair::new(&context, tiers, [4, 1, 1, 1, 2, 16]), route)).collect();
    let (lane, fence) = (has_gpu().then(Lane::new), has_gpu().then(|| MonitorFence::new(&context)));
    let pick = Pick { on_device: has_gpu(), ..Pick::blocks(0..4) };
    let (listed, mut rng) = (Listed::new(&context, &pick), fastrand::Rng::with_seed(1));
    let mut batch = || {
        // Transfers that follow different streams get streams and rings of their own if they happen to overlap. So a
        // batch follows one stream or none.
        let stream = lane.as_ref().map(Lane::stream).filter(|_| rng.u32(..3) > 0);
        let orders = stream.map_or([Order::Unordered; 2], |stream| [Order::After(stream), Order::On(stream)]);
        let mut flying = Vec::new();
        for _ in 0..BATCH {
            let (pair, route) = &ways[rng.usize(..ways.len())];
            let (order, kind) = (one_of(&mut rng, &orders), rng.u32(..10));
            let copy = match kind {
                0 => CacheCopy::new(listed.side(&pair.src.cache), pair.sides().1),
                _ => pair.copy().route(*route),
            };
            let held = kind > 7 && !matches!(order, Order::On(_));
            let chosen = options(|options| {
                (options.held, options.priority, options.label) = (held, rng.i32(-1..2), Some("churn"))
            });
            let transfer = context.submit(&[copy], order, &chosen).unwrap();
            match kind {
                1 => drop(transfer.event_fd().unwrap()),
                2 | 8 => transfer.cancel().unwrap(),
                9 if held => transfer.ready(0, stream).unwrap(),
                _ => {}
            }
            flying.extend((kind != 3).then_some(transfer));
        }
        for transfer in flying {
            let end = transfer.wait(PATIENCE);
            assert!(end.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Cancelled), "{end:?}");
        }
        context.drain(PATIENCE).unwrap();
        fence.iter().for_each(MonitorFence::wait);
    };
    drive(&mut || (0..count / BATCH).for_each(|_| batch()));
    ways.iter_mut().for_each(|(pair, route)| pair.check_arrived(*route));
}

#[test]
fn a_hundred_thousand_mixed_transfers_leave_everything_flat() {
    // No other test may use the GPU's memory meanwhile.
    let _rig = Rig::alone();
    in_child(&[], || {
        // The process keeps some things from their first use on.
        with_mixed_transfers(320, |stretch| stretch());
        let long_run = || with_mixed_transfers(scaled(20_000, 1600), |stretch| check_flat(stretch).unwrap());
        check_returned(long_run).unwrap();
    });
}

#[test]
fn leaks_fail_the_long_runs_checks() {
    let _rig = Rig::alone();
    in_child(&[], || {
        let leak_bytes = |count| std::mem::forget(std::hint::black_box(vec![0u8; count]));
        let leak_descriptor = || std::mem::forget(std::fs::File::open("/dev/null").unwrap());
        let finds =
            |verdict: Result<(), String>, words| assert!(verdict.as_ref().unwrap_err().contains(words), "{verdict:?}");
        // No one stretch of these passes the allowance.
        finds(check_flat(|| leak_bytes(2000)), "heap bytes rose");
        let mut list = Vec::new();
        finds(check_flat(|| list.extend([0u8; 2000])), "heap bytes rose");
        for faulty in 1..=STRETCHES {
            let mut stretches = 0..;
            finds(check_flat(|| leak_bytes(if stretches.next() == Some(faulty) { 9000 } else { 0 })), "heap bytes");
        }
        finds(check_flat(|| (0..16).for_each(|_| leak_descriptor())), "descriptors rose");
        finds(check_returned(|| leak_bytes(1)), "1 heap bytes outlived");
        if sim::present() {
            finds(check_flat(|| std::mem::forget(Lane::new())), "streams rose by 1 ");
        }
    });
}
