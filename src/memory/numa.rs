//! Binding host memory to a NUMA node, where the system allows it.

use std::io;
use std::path::{Path, PathBuf};

use super::host::Mapping;
use crate::error::{Error, Result, error, require};

const MAX_NODES: u32 = 1024;
const NODES_FOLDER: &str = "/sys/devices/system/node";

/// What came of a request for a node.
pub(super) enum Binding {
    Bound(u32),
    /// The node exists, but the system binds no memory. It holds a warning for the log.
    Refused(String),
}

/// Where the kernel describes `node`.
pub(super) fn folder(node: u32) -> PathBuf {
    Path::new(NODES_FOLDER).join(format!("node{node}"))
}

/// A kernel without NUMA lists no nodes, and has just node 0.
fn exists(node: u32) -> bool {
    if Path::new(NODES_FOLDER).exists() { folder(node).exists() } else { node == 0 }
}

/// Makes the pages of a mapping that has not been touched come from `node`.
pub(super) fn bind(address: u64, bytes: u64, node: u32) -> Result<Binding> {
    require!(node < MAX_NODES, "numa_node is {node}, but nodes are numbered below {MAX_NODES}");
    let Err(cause) = mbind(address, bytes, node) else { return Ok(Binding::Bound(node)) };
    let no_such_node = || error!(InvalidArgument, "numa_node is {node}, but this process may use no such node");
    let remedy = match cause.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => "give the container CAP_SYS_NICE, or allow mbind in its seccomp profile",
        Some(libc::ENOSYS) => "run on a kernel with NUMA, and allow mbind in any seccomp profile",
        Some(libc::EINVAL) => return Err(no_such_node()),
        _ => return Err(Error::io(format_args!("binding memory to NUMA node {node}"), cause)),
    };
    if !exists(node) {
        return Err(no_such_node());
    }
    Ok(Binding::Refused(format!(
        "numa_node is {node}, but the memory may come from any node, since mbind is refused: {cause}; {remedy}, or \
         leave numa_node unset"
    )))
}

/// Asks the kernel to bind a page to `node`, and keeps nothing.
pub(crate) fn try_binding(node: u32) -> io::Result<()> {
    if node >= MAX_NODES {
        return Err(io::Error::from_raw_os_error(libc::EINVAL));
    }
    let page = Mapping::new(1, 1, None).map_err(io::Error::other)?;
    mbind(page.address(), 1, node)
}

fn mbind(address: u64, bytes: u64, node: u32) -> io::Result<()> {
    let mut mask = [0u64; MAX_NODES as usize / 64];
    mask[node as usize / 64] = 1 << (node % 64);
    let (policy, bits) = (libc::MPOL_BIND as u64, u64::from(MAX_NODES) + 1);
    // SAFETY: a policy changes no byte of the range, and the kernel reads one bit fewer of the mask than it is told.
    let status = unsafe { libc::syscall(libc::SYS_mbind, address, bytes, policy, mask.as_ptr(), bits, 0u64) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
