//! Making a new block file, whole, before it gets its name.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use super::draft::Draft;
use super::geometry::{Dimensions, Geometry};
use super::header::Header;
use super::open::{Table, devices, random};
use super::options::CreateOptions;
use super::volume::Volume;
use crate::error::{Error, Result, error};
use crate::memory::check_size_limit;

/// Makes a file with all of its space reserved. Nothing at `path` changes until the draft is published.
pub(super) fn create(path: &Path, dimensions: Dimensions, options: &CreateOptions<'_>) -> Result<(Volume, Draft)> {
    let header = Header::new(random()?, options.identity, dimensions)?;
    let geometry = Geometry::new(dimensions)?;
    let draft = Draft::begin(path, options.overwrite)?;
    reserve(draft.file.file(), geometry.file_bytes)?;
    let devices = devices(Table::Writer(draft.file.clone()), &draft.path(), !options.buffered)?;
    devices.table.write(&header.encode(), 0).map_err(|cause| Error::io("cannot write its header", cause))?;
    devices.table.device().sync().map_err(|cause| Error::io("cannot flush its header", cause))?;
    Ok((Volume::new(devices, header, geometry, random()?), draft))
}

fn reserve(file: &File, bytes: u64) -> Result<()> {
    check_size_limit(bytes)?;
    // A reservation that cannot succeed would first fill the disk for everyone else.
    if let Ok(disk) = rustix::fs::fstatvfs(file)
        && let free = disk.f_bfree.saturating_mul(disk.f_frsize)
        && disk.f_blocks > 0
        && bytes > free
    {
        let full = error!(Io, "no space: it needs {bytes} bytes, but the disk has {free} free; use fewer blocks");
        return Err(full.with_errno(libc::ENOSPC));
    }
    loop {
        // SAFETY: the descriptor is open, and no memory is passed.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, bytes as libc::off_t) } {
            0 => return Ok(()),
            libc::EINTR => {}
            code => return Err(Error::io(format!("cannot reserve {bytes} bytes"), io::Error::from_raw_os_error(code))),
        }
    }
}
