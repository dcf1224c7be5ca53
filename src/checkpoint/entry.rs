//! One entry of an upload, and its checks.

use std::ops::Range;

use super::catalog::Checkpoint;
use super::overlap::Footprint;
use super::scale::Scale;
use super::select::{Cast, Selection};
use super::slice::{RankShard, Slice};
use super::tensors::Place;
use super::text::Text;
use crate::error::{Error, Result, require};
use crate::memory::Buffer;
use crate::steps::engine::Engine;

/// One tensor to load, or one slice of it.
///
/// The view applies first, then the ranges and steps, and then the shard, in whatever order they are set.
#[derive(Clone, Debug)]
#[must_use]
pub struct Entry<'a> {
    pub(super) name: &'a str,
    result_name: &'a str,
    slice: Slice<'a>,
    cast: Cast,
    scale: Option<&'a str>,
    scale_block: Option<&'a [u64]>,
    destination: Option<(&'a Buffer, u64)>,
    strides: Option<&'a [u64]>,
}

impl<'a> Entry<'a> {
    /// The whole of a tensor, as stored, into memory that the library allocates.
    pub fn new(name: &'a str) -> Self {
        Self {
            name,
            result_name: name,
            slice: Slice::default(),
            cast: Cast::None,
            scale: None,
            scale_block: None,
            destination: None,
            strides: None,
        }
    }

    /// Gives the result another name, as several slices of one tensor need.
    pub fn named(self, result_name: &'a str) -> Self {
        Self { result_name, ..self }
    }

    /// Sees the stored elements, in row-major order, in this shape, which must have as many.
    pub fn view(self, shape: &'a [u64]) -> Self {
        Self { slice: Slice { view: Some(shape), ..self.slice }, ..self }
    }

    /// Only these ranges of the leading dimensions. The other dimensions are whole.
    pub fn ranges(self, ranges: &'a [Range<u64>]) -> Self {
        Self { slice: Slice { ranges, ..self.slice }, ..self }
    }

    /// Only every so many indices of the leading dimensions, from the start of each one's range.
    pub fn steps(self, steps: &'a [u64]) -> Self {
        Self { slice: Slice { steps, ..self.slice }, ..self }
    }

    /// Only part number `rank` of `ranks` equal parts of dimension `axis`, which must divide by `ranks`.
    pub fn shard(self, axis: usize, rank: u64, ranks: u64) -> Self {
        Self { slice: Slice { shard: Some(RankShard { axis, rank, ranks }), ..self.slice }, ..self }
    }

    /// Converts the elements.
    pub fn cast(self, cast: Cast) -> Self {
        Self { cast, ..self }
    }

    /// Multiplies by this tensor of the checkpoint as the cast widens FP8. It is F32, BF16, F16 or F8_E8M0, and has one
    /// value, one a row, or one a block of the stored tensor, whatever part of that the entry takes.
    pub fn scale(self, name: &'a str) -> Self {
        Self { scale: Some(name), ..self }
    }

    /// The extents, in the stored tensor's last dimensions, of the block that shares one value of the scale. Without
    /// them, the two shapes must imply the block.
    pub fn scale_block(self, block: &'a [u64]) -> Self {
        Self { scale_block: Some(block), ..self }
    }

    /// Writes into `buffer`, with the first element `offset` bytes in.
    pub fn destination(self, buffer: &'a Buffer, offset: u64) -> Self {
        Self { destination: Some((buffer, offset)), ..self }
    }

    /// The destination's stride in bytes for each dimension. Without them it is dense and row-major.
    pub fn strides(self, strides: &'a [u64]) -> Self {
        Self { strides: Some(strides), ..self }
    }
}

/// What an upload keeps of an entry, besides its selection.
pub(super) struct Wanted {
    /// The tensor's position in the checkpoint.
    pub stored: usize,
    pub name: Text,
    pub strides: Option<Box<[u64]>>,
    pub destination: Option<(Place, Footprint)>,
}

/// Checks an entry for the tensor at position `stored`.
pub(super) fn check(
    engine: &Engine,
    checkpoint: &Checkpoint,
    stored: usize,
    entry: &Entry<'_>,
) -> Result<(Selection, Wanted)> {
    let tensor = &checkpoint.tensors()[stored];
    let check = || {
        require!(entry.strides.is_none() || entry.destination.is_some(), "strides need a destination buffer");
        require!(entry.scale_block.is_none() || entry.scale.is_some(), "a scale's block needs a scale");
        let mut selection = Selection::new(tensor, &entry.slice, entry.cast, entry.strides)?;
        if let Some(name) = entry.scale {
            let scale = Scale::new(tensor, selection.conversion, checkpoint.tensor(name)?, entry.scale_block);
            selection.scale = Some(Box::new(scale.map_err(|cause| cause.within(format_args!("scale {name:?}")))?));
        }
        let destination = entry.destination.map(|(buffer, offset)| check_place(engine, &selection, buffer, offset));
        let name = if entry.result_name == tensor.name() { tensor.name.clone() } else { entry.result_name.into() };
        let strides = entry.strides.map(Box::from);
        Ok((selection, Wanted { stored, name, strides, destination: destination.transpose()? }))
    };
    check().map_err(|cause: Error| cause.within(format_args!("tensor {:?}", tensor.name)))
}

fn check_place(engine: &Engine, selection: &Selection, buffer: &Buffer, offset: u64) -> Result<(Place, Footprint)> {
    require!(!buffer.is_read_only(), "the destination is read-only");
    engine.check_reach(buffer.device(), "destination")?;
    buffer.check_present("destination")?;
    let (footprint, size, Selection { dtype, shape, .. }) = (Footprint::new(selection)?, buffer.bytes(), selection);
    require!(
        offset.checked_add(footprint.span).is_some_and(|end| end <= size),
        "the destination has {size} bytes, but {dtype} {shape:?} spans {} bytes from offset {offset}",
        footprint.span
    );
    let (place, unit) = (Place { buffer: buffer.clone(), offset }, selection.unit().1);
    require!(
        selection.dims.iter().map(|dim| dim.to).chain([place.address()]).all(|bytes| bytes % unit == 0),
        "a cast to {dtype} needs the destination's address ({:#x}) and strides to be multiples of {unit}",
        place.address()
    );
    Ok((place, footprint))
}
