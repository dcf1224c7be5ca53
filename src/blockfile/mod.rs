//! Block files: a disk tier that describes itself and proves each block that it returns.
//!
//! ```
//! use kvferry::blockfile::{BlockFile, BlockState};
//! use kvferry::{Context, Dtype, Geometry, Layout, Order, Pattern, Side};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("cache.kvf");
//! let context = Context::new(None, &Default::default())?;
//! let geometry = Geometry { blocks: 2, layers: 4, kv: 2, tokens: 16, heads: 8, dim: 64 };
//! let file = BlockFile::create(&path, &Layout::parse("nhd", Dtype::BF16, geometry)?, &Default::default())?;
//! let block = Side::blocks(&file, &[1]).tags(&[0xfeed]);
//! context.fill(&block, Pattern::Random(7), Order::Unordered, &Default::default())?.wait(None)?;
//! file.close(None)?;
//!
//! let file = BlockFile::open(&path, &Default::default())?;
//! assert_eq!(file.list(0..2)?, [BlockState::Empty, BlockState::Complete(Some(0xfeed))]);
//! context.verify(&Side::blocks(&file, &[1]), Pattern::Random(7), Order::Unordered)?;
//! # Ok::<(), kvferry::Error>(())
//! ```

// From the top: `store` holds an open file, and `task` cuts jobs on it into pieces of `visits`. A piece goes through
// `passage`, and then `chunked`, or for a caller's descriptor `plain`, which trade slots with the jobs' other side.
// Below that, `read` and `write` move `tiles` of chunks, proved by the records of `volume`. `create` and `open` make one.
mod chunked;
mod create;
mod draft;
mod duplicate;
mod flush;
mod format;
mod geometry;
mod header;
mod lock;
mod open;
mod options;
mod passage;
mod plain;
mod read;
mod record;
mod store;
mod task;
#[cfg(test)]
mod tests;
mod tiles;
mod turns;
mod visits;
mod volume;
mod write;

use std::ffi::CStr;
use std::ops::{Deref, Range};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

#[doc(hidden)]
pub use format::Format;
pub use header::MAX_IDENTITY_BYTES;
pub use options::{CreateOptions, OpenOptions};
pub use volume::BlockState;

use crate::api::cache::Cache;
use crate::error::{Error, Result, error, require};
use crate::layout::{Axis, Geometry, Layout};
use crate::plan::IdList;
use geometry::{CHUNK_BYTES, Dimensions};
use plain::Plain;
use store::{Backing, FileStore};
use volume::Volume;

/// A cache in a file. Clones share it, and every context and thread may use it.
///
/// Dropping the last use of it closes the file without a flush.
#[derive(Clone)]
pub struct BlockFile {
    cache: Cache,
    store: Arc<FileStore>,
}

impl BlockFile {
    /// Creates a file for blocks of the dtype and geometry of `layout`, and reserves all its space.
    ///
    /// It is atomic: after an error or a crash, `path` is as it was or is the whole new file.
    pub fn create(path: impl AsRef<Path>, layout: &Layout, options: &CreateOptions<'_>) -> Result<Self> {
        let Geometry { blocks, layers, kv, tokens, heads, dim } = layout.geometry();
        let all_if_zero = |given, all| if given == 0 { all } else { given };
        let dimensions = Dimensions {
            dtype: layout.dtype(),
            blocks,
            block: [layers, kv, tokens, heads],
            dim,
            part_layers: all_if_zero(options.part_layers, layers),
            part_heads: all_if_zero(options.part_heads, heads),
            chunk: [1; 4],
        };
        let name = name_of(path.as_ref());
        let created = create::create(path.as_ref(), dimensions.with_chunks_of(CHUNK_BYTES), options);
        let (volume, mut draft) = created.map_err(|cause| cause.within(&name))?;
        let table = volume.devices.table.clone();
        let file = Self::of_volume(name.clone(), volume)?;
        draft.publish().map_err(|cause| cause.within(&name))?;
        // The old file is gone, so this is no time to fail. Every flush of the new one tells of a failure.
        _ = table.flush_with(|| draft.flush_name());
        Ok(file)
    }

    /// Opens a file, reading only its header. A second handle for writing is refused as `Busy`.
    pub fn open(path: impl AsRef<Path>, options: &OpenOptions<'_>) -> Result<Self> {
        let name = name_of(path.as_ref());
        let volume = open::open(path.as_ref(), options).map_err(|cause| cause.within(&name))?;
        Self::of_volume(name, volume)
    }

