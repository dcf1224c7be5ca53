//! Peers that die, stall, restart or free their memory.

use std::time::Duration;

use kvferry::remote::{self, Access, Agent};
use kvferry::{Cache, CacheCopy, Context, ErrorKind, Order, Side, Tier, Transfer, TransferOptions};

use crate::model::{LAYOUTS, Shape, after_copy};
use crate::peer::{Kind, Peer, Request};
use crate::pools::assert_holds_first_contents;
use crate::{PATIENCE, agent, assert_fails, copy, host, submit};

const BRIEFLY: Option<Duration> = Some(Duration::from_millis(100));

/// Eight blocks of one slot each.
pub fn shape(seed: u64) -> Shape {
    Shape::new(LAYOUTS[0], [8, 16, 2, 16, 8, 128], seed)
}

pub fn connect(context: &Context, agent: &Agent, far: &Shape) -> (Peer, Cache) {
    let peer = Peer::start();
    let imported = peer.export(far, Kind::Served, Access::Writable).import(context, Some(agent)).unwrap();
    (peer, imported)
}

/// Copies blocks 0 and 1, stalls the peer or its link, and leaves the other six in flight.
pub fn stall_midway(context: &Context, stall: impl FnOnce(), src: &Cache, dst: &Cache) -> Transfer {
    let mut options = TransferOptions::default();
    options.held = true;
    let part = |ids: &'static [i32]| CacheCopy::new(Side::blocks(src, ids), Side::blocks(dst, ids));
    let transfer =
        context.submit(&[part(&[0, 1]), part(&[2, 3, 4, 5, 6, 7]).stage(1)], Order::Unordered, &options).unwrap();
    transfer.ready(0, None).unwrap();
    transfer.wait_stage(0, PATIENCE).unwrap();
    stall();
    transfer.ready(1, None).unwrap();
    assert_fails(transfer.wait(BRIEFLY), ErrorKind::Timeout, "still in flight");
    transfer
}

pub fn assert_only_the_first_part_arrived(transfer: &Transfer, kind: ErrorKind, words: &str) {
    assert_fails(transfer.wait(PATIENCE), kind, words);
    assert_eq!(transfer.statuses(0).unwrap(), [None; 2]);
    assert_eq!(transfer.statuses(1).unwrap(), [Some(kind); 6]);
}

#[test]
fn a_stopped_peer_holds_up_no_other_and_its_transfer_ends_once_it_resumes() {
    let (Some(agent), context, far, near) = (agent(None), host(), shape(1), shape(2)) else { return };
    let ((peer, imported), (_other, healthy)) = (connect(&context, &agent, &far), connect(&context, &agent, &shape(3)));
    let local = near.allocate(&context, Tier::System);
    let transfer = stall_midway(&context, || peer.stop(), &imported, &local);
    assert_holds_first_contents(&context, &shape(3), &healthy);
    assert_fails(context.drain(BRIEFLY), ErrorKind::Timeout, "in flight");
    peer.resume();
    transfer.wait(PATIENCE).unwrap();
    assert!(near.read(&context, &local) == far.contents());
}

#[test]
fn a_killed_peer_fails_reads_and_writes_by_position_and_other_copies_arrive() {
    let (Some(agent), context, far, near) = (agent(None), host(), shape(1), shape(2)) else { return };
    let (_other, healthy) = connect(&context, &agent, &shape(3));
    for reading in [true, false] {
        let ((peer, imported), local) = (connect(&context, &agent, &far), near.allocate(&context, Tier::System));
        let (src, dst) = if reading { (&imported, &local) } else { (&local, &imported) };
        let transfer = stall_midway(&context, || peer.stop(), src, dst);
        drop(peer);
        assert_only_the_first_part_arrived(&transfer, ErrorKind::Remote, "the peer has exited");

        let (lost, kept, local) = (far.blocks(0..4), far.blocks(4..8), near.allocate(&context, Tier::System));
        let both =
            [CacheCopy::new(lost.of(&imported), lost.of(&local)), CacheCopy::new(kept.of(&healthy), kept.of(&local))];
        let transfer = context.submit(&both, Order::Unordered, &Default::default()).unwrap();
        assert_fails(transfer.wait(PATIENCE), ErrorKind::Remote, "4 of 8 positions");
        assert!(near.read(&context, &local) == after_copy(&shape(3), &kept, &near, &kept));
        assert_fails(remote::notify(&imported, None, b""), ErrorKind::Remote, "the peer has exited");
    }
}

#[test]
fn a_peer_killed_at_full_speed_leaves_exact_bytes_wherever_the_transfer_says_so() {
    let (Some(agent), context, far) = (agent(None), host(), shape(1)) else { return };
    let (ids, places): (Vec<i64>, Vec<i64>) = (0..256).map(|place| (place % 8, place)).unzip();
    let (contents, layout) = (far.contents(), Shape::new(LAYOUTS[0], [256, 16, 2, 16, 8, 128], 0).layout());
    let blocks: Vec<_> = contents.chunks(contents.len() / 8).collect();
    // On a busy machine the whole transfer can slip in before the kill.
    let cut_short = (0..10).any(|_| {
        let (peer, imported) = connect(&context, &agent, &far);
        let local = Cache::allocate(&context, &layout, Tier::System, &Default::default()).unwrap();
        let block = |place| local.locate(place, 0, 0).unwrap().cast::<u16>();
        let transfer = submit(&context, Side::blocks(&imported, &ids), Side::blocks(&local, &places)).unwrap();
        // SAFETY: the address is inside the cache.
        while unsafe { block(64).cast::<u64>().read_volatile() } == 0 && transfer.poll() == Ok(false) {
            std::thread::yield_now();
        }
        drop(peer);
        let outcome = transfer.wait(PATIENCE);
        let statuses = transfer.statuses(0).unwrap();
        assert_eq!(outcome.is_err(), statuses.contains(&Some(ErrorKind::Remote)));
        for (place, _) in statuses.iter().enumerate().filter(|(_, status)| status.is_none()) {
            // SAFETY: a block is contiguous in this layout, and the transfer has ended.
            assert!(unsafe { std::slice::from_raw_parts(block(place as u64), blocks[0].len()) } == blocks[place % 8]);
        }
        outcome.is_err() && statuses.contains(&None)
    });
    assert!(cut_short);
}

