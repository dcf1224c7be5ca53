//! Agents.

use std::ffi::{CStr, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use crate::ffi::args::{Growable, fill, free, given, read, store_new, text, timeout};
use crate::ffi::constants::kvf_status;
use crate::ffi::error::{guard, kvf_error};
use crate::remote::{Agent, AgentOptions, MAX_MESSAGE_BYTES};

/// The most bytes in a notification.
pub const KVF_MAX_MESSAGE_BYTES: usize = 1024;
const _: () = assert!(KVF_MAX_MESSAGE_BYTES == MAX_MESSAGE_BYTES);

/// A NIXL endpoint that serves this process's exports and reaches other agents'.
pub struct kvf_agent(pub(super) Agent);

/// Options of kvf_agent_create.
#[repr(C)]
pub struct kvf_agent_options {
    pub size: usize,
    /// How long a peer may leave an import, or one piece of a transfer, unanswered. The default is 30 s.
    pub timeout_ns: u64,
    /// The path of NIXL's libnixl_capi.so or of its folder, or NULL. It is tried after KVFERRY_NIXL_LIB, and
    /// before the usual places. A process loads NIXL once, so its first agent decides.
    pub nixl_library: *const c_char,
}

// SAFETY: it starts with its size, and holds only numbers and a pointer that may be NULL.
unsafe impl Growable for kvf_agent_options {
    const FIRST_SIZE: usize = 16;
}

/// A message from a process that imported one of an agent's caches.
#[repr(C)]
pub struct kvf_notification {
    pub size: usize,
    /// 1 if every position of the sender's transfer arrived, and otherwise 0.
    pub arrived: u32,
    pub reserved: u32,
    /// What the sender passed to kvf_cache_notify, in the first `count` bytes. No NUL is added.
    pub message: [u8; KVF_MAX_MESSAGE_BYTES],
    /// How many bytes of `message` were sent.
    pub count: usize,
}

// SAFETY: it starts with its size, and holds only numbers.
unsafe impl Growable for kvf_notification {
    const FIRST_SIZE: usize = 1048;
}

/// Loads NIXL, and starts an agent that listens on one network device.
///
/// `device` names that device, such as "lo", "eth0" or "mlx5_0:1". `options` may be NULL. The new agent is
/// stored in `agent`, and the caller frees it with kvf_agent_free.
///
/// Returns KVF_OK; KVF_ERROR_UNSUPPORTED if NIXL cannot be loaded, or was loaded before a fork;
/// KVF_ERROR_INVALID_ARGUMENT if `device` is malformed or differs from UCX_NET_DEVICES; or KVF_ERROR_REMOTE
/// if NIXL cannot start on it.
///
/// It blocks while NIXL loads and starts, and while another thread creates an agent. It waits for no peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_agent_create(
    device: *const c_char,
    options: *const kvf_agent_options,
    agent: Option<&mut MaybeUninit<*mut kvf_agent>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let device = given(text(device, "device")?, "device")?;
        let kvf_agent_options { timeout_ns, nixl_library, .. } = read(options, "options")?;
        let options = AgentOptions { timeout: (timeout_ns > 0).then(|| Duration::from_nanos(timeout_ns)) };
        store_new(agent, "agent", || {
            if nixl_library.is_null() {
                return Agent::new(device, &options).map(kvf_agent);
            }
            let library = OsStr::from_bytes(CStr::from_ptr(nixl_library).to_bytes());
            Agent::with_nixl_library(device, library, &options).map(kvf_agent)
        })
    })
}

/// Takes the oldest notification that peers have sent to `agent` with kvf_cache_notify.
///
/// It blocks until there is one, for at most `timeout_ns`: 0 only looks, and KVF_FOREVER has no limit. The
/// message is copied into `notification`, a struct of the caller's whose `size` is set. Nothing needs freeing.
///
/// Returns KVF_OK; KVF_ERROR_TIMEOUT if none came; KVF_ERROR_REMOTE, once, if some were dropped because too
/// many lay unread; or KVF_ERROR_UNSUPPORTED in a forked child.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_agent_receive(
    agent: Option<&kvf_agent>,
    timeout_ns: u64,
    notification: *mut kvf_notification,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    let receive = || {
        let received = given(agent, "agent")?.0.receive(timeout(timeout_ns))?;
        let (mut message, count) = ([0; KVF_MAX_MESSAGE_BYTES], received.message.len());
        message[..count].copy_from_slice(&received.message);
        Ok(kvf_notification { size: 0, arrived: received.arrived.into(), reserved: 0, message, count })
    };
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe { fill(notification, "notification", receive) })
}

/// Frees the caller's handle `agent`, which may be NULL. It returns nothing, and cannot fail.
///
/// The agent ends once the caches imported through it are gone too. Only then does it stop serving, and let
/// go of the caches that it exported. If it ends in this call, the call blocks until its threads have stopped
/// and those caches are released, which waits for the GPU if that frees device or pinned memory.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_agent_free(agent: Option<Box<kvf_agent>>) {
    free(agent);
}
