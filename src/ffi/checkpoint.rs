//! Checkpoints.

pub(super) mod dlpack;
mod entry;
mod stream;
mod tensors;
pub(super) mod upload;

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use super::args::{self, Growable, array, fill, free, given, read, store, store_new, text};
use super::constants::{KVF_NO_DEVICE, kvf_status};
use super::error::{guard, kvf_error};
use crate::checkpoint::{self, Checkpoint, OpenOptions, TensorDtype};
use crate::error::{Result, error, require};

/// A validated index of safetensors files. It holds no payload and no open file.
pub struct kvf_checkpoint(Checkpoint);

/// The largest header of a safetensors file, and the largest index.
pub const KVF_MAX_HEADER_BYTES: u64 = 268_435_456;
/// The deepest nesting in a header or an index.
pub const KVF_MAX_NESTING: usize = 32;
/// The most tensors in a checkpoint, and the most entries in an upload.
pub const KVF_MAX_TENSORS: usize = 2_097_152;
/// The most dimensions of a tensor.
pub const KVF_MAX_RANK: usize = 64;
/// The most files in a checkpoint.
pub const KVF_MAX_SHARDS: usize = 65_536;

// cbindgen needs literals.
const _: () = assert!(
    KVF_MAX_HEADER_BYTES == checkpoint::MAX_HEADER_BYTES
        && KVF_MAX_NESTING == checkpoint::MAX_NESTING
        && KVF_MAX_TENSORS == checkpoint::MAX_TENSORS
        && KVF_MAX_RANK == checkpoint::MAX_RANK
        && KVF_MAX_SHARDS == checkpoint::MAX_SHARDS
);

/// A string that the library lends. It ends with a NUL, which `length` leaves out, and may hold others.
#[repr(C)]
pub struct kvf_text {
    /// Its first byte. The handle that gave it owns it.
    pub data: *const c_char,
    /// Its size in bytes.
    pub length: usize,
}

impl kvf_text {
    /// Every string of a checkpoint is followed by a NUL.
    fn lent(text: &str) -> Self {
        Self { data: text.as_ptr().cast(), length: text.len() }
    }
}

/// A stored or a loaded tensor. Its pointers live as long as the handle that gave it.
#[repr(C)]
pub struct kvf_tensor_info {
    pub size: usize,
    /// A stored tensor's name in the checkpoint, or a loaded one's result name.
    pub name: kvf_text,
    /// The dtype as safetensors spells it, such as "BF16".
    pub dtype_name: *const c_char,
    /// A KVF_DTYPE_*.
    pub dtype: u32,
    /// How many dimensions it has: 0 for a scalar.
    pub rank: u32,
    /// `rank` extents, outermost first.
    pub shape: *const u64,
    /// The size of its elements together.
    pub bytes: u64,
    /// A loaded tensor's first element: a host or a device address. NULL for a stored one.
    pub pointer: *mut c_void,
    /// A loaded tensor's `rank` strides in bytes. NULL for a stored one, for a scalar, and for F4 and F6,
    /// which are dense.
    pub strides: *const u64,
    /// A loaded tensor's KVF_TIER_*, and KVF_TIER_FILE for a stored one.
    pub tier: u32,
    /// The GPU that holds it, or KVF_NO_DEVICE.
    pub device: i32,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_tensor_info {
    const FIRST_SIZE: usize = 80;
}

impl kvf_tensor_info {
    fn stored(name: &str, dtype: TensorDtype, shape: &[u64], bytes: u64) -> Self {
        Self {
            size: 0,
            name: kvf_text::lent(name),
            dtype_name: dtype.c_name().as_ptr(),
            dtype: dtype as u32,
            rank: shape.len() as u32,
            shape: shape.as_ptr(),
            bytes,
            pointer: std::ptr::null_mut(),
            strides: std::ptr::null(),
            tier: crate::Tier::File as u32,
            device: KVF_NO_DEVICE,
        }
    }
}

fn nth<T>(mut items: impl ExactSizeIterator<Item = T>, index: usize, what: &str) -> Result<T> {
    let count = items.len();
    items.nth(index).ok_or_else(|| error!(InvalidArgument, "index is {index}, but there are {count} {what}"))
}

/// A name of `length` bytes, or with 0 one that ends with a NUL.
///
/// # Safety
/// Unless it is NULL, `name` must be so.
unsafe fn name<'a>(name: *const c_char, length: usize, argument: &str) -> Result<Option<&'a str>> {
    if length == 0 {
        // SAFETY: the caller vouches for the string.
        return unsafe { text(name, argument) };
    }
    // SAFETY: likewise.
    let bytes = unsafe { array(name.cast::<u8>(), length, argument) }?;
    str::from_utf8(bytes).map(Some).map_err(|cause| error!(InvalidArgument, "{argument} is not UTF-8: {cause}"))
}

/// Reads the headers of a checkpoint, blocking while it does, and stores the result in `checkpoint` for the
/// caller to free with kvf_checkpoint_free. No file stays open.
///
/// - `path`: a .safetensors file, a .json index that names shards, or a model's folder.
///
/// Returns KVF_ERROR_NOT_FOUND if the path or a shard is missing, KVF_ERROR_CORRUPT if a file is truncated,
/// malformed or not safetensors, and KVF_ERROR_INVALID_ARGUMENT if a folder holds several models. After a
/// success, see kvf_checkpoint_warning.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_checkpoint_open(
    path: *const c_char,
    checkpoint: Option<&mut MaybeUninit<*mut kvf_checkpoint>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let path = args::path(path, "path")?;
        store_new(checkpoint, "checkpoint", || Checkpoint::open(path).map(kvf_checkpoint))
    })
}

