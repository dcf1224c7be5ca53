//! Transfers that start after others, and what a transfer came to.

use std::time::{Duration, Instant};

use kvferry::blockfile::{BlockFile, BlockState};
use kvferry::{CacheCopy, ErrorKind, Order, Pattern, Side, Stream, Tier, Transfer, TransferOptions};

use crate::common::pool::{Pool, submit};
use crate::common::rig::{PATIENCE, Rig, host_context, in_child, invalid, refused, skip, tiers};
use crate::seccomp;
use crate::support::{ENGINE, Pair, TINY, every_route, held, routes};

fn after(earlier: &Transfer) -> TransferOptions<'_> {
    let mut options = TransferOptions::default();
    options.after = Some(earlier);
    options
}

fn file_like(pool: &Pool) -> (tempfile::TempDir, BlockFile) {
    let folder = tempfile::tempdir().unwrap();
    let file = BlockFile::create(folder.path().join("cache.kvf"), pool.cache.layout(), &Default::default()).unwrap();
    (folder, file)
}

#[test]
fn a_transfer_reads_what_the_one_before_it_wrote() {
    let rig = Rig::shared();
    for ([from, to], route) in every_route() {
        let mut first = Pair::new(&rig, [Tier::System, from], TINY);
        let mut last = Pool::dense(&rig, to, ENGINE, TINY);
        let earlier = rig.submit(&[first.copy()], Order::Unordered, &held()).unwrap();
        let copy = CacheCopy::new(first.dst.blocks(&first.ids[0]), last.blocks(&first.ids[0])).route(route);
        let later = rig.submit(&[copy], Order::Unordered, &after(&earlier)).unwrap();
        refused(later.wait(Some(Duration::from_millis(2))), ErrorKind::Timeout, &[]);
        last.check("before the earlier one");
        earlier.ready(0, None).unwrap();
        drop(earlier);
        later.wait(PATIENCE).unwrap();
        first.check_arrived(route);
        last.expect_blocks(&first.dst, &first.ids[0], &first.ids[0]);
        last.check(route);
    }
}

#[test]
fn a_cancel_runs_down_a_long_chain_and_nothing_is_written() {
    let (rig, other) = (Rig::shared(), host_context());
    let pair = Pair::new(&other, [Tier::System; 2], TINY);
    let first = rig.submit(&[pair.copy()], Order::Unordered, &held()).unwrap();
    let mut last = other.fill(&pair.sides().1, Pattern::Constant(1), Order::Unordered, &after(&first)).unwrap();
    for _ in 0..5000 {
        last = rig.submit(&[pair.copy()], Order::Unordered, &after(&last)).unwrap();
    }
    first.cancel().unwrap();
    let error = last.wait(PATIENCE).unwrap_err();
    assert!(error.kind() == ErrorKind::Cancelled && error.message().len() < 1000, "{error:.1000}");
    assert_eq!(last.statuses(0).unwrap(), [Some(ErrorKind::Cancelled); 8]);
    pair.dst.check("a cancelled chain");
}

#[test]
fn a_follower_can_be_cancelled_alone() {
    let rig = Rig::shared();
    let [mut first, second] = [(); 2].map(|()| Pair::new(&rig, [*tiers().last().unwrap(), Tier::System], TINY));
    let earlier = rig.submit(&[first.copy()], Order::Unordered, &held()).unwrap();
    let later = rig.submit(&[second.copy()], Order::Unordered, &after(&earlier)).unwrap();
    later.cancel().unwrap();
    refused(later.wait(PATIENCE), ErrorKind::Cancelled, &[]);
    earlier.ready(0, None).unwrap();
    rig.drain(PATIENCE).unwrap();
    first.check_arrived("the earlier one");
    second.dst.check("the cancelled one");
}

#[test]
fn a_follower_cannot_run_on_the_callers_stream() {
    let Some(rig) = Rig::shared().gpu() else { return };
    let [first, second] = [(); 2].map(|()| Pair::new(&rig, [Tier::Device; 2], TINY));
    let earlier = submit(&rig, &[first.copy()], Order::Unordered).unwrap();
    invalid(rig.submit(&[second.copy()], Order::On(Stream::LEGACY), &after(&earlier)), &["follows another"]);
    earlier.wait(PATIENCE).unwrap();
    second.dst.check("a refused follower");
}

