//! Finds two accesses of a transfer that touch the same bytes, where at least one writes.
//!
//! Inside one cache, coordinates decide, at a cost that grows with the ids. Only caches whose buffers overlap are
//! compared by address, in [`bytes`].

mod bytes;

use std::ops::Range;

use super::{IdList, Selection};
use crate::error::{Error, Result, error, try_collect, try_gather, try_push, try_vec};
use crate::layout::{Axis, Placement};

/// One side of one copy.
pub(crate) struct Access<'a> {
    pub placement: &'a Placement,
    pub selection: &'a Selection,
    /// Which copy, where the transfer has several.
    pub copy: Option<usize>,
    /// If so, the layout's strides must not overlap, though its buffers may.
    pub writes: bool,
}

impl Access<'_> {
    fn describe(&self, position: u32) -> String {
        let side = if self.writes { "dst" } else { "src" };
        let unit = if self.selection.slots { "slots" } else { "blocks" };
        let copy = self.copy.map_or(String::new(), |copy| format!("copies[{copy}]."));
        format!("{copy}{side}_{unit}[{position}] (id {})", self.selection.ids.get(position.into()))
    }

    fn layers(&self) -> Range<u64> {
        self.selection.window.range(Axis::Layer)
    }

    fn shares_rows_with(&self, other: &Self) -> bool {
        [Axis::Layer, Axis::Kv, Axis::Head].into_iter().all(|axis| {
            let (a, b) = (self.selection.window.range(axis), other.selection.window.range(axis));
            a.start < b.end && b.start < a.end
        })
    }
}

/// One of two elements that share a byte.
struct Element<'a> {
    access: &'a Access<'a>,
    /// In the access's ids.
    position: u32,
    /// On each of [`Axis::ALL`].
    coordinates: [u64; 6],
}

/// Slots that one id of one access touches.
struct Touch {
    range: Range<u64>,
    access: u32,
    position: u32,
}

/// Refuses a transfer with a race. Ids on the device are not known here, and are not checked.
pub(crate) fn check_races(mut accesses: Vec<Access<'_>>) -> Result<()> {
    accesses.retain(|access| !access.selection.ids.on_device() && access.selection.bytes() > 0);
    accesses.sort_unstable_by_key(|access| {
        (access.placement.hull().start, access.placement.id(), access.layers().start, access.copy, access.writes)
    });
    let caches = try_gather(accesses.chunk_by(|a, b| a.placement.id() == b.placement.id()), "caches")?;
    let written = |cache: &[Access<'_>]| cache.iter().any(|access| access.writes);
    let mut by_bytes = try_collect(std::iter::repeat_n(false, caches.len()), "caches")?;
    for (index, &cache) in caches.iter().enumerate() {
        let placement = cache[0].placement;
        if written(cache) {
            // One copy a layer then costs no more than as many transfers, where a single sweep would compare every
            // layer with every other.
            clusters(cache, Access::layers).try_for_each(check_slots)?;
            by_bytes[index] |= placement.aliased();
        }
        let later = caches.iter().enumerate().skip(index + 1);
        for (other, &near) in later.take_while(|(_, near)| near[0].placement.hull().start < placement.hull().end) {
            if (written(cache) || written(near)) && placement.touches(near[0].placement) {
                (by_bytes[index], by_bytes[other]) = (true, true);
            }
        }
    }
    let suspects = caches.iter().zip(by_bytes).filter(|(_, suspect)| *suspect).flat_map(|(cache, _)| *cache);
    bytes::check_bytes(&try_gather(suspects, "copies")?)
}

/// The same for a transfer of one copy. Between two separate caches it allocates nothing for consecutive ids.
pub(crate) fn check_race_of_one([read, write]: [Access<'_>; 2]) -> Result<()> {
    let (from, to) = (read.placement, write.placement);
    if from.id() != to.id() && !to.aliased() && !to.touches(from) && ids_differ(write.selection)? {
        return Ok(());
    }
    check_races(vec![read, write])
}

/// Cuts items, sorted by where their ranges start, wherever no range reaches across.
fn clusters<T>(mut rest: &[T], range: impl Fn(&T) -> Range<u64>) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut end = range(rest.first()?).end;
        let apart = rest.iter().map(&range).position(|next| {
            let beyond = next.start >= end;
            end = end.max(next.end);
            beyond
        });
        rest.split_off(..apart.unwrap_or(rest.len()))
    })
}

