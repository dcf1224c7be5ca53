//! Loaded tensors.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use super::{dlpack, kvf_tensor_info, nth};
use crate::checkpoint::{Tensor, Tensors};
use crate::error::Result;
use crate::ffi::args::{check_flags, fill, free, given, store, store_new};
use crate::ffi::buffer::{device_number, kvf_buffer};
use crate::ffi::constants::kvf_status;
use crate::ffi::error::{guard, kvf_error};

/// The results of an upload, numbered in the order that they were enqueued.
pub struct kvf_tensors(pub(super) Tensors);

/// Give a DLManagedTensor, for consumers older than DLPack 1.0.
pub const KVF_DLPACK_LEGACY: u32 = 1;

fn tensor(tensors: Option<&kvf_tensors>, index: usize) -> Result<&Tensor> {
    nth(given(tensors, "tensors")?.0.all().iter(), index, "tensors")
}

/// How many tensors there are, or 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_tensors_count(tensors: Option<&kvf_tensors>) -> usize {
    tensors.map_or(0, |tensors| tensors.0.all().len())
}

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

/// As kvf_checkpoint_find, by result name.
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

/// Gives a new handle to the buffer that holds a tensor, and the tensor's offset in it. The handle keeps
/// the memory alive after the set is freed.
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

/// Gives a new DLManagedTensorVersioned, which keeps the memory alive until its deleter is called.
/// `flags` are KVF_DLPACK_*. Pinned memory is described as the CPU's. F4 with an even last extent is
/// described as pairs, as PyTorch takes it.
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

/// Frees the memory that the upload allocated, except what a buffer or a DLPack tensor still holds.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_tensors_free(tensors: Option<Box<kvf_tensors>>) {
    free(tensors);
}
