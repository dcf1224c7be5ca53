//! Device memory and events that cross processes.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUevent, CUevent_flags};

use super::driver::call;
use super::{Device, Entered, Stream};
use crate::error::{Result, error};

const LAZY_PEER_ACCESS: c_uint = 1;
const POSIX_FILE_DESCRIPTOR: c_uint = 1;
const LOCATION_DEVICE: c_uint = 1;
const READ: c_uint = 1;
const READ_WRITE: c_uint = 3;

/// `CUipcMemHandle` or `CUipcEventHandle`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct IpcHandle(pub [u8; 64]);

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    location: c_uint,
    device: c_int,
    flags: c_uint,
}

/// Looks up a function that only this file needs, so that a driver without it still serves everything else.
macro_rules! function {
    ($driver:expr, $symbol:literal ($($argument:ty),*)) => {
        $driver
            .optional::<unsafe extern "C" fn($($argument),*) -> c_uint>($symbol)
            .ok_or_else(|| error!(Unsupported, "the CUDA driver lacks {}, which sharing between processes needs", $symbol))
    };
}

/// Looks up and calls such a function. Each argument is given with the type that the driver's header gives it.
macro_rules! invoke {
    ($driver:expr, $what:expr, $symbol:literal ($($value:expr => $argument:ty),*)) => {
        function!($driver, $symbol($($argument),*)).and_then(|function| $driver.check(function($($value),*), $what))
    };
}

/// Another process's device memory, addressable here until this is dropped.
pub(crate) struct Imported {
    device: Arc<Device>,
    pub address: u64,
    pub bytes: u64,
    /// The sizes of the mappings made so far in our own reservation, or `None` for an opened IPC handle.
    mappings: Option<Vec<u64>>,
}

impl Drop for Imported {
    fn drop(&mut self) {
        const WHAT: &str = "closing imported memory";
        // SAFETY: each call undoes one that made this import, and whatever used it held it until its work was done.
        self.device.clean_up(|driver| unsafe {
            let mut at = self.address;
            let Some(mappings) = &self.mappings else {
                _ = invoke!(driver, WHAT, "cuIpcCloseMemHandle"(at => u64));
                return;
            };
            for &bytes in mappings {
                _ = invoke!(driver, WHAT, "cuMemUnmap"(at => u64, bytes => u64));
                at += bytes;
            }
            _ = invoke!(driver, WHAT, "cuMemAddressFree"(self.address => u64, self.bytes => u64));
        });
    }
}

/// An event that other processes can open, or one opened from another process.
pub(crate) struct IpcEvent {
    pub device: Arc<Device>,
    event: usize,
}

impl IpcEvent {
    pub fn record(&self, stream: Stream) -> Result<()> {
        let (gpu, event) = (self.device.enter()?, self.event as CUevent);
        gpu.refuse_capture(stream, "a shared event")?;
        // SAFETY: both handles are live.
        unsafe { call!(gpu.driver(), "recording a shared event", event_record(event, stream.raw())) }
    }

    pub fn hold(&self, stream: Stream) -> Result<()> {
        let (gpu, event) = (self.device.enter()?, self.event as CUevent);
        gpu.refuse_capture(stream, "a wait for a shared event")?;
        // SAFETY: both handles are live.
        unsafe {
            call!(gpu.driver(), "ordering a stream after a shared event", stream_wait_event(stream.raw(), event, 0))
        }
    }
}

impl Drop for IpcEvent {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver lets pending waits on it finish.
        self.device.clean_up(|driver| _ = unsafe { (driver.event_destroy)(self.event as CUevent) });
    }
}

