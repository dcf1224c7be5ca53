//! Which elements of a tensor an entry takes: a view, then ranges and steps, then a rank's shard. Pure.

use std::ops::Range;

use super::limits::MAX_RANK;
use crate::error::{Result, require};

/// One of `ranks` equal parts of a dimension.
#[derive(Clone, Copy, Debug)]
pub(super) struct RankShard {
    pub axis: usize,
    pub rank: u64,
    pub ranks: u64,
}

/// The default is the whole tensor.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Slice<'a> {
    pub view: Option<&'a [u64]>,
    pub ranges: &'a [Range<u64>],
    pub steps: &'a [u64],
    pub shard: Option<RankShard>,
}

/// What is taken of one dimension of `whole` indices: `extent` of them, `step` apart, from `start` on.
#[derive(Clone, Copy, Debug)]
pub(super) struct SlicedAxis {
    pub whole: u64,
    pub start: u64,
    pub step: u64,
    pub extent: u64,
}

impl Slice<'_> {
    /// Checks it against the shape of a stored tensor, and gives each dimension of the result.
    pub fn axes(&self, stored: &[u64]) -> Result<Vec<SlicedAxis>> {
        let shape = self.viewed_shape(stored)?;
        require!(
            self.ranges.len() <= shape.len(),
            "there are {} ranges, but the shape is {shape:?}",
            self.ranges.len()
        );
        require!(self.steps.len() <= shape.len(), "there are {} steps, but the shape is {shape:?}", self.steps.len());
        let mut axes = Vec::with_capacity(shape.len());
        for (axis, &whole) in shape.iter().enumerate() {
            let range = self.ranges.get(axis).cloned().unwrap_or(0..whole);
            require!(
                range.start <= range.end && range.end <= whole,
                "ranges[{axis}] is {range:?}, but that dimension of the shape {shape:?} spans 0..{whole}"
            );
            let step = self.steps.get(axis).copied().unwrap_or(1);
            require!(step > 0, "steps[{axis}] is 0; a step of 1 takes every index");
            axes.push(SlicedAxis { whole, start: range.start, step, extent: (range.end - range.start).div_ceil(step) });
        }
        if let Some(shard) = self.shard {
            shard.narrow(&mut axes)?;
        }
        Ok(axes)
    }

    fn viewed_shape<'s>(&'s self, stored: &'s [u64]) -> Result<&'s [u64]> {
        let Some(view) = self.view else { return Ok(stored) };
        require!(view.len() <= MAX_RANK, "the view has {} dimensions, but the limit is {MAX_RANK}", view.len());
        let elements = |shape: &[u64]| shape.iter().fold(1u64, |count, &extent| count.saturating_mul(extent));
        require!(
            elements(view) == elements(stored),
            "the view {view:?} does not have the {} elements of the shape {stored:?}",
            elements(stored)
        );
        Ok(view)
    }
}

impl RankShard {
    fn narrow(self, axes: &mut [SlicedAxis]) -> Result<()> {
        let Self { axis, rank, ranks } = self;
        let shape = Vec::from_iter(axes.iter().map(|axis| axis.extent));
        require!(axis < shape.len(), "the shard's axis is {axis}, but the shape is {shape:?}");
        require!(rank < ranks, "the shard's rank is {rank}, but there are {ranks} ranks, which count from 0");
        require!(
            shape[axis].is_multiple_of(ranks),
            "dimension {axis} of the shape {shape:?} does not divide among {ranks} ranks; give each rank a range instead"
        );
        let sliced = &mut axes[axis];
        sliced.extent /= ranks;
        sliced.start += rank * sliced.extent * sliced.step;
        Ok(())
    }
}
