//! Finds a race between accesses whose caches share memory, exactly, and without visiting their rows.
//!
//! What one id touches in one buffer is a *piece*: a start, and nested loops around a run. Pieces whose extents are
//! apart cannot race. Those whose extents overlap lose their widest loop, a few turns of which stand for all the rest
//! (see [`peel`]), until they are apart or only runs are left.

use std::ops::Range;

use super::{Access, Element, clusters, shared_memory};
use crate::error::{Result, try_gather, try_push, try_vec};
use crate::layout::{Axis, Layout, Step};
use crate::plan::nest::{DST, Loop, Nest, Nesting, SRC, nests};
use crate::plan::selection::Selection;

const WHAT: &str = "ids to check in caches that share memory";

/// One loop nest of an access. It is planned as a copy to `logical`, so that each byte's place there tells which
/// element it belongs to.
struct Pattern<'a> {
    access: &'a Access<'a>,
    /// A dense layout of the cache's geometry, in the order of [`Axis::ALL`].
    logical: Layout,
    /// Only the loops that stay in one buffer and one id are left in it, by falling stride.
    nest: Nest,
    buffer_loops: Vec<Loop>,
    id_loop: Loop,
}

/// What some turns of a pattern's id loop touch in one buffer.
struct Part<'a> {
    pattern: &'a Pattern<'a>,
    turns: Range<u64>,
    /// The buffer's address.
    base: u64,
    /// What the buffer's coordinates add to a place in the logical layout.
    logical: u64,
}

#[derive(Clone, Copy)]
struct Piece<'a> {
    pattern: &'a Pattern<'a>,
    start: u64,
    end: u64,
    /// The first byte's place in the logical layout.
    logical: u64,
    position: u32,
    /// How many of the pattern's loops it has lost.
    peeled: u32,
}

/// Refuses two elements that share a byte, if at least one is written.
pub(super) fn check_bytes(accesses: &[&Access<'_>]) -> Result<()> {
    let mut patterns = Vec::new();
    for access in accesses {
        Pattern::plan(access, &mut patterns)?;
    }
    let mut parts = Vec::new();
    for pattern in &patterns {
        pattern.find_parts(&mut parts)?;
    }
    parts.sort_unstable_by_key(|part| (part.base, std::ptr::from_ref(part.pattern), part.logical));
    let written = |group: &&[Part<'_>]| group.iter().any(|part| part.pattern.access.writes);
    let mut groups = try_gather(clusters(&parts, Part::buffer).filter(written), WHAT)?;
    // Caches with a buffer for each layer mostly lie alike in every layer, and then one layer stands for all.
    groups.sort_unstable_by(|a, b| arrangement(a).cmp(arrangement(b)));
    groups.dedup_by(|a, b| arrangement(a).eq(arrangement(b)));
    for group in groups {
        let count = group.iter().map(|part| (part.turns.end - part.turns.start) as usize).sum();
        let mut pieces = try_vec(count, WHAT)?;
        pieces.extend(group.iter().flat_map(Part::pieces));
        if let Some(runs) = search(pieces)? {
            let shared = runs[0].start.max(runs[1].start);
            return Err(shared_memory(runs.map(|run| run.element_at(shared))));
        }
    }
    Ok(())
}

/// All that decides whether a group of parts has a race.
fn arrangement(group: &[Part<'_>]) -> impl Iterator<Item = (usize, u64, u64)> {
    group.iter().map(|part| (std::ptr::from_ref(part.pattern).addr(), part.turns.start, part.base - group[0].base))
}

/// Two runs that overlap, of which at least one is written.
fn search(pieces: Vec<Piece<'_>>) -> Result<Option<[Piece<'_>; 2]>> {
    let mut pending = vec![pieces];
    while let Some(mut pieces) = pending.pop() {
        pieces.sort_unstable_by_key(|piece| (piece.start, std::ptr::from_ref(piece.pattern), piece.position));
        for cluster in clusters(&pieces, Piece::extent) {
            let Some(writer) = cluster.iter().position(|piece| piece.pattern.access.writes) else { continue };
            if cluster.len() == 1 {
                continue;
            }
            if let Some(widest) = cluster.iter().filter_map(Piece::stride).max() {
                try_push(&mut pending, peel(cluster, widest)?, WHAT)?;
                continue;
            }
            // Only runs are left. In a cluster, each but the first overlaps an earlier one.
            let later = writer.max(1);
            let earlier = cluster.iter().find(|run| run.end > cluster[later].start);
            return Ok(earlier.map(|&earlier| [earlier, cluster[later]]));
        }
    }
    Ok(None)
}

/// Replaces each piece whose widest loop has this `stride` by those of its turns that are needed to find a race.
///
/// If turn `i` of one such piece meets turn `j` of another, then so do the turns before each, until one
/// of the two is a first turn. So if there is a race, there is one that involves an *anchor*: a first turn, or a piece
/// with no such loop. Turns that reach no anchor are dropped. `cluster` is sorted by start.
fn peel<'a>(cluster: &[Piece<'a>], stride: u64) -> Result<Vec<Piece<'a>>> {
    let mut anchors: Vec<Range<u64>> = try_vec(cluster.len(), WHAT)?;
    for piece in cluster {
        let anchor = if piece.stride() == Some(stride) { piece.turn(0).extent() } else { piece.extent() };
        match anchors.last_mut() {
            Some(last) if anchor.start <= last.end => last.end = last.end.max(anchor.end),
            _ => anchors.push(anchor),
        }
    }
    let mut kept = try_vec(cluster.len(), WHAT)?;
    for piece in cluster {
        if piece.stride() != Some(stride) {
            try_push(&mut kept, *piece, WHAT)?;
            continue;
        }
        let mut index = 0;
        while index < piece.loops()[0].extent {
            let turn = piece.turn(index);
            let Some(next) = anchors.get(anchors.partition_point(|anchor| anchor.end <= turn.start)) else { break };
            if next.start < turn.end {
                try_push(&mut kept, turn, WHAT)?;
            } else {
                index += (next.start - turn.end) / stride;
            }
            index += 1;
        }
    }
    Ok(kept)
}

