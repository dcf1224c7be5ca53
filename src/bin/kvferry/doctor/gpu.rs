//! The GPUs, and the PCIe link of each.

use std::fmt;
use std::path::{Path, PathBuf};

use kvferry::{DeviceInfo, DriverInfo, probe};

use super::{Finding, numa, read_number, read_setting};
use crate::size;

/// The gigatransfers a second of one lane, from generation 1 on.
const GENERATION_SPEEDS: [f64; 7] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0];

#[derive(Clone, Copy)]
struct Link {
    generation: usize,
    width: u64,
}

impl Link {
    /// The `current` or `max` link of the PCI device that sysfs describes in `device`.
    fn read(device: &Path, which: &str) -> Option<Self> {
        // It reads "16.0 GT/s PCIe", "8 GT/s" or "Unknown".
        let speed = read_setting(device.join(format!("{which}_link_speed")))?;
        let speed: f64 = speed.split(' ').next()?.parse().ok()?;
        let generation = 1 + GENERATION_SPEEDS.iter().position(|&known| known == speed)?;
        // A device that has no real link gives 0, 63 or 255.
        let width = read_number(device.join(format!("{which}_link_width"))).filter(|width| (1..=32).contains(width))?;
        Some(Self { generation, width })
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PCIe {} x{}", self.generation, self.width)
    }
}

pub fn check() -> Vec<Finding> {
    let count = match DriverInfo::query() {
        Ok(driver) if driver.devices > 0 => driver.devices,
        Ok(_) => return vec![no_gpu("the driver shows none")],
        Err(error) => return vec![no_gpu(error.message())],
    };
    let mut findings = Vec::new();
    for ordinal in 0..count {
        findings.extend(check_gpu(ordinal).into_iter().map(|finding| finding.with("gpu", ordinal)));
    }
    findings
}

fn no_gpu(cause: &str) -> Finding {
    // The library's own remedy follows its semicolon.
    let cause = cause.split("; ").next().unwrap_or(cause);
    Finding::warning(
        "gpu",
        format!("there is no GPU to use, so only host memory and files work: {cause}"),
        "install an NVIDIA driver for CUDA 12.4 or later, give a container its GPUs (docker run --gpus all), and \
         check CUDA_VISIBLE_DEVICES",
    )
}

fn check_gpu(ordinal: u32) -> Vec<Finding> {
    let gpu = match DeviceInfo::query(ordinal) {
        Ok(gpu) => gpu,
        Err(error) => {
            let message = format!("the driver shows GPU {ordinal}, but cannot describe it: {error}");
            return vec![Finding::problem("gpu", message, "see what nvidia-smi and the kernel's log say of it")];
        }
    };
    let address = probe::pci_address(ordinal).ok();
    let device = address.as_ref().map(|address| PathBuf::from("/sys/bus/pci/devices").join(address));
    let found = Finding::ok("gpu", format!("GPU {ordinal} is {}, with {}", gpu.name, size::show(gpu.memory_bytes)));
    // The kernel writes -1 for a device that is near no node.
    let node = device.as_ref().and_then(|device| read_number(device.join("numa_node")));
    vec![
        found.with("name", gpu.name).with("memory_bytes", gpu.memory_bytes).with("pci_address", address),
        device.and_then(|device| check_link(ordinal, &device)).unwrap_or_else(|| unknown_link(ordinal)),
        numa::check_gpu(ordinal, node),
    ]
}

fn check_link(ordinal: u32, device: &Path) -> Option<Finding> {
    let (present, best) = (Link::read(device, "current")?, Link::read(device, "max")?);
    // In sysfs, a device lies in the folder of the port that it is plugged into.
    let slot = Link::read(&device.join(".."), "max");
    let state = format!("GPU {ordinal} runs at {present}, and its best is {best}");
    let finding = if present.generation >= best.generation && present.width >= best.width {
        Finding::ok("pcie", format!("GPU {ordinal} runs at {present}, its best"))
    } else if let Some(slot) = slot
        && (slot.generation < best.generation || slot.width < best.width)
    {
        Finding::warning(
            "pcie",
            format!("{state}, but its slot gives at most {slot}"),
            format!("move it to a slot of {best}, or see whether the firmware's settings hold this one back"),
        )
    } else if present.width < best.width {
        Finding::warning("pcie", state, "reseat the card and any riser, and see whether the slot shares its lanes")
    } else {
        Finding::note(
            "pcie",
            format!("{state}; an idle GPU slows its link to save power"),
            "look again while `kvferry bench --case offload` runs, and if it is still slow, check the firmware's PCIe \
             settings",
        )
    };
    let finding = finding.with("generation", present.generation).with("width", present.width);
    Some(finding.with("best_generation", best.generation).with("best_width", best.width))
}

fn unknown_link(ordinal: u32) -> Finding {
    Finding::note(
        "pcie",
        format!("sysfs shows no PCIe link for GPU {ordinal}, as in many virtual machines"),
        "measure the link with `kvferry bench --case offload --case onboard`",
    )
}
