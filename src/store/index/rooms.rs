//! The memory of blocks. A block has one room where the heap allows, and otherwise several, so any free byte serves.

use std::ops::Range;

use smallvec::SmallVec;

use super::arena::{Index, NONE, Ref, WORD_BYTES};
use super::heap::{End, FREE_CHUNKS};
use super::records::chunk::{LINK, WORDS};
use super::records::lease::DRAFT;
use super::records::room::{self, BYTES};
use super::root::{ENTRIES, ROOM_WORDS, ROOT, spare_bytes};
use crate::codec::format::ALIGNMENT;

/// Rooms this large start on whole packets of the link.
const LARGE_BYTES: u64 = 64 << 10;
const LARGE_ALIGNMENT: u64 = 256;
/// A smaller piece would be mostly its header.
const LEAST_PIECE_BYTES: u64 = 256;
/// This fraction of the heap may stand free before a block is put in pieces, which the GPU cannot reach directly.
const IDLE_FRACTION: u64 = 16;

/// The bytes of the arena that hold a block, in order.
pub(crate) type Rooms = SmallVec<[Range<u64>; 2]>;

fn alignment(bytes: u64) -> u64 {
    if bytes >= LARGE_BYTES { LARGE_ALIGNMENT } else { ALIGNMENT }
}

fn overhead(bytes: u64) -> u64 {
    room::END + alignment(bytes) - WORD_BYTES
}

fn words_for(bytes: u64) -> u64 {
    (bytes + overhead(bytes)).div_ceil(WORD_BYTES)
}

impl Index<'_> {
    /// The list that starts with `first`.
    pub fn rooms(&self, first: Ref) -> Rooms {
        let range = |room: Ref| {
            let bytes = self.get(room, BYTES);
            let start = (room * WORD_BYTES + room::END).next_multiple_of(alignment(bytes));
            start..start + bytes
        };
        self.chain(first, LINK).map(range).collect()
    }

    pub fn room_bytes(&self, first: Ref) -> u64 {
        self.chain(first, LINK).map(|room| self.get(room, BYTES)).sum()
    }

    /// What blocks leave free, so that a call can pin all the keys that there are without evicting some of them.
    fn spare_for_leases(&self) -> u64 {
        /// Twice what a pin takes, since some of what is free lies in slivers.
        const PIN_BYTES: u64 = 12;
        spare_bytes(self.heap_bytes()).max((PIN_BYTES * self.root(ENTRIES)).min(self.heap_bytes() / 32))
    }

    /// Adds rooms for `bytes` more to a draft, evicting as needed. If it fails, the draft may have gained some.
    pub fn extend_in_memory(&self, draft: Ref, bytes: u64) -> bool {
        self.extend(draft, bytes, true)
    }

    /// The same, but it fails where the next key to be evicted is still to be written to the disk.
    pub fn extend_without_shedding(&self, draft: Ref, bytes: u64) -> bool {
        self.extend(draft, bytes, false)
    }

    fn extend(&self, draft: Ref, bytes: u64, may_shed: bool) -> bool {
        let (mut left, mut last) = (bytes, self.chain(self.get(draft, DRAFT), LINK).last());
        let (mut is_in_pieces, spare) = (false, self.spare_for_leases());
        while left > 0 {
            let (free, needed) = (self.free_bytes().saturating_sub(spare), words_for(left) * WORD_BYTES);
            is_in_pieces |= free >= needed + self.heap_bytes() / IDLE_FRACTION;
            let Some((chunk, bytes)) = (free >= needed).then(|| self.chunk_for(left, is_in_pieces)).flatten() else {
                if !self.evict_for_block(bytes, may_shed) && std::mem::replace(&mut is_in_pieces, true) {
                    return false;
                }
                continue;
            };
            let room = self.cut(chunk, words_for(bytes), End::High);
            self.set(room, LINK, NONE);
            self.set(room, BYTES, bytes);
            self.add(ROOT, ROOM_WORDS, self.get(room, WORDS));
            match last.replace(room) {
                Some(before) => self.set(before, LINK, room),
                None => self.set(draft, DRAFT, room),
            }
            self.commit();
            left -= bytes;
        }
        true
    }

    /// A free chunk, and how many of `bytes` it holds.
    fn chunk_for(&self, bytes: u64, may_hold_some: bool) -> Option<(Ref, u64)> {
        if let Some(chunk) = FREE_CHUNKS.fitting(self, words_for(bytes)) {
            return Some((chunk, bytes));
        }
        let chunk = FREE_CHUNKS.largest(self).filter(|_| may_hold_some)?;
        let size = self.get(chunk, WORDS) * WORD_BYTES;
        let held = size.saturating_sub(overhead(size)).min(bytes) / ALIGNMENT * ALIGNMENT;
        (held >= LEAST_PIECE_BYTES).then_some((chunk, held))
    }

    pub(super) fn free_room(&self, room: Ref) {
        self.subtract(ROOT, ROOM_WORDS, self.get(room, WORDS));
        self.free(room);
    }
}
