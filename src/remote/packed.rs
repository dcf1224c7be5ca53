//! A copy to or from a peer's packed pool. Packets cross the network as they are, and this side packs or unpacks.

use std::ops::Range;
use std::sync::Arc;

use super::descriptor::Span;
use super::link::Link;
use super::nixl::{Direction, Move};
use super::staging::Requests;
use super::tiles::into_moves;
use crate::codec::format::{Areas, Keeping, sheet_layout};
use crate::codec::pool::Packets;
use crate::error::{Result, error, try_push};
use crate::layout::Axis;
use crate::pipeline::chain::{self, Step};
use crate::pipeline::slots::Slot;
use crate::plan::{DST, SRC, Selection, each_run};
use crate::routes::mover::Mover;
use crate::steps::job::{Job, Operand};

/// Parts of a copy, each with sheets that fit in a slot.
pub(super) struct PackedTiles {
    parts: Vec<Job>,
    way: Direction,
    /// The side that is the peer's.
    far: usize,
    areas: Areas,
}

struct Tile<'a> {
    part: &'a Job,
    /// The whole sheets that it reaches, in the peer and in the slot.
    sheets: [Selection; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Area {
    Primary,
    Overflow,
}

impl PackedTiles {
    pub fn new(job: &Job, way: Direction, slot_bytes: u64) -> Result<Self> {
        let far = if way == Direction::Read { SRC } else { DST };
        let pool = job.operands()[far];
        let areas = pool.areas().ok_or_else(|| error!(Internal, "the peer's pool is not packed"))?;
        let sheet_room = Areas { extents: [1; 4], ..areas }.bytes();
        if sheet_room > slot_bytes {
            return Err(error!(
                Unsupported,
                "one head's block of the peer's packed pool takes up to {sheet_room} bytes, but {slot_bytes} cross the \
                 network at a time; use smaller blocks, or a raw pool"
            ));
        }
        if way == Direction::Write && !pool.has_whole_sheets() {
            return Err(error!(Unsupported, "an id on the GPU leaves out part of a block of the peer's packed pool"));
        }
        let mut parts = Vec::new();
        let mut cut = |job: &Job| {
            let tiling = job.operands()[far].tiling_of_sheets(slot_bytes / sheet_room);
            (0..tiling.count()).try_for_each(|tile| try_push(&mut parts, job.narrow(&tiling.tile(tile)), "tiles"))
        };
        match pool.has_block_ids() {
            true => cut(job)?,
            false => job.runs_of_slots().try_for_each(|run| cut(&run))?,
        }
        Ok(Self { parts, way, far, areas })
    }

    pub fn count(&self) -> usize {
        self.parts.len()
    }

    /// The positions of the copy's destination that these tiles reach.
    pub fn positions(&self, tiles: Range<usize>) -> Range<usize> {
        let reached = |part: &Job| part.dst.selection.positions();
        let parts = &self.parts[tiles];
        parts.first().zip(parts.last()).map_or(0..0, |(first, last)| reached(first).start..reached(last).end)
    }

    pub fn carry(
        &self,
        tiles: Range<usize>,
        link: &Link,
        mover: &Mover<'_>,
        slots: &mut [Slot],
        requests: &Arc<Requests>,
    ) -> Result<()> {
        let send = |areas: &[Area], tile: &Tile<'_>, slot: &Slot| {
            let mut runs = Vec::new();
            areas.iter().try_for_each(|&area| self.add_runs(area, tile, link.bases[0], slot, &mut runs))?;
            requests.start(self.way, link.place, &into_moves(runs, &link.regions)?, slot)
        };
        // Only the headers in the primary places say which packets have overflowed.
        let mut read_primary = |tile: &mut Tile<'_>, slot: &mut Slot| send(&[Area::Primary], tile, slot);
        let mut read_overflow = |tile: &mut Tile<'_>, slot: &mut Slot| send(&[Area::Overflow], tile, slot);
        let mut write = |tile: &mut Tile<'_>, slot: &mut Slot| send(&[Area::Primary, Area::Overflow], tile, slot);
        let mut convert = |tile: &mut Tile<'_>, slot: &mut Slot| mover.start([self.with_slot(tile, slot)]);
        let steps: &mut [_] = match self.way {
            Direction::Read => {
                &mut [Step::Host(&mut read_primary), Step::Host(&mut read_overflow), Step::Host(&mut convert)]
            }
            Direction::Write => &mut [Step::Host(&mut convert), Step::Host(&mut write)],
        };
        chain::run(mover.gpu(), slots, self.parts[tiles].iter().map(|part| self.tile_of(part)), steps)
    }

    fn tile_of<'a>(&self, part: &'a Job) -> Result<Tile<'a>> {
        let mut far = part.selections()[self.far].clone();
        let (positions, per_block) = (far.positions(), far.layout.extent(Axis::Token));
        far.window = far.window.with(Axis::Token, positions.start as u64 * per_block..positions.end as u64 * per_block);
        let staged = sheet_layout(far.layout.dtype(), |axis| match axis {
            Axis::Block => positions.len() as u64,
            Axis::Token => per_block,
            _ => far.window.count(axis),
        })?;
        Ok(Tile { part, sheets: [far, Selection::whole(staged)] })
    }

    /// The tile's job, with the slot in the peer's place.
    fn with_slot(&self, tile: &Tile<'_>, slot: &Slot) -> Job {
        let wanted = &tile.part.selections()[self.far].window;
        let lead = wanted.start(Axis::Token) - tile.sheets[0].window.start(Axis::Token);
        let staged =
            tile.sheets[1].narrow(&wanted.at_origin().with(Axis::Token, lead..lead + wanted.count(Axis::Token)));
        let [to_slot, from_slot] =
            tile.part.clone().through(Operand::packed_in_slot(staged, slot, Keeping::Places), self.far);
        if self.way == Direction::Read { from_slot } else { to_slot }
    }

    /// Adds what the tile's packets have in one area. The slot must hold their headers for the overflow area.
    fn add_runs(&self, area: Area, tile: &Tile<'_>, base: u64, slot: &Slot, runs: &mut Vec<Move>) -> Result<()> {
        let staged =
            Areas::of(&tile.sheets[1].layout, Keeping::Places).filter(|areas| areas.bytes() <= slot.capacity());
        let staged = staged.ok_or_else(|| error!(Internal, "a tile's packets do not fit in its slot"))?;
        // SAFETY: the slot has room for them.
        let packets = unsafe { Packets::new(staged, slot.as_ptr() as u64) };
        let format = self.areas.format;
        each_run(tile.sheets.each_ref(), |[far, near], bytes| {
            let mut add = |packet: u64, len: u64| {
                let start = base + self.areas.places(self.areas.first_packet(far) + packet)[area as usize];
                let local = slot.as_ptr() as u64 + staged.places(staged.first_packet(near) + packet)[area as usize];
                try_push(runs, Move { local, remote: Span { start, len } }, "runs")
            };
            if area == Area::Primary {
                return add(0, staged.first_packet(bytes as u64) * format.primary_bytes());
            }
            for (packet, length) in (0..).zip(packets.lengths(near, bytes)) {
                match (length as u64).saturating_sub(format.primary_bytes()) {
                    0 => {}
                    // All of its place, so that it joins its neighbours.
                    _ if length as u64 == format.longest() => add(packet, format.overflow_bytes())?,
                    overflow => add(packet, overflow)?,
                }
            }
            Ok(())
        })
    }
}
