//! From one entry of an upload to a loop nest between a file and a destination. Pure.

use std::ops::Range;

use super::dtype::TensorDtype;
use super::header::TensorInfo;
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
}

impl Cast {
    /// The dtypes that a conversion reads and writes, or nothing if the bytes stay as they are.
    fn conversion(self, stored: TensorDtype) -> Result<Option<(Dtype, Dtype)>> {
        const FLOATS: &str = "F16, BF16, F32, F8_E4M3 and F8_E5M2";
        let target = match self {
            Self::None => return Ok(None),
            Self::To(target) if target == stored => return Ok(None),
            Self::To(target) | Self::Floats(target) => target,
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
    /// The result's dtype, shape and size.
    pub dtype: TensorDtype,
    pub shape: Box<[u64]>,
    pub bytes: u64,
}

impl Selection {
    /// `ranges` covers the leading dimensions, and the rest are whole. With no `strides` the result is dense.
    pub fn new(tensor: &TensorInfo, ranges: &[Range<u64>], cast: Cast, strides: Option<&[u64]>) -> Result<Self> {
        let conversion = cast.conversion(tensor.dtype)?;
        let dtype = conversion.map_or(Ok(tensor.dtype), |(_, to)| TensorDtype::try_from(to as u32))?;
        let shape = sliced_shape(&tensor.shape, ranges)?;
        let bytes = dtype.bytes_of(&shape).map_err(|why| error!(InvalidArgument, "{dtype} {shape:?} {why}"))?;
        if let Some(strides) = strides {
            let (given, rank) = (strides.len(), shape.len());
            require!(given == rank, "strides has {given} values, but the tensor has {rank} dimensions");
            require!(dtype.bits() >= 8, "{dtype} elements are packed, so they cannot have strides; leave strides out");
        }
        let mut selection =
            Self { shard: tensor.shard, offset: tensor.offset, dims: Vec::new(), conversion, dtype, shape, bytes };
        if bytes > 0 {
            selection.make_loops(tensor, ranges, strides)?;
        }
        Ok(selection)
    }

    /// Bytes in the unit of the innermost loop, in the source and in the destination.
    pub fn unit(&self) -> (u64, u64) {
        self.conversion.map_or((1, 1), |(from, to)| (from.size(), to.size()))
    }

    /// Works in bits, which lets packed elements be sliced wherever the cut falls between bytes.
    fn make_loops(&mut self, tensor: &TensorInfo, ranges: &[Range<u64>], strides: Option<&[u64]>) -> Result<()> {
        let (mut from, mut dense) = (tensor.dtype.bits(), self.dtype.bits());
        let mut start = 0;
        let mut inner_first = Vec::new();
        if self.conversion.is_none() {
            inner_first.push(Dim { extent: from, from: 1, to: 1 });
        }
        for (axis, &extent) in self.shape.iter().enumerate().rev() {
            start += ranges.get(axis).map_or(0, |range| range.start * from);
            if extent > 1 {
                let stride = strides.map(|strides| strides[axis]);
                require!(stride < Some(1 << 60), "strides[{axis}] is {}, which overflows", stride.unwrap_or(0));
                let to = stride.map_or(dense, |stride| stride * 8);
                match inner_first.last_mut() {
                    Some(inner)
                        if inner.from * inner.extent == from && inner.to.checked_mul(inner.extent) == Some(to) =>
                    {
                        inner.extent *= extent;
                    }
                    _ => inner_first.push(Dim { extent, from, to }),
                }
            }
            from *= tensor.shape[axis];
            dense *= extent;
        }
        if self.conversion.is_none() {
            let run = inner_first[0].extent;
            let whole = start % 8 == 0 && run % 8 == 0 && inner_first[1..].iter().all(|dim| dim.from % 8 == 0);
            require!(whole, "the ranges {ranges:?} split a byte of packed {} elements; cut between bytes", self.dtype);
            inner_first[0] = Dim { extent: run / 8, from: 8, to: 8 };
        }
        self.offset += start / 8;
        let in_bytes = |dim: &Dim| Dim { extent: dim.extent, from: dim.from / 8, to: dim.to / 8 };
        self.dims = inner_first.iter().rev().filter(|dim| dim.extent > 1).map(in_bytes).collect();
        Ok(())
    }
}

fn sliced_shape(shape: &[u64], ranges: &[Range<u64>]) -> Result<Box<[u64]>> {
    require!(ranges.len() <= shape.len(), "there are {} ranges, but the shape is {shape:?}", ranges.len());
    let mut sliced = Box::<[u64]>::from(shape);
    for (axis, (range, extent)) in ranges.iter().zip(&mut sliced).enumerate() {
        require!(
            range.start <= range.end && range.end <= *extent,
            "ranges[{axis}] is {range:?}, but that dimension of the shape {shape:?} spans 0..{extent}"
        );
        *extent = range.end - range.start;
    }
    Ok(sliced)
}
