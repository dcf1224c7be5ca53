//! The kernels that walk a loop nest, and their parameters. `kernels/walk.cuh` and `kernels/transpose.cu`
//! explain each field.

use super::{Entered, Grid, Kernel, Stream};
use crate::error::{Result, error};

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
    InlineShort,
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

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Lines {
    pitch: u64,
    bytes: Divisor,
    count: Divisor,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tile {
    sides: [Lines; 2],
    bytes: u32,
    per_stage: u32,
    unit_shift: u32,
    swizzle_shift: u32,
}

impl Tile {
    const STAGE_BYTES: u64 = 2048;

    /// Each side has lines of `lengths` units, `pitches` bytes apart. `unit_bytes` is a power of two up to 16.
    pub fn new(unit_bytes: u64, lengths: [u64; 2], pitches: [u64; 2]) -> Self {
        let bytes = unit_bytes * lengths[0] * lengths[1];
        assert!(bytes <= Self::STAGE_BYTES, "a tile of {bytes} bytes does not fit in the kernel's stage");
        Self {
            sides: [0, 1].map(|side| Lines {
                pitch: pitches[side],
                bytes: Divisor::new(lengths[side] * unit_bytes),
                count: Divisor::new(lengths[1 - side]),
            }),
            bytes: bytes as u32,
            per_stage: (Self::STAGE_BYTES / bytes) as u32,
            unit_shift: unit_bytes.ilog2(),
            // Neighbouring lanes gather 16 bytes apart for each unit in a source's line. A shift under 3 would mix
            // the bits that it permutes with themselves.
            swizzle_shift: lengths[0].ilog2().max(3),
        }
    }
}

/// The transposing kernel has one entry point, since each adds 75 KB of PTX.
const TRANSPOSE_WORDS: usize = 2560;

#[repr(C)]
struct TransposeParams {
    nest: Params<TRANSPOSE_WORDS>,
    tile: Tile,
}

/// What a kernel does with the rows of a nest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WalkKernel {
    Copy,
    /// A copy in which each row is one whole tile of this shape.
    Transpose(Tile),
    Cast,
    Fill,
    Verify,
    Checksum,
}

/// The entry points of one module, each with the count of words that it takes.
macro_rules! entries {
    ($module:literal: $($words:literal $name:literal),+) => {{
        static PTX: &str = include_str!(concat!("../../kernels/", $module, ".ptx"));
        static ENTRIES: &[(usize, Kernel)] = &[$(($words, Kernel { module: $module, ptx: PTX, name: $name })),+];
        ENTRIES
    }};
}

impl WalkKernel {
    /// By rising count of words.
    fn entries(self) -> &'static [(usize, Kernel)] {
        let probes = entries!("probe": 512 c"kvf_fill", 512 c"kvf_verify", 512 c"kvf_checksum");
        match self {
            Self::Copy => {
                entries!("copy": 64 c"kvf_copy_64", 512 c"kvf_copy_512", 2560 c"kvf_copy_2560", 7900 c"kvf_copy_7900")
            }
            Self::Transpose(_) => entries!("transpose": 2560 c"kvf_transpose"),
            Self::Cast => entries!("cast": 512 c"kvf_cast_512", 7900 c"kvf_cast_7900"),
            Self::Fill => &probes[0..1],
            Self::Verify => &probes[1..2],
            Self::Checksum => &probes[2..3],
        }
    }

    /// How many ids and scales one launch can carry.
    pub fn most_words(self) -> usize {
        self.entries().last().map_or(0, |&(words, _)| words)
    }

    /// The last entry point is loaded last, so where it is there, all are.
    pub fn load(self, gpu: &Entered<'_>) -> Result<()> {
        let missing = self.entries().last().is_some_and(|(_, kernel)| !gpu.has_loaded(kernel));
        self.entries().iter().filter(|_| missing).try_for_each(|(_, kernel)| gpu.load(kernel))
    }

    /// `write` completes the launch's own copy of the walk, and fills in `words` ids and scales.
    ///
    /// # Safety
    /// Every address that the walk can produce must be valid for this kernel until the stream has passed it.
    pub unsafe fn launch(
        self,
        gpu: &Entered<'_>,
        grid: Grid,
        walk: &Walk,
        words: usize,
        write: &dyn Fn(&mut Walk, &mut [u32]),
        stream: Stream,
    ) -> Result<()> {
        let entry = self.entries().iter().find(|(room, _)| *room >= words);
        if let (Self::Transpose(tile), Some((TRANSPOSE_WORDS, kernel))) = (self, entry) {
            // SAFETY: it is the transposing kernel; the caller vouches for the addresses.
            return unsafe { launch_transpose(gpu, kernel, grid, walk, write, tile, stream) };
        }
        // SAFETY: each entry point gets the parameter that it declares; the caller vouches for the addresses.
        unsafe {
            match entry {
                Some((64, kernel)) => launch::<64>(gpu, kernel, grid, walk, write, stream),
                Some((512, kernel)) => launch::<512>(gpu, kernel, grid, walk, write, stream),
                Some((2560, kernel)) => launch::<2560>(gpu, kernel, grid, walk, write, stream),
                Some((7900, kernel)) => launch::<7900>(gpu, kernel, grid, walk, write, stream),
                _ => Err(error!(Internal, "no {self:?} kernel takes {words} words")),
            }
        }
    }
}

/// Not inlined, so that a small launch does not pay for the stack of a large one.
#[inline(never)]
unsafe fn launch<const WORDS: usize>(
    gpu: &Entered<'_>,
    kernel: &Kernel,
    grid: Grid,
    walk: &Walk,
    write: &dyn Fn(&mut Walk, &mut [u32]),
    stream: Stream,
) -> Result<()> {
    let mut params = Params { walk: *walk, words: [0; WORDS] };
    write(&mut params.walk, &mut params.words);
    // SAFETY: the caller vouches for the kernel's count of words and for the addresses.
    unsafe { gpu.launch(kernel, grid, &params, stream) }
}

/// Not inlined, for the same reason.
#[inline(never)]
unsafe fn launch_transpose(
    gpu: &Entered<'_>,
    kernel: &Kernel,
    grid: Grid,
    walk: &Walk,
    write: &dyn Fn(&mut Walk, &mut [u32]),
    tile: Tile,
    stream: Stream,
) -> Result<()> {
    debug_assert_eq!(walk.segment * walk.sides[0].element, tile.bytes, "a row must be one whole tile");
    let mut params = TransposeParams { nest: Params { walk: *walk, words: [0; TRANSPOSE_WORDS] }, tile };
    write(&mut params.nest.walk, &mut params.nest.words);
    // SAFETY: the caller vouches for the kernel and for the addresses.
    unsafe { gpu.launch(kernel, grid, &params, stream) }
}