impl Entered<'_> {
    /// The `cuMemAlloc` allocation, or the one `cuMemMap` mapping, that holds `address`.
    pub fn allocation_at(&self, address: u64) -> Result<Range<u64>> {
        let (what, mut base, mut bytes) = (format_args!("finding the allocation at {address:#x}"), 0, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            invoke!(self.driver(), what, "cuMemGetAddressRange_v2"(&mut base => *mut u64, &mut bytes => *mut u64, address => u64))
        }?;
        Some(base..base + bytes)
            .filter(|range| range.contains(&address))
            .ok_or_else(|| error!(Cuda, "the driver puts {address:#x} in {bytes} bytes at {base:#x}"))
    }

    /// The handle of the `cuMemAlloc` allocation that starts at `base`.
    pub fn export_allocation(&self, base: u64) -> Result<IpcHandle> {
        let mut handle = IpcHandle([0; 64]);
        // SAFETY: the pointer is to a local.
        unsafe {
            invoke!(self.driver(), "getting an IPC handle", "cuIpcGetMemHandle"(&mut handle => *mut IpcHandle, base => u64))
        }?;
        Ok(handle)
    }

    pub fn import_allocation(&self, handle: IpcHandle) -> Result<Imported> {
        let (what, mut address) = ("opening an IPC handle", 0);
        // SAFETY: the pointer is to a local, and the driver checks the handle.
        unsafe {
            invoke!(self.driver(), what, "cuIpcOpenMemHandle_v2"(
                &mut address => *mut u64, handle => IpcHandle, LAZY_PEER_ACCESS => c_uint
            ))
        }?;
        let mut imported = Imported { device: self.device.clone(), address, bytes: 0, mappings: None };
        imported.bytes = self.allocation_at(address)?.end - address;
        Ok(imported)
    }

    /// A file descriptor for the memory that `cuMemMap` put at `base`.
    pub fn export_mapping(&self, base: u64) -> Result<OwnedFd> {
        let (driver, what, mut handle, mut fd) = (self.driver(), "exporting mapped memory", 0, -1);
        // SAFETY: the pointers are to locals, the handle is released once, and the new descriptor is ours alone.
        let file = unsafe {
            invoke!(driver, what, "cuMemRetainAllocationHandle"(&mut handle => *mut u64, base => u64))?;
            let exported = invoke!(driver, what, "cuMemExportToShareableHandle"(
                &mut fd => *mut c_int, handle => u64, POSIX_FILE_DESCRIPTOR => c_uint, 0 => u64
            ));
            _ = invoke!(driver, what, "cuMemRelease"(handle => u64));
            exported.map(|()| OwnedFd::from_raw_fd(fd))?
        };
        _ = rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::CLOEXEC);
        Ok(file)
    }

    /// Maps exported pieces of these sizes side by side.
    pub fn import_mappings(&self, pieces: &[(BorrowedFd<'_>, u64)], writable: bool) -> Result<Imported> {
        let (driver, what) = (self.driver(), "mapping imported memory");
        let bytes = pieces.iter().fold(0u64, |sum, piece| sum.saturating_add(piece.1));
        let (mut address, mut handle) = (0, 0);
        // SAFETY: the pointers are to locals, every mapping goes into our own reservation, and the driver checks
        // the descriptors and the sizes. A mapping keeps its memory once the handle is released.
        unsafe {
            invoke!(driver, what, "cuMemAddressReserve"(&mut address => *mut u64, bytes => u64, 0 => u64, 0 => u64, 0 => u64))?;
            let mut imported = Imported { device: self.device.clone(), address, bytes, mappings: Some(Vec::new()) };
            let mut at = address;
            for &(file, size) in pieces {
                invoke!(driver, what, "cuMemImportFromShareableHandle"(
                    &mut handle => *mut u64, file.as_raw_fd() as usize as *mut c_void => *mut c_void, POSIX_FILE_DESCRIPTOR => c_uint
                ))?;
                let mapped =
                    invoke!(driver, what, "cuMemMap"(at => u64, size => u64, 0 => u64, handle => u64, 0 => u64));
                _ = invoke!(driver, what, "cuMemRelease"(handle => u64));
                mapped?;
                imported.mappings.get_or_insert_default().push(size);
                at += size;
            }
            let allow = |flags| {
                let access = Access { location: LOCATION_DEVICE, device: self.device.handle, flags };
                invoke!(driver, what, "cuMemSetAccess"(address => u64, bytes => u64, &access => *const Access, 1 => usize))
            };
            // Not every GPU has read-only mappings. The buffer's own flag still refuses our writes there.
            if writable || allow(READ).is_err() {
                allow(READ_WRITE)?;
            }
            Ok(imported)
        }
    }

    pub fn create_ipc_event(&self) -> Result<(IpcEvent, IpcHandle)> {
        let (driver, what) = (self.driver(), "creating a shared event");
        let flags = CUevent_flags::CU_EVENT_INTERPROCESS as c_uint | CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint;
        let (mut event, mut handle) = (null_mut(), IpcHandle([0; 64]));
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(driver, what, event_create(&mut event, flags))?;
            let owned = IpcEvent { device: self.device.clone(), event: event as usize };
            invoke!(driver, what, "cuIpcGetEventHandle"(&mut handle => *mut IpcHandle, event => CUevent))?;
            Ok((owned, handle))
        }
    }

    pub fn import_event(&self, handle: IpcHandle) -> Result<IpcEvent> {
        let (what, mut event) = ("opening a shared event", null_mut());
        // SAFETY: the pointer is to a local, and the driver checks the handle.
        unsafe {
            invoke!(self.driver(), what, "cuIpcOpenEventHandle"(&mut event => *mut CUevent, handle => IpcHandle))
        }?;
        Ok(IpcEvent { device: self.device.clone(), event: event as usize })
    }
}
