//! A block's overflow in no more room than it needs. `docs/store-format.md` specifies the bytes.
//!
//! A tail starts with an offset of four bytes for each packet, which says where in the tail its overflow lies. A block
//! without overflow has no tail.

use std::ops::Range;

use super::format::{ALIGNMENT, Format, HEADER_BYTES};
use super::packet;
use crate::error::{Result, error};

const OFFSET_BYTES: usize = 4;

fn directory_bytes(packets: u64) -> usize {
    (packets as usize * OFFSET_BYTES).next_multiple_of(ALIGNMENT as usize)
}

/// The size of the tail of a block of this many packets, if none of them shrinks.
pub(crate) fn longest(format: &Format, packets: u64) -> u64 {
    directory_bytes(packets) as u64 + packets * format.overflow_bytes()
}

fn overflow_bytes(format: &Format, header: [u8; HEADER_BYTES]) -> usize {
    packet::length(format, header).saturating_sub(format.primary_bytes() as usize)
}

/// Adds to `tail` the overflow of some of a block's `all` packets. `places` are the two of the first of them.
///
/// # Safety
/// The places of these packets must follow those of the first, and nothing may write them meanwhile.
pub(crate) unsafe fn gather(
    format: &Format,
    places: [*const u8; 2],
    packets: Range<u64>,
    all: u64,
    tail: &mut Vec<u8>,
) -> Result<()> {
    /// Each header is a miss of the CPU's cache. Read in a loop of their own, these overlap (`store_memory`).
    const BATCH: usize = 64;
    let [primary_step, overflow_step] = [format.primary_bytes(), format.overflow_bytes()].map(|bytes| bytes as usize);
    let (count, mut headers) = ((packets.end - packets.start) as usize, [[0; HEADER_BYTES]; BATCH]);
    for first in (0..count).step_by(BATCH) {
        let headers = &mut headers[..BATCH.min(count - first)];
        for (index, header) in (first..).zip(headers.iter_mut()) {
            // SAFETY: the caller vouches for the place, which starts with a header.
            *header = unsafe { places[0].add(index * primary_step).cast::<[u8; HEADER_BYTES]>().read() };
        }
        for (index, &header) in (first..).zip(headers.iter()) {
            let bytes = overflow_bytes(format, header);
            if bytes > 0 {
                // SAFETY: the caller vouches for the place, and no header gives a length that it cannot hold.
                let overflow = unsafe { std::slice::from_raw_parts(places[1].add(index * overflow_step), bytes) };
                append(tail, packets.start as usize + index, all, overflow)?;
            }
        }
    }
    Ok(())
}

fn append(tail: &mut Vec<u8>, packet: usize, all: u64, overflow: &[u8]) -> Result<()> {
    let start = tail.len().max(directory_bytes(all));
    let end = start + overflow.len().next_multiple_of(ALIGNMENT as usize);
    tail.try_reserve(end - tail.len()).map_err(|_| error!(OutOfMemory, "out of memory for a block's overflow"))?;
    tail.resize(start, 0);
    tail.extend_from_slice(overflow);
    tail.resize(end, 0);
    tail[packet * OFFSET_BYTES..][..OFFSET_BYTES].copy_from_slice(&(start as u32).to_le_bytes());
    Ok(())
}

/// Whether unpacking a block that has these primary places stays inside `tail`.
pub(crate) fn is_sound(format: &Format, primary: &[u8], tail: &[u8]) -> bool {
    let offsets = tail.as_chunks::<OFFSET_BYTES>().0;
    primary.chunks_exact(format.primary_bytes() as usize).enumerate().all(|(packet, place)| {
        let bytes = overflow_bytes(format, [place[0], place[1], place[2], place[3]]) as u64;
        let fits = |offset: u64| offset + bytes.next_multiple_of(ALIGNMENT) <= tail.len() as u64;
        let offset = offsets.get(packet).map(|&offset| u64::from(u32::from_le_bytes(offset)));
        bytes == 0 || offset.is_some_and(|offset| offset.is_multiple_of(ALIGNMENT) && fits(offset))
    })
}
