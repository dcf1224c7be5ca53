//! Packs and unpacks one packet on the CPU.
//!
//! A value is turned left by one bit, so that its top byte starts with the exponent. Only the exponent is coded: as its
//! side of the packet's centre, and its distance from there in unary. Every other bit is kept, in planes.

use super::bits::{Bits, ESCAPE, Portable, SPARE_BYTES, Work, write_unary};
use super::format::{Format, HEADER_BYTES, MOST_RAW_BYTES, MOST_VALUES};
#[cfg(target_arch = "x86_64")]
use super::x86::Vectors;

/// Holds any packet, and what the unary code writes past its end.
pub(crate) type Packet = [u8; HEADER_BYTES + MOST_RAW_BYTES + SPARE_BYTES];
pub(crate) const EMPTY: Packet = [0; size_of::<Packet>()];

const RAW: u8 = 1;
const CODED: u8 = 2;

#[derive(Clone, Copy)]
enum Header {
    Zeros,
    Raw,
    Coded { centre: u8, unary_words: u8, escapes: u8 },
}

impl Header {
    /// A header that no packer writes counts as zeros.
    fn read(format: &Format, bytes: [u8; HEADER_BYTES]) -> Self {
        let [kind, centre, unary_words, escapes] = bytes;
        let coded = Self::Coded { centre, unary_words, escapes };
        match kind {
            RAW => Self::Raw,
            CODED if coded.length(format) < Self::Raw.length(format) => coded,
            _ => Self::Zeros,
        }
    }

    fn write(self, format: &Format, packet: &mut Packet) -> usize {
        packet[..HEADER_BYTES].copy_from_slice(&match self {
            Self::Zeros => [0; 4],
            Self::Raw => [RAW, 0, 0, 0],
            Self::Coded { centre, unary_words, escapes } => [CODED, centre, unary_words, escapes],
        });
        self.length(format)
    }

    fn length(self, format: &Format) -> usize {
        match self {
            Self::Zeros => HEADER_BYTES,
            Self::Raw => format.longest() as usize,
            Self::Coded { unary_words, escapes, .. } => {
                let plane_bits = 8 * format.element_bytes - format.exponent_bits + 1;
                let planes = (format.values * plane_bits / 8) as usize;
                HEADER_BYTES + planes + 4 * usize::from(unary_words) + usize::from(escapes).next_multiple_of(4)
            }
        }
    }
}

/// The length of the packet that starts with `header`. It is at most the format's longest, whatever the bytes.
pub(crate) fn length(format: &Format, header: [u8; HEADER_BYTES]) -> usize {
    Header::read(format, header).length(format)
}

/// Packs `raw`, which is the format's count of values, and gives the packet's length.
pub(crate) fn pack(format: &Format, raw: &[u8], packet: &mut Packet) -> usize {
    with_best_bits(format, Pack { raw, packet, only_header: false })
}

/// The same, but it writes only the header.
pub(crate) fn measure(format: &Format, raw: &[u8], packet: &mut Packet) -> usize {
    with_best_bits(format, Pack { raw, packet, only_header: true })
}

/// Unpacks any bytes at all into the format's count of values. It reads only the first [`length`] of them.
pub(crate) fn unpack(format: &Format, packet: &Packet, raw: &mut [u8]) {
    with_best_bits(format, Unpack { packet, raw });
}

fn with_best_bits<W: Work>(format: &Format, work: W) -> W::Output {
    #[cfg(target_arch = "x86_64")]
    if let Some(wide) = Vectors::<true>::detect() {
        return wide.run(format, work);
    } else if let Some(narrow) = Vectors::<false>::detect() {
        return narrow.run(format, work);
    }
    work.run(Portable, format)
}

pub(super) struct Pack<'a> {
    pub raw: &'a [u8],
    pub packet: &'a mut Packet,
    pub only_header: bool,
}

pub(super) struct Unpack<'a> {
    pub packet: &'a Packet,
    pub raw: &'a mut [u8],
}

impl Work for Pack<'_> {
    type Output = usize;

    #[inline(always)]
    fn run_as<const BYTES: usize, const EXPONENT: u32>(self, bits: impl Bits, format: &Format) -> usize {
        assert_eq!(self.raw.len() as u64, format.raw_bytes());
        pack_as::<BYTES, EXPONENT>(bits, format, self)
    }
}

impl Work for Unpack<'_> {
    type Output = ();

    #[inline(always)]
    fn run_as<const BYTES: usize, const EXPONENT: u32>(self, bits: impl Bits, format: &Format) {
        assert_eq!(self.raw.len() as u64, format.raw_bytes());
        unpack_as::<BYTES, EXPONENT>(bits, format, self.packet, self.raw);
    }
}

/// The indexes of the distances that are escapes, in order.
#[inline(always)]
fn each_escape(bits: impl Bits, distances: &[u8], mut visit: impl FnMut(usize)) {
    for (group, distances) in distances.as_chunks().0.iter().enumerate() {
        let mut escapes = bits.find_escapes(distances);
        while escapes != 0 {
            visit(32 * group + escapes.trailing_zeros() as usize);
            escapes &= escapes - 1;
        }
    }
}

/// Byte `index` of a value, once that is turned left by one bit.
#[inline(always)]
fn turned_byte<const BYTES: usize>(value: &[u8; BYTES], index: usize) -> u8 {
    value[index] << 1 | value[(index + BYTES - 1) % BYTES] >> 7
}

