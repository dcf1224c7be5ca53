//! The planner: any two selections of one shape become loop nests around the longest contiguous run.
//!
//! Each axis is cut into stretches on which both sides step evenly, and each combination of stretches is one nest.
//! Nearly every copy is a single nest; a token range that starts or ends inside a block adds one for that end.

use arrayvec::ArrayVec;

use super::Selection;
use crate::error::{Result, require};
use crate::layout::{Axis, Step};
use crate::limits::{MAX_EXTENT, MAX_NESTS};

/// The source's place in a pair.
pub(crate) const SRC: usize = 0;
/// The destination's place in a pair.
pub(crate) const DST: usize = 1;
/// Two loops for each axis inside a block.
const MAX_LOOPS: usize = 10;
/// The least that a GPU reads from its memory or writes to it.
pub(super) const SECTOR_BYTES: u64 = 32;
/// Keeps the count of a run's segments within the kernels' 31-bit divisors.
const MAX_RUN: u64 = 1 << 36;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Loop {
    pub extent: u64,
    pub steps: [Step; 2],
    /// Tokens of the sequence that one turn passes. The one loop where this is not 0 goes through the ids.
    pub tokens: u64,
    /// Places in a cast's table of scales that one turn passes.
    pub scales: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Nest {
    /// Elements that are contiguous on both sides.
    pub run: u64,
    /// Innermost first.
    pub loops: ArrayVec<Loop, MAX_LOOPS>,
    /// Where each side starts, apart from what its block and token add.
    pub origins: [Step; 2],
    /// Where each side starts in its sequence of tokens.
    pub first_tokens: [u64; 2],
    pub first_scale: u64,
}

impl Nest {
    pub fn runs(&self) -> u64 {
        self.loops.iter().map(|each| each.extent).product()
    }
}

/// The order of a nest's loops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Nesting {
    /// Short steps of either side inside, so that both stay within a few DRAM pages at a time. The destination wins a
    /// tie, since writing part of a sector costs more than reading one. But where runs are whole sectors, the loop
    /// through the ids loses it: that one is long, and would keep the other side's neighbours far apart
    /// (`permute_worst`).
    Interleaved,
    /// This side's address order, one id after another.
    Following(usize),
    /// As they come, which is quicker where only the runs are of interest.
    Any,
}

/// `repeats` equal pieces of `length` coordinates, from `offset` in the window. Inside a piece both sides step evenly.
#[derive(Clone, Copy)]
struct Stretch {
    offset: u64,
    length: u64,
    repeats: u64,
}

/// Plans a copy. `scale_steps` says how far one layer and one kv move in a cast's table of scales.
pub(crate) fn nests(sides: [&Selection; 2], nesting: Nesting, scale_steps: [u64; 2]) -> Result<Vec<Nest>> {
    if sides[SRC].window.elements() == 0 {
        return Ok(Vec::new());
    }
    let mut nests = vec![Nest { run: 1, ..Nest::default() }];
    for axis in Axis::INNER {
        let scale = match axis {
            Axis::Layer => scale_steps[0],
            Axis::Kv => scale_steps[1],
            _ => 0,
        };
        let Some(stretches) = stretches(sides, axis, MAX_NESTS / nests.len() as u64)? else {
            let whole = Stretch { offset: 0, length: sides[SRC].window.count(axis), repeats: 1 };
            nests.iter_mut().for_each(|nest| extend(nest, sides, axis, whole, scale));
            continue;
        };
        let pairs = nests.iter().flat_map(|nest| stretches.iter().map(move |&stretch| (nest.clone(), stretch)));
        nests = pairs
            .map(|(mut nest, stretch)| {
                extend(&mut nest, sides, axis, stretch, scale);
                nest
            })
            .collect();
    }
    for nest in &mut nests {
        grow_run(nest, sides);
        if nesting != Nesting::Any {
            let whole_sectors = (nest.run * sides[DST].layout.dtype().size()).is_multiple_of(SECTOR_BYTES);
            nest.loops.sort_unstable_by_key(|each| depth(each, sides, nesting, whole_sectors));
            fuse_loops(nest);
        }
    }
    Ok(nests)
}

