//! Snapshots of the counters. The Python tests give their text to Prometheus's own parser.

use std::os::unix::fs::FileExt;
use std::time::Duration;

use kvferry::blockfile::BlockFile;
use kvferry::{CacheCopy, Context, Counter, ErrorKind, Order, Route, Side, Tier, prometheus_text};

use crate::common::pool::{run, submit};
use crate::common::rig::{PATIENCE, Rig, host_context, invalid, refused};
use crate::support::{Pair, TINY, every_route, held};

fn read<const N: usize>(context: &Context, route: Route, direction: &str, names: [&str; N]) -> [u64; N] {
    let snapshot = context.snapshot("").unwrap();
    let here =
        || snapshot.samples().iter().filter(|each| (each.route, each.direction) == (Some(route), Some(direction)));
    names.map(|name| here().filter(|each| each.name == name).map(|each| each.value).sum())
}

#[test]
fn bytes_are_in_flight_and_then_arrived_under_their_route_and_direction() {
    let rig = Rig::shared();
    for (tiers, route) in every_route() {
        let [from, to] = tiers.map(|tier| if tier == Tier::Device { "device" } else { "host" });
        let direction = format!("{from}_to_{to}");
        let figures = || read(&rig, route, &direction, ["bytes_in_flight", "arrived_bytes", "transfers_arrived"]);
        let (pair, [_, bytes, transfers]) = (Pair::new(&rig, tiers, TINY), figures());
        let transfer = rig.submit(&[pair.copy().route(route)], Order::Unordered, &held()).unwrap();
        assert_eq!(figures(), [8 * 4096, bytes, transfers], "{route} {direction}");
        transfer.ready(0, None).unwrap();
        transfer.wait(PATIENCE).unwrap();
        assert_eq!(figures(), [0, bytes + 8 * 4096, transfers + 1], "{route} {direction}");
    }
}

#[test]
fn misses_cancels_and_failures_are_apart_and_the_counters_agree() {
    let (context, folder) = (host_context(), tempfile::tempdir().unwrap());
    let (pair, path) = (Pair::new(&context, [Tier::System; 2], TINY), folder.path().join("cache.kvf"));
    let file = BlockFile::create(&path, pair.src.cache.layout(), &Default::default()).unwrap();
    let restore = |ids: &'static [i64]| CacheCopy::new(Side::blocks(&file, ids), pair.dst.blocks(ids));
    let result_of = |ids| submit(&context, &[restore(ids)], Order::Unordered).unwrap().wait(PATIENCE);
    run(&context, pair.src.blocks(&[0, 7]), Side::blocks(&file, &[0, 7])).unwrap();
    file.start_flush(&context, Order::Unordered, &Default::default()).unwrap().wait(PATIENCE).unwrap();
    result_of(&[0]).unwrap();
    refused(result_of(&[0, 1, 2]), ErrorKind::NotFound, &[]);
    drop(context.submit(&[restore(&[0])], Order::Unordered, &held()).unwrap());
    let damaged = std::fs::OpenOptions::new().write(true).open(&path).unwrap();
    damaged.write_all_at(&[0x5a; 4096], damaged.metadata().unwrap().len() - 4096).unwrap();
    refused(result_of(&[7]), ErrorKind::Corrupt, &[]);
    context.drain(PATIENCE).unwrap();

    let ends = ["transfers_arrived", "transfers_missed", "transfers_cancelled", "transfers_failed"];
    assert_eq!(read(&context, Route::File, "read", ends), [1; 4]);
    assert_eq!(read(&context, Route::File, "read", ["misses", "arrived_bytes", "bytes_in_flight"]), [2, 2 * 4096, 0]);
    assert_eq!(read(&context, Route::File, "write", ["transfers_arrived", "arrived_bytes"]), [1, 2 * 4096]);
    assert_eq!(read(&context, Route::File, "flush", ["transfers_arrived", "arrived_bytes"]), [1, 0]);
    assert_eq!([Counter::Bytes, Counter::Failures].map(|counter| context.counter(counter, None)), [3 * 4096, 3]);

    let snapshot = context.snapshot("").unwrap();
    for counter in (1..256).filter_map(|value| Counter::try_from(value).ok()) {
        let name = format!("{counter:?}").to_lowercase();
        let found = snapshot.samples().iter().filter(|each| each.name.replace('_', "") == name);
        assert_eq!(found.map(|each| each.value).reduce(|a, b| a + b), Some(context.counter(counter, None)), "{name}");
    }
}

#[test]
fn a_histogram_counts_each_transfer_under_every_bound_above_its_time() {
    let context = host_context();
    let pair = Pair::new(&context, [Tier::System; 2], TINY);
    let infos = [0, 1, 5].map(|milliseconds| {
        let transfer = context.submit(&[pair.copy()], Order::Unordered, &held()).unwrap();
        std::thread::sleep(Duration::from_millis(milliseconds));
        transfer.ready(0, None).unwrap();
        transfer.wait(PATIENCE).and_then(|()| transfer.info()).unwrap()
    });
    let snapshot = context.snapshot("").unwrap();
    for (phase, times) in [("queued", infos.map(|info| info.queued)), ("running", infos.map(|info| info.running))] {
        let samples: Vec<_> = snapshot.samples().iter().filter(|each| each.name.starts_with(phase)).collect();
        let [buckets @ .., last, sum] = &samples[..] else { panic!("{samples:?}") };
        for bucket in buckets {
            assert_eq!(bucket.value, times.iter().filter(|&&time| Some(time) <= bucket.bound).count() as u64);
        }
        assert_eq!((buckets.len(), last.bound, last.value), (14, Some(Duration::MAX), 3));
        assert_eq!(Duration::from_nanos(sum.value), times.iter().sum());
    }
}

#[test]
fn a_name_stays_text_and_must_tell_snapshots_apart() {
    let context = host_context();
    let odd = context.snapshot("a\"} 1\nb\\n é").unwrap();
    let text = prometheus_text(&[&odd, &context.snapshot("").unwrap()]).unwrap();
    let lines: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
    let peak = "kvferry_staging_peak_bytes";
    assert_eq!(lines, [format!(r#"{peak}{{context="a\"}} 1\nb\\n é"}} 0"#), format!(r#"{peak}{{context=""}} 0"#)]);
    invalid(prometheus_text(&[&odd, &odd]), &["snapshots[1]", "name them apart"]);
    invalid(context.snapshot(&"n".repeat(257)), &["257 bytes", "256"]);
    invalid(context.snapshot("a\0b"), &["NUL"]);
}
