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

use super::chunked::{file_side, staged};
use super::duplicate::Duplicate;
use super::tiles::Staging;
use super::visits::{Failures, meet, source_tokens};
use crate::error::{Error, Result, require, try_push};
use crate::io::channel::{Caching, Channel, Device};
use crate::io::queue::{Batch, Direction, Extent, Queue};
use crate::layout::{Axis, Layout};
use crate::memory::check_size_limit;
use crate::pipeline::chain::{self, Step};
use crate::pipeline::fence::Fence;
use crate::pipeline::slots::Slot;
use crate::plan::{Nesting, SRC, Selection, Tiling, nests};
use crate::steps::job::{Job, Operand};

/// Bounds the list of extents where runs are only a few bytes long.
const MOST_EXTENTS: usize = 1024;

/// Starts jobs in which a slot has taken a file's place. It gives their fence, and the tokens that their source lacks.
pub(super) type Exchange<'a> = dyn Fn(Vec<Job>) -> Result<(Fence, Failures)> + 'a;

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

    /// Moves one piece of a job. Staging has the file's order of axes, so runs stay long.
    pub fn run(
        &self,
        staging: Staging<'_>,
        direction: Direction,
        job: &Job,
        exchange: &Exchange<'_>,
    ) -> Result<Failures> {
        let guide = &file_side(job, direction).selection;
        let tiling = Tiling::new(guide, staging.slots[0].capacity());
        let (layout, mut failures) = (tiling.staging_layout(guide)?, Failures::new());
        let windows = (0..tiling.count()).map(|index| tiling.tile(index)).filter(|window| window.elements() > 0);
        let tiles = windows.map(|window| {
            let (part, staged) = (job.narrow(&window), tiling.staged(&layout, &window));
            Ok(Tile {
                part,
                direction,
                staged,
                batch: Batch::default(),
                lost: Failures::new(),
                failed: BTreeMap::new(),
            })
        });
        let mut trade = |tile: &mut Tile, slot: &mut Slot| {
            tile.note_io();
            let in_slot = Operand::in_slot(tile.staged.clone(), slot, 0);
            let (fence, lost) = exchange(vec![staged(tile.part.clone(), direction, in_slot)])?;
            tile.lost = lost;
            Ok(fence)
        };
        let mut start = |tile: &mut Tile, slot: &mut Slot| tile.start_io(staging.queue, self.offset, slot);
        let mut report = |tile: &mut Tile, _: &mut Slot| tile.report(&mut failures).map(|()| Fence::Passed);
        let mut steps = match direction {
            Direction::Read => [Step::Host(&mut start), Step::Host(&mut trade), Step::Host(&mut report)],
            Direction::Write => [Step::Host(&mut trade), Step::Host(&mut start), Step::Host(&mut report)],
        };
        chain::run(staging.gpu, staging.slots, tiles, &mut steps)?;
        Ok(failures)
    }
}

struct Tile {
    part: Job,
    direction: Direction,
    /// Where it lies in its slot.
    staged: Selection,
    /// Its latest extents, each labelled with its position among the file's ids.
    batch: Batch,
    /// What the source of a write lacks.
    lost: Failures,
    /// What the disk failed, by position.
    failed: BTreeMap<usize, io::Error>,
}

impl Tile {
    fn file(&self) -> &Selection {
        &file_side(&self.part, self.direction).selection
    }

    fn tokens_at(&self, position: usize) -> Range<u64> {
        let (per_id, window) = (self.file().tokens_per_id(), self.file().window.range(Axis::Token));
        let edge = |position: usize| (position as u64 * per_id).clamp(window.start, window.end) - window.start;
        source_tokens(&self.part, &(edge(position)..edge(position + 1)))
    }

    /// Starts to read or write each run, except for the ids whose source is lost. `base` is the cache's file offset.
    fn start_io(&mut self, queue: &Queue<'_>, base: u64, slot: &Slot) -> Result<Fence> {
        let (file, staged, mut extents) = (self.file().clone(), self.staged.clone(), Vec::new());
        // SAFETY: a staging layout fits the slot and has no two runs that overlap, and the slot is left alone until
        // each fence has passed.
        let start = |direction, extents| unsafe { queue.start(direction, extents) };
        for nest in nests([&file, &staged], Nesting::Following(SRC), [0; 2])? {
            nest.walk([&file, &staged], [&[base], &[0]], |runs| {
                let label = (runs.tokens[SRC] / file.tokens_per_id()) as usize;
                let length = (runs.elements * file.layout.dtype().size()) as usize;
                if self.lost.iter().any(|(tokens, _)| meet(tokens, &self.tokens_at(label))) {
                    return Ok(());
                }
                for [offset, at] in runs.pairs() {
                    if extents.len() == MOST_EXTENTS {
                        let (mut fence, batch) = start(self.direction, std::mem::take(&mut extents));
                        fence.wait(None)?;
                        self.batch = batch;
                        self.note_io();
                    }
                    extents.push(Extent { memory: slot.as_ptr().wrapping_add(at as usize), length, offset, label });
                }
                Ok(())
            })?;
        }
        let (fence, batch) = start(self.direction, extents);
        self.batch = batch;
        Ok(fence)
    }

    /// Once the latest extents have ended, takes note of those that failed.
    fn note_io(&mut self) {
        for (extent, cause) in self.batch.take_failures() {
            if self.direction == Direction::Read {
                // The tile is passed on whole, and must not carry an earlier transfer's bytes.
                // SAFETY: the extent has ended, and lies in the slot that this tile still has.
                unsafe { extent.memory.write_bytes(0, extent.length) };
            }
            self.failed.entry(extent.label).or_insert(cause);
        }
    }

    fn report(&mut self, failures: &mut Failures) -> Result<()> {
        self.note_io();
        for (position, cause) in std::mem::take(&mut self.failed) {
            let (block, _) = self.file().locate(position as u64 * self.file().tokens_per_id());
            let cause = Error::io(format_args!("block {block}: cannot {} it", self.direction.verb()), cause);
            try_push(failures, (self.tokens_at(position), cause), "failures")?;
        }
        self.lost.drain(..).try_for_each(|lost| try_push(failures, lost, "failures"))
    }
}
