//! Arithmetic on elements, in pure CPU code. `kernels/numeric.cuh` gives the GPU the same bits.

pub(crate) mod blocks;
pub(crate) mod cast;
pub(crate) mod checksum;
mod mix;
pub(crate) mod pattern;
