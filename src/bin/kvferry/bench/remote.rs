//! Cases whose source belongs to a second process: this program again, running the same case as the peer.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use kvferry::remote::{self, Access, Agent};
use kvferry::{Cache, CacheCopy, Context, ErrorKind, Order, Pattern, Side, Tier};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};

use super::routes::transfer;
use super::timing::{median_of, middle, once};
use super::{Bench, Case, LAYER_SEPARATE, Line, UNIVERSAL};
use crate::Result;

pub const CASES: &[Case] = &[
    Case::host(
        "remote",
        "Another process's universal blocks to layer-separate ones, through NIXL on loopback. Skipped without NIXL.",
        "One contiguous NIXL read.",
        |bench| run(bench, "remote", Way::Nixl, [UNIVERSAL, LAYER_SEPARATE]),
    ),
    Case::host(
        "remote_short_runs",
        "As remote, but from layer-separate blocks, whose contiguous runs are only 32 KiB.",
        "One contiguous NIXL read.",
        |bench| run(bench, "remote_short_runs", Way::Nixl, [LAYER_SEPARATE, UNIVERSAL]),
    ),
    Case::gpu(
        "imported_permute",
        "Layer-separate blocks in another process's GPU memory to universal ones on the GPU, through CUDA IPC.",
        "The same transfer from this process's own GPU memory.",
        |bench| run(bench, "imported_permute", Way::Ipc, [LAYER_SEPARATE, UNIVERSAL]),
    ),
    Case::gpu(
        "imported_onboard",
        "An onboard from another process's shared pool.",
        "The same transfer from this process's own pinned memory.",
        |bench| run(bench, "imported_onboard", Way::Pool, [UNIVERSAL, LAYER_SEPARATE]),
    ),
];

/// Set in the second process, whose standard input is a socket to the first.
const PEER: &str = "KVFERRY_BENCH_PEER";
const FD_SPACE: usize = rustix::cmsg_space!(ScmRights(4));

/// How the source is shared. Through NIXL the limit is one plain read, and otherwise the same copy from a local twin.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Nixl,
    Ipc,
    Pool,
}

fn run(bench: &Bench, case: &str, way: Way, [from, to]: [&str; 2]) -> Result<Vec<Line>> {
    let (src_tier, dst_tier) = match way {
        Way::Nixl => (Tier::System, Tier::System),
        Way::Ipc => (Tier::Device, Tier::Device),
        Way::Pool => (Tier::Pinned, Tier::Device),
    };
    let agent = match (way == Way::Nixl).then(|| Agent::new("lo", &Default::default())).transpose() {
        Err(missing) if missing.kind() == ErrorKind::Unsupported => {
            return Ok(vec![Line { case: case.into(), ..Line::default() }.note("skipped", missing.to_string())]);
        }
        agent => agent?,
    };
    let (context, layout) = (&bench.context, bench.shape.layout(from)?);
    if std::env::var_os(PEER).is_some() {
        let cache = match way {
            Way::Pool => remote::allocate_shared(context, &layout, src_tier)?,
            _ => Cache::allocate(context, &layout, src_tier, &Default::default())?,
        };
        fill(context, &cache)?;
        return serve(&cache, agent.as_ref()).map(|()| Vec::new());
    }

    let peer = Peer::start(case, bench.shape.blocks)?;
    let (twin, dst) = (bench.pool(from, src_tier)?, bench.pool(to, dst_tier)?);
    fill(context, &twin.cache)?;
    let imported = peer.import(context, agent.as_ref())?;
    let fetch = || transfer(bench, CacheCopy::new(Side::blocks(&imported, &twin.ids), dst.side()), Order::Unordered);
    let limit = || match way {
        Way::Nixl => Ok(remote::plain_read(&imported, &dst.buffer, twin.payload())?),
        _ => transfer(bench, twin.copy_to(&dst), Order::Unordered),
    };
    // In turns, since two processes on one machine make each other's speed drift.
    let mut limits = Vec::new();
    let seconds = median_of(|| {
        limits.push(once(limit)?);
        once(fetch)
    })?;
    dst.poison()?;
    fetch()?;
    let line = Line::new(case, twin.payload(), seconds, middle(limits), dst.wrong_bytes(&twin)?);
    Ok(vec![line.note("source", imported.tier().to_string()).note("source_layout", from)])
}

/// The same random bytes in both processes.
fn fill(context: &Context, cache: &Cache) -> Result {
    let all: Vec<_> = (0..cache.layout().geometry().blocks as i64).collect();
    Ok(context
        .fill(&Side::blocks(cache, &all), Pattern::Random(0), Order::Unordered, &Default::default())?
        .wait(None)?)
}

/// Sends the descriptor, and stays until the first process hangs up.
fn serve(cache: &Cache, agent: Option<&Agent>) -> Result {
    let mut socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let export = remote::export(cache, agent, Access::Writable)?;
    let (fds, mut space) = (export.fds(), [MaybeUninit::uninit(); FD_SPACE]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, net::SendFlags::empty())?;
    socket.write_all(export.bytes())?;
    socket.shutdown(Shutdown::Write)?;
    Ok(socket.read_to_end(&mut Vec::new()).map(drop)?)
}

struct Peer {
    child: Child,
    socket: UnixStream,
}

impl Peer {
    fn start(case: &str, blocks: u64) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["bench", "--case", case, "--blocks", &blocks.to_string()]).env(PEER, "1");
        Ok(Self { child: command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?, socket })
    }

    fn import(&self, context: &Context, agent: Option<&Agent>) -> Result<Cache> {
        let (mut space, mut bytes, mut files) = ([MaybeUninit::uninit(); FD_SPACE], Vec::new(), Vec::new());
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = net::RecvFlags::CMSG_CLOEXEC;
        if net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?.bytes == 0 {
            return Err("the second process ended before it exported its cache".into());
        }
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                files.extend(fds);
            }
        }
        (&self.socket).read_to_end(&mut bytes)?;
        Ok(remote::import(context, agent, &bytes, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>())?)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        _ = self.socket.shutdown(Shutdown::Both);
        _ = self.child.wait();
    }
}
