//! What a copy engine would make of a copy's host side. It leaves a model's multiprocessors alone, as no kernel that
//! crosses the link does, but it pays for each span of contiguous bytes.

use super::nest::{Nest, Nesting, SRC, nests};
use super::selection::{IdList, Selection};
use crate::error::{Result, try_collect};
use crate::layout::Axis;

/// A copy of its own leaves the engine idle for about 3 µs, which a span this long makes up for (`routes`).
pub(super) const LONG_SPAN: u64 = 512 << 10;
/// A span in the driver's batch call costs a thread 0.4 µs, so with these it about keeps up with the link
/// (`by_layer`).
const BATCHED_SPAN: u64 = 32 << 10;
/// With these the thread stays well ahead of the link (`by_layer`).
const BRISK_SPAN: u64 = 64 << 10;
/// Spans this long are within 0.02 of the link in a batch, and take a sixth of a thread's time (`by_layer`).
const AMPLE_SPAN: u64 = 128 << 10;
/// A pitched copy this large hides its 3 µs as well as a batch would, and spares the thread (`short_runs_beside`).
const AMPLE_PITCHED: u64 = 4 << 20;
/// The driver takes no larger distance between the rows of a pitched copy.
const MAX_PITCH: u64 = i32::MAX as u64;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Spans {
    /// The mean length, once neighbouring ids are joined.
    pub bytes: u64,
    /// How many are evenly spaced, so that one pitched copy can take them.
    pub rows: u64,
    /// Whether the driver has its batch call.
    pub batched: bool,
}

impl Spans {
    pub fn of(host: &Selection, batched: bool) -> Result<Self> {
        let nests = nests([host; 2], Nesting::Following(SRC), [0; 2])?;
        let Some(nest) = nests.iter().max_by_key(|nest| nest.run * nest.runs()) else { return Ok(Self::default()) };
        let mut bytes = nest.run * host.layout.dtype().size();
        if id_stride(host) == Some(bytes) {
            bytes = bytes * host.positions().len() as u64 / stretches_of_neighbours(host);
        }
        Ok(Self { bytes, rows: row_loop(nest).map_or(1, |index| nest.loops[index].extent), batched })
    }

    fn are_long(&self) -> bool {
        self.bytes >= if self.batched { BATCHED_SPAN } else { LONG_SPAN }
    }

    /// Whether they are best moved by pitched copies.
    pub fn are_pitched(&self) -> bool {
        let least = if self.are_long() { AMPLE_PITCHED } else { LONG_SPAN };
        self.bytes < LONG_SPAN && self.bytes * self.rows >= least
    }

    pub fn suit_a_copy_engine(&self) -> bool {
        self.are_long() || self.are_pitched()
    }

    /// Whether these, of a part of a copy, keep the link full where those of the `whole` can.
    pub fn keep_up(&self, whole: &Self) -> bool {
        self.suit_a_copy_engine() && (self.are_pitched() || self.bytes >= whole.bytes.min(BRISK_SPAN))
    }

    /// Whether these, of a part of a copy, travel about as well as those of the `whole`.
    pub fn are_as_good_as(&self, whole: &Self) -> bool {
        if whole.are_pitched() {
            return self.bytes * self.rows >= AMPLE_PITCHED.min(whole.bytes * whole.rows);
        }
        self.bytes >= whole.bytes.min(if self.batched { AMPLE_SPAN } else { LONG_SPAN })
    }
}

/// The loop of `nest` that has the most turns among those that can be the rows of a pitched copy.
pub(crate) fn row_loop(nest: &Nest) -> Option<usize> {
    let is_even = |&index: &usize| {
        let each = &nest.loops[index];
        each.tokens == 0 && each.steps.iter().all(|step| step.buffers == 0 && (1..=MAX_PITCH).contains(&step.bytes))
    };
    (0..nest.loops.len()).filter(is_even).max_by_key(|&index| nest.loops[index].extent)
}

/// The distance from one id to the next, if they share a buffer.
fn id_stride(side: &Selection) -> Option<u64> {
    let is_slot_in_block = side.slots && side.layout.extent(Axis::Token) > 1;
    let step = side.layout.map(if is_slot_in_block { Axis::Token } else { Axis::Block }).low;
    (step.buffers == 0).then_some(step.bytes)
}

fn stretches_of_neighbours(side: &Selection) -> u64 {
    let IdList::Host(ids) = &side.ids else { return 1 };
    // Slots are neighbours across a block's end only where blocks follow each other as tokens do.
    let tokens = side.layout.extent(Axis::Token);
    let blocks_follow = side.layout.map(Axis::Block).low == side.layout.map(Axis::Token).low * tokens;
    let period = if side.slots && tokens > 1 && !blocks_follow { tokens } else { u64::MAX };
    let is_break = |pair: &&[u32]| pair[1] != pair[0] + 1 || u64::from(pair[1]) % period == 0;
    1 + ids[side.positions()].windows(2).filter(is_break).count() as u64
}

/// The positions of a copy in the order of its host ids, where that order may join short spans into long ones.
pub(crate) fn host_order(host: &Selection, other: &Selection) -> Result<Option<Vec<u32>>> {
    let IdList::Host(ids) = &host.ids else { return Ok(None) };
    let is_whole = |side: &Selection| side.window.count(Axis::Token) == side.ids.len() * side.tokens_per_id();
    let is_paired = host.ids.len() == other.ids.len() && is_whole(host) && is_whole(other) && !other.ids.on_device();
    if !is_paired || id_stride(host).is_none_or(|stride| stride >= BATCHED_SPAN) || ids.is_sorted() {
        return Ok(None);
    }
    let mut order = try_collect(0..ids.len() as u32, "ids")?;
    order.sort_unstable_by_key(|&position| ids[position as usize]);
    Ok(Some(order))
}
