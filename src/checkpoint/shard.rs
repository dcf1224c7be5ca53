//! One file of a checkpoint, and how to tell that it is still the file whose header was read.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Advice, Mode, OFlags};

use super::header::{self, Header, PREFIX};
use super::limits::MAX_HEADER_BYTES;
use crate::error::{Error, Result, error, try_vec};

/// A safetensors file. It is open only while it is read, because models have more shards than some processes have
/// descriptors to spare.
#[derive(Debug)]
pub(super) struct Shard {
    /// Absolute, so that a change of working directory does not lose it.
    pub path: PathBuf,
    pub bytes: u64,
    modified: (i64, i64),
}

impl Shard {
    /// Reads and checks the header of the file that is to be shard number `number`.
    pub fn open(path: &Path, number: usize) -> Result<(Self, Header)> {
        let (file, status) = open_regular(path, OFlags::empty())?;
        // Without this the kernel reads ahead into the payload, which then looks cached to the loader.
        let _ = rustix::fs::fadvise(&file, 0, None, Advice::Random);
        let bytes = status.len();
        let length = header::length(&read_range(&file, 0, bytes.min(64))?, bytes)?;
        let header = header::parse(&read_range(&file, PREFIX, length)?, number, bytes)?;
        let path = std::path::absolute(path).map_err(|cause| Error::io("cannot make the path absolute", cause))?;
        Ok((Self { path, bytes, modified: (status.mtime(), status.mtime_nsec()) }, header))
    }

    /// Opens the file again to read its payload.
    pub fn reopen(&self, flags: OFlags) -> Result<File> {
        let (file, _) = open_regular(&self.path, flags)?;
        self.check_unchanged(&file)?;
        Ok(file)
    }

    pub fn check_unchanged(&self, file: &File) -> Result<()> {
        let status = file.metadata().map_err(|cause| Error::io("cannot examine the file", cause))?;
        let change = match status.len() {
            now if now < self.bytes => format!("was truncated from {} to {now} bytes", self.bytes),
            now if now > self.bytes || (status.mtime(), status.mtime_nsec()) != self.modified => "changed".into(),
            _ => return Ok(()),
        };
        Err(error!(Corrupt, "the file {change} after its header was read; open the checkpoint again"))
    }
}

/// The whole of an index file.
pub(super) fn read_index(path: &Path) -> Result<Vec<u8>> {
    let (file, status) = open_regular(path, OFlags::empty())?;
    match status.len() {
        bytes @ 0..=MAX_HEADER_BYTES => read_range(&file, 0, bytes),
        bytes => Err(error!(Corrupt, "the index is {bytes} bytes, above the limit of {MAX_HEADER_BYTES}")),
    }
}

fn open_regular(path: &Path, flags: OFlags) -> Result<(File, Metadata)> {
    // Without NONBLOCK, opening a named pipe waits for a writer. Regular files ignore it.
    let opened = rustix::fs::open(path, flags | OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty());
    let file = File::from(opened.map_err(|cause| {
        match (cause, path.read_link()) {
            (rustix::io::Errno::NOENT, Ok(target)) => {
                error!(NotFound, "the file is a link to {target:?}, which is missing; download it again")
                    .with_errno(libc::ENOENT)
            }
            (rustix::io::Errno::NOENT, _) => {
                error!(NotFound, "the file is missing; download it").with_errno(libc::ENOENT)
            }
            _ => Error::io("cannot open the file", cause),
        }
    })?);
    let status = file.metadata().map_err(|cause| Error::io("cannot examine the file", cause))?;
    match status.is_file() {
        true => Ok((file, status)),
        false => Err(error!(InvalidArgument, "this is not a regular file")),
    }
}

fn read_range(file: &File, offset: u64, length: u64) -> Result<Vec<u8>> {
    let mut bytes = try_vec(length as usize, "bytes of header")?;
    bytes.resize(length as usize, 0);
    file.read_exact_at(&mut bytes, offset).map_err(|cause| Error::io("cannot read the file", cause))?;
    Ok(bytes)
}
