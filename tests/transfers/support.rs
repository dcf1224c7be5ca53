//! Small set-ups that several modules use.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use kvferry::{
    BorrowOptions, Buffer, Cache, CacheCopy, Context, ErrorKind, Order, Result, Route, Side, Tier, Transfer,
    TransferOptions,
};

use crate::common::oracle::{Extents, Shape};
use crate::common::pool::{Pool, allocate, layout_of, submit};
use crate::common::rig::{MIB, PATIENCE, tier_pairs};

pub const ENGINE: &str = "layer / kv block token head dim";
pub const UNIVERSAL: &str = "block head layer kv token dim";
/// Eight blocks of 4 KiB.
pub const TINY: Extents = [8, 4, 2, 4, 2, 32];

/// Blocks of 1 MiB.
pub const fn mebibytes(blocks: u64) -> Extents {
    [blocks, 16, 2, 16, 8, 128]
}

/// The routes that a caller may demand between two tiers.
pub fn routes(tiers: [Tier; 2]) -> &'static [Route] {
    match tiers {
        [Tier::Device, Tier::Device] => &[Route::Plain, Route::Kernel],
        [Tier::Pinned, Tier::Pinned] => &[Route::Cpu, Route::Kernel],
        [Tier::Device, Tier::Pinned] | [Tier::Pinned, Tier::Device] => {
            &[Route::Plain, Route::Kernel, Route::Ring, Route::Staged]
        }
        [Tier::Device, _] | [_, Tier::Device] => &[Route::Staged],
        _ => &[Route::Cpu],
    }
}

/// Every pair of this machine's tiers, with each of its routes.
pub fn every_route() -> impl Iterator<Item = ([Tier; 2], Route)> {
    tier_pairs().flat_map(|tiers| routes(tiers).iter().map(move |&route| (tiers, route)))
}

pub fn needs_host_threads(route: Route) -> bool {
    matches!(route, Route::Cpu | Route::Staged)
}

/// A source in an engine's layout and a destination in the universal one.
pub struct Pair {
    pub src: Pool,
    pub dst: Pool,
    /// Every block in order, and in reverse.
    pub ids: [Vec<i64>; 2],
}

impl Pair {
    pub fn new(context: &Context, tiers: [Tier; 2], extents: Extents) -> Self {
        Self::of(context, tiers, [ENGINE, UNIVERSAL], extents)
    }

    pub fn of(context: &Context, tiers: [Tier; 2], axes: [&str; 2], extents: Extents) -> Self {
        let [src, dst] = [0, 1].map(|side| Pool::dense(context, tiers[side], axes[side], extents));
        let blocks = 0..extents[0] as i64;
        Self { src, dst, ids: [blocks.clone().collect(), blocks.rev().collect()] }
    }

    /// The same, after one copy by `route` has loaded its kernels and made its streams, tables and staging.
    pub fn warm(context: &Context, tiers: [Tier; 2], extents: Extents, route: Route) -> Self {
        let mut pair = Self::new(context, tiers, extents);
        submit(context, &[pair.copy().route(route)], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
        pair.dst.scramble();
        pair
    }

    pub fn sides(&self) -> (Side<'_>, Side<'_>) {
        (self.src.blocks(&self.ids[0]), self.dst.blocks(&self.ids[1]))
    }

    pub fn copy(&self) -> CacheCopy<'_> {
        let (src, dst) = self.sides();
        CacheCopy::new(src, dst)
    }

    /// Checks that all of [`Self::copy`] has arrived.
    #[track_caller]
    pub fn check_arrived(&mut self, what: impl std::fmt::Debug) {
        self.dst.expect_blocks(&self.src, &self.ids[0], &self.ids[1]);
        self.dst.check(format_args!("{what:?}"));
    }

    /// Checks the blocks that an ended transfer of [`Self::copy`] says arrived, and counts them.
    #[track_caller]
    pub fn check_statuses(&mut self, transfer: &Transfer, what: impl std::fmt::Debug) -> usize {
        self.check_against(&transfer.statuses(0).unwrap(), what)
    }

