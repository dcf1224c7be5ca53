//! Walks a loop nest on the host, giving the addresses of its runs.

use super::nest::{DST, Loop, Nest, Nesting, SRC, nests};
use super::selection::Selection;
use crate::error::Result;
use crate::layout::{Axis, Step};

/// Evenly spaced runs: all the turns of a nest's innermost loop, so that the caller's hot loop is its own.
#[derive(Clone, Copy, Default, Debug)]
pub(crate) struct Runs {
    /// The first run's address on each side.
    pub addresses: [u64; 2],
    pub strides: [u64; 2],
    pub count: u64,
    /// Elements in each run.
    pub elements: u64,
    /// The place in a cast's table of scales.
    pub scale: usize,
    /// Where each side is in its sequence of tokens.
    pub tokens: [u64; 2],
}

impl Runs {
    /// The source and destination address of each run.
    pub fn pairs(self) -> impl Iterator<Item = [u64; 2]> {
        (0..self.count).map(move |turn| [SRC, DST].map(|side| self.addresses[side] + turn * self.strides[side]))
    }
}

/// For two sides of one buffer each: gives each run's offset on both, and its bytes, in the order of the source.
pub(crate) fn each_run(sides: [&Selection; 2], mut visit: impl FnMut([u64; 2], usize) -> Result<()>) -> Result<()> {
    let size = sides[SRC].layout.dtype().size();
    for nest in nests(sides, Nesting::Following(SRC), [0; 2])? {
        nest.walk(sides, [&[0]; 2], |runs| {
            runs.pairs().try_for_each(|offsets| visit(offsets, (runs.elements * size) as usize))
        })?;
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Cursor {
    steps: [Step; 2],
    tokens: [u64; 2],
    scale: u64,
}

struct Walk<'a, F> {
    nest: &'a Nest,
    sides: [&'a Selection; 2],
    bases: [&'a [u64]; 2],
    row: Loop,
    visit: F,
}

/// Whether its turns differ only by a stride on each side.
fn is_even(each: &Loop) -> bool {
    each.tokens + each.scales + each.steps[SRC].buffers + each.steps[DST].buffers == 0
}

impl Nest {
    /// Calls `visit` for every run. `bases` holds the address of each buffer of each side.
    pub fn walk(
        &self,
        sides: [&Selection; 2],
        bases: [&[u64]; 2],
        visit: impl FnMut(Runs) -> Result<()>,
    ) -> Result<()> {
        let (row, outer) = match self.loops.split_first() {
            Some((first, outer)) if is_even(first) => (*first, outer),
            _ => (Loop { extent: 1, ..Loop::default() }, &self.loops[..]),
        };
        let mut walk = Walk { nest: self, sides, bases, row, visit };
        let mut start = Cursor { steps: self.origins, tokens: self.first_tokens, scale: self.first_scale };
        if outer.iter().all(|each| each.tokens == 0) {
            walk.look_up(&mut start);
        }
        walk.descend(outer, start)
    }
}

impl<F: FnMut(Runs) -> Result<()>> Walk<'_, F> {
    fn look_up(&self, cursor: &mut Cursor) {
        for (side, selection) in self.sides.iter().enumerate() {
            let (block, token) = selection.locate(cursor.tokens[side]);
            let layout = &selection.layout;
            cursor.steps[side] =
                cursor.steps[side] + layout.map(Axis::Block).at(block) + layout.map(Axis::Token).at(token);
        }
    }

    fn row_at(&self, at: Cursor) -> Runs {
        Runs {
            addresses: [SRC, DST].map(|side| self.bases[side][at.steps[side].buffers as usize] + at.steps[side].bytes),
            strides: self.row.steps.map(|step| step.bytes),
            count: self.row.extent,
            elements: self.nest.run,
            scale: at.scale as usize,
            tokens: at.tokens,
        }
    }

    fn descend(&mut self, loops: &[Loop], at: Cursor) -> Result<()> {
        let Some((outer, inner)) = loops.split_last() else {
            let row = self.row_at(at);
            return (self.visit)(row);
        };
        // Rows that are evenly spaced need no cursor each, which leaves less to do between them (`cpu_permute`).
        if inner.is_empty() && is_even(outer) {
            let first = self.row_at(at);
            return (0..outer.extent).try_for_each(|turn| {
                let addresses = [SRC, DST].map(|side| first.addresses[side] + outer.steps[side].bytes * turn);
                (self.visit)(Runs { addresses, ..first })
            });
        }
        for turn in 0..outer.extent {
            let mut next = Cursor {
                steps: [SRC, DST].map(|side| at.steps[side] + outer.steps[side] * turn),
                tokens: at.tokens.map(|token| token + outer.tokens * turn),
                scale: at.scale + outer.scales * turn,
            };
            if outer.tokens > 0 {
                self.look_up(&mut next);
            }
            self.descend(inner, next)?;
        }
        Ok(())
    }
}
