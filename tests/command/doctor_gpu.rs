//! `kvferry doctor` on the simulated GPU, under a sysfs that each test writes.

use kvferry::DeviceInfo;
use serde_json::json;

use crate::report::{Report, skip};

/// Runs after `setup`, which has `$gpu`, `$slot` and `$nodes` for those folders of an empty sysfs, and the function
/// `link FOLDER current|max SPEED WIDTH`.
fn with_sysfs(setup: &str) -> Option<Report> {
    if !DeviceInfo::query(0).is_ok_and(|gpu| gpu.name == "Simulated GPU") {
        skip("it needs the simulated driver");
        return None;
    }
    Report::in_container(&format!(
        "mount -t tmpfs none /sys
        slot=/sys/devices/pci/port; gpu=$slot/ffff:ff:00.0; nodes=/sys/devices/system/node
        mkdir -p $gpu $nodes/node1 /sys/bus/pci/devices; ln -s $gpu /sys/bus/pci/devices
        link() {{ echo \"$3 GT/s PCIe\" > $1/$2_link_speed; echo $4 > $1/$2_link_width; }}
        {setup}"
    ))
}

#[test]
fn a_gpu_that_sysfs_says_nothing_of_is_still_found() {
    let Some(report) = with_sysfs("") else { return };
    assert_eq!(report.expect("gpu", "ok", "Simulated GPU")["pci_address"], "ffff:ff:00.0");
    report.expect("pcie", "note", "no PCIe link");
    report.expect("numa", "ok", "one NUMA node");
}

#[test]
fn a_link_is_held_against_the_best() {
    for (present, slot, level, words) in [
        ("32.0 16", "32.0 16", "ok", "PCIe 5 x16"),
        ("2.5 16", "32.0 16", "note", "idle"),
        ("32.0 8", "32.0 16", "warning", "reseat"),
        ("16.0 16", "16.0 16", "warning", "slot gives at most PCIe 4 x16"),
        ("32.0 4", "32.0 4", "warning", "slot gives at most PCIe 5 x4"),
        ("Unknown 16", "32.0 16", "note", "no PCIe link"),
        ("32.0 255", "32.0 16", "note", "no PCIe link"),
    ] {
        let setup = format!("link $gpu max 32.0 16; link $gpu current {present}; link $slot max {slot}");
        let Some(report) = with_sysfs(&setup) else { return };
        report.expect("pcie", level, words);
    }
    let report = with_sysfs("link $gpu max 16.0 16; link $gpu current 8 4").unwrap();
    let facts = json!({ "gpu": 0, "generation": 3, "width": 4, "best_generation": 4, "best_width": 16 });
    assert_eq!(*report.expect("pcie", "warning", ""), facts);
}

#[test]
fn the_node_of_a_gpu_is_held_against_the_allowed_cpus() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let first = (0..).find(|&cpu| allowed.is_set(cpu)).unwrap().to_string();
    for (node, cpus, level, words) in [
        (1, "0-4095,5000", "ok", "node 1"),
        (1, "5000-5003", "warning", "--cpunodebind=1"),
        (1, "", "warning", "with 0 of"),
        (1, &first, if allowed.count() > 1 { "note" } else { "ok" }, "with 1 of"),
        (-1, "0", "note", "does not say"),
    ] {
        let setup =
            format!("echo 0-1 > $nodes/online; echo {cpus} > $nodes/node1/cpulist; echo {node} > $gpu/numa_node");
        let Some(report) = with_sysfs(&setup) else { return };
        report.expect("numa", level, words);
    }
}
