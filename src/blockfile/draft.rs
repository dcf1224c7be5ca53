//! A file that gets its name in one step, once it is ready. Whenever its maker dies, the name stands for the old file
//! or the new one.
//!
//! A draft has no name at all where the file system allows that, and so vanishes with its maker. But only a rename
//! can replace a file, and NFS has no unnamed files. For those cases each target has one hidden name, which the next
//! writer of that target clears.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, RenameFlags};
use rustix::io::Errno;
use twox_hash::XxHash3_64;

use super::lock::{LockedFile, check_regular, check_same};
use crate::error::{Error, ErrorKind, Result, error};
use crate::sync::UninheritedFile;

/// A KV cache gives away the prompts behind it, so only its owner may read it.
const MODE: u32 = 0o600;

pub(super) struct Draft {
    pub file: Arc<LockedFile>,
    /// Its hidden name, while it has one.
    hidden: Option<PathBuf>,
    target: PathBuf,
    /// The file at `target`, locked so that no writer goes on with it after it has been replaced.
    replaced: Option<LockedFile>,
    folder: File,
    overwrite: bool,
}

impl Draft {
    /// Starts an empty file for `path`, which must be free unless `overwrite` is set.
    pub fn begin(path: &Path, overwrite: bool) -> Result<Self> {
        let (target, replaced) = match fs::symlink_metadata(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => (path.to_owned(), None),
            Err(cause) => return Err(Error::io("cannot find it", cause)),
            Ok(_) if !overwrite => return Err(exists_already()),
            Ok(_) => {
                let target = fs::canonicalize(path).map_err(|cause| Error::io("cannot find it", cause))?;
                check_regular(&target)?;
                let replaced = LockedFile::take_to_remove(&target)?;
                (target, Some(replaced))
            }
        };
        let folder_path = target.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let folder = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(folder_path);
        let folder = folder.map_err(|cause| Error::io("cannot open its folder", cause))?;
        let hidden = hidden_name(&target);
        remove_abandoned(&hidden)?;
        let (file, hidden) = match create_unnamed(folder_path) {
            Ok(file) => (LockedFile::take(file)?, None),
            Err(_) => (create_named(&hidden)?, Some(hidden)),
        };
        Ok(Self { file: Arc::new(file), hidden, target, replaced, folder, overwrite })
    }

    /// Where it can be opened until it is published.
    pub fn path(&self) -> PathBuf {
        self.hidden.clone().unwrap_or_else(|| path_of_descriptor(self.file.file()))
    }

    /// Gives it its name. After an error, the name is as it was.
    pub fn publish(&mut self) -> Result<()> {
        let published = match (&self.replaced, &self.hidden) {
            (None, None) => self.link_to(&self.target),
            (None, Some(hidden)) => rename_to_free_name(hidden, &self.target),
            (Some(_), _) => self.replace(),
        };
        match published {
            Ok(()) => self.hidden = None,
            // Another maker was quicker.
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                return Err(if self.overwrite { being_created() } else { exists_already() });
            }
            Err(cause) => return Err(Error::io("cannot give it its name", cause)),
        }
        Ok(())
    }

    /// Makes the published name last through a power cut.
    pub fn flush_name(&self) -> io::Result<()> {
        // For the count of its links.
        self.file.file().sync_all()?;
        match self.folder.sync_all() {
            // Some network file systems have no such call for folders.
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            result => result,
        }
    }

    fn replace(&mut self) -> io::Result<()> {
        if self.hidden.is_none() {
            let hidden = hidden_name(&self.target);
            self.link_to(&hidden)?;
            self.hidden = Some(hidden);
        }
        fs::rename(self.path(), &self.target)
    }

    fn link_to(&self, name: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, self.path(), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(hidden) = &self.hidden {
            let _ = fs::remove_file(hidden);
        }
    }
}

/// Frees the space of a draft for `path` whose maker died. A failure costs only that space.
pub(super) fn remove_abandoned_beside(path: &Path) {
    if let Ok(target) = fs::canonicalize(path) {
        let _ = remove_abandoned(&hidden_name(&target));
    }
}

fn exists_already() -> Error {
    error!(InvalidArgument, "it exists already; open it, or ask to overwrite it").with_errno(libc::EEXIST)
}

fn being_created() -> Error {
    error!(Busy, "another handle is creating it; open it once that is done")
}

/// A hash, because the target's own name may be as long as a name can be.
fn hidden_name(target: &Path) -> PathBuf {
    let name = target.file_name().unwrap_or_default();
    target.with_file_name(format!(".kvferry-{:016x}", XxHash3_64::oneshot(name.as_bytes())))
}

fn path_of_descriptor(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// A draft's maker holds its lock for as long as it lives.
fn remove_abandoned(hidden: &Path) -> Result<()> {
    let removed = LockedFile::take_to_remove(hidden)
        .and_then(|_locked| fs::remove_file(hidden).map_err(|cause| Error::io("cannot remove it", cause)));
    match removed {
        Ok(()) => Ok(()),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        Err(cause) if cause.kind() == ErrorKind::Busy => Err(being_created()),
        Err(cause) => Err(cause.within(format_args!("its draft {hidden:?}"))),
    }
}

fn create_unnamed(folder: &Path) -> io::Result<UninheritedFile> {
    let file =
        UninheritedFile::open(File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).mode(MODE), folder)?;
    // Without /proc, it could never be given a name.
    fs::metadata(path_of_descriptor(&file))?;
    Ok(file)
}

fn create_named(hidden: &Path) -> Result<LockedFile> {
    let created = match File::options().write(true).create_new(true).mode(MODE).open(hidden) {
        Ok(created) => created,
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => return Err(being_created()),
        Err(cause) => return Err(Error::io("cannot create it", cause)),
    };
    match lock_created(&created, hidden) {
        Ok(locked) => Ok(locked),
        // Until it was locked, another maker could take it for abandoned. The name is that one's now.
        Err(cause) if matches!(cause.kind(), ErrorKind::Busy | ErrorKind::NotFound) => Err(being_created()),
        Err(cause) => {
            let _ = fs::remove_file(hidden);
            Err(cause)
        }
    }
}

/// Opens it again, because a forked child may share `created`.
fn lock_created(created: &File, hidden: &Path) -> Result<LockedFile> {
    let file = UninheritedFile::open(File::options().read(true).write(true), hidden);
    let file = file.map_err(|cause| Error::io("cannot open it", cause))?;
    // Before the lock, which on another maker's file would turn that maker away too.
    check_same(&file, created.metadata())?;
    let locked = LockedFile::take(file)?;
    check_same(locked.file(), fs::metadata(hidden))?;
    Ok(locked)
}

fn rename_to_free_name(hidden: &Path, target: &Path) -> io::Result<()> {
    match rustix::fs::renameat_with(CWD, hidden, CWD, target, RenameFlags::NOREPLACE) {
        // NFS takes no flags. There every maker needs the hidden name, so none can come between the look and the rename.
        Err(Errno::INVAL | Errno::NOSYS) if fs::exists(target)? => Err(Errno::EXIST.into()),
        Err(Errno::INVAL | Errno::NOSYS) => fs::rename(hidden, target),
        renamed => Ok(renamed?),
    }
}
