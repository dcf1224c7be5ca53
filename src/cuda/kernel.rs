//! Loads the embedded PTX, one module at its first use, and launches kernels.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{CUfunction, CUmodule};

use super::driver::{Driver, call};
use super::{Entered, Stream};
use crate::error::{Result, try_vec};
use crate::sync::Mutex;

/// An entry point in one of `kernels/*.ptx`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    /// Tells the PTX files apart.
    pub module: &'static str,
    pub ptx: &'static str,
    pub name: &'static CStr,
}

/// The size of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub threads: u32,
}

#[derive(Default)]
pub(super) struct Modules {
    /// Locked while the driver compiles, which `functions` never is.
    loaded: Mutex<Vec<(&'static str, usize)>>,
    functions: Mutex<Vec<(&'static CStr, usize)>>,
}

impl Modules {
    pub fn unload(&self, driver: &Driver) {
        for (_, module) in self.loaded.lock().drain(..) {
            // SAFETY: the module is ours, and every launch from it held the device until it was done.
            unsafe { (driver.module_unload)(module as CUmodule) };
        }
    }

    fn find(&self, kernel: &Kernel) -> Option<usize> {
        self.functions.lock().iter().find(|(name, _)| *name == kernel.name).map(|&(_, function)| function)
    }
}

impl Entered<'_> {
    /// Makes `kernel` ready, so that a launch cannot fail for want of it.
    pub fn load(&self, kernel: &Kernel) -> Result<()> {
        self.function(kernel).map(drop)
    }

    pub(super) fn has_loaded(&self, kernel: &Kernel) -> bool {
        self.device.modules.find(kernel).is_some()
    }

    fn function(&self, kernel: &Kernel) -> Result<CUfunction> {
        let modules = &self.device.modules;
        if let Some(function) = modules.find(kernel) {
            return Ok(function as CUfunction);
        }
        let what = format_args!("loading kernel {:?}", kernel.name);
        let mut loaded = modules.loaded.lock();
        let known = loaded.iter().find(|(name, _)| *name == kernel.module);
        let mut module = known.map_or(null_mut(), |&(_, module)| module as CUmodule);
        if module.is_null() {
            let mut text = try_vec(kernel.ptx.len() + 1, "bytes of PTX")?;
            text.extend(kernel.ptx.bytes().chain([0]));
            // SAFETY: the text ends with a NUL.
            unsafe { call!(self.driver(), what, module_load_data(&mut module, text.as_ptr().cast())) }?;
            loaded.push((kernel.module, module as usize));
        }
        let mut function = null_mut();
        // SAFETY: the module is loaded, and the name ends with a NUL.
        unsafe { call!(self.driver(), what, module_get_function(&mut function, module, kernel.name.as_ptr())) }?;
        modules.functions.lock().push((kernel.name, function as usize));
        Ok(function)
    }

    /// # Safety
    /// `params` must be the kernel's one parameter, and all memory that it names must outlive the launch.
    pub unsafe fn launch<P>(&self, kernel: &Kernel, grid: Grid, params: &P, stream: Stream) -> Result<()> {
        let (function, what) = (self.function(kernel)?, format_args!("launching kernel {:?}", kernel.name));
        let mut arguments = [std::ptr::from_ref(params).cast_mut().cast::<c_void>()];
        // SAFETY: the driver copies the parameter before it returns; the caller vouches for the rest.
        unsafe {
            call!(
                self.driver_to_queue(),
                what,
                launch_kernel(
                    function,
                    grid.blocks,
                    1,
                    1,
                    grid.threads,
                    1,
                    1,
                    0,
                    stream.raw(),
                    arguments.as_mut_ptr(),
                    null_mut()
                )
            )
        }
    }
}
