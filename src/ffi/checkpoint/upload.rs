//! Uploads.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::ControlFlow;

use super::kvf_checkpoint;
use super::tensors::kvf_tensors;
use crate::Order;
use crate::checkpoint::{Upload, UploadOptions};
use crate::error::Result;
use crate::ffi::args::{self, Growable, check_flags, free, given, optional, read, store_new};
use crate::ffi::constants::kvf_status;
use crate::ffi::context::kvf_context;
use crate::ffi::error::{guard, kvf_error};

/// A batch of tensors to load from one checkpoint. Nothing is read or written before kvf_upload_finish or
/// kvf_upload_stream.
pub struct kvf_upload(pub(super) Upload);

/// Drop the files from the page cache as they are read, and bypass it for what it lacks.
pub const KVF_UPLOAD_RELEASE_PAGE_CACHE: u32 = 1;
/// Read what the page cache lacks with direct I/O, which leaves the cache as it was. By default reads fill
/// it, so that the ranks which load one checkpoint read the disk once between them.
pub const KVF_UPLOAD_BYPASS_PAGE_CACHE: u32 = 2;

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

pub(super) fn upload_options(tier: u32, flags: u32) -> Result<UploadOptions> {
    check_flags(flags, KVF_UPLOAD_RELEASE_PAGE_CACHE | KVF_UPLOAD_BYPASS_PAGE_CACHE, "options.flags")?;
    Ok(UploadOptions {
        tier: optional(tier)?,
        after: None,
        release_page_cache: flags & KVF_UPLOAD_RELEASE_PAGE_CACHE != 0,
        bypass_page_cache: flags & KVF_UPLOAD_BYPASS_PAGE_CACHE != 0,
    })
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
        let after = args::order(order, stream).map(Order::stream)?;
        let options = UploadOptions { after, ..upload_options(tier, flags)? };
        let report = |done, total| match progress.map_or(0, |progress| progress(progress_user_data, done, total)) {
            0 => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        };
        store_new(tensors, "tensors", || given(upload, "upload")?.0.finish(&options, report).map(kvf_tensors))
    })
}

/// Makes the kvf_upload_finish of `upload`, running now on another thread or called later, stop soon with
/// KVF_ERROR_CANCELLED. It does not block: the writes have stopped only when that call returns. A stream that
/// kvf_upload_stream has started goes on until it is freed.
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
