//! The driver waits for every stream when it frees or unpins, so beside a stalled stream that lasts until its gate is
//! opened. Nothing else may be held up meanwhile.
//!
//! These need the simulated driver, since a real one may also hold up other threads' calls while it waits.

use std::time::Duration;

use kvferry::{Cache, CacheCopy, Context, Order, Route, Side, Tier, Transfer};

use crate::common::driver::Lane;
use crate::common::pool::submit;
use crate::common::rig::{PATIENCE, Rig, eventually};
use crate::support::{Pair, Releases, TINY, held, lend};

/// A cache in one buffer, which needs no table, for the pair's source to be copied to.
fn target(context: &Context, pair: &Pair, tier: Tier) -> Cache {
    Cache::allocate(context, pair.dst.cache.layout(), tier, &Default::default()).unwrap()
}

#[test]
fn no_call_on_a_transfer_waits_for_its_caches_to_be_freed() {
    let Some(rig) = Rig::alone().simulated() else { return };
    let endings: [fn(Transfer); 3] = [
        |transfer| {
            transfer.ready(0, None).unwrap();
            transfer.wait_stage(0, PATIENCE).unwrap();
            _ = transfer.wait(Some(Duration::from_millis(20)));
        },
        |transfer| transfer.cancel().unwrap(),
        drop,
    ];
    for (tier, route) in [(Tier::Device, Route::Kernel), (Tier::Pinned, Route::Kernel), (Tier::Pinned, Route::Cpu)] {
        let (pair, lane) = (Pair::warm(&rig, [Tier::Pinned, tier], TINY, route), Lane::new());
        for end in endings {
            let doomed = target(&rig, &pair, tier);
            let last_use = CacheCopy::new(pair.sides().0, Side::blocks(&doomed, &pair.ids[0])).route(route);
            let transfer = rig.submit(&[last_use], Order::Unordered, &held()).unwrap();
            drop(doomed);
            let gate = lane.gate();
            end(transfer);
            gate.open();
            rig.drain(PATIENCE).unwrap();
        }
    }
}

#[test]
fn freeing_what_a_graph_held_delays_no_other_transfer() {
    let Some(rig) = Rig::alone().simulated() else { return };
    let mut pair = Pair::warm(&rig, [Tier::Device; 2], TINY, Route::Kernel);
    let (lane, releases) = (Lane::new(), Releases::default());
    let (src, dst) = (lend(&rig, &pair.src, releases.callback()), target(&rig, &pair, Tier::Device));
    let copy = CacheCopy::new(Side::blocks(&src, &pair.ids[0]), Side::blocks(&dst, &pair.ids[1]));
    let graph = lane.capture(|| drop(submit(&rig, &[copy], Order::On(lane.stream())).unwrap()));
    drop((src, dst));

    let gate = lane.gate();
    drop(graph);
    eventually("the graph's caches are being freed", || releases.count() == 1);
    // With only a descriptor to tell of it, nobody but the context's own thread polls this one.
    let end = submit(&rig, &[pair.copy()], Order::Unordered).unwrap().event_fd().unwrap();
    eventually("the other transfer has ended", || rustix::io::read(&end, &mut [0; 8]).is_ok());
    gate.open();
    pair.check_arrived("beside the free");
}
