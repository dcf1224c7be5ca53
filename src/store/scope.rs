//! What a binding shares with its holds and transfers.

use std::ops::Range;

use super::index::arena::{Index, Ref};
use super::index::keys::Level;
use super::index::order::MOST_REUSES;
use super::index::records::entry::REUSES;
use super::session::Session;
use super::share::Share;
use super::space::{Description, Shape};
use crate::api::cache::Cache;
use crate::api::request::{Ids, Side};
use crate::error::{Result, error, require, try_push};
use crate::layout::Axis;
use crate::plan::{Access, check_races};
use crate::steps::engine::Engine;
use crate::steps::job::Operand;

pub(crate) struct Scope {
    pub description: Description,
    /// By their numbers.
    pub shapes: Vec<Shape>,
    pub caches: Vec<Option<Cache>>,
    pub is_prefix: bool,
    pub session: Session,
}

/// For each of a space's caches that this process has: its number, and the engine's blocks of one call.
pub(crate) type Sides = Vec<(usize, Operand)>;

impl Scope {
    pub fn space(&self, index: &Index<'_>) -> Option<Ref> {
        index.space(&self.description.digest())
    }

    /// The shapes of the caches that this process has.
    pub fn own_shapes(&self) -> impl Iterator<Item = &Shape> + Clone {
        self.shapes.iter().zip(&self.caches).filter(|(_, cache)| cache.is_some()).map(|(shape, _)| shape)
    }

    /// What this process reads of a key. A scheduler, which has no cache, prefetches all of it.
    pub fn wanted(&self) -> Vec<Share> {
        let own: Vec<_> = self.own_shapes().map(|shape| shape.own).collect();
        if own.is_empty() { self.shapes.iter().map(|shape| shape.whole).collect() } else { own }
    }

    /// The stages of a call: one, or one for each layer.
    pub fn stages(&self, by_layer: bool) -> Range<u32> {
        let layers = self.own_shapes().map(|shape| shape.own.layer_count() as u32).max();
        0..layers.filter(|_| by_layer).unwrap_or(1)
    }

    /// The `turn`th of `count` positions to be pinned. The first pinned ends up the newest, as a prefix's head must.
    pub fn position_to_pin(&self, turn: usize, count: usize) -> usize {
        if self.is_prefix { turn } else { count - 1 - turn }
    }

    /// Checks the engine's blocks of a call of `keys` keys.
    pub fn sides(&self, engine: &Engine, blocks: Ids<'_>, keys: usize, are_written: bool) -> Result<Sides> {
        let count = match blocks {
            Ids::I32(ids) => ids.len(),
            Ids::I64(ids) => ids.len(),
            Ids::Device(_) => return Err(error!(Unsupported, "blocks are on the GPU; pass them from the host")),
        };
        require!(count == keys, "there are {keys} keys, but {count} blocks; give one block for each key");
        let mut sides = Sides::new();
        for (number, cache) in self.caches.iter().enumerate() {
            let Some(side) = cache.as_ref().map(|cache| Side::blocks(cache, blocks)) else { continue };
            let operand = side.check(engine, ["", "blocks", "slots"])?;
            if are_written {
                side.check_writable(&operand.selection)?;
            }
            sides.push((number, operand));
        }
        require!(!sides.is_empty(), "the binding has only layouts, so it cannot put or get; bind the engine's cache");
        let written = sides.iter().filter(|_| are_written).filter_map(|(_, side)| {
            Some(Access { placement: &side.cache()?.placement, selection: &side.selection, copy: None, writes: true })
        });
        check_races(written.collect()).map(|()| sides)
    }

    /// Counts a use of a key that is there. All ranks use it together, so only that of the first layer and head counts.
    pub fn reuse(&self, index: &Index<'_>, key: Ref) {
        if self.own_shapes().next().is_some_and(|shape| shape.own.layers[0] == 0 && shape.own.heads[0] == 0) {
            index.note_reuse(index.is_any_in(Level::Memory, key), true);
            raise(index, key, index.get(key, REUSES) + 1);
        }
    }

    /// Gives each pinned key of a prefix the reuses of the one after it, so that it outlives that. A head is used
    /// whenever its tail is, but may have been forgotten, or left out of a call.
    pub fn raise_heads(&self, index: &Index<'_>, keys: impl DoubleEndedIterator<Item = Ref>) {
        let mut most = 0;
        for key in keys.rev().filter(|&key| self.is_prefix && !index.is_void(key)) {
            raise(index, key, most);
            most = index.get(key, REUSES);
            index.commit();
        }
    }
}

/// Gives a key at least these reuses, as far as any key has them.
pub(crate) fn raise(index: &Index<'_>, key: Ref, reuses: u64) {
    if reuses.min(MOST_REUSES) > index.get(key, REUSES) {
        index.touch(key, reuses.min(MOST_REUSES));
    }
}

/// Narrows a side to some of its layers and heads.
pub(crate) fn narrowed(side: &Operand, [layers, heads]: [Range<u64>; 2]) -> Operand {
    let mut side = side.clone();
    side.selection.window = side.selection.window.with(Axis::Layer, layers).with(Axis::Head, heads);
    side
}

/// The runs of neighbours among rising positions.
pub(crate) fn runs(positions: impl Iterator<Item = usize>) -> Result<Vec<Range<usize>>> {
    let mut runs = Vec::<Range<usize>>::new();
    for position in positions {
        match runs.last_mut() {
            Some(run) if run.end == position => run.end += 1,
            _ => try_push(&mut runs, position..position + 1, "keys")?,
        }
    }
    Ok(runs)
}
