//! The other process: this test program again, serving commands on a Unix socket.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use kvferry::remote::{self, Access, Agent};
use kvferry::{Cache, Context, Tier};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid};
use serde::{Deserialize, Serialize};

use crate::model::Shape;
use crate::{PATIENCE, device, host};

const ROLE: &str = "KVFERRY_TEST_PEER";
const FD_SPACE: usize = rustix::cmsg_space!(ScmRights(64));

/// What kind of memory the peer exports, and how.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Pool,
    PinnedPool,
    Served,
    ServedFromGpu,
    Device,
    /// Each buffer somewhere inside a larger allocation.
    DeviceSlices,
    /// Over several `cuMemMap` mappings.
    Mapped,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Makes a cache, which replaces the last one, and answers with its descriptor.
    Export(Shape, Kind, bool),
    /// Answers with the cache's bytes.
    Dump,
    /// Drops the cache, and allocates and fills another of its size, which may take its place.
    Free,
    CloseAgent,
    /// Answers with a notification's flag and message.
    Receive,
    /// Queues slow work, a constant fill of block 0 and an event, and answers with the event.
    FillLate(u8),
}

pub struct Message {
    pub bytes: Vec<u8>,
    pub files: Vec<OwnedFd>,
}

impl Message {
    pub fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.files.iter().map(AsFd::as_fd).collect()
    }

    pub fn import(&self, context: &Context, agent: Option<&Agent>) -> kvferry::Result<Cache> {
        remote::import(context, agent, &self.bytes, &self.fds())
    }
}

fn send(mut socket: &UnixStream, bytes: &[u8], fds: &[BorrowedFd<'_>]) {
    let mut space = [MaybeUninit::uninit(); FD_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(fds)));
    net::sendmsg(socket, &[IoSlice::new(&bytes.len().to_ne_bytes())], &mut control, net::SendFlags::empty()).unwrap();
    socket.write_all(bytes).unwrap();
}

fn receive(mut socket: &UnixStream) -> Option<Message> {
    let (mut space, mut len) = ([MaybeUninit::uninit(); FD_SPACE], [0; 8]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let read = || net::recvmsg(socket, &mut [IoSliceMut::new(&mut len)], &mut control, net::RecvFlags::CMSG_CLOEXEC);
    rustix::io::retry_on_intr(read).ok().filter(|read| read.bytes == 8)?;
    let rights = control
        .drain()
        .filter_map(|each| if let RecvAncillaryMessage::ScmRights(fds) = each { Some(fds) } else { None });
    let mut message = Message { files: rights.flatten().collect(), bytes: vec![0; usize::from_ne_bytes(len)] };
    socket.read_exact(&mut message.bytes).ok().map(|()| message)
}

pub struct Peer {
    child: Child,
    socket: UnixStream,
}

/// This program, set to run one test of its own.
pub fn rerun(test: &str) -> Command {
    rerun_under(&[], test)
}

/// The same, started by a `launcher` that ends by replacing itself with its arguments.
pub fn rerun_under(launcher: &[&str], test: &str) -> Command {
    let mut words = launcher.iter().map(Into::into).chain([std::env::current_exe().unwrap()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command.args(["--exact", test, "--ignored", "--nocapture"]).env(ROLE, "1").stdout(Stdio::null());
    // SAFETY: these are two system calls.
    unsafe {
        command.pre_exec(|| {
            // UCX lets its sockets be inherited, which would keep other tests' connections open.
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            // A stopped peer must not outlive a test that was killed.
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        })
    };
    command
}

pub fn is_rerun() -> bool {
    std::env::var_os(ROLE).is_some()
}

impl Peer {
    pub fn start() -> Self {
        Self::start_under(&[])
    }

    pub fn start_under(launcher: &[&str]) -> Self {
        let (socket, theirs) = UnixStream::pair().unwrap();
        socket.set_read_timeout(PATIENCE).unwrap();
        Self { child: rerun_under(launcher, "peer::serve").stdin(OwnedFd::from(theirs)).spawn().unwrap(), socket }
    }

    pub fn ask(&self, request: Request) -> Message {
        send(&self.socket, &serde_json::to_vec(&request).unwrap(), &[]);
        receive(&self.socket).unwrap_or_else(|| panic!("the peer did not answer {request:?}"))
    }

    pub fn export(&self, shape: &Shape, kind: Kind, access: Access) -> Message {
        self.ask(Request::Export(shape.clone(), kind, access == Access::Writable))
    }

    pub fn dump(&self) -> Vec<u16> {
        self.ask(Request::Dump).bytes.as_chunks().0.iter().map(|&pair| u16::from_ne_bytes(pair)).collect()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stop(&self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
        assert!(waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }
}

/// Kills it.
impl Drop for Peer {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn make(context: &Context, shape: &Shape, kind: Kind) -> Cache {
    let pool = |tier| shape.filled(context, remote::allocate_shared(context, &shape.layout(), tier).unwrap());
    match kind {
        Kind::Pool => pool(Tier::System),
        Kind::PinnedPool => pool(Tier::Pinned),
        Kind::Served => shape.allocate(context, Tier::System),
        Kind::Device | Kind::ServedFromGpu => shape.allocate(context, Tier::Device),
        Kind::DeviceSlices => shape.filled(context, device::slices(context, &shape.layout())),
        Kind::Mapped => shape.filled(context, device::mapped(context, &shape.layout(), true)),
    }
}

#[test]
#[ignore = "the other process of these tests"]
fn serve() {
    if !is_rerun() {
        return;
    }
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let (mut agent, mut current, mut events) = (None, None, Vec::new());
    while let Some(message) = receive(&socket) {
        let mut answer = Vec::new();
        match (serde_json::from_slice(&message.bytes).unwrap(), &current) {
            (Request::Export(shape, kind, writable), _) => {
                let context = if matches!(kind, Kind::Pool | Kind::Served) { host() } else { crate::gpu().unwrap() };
                let served = matches!(kind, Kind::Served | Kind::ServedFromGpu);
                let agent = served.then(|| &*agent.get_or_insert_with(|| crate::agent(None).unwrap()));
                let (cache, access) =
                    (make(&context, &shape, kind), if writable { Access::Writable } else { Access::ReadOnly });
                let export = remote::export(&cache, agent, access).unwrap();
                send(&socket, export.bytes(), &export.fds());
                current = Some((context, shape, kind, cache));
                continue;
            }
            (Request::Dump, Some((context, shape, _, cache))) => {
                answer.extend(shape.read(context, cache).into_iter().flat_map(u16::to_ne_bytes));
            }
            (Request::Free, _) => {
                let (context, mut shape, kind, cache) = current.take().unwrap();
                drop(cache);
                shape.seed += 1000;
                let cache = make(&context, &shape, kind);
                current = Some((context, shape, kind, cache));
            }
            (Request::CloseAgent, _) => agent = None,
            (Request::Receive, _) => {
                let notification = agent.as_ref().unwrap().receive(PATIENCE).unwrap();
                answer = [vec![notification.arrived.into()], notification.message].concat();
            }
            (Request::FillLate(value), Some((context, _, _, cache))) => {
                let event = device::fill_late(context, cache, value);
                answer = event.bytes().to_vec();
                events.push(event);
            }
            (request, None) => panic!("{request:?} needs a cache"),
        }
        send(&socket, &answer, &[]);
    }
}