/// After how many coordinates a side's even stepping along `axis` breaks, if it does inside the window.
fn period(side: &Selection, axis: Axis) -> Option<u64> {
    let split = side.layout.map(axis).period;
    let period = match axis {
        Axis::Token if side.slots => 1,
        Axis::Token => split.unwrap_or(side.tokens_per_id()),
        _ => split?,
    };
    let range = side.window.range(axis);
    (range.start / period != (range.end - 1) / period).then_some(period)
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// None where both sides step evenly all along the axis.
fn stretches(sides: [&Selection; 2], axis: Axis, most: u64) -> Result<Option<Vec<Stretch>>> {
    let count = sides[SRC].window.count(axis);
    let starts = sides.map(|side| side.window.start(axis));
    let periods = sides.map(|side| period(side, axis));
    let (length, start) = match periods {
        [None, None] => return Ok(None),
        [Some(period), None] => (period, starts[SRC]),
        [None, Some(period)] => (period, starts[DST]),
        [Some(a), Some(b)] => (gcd(gcd(a, b), starts[SRC].abs_diff(starts[DST])), starts[SRC]),
    };
    let head = start.next_multiple_of(length) - start;
    let repeats = (count - head) / length;
    let tail = head + repeats * length;
    // Tokens go through a lookup for each piece. Other axes repeat only where each piece is a whole period.
    let loops = axis == Axis::Token || periods.iter().flatten().all(|&period| period == length);
    require!(
        2 + if loops { 1 } else { repeats } <= most,
        "the two layouts split axis {axis} so differently that the copy needs over {MAX_NESTS} loop nests"
    );
    let mut stretches = vec![Stretch { offset: 0, length: head, repeats: 1 }];
    if loops {
        stretches.push(Stretch { offset: head, length, repeats });
    } else {
        stretches.extend((0..repeats).map(|piece| Stretch { offset: head + piece * length, length, repeats: 1 }));
    }
    stretches.push(Stretch { offset: tail, length: count - tail, repeats: 1 });
    stretches.retain(|stretch| stretch.length * stretch.repeats > 0);
    Ok(Some(stretches))
}

/// Adds one stretch of one axis to a nest. `scale` is how far one coordinate moves the scale.
fn extend(nest: &mut Nest, sides: [&Selection; 2], axis: Axis, stretch: Stretch, scale: u64) {
    let Stretch { offset, length, repeats } = stretch;
    let firsts = sides.map(|side| side.window.start(axis) + offset);
    let maps = sides.map(|side| side.layout.map(axis));
    let mut outer = Loop { extent: repeats, scales: scale * length, ..Loop::default() };
    if axis == Axis::Token {
        nest.first_tokens = firsts;
        outer.tokens = length;
    } else {
        for side in [SRC, DST] {
            nest.origins[side] = nest.origins[side] + maps[side].at(firsts[side]);
            let periodic = period(sides[side], axis).is_some();
            outer.steps[side] = if periodic { maps[side].high } else { maps[side].low * length };
        }
    }
    nest.first_scale += offset * scale;
    let inner = Loop { extent: length, steps: maps.map(|map| map.low), tokens: 0, scales: scale };
    nest.loops.extend([inner, outer].into_iter().filter(|each| each.extent > 1));
}

/// Moves into the run every loop that continues it on both sides.
fn grow_run(nest: &mut Nest, sides: [&Selection; 2]) {
    loop {
        let continued = sides.map(|side| Step::bytes(nest.run * side.layout.dtype().size()));
        let continues = |each: &Loop| each.steps == continued && each.scales == 0 && nest.run * each.extent <= MAX_RUN;
        let Some(index) = nest.loops.iter().position(continues) else { return };
        nest.run *= nest.loops.remove(index).extent;
    }
}

/// A sort key that is smaller for loops that belong further inside.
fn depth(each: &Loop, sides: [&Selection; 2], nesting: Nesting, whole_sectors: bool) -> (u64, u64) {
    let distances = [SRC, DST].map(|side| {
        let step = match each.tokens {
            0 => each.steps[side],
            tokens if tokens < sides[side].tokens_per_id() => sides[side].layout.map(Axis::Token).low * tokens,
            _ => return u64::MAX,
        };
        if step.buffers > 0 { u64::MAX / 2 + step.buffers } else { step.bytes }
    });
    match nesting {
        Nesting::Interleaved if whole_sectors && each.tokens > 0 => (distances[SRC].min(distances[DST]), u64::MAX),
        Nesting::Interleaved | Nesting::Any => (distances[SRC].min(distances[DST]), distances[DST]),
        Nesting::Following(side) => (distances[side], distances[1 - side]),
    }
}

/// Joins neighbouring loops that step as one, which saves the kernel a division for each row.
fn fuse_loops(nest: &mut Nest) {
    let mut fused = ArrayVec::<Loop, MAX_LOOPS>::new();
    for outer in nest.loops.drain(..) {
        match fused.last_mut() {
            Some(inner)
                if inner.tokens + outer.tokens == 0
                    && inner.steps.map(|step| step * inner.extent) == outer.steps
                    && inner.scales * inner.extent == outer.scales
                    && inner.extent * outer.extent <= MAX_EXTENT =>
            {
                inner.extent *= outer.extent;
            }
            _ => fused.push(outer),
        }
    }
    nest.loops = fused;
}
