//! One NIXL agent with its UCX backend: the only code that calls NIXL.
//!
//! Every method takes `&mut self`. UCX serializes a worker anyway, and one lock around it means that a connection
//! cannot be replaced between the check of a [`Peer`] and its use.

mod api;
mod locate;
mod segments;

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_int};
use std::path::Path;
use std::ptr::{null, null_mut};

use api::{Api, Handle, IN_PROGRESS, SUCCESS};

use super::descriptor::Span;
use crate::error::{Error, Result, error, require};

/// Settings for UCX, each of which a `UCX_` environment variable overrides.
/// - `cma` reads and writes another process with no part played by it, so nothing could make freeing memory safe.
/// - The default TCP segments of 8 KiB cost two thirds of the speed, and spin locks starve the progress thread
///   when cores are few (benchmark `remote`).
/// - A blocking `connect` to a host that is cut off would hold the whole agent for minutes.
/// - UCX would put its own buffers in System V segments, which the whole group can open.
///
/// NIXL splits this text at every comma, so no value can be a list.
const UCX_SETTINGS: &str =
    "TLS=^cma,TCP_CONN_NB=y,TCP_TX_SEG_SIZE=256k,TCP_RX_SEG_SIZE=256k,USE_MT_MUTEX=y,ALLOC_PRIO=mmap";
/// NIXL uses only transports that handle errors, so this keeps traffic out of System V segments whatever `UCX_TLS`
/// allows. `posix` takes it, whose files have mode 0600.
const AVOID_SYSV: &str = ",SYSV_ERROR_HANDLING=n";

/// Host memory (`None`), or the ordinal of a GPU in the process that owns the memory.
pub(super) type Place = Option<u32>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Read = 0,
    Write = 1,
}

/// One connection to another agent. Once that has failed, a new one to the same name does not revive this.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Peer {
    pub name: CString,
    serial: u64,
}

/// A run of bytes to move between registered host memory and a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Move {
    pub local: u64,
    pub remote: Span,
}

/// Names a read or write in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Request(u64);

/// A NIXL object and its destructor.
struct Owned(Handle, unsafe extern "C" fn(Handle) -> c_int);

impl Owned {
    fn new(
        what: &str,
        create: impl FnOnce(*mut Handle) -> c_int,
        destroy: unsafe extern "C" fn(Handle) -> c_int,
    ) -> Result<Self> {
        let mut handle = null_mut();
        check(create(&mut handle), what)?;
        Ok(Self(handle, destroy))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the handle came from the matching constructor, and this is its last use.
        unsafe { (self.1)(self.0) };
    }
}

pub(super) struct Nixl {
    api: &'static Api,
    peers: HashMap<CString, u64>,
    requests: HashMap<Request, (Owned, Peer)>,
    serial: u64,
    _backend: Owned,
    agent: Owned,
}

// SAFETY: NIXL's objects belong to no thread, and `&mut self` keeps calls apart.
unsafe impl Send for Nixl {}

fn check(status: c_int, what: &str) -> Result<()> {
    match status {
        SUCCESS => Ok(()),
        _ => Err(error!(Remote, "NIXL could not {what} (status {status}; its log on stderr has the cause)")),
    }
}

/// NIXL may give NULL for no bytes.
///
/// # Safety
/// Any other `data` must point to `len` bytes.
unsafe fn copied(data: *const u8, len: usize) -> Vec<u8> {
    // SAFETY: the caller vouches for the bytes.
    if data.is_null() { Vec::new() } else { unsafe { std::slice::from_raw_parts(data, len) }.to_vec() }
}

fn lost() -> Error {
    error!(Remote, "the peer has exited or closed its agent, or the link has dropped; import its descriptor anew")
}

/// Whether a `UCX_TLS` leaves no other way to send a message, so that avoiding `sysv` would leave none.
fn needs_sysv(transports: &str) -> bool {
    let carries_no_messages =
        |name: &str| ["self", "cma", "knem", "gdr_copy"].contains(&name) || name.starts_with("cuda");
    transports.split(',').all(|name| name == "sysv" || carries_no_messages(name))
}

/// The backend's configuration for `device`, given the values of `UCX_NET_DEVICES` and `UCX_TLS`.
fn settings(device: &str, devices: Option<&str>, transports: Option<&str>) -> Result<CString> {
    let plain = |c: char| c.is_ascii_graphic() && c != '=';
    require!(
        !device.is_empty() && device.chars().all(plain),
        "device is {device:?}, but must name a network device, such as \"lo\", \"eth0\" or \"mlx5_0:1\""
    );
    // NIXL lets the variable win in silence, and has no way to pass a list.
    let mut text = match devices {
        Some(set) => {
            require!(
                set == device,
                "device is {device:?}, but UCX_NET_DEVICES is {set:?}; make them agree or unset it"
            );
            UCX_SETTINGS.to_owned()
        }
        None => {
            require!(!device.contains(','), "device is the list {device:?}; set UCX_NET_DEVICES to the same list");
            format!("NET_DEVICES={device},{UCX_SETTINGS}")
        }
    };
    if !transports.is_some_and(needs_sysv) {
        text.push_str(AVOID_SYSV);
    }
    CString::new(text).map_err(|_| error!(Internal, "a NUL in UCX's settings"))
}

