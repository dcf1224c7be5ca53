//! A store in a folder of its own, models whose values follow from a key, and engines that hold some of one.

use std::ops::Range;

use fastrand::Rng;
use kvferry::store::{BindOptions, Binding, KeyedBlocks, Member, Store, StoreOptions};
use kvferry::{Cache, Codec, Context, Dtype, ErrorKind, Layout, Order, Tier, Transfer, TransferOptions};
use tempfile::TempDir;

use crate::common::oracle::Shape;
use crate::common::pool::{Pool, layout_of, write};
use crate::common::rig::PATIENCE;
use crate::values::{Distribution, fill, fill_with, widths};

pub const NHD: &str = "layer / kv block token head dim";
pub const HND: &str = "block layer kv head token dim";
pub const ARRIVED: Option<ErrorKind> = None;
pub const MISS: Option<ErrorKind> = Some(ErrorKind::NotFound);
pub const NO_ROOM: Option<ErrorKind> = Some(ErrorKind::NoRoom);

pub type Key = [u8; 8];

pub fn keys(numbers: Range<u64>) -> Vec<Key> {
    numbers.map(u64::to_le_bytes).collect()
}

pub struct Opened {
    store: Store,
    _folder: TempDir,
}

impl std::ops::Deref for Opened {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}

pub fn open(context: &Context, memory_bytes: u64, disk_bytes: u64, codec: Codec) -> Opened {
    let (folder, mut options) = (tempfile::tempdir().unwrap(), StoreOptions::with_budgets(memory_bytes, disk_bytes));
    options.codec = codec;
    Opened { store: Store::open(context, &folder, &options).unwrap(), _folder: folder }
}

#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub dtype: Dtype,
    pub layers: u64,
    pub kv: u64,
    pub tokens: u64,
    pub heads: u64,
    pub dim: u64,
    /// With `None`, each key has its own mix.
    pub values: Option<Distribution>,
}

impl Model {
    /// Blocks of 32 KiB.
    pub const SMALL: Self = Self { dtype: Dtype::BF16, layers: 2, kv: 2, tokens: 16, heads: 2, dim: 128, values: None };

    pub fn of(self, values: Distribution) -> Self {
        Self { values: Some(values), ..self }
    }

    pub fn block_bytes(&self) -> u64 {
        self.layers * self.kv * self.tokens * self.heads * self.dim * self.dtype.size()
    }

    /// In the order layer, head, kv, token, dim.
    fn values_of(&self, key: &Key) -> Vec<u8> {
        let (mut rng, mut bytes) = (Rng::with_seed(u64::from_le_bytes(*key)), vec![0; self.block_bytes() as usize]);
        match self.values {
            Some(Distribution::Random) => rng.fill(&mut bytes),
            Some(values) => fill_with(&mut rng, values, widths(self.dtype), &mut bytes),
            None => fill(&mut rng, self.dtype, &mut bytes),
        }
        bytes
    }
}

/// Some layers and heads of a model's cache. Its mirror has what it should hold.
pub struct Engine {
    pub pool: Pool,
    pub model: Model,
    pub layers: Range<u64>,
    pub heads: Range<u64>,
}

impl Engine {
    pub fn whole(context: &Context, tier: Tier, model: Model, blocks: u64) -> Self {
        Self::shard(context, tier, NHD, model, blocks, [0..model.layers, 0..model.heads])
    }

    pub fn shard(context: &Context, tier: Tier, axes: &str, model: Model, blocks: u64, share: [Range<u64>; 2]) -> Self {
        let [layers, heads] = share;
        let extents = [blocks, layers.end - layers.start, model.kv, model.tokens, heads.end - heads.start, model.dim];
        let mut pool = Pool::aligned(context, tier, Shape::dense(axes, model.dtype.size(), extents));
        let (plain, buffers) = (layout_of(&pool.shape), pool.starts.iter().map(|&start| (pool.memory.clone(), start)));
        let layout = Layout::from_strides(plain.strides(), model.dtype, plain.buffer_axes()).unwrap();
        pool.cache = Cache::bind(&layout, &buffers.collect::<Vec<_>>()).unwrap();
        Self { pool, model, layers, heads }
    }

