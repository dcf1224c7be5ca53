//! The form in which block files and descriptors hold a layout.
//!
//! One byte each for the dtype, the count of axes and the count of those that choose a buffer; then for each axis,
//! outermost first, one byte for the axis and little-endian u64s for its extent and its stride.

use super::{Axis, Dtype, Layout, Stride};
use crate::error::{Result, error};

const AXIS_BYTES: usize = 17;

impl Layout {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![self.dtype() as u8, self.strides().len() as u8, self.buffer_axes() as u8];
        for stride in self.strides() {
            bytes.push(stride.axis as u8);
            bytes.extend(stride.extent.to_le_bytes());
            bytes.extend(stride.bytes.to_le_bytes());
        }
        bytes
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        decode(bytes).map_err(|cause| error!(Corrupt, "the stored layout is not valid: {cause}"))
    }
}

fn decode(bytes: &[u8]) -> Result<Layout> {
    let wrong_length = || error!(Corrupt, "its length, {} bytes, does not fit its count of axes", bytes.len());
    let (&[dtype, count, buffer_axes], axes) = bytes.split_first_chunk().ok_or_else(wrong_length)?;
    if axes.len() != usize::from(count) * AXIS_BYTES {
        return Err(wrong_length());
    }
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
    let strides = axes.chunks(AXIS_BYTES).map(|entry| {
        Ok(Stride {
            axis: Axis::try_from(u32::from(entry[0]))?,
            extent: number(&entry[1..9]),
            bytes: number(&entry[9..]),
        })
    });
    let strides = strides.collect::<Result<Vec<_>>>()?;
    Layout::from_strides(&strides, Dtype::try_from(u32::from(dtype))?, buffer_axes.into())
}
