//! Finds a transpose in a loop nest, and cuts it into the tiles that `kernels/transpose.cu` moves.
//!
//! A nest is a transpose when its run is short, one loop continues the run on the source, and another continues it on
//! the destination. Those two loops span a matrix whose units are runs. Moving it run by run wastes most of every
//! access on one side or the other, while a tile of it is a few long lines on both.

use super::nest::{DST, Loop, Nest, Nesting, SECTOR_BYTES, SRC};
use super::selection::Selection;
use crate::layout::{Axis, Step};

/// The most bytes in a tile: `STAGE_BYTES` of the kernel.
const TILE_BYTES: u64 = 2048;
/// The kernel's widest access. A longer run gains nothing from being joined with its neighbours.
const WORD_BYTES: u64 = 16;
/// Across PCIe, shorter lines than this in host memory waste the link (`transposes`).
const LINK_LINE_BYTES: u64 = 128;

/// A matrix of units, which each side holds as contiguous lines. The source's lines cross the destination's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tile {
    pub unit_bytes: u64,
    /// Units in one line of each side, which is also how many lines the other side has.
    pub lengths: [u64; 2],
    /// Bytes from the start of one line to the next, on each side.
    pub pitches: [u64; 2],
}

/// The matrix in a nest.
pub(crate) struct Transpose<'a> {
    nest: &'a Nest,
    /// For each side, the place in the nest's loops of the one that is contiguous there.
    contiguous: [usize; 2],
    /// The largest tile. Those at the matrix's far edges may be smaller.
    tile: Tile,
}

/// `repeats` lines of `length` units along a contiguous loop, from its turn `first`.
#[derive(Clone, Copy)]
struct Cut {
    first: u64,
    length: u64,
    repeats: u64,
}

/// Whether a copy between these sides, or any part of it, might be a transpose. It plans nothing.
pub(crate) fn may_transpose(sides: [&Selection; 2]) -> bool {
    sides.iter().any(|side| {
        let (dim, element) = (side.layout.map(Axis::Dim), side.layout.dtype().size());
        let contiguous = dim.period.is_none() && dim.low == Step::bytes(element);
        !contiguous || side.layout.extent(Axis::Dim) * element <= WORD_BYTES
    })
}

impl<'a> Transpose<'a> {
    /// `nest` must copy elements of `element_bytes` unchanged, and have been planned with `nesting`.
    pub fn find(nest: &'a Nest, element_bytes: u64, nesting: Nesting) -> Option<Self> {
        let unit_bytes = nest.run * element_bytes;
        if unit_bytes > WORD_BYTES || !unit_bytes.is_power_of_two() {
            return None;
        }
        // The lines of a tile are a fixed pitch apart, so they cannot lie in different buffers.
        let contiguous_on = |side: usize| {
            let fits = |each: &Loop| each.steps[side] == Step::bytes(unit_bytes) && each.steps[1 - side].buffers == 0;
            nest.loops.iter().position(fits)
        };
        let contiguous = [contiguous_on(SRC)?, contiguous_on(DST)?];
        if contiguous[SRC] == contiguous[DST] {
            return None;
        }
        let lengths = tile_lengths(contiguous.map(|index| nest.loops[index].extent), unit_bytes, nesting);
        let pitches = [SRC, DST].map(|side| nest.loops[contiguous[1 - side]].steps[side].bytes);
        Some(Self { nest, contiguous, tile: Tile { unit_bytes, lengths, pitches } })
    }

    /// One to four nests that together cover the matrix. Each run of one stands for a tile of the shape beside it.
    pub fn tiled_nests(&self) -> impl Iterator<Item = (Nest, Tile)> {
        self.cuts(SRC).flat_map(move |src| self.cuts(DST).map(move |dst| self.tiled_nest([src, dst])))
    }

    /// The full lines along one side's contiguous loop, and then what is left of it.
    fn cuts(&self, side: usize) -> impl Iterator<Item = Cut> {
        let (extent, length) = (self.nest.loops[self.contiguous[side]].extent, self.tile.lengths[side]);
        let full = Cut { first: 0, length, repeats: extent / length };
        let rest = Cut { first: full.repeats * length, length: extent % length, repeats: 1 };
        [full, rest].into_iter().filter(|cut| cut.length > 0)
    }

    fn tiled_nest(&self, cuts: [Cut; 2]) -> (Nest, Tile) {
        let mut nest = self.nest.clone();
        for (cut, index) in cuts.into_iter().zip(self.contiguous) {
            let along = &mut nest.loops[index];
            for side in [SRC, DST] {
                nest.origins[side] = nest.origins[side] + along.steps[side] * cut.first;
                along.steps[side] = along.steps[side] * cut.length;
            }
            along.extent = cut.repeats;
            nest.run *= cut.length;
        }
        nest.loops.retain(|each| each.extent > 1);
        (nest, Tile { lengths: cuts.map(|cut| cut.length), ..self.tile })
    }
}

