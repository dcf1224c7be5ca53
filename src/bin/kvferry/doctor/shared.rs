//! Memory that processes share: the System V segment of a store, and the memory files of shared pools.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::ptr::{null, null_mut};

use kvferry::probe;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::param::page_size;

use super::{Finding, read_number};
use crate::{info, size};

/// The inode that Linux gives the IPC namespace that it starts with.
const HOST_IPC_NAMESPACE: u64 = 0xEFFF_FFFF;

pub fn check() -> Vec<Finding> {
    vec![check_segment(), check_segment_limits(), check_huge_pages(), check_namespace(), check_memfd()]
}

fn check_segment() -> Finding {
    let Err((call, cause)) = try_segment() else {
        return Finding::ok("shared_memory", "a System V segment can be made and shared");
    };
    let remedy = match (call, cause.raw_os_error()) {
        ("shmget", Some(libc::EINVAL)) => "raise kernel.shmmax",
        ("shmget", Some(libc::ENOSPC)) => {
            "raise kernel.shmall and kernel.shmmni, or remove unused segments, which `ipcs -m` lists"
        }
        (_, Some(libc::ENOMEM)) => "free some memory",
        _ => {
            "run on a Linux kernel with System V IPC, and allow shmget, shmat, shmctl and shmdt in any seccomp profile"
        }
    };
    Finding::problem("shared_memory", format!("a store can have no System V segment: {call} failed: {cause}"), remedy)
}

/// Does with one page what a store and its client do. An error names the call that failed.
fn try_segment() -> Result<(), (&'static str, io::Error)> {
    check_removal().map_err(|cause| ("shmctl", cause))?;
    // SAFETY: it takes only numbers.
    let id = unsafe { libc::shmget(libc::IPC_PRIVATE, page_size(), libc::IPC_CREAT | 0o600) };
    if id < 0 {
        return Err(("shmget", io::Error::last_os_error()));
    }
    let first = Attachment::new(id);
    remove(id).map_err(|cause| ("shmctl", cause))?;
    let _first = first.map_err(|cause| ("shmat", cause))?;
    // Linux lets a segment be attached after it is marked for removal. A sandbox's kernel may not.
    Attachment::new(id).map_err(|cause| ("shmat after IPC_RMID", cause))?;
    Ok(())
}

/// Whether a segment could be removed, asked without making one that might then stay for good.
pub fn check_removal() -> io::Result<()> {
    match remove(-1) {
        // The call got as far as its bad id.
        Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        result => result,
    }
}

/// Marks a segment to go with its last attachment.
fn remove(id: i32) -> io::Result<()> {
    // SAFETY: this command reads no buffer.
    let status = unsafe { libc::shmctl(id, libc::IPC_RMID, null_mut()) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

struct Attachment(*mut libc::c_void);

impl Attachment {
    fn new(id: i32) -> io::Result<Self> {
        // SAFETY: the kernel picks an address that nothing uses.
        let address = unsafe { libc::shmat(id, null(), 0) };
        if address as isize == -1 { Err(io::Error::last_os_error()) } else { Ok(Self(address)) }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: the address came from `shmat`, and nothing refers to its memory.
        unsafe { libc::shmdt(self.0) };
    }
}

fn check_segment_limits() -> Finding {
    const CHECK: &str = "shared_limits";
    let (Some(shmmax), Some(shmall)) = (read_number("/proc/sys/kernel/shmmax"), read_number("/proc/sys/kernel/shmall"))
    else {
        return Finding::note(CHECK, "kernel.shmmax and kernel.shmall cannot be read", "look at them with `ipcs -lm`");
    };
    // `shmmax` counts the bytes of one segment, and `shmall` the pages of all.
    let page = page_size() as u64;
    let largest = shmmax.min(shmall.saturating_mul(page));
    let memory = probe::memory_limits().iter().map(|limit| limit.bytes).min().unwrap_or(0);
    let finding = if largest >= memory {
        Finding::ok(CHECK, "kernel.shmmax and kernel.shmall allow a segment as large as memory")
    } else {
        let (name, needed) = if largest == shmmax { ("shmmax", memory) } else { ("shmall", memory.div_ceil(page)) };
        let (largest, memory) = (size::show(largest), size::show(memory));
        Finding::warning(
            CHECK,
            format!("kernel.{name} holds a store's memory to {largest}, of the {memory} that this process may have"),
            format!("run `sysctl kernel.{name}={needed}` (docker run --sysctl kernel.{name}={needed})"),
        )
    };
    finding.with("largest_segment_bytes", largest.min(memory))
}

fn check_huge_pages() -> Finding {
    const CHECK: &str = "shared_huge_pages";
    let mode = info::huge_pages("shmem_enabled");
    let finding = match mode.as_str() {
        "always" | "within_size" | "advise" | "force" => {
            Finding::ok(CHECK, format!("shared memory can have huge pages ({mode})"))
        }
        _ => Finding::note(
            CHECK,
            format!("shared memory gets no huge pages ({mode}), so much of it is slower to fill and pin"),
            "on the host, write advise to /sys/kernel/mm/transparent_hugepage/shmem_enabled",
        ),
    };
    finding.with("mode", mode)
}

fn check_namespace() -> Finding {
    const CHECK: &str = "ipc_namespace";
    const REMEDY: &str = "put containers that share a store in one IPC namespace: one Kubernetes pod, or docker run \
                          --ipc=host or --ipc=container:NAME";
    let namespace = std::fs::metadata("/proc/self/ns/ipc").ok().map(|found| found.ino());
    let finding = match namespace {
        Some(HOST_IPC_NAMESPACE) => {
            Finding::ok(CHECK, "this is the host's IPC namespace; a container needs --ipc=host to share a store here")
        }
        Some(id) => {
            Finding::note(CHECK, format!("only processes in this IPC namespace ({id}) can share a store here"), REMEDY)
        }
        None => Finding::note(CHECK, "/proc does not show this process's IPC namespace", REMEDY),
    };
    finding.with("namespace", namespace)
}

fn check_memfd() -> Finding {
    let file = memfd_create("kvferry-doctor", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
    match file.and_then(|file| fcntl_add_seals(file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)) {
        Ok(()) => Finding::ok("memfd", "the sealed memory file of a shared pool can be made"),
        Err(cause) => Finding::problem(
            "memfd",
            format!("a shared pool can have no sealed memory file: {cause}"),
            "allow memfd_create and fcntl in the container's seccomp profile",
        ),
    }
}
