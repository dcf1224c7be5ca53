//! The kernels that walk a loop nest, and their parameters. `kernels/walk.cuh` explains each field.

use std::ffi::CStr;

use super::{Entered, Grid, Kernel, Stream};
use crate::error::Result;

const NARROW_WORDS: usize = 512;
const WIDE_WORDS: usize = 7900;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Divisor {
    value: u32,
    magic: u32,
    shift: u32,
}

impl Divisor {
    /// Larger than every coordinate, so that all of a numerator is left over.
    pub const NEVER: u64 = 1 << 31;

    /// `value` is 1 to 2^31.
    pub fn new(value: u64) -> Self {
        let power = value.next_power_of_two();
        Self { value: value as u32, magic: (((power - value) << 32) / value + 1) as u32, shift: power.ilog2() }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Step {
    pub bytes: u64,
    pub buffers: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Loop {
    pub extent: Divisor,
    pub tokens: u32,
    pub bytes: [u64; 2],
    pub buffers: [u32; 2],
    pub scales: u32,
    pub unused: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AxisMap {
    pub period: Divisor,
    pub unused: u32,
    pub high: Step,
    pub low: Step,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum IdForm {
    #[default]
    Counting,
    Inline,
    I32,
    I64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Side {
    pub base: u64,
    pub table: u64,
    pub ids: u64,
    pub id_form: IdForm,
    pub id_limit: u32,
    pub first_token: u32,
    pub first_buffer: u32,
    pub element: u32,
    pub dtype: u32,
    pub tokens_per_id: Divisor,
    pub slots_per_block: Divisor,
    pub block: AxisMap,
    pub token: AxisMap,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Walk {
    pub rows: u64,
    pub run: u64,
    pub report: u64,
    pub seed: u64,
    pub totals: u64,
    pub segments: Divisor,
    pub segment: u32,
    pub loop_count: u32,
    pub rows_per_warp: u32,
    pub last_report: u32,
    pub first_scale: u32,
    pub pattern: u32,
    pub unused: u32,
    pub sides: [Side; 2],
    pub loops: [Loop; 10],
}

#[repr(C)]
struct Params<const WORDS: usize> {
    walk: Walk,
    words: [u32; WORDS],
}

impl<const WORDS: usize> Params<WORDS> {
    fn new(walk: &Walk, words: &[u32]) -> Self {
        let mut params = Self { walk: *walk, words: [0; WORDS] };
        params.words[..words.len()].copy_from_slice(words);
        params
    }
}

/// What a kernel does with the rows of a nest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WalkKernel {
    Copy,
    Cast,
    Fill,
    Verify,
    Checksum,
}

impl WalkKernel {
    /// The entry point with few words, which launches faster, and the one with many where there is one.
    fn entries(self) -> (Kernel, Option<Kernel>) {
        const COPY: (&str, &str) = ("copy", include_str!("../../kernels/copy.ptx"));
        const CAST: (&str, &str) = ("cast", include_str!("../../kernels/cast.ptx"));
        const PROBE: (&str, &str) = ("probe", include_str!("../../kernels/probe.ptx"));
        let entry = |(module, ptx), name: &'static CStr| Kernel { module, ptx, name };
        match self {
            Self::Copy => (entry(COPY, c"kvf_copy"), Some(entry(COPY, c"kvf_copy_wide"))),
            Self::Cast => (entry(CAST, c"kvf_cast"), Some(entry(CAST, c"kvf_cast_wide"))),
            Self::Fill => (entry(PROBE, c"kvf_fill"), None),
            Self::Verify => (entry(PROBE, c"kvf_verify"), None),
            Self::Checksum => (entry(PROBE, c"kvf_checksum"), None),
        }
    }

    /// How many ids and scales one launch can carry.
    pub fn most_words(self) -> usize {
        if self.entries().1.is_some() { WIDE_WORDS } else { NARROW_WORDS }
    }

    pub fn load(self, gpu: &Entered<'_>) -> Result<()> {
        let (narrow, wide) = self.entries();
        [narrow].iter().chain(&wide).try_for_each(|kernel| gpu.load(kernel))
    }

    /// # Safety
    /// Every address that the walk can produce must be valid for this kernel until the stream has passed it.
    pub unsafe fn launch(
        self,
        gpu: &Entered<'_>,
        grid: Grid,
        walk: &Walk,
        words: &[u32],
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: each entry point gets the parameter that it declares; the caller vouches for the addresses.
        unsafe {
            match self.entries() {
                (_, Some(wide)) if words.len() > NARROW_WORDS => {
                    gpu.launch(&wide, grid, &Params::<WIDE_WORDS>::new(walk, words), stream)
                }
                (narrow, _) => gpu.launch(&narrow, grid, &Params::<NARROW_WORDS>::new(walk, words), stream),
            }
        }
    }
}
