//! The table of driver functions, resolved once from `libcuda`.
//!
//! Results are plain integers, since a newer driver may return codes that no enum here lists.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUcontext, CUevent, CUfunction, CUgraph, CUmodule, CUstream, CUuserObject};
use libloading::Library;

use crate::error::{Error, ErrorKind, Result, error};
use crate::sync::Startup;

/// The PTX is version 8.4, which older drivers cannot compile.
const OLDEST_DRIVER: c_int = 12_040;
const OUT_OF_MEMORY: c_uint = 2;

macro_rules! table {
    ($($field:ident = $symbol:literal ($($argument:ty),*);)*) => {
        pub(super) struct Driver {
            library: Library,
            $(pub $field: unsafe extern "C" fn($($argument),*) -> c_uint,)*
        }

        impl Driver {
            fn resolve(library: Library) -> Result<Self> {
                $(
                    // SAFETY: the type is the one that the driver's header gives this symbol.
                    let $field = *unsafe { library.get($symbol) }.map_err(|_| {
                        error!(NoGpu, "the CUDA driver lacks {}; install one for CUDA 12.4 or later", $symbol)
                    })?;
                )*
                Ok(Self { library, $($field,)* })
            }
        }
    };
}

table! {
    init = "cuInit"(c_uint);
    driver_get_version = "cuDriverGetVersion"(*mut c_int);
    get_error_name = "cuGetErrorName"(c_uint, *mut *const c_char);
    get_error_string = "cuGetErrorString"(c_uint, *mut *const c_char);
    device_get_count = "cuDeviceGetCount"(*mut c_int);
    device_get = "cuDeviceGet"(*mut c_int, c_int);
    device_get_name = "cuDeviceGetName"(*mut c_char, c_int, c_int);
    device_get_attribute = "cuDeviceGetAttribute"(*mut c_int, c_uint, c_int);
    device_total_mem = "cuDeviceTotalMem_v2"(*mut usize, c_int);
    primary_ctx_retain = "cuDevicePrimaryCtxRetain"(*mut CUcontext, c_int);
    primary_ctx_release = "cuDevicePrimaryCtxRelease_v2"(c_int);
    ctx_get_current = "cuCtxGetCurrent"(*mut CUcontext);
    ctx_push_current = "cuCtxPushCurrent_v2"(CUcontext);
    ctx_pop_current = "cuCtxPopCurrent_v2"(*mut CUcontext);
    ctx_get_stream_priority_range = "cuCtxGetStreamPriorityRange"(*mut c_int, *mut c_int);
    thread_exchange_stream_capture_mode = "cuThreadExchangeStreamCaptureMode"(*mut c_uint);
    mem_alloc = "cuMemAlloc_v2"(*mut u64, usize);
    mem_free = "cuMemFree_v2"(u64);
    mem_host_register = "cuMemHostRegister_v2"(*mut c_void, usize, c_uint);
    mem_host_unregister = "cuMemHostUnregister"(*mut c_void);
    pointer_get_attributes = "cuPointerGetAttributes"(c_uint, *mut c_uint, *mut *mut c_void, u64);
    memcpy_async = "cuMemcpyAsync"(u64, u64, usize, CUstream);
    memcpy_2d_async = "cuMemcpy2DAsync_v2"(*const CUDA_MEMCPY2D, CUstream);
    memset_d8_async = "cuMemsetD8Async"(u64, u8, usize, CUstream);
    stream_create_with_priority = "cuStreamCreateWithPriority"(*mut CUstream, c_uint, c_int);
    stream_destroy = "cuStreamDestroy_v2"(CUstream);
    stream_synchronize = "cuStreamSynchronize"(CUstream);
    stream_wait_event = "cuStreamWaitEvent"(CUstream, CUevent, c_uint);
    stream_get_capture_info =
        "cuStreamGetCaptureInfo_v2"(CUstream, *mut c_uint, *mut u64, *mut CUgraph, *mut c_void, *mut usize);
    event_create = "cuEventCreate"(*mut CUevent, c_uint);
    event_destroy = "cuEventDestroy_v2"(CUevent);
    event_record = "cuEventRecord"(CUevent, CUstream);
    event_query = "cuEventQuery"(CUevent);
    event_synchronize = "cuEventSynchronize"(CUevent);
    module_load_data = "cuModuleLoadData"(*mut CUmodule, *const c_void);
    module_unload = "cuModuleUnload"(CUmodule);
    module_get_function = "cuModuleGetFunction"(*mut CUfunction, CUmodule, *const c_char);
    launch_kernel = "cuLaunchKernel"(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void
    );
    user_object_create =
        "cuUserObjectCreate"(*mut CUuserObject, *mut c_void, unsafe extern "C" fn(*mut c_void), c_uint, c_uint);
    user_object_release = "cuUserObjectRelease"(CUuserObject, c_uint);
    graph_retain_user_object = "cuGraphRetainUserObject"(CUgraph, CUuserObject, c_uint, c_uint);
}

