//! A store's folder, and the files in it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, OFlags, StatxFlags, statvfs, statx};

use super::format::{HEADER_BYTES, RECORD_BYTES, Record, SECTOR_BYTES, State};
use crate::error::{Error, Result, error, require};
use crate::io::channel::{Caching, Device, is_refusal};
use crate::memory::check_size_limit;
use crate::sync::UninheritedFile;

pub(crate) const LOCK: &str = "kvferry.lock";
pub(crate) const INDEX: &str = "kvferry.index";
pub(crate) const BLOCKS: &str = "kvferry.blocks";
const NEW_INDEX: &str = "kvferry.index.new";
/// What a folder that is a file system's root starts with.
const LOST_AND_FOUND: &str = "lost+found";
/// Where the engines' plug-ins remember the hashes of checkpoints.
const WEIGHTS: &str = "kvferry.weights";

pub(crate) struct Folder(PathBuf);

/// A file that the index's locks are on too.
pub(crate) struct SharedFile(pub Arc<UninheritedFile>);

impl Device for SharedFile {
    fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        Device::read(&**self.0, bytes, offset)
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        Device::write(&**self.0, bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync()
    }

    fn leave_direct(&self) -> io::Result<()> {
        self.0.leave_direct()
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.0.as_raw_fd())
    }
}

