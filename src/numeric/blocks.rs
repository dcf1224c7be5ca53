//! Which scale each element of a tensor has, where blocks of elements share one. `kernels/scaled.cu` does the same.

use std::ops::Range;

use super::cast::convert;
use crate::layout::Dtype;

/// How a scale is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScaleFormat {
    /// F16, BF16 or F32.
    Float(Dtype),
    /// A power of two, as the 8 bits of its exponent.
    E8M0,
}

impl ScaleFormat {
    pub fn size(self) -> u64 {
        match self {
            Self::Float(dtype) => dtype.size(),
            Self::E8M0 => 1,
        }
    }

    /// The value of scale number `index`, which is exact.
    pub fn decode(self, scales: &[u8], index: u64) -> f32 {
        let stored = &scales[(index * self.size()) as usize..][..self.size() as usize];
        match (self, stored[0]) {
            (Self::Float(dtype), _) => {
                let mut value = [0; 4];
                convert(dtype, Dtype::F32, 1.0, stored, &mut value);
                f32::from_le_bytes(value)
            }
            // 2^-127, which is subnormal in an `f32`.
            (Self::E8M0, 0) => f32::from_bits(1 << 22),
            (Self::E8M0, 255) => f32::NAN,
            (Self::E8M0, exponent) => f32::from_bits(u32::from(exponent) << 23),
        }
    }
}

/// One dimension of a tensor. Its last block may be short.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BlockAxis {
    extent: u64,
    block: u64,
    /// How far the index of the scale moves from one block to the next.
    stride: u64,
}

/// A row-major tensor cut into blocks, whose scales are row-major too. Elements and scales go by their flat indices.
#[derive(Clone, Debug)]
pub(crate) struct Blocks {
    /// Innermost first, at least one, and as few as describe the blocks.
    axes: Vec<BlockAxis>,
}

impl Blocks {
    /// `block` has an extent for each of `shape`, and none of either is 0.
    pub fn new(shape: &[u64], block: &[u64]) -> Self {
        let mut axes = vec![BlockAxis { extent: 1, block: 1, stride: 1 }];
        for (&extent, &block) in shape.iter().zip(block).rev().filter(|(extent, _)| **extent > 1) {
            let (block, last) = (block.min(extent), axes.len() - 1);
            let inner = axes[last];
            if inner.block == inner.extent {
                axes[last] = BlockAxis { extent: extent * inner.extent, block: block * inner.extent, ..inner };
            } else if block == 1 && inner.extent.is_multiple_of(inner.block) {
                axes[last].extent *= extent;
            } else {
                axes.push(BlockAxis { extent, block, stride: inner.stride * inner.extent.div_ceil(inner.block) });
            }
        }
        Self { axes }
    }

    pub fn axes(&self) -> &[BlockAxis] {
        &self.axes
    }

    /// The scale of an element, and how many elements from that one on are sure to share it.
    pub fn locate(&self, element: u64) -> (u64, u64) {
        let BlockAxis { extent, block, .. } = self.axes[0];
        let column = element % extent;
        let scale = self.coordinates(element).map(|(axis, at)| at / axis.block * axis.stride).sum();
        (scale, (block - column % block).min(extent - column))
    }

    /// The shortest range of scales that holds those of every element from `first` to `last`.
    pub fn reach(&self, first: u64, last: u64) -> Range<u64> {
        let (mut lowest, mut highest) = (0, 0);
        // Going outwards, so that a dimension in which the elements cover a whole inner part overrules that part.
        let mut inner_elements = 1;
        for ((axis, from), (_, to)) in self.coordinates(first).zip(self.coordinates(last)) {
            let takes_several = first / inner_elements != last / inner_elements;
            if takes_several && from + 1 < axis.extent && !(from + 1).is_multiple_of(axis.block) {
                lowest = 0;
            }
            if takes_several && !to.is_multiple_of(axis.block) {
                highest = axis.stride - 1;
            }
            lowest += from / axis.block * axis.stride;
            highest += to / axis.block * axis.stride;
            inner_elements *= axis.extent;
        }
        lowest..highest + 1
    }

    fn coordinates(&self, mut element: u64) -> impl Iterator<Item = (&BlockAxis, u64)> {
        self.axes.iter().map(move |axis| {
            let coordinate = element % axis.extent;
            element /= axis.extent;
            (axis, coordinate)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Blocks;

    #[test]
    fn elements_find_their_scales_and_a_stretch_reaches_no_more_than_it_needs() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let shape: Vec<u64> = (0..rng.usize(0..5)).map(|_| rng.u64(1..7)).collect();
            let block: Vec<u64> = shape.iter().map(|_| rng.u64(1..8).min(rng.u64(1..8))).collect();
            let mut expected = vec![0];
            for (&extent, &block) in shape.iter().zip(&block) {
                let inner = |outer: u64| (0..extent).map(move |at| outer * extent.div_ceil(block) + at / block);
                expected = expected.into_iter().flat_map(inner).collect();
            }
            let blocks = Blocks::new(&shape, &block);
            for element in 0..expected.len() {
                let (scale, sharing) = blocks.locate(element as u64);
                let shared = &expected[element..][..sharing as usize];
                assert!(sharing > 0 && shared.iter().all(|&each| each == scale), "seed {seed}");
                let stretch = &expected[element..=rng.usize(element..expected.len())];
                let needed = *stretch.iter().min().unwrap()..stretch.iter().max().unwrap() + 1;
                assert_eq!(blocks.reach(element as u64, (element + stretch.len() - 1) as u64), needed, "seed {seed}");
            }
        }
    }
}