#[inline(always)]
fn pack_as<const BYTES: usize, const EXPONENT: u32>(bits: impl Bits, format: &Format, work: Pack<'_>) -> usize {
    let Pack { raw, packet, only_header } = work;
    let values = raw.as_chunks::<BYTES>().0;
    let count = values.len();
    let (mut tops, mut distances) = ([0; MOST_VALUES], [0; MOST_VALUES]);
    let (tops, distances) = (&mut tops[..count], &mut distances[..count]);
    tops.iter_mut().zip(values).for_each(|(top, value)| *top = turned_byte(value, BYTES - 1));
    let exponents = sum(tops, |top| top >> (8 - EXPONENT));
    if exponents == 0 && raw.iter().fold(0, |any, byte| any | byte) == 0 {
        return Header::Zeros.write(format, packet);
    }

    // The exponents' tail is longer below than above, so this is about their median.
    let centre = (exponents / count + 1).min((1 << EXPONENT) - 1) as u8;
    for (distance, top) in distances.iter_mut().zip(&*tops) {
        let exponent = top >> (8 - EXPONENT);
        *distance = ESCAPE.min(exponent.saturating_sub(centre) | (centre - 1).saturating_sub(exponent));
    }
    let unary_words = u8::try_from((sum(distances, |distance| distance) + count).div_ceil(32));
    let escapes = u8::try_from(sum(distances, |distance| u8::from(distance == ESCAPE)));
    let header = match (unary_words, escapes) {
        (Ok(unary_words), Ok(escapes)) => Header::Coded { centre, unary_words, escapes },
        _ => Header::Raw,
    };
    let header = if header.length(format) < Header::Raw.length(format) { header } else { Header::Raw };
    if only_header {
        return header.write(format, packet);
    }
    let Header::Coded { unary_words, .. } = header else {
        packet[HEADER_BYTES..][..raw.len()].copy_from_slice(raw);
        return Header::Raw.write(format, packet);
    };

    let mut at = HEADER_BYTES;
    for index in 0..BYTES - 1 {
        packet[at..at + count].iter_mut().zip(values).for_each(|(byte, value)| *byte = turned_byte(value, index));
        at += count;
    }
    for bit in 0..8 - EXPONENT {
        bits.gather_plane(tops, bit, &mut packet[at..at + count / 8]);
        at += count / 8;
    }
    let sides = at..at + count / 8;
    at += count / 8;
    write_unary(distances, &mut packet[at..]);
    at += 4 * usize::from(unary_words);
    each_escape(bits, distances, |index| {
        packet[at] = tops[index] >> (8 - EXPONENT);
        at += 1;
    });
    packet[at..at + 3].fill(0);
    tops.iter_mut().for_each(|top| *top = u8::from(*top >> (8 - EXPONENT) < centre));
    bits.gather_plane(tops, 0, &mut packet[sides]);
    header.write(format, packet)
}

#[inline(always)]
fn sum(bytes: &[u8], term: impl Fn(u8) -> u8) -> usize {
    // A narrow sum has more lanes, and this many terms cannot overflow it.
    let of_some = |some: &[u8]| some.iter().fold(0u16, |sum, &byte| sum.wrapping_add(term(byte).into()));
    bytes.chunks(256).map(|some| usize::from(of_some(some))).sum()
}

#[inline(always)]
fn unpack_as<const BYTES: usize, const EXPONENT: u32>(
    bits: impl Bits,
    format: &Format,
    packet: &Packet,
    raw: &mut [u8],
) {
    let body = &packet[HEADER_BYTES..];
    let (centre, unary_words, escapes) = match Header::read(format, [packet[0], packet[1], packet[2], packet[3]]) {
        Header::Zeros => return raw.fill(0),
        Header::Raw => return raw.copy_from_slice(&body[..raw.len()]),
        Header::Coded { centre, unary_words, escapes } => (centre, usize::from(unary_words), usize::from(escapes)),
    };
    let values = raw.as_chunks_mut::<BYTES>().0;
    let count = values.len();
    let (byte_planes, rest) = body.split_at((BYTES - 1) * count);
    let (bit_planes, rest) = rest.split_at((8 - EXPONENT) as usize * count / 8);
    let (sides, rest) = rest.split_at(count / 8);
    let (unary, rest) = rest.split_at(4 * unary_words);

    let (mut distances, mut tops) = ([0; MOST_VALUES + SPARE_BYTES], [0; MOST_VALUES]);
    let found = bits.read_unary(unary, count, &mut distances).min(count);
    let (distances, tops) = (&mut distances[..count], &mut tops[..count]);
    distances[found..].fill(0);
    distances.iter_mut().for_each(|distance| *distance = ESCAPE.min(*distance));
    bits.spread_plane(sides, 0, tops);
    for (top, distance) in tops.iter_mut().zip(&*distances) {
        // Below the centre every bit of the distance is flipped, which gives its negative less one.
        *top = centre.wrapping_add(distance ^ top.wrapping_neg()) << (8 - EXPONENT);
    }
    let mut escapes = rest[..escapes].iter();
    each_escape(bits, distances, |index| tops[index] = escapes.next().unwrap_or(&0) << (8 - EXPONENT));
    for (bit, plane) in (0..).zip(bit_planes.chunks(count / 8)) {
        bits.spread_plane(plane, bit, tops);
    }

    let planes: [&[u8]; BYTES] =
        std::array::from_fn(|index| if index == BYTES - 1 { &*tops } else { &byte_planes[index * count..][..count] });
    for (at, value) in values.iter_mut().enumerate() {
        *value = std::array::from_fn(|index| planes[index][at] >> 1 | planes[(index + 1) % BYTES][at] << 7);
    }
}
