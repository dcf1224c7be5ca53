//! A packed pool whose memory the test can read, beside a mirror of its values.

use fastrand::Rng;
use kvferry::{AllocateOptions, Cache, Codec, Context, Dtype, Layout, Tier, remote};

use crate::common::oracle::{BLOCK, DIM, Extents, HEAD, KV, LAYER, Shape, TOKEN};
use crate::common::pool::{Pool, assert_same, layout_of, write};
use crate::decoder::Format;
use crate::forged::contents;
use crate::values::{fill, widths};

/// The order of a packed pool's values.
pub const SHEETS: &str = "block layer head kv token dim";

/// The options of a packed pool.
pub fn within(budget: Option<u64>) -> AllocateOptions {
    let mut options = AllocateOptions::default();
    (options.codec, options.budget_bytes) = (Codec::Lossless, budget.unwrap_or(0));
    options
}

pub fn layout_as(shape: &Shape, dtype: Dtype) -> Layout {
    let layout = layout_of(shape);
    Layout::from_strides(layout.strides(), dtype, layout.buffer_axes()).unwrap()
}

/// Gives a raw cache another dtype of its size, and values of some distribution.
pub fn with_values(mut pool: Pool, dtype: Dtype, rng: &mut Rng) -> Pool {
    let buffers: Vec<_> = pool.starts.iter().map(|&start| (pool.memory.clone(), start)).collect();
    pool.cache = Cache::bind(&layout_as(&pool.shape, dtype), &buffers).unwrap();
    for &start in &pool.starts {
        fill(rng, dtype, &mut pool.mirror[start as usize..][..pool.shape.span() as usize]);
    }
    write(&pool.memory, 0, &pool.mirror);
    pool
}

/// A raw cache without padding, which holds values of some distribution.
pub fn raw(context: &Context, tier: Tier, axes: &str, dtype: Dtype, extents: Extents, rng: &mut Rng) -> Pool {
    with_values(Pool::aligned(context, tier, Shape::dense(axes, dtype.size(), extents)), dtype, rng)
}

pub struct Packed {
    pub cache: Cache,
    /// Only its mirror counts: it has what the pool should hold.
    pub model: Pool,
    pub format: Option<Format>,
}

impl Packed {
    pub fn new(context: &Context, tier: Tier, dtype: Dtype, extents: Extents, budget: Option<u64>) -> Self {
        let mut model = Pool::aligned(context, Tier::System, Shape::dense(SHEETS, dtype.size(), extents));
        model.mirror.fill(0);
        let layout = layout_as(&model.shape, dtype);
        let cache = remote::allocate_shared_with(context, &layout, tier, &within(budget)).unwrap();
        let mut format = Format::new(widths(dtype), (extents[TOKEN] * extents[DIM]) as usize);
        format.iter_mut().for_each(|format| format.granules = contents(&cache).1);
        Self { cache, model, format }
    }

    /// With the largest budget that is less than room for any data.
    pub fn chained(context: &Context, tier: Tier, dtype: Dtype, extents: Extents) -> Self {
        let roomy = Self::new(context, tier, dtype, extents, None);
        let budget = contents(&roomy.cache).0.len() as u64 - 1;
        if roomy.format.is_some() { Self::new(context, tier, dtype, extents, Some(budget)) } else { roomy }
    }

    pub fn has_budget(&self) -> bool {
        self.format.as_ref().is_some_and(|format| format.granules.is_some())
    }

    pub fn extents(&self) -> Extents {
        std::array::from_fn(|axis| self.model.shape.extent(axis))
    }

    pub fn sheets(&self) -> usize {
        [BLOCK, LAYER, HEAD, KV].map(|axis| self.model.shape.extent(axis) as usize).iter().product()
    }

    pub fn values(&mut self) -> &mut [u8] {
        &mut self.model.mirror[self.model.starts[0] as usize..][..self.model.shape.span() as usize]
    }

    /// Decodes the whole memory, and compares its values with the mirror and its room with `stored_bytes`.
    #[track_caller]
    pub fn check(&mut self, what: impl std::fmt::Display) {
        let (bytes, sheets, blocks) = (contents(&self.cache).0, self.sheets(), self.model.shape.extent(BLOCK) as usize);
        let raw_bytes = self.values().len();
        let (values, rooms) = match &self.format {
            Some(format) => format.decode_pool(&bytes, sheets),
            None => (bytes[..raw_bytes].to_vec(), vec![(raw_bytes / sheets) as u64; sheets]),
        };
        assert_same(&values, self.values(), format_args!("{what}, in the packed pool"));
        let rooms: Vec<u64> = rooms.chunks(sheets / blocks).map(|block| block.iter().sum()).collect();
        assert_eq!(self.cache.stored_bytes(&Vec::from_iter(0..blocks as i64)).unwrap(), rooms, "{what}");
    }
}
