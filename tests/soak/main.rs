//! 32 threads submit, wait, cancel and free at random over every tier, and check every byte against the oracle.
//!
//! `KVFERRY_SOAK_SECONDS` sets the length. `KVFERRY_SEED` repeats each thread's choices, though not their timing.

#[allow(dead_code)]
#[path = "../common/mod.rs"]
mod common;

mod flight;
mod levels;
mod round;
mod world;

use std::io::Write;
use std::time::{Duration, Instant};

use fastrand::Rng;

use common::rig::{is_brief, skip};
use levels::Levels;
use round::Tally;
use world::World;

const THREADS: usize = 32;
const DEFAULT_SECONDS: u64 = 3;
/// The run stops this often to measure what the process holds.
const STRETCHES: u32 = 6;
/// From this length on, transfers that cross the link in several pieces take part.
const LONG: Duration = Duration::from_secs(30);

fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} is {value:?}, but it must be a whole number")))
}

/// Writes past the harness, which hides what a passing test prints.
fn report(line: impl std::fmt::Display) {
    _ = std::io::stderr().write_all(format!("soak: {line}\n").as_bytes());
}

/// Runs every thread for two rounds at least, and until `end` or a failure.
fn stretch(world: &World, end: Instant, seeds: &mut Rng) -> Tally {
    std::thread::scope(|scope| {
        let start = |seat| {
            let mut rng = seeds.fork();
            scope.spawn(move || {
                let mut seat = world.seat(seat);
                while seat.tally.rounds < 2 || Instant::now() < end && !world.has_failed() {
                    round::play(&mut seat, &mut rng);
                }
                std::mem::take(&mut seat.tally)
            })
        };
        let threads: Vec<_> = (0..THREADS).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

#[test]
fn random_work_from_many_threads_arrives_intact_and_leaves_nothing_behind() {
    if is_brief() {
        return skip("it does not run under compute-sanitizer").unwrap_or(());
    }
    let length = Duration::from_secs(setting("KVFERRY_SOAK_SECONDS").unwrap_or(DEFAULT_SECONDS));
    let seed = setting("KVFERRY_SEED").unwrap_or_else(|| fastrand::u64(..));
    report(format_args!("KVFERRY_SEED={seed}"));
    let empty = Levels::at_start();

    let (world, mut seeds) = (World::new(length >= LONG), Rng::with_seed(seed));
    let (mut tallies, mut levels) = (Vec::new(), Vec::new());
    for _ in 0..STRETCHES {
        let tally = stretch(&world, Instant::now() + length / STRETCHES, &mut seeds);
        world.come_to_rest();
        let now = Levels::now();
        report(format_args!("{} transfers, then {now:?}", tally.transfers));
        levels.push(now);
        tallies.push(tally);
    }
    let total: Tally = tallies.into_iter().sum();
    report(format_args!("{total}; bytes by route: {:?}", world.bytes_by_route()));
    total.check_coverage();
    levels::check_flat(&empty, &levels);
    world.check_everything();
    drop(world);
    empty.check_regained();
}
