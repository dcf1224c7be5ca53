//! Block files. Each is a `kvf_cache`.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use super::args::{
    self, Growable, array, check_flags, check_reserved, fill, given, out_array, read, store_new, text, timeout,
};
use super::cache::kvf_cache;
use super::constants::kvf_status;
use super::context::kvf_context;
use super::error::{guard, kvf_error};
use super::layout::kvf_layout;
use super::transfer::{kvf_transfer, kvf_transfer_options, start};
use crate::blockfile::{BlockFile, BlockState, CreateOptions, OpenOptions};
use crate::error::{Result, require};

/// kvf_file_create replaces a file that exists. That one stays whole until the new one is ready.
pub const KVF_FILE_OVERWRITE: u32 = 1;
/// kvf_file_open only reads. Any number of handles may, beside the one that writes.
pub const KVF_FILE_READ_ONLY: u32 = 2;
/// Go through the page cache, not around it.
pub const KVF_FILE_BUFFERED: u32 = 4;

/// The longest identity, without its NUL.
pub const KVF_MAX_IDENTITY_BYTES: usize = 2048;
const _: () = assert!(KVF_MAX_IDENTITY_BYTES == crate::blockfile::MAX_IDENTITY_BYTES);

/// Never written, or discarded.
pub const KVF_BLOCK_EMPTY: u32 = 1;
/// Every part was written. Only a read proves the payload.
pub const KVF_BLOCK_COMPLETE: u32 = 2;
/// Some parts of its latest write are missing.
pub const KVF_BLOCK_INCOMPLETE: u32 = 3;
/// Its records are damaged.
pub const KVF_BLOCK_DAMAGED: u32 = 4;

/// Options of kvf_file_create.
#[repr(C)]
pub struct kvf_file_create_options {
    pub size: usize,
    /// What the blocks are good for, such as a model and its revision. NULL is the empty string.
    pub identity: *const c_char,
    /// Layers in a part, which is the least that can be written. The default is all.
    pub part_layers: u64,
    /// Heads in a part. The default is all.
    pub part_heads: u64,
    /// KVF_FILE_OVERWRITE and KVF_FILE_BUFFERED.
    pub flags: u32,
    pub reserved: u32,
}

/// Options of kvf_file_open.
#[repr(C)]
pub struct kvf_file_open_options {
    pub size: usize,
    /// Refuse a file that was created under another identity. NULL accepts any.
    pub identity: *const c_char,
    /// KVF_FILE_READ_ONLY and KVF_FILE_BUFFERED.
    pub flags: u32,
    pub reserved: u32,
}

