//! Uploads.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::ControlFlow;

use super::tensors::kvf_tensors;
use super::{KVF_MAX_RANK, kvf_checkpoint, name};
use crate::Order;
use crate::checkpoint::{Cast, Entry, Upload, UploadOptions};
use crate::error::{Result, require};
use crate::ffi::args::{self, Growable, array, check_flags, free, given, optional, read, store_new};
use crate::ffi::buffer::kvf_buffer;
use crate::ffi::constants::kvf_status;
use crate::ffi::context::kvf_context;
use crate::ffi::copy::kvf_range;
use crate::ffi::error::{guard, kvf_error};

/// A batch of tensors to load from one checkpoint. Nothing is read or written before kvf_upload_finish.
pub struct kvf_upload(Upload);

/// Convert F16, BF16 and F32 to `dtype`, and load every other tensor as stored instead of refusing it.
pub const KVF_ENTRY_FLOATS_ONLY: u32 = 1;

/// One tensor to load, or one slice of it.
#[repr(C)]
pub struct kvf_upload_entry {
    pub size: usize,
    /// The stored tensor.
    pub name: *const c_char,
    /// The bytes in `name`, or 0 if it ends with a NUL.
    pub name_length: usize,
    /// What the result is called, or NULL for the same.
    pub result_name: *const c_char,
    /// The bytes in `result_name`, or 0 if it ends with a NUL.
    pub result_name_length: usize,
    /// Ranges of the leading dimensions. The other dimensions are whole.
    pub ranges: *const kvf_range,
    /// How many ranges there are: 0 for the whole tensor.
    pub range_count: usize,
    /// The KVF_DTYPE_* to cast to, or 0 to load as stored.
    pub dtype: u32,
    /// KVF_ENTRY_* flags.
    pub flags: u32,
    /// The destination, or NULL to have the library allocate it.
    pub buffer: *const kvf_buffer,
    /// Bytes from the start of `buffer` to the first element.
    pub offset: u64,
    /// The stride in bytes in `buffer` for every dimension, or NULL for dense and row-major.
    pub strides: *const u64,
    /// How many strides there are.
    pub stride_count: usize,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_upload_entry {
    const FIRST_SIZE: usize = 96;
}

/// Drop the files from the page cache as they are read.
pub const KVF_UPLOAD_RELEASE_PAGE_CACHE: u32 = 1;

/// Is told, with the `user_data` that was given with it, that `done_bytes` of `total_bytes` have arrived. It
/// runs on the thread that called kvf_upload_finish: at the start, about every 50 ms, and after the last
/// byte, but never after that call has returned. Returning other than 0 cancels what is left of the upload.
/// kvf_store_verify calls it likewise, after each batch of blocks.
pub type kvf_progress_callback =
    Option<unsafe extern "C" fn(user_data: *mut c_void, done_bytes: u64, total_bytes: u64) -> c_int>;

/// Options of kvf_upload_finish.
#[repr(C)]
pub struct kvf_upload_options {
    pub size: usize,
    /// The KVF_TIER_* for entries with no buffer. The default is the context's GPU if it has one, or
    /// else system memory.
    pub tier: u32,
    /// KVF_UPLOAD_* flags.
    pub flags: u32,
    /// Follows the upload and can cancel it, or is NULL.
    pub progress: kvf_progress_callback,
    /// The first argument of `progress`.
    pub progress_user_data: *mut c_void,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_upload_options {
    const FIRST_SIZE: usize = 32;
}

fn cast(dtype: u32, flags: u32) -> Result<Cast> {
    check_flags(flags, KVF_ENTRY_FLOATS_ONLY, "flags")?;
    require!(dtype != 0 || flags == 0, "KVF_ENTRY_FLOATS_ONLY is set, but dtype is 0; name the type to convert to");
    Ok(optional(dtype)?.map_or(Cast::None, if flags == 0 { Cast::To } else { Cast::Floats }))
}

/// # Safety
/// Each pointer in `raw` must be NULL or valid.
unsafe fn enqueue(upload: &Upload, raw: &kvf_upload_entry) -> Result<()> {
    let &kvf_upload_entry { range_count, stride_count, offset, .. } = raw;
    let count = range_count.max(stride_count);
    require!(count <= KVF_MAX_RANK, "there are {count} ranges or strides, but a tensor has {KVF_MAX_RANK} at most");
    // SAFETY: the caller vouches for the pointers.
    let (stored, result, ranges, strides, buffer) = unsafe {
        (
            given(name(raw.name, raw.name_length, "entry.name")?, "entry.name")?,
            name(raw.result_name, raw.result_name_length, "entry.result_name")?,
            array(raw.ranges, range_count, "entry.ranges")?,
            array(raw.strides, stride_count, "entry.strides")?,
            raw.buffer.as_ref(),
        )
    };
    let ranges = Vec::from_iter(ranges.iter().map(|range| range.start..range.start.saturating_add(range.count)));
    let mut entry =
        Entry::new(stored).named(result.unwrap_or(stored)).ranges(&ranges).cast(cast(raw.dtype, raw.flags)?);
    match buffer {
        Some(buffer) => entry = entry.destination(&buffer.0, offset),
        None => require!(offset == 0, "entry.offset is {offset}, but entry.buffer is NULL"),
    }
    upload.enqueue(&if raw.strides.is_null() { entry } else { entry.strides(strides) })
}

/// Makes an empty batch of tensors to load from `checkpoint`, with the GPU, threads and staging of
/// `context`, and keeps both alive. Stores it in `upload` for the caller to free with kvf_upload_free. It
/// reads nothing.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_upload_create(
    context: Option<&kvf_context>,
    checkpoint: Option<&kvf_checkpoint>,
    upload: Option<&mut MaybeUninit<*mut kvf_upload>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        let (context, checkpoint) = (&given(context, "context")?.0, &given(checkpoint, "checkpoint")?.0);
        store_new(upload, "upload", || Ok(kvf_upload(Upload::new(context, checkpoint))))
    })
}

