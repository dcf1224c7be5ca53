//! Which layers and heads of a key a part has, and how parts add up. Pure.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

/// A range of layers and one of heads, of one of a space's caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Share {
    pub cache: u16,
    pub layers: [u16; 2],
    pub heads: [u16; 2],
}

/// How a part's bytes are laid out: its primary places and its tail, or if it is not packed its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Form {
    pub share: Share,
    pub is_packed: bool,
    pub primary_bytes: u64,
    pub tail_bytes: u64,
}

impl Form {
    pub fn bytes(&self) -> u64 {
        self.primary_bytes + self.tail_bytes
    }
}

impl Share {
    pub fn from_numbers([cache, first_layer, end_layer, first_head, end_head]: [u16; 5]) -> Self {
        Self { cache, layers: [first_layer, end_layer], heads: [first_head, end_head] }
    }

    pub fn numbers(&self) -> [u16; 5] {
        [self.cache, self.layers[0], self.layers[1], self.heads[0], self.heads[1]]
    }

    pub fn layer_count(&self) -> u64 {
        self.layers[1].saturating_sub(self.layers[0]).into()
    }

    pub fn head_count(&self) -> u64 {
        self.heads[1].saturating_sub(self.heads[0]).into()
    }

    /// Its pairs of a layer and a head.
    pub fn cells(&self) -> u64 {
        self.layer_count() * self.head_count()
    }

    /// Its layers and its heads, counted from the first of a share that it lies in.
    pub fn within(&self, outer: &Self) -> [Range<u64>; 2] {
        let shifted = |[start, end]: [u16; 2], first: u16| u64::from(start - first)..u64::from(end - first);
        [shifted(self.layers, outer.layers[0]), shifted(self.heads, outer.heads[0])]
    }

    /// What both have.
    pub fn common(&self, other: &Self) -> Option<Self> {
        let both = |a: [u16; 2], b: [u16; 2]| [a[0].max(b[0]), a[1].min(b[1])];
        let common = Self { layers: both(self.layers, other.layers), heads: both(self.heads, other.heads), ..*self };
        (self.cache == other.cache && common.cells() > 0).then_some(common)
    }

    /// What is left without `inner`, which lies in it.
    fn without(&self, inner: &Self) -> impl Iterator<Item = Self> + use<> {
        let around = [
            Self { layers: [self.layers[0], inner.layers[0]], ..*self },
            Self { layers: [inner.layers[1], self.layers[1]], ..*self },
            Self { heads: [self.heads[0], inner.heads[0]], ..*inner },
            Self { heads: [inner.heads[1], self.heads[1]], ..*inner },
        ];
        around.into_iter().filter(|share| share.cells() > 0)
    }
}

/// The place of a part in its list, and what is taken from it.
pub(crate) type Takes = SmallVec<[(usize, Share); 8]>;

/// Takes each cell of `wanted` from the first part that has it, and also counts the cells that none has.
fn divide(wanted: Share, parts: &[Share]) -> (Takes, u64) {
    let (mut takes, mut missing): (Takes, SmallVec<[Share; 8]>) = (smallvec![], smallvec![wanted]);
    for (place, part) in parts.iter().enumerate().filter(|(_, part)| part.common(&wanted).is_some()) {
        for gap in std::mem::take(&mut missing) {
            match gap.common(part) {
                Some(taken) => {
                    takes.push((place, taken));
                    missing.extend(gap.without(&taken));
                }
                None => missing.push(gap),
            }
        }
    }
    (takes, missing.iter().map(Share::cells).sum())
}

/// Where `wanted` comes from, if the parts have all of it.
pub(crate) fn sources(wanted: Share, parts: &[Share]) -> Option<Takes> {
    let (takes, missing) = divide(wanted, parts);
    (missing == 0).then_some(takes)
}

/// How many different cells the parts have.
pub(crate) fn cells(parts: &[Share]) -> u64 {
    (0..parts.len()).map(|place| divide(parts[place], &parts[..place]).1).sum()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn each_cell(share: Share) -> impl Iterator<Item = [u16; 3]> {
        let of_layer = move |layer| (share.heads[0]..share.heads[1]).map(move |head| [share.cache, layer, head]);
        (share.layers[0]..share.layers[1]).flat_map(of_layer)
    }

    #[test]
    fn each_cell_comes_once_from_the_first_part_that_has_it() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut draw = || {
                let [layer, head] = [rng.u16(0..3), rng.u16(0..3)];
                Share {
                    cache: rng.u16(0..2),
                    layers: [layer, rng.u16(layer + 1..5)],
                    heads: [head, rng.u16(head + 1..5)],
                }
            };
            let (wanted, parts) = (draw(), [(); 8].map(|()| draw()));
            let mut first_holder = BTreeMap::new();
            for (place, &part) in parts.iter().enumerate().rev() {
                first_holder.extend(each_cell(part).map(|cell| (cell, place)));
            }
            assert_eq!(cells(&parts), first_holder.len() as u64, "seed {seed}");
            let expected: Option<Vec<_>> =
                each_cell(wanted).map(|cell| Some((cell, *first_holder.get(&cell)?))).collect();
            let found = sources(wanted, &parts).map(|takes| {
                let cells =
                    takes.into_iter().flat_map(|(place, taken)| each_cell(taken).map(move |cell| (cell, place)));
                let mut cells: Vec<_> = cells.collect();
                cells.sort_unstable();
                cells
            });
            assert_eq!(found, expected, "seed {seed}");
        }
    }
}
