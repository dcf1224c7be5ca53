//! Copies to and from packed pools.

use kvferry::{AllocateOptions, Cache, CacheCopy, Codec, Geometry, Layout, Order, Result, Route, Side, Tier};

use super::{End, List, judge, slowly};
use crate::common::pool::{run, submit};
use crate::common::rig::host_context;
use crate::support::{Pair, UNIVERSAL};
use crate::sweep::Trial;

/// Two blocks of two packets. They hold noise, so all overflow.
const EXTENTS: [u64; 6] = [2, 1, 2, 16, 1, 128];
/// A pool has twice the blocks, and this is room for the noise in half of them.
const BUDGET: u64 = 8 * 2820 + 4 * 14 * 96;

pub fn add(list: &mut List) {
    let ways = [(Tier::Pinned, Route::Kernel), (Tier::Pinned, Route::Ring), (Tier::System, Route::Staged)];
    for (tier, route) in ways {
        list.add(format!("packing into {tier} memory by {route}"), move |trial| save(trial, tier, route, 0));
        list.add(format!("unpacking from {tier} memory by {route}"), move |trial| load(trial, tier, route));
    }
    for tier in [Tier::Pinned, Tier::System] {
        list.add(format!("packing within a budget of {tier} memory"), move |trial| {
            save(trial, tier, Route::Staged, BUDGET)
        });
    }
}

fn pool_like(trial: &Trial<'_>, like: &Cache, tier: Tier, budget_bytes: u64) -> Cache {
    let mut options = AllocateOptions::default();
    (options.codec, options.budget_bytes) = (Codec::Lossless, budget_bytes);
    let geometry = Geometry { blocks: 4, ..like.layout().geometry() };
    let layout = Layout::parse("universal", like.layout().dtype(), geometry).unwrap();
    Cache::allocate(&trial.bench, &layout, tier, &options).unwrap()
}

fn save(trial: &Trial<'_>, tier: Tier, route: Route, budget: u64) -> Result<()> {
    let mut pair = Pair::new(&trial.bench, [Tier::Device, Tier::System], EXTENTS);
    let pool = pool_like(trial, &pair.dst.cache, tier, budget);
    let copies = [CacheCopy::new(pair.sides().0, Side::blocks(&pool, &pair.ids[1])).route(route)];
    let end = slowly(|| trial.risk(|context| Ok(End::of(&submit(context, &copies, Order::Unordered)?, 1))));
    if end.is_ok() {
        run(&host_context(), Side::blocks(&pool, &pair.ids[1]), pair.sides().1).unwrap();
    }
    judge(&mut pair, end)
}

fn load(trial: &Trial<'_>, tier: Tier, route: Route) -> Result<()> {
    let mut pair = Pair::of(&trial.bench, [Tier::System, Tier::Device], [UNIVERSAL; 2], EXTENTS);
    let pool = pool_like(trial, &pair.src.cache, tier, 0);
    run(&trial.bench, pair.sides().0, Side::blocks(&pool, &pair.ids[0])).unwrap();
    let copies = [CacheCopy::new(Side::blocks(&pool, &pair.ids[0]), pair.sides().1).route(route)];
    let end = slowly(|| trial.risk(|context| Ok(End::of(&submit(context, &copies, Order::Unordered)?, 1))));
    judge(&mut pair, end)
}
