//! Opening real files.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::OFlags;

use super::draft;
use super::lock::{LockedFile, check_not_locked_out, check_regular, check_same};
use super::options::OpenOptions;
use super::volume::{Devices, Volume};
use crate::error::{Error, Result};
use crate::io::channel::{Caching, Channel, Device, open_direct};
use crate::memory::check_size_limit;
use crate::sync::UninheritedFile;

pub(super) fn open(path: &Path, options: &OpenOptions<'_>) -> Result<Volume> {
    check_regular(path)?;
    let failed = |cause| Error::io("cannot open it", cause);
    let table = if options.read_only {
        Table::Reader(File::open(path).map_err(failed)?)
    } else {
        let file = UninheritedFile::open(File::options().read(true).write(true), path).map_err(failed)?;
        Table::Writer(Arc::new(LockedFile::take(file)?))
    };
    let length = table.file().metadata().map_err(|cause| Error::io("cannot read its size", cause))?.len();
    if !options.read_only {
        check_size_limit(length)?;
        draft::remove_abandoned_beside(path);
    }
    Volume::open(devices(table, path, !options.buffered)?, length, options.identity, random()?)
}

/// The descriptor for a file's header and table.
pub(super) enum Table {
    Reader(File),
    Writer(Arc<LockedFile>),
}

impl Table {
    fn file(&self) -> &File {
        match self {
            Self::Reader(file) => file,
            Self::Writer(locked) => locked.file(),
        }
    }
}

/// Opens the file a second time for payloads: the small records need the page cache, which payloads should bypass.
pub(super) fn devices(table: Table, path: &Path, direct: bool) -> Result<Devices> {
    let writable = matches!(table, Table::Writer(_));
    let reopen = |flags: OFlags| {
        let opened = File::options().read(true).write(writable).custom_flags(flags.bits() as i32).open(path);
        opened.map_err(|cause| Error::io("cannot open it", cause))
    };
    let (payload, caching) = if direct { open_direct(reopen)? } else { (reopen(OFlags::empty())?, Caching::Buffered) };
    check_same(table.file(), payload.metadata())?;
    check_not_locked_out(&payload)?;
    // Reading ahead of the table would cache payloads, which each direct write must then evict. It is only a hint.
    let _ = rustix::fs::fadvise(table.file(), 0, None, rustix::fs::Advice::Random);
    let found = payload.metadata().map_err(|cause| Error::io("cannot inspect it", cause))?;
    let table: Arc<dyn Device> = match table {
        Table::Reader(file) => Arc::new(file),
        Table::Writer(locked) => locked,
    };
    Ok(Devices {
        table: Arc::new(Channel::new(table, Caching::Buffered)),
        payload: Arc::new(Channel::new(Arc::new(payload), caching)),
        writable,
        inode: found.ino() ^ found.dev().rotate_left(32),
        page_bytes: found.blksize().max(rustix::param::page_size() as u64),
    })
}

pub(super) fn random() -> Result<u64> {
    getrandom::u64().map_err(|cause| {
        let errno = cause.raw_os_error().unwrap_or(libc::EIO);
        Error::io("cannot get random bytes", std::io::Error::from_raw_os_error(errno))
    })
}
