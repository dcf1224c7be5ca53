//! Strings of bits, lowest first: planes with a bit for each value, and the unary code of distances.

use super::format::Format;

/// This distance stands for any exponent that is further from the centre.
pub(super) const ESCAPE: u8 = 7;
/// What a function may write past the end of its output.
pub(super) const SPARE_BYTES: usize = 64;
pub(super) const ONES: u64 = 0x0101_0101_0101_0101;

/// The steps that a compiler does not turn into vector instructions by itself. Values come in multiples of 32.
///
/// Each is inlined into a function that is compiled for the instructions of its implementation.
pub(super) trait Bits: Copy {
    /// Fills `plane` with one bit of each byte.
    #[inline(always)]
    fn gather_plane(self, bytes: &[u8], bit: u32, plane: &mut [u8]) {
        for (eight, gathered) in bytes.as_chunks().0.iter().zip(plane) {
            *gathered = ((u64::from_le_bytes(*eight) >> bit & ONES).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
        }
    }

    /// Sets one bit of each byte where `plane` has its bit set.
    #[inline(always)]
    fn spread_plane(self, plane: &[u8], bit: u32, bytes: &mut [u8]) {
        for (&gathered, eight) in plane.iter().zip(bytes.as_chunks_mut().0) {
            let own_bits = (u64::from(gathered) * ONES) & 0x8040_2010_0804_0201;
            let is_set = (own_bits + 0x7f * ONES) >> 7 & ONES;
            *eight = (u64::from_le_bytes(*eight) | is_set << bit).to_le_bytes();
        }
    }

    /// A bit for each distance that is an escape.
    #[inline(always)]
    fn find_escapes(self, distances: &[u8; 32]) -> u32 {
        let mut found = [0; 4];
        // No distance is above 7, so only an escape carries into bit 3.
        self.gather_plane(&distances.map(|distance| distance + 1), 3, &mut found);
        u32::from_le_bytes(found)
    }

    /// The unary code of eight distances, and its length.
    #[inline(always)]
    fn unary_of(self, distances: [u8; 8]) -> (u64, u32) {
        // Each byte of the product sums the distances up to its own, and the ones before it add to that.
        let ends = (u64::from_le_bytes(distances).wrapping_mul(ONES) + 0x0706_0504_0302_0100).to_le_bytes();
        (ends.iter().fold(0, |code, end| code | 1 << end), u32::from(ends[7]) + 1)
    }

    /// Writes each distance as that many zeros and a one, and then zeros to the end of a word.
    #[inline(always)]
    fn write_unary(self, distances: &[u8], code: &mut [u8]) {
        let (mut at, mut pending, mut pending_bits) = (0, 0u64, 0);
        for &eight in distances.as_chunks().0 {
            let (bits, length) = self.unary_of(eight);
            let joined = pending | bits << pending_bits;
            code[at..at + 8].copy_from_slice(&joined.to_le_bytes());
            let is_full = pending_bits + length >= 64;
            pending = std::hint::select_unpredictable(is_full, bits >> 1 >> (63 - pending_bits), joined);
            at += 8 * usize::from(is_full);
            pending_bits = (pending_bits + length) % 64;
        }
        code[at..at + 8].copy_from_slice(&pending.to_le_bytes());
    }

    /// Writes the zeros before each of the first `count` ones, or more than an escape's if there are more. It gives how
    /// many ones there were, or at least `count`.
    #[inline(always)]
    fn read_unary(self, code: &[u8], count: usize, distances: &mut [u8]) -> usize {
        let (mut at, mut carried) = (0, 0);
        for &byte in code {
            if at >= count {
                break;
            }
            let runs = &RUNS[usize::from(byte)];
            distances[at..at + 8].copy_from_slice(&(runs.zeros + u64::from(carried)).to_le_bytes());
            at += usize::from(runs.ones);
            carried = runs.left_over;
        }
        at
    }
}

/// Work that is compiled for each dtype and each set of instructions.
pub(super) trait Work: Sized {
    type Output;

    fn run_as<const BYTES: usize, const EXPONENT: u32>(self, bits: impl Bits, format: &Format) -> Self::Output;

    #[inline(always)]
    fn run(self, bits: impl Bits, format: &Format) -> Self::Output {
        match (format.element_bytes, format.exponent_bits) {
            (1, 4) => self.run_as::<1, 4>(bits, format),
            (1, _) => self.run_as::<1, 5>(bits, format),
            (2, 5) => self.run_as::<2, 5>(bits, format),
            (2, _) => self.run_as::<2, 8>(bits, format),
            _ => self.run_as::<4, 8>(bits, format),
        }
    }
}

/// For any processor.
#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Bits for Portable {}

/// What one byte of the unary code says.
#[derive(Clone, Copy)]
struct Runs {
    /// The zeros before each of its ones, a byte for each.
    zeros: u64,
    ones: u8,
    /// The zeros after its last one.
    left_over: u8,
}

static RUNS: [Runs; 256] = {
    let mut table = [Runs { zeros: 0, ones: 0, left_over: 0 }; 256];
    let mut step = 0;
    while step < 256 * 8 {
        let (byte, bit) = (step / 8, step % 8);
        let runs = &mut table[byte];
        if byte >> bit & 1 == 1 {
            runs.zeros |= (runs.left_over as u64) << (8 * runs.ones);
            (runs.ones, runs.left_over) = (runs.ones + 1, 0);
        } else {
            runs.left_over += 1;
        }
        step += 1;
    }
    table
};
