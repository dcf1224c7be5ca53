//! The caches that cases move blocks between, and a check of their bytes that shares no code with the planner.

use std::sync::atomic::{AtomicU64, Ordering};

use kvferry::{Axis, Buffer, Cache, CacheCopy, Context, Dtype, Geometry, Layout, Order, Pattern, Side, Tier};

use crate::{Result, info};

pub const LAYER_SEPARATE: &str = "layer / kv block token head dim";
pub const UNIVERSAL: &str = "block head layer kv token dim";
const POISON: u8 = 0xa5;

/// A model's cache, and how many of its blocks move.
#[derive(Clone, Copy)]
pub struct Shape {
    pub dtype: Dtype,
    pub layers: u64,
    pub tokens: u64,
    pub heads: u64,
    pub dim: u64,
    pub blocks: u64,
}

impl Shape {
    /// Llama 3.1 70B, at 5 MiB a block.
    pub const REFERENCE: Self = Self { dtype: Dtype::BF16, layers: 80, tokens: 16, heads: 8, dim: 128, blocks: 128 };

    /// The layout of a pool that is a quarter larger than what moves. With no `kv` among `axes`, it holds only V.
    pub fn layout(&self, axes: &str) -> Result<Layout> {
        let &Self { dtype, layers, tokens, heads, dim, blocks } = self;
        let kv = if axes.split_whitespace().any(|axis| axis == "kv") { 2 } else { 1 };
        Ok(Layout::parse(
            axes,
            dtype,
            Geometry { blocks: blocks + blocks.div_ceil(4), layers, kv, tokens, heads, dim },
        )?)
    }
}

/// A cache in one buffer, and shuffled ids of the blocks that move.
pub struct Pool {
    context: Context,
    pub buffer: Buffer,
    pub cache: Cache,
    pub ids: Vec<i64>,
}

/// A different seed on each call, and the same ones in each run.
fn next_seed() -> u64 {
    static SEED: AtomicU64 = AtomicU64::new(1);
    SEED.fetch_add(1, Ordering::Relaxed)
}

impl Pool {
    pub fn new(context: &Context, axes: &str, shape: Shape, tier: Tier) -> Result<Self> {
        let layout = shape.layout(axes)?;
        let buffer = context.allocate(layout.buffer_count() * layout.buffer_bytes(), tier, &Default::default())?;
        Self::over(context, &buffer, &layout, shape.blocks)
    }

    /// A pool at the start of `buffer`, of which `blocks` move.
    pub fn over(context: &Context, buffer: &Buffer, layout: &Layout, blocks: u64) -> Result<Self> {
        let places: Vec<_> =
            (0..layout.buffer_count()).map(|index| (buffer.clone(), index * layout.buffer_bytes())).collect();
        let mut ids: Vec<_> = (0..layout.geometry().blocks as i64).collect();
        fastrand::Rng::with_seed(next_seed()).shuffle(&mut ids);
        ids.truncate(blocks as usize);
        Ok(Self { context: context.clone(), buffer: buffer.clone(), cache: Cache::bind(layout, &places)?, ids })
    }

