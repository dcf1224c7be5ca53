//! A loaded tensor in the structs of DLPack 1.1.

use std::ffi::c_void;

use crate::Buffer;
use crate::checkpoint::{Tensor, TensorDtype};
use crate::error::{Result, error};
use crate::ffi::args::free;

const VERSION: [u32; 2] = [1, 1];
const CPU: i32 = 1;
const CUDA: i32 = 2;

/// `DLTensor`, with its nested structs spelled out.
#[repr(C)]
struct Described {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Legacy {
    tensor: Described,
    manager: Box<Manager>,
    deleter: extern "C" fn(Option<Box<Self>>),
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: Box<Manager>,
    deleter: extern "C" fn(Option<Box<Self>>),
    flags: u64,
    tensor: Described,
}

/// What a described tensor points into.
struct Manager {
    _buffer: Buffer,
    _arrays: [Vec<i64>; 2],
}

extern "C" fn delete<T>(managed: Option<Box<T>>) {
    free(managed);
}

/// # Safety
/// `managed` must come from [`export`] with the same `legacy`, and not be used again.
pub(in crate::ffi) unsafe fn delete_exported(managed: *mut c_void, legacy: bool) {
    // SAFETY: the caller vouches that it is the box of this type.
    unsafe {
        if legacy {
            delete(Some(Box::from_raw(managed.cast::<Legacy>())));
        } else {
            delete(Some(Box::from_raw(managed.cast::<Versioned>())));
        }
    }
}

/// `DLDataTypeCode`.
fn code(dtype: TensorDtype) -> u8 {
    use TensorDtype::*;
    match dtype {
        I8 | I16 | I32 | I64 => 0,
        U8 | U16 | U32 | U64 => 1,
        F16 | F32 | F64 => 2,
        BF16 => 4,
        C64 => 5,
        Bool => 6,
        F8E4M3 => 10,
        F8E4M3Fnuz => 11,
        F8E5M2 => 12,
        F8E5M2Fnuz => 13,
        F8E8M0 => 14,
        F6E2M3 => 15,
        F6E3M2 => 16,
        F4 => 17,
    }
}

pub(super) fn export(tensor: &Tensor, legacy: bool) -> Result<*mut c_void> {
    let (dtype, buffer) = (tensor.dtype(), tensor.buffer());
    let refused = |why: &str| error!(Unsupported, "DLPack cannot describe tensor {:?}: {why}", tensor.name());
    let signed = |values: &[u64], unit: u64| {
        let each = |value: &u64| i64::try_from(value / unit).ok().filter(|_| value.is_multiple_of(unit));
        values.iter().map(each).collect::<Option<Vec<_>>>()
    };
    let mut shape = signed(tensor.shape(), 1).ok_or_else(|| refused("an extent passes 63 bits"))?;
    let mut lanes = 1;
    if let Some(last) = shape.last_mut().filter(|last| dtype == TensorDtype::F4 && **last % 2 == 0) {
        (*last, lanes) = (*last / 2, 2);
    }
    let mut strides = match dtype.bits() / 8 {
        0 => (1..=shape.len()).map(|inner| shape[inner..].iter().fold(1, |n: i64, &e| n.saturating_mul(e))).collect(),
        size => signed(tensor.strides(), size).ok_or_else(|| refused("its strides are not whole elements"))?,
    };
    // Most consumers ignore `byte_offset`.
    let first = buffer.as_ptr().wrapping_add(tensor.offset() as usize).cast();
    let described = Described {
        // DLPack asks for NULL where there are no elements.
        data: if tensor.bytes() == 0 { std::ptr::null_mut() } else { first },
        device_type: if buffer.device().is_some() { CUDA } else { CPU },
        device_id: buffer.device().unwrap_or(0) as i32,
        rank: shape.len() as i32,
        code: code(dtype),
        bits: dtype.bits() as u8,
        lanes,
        shape: shape.as_mut_ptr(),
        strides: strides.as_mut_ptr(),
        byte_offset: 0,
    };
    let manager = Box::new(Manager { _buffer: buffer.clone(), _arrays: [shape, strides] });
    Ok(if legacy {
        Box::into_raw(Box::new(Legacy { tensor: described, manager, deleter: delete })).cast()
    } else {
        Box::into_raw(Box::new(Versioned { version: VERSION, manager, deleter: delete, flags: 0, tensor: described }))
            .cast()
    })
}
