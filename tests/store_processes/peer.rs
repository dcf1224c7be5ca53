//! The test's side of a peer: a process that it starts, calls, stops and kills.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, set_parent_process_death_signal, waitid};
use serde::de::DeserializeOwned;

use crate::calls::{Answer, Call, Failure, Levels, Outcomes, Setup, Stats};
use crate::common::rig::{is_brief, skip};
use crate::server;
use crate::values::Shard;

const PEER: &str = "KVFERRY_TEST_PEER";
/// Far longer than all the waits that one call can meet.
const HANG: Duration = Duration::from_secs(120);

/// A test that starts peers must do all its work in here. In a peer, this serves calls instead, and never returns.
pub fn with_peers(test: impl FnOnce()) {
    if std::env::var_os(PEER).is_some() {
        server::serve();
    }
    if is_brief() { skip("it needs processes of its own").unwrap_or(()) } else { test() }
}

/// The folder of a store that is not made yet. Declare it before its peers.
pub struct Site {
    pub setup: Setup,
    _parent: tempfile::TempDir,
}

impl Site {
    pub fn new(memory_bytes: u64, disk_bytes: u64) -> Self {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("store");
        Self { setup: Setup { folder, memory_bytes, disk_bytes, packs: true, is_on_gpu: false }, _parent: parent }
    }

    pub fn open(&self) -> Peer {
        Peer::start().opening(&self.setup)
    }

    /// How many keys of a space a new store with these budgets holds.
    pub fn capacity(&self, space: usize) -> u32 {
        Self::new(self.setup.memory_bytes, self.setup.disk_bytes).open().ask(&Call::Fill(space))
    }

    /// The greater of the files' lengths and their blocks, which must be within the budget.
    pub fn checked_disk_bytes(&self) -> u64 {
        const BOOKKEEPING_BYTES: u64 = 32 << 10;
        let files = self.setup.folder.read_dir().into_iter().flatten();
        let files: Vec<_> = files.filter_map(|file| file.ok()?.metadata().ok()).collect();
        let bytes = files.iter().map(|file| file.len().max(512 * file.blocks())).sum();
        assert!(bytes <= self.setup.disk_bytes.max(BOOKKEEPING_BYTES), "the files take {bytes} bytes: {files:?}");
        bytes
    }
}

/// A row of the kernel's table of System V segments.
pub struct SegmentRow {
    pub id: u64,
    pub mode: u32,
    pub bytes: u64,
    pub creator: u32,
    pub attached: u64,
    pub owner: u32,
    pub resident_bytes: u64,
}

pub fn segments() -> Vec<SegmentRow> {
    let row = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let number = |column: usize| words[column].parse::<u64>().unwrap();
        SegmentRow {
            id: number(1),
            mode: u32::from_str_radix(words[2], 8).unwrap(),
            bytes: number(3),
            creator: number(4) as u32,
            attached: number(6),
            owner: number(7) as u32,
            resident_bytes: number(14),
        }
    };
    std::fs::read_to_string("/proc/sysvipc/shm").unwrap().lines().skip(1).map(row).collect()
}

/// Dropping it kills it.
pub struct Peer {
    child: Child,
    socket: BufReader<UnixStream>,
    has_ended: bool,
}

impl Peer {
    /// The thread must have the name of its test, and outlive the peer.
    pub fn start() -> Self {
        Self::start_under(&[])
    }

    /// `wrapper` is a command that runs its last arguments.
    pub fn start_under(wrapper: &[&str]) -> Self {
        assert!(std::env::var_os(PEER).is_none(), "a peer must start no peers");
        let (program, (socket, theirs)) = (std::env::current_exe().unwrap(), UnixStream::pair().unwrap());
        let words: Vec<_> = wrapper.iter().copied().chain(program.to_str()).collect();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        command.env(PEER, "1").env("KVFERRY_AUDIT_STORE", "1").stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        // What each thread's cache of free chunks holds would count as heap in use, and creeps up for many minutes.
        command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
        // SAFETY: the closure makes one system call. It ends even a stopped peer if the test is killed.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        socket.set_read_timeout(Some(HANG)).unwrap();
        Self { child: command.spawn().unwrap(), socket: BufReader::new(socket), has_ended: false }
    }

