//! Strings of bits, lowest first: planes with a bit for each value, and the unary code of distances.

use super::format::Format;

/// This distance stands for any exponent that is further from the centre.
pub(super) const ESCAPE: u8 = 7;
/// What a function may write past the end of its output.
pub(super) const SPARE_BYTES: usize = 64;
pub(super) const ONES: u64 = 0x0101_0101_0101_0101;
const LOW_HALF: u64 = 0xffff_ffff;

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

/// Writes each distance as that many zeros and a one, and then zeros to the end of a word.
#[inline(always)]
pub(super) fn write_unary(distances: &[u8], code: &mut [u8]) {
    let mut writer = BitWriter::new(code);
    let (batches, rest) = distances.as_chunks::<256>();
    for batch in batches {
        append_unary::<256, 64, 32>(batch, &mut writer);
    }
    for batch in rest.as_chunks::<32>().0 {
        append_unary::<32, 8, 4>(batch, &mut writer);
    }
    writer.finish();
}

/// The codes of four and then of eight distances become vector instructions, and leave the writer one step for sixteen.
#[inline(always)]
fn append_unary<const COUNT: usize, const FOURS: usize, const EIGHTS: usize>(
    distances: &[u8; COUNT],
    writer: &mut BitWriter<'_>,
) {
    let (mut fours, mut four_lengths) = ([[0; 4]; FOURS], [[0; 4]; FOURS]);
    for ((&four, bits), length) in distances.as_chunks().0.iter().zip(&mut fours).zip(&mut four_lengths) {
        // Each byte of the product sums the distances up to its own, and the ones before it add to that.
        let ends = u32::from_le_bytes(four).wrapping_mul(0x0101_0101) + 0x0302_0100;
        let one = |byte: u32| 1u32.wrapping_shl(ends >> (8 * byte));
        (*bits, *length) = ((one(0) | one(1) | one(2) | one(3)).to_le_bytes(), ((ends >> 24) + 1).to_le_bytes());
    }
    let (mut eights, mut lengths) = ([0; EIGHTS], [0; EIGHTS]);
    let pairs = fours.as_flattened().as_chunks().0.iter().zip(four_lengths.as_flattened().as_chunks().0);
    for (((&two, &two_lengths), bits), length) in pairs.zip(&mut eights).zip(&mut lengths) {
        let (two, two_lengths) = (u64::from_le_bytes(two), u64::from_le_bytes(two_lengths));
        *bits = two & LOW_HALF | (two >> 32).wrapping_shl(two_lengths as u32);
        *length = (two_lengths & LOW_HALF) + (two_lengths >> 32);
    }
    for (&[first, second], &[first_length, second_length]) in eights.as_chunks().0.iter().zip(lengths.as_chunks().0) {
        // Real distances nearly always make a code this short.
        if first_length + second_length <= BitWriter::SHORT {
            writer.append_short(first | second << first_length, first_length + second_length);
        } else {
            writer.append(first, first_length);
            writer.append(second, second_length);
        }
    }
}

/// Appends to a string of bits without a branch.
struct BitWriter<'a> {
    bytes: &'a mut [u8],
    /// The byte that is being filled, what it holds, and how many bits that is.
    at: usize,
    pending: u64,
    pending_bits: u64,
}

impl<'a> BitWriter<'a> {
    /// The most bits that fit in a word beside those of a byte that is not full.
    const SHORT: u64 = 56;

    fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, at: 0, pending: 0, pending_bits: 0 }
    }

    #[inline(always)]
    fn append_short(&mut self, bits: u64, length: u64) {
        let (joined, joined_bits) = (self.pending | bits << self.pending_bits, self.pending_bits + length);
        self.bytes[self.at..][..8].copy_from_slice(&joined.to_le_bytes());
        self.at += joined_bits as usize / 8;
        (self.pending, self.pending_bits) = (joined >> (joined_bits / 8 * 8), joined_bits % 8);
    }

    #[inline(always)]
    fn append(&mut self, bits: u64, length: u64) {
        self.append_short(bits & LOW_HALF, length.min(32));
        self.append_short(bits >> 32, length.saturating_sub(32));
    }

    /// Writes zeros up to the end of a word, and beyond.
    #[inline(always)]
    fn finish(mut self) {
        self.append_short(0, 0);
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
