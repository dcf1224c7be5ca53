//! What one process has of an open store.

use std::fmt;
use std::ops::Range;
use std::ptr::copy_nonoverlapping;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::budgets::Budgets;
use super::disk::files::Files;
use super::index::arena::{Index, Ref};
use super::index::lock::SharedIndex;
use crate::api::context::Context;
use crate::error::{Error, Result, error};
use crate::memory::{BorrowOptions, Buffer, pin_piece_bytes};
use crate::metrics::log::LogLevel;
use crate::schedule::task::WorkQueue;
use crate::sync::{Condvar, Mutex};

/// Each has one piece at the disk, or is verifying it. With 8 or 16, the disk idles now and then (`store_disk`).
const DISK_THREADS: usize = 32;
/// A lasting trouble is logged this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Shared {
    pub index: SharedIndex,
    pub files: Files,
    pub budgets: Budgets,
    /// Starts each error.
    pub name: String,
    /// Whether this process packs what it puts.
    pub packs: bool,
    /// For the transfers that wait for this store's disk.
    pub disk_queue: WorkQueue,
    pub backlog: Backlog,
    /// The arena as pageable memory, and as pinned memory once that has been tried.
    memory: Buffer,
    pinned: once_cell::sync::OnceCell<Option<Buffer>>,
    /// Never held together with the index's lock.
    pub local: Mutex<Local>,
    pub changed: Condvar,
}

/// What this process's threads tell each other.
#[derive(Default)]
pub(crate) struct Local {
    /// Takes the warnings, until the store is closed.
    pub context: Option<Context>,
    /// Leases that could not be given back, since a stopped process had the index.
    pub unreleased: Vec<Ref>,
    /// What was put since the disk's writer was last woken.
    pub unwritten_bytes: u64,
    pub is_woken: bool,
    /// Threads that wait for a wish.
    pub waiters: usize,
    /// The disk's progress at which one of them last gave up.
    pub stalled_at: Option<u64>,
    /// Whether this process has bound a space. One that only looks leaves the disk to the others.
    pub is_active: bool,
    pub is_closing: bool,
    pub has_closed: bool,
    pub shed_writes: Option<u64>,
    warned_at: [Option<Instant>; 2],
}

#[derive(Clone, Copy)]
pub(crate) enum Trouble {
    FailingDisk,
    SlowDisk,
}

impl Shared {
    pub fn new(context: &Context, index: SharedIndex, files: Files, name: String, packs: bool) -> Result<Self> {
        let budgets = index.lock().inspect(Index::audit_if_asked)?.budgets();
        let segment = index.segment.clone();
        // SAFETY: the buffer keeps the segment.
        let memory =
            unsafe { Buffer::borrow(None, segment.as_ptr() as u64, segment.bytes(), Default::default(), segment) }?;
        let local = Mutex::new(Local { context: Some(context.clone()), ..Local::default() });
        let (disk_queue, pinned, changed) = (WorkQueue::new(DISK_THREADS), Default::default(), Condvar::new());
        Ok(Self {
            index,
            files,
            budgets,
            name,
            packs,
            disk_queue,
            backlog: Backlog::default(),
            memory,
            pinned,
            local,
            changed,
        })
    }

    pub fn lock(&self) -> Result<Index<'_>> {
        self.index.lock().map_err(|cause| self.blame(cause))
    }

    pub fn blame(&self, cause: Error) -> Error {
        cause.within(&self.name)
    }

    pub fn context(&self) -> Result<Context> {
        self.index.presence.check_process()?;
        self.local.lock().context.clone().ok_or_else(|| error!(Internal, "a closed store is in use"))
    }

    pub fn warn(&self, line: fmt::Arguments<'_>) {
        if let Ok(context) = self.context() {
            context.engine().log(LogLevel::Warning, format_args!("{}: {line}", self.name));
        }
    }

    pub fn warn_of(&self, trouble: Trouble, line: fmt::Arguments<'_>) {
        let mut local = self.local.lock();
        let last = &mut local.warned_at[trouble as usize];
        if last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            *last = Some(Instant::now());
            drop(local);
            self.warn(line);
        }
    }

    /// Pins the memory tier, once. If that fails, blocks pass through staging.
    pub fn pin_memory(&self, context: &Context) {
        let pin = || {
            let (segment, gpu) = (self.index.segment.clone(), context.engine().enter()?);
            let register_piece_bytes = pin_piece_bytes(segment.bytes(), None)?;
            let options = BorrowOptions { register: true, register_piece_bytes, ..Default::default() };
            segment.touch(context.engine().threads);
            // SAFETY: the buffer keeps the segment.
            unsafe { Buffer::borrow(Some(&gpu), segment.as_ptr() as u64, segment.bytes(), options, segment) }
        };
        let warn = |cause: &Error| self.warn(format_args!("its memory tier stays pageable, which is slower: {cause}"));
        self.pinned.get_or_init(|| (self.budgets.memory_bytes > 0).then(|| pin().inspect_err(warn).ok()).flatten());
    }

    pub fn memory(&self) -> &Buffer {
        self.pinned.get().and_then(Option::as_ref).unwrap_or(&self.memory)
    }

    /// Calls `visit` with the address of each stretch of a block's bytes from `start` on, and its place among those.
    fn each_stretch(
        &self,
        rooms: &[Range<u64>],
        start: u64,
        bytes: usize,
        mut visit: impl FnMut(*mut u8, Range<usize>),
    ) {
        let (mut skipped, mut done) = (start, 0);
        for room in rooms {
            assert!(room.end <= self.memory.bytes(), "a room left the store's memory");
            let first = room.end.min(room.start + skipped);
            let count = ((room.end - first) as usize).min(bytes - done);
            visit(self.memory.as_ptr().wrapping_add(first as usize), done..done + count);
            (skipped, done) = (skipped - (first - room.start), done + count);
        }
        assert_eq!(done, bytes, "a block's rooms are too short");
    }

    /// The bytes mean nothing unless the rooms stay their part's until this returns.
    pub fn read_rooms(&self, rooms: &[Range<u64>], bytes: &mut [u8]) {
        self.each_stretch(rooms, 0, bytes.len(), |room, stretch| {
            // SAFETY: the stretch lies in the arena, which `bytes` does not.
            unsafe { copy_nonoverlapping(room, bytes[stretch.clone()].as_mut_ptr(), stretch.len()) }
        });
    }

    /// The rooms must be a draft of this process's.
    pub fn write_rooms(&self, rooms: &[Range<u64>], start: u64, bytes: &[u8]) {
        self.each_stretch(rooms, start, bytes.len(), |room, stretch| {
            // SAFETY: the stretch lies in the arena, which `bytes` does not.
            unsafe { copy_nonoverlapping(bytes[stretch.clone()].as_ptr(), room, stretch.len()) }
        });
    }
}
