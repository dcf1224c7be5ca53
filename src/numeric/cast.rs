//! Conversion of runs of elements between dtypes, specified in `docs/casts.md`.
//!
//! Each format is a few selects and no branch, so the compiler turns every pair's loop into vector code.

use crate::layout::Dtype;

/// Converts `src` into `dst`, at any alignment. Both dtypes must be castable, and both slices hold as many elements.
///
/// `scale` applies when exactly one side is FP8. Equal dtypes are copied bit for bit.
pub(crate) fn convert(from: Dtype, to: Dtype, scale: f32, src: &[u8], dst: &mut [u8]) {
    assert_eq!(src.len() as u64 * to.size(), dst.len() as u64 * from.size(), "unequal counts of {from} and {to}");
    if from == to {
        return dst.copy_from_slice(src);
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: this CPU has AVX2, as just checked.
        return unsafe { convert_avx2(from, to, scale, src, dst) };
    }
    convert_portable(from, to, scale, src, dst)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn convert_avx2(from: Dtype, to: Dtype, scale: f32, src: &[u8], dst: &mut [u8]) {
    convert_portable(from, to, scale, src, dst)
}

/// Evaluates `$body` with `$name` standing for the [`Format`] of `$dtype`.
macro_rules! with_format {
    ($dtype:expr, $name:ident => $body:expr) => {
        with_format!($dtype, $name => $body; F32, BF16, F16, F8E4M3, F8E5M2)
    };
    ($dtype:expr, $name:ident => $body:expr; $($format:ident),+) => {
        match $dtype {
            $(Dtype::$format => {
                type $name = $format;
                $body
            })+
            other => unreachable!("the planner refuses a cast of {other}"),
        }
    };
}

#[inline(always)]
fn convert_portable(from: Dtype, to: Dtype, scale: f32, src: &[u8], dst: &mut [u8]) {
    with_format!(from, Src => with_format!(to, Dst => convert_run::<Src, Dst>(scale, src, dst)))
}

#[inline(always)]
fn convert_run<Src: Format, Dst: Format>(scale: f32, src: &[u8], dst: &mut [u8]) {
    for (src, dst) in src.chunks_exact(Src::SIZE).zip(dst.chunks_exact_mut(Dst::SIZE)) {
        let value = Src::decode(match *src {
            [a] => a.into(),
            [a, b] => u16::from_le_bytes([a, b]).into(),
            _ => u32::from_le_bytes([src[0], src[1], src[2], src[3]]),
        });
        let value = match (Src::SIZE, Dst::SIZE) {
            (1, 2..) => value * scale,
            (2.., 1) => value / scale,
            _ => value,
        };
        // Processors disagree on a NaN's sign and payload after arithmetic, so neither is kept.
        let bits = if value.is_nan() { Dst::MAGNITUDE } else { Dst::encode(value) };
        dst.copy_from_slice(&bits.to_le_bytes()[..Dst::SIZE]);
    }
}

/// A floating-point format whose every value is also an `f32`.
trait Format {
    const SIZE: usize;
    /// Every bit but the sign, which is also the one NaN that a cast writes.
    const MAGNITUDE: u32 = u32::MAX >> (33 - 8 * Self::SIZE);

    fn decode(bits: u32) -> f32;

    /// Rounds to nearest even. The result for a NaN is arbitrary.
    fn encode(value: f32) -> u32;
}

struct F32;

impl Format for F32 {
    const SIZE: usize = 4;

    #[inline(always)]
    fn decode(bits: u32) -> f32 {
        f32::from_bits(bits)
    }

    #[inline(always)]
    fn encode(value: f32) -> u32 {
        value.to_bits()
    }
}

struct BF16;

impl Format for BF16 {
    const SIZE: usize = 2;

    #[inline(always)]
    fn decode(bits: u32) -> f32 {
        f32::from_bits(bits << 16)
    }

    #[inline(always)]
    fn encode(value: f32) -> u32 {
        shift_to_nearest_even(value.to_bits(), 16)
    }
}

/// A format with a narrower exponent than `f32`. `FINITE` is its largest finite magnitude, and `OVERFLOW` is the
/// magnitude written for anything too large.
struct Narrow<const SIZE: usize, const MANTISSA: u32, const BIAS: u32, const FINITE: u32, const OVERFLOW: u32>;

type F16 = Narrow<2, 10, 15, 0x7bff, 0x7c00>;
type F8E4M3 = Narrow<1, 3, 7, 0x7e, 0x7e>;
type F8E5M2 = Narrow<1, 2, 15, 0x7b, 0x7b>;

impl<const SIZE: usize, const MANTISSA: u32, const BIAS: u32, const FINITE: u32, const OVERFLOW: u32> Format
    for Narrow<SIZE, MANTISSA, BIAS, FINITE, OVERFLOW>
{
    const SIZE: usize = SIZE;

    /// No step touches a subnormal `f32`: those are slow on some CPUs, and a host process may flush them to zero.
    #[inline(always)]
    fn decode(bits: u32) -> f32 {
        let magnitude = bits & Self::MAGNITUDE;
        let normal = (magnitude << (23 - MANTISSA)) + exponent(127 - BIAS);
        let subnormal = f32::from_bits(normal + exponent(1)) - f32::from_bits(exponent(128 - BIAS));
        let finite = if magnitude >> MANTISSA == 0 { subnormal.to_bits() } else { normal };
        let special = if magnitude > FINITE { exponent(255) } else { 0 };
        f32::from_bits(finite | special | (bits ^ magnitude) << (32 - 8 * SIZE))
    }

    #[inline(always)]
    fn encode(value: f32) -> u32 {
        let magnitude = value.abs().to_bits();
        let normal = shift_to_nearest_even(magnitude.wrapping_sub(exponent(127 - BIAS)), 23 - MANTISSA);
        // The last bit of this number is worth one subnormal step, so adding to it does the rounding.
        let anchor = exponent(128 - BIAS + 23 - MANTISSA);
        let subnormal = (value.abs() + f32::from_bits(anchor)).to_bits().wrapping_sub(anchor);
        let rounded = if magnitude < exponent(128 - BIAS) { subnormal } else { normal.min(OVERFLOW) };
        rounded | value.to_bits() >> 31 << (8 * SIZE - 1)
    }
}

/// The bits of an `f32` with this biased exponent and nothing else.
#[inline(always)]
const fn exponent(biased: u32) -> u32 {
    biased << 23
}

#[inline(always)]
fn shift_to_nearest_even(bits: u32, shift: u32) -> u32 {
    bits.wrapping_add((1 << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift
}

#[cfg(test)]
mod tests;
