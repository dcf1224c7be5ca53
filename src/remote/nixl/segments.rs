//! Closes the System V segments that UCX makes to everyone but this user.
//!
//! UCX makes them with mode 0660, and has no setting for that. Its `sysv` transport cannot be left out either: NIXL
//! passes no list, so `TLS` can exclude only one transport, and the user's `UCX_TLS` overrides it. Our settings keep
//! traffic out of the segments, but they are still a worker's receive queue, which obeys whoever writes to it.

use std::collections::BTreeSet;
use std::ffi::c_int;

/// Runs `start`, and makes private the segments that UCX made meanwhile.
pub(super) fn made_private<T>(start: impl FnOnce() -> T) -> T {
    let before = attached();
    let result = start();
    for &id in attached().difference(&before) {
        make_private(id);
    }
    result
}

/// The ids of the segments without a key that this process has attached.
fn attached() -> BTreeSet<c_int> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    // The id stands in the place of the inode.
    let id_in = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, _, _, id, "/SYSV00000000", ..] => id.parse().ok(),
        _ => None,
    };
    String::from_utf8_lossy(&maps).lines().filter_map(id_in).collect()
}

fn make_private(id: c_int) {
    /// UCX's mode, and the flag of a segment that ends with its last user. Another thread's segments are left alone
    /// unless they look just the same.
    const AS_UCX_LEAVES_IT: u32 = 0o1660;
    // SAFETY: the struct is plain data, which the first call fills in and the second reads.
    unsafe {
        let mut status: libc::shmid_ds = std::mem::zeroed();
        if libc::shmctl(id, libc::IPC_STAT, &mut status) == 0
            && status.shm_cpid == libc::getpid()
            && u32::from(status.shm_perm.mode) == AS_UCX_LEAVES_IT
        {
            status.shm_perm.mode = 0o600;
            libc::shmctl(id, libc::IPC_SET, &mut status);
        }
    }
}