impl Nixl {
    /// Starts an agent that listens on `device`. `library` is where the caller expects NIXL to be.
    pub fn new(name: &CStr, device: &str, library: Option<&Path>) -> Result<Self> {
        let variable = |name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        let settings = settings(device, variable("UCX_NET_DEVICES").as_deref(), variable("UCX_TLS").as_deref())?;
        // UCX and NIXL start threads of their own here.
        crate::sync::without_host_signals(|| {
            api::keeping_signal_handlers(|| {
                let api = api::get(library)?;
                segments::made_private(|| Self::start(api, name, &settings, device))
            })
        })
    }

    fn start(api: &'static Api, name: &CStr, settings: &CStr, device: &str) -> Result<Self> {
        // The progress thread sleeps on UCX's events; the delay only bounds a missed one.
        let config =
            api::Config { progress_thread: true, workers: 1, progress_delay_us: 100_000, ..Default::default() };
        // SAFETY: every pointer is to a live string, struct or handle, and NIXL copies what it keeps.
        unsafe {
            let create = |out| (api.create_configured_agent)(name.as_ptr(), &config, out);
            let agent = Owned::new("create an agent", create, api.destroy_agent)?;
            let params = Owned::new("make a list", |out| (api.create_params)(out), api.destroy_params)?;
            check((api.params_add)(params.0, c"engine_config".as_ptr(), settings.as_ptr()), "take its settings")?;
            let create = |out| (api.create_backend)(agent.0, c"UCX".as_ptr(), params.0, out);
            let what = format!("start UCX on device {device:?}; see that `ip link` or `ibv_devices` lists it as up");
            let _backend = Owned::new(&what, create, api.destroy_backend)?;
            Ok(Self { api, peers: HashMap::new(), requests: HashMap::new(), serial: 0, _backend, agent })
        }
    }

    fn region_list(&self, place: Place, regions: &[Span]) -> Result<Owned> {
        let api = self.api;
        // SAFETY: the list only stores the numbers.
        unsafe {
            let create = |out| (api.create_reg_dlist)(place.is_some().into(), out);
            let list = Owned::new("make a list", create, api.destroy_reg_dlist)?;
            for region in regions {
                let device = place.unwrap_or(0).into();
                check((api.reg_dlist_add_desc)(list.0, region.start, region.len, device, null(), 0), "grow a list")?;
            }
            Ok(list)
        }
    }

    /// Opens `regions` to transfers.
    ///
    /// # Safety
    /// They must stay allocated until this agent is dropped: over TCP, UCX serves an address without checking it.
    pub unsafe fn register(&mut self, place: Place, regions: &[Span]) -> Result<()> {
        let list = self.region_list(place, regions)?;
        // SAFETY: the handles are live, and the caller vouches for the memory.
        check(unsafe { (self.api.register_mem)(self.agent.0, list.0, null_mut()) }, "register memory")
    }

    /// The keys to these registered regions and no others. With no regions, this agent's address instead.
    pub fn metadata(&mut self, place: Place, regions: &[Span]) -> Result<Vec<u8>> {
        let list = self.region_list(place, regions)?;
        let (mut data, mut len) = (null_mut(), 0);
        // SAFETY: on success NIXL hands over `len` bytes.
        unsafe {
            let status = (self.api.get_local_partial_md)(self.agent.0, list.0, &mut data, &mut len, null_mut());
            check(status, "describe this agent")?;
            let bytes = copied(data.cast(), len);
            (self.api.free)(data);
            Ok(bytes)
        }
    }

    /// Takes in another agent's address, which connects to it, or its keys.
    pub fn load(&mut self, metadata: &[u8]) -> Result<Peer> {
        let mut text = null_mut();
        // SAFETY: NIXL copies the bytes, and on success hands over a string.
        let name = unsafe {
            let status = (self.api.load_remote_md)(self.agent.0, metadata.as_ptr(), metadata.len(), &mut text);
            check(status, "reach the peer, which may have exited or be on another network")?;
            let name = CStr::from_ptr(text).to_owned();
            (self.api.free)(text.cast());
            name
        };
        self.serial += 1;
        let serial = *self.peers.entry(name.clone()).or_insert(self.serial);
        Ok(Peer { name, serial })
    }

    fn connected(&self, peer: &Peer) -> Result<()> {
        if self.peers.get(&peer.name) == Some(&peer.serial) { Ok(()) } else { Err(lost()) }
    }

    /// Ends a connection that has failed, and returns the error for that.
    pub fn disconnect(&mut self, peer: &Peer) -> Error {
        if self.connected(peer).is_ok() {
            self.peers.remove(&peer.name);
            // SAFETY: the handle and the string are live. NIXL may have forgotten the peer already.
            unsafe { (self.api.invalidate_remote_md)(self.agent.0, peer.name.as_ptr()) };
        }
        lost()
    }

