//! One file of a checkpoint, and how to tell that it is still the file whose header was read.

use std::fs::{File, Metadata};
use std::hash::Hasher;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{Advice, Mode, OFlags};
use twox_hash::XxHash3_64;

use super::header::{self, Header, PREFIX};
use super::limits::MAX_HEADER_BYTES;
use super::stamp::{Stamp, Verdict};
use crate::error::{Error, Result, error, try_vec};

/// The smallest page, and the alignment that a descriptor for direct I/O needs.
const PAGE: usize = 4096;
/// The most that one read takes when a header is compared.
const COMPARED_AT_ONCE: usize = 64 * PAGE;

/// A safetensors file. It is open only while it is read, because models have more shards than some processes have
/// descriptors to spare.
#[derive(Debug)]
pub(super) struct Shard {
    /// Absolute, so that a change of working directory does not lose it.
    pub path: PathBuf,
    pub bytes: u64,
    /// The head is the pages that hold the header. The last of them also gives a sample of the payload for nothing.
    head_bytes: u64,
    head_hash: u64,
    first_stamp: Stamp,
    /// The status when the file was last found unchanged, so that one `chmod` does not excuse every later change.
    /// The lock is only ever tried, since a forked child may use the checkpoint.
    latest_stamp: Mutex<Stamp>,
}

impl Shard {
    /// Reads and checks the header of the file that is to be shard number `number`.
    pub fn open(path: &Path, number: usize) -> Result<(Self, Header)> {
        let (file, status) = open_regular(path, OFlags::empty())?;
        let first_stamp = Stamp::of(&file, &status);
        // Without this the kernel reads ahead into the payload, which then looks cached to the loader.
        let _ = rustix::fs::fadvise(&file, 0, None, Advice::Random);
        let bytes = status.len();
        let length = header::length(&read_start(&file, bytes.min(64))?, bytes)?;
        let head_bytes = (PREFIX + length).next_multiple_of(PAGE as u64).min(bytes);
        let head = read_start(&file, head_bytes)?;
        let header = header::parse(&head[PREFIX as usize..][..length as usize], number, bytes)?;
        let path = std::path::absolute(path).map_err(|cause| Error::io("cannot make the path absolute", cause))?;
        let (head_hash, latest_stamp) = (XxHash3_64::oneshot(&head), Mutex::new(first_stamp));
        Ok((Self { path, bytes, head_bytes, head_hash, first_stamp, latest_stamp }, header))
    }

    /// Opens the file again to read its payload.
    pub fn reopen(&self, flags: OFlags) -> Result<File> {
        let (file, _) = open_regular(&self.path, flags)?;
        self.check_unchanged(&file)?;
        Ok(file)
    }

    /// Refuses `file` unless it is the one whose header was read, with the bytes that it had then.
    pub fn check_unchanged(&self, file: &File) -> Result<()> {
        // Taken first, so that it is never newer than the status, whatever other threads do.
        let known = self.latest_stamp.try_lock().map_or(self.first_stamp, |latest| *latest);
        let status = file.metadata().map_err(|cause| Error::io("cannot examine the file", cause))?;
        let (now, bytes) = (Stamp::of(file, &status), status.len());
        let change = match known.compare(&now) {
            _ if bytes < self.bytes => &format!("was truncated from {} to {bytes} bytes", self.bytes),
            _ if bytes > self.bytes => "changed",
            Verdict::Same => return Ok(()),
            Verdict::Doubtful if self.has_same_head(file)? => {
                if let Ok(mut latest) = self.latest_stamp.try_lock() {
                    *latest = now;
                }
                return Ok(());
            }
            Verdict::Doubtful | Verdict::Changed => "changed",
            Verdict::Replaced => "changed for another of that name",
        };
        Err(error!(Corrupt, "the file {change} after its header was read; open the checkpoint again"))
    }

    /// Reads whole pages into aligned memory, since `file` may be open for direct I/O.
    fn has_same_head(&self, file: &File) -> Result<bool> {
        let room = (self.head_bytes as usize).next_multiple_of(PAGE).min(COMPARED_AT_ONCE);
        let mut memory = try_vec(room + PAGE, "bytes of header")?;
        memory.resize(room + PAGE, 0);
        let aligned = memory.as_ptr().align_offset(PAGE);
        let (mut hasher, mut offset) = (XxHash3_64::new(), 0);
        while offset < self.head_bytes {
            let wanted = room.min((self.head_bytes - offset) as usize);
            let pages = &mut memory[aligned..][..wanted.next_multiple_of(PAGE)];
            let read = rustix::io::retry_on_intr(|| rustix::io::pread(file, &mut *pages, offset));
            let count = read.map_err(|cause| Error::io("cannot read the file", cause))?.min(wanted);
            if count == 0 {
                return Ok(false);
            }
            hasher.write(&pages[..count]);
            offset += count as u64;
        }
        Ok(hasher.finish() == self.head_hash)
    }
}

/// The whole of an index file.
pub(super) fn read_index(path: &Path) -> Result<Vec<u8>> {
    let (file, status) = open_regular(path, OFlags::empty())?;
    match status.len() {
        bytes @ 0..=MAX_HEADER_BYTES => read_start(&file, bytes),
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

fn read_start(file: &File, length: u64) -> Result<Vec<u8>> {
    let mut bytes = try_vec(length as usize, "bytes of header")?;
    bytes.resize(length as usize, 0);
    file.read_exact_at(&mut bytes, 0).map_err(|cause| Error::io("cannot read the file", cause))?;
    Ok(bytes)
}
