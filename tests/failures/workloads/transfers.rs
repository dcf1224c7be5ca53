//! Copies, casts, fills and scans between memories.

use kvferry::{Cache, CacheCopy, Dtype, Layout, Order, Pattern, Result, Route, Side, Tier};

use super::{EXTENTS, End, List, TIERS, check_left_alone, judge, slowly};
use crate::common::driver::Lane;
use crate::common::oracle::Pick;
use crate::common::pool::{Listed, Pool, allocate, read, submit, write};
use crate::common::rig::PATIENCE;
use crate::support::{ENGINE, Pair, UNIVERSAL, held, routes};
use crate::sweep::Trial;

const DOWN: [Tier; 2] = [Tier::Device, Tier::Pinned];
const UP: [Tier; 2] = [Tier::Pinned, Tier::Device];
/// Two blocks of 512 KiB, which make several pieces on a host route.
const IN_PIECES: [u64; 6] = [2, 8, 2, 16, 8, 128];

type Ordering = fn(&Lane) -> Order;

pub fn add(list: &mut List) {
    let orders: [(&str, Ordering); 3] = [
        ("unordered", |_| Order::Unordered),
        ("after a stream", |lane| Order::After(lane.stream())),
        ("on a stream", |lane| Order::On(lane.stream())),
    ];
    for pair in TIERS.iter().flat_map(|&src| TIERS.iter().map(move |&dst| [src, dst])) {
        for (&route, (name, order)) in routes(pair).iter().flat_map(|route| orders.map(|order| (route, order))) {
            let name = format!("{} to {} by {route}, {name}", pair[0], pair[1]);
            list.add(name, move |trial| copy(trial, pair, EXTENTS, route, order(&Lane::new())));
        }
    }
    list.add("pieces by cpu", |trial| copy(trial, [Tier::System; 2], IN_PIECES, Route::Cpu, Order::Unordered));
    for pair in [[Tier::System, Tier::Device], [Tier::Device, Tier::System]] {
        let name = format!("pieces from {} memory by staged", pair[0]);
        list.add(name, move |trial| copy(trial, pair, IN_PIECES, Route::Staged, Order::Unordered));
        list.add(format!("stages from {} memory", pair[0]), move |trial| stages(trial, pair, Route::Staged));
    }
    list.add("stages by ring", |trial| stages(trial, UP, Route::Ring));
    list.add("stages by kernel", |trial| stages(trial, DOWN, Route::Kernel));
    for (pair, route) in [(DOWN, Route::Plain), (UP, Route::Kernel)] {
        list.add(format!("a graph by {route}"), move |trial| graph(trial, pair, route));
    }
    for host in [Tier::System, Tier::Pinned] {
        list.add(format!("ids on the GPU, to {host} memory"), move |trial| device_ids(trial, host));
    }
    list.add("an eventfd", event_fd);
    for tier in TIERS {
        list.add(format!("a cast to {tier} memory"), move |trial| cast(trial, tier));
        list.add(format!("a fill of {tier} memory"), move |trial| fill(trial, tier));
        list.add(format!("a checksum of {tier} memory"), move |trial| checksum(trial, tier));
        list.add(format!("a verify of wrong {tier} memory"), move |trial| verify(trial, tier));
    }
}

fn copy(trial: &Trial<'_>, tiers: [Tier; 2], extents: [u64; 6], route: Route, order: Order) -> Result<()> {
    let mut pair = Pair::new(&trial.bench, tiers, extents);
    let copies = [pair.copy().route(route)];
    let end = slowly(|| trial.risk(|context| Ok(End::of(&submit(context, &copies, order)?, 1))));
    judge(&mut pair, end)
}

/// A block a stage, each let go after one stream and awaited by another.
fn stages(trial: &Trial<'_>, tiers: [Tier; 2], route: Route) -> Result<()> {
    let (mut pair, [producer, consumer]) = (Pair::new(&trial.bench, tiers, EXTENTS), [Lane::new(), Lane::new()]);
    let copies = [0, 1].map(|at| {
        let (src, dst) = (pair.src.blocks(&pair.ids[0][at..=at]), pair.dst.blocks(&pair.ids[1][at..=at]));
        CacheCopy::new(src, dst).route(route).stage(at as u32)
    });
    let mut steps = Ok(());
    let end = slowly(|| {
        trial.risk(|context| {
            let transfer = context.submit(&copies, Order::Unordered, &held())?;
            steps = (0..2).try_for_each(|stage| {
                transfer.ready(stage, Some(producer.stream()))?;
                transfer.wait_stage_stream(stage, consumer.stream(), PATIENCE)
            });
            if steps.is_err() {
                transfer.cancel()?;
            }
            Ok(End::of(&transfer, 2))
        })
    });
    let end = judge(&mut pair, end);
    steps.and(end)
}