    #[track_caller]
    pub fn opening(mut self, setup: &Setup) -> Self {
        assert_eq!(self.ask::<Vec<String>>(&Call::Open(setup.clone())), [""; 0]);
        self
    }

    pub fn send(&mut self, call: &Call) {
        self.socket.get_mut().write_all(format!("{}\n", serde_json::json!(call)).as_bytes()).unwrap();
    }

    /// `None` if the peer has died.
    #[track_caller]
    pub fn receive(&mut self) -> Option<Answer> {
        let mut line = String::new();
        let read = self.socket.read_line(&mut line);
        assert!(!read.is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock), "a call hangs");
        line.ends_with('\n').then(|| serde_json::from_str(&line).unwrap())
    }

    #[track_caller]
    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T, Failure> {
        self.receive().expect("the peer has died").map(|value| serde_json::from_value(value).unwrap())
    }

    #[track_caller]
    pub fn try_ask<T: DeserializeOwned>(&mut self, call: &Call) -> Result<T, Failure> {
        self.send(call);
        self.answer()
    }

    #[track_caller]
    pub fn ask<T: DeserializeOwned>(&mut self, call: &Call) -> T {
        match self.try_ask(call) {
            Ok(value) => value,
            Err(failure) => panic!("{call:?} failed: {failure:?}"),
        }
    }

    /// Makes a call that must succeed, whatever it gives.
    #[track_caller]
    pub fn tell(&mut self, call: &Call) {
        self.ask::<serde_json::Value>(call);
    }

    #[track_caller]
    pub fn put(&mut self, shard: Shard, keys: &[u32], version: u32) {
        let outcomes: Outcomes = self.ask(&Call::Put(shard, keys.to_vec(), version));
        assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
    }

    /// Gets keys, all of whose cells must have this version.
    #[track_caller]
    pub fn check(&mut self, shard: Shard, keys: &[u32], version: u32) {
        let outcomes: Outcomes = self.ask(&Call::Get(shard, keys.to_vec()));
        assert_eq!(outcomes, vec![Ok(vec![version; shard.cells().count()]); keys.len()]);
    }

    pub fn stats(&mut self) -> Stats {
        self.ask(&Call::Stats)
    }

    pub fn segment(&mut self) -> SegmentRow {
        let [id, _] = self.ask::<Levels>(&Call::Levels).segment.unwrap();
        // The table is read in pieces, so a row can be missed while other tests change it.
        (0..100).find_map(|_| segments().into_iter().find(|row| row.id == id)).unwrap()
    }

    pub fn stop(&mut self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
        self.wait_for_signal();
    }

    /// Waits until it has stopped or died.
    pub fn wait_for_signal(&mut self) {
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), options).unwrap();
    }

    pub fn resume(&mut self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    /// Returns once it is gone. It must not have ended in any other way before.
    pub fn kill(&mut self) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }
        self.child.kill().unwrap();
        _ = waitid(WaitId::Pid(Pid::from_child(&self.child)), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        // A kill right after a segment is made leaves its id. Until the wait, nobody else can have this process id.
        let is_left = |row: &SegmentRow| row.creator == self.child.id() && row.attached == 0 && row.resident_bytes == 0;
        for row in segments().into_iter().filter(is_left) {
            // SAFETY: no memory is passed.
            unsafe { libc::shmctl(row.id as i32, libc::IPC_RMID, std::ptr::null_mut()) };
        }
        let status = self.child.wait().unwrap();
        assert!(status.signal() == Some(libc::SIGKILL) || std::thread::panicking(), "a peer ended with {status}");
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.kill();
    }
}
