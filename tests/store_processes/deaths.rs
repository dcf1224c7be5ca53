//! What the others get back from a process that is killed or forks, and what they keep of its work.

use std::time::{Duration, Instant};

use crate::calls::{Call, Outcomes, Setup};
use crate::common::driver::has_gpu;
use crate::common::rig::{MIB, eventually, skip};
use crate::peer::{Peer, Site, segments, with_peers};
use crate::values::Shard;

const SPACE: usize = 2;
const KEYS: &[u32] = &[0, 1, 2, 3, 4, 5, 6, 7];

#[test]
fn a_dead_holders_keys_are_reclaimed_before_anyone_is_told_no_room() {
    with_peers(|| {
        for [memory, disk] in [[MIB, 0], [0, MIB], [MIB, MIB]] {
            let site = Site::new(memory, disk);
            let (mut holder, mut other) = (site.open(), site.open());
            assert!(holder.ask::<u32>(&Call::Fill(SPACE)) > 20);
            let outcomes: Outcomes = other.ask(&Call::Put(Shard::whole(SPACE), KEYS.into(), 1));
            assert_eq!(outcomes.last().unwrap().as_ref().unwrap_err().kind, "NoRoom");

            holder.kill();
            other.put(Shard::whole(SPACE), KEYS, 1);
            other.check(Shard::whole(SPACE), KEYS, 1);
        }
    });
}

#[test]
fn a_dead_writers_unfinished_room_comes_back_at_once() {
    with_peers(|| {
        let site = Site::new(MIB, 0);
        let (mut writer, mut other, capacity) = (site.open(), site.open(), site.capacity(SPACE));
        writer.tell(&Call::BeginPut(Shard::whole(SPACE), KEYS.into(), 1));
        assert!(other.ask::<u32>(&Call::Fill(SPACE)) <= capacity - 5);

        writer.kill();
        assert!(other.ask::<u32>(&Call::Fill(SPACE)) >= capacity - 1);
        assert_eq!(other.ask::<Vec<bool>>(&Call::Contains(SPACE, KEYS.into())), [false; 8]);
    });
}

#[test]
fn room_that_a_dead_writers_gpu_may_fill_comes_back_after_a_grace() {
    with_peers(|| {
        if !has_gpu() {
            return skip("it needs a GPU").unwrap_or(());
        }
        let site = Site::new(MIB, 0);
        let (mut other, capacity) = (site.open(), site.capacity(SPACE));
        let mut writer = Peer::start().opening(&Setup { is_on_gpu: true, ..site.setup.clone() });
        writer.tell(&Call::BeginPut(Shard::whole(SPACE), KEYS.into(), 1));
        let before = Instant::now();
        writer.kill();
        while other.ask::<u32>(&Call::Fill(SPACE)) < capacity - 1 {
            assert!(before.elapsed() < Duration::from_secs(60), "the room never came back");
            other.tell(&Call::Release);
            std::thread::sleep(Duration::from_millis(250));
        }
        assert!(before.elapsed() > Duration::from_secs(9), "it came back after {:?}", before.elapsed());
    });
}

#[test]
fn finished_parts_outlive_their_writer() {
    with_peers(|| {
        for [memory, disk] in [[4 * MIB, 0], [0, 4 * MIB]] {
            let site = Site::new(memory, disk);
            let (mut first, mut second, whole) = (site.open(), site.open(), Shard::whole(SPACE));
            let halves = [0, 1].map(|head| Shard { heads: [head, 1], ..whole });
            first.put(halves[0], KEYS, 1);
            first.kill();
            assert_eq!(second.ask::<u32>(&Call::Match(SPACE, KEYS.into())), 0);
            second.put(halves[1], KEYS, 2);
            second.check(halves[0], KEYS, 1);
            second.check(halves[1], KEYS, 2);
        }
    });
}

#[test]
fn what_was_flushed_or_removed_stays_so_when_all_are_killed() {
    with_peers(|| {
        let (site, whole) = (Site::new(4 * MIB, 4 * MIB), Shard::whole(SPACE));
        let (mut writer, mut other) = (site.open(), site.open());
        writer.put(whole, KEYS, 1);
        other.tell(&Call::Flush);
        other.tell(&Call::Remove(SPACE, KEYS[6..].into()));
        drop((writer, other));

        let mut next = site.open();
        next.check(whole, &KEYS[..6], 1);
        assert_eq!(next.ask::<Vec<bool>>(&Call::Contains(SPACE, KEYS[6..].into())), [false; 2]);
    });
}

#[test]
fn an_idle_store_is_durable_within_five_seconds() {
    with_peers(|| {
        // So large that a few keys do not wake the disk's writer.
        let sites = [(); 2].map(|()| Site::new(64 * MIB, 64 * MIB));
        let mut writers = sites.each_ref().map(Site::open);
        let mut scheduler = sites[1].open();
        scheduler.tell(&Call::Match(SPACE, KEYS.into()));
        writers.iter_mut().for_each(|writer| writer.put(Shard::whole(SPACE), KEYS, 1));
        // The second store's keys are left to a process that has put nothing.
        writers[1].kill();
        std::thread::sleep(Duration::from_secs(5));
        drop((writers, scheduler));
        sites.iter().for_each(|site| site.open().check(Shard::whole(SPACE), KEYS, 1));
    });
}

#[test]
fn the_memory_goes_back_with_the_last_process() {
    with_peers(|| {
        for is_killed in [false, true] {
            let site = Site::new(4 * MIB, 0);
            let (mut first, mut last) = (site.open(), site.open());
            first.put(Shard::whole(SPACE), KEYS, 1);
            let id = first.segment().id;
            first.kill();
            last.check(Shard::whole(SPACE), KEYS, 1);
            assert!(last.segment().id == id && last.segment().resident_bytes > 0);
            if is_killed {
                last.kill();
            } else {
                last.tell(&Call::Close);
            }
            eventually("the segment is gone", || segments().iter().all(|row| row.id != id));
        }
    });
}

#[test]
fn a_forked_child_is_refused_and_keeps_neither_memory_nor_holds() {
    with_peers(|| {
        let (site, whole) = (Site::new(MIB, 0), Shard::whole(SPACE));
        let (mut parent, mut other) = (site.open(), site.open());
        parent.tell(&Call::Fill(SPACE));
        let (id, child) = (parent.segment().id, parent.ask::<u32>(&Call::Fork));
        let is_alive =
            || std::fs::read_to_string(format!("/proc/{child}/stat")).is_ok_and(|stat| !stat.contains(") Z"));
        // The child has dropped its copies of the holds, which must not have ended them.
        let outcomes: Outcomes = other.ask(&Call::Put(whole, KEYS.into(), 1));
        assert_eq!(outcomes.last().unwrap().as_ref().unwrap_err().kind, "NoRoom");

        parent.kill();
        other.put(whole, KEYS, 1);
        other.tell(&Call::Close);
        eventually("the segment is gone", || segments().iter().all(|row| row.id != id));
        assert_eq!(site.open().stats()["keys"], 0);
        assert!(is_alive());
        drop(parent);
        eventually("the child has ended", || !is_alive());
    });
}