#[test]
fn blocks_go_to_memory_to_disk_and_back_with_one_wait() {
    let rig = Rig::shared();
    let pair = Pair::new(&rig, [*tiers().last().unwrap(), Tier::System], TINY);
    let (mut restored, (_folder, file)) = (Pool::dense(&rig, Tier::System, ENGINE, TINY), file_like(&pair.dst));
    let (pooled, stored) = (pair.sides().1, Side::blocks(&file, &pair.ids[0]));
    let offload = rig.submit(&[pair.copy()], Order::Unordered, &held()).unwrap();
    let spill = rig.submit(&[CacheCopy::new(pooled, stored.clone())], Order::Unordered, &after(&offload)).unwrap();
    let flush = file.start_flush(&rig, Order::Unordered, &after(&spill)).unwrap();
    let read = CacheCopy::new(stored, restored.blocks(&pair.ids[0]));
    let read = rig.submit(&[read], Order::Unordered, &after(&flush)).unwrap();
    assert_eq!((flush.poll().unwrap(), file.list(0..1).unwrap()), (false, vec![BlockState::Empty]));
    offload.ready(0, None).unwrap();
    read.wait(PATIENCE).unwrap();
    restored.expect_blocks(&pair.src, &pair.ids[0], &pair.ids[0]);
    restored.check("back from the disk");
    assert_eq!([&spill, &flush].map(|each| each.info().unwrap().arrived_bytes), [8 * 4096, 0]);
    assert_eq!(flush.statuses(0).unwrap(), [None]);
}

#[test]
fn a_miss_cancels_the_follower_and_is_named_as_the_cause() {
    let context = host_context();
    let pair = Pair::new(&context, [Tier::System; 2], TINY);
    let (_folder, file) = file_like(&pair.src);
    let read = CacheCopy::new(Side::blocks(&file, &[5]), pair.src.blocks(&[0]));
    let read = submit(&context, &[read], Order::Unordered).unwrap();
    refused(read.wait(PATIENCE), ErrorKind::NotFound, &[]);
    let later = context.submit(&[pair.copy()], Order::Unordered, &after(&read)).unwrap();
    refused(later.wait(PATIENCE), ErrorKind::Cancelled, &["earlier transfer", "block 5", "never written"]);
    pair.dst.check("after a miss");
}

#[test]
fn a_close_waits_for_a_flush_and_what_follows_it() {
    let context = host_context();
    let pool = Pool::dense(&context, Tier::System, ENGINE, TINY);
    let (_folder, file) = file_like(&pool);
    let flush = file.start_flush(&context, Order::Unordered, &held()).unwrap();
    let write = CacheCopy::new(pool.blocks(&[0]), Side::blocks(&file, &[0]));
    let write = context.submit(&[write], Order::Unordered, &after(&flush)).unwrap();
    refused(file.close(Some(Duration::ZERO)), ErrorKind::Timeout, &["2 uses"]);
    invalid(file.start_flush(&context, Order::Unordered, &Default::default()), &["closed"]);
    flush.ready(0, None).unwrap();
    file.close(PATIENCE).unwrap();
    write.wait(PATIENCE).unwrap();
}

#[test]
fn a_flush_reports_the_disks_failure() {
    in_child(&[], || {
        let (_folder, file) = file_like(&Pool::dense(&host_context(), Tier::System, ENGINE, TINY));
        if [libc::SYS_fsync, libc::SYS_fdatasync].iter().any(|&call| seccomp::refuse(call, None, libc::EIO).is_err()) {
            skip::<()>("it needs seccomp");
            return;
        }
        // This context's threads inherit the filter.
        let flush = file.start_flush(&host_context(), Order::Unordered, &Default::default()).unwrap();
        refused(flush.wait(PATIENCE), ErrorKind::Io, &["cache.kvf"]);
        assert_eq!(flush.statuses(0).unwrap(), [Some(ErrorKind::Io)]);
    });
}

#[test]
fn an_ended_transfer_gives_its_bytes_and_times() {
    let rig = Rig::shared();
    for &tier in tiers() {
        let (pair, route) = (Pair::new(&rig, [tier; 2], TINY), routes([tier; 2])[0]);
        let before = Instant::now();
        let transfer = rig.submit(&[pair.copy().route(route)], Order::Unordered, &held()).unwrap();
        let submitted = Instant::now();
        refused(transfer.info(), ErrorKind::Busy, &["has not ended"]);
        let held_for = submitted.elapsed();
        transfer.ready(0, None).unwrap();
        transfer.wait(PATIENCE).unwrap();
        let info = transfer.info().unwrap();
        assert_eq!(info.arrived_bytes, 8 * 4096);
        assert!(info.queued >= held_for && info.running > Duration::ZERO, "{info:?}");
        assert!(info.queued + info.running <= before.elapsed(), "{info:?}");

        let cancelled = rig.submit(&[pair.copy()], Order::Unordered, &held()).unwrap();
        cancelled.cancel().unwrap();
        refused(cancelled.wait(PATIENCE), ErrorKind::Cancelled, &[]);
        assert_eq!(cancelled.info().map(|info| (info.arrived_bytes, info.running)).unwrap(), (0, Duration::ZERO));
    }
}
