//! Streams of tensors.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use super::tensors::kvf_tensors;
use super::upload::{kvf_upload, upload_options};
use crate::Stream;
use crate::checkpoint::{Tensor, TensorStream, TensorStreamOptions, Tensors, UploadOptions};
use crate::error::{Result, error};
use crate::ffi::args::{Growable, array, free, given, read, store, store_new, timeout};
use crate::ffi::constants::kvf_status;
use crate::ffi::error::{guard, kvf_error};
use crate::sync::{Mutex, Process};

const TURN_POLL: Duration = Duration::from_micros(200);

/// The entries of an upload, which come one by one while the next are being read.
pub struct kvf_tensor_stream {
    tensors: Mutex<TensorStream>,
    process: Process,
}

impl kvf_tensor_stream {
    /// The timeout also covers the wait for another thread's turn.
    fn next(&self, streams: &[Stream], timeout: Option<Duration>) -> Result<Option<Tensor>> {
        // A forked child may find the lock held for ever.
        if !self.process.is_current() {
            return Err(error!(Unsupported, "the stream belongs to the process before a fork; start a new one"));
        }
        let Some(timeout) = timeout else { return self.tensors.lock().next_after(streams, None) };
        let began = Instant::now();
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            match self.tensors.try_lock() {
                Some(mut tensors) => return tensors.next_after(streams, Some(left)),
                None if left.is_zero() => return Err(error!(Timeout, "another thread is waiting for the next tensor")),
                None => std::thread::sleep(left.min(TURN_POLL)),
            }
        }
    }
}

/// For kvf_upload_stream alone: give the tensors in the order that they were enqueued.
pub const KVF_UPLOAD_KEEP_ORDER: u32 = 4;

/// Options of kvf_upload_stream.
#[repr(C)]
pub struct kvf_tensor_stream_options {
    pub size: usize,
    /// The KVF_TIER_* of the tensors. The default is the context's GPU if it has one, or else system memory.
    pub tier: u32,
    /// KVF_UPLOAD_* flags.
    pub flags: u32,
    /// The most memory for staging and for tensors that the caller has not kept. The default is 1 GiB. A
    /// larger tensor still comes, alone.
    pub window_bytes: u64,
}

// SAFETY: it starts with its size, and holds only numbers.
unsafe impl Growable for kvf_tensor_stream_options {
    const FIRST_SIZE: usize = 24;
}

/// Starts to read the entries of `upload`, in place of kvf_upload_finish, and does not wait for them.
///
/// - `options`: NULL for the defaults.
/// - `tensor_stream`: receives the stream, for the caller to free with kvf_tensor_stream_free. The upload
///   must still be freed, which may be done at once.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if an entry has a buffer or the batch was loaded before. Refused
/// arguments leave the batch as it was. Any other failure uses it up, such as KVF_ERROR_OUT_OF_MEMORY if the
/// first tensors do not fit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_upload_stream(
    upload: Option<&kvf_upload>,
    options: *const kvf_tensor_stream_options,
    tensor_stream: Option<&mut MaybeUninit<*mut kvf_tensor_stream>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        // SAFETY: the header's rules cover the pointer.
        let kvf_tensor_stream_options { tier, flags, window_bytes, .. } = unsafe { read(options, "options") }?;
        let keep_order = flags & KVF_UPLOAD_KEEP_ORDER != 0;
        let UploadOptions { tier, release_page_cache, bypass_page_cache, .. } =
            upload_options(tier, flags & !KVF_UPLOAD_KEEP_ORDER)?;
        let options = TensorStreamOptions { tier, window_bytes, keep_order, release_page_cache, bypass_page_cache };
        store_new(tensor_stream, "tensor_stream", || {
            let tensors = Mutex::new(given(upload, "upload")?.0.stream(&options)?);
            Ok(kvf_tensor_stream { tensors, process: Process::current() })
        })
    })
}

/// Blocks until the next tensor of `tensor_stream` has arrived, for `timeout_ns` nanoseconds at most, or
/// KVF_FOREVER. By default they come in the order of the files and of the bytes in them. Threads take
/// turns in this call. Where it frees device or pinned memory, as after the last tensor, the driver waits for
/// every stream, whatever the timeout.
///
/// - `streams`, `stream_count`: the CUDA streams whose queued work may still use earlier tensors. The memory
///   of those that were freed before this call is written again only after that work. NULL and 0 if there
///   are none.
/// - `tensors`: receives a set of that one tensor, for the caller to free with kvf_tensors_free, or NULL
///   after the last. It is valid for as long as it is kept, and keeping it never stalls the stream.
///
/// Returns KVF_ERROR_TIMEOUT if it has not arrived yet, after which the stream goes on. It fails as
/// kvf_upload_finish does if memory runs out or a file cannot be read, and then reads no more and repeats
/// the error. The tensors that it gave stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_tensor_stream_next(
    tensor_stream: Option<&kvf_tensor_stream>,
    streams: *const *mut c_void,
    stream_count: usize,
    timeout_ns: u64,
    tensors: Option<&mut MaybeUninit<*mut kvf_tensors>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        let handle = given(tensor_stream, "tensor_stream")?;
        // SAFETY: the header's rules cover the array and each stream in it.
        let streams: Vec<Stream> = unsafe {
            array(streams, stream_count, "streams")?.iter().map(|&raw| Stream::from_raw(raw)).collect::<Result<_>>()?
        };
        store(tensors, "tensors", || {
            let next = handle.next(&streams, timeout(timeout_ns))?;
            Ok(next.map_or(std::ptr::null_mut(), |tensor| Box::into_raw(Box::new(kvf_tensors(Tensors::of(tensor))))))
        })
    })
}

/// Stops the reads of `tensor_stream`, waits for those that have begun, and frees it, or ignores NULL. The
/// tensors that it gave stay valid. For device or pinned memory, it blocks while the driver waits for every
/// stream.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_tensor_stream_free(tensor_stream: Option<Box<kvf_tensor_stream>>) {
    free(tensor_stream);
}
