//! Agents.

use std::ffi::c_char;
use std::mem::MaybeUninit;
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

#[repr(C)]
pub struct kvf_agent_options {
    pub size: usize,
    /// How long a peer may leave an import, or one piece of a transfer, unanswered. The default is 30 s.
    pub timeout_ns: u64,
}

// SAFETY: it starts with its size, and holds only numbers.
unsafe impl Growable for kvf_agent_options {
    const FIRST_SIZE: usize = 16;
}

#[repr(C)]
pub struct kvf_notification {
    pub size: usize,
    /// 1 if every position of the sender's transfer arrived, and otherwise 0.
    pub arrived: u32,
    pub reserved: u32,
    pub message: [u8; KVF_MAX_MESSAGE_BYTES],
    /// How many bytes of `message` were sent.
    pub count: usize,
}

// SAFETY: it starts with its size, and holds only numbers.
unsafe impl Growable for kvf_notification {
    const FIRST_SIZE: usize = 1048;
}

/// Loads NIXL and starts listening on one network device, such as "lo", "eth0" or "mlx5_0:1".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_agent_create(
    device: *const c_char,
    options: *const kvf_agent_options,
    agent: Option<&mut MaybeUninit<*mut kvf_agent>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (device, timeout_ns) = (given(text(device, "device")?, "device")?, read(options, "options")?.timeout_ns);
        let options = AgentOptions { timeout: (timeout_ns > 0).then(|| Duration::from_nanos(timeout_ns)) };
        store_new(agent, "agent", || Agent::new(device, &options).map(kvf_agent))
    })
}

/// Takes the oldest notification, waiting for one. It returns KVF_ERROR_TIMEOUT if none comes.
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

/// The agent ends once the caches imported through it are gone too. Only then does it stop serving,
/// and let go of what it exported.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_agent_free(agent: Option<Box<kvf_agent>>) {
    free(agent);
}