#[test]
fn late_data_never_reaches_the_caller_after_a_timeout_or_a_cancel() {
    for cancel in [false, true] {
        let timeout = (!cancel).then_some(Duration::from_secs(3));
        let (Some(agent), context, far, near) = (agent(timeout), host(), shape(1), shape(2)) else { return };
        let ((peer, imported), local) = (connect(&context, &agent, &far), near.allocate(&context, Tier::System));
        let transfer = stall_midway(&context, || peer.stop(), &imported, &local);
        if cancel {
            transfer.cancel().unwrap();
            assert_only_the_first_part_arrived(&transfer, ErrorKind::Cancelled, "cancelled");
        } else {
            assert_only_the_first_part_arrived(&transfer, ErrorKind::Remote, "has not answered in 3s");
        }
        peer.resume();
        // Copies fail until the peer has answered the abandoned requests.
        let (scratch, one) = (near.allocate(&context, Tier::System), far.blocks([0]));
        let pause = |_: &_| std::thread::sleep(Duration::from_millis(10));
        assert!((0..3000).any(|_| copy(&context, one.of(&imported), one.of(&scratch)).inspect_err(pause).is_ok()));
        assert_holds_first_contents(&context, &far, &imported);
        let first = far.blocks(0..2);
        assert!(near.read(&context, &local) == after_copy(&far, &first, &near, &first));
    }
}

#[test]
fn an_import_from_a_stopped_peer_gives_up_and_can_be_tried_again() {
    let (Some(agent), context, far) = (agent(Some(Duration::from_secs(2))), host(), Shape::small(LAYOUTS[0], 1)) else {
        return;
    };
    let peer = Peer::start();
    let descriptor = peer.export(&far, Kind::Served, Access::ReadOnly);
    peer.stop();
    assert_fails(descriptor.import(&context, Some(&agent)), ErrorKind::Remote, "has not answered");
    peer.resume();
    assert_holds_first_contents(&context, &far, &descriptor.import(&context, Some(&agent)).unwrap());
}

#[test]
fn a_restarted_peer_is_reached_only_by_its_new_descriptor() {
    let (Some(agent), context) = (agent(None), host()) else { return };
    let ([before, after], first) = ([1, 2].map(|seed| Shape::small(LAYOUTS[0], seed)), Peer::start());
    let old = first.export(&before, Kind::Served, Access::Writable);
    let stale = old.import(&context, Some(&agent)).unwrap();
    drop(first);
    let (_second, fresh) = connect(&context, &agent, &after);
    let (local, all) = (before.allocate(&context, Tier::System), before.blocks(0..8));
    assert_fails(old.import(&context, Some(&agent)), ErrorKind::Remote, "peer");
    assert_fails(copy(&context, all.of(&stale), all.of(&local)), ErrorKind::Remote, "peer");
    assert_fails(copy(&context, all.of(&local), all.of(&stale)), ErrorKind::Remote, "peer");
    assert_holds_first_contents(&context, &after, &fresh);
}

#[test]
fn a_freed_cache_is_served_until_its_agent_ends() {
    let (Some(agent), context, far) = (agent(None), host(), shape(1)) else { return };
    let (peer, imported) = connect(&context, &agent, &far);
    peer.ask(Request::Free);
    assert_holds_first_contents(&context, &far, &imported);
    peer.ask(Request::CloseAgent);
    let (local, all) = (far.allocate(&context, Tier::System), far.blocks(0..8));
    assert_fails(copy(&context, all.of(&local), all.of(&imported)), ErrorKind::Remote, "closed its agent");
    assert!(peer.dump() == shape(1001).contents());
}

/// Cuts an importer's connection while its requests wait in a stopped exporter, which must go on serving another.
fn vanish(reading: bool) {
    let (Some(first), Some(second), context, far) = (agent(None), agent(None), host(), shape(1)) else { return };
    let (peer, twin) = (Peer::start(), far.allocate(&context, Tier::System));
    let descriptor = peer.export(&far, Kind::Served, Access::Writable);
    let [gone, stays] = [&first, &second].map(|agent| descriptor.import(&context, Some(agent)).unwrap());
    let (src, dst) = if reading { (&gone, &twin) } else { (&twin, &gone) };
    let transfer = stall_midway(&context, || peer.stop(), src, dst);
    transfer.cancel().unwrap();
    assert_fails(transfer.wait(PATIENCE), ErrorKind::Cancelled, "cancelled");
    drop((gone, first));
    peer.resume();
    assert_holds_first_contents(&context, &far, &stays);
}

#[test]
fn a_writer_that_vanishes_leaves_the_exporter_serving_others() {
    vanish(false);
}

#[test]
#[ignore = "fails with NIXL 1.5.1: UCX aborts a process whose TCP connection is reset while it answers a read"]
fn a_reader_that_vanishes_leaves_the_exporter_serving_others() {
    vanish(true);
}