/// Calls a driver function, and turns its failure into an error that says what was being done.
macro_rules! call {
    ($driver:expr, $what:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $driver.check(($driver.$function)($($argument),*), $what)
    };
}

pub(super) use call;

impl Driver {
    /// Loads and starts the driver on first use. A failure is not remembered, and the library is never unloaded.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: Startup<Driver> = Startup::new();
        let forked = || error!(NoGpu, "CUDA cannot be used after a fork; start the process with exec or spawn");
        DRIVER.get(forked, || {
            // SAFETY: loading the driver runs only its own initialisers.
            let library = unsafe { Library::new("libcuda.so.1") }.map_err(|cause| {
                let detail = std::error::Error::source(&cause).map_or_else(|| cause.to_string(), ToString::to_string);
                error!(NoGpu, "the NVIDIA driver could not be loaded ({detail}); install it, or work without a GPU")
            })?;
            // A driver that has started threads must stay mapped even if it turns out to be unusable.
            let driver = std::mem::ManuallyDrop::new(Self::resolve(library)?);
            // SAFETY: it takes only flags.
            unsafe { call!(driver, "starting the CUDA driver", init(0)) }.map_err(|cause| error!(NoGpu, "{cause}"))?;
            match driver.version()? {
                OLDEST_DRIVER.. => Ok(std::mem::ManuallyDrop::into_inner(driver)),
                old => Err(error!(
                    NoGpu,
                    "the driver supports CUDA {}.{}; install one for 12.4 or later",
                    old / 1000,
                    old % 1000 / 10
                )),
            }
        })
    }

    pub fn version(&self) -> Result<c_int> {
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, "reading the driver's version", driver_get_version(&mut version)) }?;
        Ok(version)
    }

    /// A function that not every supported driver has.
    ///
    /// # Safety
    /// `F` must be the function's type.
    pub unsafe fn optional<F: Copy>(&self, symbol: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.library.get::<F>(symbol) }.ok().map(|function| *function)
    }

    #[inline(always)]
    pub fn check(&self, code: c_uint, what: impl std::fmt::Display) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.error_of(code, &what)) }
    }

    #[cold]
    fn error_of(&self, code: c_uint, what: &dyn std::fmt::Display) -> Error {
        let [name, meaning] = [self.get_error_name, self.get_error_string].map(|describe| {
            let mut text = std::ptr::null();
            // SAFETY: the driver leaves `text` NULL, or points it at a static string.
            unsafe {
                (describe(code, &mut text) == 0 && !text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
            }
            .unwrap_or("unknown".into())
        });
        let kind = if code == OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Cuda };
        Error::new(kind, format!("{what}: {meaning} ({name}, {code}){}", remedy(code)))
    }
}

/// What to do about a result code, where the driver's own words do not say.
fn remedy(code: c_uint) -> &'static str {
    match code {
        // NOT_INITIALIZED
        3 => "; CUDA does not work in the forked child of a process that has started it",
        // DEINITIALIZED
        4 => "; the process is exiting, so drain and free contexts earlier",
        // STUB_LIBRARY
        34 => "; this libcuda is the toolkit's stub, so take its folder off the library path",
        // JIT_COMPILER_NOT_FOUND, JIT_COMPILATION_DISABLED
        221 | 223 => "; the kernels are PTX, which needs libnvidia-ptxjitcompiler and no CUDA_DISABLE_PTX_JIT",
        // INVALID_HANDLE
        400 => "; a stream or an event must be alive, and belong to this context's GPU",
        // The sticky errors.
        226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911 => {
            "; any GPU work of this process may have caused it, and CUDA fails until the process restarts"
        }
        // STREAM_CAPTURE_IMPLICIT
        906 => "; the legacy stream cannot be used while a blocking stream is being captured",
        _ => "",
    }
}
