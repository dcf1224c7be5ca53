//! A packed pool's memory, read and written by the offsets that its values would have unpacked.
//!
//! Two transfers may name the same block at once, so the memory is never borrowed as a slice.

use std::ops::Range;
use std::ptr::{copy_nonoverlapping, write_bytes};

use super::format::{Areas, Format, HEADER_BYTES, MOST_RAW_BYTES};
use super::packet::{self, EMPTY, Packet};

pub(crate) struct Packets {
    areas: Areas,
    base: *mut u8,
    /// The one that was last fetched or packed.
    packet: Packet,
    /// Its values, where only some are wanted.
    raw: [u8; MOST_RAW_BYTES],
}

/// The part of a range of bytes that one packet holds.
struct Share {
    packet: u64,
    in_packet: Range<usize>,
    in_range: Range<usize>,
    /// Whether the packet has no other values, apart from its filling.
    is_whole: bool,
}

fn shares(areas: Areas, offset: u64, bytes: usize) -> impl Iterator<Item = Share> {
    let Areas { format, sheet_bytes, .. } = areas;
    assert!(offset + bytes as u64 <= areas.extents.iter().product::<u64>() * sheet_bytes);
    let mut done = 0;
    std::iter::from_fn(move || {
        let (sheet, in_sheet) = ((offset + done as u64) / sheet_bytes, (offset + done as u64) % sheet_bytes);
        let (packet, start) = (in_sheet / format.raw_bytes(), (in_sheet % format.raw_bytes()) as usize);
        let held = format.raw_bytes().min(sheet_bytes - packet * format.raw_bytes()) as usize;
        let count = (held - start).min(bytes - done);
        done += count;
        (count > 0).then_some(Share {
            packet: sheet * format.packets + packet,
            in_packet: start..start + count,
            in_range: done - count..done,
            is_whole: count == held,
        })
    })
}

impl Packets {
    /// # Safety
    /// `base` must be the address of the areas' bytes, which stay readable, and writable if anything is written.
    pub unsafe fn new(areas: Areas, base: u64) -> Self {
        Self { areas, base: base as *mut u8, packet: EMPTY, raw: [0; MOST_RAW_BYTES] }
    }

    /// Unpacks the bytes from `offset` on.
    pub fn read(&mut self, offset: u64, bytes: &mut [u8]) {
        let (format, whole) = (self.areas.format, self.areas.format.raw_bytes() as usize);
        for share in shares(self.areas, offset, bytes.len()) {
            self.fetch(share.packet);
            if share.in_packet.len() == whole {
                packet::unpack(&format, &self.packet, &mut bytes[share.in_range]);
            } else {
                packet::unpack(&format, &self.packet, &mut self.raw[..whole]);
                bytes[share.in_range].copy_from_slice(&self.raw[share.in_packet]);
            }
        }
    }

    /// Packs bytes from `offset` on. It holds what `lock` gives while it changes a packet that has other values too.
    pub fn write<Guard>(&mut self, offset: u64, bytes: &[u8], lock: impl Fn() -> Guard) {
        let (format, whole) = (self.areas.format, self.areas.format.raw_bytes() as usize);
        for share in shares(self.areas, offset, bytes.len()) {
            let (mut raw, _guard) = (&bytes[share.in_range], (!share.is_whole).then(&lock));
            if raw.len() < whole {
                if share.is_whole {
                    self.raw[..whole].fill(0);
                } else {
                    self.fetch(share.packet);
                    packet::unpack(&format, &self.packet, &mut self.raw[..whole]);
                }
                self.raw[share.in_packet].copy_from_slice(raw);
                raw = &self.raw[..whole];
            }
            let length = packet::pack(&format, raw, &mut self.packet);
            self.store(share.packet, length);
        }
    }

    /// Copies the packets of whole sheets, as they are, from a pool of the same format.
    pub fn copy_from(&mut self, offset: u64, src: &Self, src_offset: u64, bytes: usize) {
        assert_eq!((self.areas.format, self.areas.sheet_bytes), (src.areas.format, src.areas.sheet_bytes));
        for (to, from) in shares(self.areas, offset, bytes).zip(shares(src.areas, src_offset, bytes)) {
            assert!(to.is_whole && from.is_whole);
            let length = src.fetch_into(from.packet, &mut self.packet);
            self.store(to.packet, length);
        }
    }

    /// The room that the sheets in this range of unpacked bytes take.
    pub fn stored_bytes(&self, offset: u64, bytes: usize) -> u64 {
        self.lengths(offset, bytes).map(|length| self.areas.format.stored_bytes(length)).sum()
    }

    /// The length of each of their packets.
    pub fn lengths(&self, offset: u64, bytes: usize) -> impl Iterator<Item = usize> {
        shares(self.areas, offset, bytes).map(|share| {
            // SAFETY: the packet is one of the areas', and starts with a header.
            let header = unsafe { self.places(share.packet)[0].cast::<[u8; HEADER_BYTES]>().read() };
            packet::length(&self.areas.format, header)
        })
    }

    fn places(&self, packet: u64) -> [*mut u8; 2] {
        self.areas.places(packet).map(|offset| self.base.wrapping_add(offset as usize))
    }

    fn fetch(&mut self, number: u64) {
        let (format, places) = (self.areas.format, self.places(number));
        // SAFETY: `shares` gives only the areas' packets.
        unsafe { fetch(&format, places, &mut self.packet) };
    }

    fn fetch_into(&self, number: u64, packet: &mut Packet) -> usize {
        // SAFETY: likewise.
        unsafe { fetch(&self.areas.format, self.places(number), packet) }
    }

    fn store(&self, number: u64, length: usize) {
        let (room, [primary, overflow]) = (self.areas.format.primary_bytes() as usize, self.places(number));
        let first = length.min(room);
        // SAFETY: `shares` gives only the areas' packets, and the two places together hold the longest.
        unsafe {
            copy_nonoverlapping(self.packet.as_ptr(), primary, first);
            write_bytes(primary.add(first), 0, room - first);
            copy_nonoverlapping(self.packet.as_ptr().add(first), overflow, length - first);
        }
    }
}

/// Copies a packet, and gives its length.
///
/// # Safety
/// The places must be readable, and of the format's sizes.
unsafe fn fetch(format: &Format, [primary, overflow]: [*mut u8; 2], packet: &mut Packet) -> usize {
    let room = format.primary_bytes() as usize;
    // SAFETY: the caller vouches for the places, and no header gives a length that they or the packet cannot hold.
    unsafe {
        copy_nonoverlapping(primary, packet.as_mut_ptr(), room);
        let length = packet::length(format, [packet[0], packet[1], packet[2], packet[3]]);
        copy_nonoverlapping(overflow, packet.as_mut_ptr().add(room), length.saturating_sub(room));
        length
    }
}
