//! A stopped process keeps what it has, and no call waits for it without a bound.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::calls::{Call, Failure, Outcomes, Tally};
use crate::common::rig::{MIB, eventually};
use crate::peer::{Peer, Site, with_peers};
use crate::values::Shard;

const SPACE: usize = 2;
/// No churn uses these.
const KEYS: &[u32] = &[10_000, 10_001, 10_002, 10_003, 10_004, 10_005, 10_006, 10_007];

/// Stops a churning peer again and again, until that has the effect that is wanted.
fn stop_when(peer: &mut Peer, mut is_caught: impl FnMut() -> bool) {
    let start = Instant::now();
    loop {
        std::thread::sleep(Duration::from_micros(fastrand::u64(..2000)));
        peer.stop();
        if is_caught() {
            return;
        }
        peer.resume();
        assert!(start.elapsed() < Duration::from_secs(120), "it was never stopped at the right point");
    }
}

#[track_caller]
fn assert_fails(result: Result<Value, Failure>, kind: &str, words: &str) {
    let failure = result.unwrap_err();
    assert!(failure.kind == kind && failure.message.contains(words), "{failure:?}");
}

/// Whether some process has the byte of the lock file that makes it the disk's writer.
fn has_writer(site: &Site) -> bool {
    let file = File::open(site.setup.folder.join("kvferry.lock")).unwrap();
    let mut lock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 1, l_len: 1, l_pid: 0 };
    // SAFETY: the command takes that struct.
    assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) }, 0);
    i32::from(lock.l_type) != libc::F_UNLCK
}

#[test]
fn while_a_stopped_process_has_the_index_every_call_ends_as_busy() {
    with_peers(|| {
        let (site, whole) = (Site::new(4 * MIB, 0), Shard::whole(SPACE));
        let (mut stopped, mut other, mut newcomer) = (site.open(), site.open(), Peer::start());
        stopped.send(&Call::Churn { seed: 1 });
        for is_killed in [false, true] {
            other.tell(&Call::Hold { space: 0, keys: Vec::from_iter(0..100), in_memory: false });
            stop_when(&mut stopped, || other.try_ask::<Value>(&Call::Stats).is_err());
            let calls = [
                Call::Put(whole, KEYS.into(), 1),
                Call::Get(whole, KEYS.into()),
                Call::Prefetch(whole, KEYS.into()),
                Call::Match(SPACE, KEYS.into()),
                Call::Contains(SPACE, KEYS.into()),
                Call::Hold { space: SPACE, keys: KEYS.into(), in_memory: true },
                Call::Remove(SPACE, KEYS.into()),
                Call::Clear(None),
                Call::Flush,
            ];
            calls.iter().for_each(|call| assert_fails(other.try_ask(call), "Busy", "continue it, or kill it"));
            other.tell(&Call::Release);
            if is_killed {
                assert_fails(newcomer.try_ask(&Call::Open(site.setup.clone())), "Busy", "stopped");
                assert_fails(other.try_ask(&Call::Close), "Busy", "stopped");
            } else {
                stopped.resume();
                eventually("it goes on", || other.try_ask::<Value>(&Call::Stats).is_ok());
            }
        }
        drop(stopped);
        other.tell(&Call::Open(site.setup.clone()));
        other.put(whole, KEYS, 1);
        other.check(whole, KEYS, 1);
    });
}

#[test]
fn the_others_take_over_from_a_process_that_is_killed_with_the_index() {
    with_peers(|| {
        let site = Site::new(16 * MIB, 0);
        let (mut victim, mut other) = (site.open(), site.open());
        victim.send(&Call::Churn { seed: 2 });
        stop_when(&mut victim, || other.try_ask::<Value>(&Call::Stats).is_err());
        victim.kill();
        other.tell(&Call::Clear(None));
        let (count, capacity) = (other.ask::<u32>(&Call::Fill(SPACE)), site.capacity(SPACE));
        assert!(count + 1 >= capacity, "it holds {count} keys, but a new store {capacity}");
    });
}

#[test]
fn while_the_disks_writer_is_stopped_the_others_go_on_from_memory() {
    with_peers(|| {
        let (site, whole) = (Site::new(8 * MIB, 16 * MIB), Shard::whole(SPACE));
        // Until it binds a space, the other process never writes the disk.
        let (mut writer, mut other) = (site.open(), site.open());
        writer.send(&Call::Churn { seed: 3 });
        stop_when(&mut writer, || has_writer(&site) && other.try_ask::<Value>(&Call::Stats).is_ok());
        other.put(whole, KEYS, 1);
        other.check(whole, KEYS, 1);
        assert_fails(other.try_ask(&Call::Flush), "Timeout", "the process that writes it is stopped");

        writer.kill();
        other.tell(&Call::Flush);
        other.kill();
        site.open().check(whole, KEYS, 1);
    });
}

#[test]
fn a_stopped_writer_keeps_its_room_and_holds_up_no_put_of_the_same_keys() {
    with_peers(|| {
        let (site, whole) = (Site::new(MIB, 0), Shard::whole(SPACE));
        let (mut writer, mut other) = (site.open(), site.open());
        writer.tell(&Call::BeginPut(whole, KEYS.into(), 1));
        stop_when(&mut writer, || other.try_ask::<Value>(&Call::Stats).is_ok());
        other.put(whole, &KEYS[..4], 2);
        other.check(whole, &KEYS[..4], 2);
        // Whatever the store lets go of is overwritten.
        other.tell(&Call::Fill(1));
        other.tell(&Call::Release);
        let missed: Outcomes = other.ask(&Call::Get(whole, KEYS[4..].into()));
        assert!(missed.iter().all(|outcome| outcome.as_ref().is_err_and(|failure| failure.kind == "NotFound")));

        writer.resume();
        writer.tell(&Call::FinishPut);
        other.check(whole, &KEYS[..4], 2);
        other.check(whole, &KEYS[4..], 1);
    });
}

#[test]
fn processes_that_are_paused_together_do_not_give_up_on_each_other() {
    with_peers(|| {
        let site = Site::new(4 * MIB, 0);
        let (mut first, mut second, mut probe) = (site.open(), site.open(), site.open());
        // Otherwise its own thread might give up on the first, as the probe does.
        stop_when(&mut second, || probe.try_ask::<Value>(&Call::Stats).is_ok());
        first.send(&Call::Churn { seed: 4 });
        stop_when(&mut first, || probe.try_ask::<Value>(&Call::Stats).is_err());
        second.resume();
        // It is stopped as it waits for the index, and goes on a little before the one that has that.
        second.send(&Call::Signalled { signal: libc::SIGSTOP, micros: 20_000, call: Box::new(Call::Stats) });
        second.wait_for_signal();
        std::thread::sleep(Duration::from_millis(2500));
        second.resume();
        std::thread::sleep(Duration::from_millis(20));
        first.resume();
        assert_eq!(second.answer::<Value>().err(), None);
        first.send(&Call::Release);
        assert_eq!(first.answer::<Tally>().unwrap().stalls, 0);
    });
}