    /// Starts moving bytes. Call [`Self::poll`] until it reports an end.
    ///
    /// # Safety
    /// Nothing else may use the local bytes until then.
    pub unsafe fn post(&mut self, peer: &Peer, direction: Direction, place: Place, moves: &[Move]) -> Result<Request> {
        self.connected(peer)?;
        let api = self.api;
        // SAFETY: the handles are live, and NIXL refuses bytes outside the registered regions.
        let (request, status) = unsafe {
            let list =
                |kind| Owned::new("make a list", |out| (api.create_xfer_dlist)(kind, out), api.destroy_xfer_dlist);
            let (near, far) = (list(0)?, list(place.is_some().into())?);
            for &Move { local, remote: Span { start, len } } in moves {
                check((api.xfer_dlist_add_desc)(near.0, local, len, 0), "grow a list")?;
                check((api.xfer_dlist_add_desc)(far.0, start, len, place.unwrap_or(0).into()), "grow a list")?;
            }
            let (agent, name) = (self.agent.0, peer.name.as_ptr());
            let create = |out| (api.create_xfer_req)(agent, direction as c_int, near.0, far.0, name, out, null_mut());
            let request = Owned::new("prepare a transfer", create, api.destroy_xfer_req)?;
            let status = (api.post_xfer_req)(agent, request.0, null_mut());
            (request, status)
        };
        if status < SUCCESS {
            self.release(request);
            return Err(self.disconnect(peer));
        }
        self.serial += 1;
        self.requests.insert(Request(self.serial), (request, peer.clone()));
        Ok(Request(self.serial))
    }

    /// The outcome of `request`, once it has one. It is given once.
    pub fn poll(&mut self, request: Request) -> Option<Result<()>> {
        let Some((handle, _)) = self.requests.get(&request) else {
            return Some(Err(error!(Internal, "a NIXL request was polled after its end")));
        };
        // SAFETY: both handles are live.
        let status = unsafe { (self.api.get_xfer_status)(self.agent.0, handle.0) };
        if status == IN_PROGRESS {
            return None;
        }
        let (handle, peer) = self.requests.remove(&request)?;
        self.release(handle);
        Some(if status == SUCCESS { Ok(()) } else { Err(self.disconnect(&peer)) })
    }

    /// Frees a request. This does not stop one that is in flight, whatever NIXL returns.
    fn release(&mut self, request: Owned) {
        // SAFETY: both handles are live.
        unsafe { (self.api.release_xfer_req)(self.agent.0, request.0) };
    }

    /// Queues a message. An error means that the connection had already failed.
    pub fn send(&mut self, peer: &Peer, message: &[u8]) -> Result<()> {
        self.connected(peer)?;
        // SAFETY: the handle and the string are live, and NIXL copies the message.
        let status = unsafe {
            (self.api.gen_notif)(self.agent.0, peer.name.as_ptr(), message.as_ptr(), message.len(), null_mut())
        };
        if status < SUCCESS { Err(self.disconnect(peer)) } else { Ok(()) }
    }

    /// The messages that have come since the last call, each with its sender's name.
    pub fn receive(&mut self) -> Result<Vec<(CString, Vec<u8>)>> {
        const WHAT: &str = "deliver notifications";
        let api = self.api;
        let mut messages = Vec::new();
        // SAFETY: names and messages point into `map`, and are copied while it lives.
        unsafe {
            let map = Owned::new("make a list", |out| (api.create_notif_map)(out), api.destroy_notif_map)?;
            check((api.get_notifs)(self.agent.0, map.0, null_mut()), WHAT)?;
            let (mut senders, mut count, mut name, mut data, mut len) = (0, 0, null(), null(), 0);
            check((api.notif_map_size)(map.0, &mut senders), WHAT)?;
            for sender in 0..senders {
                check((api.notif_map_get_agent_at)(map.0, sender, &mut name), WHAT)?;
                check((api.notif_map_get_notifs_size)(map.0, name, &mut count), WHAT)?;
                for index in 0..count {
                    check((api.notif_map_get_notif)(map.0, name, index, &mut data, &mut len), WHAT)?;
                    messages.push((CStr::from_ptr(name).to_owned(), copied(data, len)));
                }
            }
        }
        Ok(messages)
    }
}

impl Drop for Nixl {
    fn drop(&mut self) {
        for (request, _) in std::mem::take(&mut self.requests).into_values() {
            self.release(request);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_device_in_use_is_the_one_asked_for() {
        assert!(settings("lo", None, None).unwrap().to_str().unwrap().starts_with("NET_DEVICES=lo,"));
        assert!(!settings("a:1,b:1", Some("a:1,b:1"), None).unwrap().to_str().unwrap().contains("NET_DEVICES"));
        for (device, variable, words) in [
            ("", None, "must name"),
            ("lo,TLS=all", None, "must name"),
            ("l\0o", None, "must name"),
            ("a:1,b:1", None, "same list"),
            ("lo", Some("all"), "make them agree"),
        ] {
            assert!(settings(device, variable, None).unwrap_err().message().contains(words), "{device:?}");
        }
    }
}