/// Checks `entry` and adds it to `upload`, which keeps the entry's buffer alive. It reads no file and writes
/// no memory. A refused entry leaves the batch as it was.
///
/// Returns KVF_ERROR_NOT_FOUND if the checkpoint has no such tensor, and KVF_ERROR_INVALID_ARGUMENT if the
/// ranges, cast or destination do not fit it, the result name is taken, or kvf_upload_finish has been
/// called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_upload_enqueue(
    upload: Option<&kvf_upload>,
    entry: *const kvf_upload_entry,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        require!(!entry.is_null(), "entry is NULL");
        enqueue(&given(upload, "upload")?.0, &read(entry, "entry")?)
    })
}

/// Adds every tensor of the checkpoint to `upload`, whole and under its own name, or none if one is refused.
/// The library will allocate their memory. It reads no file.
///
/// - `dtype`: the KVF_DTYPE_* to cast to, or 0 to load as stored.
/// - `flags`: 0, or with a dtype KVF_ENTRY_FLOATS_ONLY.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if a tensor cannot be cast, a name is taken, or kvf_upload_finish has
/// been called.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_upload_enqueue_all(
    upload: Option<&kvf_upload>,
    dtype: u32,
    flags: u32,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || given(upload, "upload")?.0.enqueue_all(cast(dtype, flags)?))
}

/// Loads the batch of `upload`, once, and blocks until every byte has arrived or nothing more will be
/// written.
///
/// - `order`, `stream`: KVF_ORDER_NONE and NULL to start at once. With KVF_ORDER_AFTER_STREAM or
///   KVF_ORDER_ON_STREAM, the first write follows the work now queued on the stream.
/// - `options`: NULL for the defaults. Its progress callback runs on this thread, during this call.
/// - `tensors`: receives the results, for the caller to free with kvf_tensors_free. The upload must still be
///   freed.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if destinations overlap or the batch was loaded before,
/// KVF_ERROR_OUT_OF_MEMORY if the tensors do not fit, KVF_ERROR_CANCELLED after a cancel, KVF_ERROR_IO or
/// KVF_ERROR_NOT_FOUND if a file cannot be read, and KVF_ERROR_CORRUPT if one has changed since it was
/// opened. After a failure, what it allocated is freed and the caller's buffers hold undefined bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_upload_finish(
    upload: Option<&kvf_upload>,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_upload_options,
    tensors: Option<&mut MaybeUninit<*mut kvf_tensors>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer, and the caller gave the callback for its argument.
    guard(error, || unsafe {
        let kvf_upload_options { tier, flags, progress, progress_user_data, .. } = read(options, "options")?;
        check_flags(flags, KVF_UPLOAD_RELEASE_PAGE_CACHE, "options.flags")?;
        let after = args::order(order, stream).map(Order::stream)?;
        let options = UploadOptions { tier: optional(tier)?, after, release_page_cache: flags != 0 };
        let report = |done, total| match progress.map_or(0, |progress| progress(progress_user_data, done, total)) {
            0 => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        };
        store_new(tensors, "tensors", || given(upload, "upload")?.0.finish(&options, report).map(kvf_tensors))
    })
}

/// Makes the kvf_upload_finish of `upload`, running now on another thread or called later, stop soon with
/// KVF_ERROR_CANCELLED. It does not block: the writes have stopped only when that call returns.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_upload_cancel(
    upload: Option<&kvf_upload>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || given(upload, "upload").map(|upload| upload.0.cancel()))
}

/// Frees `upload`, or ignores NULL. The tensors that it gave stay valid. If it is the last to hold its
/// context or an entry's buffer, it blocks as kvf_context_free or kvf_buffer_free does.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_upload_free(upload: Option<Box<kvf_upload>>) {
    free(upload);
}
