//! A packed pool's memory, read and written by the offsets that its values would have unpacked.
//!
//! Two transfers may name the same block at once, so the memory is never borrowed as a slice.

use std::ops::Range;
use std::ptr::copy_nonoverlapping;
use std::sync::Arc;

use super::format::{Areas, HEADER_BYTES, Keeping, MOST_RAW_BYTES};
use super::granules::Granules;
use super::packet::{self, EMPTY, Packet};

/// Copies so many bytes from a source to a destination.
pub(crate) type CopyBytes = unsafe fn(*const u8, *mut u8, usize);

pub(crate) struct Packets {
    memory: Places,
    /// The values that it has packed, and their packets, each counted as its primary place at least.
    pub packed_raw_bytes: u64,
    pub packed_bytes: u64,
    /// The one that was last fetched or packed.
    packet: Packet,
    /// Its values, where only some are wanted.
    raw: [u8; MOST_RAW_BYTES],
}

/// Finds packets by their numbers, which must be the areas'.
struct Places {
    areas: Areas,
    base: *mut u8,
    /// The addresses of each block's two areas, where blocks lie apart. Then `base` is not used.
    blocks: Option<Arc<[[u64; 2]]>>,
    granules: Option<Granules>,
    fill_place: CopyBytes,
}

/// The part of a range of bytes that one packet holds.
struct Share {
    packet: u64,
    in_packet: Range<usize>,
    in_range: Range<usize>,
    /// The bytes of all the packet's values, apart from its filling.
    held: usize,
}

impl Share {
    fn is_whole(&self) -> bool {
        self.in_packet.len() == self.held
    }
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
            held,
        })
    })
}

impl Packets {
    /// # Safety
    /// `base` must be the address of the areas' bytes, which stay readable, and writable if anything is written.
    pub unsafe fn new(areas: Areas, base: u64) -> Self {
        // SAFETY: the caller vouches for the memory.
        let granules = unsafe { Granules::new(&areas, base) };
        let memory = Places { areas, base: base as *mut u8, blocks: None, granules, fill_place: copy_nonoverlapping };
        Self { memory, packed_raw_bytes: 0, packed_bytes: 0, packet: EMPTY, raw: [0; MOST_RAW_BYTES] }
    }

    /// # Safety
    /// As for [`Self::new`], for the two areas of each block. A tail must be [sound](super::tail::is_sound).
    pub unsafe fn apart(areas: Areas, blocks: Arc<[[u64; 2]]>) -> Self {
        assert!(matches!(areas.keeping, Keeping::Apart | Keeping::Tails) && blocks.len() as u64 == areas.extents[0]);
        // SAFETY: such areas have no granules, so nothing is found from the base.
        let mut packets = unsafe { Self::new(areas, 0) };
        packets.memory.blocks = Some(blocks);
        packets
    }

    /// Has primary places written in another way, such as past the CPU's cache.
    pub fn fill_places_with(&mut self, copy: CopyBytes) {
        self.memory.fill_place = copy;
    }

    /// Unpacks the bytes from `offset` on.
    pub fn read(&mut self, offset: u64, bytes: &mut [u8]) {
        let areas = self.memory.areas;
        let whole = areas.format.raw_bytes() as usize;
        for share in shares(areas, offset, bytes.len()) {
            self.memory.fetch(&share, &mut self.packet);
            self.memory.prefetch_after(&share);
            if share.in_packet.len() == whole {
                packet::unpack(&areas.format, &self.packet, &mut bytes[share.in_range]);
            } else {
                packet::unpack(&areas.format, &self.packet, &mut self.raw[..whole]);
                bytes[share.in_range].copy_from_slice(&self.raw[share.in_packet]);
            }
        }
    }

    /// Packs bytes from `offset` on. It holds what `lock` gives while it changes a packet that has other values too.
    pub fn write<Guard>(&mut self, offset: u64, bytes: &[u8], lock: impl Fn() -> Guard) {
        let areas = self.memory.areas;
        let (format, whole) = (&areas.format, areas.format.raw_bytes() as usize);
        for share in shares(areas, offset, bytes.len()) {
            let (mut raw, _guard) = (&bytes[share.in_range.clone()], (!share.is_whole()).then(&lock));
            if raw.len() < whole {
                if share.is_whole() {
                    self.raw[..whole].fill(0);
                } else {
                    debug_assert_eq!(areas.keeping, Keeping::Places, "room is found for whole packets");
                    self.memory.fetch(&share, &mut self.packet);
                    packet::unpack(format, &self.packet, &mut self.raw[..whole]);
                }
                self.raw[share.in_packet.clone()].copy_from_slice(raw);
                raw = &self.raw[..whole];
            }
            if areas.keeping == Keeping::Headers {
                packet::measure(format, raw, &mut self.packet);
                self.memory.store(&share, &mut self.packet, HEADER_BYTES);
                continue;
            }
            let length = packet::pack(format, raw, &mut self.packet);
            self.memory.store(&share, &mut self.packet, length);
            self.packed_raw_bytes += share.held as u64;
            self.packed_bytes += format.primary_bytes().max(length as u64);
        }
    }

    /// Copies the packets of whole sheets, as they are, from a pool of the same format.
    pub fn copy_from(&mut self, offset: u64, src: &Self, src_offset: u64, bytes: usize) {
        let (areas, src_areas) = (self.memory.areas, src.memory.areas);
        assert_eq!((areas.format, areas.sheet_bytes), (src_areas.format, src_areas.sheet_bytes));
        for (to, from) in shares(areas, offset, bytes).zip(shares(src_areas, src_offset, bytes)) {
            assert!(to.is_whole() && from.is_whole());
            let length = if areas.keeping == Keeping::Headers {
                self.packet[..HEADER_BYTES].copy_from_slice(&src.memory.header(&from));
                HEADER_BYTES
            } else {
                src.memory.fetch(&from, &mut self.packet)
            };
            self.memory.store(&to, &mut self.packet, length);
        }
    }

