//! Runs a copy to or from a peer: each piece crosses the network through a slot, and is permuted on this side.

use std::ops::Range;
use std::sync::Arc;

use super::agent::{SLOT_BYTES, Slot};
use super::link::Link;
use super::nixl::Direction;
use super::pieces::{Piece, Pieces};
use crate::error::{ErrorKind, Result, error};
use crate::memory::Tier;
use crate::plan::{DST, SRC};
use crate::routes::mover::Mover;
use crate::schedule::task::{Task, WorkQueue, Worker};
use crate::steps::job::{Job, Operand};

/// Bounds what UCX allocates for one request when the peer's runs are tiny.
const MOVES_PER_REQUEST: usize = 4096;

pub(super) struct RemoteTask {
    link: Arc<Link>,
    job: Job,
    way: Direction,
    slot_tier: Tier,
    pieces: Pieces,
}

impl RemoteTask {
    pub fn new(link: Arc<Link>, job: Job) -> Result<Self> {
        let backend_tier = |side: &Operand| side.tier().filter(|_| side.has_backend());
        let (way, far, near) = match (backend_tier(&job.src), backend_tier(&job.dst)) {
            (Some(from), Some(to)) => {
                return Err(error!(
                    Unsupported,
                    "there is no copy from a {from} cache to a {to} one; go through memory"
                ));
            }
            (Some(_), None) => (Direction::Read, &job.src, &job.dst),
            (None, _) => (Direction::Write, &job.dst, &job.src),
        };
        let slot_tier = if near.tier() == Some(Tier::Device) { Tier::Pinned } else { Tier::System };
        let pieces = Pieces::new(&far.selection, way, SLOT_BYTES)?;
        Ok(Self { link, job, way, slot_tier, pieces })
    }

    fn carry(&self, piece: &Piece, worker: &Worker<'_>) -> Result<()> {
        let (engine, link, cancelled) = (worker.engine, &self.link, &|| worker.is_cancelled());
        let slot = link.agent.slot(engine, self.slot_tier, &link.peer, cancelled)?;
        let mover = Mover::new(engine, self.slot_tier == Tier::Pinned, self.job.bytes())?;
        let moves = piece.moves(&link.bases, &link.regions, slot.buffer.as_ptr() as u64)?;
        let staging = Operand::within(piece.staged.clone(), &slot.buffer, 0);
        let far = if self.way == Direction::Read { SRC } else { DST };
        let [into_slot, out_of_slot] = self.job.narrow(&piece.part).through(staging, far);
        if self.way == Direction::Write {
            mover.start([into_slot])?.wait(mover.gpu())?;
        }
        let mut requests = moves.chunks(MOVES_PER_REQUEST);
        let _filled =
            requests.try_fold(slot, |slot: Slot<'_>, moves| slot.exchange(self.way, link.place, moves, cancelled))?;
        if self.way == Direction::Read {
            mover.start([out_of_slot])?.wait(mover.gpu())?;
        }
        Ok(())
    }
}

impl Task for RemoteTask {
    fn queue(&self) -> WorkQueue {
        self.link.queue
    }

    fn pieces(&self) -> usize {
        self.pieces.count()
    }

    fn positions(&self, _: usize, pieces: Range<usize>) -> Range<usize> {
        self.pieces.positions(pieces, &self.job.dst.selection)
    }

    fn run(&self, index: usize, worker: &Worker<'_>) -> Result<()> {
        match self.pieces.get(index).map_or(Ok(()), |piece| self.carry(&piece, worker)) {
            // One peer's failure must not abandon the transfer's copies with other peers.
            Err(error) if error.kind() == ErrorKind::Remote => {
                worker.fail(0, self.positions(0, index..index + 1), error);
                Ok(())
            }
            outcome => outcome,
        }
    }
}
