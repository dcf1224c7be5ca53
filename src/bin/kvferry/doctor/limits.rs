//! The limits on this process's memory, files and descriptors.

use std::ptr::null_mut;

use kvferry::probe;
use rustix::mm::{MapFlags, MlockFlags, ProtFlags, mlock_with, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

use super::Finding;
use crate::{info, size};

/// A context's staging may take half of this, which leaves little for a pool.
const LEAST_ROOM_BYTES: u64 = 1 << 30;
/// The usual soft limit. Files, rings, shared pools and the CUDA driver all take descriptors.
const LEAST_DESCRIPTORS: u64 = 1024;

pub fn check() -> Vec<Finding> {
    let mut findings = Vec::from_iter(check_memory());
    findings.extend([check_huge_pages(), check_locked_memory(), check_file_size(), check_descriptors()]);
    findings
}

fn check_memory() -> Option<Finding> {
    let limit = probe::memory_limits().into_iter().min_by_key(|limit| limit.room)?;
    let (room, bytes) = (size::show(limit.room), size::show(limit.bytes));
    let message = format!("there is room for {room} in {}, which is limited to {bytes}", limit.holder);
    let finding = if limit.room < LEAST_ROOM_BYTES {
        Finding::warning("memory", message, limit.remedy)
    } else {
        Finding::ok("memory", message)
    };
    Some(finding.with("limit_bytes", limit.bytes).with("room_bytes", limit.room))
}

fn check_huge_pages() -> Finding {
    let mode = info::huge_pages("enabled");
    let finding = match mode.as_str() {
        "always" | "madvise" => Finding::ok("huge_pages", format!("private memory can have huge pages ({mode})")),
        _ => Finding::note(
            "huge_pages",
            format!("private memory gets no huge pages ({mode}), so large pools are slower to allocate and pin"),
            "on the host, write madvise to /sys/kernel/mm/transparent_hugepage/enabled",
        ),
    };
    finding.with("mode", mode)
}

fn check_locked_memory() -> Finding {
    let limit = getrlimit(Resource::Memlock).current;
    let finding = match limit {
        None => Finding::ok("locked_memory", "RLIMIT_MEMLOCK is unlimited"),
        Some(limit) if can_lock(limit.saturating_add(rustix::param::page_size() as u64)) => Finding::ok(
            "locked_memory",
            format!("RLIMIT_MEMLOCK is {}, but this process may lock more", size::show(limit)),
        ),
        Some(limit) => Finding::note(
            "locked_memory",
            format!("RLIMIT_MEMLOCK is {}, which bounds the memory that RDMA can register", size::show(limit)),
            "for transfers over RDMA, set `ulimit -l unlimited` (docker run --ulimit memlock=-1)",
        ),
    };
    finding.with("limit_bytes", limit)
}

/// Locks a range that is never touched, and so takes no memory. `CAP_IPC_LOCK` lifts the limit, but not from inside a
/// user namespace, so only a try can tell.
fn can_lock(bytes: u64) -> bool {
    let (bytes, flags) = (bytes as usize, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the kernel picks an address that nothing uses, and nothing else learns of it before it is unmapped.
    unsafe {
        let Ok(start) = mmap_anonymous(null_mut(), bytes, ProtFlags::READ, flags) else { return false };
        let locked = mlock_with(start, bytes, MlockFlags::ONFAULT).is_ok();
        _ = munmap(start, bytes);
        locked
    }
}

fn check_file_size() -> Finding {
    let limit = getrlimit(Resource::Fsize).current;
    let finding = match limit {
        None => Finding::ok("file_size", "RLIMIT_FSIZE is unlimited"),
        Some(limit) => Finding::warning(
            "file_size",
            format!("RLIMIT_FSIZE is {}, and no file or shared pool can be larger", size::show(limit)),
            "set `ulimit -f unlimited` (docker run --ulimit fsize=-1)",
        ),
    };
    finding.with("limit_bytes", limit)
}

fn check_descriptors() -> Finding {
    let limit = getrlimit(Resource::Nofile).current;
    let finding = match limit {
        None => Finding::ok("descriptors", "RLIMIT_NOFILE is unlimited"),
        Some(limit @ LEAST_DESCRIPTORS..) => Finding::ok("descriptors", format!("RLIMIT_NOFILE is {limit}")),
        Some(limit) => Finding::warning(
            "descriptors",
            format!("RLIMIT_NOFILE is only {limit}, and each file, shared pool and peer takes some descriptors"),
            format!("raise `ulimit -n` to {LEAST_DESCRIPTORS} or more (docker run --ulimit nofile=65536)"),
        ),
    };
    finding.with("limit", limit)
}
