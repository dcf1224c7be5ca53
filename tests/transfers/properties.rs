//! Random layouts, ids and ranges, on every pair of tiers, by every route that serves it and under every order.

use fastrand::Rng;
use kvferry::{CacheCopy, Context, Order, Route, Tier};

use crate::common::cases::{Case, Size, for_seeds, one_in, one_of};
use crate::common::driver::{Lane, has_gpu};
use crate::common::oracle::DIM;
use crate::common::pool::{Listed, Pool, statuses_of, submit, write};
use crate::common::rig::{MIB, PATIENCE, Rig, context, is_brief, scaled, tier_pairs};
use crate::support::routes;

/// Runs a case by the planner's route and then by each other, into a destination that is poisoned every time.
fn check_case(context: &Context, rng: &mut Rng, case: &Case, tiers: [Tier; 2], most_routes: usize) {
    let [src, mut dst] = [0, 1].map(|side| Pool::scattered(context, tiers[side], case.shapes[side].clone(), rng));
    let poison = dst.mirror.clone();
    let failed: Vec<_> = case.copies.iter().map(|picks| dst.expect(&src, picks)).collect();
    let lists: Vec<_> =
        case.copies.iter().map(|picks| picks.each_ref().map(|pick| Listed::new(context, pick))).collect();
    let mut demands = routes(tiers).to_vec();
    let ids_on_device = case.copies.iter().flatten().any(|pick| pick.on_device);
    demands.retain(|route| !ids_on_device || !matches!(route, Route::Plain | Route::Ring));
    // The plain route makes a driver call for each run, which takes too long where there may be very many.
    let short = case.shapes.iter().any(|shape| shape.row().get(1).is_some_and(|&next| next != shape.element));
    let rows: u64 = (0..DIM + usize::from(short)).map(|axis| case.shapes[0].extent(axis)).product();
    demands.retain(|&route| route != Route::Plain || rows < scaled(40_000, 5000));
    rng.shuffle(&mut demands);
    demands.truncate(if demands.len() == 1 { usize::from(one_in(rng, 4)) } else { most_routes });
    let lane = has_gpu().then(Lane::new);
    for route in [None].into_iter().chain(demands.into_iter().map(Some)) {
        let stream = lane.as_ref().map(Lane::stream);
        let order =
            stream.map_or(Order::Unordered, |on| one_of(rng, &[Order::Unordered, Order::After(on), Order::On(on)]));
        let what = format!("{tiers:?} by {route:?}, {order:?}, {case}");
        let copies = lists.iter().map(|[from, to]| {
            let copy = CacheCopy::new(from.side(&src.cache), to.side(&dst.cache)).stage(rng.u32(..2));
            route.into_iter().fold(copy, CacheCopy::route)
        });
        let transfer =
            submit(context, &copies.collect::<Vec<_>>(), order).unwrap_or_else(|error| panic!("{error}: {what}"));
        if let (Order::On(_), Some(lane)) = (order, &lane) {
            lane.synchronize();
            dst.check(&what);
        }
        let end = transfer.wait(PATIENCE);
        assert_eq!(end.is_err(), failed.iter().flatten().any(|&failed| failed), "{end:?}: {what}");
        for (copy, failed) in failed.iter().enumerate() {
            assert_eq!(transfer.statuses(copy).unwrap(), statuses_of(failed), "copy {copy}: {what}");
        }
        dst.check(&what);
        write(&dst.memory, 0, &poison);
    }
    src.check("the source");
}

fn check_family(context: &Context, family: u64, count: u64, size: Size, ids_on_device: bool) {
    let count = if is_brief() { count.div_ceil(8) } else { count };
    for (index, tiers) in tier_pairs().enumerate() {
        for_seeds(family * 10 + index as u64, count, |rng| {
            let mut case = Case::random(rng, size);
            if ids_on_device {
                case.put_ids_on_device(rng);
            }
            check_case(context, rng, &case, tiers, if size == Size::Small { 4 } else { 2 });
        });
    }
}

#[test]
fn small_copies_match_the_oracle() {
    check_family(&Rig::shared(), 1, if has_gpu() { scaled(100, 40) } else { 1000 }, Size::Small, false);
}

#[test]
fn ids_on_the_gpu_skip_padding_and_report_bad_ones() {
    let Some(rig) = Rig::shared().gpu() else { return };
    check_family(&rig, 2, scaled(40, 15), Size::Small, true);
    check_family(&rig, 3, scaled(3, 1), Size::ManyIds, true);
}

#[test]
fn thousands_of_ids_match_the_oracle() {
    check_family(&Rig::shared(), 4, if has_gpu() { 4 } else { 40 }, Size::ManyIds, false);
}

#[test]
fn a_tight_context_gives_the_same_bytes() {
    let _rig = Rig::shared();
    let tight = context(|options| (options.threads, options.staging_bytes, options.max_thread_blocks) = (3, MIB, 1));
    check_family(&tight, 5, 8, Size::Small, false);
    check_family(&tight, 6, if has_gpu() { 1 } else { 8 }, Size::Bytes(scaled(3, 1) * MIB), false);
}

/// Several tiles of the ring and of staging, and over the size from which a transfer goes piece by piece.
fn check_large(family: u64, tiers: [Tier; 2], ids_on_device: bool) {
    let Some(rig) = (if tiers == [Tier::System; 2] { Some(Rig::shared()) } else { Rig::shared().gpu() }) else {
        return;
    };
    for_seeds(family, scaled(3, 1), |rng| {
        let mut case = Case::random(rng, Size::Bytes(scaled(36, 9) * MIB));
        if ids_on_device {
            case.put_ids_on_device(rng);
        }
        check_case(&rig, rng, &case, tiers, scaled(4, 1));
    });
}

#[test]
fn large_offloads_match_the_oracle() {
    check_large(100, [Tier::Device, Tier::Pinned], false);
    check_large(101, [Tier::Device, Tier::System], false);
}

#[test]
fn large_onboards_match_the_oracle() {
    check_large(102, [Tier::Pinned, Tier::Device], false);
    check_large(103, [Tier::System, Tier::Device], false);
}

#[test]
fn large_copies_with_ids_on_the_gpu_match_the_oracle() {
    check_large(104, [Tier::Device, Tier::Pinned], true);
}

#[test]
fn large_copies_inside_the_gpu_match_the_oracle() {
    check_large(105, [Tier::Device; 2], false);
}

#[test]
fn large_host_copies_match_the_oracle() {
    check_large(106, [Tier::System; 2], false);
}
