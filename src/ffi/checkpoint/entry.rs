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

/// One tensor to load, or one slice of it.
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
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_upload_entry {
    const FIRST_SIZE: usize = 96;
}

fn cast(dtype: u32, flags: u32) -> Result<Cast> {
    check_flags(flags, KVF_ENTRY_FLOATS_ONLY, "flags")?;
    require!(dtype != 0 || flags == 0, "KVF_ENTRY_FLOATS_ONLY is set, but dtype is 0; name the type to convert to");
    Ok(optional(dtype)?.map_or(Cast::None, if flags == 0 { Cast::To } else { Cast::Floats }))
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
    match buffer {
        Some(buffer) => entry = entry.destination(&buffer.0, offset),
        None => require!(offset == 0, "entry.offset is {offset}, but entry.buffer is NULL"),
    }
    upload.enqueue(&if raw.strides.is_null() { entry } else { entry.strides(strides) })
}

/// Checks `entry` and adds it to `upload`, which keeps the entry's buffer alive. It reads no file and writes
/// no memory. A refused entry leaves the batch as it was.
///
/// Returns KVF_ERROR_NOT_FOUND if the checkpoint has no such tensor, and KVF_ERROR_INVALID_ARGUMENT if the
/// ranges, cast or destination do not fit it, the result name is taken, or kvf_upload_finish has been
/// called.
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
/// - `flags`: 0, or with a dtype KVF_ENTRY_FLOATS_ONLY.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if a tensor cannot be cast, a name is taken, or kvf_upload_finish has
/// been called.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_upload_enqueue_all(
    upload: Option<&kvf_upload>,
    dtype: u32,
    flags: u32,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || given(upload, "upload")?.0.enqueue_all(cast(dtype, flags)?))
}
