//! Several reads or writes in flight at once: with io_uring, or with threads where that is refused.

use std::collections::VecDeque;
use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use io_uring::{IoUring, opcode, types::Fd};

use super::device::Channel;
use crate::sync::{Mutex, Thread};

/// The most operations that one queue gives the kernel at once. Only small, scattered blocks reach it.
const RING_DEPTH: usize = 64;
/// The most threads that stand in for one ring.
const THREADS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Direction {
    Read,
    Write,
}

#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub direction: Direction,
    pub memory: *mut u8,
    pub length: usize,
    pub offset: u64,
    /// The submitter's name for it.
    pub token: (usize, usize),
}

// SAFETY: `Queue::submit` requires that the memory is the operation's alone, whichever thread runs it.
unsafe impl Send for Operation {}

pub(super) type Completion = (Operation, io::Result<()>);

impl Operation {
    /// Moves everything after the first `done` bytes, on this thread.
    fn finish(self, channel: &Channel, done: usize) -> Completion {
        // SAFETY: `Queue::submit` requires that the memory is valid and the operation's alone until it completes.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.memory.add(done), self.length - done) };
        let result = match self.direction {
            Direction::Read => channel.read(bytes, self.offset + done as u64),
            Direction::Write => channel.write(bytes, self.offset + done as u64),
        };
        (self, result)
    }
}

/// Operations on one channel, for one thread at a time.
pub(super) struct Queue {
    channel: Arc<Channel>,
    waiting: VecDeque<Operation>,
    ring: Option<Ring>,
    threads: Option<Threads>,
    /// Operations that ended as they were submitted.
    ended: VecDeque<Completion>,
    /// Bytes that the channel moved, until someone takes the count.
    pub moved: u64,
    /// The same for those that [`Self::submit_around`] sent through the page cache.
    pub moved_cached: u64,
}

impl Queue {
    pub fn new(channel: Arc<Channel>) -> Self {
        let mut queue = Self {
            channel,
            waiting: VecDeque::new(),
            ring: None,
            threads: None,
            ended: VecDeque::new(),
            moved: 0,
            moved_cached: 0,
        };
        if queue.channel.device().descriptor().is_some() {
            queue.ring = if queue.channel.ring_refused() { None } else { Ring::new().ok() };
            if queue.ring.is_none() {
                queue.turn_to_threads();
            }
        }
        queue
    }

    fn turn_to_threads(&mut self) {
        self.channel.refuse_ring();
        self.threads = Some(Threads::new());
    }

    /// Adds an operation, which starts at the next `start` or `wait`.
    ///
    /// # Safety
    /// Its memory must stay valid, and be used by nothing else, until `wait` has returned it.
    pub unsafe fn submit(&mut self, operation: Operation) {
        self.waiting.push_back(operation);
    }

    /// As [`Self::submit`], but keeps direct I/O out of the file's first `boundary` bytes. What lies there is moved at
    /// once through `cached`, a buffered channel to the same file.
    ///
    /// # Safety
    /// As for [`Self::submit`].
    pub unsafe fn submit_around(&mut self, operation: Operation, boundary: u64, cached: &Channel) {
        let Operation { memory, length, offset, .. } = operation;
        let head = (boundary.saturating_sub(offset) as usize).min(length);
        if head == 0 || !self.channel.is_direct() {
            return self.waiting.push_back(operation);
        }
        let (_, result) = Operation { length: head, ..operation }.finish(cached, 0);
        if result.is_ok() {
            self.moved_cached += head as u64;
        }
        let rest = Operation {
            memory: memory.wrapping_add(head),
            length: length - head,
            offset: offset + head as u64,
            ..operation
        };
        if result.is_ok() && rest.length > 0 {
            self.waiting.push_back(rest);
        } else {
            self.ended.push_back((operation, result));
        }
    }

    pub fn start(&mut self) {
        if let (Some(ring), None) = (&mut self.ring, &self.threads)
            && let Some(descriptor) = self.channel.device().descriptor()
            && ring.start(descriptor, &mut self.waiting).is_err()
        {
            self.turn_to_threads();
        }
        if let Some(threads) = &mut self.threads {
            threads.start(&mut self.waiting, &self.channel);
        }
    }

    /// The next operation to complete, or `None` when none is left.
    pub fn wait(&mut self) -> Option<Completion> {
        self.start();
        if let Some(completion) = self.ended.pop_front() {
            return Some(completion);
        }
        let (operation, result) = self.complete()?;
        self.moved += if result.is_ok() { operation.length as u64 } else { 0 };
        Some((operation, result))
    }