impl<'a> Pattern<'a> {
    fn plan(access: &'a Access<'a>, patterns: &mut Vec<Self>) -> Result<()> {
        let layout = &access.selection.layout;
        debug_assert!(!access.writes || layout.overlapping_axis().is_none(), "a written piece overlaps itself");
        let logical = Layout::dense(layout.dtype(), &Axis::ALL.map(|axis| (axis, layout.extent(axis))))?;
        let in_logical = Selection { layout: logical.clone(), ..access.selection.clone() };
        for mut nest in nests([access.selection, &in_logical], Nesting::Any, [0; 2])? {
            let once = Loop { extent: 1, ..Loop::default() };
            let id_loop = nest.loops.iter().copied().find(|each| each.tokens > 0).unwrap_or(once);
            let buffer_loops = nest.loops.iter().copied().filter(|each| each.steps[SRC].buffers > 0).collect();
            // A source's loop with no stride goes too, since it only reads the same bytes again.
            nest.loops.retain(|each| each.steps[SRC].bytes > 0);
            nest.loops.sort_unstable_by_key(|each| std::cmp::Reverse(each.steps[SRC].bytes));
            try_push(patterns, Self { access, logical: logical.clone(), nest, buffer_loops, id_loop }, WHAT)?;
        }
        Ok(())
    }

    /// Where in the sequence of tokens a turn of the id loop starts.
    fn token(&self, turn: u64) -> u64 {
        self.nest.first_tokens[SRC] + turn * self.id_loop.tokens
    }

    /// Where a turn of the id loop starts, in the cache and in the logical layout.
    fn origins(&self, turn: u64) -> [Step; 2] {
        let (block, token) = self.access.selection.locate(self.token(turn));
        let offset = |layout: &Layout| layout.map(Axis::Block).at(block) + layout.map(Axis::Token).at(token);
        [self.nest.origins[SRC] + offset(&self.access.selection.layout), self.nest.origins[DST] + offset(&self.logical)]
    }

    /// Adds a part for each buffer, with all the ids together unless they choose the buffers.
    fn find_parts<'p>(&'p self, parts: &mut Vec<Part<'p>>) -> Result<()> {
        let block = self.access.selection.layout.map(Axis::Block);
        let together = if block.high.buffers + block.low.buffers > 0 { 1 } else { self.id_loop.extent };
        let buffers: u64 = self.buffer_loops.iter().map(|each| each.extent).product();
        for first in (0..self.id_loop.extent).step_by(together as usize) {
            let first_buffer = self.origins(first)[SRC].buffers;
            for mut index in 0..buffers {
                let (mut buffer, mut logical) = (first_buffer, 0);
                for each in &self.buffer_loops {
                    buffer += index % each.extent * each.steps[SRC].buffers;
                    logical += index % each.extent * each.steps[DST].bytes;
                    index /= each.extent;
                }
                let base = self.access.placement.bases()[buffer as usize];
                try_push(parts, Part { pattern: self, turns: first..first + together, base, logical }, WHAT)?;
            }
        }
        Ok(())
    }
}

impl<'a> Part<'a> {
    fn buffer(&self) -> Range<u64> {
        self.base..self.base + self.pattern.access.selection.layout.buffer_bytes()
    }

    fn pieces(&self) -> impl Iterator<Item = Piece<'a>> {
        let (pattern, selection) = (self.pattern, self.pattern.access.selection);
        let reach: u64 = pattern.nest.loops.iter().map(|each| (each.extent - 1) * each.steps[SRC].bytes).sum();
        let span = reach + pattern.nest.run * selection.layout.dtype().size();
        self.turns.clone().map(move |turn| {
            let origins = pattern.origins(turn);
            let (start, logical) = (self.base + origins[SRC].bytes, self.logical + origins[DST].bytes);
            let position = (pattern.token(turn) / selection.tokens_per_id()) as u32;
            Piece { pattern, start, end: start + span, logical, position, peeled: 0 }
        })
    }
}

