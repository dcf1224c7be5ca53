//! Cuts a copy that goes by layer into groups of layers that travel together.
//!
//! One layer of a block is often too short a span for a copy engine, and too little work for a thread. So the first
//! group is the smallest that travels well, since a model waits for it, and they double up to a size that costs nothing.

use std::ops::Range;

use super::selection::Selection;
use super::spans::Spans;
use crate::error::{Result, try_push};
use crate::layout::Axis;

/// Less than this crosses the link sooner than its steps are queued (`by_layer_small`).
const LEAST_BYTES: u64 = 1 << 20;
/// A group this large hides the cost of its steps (`by_layer_small`).
const AMPLE_BYTES: u64 = 8 << 20;

/// How many layers a group has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GroupSizes {
    pub first: u64,
    pub full: u64,
}

impl GroupSizes {
    /// For a copy whose `side` is given. With `whole`, the spans of all its layers, a copy engine will carry that side.
    pub fn of(side: &Selection, whole: Option<Spans>) -> Result<Self> {
        let (layers, mut first, mut full) = (side.window.count(Axis::Layer), None, 1);
        while full < layers {
            let group = side.narrow(&side.window.at_origin().with(Axis::Layer, 0..full));
            let spans = whole.map(|whole| Spans::of(&group, whole.batched)).transpose()?;
            if group.bytes() >= LEAST_BYTES && spans.zip(whole).is_none_or(|(spans, whole)| spans.keep_up(&whole)) {
                first.get_or_insert(full);
                let is_ample = spans.zip(whole).is_none_or(|(spans, whole)| spans.are_as_good_as(&whole));
                if is_ample && group.bytes() >= AMPLE_BYTES {
                    break;
                }
            }
            full *= 2;
        }
        Ok(Self { first: first.unwrap_or(full), full })
    }

    /// The groups of a copy of `layers`, counted from its first. Each ends at a multiple of `grain` of those layers.
    pub fn groups(self, layers: Range<u64>, grain: u64) -> Result<Vec<Range<u64>>> {
        let (mut groups, mut start, mut size) = (Vec::new(), layers.start, self.first);
        while start < layers.end {
            let end = (start + size).next_multiple_of(grain);
            // Fewer layers than the first group has would travel badly.
            let end = if end + self.first > layers.end { layers.end } else { end };
            try_push(&mut groups, start - layers.start..end - layers.start, "groups of layers")?;
            (start, size) = (end, self.full.min(2 * size));
        }
        Ok(groups)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::{Dtype, Geometry, Layout};
    use crate::plan::selection::IdList;

    fn sizes(axes: &str, blocks: u32) -> (u64, u64) {
        let geometry = Geometry { blocks: 512, layers: 80, kv: 2, tokens: 16, heads: 8, dim: 128 };
        let ids = IdList::Host((0..blocks).map(|block| 3 * block).collect::<Vec<_>>().into());
        let side = Selection::new(Layout::parse(axes, Dtype::BF16, geometry).unwrap(), ids, false);
        let GroupSizes { first, full } = GroupSizes::of(&side, Some(Spans::of(&side, true).unwrap())).unwrap();
        (first, full)
    }

    #[test]
    fn groups_are_as_small_as_their_spans_and_bytes_allow() {
        assert_eq!(sizes("universal", 128), (8, 16));
        assert_eq!(sizes("operational", 128), (1, 2));
        assert_eq!(sizes("operational", 4), (4, 32));
        // More layers make no span longer.
        assert_eq!(sizes("layer_separate", 128), (1, 1));
    }

    #[test]
    fn groups_double_and_end_on_the_grain() {
        let groups = |layers, grain| GroupSizes { first: 1, full: 4 }.groups(layers, grain).unwrap();
        assert_eq!(groups(0..13, 1), [0..1, 1..3, 3..7, 7..11, 11..13]);
        assert_eq!(groups(5..20, 8), [0..3, 3..11, 11..15]);
    }
}
