//! A link that drops: a veth pair between two network namespaces that the test makes for itself.

use std::process::Command;
use std::time::{Duration, Instant};

use kvferry::remote::Access;
use kvferry::{ErrorKind, Tier};

use crate::faults::{assert_only_the_first_part_arrived, connect, shape, stall_midway};
use crate::peer::{Kind, Peer, Request, is_rerun, rerun_under};
use crate::pools::assert_holds_first_contents;
use crate::{DEVICE, PATIENCE, agent, assert_fails, copy, host, skip};

/// Starts a program in namespaces of its own. UCX finds its devices in `/sys`, which shows those of its mounter.
const ISOLATED: [&str; 8] = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", PREPARE, "sh"];
const PREPARE: &str = r#"mount -t sysfs sysfs /sys && ip link set lo up && exec "$@""#;
const FAR_MAC: &str = "02:00:00:00:00:02";

fn run(command: &str) {
    assert!(Command::new("sh").args(["-c", command]).status().unwrap().success(), "{command}");
}

fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(Some(start.elapsed()) < PATIENCE, "it never came to hold");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_dropped_link_fails_by_position_spares_other_peers_and_can_come_back() {
    let Some(_) = agent(None) else { return };
    let probe = Command::new(ISOLATED[0]).args(&ISOLATED[1..]).args(["ip", "link", "add", "type", "veth"]).output();
    match probe {
        Ok(probe) if probe.status.success() => {
            assert!(rerun_under(&ISOLATED, "links::in_a_namespace").env(DEVICE, "wire").status().unwrap().success());
        }
        _ => skip(false, &"it needs unshare, nsenter, ip, and the right to make network namespaces and a veth pair"),
    }
}

#[test]
#[ignore = "the test above runs it, in namespaces of its own"]
fn in_a_namespace() {
    if !is_rerun() {
        return;
    }
    // In this user namespace, so that the link can be put there.
    let peer = Peer::start_under(&[&ISOLATED[..1], &ISOLATED[2..]].concat());
    let far_ip = |arguments: &str| run(&format!("nsenter --target {} --net ip {arguments}", peer.id()));
    // Any answer shows that the peer is in its namespace.
    peer.ask(Request::CloseAgent);
    run(&format!("ip link add wire up type veth peer name wire address {FAR_MAC} netns {}", peer.id()));
    // With no ARP to fail, packets vanish without a word.
    run(&format!("ip address add 192.0.2.1/24 dev wire && ip neighbour add 192.0.2.2 lladdr {FAR_MAC} dev wire"));
    far_ip("address add 192.0.2.2/24 dev wire");
    far_ip("link set wire up");
    for root in [String::new(), format!("/proc/{}/root", peer.id())] {
        eventually(|| std::fs::read_to_string(format!("{root}/sys/class/net/wire/operstate")).unwrap() == "up\n");
    }
    let timeout = Some(Duration::from_secs(3));
    let (agent, late, context, far) = (agent(timeout).unwrap(), agent(timeout).unwrap(), host(), shape(1));
    let descriptor = peer.export(&far, Kind::Served, Access::Writable);
    let imported = descriptor.import(&context, Some(&agent)).unwrap();
    let ((_other, healthy), one) = (connect(&context, &agent, &shape(3)), far.blocks([0]));
    for reading in [true, false] {
        // The same bytes as the peer's, so that a write that lands late changes nothing.
        let twin = far.allocate(&context, Tier::System);
        let (src, dst) = if reading { (&imported, &twin) } else { (&twin, &imported) };
        let transfer = stall_midway(&context, || far_ip("link set wire down"), src, dst);
        assert_holds_first_contents(&context, &shape(3), &healthy);
        assert_only_the_first_part_arrived(&transfer, ErrorKind::Remote, "cut off");
        far_ip("link set wire up");
        eventually(|| copy(&context, one.of(&imported), one.of(&twin)).is_ok());
        assert_holds_first_contents(&context, &far, &imported);
    }

    // A new connection keeps the timeout too, where the kernel would try for minutes.
    far_ip("link set wire down");
    assert_fails(descriptor.import(&context, Some(&late)), ErrorKind::Remote, "has not answered in 3s");
    far_ip("link set wire up");
    eventually(|| descriptor.import(&context, Some(&late)).is_ok());
}
