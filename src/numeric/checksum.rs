//! The block checksum, specified in `docs/checksums.md`.
//!
//! It is a sum of each word times a key for its position. Being linear, it lets every layout and every thread visit
//! the bytes in the order that suits it.

use std::ops::AddAssign;

use super::mix::{MULTIPLIERS, mix, round};

/// Bytes in a pair of words, whose keys are made together.
const PAIR: usize = 16;

/// The sum over some fragments of a logical byte stream. Fragments may come in any order, but must not overlap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sum(u128);

impl Sum {
    /// A sum that a kernel computed.
    pub(crate) fn from_raw(raw: u128) -> Self {
        Self(raw)
    }

    /// Adds the fragment that starts `offset` bytes into the stream.
    #[inline]
    pub(crate) fn add(&mut self, offset: u64, bytes: &[u8]) {
        let mut pair = offset / PAIR as u64;
        let skip = offset as usize % PAIR;
        let (head, rest) = bytes.split_at(bytes.len().min((PAIR - skip) % PAIR));
        let (body, tail) = rest.as_chunks::<PAIR>();
        let mut sum = self.0;
        if !head.is_empty() {
            sum = sum.wrapping_add(term(pair, padded(head) << (8 * skip)));
            pair += 1;
        }
        for words in body {
            sum = sum.wrapping_add(term(pair, u128::from_le_bytes(*words)));
            pair += 1;
        }
        if !tail.is_empty() {
            sum = sum.wrapping_add(term(pair, padded(tail)));
        }
        self.0 = sum;
    }

    /// The checksum of a stream of `length` bytes.
    pub(crate) fn finish(self, length: u64) -> u64 {
        mix(mix(mix(!length) ^ self.0 as u64) ^ (self.0 >> 64) as u64)
    }
}

impl AddAssign for Sum {
    fn add_assign(&mut self, other: Self) {
        self.0 = self.0.wrapping_add(other.0);
    }
}

/// The keys of words `2 * pair` and `2 * pair + 1`. Neither is ever zero.
#[inline(always)]
pub(super) fn keys(pair: u64) -> [u64; 2] {
    let first = mix(pair + 1);
    [first, round(first, MULTIPLIERS[0])]
}

#[inline(always)]
fn term(pair: u64, words: u128) -> u128 {
    let [low, high] = keys(pair).map(u128::from);
    (u128::from(words as u64) * low).wrapping_add((words >> 64) * high)
}

