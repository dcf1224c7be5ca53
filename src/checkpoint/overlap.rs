//! Whether strided destinations share a byte. Exact, because column slices of one matrix interleave. Pure.

use std::collections::{BTreeMap, BTreeSet};

use super::select::Selection;
use crate::error::{Result, error, require};

/// One level of a footprint: `extent` copies, `stride` apart, of something that spans `inner` bytes.
#[derive(Clone, Copy, Debug)]
struct Level {
    extent: i128,
    stride: i128,
    inner: i128,
}

/// The bytes that a destination covers, relative to its first.
#[derive(Clone, Debug)]
pub(super) struct Footprint {
    /// Widest stride first. Inside the last is one solid run.
    levels: Vec<Level>,
    /// From the first byte to just past the last.
    pub span: u64,
}

impl Footprint {
    /// Refuses strides that do not nest, which covers every destination that overlaps itself.
    pub fn new(selection: &Selection) -> Result<Self> {
        let mut dims = selection.dims.clone();
        dims.sort_by_key(|dim| dim.to);
        let mut span = if selection.bytes == 0 { 0 } else { selection.unit().1 };
        let mut levels = Vec::new();
        for dim in dims {
            require!(
                dim.to >= span,
                "the destination overlaps itself: a stride of {} bytes steps inside the {span} that smaller strides span",
                dim.to
            );
            if !levels.is_empty() || dim.to > span {
                levels.insert(0, Level { extent: dim.extent.into(), stride: dim.to.into(), inner: span.into() });
            }
            let grown = (dim.extent - 1).checked_mul(dim.to).and_then(|steps| steps.checked_add(span));
            span = grown.ok_or_else(|| error!(InvalidArgument, "the destination's strides overflow 64 bits"))?;
        }
        Ok(Self { levels, span })
    }
}

/// A footprint, or an inner part of one, at an address.
#[derive(Clone, Copy)]
struct Placed<'a> {
    start: i128,
    span: i128,
    levels: &'a [Level],
}

impl Placed<'_> {
    fn stride(&self) -> i128 {
        self.levels.first().map_or(0, |level| level.stride)
    }

    /// Where it starts within its outer stride.
    fn column(&self) -> i128 {
        self.start.checked_rem(self.stride()).unwrap_or(0)
    }

    /// What one step of the outer level spans.
    fn width(&self) -> i128 {
        self.levels.first().map_or(self.span, |level| level.inner)
    }

    fn step(&self, index: i128) -> Self {
        let level = self.levels[0];
        Self { start: self.start + index * level.stride, span: level.inner, levels: &self.levels[1..] }
    }

    /// The steps of the outer level, from `lowest` on, whose span meets that of `other`.
    fn steps_near(&self, other: &Self, lowest: i128) -> std::ops::RangeInclusive<i128> {
        let Level { extent, stride, inner } = self.levels[0];
        let first = (other.start - self.start - inner).div_euclid(stride) + 1;
        let last = (other.start + other.span - 1 - self.start).div_euclid(stride);
        first.max(lowest)..=last.min(extent - 1)
    }

    fn meets(&self, other: &Self) -> bool {
        if self.start >= other.start + other.span || other.start >= self.start + self.span {
            false
        } else if self.stride() < other.stride() {
            other.meets(self)
        } else if self.levels.is_empty() {
            true
        } else if self.stride() == other.stride() {
            // Only the difference of the two indices matters, so a million rows cost the same as two.
            let first = other.step(0);
            self.steps_near(&first, 1 - other.levels[0].extent).any(|index| self.step(index).meets(&first))
        } else {
            self.steps_near(other, 0).any(|index| self.step(index).meets(other))
        }
    }
}

/// Destinations of one outer stride whose spans reach the sweep's place.
#[derive(Default)]
struct Open {
    /// Each one's column, and its index.
    columns: BTreeSet<(i128, usize)>,
    /// The most that one step of any spans.
    widest: i128,
}

impl Open {
    /// Those that `placed` may meet. With the same stride, they are only those in the columns beside its own.
    fn near(&self, stride: i128, placed: &Placed<'_>) -> impl Iterator<Item = usize> {
        let (column, same) = (placed.column(), stride == placed.stride() && stride > 0);
        let beside = |turn: i128| column + turn * stride - self.widest..column + turn * stride + placed.width();
        let ranges = if same { [-1, 0, 1].map(beside) } else { [0..i128::MAX, 0..0, 0..0] };
        ranges.into_iter().flat_map(|range| self.columns.range((range.start, 0)..(range.end, 0))).map(|open| open.1)
    }
}

/// The tags of two destinations that share a byte, if any do. Each is an address, a footprint and a tag.
pub(super) fn find_overlap<T: Copy>(destinations: &mut [(u64, &Footprint, T)]) -> Option<(T, T)> {
    destinations.sort_unstable_by_key(|destination| destination.0);
    let place = |index: usize| {
        let (address, footprint, _) = destinations[index];
        Placed { start: address.into(), span: footprint.span.into(), levels: &footprint.levels }
    };
    let (mut by_stride, mut ends) = (BTreeMap::<i128, Open>::new(), BTreeSet::<(i128, usize)>::new());
    for (index, placed) in (0..destinations.len()).map(place).enumerate().filter(|(_, placed)| placed.span > 0) {
        while let Some(&(_, passed)) = ends.first().filter(|(end, _)| *end <= placed.start) {
            ends.pop_first();
            let (stride, column) = (place(passed).stride(), place(passed).column());
            let open = by_stride.entry(stride).or_default();
            open.columns.remove(&(column, passed));
            if open.columns.is_empty() {
                by_stride.remove(&stride);
            }
        }
        let mut near = by_stride.iter().flat_map(|(&stride, open)| open.near(stride, &placed));
        if let Some(earlier) = near.find(|&earlier| place(earlier).meets(&placed)) {
            return Some((destinations[earlier].2, destinations[index].2));
        }
        drop(near);
        let open = by_stride.entry(placed.stride()).or_default();
        open.columns.insert((placed.column(), index));
        open.widest = open.widest.max(placed.width());
        ends.insert((placed.start + placed.span, index));
    }
    None
}
