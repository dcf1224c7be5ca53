//! Fill patterns, as functions of a virtual address that the planner chooses.

use super::mix::mix;

/// What a fill writes, and what a verify expects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pattern {
    /// This byte everywhere.
    Constant(u8),
    /// `(block + layer + offset) % 256`, where `offset` counts the payload bytes of one (block, layer, kv) region in
    /// address order.
    Sequence,
    /// Bytes that depend on this seed and on their logical coordinates alone, so two layouts filled alike are equal.
    /// They are not fit for secrets.
    Random(u64),
}

impl Pattern {
    /// The byte at virtual address `at`.
    pub(crate) fn byte(self, at: u64) -> u8 {
        match self {
            Self::Constant(byte) => byte,
            Self::Sequence => at as u8,
            Self::Random(seed) => random_word(seed, at / 8).to_le_bytes()[at as usize % 8],
        }
    }

    /// Writes the bytes from virtual address `at` on.
    pub(crate) fn write(self, at: u64, out: &mut [u8]) {
        match self {
            Self::Constant(byte) => out.fill(byte),
            Self::Sequence => out.iter_mut().enumerate().for_each(|(i, byte)| *byte = (at as u8).wrapping_add(i as u8)),
            Self::Random(seed) => write_random(seed, at, out),
        }
    }

    /// How many of `bytes`, which start at virtual address `at`, differ from the pattern.
    pub(crate) fn count_wrong(self, mut at: u64, bytes: &[u8]) -> u64 {
        let mut room = [0; 256];
        let mut wrong = 0;
        for found in bytes.chunks(room.len()) {
            let expected = &mut room[..found.len()];
            self.write(at, expected);
            if found != expected {
                wrong += found.iter().zip(expected).filter(|(found, expected)| found != expected).count() as u64;
            }
            at += found.len() as u64;
        }
        wrong
    }
}

/// Bytes `8 * word` to `8 * word + 7` of the random pattern, little-endian.
#[inline(always)]
pub(super) fn random_word(seed: u64, word: u64) -> u64 {
    mix(mix(!seed).wrapping_add(word))
}

fn write_random(seed: u64, at: u64, out: &mut [u8]) {
    let skip = at as usize % 8;
    let (head, rest) = out.split_at_mut(out.len().min((8 - skip) % 8));
    let (body, tail) = rest.as_chunks_mut::<8>();
    let mut word = at / 8;
    let mut next = || {
        word += 1;
        random_word(seed, word - 1).to_le_bytes()
    };
    if !head.is_empty() {
        head.copy_from_slice(&next()[skip..skip + head.len()]);
    }
    body.fill_with(&mut next);
    if !tail.is_empty() {
        tail.copy_from_slice(&next()[..tail.len()]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATTERNS: [Pattern; 3] = [Pattern::Constant(0xa5), Pattern::Sequence, Pattern::Random(7)];

    fn written(pattern: Pattern, at: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0xee; length];
        pattern.write(at, &mut bytes);
        bytes
    }

    /// The random bytes come from the Python reference in the manual.
    #[test]
    fn known_bytes() {
        assert_eq!(written(Pattern::Constant(9), 5, 3), [9, 9, 9]);
        assert_eq!(written(Pattern::Sequence, 510, 4), [254, 255, 0, 1]);
        assert_eq!(written(Pattern::Random(7), 0, 10), [41, 192, 106, 183, 69, 83, 225, 147, 124, 130]);
    }

    #[test]
    fn runs_agree_with_single_bytes_at_every_alignment() {
        for pattern in PATTERNS {
            for at in (0..17).chain((1 << 40) - 9..(1 << 40) + 1) {
                for length in (0..26).chain([700]) {
                    let expected: Vec<_> = (at..at + length).map(|at| pattern.byte(at)).collect();
                    assert_eq!(written(pattern, at, length as usize), expected, "{pattern:?} at {at}");
                }
            }
        }
    }

    #[test]
    fn counts_each_wrong_byte() {
        for pattern in PATTERNS {
            let mut bytes = written(pattern, 3, 1000);
            assert_eq!(pattern.count_wrong(3, &bytes), 0);
            [0, 1, 255, 256, 999].into_iter().for_each(|i| bytes[i] ^= 0x10);
            assert_eq!(pattern.count_wrong(3, &bytes), 5, "{pattern:?}");
        }
    }

    #[test]
    fn nearby_seeds_and_far_addresses_share_no_words() {
        let starts = (0..64).flat_map(|seed| [(seed, 0), (seed, 1 << 32), (seed, 1 << 35)]);
        let bytes: Vec<_> = starts.flat_map(|(seed, at)| written(Pattern::Random(seed), at, 4096)).collect();
        let words: std::collections::HashSet<_> = bytes.chunks(8).collect();
        assert_eq!(words.len(), bytes.len() / 8);
    }
}
