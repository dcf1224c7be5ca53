//! Layouts as data: axes, strides, their text and stored forms, and where bound buffers lie. Pure.

mod axis;
mod dtype;
mod placement;
mod stored;
mod text;

use std::sync::Arc;

pub use axis::{Axis, Geometry, Stride};
pub use dtype::Dtype;
pub(crate) use dtype::with_dtypes;
pub(crate) use placement::Placement;

use crate::error::{Result, error, require};
use crate::limits::{MAX_BUFFERS, MAX_BYTES, MAX_EXTENT};

/// A distance in a cache: bytes inside a buffer, and places in the list of buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Step {
    pub bytes: u64,
    pub buffers: u64,
}

impl Step {
    pub fn bytes(bytes: u64) -> Self {
        Self { bytes, buffers: 0 }
    }
}

impl std::ops::Add for Step {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, buffers: self.buffers + other.buffers }
    }
}

impl std::ops::Mul<u64> for Step {
    type Output = Self;

    fn mul(self, count: u64) -> Self {
        Self { bytes: self.bytes * count, buffers: self.buffers * count }
    }
}

/// How a coordinate on one axis becomes a distance: `c / period` high steps and `c % period` low steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct AxisMap {
    /// The inner extent of a split axis, or `None` where the low step serves every coordinate.
    pub period: Option<u64>,
    pub high: Step,
    pub low: Step,
}

impl AxisMap {
    pub fn at(&self, coordinate: u64) -> Step {
        match self.period {
            Some(period) => self.high * (coordinate / period) + self.low * (coordinate % period),
            None => self.low * coordinate,
        }
    }

    /// The same map with no period, where the two parts step as one.
    fn split(period: u64, high: Step, low: Step) -> Self {
        if high == low * period { Self { low, ..Self::default() } } else { Self { period: Some(period), high, low } }
    }
}

/// Where one (block, layer, kv) region of a layout starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// Which buffer holds it.
    pub buffer: u64,
    /// Bytes from the start of that buffer to its first element.
    pub offset: u64,
}

/// A dtype and a list of axes with extents and strides. It holds no memory, and is cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout(Arc<Described>);

#[derive(Debug, PartialEq, Eq)]
struct Described {
    dtype: Dtype,
    strides: Vec<Stride>,
    buffer_axes: usize,
    extents: [u64; 6],
    maps: [AxisMap; 6],
    buffers: u64,
    buffer_bytes: u64,
    overlap: Option<Axis>,
}

impl Layout {
    /// A layout from its axes, outermost first.
    ///
    /// The first `buffer_axes` of them choose among separate buffers, in row-major order, and their `bytes` must
    /// be 0. An axis that appears twice is split, its first part the more significant. One left out has extent 1.
    pub fn from_strides(strides: &[Stride], dtype: Dtype, buffer_axes: usize) -> Result<Self> {
        require!(buffer_axes <= strides.len(), "buffer_axes is {buffer_axes}, but there are {} axes", strides.len());
        // No axis string spells an empty list.
        let single = [Stride { axis: Axis::Dim, extent: 1, bytes: dtype.size() }];
        let strides = if strides.is_empty() { &single } else { strides };
        let mut seen = [0; 6];
        let mut extents = [1u64; 6];
        let mut maps = [AxisMap::default(); 6];
        let (mut buffers, mut buffer_bytes, mut payload) = (1u64, dtype.size(), dtype.size());
        for (index, &Stride { axis, extent, bytes }) in strides.iter().enumerate().rev() {
            let at = axis.index();
            seen[at] += 1;
            require!(seen[at] <= 2, "axis {axis} appears more than twice; an axis splits into two parts at most");
            let inner = extents[at];
            extents[at] = inner.saturating_mul(extent);
            require!(
                (1..=MAX_EXTENT).contains(&extents[at]),
                "axis {axis} has extent {}, but it must be 1 to {MAX_EXTENT}",
                extents[at]
            );
            let step = if index < buffer_axes {
                require!(axis.chooses_buffers(), "axis {axis} cannot choose a buffer; only block, layer and kv can");
                require!(bytes == 0, "axis {axis} chooses a buffer, so its stride must be 0, not {bytes}");
                let step = Step { bytes: 0, buffers };
                buffers = buffers.saturating_mul(extent);
                require!(buffers <= MAX_BUFFERS, "the layout has over {MAX_BUFFERS} buffers, at axis {axis}");
                step
            } else {
                buffer_bytes = buffer_bytes.saturating_add(bytes.saturating_mul(extent - 1));
                Step::bytes(bytes)
            };
            payload = payload.saturating_mul(extent);
            require!(
                buffer_bytes.max(payload) <= MAX_BYTES,
                "the layout's size overflows the limit of {MAX_BYTES} bytes at axis {axis} (extent {extent}, stride \
                 {bytes})"
            );
            if extent > 1 {
                maps[at] = match inner {
                    1 => AxisMap { low: step, ..AxisMap::default() },
                    _ => AxisMap::split(inner, step, maps[at].low),
                };
            }
        }
        let overlap = first_overlap(dtype, &strides[buffer_axes..]);
        let strides = strides.to_vec();
        Ok(Self(Arc::new(Described { dtype, strides, buffer_axes, extents, maps, buffers, buffer_bytes, overlap })))
    }

