//! What a transfer takes besides its bytes: reads, threads, driver calls and staging.

use std::ffi::{CStr, c_char};
use std::process::Stdio;

use fastrand::Rng;
use kvferry::{ContextOptions, Tier, TransferOptions};

use super::copies::{in_tier, mirror, shuffled};
use super::*;

/// For a test that counts things of the whole process. In the parent, this runs the test in a child and gives false.
fn is_alone() -> bool {
    if std::env::var("KVFERRY_TEST_CHILD").is_ok() {
        return true;
    }
    if std::env::var_os("KVFERRY_SANITIZER").is_some() {
        skipped("it would count what compute-sanitizer does too");
        return false;
    }
    let mut child = processes::child(std::thread::current().name().unwrap(), "alone".into());
    let output = child.stderr(Stdio::inherit()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
    false
}

#[test]
fn slots_in_any_order_read_each_chunk_that_they_need_once() {
    let bench = Bench::new();
    // Each layer's K and V are four chunks of 32 tokens, and the file is several pieces.
    let geometry = Geometry { blocks: 6, layers: 2, kv: 2, tokens: 128, heads: 8, dim: 512 };
    let (pool, file, chunks) = (bench.pool(NHD, geometry, 1), bench.create(geometry, (0, 0)), 4 * (256 << 10));
    mirror(&bench, &pool, &file);
    let all = shuffled(&mut Rng::with_seed(1), 6 * 128);
    let lists = [(all, 24), ((0..128).step_by(2).collect(), 4), (vec![127, 0, 700, 127, 1, 0], 3)];
    for (slots, needed) in lists {
        let (found, before) = (bench.pool(HND, geometry, 2), bench.io_bytes());
        let places = Vec::from_iter(0..slots.len() as i64);
        bench.copy(Side::slots(&file, &slots), Side::slots(&found, &places)).unwrap();
        assert_eq!(bench.io_bytes() - before, needed * chunks, "{} slots", slots.len());
        for row @ [block, layer, kv, token, head] in (0..6).flat_map(|block| found.rows(block)) {
            let Some(slot) = slots.get((block * 128 + token) as usize).map(|&slot| slot as u64) else { continue };
            assert!(found.row(row) == pool.row([slot / 128, layer, kv, slot % 128, head]), "{row:?}");
        }
    }
}

#[test]
fn slots_that_were_gathered_fail_at_their_own_positions() {
    let bench = Bench::new();
    let (pool, file) = bench.filled((0, 0));
    file.discard(&[1]).unwrap();
    let (slots, places) = (shuffled(&mut Rng::with_seed(2), 16), Vec::from_iter(0..16i64));
    let transfer = bench.submit(Side::slots(&file, &slots), Side::slots(&pool, &places)).unwrap();
    assert_fails(transfer.wait(None), ErrorKind::NotFound, &["block 1"]);
    let expected = Vec::from_iter(slots.iter().map(|slot| (slot / 4 == 1).then_some(ErrorKind::NotFound)));
    assert_eq!(transfer.statuses(0).unwrap(), expected);
}

#[test]
fn staging_is_taken_before_a_transfer_is_accepted() {
    let ((pool, file), bench, mut held) = (Bench::new().filled((0, 0)), Bench::new(), TransferOptions::default());
    held.held = true;
    let copy = CacheCopy::new(Side::blocks(&file, &ALL), Side::blocks(&pool, &ALL));
    let transfer = bench.context.submit(&[copy], Order::Unordered, &held).unwrap();
    let reserved = bench.context.counter(Counter::StagingPeakBytes, None);
    transfer.ready(0, None).and(transfer.wait(None)).unwrap();
    assert_eq!(bench.context.counter(Counter::StagingPeakBytes, None), reserved);
}

#[test]
fn without_io_uring_all_files_share_a_few_threads_that_end_with_the_context() {
    if !is_alone() {
        return;
    }
    if seccomp::refuse(libc::SYS_io_uring_setup, None, libc::EPERM).is_err() {
        return skipped("it needs seccomp");
    }
    let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let (before, mut options) = (threads(), ContextOptions::default());
    options.threads = 8;
    let (bench, ids) = (Bench::on(Context::new(None, &options).unwrap()), Vec::from_iter(0..64i64));
    let pool = bench.pool(NHD, Geometry { blocks: 64, dim: 512, ..SMALL }, 1);
    let open = |number: u32| {
        let file = BlockFile::create(bench.folder.path().join(number.to_string()), pool.layout(), &parts((0, 0)));
        let file = file.unwrap();
        bench.copy(Side::blocks(&pool, &ids), Side::blocks(&file, &ids)).unwrap();
        assert_eq!(bench.read_back(&file, &pool), [None; 64]);
        file
    };
    let files = Vec::from_iter((0..20).map(open));
    assert!(bench.context.counter(Counter::ThreadIoFallbacks, None) >= 40);
    // Eight read, eight write and 32 wait for the disk. Some of the last file's may not have gone to sleep yet.
    assert!(threads() - before <= 64, "{} threads for {} files", threads() - before, files.len());
    drop((pool, bench));
    let pause = |_: &u32| std::thread::sleep(std::time::Duration::from_millis(10));
    assert!((0..6000).inspect(pause).any(|_| threads() == before), "{} threads are left", threads() - before);
}

#[test]
fn twenty_megabytes_between_the_gpu_and_a_file_take_few_driver_calls() {
    // SAFETY: a driver has no harmful initialiser, and this is the signature in simgpu.h.
    let count = unsafe {
        let driver = libloading::Library::new("libcuda.so.1").map(|driver| &*Box::leak(Box::new(driver)));
        driver.and_then(|driver| driver.get::<extern "C" fn(*const c_char) -> u64>(b"simgpu_calls"))
    };
    let Ok(count) = count else { return skipped("it needs the simulated driver") };
    if !is_alone() {
        return;
    }
    let calls = |function: Option<&CStr>| count(function.map_or(std::ptr::null(), CStr::as_ptr));
    let geometry = Geometry { blocks: 4, layers: 80, kv: 2, tokens: 16, heads: 8, dim: 128 };
    for threads in [1, 8] {
        let mut options = ContextOptions::default();
        options.threads = threads;
        let bench = Bench::on(Context::new(Some(0), &options).unwrap());
        let (pool, file) = (bench.pool(NHD, geometry, 1), bench.create(geometry, (0, 0)));
        let gpu = in_tier(&bench, &pool, Tier::Device);
        for (src, dst) in [(&gpu, &*file), (&*file, &gpu)] {
            let measure = |_| {
                let counts = || [calls(None), calls(Some(c"cuEventSynchronize"))];
                let before = counts();
                mirror(&bench, src, dst);
                [0, 1].map(|kind| counts()[kind] - before[kind])
            };
            // The first runs also make streams, events and staging.
            let [all, waits] = (0..4).map(measure).min().unwrap();
            assert!(all <= 100 && waits <= 8, "{threads} threads, to {dst:?}: {all} calls, {waits} waits");
        }
        assert_eq!(bench.read_back(&file, &pool), [None; 4]);
    }
}
