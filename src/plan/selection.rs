//! The elements that one side of a copy names.

use std::ops::Range;
use std::sync::Arc;

use crate::error::{Result, error, require, try_collect};
use crate::layout::{Axis, Layout};
use crate::limits::{MAX_BYTES, MAX_EXTENT, MAX_IDS};

/// The ids of one side.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum IdList {
    /// Checked to be in range.
    Host(Arc<Vec<u32>>),
    /// Read by the kernel, which checks them.
    Device { address: u64, count: u64, wide: bool },
    /// Ids that follow one another, which need no list.
    Counting { first: u64, count: u64 },
}

impl IdList {
    /// Copies the caller's `ids`, refusing any that is not below `limit`. `name` is the argument, as in `dst_blocks`.
    pub fn checked<I>(ids: I, limit: u64, name: &str, unit: &str) -> Result<Self>
    where
        I: ExactSizeIterator<Item = i64> + Clone,
    {
        Self::check_count(ids.len() as u64, name)?;
        let (first, count) = (ids.clone().next().unwrap_or(0) as u64, ids.len() as u64);
        if first < limit && count <= limit - first && ids.clone().zip(first..).all(|(id, next)| id as u64 == next) {
            return Ok(Self::Counting { first, count });
        }
        // With no early exit the loop is vectorized. A negative id is a huge unsigned one.
        let mut any_outside = false;
        let narrowed = ids.clone().map(|id| {
            any_outside |= id as u64 >= limit;
            id as u32
        });
        let checked = try_collect(narrowed, "ids")?;
        if any_outside {
            let (position, id) = ids.enumerate().find(|&(_, id)| id as u64 >= limit).unwrap_or_default();
            return Err(Self::out_of_range(name, position, id, limit, unit));
        }
        Ok(Self::Host(Arc::new(checked)))
    }

    pub fn check_count(count: u64, name: &str) -> Result<()> {
        require!(count <= MAX_IDS, "{name} has {count} ids, but the limit is {MAX_IDS}");
        Ok(())
    }

    pub fn out_of_range(name: &str, position: usize, id: i64, limit: u64, unit: &str) -> crate::Error {
        error!(InvalidArgument, "{name}[{position}] is {id}, but the cache has {limit} {unit} (0 to {})", limit - 1)
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::Host(ids) => ids.len() as u64,
            Self::Device { count, .. } | Self::Counting { count, .. } => *count,
        }
    }

    pub fn on_device(&self) -> bool {
        matches!(self, Self::Device { .. })
    }

    /// The ids at these positions. They must be on the host.
    pub fn in_order(&self, positions: &[u32]) -> Result<Self> {
        let ids = positions.iter().map(|&position| self.get(position.into()) as u32);
        Ok(Self::Host(Arc::new(try_collect(ids, "ids")?)))
    }

    /// The id at `position`. Ids on the device are not known here, and stand as their positions.
    pub fn get(&self, position: u64) -> u64 {
        match self {
            Self::Host(ids) => ids[position as usize].into(),
            Self::Counting { first, .. } => first + position,
            Self::Device { .. } => position,
        }
    }
}

/// A range on each axis inside a block. The token range counts along the sequence that the ids spell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    starts: [u64; 5],
    counts: [u64; 5],
}

impl Window {
    pub fn start(&self, axis: Axis) -> u64 {
        self.starts[axis.index() - 1]
    }

    pub fn count(&self, axis: Axis) -> u64 {
        self.counts[axis.index() - 1]
    }

    pub fn range(&self, axis: Axis) -> Range<u64> {
        self.start(axis)..self.start(axis) + self.count(axis)
    }

    #[must_use]
    pub fn with(mut self, axis: Axis, range: Range<u64>) -> Self {
        self.starts[axis.index() - 1] = range.start;
        self.counts[axis.index() - 1] = range.end.saturating_sub(range.start);
        self
    }

    /// A window of the same size that starts at 0: all of this one, in its own coordinates.
    pub fn at_origin(&self) -> Self {
        Self { starts: [0; 5], counts: self.counts }
    }

    /// The window that `part`, given in this one's own coordinates, covers.
    pub fn narrow(&self, part: &Self) -> Self {
        Self { starts: std::array::from_fn(|axis| self.starts[axis] + part.starts[axis]), counts: part.counts }
    }

