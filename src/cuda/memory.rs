//! Device allocations, host registrations, pointer queries and the driver's own copies.

use std::ffi::{c_uint, c_void};
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::{
    CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_READ_ONLY, CUDA_MEMCPY2D,
    CUmemorytype, CUpointer_attribute as Attribute,
};

use super::driver::call;
use super::{Device, Entered, Stream};
use crate::error::Result;

/// GPU memory that is freed on drop.
pub(crate) struct DeviceMemory {
    device: Arc<Device>,
    address: u64,
}

impl DeviceMemory {
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and whatever used it held it until its work was done.
        self.device.clean_up(|driver| _ = unsafe { (driver.mem_free)(self.address) });
    }
}

/// Host memory that is pinned for every GPU until this is dropped.
pub(crate) struct Registration {
    device: Arc<Device>,
    address: u64,
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: this address starts a registration of ours.
        self.device.clean_up(|driver| _ = unsafe { (driver.mem_host_unregister)(self.address as *mut c_void) });
    }
}

/// What the driver knows about an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pointee {
    /// The GPU that holds it, or `None` for pinned host memory.
    pub device: Option<u32>,
    /// The same byte as kernels address it, or 0 where they cannot.
    pub device_address: u64,
    /// The allocation or registration that holds it.
    pub range: Range<u64>,
    /// Whether `range` is a whole `cuMemAlloc` allocation. Mapped and pooled memory may go on past it.
    pub closed: bool,
}

impl Entered<'_> {
    pub fn allocate(&self, bytes: u64) -> Result<DeviceMemory> {
        let (what, mut address) = (format_args!("allocating {bytes} bytes of device memory"), 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver(), what, mem_alloc(&mut address, bytes as usize)) }?;
        Ok(DeviceMemory { device: self.device.clone(), address })
    }

    /// # Safety
    /// The range must be host memory that stays mapped until the registration is dropped.
    pub unsafe fn register(&self, address: u64, bytes: u64, read_only: bool) -> Result<Registration> {
        let what = format_args!("pinning {bytes} bytes of host memory at {address:#x}");
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller vouches for the range.
        let pin = |flags| unsafe {
            call!(self.driver(), what, mem_host_register(address as *mut c_void, bytes as usize, flags))
        };
        // Pages that are mapped read-only need their own flag, which not every GPU takes.
        pin(flags).or_else(|cause| if read_only { pin(flags | CU_MEMHOSTREGISTER_READ_ONLY) } else { Err(cause) })?;
        Ok(Registration { device: self.device.clone(), address })
    }

    /// `None` is memory that the driver does not know: ordinary host memory, or nothing at all.
    pub fn pointee(&self, address: u64) -> Result<Option<Pointee>> {
        const HOST: u64 = 1;
        let mut attributes = [
            Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            Attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            Attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        ]
        .map(|attribute| attribute as c_uint);
        let mut values = [0u64; 6];
        let mut outputs = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        let what = format_args!("examining pointer {address:#x}");
        // SAFETY: each output has room for the widest attribute. Narrower ones fill its low, little-endian bytes.
        unsafe {
            call!(
                self.driver(),
                what,
                pointer_get_attributes(6, attributes.as_mut_ptr(), outputs.as_mut_ptr(), address)
            )
        }?;
        let [kind, ordinal, device_address, start, size, closed] = values;
        // A registration with its own device address may report its range in those terms.
        let into = [address, device_address].into_iter().map(|at| at.wrapping_sub(start)).find(|&into| into < size);
        Ok(into.filter(|_| kind != 0).map(|into| Pointee {
            device: (kind != HOST).then_some(ordinal as u32),
            device_address,
            range: address - into..address - into + size,
            closed: kind != HOST && closed != 0,
        }))
    }

    /// Queues a copy, whose direction the driver infers.
    ///
    /// # Safety
    /// Each range must lie in one allocation or registration, and stay valid until the stream has passed the copy.
    pub unsafe fn copy(&self, dst: u64, src: u64, bytes: u64, stream: Stream) -> Result<()> {
        let what = format_args!("copying {bytes} bytes from {src:#x} to {dst:#x}");
        // SAFETY: the caller vouches for the ranges.
        unsafe { call!(self.driver_to_queue(), what, memcpy_async(dst, src, bytes as usize, stream.raw())) }
    }

    /// Queues a copy of `rows` evenly spaced rows of `bytes` between the host and the GPU. Each pair is the source's
    /// and then the destination's.
    ///
    /// # Safety
    /// As for [`Self::copy`], with each range reaching from the first row to the end of the last.
    pub unsafe fn copy_rows(
        &self,
        at: [u64; 2],
        pitches: [u64; 2],
        bytes: u64,
        rows: u64,
        stream: Stream,
    ) -> Result<()> {
        let copy = CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcHost: std::ptr::null(),
            srcDevice: at[0],
            srcArray: std::ptr::null_mut(),
            srcPitch: pitches[0] as usize,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstHost: std::ptr::null_mut(),
            dstDevice: at[1],
            dstArray: std::ptr::null_mut(),
            dstPitch: pitches[1] as usize,
            WidthInBytes: bytes as usize,
            Height: rows as usize,
        };
        let what = format_args!("copying {rows} rows of {bytes} bytes from {:#x} to {:#x}", at[0], at[1]);
        // SAFETY: the caller vouches for the ranges.
        unsafe { call!(self.driver_to_queue(), what, memcpy_2d_async(&copy, stream.raw())) }
    }

    /// Queues a memset of device memory.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    pub unsafe fn memset(&self, dst: u64, value: u8, bytes: u64, stream: Stream) -> Result<()> {
        let what = format_args!("setting {bytes} bytes at {dst:#x}");
        // SAFETY: the caller vouches for the range.
        unsafe { call!(self.driver(), what, memset_d8_async(dst, value, bytes as usize, stream.raw())) }
    }
}