/// Options of kvf_checkpoint_open_with.
#[repr(C)]
pub struct kvf_checkpoint_options {
    pub size: usize,
    /// Which of a folder's variants to read, such as "fp16" for model.fp16.safetensors, or NULL for none.
    pub variant: *const c_char,
}

// SAFETY: it starts with its size, and holds only a nullable pointer.
unsafe impl Growable for kvf_checkpoint_options {
    const FIRST_SIZE: usize = 16;
}

/// Does what kvf_checkpoint_open does, for a list of files or for a variant, and stores the result in
/// `checkpoint` for the caller to free with kvf_checkpoint_free.
///
/// - `paths`, `path_count`: one path of any kind that kvf_checkpoint_open takes, or up to KVF_MAX_SHARDS
///   safetensors files. Their order becomes that of the tensors, and no name may be in two of them.
/// - `options`: NULL for the defaults.
///
/// Fails as kvf_checkpoint_open does. It also returns KVF_ERROR_NOT_FOUND if the folder lacks the variant, and
/// KVF_ERROR_INVALID_ARGUMENT for no paths, or for a variant of anything but a folder.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_checkpoint_open_with(
    paths: *const *const c_char,
    path_count: usize,
    options: *const kvf_checkpoint_options,
    checkpoint: Option<&mut MaybeUninit<*mut kvf_checkpoint>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        require!(path_count <= KVF_MAX_SHARDS, "the list has {path_count} files, above the limit of {KVF_MAX_SHARDS}");
        let paths = array(paths, path_count, "paths")?.iter().enumerate();
        let paths = paths.map(|(at, &path)| args::path(path, &format!("paths[{at}]"))).collect::<Result<Vec<_>>>()?;
        let variant = text(read(options, "options")?.variant, "options.variant")?.map(String::from);
        let options = OpenOptions { variant };
        store_new(checkpoint, "checkpoint", || Checkpoint::open_paths(&paths, &options).map(kvf_checkpoint))
    })
}

/// Returns a line on what the open of `checkpoint` passed over or found amiss, such as a stale index. `index`
/// counts from 0, and the result is NULL past the last line, or for a NULL checkpoint. The checkpoint owns the
/// string. The library prints and logs none of them.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_checkpoint_warning(checkpoint: Option<&kvf_checkpoint>, index: usize) -> *const c_char {
    let line = checkpoint.and_then(|checkpoint| checkpoint.0.warnings().nth(index));
    line.map_or(std::ptr::null(), |line| kvf_text::lent(line).data)
}

/// Returns how many tensors `checkpoint` has, or 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_checkpoint_count(checkpoint: Option<&kvf_checkpoint>) -> usize {
    checkpoint.map_or(0, |checkpoint| checkpoint.0.tensors().len())
}

/// Describes tensor number `index` of `checkpoint` in `info`, whose `size` the caller sets. Tensors count
/// from 0, in the order of the files and of the bytes in them. The checkpoint owns what `info` points to.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT unless the index is below kvf_checkpoint_count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_checkpoint_describe(
    checkpoint: Option<&kvf_checkpoint>,
    index: usize,
    info: *mut kvf_tensor_info,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let tensor = nth(given(checkpoint, "checkpoint")?.0.tensors().iter(), index, "tensors")?;
        fill(info, "info", || {
            Ok(kvf_tensor_info::stored(tensor.name(), tensor.dtype(), tensor.shape(), tensor.bytes()))
        })
    })
}

/// Stores in `index` the number of the tensor of `checkpoint` that is called `name`. That has `name_length`
/// bytes, or with 0 ends with a NUL.
///
/// Returns KVF_ERROR_NOT_FOUND if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_checkpoint_find(
    checkpoint: Option<&kvf_checkpoint>,
    name: *const c_char,
    name_length: usize,
    index: Option<&mut MaybeUninit<usize>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let name = given(self::name(name, name_length, "name")?, "name")?;
        store(index, "index", || given(checkpoint, "checkpoint")?.0.position(name))
    })
}

/// Returns how many pairs of metadata `checkpoint` has, or 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_checkpoint_metadata_count(checkpoint: Option<&kvf_checkpoint>) -> usize {
    checkpoint.map_or(0, |checkpoint| checkpoint.0.metadata().len())
}

/// Stores in `key` and `value` pair number `index` of the "__metadata__" of `checkpoint`, which owns the
/// strings. Pairs count from 0, in order of key. Where shards disagree, the first one's value stands.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT unless the index is below kvf_checkpoint_metadata_count.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_checkpoint_metadata(
    checkpoint: Option<&kvf_checkpoint>,
    index: usize,
    key: Option<&mut MaybeUninit<kvf_text>>,
    value: Option<&mut MaybeUninit<kvf_text>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        let (key, value) = (given(key, "key")?, given(value, "value")?);
        let checkpoint = &given(checkpoint, "checkpoint")?.0;
        let pair = checkpoint.metadata_at(nth(0..checkpoint.metadata().len(), index, "metadata entries")?);
        key.write(kvf_text::lent(pair.0));
        value.write(kvf_text::lent(pair.1));
        Ok(())
    })
}

/// Frees `checkpoint`, or ignores NULL. The names, shapes and metadata that it lent must not be used
/// afterwards. Its uploads and their tensors stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_checkpoint_free(checkpoint: Option<Box<kvf_checkpoint>>) {
    free(checkpoint);
}