/// A file, as kvf_file_describe reports it.
#[repr(C)]
pub struct kvf_file_info {
    pub size: usize,
    /// What it was created under, or the empty string. It lives as long as the cache's handle.
    pub identity: *const c_char,
    /// Layers in a part, which is the least that can be written. It is 1 for a caller's descriptor.
    pub part_layers: u64,
    /// Heads in a part. It is 1 for a caller's descriptor.
    pub part_heads: u64,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_file_create_options {
    const FIRST_SIZE: usize = 40;
}
// SAFETY: likewise.
unsafe impl Growable for kvf_file_open_options {
    const FIRST_SIZE: usize = 24;
}
// SAFETY: likewise.
unsafe impl Growable for kvf_file_info {
    const FIRST_SIZE: usize = 32;
}

/// What a file's table says of one block.
#[repr(C)]
pub struct kvf_block_entry {
    /// A KVF_BLOCK_*.
    pub state: u32,
    /// 1 if the block has a tag, and otherwise 0.
    pub has_tag: u32,
    /// The tag that it was written with, or 0 if it has none.
    pub tag: u64,
}

impl From<BlockState> for kvf_block_entry {
    fn from(state: BlockState) -> Self {
        let (state, tag) = match state {
            BlockState::Empty => (KVF_BLOCK_EMPTY, None),
            BlockState::Complete(tag) => (KVF_BLOCK_COMPLETE, tag),
            BlockState::Incomplete(tag) => (KVF_BLOCK_INCOMPLETE, tag),
            BlockState::Damaged => (KVF_BLOCK_DAMAGED, None),
        };
        Self { state, has_tag: tag.is_some().into(), tag: tag.unwrap_or(0) }
    }
}

fn as_file(file: Option<&kvf_cache>) -> Result<BlockFile> {
    BlockFile::try_from(&given(file, "file")?.0)
}

/// Creates a block file at `path`, which only its owner may read, and blocks until all its space is reserved
/// and its header is on the disk. The file gets its name last, so a failure or a crash leaves what was at
/// `path` before, or else the whole new file.
///
/// - `layout`: gives the dtype and the geometry. Its order of axes does not matter.
/// - `options`: NULL for the defaults.
/// - `file`: receives a cache, which is the file's one writer. The caller frees it with kvf_cache_free,
///   which does not flush: call kvf_file_close first.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT, with the errno EEXIST, if the file exists and KVF_FILE_OVERWRITE is
/// not set; KVF_ERROR_BUSY if the file to replace has a writer; KVF_ERROR_NOT_FOUND if the folder is missing;
/// and KVF_ERROR_IO if there is no space or no permission.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_file_create(
    path: *const c_char,
    layout: Option<&kvf_layout>,
    options: *const kvf_file_create_options,
    file: Option<&mut MaybeUninit<*mut kvf_cache>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (path, layout) = (args::path(path, "path")?, &given(layout, "layout")?.0);
        let kvf_file_create_options { identity, part_layers, part_heads, flags, reserved, .. } =
            read(options, "options")?;
        check_flags(flags, KVF_FILE_OVERWRITE | KVF_FILE_BUFFERED, "options.flags")?;
        check_reserved(reserved, "options.reserved")?;
        let options = CreateOptions {
            identity: text(identity, "options.identity")?.unwrap_or_default(),
            part_layers,
            part_heads,
            overwrite: flags & KVF_FILE_OVERWRITE != 0,
            buffered: flags & KVF_FILE_BUFFERED != 0,
        };
        store_new(file, "file", || Ok(kvf_cache(BlockFile::create(path, layout, &options)?.into())))
    })
}

/// Opens the block file at `path`, and blocks while it reads the header.
///
/// - `options`: NULL to open it for writing, under any identity.
/// - `file`: receives a cache. The caller frees it with kvf_cache_free, which does not flush: call
///   kvf_file_close first.
///
/// Returns KVF_ERROR_NOT_FOUND if there is no file, KVF_ERROR_BUSY at once to a second writer,
/// KVF_ERROR_INVALID_ARGUMENT for another identity, KVF_ERROR_CORRUPT if it is damaged or no block file, and
/// KVF_ERROR_UNSUPPORTED if it needs a later library.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_file_open(
    path: *const c_char,
    options: *const kvf_file_open_options,
    file: Option<&mut MaybeUninit<*mut kvf_cache>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (path, kvf_file_open_options { identity, flags, reserved, .. }) =
            (args::path(path, "path")?, read(options, "options")?);
        check_flags(flags, KVF_FILE_READ_ONLY | KVF_FILE_BUFFERED, "options.flags")?;
        check_reserved(reserved, "options.reserved")?;
        let options = OpenOptions {
            identity: text(identity, "options.identity")?,
            read_only: flags & KVF_FILE_READ_ONLY != 0,
            buffered: flags & KVF_FILE_BUFFERED != 0,
        };
        store_new(file, "file", || Ok(kvf_cache(BlockFile::open(path, &options)?.into())))
    })
}

/// Makes a cache in the caller's own file: plain bytes, with no header, tags or verification. It reads and
/// writes nothing.
///
/// - `fd`: a regular file or block device, opened with O_RDWR, or O_RDONLY for a read-only cache. It is
///   duplicated, so the caller may close it at once. Its position, flags and locks are left alone: the
///   duplicate stays open for as long as closing it would drop a lock of fcntl or lockf.
/// - `offset`: the byte of the file at which the layout starts.
/// - `layout`: where each element lies. It must have one buffer.
/// - `file`: receives the cache. The caller frees it with kvf_cache_free, which does not flush.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if the file is too short, or was opened with O_WRONLY, O_APPEND or
/// O_PATH.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_file_from_descriptor(
    fd: c_int,
    offset: u64,
    layout: Option<&kvf_layout>,
    file: Option<&mut MaybeUninit<*mut kvf_cache>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        require!(fd >= 0, "fd is {fd}; pass an open file descriptor");
        // SAFETY: it is only duplicated, which fails if it is not open.
        let (descriptor, layout) = (unsafe { BorrowedFd::borrow_raw(fd) }, &given(layout, "layout")?.0);
        store_new(file, "file", || Ok(kvf_cache(BlockFile::from_descriptor(descriptor, offset, layout)?.into())))
    })
}