    fn complete(&mut self) -> Option<Completion> {
        if let Some((operation, result)) = self.ring.as_mut().and_then(Ring::wait) {
            // Short operations and refusals are rare, and the channel knows what to do about each.
            let done = match -result {
                ..=0 => result as usize,
                libc::EINVAL | libc::EINTR | libc::EAGAIN | libc::ECANCELED | libc::EOPNOTSUPP => 0,
                code => return Some((operation, Err(io::Error::from_raw_os_error(code)))),
            };
            return Some(operation.finish(&self.channel, done));
        }
        let completed = self.threads.as_mut().and_then(Threads::wait);
        completed.or_else(|| Some(self.waiting.pop_front()?.finish(&self.channel, 0)))
    }

    /// Forgets what has not started and waits for the rest, after which no operation's memory is in use.
    pub fn drain(&mut self) {
        self.waiting.clear();
        while self.wait().is_some() {}
    }
}

struct Ring {
    ring: IoUring,
    /// What the kernel holds, by its user data.
    flying: [Option<Operation>; RING_DEPTH],
    /// An entry that the kernel refused is still in the ring, and must never be submitted.
    broken: bool,
}

impl Ring {
    fn new() -> io::Result<Self> {
        let ring = IoUring::new(RING_DEPTH as u32)?;
        // This feature came with the read and write operations, in Linux 5.6. An older ring would refuse each one.
        if !ring.params().is_feature_rw_cur_pos() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(Self { ring, flying: [None; RING_DEPTH], broken: false })
    }

    /// Gives the kernel as much of `waiting` as fits. After an error, `waiting` holds all that it did not take.
    fn start(&mut self, descriptor: RawFd, waiting: &mut VecDeque<Operation>) -> io::Result<()> {
        let mut pushed = Vec::new();
        for (index, place) in self.flying.iter_mut().enumerate().filter(|(_, place)| place.is_none()) {
            let Some(&operation) = waiting.front() else { break };
            let Operation { memory, offset, .. } = operation;
            let (file, length) = (Fd(descriptor), operation.length.min(1 << 30) as u32);
            let entry = match operation.direction {
                Direction::Read => opcode::Read::new(file, memory, length).offset(offset).build(),
                Direction::Write => opcode::Write::new(file, memory, length).offset(offset).build(),
            };
            // SAFETY: the queue's channel keeps the descriptor open, and `Queue::submit` vouches for the memory.
            if unsafe { self.ring.submission().push(&entry.user_data(index as u64)) }.is_err() {
                break;
            }
            *place = waiting.pop_front();
            pushed.push(index);
        }
        while !self.ring.submission().is_empty() {
            if let Err(cause) = self.ring.submit()
                && cause.kind() != io::ErrorKind::Interrupted
            {
                let refused = self.ring.submission().len();
                waiting.extend(pushed.iter().rev().take(refused).filter_map(|&index| self.flying[index].take()));
                self.broken = true;
                return Err(cause);
            }
        }
        Ok(())
    }

    /// An operation and the kernel's result for it.
    fn wait(&mut self) -> Option<(Operation, i32)> {
        while self.flying.iter().any(Option::is_some) {
            if let Some(entry) = self.ring.completion().next() {
                return Some((self.flying[entry.user_data() as usize].take()?, entry.result()));
            }
            // The kernel may still write to the memory, so there is no giving up.
            if self.broken || self.ring.submit_and_wait(1).is_err() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        None
    }
}

struct Threads {
    work: mpsc::Sender<Operation>,
    shared: Arc<Mutex<mpsc::Receiver<Operation>>>,
    report: mpsc::Sender<Completion>,
    reports: mpsc::Receiver<Completion>,
    handles: Vec<Thread>,
    flying: usize,
}

impl Threads {
    fn new() -> Self {
        let ((work, shared), (report, reports)) = (mpsc::channel(), mpsc::channel());
        Self { work, shared: Arc::new(Mutex::new(shared)), report, reports, handles: Vec::new(), flying: 0 }
    }

    /// Hands `waiting` to the threads. If not one can be started, the work stays there for the caller's own thread.
    fn start(&mut self, waiting: &mut VecDeque<Operation>, channel: &Arc<Channel>) {
        while self.handles.len() < THREADS.min(self.flying + waiting.len()) && self.spawn(channel.clone()).is_ok() {}
        if !self.handles.is_empty() {
            self.flying += waiting.drain(..).filter(|&operation| self.work.send(operation).is_ok()).count();
        }
    }

    fn spawn(&mut self, channel: Arc<Channel>) -> crate::Result<()> {
        let (shared, report) = (self.shared.clone(), self.report.clone());
        let next = move || shared.lock().recv();
        self.handles.push(Thread::spawn("kvferry-io", move || {
            while next().is_ok_and(|operation| report.send(operation.finish(&channel, 0)).is_ok()) {}
        })?);
        Ok(())
    }

    fn wait(&mut self) -> Option<Completion> {
        self.flying = self.flying.checked_sub(1)?;
        self.reports.recv().ok()
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // Dropping the only sender ends each thread's loop.
        self.work = mpsc::channel().0;
        self.handles.drain(..).for_each(Thread::join);
    }
}
