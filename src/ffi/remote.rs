//! Caches of other processes: exports, imports and notifications.

mod agent;
mod event;

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

use agent::kvf_agent;

use super::args::{array, free, given, store_new};
use super::cache::kvf_cache;
use super::constants::kvf_status;
use super::context::kvf_context;
use super::error::{guard, kvf_error};
use super::transfer::kvf_transfer;
use crate::error::{error, require, try_vec};
use crate::remote::{self, Access, Export};

/// The holder of the descriptor may use the cache as a source.
pub const KVF_ACCESS_READ_ONLY: u32 = 1;
/// The holder may also use it as a destination.
pub const KVF_ACCESS_WRITABLE: u32 = 2;

/// A cache's descriptor: bytes, and on one machine file descriptors too. It may be freed once they
/// are sent.
pub struct kvf_export {
    export: Export,
    fds: Vec<c_int>,
}

/// Gives the start of `items` and stores their count.
fn lend<T>(items: &[T], count: Option<&mut MaybeUninit<usize>>) -> *const T {
    count.map(|count| count.write(items.len()));
    if items.is_empty() { std::ptr::null() } else { items.as_ptr() }
}

/// Describes `cache` for another process, without waiting for any, and stores the descriptor in `exported`
/// for the caller to free with kvf_export_free. Send kvf_export_bytes and kvf_export_fds.
///
/// - `agent`: NULL for a process on this machine. The cache must then lie in device memory or a shared pool,
///   which is kept until every importer lets go. With an agent the process may be anywhere, any memory
///   serves, and the agent keeps that memory until it ends.
/// - `access`: a KVF_ACCESS_*. A read-only cache cannot be exported as writable.
///
/// Returns KVF_ERROR_UNSUPPORTED for a file or a remote cache, and with no agent for memory that cannot be
/// shared.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_cache_export(
    cache: Option<&kvf_cache>,
    agent: Option<&kvf_agent>,
    access: u32,
    exported: Option<&mut MaybeUninit<*mut kvf_export>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        let access = match access {
            KVF_ACCESS_READ_ONLY => Access::ReadOnly,
            KVF_ACCESS_WRITABLE => Access::Writable,
            _ => {
                return Err(error!(
                    InvalidArgument,
                    "access is {access}; pass KVF_ACCESS_READ_ONLY or KVF_ACCESS_WRITABLE"
                ));
            }
        };
        store_new(exported, "exported", || {
            let export = remote::export(&given(cache, "cache")?.0, agent.map(|agent| &agent.0), access)?;
            Ok(kvf_export { fds: export.fds().iter().map(AsRawFd::as_raw_fd).collect(), export })
        })
    })
}

/// Returns the bytes of `exported` to send, and stores their number in `count` unless that is NULL. The
/// export owns them. A NULL export gives NULL and 0.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_export_bytes(
    exported: Option<&kvf_export>,
    count: Option<&mut MaybeUninit<usize>>,
) -> *const c_void {
    lend(exported.map_or(&[], |exported| exported.export.bytes()), count).cast()
}

/// Returns the file descriptors of `exported` to send with its bytes, in order, and stores their number in
/// `count` unless that is NULL. The export owns the array, and closes them when it is freed. A NULL export,
/// or one through an agent, gives NULL and 0.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_export_fds(
    exported: Option<&kvf_export>,
    count: Option<&mut MaybeUninit<usize>>,
) -> *const c_int {
    lend(exported.map_or(&[], |exported| &exported.fds), count)
}

/// Frees `exported` and closes its file descriptors, or ignores NULL. What was sent can still be imported.
/// If it is the last to hold a cache in device memory, it may block as kvf_cache_free does.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_export_free(exported: Option<Box<kvf_export>>) {
    free(exported);
}

/// Opens the cache that another process exported, and stores it in `cache` for the caller to free with
/// kvf_cache_free.
///
/// - `context`: needs the exporter's GPU for device memory. If it has a GPU, a shared pool is pinned.
/// - `agent`: needed if the export used one, and kept alive by the cache. Otherwise it may be NULL.
/// - `bytes`, `byte_count`: what kvf_export_bytes gave.
/// - `fds`, `fd_count`: this process's copies of kvf_export_fds, in order. They stay the caller's, and may
///   be closed at once.
///
/// It blocks while the memory is mapped and pinned, or until the peer's agent answers, for this agent's
/// timeout at most. Returns KVF_ERROR_CORRUPT if the bytes were cut or changed, KVF_ERROR_UNSUPPORTED if
/// they need a later library, and KVF_ERROR_REMOTE if the exporter of device memory has exited, or the peer
/// has restarted or does not answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_cache_import(
    context: Option<&kvf_context>,
    agent: Option<&kvf_agent>,
    bytes: *const c_void,
    byte_count: usize,
    fds: *const c_int,
    fd_count: usize,
    cache: Option<&mut MaybeUninit<*mut kvf_cache>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer, and each file descriptor is seen to be open.
    guard(error, || unsafe {
        let (context, bytes) = (&given(context, "context")?.0, array(bytes.cast(), byte_count, "bytes")?);
        let (numbers, mut files) = (array(fds, fd_count, "fds")?, try_vec(fd_count, "file descriptors")?);
        for (index, &fd) in numbers.iter().enumerate() {
            require!(libc::fcntl(fd, libc::F_GETFD) >= 0, "fds[{index}] is {fd}, which is not an open file descriptor");
            files.push(BorrowedFd::borrow_raw(fd));
        }
        store_new(cache, "cache", || remote::import(context, agent.map(|agent| &agent.0), bytes, &files).map(kvf_cache))
    })
}

/// Sends a message to the agent that exported `cache`, which gets it from kvf_agent_receive. The call does
/// not wait, and nothing acknowledges the message.
///
/// - `after`: NULL to send at once, or a transfer at whose end to send, however it ends. The notification
///   says whether everything arrived. A failure to send it then is not reported.
/// - `message`, `count`: any bytes, KVF_MAX_MESSAGE_BYTES at most. They are copied.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT unless the cache was imported through an agent, and KVF_ERROR_REMOTE
/// if a message cannot be sent at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_cache_notify(
    cache: Option<&kvf_cache>,
    after: Option<&kvf_transfer>,
    message: *const c_void,
    count: usize,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        remote::notify(&given(cache, "cache")?.0, after.map(|after| &after.0), array(message.cast(), count, "message")?)
    })
}
