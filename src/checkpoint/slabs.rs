//! The memory of a stream: slabs, of which each tensor has a span until it is dropped.
//!
//! Allocating for each tensor would cost a fault for every page on the host, and a wait for the whole GPU at each free.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use super::tensors::{Place, SLAB_BYTES};
use crate::memory::Buffer;
use crate::sync::{Mutex, Process};

/// A tensor that is kept holds its slab, so it goes only into one of up to this many times its size.
const MOST_HELD_PER_BYTE: u64 = 32;
/// Any tensor may go into a slab of this size, which is the GPU's own page.
pub(super) const SMALL_SLAB_BYTES: u64 = 2 << 20;

/// The size of the largest slab that a tensor of `bytes` may lie in.
pub(super) fn largest_slab_for(bytes: u64) -> u64 {
    bytes.saturating_mul(MOST_HELD_PER_BYTE).clamp(SMALL_SLAB_BYTES, SLAB_BYTES).max(bytes)
}

/// Bytes of one slab. Spans are ordered by their size first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    pub bytes: u64,
    /// The slab's address.
    slab: u64,
    offset: u64,
}

/// Gives a span back when it is dropped, on any thread.
struct Lease {
    span: Span,
    returned: Weak<Mutex<Vec<Span>>>,
    process: Process,
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A forked child may find the list locked for ever.
        if self.process.is_current()
            && let Some(returned) = self.returned.upgrade()
        {
            returned.lock().push(self.span);
        }
    }
}

#[derive(Default)]
pub(super) struct Slabs {
    by_address: BTreeMap<u64, Buffer>,
    /// The free spans, of which no two are neighbours.
    holes: BTreeSet<Span>,
    /// The size of each, by its slab and offset.
    hole_sizes: BTreeMap<(u64, u64), u64>,
    /// The slabs that are one hole, by their size and address.
    empty: BTreeSet<(u64, u64)>,
    free_bytes: u64,
    empty_bytes: u64,
    returned: Arc<Mutex<Vec<Span>>>,
}

impl Slabs {
    pub fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    /// The part of them that can be given back to the system.
    pub fn empty_bytes(&self) -> u64 {
        self.empty_bytes
    }

    pub fn add(&mut self, slab: Buffer) {
        let whole = Span { bytes: slab.bytes(), slab: slab.as_ptr() as u64, offset: 0 };
        self.by_address.insert(whole.slab, slab);
        self.add_hole(whole);
    }

    /// Gives the largest empty slab back to the system, and says whether there was one.
    pub fn drop_an_empty_slab(&mut self) -> bool {
        let Some(&(bytes, slab)) = self.empty.last() else { return false };
        self.remove_hole(Span { bytes, slab, offset: 0 });
        self.by_address.remove(&slab);
        true
    }

    /// The start of the smallest hole that suits `bytes`.
    pub fn take(&mut self, bytes: u64) -> Option<Span> {
        let largest = largest_slab_for(bytes);
        let hole = *self
            .holes
            .range(Span { bytes, slab: 0, offset: 0 }..)
            .take_while(|hole| hole.bytes <= largest)
            .find(|hole| self.by_address[&hole.slab].bytes() <= largest)?;
        self.remove_hole(hole);
        if hole.bytes > bytes {
            self.add_hole(Span { bytes: hole.bytes - bytes, offset: hole.offset + bytes, ..hole });
        }
        Some(Span { bytes, ..hole })
    }

    pub fn place(&self, span: Span) -> Place {
        Place { buffer: self.by_address[&span.slab].clone(), offset: span.offset }
    }

    /// The span as a buffer of its own, which is among [`Self::take_returned`] once its last clone is dropped.
    pub fn lend(&self, span: Span) -> Buffer {
        let lease = Lease { span, returned: Arc::downgrade(&self.returned), process: Process::current() };
        self.by_address[&span.slab].part(span.offset, span.bytes, lease)
    }

    /// The spans that have come back since the last call. They are not free until [`Self::free`].
    pub fn take_returned(&self) -> Vec<Span> {
        std::mem::take(&mut self.returned.lock())
    }

    pub fn free(&mut self, mut span: Span) {
        let Span { slab, offset, bytes } = span;
        if let Some((&(_, start), &size)) = self.hole_sizes.range((slab, 0)..(slab, offset)).next_back()
            && start + size == offset
        {
            self.remove_hole(Span { bytes: size, slab, offset: start });
            (span.offset, span.bytes) = (start, size + bytes);
        }
        if let Some(&size) = self.hole_sizes.get(&(slab, offset + bytes)) {
            self.remove_hole(Span { bytes: size, slab, offset: offset + bytes });
            span.bytes += size;
        }
        self.add_hole(span);
    }

    fn add_hole(&mut self, hole: Span) {
        self.holes.insert(hole);
        self.hole_sizes.insert((hole.slab, hole.offset), hole.bytes);
        self.free_bytes += hole.bytes;
        if hole.bytes == self.by_address[&hole.slab].bytes() {
            self.empty.insert((hole.bytes, hole.slab));
            self.empty_bytes += hole.bytes;
        }
    }

    fn remove_hole(&mut self, hole: Span) {
        self.holes.remove(&hole);
        self.hole_sizes.remove(&(hole.slab, hole.offset));
        self.free_bytes -= hole.bytes;
        if self.empty.remove(&(hole.bytes, hole.slab)) {
            self.empty_bytes -= hole.bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{AllocateOptions, Tier};

    fn slab(bytes: u64) -> Buffer {
        Buffer::allocate(None, Tier::System, bytes, &AllocateOptions::default(), 1).unwrap()
    }

    #[test]
    fn spans_never_overlap_and_every_slab_is_whole_again_once_they_are_back() {
        for seed in 0..200 {
            let (mut rng, mut slabs, mut lent) = (fastrand::Rng::with_seed(seed), Slabs::default(), Vec::new());
            let sizes = [4096, 8192, 8192];
            sizes.into_iter().for_each(|bytes| slabs.add(slab(bytes)));
            for _ in 0..300 {
                if rng.bool() {
                    lent.extend(slabs.take(256 * rng.u64(1..9)).map(|span| slabs.lend(span)));
                } else if !lent.is_empty() {
                    lent.swap_remove(rng.usize(..lent.len()));
                }
                slabs.take_returned().into_iter().for_each(|span| slabs.free(span));
                lent.sort_by_key(Buffer::as_ptr);
                let is_apart = |pair: &[Buffer]| pair[0].as_ptr() as u64 + pair[0].bytes() <= pair[1].as_ptr() as u64;
                assert!(lent.windows(2).all(is_apart), "seed {seed}");
                let total = slabs.free_bytes() + lent.iter().map(Buffer::bytes).sum::<u64>();
                assert_eq!(total, sizes.iter().sum::<u64>(), "seed {seed}");
            }
            lent.clear();
            slabs.take_returned().into_iter().for_each(|span| slabs.free(span));
            assert_eq!(slabs.empty_bytes(), sizes.iter().sum::<u64>(), "seed {seed}");
        }
    }

    #[test]
    fn a_small_tensor_stays_out_of_a_large_slab() {
        let mut slabs = Slabs::default();
        slabs.add(slab(64 << 20));
        assert!(slabs.take(1 << 20).is_none() && slabs.take(2 << 20).is_some());
    }
}
