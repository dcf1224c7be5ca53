//! The overflow of a pool with a budget: a chain of granules for each packet that has any.
//!
//! A pool's granules have one size, so any free one serves any packet, and rewriting cannot fragment the room.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::format::{Areas, Keeping, LINK_BYTES};

/// Granules are numbered from 1, and this ends a chain.
const END: u32 = 0;

pub(crate) struct Granules {
    count: u32,
    bytes_each: usize,
    first: *mut u8,
    heads: *mut u8,
}

/// The granules that no packet has. They are a chain too, and then those that were never used.
pub(crate) struct FreeGranules {
    count: u32,
    head: u32,
    ever_used: u32,
}

impl FreeGranules {
    pub fn all(count: u32) -> Self {
        Self { count, head: END, ever_used: 0 }
    }

    pub fn count(&self) -> u32 {
        self.count
    }
}

impl Granules {
    /// `None` unless the areas have granules.
    ///
    /// # Safety
    /// As for [`super::pool::Packets::new`].
    pub unsafe fn new(areas: &Areas, base: u64) -> Option<Self> {
        let Keeping::Granules(count) = areas.keeping else { return None };
        let [first, heads] = [areas.primary_bytes(), areas.heads_start()].map(|offset| (base + offset) as *mut u8);
        Some(Self { count, bytes_each: areas.format.granule_bytes as usize, first, heads })
    }

    /// # Safety
    /// The packet must be one of the areas'.
    unsafe fn head(&self, packet: u64) -> &AtomicU32 {
        // SAFETY: each packet has a head, and they are aligned.
        unsafe { AtomicU32::from_ptr(self.heads.add((packet * LINK_BYTES) as usize).cast()) }
    }

    /// The payload and the link of a granule, or `None` for a number that names none.
    fn granule(&self, number: u32) -> Option<(*mut u8, &AtomicU32)> {
        let index = number.checked_sub(1).filter(|&index| index < self.count)?;
        // SAFETY: it is one of the granules, each of which ends with an aligned link.
        unsafe {
            let payload = self.first.add(index as usize * self.bytes_each);
            Some((payload, AtomicU32::from_ptr(payload.add(self.bytes_each - LINK_BYTES as usize).cast())))
        }
    }

    /// The payloads of a packet's granules. Damaged links may go round for ever, so take only as many as are needed.
    ///
    /// # Safety
    /// The packet must be one of the areas'.
    pub unsafe fn chain(&self, packet: u64) -> impl Iterator<Item = *mut u8> {
        // SAFETY: the caller vouches for the packet.
        let mut link = unsafe { self.head(packet) };
        std::iter::from_fn(move || {
            let payload;
            (payload, link) = self.granule(link.load(Relaxed))?;
            Some(payload)
        })
    }

    /// Cuts or extends a packet's chain to `wanted` granules, or to as many as are free.
    ///
    /// # Safety
    /// The packet must be one of the areas', and `free` the only list of these granules.
    pub unsafe fn resize(&self, packet: u64, wanted: usize, free: &mut FreeGranules) {
        // SAFETY: the caller vouches for the packet.
        let mut link = unsafe { self.head(packet) };
        for _ in 0..wanted {
            if link.load(Relaxed) == END {
                link.store(self.take(free), Relaxed);
            }
            let Some((_, next)) = self.granule(link.load(Relaxed)) else { return };
            link = next;
        }
        let mut spare = link.load(Relaxed);
        link.store(END, Relaxed);
        while let Some((_, link)) = self.granule(spare) {
            let next = link.swap(free.head, Relaxed);
            (free.head, free.count, spare) = (spare, free.count + 1, next);
        }
    }

    /// A free granule that ends a chain, or `END`.
    fn take(&self, free: &mut FreeGranules) -> u32 {
        if free.count == 0 {
            return END;
        }
        free.count -= 1;
        if let Some((_, link)) = self.granule(free.head) {
            return std::mem::replace(&mut free.head, link.swap(END, Relaxed));
        }
        // The memory came zeroed, so its link is an end already.
        free.ever_used += 1;
        free.ever_used
    }
}
