//! One GPU's primary context, borrowed for the length of a call.

use std::cell::OnceCell;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUcontext, CUdevice_attribute as Attribute, CUstreamCaptureMode};

use super::batch::BatchCall;
use super::driver::{Driver, call};
use super::kernel::Modules;
use super::stream::EventPool;
use crate::error::{Result, error};
use crate::sync::Process;

/// What the CUDA driver offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DriverInfo {
    /// The newest CUDA that it supports, as 1000 × major + 10 × minor.
    pub version: u32,
    /// How many GPUs it shows.
    pub devices: u32,
    /// Whether it has `cuMemcpyBatchAsync`.
    pub batch_copy: bool,
}

impl DriverInfo {
    /// Loads the driver and asks it. With no driver or no GPU, the error says what is missing.
    pub fn query() -> Result<Self> {
        let driver = Driver::get()?;
        let mut devices = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver, "counting GPUs", device_get_count(&mut devices)) }?;
        let batch_copy = BatchCall::find(driver).is_some();
        Ok(Self { version: driver.version()? as u32, devices: devices as u32, batch_copy })
    }
}

/// One GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its product name.
    pub name: String,
    /// Its memory.
    pub memory_bytes: u64,
    /// Its streaming multiprocessors.
    pub multiprocessors: u32,
    /// 10 × major + minor.
    pub compute_capability: u32,
}

impl DeviceInfo {
    /// Describes GPU `ordinal`, without making a context on it.
    pub fn query(ordinal: u32) -> Result<Self> {
        let (driver, handle) = find(ordinal)?;
        let attribute = |attribute: Attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(driver, "describing a GPU", device_get_attribute(&mut value, attribute as c_uint, handle)) }
                .map(|()| value as u32)
        };
        let (mut name, mut memory) = ([0u8; 256], 0);
        // SAFETY: the driver writes at most 255 bytes of `name`, and `memory`.
        unsafe {
            call!(driver, "naming a GPU", device_get_name(name.as_mut_ptr().cast(), 255, handle))?;
            call!(driver, "sizing a GPU", device_total_mem(&mut memory, handle))?;
        }
        Ok(Self {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            memory_bytes: memory as u64,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            compute_capability: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        })
    }
}

/// Where GPU `ordinal` sits on the PCI bus, as the driver writes it.
pub(crate) fn pci_address(ordinal: u32) -> Result<String> {
    type GetBusId = unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_uint;
    let (driver, handle) = find(ordinal)?;
    // SAFETY: the type is the one that the driver's header gives this symbol.
    let get = unsafe { driver.optional::<GetBusId>("cuDeviceGetPCIBusId") };
    let get = get.ok_or_else(|| error!(Unsupported, "the CUDA driver lacks cuDeviceGetPCIBusId"))?;
    let mut address = [0u8; 32];
    // SAFETY: the driver writes at most 31 bytes of `address`.
    driver.check(unsafe { get(address.as_mut_ptr().cast(), 31, handle) }, "finding a GPU on the PCI bus")?;
    Ok(CStr::from_bytes_until_nul(&address).unwrap_or_default().to_string_lossy().into_owned())
}

fn find(ordinal: u32) -> Result<(&'static Driver, c_int)> {
    let (driver, devices) = (Driver::get()?, DriverInfo::query()?.devices);
    if ordinal >= devices {
        return Err(error!(NoGpu, "device is {ordinal}, but the driver shows {devices} GPUs, numbered from 0"));
    }
    let mut handle = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(driver, "finding the GPU", device_get(&mut handle, ordinal as c_int)) }?;
    Ok((driver, handle))
}

