//! A cache in the caller's own file: bytes at the layout's offsets, and nothing else.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use rustix::fs::OFlags;

use super::device::{Caching, Channel, Device};
use super::duplicate::Duplicate;
use super::queue::{Direction, Operation, Queue};
use super::task::{Area, Failures, Step, file_side, meet, source_tokens, staged};
use crate::error::{Error, Result, require};
use crate::layout::{Axis, Layout};
use crate::memory::check_size_limit;
use crate::plan::{Nesting, SRC, Selection, Tiling, nests};
use crate::steps::job::Job;

/// Bounds the list of operations where runs are only a few bytes long.
const MOST_WAITING: usize = 1024;

/// The caller's file.
struct Borrowed {
    given: Duplicate,
    /// Takes its place once direct I/O was refused.
    buffered: OnceCell<Duplicate>,
}

impl Borrowed {
    fn file(&self) -> &File {
        self.buffered.get().unwrap_or(&self.given)
    }
}

impl Device for Borrowed {
    fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        self.file().read(bytes, offset)
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        self.file().write(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.given.sync()
    }

    fn leave_direct(&self) -> io::Result<()> {
        self.buffered.get_or_try_init(|| self.given.buffered()).map(drop)
    }

    fn descriptor(&self) -> Option<RawFd> {
        self.file().descriptor()
    }
}

pub(super) struct Plain {
    pub channel: Arc<Channel>,
    pub writable: bool,
    offset: u64,
}

impl Plain {
    pub fn new(descriptor: BorrowedFd<'_>, offset: u64, layout: &Layout) -> Result<Self> {
        let (buffers, bytes) = (layout.buffer_count(), layout.buffer_bytes());
        require!(buffers == 1, "layout \"{layout}\" has {buffers} buffers, but a file is one; give no axis before a /");
        let failed = |cause| Error::io("cannot use it", cause);
        let given = Duplicate::of(descriptor).map_err(failed)?;
        let (flags, found) = (given.flags(), given.metadata().map_err(failed)?);
        require!(found.is_file() || found.file_type().is_block_device(), "it is no regular file or block device");
        require!(
            !flags.intersects(OFlags::WRONLY | OFlags::APPEND | OFlags::PATH),
            "it was opened with O_WRONLY, O_APPEND or O_PATH; open it with O_RDONLY or O_RDWR"
        );
        let (end, length) = (offset.saturating_add(bytes), if found.is_file() { found.len() } else { i64::MAX as u64 });
        require!(end <= length, "it has {length} bytes, but the layout needs {bytes} from offset {offset}; extend it");
        let writable = flags.contains(OFlags::RDWR);
        if writable && found.is_file() {
            check_size_limit(end)?;
        }
        let caching = if flags.contains(OFlags::DIRECT) { Caching::Direct } else { Caching::Buffered };
        let device = Arc::new(Borrowed { given, buffered: OnceCell::new() });
        Ok(Self { channel: Arc::new(Channel::new(device, caching)), writable, offset })
    }

    /// Moves one piece of a job, a tile at a time. Staging has the file's order of axes, so runs stay long.
    pub fn run(
        &self,
        queue: &mut Queue,
        direction: Direction,
        job: &Job,
        area: Area<'_>,
        step: &mut Step<'_>,
    ) -> Result<Failures> {
        let guide = &file_side(job, direction).selection;
        let tiling = Tiling::new(guide, area.bytes.len() as u64);
        let (layout, mut failures) = (tiling.staging_layout(guide)?, Failures::new());
        for tile in (0..tiling.count()).map(|index| tiling.tile(index)).filter(|tile| tile.elements() > 0) {
            let (part, staging) = (job.narrow(&tile), tiling.staged(&layout, &tile));
            let jobs = vec![staged(part.clone(), direction, staging.clone(), area.buffer, area.offset)];
            match direction {
                Direction::Write => {
                    let lost = step(jobs)?;
                    failures.extend(self.move_tile(queue, direction, &part, &staging, area.bytes, &lost)?);
                    failures.extend(lost);
                }
                Direction::Read => {
                    let lost = self.move_tile(queue, direction, &part, &staging, area.bytes, &Failures::new())?;
                    failures.extend(lost.into_iter().chain(step(jobs)?));
                }
            }
        }
        Ok(failures)
    }

    /// Reads or writes each run of a tile, except for the ids whose source is `lost`.
    fn move_tile(
        &self,
        queue: &mut Queue,
        direction: Direction,
        part: &Job,
        staging: &Selection,
        memory: &mut [u8],
        lost: &Failures,
    ) -> Result<Failures> {
        let file = &file_side(part, direction).selection;
        let (per_id, window) = (file.tokens_per_id(), file.window.range(Axis::Token));
        let tokens_of = |position: usize| -> Range<u64> {
            let edge = |position: usize| (position as u64 * per_id).clamp(window.start, window.end) - window.start;
            source_tokens(part, &(edge(position)..edge(position + 1)))
        };
        let (planned, base) = (nests([file, staging], Nesting::Following(SRC), [0; 2])?, memory.as_mut_ptr());
        let mut flight = Flight { queue, waiting: 0, failed: BTreeMap::new() };
        for nest in planned {
            nest.walk([file, staging], [&[self.offset], &[0]], |runs| {
                let position = (runs.tokens[SRC] / per_id) as usize;
                let length = (runs.elements * file.layout.dtype().size()) as usize;
                if !lost.iter().any(|(tokens, _)| meet(tokens, &tokens_of(position))) {
                    for [offset, at] in runs.pairs() {
                        let memory = base.wrapping_add(at as usize);
                        // SAFETY: a staging layout fits the area and has no two runs that overlap, and `flight`
                        // waits for every operation before the borrow of the area ends.
                        unsafe { flight.submit(Operation { direction, memory, length, offset, token: (position, 0) }) };
                    }
                }
                Ok(())
            })?;
        }
        flight.finish();
        let verb = if direction == Direction::Read { "read" } else { "write" };
        let failures = std::mem::take(&mut flight.failed).into_iter().map(|(position, cause)| {
            let block = file.locate(position as u64 * per_id).0;
            (tokens_of(position), Error::io(format_args!("block {block}: cannot {verb} it"), cause))
        });
        Ok(failures.collect())
    }
}

/// Operations in flight, which end before it does.
struct Flight<'a> {
    queue: &'a mut Queue,
    waiting: usize,
    /// By position.
    failed: BTreeMap<usize, io::Error>,
}

impl Flight<'_> {
    /// # Safety
    /// As for [`Queue::submit`], until this is finished or dropped.
    unsafe fn submit(&mut self, operation: Operation) {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.queue.submit(operation) };
        self.waiting += 1;
        if self.waiting == MOST_WAITING {
            self.finish();
        }
    }

    fn finish(&mut self) {
        while let Some((operation, result)) = self.queue.wait() {
            if let Err(cause) = result {
                if operation.direction == Direction::Read {
                    // The tile is passed on whole, and must not carry an earlier transfer's bytes.
                    // SAFETY: the operation has ended, and its memory is still borrowed.
                    unsafe { operation.memory.write_bytes(0, operation.length) };
                }
                self.failed.entry(operation.token.0).or_insert(cause);
            }
        }
        self.waiting = 0;
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        self.queue.drain();
    }
}
