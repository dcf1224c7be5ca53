//! Many copies in one call: the driver's batch call, and the kernels of `kernels/batch.cu`.

use std::ffi::{CStr, c_uint};

use cudarc::driver::sys::CUstream;

use super::driver::Driver;
use super::{Entered, Grid, Kernel, Stream, Urgency};
use crate::error::{Result, error};

const THREADS: u32 = 512;
const COUNT_ROWS: Kernel = kernel(c"kvf_count_rows");
const COPY_PAIRS: Kernel = kernel(c"kvf_copy_pairs");

const fn kernel(name: &'static CStr) -> Kernel {
    Kernel { module: "batch", ptx: include_str!("../../kernels/batch.ptx"), name }
}

/// The kernels' parameter, with every table as the GPU addresses it. `kernels/batch.cu` explains each field.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PairTables {
    pub src: u64,
    pub dst: u64,
    pub sizes: u64,
    pub row_ends: u64,
    pub count: u64,
    pub size: u64,
}

/// `CUmemcpyAttributes`: sources are read in stream order, with no location hints and no flags.
const IN_STREAM_ORDER: [c_uint; 6] = [1, 0, 0, 0, 0, 0];

type Column = *const u64;
type Attributes = *const [c_uint; 6];
type BatchOf12 = unsafe extern "C" fn(
    Column,
    Column,
    Column,
    usize,
    Attributes,
    *const usize,
    usize,
    *mut usize,
    CUstream,
) -> c_uint;
type BatchOf13 =
    unsafe extern "C" fn(Column, Column, Column, usize, Attributes, *const usize, usize, CUstream) -> c_uint;

/// `cuMemcpyBatchAsync`, in the form that a CUDA version gives it.
#[derive(Clone, Copy)]
pub(super) enum BatchCall {
    Of12(BatchOf12),
    Of13(BatchOf13),
}

impl BatchCall {
    /// This takes the dynamic linker's lock, so it has no place in a submit.
    pub fn find(driver: &Driver) -> Option<Self> {
        // For tools that do not see the call's writes, and for drivers in which it misbehaves.
        if std::env::var_os("KVFERRY_NO_BATCH_COPY").is_some() {
            return None;
        }
        // SAFETY: each symbol gets the type that its own CUDA version declares.
        unsafe {
            let new = driver.optional("cuMemcpyBatchAsync_v2").map(Self::Of13);
            new.or_else(|| driver.optional("cuMemcpyBatchAsync").map(Self::Of12))
        }
    }
}

impl Entered<'_> {
    /// Queues copies with the driver's batch call. After an error, any of them may have been queued.
    ///
    /// # Safety
    /// Each copy is as for [`Self::copy`], and none writes what another touches.
    pub unsafe fn copy_batch(&self, [src, dst, sizes]: [&[u64]; 3], stream: Stream) -> Result<()> {
        let (driver, count) = (self.driver_to_queue(), sizes.len());
        assert!(src.len() == count && dst.len() == count);
        let Some(batch) = self.device.batch_call else {
            return Err(error!(
                Unsupported,
                "the driver has no batch call (CUDA 12.8), or KVFERRY_NO_BATCH_COPY is set"
            ));
        };
        let (src, dst, sizes) = (src.as_ptr(), dst.as_ptr(), sizes.as_ptr());
        let call = |stream: Stream| {
            // SAFETY: the three columns have `count` entries, and the caller vouches for what they name.
            let code = unsafe {
                match batch {
                    BatchCall::Of13(batch) => batch(dst, src, sizes, count, &IN_STREAM_ORDER, &0, 1, stream.raw()),
                    BatchCall::Of12(batch) => {
                        batch(dst, src, sizes, count, &IN_STREAM_ORDER, &0, 1, &mut 0, stream.raw())
                    }
                }
            };
            driver.check(code, format_args!("the driver's batch call for {count} copies"))
        };
        if stream != Stream::LEGACY {
            return call(stream);
        }
        // The call refuses the legacy stream, so it runs on one that forks from it and joins it again.
        let detour = self.create_stream(Urgency::Bulk)?;
        self.order_after(detour.get(), stream)?;
        let queued = call(detour.get());
        self.order_after(stream, detour.get()).inspect_err(|_| _ = self.synchronize(detour.get())).and(queued)
    }

    /// Queues the kernel that copies pairs, on at most `blocks` thread blocks.
    ///
    /// # Safety
    /// The tables, and all the memory that they name, must stay valid until the stream has passed it.
    pub unsafe fn copy_pairs(&self, tables: &PairTables, blocks: u32, stream: Stream) -> Result<()> {
        // SAFETY: both kernels take this parameter, and the caller vouches for the memory.
        unsafe {
            if tables.sizes != 0 {
                self.launch(&COUNT_ROWS, Grid { blocks: 1, threads: THREADS }, tables, stream)?;
            }
            self.launch(&COPY_PAIRS, Grid { blocks, threads: THREADS }, tables, stream)
        }
    }
}