    pub fn side(&self) -> Side<'_> {
        Side::blocks(&self.cache, &self.ids)
    }

    pub fn copy_to<'a>(&'a self, dst: &'a Self) -> CacheCopy<'a> {
        CacheCopy::new(self.side(), dst.side())
    }

    /// The bytes that move.
    pub fn payload(&self) -> u64 {
        self.ids.len() as u64 * self.cache.layout().block_bytes()
    }

    /// Fills every block with random bytes.
    pub fn randomize(&self) -> Result {
        let all: Vec<_> = (0..self.cache.layout().geometry().blocks as i64).collect();
        let (blocks, pattern) = (Side::blocks(&self.cache, &all), Pattern::Random(next_seed()));
        Ok(self.context.fill(&blocks, pattern, Order::Unordered, &Default::default())?.wait(None)?)
    }

    pub fn poison(&self) -> Result {
        let bytes = self.cache.layout().buffer_count() * self.cache.layout().buffer_bytes();
        Ok(self
            .context
            .memset_buffer((&self.buffer, 0), POISON, bytes, Order::Unordered, &Default::default())?
            .wait(None)?)
    }

    /// The pool as it is now, where the CPU can read it.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let layout = self.cache.layout().clone();
        if self.buffer.tier() != Tier::Device {
            return Ok(Snapshot { buffer: self.buffer.clone(), layout });
        }
        let bytes = layout.buffer_count() * layout.buffer_bytes();
        let buffer = self.context.allocate(bytes, Tier::Pinned, &Default::default())?;
        self.context
            .copy_buffer((&self.buffer, 0), (&buffer, 0), bytes, Order::Unordered, &Default::default())?
            .wait(None)?;
        Ok(Snapshot { buffer, layout })
    }

    /// Bytes of this pool that differ from `src` in the blocks that moved, or from the poison in the rest.
    pub fn wrong_bytes(&self, src: &Self) -> Result<u64> {
        let (from, to) = (src.snapshot()?, self.snapshot()?);
        let (geometry, src_tokens) = (to.layout.geometry(), from.layout.geometry().tokens);
        let mut positions = vec![None::<u64>; geometry.blocks as usize];
        self.ids.iter().zip(0..).for_each(|(&id, position)| positions[id as usize] = Some(position));
        let poison = vec![POISON; (geometry.dim * to.layout.dtype().size()) as usize];
        let check_layer = |layer: u64| {
            let (mut wrong, mut src_row, mut dst_row) = (0, Vec::new(), Vec::new());
            for (block, position) in (0..).zip(&positions) {
                for row in 0..geometry.kv * geometry.tokens * geometry.heads {
                    let (kv, token, head) = (
                        row / geometry.heads / geometry.tokens,
                        row / geometry.heads % geometry.tokens,
                        row % geometry.heads,
                    );
                    let wanted = match position {
                        None => &poison[..],
                        Some(position) => {
                            let at = position * geometry.tokens + token;
                            let src_block = src.ids[(at / src_tokens) as usize] as u64;
                            from.gather_row([src_block, layer, kv, at % src_tokens, head], &mut src_row)
                        }
                    };
                    let found = to.gather_row([block, layer, kv, token, head], &mut dst_row);
                    if found != wanted {
                        wrong += found.iter().zip(wanted).filter(|(found, wanted)| found != wanted).count() as u64;
                    }
                }
            }
            wrong
        };
        let (cores, check_layer) = (info::cores(), &check_layer);
        std::thread::scope(|scope| {
            let share =
                |first| scope.spawn(move || (first..geometry.layers).step_by(cores).map(check_layer).sum::<u64>());
            let threads: Vec<_> = (0..cores as u64).map(share).collect();
            threads.into_iter().map(|thread| thread.join().map_err(|_| "the check panicked".into())).sum()
        })
    }
}

/// A pool's bytes in host memory. Its layout is dense, and has no split axis.
pub struct Snapshot {
    buffer: Buffer,
    layout: Layout,
}

impl Snapshot {
    /// The row at (block, layer, kv, token, head), in a layout that ends with `dim`.
    pub fn row(&self, at: [u64; 5]) -> &[u8] {
        &self.bytes_from(at)[..(self.layout.geometry().dim * self.layout.dtype().size()) as usize]
    }

    /// The same in any layout. Elements that lie apart are gathered in `room`.
    fn gather_row<'a>(&'a self, at: [u64; 5], room: &'a mut Vec<u8>) -> &'a [u8] {
        let inside_dim = self.layout.strides().iter().rev().take_while(|stride| stride.axis != Axis::Dim);
        let elements_apart = inside_dim.map(|stride| stride.extent as usize).product::<usize>();
        if elements_apart == 1 {
            return self.row(at);
        }
        let elements = self.bytes_from(at).chunks(self.layout.dtype().size() as usize);
        room.clear();
        for element in elements.step_by(elements_apart).take(self.layout.geometry().dim as usize) {
            room.extend_from_slice(element);
        }
        room
    }

    /// From a row's first element to the end of the pool.
    fn bytes_from(&self, at: [u64; 5]) -> &[u8] {
        let coordinate = |axis: Axis| at.get(axis as usize - 1).copied().unwrap_or(0);
        let index =
            self.layout.strides().iter().fold(0, |index, stride| index * stride.extent + coordinate(stride.axis));
        // SAFETY: the buffer is host memory of this size, and no transfer is running.
        let bytes = unsafe { std::slice::from_raw_parts(self.buffer.as_ptr(), self.buffer.bytes() as usize) };
        &bytes[(index * self.layout.dtype().size()) as usize..]
    }
}
