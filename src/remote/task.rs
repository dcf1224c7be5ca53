//! Runs a copy to or from a peer: each tile crosses the network through a slot, and is permuted on this side.

use std::ops::Range;
use std::sync::Arc;

use super::link::{Link, THREADS};
use super::nixl::Direction;
use super::packed::PackedTiles;
use super::staging::{Requests, slot_bytes};
use super::tiles::{Tile, Tiles};
use crate::cuda::Device;
use crate::error::{ErrorKind, Result, error};
use crate::memory::Tier;
use crate::pipeline::chain::{self, Step};
use crate::pipeline::slots::Slot;
use crate::plan::{DST, Route, SRC};
use crate::routes::mover::Mover;
use crate::schedule::task::{Backend, Task, WorkQueue, Worker};
use crate::steps::engine::Engine;
use crate::steps::job::{Job, Operand};

/// A thread's requests run dry at the end of a piece, but only there can an urgent transfer overtake.
const MOST_TILES_PER_PIECE: usize = 8;

impl Backend for Link {
    fn tier(&self) -> Tier {
        Tier::Remote
    }

    fn route(&self) -> Route {
        Route::Remote
    }

    fn is_read_only(&self) -> bool {
        !self.writable
    }

    fn task(self: Arc<Self>, engine: &Arc<Engine>, mut jobs: Vec<Job>) -> Result<Arc<dyn Task>> {
        debug_assert_eq!(jobs.len(), 1, "its layer grain is 1");
        Ok(Arc::new(RemoteTask::new(self, engine, jobs.remove(0))?))
    }
}

enum AnyTiles {
    Raw(Box<Tiles>),
    Packed(PackedTiles),
}

impl AnyTiles {
    fn count(&self) -> usize {
        match self {
            Self::Raw(tiles) => tiles.count(),
            Self::Packed(tiles) => tiles.count(),
        }
    }
}

struct RemoteTask {
    link: Arc<Link>,
    job: Job,
    way: Direction,
    /// That of the local side, if it is on one.
    gpu: Option<Arc<Device>>,
    tiles: AnyTiles,
    tiles_per_piece: usize,
}

impl RemoteTask {
    fn new(link: Arc<Link>, engine: &Engine, job: Job) -> Result<Self> {
        let staging = link.agent.staging()?;
        let backend_tier = |side: &Operand| side.tier().filter(|_| side.has_backend());
        let (way, far) = match (backend_tier(&job.src), backend_tier(&job.dst)) {
            (Some(from), Some(to)) => {
                return Err(error!(
                    Unsupported,
                    "there is no copy from a {from} cache to a {to} one; go through memory"
                ));
            }
            (Some(_), None) => (Direction::Read, &job.src),
            (None, _) => (Direction::Write, &job.dst),
        };
        let gpu = engine.device.clone().filter(|_| Mover::needs_gpu(&job));
        let tiles = match far.is_packed() {
            true => AnyTiles::Packed(PackedTiles::new(&job, way, slot_bytes(gpu.is_some()))?),
            false => AnyTiles::Raw(Box::new(Tiles::new(&far.selection, way, slot_bytes(gpu.is_some()))?)),
        };
        let tiles_per_piece = (tiles.count() / THREADS).clamp(1, MOST_TILES_PER_PIECE);
        staging.reserve(gpu.as_ref())?;
        Mover::prepare(engine, &job)?;
        Ok(Self { link, job, way, gpu, tiles, tiles_per_piece })
    }

    fn tiles_of(&self, pieces: Range<usize>) -> Range<usize> {
        pieces.start * self.tiles_per_piece..self.tiles.count().min(pieces.end * self.tiles_per_piece)
    }

    fn carry(&self, piece: usize, engine: &Engine, slots: &mut [Slot], requests: &Arc<Requests>) -> Result<()> {
        let (link, mover) = (&self.link, Mover::new(engine, self.gpu.is_some(), self.job.bytes())?);
        let indexes = self.tiles_of(piece..piece + 1);
        let tiles = match &self.tiles {
            AnyTiles::Raw(tiles) => tiles,
            AnyTiles::Packed(tiles) => return tiles.carry(indexes, link, &mover, slots, requests),
        };
        let (far, near) = if self.way == Direction::Read { (SRC, DST) } else { (DST, SRC) };
        let mut send = |tile: &mut Tile, slot: &mut Slot| {
            let moves = tile.moves(&link.bases, &link.regions, slot.as_ptr() as u64)?;
            requests.start(self.way, link.place, &moves, slot)
        };
        let mut permute = |tile: &mut Tile, slot: &mut Slot| {
            let [fill, empty] =
                self.job.narrow(&tile.part).through(Operand::in_slot(tile.staged.clone(), slot, 0), far);
            mover.start([if near == SRC { fill } else { empty }])
        };
        let mut steps = match self.way {
            Direction::Read => [Step::Host(&mut send), Step::Host(&mut permute)],
            Direction::Write => [Step::Host(&mut permute), Step::Host(&mut send)],
        };
        chain::run(mover.gpu(), slots, indexes.filter_map(|index| tiles.get(index)).map(Ok), &mut steps)
    }
}

impl Task for RemoteTask {
    fn queue(&self) -> WorkQueue {
        self.link.queue
    }

    fn pieces(&self) -> usize {
        self.tiles.count().div_ceil(self.tiles_per_piece)
    }

    fn positions(&self, _: usize, pieces: Range<usize>) -> Range<usize> {
        match &self.tiles {
            AnyTiles::Raw(tiles) => tiles.positions(self.tiles_of(pieces), &self.job.dst.selection),
            AnyTiles::Packed(tiles) => tiles.positions(self.tiles_of(pieces)),
        }
    }

    fn run(&self, piece: usize, worker: &Worker<'_>) -> Result<()> {
        let carry = |slots: &mut [Slot], requests: &Arc<Requests>| self.carry(piece, worker.engine, slots, requests);
        match self.link.agent.staging()?.with_window(self.gpu.as_ref(), &self.link.peer, worker, carry) {
            // One peer's failure must not abandon the transfer's copies with other peers.
            Err(error) if error.kind() == ErrorKind::Remote => {
                worker.fail(0, self.positions(0, piece..piece + 1), error);
                Ok(())
            }
            outcome => outcome,
        }
    }
}
