//! The oracle lists each format's values from its definition, and rounds by searching that list.

use super::{convert, convert_portable};
use crate::layout::Dtype::{self, BF16, F8E4M3, F8E5M2, F16, F32};

const CASTABLE: [Dtype; 5] = [F32, F16, BF16, F8E4M3, F8E5M2];

struct Oracle {
    dtype: Dtype,
    sign: u32,
    /// The finite magnitudes by code, then the value that the next code would have were it finite.
    steps: Vec<f64>,
}

impl Oracle {
    fn new(dtype: Dtype) -> Self {
        let (mantissa, bias, finite) = match dtype {
            F16 => (10, 15, 0x7c00),
            BF16 => (7, 127, 0x7f80),
            F8E4M3 => (3, 7, 0x7f),
            F8E5M2 => (2, 15, 0x7c),
            _ => (23, 127, -1),
        };
        let value = |code: i32| {
            let (exponent, fraction) = (code >> mantissa, f64::from(code % (1 << mantissa)) / f64::from(1 << mantissa));
            if exponent == 0 { fraction * 2f64.powi(1 - bias) } else { (1.0 + fraction) * 2f64.powi(exponent - bias) }
        };
        Self { dtype, sign: 1 << (8 * dtype.size() - 1), steps: (0..=finite).map(value).collect() }
    }

    fn decode(&self, bits: u32) -> f32 {
        if self.dtype == F32 {
            return f32::from_bits(bits);
        }
        let code = (bits & !self.sign) as usize;
        let magnitude = match code.cmp(&(self.steps.len() - 1)) {
            std::cmp::Ordering::Less => self.steps[code] as f32,
            std::cmp::Ordering::Equal if self.dtype != F8E4M3 => f32::INFINITY,
            _ => f32::NAN,
        };
        if bits & self.sign == 0 { magnitude } else { -magnitude }
    }

    fn encode(&self, value: f32) -> u32 {
        if value.is_nan() {
            return self.sign - 1;
        } else if self.dtype == F32 {
            return value.to_bits();
        }
        let last = self.steps.len() - 1 - usize::from(self.dtype.size() == 1);
        let magnitude = f64::from(value.abs());
        let above = self.steps.partition_point(|&step| step < magnitude).clamp(1, last);
        let middle = (self.steps[above - 1] + self.steps[above]) / 2.0;
        let up = magnitude > middle || (magnitude == middle && above % 2 == 0);
        (above as u32 - u32::from(!up)) | if value.is_sign_negative() { self.sign } else { 0 }
    }
}

/// Every value of a small format. For F32: each BF16 and F16 value and tie with its neighbours, and random bits.
fn samples(dtype: Dtype) -> Vec<u32> {
    if dtype != F32 {
        return (0..1 << (8 * dtype.size())).collect();
    }
    let halves = Oracle::new(F16).steps;
    let ties = halves.windows(2).map(|pair| (((pair[0] + pair[1]) / 2.0) as f32).to_bits());
    let edges = (0..1 << 17).map(|high: u32| high << 15).chain(ties);
    let mut rng = fastrand::Rng::with_seed(0);
    edges.flat_map(|bits| [bits.wrapping_sub(1), bits, bits + 1]).chain((0..50_000).map(|_| rng.u32(..))).collect()
}

fn to_bytes(dtype: Dtype, values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.size() as usize)).collect()
}

fn converted(
    run: fn(Dtype, Dtype, f32, &[u8], &mut [u8]),
    from: Dtype,
    to: Dtype,
    scale: f32,
    src: &[u32],
) -> Vec<u32> {
    let mut dst = vec![0xee; src.len() * to.size() as usize];
    run(from, to, scale, &to_bytes(from, src), &mut dst);
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte));
    dst.chunks(to.size() as usize).map(number).collect()
}

#[test]
fn every_pair_matches_the_oracle_on_both_code_paths() {
    let oracles = CASTABLE.map(Oracle::new);
    for source in &oracles {
        let (from, inputs) = (source.dtype, samples(source.dtype));
        for target in oracles.iter().filter(|target| target.dtype != from) {
            let to = target.dtype;
            let scaled = (from.size() == 1) != (to.size() == 1);
            for &scale in if scaled { &[1.0, 0.0137, 3.0, 1e-41, 3e38][..] } else { &[3.0] } {
                let results = [convert, convert_portable].map(|run| converted(run, from, to, scale, &inputs));
                for (i, &bits) in inputs.iter().enumerate() {
                    let value = source.decode(bits);
                    let expected = target.encode(match (scaled, from.size()) {
                        (false, _) => value,
                        (true, 1) => value * scale,
                        (true, _) => value / scale,
                    });
                    assert_eq!([results[0][i], results[1][i]], [expected; 2], "{from} {bits:#x} to {to} at {scale}");
                }
            }
        }
    }
}

#[test]
fn the_oracle_agrees_with_the_half_crate() {
    let (f16, bf16) = (Oracle::new(F16), Oracle::new(BF16));
    for value in samples(F32).into_iter().map(f32::from_bits).filter(|value| !value.is_nan()) {
        assert_eq!(f16.encode(value), u32::from(half::f16::from_f32(value).to_bits()), "{value:e}");
        assert_eq!(bf16.encode(value), u32::from(half::bf16::from_f32(value).to_bits()), "{value:e}");
    }
}

#[test]
fn the_edge_cases_in_the_manual() {
    let inputs = [448.0, 465.0, 61440.0, 65520.0, f32::INFINITY, f32::NEG_INFINITY, -f32::NAN, -0.0].map(f32::to_bits);
    let to = |dtype| converted(convert, F32, dtype, 1.0, &inputs);
    assert_eq!(to(F8E4M3), [0x7e, 0x7e, 0x7e, 0x7e, 0x7e, 0xfe, 0x7f, 0x80]);
    assert_eq!(to(F8E5M2), [0x5f, 0x5f, 0x7b, 0x7b, 0x7b, 0xfb, 0x7f, 0x80]);
    assert_eq!(to(F16), [0x5f00, 0x5f44, 0x7b80, 0x7c00, 0x7c00, 0xfc00, 0x7fff, 0x8000]);
}

#[test]
fn equal_dtypes_keep_every_bit() {
    for dtype in [F16, BF16, F8E4M3, F8E5M2] {
        assert!(converted(convert, dtype, dtype, 3.0, &samples(dtype)) == samples(dtype), "{dtype}");
    }
}

#[test]
fn any_alignment_and_length_writes_its_own_bytes_only() {
    let mut rng = fastrand::Rng::with_seed(1);
    let src: Vec<u8> = (0..600).map(|_| rng.u8(..)).collect();
    for (from, to) in CASTABLE.into_iter().flat_map(|from| CASTABLE.map(|to| (from, to))) {
        let (src_size, dst_size) = (from.size() as usize, to.size() as usize);
        for count in 0..140 {
            let (src_at, dst_at) = (rng.usize(0..8), rng.usize(0..8));
            let src = &src[src_at..][..count * src_size];
            let (mut whole, mut singly) = ([0xee; 600], [0xee; 600]);
            convert(from, to, 0.5, src, &mut whole[dst_at..][..count * dst_size]);
            for (src, dst) in src.chunks(src_size).zip(singly[dst_at..].chunks_mut(dst_size)) {
                convert(from, to, 0.5, src, dst);
            }
            assert_eq!(whole, singly, "{count} of {from} to {to}");
        }
    }
}
