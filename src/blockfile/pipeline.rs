//! Moves chunks between a file and windows of staging memory. While the disk works on some windows, this thread sums
//! and copies another.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use xxhash_rust::xxh3::xxh3_64;

use super::geometry::Region;
use super::queue::{Direction, Operation, Queue};
use super::record::Version;
use super::volume::{Begun, Volume};
use crate::error::{Error, Result, error};

/// A read or write of one file block. It moves every chunk that holds some of `region`.
#[derive(Clone, Debug)]
pub(super) struct Access {
    pub block: u64,
    pub region: Region,
    /// The tag to store, or to expect.
    pub tag: Option<u64>,
}

/// One chunk of one access, in a window.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cell {
    pub access: usize,
    pub chunk: usize,
    /// Its offset in the window.
    pub at: usize,
    checksum: u64,
}

impl Cell {
    /// Whether `next` follows it in the same block.
    fn precedes(&self, next: &Self) -> bool {
        self.access == next.access && self.chunk + 1 == next.chunk
    }
}

/// How each access has fared. One that has failed moves no further chunks.
pub(super) struct Outcomes(Vec<Result<()>>);

impl Outcomes {
    pub fn fail(&mut self, access: usize, cause: Error) {
        if self.is_ok(access) {
            self.0[access] = Err(cause);
        }
    }

    pub fn is_ok(&self, access: usize) -> bool {
        self.0[access].is_ok()
    }
}

/// The other side of a read or write.
pub(super) trait Peer {
    /// Fills `cells` for a write, or takes them, proved, from a read. An error fails everything unfinished.
    fn exchange(&mut self, window: usize, bytes: &mut [u8], cells: &[Cell], outcomes: &mut Outcomes) -> Result<()>;

    /// Whether it may fail single accesses of a write, whose blocks should then keep what they hold.
    fn may_lack_blocks(&self) -> bool {
        false
    }

    /// The tag for an access of a write that was given none. It is asked once the access's first cells are filled.
    fn inherited_tag(&self, _access: usize) -> Option<u64> {
        None
    }

    /// The version of a block that a read must find. A peer that reads one block in several runs keeps the first.
    fn version(&mut self, volume: &Volume, block: u64) -> Result<Version> {
        volume.version(block)
    }
}

/// Runs `accesses` through `windows`, each of which is page-aligned and holds the largest chunk. Returns an outcome
/// for each access, once no I/O is in flight.
pub(super) fn run(
    volume: &Volume,
    queue: &mut Queue,
    direction: Direction,
    accesses: &[Access],
    windows: Vec<&mut [u8]>,
    peer: &mut dyn Peer,
) -> Vec<Result<()>> {
    let _turn = (direction == Direction::Write).then(|| volume.turns.take(accesses));
    let mut pipeline = Pipeline {
        volume,
        queue,
        direction,
        accesses,
        peer,
        windows: windows.into_iter().map(Window::new).collect(),
        outcomes: Outcomes(vec![Ok(()); accesses.len()]),
        writes: vec![None; accesses.len()],
        versions_read: vec![None; accesses.len()],
        written: Vec::new(),
        started: 0,
        backlog: VecDeque::new(),
    };
    let mut idle: Vec<usize> = (0..pipeline.windows.len()).rev().collect();
    loop {
        while let Some(&window) = idle.last()
            && pipeline.load(window)
        {
            if pipeline.launch(window) {
                idle.pop();
            }
        }
        let Some(window) = pipeline.wait() else { break };
        pipeline.land(window);
        idle.push(window);
    }
    pipeline.commit();
    std::mem::take(&mut pipeline.outcomes.0)
}

struct Window<'a> {
    /// Not a reference, because the kernel writes to it.
    memory: NonNull<[u8]>,
    borrow: PhantomData<&'a mut [u8]>,
    cells: Vec<Cell>,
    /// The cells of each operation.
    operations: Vec<Range<usize>>,
    flying: usize,
}

impl<'a> Window<'a> {
    fn new(memory: &'a mut [u8]) -> Self {
        Self { memory: memory.into(), borrow: PhantomData, cells: Vec::new(), operations: Vec::new(), flying: 0 }
    }

    fn open(&mut self) -> (&mut [u8], &mut Vec<Cell>) {
        assert_eq!(self.flying, 0, "the disk still has this window");
        // SAFETY: the memory is borrowed for as long as the window lives, and no operation on it is in flight.
        (unsafe { self.memory.as_mut() }, &mut self.cells)
    }
}