    /// The room that the sheets in this range of unpacked bytes take.
    pub fn stored_bytes(&self, offset: u64, bytes: usize) -> u64 {
        self.lengths(offset, bytes).map(|length| self.memory.areas.stored_bytes(length)).sum()
    }

    /// Whether each of their packets has all the granules that its length calls for.
    pub fn are_whole(&self, offset: u64, bytes: usize) -> bool {
        let Places { areas, granules: Some(granules), .. } = &self.memory else { return true };
        (areas.first_packet(offset)..).zip(self.lengths(offset, bytes)).all(|(packet, length)| {
            let last = areas.format.granules(length as u64).checked_sub(1);
            // SAFETY: `lengths` gives only those of the areas' packets.
            last.is_none_or(|last| unsafe { granules.chain(packet) }.nth(last as usize).is_some())
        })
    }

    /// The length of each of their packets.
    pub fn lengths(&self, offset: u64, bytes: usize) -> impl Iterator<Item = usize> {
        let areas = self.memory.areas;
        shares(areas, offset, bytes).map(move |share| packet::length(&areas.format, self.memory.header(&share)))
    }
}

impl Places {
    fn primary(&self, share: &Share) -> *mut u8 {
        match self.block_of(share) {
            Some(([primary, _], packet)) => (primary + packet * self.areas.place_bytes()) as *mut u8,
            None => self.base.wrapping_add(self.areas.places(share.packet)[0] as usize),
        }
    }

    /// # Safety
    /// The packet must have overflow, since a block with none has no tail.
    unsafe fn overflow(&self, share: &Share) -> *mut u8 {
        match self.block_of(share) {
            Some(([_, tail], packet)) if self.areas.keeping == Keeping::Tails => {
                // SAFETY: a tail starts with an offset for each packet.
                let offset = unsafe { (tail as *const u32).add(packet as usize).read() };
                (tail + u64::from(offset)) as *mut u8
            }
            Some(([_, overflow], packet)) => (overflow + packet * self.areas.format.overflow_bytes()) as *mut u8,
            None => self.base.wrapping_add(self.areas.places(share.packet)[1] as usize),
        }
    }

    /// Where blocks lie apart: the areas of the packet's block, and its number in that.
    fn block_of(&self, share: &Share) -> Option<([u64; 2], u64)> {
        let (blocks, per_block) = (self.blocks.as_ref()?, self.areas.packets_in_a_block());
        Some((blocks[(share.packet / per_block) as usize], share.packet % per_block))
    }

    fn payload_bytes(&self) -> usize {
        self.areas.format.granule_payload() as usize
    }

    fn header(&self, share: &Share) -> [u8; HEADER_BYTES] {
        // SAFETY: `shares` gives only the areas' packets, and each starts with a header.
        unsafe { self.primary(share).cast::<[u8; HEADER_BYTES]>().read() }
    }

    /// Copies a packet, and gives its length. What a chain of granules lacks of it reads as zeros.
    fn fetch(&self, share: &Share, packet: &mut Packet) -> usize {
        assert_ne!(self.areas.keeping, Keeping::Headers);
        let (room, primary) = (self.areas.place_bytes() as usize, self.primary(share));
        // SAFETY: `shares` gives only the areas' packets, and no header gives a length that the places cannot hold.
        unsafe {
            copy_nonoverlapping(primary, packet[..room].as_mut_ptr(), room);
            let length = packet::length(&self.areas.format, [packet[0], packet[1], packet[2], packet[3]]);
            let rest = &mut packet[room..length.max(room)];
            match &self.granules {
                _ if rest.is_empty() => {}
                None => copy_nonoverlapping(self.overflow(share), rest.as_mut_ptr(), rest.len()),
                Some(granules) => {
                    rest.fill(0);
                    for (part, payload) in rest.chunks_mut(self.payload_bytes()).zip(granules.chain(share.packet)) {
                        copy_nonoverlapping(payload, part.as_mut_ptr(), part.len());
                    }
                }
            }
            length
        }
    }

    /// Has the next packet arrive from memory while this one is unpacked (`packed_cpu`).
    fn prefetch_after(&self, share: &Share) {
        #[cfg(target_arch = "x86_64")]
        super::x86::prefetch(
            self.primary(share).wrapping_add(self.areas.place_bytes() as usize),
            self.areas.place_bytes(),
        );
        #[cfg(not(target_arch = "x86_64"))]
        let _ = share;
    }

    /// `length` must be no longer than the longest, or where only headers are kept be a header's.
    fn store(&self, share: &Share, packet: &mut Packet, length: usize) {
        let (room, primary) = (self.areas.place_bytes() as usize, self.primary(share));
        assert_ne!(self.areas.keeping, Keeping::Tails);
        packet[length.min(room)..room].fill(0);
        let (first, rest) = packet[..length.max(room)].split_at(room);
        // SAFETY: `shares` gives only the areas' packets, and the two places together hold the longest.
        unsafe {
            (self.fill_place)(first.as_ptr(), primary, room);
            match &self.granules {
                _ if rest.is_empty() => {}
                None => copy_nonoverlapping(rest.as_ptr(), self.overflow(share), rest.len()),
                Some(granules) => {
                    for (part, payload) in rest.chunks(self.payload_bytes()).zip(granules.chain(share.packet)) {
                        copy_nonoverlapping(part.as_ptr(), payload, part.len());
                    }
                }
            }
        }
    }
}
