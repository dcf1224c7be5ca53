//! The limits: the driver's own calls and the C library's `memcpy`, with none of kvferry in between.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Barrier;
use std::time::Instant;

use cudarc::driver::sys as cuda;
use kvferry::{Buffer, Stream};

use super::timing::median_of;
use crate::{Result, info};

const READER_THREADS: u32 = 256;
/// What one thread block of `kernels/reader.cu` reads.
const READER_BLOCK_BYTES: u64 = READER_THREADS as u64 * 8 * 16;

/// Streams and a kernel in the first GPU's primary context. They live until the process ends.
pub struct Baseline {
    context: cuda::CUcontext,
    streams: [cuda::CUstream; 3],
    reader: cuda::CUfunction,
    sink: u64,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Sync for Baseline {}

fn check(result: cuda::CUresult) -> Result {
    if result == cuda::CUresult::CUDA_SUCCESS { Ok(()) } else { Err(format!("the driver returned {result:?}").into()) }
}

impl Baseline {
    /// The library must have started the driver already.
    pub fn new() -> Result<Self> {
        let mut made = Self { context: null_mut(), streams: [null_mut(); 3], reader: null_mut(), sink: 0 };
        let (ptx, mut module) = (CString::new(include_str!("../../../../kernels/reader.ptx"))?, null_mut());
        // SAFETY: each pointer is to a local, and the strings end with a NUL.
        unsafe {
            check(cuda::cuDevicePrimaryCtxRetain(&mut made.context, 0))?;
            made.attach()?;
            for stream in &mut made.streams {
                check(cuda::cuStreamCreate(stream, cuda::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            }
            check(cuda::cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
            check(cuda::cuModuleGetFunction(&mut made.reader, module, c"kvf_read".as_ptr()))?;
            check(cuda::cuMemAlloc_v2(&mut made.sink, 4))?;
        }
        Ok(made)
    }

    /// Makes the context current, which each further thread must do first.
    pub fn attach(&self) -> Result {
        // SAFETY: the context is retained.
        check(unsafe { cuda::cuCtxSetCurrent(self.context) })
    }

    /// One of the three streams.
    pub fn stream(&self, index: usize) -> Result<Stream> {
        // SAFETY: it is never destroyed.
        Ok(unsafe { Stream::from_raw(self.streams[index].cast()) }?)
    }

    pub fn synchronize(&self, stream: usize) -> Result {
        // SAFETY: the stream is live.
        check(unsafe { cuda::cuStreamSynchronize(self.streams[stream]) })
    }

    /// Queues one plain copy between the starts of two buffers, which must be kept until the stream is synchronized.
    pub fn queue_copy(&self, src: &Buffer, dst: &Buffer, bytes: u64, stream: usize) -> Result {
        assert!(bytes <= src.bytes().min(dst.bytes()));
        // SAFETY: both buffers hold the bytes.
        check(unsafe {
            cuda::cuMemcpyAsync(dst.as_ptr() as u64, src.as_ptr() as u64, bytes as usize, self.streams[stream])
        })
    }

    /// One plain copy, to its end.
    pub fn copy(&self, src: &Buffer, dst: &Buffer, bytes: u64) -> Result {
        self.queue_copy(src, dst, bytes, 0).and_then(|()| self.synchronize(0))
    }

    /// Queues a kernel that reads `bytes` of a device buffer, rounded down to 32 KiB, and does nothing else.
    pub fn queue_read(&self, buffer: &Buffer, offset: u64, bytes: u64, stream: usize) -> Result {
        assert!(offset + bytes <= buffer.bytes());
        let (mut params, blocks) = ([buffer.as_ptr() as u64 + offset, self.sink], (bytes / READER_BLOCK_BYTES) as u32);
        let mut arguments = [params.as_mut_ptr().cast::<c_void>()];
        // SAFETY: these are the kernel's parameters, and it reads inside the buffer.
        check(unsafe {
            cuda::cuLaunchKernel(
                self.reader,
                blocks,
                1,
                1,
                READER_THREADS,
                1,
                1,
                0,
                self.streams[stream],
                arguments.as_mut_ptr(),
                null_mut(),
            )
        })
    }

    /// Seconds that the driver takes to allocate pinned memory.
    pub fn time_pinned_allocation(&self, bytes: u64) -> Result<f64> {
        let (mut pointer, started) = (null_mut(), Instant::now());
        // SAFETY: the pointer is to a local.
        check(unsafe { cuda::cuMemHostAlloc(&mut pointer, bytes as usize, cuda::CU_MEMHOSTALLOC_PORTABLE) })?;
        let seconds = started.elapsed().as_secs_f64();
        // SAFETY: it was just allocated.
        check(unsafe { cuda::cuMemFreeHost(pointer) }).map(|()| seconds)
    }
}

/// Seconds of the best `memcpy` between the starts of two host buffers, over thread counts. Starting threads is free.
pub fn best_memcpy(src: &Buffer, dst: &Buffer, bytes: u64) -> Result<f64> {
    assert!(bytes <= src.bytes().min(dst.bytes()));
    let (bytes, cores) = (bytes as usize, info::cores());
    // SAFETY: they are distinct host buffers that hold the bytes, and no transfer is running.
    let (src, dst) = unsafe {
        (std::slice::from_raw_parts(src.as_ptr(), bytes), std::slice::from_raw_parts_mut(dst.as_ptr(), bytes))
    };
    let mut time = |threads: usize| {
        let share = bytes.div_ceil(threads).next_multiple_of(4096);
        let start = Barrier::new(bytes.div_ceil(share));
        let spans: Vec<_> = std::thread::scope(|scope| {
            let copy = |(from, to): (&[u8], &mut [u8])| {
                start.wait();
                let began = Instant::now();
                to.copy_from_slice(from);
                (began, Instant::now())
            };
            let threads: Vec<_> =
                src.chunks(share).zip(dst.chunks_mut(share)).map(|part| scope.spawn(move || copy(part))).collect();
            threads.into_iter().filter_map(|thread| thread.join().ok()).collect()
        });
        let whole = spans.iter().map(|span| span.0).min().zip(spans.iter().map(|span| span.1).max());
        whole.map(|(began, ended)| (ended - began).as_secs_f64()).ok_or("no thread copied".into())
    };
    let counts = (1..=cores).filter(|&threads| threads.is_power_of_two() || threads % 12 == 0 || threads == cores);
    counts.map(|threads| median_of(|| time(threads))).try_fold(f64::INFINITY, |best, seconds| Ok(best.min(seconds?)))
}
