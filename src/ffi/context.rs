//! Contexts.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::{Arc, OnceLock};

use super::args::{Growable, UserData, check_reserved, free, given, optional, read, store, store_new, timeout};
use super::buffer::kvf_release_callback;
use super::constants::{KVF_LOG_DEBUG, KVF_LOG_ERROR, KVF_LOG_WARNING, KVF_NO_DEVICE, kvf_status};
use super::error::{guard, kvf_error};
use crate::error::{Result, error, require};
use crate::{Context, ContextOptions, LogLevel, Logger};

/// One GPU or none, with its streams, threads, staging and counters.
pub struct kvf_context(pub(super) Context);

/// Takes the `user_data` that was given with it, a KVF_LOG_* `level`, and one `line`, which lives until it
/// returns. It runs on any thread, the library's too, and on several at once. It must not wait for a
/// transfer.
pub type kvf_log_callback = Option<unsafe extern "C" fn(user_data: *mut c_void, level: u32, line: *const c_char)>;

/// Options of kvf_context_create.
#[repr(C)]
pub struct kvf_context_options {
    pub size: usize,
    /// The most host staging, at least 1 MiB. The default is 512 MiB, allocated only as it is needed.
    pub staging_bytes: u64,
    /// Host threads for each route, KVF_MAX_THREADS at most. The default is what the affinity mask and
    /// cgroup allow, up to 16.
    pub threads: u32,
    /// The most thread blocks in any kernel, which caps how much of the GPU a transfer takes. The default is
    /// no cap.
    pub max_thread_blocks: u32,
    /// Where log lines go, or NULL for nowhere. It may be called until `log_release` is.
    pub log: kvf_log_callback,
    /// The first argument of `log` and `log_release`.
    pub log_user_data: *mut c_void,
    /// Runs once, after the last line, or is NULL. It does not run if kvf_context_create fails.
    pub log_release: kvf_release_callback,
    /// The least important KVF_LOG_* level to log. The default is KVF_LOG_WARNING.
    pub log_level: u32,
    pub reserved: u32,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_context_options {
    const FIRST_SIZE: usize = 56;
}

/// The log callback's argument, which is released with the last logger that holds it.
struct LogData {
    user_data: UserData,
    /// Set only once the context exists.
    release: OnceLock<kvf_release_callback>,
}

impl Drop for LogData {
    fn drop(&mut self) {
        if let Some(Some(release)) = self.release.take() {
            // SAFETY: the caller gave this function for this argument.
            unsafe { release(self.user_data.get()) }
        }
    }
}

fn convert(options: &kvf_context_options, data: Arc<LogData>) -> Result<ContextOptions> {
    let &kvf_context_options { staging_bytes, threads, max_thread_blocks, log_level, reserved, .. } = options;
    check_reserved(reserved, "options.reserved")?;
    let log_level = match log_level {
        KVF_LOG_ERROR => LogLevel::Error,
        0 | KVF_LOG_WARNING => LogLevel::Warning,
        KVF_LOG_DEBUG => LogLevel::Debug,
        _ => return Err(error!(InvalidArgument, "options.log_level is {log_level}, which names no level")),
    };
    let logger = options.log.map(|log| -> Logger {
        Arc::new(move |level, line| {
            let line = CString::new(line.replace('\0', "\\0")).unwrap_or_default();
            // SAFETY: the caller gave this function for these arguments.
            unsafe { log(data.user_data.get(), level as u32, line.as_ptr()) }
        })
    });
    Ok(ContextOptions { threads, staging_bytes, max_thread_blocks, logger, log_level })
}

/// Makes a context, and stores it in `context` for the caller to free with kvf_context_free.
///
/// - `device`: a GPU's number, or KVF_NO_DEVICE for host memory and files, which need no driver.
/// - `options`: NULL for the defaults. Its log callback runs on any thread, and can outlive kvf_context_free
///   while transfers or uploads remain. Keep its data valid until `log_release` runs.
///
/// With a GPU, it blocks while the driver starts and makes the GPU's primary context, unless the process has
/// those already. Returns KVF_ERROR_NO_GPU if there is no usable driver or no such GPU, or if its compute
/// capability is below 7.5.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_context_create(
    device: i32,
    options: *const kvf_context_options,
    context: Option<&mut MaybeUninit<*mut kvf_context>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        require!(device >= KVF_NO_DEVICE, "device is {device}; pass a GPU's number or KVF_NO_DEVICE");
        let raw = read(options, "options")?;
        let data = Arc::new(LogData { user_data: UserData(raw.log_user_data), release: OnceLock::new() });
        let options = convert(&raw, data.clone())?;
        store_new(context, "context", || Context::new(device.try_into().ok(), &options).map(kvf_context))?;
        _ = data.release.set(raw.log_release);
        Ok(())
    })
}

/// Blocks until no transfer of `context` is in flight, for `timeout_ns` nanoseconds at most, or KVF_FOREVER.
/// Call it to shut down, and never from a callback. It waits for held stages too, but not for the replays of
/// a graph, and it does not refuse new transfers.
///
/// Returns KVF_OK however the transfers ended, or KVF_ERROR_TIMEOUT if some still use their memory.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_context_drain(
    context: Option<&kvf_context>,
    timeout_ns: u64,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || given(context, "context")?.0.drain(timeout(timeout_ns)))
}

/// Stores in `value` one figure that `context` has kept since it was made. It does not block.
///
/// - `counter`: a KVF_COUNTER_*.
/// - `route`: the KVF_ROUTE_* to count, or 0 for all.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_context_counter(
    context: Option<&kvf_context>,
    counter: u32,
    route: u32,
    value: Option<&mut MaybeUninit<u64>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        store(value, "value", || Ok(given(context, "context")?.0.counter(counter.try_into()?, optional(route)?)))
    })
}

/// Frees `context`, or ignores NULL. It never waits for a transfer: those in flight run to their end, and
/// buffers and caches stay valid. With none in flight, it blocks while the context's threads exit and its
/// staging and GPU memory are freed.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_context_free(context: Option<Box<kvf_context>>) {
    free(context);
}
