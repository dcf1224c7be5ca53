//! Where a cache's buffers lie, and whether they can share bytes with each other or with another cache's.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Layout, Stride};
use crate::error::{Result, try_collect};
use crate::sync::Mutex;

/// Pairs of interleaved buffers that binding compares exactly. Past it, each transfer is checked byte by byte instead.
const PAIR_BUDGET: usize = 1 << 20;
/// How many other caches one remembers its answer for.
const REMEMBERED: usize = 64;

/// The addresses of a cache's buffers. Nothing here reads through them.
#[derive(Debug)]
pub(crate) struct Placement {
    id: u64,
    bases: Vec<u64>,
    sorted: Vec<u64>,
    span: u64,
    aliased: bool,
    /// Answers of [`Self::touches`], so that a submit's cost does not grow with the number of buffers.
    touched: Mutex<VecDeque<(u64, bool)>>,
}

impl Placement {
    /// A cache with no addresses, such as a file, passes no `bases` and touches no other.
    pub fn new(layout: &Layout, bases: Vec<u64>) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut sorted = try_collect(bases.iter().copied(), "buffer addresses")?;
        sorted.sort_unstable();
        let aliased = layout.overlapping_axis().is_some() || buffers_may_collide(layout, &sorted);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Ok(Self { id, bases, sorted, span: layout.buffer_bytes(), aliased, touched: Mutex::default() })
    }

    /// For buffers of `bytes` bytes that hold the layout's values packed, so that their addresses only name them.
    pub fn packed_in(self, bytes: u64) -> Self {
        Self { span: bytes, ..self }
    }

    /// Makes this one count as the same cache as every other with this `identity`.
    pub fn known_as(self, identity: u64) -> Self {
        Self { id: identity | 1 << 63, ..self }
    }

    /// Tells this cache from every other.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn bases(&self) -> &[u64] {
        &self.bases
    }

    pub fn starts_buffer(&self, address: u64) -> bool {
        self.sorted.binary_search(&address).is_ok()
    }

    /// Whether two different elements may share bytes, so that coordinates alone cannot rule out a race.
    pub fn aliased(&self) -> bool {
        self.aliased && !self.bases.is_empty()
    }

    /// The lowest address and the end of the highest buffer.
    pub fn hull(&self) -> std::ops::Range<u64> {
        self.sorted.first().map_or(0, |&first| first)..self.sorted.last().map_or(0, |last| last + self.span)
    }

    /// Whether the extent of one of these buffers meets the extent of one of `other`'s.
    pub fn touches(&self, other: &Self) -> bool {
        let (few, many) = if self.sorted.len() <= other.sorted.len() { (self, other) } else { (other, self) };
        let search = || {
            few.sorted.iter().any(|&base| {
                let next = many.sorted.partition_point(|&start| start + many.span <= base);
                many.sorted.get(next).is_some_and(|&start| start < base + few.span)
            })
        };
        if few.sorted.len() <= 1 {
            return search();
        }
        // In a forked child, the lock may be held for ever.
        let Some(mut touched) = few.touched.try_lock() else { return search() };
        if let Some(&(_, answer)) = touched.iter().find(|(id, _)| *id == many.id) {
            return answer;
        }
        let answer = search();
        touched.truncate(REMEMBERED);
        touched.push_front((many.id, answer));
        answer
    }
}

/// Buffers whose extents overlap may still be disjoint, as are the K and V views of one interleaved array.
fn buffers_may_collide(layout: &Layout, sorted: &[u64]) -> bool {
    let strides = layout.by_stride();
    let mut budget = PAIR_BUDGET;
    sorted.iter().enumerate().any(|(index, &base)| {
        let mut gaps =
            sorted[index + 1..].iter().map(|next| next - base).take_while(|&gap| gap < layout.buffer_bytes());
        gaps.any(|gap| {
            budget = budget.saturating_sub(1);
            budget == 0 || collides(&strides, layout.dtype().size(), gap)
        })
    })
}

/// Whether a pattern of nested `strides` shares a byte with itself moved by `gap`.
fn collides(strides: &[Stride], element: u64, gap: u64) -> bool {
    let Some((outer, inner)) = strides.split_last() else { return gap < element };
    // What lies inside spans at most one outer stride, so only the two nearest outer steps can reach it.
    let (steps, rest) = (gap / outer.bytes, gap % outer.bytes);
    (steps < outer.extent && collides(inner, element, rest))
        || (steps + 1 < outer.extent && collides(inner, element, outer.bytes - rest))
}
