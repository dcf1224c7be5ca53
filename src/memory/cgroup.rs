//! The memory limits of this process's cgroup and of the groups above it, in either version of cgroups.

use std::path::{Component, Path, PathBuf};

use super::room::{Figures, Limit};

#[derive(Clone, Copy)]
enum Version {
    V1,
    V2,
}

/// Where a hierarchy, or a branch of it, can be seen.
struct Mount {
    /// The group that `folder` shows. In a container it may be the container's own.
    group: PathBuf,
    folder: PathBuf,
}

/// Every limit that this process can see, from its own group upwards.
pub(super) fn limits() -> Vec<Limit> {
    let mut limits = Vec::new();
    // A line reads "4:memory:/path" in version 1, and "0::/path" in version 2.
    for line in read_text("/proc/self/cgroup").lines() {
        let (version, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (Version::V2, group),
            [_, controllers, group] if lists_memory(controllers) => (Version::V1, group),
            _ => continue,
        };
        for (height, folder) in folders(version, Path::new(group)).iter().enumerate() {
            limits.extend(match version {
                Version::V1 if height > 0 && !counts_children(folder) => None,
                Version::V1 => limit_v1(folder),
                Version::V2 => limit_v2(folder),
            });
        }
    }
    limits
}

fn limit_v2(folder: &Path) -> Option<Limit> {
    let bytes = read_number(folder, "memory.max")?;
    let swapped = read_number(folder, "memory.swap.current").unwrap_or(0);
    Some(Limit {
        holder: format!("the cgroup {}", folder.display()),
        remedy: "raise the container's memory limit (memory.max)",
        bytes,
        used: Figures::read(folder.join("memory.stat")).sum(["active_anon", "inactive_anon", "unevictable"]),
        swap: read_number(folder, "memory.swap.max").unwrap_or(u64::MAX).saturating_sub(swapped),
    })
}

fn limit_v1(folder: &Path) -> Option<Limit> {
    let own = read_number(folder, "memory.limit_in_bytes")?;
    let figures = Figures::read(folder.join("memory.stat"));
    // This figure also covers the groups that lie above the mount, out of sight.
    let bytes = own.min(figures.get("hierarchical_memory_limit").unwrap_or(u64::MAX));
    let with_swap = figures.get("hierarchical_memsw_limit").unwrap_or(u64::MAX);
    Some(Limit {
        holder: format!("the cgroup {}", folder.display()),
        remedy: "raise the container's memory limit (memory.limit_in_bytes)",
        bytes,
        used: figures.sum(["total_active_anon", "total_inactive_anon", "total_unevictable"]),
        swap: with_swap.saturating_sub(bytes).saturating_sub(figures.get("total_swap").unwrap_or(0)),
    })
}

/// Older kernels let a version 1 group's limit bind its own processes alone.
fn counts_children(folder: &Path) -> bool {
    read_number(folder, "memory.use_hierarchy") != Some(0)
}

/// The folder of `group`, and then those of the groups above it, as far as they are mounted.
fn folders(version: Version, group: &Path) -> Vec<PathBuf> {
    // Such a group lies outside this process's cgroup namespace.
    if group.components().any(|part| part == Component::ParentDir) {
        return Vec::new();
    }
    for mount in mounts(version) {
        if let Ok(below) = group.strip_prefix(&mount.group) {
            return below.ancestors().map(|path| mount.folder.iter().chain(path).collect()).collect();
        }
    }
    Vec::new()
}

/// The mounts of the hierarchy that accounts for memory, or its usual place if none is listed.
fn mounts(version: Version) -> Vec<Mount> {
    let mut mounts = Vec::new();
    // A line reads "40 36 0:36 GROUP FOLDER rw,relatime - TYPE SOURCE OPTIONS".
    for line in read_text("/proc/self/mountinfo").lines() {
        let Some((place, kind)) = line.split_once(" - ") else { continue };
        let is_wanted = match (version, &kind.split(' ').collect::<Vec<_>>()[..]) {
            (Version::V1, ["cgroup", _, options]) => lists_memory(options),
            (Version::V2, ["cgroup2", ..]) => true,
            _ => false,
        };
        if is_wanted && let [_, _, _, group, folder, ..] = place.split(' ').collect::<Vec<_>>()[..] {
            mounts.push(Mount { group: unescape(group), folder: unescape(folder) });
        }
    }
    // The list includes mounts that later ones hide.
    mounts.retain(|mount| mount.folder.is_dir());
    if mounts.is_empty() {
        let folder = match version {
            Version::V1 => "/sys/fs/cgroup/memory",
            Version::V2 => "/sys/fs/cgroup",
        };
        mounts.push(Mount { group: "/".into(), folder: folder.into() });
    }
    mounts
}

/// `mountinfo` writes spaces and backslashes in octal, and the names of systemd's units have backslashes.
fn unescape(path: &str) -> PathBuf {
    path.replace(r"\040", " ").replace(r"\134", r"\").into()
}

fn lists_memory(names: &str) -> bool {
    names.split(',').any(|name| name == "memory")
}

/// Empty if the file cannot be read.
fn read_text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// `None` if the file is missing or says "max".
fn read_number(folder: &Path, name: &str) -> Option<u64> {
    read_text(folder.join(name)).trim().parse().ok()
}
