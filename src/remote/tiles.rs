//! Cuts the remote side of a copy into slot-sized tiles, each a few long moves. Pure.
//!
//! A slot holds its tile in the peer's own axis order, so whatever is contiguous there is one move, and the change
//! of layout happens locally.

use std::ops::Range;

use super::descriptor::Span;
use super::nixl::{Direction, Move};
use crate::error::{Result, try_push, try_vec};
use crate::layout::{Axis, Layout};
use crate::plan::{Nesting, SRC, Selection, Tiling, Window, nests};

/// Reading through a gap this long costs less than one more move (`remote_short_runs`).
const CHEAP_GAP_BYTES: u64 = 16 << 10;

pub(super) struct Tiles {
    /// What the caller asked for, in the coordinates of `moved`.
    wanted: Window,
    moved: Selection,
    tiling: Tiling,
    staging: Layout,
}

pub(super) struct Tile {
    /// Its part of the copy, in the copy's own coordinates.
    pub part: Window,
    /// Where that part lies in the slot.
    pub staged: Selection,
    /// All that crosses the network, in the peer and in the slot.
    sides: [Selection; 2],
}

impl Tiles {
    pub fn new(remote: &Selection, way: Direction, slot_bytes: u64) -> Result<Self> {
        let (mut moved, mut wanted) = (remote.clone(), remote.window.at_origin());
        // A write cannot be widened: the bytes between its runs belong to others.
        for axis in [Axis::Layer, Axis::Kv, Axis::Head].into_iter().filter(|_| way == Direction::Read) {
            let (map, extent) = (remote.layout.map(axis), remote.layout.extent(axis));
            let gap = map.low * (extent - remote.window.count(axis));
            if map.period.is_none() && gap.buffers == 0 && gap.bytes <= CHEAP_GAP_BYTES {
                moved.window = moved.window.with(axis, 0..extent);
                wanted = wanted.with(axis, remote.window.range(axis));
            }
        }
        let tiling = Tiling::new(&moved, slot_bytes);
        let staging = tiling.mirrored_layout(&moved)?;
        Ok(Self { wanted, moved, tiling, staging })
    }

    pub fn count(&self) -> usize {
        self.tiling.count()
    }

    /// The positions of the copy's destination that these tiles reach.
    pub fn positions(&self, tiles: Range<usize>, dst: &Selection) -> Range<usize> {
        self.tiling.positions(tiles, dst)
    }

    /// `None` if nothing in it is wanted.
    pub fn get(&self, index: usize) -> Option<Tile> {
        let tile = self.tiling.tile(index);
        let (mut part, mut inside) = (tile, tile);
        for axis in Axis::INNER {
            let (have, want) = (tile.range(axis), self.wanted.range(axis));
            let both = Some(have.start.max(want.start)..have.end.min(want.end)).filter(|both| !both.is_empty())?;
            part = part.with(axis, both.start - want.start..both.end - want.start);
            inside = inside.with(axis, both.start - have.start..both.end - have.start);
        }
        let whole = self.tiling.staged(&self.staging, &tile);
        Some(Tile { part, staged: whole.narrow(&inside), sides: [self.moved.narrow(&tile), whole] })
    }
}

impl Tile {
    /// The moves between the peer's buffers at `bases` and the slot at `slot`. None spans two of `regions`.
    pub fn moves(&self, bases: &[u64], regions: &[Span], slot: u64) -> Result<Vec<Move>> {
        let (sides, size) = (self.sides.each_ref(), self.staged.layout.dtype().size());
        let mut runs = Vec::new();
        for nest in nests(sides, Nesting::Following(SRC), [0; 2])? {
            nest.walk(sides, [bases, &[slot]], |each| {
                let len = each.elements * size;
                each.pairs().try_for_each(|[start, local]| {
                    try_push(&mut runs, Move { local, remote: Span { start, len } }, "runs")
                })
            })?;
        }
        into_moves(runs, regions)
    }
}

/// Joins the runs that follow one another on both sides, and cuts those that span two of `regions`.
pub(super) fn into_moves(mut runs: Vec<Move>, regions: &[Span]) -> Result<Vec<Move>> {
    runs.sort_unstable_by_key(|run| run.local);
    runs.dedup_by(|next, last| {
        let continues = next.remote.start == last.remote.end() && next.local == last.local + last.remote.len;
        last.remote.len += if continues { next.remote.len } else { 0 };
        continues
    });
    let mut moves = try_vec(runs.len(), "runs")?;
    for Move { local, remote } in runs {
        let reached = &regions[regions.partition_point(|region| region.end() <= remote.start)..];
        for region in reached.iter().take_while(|region| region.start < remote.end()) {
            let (start, end) = (remote.start.max(region.start), remote.end().min(region.end()));
            let (local, remote) = (local + (start - remote.start), Span { start, len: end - start });
            try_push(&mut moves, Move { local, remote }, "runs")?;
        }
    }
    Ok(moves)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::{Dtype, Geometry};
    use crate::plan::IdList;

    /// How many moves, and how many bytes, heads `heads` of these blocks take. A block is 4 × 2 × 32 KiB.
    fn traffic(axes: &str, ids: &[u32], heads: Range<u64>, way: Direction) -> (usize, u64) {
        let geometry = Geometry { blocks: 16, layers: 4, kv: 2, tokens: 16, heads: 8, dim: 128 };
        let layout = Layout::parse(axes, Dtype::BF16, geometry).unwrap();
        let bases: Vec<_> = (0..layout.buffer_count()).map(|buffer| buffer << 32).collect();
        let mut remote = Selection::new(layout, IdList::Host(ids.to_vec().into()), false);
        remote.restrict(Axis::Head, heads, "").unwrap();
        let tiles = Tiles::new(&remote, way, 1 << 20).unwrap();
        let moves = |tile: Tile| tile.moves(&bases, &[Span { start: 0, len: 1 << 60 }], 0).unwrap();
        let moves: Vec<_> = (0..tiles.count()).filter_map(|index| tiles.get(index)).flat_map(moves).collect();
        (moves.len(), moves.iter().map(|each| each.remote.len).sum::<u64>() >> 10)
    }

    #[test]
    fn what_is_contiguous_in_the_peer_is_one_move() {
        assert_eq!(traffic("universal", &[9, 2], 0..8, Direction::Read), (2, 512));
        assert_eq!(traffic("universal", &[9, 2], 4..8, Direction::Read), (2, 256));
        assert_eq!(traffic("layer_separate", &[9, 2], 0..8, Direction::Write), (16, 512));
        assert_eq!(traffic("layer_separate", &[2, 3, 4, 5], 0..8, Direction::Read), (8, 1024));
        assert_eq!(traffic("block layer kv head dim token dim", &[9], 0..8, Direction::Read), (1, 256));
    }

    #[test]
    fn a_read_passes_over_small_gaps_and_a_write_never_does() {
        assert_eq!(traffic("operational", &[9], 2..4, Direction::Read), (1, 256));
        assert_eq!(traffic("operational", &[9], 2..4, Direction::Write), (128, 64));
    }
}
