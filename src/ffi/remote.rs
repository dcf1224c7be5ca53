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

/// Describes a cache for another process. `access` is a KVF_ACCESS_*. With a NULL `agent`, that
/// process is on this machine, and the cache lies in device memory or a shared pool. With an agent it
/// may be anywhere, any memory serves, and the agent keeps that memory until it ends.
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

/// The bytes to send, which live as long as the export. There are none for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_export_bytes(
    exported: Option<&kvf_export>,
    count: Option<&mut MaybeUninit<usize>>,
) -> *const c_void {
    lend(exported.map_or(&[], |exported| exported.export.bytes()), count).cast()
}

/// The file descriptors to send with them, in order. They belong to the export, which closes them.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_export_fds(
    exported: Option<&kvf_export>,
    count: Option<&mut MaybeUninit<usize>>,
) -> *const c_int {
    lend(exported.map_or(&[], |exported| &exported.fds), count)
}

#[unsafe(no_mangle)]
pub extern "C" fn kvf_export_free(exported: Option<Box<kvf_export>>) {
    free(exported);
}

/// Gives the cache that a descriptor describes. `fds` stay the caller's, and may be closed at once. A
/// descriptor made through an agent needs one here too, and the call waits for the peer to answer.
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

/// Sends a message to the agent that exported a remote cache: at once if `after` is NULL, or else when
/// that transfer ends, however it does. The call does not wait, and nothing acknowledges the message.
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
