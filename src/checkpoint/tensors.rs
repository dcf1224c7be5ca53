//! What an upload gives, and the memory that it allocates for it.

use std::collections::HashMap;

use super::dtype::TensorDtype;
use super::select::Selection;
use super::text::Text;
use crate::api::context::Context;
use crate::api::request::{Order, TransferOptions};
use crate::error::{Result, error, try_vec};
use crate::memory::{AllocateOptions, Buffer, Tier, check_room};

/// What `cudaMalloc` gives, and so what kernels assume.
pub(super) const ALIGNMENT: u64 = 256;

/// Tensors share allocations of up to this size. One each would cost the driver more time than the load
/// (`load_tmpfs`), and one for all would keep the whole model for as long as any tensor lives.
pub(super) const SLAB_BYTES: u64 = 256 << 20;

/// Where a tensor's first element is.
#[derive(Clone, Debug)]
pub(super) struct Place {
    pub buffer: Buffer,
    pub offset: u64,
}

impl Place {
    pub fn address(&self) -> u64 {
        self.buffer.as_ptr() as u64 + self.offset
    }
}

/// A loaded tensor. It keeps its memory alive, so a clone outlives the set.
#[derive(Clone, Debug)]
pub struct Tensor {
    name: Text,
    dtype: TensorDtype,
    shape: Box<[u64]>,
    strides: Box<[u64]>,
    bytes: u64,
    place: Place,
}

impl Tensor {
    pub(super) fn new(name: Text, selection: &Selection, strides: Option<Box<[u64]>>, place: Place) -> Self {
        let Selection { dtype, shape, bytes, .. } = selection;
        let strides = strides.unwrap_or_else(|| dense_strides(*dtype, shape));
        Self { name, dtype: *dtype, shape: shape.clone(), strides, bytes: *bytes, place }
    }

    /// Its result name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements, after any cast.
    pub fn dtype(&self) -> TensorDtype {
        self.dtype
    }

    /// Its extents, after any slicing.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// Its stride in bytes for each dimension. Elements narrower than a byte are packed densely, and have none.
    pub fn strides(&self) -> &[u64] {
        &self.strides
    }

    /// The size of its elements together.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The buffer that holds it, which other tensors may share.
    pub fn buffer(&self) -> &Buffer {
        &self.place.buffer
    }

    /// Bytes from the start of the buffer to its first element.
    pub fn offset(&self) -> u64 {
        self.place.offset
    }

    /// The same tensor, with the same strides, in new memory of `tier`. It waits for the copy, which follows `order`.
    pub fn copy_to(&self, context: &Context, tier: Tier, order: Order) -> Result<Self> {
        let reach = self.reach();
        let buffer = allocate_slab(context, tier, reach.max(1))?;
        if reach > 0 {
            let options = TransferOptions::default();
            context.copy_buffer((self.buffer(), self.offset()), (&buffer, 0), reach, order, &options)?.wait(None)?;
        }
        Ok(Self { place: Place { buffer, offset: 0 }, ..self.clone() })
    }

    /// Bytes from its first element to the end of its last.
    fn reach(&self) -> u64 {
        if self.bytes == 0 || self.strides.is_empty() {
            return self.bytes;
        }
        let steps: u64 = self.shape.iter().zip(&self.strides).map(|(extent, stride)| (extent - 1) * stride).sum();
        steps + self.dtype.bits() / 8
    }
}

fn dense_strides(dtype: TensorDtype, shape: &[u64]) -> Box<[u64]> {
    let mut strides = Box::<[u64]>::from(if dtype.bits() < 8 { &[] } else { shape });
    let mut stride = dtype.bits() / 8;
    for extent in strides.iter_mut().rev() {
        // Only an empty tensor's extents can overflow, and its strides lead nowhere.
        stride = stride.checked_mul(std::mem::replace(extent, stride).max(1)).unwrap_or(stride);
    }
    strides
}

/// The results of an upload.
#[derive(Clone, Debug)]
pub struct Tensors {
    pub(super) loaded: Vec<Tensor>,
    pub(super) positions: HashMap<Text, usize>,
}

impl Tensors {
    pub(crate) fn of(tensor: Tensor) -> Self {
        Self { positions: HashMap::from([(tensor.name.clone(), 0)]), loaded: vec![tensor] }
    }

    /// All of them, in the order that they were enqueued.
    pub fn all(&self) -> &[Tensor] {
        &self.loaded
    }

    /// The one with this result name.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        Ok(&self.loaded[self.position(name)?])
    }

    pub(crate) fn position(&self, name: &str) -> Result<usize> {
        self.positions.get(name).copied().ok_or_else(|| error!(NotFound, "the upload gave no tensor named {name:?}"))
    }
}

pub(super) fn default_tier(context: &Context) -> Tier {
    if context.device().is_some() { Tier::Device } else { Tier::System }
}

/// Refuses a tier that the context cannot allocate in.
pub(super) fn check_tier(context: &Context, tier: Tier) -> Result<()> {
    match tier {
        Tier::File | Tier::Remote => Err(error!(InvalidArgument, "tier is {tier}; use system, pinned or device")),
        Tier::Pinned | Tier::Device if context.device().is_none() => {
            Err(error!(NoGpu, "{tier} memory needs a context with a GPU, and this one has none"))
        }
        Tier::System | Tier::Pinned | Tier::Device => Ok(()),
    }
}

/// Memory that is about to be filled, which the host must therefore have room for.
pub(super) fn allocate_slab(context: &Context, tier: Tier, bytes: u64) -> Result<Buffer> {
    if tier == Tier::System {
        check_room(bytes, tier, None)?;
    }
    context.allocate(bytes, tier, &AllocateOptions::default())
}

/// An aligned place for each of `sizes`.
pub(super) fn allocate(context: &Context, tier: Tier, sizes: impl Iterator<Item = u64> + Clone) -> Result<Vec<Place>> {
    let total: u64 = sizes.clone().sum();
    let within = |cause: crate::error::Error| cause.within(format_args!("allocating {total} bytes for the tensors"));
    // Each slab alone would be granted, and the process killed as they filled.
    if tier != Tier::Device {
        check_room(total, tier, None).map_err(within)?;
    }
    let count = sizes.clone().count();
    let (mut sizes, mut places, mut offsets) =
        (sizes.peekable(), try_vec(count, "tensors")?, try_vec(count, "tensors")?);
    while let Some(first) = sizes.next() {
        let mut end = first;
        offsets.push(0);
        while let Some(size) = sizes.next_if(|size| end + size <= SLAB_BYTES) {
            let offset = end.next_multiple_of(ALIGNMENT);
            offsets.push(offset);
            end = offset + size;
        }
        let buffer = context.allocate(end.max(1), tier, &AllocateOptions::default()).map_err(within)?;
        places.extend(offsets.drain(..).map(|offset| Place { buffer: buffer.clone(), offset }));
    }
    Ok(places)
}
