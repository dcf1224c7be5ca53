//! Whether the host has room for memory that is about to be filled.
//!
//! Linux grants a mapping at once and charges for it page by page, so a pool that is too large does not fail: it wakes
//! the OOM killer. Only what cannot fit is refused here. A figure that cannot be read counts in the pool's favour.

use std::ffi::c_void;
use std::path::Path;

use rustix::param::page_size;

use super::{Tier, cgroup, numa};
use crate::error::{Result, error};

/// Smaller requests are not checked. Reading the limits would cost more than pinning them.
const LEAST_CHECKED_BYTES: u64 = 1 << 20;

/// A bound on the memory of this process and its neighbours.
pub(crate) struct Limit {
    /// What it bounds, such as "this machine".
    pub holder: String,
    pub remedy: &'static str,
    pub bytes: u64,
    /// Anonymous, shared and locked pages. The page cache is left out, since the kernel gives it up on demand.
    pub used: u64,
    /// How much more the holder may swap out, if the machine has that much swap.
    pub swap: u64,
}

impl Limit {
    fn check(&self, bytes: u64, tier: Tier, free_swap: u64) -> Result<()> {
        let Self { holder, remedy, bytes: limit, used, .. } = self;
        let mut room = limit.saturating_add(self.swap.min(free_swap)).saturating_sub(*used);
        if tier == Tier::Pinned {
            // Other pages can make way by going to swap, but these cannot go there themselves.
            room = room.min(*limit);
        }
        if bytes > room {
            return Err(error!(
                OutOfMemory,
                "{bytes} bytes of {tier} memory do not fit in {holder}, which is limited to {limit} bytes and uses \
                 {used} that cannot be reclaimed; ask for less, or {remedy}"
            ));
        }
        Ok(())
    }
}

/// A file of the kernel's with a name and a number on each line, such as `meminfo` or `memory.stat`.
pub(super) struct Figures(String);

impl Figures {
    pub fn read(path: impl AsRef<Path>) -> Self {
        Self(std::fs::read_to_string(path).unwrap_or_default())
    }

    /// In bytes, whichever unit the file uses.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.0.lines().find_map(|line| {
            let mut words = line.split_whitespace();
            words.find(|word| word.trim_end_matches(':') == name)?;
            let number: u64 = words.next()?.parse().ok()?;
            Some(if words.next() == Some("kB") { number.saturating_mul(1024) } else { number })
        })
    }

    pub fn sum(&self, names: [&str; 3]) -> u64 {
        names.into_iter().filter_map(|name| self.get(name)).fold(0, u64::saturating_add)
    }
}

/// Refuses `bytes` of new system or pinned memory that this process's cgroups, the NUMA node that the memory is bound
/// to, or the machine could not hold.
pub(crate) fn check_room(bytes: u64, tier: Tier, node: Option<u32>) -> Result<()> {
    if bytes < LEAST_CHECKED_BYTES {
        return Ok(());
    }
    let (limits, free_swap) = limits_and_free_swap(node);
    limits.iter().try_for_each(|limit| limit.check(bytes, tier, free_swap))
}

/// The limits of this process's cgroups, of `node` and of the machine, and the bytes of swap that are free.
pub(crate) fn limits_and_free_swap(node: Option<u32>) -> (Vec<Limit>, u64) {
    const USED: [&str; 3] = ["Active(anon)", "Inactive(anon)", "Unevictable"];
    let mut limits = cgroup::limits();
    if let Some(node) = node {
        let figures = Figures::read(numa::folder(node).join("meminfo"));
        limits.push(Limit {
            holder: format!("NUMA node {node}"),
            remedy: "leave numa_node unset",
            bytes: figures.get("MemTotal").unwrap_or(u64::MAX),
            used: figures.sum(USED),
            swap: u64::MAX,
        });
    }
    // The system call serves where /proc is not mounted.
    let (figures, system) = (Figures::read("/proc/meminfo"), rustix::system::sysinfo());
    let in_bytes = |units: u64| units.saturating_mul(system.mem_unit.into());
    limits.push(Limit {
        holder: "this machine".into(),
        remedy: "free some memory",
        bytes: figures.get("MemTotal").unwrap_or(in_bytes(system.totalram)),
        used: figures.sum(USED),
        swap: u64::MAX,
    });
    let free_swap = figures.get("SwapFree").unwrap_or(in_bytes(system.freeswap));
    (limits, free_swap)
}

/// Refuses to pin a mapped range if there is no room for those of its pages that are not in memory yet.
pub(super) fn check_room_to_pin(address: u64, bytes: u64) -> Result<()> {
    // Counting pages is slow, and needless if there is room for them all.
    if check_room(bytes, Tier::Pinned, None).is_ok() {
        return Ok(());
    }
    check_room(absent_bytes(address, bytes), Tier::Pinned, None)
}

fn absent_bytes(address: u64, bytes: u64) -> u64 {
    const PAGES_PER_CALL: usize = 4096;
    let (page, end) = (page_size(), (address + bytes) as usize);
    let (mut states, mut absent) = ([0u8; PAGES_PER_CALL], 0);
    for start in (address as usize / page * page..end).step_by(PAGES_PER_CALL * page) {
        let pages = (end - start).div_ceil(page).min(PAGES_PER_CALL);
        // SAFETY: the kernel checks the range, and writes one byte for each of its pages.
        if unsafe { libc::mincore(start as *mut c_void, pages * page, states.as_mut_ptr()) } == 0 {
            absent += states[..pages].iter().filter(|&&state| state & 1 == 0).count();
        }
    }
    (absent * page) as u64
}
