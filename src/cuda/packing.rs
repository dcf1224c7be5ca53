//! The kernels that pack and unpack, and their parameters. `kernels/packing.cu` explains each field.

use std::ffi::CStr;

use super::{AxisMap, Divisor, Entered, Grid, Kernel, Side, Stream};
use crate::error::Result;

/// The packets that a thread block works on at once, one for each of its warps.
pub(crate) const WARPS: u32 = 4;
/// How many ids and scales each of the two entry points of a kernel carries.
const FEW_WORDS: usize = 512;
pub(crate) const MOST_WORDS: usize = 7900;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Format {
    pub element: u32,
    pub exponent_bits: u32,
    pub values: u32,
    pub primary_bytes: u32,
    pub overflow_bytes: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SheetAxis {
    pub count: Divisor,
    pub raw_start: u32,
    pub pool_start: u32,
    pub pool_extent: u32,
    pub scale_step: u32,
    pub unused: u32,
    pub raw: AxisMap,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Packing {
    pub primary: u64,
    pub overflow: u64,
    pub staged: u64,
    pub heads: u64,
    pub totals: u64,
    pub published: u64,
    pub report: u64,
    pub last_report: u32,
    pub first_scale: u32,
    pub items: u32,
    pub tokens: u32,
    pub granules: u32,
    pub granule_words: u32,
    pub first_area: u32,
    pub is_apart: u32,
    pub has_tails: u32,
    pub is_a_measure: u32,
    pub has_slots: u32,
    pub has_chunks: u32,
    pub format: Format,
    pub packets: Divisor,
    pub dim: Divisor,
    pub block_tokens: Divisor,
    pub axes: [SheetAxis; 3],
    pub raw_dim: AxisMap,
    pub raw: Side,
    pub pool: Side,
}

#[repr(C)]
struct Params<const WORDS: usize> {
    packing: Packing,
    words: [u32; WORDS],
}

const fn entry(name: &'static CStr) -> Kernel {
    static PTX: &str = include_str!("../../kernels/packing.ptx");
    Kernel { module: "packing", ptx: PTX, name }
}

/// For few words, and for the most.
static PACK: [Kernel; 2] = [entry(c"kvf_pack_512"), entry(c"kvf_pack_7900")];
static UNPACK: [Kernel; 2] = [entry(c"kvf_unpack_512"), entry(c"kvf_unpack_7900")];

pub(crate) fn load(gpu: &Entered<'_>) -> Result<()> {
    PACK.iter().chain(&UNPACK).try_for_each(|kernel| gpu.load(kernel))
}

/// One launch.
pub(crate) struct Launch<'a> {
    pub packs: bool,
    pub blocks: u32,
    pub packing: &'a Packing,
    /// How many ids and scales there are, and what fills them in.
    pub words: usize,
    pub write: &'a dyn Fn(&mut [u32]),
}

impl Launch<'_> {
    /// # Safety
    /// Every address that the parameters can produce must be valid until the stream has passed the launch.
    pub unsafe fn queue(&self, gpu: &Entered<'_>, stream: Stream) -> Result<()> {
        let [narrow, wide] = if self.packs { &PACK } else { &UNPACK };
        // SAFETY: each entry point gets the parameter that it declares; the caller vouches for the addresses.
        unsafe {
            match self.words {
                ..=FEW_WORDS => self.queue_with::<FEW_WORDS>(gpu, narrow, stream),
                _ => self.queue_with::<MOST_WORDS>(gpu, wide, stream),
            }
        }
    }

    /// Not inlined, so that a small launch does not pay for the stack of a large one.
    #[inline(never)]
    unsafe fn queue_with<const WORDS: usize>(&self, gpu: &Entered<'_>, kernel: &Kernel, stream: Stream) -> Result<()> {
        let mut params = Params { packing: *self.packing, words: [0; WORDS] };
        (self.write)(&mut params.words);
        // SAFETY: the caller vouches for the kernel's count of words and for the addresses.
        unsafe { gpu.launch(kernel, Grid { blocks: self.blocks, threads: 32 * WARPS }, &params, stream) }
    }
}
