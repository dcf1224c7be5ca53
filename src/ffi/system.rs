//! What the library and the machine offer.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::args::{Growable, fill, write_text};
use super::constants::kvf_status;
use super::error::{guard, kvf_error};
use crate::error::error;
use crate::{DeviceInfo, DriverInfo, Dtype};

/// The CUDA driver, as kvf_driver_describe reports it.
#[repr(C)]
pub struct kvf_driver_info {
    pub size: usize,
    /// The newest CUDA that the driver supports, as 1000 * major + 10 * minor.
    pub version: u32,
    /// How many GPUs it shows.
    pub devices: u32,
    /// 1 if it has cuMemcpyBatchAsync, and otherwise 0.
    pub batch_copy: u32,
    pub reserved: u32,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_driver_info {
    const FIRST_SIZE: usize = 24;
}

/// One GPU, as kvf_device_describe reports it.
#[repr(C)]
pub struct kvf_device_info {
    pub size: usize,
    /// Its product name, which ends with a NUL.
    pub name: [c_char; 256],
    /// All of its memory, free or not.
    pub memory_bytes: u64,
    /// How many streaming multiprocessors it has.
    pub multiprocessors: u32,
    /// 10 * major + minor.
    pub compute_capability: u32,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_device_info {
    const FIRST_SIZE: usize = 280;
}

/// Returns the version of the library that is running, such as "1.2.3", as a string that is never freed.
/// KVF_VERSION_NUMBER gives the header's.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_library_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Returns the bytes in one element of `dtype`, a KVF_DTYPE_* that a cache can have, or 0 for any other
/// value.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_dtype_size(dtype: u32) -> u64 {
    Dtype::try_from(dtype).map_or(0, Dtype::size)
}

/// Describes the CUDA driver in `info`, whose `size` the caller sets. The process's first use of the driver
/// blocks while that is loaded and started.
///
/// Returns KVF_ERROR_NO_GPU, with a message that says what is missing, if there is no usable driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_driver_describe(
    info: *mut kvf_driver_info,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        fill(info, "info", || {
            let DriverInfo { version, devices, batch_copy } = DriverInfo::query()?;
            Ok(kvf_driver_info { size: 0, version, devices, batch_copy: batch_copy.into(), reserved: 0 })
        })
    })
}

/// Describes GPU number `device`, counted from 0, in `info`, whose `size` the caller sets. It makes no
/// context on the GPU. The process's first use of the driver blocks while that is loaded and started.
///
/// Returns KVF_ERROR_NO_GPU if there is no usable driver, or no such GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_device_describe(
    device: i32,
    info: *mut kvf_device_info,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        fill(info, "info", || {
            let ordinal = u32::try_from(device)
                .map_err(|_| error!(InvalidArgument, "device is {device}, but GPUs count from 0"))?;
            let DeviceInfo { name: text, memory_bytes, multiprocessors, compute_capability } =
                DeviceInfo::query(ordinal)?;
            let mut name = [0; 256];
            write_text(&text, name.as_mut_ptr(), name.len());
            Ok(kvf_device_info { size: 0, name, memory_bytes, multiprocessors, compute_capability })
        })
    })
}