/// Whether no id repeats. It settles the usual case, one writer alone in its cache, in a nanosecond or two an id.
fn ids_differ(selection: &Selection) -> Result<bool> {
    /// Clearing this many words takes no longer than sorting an id, so the cost grows with the ids and not the pool.
    const WORDS_AN_ID: usize = 16;
    let IdList::Host(ids) = &selection.ids else { return Ok(true) };
    let ids = &ids[selection.positions()];
    let words = Selection::id_limit(&selection.layout, selection.slots).div_ceil(64) as usize;
    if words > WORDS_AN_ID * ids.len() {
        let mut sorted = try_collect(ids.iter().copied(), "ids to check")?;
        sorted.sort_unstable();
        return Ok(sorted.is_sorted_by(|a, b| a < b));
    }
    let mut seen = try_collect(std::iter::repeat_n(0u64, words), "ids to check")?;
    Ok(ids.iter().all(|&id| {
        let (word, bit) = (&mut seen[id as usize / 64], 1 << (id % 64));
        std::mem::replace(word, *word | bit) & bit == 0
    }))
}

fn check_slots(accesses: &[Access<'_>]) -> Result<()> {
    let count = accesses.iter().map(|access| access.selection.positions().len()).sum();
    if count == 1 || matches!(accesses, [only] if ids_differ(only.selection)?) {
        return Ok(());
    }
    let mut touches = try_vec(count, "ids to check")?;
    for (index, Access { selection, .. }) in accesses.iter().enumerate() {
        let (tokens, per_id) = (selection.window.range(Axis::Token), selection.tokens_per_id());
        touches.extend(selection.positions().map(|position| {
            let (first, slot) = (position as u64 * per_id, selection.ids.get(position as u64) * per_id);
            let range = slot + tokens.start.saturating_sub(first)..slot + per_id.min(tokens.end - first);
            Touch { range, access: index as u32, position: position as u32 }
        }));
    }
    sweep(touches, accesses)
}

/// Compares each touch with the earlier ones that are still open. Reads are never compared with reads.
fn sweep(mut touches: Vec<Touch>, accesses: &[Access<'_>]) -> Result<()> {
    let access = |index: u32| &accesses[index as usize];
    touches.sort_unstable_by_key(|touch| (touch.range.start, touch.access, touch.position));
    let (mut reads, mut writes) = (Vec::<&Touch>::new(), Vec::<&Touch>::new());
    for touch in &touches {
        let this = access(touch.access);
        writes.retain(|open| open.range.end > touch.range.start);
        if this.writes {
            reads.retain(|open| open.range.end > touch.range.start);
        }
        let mut rivals = writes.iter().chain(if this.writes { &reads[..] } else { &[] });
        if let Some(rival) = rivals.find(|open| access(open.access).shares_rows_with(this)) {
            return Err(race(access(rival.access).describe(rival.position), this.describe(touch.position)));
        }
        match reads.last_mut() {
            _ if this.writes => try_push(&mut writes, touch, "ids to check")?,
            Some(last) if last.access == touch.access && last.range.end <= touch.range.end => *last = touch,
            _ => try_push(&mut reads, touch, "ids to check")?,
        }
    }
    Ok(())
}

fn race(first: String, second: String) -> Error {
    error!(
        InvalidArgument,
        "{first} and {second} race: they overlap in memory and at least one is written; use distinct ids or \
         buffers, or separate transfers"
    )
}

/// Names what makes two elements overlap, which their ids alone do not show.
fn shared_memory(mut elements: [Element<'_>; 2]) -> Error {
    elements.sort_by_key(|element| (element.access.copy, element.access.writes, element.position, element.coordinates));
    let [first, second] = elements.each_ref().map(|element| element.access.describe(element.position));
    let [a, b] = &elements;
    if a.access.placement.id() != b.access.placement.id() {
        return error!(
            InvalidArgument,
            "{first} and {second} race: their two caches share that memory, and at least one is written; use distinct \
             ids or buffers, or separate transfers"
        );
    }
    let differing = || Axis::ALL.into_iter().filter(|axis| a.coordinates[axis.index()] != b.coordinates[axis.index()]);
    let [here, there] = elements.each_ref().map(|element| {
        let named = differing().map(|axis| format!("{axis} {}", element.coordinates[axis.index()]));
        named.collect::<Vec<_>>().join(", ")
    });
    let who = if first == second { format!("{first} races with itself") } else { format!("{first} and {second} race") };
    error!(
        InvalidArgument,
        "{who}: in the cache, ({here}) and ({there}) share memory, and at least one is written; leave one of them out, \
         or give each its own memory"
    )
}