impl Folder {
    /// Refuses a folder that holds something else, and no store. It need not exist yet.
    pub fn new(path: &Path) -> Result<Self> {
        let folder = Self(std::path::absolute(path).map_err(|cause| Error::io("cannot find it", cause))?);
        let entries = match fs::read_dir(&folder.0) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(folder),
            Err(cause) if cause.kind() == io::ErrorKind::NotADirectory => {
                return Err(error!(InvalidArgument, "it is a file, or lies in one; name a new or empty folder"));
            }
            entries => entries.map_err(|cause| Error::io("cannot list it", cause))?,
        };
        let is_ours = |name: &std::ffi::OsString| {
            [LOCK, INDEX, BLOCKS, NEW_INDEX, LOST_AND_FOUND, WEIGHTS].iter().any(|ours| name == ours)
        };
        match entries.filter_map(|entry| Some(entry.ok()?.file_name())).find(|name| !is_ours(name)) {
            Some(name) if !folder.has_store()? => {
                Err(error!(InvalidArgument, "the folder holds {name:?}, and no store; name a new or empty folder"))
            }
            _ => Ok(folder),
        }
    }

    /// `None` only if the file is not there. One that cannot be examined must not be taken for lost, and replaced.
    pub fn length_of(&self, name: &str) -> Result<Option<u64>> {
        match fs::symlink_metadata(self.0.join(name)) {
            Ok(found) => Ok(Some(found.len())),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::io(format_args!("cannot examine {name}"), cause)),
        }
    }

    /// Whether a store was made here, though its index may be gone.
    pub fn has_store(&self) -> Result<bool> {
        Ok(self.length_of(INDEX)?.is_some() || self.length_of(BLOCKS)?.is_some_and(|bytes| bytes > 0))
    }

    /// Refuses a disk budget that the file system cannot give. Only one that `grows` must be free now.
    pub fn check_budget(&self, disk_bytes: u64, grows: bool) -> Result<()> {
        check_size_limit(disk_bytes).map_err(|cause| cause.within("disk_bytes"))?;
        let Some(system) = self.0.ancestors().find_map(|path| statvfs(path).ok()).filter(|system| system.f_blocks > 0)
        else {
            return Ok(());
        };
        let taken = |name| fs::metadata(self.0.join(name)).map_or(0, |found| found.blocks() * 512);
        let (room, what) = match grows {
            true => (system.f_bavail.saturating_mul(system.f_frsize) + taken(INDEX) + taken(BLOCKS), "room for"),
            false => (system.f_blocks.saturating_mul(system.f_frsize), "in all"),
        };
        require!(
            disk_bytes <= room,
            "disk_bytes is {disk_bytes}, but its disk has {what} {room} bytes; lower that budget, or use a larger disk"
        );
        Ok(())
    }

    /// Makes the folder durably, with any that it lies in.
    pub fn create(&self) -> Result<()> {
        let missing = self.0.ancestors().take_while(|path| !path.exists()).count();
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&self.0);
        created.map_err(|cause| Error::io("cannot create it", cause))?;
        for parent in self.0.ancestors().skip(1).take(missing) {
            // A folder that may be written need not be readable, and then it cannot be flushed.
            _ = File::open(parent).and_then(|parent| parent.sync_all());
        }
        Ok(())
    }

    fn try_open(&self, name: &str, flags: OFlags) -> io::Result<UninheritedFile> {
        let flags = (flags | OFlags::NOFOLLOW).bits() as i32;
        let mut options = File::options();
        UninheritedFile::open(options.read(true).write(true).mode(0o600).custom_flags(flags), &self.0.join(name))
    }

    /// Refuses another user's file, unless this is root.
    fn checked(name: &str, opened: io::Result<UninheritedFile>) -> Result<UninheritedFile> {
        let failed = |cause: io::Error| {
            let remedy = "; a store belongs to one user, who must be able to write its folder";
            let remedy = if cause.kind() == io::ErrorKind::PermissionDenied { remedy } else { "" };
            Error::io(format_args!("cannot open {name}"), cause).followed_by(remedy)
        };
        let irregular = || error!(InvalidArgument, "{name} is not a regular file; use another folder");
        let file = opened.map_err(|cause| match cause.raw_os_error() {
            Some(libc::ELOOP | libc::EISDIR) => irregular(),
            _ => failed(cause),
        })?;
        let (found, user) = (file.metadata().map_err(failed)?, rustix::process::geteuid());
        if !found.is_file() {
            return Err(irregular());
        }
        require!(
            user.is_root() || found.uid() == user.as_raw(),
            "{name} belongs to user {}, and a store is private; run as that user, or use another folder",
            found.uid()
        );
        Ok(file)
    }

    pub fn open_lock(&self) -> Result<UninheritedFile> {
        Self::checked(LOCK, self.try_open(LOCK, OFlags::CREATE))
    }

    pub fn open_index(&self) -> Result<UninheritedFile> {
        Self::checked(INDEX, self.try_open(INDEX, OFlags::empty()))
    }

    pub fn open_blocks(&self) -> Result<(UninheritedFile, Caching)> {
        match self.try_open(BLOCKS, OFlags::CREATE | OFlags::DIRECT) {
            Err(cause) if is_refusal(cause.raw_os_error()) => {
                Ok((Self::checked(BLOCKS, self.try_open(BLOCKS, OFlags::CREATE))?, Caching::Refused))
            }
            opened => Ok((Self::checked(BLOCKS, opened)?, Caching::Direct)),
        }
    }

    /// The user whose store it is.
    pub fn owner(&self) -> u32 {
        fs::metadata(self.0.join(LOCK)).map_or(rustix::process::geteuid().as_raw(), |found| found.uid())
    }

    /// Durably puts a new index file in the old one's place, with these records in its first slots.
    pub fn replace_index(&self, state: &State, records: &[Record]) -> Result<()> {
        let write = || {
            let file = self.try_open(NEW_INDEX, OFlags::CREATE | OFlags::TRUNC)?;
            _ = fchown(&*file, Some(self.owner()), None);
            let mut writer = BufWriter::with_capacity(1 << 20, &*file);
            writer.write_all(&state.to_header())?;
            (0..).zip(records).try_for_each(|(slot, record)| writer.write_all(&record.sealed_for(slot).0))?;
            writer.flush()?;
            file.sync_all()?;
            fs::rename(self.0.join(NEW_INDEX), self.0.join(INDEX))?;
            File::open(&self.0)?.sync_all()
        };
        write().inspect_err(|_| self.remove_draft()).map_err(|cause| {
            let bytes = HEADER_BYTES + records.len() as u64 * RECORD_BYTES;
            let is_full = matches!(cause.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT));
            let remedy = if is_full { format!("; free {bytes} bytes on its disk") } else { String::new() };
            Error::io("cannot write its index", cause).followed_by(remedy)
        })
    }

    /// Removes what a crash left of a new index.
    pub fn remove_draft(&self) {
        _ = fs::remove_file(self.0.join(NEW_INDEX));
    }

    pub fn cut_blocks(&self, bytes: u64) -> Result<()> {
        let cut = self.try_open(BLOCKS, OFlags::empty()).and_then(|file| file.set_len(bytes));
        cut.map_err(|cause| Error::io("cannot shorten its file of blocks", cause))
    }
}

/// The multiple of sectors that direct I/O takes on this file.
pub(crate) fn grain_sectors(file: &File) -> u64 {
    let found = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
    let bytes = found.map_or(0, |found| found.stx_dio_offset_align);
    (u64::from(bytes) / SECTOR_BYTES).clamp(1, 8)
}