    /// A cache in the caller's own file: plain bytes where `layout` puts them, counted from `offset`. It has no
    /// header, tags or verification. The descriptor is duplicated, and its position, flags and locks are left alone.
    pub fn from_descriptor(descriptor: BorrowedFd<'_>, offset: u64, layout: &Layout) -> Result<Self> {
        let name = format!("descriptor {}", std::os::fd::AsRawFd::as_raw_fd(&descriptor));
        let plain = Plain::new(descriptor, offset, layout).map_err(|cause| cause.within(&name))?;
        Self::new(name, None, Backing::Plain(plain), layout)
    }

    fn of_volume(name: String, volume: Volume) -> Result<Self> {
        let Dimensions { dtype, blocks, block: [layers, kv, tokens, heads], dim, .. } = volume.header.dimensions;
        let axes: Vec<_> = Axis::ALL.into_iter().zip([blocks, layers, kv, tokens, heads, dim]).collect();
        let layout = Layout::dense(dtype, &axes).map_err(|cause| error!(Unsupported, "{name}: {cause}"))?;
        // A copy of a file keeps its id, but has another inode.
        let identity = volume.header.file_id ^ volume.devices.inode;
        Self::new(name, Some(identity), Backing::Chunked(Box::new(volume)), &layout)
    }

    fn new(name: String, identity: Option<u64>, backing: Backing, layout: &Layout) -> Result<Self> {
        let store = Arc::new(FileStore::new(name, identity, backing));
        Ok(Self { cache: Cache::of_backend(layout, store.clone())?, store })
    }

    /// The identity that it was created under. It is empty if none was given.
    pub fn identity(&self) -> &str {
        self.store.header.as_ref().map_or("", |header| &header.identity)
    }

    /// The same for C. It lives as long as any handle to the file.
    pub(crate) fn c_identity(&self) -> &CStr {
        &self.store.c_identity
    }

    /// The layers and the heads in a part. A caller's descriptor has no parts, and gives 1 for both.
    pub fn part(&self) -> (u64, u64) {
        self.store
            .header
            .as_ref()
            .map_or((1, 1), |header| (header.dimensions.part_layers, header.dimensions.part_heads))
    }

    /// What each of these blocks holds, without reading payloads.
    pub fn list(&self, blocks: Range<u64>) -> Result<Vec<BlockState>> {
        let count = self.layout().extent(Axis::Block);
        require!(
            blocks.start <= blocks.end && blocks.end <= count,
            "blocks is {blocks:?}, but the file has {}",
            Axis::Block.counted(count)
        );
        self.store.with_volume(|volume| volume.list(blocks))
    }

    /// A number that changes when a write of the block begins or ends, or the block is discarded. It tells a block
    /// that another process is writing from one that was left incomplete.
    pub fn revision(&self, block: u64) -> Result<u64> {
        let count = self.layout().extent(Axis::Block);
        require!(block < count, "block is {block}, but the file has {}", Axis::Block.counted(count));
        self.store.with_volume(|volume| volume.revision(block))
    }

    /// Makes these blocks empty. Their bytes stay on the disk until they are overwritten.
    pub fn discard(&self, blocks: &[i64]) -> Result<()> {
        let ids = IdList::checked(blocks.iter().copied(), self.layout().extent(Axis::Block), "blocks", "blocks")?;
        self.store.with_volume(|volume| {
            require!(volume.devices.writable, "it is open read-only; open it writable to discard blocks");
            volume.discard((0..ids.len()).map(|position| ids.get(position)))
        })
    }

    /// Makes every write and discard that has ended last through a power cut. After one failure, every flush fails.
    pub fn flush(&self) -> Result<()> {
        self.store.flush()
    }

    /// Refuses new transfers, waits for those in flight, flushes, and lets another handle write.
    ///
    /// After a `Timeout`, call it again. Closing a closed file repeats the result.
    pub fn close(&self, timeout: Option<Duration>) -> Result<()> {
        self.store.close(timeout)
    }
}

/// How errors name a file.
fn name_of(path: &Path) -> String {
    format!("file {path:?}")
}

impl Deref for BlockFile {
    type Target = Cache;

    fn deref(&self) -> &Cache {
        &self.cache
    }
}

impl From<BlockFile> for Cache {
    fn from(file: BlockFile) -> Self {
        file.cache
    }
}

impl TryFrom<&Cache> for BlockFile {
    type Error = Error;

    fn try_from(cache: &Cache) -> Result<Self> {
        let store = cache.bound.backend_as();
        let store = store.ok_or_else(|| error!(InvalidArgument, "the cache is {} memory, not a file", cache.tier()))?;
        Ok(Self { cache: cache.clone(), store })
    }
}

impl std::fmt::Debug for BlockFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "BlockFile({})", self.store.name)
    }
}
