//! The oracle: dense host memory with an index function of its own.

use std::ops::{Deref, Range};

use kvferry::{Cache, Context, Dtype, Geometry, Layout};

const AXES: [&str; 5] = ["block", "layer", "kv", "token", "head"];

/// Block, layer, kv, token and head.
pub type Row = [u64; 5];

/// Random BF16 rows, with `dim` innermost, that start 16 bytes past a page.
pub struct Pool {
    cache: Cache,
    memory: Vec<u8>,
    start: usize,
    geometry: Geometry,
    strides: Row,
}

impl Pool {
    pub fn new(context: &Context, axes: &str, geometry: Geometry, seed: u64) -> Self {
        let extents = [geometry.blocks, geometry.layers, geometry.kv, geometry.tokens, geometry.heads];
        let (mut strides, mut bytes) = ([0; 5], geometry.dim * 2);
        for axis in axes.rsplit(' ').filter_map(|name| AXES.iter().position(|axis| *axis == name)) {
            strides[axis] = bytes;
            bytes *= extents[axis];
        }
        let mut memory = vec![0; bytes as usize + 4096 + 16];
        let start = memory.as_ptr().align_offset(4096) + 16;
        fastrand::Rng::with_seed(seed).fill(&mut memory[start..][..bytes as usize]);
        let (layout, pointer) =
            (Layout::parse(axes, Dtype::BF16, geometry).unwrap(), memory.as_mut_ptr().wrapping_add(start));
        // SAFETY: the pool owns the memory, and tests wait for their transfers before they drop it.
        let cache = unsafe { Cache::borrow(context, &layout, &[pointer], bytes, Default::default()) }.unwrap();
        Self { cache, memory, start, geometry, strides }
    }

    fn place(&self, row: Row) -> Range<usize> {
        let start = self.start + row.iter().zip(self.strides).map(|(at, stride)| at * stride).sum::<u64>() as usize;
        start..start + self.geometry.dim as usize * 2
    }

    pub fn row(&self, row: Row) -> &[u8] {
        &self.memory[self.place(row)]
    }

    pub fn set_row(&mut self, row: Row, bytes: &[u8]) {
        let place = self.place(row);
        self.memory[place].copy_from_slice(bytes);
    }

    /// The rows of a block, in logical order.
    pub fn rows(&self, block: u64) -> impl Iterator<Item = Row> + use<> {
        let Geometry { layers, kv, tokens, heads, .. } = self.geometry;
        (0..layers * kv * tokens * heads)
            .map(move |n| [block, n / (kv * tokens * heads), n / (tokens * heads) % kv, n / heads % tokens, n % heads])
    }

    pub fn block(&self, block: u64) -> Vec<u8> {
        self.rows(block).map(|row| self.row(row)).collect::<Vec<_>>().concat()
    }

    /// All of it, as it lies in memory.
    pub fn bytes(&self) -> &[u8] {
        &self.memory[self.start..][..self.memory.len() - 4096 - 16]
    }
}

impl Deref for Pool {
    type Target = Cache;

    fn deref(&self) -> &Cache {
        &self.cache
    }
}
