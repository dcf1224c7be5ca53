//! The oracle: a cache as one array of 16-bit values, with its own index arithmetic.

use std::ops::Range;

use kvferry::{Buffer, Cache, Context, Dtype, Geometry, Layout, Order, Side, Tier};
use serde::{Deserialize, Serialize};

const AXES: [&str; 6] = ["block", "layer", "kv", "token", "head", "dim"];

pub const LAYOUTS: [&str; 8] = [
    "block head layer kv token dim",
    "layer / kv block token head dim",
    "block layer kv / head token dim",
    "layer block token head kv dim",
    "kv layer / block token head dim",
    "block / kv layer token head dim",
    "layer kv / block head dim token dim",
    "layer kv / block head dim token",
];

/// A dense layout, and the seed of its first contents.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shape {
    pub axes: String,
    /// In the order of `AXES`.
    pub extents: [usize; 6],
    pub seed: u64,
}

/// One side of a copy.
#[derive(Clone, Debug)]
pub struct Pick {
    pub ids: Vec<i64>,
    pub slots: bool,
    /// Layers, kv, tokens of the sequence, and heads.
    pub ranges: [Range<usize>; 4],
}

impl Pick {
    pub fn of<'a>(&'a self, cache: &'a Cache) -> Side<'a> {
        let [layers, kv, tokens, heads] = self.ranges.clone().map(|range| range.start as u64..range.end as u64);
        let side = if self.slots { Side::slots(cache, &self.ids) } else { Side::blocks(cache, &self.ids) };
        side.layers(layers).kv(kv).tokens(tokens).heads(heads)
    }
}

impl Shape {
    pub fn new(axes: &str, extents: [usize; 6], seed: u64) -> Self {
        Self { axes: axes.into(), extents, seed }
    }

    pub fn small(axes: &str, seed: u64) -> Self {
        Self::new(axes, [8, 3, 2, 8, 4, 32], seed)
    }

    pub fn layout(&self) -> Layout {
        let [blocks, layers, kv, tokens, heads, dim] = self.extents.map(|extent| extent as u64);
        Layout::parse(&self.axes, Dtype::BF16, Geometry { blocks, layers, kv, tokens, heads, dim }).unwrap()
    }

    pub fn contents(&self) -> Vec<u16> {
        let mut random = fastrand::Rng::with_seed(self.seed);
        (0..self.extents.iter().product()).map(|_| random.u16(..)).collect()
    }

    /// A cache in `tier` that holds the first contents.
    pub fn allocate(&self, context: &Context, tier: Tier) -> Cache {
        self.filled(context, Cache::allocate(context, &self.layout(), tier, &Default::default()).unwrap())
    }

    pub fn filled(&self, context: &Context, cache: Cache) -> Cache {
        mirror(context, &cache, &mut self.contents(), true);
        cache
    }

    pub fn read(&self, context: &Context, cache: &Cache) -> Vec<u16> {
        let mut values = vec![0; self.extents.iter().product()];
        mirror(context, cache, &mut values, false);
        values
    }

    pub fn blocks(&self, ids: impl IntoIterator<Item = i64>) -> Pick {
        let (ids, [_, layers, kv, tokens, heads, _]) = (Vec::from_iter(ids), self.extents);
        Pick { ranges: [0..layers, 0..kv, 0..ids.len() * tokens, 0..heads], ids, slots: false }
    }

    /// `count` of layers, kv, tokens and heads, from anywhere.
    pub fn random_pick(&self, count: [usize; 4], random: &mut fastrand::Rng) -> Pick {
        let [blocks, layers, kv, tokens, heads, _] = self.extents;
        let slots = random.u8(..4) == 0;
        let mut ids: Vec<_> = (0..if slots { blocks * tokens } else { blocks } as i64).collect();
        if random.bool() {
            random.shuffle(&mut ids);
        }
        let limits = [layers, kv, blocks * tokens, heads];
        let starts = [0, 1, 2, 3].map(|axis| random.usize(..=limits[axis] - count[axis]));
        Pick { ids, slots, ranges: [0, 1, 2, 3].map(|axis| starts[axis]..starts[axis] + count[axis]) }
    }

    /// The index of every element of `pick`, in logical order.
    pub fn indexes(&self, pick: &Pick) -> Vec<usize> {
        let words = self.axes.split_whitespace().filter_map(|word| AXES.iter().position(|axis| *axis == word));
        // (axis, divisor, extent). The inner part of a split dim has 8 elements.
        let mut digits: Vec<_> = words.map(|axis| (axis, 1, self.extents[axis])).collect();
        if let [outer, inner] = &mut digits.iter_mut().filter(|digit| digit.0 == 5).collect::<Vec<_>>()[..] {
            (**outer, **inner) = ((5, 8, self.extents[5] / 8), (5, 1, 8));
        }
        let index =
            |at: [usize; 6]| digits.iter().fold(0, |sum, &(axis, by, extent)| sum * extent + at[axis] / by % extent);
        let ([layers, kvs, tokens, heads], per_block) = (pick.ranges.clone(), self.extents[3]);
        let along_dim: Vec<_> = (0..self.extents[5]).map(|dim| index([0, 0, 0, 0, 0, dim])).collect();
        let mut indexes = Vec::new();
        for at in tokens {
            let slot = if pick.slots {
                pick.ids[at] as usize
            } else {
                pick.ids[at / per_block] as usize * per_block + at % per_block
            };
            for (layer, kv) in layers.clone().flat_map(|layer| kvs.clone().map(move |kv| (layer, kv))) {
                for row in heads.clone().map(|head| index([slot / per_block, layer, kv, slot % per_block, head, 0])) {
                    indexes.extend(along_dim.iter().map(|offset| row + offset));
                }
            }
        }
        indexes
    }
}

/// What a copy does.
pub fn apply((src, from, values): (&Shape, &Pick, &[u16]), (dst, to, target): (&Shape, &Pick, &mut [u16])) {
    src.indexes(from).into_iter().zip(dst.indexes(to)).for_each(|(from, to)| target[to] = values[from]);
}

/// The destination's first contents, after a copy from the source's.
pub fn after_copy(src: &Shape, from: &Pick, dst: &Shape, to: &Pick) -> Vec<u16> {
    let mut target = dst.contents();
    apply((src, from, &src.contents()), (dst, to, &mut target));
    target
}

/// Moves all the bytes of a cache whose buffers lie end to end, in or out.
fn mirror(context: &Context, cache: &Cache, values: &mut [u16], into_cache: bool) {
    assert!(cache.layout().buffer_bytes().is_multiple_of(256), "the buffers would be padded apart");
    let bytes = size_of_val(values) as u64;
    // SAFETY: both outlive the copy.
    let borrow = |pointer| unsafe { context.borrow(pointer, bytes, Default::default()) }.unwrap();
    let mut sides: [Buffer; 2] = [borrow(cache.locate(0, 0, 0).unwrap()), borrow(values.as_mut_ptr().cast())];
    if into_cache {
        sides.reverse();
    }
    let transfer = context.copy_buffer((&sides[0], 0), (&sides[1], 0), bytes, Order::Unordered, &Default::default());
    transfer.unwrap().wait(None).unwrap();
}
