//! Values of many distributions, from those that pack well to those that take every odd path.

use fastrand::Rng;
use kvferry::Dtype;

use crate::common::cases::{one_in, one_of};
use crate::decoder::Widths;

pub const PACKED_DTYPES: [Dtype; 5] = [Dtype::BF16, Dtype::F16, Dtype::F32, Dtype::F8E4M3, Dtype::F8E5M2];

/// A dtype that is kept raw has no exponent.
pub fn widths(dtype: Dtype) -> Widths {
    let exponent = match dtype {
        Dtype::BF16 | Dtype::F32 => 8,
        Dtype::F16 | Dtype::F8E5M2 => 5,
        Dtype::F8E4M3 => 4,
        _ => 0,
    };
    (8 * dtype.size() as usize, exponent)
}

#[derive(Clone, Copy, Debug)]
pub enum Distribution {
    /// Exponents near a centre, as in a model's cache.
    Narrow,
    /// The same with this many in a hundred anywhere, which are mostly escapes.
    Outliers(u32),
    /// Exponents up to this far from a centre, evenly.
    Wide(i32),
    Zeros,
    /// Zeros of both signs, subnormals, infinities and NaNs.
    Special,
    Random,
}

/// Fills `bytes` with values of one distribution.
pub fn fill_with(rng: &mut Rng, distribution: Distribution, (bits, exponent_bits): Widths, bytes: &mut [u8]) {
    let (most, mantissa_bits) = ((1i32 << exponent_bits) - 1, bits - 1 - exponent_bits);
    let centre = if one_in(rng, 4) { one_of(rng, &[0, 1, most]) } else { rng.i32(most / 2..=most * 3 / 4) };
    for value in bytes.chunks_exact_mut(bits / 8) {
        let near = centre + rng.i32(0..2) - rng.u32(..).leading_zeros() as i32;
        let exponent = match distribution {
            Distribution::Narrow => near,
            Distribution::Outliers(share) if rng.u32(..100) >= share => near,
            Distribution::Wide(reach) => centre + rng.i32(-reach..=reach),
            Distribution::Special => one_of(rng, &[0, 0, 0, most]),
            _ => rng.i32(0..=most),
        };
        let mantissa = match distribution {
            Distribution::Special if rng.bool() => 0,
            _ => rng.u64(..1 << mantissa_bits),
        };
        let word = u64::from(rng.bool()) << (bits - 1) | (exponent.clamp(0, most) as u64) << mantissa_bits | mantissa;
        let word = if matches!(distribution, Distribution::Zeros) { 0 } else { word };
        value.copy_from_slice(&word.to_le_bytes()[..bits / 8]);
    }
}

/// Fills `bytes` with one distribution, or with stretches of several.
pub fn fill(rng: &mut Rng, dtype: Dtype, bytes: &mut [u8]) {
    let stretch = one_of(rng, &[usize::MAX, usize::MAX, 64 << 10, 8 << 10]);
    for stretch in bytes.chunks_mut(stretch) {
        let distribution = match rng.u32(..10) {
            0 => Distribution::Zeros,
            1 => Distribution::Special,
            2 => Distribution::Random,
            3 | 4 => Distribution::Wide(rng.i32(0..8)),
            5 | 6 => Distribution::Outliers(rng.u32(1..15)),
            _ => Distribution::Narrow,
        };
        fill_with(rng, distribution, widths(dtype), stretch);
    }
}
