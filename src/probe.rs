//! What `kvferry doctor` asks of the library's own code, so that the two cannot disagree about a machine.
//!
//! It is for the command, and no part of the stable interface.

use std::fs::File;
use std::io;
use std::sync::Arc;

use rustix::fs::fcntl_setfl;

use crate::error::{Error, Result, error};
use crate::io::channel::{Channel, open_direct};
use crate::{cuda, memory};

/// A bound on the memory of this process and its neighbours.
pub struct MemoryLimit {
    /// What it bounds, such as "this machine".
    pub holder: String,
    /// How to get more.
    pub remedy: &'static str,
    /// The bound.
    pub bytes: u64,
    /// What is left of it once the page cache is given up, and with no swap.
    pub room: u64,
}

/// The limits of this process's cgroups and of the machine.
pub fn memory_limits() -> Vec<MemoryLimit> {
    let (limits, _) = memory::limits_and_free_swap(None);
    let described = limits.into_iter().map(|limit| MemoryLimit {
        room: limit.bytes.saturating_sub(limit.used),
        holder: limit.holder,
        remedy: limit.remedy,
        bytes: limit.bytes,
    });
    described.collect()
}

/// Binds a page to a NUMA node, as an allocation would.
pub fn mbind(node: u32) -> io::Result<()> {
    memory::try_binding(node)
}

/// A GPU's PCI address as sysfs spells it, such as `0000:3b:00.0`.
pub fn pci_address(ordinal: u32) -> Result<String> {
    Ok(cuda::pci_address(ordinal)?.to_ascii_lowercase())
}

/// Makes a ring as a file would, and passes one operation through it, since a filter may refuse only that.
pub fn io_uring() -> io::Result<()> {
    let mut ring = crate::io::ring::create()?;
    // SAFETY: the operation refers to no memory.
    unsafe { ring.submission().push(&io_uring::opcode::Nop::new().build()) }.map_err(io::Error::other)?;
    ring.submit_and_wait(1)?;
    Ok(())
}

/// Overwrites the first page of `file` and reads it back, as a block file would. Tells whether that was direct I/O.
pub fn direct_io(file: &File) -> Result<bool> {
    #[repr(align(4096))]
    struct Page([u8; 4096]);

    let (written, mut read) = (Page([0xa5; 4096]), Page([0; 4096]));
    memory::check_size_limit(written.0.len() as u64)?;
    let (file, caching) = open_direct(|flags| {
        fcntl_setfl(file, flags).map_err(|cause| Error::io("cannot set its flags", cause))?;
        file.try_clone().map_err(|cause| Error::io("cannot duplicate its descriptor", cause))
    })?;
    let channel = Channel::new(Arc::new(file), caching);
    channel.write(&written.0, 0).map_err(|cause| Error::io("cannot write it", cause))?;
    channel.read(&mut read.0, 0).map_err(|cause| Error::io("cannot read it", cause))?;
    if read.0 != written.0 {
        return Err(error!(Corrupt, "it reads back other bytes than were written"));
    }
    Ok(channel.is_direct())
}