/// The line lengths of a tile that is as large as the matrix of these `extents` allows, and about square.
fn tile_lengths(extents: [u64; 2], unit_bytes: u64, nesting: Nesting) -> [u64; 2] {
    let units = TILE_BYTES / unit_bytes;
    let square = 1 << units.ilog2().div_ceil(2);
    // Where one side must have the shorter lines, the destination keeps the longer, as in `Nesting::Interleaved`.
    let (favoured, wanted) = match nesting {
        Nesting::Following(host) => (host, square.max(LINK_LINE_BYTES / unit_bytes)),
        Nesting::Interleaved | Nesting::Any => (DST, square),
    };
    let (other, word) = (1 - favoured, WORD_BYTES / unit_bytes);
    let aiming_at = |wanted: u64| {
        let mut lengths = [0; 2];
        lengths[other] = line_length(extents[other], units / wanted.min(extents[favoured]), word);
        lengths[favoured] = line_length(extents[favoured], units / lengths[other], word);
        lengths
    };
    // Two tiles that each write part of a sector cost more than short lines on the other side (`transposes`).
    let lengths = aiming_at(wanted);
    let splits_sectors = !(lengths[favoured] * unit_bytes).is_multiple_of(SECTOR_BYTES);
    if splits_sectors && extents[favoured] * word <= units { aiming_at(extents[favoured]) } else { lengths }
}

/// A length of at most `most` to cut `extent` into. It is whole words of `word` units, so that each line is as aligned
/// as the first. One that leaves no rest is worth up to half the tile, since a rest takes a launch of its own.
fn line_length(extent: u64, most: u64, word: u64) -> u64 {
    if extent <= most {
        return extent;
    }
    let most_words = most / word;
    let even = (most_words / 2 + 1..=most_words).rev().find(|words| extent.is_multiple_of(words * word));
    even.unwrap_or(most_words) * word
}

#[cfg(test)]
mod tests {
    use super::super::nest::nests;
    use super::*;
    use crate::layout::{Dtype, Geometry, Layout};

    const ROWS: &str = "block head layer token dim";
    const COLUMNS: &str = "layer / block head dim token";

    /// The line lengths of each kind of tile in a copy, which are none if it is no transpose.
    fn tiles(axes: [&str; 2], dtype: Dtype, [tokens, dim]: [u64; 2], nesting: Nesting) -> Vec<[u64; 2]> {
        let geometry = Geometry { blocks: 3, layers: 2, kv: 1, tokens, heads: 2, dim };
        let sides = axes.map(|axes| Selection::whole(Layout::parse(axes, dtype, geometry).unwrap()));
        let [nest] = &nests(sides.each_ref(), nesting, [0; 2]).unwrap()[..] else { panic!("there are several nests") };
        let Some(transpose) = Transpose::find(nest, dtype.size(), nesting) else { return Vec::new() };
        assert!(may_transpose(sides.each_ref()));
        let covered: u64 = transpose.tiled_nests().map(|(nest, _)| nest.run * nest.runs()).sum();
        assert_eq!(covered, sides[SRC].window.elements());
        transpose.tiled_nests().map(|(_, tile)| tile.lengths).collect()
    }

    #[test]
    fn tiles_fill_the_stage_and_avoid_a_rest() {
        let local = |axes, dtype, extents| tiles(axes, dtype, extents, Nesting::Interleaved);
        assert_eq!(local([ROWS, COLUMNS], Dtype::BF16, [16, 128]), [[64, 16]]);
        assert_eq!(local([COLUMNS, ROWS], Dtype::BF16, [16, 128]), [[16, 64]]);
        assert_eq!(local([ROWS, COLUMNS], Dtype::BF16, [16, 80]), [[40, 16]]);
        assert_eq!(local([COLUMNS, ROWS], Dtype::BF16, [16, 80]), [[8, 80]]);
        assert_eq!(local([ROWS, COLUMNS], Dtype::U8, [256, 128]), [[32, 64]]);
        assert_eq!(local([ROWS, COLUMNS], Dtype::BF16, [33, 65]), [[32, 32], [32, 1], [1, 32], [1, 1]]);
    }

    #[test]
    fn across_the_link_the_host_has_the_long_lines() {
        assert_eq!(tiles([ROWS, COLUMNS], Dtype::U8, [256, 128], Nesting::Following(SRC)), [[128, 16]]);
        assert_eq!(tiles([ROWS, COLUMNS], Dtype::U8, [256, 128], Nesting::Following(DST)), [[16, 128]]);
    }

    #[test]
    fn only_short_runs_with_a_contiguous_loop_on_each_side_are_tiled() {
        let is_tiled = |axes, dim| !tiles(axes, Dtype::U8, [16, dim], Nesting::Interleaved).is_empty();
        let heads_inside = [ROWS, "block layer token head dim"];
        assert!(is_tiled(heads_inside, 16));
        assert!(!is_tiled(heads_inside, 32));
        assert!(!is_tiled(heads_inside, 12));
        assert!(!is_tiled([ROWS, "layer head token dim block"], 64));
        assert!(!is_tiled(["block head token dim layer", COLUMNS], 64));
    }

    #[test]
    fn every_tile_fits_the_stage() {
        let extents = || (2..70).chain([127, 128, 129, 1000, 2049, 1 << 30]);
        for nesting in [Nesting::Interleaved, Nesting::Following(SRC), Nesting::Following(DST)] {
            for unit_bytes in [1, 2, 4, 8, 16] {
                for extents in extents().flat_map(|src| extents().map(move |dst| [src, dst])) {
                    let [src, dst] = tile_lengths(extents, unit_bytes, nesting);
                    let fits = (1..=extents[SRC]).contains(&src) && (1..=extents[DST]).contains(&dst);
                    assert!(fits && src * dst * unit_bytes <= TILE_BYTES, "{src} by {dst} of {extents:?}");
                }
            }
        }
    }
}