struct Pipeline<'a> {
    volume: &'a Volume,
    queue: &'a mut Queue,
    direction: Direction,
    accesses: &'a [Access],
    peer: &'a mut dyn Peer,
    windows: Vec<Window<'a>>,
    outcomes: Outcomes,
    /// For each access: its write once that has begun, or the version that its read found.
    writes: Vec<Option<Begun>>,
    versions_read: Vec<Option<Version>>,
    /// Cells that are on the disk, and have no record yet.
    written: Vec<Cell>,
    /// How many accesses have been cut into cells.
    started: usize,
    /// The cells of the latest of them that have no window yet.
    backlog: VecDeque<Cell>,
}

impl Drop for Pipeline<'_> {
    fn drop(&mut self) {
        // After a panic too, the windows must not go back to their owner while the kernel has them.
        self.queue.drain();
    }
}

impl Pipeline<'_> {
    /// Assigns the next cells to an idle window, and says whether there were any.
    fn load(&mut self, window: usize) -> bool {
        let mut cells = std::mem::take(&mut self.windows[window].cells);
        cells.clear();
        let mut at = 0;
        while let Some(cell) = self.peek() {
            let end = at + self.volume.geometry.chunks[cell.chunk].stored();
            if end > self.windows[window].memory.len() {
                if at > 0 {
                    break;
                }
                self.outcomes.fail(cell.access, error!(Internal, "a chunk of {end} bytes does not fit its window"));
                continue;
            }
            cells.push(Cell { at, ..cell });
            self.backlog.pop_front();
            at = end;
        }
        self.windows[window].cells = cells;
        at > 0
    }

    /// The next cell of an access that has not failed.
    fn peek(&mut self) -> Option<Cell> {
        loop {
            match self.backlog.front() {
                Some(&cell) if self.outcomes.is_ok(cell.access) => return Some(cell),
                _ if self.started == self.accesses.len() => return None,
                _ => self.backlog.clear(),
            }
            let access = self.started;
            self.started += 1;
            if let Err(cause) = self.cut(access) {
                self.outcomes.fail(access, cause);
            }
        }
    }

    fn cut(&mut self, index: usize) -> Result<()> {
        let access = &self.accesses[index];
        let chunks = self.volume.geometry.chunks_in(&access.region);
        let checksums = match self.direction {
            Direction::Write => vec![0; chunks.len()],
            Direction::Read => {
                let version = self.peer.version(self.volume, access.block)?.expect(access.tag)?;
                self.versions_read[index] = Some(version);
                self.volume.checksums(access.block, version, &chunks)?
            }
        };
        let cells = chunks.into_iter().zip(checksums);
        self.backlog.extend(cells.map(|(chunk, checksum)| Cell { access: index, chunk, at: 0, checksum }));
        Ok(())
    }

    /// Has the peer fill or take a window's cells, and leaves in it those whose accesses are still well.
    fn exchange(&mut self, window: usize) {
        let (bytes, cells) = self.windows[window].open();
        cells.retain(|cell| self.outcomes.is_ok(cell.access));
        if !cells.is_empty()
            && let Err(cause) = self.peer.exchange(window, bytes, cells, &mut self.outcomes)
        {
            let held = cells.iter().chain(self.backlog.front()).map(|cell| cell.access);
            held.chain(self.started..self.accesses.len()).for_each(|access| self.outcomes.fail(access, cause.clone()));
            self.started = self.accesses.len();
        }
        cells.retain(|cell| self.outcomes.is_ok(cell.access));
    }

    /// Fills and sums a window. Writes begin only now, so those that are cancelled or have no source lose nothing.
    fn prepare_write(&mut self, window: usize) {
        self.exchange(window);
        let (bytes, cells) = self.windows[window].open();
        for cell in cells.iter_mut() {
            let chunk = &self.volume.geometry.chunks[cell.chunk];
            let stored = &mut bytes[cell.at..][..chunk.stored()];
            stored[chunk.bytes..].fill(0);
            cell.checksum = xxh3_64(stored);
        }
        let (Some(first), Some(last)) = (cells.first(), cells.last()) else { return };
        if self.writes[last.access].is_none() {
            let end = if self.peer.may_lack_blocks() { last.access + 1 } else { self.accesses.len() };
            let (accesses, volume) = (first.access..end, self.volume);
            volume.bursts.run(|| self.begin_writes(accesses));
        }
        self.void_what_changes(window);
        self.windows[window].cells.retain(|cell| self.outcomes.is_ok(cell.access));
    }

    fn begin_writes(&mut self, accesses: Range<usize>) {
        for index in accesses {
            if self.writes[index].is_none() && self.outcomes.is_ok(index) {
                let Access { block, tag, .. } = self.accesses[index];
                match self.volume.begin(block, tag.or_else(|| self.peer.inherited_tag(index))) {
                    Ok(begun) => self.writes[index] = Some(begun),
                    Err(cause) => self.outcomes.fail(index, cause),
                }
            }
        }
    }

    fn void_what_changes(&mut self, window: usize) {
        for run in self.windows[window].cells.chunk_by(Cell::precedes) {
            let Cell { access, chunk, .. } = run[0];
            let Some(begun) = self.writes[access].filter(|begun| begun.joined) else { continue };
            let sums: Vec<_> = run.iter().map(|cell| cell.checksum).collect();
            match self.volume.void_if_changed(&self.accesses[access], begun, chunk, &sums) {
                Ok(begun) => self.writes[access] = Some(begun),
                Err(cause) => self.outcomes.fail(access, cause),
            }
        }
    }

    /// Records all that was written.
    fn commit(&mut self) {
        if self.written.is_empty() {
            return;
        }
        self.written.sort_unstable_by_key(|cell| (cell.access, cell.chunk));
        self.volume.bursts.run(|| {
            for run in self.written.chunk_by(Cell::precedes) {
                let (Cell { access, chunk, .. }, checksums) = (run[0], run.iter().map(|cell| cell.checksum));
                if let Some(Begun { version, .. }) = self.writes[access]
                    && let Err(cause) = self.volume.commit(self.accesses[access].block, version, chunk, checksums)
                {
                    self.outcomes.fail(access, cause);
                }
            }
        });
    }

    /// Starts the I/O for a loaded window, and says whether there was any. Neighbouring chunks of a block move in one
    /// operation; two blocks never do, so that a bad sector fails only its own.
    fn launch(&mut self, index: usize) -> bool {
        if self.direction == Direction::Write {
            self.prepare_write(index);
        }
        let (window, geometry) = (&mut self.windows[index], &self.volume.geometry);
        // A direct write into a page that a record has dirtied makes every later flush fail.
        let table_pages_end = match self.direction {
            Direction::Write => geometry.end_of_table_pages(self.volume.devices.page_bytes),
            Direction::Read => 0,
        };
        window.operations.clear();
        let mut done = 0;
        for run in window.cells.chunk_by(Cell::precedes) {
            let operation = Operation {
                direction: self.direction,
                memory: window.memory.cast::<u8>().as_ptr().wrapping_add(run[0].at),
                length: run.iter().map(|cell| geometry.chunks[cell.chunk].stored()).sum(),
                offset: geometry.chunk_offset(self.accesses[run[0].access].block, run[0].chunk),
                token: (index, window.operations.len()),
            };
            window.operations.push(done..done + run.len());
            window.flying += 1;
            done += run.len();
            // SAFETY: `load` placed the run within the window, which is not opened again until `flying` is 0, and
            // which outlives the drain in `drop`.
            unsafe { self.queue.submit_around(operation, table_pages_end, &self.volume.devices.table) };
        }
        self.volume.bursts.stand_back();
        self.queue.start();
        window.flying > 0
    }

    /// The next window whose I/O has all ended, or `None` when none is in flight.
    fn wait(&mut self) -> Option<usize> {
        loop {
            let (Operation { token: (index, operation), .. }, result) = self.queue.wait()?;
            let window = &mut self.windows[index];
            let cells = &window.cells[window.operations[operation].clone()];
            match (result, self.direction) {
                (Ok(()), Direction::Read) => {}
                (Ok(()), Direction::Write) => self.written.extend(cells),
                (Err(cause), Direction::Read) => {
                    self.outcomes.fail(cells[0].access, Error::io("cannot read it", cause))
                }
                (Err(cause), Direction::Write) => {
                    self.outcomes.fail(cells[0].access, Error::io("cannot write it", cause))
                }
            }
            window.flying -= 1;
            if window.flying == 0 {
                return Some(index);
            }
        }
    }

    /// Proves what was read into a window, and hands it over.
    fn land(&mut self, window: usize) {
        if self.direction == Direction::Read {
            let (bytes, cells) = self.windows[window].open();
            for cell in cells {
                let stored = &bytes[cell.at..][..self.volume.geometry.chunks[cell.chunk].stored()];
                if let Some(version) = self.versions_read[cell.access].filter(|_| self.outcomes.is_ok(cell.access))
                    && let Err(cause) =
                        self.volume.prove(self.accesses[cell.access].block, version, cell.chunk, stored, cell.checksum)
                {
                    self.outcomes.fail(cell.access, cause);
                }
            }
            self.exchange(window);
        }
    }
}