    pub fn elements(&self) -> u64 {
        self.counts.iter().copied().fold(1, u64::saturating_mul)
    }
}

/// A layout, ids into it, and the window of their tokens that takes part.
#[derive(Clone, Debug)]
pub(crate) struct Selection {
    pub layout: Layout,
    pub ids: IdList,
    /// Whether each id is one token's slot, not a block.
    pub slots: bool,
    pub window: Window,
}

impl Selection {
    /// Everything that `ids` name.
    pub fn new(layout: Layout, ids: IdList, slots: bool) -> Self {
        let mut counts = Axis::INNER.map(|axis| layout.extent(axis));
        counts[Axis::Token.index() - 1] = ids.len() * if slots { 1 } else { layout.extent(Axis::Token) };
        Self { layout, ids, slots, window: Window { starts: [0; 5], counts } }
    }

    /// Every block of `layout`, in order.
    pub fn whole(layout: Layout) -> Self {
        let ids = IdList::Counting { first: 0, count: layout.extent(Axis::Block) };
        Self::new(layout, ids, false)
    }

    /// One more than the largest id of `layout`.
    pub fn id_limit(layout: &Layout, slots: bool) -> u64 {
        layout.extent(Axis::Block) * if slots { layout.extent(Axis::Token) } else { 1 }
    }

    /// Keeps only the caller's `range` of an axis that is still whole. `side` starts the argument's name.
    pub fn restrict(&mut self, axis: Axis, range: Range<u64>, side: &str) -> Result<()> {
        let (name, extent) = (axis.plural(), self.window.count(axis));
        require!(range.start <= range.end, "{side}{name} is {range:?}, which ends before it starts");
        let holder = if axis == Axis::Token { "the ids spell" } else { "the cache has" };
        require!(range.end <= extent, "{side}{name} is {range:?}, but {holder} {}", axis.counted(extent));
        self.window = self.window.with(axis, range);
        Ok(())
    }

    pub fn check_size(&self, side: &str) -> Result<()> {
        let tokens = self.window.range(Axis::Token).end;
        require!(tokens <= MAX_EXTENT, "{side}ids spell {tokens} tokens, but the limit is {MAX_EXTENT}");
        require!(self.bytes() <= MAX_BYTES, "{side}ids name a size that overflows the limit of {MAX_BYTES} bytes");
        Ok(())
    }

    /// Refuses a destination that has another shape than this source.
    pub fn check_same_shape(&self, dst: &Self) -> Result<()> {
        for axis in [Axis::Dim, Axis::Layer, Axis::Kv, Axis::Head, Axis::Token] {
            let (from, to, name) = (self.window.count(axis), dst.window.count(axis), axis.plural());
            match axis {
                Axis::Dim => require!(from == to, "the source has dim {from}, but the destination has dim {to}"),
                _ => require!(
                    from == to,
                    "the source has {from} {name}, but the destination has {to} {name}; make them equal{}, or give \
                     src_{name} or dst_{name} a range",
                    if axis == Axis::Token { " with other ids" } else { "" }
                ),
            }
        }
        Ok(())
    }

    /// The part that `part`, in this selection's own coordinates, covers.
    pub fn narrow(&self, part: &Window) -> Self {
        Self { window: self.window.narrow(part), ..self.clone() }
    }

    pub fn tokens_per_id(&self) -> u64 {
        if self.slots { 1 } else { self.layout.extent(Axis::Token) }
    }

    /// The places in the id list that the window reaches.
    pub fn positions(&self) -> Range<usize> {
        let (tokens, per_id) = (self.window.range(Axis::Token), self.tokens_per_id());
        let first = (tokens.start / per_id) as usize;
        first..if tokens.is_empty() { first } else { tokens.end.div_ceil(per_id) as usize }
    }

    /// The block, and the token in it, at `token` of the sequence.
    pub fn locate(&self, token: u64) -> (u64, u64) {
        let per_block = self.layout.extent(Axis::Token);
        if self.slots {
            let slot = self.ids.get(token);
            (slot / per_block, slot % per_block)
        } else {
            (self.ids.get(token / per_block), token % per_block)
        }
    }

    pub fn bytes(&self) -> u64 {
        self.window.elements().saturating_mul(self.layout.dtype().size())
    }
}