    pub fn member(&self) -> Member<'_> {
        Member::of(&self.pool.cache)
            .layers(self.layers.start, self.model.layers)
            .heads(self.heads.start, self.model.heads)
    }

    pub fn bind(&self, store: &Store) -> Binding {
        store.bind("model", &[self.member()], &Default::default()).unwrap()
    }

    pub fn bind_without_prefix(&self, store: &Store) -> Binding {
        let mut options = BindOptions::default();
        options.no_prefix = true;
        store.bind("model", &[self.member()], &options).unwrap()
    }

    /// Gives a block of the mirror these layers of a key's values.
    pub fn expect_layers(&mut self, key: &Key, block: i64, layers: Range<u64>) {
        let Self { pool, model, .. } = self;
        let (values, size, row) = (model.values_of(key), model.dtype.size() as usize, pool.shape.row());
        for (number, values) in (0..).zip(values.chunks(row.len() * size)) {
            let (token, kv) = (number % model.tokens, number / model.tokens % model.kv);
            let (head, layer) =
                (number / model.tokens / model.kv % model.heads, number / model.tokens / model.kv / model.heads);
            if layers.contains(&layer) && self.heads.contains(&head) {
                let (buffer, start) =
                    pool.shape.locate([block as u64, layer - self.layers.start, kv, token, head - self.heads.start, 0]);
                for (offset, value) in row.iter().zip(values.chunks(size)) {
                    pool.mirror[(pool.starts[buffer] + start + offset) as usize..][..size].copy_from_slice(value);
                }
            }
        }
    }

    pub fn expect(&mut self, keys: &[Key], blocks: &[i64]) {
        keys.iter().zip(blocks).for_each(|(key, &block)| self.expect_layers(key, block, self.layers.clone()));
    }

    /// Makes its memory what the mirror has.
    pub fn compute(&self) {
        write(&self.pool.memory, 0, &self.pool.mirror);
    }

    /// Computes the keys in its first blocks, and puts them.
    pub fn put(&mut self, kv: &Binding, keys: &[Key]) -> Vec<Option<ErrorKind>> {
        let blocks = first_blocks(keys);
        self.expect(keys, &blocks);
        self.compute();
        put_as_it_is(kv, keys)
    }

    /// Gets the keys into its first blocks, and checks every byte of it.
    pub fn get(&mut self, kv: &Binding, keys: &[Key]) -> Vec<Option<ErrorKind>> {
        let blocks = first_blocks(keys);
        self.pool.scramble();
        let statuses = ended(kv.get(&KeyedBlocks::new(keys, &blocks), Order::Unordered, &Default::default()).unwrap());
        self.check_arrived(keys, &blocks, &statuses);
        statuses
    }

    pub fn check_arrived(&mut self, keys: &[Key], blocks: &[i64], statuses: &[Option<ErrorKind>]) {
        for position in (0..keys.len()).filter(|&position| statuses[position].is_none()) {
            self.expect(&[keys[position]], &[blocks[position]]);
        }
        self.pool.check(format_args!("{:?} {:?} {:?}", self.model, self.layers, self.heads));
    }
}

pub fn first_blocks(keys: &[Key]) -> Vec<i64> {
    (0..keys.len() as i64).collect()
}

/// Puts whatever the engine's first blocks hold.
pub fn put_as_it_is(kv: &Binding, keys: &[Key]) -> Vec<Option<ErrorKind>> {
    ended(kv.put(&KeyedBlocks::new(keys, &first_blocks(keys)), Order::Unordered, &Default::default()).unwrap())
}

pub fn ended(transfer: Transfer) -> Vec<Option<ErrorKind>> {
    let result = transfer.wait(PATIENCE);
    let statuses = transfer.statuses(0).unwrap();
    assert_eq!(result.is_ok(), statuses.iter().all(Option::is_none), "{result:?}");
    statuses
}

pub fn held() -> TransferOptions<'static> {
    let mut options = TransferOptions::default();
    options.held = true;
    options
}

/// The GPU's tier if there is one.
pub fn engine_tier(context: &Context) -> Tier {
    if context.device().is_some() { Tier::Device } else { Tier::System }
}
