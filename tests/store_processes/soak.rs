//! Four processes put, hold, get and remove while both tiers evict, and check every byte.
//!
//! `KVFERRY_SOAK_SECONDS` sets the length. `KVFERRY_SEED` repeats each one's choices, though not their timing.

use std::io::Write;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::calls::{Call, Levels, Setup, Tally};
use crate::common::rig::{MIB, eventually};
use crate::peer::{Peer, Site, segments, with_peers};

const DEFAULT_SECONDS: u64 = 3;
/// The run stops this often to measure what the processes hold.
const STRETCHES: u32 = 6;
/// On a busy machine, workers are started sooner than the last ones get back to sleep, up to their queues' limits.
const MOST_THREADS: u64 = 128;

fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} is {value:?}, but it must be a whole number")))
}

/// Writes past the harness, which hides what a passing test prints.
fn report(line: impl std::fmt::Display) {
    _ = std::io::stderr().write_all(format!("store soak: {line}\n").as_bytes());
}

/// Lets all churn for a while, and gives what each holds afterwards.
fn stretch(site: &Site, peers: &mut [Peer], length: Duration, seeds: &mut Rng, total: &mut Tally) -> Vec<Levels> {
    peers.iter_mut().for_each(|peer| peer.send(&Call::Churn { seed: seeds.u64(..) }));
    let start = Instant::now();
    while start.elapsed() < length {
        site.checked_disk_bytes();
        std::thread::sleep(Duration::from_millis(50));
    }
    peers.iter_mut().for_each(|peer| peer.send(&Call::Flush));
    for peer in peers.iter_mut() {
        let tally: Tally = peer.answer().unwrap();
        total.calls += tally.calls;
        total.checked_bytes += tally.checked_bytes;
        total.stalls += tally.stalls;
        peer.answer::<()>().unwrap();
    }
    peers.iter_mut().map(|peer| peer.ask(&Call::Levels)).collect()
}

/// Pools grow to the most that was ever in use, which has a bound. A leak passes any bound in a long run.
fn check_flat(first: &Levels, now: &Levels) {
    let is_flat = now.heap_kib <= first.heap_kib + 512
        && now.resident_kib <= first.resident_kib + (64 << 10)
        && now.threads <= MOST_THREADS
        && now.descriptors <= 48
        && now.mappings <= first.mappings + 128
        && now.segment == first.segment;
    assert!(is_flat, "from {first:?}, a process grew to {now:?}");
}

#[test]
fn four_processes_that_evict_from_both_tiers_stay_flat() {
    with_peers(|| {
        let length = Duration::from_secs(setting("KVFERRY_SOAK_SECONDS").unwrap_or(DEFAULT_SECONDS));
        let seed = setting("KVFERRY_SEED").unwrap_or_else(|| fastrand::u64(..));
        report(format_args!("KVFERRY_SEED={seed}"));
        let (site, mut seeds, mut total) = (Site::new(6 * MIB, 12 * MIB), Rng::with_seed(seed), Tally::default());
        let mut peers =
            [true, true, true, false].map(|packs| Peer::start().opening(&Setup { packs, ..site.setup.clone() }));
        let empty_bytes = peers[0].stats()["memory_used_bytes"];

        let (mut first, start) = (Vec::new(), Instant::now());
        while first.is_empty() || peers[0].stats()["disk_evictions"] == 0 {
            assert!(start.elapsed() < Duration::from_secs(120), "the disk never filled");
            first = stretch(&site, &mut peers, Duration::from_millis(500), &mut seeds, &mut total);
        }
        for _ in 0..STRETCHES {
            let levels = stretch(&site, &mut peers, length / STRETCHES, &mut seeds, &mut total);
            let (disk_bytes, index_bytes) = (site.checked_disk_bytes(), peers[0].stats()["index_bytes"]);
            report(format_args!("files {disk_bytes} bytes, index {index_bytes}, the first process {:?}", levels[0]));
            first.iter().zip(&levels).for_each(|(first, now)| check_flat(first, now));
        }
        let stats = peers[0].stats();
        report(format_args!("{total:?}, {stats:?}"));
        let reached = ["memory_hits", "disk_hits", "memory_evictions", "disk_evictions"];
        assert!(reached.iter().all(|&name| stats[name] > 0) && stats["damaged_keys"] + stats["disk_errors"] == 0);

        peers[0].tell(&Call::Clear(None));
        // The table of keys does not shrink.
        eventually("the memory is free", || {
            peers[0].tell(&Call::Flush);
            peers[0].stats()["memory_used_bytes"] <= empty_bytes + (16 << 10)
        });
        let segment = peers[0].segment();
        assert!(segment.bytes <= site.setup.memory_bytes);
        peers.iter_mut().for_each(|peer| peer.tell(&Call::Close));
        eventually("the segment is gone", || segments().iter().all(|row| row.id != segment.id));
    });
}