/// Fewer than 16 bytes as a little-endian number.
fn padded(bytes: &[u8]) -> u128 {
    bytes.iter().rev().fold(0, |words, &byte| words << 8 | u128::from(byte))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn checksum(bytes: &[u8]) -> u64 {
        let mut sum = Sum::default();
        sum.add(0, bytes);
        sum.finish(bytes.len() as u64)
    }

    fn random(seed: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        bytes
    }

    fn flipped(bytes: &[u8], bits: &[usize]) -> u64 {
        let mut bytes = bytes.to_vec();
        bits.iter().for_each(|bit| bytes[bit / 8] ^= 1 << (bit % 8));
        checksum(&bytes)
    }

    /// Checks that no two values are equal, and that each half collides as often as random 32-bit numbers would.
    fn assert_spread(values: &[u64]) {
        let repeats = |part: fn(u64) -> u64| {
            let mut parts: Vec<_> = values.iter().map(|&value| part(value)).collect();
            parts.sort_unstable();
            parts.windows(2).filter(|pair| pair[0] == pair[1]).count() as f64
        };
        assert_eq!(repeats(|value| value), 0.0);
        let expected = (values.len() as f64).powi(2) / 2f64.powi(33);
        for found in [repeats(|value| value >> 32), repeats(|value| value & 0xffff_ffff)] {
            assert!((found - expected).abs() < 5.0 * expected.sqrt() + 2.0, "{found} collisions, not {expected}");
        }
    }

    /// The values come from the Python reference in the manual.
    #[test]
    fn matches_the_published_vectors() {
        let counting: Vec<u8> = (0..65_536).map(|i| (i % 251) as u8).collect();
        let inputs: [&[u8]; 6] = [b"", &[0], b"kvferry", &[0; 4096], &[0xff; 4096], &counting];
        let published = [
            0x7770_96c4_c112_75f7,
            0x7483_543a_aa6a_8088,
            0x4292_399e_3de8_e470,
            0x5969_2c8f_845a_639c,
            0x766b_9e0a_a0db_ad07,
            0x4d42_c9e5_6340_8abe,
        ];
        assert_eq!(inputs.map(checksum), published);
    }

    #[test]
    fn fragments_add_up_in_any_order() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let bytes = random(seed, rng.usize(0..600));
            let mut cuts: Vec<_> = (0..rng.usize(0..80)).map(|_| rng.usize(0..=bytes.len())).collect();
            cuts.extend([0, bytes.len()]);
            cuts.sort_unstable();
            let mut fragments: Vec<_> = cuts.windows(2).collect();
            rng.shuffle(&mut fragments);
            let mut sums = [Sum::default(); 2];
            fragments.iter().for_each(|cut| sums[rng.usize(0..2)].add(cut[0] as u64, &bytes[cut[0]..cut[1]]));
            let mut total = Sum::from_raw(sums[0].0);
            total += sums[1];
            assert_eq!(total.finish(bytes.len() as u64), checksum(&bytes), "seed {seed}");
        }
    }

    #[test]
    fn offsets_are_64_bits_wide() {
        let at = |offset| {
            let mut sum = Sum::default();
            sum.add(offset, b"the same bytes");
            sum.finish(u64::MAX)
        };
        assert_spread(&(4..64).map(|bit| at(1 << bit)).chain([at(0)]).collect::<Vec<_>>());
    }

    #[test]
    fn each_input_bit_flips_each_output_bit_half_the_time() {
        const TRIALS: u64 = 2048;
        let mut flips = [[0u32; 64]; 40 * 8];
        for seed in 0..TRIALS {
            let bytes = random(seed, 40);
            let before = checksum(&bytes);
            for (bit, row) in flips.iter_mut().enumerate() {
                let change = before ^ flipped(&bytes, &[bit]);
                row.iter_mut().enumerate().for_each(|(out, count)| *count += (change >> out & 1) as u32);
            }
        }
        let sigma = (TRIALS as f64).sqrt() / 2.0;
        let scores: Vec<_> = flips.iter().flatten().map(|&n| (f64::from(n) - TRIALS as f64 / 2.0) / sigma).collect();
        let worst = scores.iter().fold(0f64, |worst, score| worst.max(score.abs()));
        let variance = scores.iter().map(|score| score * score).sum::<f64>() / scores.len() as f64;
        assert!(worst < 5.5 && (variance - 1.0).abs() < 0.05, "worst {worst} sigma, variance {variance}");
    }

    #[test]
    fn no_two_flips_of_one_or_two_bits_collide() {
        for bytes in [vec![0; 128], vec![0xff; 128], random(1, 128)] {
            let mut values = vec![checksum(&bytes)];
            for first in 0..1024 {
                values.push(flipped(&bytes, &[first]));
                values.extend((0..first).map(|second| flipped(&bytes, &[first, second])));
            }
            assert_spread(&values);
        }
    }

    /// A sum kept modulo 2^64 would miss half of these, where both sign bits are the top bits of words.
    #[test]
    fn any_two_flipped_sign_bits_change_it() {
        let bytes = random(2, 1024);
        let mut values = vec![checksum(&bytes)];
        for first in 0..512 {
            values.extend((0..first).map(|second| flipped(&bytes, &[first * 16 + 15, second * 16 + 15])));
        }
        assert_spread(&values);
    }

    #[test]
    fn swapped_elements_words_heads_and_tokens_change_it() {
        for unit in [2, 8, 16, 256, 2048] {
            let bytes = random(3, unit * 48);
            let mut values = vec![checksum(&bytes)];
            for (first, second) in (0..48).flat_map(|first| (0..first).map(move |second| (first, second))) {
                let mut swapped = bytes.clone();
                (0..unit).for_each(|i| swapped.swap(first * unit + i, second * unit + i));
                values.push(checksum(&swapped));
            }
            assert_spread(&values);
        }
    }

    #[test]
    fn trailing_zeros_change_it() {
        assert_spread(&(0..2000).map(|length| checksum(&vec![0; length])).collect::<Vec<_>>());
    }

    /// Two equal keys would hide a swap of their words.
    #[test]
    fn the_keys_of_a_large_block_all_differ() {
        let keys: Vec<_> = (0..(16 << 20) / PAIR as u64).flat_map(keys).collect();
        assert!(!keys.contains(&0));
        assert_spread(&keys);
        let steps: HashSet<_> = keys[..100_000].windows(2).map(|pair| pair[1].wrapping_sub(pair[0])).collect();
        assert_eq!(steps.len(), 99_999, "equal steps would hide a pair of opposite changes");
    }
}
