//! The kernel that widens FP8 by a tensor of scales, and its parameters. `kernels/scaled.cu` explains each field.

use super::{Divisor, Kernel};
use crate::numeric::blocks::BlockAxis;

/// Each loop takes two steps or more, so these cover the 16 MiB that a launch reads at most.
pub(crate) const MOST_LOOPS: usize = 24;
pub(crate) const MOST_AXES: usize = 8;
/// The elements that a thread takes at a time.
pub(crate) const GROUP: u64 = 4;
/// The `scale_dtype` of F8_E8M0, which no `Dtype` has.
pub(crate) const E8M0: u32 = 0;

pub(crate) static KERNEL: Kernel =
    Kernel { module: "scaled", ptx: include_str!("../../kernels/scaled.ptx"), name: c"kvf_scaled" };

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ScaledLoop {
    pub turns: Divisor,
    pub src: u32,
    pub dst: u64,
    pub elements: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Scaled {
    pub src: u64,
    pub dst: u64,
    pub scales: u64,
    pub first_element: u64,
    pub first_scale: u64,
    pub groups: u32,
    pub run: u32,
    pub src_dtype: u32,
    pub dst_dtype: u32,
    pub scale_dtype: u32,
    pub dst_size: u32,
    pub loop_count: u32,
    pub axis_count: u32,
    pub axes: [BlockAxis; MOST_AXES],
    pub loops: [ScaledLoop; MOST_LOOPS],
}