    /// One buffer with no padding, from extents listed outermost first.
    pub(crate) fn dense(dtype: Dtype, axes: &[(Axis, u64)]) -> Result<Self> {
        let mut strides: Vec<_> = axes.iter().map(|&(axis, extent)| Stride { axis, extent, bytes: 0 }).collect();
        let mut bytes = dtype.size();
        for stride in strides.iter_mut().rev() {
            stride.bytes = bytes;
            bytes = bytes.saturating_mul(stride.extent);
        }
        Self::from_strides(&strides, dtype, 0)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> Dtype {
        self.0.dtype
    }

    /// The axes as they were given, outermost first.
    pub fn strides(&self) -> &[Stride] {
        &self.0.strides
    }

    /// How many of the leading axes choose a buffer.
    pub fn buffer_axes(&self) -> usize {
        self.0.buffer_axes
    }

    /// The extent of every axis.
    pub fn geometry(&self) -> Geometry {
        let [blocks, layers, kv, tokens, heads, dim] = self.0.extents;
        Geometry { blocks, layers, kv, tokens, heads, dim }
    }

    /// How many buffers a cache of this layout has.
    pub fn buffer_count(&self) -> u64 {
        self.0.buffers
    }

    /// The least size of each buffer: from its first element to the end of its last.
    pub fn buffer_bytes(&self) -> u64 {
        self.0.buffer_bytes
    }

    /// The payload of one block, without padding.
    pub fn block_bytes(&self) -> u64 {
        self.0.extents[1..].iter().product::<u64>() * self.dtype().size()
    }

    /// Where a (block, layer, kv) region starts. Inside it, `token`, `head` and `dim` step as [`Self::strides`] says.
    pub fn locate(&self, block: u64, layer: u64, kv: u64) -> Result<Region> {
        let mut step = Step::default();
        for (axis, at) in [(Axis::Block, block), (Axis::Layer, layer), (Axis::Kv, kv)] {
            let extent = self.extent(axis);
            if at >= extent {
                return Err(error!(InvalidArgument, "{axis} is {at}, but the layout has {}", axis.counted(extent)));
            }
            step = step + self.map(axis).at(at);
        }
        Ok(Region { buffer: step.buffers, offset: step.bytes })
    }

    pub(crate) fn extent(&self, axis: Axis) -> u64 {
        self.0.extents[axis.index()]
    }

    pub(crate) fn map(&self, axis: Axis) -> &AxisMap {
        &self.0.maps[axis.index()]
    }

    /// The axes inside a buffer that have more than one coordinate, by rising stride.
    pub(crate) fn by_stride(&self) -> Vec<Stride> {
        by_stride(&self.strides()[self.buffer_axes()..])
    }

    /// An axis whose steps land among those of the axes inside it, so that two elements may share bytes.
    pub(crate) fn overlapping_axis(&self) -> Option<Axis> {
        self.0.overlap
    }
}

fn by_stride(strides: &[Stride]) -> Vec<Stride> {
    let mut sorted: Vec<_> = strides.iter().copied().filter(|stride| stride.extent > 1).collect();
    sorted.sort_by_key(|stride| stride.bytes);
    sorted
}

fn first_overlap(dtype: Dtype, strides: &[Stride]) -> Option<Axis> {
    let mut span = dtype.size();
    for stride in by_stride(strides) {
        if stride.bytes < span {
            return Some(stride.axis);
        }
        span += stride.bytes * (stride.extent - 1);
    }
    None
}