impl<'a> Piece<'a> {
    fn extent(&self) -> Range<u64> {
        self.start..self.end
    }

    /// The loops that it has left, widest first.
    fn loops(&self) -> &[Loop] {
        &self.pattern.nest.loops[self.peeled as usize..]
    }

    /// That of its widest loop, or none if it is a run.
    fn stride(&self) -> Option<u64> {
        self.loops().first().map(|widest| widest.steps[SRC].bytes)
    }

    /// The element of a run that holds the byte at `address`.
    fn element_at(&self, address: u64) -> Element<'a> {
        let (logical, strides) = (self.logical + (address - self.start), self.pattern.logical.strides());
        let coordinates = std::array::from_fn(|axis| logical / strides[axis].bytes % strides[axis].extent);
        Element { access: self.pattern.access, position: self.position, coordinates }
    }

    /// One turn of its widest loop.
    fn turn(&self, index: u64) -> Self {
        let Loop { extent, steps, .. } = self.loops()[0];
        Self {
            start: self.start + index * steps[SRC].bytes,
            end: self.end - (extent - 1 - index) * steps[SRC].bytes,
            logical: self.logical + index * steps[DST].bytes,
            peeled: self.peeled + 1,
            ..*self
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::super::check_races;
    use super::*;
    use crate::layout::{Dtype, Geometry, Placement, Stride};
    use crate::plan::selection::IdList;

    /// A thousand blocks of this have 2^36 rows, which no check could visit.
    const HUGE: Geometry = Geometry { blocks: 2048, layers: 1 << 10, kv: 2, tokens: 1 << 10, heads: 32, dim: 12 };
    const AXES: [&str; 5] = [
        "layer block kv token head dim",
        "block head layer kv token dim",
        "layer kv head token block dim",
        "layer / kv block token head dim",
        "layer kv / head block token dim",
    ];

    /// A cache of these `columns` of each row of one array, and a selection of every other id from `first_id`.
    fn view(axes: &str, columns: Range<u64>, first_id: i64, slots: bool) -> (Placement, Selection) {
        let array = Layout::parse(axes, Dtype::U8, HUGE).unwrap();
        let mut strides = array.strides().to_vec();
        *strides.last_mut().unwrap() = Stride { axis: Axis::Dim, extent: columns.end - columns.start, bytes: 1 };
        let layout = Layout::from_strides(&strides, Dtype::U8, array.buffer_axes()).unwrap();
        let bases = (0..array.buffer_count()).map(|buffer| buffer * array.buffer_bytes() + columns.start);
        let ids = (0..1000).map(|index: i32| first_id + 2 * i64::from(index));
        let ids = IdList::checked(ids, HUGE.blocks, "ids", "blocks").unwrap();
        (Placement::new(&layout, bases.collect()).unwrap(), Selection::new(layout, ids, slots))
    }

    fn writes_race(views: [(Placement, Selection); 2]) -> bool {
        let accesses =
            views.iter().map(|(placement, selection)| Access { placement, selection, copy: None, writes: true });
        check_races(accesses.collect()).is_err()
    }

    /// One block with long loops, whose strides another such cache often shares, and the address of each of its bytes.
    fn draw_view(rng: &mut fastrand::Rng) -> ((Placement, Selection), HashSet<u64>) {
        let base = rng.u64(..600);
        let (mut strides, mut bytes, mut span) = (Vec::new(), HashSet::from([base]), 1);
        for (axis, usual) in [(Axis::Dim, 1), (Axis::Head, 7), (Axis::Token, 60), (Axis::Layer, 500)] {
            let (extent, stride) = (rng.u64(1..if usual == 1 { 4 } else { 9 }), span.max(usual + rng.u64(..6) / 5));
            bytes = bytes.iter().flat_map(|byte| (0..extent).map(move |turn| byte + turn * stride)).collect();
            strides.insert(0, Stride { axis, extent, bytes: stride });
            span += (extent - 1) * stride;
        }
        let layout = Layout::from_strides(&strides, Dtype::U8, 0).unwrap();
        ((Placement::new(&layout, vec![base]).unwrap(), Selection::whole(layout)), bytes)
    }

    #[test]
    fn dropping_turns_loses_no_race() {
        for seed in 0..5000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let [(first, first_bytes), (second, second_bytes)] = [0, 1].map(|_| draw_view(&mut rng));
            assert_eq!(writes_race([first, second]), !first_bytes.is_disjoint(&second_bytes), "seed {seed}");
        }
    }

    #[test]
    fn the_cost_does_not_grow_with_the_rows() {
        for axes in AXES {
            for slots in [false, true] {
                let races =
                    |columns, first_id| writes_race([view(axes, 0..8, 0, slots), view(axes, columns, first_id, slots)]);
                assert!(!races(8..12, 0), "values beside their scales, in {axes}");
                assert!(!races(0..12, 1), "the same memory with other ids, in {axes}");
                assert!(races(7..12, 0), "one column in common, in {axes}");
            }
        }
    }
}
