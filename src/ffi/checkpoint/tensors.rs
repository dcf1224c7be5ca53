//! Loaded tensors.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use super::{dlpack, kvf_tensor_info, nth};
use crate::Order;
use crate::checkpoint::{Tensor, Tensors};
use crate::error::Result;
use crate::ffi::args::{self, check_flags, fill, free, given, store, store_new};
use crate::ffi::buffer::{device_number, kvf_buffer};
use crate::ffi::constants::kvf_status;
use crate::ffi::context::kvf_context;
use crate::ffi::error::{guard, kvf_error};

/// The results of an upload, numbered in the order that they were enqueued.
pub struct kvf_tensors(pub(super) Tensors);

/// Give a DLManagedTensor, for consumers older than DLPack 1.0.
pub const KVF_DLPACK_LEGACY: u32 = 1;

fn tensor(tensors: Option<&kvf_tensors>, index: usize) -> Result<&Tensor> {
    nth(given(tensors, "tensors")?.0.all().iter(), index, "tensors")
}

/// Returns how many `tensors` there are, or 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_tensors_count(tensors: Option<&kvf_tensors>) -> usize {
    tensors.map_or(0, |tensors| tensors.0.all().len())
}

/// Describes number `index` of `tensors` in `info`, whose `size` the caller sets. They count from 0, in the
/// order that they were enqueued. What `info` points to is valid until kvf_tensors_free.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT unless the index is below kvf_tensors_count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_tensors_describe(
    tensors: Option<&kvf_tensors>,
    index: usize,
    info: *mut kvf_tensor_info,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    let describe = || {
        let tensor = tensor(tensors, index)?;
        let buffer = tensor.buffer();
        Ok(kvf_tensor_info {
            pointer: buffer.as_ptr().wrapping_add(tensor.offset() as usize).cast(),
            strides: if tensor.strides().is_empty() { std::ptr::null() } else { tensor.strides().as_ptr() },
            tier: buffer.tier() as u32,
            device: device_number(buffer.device()),
            ..kvf_tensor_info::stored(tensor.name(), tensor.dtype(), tensor.shape(), tensor.bytes())
        })
    };
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe { fill(info, "info", describe) })
}

/// Stores in `index` the number of the one of `tensors` whose result name is `name`. That has `name_length`
/// bytes, or with 0 ends with a NUL.
///
/// Returns KVF_ERROR_NOT_FOUND if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_tensors_find(
    tensors: Option<&kvf_tensors>,
    name: *const c_char,
    name_length: usize,
    index: Option<&mut MaybeUninit<usize>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let name = given(super::name(name, name_length, "name")?, "name")?;
        store(index, "index", || given(tensors, "tensors")?.0.position(name))
    })
}

/// Gives the memory that holds number `index` of `tensors`, which other tensors may share.
///
/// - `buffer`: receives a new handle, for the caller to free with kvf_buffer_free. It keeps the memory alive
///   after kvf_tensors_free.
/// - `offset`: receives the bytes from the start of the buffer to the tensor's first element.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT unless the index is below kvf_tensors_count.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_tensors_buffer(
    tensors: Option<&kvf_tensors>,
    index: usize,
    buffer: Option<&mut MaybeUninit<*mut kvf_buffer>>,
    offset: Option<&mut MaybeUninit<u64>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        let (tensor, offset) = (tensor(tensors, index)?, given(offset, "offset")?);
        store_new(buffer, "buffer", || Ok(kvf_buffer(tensor.buffer().clone())))?;
        offset.write(tensor.offset());
        Ok(())
    })
}

/// Copies number `index` of `tensors`, with its strides, into new memory of the KVF_TIER_* `tier`, and blocks
/// until that is done.
///
/// - `context`: allocates and copies.
/// - `order`, `stream`: KVF_ORDER_NONE and NULL to start at once, or the stream whose queued work goes first.
/// - `copy`: receives a set of that one tensor, for the caller to free with kvf_tensors_free.
///
/// Returns KVF_ERROR_OUT_OF_MEMORY if it does not fit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_tensors_copy(
    context: Option<&kvf_context>,
    tensors: Option<&kvf_tensors>,
    index: usize,
    tier: u32,
    order: u32,
    stream: *mut c_void,
    copy: Option<&mut MaybeUninit<*mut kvf_tensors>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        let (context, tensor, tier) = (&given(context, "context")?.0, tensor(tensors, index)?, tier.try_into()?);
        // SAFETY: the header's rules cover the stream.
        let order = unsafe { args::order(order, stream) }?.stream().map_or(Order::Unordered, Order::After);
        store_new(copy, "copy", || Ok(kvf_tensors(Tensors::of(tensor.copy_to(context, tier, order)?))))
    })
}

/// Describes number `index` of `tensors` for DLPack, without a copy. Pinned memory is described as the
/// CPU's. F4 with an even last extent is described as pairs, as PyTorch takes it.
///
/// - `flags`: 0, or KVF_DLPACK_LEGACY for a DLManagedTensor.
/// - `managed`: receives a new DLManagedTensorVersioned, which keeps the memory alive until the caller or
///   its consumer calls the deleter, once and on any thread. That may block as kvf_buffer_free does.
///
/// Returns KVF_ERROR_UNSUPPORTED if DLPack cannot describe the tensor, as with strides that are not whole
/// elements.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_tensors_export_dlpack(
    tensors: Option<&kvf_tensors>,
    index: usize,
    flags: u32,
    managed: Option<&mut MaybeUninit<*mut c_void>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        check_flags(flags, KVF_DLPACK_LEGACY, "flags")?;
        store(managed, "managed", || dlpack::export(tensor(tensors, index)?, flags != 0))
    })
}

/// Frees `tensors`, or ignores NULL, and with them the memory that the upload allocated, except what a
/// buffer or a DLPack tensor still holds. For device or pinned memory, it blocks while the driver waits for
/// every stream, unless the memory goes back to a kvf_tensor_stream that is still reading.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_tensors_free(tensors: Option<Box<kvf_tensors>>) {
    free(tensors);
}