/// A reference to a GPU's primary context, with the kernels and events made in it.
pub(crate) struct Device {
    pub(super) driver: &'static Driver,
    pub(super) handle: c_int,
    context: CUcontext,
    pub(super) batch_call: Option<BatchCall>,
    pub(super) modules: Modules,
    pub(super) events: EventPool,
    process: Process,
    pub ordinal: u32,
    pub has_batch_copy: bool,
    pub info: DeviceInfo,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Device {}
// SAFETY: as above, and the pools lock for themselves.
unsafe impl Sync for Device {}

impl Device {
    pub fn open(ordinal: u32) -> Result<Arc<Self>> {
        let (driver, handle) = find(ordinal)?;
        let (info, batch_call) = (DeviceInfo::query(ordinal)?, BatchCall::find(driver));
        if info.compute_capability < 75 {
            return Err(error!(NoGpu, "device {ordinal} ({}) is older than compute capability 7.5", info.name));
        }
        let mut context = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver, "retaining the GPU's primary context", primary_ctx_retain(&mut context, handle)) }?;
        let (modules, events, process) = (Modules::default(), EventPool::default(), Process::current());
        let has_batch_copy = batch_call.is_some();
        Ok(Arc::new(Self {
            driver,
            handle,
            context,
            batch_call,
            modules,
            events,
            process,
            ordinal,
            has_batch_copy,
            info,
        }))
    }

    /// Makes the context current on this thread until the guard is dropped.
    pub fn enter(self: &Arc<Self>) -> Result<Entered<'_>> {
        Ok(Entered { device: self, current: self.push()?.relaxed() })
    }

    /// The same in the fewest driver calls, for a thread that may only queue work. A caller who names a stream mostly
    /// has its context current already, so then `may_be_current` is worth the call that asks.
    pub fn enter_to_queue(self: &Arc<Self>, may_be_current: bool) -> Result<Entered<'_>> {
        let mut found = null_mut();
        if may_be_current {
            self.check_process()?;
            // SAFETY: the pointer is to a local.
            unsafe { call!(self.driver, "reading the thread's context", ctx_get_current(&mut found)) }?;
        }
        let current = if found == self.context { Current::new(self.driver, false) } else { self.push()? };
        Ok(Entered { device: self, current })
    }

    /// The same for a wait, which fails only after a fork. A ruined or stopped driver may refuse the context, and the
    /// waiter must still reach the event, whose error ends its transfer. Events need no current context.
    pub fn enter_to_wait(self: &Arc<Self>) -> Result<Entered<'_>> {
        Ok(Entered { device: self, current: self.push_if_possible()? })
    }

    /// Runs a destructor's driver calls. After a fork there is nothing to free.
    pub(super) fn clean_up(&self, free: impl FnOnce(&Driver)) {
        if let Ok(_current) = self.push_if_possible() {
            free(self.driver);
        }
    }

    fn push(&self) -> Result<Current> {
        self.check_process()?;
        // SAFETY: the context is retained until `self` is dropped.
        unsafe { call!(self.driver, "entering the GPU's context", ctx_push_current(self.context)) }?;
        Ok(Current::new(self.driver, true))
    }

    /// Any call may report the error of an earlier launch in place of its own work, so this tries twice.
    fn push_if_possible(&self) -> Result<Current> {
        self.push()
            .or_else(|_| self.push())
            .or_else(|_| self.check_process().map(|()| Current::new(self.driver, false)))
            .map(Current::relaxed)
    }

    fn check_process(&self) -> Result<()> {
        if self.process.is_current() {
            return Ok(());
        }
        Err(error!(Unsupported, "CUDA cannot be used after a fork; start the process with exec or spawn"))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.clean_up(|driver| {
            self.events.destroy(driver);
            self.modules.unload(driver);
        });
        if self.process.is_current() {
            // SAFETY: this gives back the one reference that `open` took.
            unsafe { (self.driver.primary_ctx_release)(self.handle) };
        }
    }
}

/// Restores the thread's context and capture mode when dropped.
struct Current {
    driver: &'static Driver,
    pushed: bool,
    /// The capture mode to restore, once it has been relaxed.
    mode: OnceCell<Option<c_uint>>,
    _thread: PhantomData<*const ()>,
}

impl Current {
    fn new(driver: &'static Driver, pushed: bool) -> Self {
        Self { driver, pushed, mode: OnceCell::new(), _thread: PhantomData }
    }

    /// In any stricter mode, an event query or an allocation here would spoil a capture on an unrelated stream.
    fn relax(&self) {
        self.mode.get_or_init(|| {
            let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
            // SAFETY: the pointer is to a local.
            let exchanged = unsafe { (self.driver.thread_exchange_stream_capture_mode)(&mut mode) } == 0;
            exchanged.then_some(mode)
        });
    }

    fn relaxed(self) -> Self {
        self.relax();
        self
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: both undo what `push` did on this thread.
        unsafe {
            if let Some(Some(mode)) = self.mode.get_mut() {
                (self.driver.thread_exchange_stream_capture_mode)(mode);
            }
            if self.pushed {
                (self.driver.ctx_pop_current)(&mut null_mut());
            }
        }
    }
}

/// Proof that a device's context is current. The driver's operations are its methods.
pub(crate) struct Entered<'a> {
    pub device: &'a Arc<Device>,
    current: Current,
}

impl Entered<'_> {
    pub(super) fn driver(&self) -> &'static Driver {
        self.current.relax();
        self.device.driver
    }

    /// For calls that only queue work on a stream, which every capture mode allows.
    pub(super) fn driver_to_queue(&self) -> &'static Driver {
        self.device.driver
    }
}
