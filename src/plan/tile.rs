//! Cuts a copy into tiles of bounded size, along the address order of one side.

use std::ops::Range;

use super::selection::{IdList, Selection, Window};
use crate::error::Result;
use crate::layout::{Axis, Layout, Step, Stride};

/// A grid of windows over a copy, in which the guiding side's runs stay as long as the size allows.
#[derive(Clone, Debug)]
pub(crate) struct Tiling {
    whole: Window,
    /// Innermost first, `block` last.
    cuts: [Cut; 6],
    /// Tokens of the first block that come before the window.
    lead: u64,
    /// Tokens in a block, or in the window if that lies inside one block.
    per_block: u64,
}

#[derive(Clone, Copy, Debug)]
struct Cut {
    axis: Axis,
    extent: u64,
    size: u64,
}

impl Cut {
    fn pieces(&self) -> u64 {
        self.extent.div_ceil(self.size)
    }
}

impl Tiling {
    /// Tiles of at most `most_bytes` of `guide`, and at least one element.
    pub fn new(guide: &Selection, most_bytes: u64) -> Self {
        let (tokens, blocks) = (guide.window.range(Axis::Token), guide.positions().len() as u64);
        let (lead, per_block) = match blocks {
            0 | 1 => (0, tokens.end - tokens.start),
            _ => (tokens.start % guide.tokens_per_id(), guide.tokens_per_id()),
        };
        let mut order = Axis::ALL;
        order.sort_by_key(|&axis| {
            let low = guide.layout.map(axis).low;
            (axis == Axis::Block, low.buffers, low.bytes)
        });
        let mut room = (most_bytes / guide.layout.dtype().size()).max(1);
        let cuts = order.map(|axis| {
            let extent = match axis {
                Axis::Block => blocks,
                Axis::Token => per_block,
                _ => guide.window.count(axis),
            };
            let size = extent.div_ceil(extent.div_ceil(room).max(1)).max(1);
            room = if size < extent { 1 } else { room / size };
            Cut { axis, extent, size }
        });
        Self { whole: guide.window.at_origin(), cuts, lead, per_block }
    }

    pub fn count(&self) -> usize {
        self.cuts.iter().map(Cut::pieces).product::<u64>() as usize
    }

    /// Tile `index`, in the copy's own coordinates. It is empty if all its tokens lie outside the window.
    pub fn tile(&self, index: usize) -> Window {
        let (mut rest, mut tile) = (index as u64, self.whole);
        for cut in &self.cuts {
            let start = rest % cut.pieces() * cut.size;
            let mut range = start..cut.extent.min(start + cut.size);
            rest /= cut.pieces();
            if cut.axis == Axis::Block {
                let (tokens, count) = (tile.range(Axis::Token), self.whole.count(Axis::Token));
                let clip =
                    |block: u64, token: u64| (block * self.per_block + token).saturating_sub(self.lead).min(count);
                range = clip(range.start, tokens.start)..clip(range.end - 1, tokens.end);
            }
            tile = tile.with(if cut.axis == Axis::Block { Axis::Token } else { cut.axis }, range);
        }
        tile
    }

    /// The places in the ids of `side`, either side of the copy, that some of these tiles touch.
    pub fn positions(&self, tiles: Range<usize>, side: &Selection) -> Range<usize> {
        let blocks = &self.cuts[5];
        let per_group = self.count() / blocks.pieces() as usize;
        let edge = |group: usize| {
            (group as u64 * blocks.size * self.per_block).saturating_sub(self.lead).min(self.whole.count(Axis::Token))
        };
        let tokens = edge(tiles.start / per_group)..edge(tiles.end.div_ceil(per_group));
        side.narrow(&self.whole.with(Axis::Token, tokens)).positions()
    }

    /// A dense layout that holds any one tile, with its axes in the guide's order.
    pub fn staging_layout(&self, guide: &Selection) -> Result<Layout> {
        let mut axes = self.cuts.map(|cut| (cut.axis, cut.size));
        axes.reverse();
        Layout::dense(guide.layout.dtype(), &axes)
    }

    /// The same extents, packed in the order of the guide's strides. A split axis stays split and blocks keep their
    /// place, so that whatever is contiguous in the guide, neighbouring ids too, is contiguous here.
    pub fn mirrored_layout(&self, guide: &Selection) -> Result<Layout> {
        let tile = self.staging_layout(guide)?;
        let mut parts: Vec<(Axis, u64, Step)> = Vec::new();
        for axis in Axis::ALL {
            let like = if axis == Axis::Block && guide.slots && guide.layout.extent(Axis::Token) > 1 {
                Axis::Token
            } else {
                axis
            };
            let (map, extent) = (guide.layout.map(like), tile.extent(axis));
            match map.period {
                Some(period) if axis != Axis::Block && extent == guide.layout.extent(axis) => {
                    parts.extend([(axis, extent / period, map.high), (axis, period, map.low)]);
                }
                _ => parts.push((axis, extent, map.low)),
            }
        }
        let mut strides: Vec<_> = parts.iter().map(|&(axis, extent, _)| Stride { axis, extent, bytes: 0 }).collect();
        let mut order: Vec<_> = (0..parts.len()).collect();
        // An axis that the guide never steps along goes outside, where it breaks no run.
        order.sort_by_key(|&at| (parts[at].2 == Step::default(), parts[at].2.buffers, parts[at].2.bytes));
        let mut bytes = tile.dtype().size();
        for at in order {
            strides[at].bytes = bytes;
            bytes *= strides[at].extent;
        }
        Layout::from_strides(&strides, tile.dtype(), 0)
    }

    /// Where `tile` lies in the staging layout: at its start, but with blocks lined up with the guide's.
    pub fn staged(&self, layout: &Layout, tile: &Window) -> Selection {
        let blocks = layout.extent(Axis::Block);
        let skip = if blocks > 1 { (tile.start(Axis::Token) + self.lead) % self.per_block } else { 0 };
        let window = tile.at_origin().with(Axis::Token, skip..skip + tile.count(Axis::Token));
        Selection { layout: layout.clone(), ids: IdList::Counting { first: 0, count: blocks }, slots: false, window }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::{Dtype, Geometry};
    use crate::plan::nest::{Nesting, nests};

    #[test]
    fn a_mirrored_tile_keeps_the_guides_runs_whole() {
        for (blocks, tokens, slots) in [(8, 1, true), (8, 1, false), (1, 1, false), (8, 4, false)] {
            let geometry = Geometry { blocks, layers: 3, kv: 2, tokens, heads: 2, dim: 16 };
            let layout = Layout::parse("universal", Dtype::U8, geometry).unwrap();
            let guide = Selection::new(layout.clone(), IdList::Host(vec![0; 5].into()), slots);
            let tiling = Tiling::new(&guide, 1 << 20);
            let staged = tiling.staged(&tiling.mirrored_layout(&guide).unwrap(), &tiling.tile(0));
            let planned = nests([&guide, &staged], Nesting::Any, [0; 2]).unwrap();
            assert_eq!(planned[0].run, layout.block_bytes(), "{geometry:?}, slots: {slots}");
        }
    }
}
