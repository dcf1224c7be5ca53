//! Layouts.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::args::{Growable, array, fill, free, given, store, store_new, text, write_text};
use super::constants::kvf_status;
use super::error::{guard, kvf_error};
use crate::error::{Result, error, require};
use crate::{Geometry, Layout, Stride};

/// A dtype and a list of axes with extents and strides. It holds no memory.
pub struct kvf_layout(pub(super) Layout);

/// The extent of every axis. An axis that a cache lacks has extent 1.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvf_geometry {
    /// Blocks in the cache.
    pub blocks: u64,
    /// Layers of the model that the cache holds.
    pub layers: u64,
    /// 2 for keys and values, 1 for one of them or for MLA.
    pub kv: u64,
    /// Tokens in a block.
    pub tokens: u64,
    /// KV heads that the cache holds.
    pub heads: u64,
    /// Elements in a head's row.
    pub dim: u64,
}

/// The most strides in a layout: each axis may appear twice.
pub const KVF_MAX_STRIDES: usize = 12;

/// One axis of a layout, or one part of a split axis.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct kvf_stride {
    /// A KVF_AXIS_*.
    pub axis: u64,
    /// How many coordinates it has.
    pub extent: u64,
    /// From one coordinate to the next; 0 for an axis that chooses a buffer.
    pub bytes: u64,
}

/// A layout, as kvf_layout_describe reports it.
#[repr(C)]
pub struct kvf_layout_info {
    pub size: usize,
    /// The extent of each axis. That of a split axis is the product of its parts.
    pub geometry: kvf_geometry,
    /// How many buffers a cache of this layout has.
    pub buffer_count: u64,
    /// The least size of each buffer.
    pub buffer_bytes: u64,
    /// The payload of one block, without padding.
    pub block_bytes: u64,
    /// The axes, outermost first.
    pub strides: [kvf_stride; KVF_MAX_STRIDES],
    /// How many of `strides` are in use.
    pub stride_count: usize,
    /// How many of the first `strides` choose a buffer.
    pub buffer_axes: u32,
    /// A KVF_DTYPE_*.
    pub dtype: u32,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_layout_info {
    const FIRST_SIZE: usize = 384;
}

/// Makes a layout from text, and stores it in `layout` for the caller to free with kvf_layout_free.
///
/// - `axes`: an axis string, such as "layer / kv block token head dim", or a preset: "nhd", "hnd",
///   "operational", "fully_contiguous", "universal" or "layer_separate". Axes run from outermost to
///   innermost, and those before a "/" choose a buffer. "axis:N" gives the extent of one part of a split
///   axis, and "axis@N" a stride in bytes where there is padding.
/// - `dtype`: a KVF_DTYPE_* that a cache can have.
/// - `geometry`: the extent of each axis.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if the text is malformed or does not fit the geometry.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_layout_parse(
    axes: *const c_char,
    dtype: u32,
    geometry: Option<&kvf_geometry>,
    layout: Option<&mut MaybeUninit<*mut kvf_layout>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let axes = given(text(axes, "axes")?, "axes")?;
        let &kvf_geometry { blocks, layers, kv, tokens, heads, dim } = given(geometry, "geometry")?;
        let geometry = Geometry { blocks, layers, kv, tokens, heads, dim };
        store_new(layout, "layout", || Layout::parse(axes, dtype.try_into()?, geometry).map(kvf_layout))
    })
}

/// Makes a layout from strides, and stores it in `layout` for the caller to free with kvf_layout_free.
///
/// - `strides`, `count`: the axes, outermost first, KVF_MAX_STRIDES at most. An axis that appears twice is
///   split, its first part the more significant. One that is left out has extent 1.
/// - `buffer_axes`: how many of the first axes choose among separate buffers, in row-major order.
/// - `dtype`: a KVF_DTYPE_* that a cache can have.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_layout_create(
    strides: *const kvf_stride,
    count: usize,
    buffer_axes: u32,
    dtype: u32,
    layout: Option<&mut MaybeUninit<*mut kvf_layout>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        require!(
            count <= KVF_MAX_STRIDES,
            "there are {count} strides, but each of the 6 axes may appear twice at most"
        );
        let convert = |&kvf_stride { axis, extent, bytes }| {
            let axis = u32::try_from(axis).map_err(|_| error!(InvalidArgument, "axis is {axis}, which names no axis"));
            Ok(Stride { axis: axis?.try_into()?, extent, bytes })
        };
        let strides = array(strides, count, "strides")?.iter().map(convert).collect::<Result<Vec<_>>>()?;
        store_new(layout, "layout", || {
            Layout::from_strides(&strides, dtype.try_into()?, buffer_axes as usize).map(kvf_layout)
        })
    })
}

/// Describes `layout` in `info`, whose `size` the caller sets.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_layout_describe(
    layout: Option<&kvf_layout>,
    info: *mut kvf_layout_info,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let layout = &given(layout, "layout")?.0;
        let Geometry { blocks, layers, kv, tokens, heads, dim } = layout.geometry();
        let mut strides = [kvf_stride::default(); KVF_MAX_STRIDES];
        for (out, &Stride { axis, extent, bytes }) in strides.iter_mut().zip(layout.strides()) {
            *out = kvf_stride { axis: axis as u64, extent, bytes };
        }
        fill(info, "info", || {
            Ok(kvf_layout_info {
                size: 0,
                geometry: kvf_geometry { blocks, layers, kv, tokens, heads, dim },
                buffer_count: layout.buffer_count(),
                buffer_bytes: layout.buffer_bytes(),
                block_bytes: layout.block_bytes(),
                strides,
                stride_count: layout.strides().len(),
                buffer_axes: layout.buffer_axes() as u32,
                dtype: layout.dtype() as u32,
            })
        })
    })
}

/// Finds where the region at `block`, `layer` and `kv` starts in `layout`. Stores the number of its buffer
/// in `buffer`, and its offset there, in bytes, in `offset`. Inside the region, token, head and dim step as
/// kvf_layout_info.strides says.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if a coordinate is out of range.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_layout_locate(
    layout: Option<&kvf_layout>,
    block: u64,
    layer: u64,
    kv: u64,
    buffer: Option<&mut MaybeUninit<u64>>,
    offset: Option<&mut MaybeUninit<u64>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        let (buffer, region) = (given(buffer, "buffer")?, given(layout, "layout")?.0.locate(block, layer, kv)?);
        store(offset, "offset", || Ok(region.offset))?;
        buffer.write(region.buffer);
        Ok(())
    })
}

/// Writes the axis string of `layout`, with its extents, into the `capacity` bytes at `text`. As with
/// snprintf, it is cut to fit and ends with a NUL, and nothing is written if `text` is NULL or `capacity` is
/// 0.
///
/// Returns the length of the whole string without its NUL, which is 0 for a NULL layout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_layout_format(layout: Option<&kvf_layout>, text: *mut c_char, capacity: usize) -> usize {
    // SAFETY: the header's rules cover the pointer.
    unsafe { write_text(&layout.map(|layout| layout.0.to_string()).unwrap_or_default(), text, capacity) }
}

/// Frees `layout`, or ignores NULL. The caches that were made with it stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_layout_free(layout: Option<Box<kvf_layout>>) {
    free(layout);
}
