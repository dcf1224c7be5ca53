//! Where each element of a cache lies and what a copy does, worked out one element at a time.
//!
//! It uses nothing of the library, so that a mistake there cannot be mirrored here.

use std::ops::Range;

pub const BLOCK: usize = 0;
pub const LAYER: usize = 1;
pub const KV: usize = 2;
pub const TOKEN: usize = 3;
pub const HEAD: usize = 4;
pub const DIM: usize = 5;
const NAMES: [&str; 6] = ["block", "layer", "kv", "token", "head", "dim"];

/// The extents of block, layer, kv, token, head and dim.
pub type Extents = [u64; 6];

/// An axis, or one part of a split axis.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub axis: usize,
    pub extent: u64,
    pub stride: u64,
}

/// A layout: parts from the outermost in, of which the first `choosers` pick a buffer.
#[derive(Clone, Debug)]
pub struct Shape {
    pub element: u64,
    pub parts: Vec<Part>,
    pub choosers: usize,
}

impl Shape {
    /// A layout without padding, from names such as `layer / block head dim`. A second `dim` holds 16 bytes.
    pub fn dense(text: &str, element: u64, extents: Extents) -> Self {
        let choosers = text.split_whitespace().position(|word| word == "/").unwrap_or(0);
        let axis_of = |word| NAMES.iter().position(|&name| name == word);
        let axes: Vec<_> = text.split_whitespace().filter_map(axis_of).collect();
        let (mut parts, mut stride) = (Vec::new(), element);
        for (index, &axis) in axes.iter().enumerate().rev() {
            let extent = match (axes[..index].contains(&axis), axes[index + 1..].contains(&axis)) {
                (true, _) => 16 / element,
                (_, true) => extents[axis] / (16 / element),
                _ => extents[axis],
            };
            parts.insert(0, Part { axis, extent, stride: if index < choosers { 0 } else { stride } });
            stride *= extent;
        }
        Self { element, parts, choosers }
    }

    /// The axis string that spells out every extent and stride.
    pub fn text(&self) -> String {
        let word = |part: &Part| format!("{}:{}@{} ", NAMES[part.axis], part.extent, part.stride);
        let (outer, inner) = self.parts.split_at(self.choosers);
        format!("{}/ {}", outer.iter().map(word).collect::<String>(), inner.iter().map(word).collect::<String>())
    }

    pub fn extent(&self, axis: usize) -> u64 {
        self.parts.iter().filter(|part| part.axis == axis).map(|part| part.extent).product()
    }

    pub fn buffers(&self) -> u64 {
        self.parts[..self.choosers].iter().map(|part| part.extent).product()
    }

    /// From a buffer's first byte to the end of its last element.
    pub fn span(&self) -> u64 {
        self.element + self.parts.iter().map(|part| (part.extent - 1) * part.stride).sum::<u64>()
    }

    /// The buffer that holds an element, and its offset there.
    pub fn locate(&self, mut at: Extents) -> (usize, u64) {
        let (mut buffer, mut weight, mut offset) = (0, 1, 0);
        for (index, part) in self.parts.iter().enumerate().rev() {
            let digit = at[part.axis] % part.extent;
            at[part.axis] /= part.extent;
            if index < self.choosers {
                buffer += digit * weight;
                weight *= part.extent;
            } else {
                offset += digit * part.stride;
            }
        }
        assert_eq!(at, [0; 6], "the test asks for an element outside {}", self.text());
        (buffer as usize, offset)
    }

    /// How far each element of a head's row is from the row's first.
    pub fn row(&self) -> Vec<u64> {
        (0..self.extent(DIM)).map(|dim| self.locate([0, 0, 0, 0, 0, dim]).1).collect()
    }
}

/// One side of a copy.
#[derive(Clone, Debug, Default)]
pub struct Pick {
    pub ids: Vec<i64>,
    pub slots: bool,
    /// Whether the ids are passed as i32.
    pub narrow: bool,
    pub on_device: bool,
    /// By axis. Only layer, kv, token and head may have one.
    pub ranges: [Option<Range<u64>>; 5],
}

/// A token that a side names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Token {
    At { block: u64, token: u64 },
    Padding,
    OutOfRange,
}

impl Pick {
    pub fn blocks(ids: impl IntoIterator<Item = i64>) -> Self {
        Self { ids: ids.into_iter().collect(), ..Self::default() }
    }

    pub fn only(mut self, axis: usize, range: Range<u64>) -> Self {
        self.ranges[axis] = Some(range);
        self
    }

    fn range(&self, shape: &Shape, axis: usize) -> Range<u64> {
        self.ranges[axis].clone().unwrap_or(0..shape.extent(axis))
    }

    /// The sequence that the ids spell, each token with its id's position.
    fn tokens(&self, shape: &Shape) -> Vec<(usize, Token)> {
        let per_block = shape.extent(TOKEN) as i128;
        let per_id = if self.slots { 1 } else { per_block };
        let mut all = Vec::new();
        for (position, &id) in self.ids.iter().enumerate() {
            all.extend((i128::from(id) * per_id..).take(per_id as usize).map(|slot| match id {
                -1 => (position, Token::Padding),
                _ if slot < 0 || slot / per_block >= shape.extent(BLOCK).into() => (position, Token::OutOfRange),
                _ => (position, Token::At { block: (slot / per_block) as u64, token: (slot % per_block) as u64 }),
            }));
        }
        self.ranges[TOKEN].as_ref().map_or(&all[..], |range| &all[range.start as usize..range.end as usize]).to_vec()
    }
}

/// One head's row of a copy: the buffer and offset of its first element on each side.
pub struct Move {
    pub src: (usize, u64),
    pub dst: (usize, u64),
    /// In the destination's ids.
    pub position: usize,
}

/// Visits every row that a copy moves, and gives for each destination position whether an id out of range fails it.
pub fn each_row(src: (&Shape, &Pick), dst: (&Shape, &Pick), mut visit: impl FnMut(Move)) -> Vec<bool> {
    let mut failed = vec![false; dst.1.ids.len()];
    let (from, to) = (src.1.tokens(src.0), dst.1.tokens(dst.0));
    assert_eq!(from.len(), to.len(), "the test names unequal token counts");
    let pairs = |axis| src.1.range(src.0, axis).zip(dst.1.range(dst.0, axis)).collect::<Vec<_>>();
    let (layers, kvs, heads) = (pairs(LAYER), pairs(KV), pairs(HEAD));
    for ((_, from), (position, to)) in from.into_iter().zip(to) {
        let (Token::At { block: src_block, token: src_token }, Token::At { block, token }) = (from, to) else {
            failed[position] |= from != Token::Padding && to != Token::Padding;
            continue;
        };
        for layer in &layers {
            for kv in &kvs {
                for head in &heads {
                    visit(Move {
                        src: src.0.locate([src_block, layer.0, kv.0, src_token, head.0, 0]),
                        dst: dst.0.locate([block, layer.1, kv.1, token, head.1, 0]),
                        position,
                    });
                }
            }
        }
    }
    failed
}
