//! The codec's steps in the vector instructions of x86-64.

use std::arch::x86_64::*;

use super::bits::{Bits, ESCAPE, ONES, Portable, SPARE_BYTES, Work};
use super::format::{Format, MOST_VALUES};

/// Asks for memory that need not exist to be brought into the cache.
pub(super) fn prefetch(start: *const u8, bytes: u64) {
    for offset in (0..bytes as usize).step_by(64) {
        // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(offset).cast()) };
    }
}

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

    /// It gathers the place of each one, modulo 256, and takes their differences.
    #[inline(always)]
    fn read_unary(self, code: &[u8], count: usize, distances: &mut [u8]) -> usize {
        let (words, rest) = code.as_chunks();
        // Only a word of zeros, which no packer writes, can put two ones 256 places apart.
        if !WIDE || words.iter().fold(false, |any, &word| any | (word == [0; 8])) {
            return Portable.read_unary(code, count, distances);
        }
        let last_word = rest.first_chunk().map(|&half| u32::from_le_bytes(half).into());
        // A one is taken to come just before the code.
        let (mut ends, mut found) = ([u8::MAX; 1 + MOST_VALUES + SPARE_BYTES], 0);
        let mut places: [u8; 64] = std::array::from_fn(|place| place as u8);
        for word in words.iter().map(|&word| u64::from_le_bytes(word)).chain(last_word) {
            if found >= count {
                break;
            }
            // SAFETY: `self` proves the instructions, and each range is one vector.
            unsafe {
                let all = _mm512_loadu_si512(places.as_ptr().cast());
                _mm512_storeu_si512(
                    ends[1 + found..][..64].as_mut_ptr().cast(),
                    _mm512_mask_compress_epi8(all, word, all),
                );
                _mm512_storeu_si512(places.as_mut_ptr().cast(), _mm512_add_epi8(all, _mm512_set1_epi8(64)));
            }
            found += word.count_ones() as usize;
        }
        for ((distance, earlier), end) in distances[..count].iter_mut().zip(&ends).zip(&ends[1..]) {
            *distance = end.wrapping_sub(*earlier).wrapping_sub(1);
        }
        found
    }
}
