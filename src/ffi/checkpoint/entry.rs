//! The entries of an upload.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::upload::kvf_upload;
use super::{KVF_MAX_RANK, name};
use crate::checkpoint::{Cast, Entry, Upload};
use crate::error::{Result, require};
use crate::ffi::args::{Growable, array, check_flags, given, optional, read};
use crate::ffi::buffer::kvf_buffer;
use crate::ffi::constants::kvf_status;
use crate::ffi::copy::kvf_range;
use crate::ffi::error::{guard, kvf_error};

/// Convert F16, BF16 and F32 to `dtype`, and load every other tensor as stored instead of refusing it.
pub const KVF_ENTRY_FLOATS_ONLY: u32 = 1;
/// As KVF_ENTRY_FLOATS_ONLY, but load a tensor that is named as a scale, such as `weight_scale_inv` or
/// `input_scale`, as stored.
pub const KVF_ENTRY_KEEP_SCALES: u32 = 2;

/// One tensor to load, or one slice of it. The view applies first, then the ranges and steps, then the shard.
#[repr(C)]
pub struct kvf_upload_entry {
    pub size: usize,
    /// The stored tensor.
    pub name: *const c_char,
    /// The bytes in `name`, or 0 if it ends with a NUL.
    pub name_length: usize,
    /// What the result is called, or NULL for the same.
    pub result_name: *const c_char,
    /// The bytes in `result_name`, or 0 if it ends with a NUL.
    pub result_name_length: usize,
    /// Ranges of the leading dimensions. The other dimensions are whole.
    pub ranges: *const kvf_range,
    /// How many ranges there are: 0 for the whole tensor.
    pub range_count: usize,
    /// The KVF_DTYPE_* to cast to, or 0 to load as stored.
    pub dtype: u32,
    /// KVF_ENTRY_* flags.
    pub flags: u32,
    /// The destination, or NULL to have the library allocate it.
    pub buffer: *const kvf_buffer,
    /// Bytes from the start of `buffer` to the first element.
    pub offset: u64,
    /// The stride in bytes in `buffer` for every dimension, or NULL for dense and row-major.
    pub strides: *const u64,
    /// How many strides there are.
    pub stride_count: usize,
    /// The shape to see the stored elements in, which must have as many, or NULL for the stored shape.
    pub view: *const u64,
    /// How many dimensions `view` has.
    pub view_count: usize,
    /// For the leading dimensions: take every so many indices, from the start of the range. 1 takes them all.
    pub steps: *const u64,
    /// How many steps there are.
    pub step_count: usize,
    /// The dimension that is cut into `shard_ranks` equal parts.
    pub shard_axis: usize,
    /// The part to take, from 0.
    pub shard_rank: u64,
    /// How many parts there are, or 0 for no shard. The dimension must divide by it.
    pub shard_ranks: u64,
    /// A tensor of the checkpoint to multiply by as `dtype` widens FP8, or NULL. It is F32, BF16, F16 or
    /// F8_E8M0, and has one value, one a row, or one a block of the stored tensor, whatever part is taken.
    pub scale_name: *const c_char,
    /// The bytes in `scale_name`, or 0 if it ends with a NUL.
    pub scale_name_length: usize,
    /// The extents, in the stored tensor's last dimensions, of the block that shares one value of the scale,
    /// or NULL if the two shapes imply them.
    pub scale_block: *const u64,
    /// How many extents `scale_block` has.
    pub scale_block_count: usize,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_upload_entry {
    const FIRST_SIZE: usize = 96;
}

fn cast(dtype: u32, flags: u32) -> Result<Cast> {
    check_flags(flags, KVF_ENTRY_FLOATS_ONLY | KVF_ENTRY_KEEP_SCALES, "flags")?;
    let Some(dtype) = optional(dtype)? else {
        let flag = if flags == KVF_ENTRY_KEEP_SCALES { "KVF_ENTRY_KEEP_SCALES" } else { "KVF_ENTRY_FLOATS_ONLY" };
        require!(flags == 0, "{flag} is set, but dtype is 0; name the type to convert to");
        return Ok(Cast::None);
    };
    Ok(match flags {
        0 => Cast::To(dtype),
        KVF_ENTRY_FLOATS_ONLY => Cast::Floats(dtype),
        _ => Cast::FloatsExceptScales(dtype),
    })
}

/// A value for each of some dimensions, or `None` for NULL.
///
/// # Safety
/// `values` must be NULL or point to `count` of them.
unsafe fn by_dimension<'a>(values: *const u64, count: usize, what: &str) -> Result<Option<&'a [u64]>> {
    require!(count <= KVF_MAX_RANK, "{what} has {count} values, but a tensor has {KVF_MAX_RANK} dimensions at most");
    // SAFETY: the caller vouches for the pointer.
    let found = unsafe { array(values, count, what) }?;
    Ok((!values.is_null()).then_some(found))
}

/// Adds the view, the steps, the shard and the scale.
///
/// # Safety
/// Each pointer in `raw` must be NULL or valid.
unsafe fn refine<'a>(mut entry: Entry<'a>, raw: &'a kvf_upload_entry) -> Result<Entry<'a>> {
    // SAFETY: the caller vouches for the pointers.
    let (view, steps, scale, block) = unsafe {
        (
            by_dimension(raw.view, raw.view_count, "entry.view")?,
            by_dimension(raw.steps, raw.step_count, "entry.steps")?,
            name(raw.scale_name, raw.scale_name_length, "entry.scale_name")?,
            by_dimension(raw.scale_block, raw.scale_block_count, "entry.scale_block")?,
        )
    };
    if let Some(view) = view {
        entry = entry.view(view);
    }
    if (raw.shard_axis, raw.shard_rank, raw.shard_ranks) != (0, 0, 0) {
        entry = entry.shard(raw.shard_axis, raw.shard_rank, raw.shard_ranks);
    }
    if let Some(scale) = scale {
        entry = entry.scale(scale);
    }
    if let Some(block) = block {
        entry = entry.scale_block(block);
    }
    Ok(entry.steps(steps.unwrap_or_default()))
}

/// # Safety
/// Each pointer in `raw` must be NULL or valid.
unsafe fn enqueue(upload: &Upload, raw: &kvf_upload_entry) -> Result<()> {
    let &kvf_upload_entry { range_count, stride_count, offset, .. } = raw;
    let count = range_count.max(stride_count);
    require!(count <= KVF_MAX_RANK, "there are {count} ranges or strides, but a tensor has {KVF_MAX_RANK} at most");
    // SAFETY: the caller vouches for the pointers.
    let (stored, result, ranges, strides, buffer) = unsafe {
        (
            given(name(raw.name, raw.name_length, "entry.name")?, "entry.name")?,
            name(raw.result_name, raw.result_name_length, "entry.result_name")?,
            array(raw.ranges, range_count, "entry.ranges")?,
            array(raw.strides, stride_count, "entry.strides")?,
            raw.buffer.as_ref(),
        )
    };
    let ranges = Vec::from_iter(ranges.iter().map(|range| range.start..range.start.saturating_add(range.count)));
    let mut entry =
        Entry::new(stored).named(result.unwrap_or(stored)).ranges(&ranges).cast(cast(raw.dtype, raw.flags)?);
    // SAFETY: the caller vouches for the pointers.
    entry = unsafe { refine(entry, raw) }?;
    match buffer {
        Some(buffer) => entry = entry.destination(&buffer.0, offset),
        None => require!(offset == 0, "entry.offset is {offset}, but entry.buffer is NULL"),
    }
    upload.enqueue(&if raw.strides.is_null() { entry } else { entry.strides(strides) })
}

/// Checks `entry` and adds it to `upload`, which keeps the entry's buffer alive. It reads no file and writes
/// no memory. A refused entry leaves the batch as it was.
///
/// Returns KVF_ERROR_NOT_FOUND if the checkpoint has no such tensor or scale, and KVF_ERROR_INVALID_ARGUMENT
/// if the view, ranges, steps, shard, cast, scale or destination do not fit it, the result name is taken, or
/// the batch was loaded before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_upload_enqueue(
    upload: Option<&kvf_upload>,
    entry: *const kvf_upload_entry,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        require!(!entry.is_null(), "entry is NULL");
        enqueue(&given(upload, "upload")?.0, &read(entry, "entry")?)
    })
}

/// Adds every tensor of the checkpoint to `upload`, whole and under its own name, or none if one is refused.
/// The library will allocate their memory. It reads no file.
///
/// - `dtype`: the KVF_DTYPE_* to cast to, or 0 to load as stored.
/// - `flags`: 0, or with a dtype KVF_ENTRY_FLOATS_ONLY or KVF_ENTRY_KEEP_SCALES.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if a tensor cannot be cast, a name is taken, or the batch was loaded
/// before.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_upload_enqueue_all(
    upload: Option<&kvf_upload>,
    dtype: u32,
    flags: u32,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || given(upload, "upload")?.0.enqueue_all(cast(dtype, flags)?))
}
