//! Creating, opening, locking and reserving real files.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::device::{Caching, Channel, Device};
use super::geometry::{Dimensions, Geometry};
use super::header::Header;
use super::volume::{Devices, Volume};
use super::{CreateOptions, OpenOptions};
use crate::error::{Error, Result, error, require};
use crate::memory::check_size_limit;

/// The right to write a file. It is a lock on the open file, so it also holds within one process, and the kernel
/// releases it when the process dies.
pub(super) struct WriteLock {
    file: Arc<File>,
    process: u32,
}

impl WriteLock {
    fn take(file: &Arc<File>, path: &Path) -> Result<Self> {
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return Err(error!(
                    Busy,
                    "another handle has it open for writing; close that one, open this one read-only, or give each \
                     process a file of its own"
                ));
            }
            Err(TryLockError::Error(cause)) => return Err(Error::io("cannot lock it", cause)),
        }
        let lock = Self { file: file.clone(), process: std::process::id() };
        check_same(file, fs::metadata(path))?;
        Ok(lock)
    }
}

impl Drop for WriteLock {
    fn drop(&mut self) {
        // Closing is not enough while a forked child shares the open file; and that child must not unlock it for us.
        if self.process == std::process::id() {
            let _ = self.file.unlock();
        }
    }
}

/// Makes a file with all of its space reserved. A file that it replaces stays whole until the new one is ready.
pub(super) fn create(path: &Path, dimensions: Dimensions, options: &CreateOptions<'_>) -> Result<Volume> {
    let header = Header::new(random()?, options.identity, dimensions)?;
    let geometry = Geometry::new(dimensions)?;
    // Whatever can fail comes before the old file is replaced.
    let first_generation = random()?;
    let replaced = match options.overwrite.then(|| fs::canonicalize(path)) {
        Some(Err(cause)) if cause.kind() != io::ErrorKind::NotFound => return Err(Error::io("cannot find it", cause)),
        found => found.and_then(io::Result::ok),
    };
    let _old = replaced.as_deref().map(|old| WriteLock::take(&open_regular(old, false)?, old)).transpose()?;
    let draft = match &replaced {
        Some(old) => old.with_file_name(format!(".kvferry-{:016x}", header.file_id)),
        None => path.to_owned(),
    };
    // A KV cache gives away the prompts behind it, so only its owner may read it.
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&draft);
    let file = Arc::new(file.map_err(|cause| match cause.kind() {
        io::ErrorKind::AlreadyExists => error!(InvalidArgument, "it exists already; open it, or ask to overwrite it"),
        _ => Error::io("cannot create it", cause),
    })?);
    let mut unfinished = Unfinished(Some(draft.clone()));
    let lock = WriteLock::take(&file, &draft)?;
    reserve(&file, geometry.file_bytes)?;
    let devices = devices(file, &draft, Some(lock), !options.buffered)?;
    devices.table.write(&header.encode(), 0).map_err(|cause| Error::io("cannot write its header", cause))?;
    devices.table.device().sync().map_err(|cause| Error::io("cannot flush its header", cause))?;
    if let Some(old) = &replaced {
        fs::rename(&draft, old).map_err(|cause| Error::io("cannot replace it", cause))?;
    }
    sync_folder(&draft).map_err(|cause| Error::io("cannot flush its folder", cause))?;
    unfinished.0 = None;
    Ok(Volume::new(devices, header, geometry, first_generation))
}

pub(super) fn open(path: &Path, options: &OpenOptions<'_>) -> Result<Volume> {
    let writable = !options.read_only;
    let file = open_regular(path, writable)?;
    let lock = writable.then(|| WriteLock::take(&file, path)).transpose()?;
    let length = file.metadata().map_err(|cause| Error::io("cannot read its size", cause))?.len();
    if writable {
        check_size_limit(length)?;
    }
    Volume::open(devices(file, path, lock, !options.buffered)?, length, options.identity, random()?)
}

/// Removes a file whose creation failed.
struct Unfinished(Option<PathBuf>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let Some(path) = &self.0 {
            let _ = fs::remove_file(path);
        }
    }
}

fn open_regular(path: &Path, writable: bool) -> Result<Arc<File>> {
    let failed = |cause| Error::io("cannot open it", cause);
    // Asked first, because opening a pipe would wait for its other end.
    require!(fs::metadata(path).map_err(failed)?.is_file(), "it is not a regular file");
    Ok(Arc::new(File::options().read(true).write(writable).open(path).map_err(failed)?))
}

/// Opens the file a second time for payloads: the small records need the page cache, which payloads should bypass.
fn devices(file: Arc<File>, path: &Path, lock: Option<WriteLock>, direct: bool) -> Result<Devices> {
    let writable = lock.is_some();
    let reopen = |flags| File::options().read(true).write(writable).custom_flags(flags).open(path);
    let (payload, caching) = match direct.then(|| reopen(libc::O_DIRECT)) {
        None => (reopen(0), Caching::Buffered),
        Some(Err(cause)) if matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP)) => {
            (reopen(0), Caching::Refused)
        }
        Some(payload) => (payload, Caching::Direct),
    };
    let payload = payload.map_err(|cause| Error::io("cannot open it", cause))?;
    check_same(&file, payload.metadata())?;
    // Reading ahead of the table would cache payloads, which each direct write must then evict. It is only a hint.
    let _ = rustix::fs::fadvise(&*file, 0, None, rustix::fs::Advice::Random);
    let table = Channel::new(file as Arc<dyn Device>, Caching::Buffered);
    Ok(Devices { table, payload: Arc::new(Channel::new(Arc::new(payload), caching)), writable, _lock: lock })
}

fn check_same(file: &File, other: io::Result<fs::Metadata>) -> Result<()> {
    let id = |found: io::Result<fs::Metadata>| {
        found.map(|found| (found.dev(), found.ino())).map_err(|cause| Error::io("cannot inspect it", cause))
    };
    match id(file.metadata())? == id(other)? {
        true => Ok(()),
        false => Err(error!(Busy, "it was replaced while it was being opened; try again")),
    }
}

fn reserve(file: &File, bytes: u64) -> Result<()> {
    check_size_limit(bytes)?;
    // A reservation that cannot succeed would first fill the disk for everyone else.
    if let Ok(disk) = rustix::fs::fstatvfs(file)
        && let free = disk.f_bfree.saturating_mul(disk.f_frsize)
        && disk.f_blocks > 0
        && bytes > free
    {
        return Err(error!(Io, "no space: it needs {bytes} bytes, but the disk has {free} free; use fewer blocks"));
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

/// Makes the file's name last through a power cut.
fn sync_folder(path: &Path) -> io::Result<()> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    match File::open(folder)?.sync_all() {
        // Some network file systems have no such call for folders.
        Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        result => result,
    }
}

fn random() -> Result<u64> {
    getrandom::u64().map_err(|cause| {
        Error::io("cannot get random bytes", io::Error::from_raw_os_error(cause.raw_os_error().unwrap_or(libc::EIO)))
    })
}
