//! Who can open a store together with whom.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use rustix::process::geteuid;

use crate::calls::{Call, Setup};
use crate::common::rig::{MIB, eventually, skip};
use crate::peer::{Peer, Site, segments, with_peers};
use crate::values::Shard;

const SPACE: usize = 2;
const KEYS: &[u32] = &[0, 1, 2, 3];

/// A command that runs another in new namespaces, unless that is not allowed here.
fn unshare<'a>(arguments: &[&'a str]) -> Option<Vec<&'a str>> {
    let start: &[_] = if geteuid().is_root() { &["unshare"] } else { &["unshare", "--map-root-user"] };
    let words = [start, arguments].concat();
    let works = Command::new(words[0]).args(&words[1..]).arg("true").output().is_ok_and(|end| end.status.success());
    if works { Some(words) } else { skip("it needs `unshare`, and the right to make namespaces") }
}

#[test]
fn many_processes_open_a_new_folder_at_once() {
    with_peers(|| {
        let mut peers = [(); 12].map(|()| Peer::start());
        for _ in 0..5 {
            let site = Site::new(4 * MIB, 4 * MIB);
            peers.iter_mut().for_each(|peer| peer.send(&Call::Open(site.setup.clone())));
            peers.iter_mut().for_each(|peer| assert_eq!(peer.answer(), Ok(Vec::<String>::new())));
            (0..).zip(&mut peers).for_each(|(key, peer)| peer.put(Shard::whole(SPACE), &[key], 1));
            peers.iter_mut().for_each(|peer| peer.check(Shard::whole(SPACE), &Vec::from_iter(0..12), 1));
            assert_eq!(peers[0].segment().attached, 12);
            peers.iter_mut().for_each(|peer| peer.send(&Call::Close));
            peers.iter_mut().for_each(|peer| assert_eq!(peer.answer(), Ok(())));
            assert_eq!(site.open().stats()["keys"], 12);
        }
    });
}

#[test]
fn containers_with_their_own_process_ids_and_a_tiny_dev_shm_share_a_store() {
    with_peers(|| {
        let mount = "mount -t tmpfs -o size=4k none /dev/shm && exec \"$@\"";
        let Some(container) = unshare(&["--pid", "--kill-child", "--mount-proc", "sh", "-c", mount, "sh"]) else {
            return;
        };
        // Each is process 1.
        let (site, whole) = (Site::new(2 * MIB, 0), Shard::whole(SPACE));
        let [mut first, mut second] = [(); 2].map(|()| Peer::start_under(&container).opening(&site.setup));
        first.put(whole, KEYS, 1);
        second.check(whole, KEYS, 1);
        let capacity: u32 = first.ask(&Call::Fill(SPACE));
        assert_eq!(second.ask::<u32>(&Call::Fill(3)), 0, "the first one's holds were not kept");

        first.kill();
        eventually("the first one's holds have ended", || second.ask::<u32>(&Call::Fill(3)) >= capacity / 8);
        let id = second.segment().id;
        second.kill();
        eventually("the segment is gone", || segments().iter().all(|row| row.id != id));
    });
}

#[test]
fn a_process_in_another_ipc_namespace_is_told_the_remedy() {
    with_peers(|| {
        let Some(container) = unshare(&["--ipc"]) else { return };
        let (site, whole) = (Site::new(4 * MIB, 4 * MIB), Shard::whole(SPACE));
        let (mut first, mut apart) = (site.open(), Peer::start_under(&container));
        first.put(whole, KEYS, 1);
        let failure = apart.try_ask::<Vec<String>>(&Call::Open(site.setup.clone())).unwrap_err();
        assert!(failure.kind == "Unsupported" && failure.message.contains("--ipc=host"), "{failure:?}");
        site.open().check(whole, KEYS, 1);

        first.tell(&Call::Close);
        apart.opening(&site.setup).check(whole, KEYS, 1);
    });
}

#[test]
fn the_folder_the_files_and_the_memory_are_private_whatever_the_umask() {
    with_peers(|| {
        let site = Site::new(4 * MIB, 4 * MIB);
        let mut peer = Peer::start_under(&["sh", "-c", "umask 0 && exec \"$@\"", "sh"]).opening(&site.setup);
        peer.put(Shard::whole(SPACE), KEYS, 1);
        peer.tell(&Call::Flush);
        let (user, segment) = (geteuid().as_raw(), peer.segment());
        assert_eq!((segment.mode & 0o777, segment.owner), (0o600, user));
        let access = |found: std::fs::Metadata| (found.mode() & 0o777, found.uid());
        assert_eq!(access(site.setup.folder.metadata().unwrap()), (0o700, user));
        let files = site.setup.folder.read_dir().unwrap().map(|file| access(file.unwrap().metadata().unwrap()));
        assert_eq!(files.collect::<Vec<_>>(), [(0o600, user); 3]);
    });
}

#[test]
fn other_budgets_give_a_warning_while_others_have_it_open() {
    with_peers(|| {
        let site = Site::new(4 * MIB, 8 * MIB);
        let (mut first, mut second) = (site.open(), Peer::start());
        let other = Setup { memory_bytes: 2 * MIB, disk_bytes: 16 * MIB, ..site.setup.clone() };
        let budgets = |peer: &mut Peer| ["memory_budget_bytes", "disk_budget_bytes"].map(|name| peer.stats()[name]);
        let [warning]: [String; 1] = second.ask(&Call::Open(other.clone()));
        assert!(warning.contains("their budgets stand: memory_bytes=4194304, disk_bytes=8388608"), "{warning}");
        assert_eq!(budgets(&mut second), [4 * MIB, 8 * MIB]);

        first.tell(&Call::Close);
        second.tell(&Call::Close);
        assert_eq!(budgets(&mut second.opening(&other)), [2 * MIB, 16 * MIB]);
    });
}
