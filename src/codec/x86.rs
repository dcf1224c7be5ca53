//! The codec's steps in the vector instructions of x86-64.

use std::arch::x86_64::*;

use super::bits::{Bits, ESCAPE, ONES, Portable, Work};
use super::format::Format;

/// Proof that the processor has AVX2 and BMI2, and with `WIDE` also AVX-512 up to VBMI2.
#[derive(Clone, Copy)]
pub(super) struct Vectors<const WIDE: bool>(());

impl<const WIDE: bool> Vectors<WIDE> {
    pub fn detect() -> Option<Self> {
        let has_narrow = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("lzcnt")
            && is_x86_feature_detected!("popcnt");
        let has_wide = is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2");
        (has_narrow && (has_wide || !WIDE)).then_some(Self(()))
    }

    /// Runs `work`, compiled for these instructions.
    pub fn run<W: Work>(self, format: &Format, work: W) -> W::Output {
        #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,popcnt")]
        fn narrow<W: Work>(bits: impl Bits, format: &Format, work: W) -> W::Output {
            work.run(bits, format)
        }
        #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,popcnt,avx512vl,avx512vbmi,avx512vbmi2")]
        fn wide<W: Work>(bits: impl Bits, format: &Format, work: W) -> W::Output {
            work.run(bits, format)
        }
        // SAFETY: `self` proves that the processor has them.
        unsafe { if WIDE { wide(self, format, work) } else { narrow(self, format, work) } }
    }
}

impl<const WIDE: bool> Bits for Vectors<WIDE> {
    #[inline(always)]
    fn gather_plane(self, bytes: &[u8], bit: u32, plane: &mut [u8]) {
        for (group, gathered) in bytes.as_chunks::<32>().0.iter().zip(plane.as_chunks_mut().0) {
            // SAFETY: `self` proves the instructions, and the group is one vector.
            *gathered = unsafe {
                let group = _mm256_loadu_si256(group.as_ptr().cast());
                _mm256_movemask_epi8(_mm256_sll_epi64(group, _mm_cvtsi32_si128(7 - bit as i32))).to_le_bytes()
            };
        }
    }

    #[inline(always)]
    fn spread_plane(self, plane: &[u8], bit: u32, bytes: &mut [u8]) {
        const EACH: i64 = ONES as i64;
        for (&gathered, group) in plane.as_chunks().0.iter().zip(bytes.as_chunks_mut::<32>().0) {
            // SAFETY: `self` proves the instructions, and the group is one vector.
            unsafe {
                let own_bytes = _mm256_setr_epi64x(0, EACH, 2 * EACH, 3 * EACH);
                let own_bits = _mm256_set1_epi64x(0x8040_2010_0804_0201u64 as i64);
                let spread = _mm256_shuffle_epi8(_mm256_set1_epi32(i32::from_le_bytes(gathered)), own_bytes);
                let is_set = _mm256_cmpeq_epi8(_mm256_and_si256(spread, own_bits), own_bits);
                let (place, set) = (group.as_mut_ptr().cast(), _mm256_and_si256(is_set, _mm256_set1_epi8(1 << bit)));
                _mm256_storeu_si256(place, _mm256_or_si256(_mm256_loadu_si256(place), set));
            }
        }
    }

    #[inline(always)]
    fn find_escapes(self, distances: &[u8; 32]) -> u32 {
        // SAFETY: `self` proves the instructions, and the distances are one vector.
        unsafe {
            let distances = _mm256_loadu_si256(distances.as_ptr().cast());
            _mm256_movemask_epi8(_mm256_cmpeq_epi8(distances, _mm256_set1_epi8(ESCAPE as i8))) as u32
        }
    }

    #[inline(always)]
    fn unary_of(self, distances: [u8; 8]) -> (u64, u32) {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let powers = _mm_cvtsi64_si128(0x8040_2010_0804_0201u64 as i64);
            let ones = _mm_cvtsi128_si64(_mm_shuffle_epi8(powers, _mm_cvtsi64_si128(i64::from_le_bytes(distances))));
            let codes = ones as u64 | (ones as u64 - ONES);
            (_pext_u64(ones as u64, codes), codes.count_ones())
        }
    }

    #[inline(always)]
    fn read_unary(self, code: &[u8], count: usize, distances: &mut [u8]) -> usize {
        if !WIDE {
            return Portable.read_unary(code, count, distances);
        }
        let (places, after): ([u8; 64], [u8; 64]) =
            (std::array::from_fn(|place| place as u8), std::array::from_fn(|place| place.wrapping_sub(1) as u8));
        let (words, rest) = code.as_chunks();
        let last_word = rest.first_chunk().map(|&half| u32::from_le_bytes(half).into());
        let (mut at, mut carried) = (0, 0);
        for word in words.iter().map(|&word| u64::from_le_bytes(word)).chain(last_word) {
            if at >= count {
                break;
            }
            // SAFETY: `self` proves the instructions, and each range is one vector.
            unsafe {
                let [places, after] = [&places, &after].map(|bytes| _mm512_loadu_si512(bytes.as_ptr().cast()));
                let ends = _mm512_maskz_compress_epi8(word, places);
                let earlier = _mm512_mask_permutexvar_epi8(_mm512_set1_epi8(!carried), !1, after, ends);
                let zeros = _mm512_add_epi8(_mm512_sub_epi8(ends, earlier), _mm512_set1_epi8(-1));
                _mm512_storeu_si512(distances[at..at + 64].as_mut_ptr().cast(), zeros);
            }
            at += word.count_ones() as usize;
            carried = word.leading_zeros() as i8;
        }
        at
    }
}
