//! Free ranges in lists by size, eight to a power of two. The heap and the disk each have a set.

use super::arena::{Field, Index, NONE, REF, Ref};
use super::records::chunk::{BACK, LINK};
use super::root::ROOT;

pub(super) const BINS: u64 = 320;
/// A mask has a bit for each bin that is not empty.
pub(super) const MASKS: u64 = BINS / REF;
/// How far a search looks into the one bin that may also hold ranges that are too small.
const MOST_TRIES: usize = 16;

pub(super) struct Bins {
    pub heads: Field,
    pub masks: Field,
    pub size_of: fn(&Index<'_>, Ref) -> u64,
}

pub(super) fn bin_of(size: u64) -> u64 {
    let shift = u64::from(size.max(8).ilog2()) - 3;
    8 * shift + (size >> shift)
}

impl Bins {
    /// A range's size must not change while it is listed.
    pub fn insert(&self, index: &Index<'_>, range: Ref) {
        let bin = bin_of((self.size_of)(index, range));
        let next = index.root(self.heads.nth(bin));
        index.set(range, LINK, next);
        index.set(range, BACK, NONE);
        if next != NONE {
            index.set(next, BACK, range);
        }
        index.set_root(self.heads.nth(bin), range);
        self.note_occupancy(index, bin);
    }

    pub fn remove(&self, index: &Index<'_>, range: Ref) {
        let (back, next) = (index.get(range, BACK), index.get(range, LINK));
        if next != NONE {
            index.set(next, BACK, back);
        }
        if back != NONE {
            return index.set(back, LINK, next);
        }
        let bin = bin_of((self.size_of)(index, range));
        index.set_root(self.heads.nth(bin), next);
        self.note_occupancy(index, bin);
    }

    fn note_occupancy(&self, index: &Index<'_>, bin: u64) {
        let bit = Field::new(self.masks.first_bit() + bin, 1);
        index.set_root(bit, index.is(ROOT, self.heads.nth(bin)).into());
    }

    /// One of the smallest ranges of at least `size`.
    pub fn fitting(&self, index: &Index<'_>, size: u64) -> Option<Ref> {
        let bin = bin_of(size);
        let near = index.chain(index.root(self.heads.nth(bin)), LINK).take(MOST_TRIES);
        if let Some(range) = near.into_iter().find(|&range| (self.size_of)(index, range) >= size) {
            return Some(range);
        }
        (bin / REF..MASKS).find_map(|mask| {
            let passed = (bin + 1).saturating_sub(mask * REF);
            let larger = index.root(self.masks.nth(mask)) >> passed << passed;
            (larger != 0).then(|| index.root(self.heads.nth(mask * REF + u64::from(larger.trailing_zeros()))))
        })
    }

    /// One of the largest.
    pub fn largest(&self, index: &Index<'_>) -> Option<Ref> {
        (0..MASKS).rev().find_map(|mask| {
            let bit = index.root(self.masks.nth(mask)).checked_ilog2()?;
            Some(index.root(self.heads.nth(mask * REF + u64::from(bit))))
        })
    }
}