fn graph(trial: &Trial<'_>, tiers: [Tier; 2], route: Route) -> Result<()> {
    let (mut pair, lane, mut captured) = (Pair::new(&trial.bench, tiers, EXTENTS), Lane::new(), Ok(()));
    let graph = lane.capture(|| {
        captured =
            trial.risk(|context| submit(context, &[pair.copy().route(route)], Order::On(lane.stream())).map(drop));
    });
    pair.dst.check("a capture writes nothing");
    // After an error the graph may hold a part of the copy, whose memory must still be there.
    graph.replay(&lane);
    captured.map(|()| pair.check_arrived("a replay"))
}

fn device_ids(trial: &Trial<'_>, host: Tier) -> Result<()> {
    let (mut pair, lane) = (Pair::new(&trial.bench, [Tier::Device, host], EXTENTS), Lane::new());
    let picks = pair.ids.clone().map(|ids| Pick { on_device: true, ..Pick::blocks(ids) });
    let [src, dst] = picks.each_ref().map(|pick| Listed::new(&trial.bench, pick));
    let copies = [CacheCopy::new(src.side(&pair.src.cache), dst.side(&pair.dst.cache))];
    let end = slowly(|| trial.risk(|context| Ok(End::of(&submit(context, &copies, Order::After(lane.stream()))?, 1))));
    judge(&mut pair, end)
}

fn event_fd(trial: &Trial<'_>) -> Result<()> {
    let (mut pair, mut signal) = (Pair::new(&trial.bench, [Tier::Device; 2], EXTENTS), None);
    let end = trial.risk(|context| {
        let transfer = context.submit(&[pair.copy()], Order::Unordered, &held())?;
        signal = Some(transfer.event_fd());
        if let Err(error) = transfer.ready(0, None) {
            signal = Some(Err(error));
            transfer.cancel()?;
        }
        // Only the library's own threads can end it.
        context.drain(PATIENCE)?;
        Ok(End::of(&transfer, 1))
    });
    let end = judge(&mut pair, end);
    if let Some(signal) = signal.transpose()? {
        assert_eq!(rustix::io::read(signal, &mut [0; 8]), Ok(8));
    }
    end
}

/// From BF16 to F32, which adds two zero bytes to each element.
fn cast(trial: &Trial<'_>, tier: Tier) -> Result<()> {
    let (narrow, source): (Vec<u8>, _) = ((0..=255).flat_map(|low| [low, 0x3f]).collect(), Tier::Device);
    let [(src, from), (dst, to)] =
        [(source, Dtype::BF16, 512), (tier, Dtype::F32, 1024)].map(|(tier, dtype, bytes)| {
            let geometry = kvferry::Geometry { blocks: 2, layers: 2, kv: 2, tokens: 2, heads: 2, dim: 8 };
            let buffer = allocate(&trial.bench, tier, bytes);
            (Cache::bind(&Layout::parse(UNIVERSAL, dtype, geometry).unwrap(), &[(buffer.clone(), 0)]).unwrap(), buffer)
        });
    write(&from, 0, &narrow);
    let copies = [CacheCopy::new(Side::blocks(&src, &[0, 1]), Side::blocks(&dst, &[0, 1])).cast(&[])];
    slowly(|| trial.risk(|context| submit(context, &copies, Order::Unordered)?.wait(PATIENCE)))?;
    assert_eq!(read(&to, 0, 1024), Vec::from_iter((0..=255).flat_map(|low| [0, 0, low, 0x3f])));
    Ok(())
}

fn fill(trial: &Trial<'_>, tier: Tier) -> Result<()> {
    let mut pool = Pool::dense(&trial.bench, tier, ENGINE, EXTENTS);
    let (side, pattern) = (pool.blocks(&[1, 0]), Pattern::Random(3));
    let fill = |context: &kvferry::Context| context.fill(&side, pattern, Order::Unordered, &Default::default());
    let end = slowly(|| trial.risk(|context| fill(context)?.wait(PATIENCE)));
    if end.is_ok() {
        trial.bench.verify(&side, pattern, Order::Unordered).unwrap();
    }
    check_left_alone(&mut pool);
    end
}

fn checksum(trial: &Trial<'_>, tier: Tier) -> Result<()> {
    let pool = Pool::dense(&trial.bench, tier, ENGINE, EXTENTS);
    let sums = |context: &kvferry::Context| context.checksum(&pool.blocks(&[1, 0]), Order::Unordered);
    slowly(|| trial.risk(sums)).map(|found| assert_eq!(found, sums(&trial.bench).unwrap()))
}

/// No failure may let wrong bytes pass.
fn verify(trial: &Trial<'_>, tier: Tier) -> Result<()> {
    let pool = Pool::dense(&trial.bench, tier, ENGINE, EXTENTS);
    let verdict =
        slowly(|| trial.risk(|context| context.verify(&pool.blocks(&[1]), Pattern::Random(3), Order::Unordered)));
    match verdict.expect_err("noise is not the pattern") {
        error if error.message().contains("differs from the pattern") => Ok(()),
        error => Err(error),
    }
}
