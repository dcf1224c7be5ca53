//! Asking for a route, counters, logs and labels.

use std::sync::{Arc, Mutex};

use kvferry::{Cache, CacheCopy, Counter, LogLevel, Order, Route, Side, Tier};

use crate::common::oracle::{Pick, Shape};
use crate::common::pool::{Listed, layout_of, run, submit};
use crate::common::rig::{PATIENCE, Rig, context, invalid, tier_pairs, tiers};
use crate::support::{ENGINE, Pair, TINY, UNIVERSAL, every_route, held, mebibytes, options, routes};

#[test]
fn a_copy_takes_the_route_that_was_explained() {
    let rig = Rig::shared();
    for tiers in tier_pairs() {
        // Under these layouts a run is one head's row, or a whole block.
        for (axes, run_bytes) in [([ENGINE, UNIVERSAL], 64), ([UNIVERSAL; 2], 4096)] {
            let pair = Pair::of(&rig, tiers, axes, TINY);
            let choice = rig.explain(&pair.copy(), Order::Unordered).unwrap();
            assert!(routes(tiers).contains(&choice.route) && !choice.reason.is_empty(), "{choice:?}");
            assert_eq!(choice.run_bytes, run_bytes);
            pair.dst.check("an explanation");
            let before = rig.counter(Counter::Transfers, Some(choice.route));
            submit(&rig, &[pair.copy()], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
            assert_eq!(rig.counter(Counter::Transfers, Some(choice.route)), before + 1);
        }
    }
}

#[test]
fn the_route_follows_run_length_and_size() {
    let Some(rig) = Rig::shared().gpu() else { return };
    let route = |tiers: [Tier; 2], axes: [&str; 2], blocks: i64| {
        let [src, dst] = [0, 1].map(|side| {
            let layout = layout_of(&Shape::dense(axes[side], 2, mebibytes(64)));
            Cache::allocate(&rig, &layout, tiers[side], &Default::default()).unwrap()
        });
        let (from, to) = (Vec::from_iter(0..blocks), Vec::from_iter((0..blocks).rev()));
        rig.explain(&CacheCopy::new(Side::blocks(&src, &from), Side::blocks(&dst, &to)), Order::Unordered)
            .unwrap()
            .route
    };
    let down = [Tier::Device, Tier::Pinned];
    assert_eq!(route(down, [UNIVERSAL; 2], 64), Route::Plain);
    assert_eq!(route(down, [ENGINE, UNIVERSAL], 1), Route::Kernel);
    assert_ne!(route(down, [ENGINE, UNIVERSAL], 64), Route::Plain);
    assert_eq!(route([Tier::Device; 2], [ENGINE, UNIVERSAL], 64), Route::Kernel);
    assert_eq!(route([Tier::Device; 2], [UNIVERSAL; 2], 1), Route::Plain);
}

#[test]
fn counters_add_up_by_route() {
    let rig = Rig::shared();
    let read = |route| {
        [Counter::Bytes, Counter::Transfers, Counter::Failures, Counter::Nanoseconds]
            .map(|counter| rig.counter(counter, route))
    };
    assert_eq!((read(None), rig.counter(Counter::StagingPeakBytes, None)), ([0; 4], 0));
    for (tiers, route) in every_route() {
        let pair = Pair::new(&rig, tiers, TINY);
        let (copy, before, start) =
            ([pair.copy().route(route)], [read(Some(route)), read(None)], std::time::Instant::now());
        submit(&rig, &copy, Order::Unordered).unwrap().wait(PATIENCE).unwrap();
        rig.submit(&copy, Order::Unordered, &held()).unwrap().cancel().unwrap();
        invalid(submit(&rig, &[pair.copy(), pair.copy()], Order::Unordered), &["race"]);
        for (before, after) in before.into_iter().zip([read(Some(route)), read(None)]) {
            let [bytes, transfers, failures, nanoseconds] = [0, 1, 2, 3].map(|index| after[index] - before[index]);
            assert_eq!((bytes, transfers, failures), (8 * 4096, 2, 1), "{route}");
            assert!((1..start.elapsed().as_nanos()).contains(&nanoseconds.into()), "{route}");
        }
    }
    assert_eq!(rig.counter(Counter::StagingPeakBytes, None) > 0, rig.device().is_some());
}

#[test]
fn a_transfer_whose_ids_are_all_bad_counts_as_a_failure() {
    let Some(rig) = Rig::shared().gpu() else { return };
    for (failures, host) in [(1, Tier::Pinned), (2, Tier::System)] {
        let (pair, pick) = (Pair::new(&rig, [Tier::Device, host], TINY), Pick { on_device: true, ..Pick::blocks([8]) });
        let bad = Listed::new(&rig, &pick);
        invalid(run(&rig, bad.side(&pair.src.cache), pair.dst.blocks(&[0])), &["1 of 1 positions"]);
        assert_eq!((rig.counter(Counter::Failures, None), rig.counter(Counter::Bytes, None)), (failures, 0), "{host}");
    }
}

#[test]
fn logs_keep_to_their_level_and_labels_stay_text() {
    const LABEL: &str = "request 7\n\u{1b}[2J\0%s";
    let _rig = Rig::shared();
    for level in [LogLevel::Warning, LogLevel::Debug] {
        let lines = Arc::new(Mutex::new(Vec::new()));
        let sink = lines.clone();
        let context = context(|options| {
            options.log_level = level;
            options.logger = Some(Arc::new(move |level, line| sink.lock().unwrap().push((level, line.to_owned()))));
        });
        let labelled = options(|options| options.label = Some(LABEL));
        let pair = Pair::new(&context, [*tiers().last().unwrap(); 2], TINY);
        context.submit(&[pair.copy()], Order::Unordered, &labelled).unwrap().wait(PATIENCE).unwrap();
        assert_eq!(lines.lock().unwrap().is_empty(), level == LogLevel::Warning);
        let refusal = context.submit(&[pair.copy(), pair.copy()], Order::Unordered, &labelled).unwrap_err();
        if context.device().is_some() {
            let pick = Pick { on_device: true, ..Pick::blocks([8]) };
            let bad = Listed::new(&context, &pick);
            let copy = CacheCopy::new(bad.side(&pair.src.cache), pair.dst.blocks(&[0]));
            let failure = context.submit(&[copy], Order::Unordered, &labelled).unwrap().wait(PATIENCE).unwrap_err();
            assert!(lines.lock().unwrap().contains(&(LogLevel::Error, failure.to_string())));
        }
        for line in lines.lock().unwrap().iter().map(|(_, line)| line.as_str()).chain([refusal.message()]) {
            assert!(line.contains("request 7") && !line.contains(char::is_control), "{line:?}");
        }
    }
}

#[test]
fn a_logger_that_panics_harms_no_transfer() {
    let _rig = Rig::shared();
    let context = context(|options| {
        options.log_level = LogLevel::Debug;
        options.logger = Some(Arc::new(|_, _| std::panic::resume_unwind(Box::new(()))));
    });
    let mut pair = Pair::new(&context, [Tier::System; 2], mebibytes(4));
    submit(&context, &[pair.copy()], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
    pair.check_arrived("with a panicking logger");
}