/// Describes `file` in `info`, whose `size` the caller sets. The handle owns the identity there. It does not
/// touch the disk.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT for a cache that is not a file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_file_describe(
    file: Option<&kvf_cache>,
    info: *mut kvf_file_info,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let file = as_file(file)?;
        let (identity, (part_layers, part_heads)) = (file.c_identity().as_ptr(), file.part());
        fill(info, "info", || Ok(kvf_file_info { size: 0, identity, part_layers, part_heads }))
    })
}

/// Says what `count` blocks of `file` hold, from `first_block` on, in the caller's array `entries`. It
/// blocks while it reads the file's table, and reads no payload.
///
/// A damaged block is an entry, not a failure. Returns KVF_ERROR_INVALID_ARGUMENT if the blocks are out of
/// range or the file is closed, and KVF_ERROR_UNSUPPORTED for a cache from kvf_file_from_descriptor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_file_list(
    file: Option<&kvf_cache>,
    first_block: u64,
    entries: *mut kvf_block_entry,
    count: usize,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let entries = out_array(entries, count, "entries")?;
        let states = as_file(file)?.list(first_block..first_block.saturating_add(count as u64))?;
        entries.iter_mut().zip(states).for_each(|(entry, state)| _ = entry.write(state.into()));
        Ok(())
    })
}

/// Empties the blocks of `file` whose `count` ids are in `blocks`. Their bytes stay on the disk until they
/// are overwritten. It blocks while it writes the file's table, and does not flush.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if an id is out of range or the file is read-only or closed, and
/// KVF_ERROR_UNSUPPORTED for a cache from kvf_file_from_descriptor. After KVF_ERROR_IO, some of the blocks
/// may be empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_file_discard(
    file: Option<&kvf_cache>,
    blocks: *const i64,
    count: usize,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || as_file(file)?.discard(unsafe { array(blocks, count, "blocks") }?))
}

/// Blocks until every write and discard of `file` that has ended would last through a power cut. It does not
/// wait for transfers in flight.
///
/// Returns KVF_ERROR_IO if the disk fails, after which every flush of the handle fails, and
/// KVF_ERROR_INVALID_ARGUMENT if the file is closed.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_file_flush(
    file: Option<&kvf_cache>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || as_file(file)?.flush())
}

/// Starts a kvf_file_flush of `file` on a thread of `context`, as a transfer of one position and no bytes. It
/// covers the writes that have ended when it starts. To cover one in flight, name that in `options` as the
/// transfer to start after.
///
/// `order`, `stream` and `transfer` are as in kvf_transfer_submit: the caller frees the handle, and NULL means
/// a wait. Under KVF_ORDER_ON_STREAM the call returns when the flush is done.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if the file is closed. The transfer ends with KVF_ERROR_IO if the disk
/// fails. A close waits for it, as for any transfer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_file_start_flush(
    context: Option<&kvf_context>,
    file: Option<&kvf_cache>,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_transfer_options,
    transfer: Option<&mut MaybeUninit<*mut kvf_transfer>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        start(context, (order, stream), options, transfer, |context, order, options| {
            as_file(file)?.start_flush(context, order, options)
        })
    })
}

/// Makes `file` refuse new transfers, blocks until those in flight end, flushes, and lets another handle
/// write. The handle must still be freed with kvf_cache_free.
///
/// - `timeout_ns`: how many nanoseconds to wait for the transfers, or KVF_FOREVER. It does not limit the
///   flush.
///
/// After KVF_ERROR_TIMEOUT, call it again. Otherwise it returns the result of the flush, which later calls
/// repeat.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_file_close(
    file: Option<&kvf_cache>,
    timeout_ns: u64,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || as_file(file)?.close(timeout(timeout_ns)))
}
