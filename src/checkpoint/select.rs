//! From one entry of an upload to a loop nest between a file and a destination. Pure.

use super::dtype::TensorDtype;
use super::header::TensorInfo;
use super::scale::{Scale, is_scale_name};
use super::slice::{Slice, SlicedAxis};
use crate::error::{Result, error, require};
use crate::layout::Dtype;

/// What happens to a tensor's elements on the way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cast {
    /// Nothing: they load as stored.
    #[default]
    None,
    /// They become this type. A tensor that cannot be converted to it is refused.
    To(TensorDtype),
    /// F16, BF16 and F32 become this type, and every other type loads as stored.
    Floats(TensorDtype),
    /// The same, but a tensor that is named as a scale, such as `weight_scale_inv` or `input_scale`, loads as stored.
    FloatsExceptScales(TensorDtype),
}

impl Cast {
    /// The dtypes that a conversion reads and writes, or nothing if the bytes stay as they are.
    fn conversion(self, tensor: &TensorInfo) -> Result<Option<(Dtype, Dtype)>> {
        const FLOATS: &str = "F16, BF16, F32, F8_E4M3 and F8_E5M2";
        let stored = tensor.dtype;
        let target = match self {
            Self::None => return Ok(None),
            Self::To(target) if target == stored => return Ok(None),
            Self::To(target) | Self::Floats(target) | Self::FloatsExceptScales(target) => target,
        };
        let refused = || error!(InvalidArgument, "cannot cast {stored} to {target}: casts convert among {FLOATS}");
        let to = target.castable().ok_or_else(refused)?;
        match (self, stored.castable()) {
            (Self::To(_), None) => Err(error!(
                InvalidArgument,
                "{}; ask for \"floats only\" to load the other tensors as stored",
                refused()
            )),
            (Self::To(_), Some(from)) => Ok(Some((from, to))),
            (Self::FloatsExceptScales(_), _) if is_scale_name(tensor.name()) => Ok(None),
            (_, from) => Ok(from.filter(|from| !from.is_fp8() && *from != to).map(|from| (from, to))),
        }
    }
}

/// One loop: a count, and the bytes that a step moves in the source and in the destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Dim {
    pub extent: u64,
    pub from: u64,
    pub to: u64,
}

/// The elements that an entry reads, and where each goes relative to the first.
#[derive(Clone, Debug)]
pub(super) struct Selection {
    pub shard: usize,
    /// Of the first element, from the start of the file.
    pub offset: u64,
    /// Outermost first, with no loop of one step and none that could merge with its neighbour. The unit is an element
    /// under a conversion and a byte otherwise.
    pub dims: Vec<Dim>,
    pub conversion: Option<(Dtype, Dtype)>,
    /// What the conversion multiplies by, if anything.
    pub scale: Option<Box<Scale>>,
    /// The result's dtype, shape and size.
    pub dtype: TensorDtype,
    pub shape: Box<[u64]>,
    pub bytes: u64,
}

impl Selection {
    /// With no `strides` the result is dense.
    pub fn new(tensor: &TensorInfo, slice: &Slice<'_>, cast: Cast, strides: Option<&[u64]>) -> Result<Self> {
        let conversion = cast.conversion(tensor)?;
        let dtype = conversion.map_or(Ok(tensor.dtype), |(_, to)| TensorDtype::try_from(to as u32))?;
        let axes = slice.axes(&tensor.shape)?;
        let shape: Box<[u64]> = axes.iter().map(|axis| axis.extent).collect();
        let bytes = dtype.bytes_of(&shape).map_err(|why| error!(InvalidArgument, "{dtype} {shape:?} {why}"))?;
        if let Some(strides) = strides {
            let (given, rank) = (strides.len(), shape.len());
            require!(given == rank, "strides has {given} values, but the tensor has {rank} dimensions");
            require!(dtype.bits() >= 8, "{dtype} elements are packed, so they cannot have strides; leave strides out");
        }
        let (shard, offset) = (tensor.shard, tensor.offset);
        let mut selection = Self { shard, offset, dims: Vec::new(), conversion, scale: None, dtype, shape, bytes };
        if bytes > 0 {
            selection.make_loops(tensor.dtype, &axes, strides)?;
        }
        Ok(selection)
    }

    /// Bytes in the unit of the innermost loop, in the source and in the destination.
    pub fn unit(&self) -> (u64, u64) {
        self.conversion.map_or((1, 1), |(from, to)| (from.size(), to.size()))
    }

    /// Works in bits, which lets packed elements be sliced wherever the cut falls between bytes.
    fn make_loops(&mut self, stored: TensorDtype, axes: &[SlicedAxis], strides: Option<&[u64]>) -> Result<()> {
        let (mut pitch, mut dense) = (stored.bits(), self.dtype.bits());
        let mut start = 0;
        let mut inner_first = Vec::new();
        if self.conversion.is_none() {
            inner_first.push(Dim { extent: pitch, from: 1, to: 1 });
        }
        for (axis, sliced) in axes.iter().enumerate().rev() {
            let extent = sliced.extent;
            start += sliced.start * pitch;
            if extent > 1 {
                let stride = strides.map(|strides| strides[axis]);
                require!(stride < Some(1 << 60), "strides[{axis}] is {}, which overflows", stride.unwrap_or(0));
                let (from, to) = (sliced.step * pitch, stride.map_or(dense, |stride| stride * 8));
                match inner_first.last_mut() {
                    Some(inner)
                        if inner.from * inner.extent == from && inner.to.checked_mul(inner.extent) == Some(to) =>
                    {
                        inner.extent *= extent;
                    }
                    _ => inner_first.push(Dim { extent, from, to }),
                }
            }
            pitch *= sliced.whole;
            dense *= extent;
        }
        if self.conversion.is_none() {
            let run = inner_first[0].extent;
            let whole = start % 8 == 0 && run % 8 == 0 && inner_first[1..].iter().all(|dim| dim.from % 8 == 0);
            require!(whole, "the ranges, steps or shard split a byte of packed {stored} elements; cut between bytes");
            inner_first[0] = Dim { extent: run / 8, from: 8, to: 8 };
        }
        self.offset += start / 8;
        let in_bytes = |dim: &Dim| Dim { extent: dim.extent, from: dim.from / 8, to: dim.to / 8 };
        self.dims = inner_first.iter().rev().filter(|dim| dim.extent > 1).map(in_bytes).collect();
        Ok(())
    }
}
