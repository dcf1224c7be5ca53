//! Tests that need a process of their own: writers that are killed, and a measure of memory.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use fastrand::Rng;
use kvferry::blockfile::BlockState;

use super::*;

const GEOMETRY: Geometry = Geometry { blocks: 8, layers: 4, kv: 2, tokens: 4, heads: 2, dim: 1024 };
/// Each is also the seed of its bytes. Untagged writes use the last.
const TAGS: [u64; 4] = [0, 1, 2, 3];

/// This program again, running one test that finds `KVFERRY_TEST_CHILD` set.
pub fn child(test: &str, argument: String) -> Command {
    assert!(!argument.is_empty(), "compute-sanitizer drops an empty variable, so each child would start another");
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture"]).env("KVFERRY_TEST_CHILD", argument).stdout(Stdio::piped());
    command
}

fn contents(bench: &Bench) -> [Pool; 4] {
    TAGS.map(|tag| bench.pool("block layer kv token head dim", GEOMETRY, tag))
}

/// Writes and flushes block `life % 8`, and then churns the others from two threads until it is killed.
fn write_until_killed(path: &str, life: u64) -> ! {
    let bench = Bench::new();
    // Nothing is dropped in a process that is killed.
    std::fs::remove_dir(&bench.folder).unwrap();
    let (pools, file, kept) =
        (contents(&bench), BlockFile::open(path, &Default::default()).unwrap(), [life as i64 % 8]);
    bench.copy(Side::blocks(&pools[life as usize % 3], &kept), Side::blocks(&file, &kept)).and(file.flush()).unwrap();
    println!("\nflushed");
    let churn = |seed| -> ! {
        let mut rng = Rng::with_seed(seed);
        loop {
            let ids = Vec::from_iter((0..8).filter(|&block| block != kept[0] && rng.bool()));
            let tag = TAGS[rng.usize(..4)];
            let (src, dst, tags) =
                (Side::blocks(&pools[tag as usize], &ids), Side::blocks(&file, &ids), vec![tag; ids.len()]);
            match tag {
                3 => bench.copy(src, dst).unwrap(),
                _ if rng.bool() => bench.copy(src, dst.tags(&tags)).unwrap(),
                _ => (0..rng.u64(1..=4)).for_each(|layer| {
                    let part = |side| Side::layers(side, layer..layer + 1);
                    bench.copy(part(src.clone()), part(dst.clone().tags(&tags))).unwrap();
                }),
            }
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| churn(2 * life));
        churn(2 * life + 1)
    })
}

/// `KVFERRY_KILLS` sets how many writers die.
#[test]
fn killed_writers_leave_no_wrong_block() {
    if let Ok(argument) = std::env::var("KVFERRY_TEST_CHILD") {
        let (life, path) = argument.split_once(' ').unwrap();
        write_until_killed(path, life.parse().unwrap());
    }
    let (bench, kills) = (Bench::new(), std::env::var("KVFERRY_KILLS").map_or(20, |text| text.parse().unwrap()));
    drop(bench.create(GEOMETRY, (1, 1)));
    let (pools, found, ids) = (contents(&bench), bench.pool(HND, GEOMETRY, 9), Vec::from_iter(0..8i64));
    let (mut arrived, mut refused) = (0, 0);
    for life in 0..kills {
        let argument = format!("{life} {}", bench.path().display());
        let mut writer = child("processes::killed_writers_leave_no_wrong_block", argument).spawn().unwrap();
        let mut output = BufReader::new(writer.stdout.take().unwrap()).lines();
        let started = output.any(|line| line.unwrap() == "flushed");
        let second = bench.open();
        std::thread::sleep(Duration::from_micros(Rng::with_seed(life).u64(..15_000)));
        writer.kill().unwrap();
        assert!(writer.wait().unwrap().code().is_none() && started, "writer {life} ended by itself");
        assert_fails(second, ErrorKind::Busy, &[]);

        let file = bench.open().unwrap();
        let transfer = bench.submit(Side::blocks(&file, &ids), Side::blocks(&found, &ids)).unwrap();
        _ = transfer.wait(None);
        for ((block, status), state) in (0..).zip(transfer.statuses(0).unwrap()).zip(file.list(0..8).unwrap()) {
            let is = |content: u64| found.block(block) == pools[content as usize].block(block);
            match (status, state) {
                _ if block == life % 8 => {
                    assert!(status.is_none() && is(life % 3), "life {life}: block {block} is lost")
                }
                (None, BlockState::Complete(Some(tag))) => assert!(is(tag), "life {life}: block {block} is wrong"),
                (None, _) => assert!(TAGS.into_iter().any(is), "life {life}: block {block} is wrong"),
                (Some(_), _) => refused += 1,
            }
            arrived += u64::from(status.is_none());
        }
    }
    println!("{kills} kills: {arrived} blocks arrived and {refused} were refused");
    assert!(refused > 0 && arrived > kills, "the kills came at no interesting moment");
}

fn peak_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse().ok())
}

#[test]
fn a_million_blocks_take_no_more_memory_than_a_few() {
    if std::env::var("KVFERRY_TEST_CHILD").is_err() {
        let output = child("processes::a_million_blocks_take_no_more_memory_than_a_few", "alone".into())
            .stderr(Stdio::inherit())
            .output();
        return assert!(output.unwrap().status.success());
    }
    let bench = Bench::new();
    let disk = rustix::fs::statfs(bench.folder.path()).unwrap();
    if disk.f_type == libc::TMPFS_MAGIC || disk.f_bavail * (disk.f_bsize as u64) < 8 << 30 || peak_kib().is_none() {
        return skipped("it needs 8 GiB free on a real disk, and VmHWM");
    }
    let (pool, few) = bench.filled((0, 0));
    assert_eq!(bench.read_back(&few, &pool), [None; 4]);
    std::fs::remove_file(bench.path()).unwrap();
    let (before, ids) = (peak_kib().unwrap(), [999_999, 0, 524_288, 700_000]);
    let file = bench.create(Geometry { blocks: 1_000_000, ..SMALL }, (0, 0));
    bench.copy(Side::blocks(&pool, &ALL), Side::blocks(&file, &ids)).and(file.close(None)).unwrap();
    let (file, found) = (bench.open().unwrap(), bench.pool(NHD, SMALL, 2));
    let states = (0..100).flat_map(|page| file.list(page * 10_000..(page + 1) * 10_000).unwrap());
    assert_eq!(states.filter(|state| *state != BlockState::Empty).count(), 4);
    bench.copy(Side::blocks(&file, &ids), Side::blocks(&found, &ALL)).unwrap();
    assert!(found.bytes() == pool.bytes());
    let grown = peak_kib().unwrap() - before;
    assert!(grown < 8 << 10, "it grew by {grown} KiB, and the table alone has 62,500");
}
