//! `kvferry info`.

use kvferry::{DeviceInfo, DriverInfo, VERSION};
use serde_json::json;

use crate::{Result, say};

/// The threads that this process may run at once.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The first GPU, or why there is none.
pub fn first_gpu() -> kvferry::Result<DeviceInfo> {
    DeviceInfo::query(0)
}

/// The mode of transparent huge pages under `setting`: `enabled` for private memory, or `shmem_enabled` for shared.
pub fn huge_pages(setting: &str) -> String {
    let modes = std::fs::read_to_string(format!("/sys/kernel/mm/transparent_hugepage/{setting}")).unwrap_or_default();
    modes.split(['[', ']']).nth(1).unwrap_or("unavailable").to_owned()
}

pub fn run(json: bool) -> Result {
    let driver = DriverInfo::query();
    let gpus = (0..driver.as_ref().map_or(0, |driver| driver.devices))
        .map(DeviceInfo::query)
        .collect::<kvferry::Result<Vec<_>>>()?;
    let cuda = |driver: &DriverInfo| format!("{}.{}", driver.version / 1000, driver.version % 1000 / 10);
    let capability = |gpu: &DeviceInfo| format!("{}.{}", gpu.compute_capability / 10, gpu.compute_capability % 10);
    let io_uring = io_uring::IoUring::new(1).is_ok();
    if json {
        let describe = |gpu: &DeviceInfo| json!({ "name": gpu.name, "memory_bytes": gpu.memory_bytes, "multiprocessors": gpu.multiprocessors, "compute_capability": capability(gpu) });
        return say(json!({
            "version": VERSION,
            "cores": cores(),
            "huge_pages": huge_pages("enabled"),
            "io_uring": io_uring,
            "driver": driver.as_ref().ok().map(|driver| json!({ "cuda": cuda(driver), "batch_copy": driver.batch_copy })),
            "no_gpu_because": driver.as_ref().err().map(ToString::to_string),
            "devices": gpus.iter().map(describe).collect::<Vec<_>>(),
        }));
    }
    let yes = |has: bool| if has { "yes" } else { "no" };
    say(format_args!("kvferry {VERSION}"))?;
    say(format_args!("host    {} cores, huge pages: {}, io_uring: {}", cores(), huge_pages("enabled"), yes(io_uring)))?;
    match &driver {
        Ok(driver) => say(format_args!("driver  CUDA {}, batch copies: {}", cuda(driver), yes(driver.batch_copy)))?,
        Err(error) => say(format_args!("driver  none: {error}"))?,
    }
    for (ordinal, gpu) in gpus.iter().enumerate() {
        let (name, gib, multiprocessors) = (&gpu.name, gpu.memory_bytes >> 30, gpu.multiprocessors);
        say(format_args!(
            "GPU {ordinal}   {name}, {gib} GiB, {multiprocessors} multiprocessors, compute capability {}",
            capability(gpu)
        ))?;
    }
    say(format_args!("tiers   system, file{}", if gpus.is_empty() { "" } else { ", pinned, device" }))
}