    /// The same, given its statuses.
    #[track_caller]
    pub fn check_against(&mut self, statuses: &[Option<ErrorKind>], what: impl std::fmt::Debug) -> usize {
        let found = self.dst.contents();
        self.dst.expect_blocks(&self.src, &self.ids[0], &self.ids[1]);
        let bytes = self.dst.cache.layout().block_bytes() as usize;
        for (_, &id) in statuses.iter().zip(&self.ids[1]).filter(|(status, _)| status.is_some()) {
            // What did not arrive is undefined.
            let start = self.dst.starts[0] as usize + id as usize * bytes;
            self.dst.mirror[start..start + bytes].copy_from_slice(&found[start..start + bytes]);
        }
        self.dst.check(format_args!("{what:?}, {statuses:?}"));
        statuses.iter().filter(|status| status.is_none()).count()
    }
}

pub fn options(set: impl FnOnce(&mut TransferOptions<'static>)) -> TransferOptions<'static> {
    let mut options = TransferOptions::default();
    set(&mut options);
    options
}

pub fn held() -> TransferOptions<'static> {
    options(|options| options.held = true)
}

pub fn borrow_options(set: impl FnOnce(&mut BorrowOptions)) -> BorrowOptions {
    let mut options = BorrowOptions::default();
    set(&mut options);
    options
}

/// Borrows all of `memory`, as if the caller had allocated it. The caller keeps it for longer than the result.
pub fn borrow(context: &Context, memory: &Buffer, set: impl FnOnce(&mut BorrowOptions)) -> Result<Buffer> {
    // SAFETY: as the comment says.
    unsafe { context.borrow(memory.as_ptr(), memory.bytes(), borrow_options(set)) }
}

/// Another cache over a pool's memory, which runs `release` after its last use.
pub fn lend(context: &Context, pool: &Pool, release: impl FnOnce() + Send + 'static) -> Cache {
    let pointers: Vec<_> = pool.starts.iter().map(|&start| pool.memory.as_ptr().wrapping_add(start as usize)).collect();
    let memory = pool.memory.clone();
    let options = borrow_options(|options| {
        options.release = Some(Box::new(move || {
            drop(memory);
            release();
        }));
    });
    // SAFETY: the callback keeps the memory.
    unsafe { Cache::borrow(context, pool.cache.layout(), &pointers, pool.shape.span(), options) }.unwrap()
}

/// Counts the runs of a release callback.
#[derive(Clone, Default)]
pub struct Releases(Arc<AtomicUsize>);

impl Releases {
    pub fn callback(&self) -> impl FnOnce() + Send + 'static {
        let count = self.0.clone();
        move || _ = count.fetch_add(1, Ordering::SeqCst)
    }

    pub fn count(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

/// Keeps a worker of the route from system memory to `tier` inside a release callback, until the result is dropped.
pub fn stall_worker(context: &Context, tier: Tier) -> mpsc::Sender<()> {
    let ((entered, inside), (stall, stalled)) = (mpsc::channel(), mpsc::channel::<()>());
    let shape = Shape::dense(UNIVERSAL, 2, mebibytes(4));
    let src = lend(context, &Pool::aligned(context, Tier::System, shape.clone()), move || {
        entered.send(()).unwrap();
        _ = stalled.recv();
    });
    let dst = Cache::bind(&layout_of(&shape), &[(allocate(context, tier, 4 * MIB), 0)]).unwrap();
    let copy = CacheCopy::new(Side::blocks(&src, &[0, 1, 2, 3]), Side::blocks(&dst, &[0, 1, 2, 3]));
    let transfer = context.submit(&[copy], Order::Unordered, &held()).unwrap();
    drop(src);
    transfer.ready(0, None).unwrap();
    inside.recv().unwrap();
    stall
}
