//! A cache between canaries, with a mirror of what every byte of its memory should be.

use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use kvferry::{
    Axis, Buffer, Cache, CacheCopy, Context, DeviceIds, Dtype, ErrorKind, Ids, Layout, Order, Result, Side, Stride,
    Tier, Transfer,
};

use super::cases::one_of;
use super::driver::copy_now;
use super::oracle::{Extents, HEAD, KV, LAYER, Pick, Shape, TOKEN, each_row};
use super::rig::PATIENCE;

const AXES: [Axis; 6] = [Axis::Block, Axis::Layer, Axis::Kv, Axis::Token, Axis::Head, Axis::Dim];
const CANARY: u64 = 256;

pub fn layout_of(shape: &Shape) -> Layout {
    let dtype = [Dtype::U8, Dtype::BF16, Dtype::F32, Dtype::F64][shape.element.ilog2() as usize];
    let strides =
        shape.parts.iter().map(|part| Stride { axis: AXES[part.axis], extent: part.extent, bytes: part.stride });
    Layout::from_strides(&strides.collect::<Vec<_>>(), dtype, shape.choosers).unwrap()
}

/// Bytes that no earlier call gave, so that stale data never passes for new.
pub fn noise(bytes: usize) -> Vec<u8> {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    let mut noise = vec![0; bytes];
    Rng::with_seed(Rng::with_seed(CALLS.fetch_add(1, Ordering::Relaxed)).u64(..)).fill(&mut noise);
    noise
}

fn move_bytes(tier: Tier, dst: *mut u8, src: *const u8, bytes: usize) {
    match tier {
        Tier::Device => copy_now(dst, src, bytes),
        // SAFETY: `read` and `write` checked the range in the buffer, and the other is a slice of that length.
        _ => unsafe { dst.copy_from(src, bytes) },
    }
}

pub fn write(buffer: &Buffer, offset: u64, bytes: &[u8]) {
    assert!(offset + bytes.len() as u64 <= buffer.bytes());
    move_bytes(buffer.tier(), buffer.as_ptr().wrapping_add(offset as usize), bytes.as_ptr(), bytes.len());
}

pub fn read(buffer: &Buffer, offset: u64, count: u64) -> Vec<u8> {
    assert!(offset + count <= buffer.bytes());
    let mut bytes = vec![0; count as usize];
    move_bytes(buffer.tier(), bytes.as_mut_ptr(), buffer.as_ptr().wrapping_add(offset as usize), bytes.len());
    bytes
}

pub fn allocate(context: &Context, tier: Tier, bytes: u64) -> Buffer {
    context.allocate(bytes, tier, &Default::default()).unwrap()
}

#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8], what: impl std::fmt::Display) {
    assert_eq!(found.len(), expected.len());
    if found != expected {
        let wrong = || (0..found.len()).filter(|&at| found[at] != expected[at]);
        panic!("{} wrong bytes of {}, the first at {}: {what}", wrong().count(), found.len(), wrong().next().unwrap());
    }
}

pub struct Pool {
    pub shape: Shape,
    pub cache: Cache,
    pub memory: Buffer,
    /// Where each of the cache's buffers starts in `memory`.
    pub starts: Vec<u64>,
    pub mirror: Vec<u8>,
}

impl Pool {
    /// Two-byte elements with no padding, in aligned buffers.
    pub fn dense(context: &Context, tier: Tier, axes: &str, extents: Extents) -> Self {
        Self::aligned(context, tier, Shape::dense(axes, 2, extents))
    }

    pub fn aligned(context: &Context, tier: Tier, shape: Shape) -> Self {
        let pitch = shape.span().next_multiple_of(CANARY) + CANARY;
        let starts = (0..shape.buffers()).map(|index| CANARY + index * pitch).collect();
        Self::over(allocate(context, tier, CANARY + shape.buffers() * pitch), shape, starts)
    }

    /// Buffers in any order, at any alignment, and sometimes touching.
    pub fn scattered(context: &Context, tier: Tier, shape: Shape, rng: &mut Rng) -> Self {
        let (grain, gaps) = (one_of(rng, &[1, 2, 4, 8, 16, 16, 16, 256]), one_of(rng, &[1, 3]));
        let (mut starts, mut end) = (Vec::new(), CANARY + grain);
        for _ in 0..shape.buffers() {
            starts.push(end.next_multiple_of(grain) + grain * rng.u64(..gaps));
            end = starts[starts.len() - 1] + shape.span();
        }
        if rng.bool() {
            rng.shuffle(&mut starts);
        }
        Self::over(allocate(context, tier, end + CANARY), shape, starts)
    }

    pub fn over(memory: Buffer, shape: Shape, starts: Vec<u64>) -> Self {
        let buffers: Vec<_> = starts.iter().map(|&start| (memory.clone(), start)).collect();
        let cache = Cache::bind(&layout_of(&shape), &buffers).unwrap();
        let mut pool = Self { shape, cache, memory, starts, mirror: Vec::new() };
        pool.scramble();
        pool
    }

    /// Gives every byte a new value.
    pub fn scramble(&mut self) {
        self.mirror = noise(self.memory.bytes() as usize);
        write(&self.memory, 0, &self.mirror);
    }

    pub fn blocks<'a>(&'a self, ids: impl Into<Ids<'a>>) -> Side<'a> {
        Side::blocks(&self.cache, ids)
    }

    /// Does in the mirror what a copy from `src` should, at the positions that `arrived`. Gives those with a bad id.
    pub fn expect_where(&mut self, src: &Self, [from, to]: &[Pick; 2], arrived: impl Fn(usize) -> bool) -> Vec<bool> {
        let (rows, element) = ([src.shape.row(), self.shape.row()], self.shape.element);
        let dense = rows.iter().all(|row| row.iter().zip(0..).all(|(&offset, dim)| offset == dim * element));
        let (count, size) = if dense { (1, rows[0].len() * element as usize) } else { (usize::MAX, element as usize) };
        each_row((&src.shape, from), (&self.shape, to), |row| {
            for (from, to) in rows[0].iter().zip(&rows[1]).take(if arrived(row.position) { count } else { 0 }) {
                let from = (src.starts[row.src.0] + row.src.1 + from) as usize;
                let to = (self.starts[row.dst.0] + row.dst.1 + to) as usize;
                self.mirror[to..to + size].copy_from_slice(&src.mirror[from..from + size]);
            }
        })
    }

    pub fn expect(&mut self, src: &Self, picks: &[Pick; 2]) -> Vec<bool> {
        self.expect_where(src, picks, |_| true)
    }

    pub fn expect_blocks(&mut self, src: &Self, from: &[i64], to: &[i64]) {
        self.expect(src, &[from, to].map(|ids| Pick::blocks(ids.iter().copied())));
    }

    pub fn contents(&self) -> Vec<u8> {
        read(&self.memory, 0, self.memory.bytes())
    }

    /// Compares all the memory with the mirror: payload, padding and canaries.
    #[track_caller]
    pub fn check(&self, what: impl std::fmt::Display) {
        assert_same(&self.contents(), &self.mirror, format_args!("{what}, in {:?}", self.cache));
    }
}

/// A side's ids, in the width and the place that its pick asks for.
pub struct Listed<'a> {
    pick: &'a Pick,
    narrow: Vec<i32>,
    on_device: Option<Buffer>,
}

impl<'a> Listed<'a> {
    pub fn new(context: &Context, pick: &'a Pick) -> Self {
        let on_device = pick.on_device.then(|| allocate(context, Tier::Device, 8 * pick.ids.len() as u64));
        let listed = Self { pick, narrow: pick.ids.iter().map(|&id| id as i32).collect(), on_device };
        listed.upload(&pick.ids);
        listed
    }

    /// Replaces the ids that are on the GPU.
    pub fn upload(&self, ids: &[i64]) {
        let width = if self.pick.narrow { 4 } else { 8 };
        let bytes: Vec<_> = ids.iter().flat_map(|id| id.to_le_bytes().into_iter().take(width)).collect();
        self.on_device.iter().for_each(|buffer| write(buffer, 0, &bytes));
    }

    pub fn side(&'a self, cache: &'a Cache) -> Side<'a> {
        let Pick { ids, slots, narrow, ranges, .. } = self.pick;
        let ids: Ids<'_> = match (&self.on_device, narrow) {
            // SAFETY: tests keep the list until the transfer has ended.
            (Some(buffer), true) => unsafe { DeviceIds::from_i32(buffer.as_ptr().cast(), ids.len() as u64) }.into(),
            // SAFETY: likewise.
            (Some(buffer), false) => unsafe { DeviceIds::from_i64(buffer.as_ptr().cast(), ids.len() as u64) }.into(),
            (None, true) => (&self.narrow).into(),
            (None, false) => ids.into(),
        };
        let side = if *slots { Side::slots(cache, ids) } else { Side::blocks(cache, ids) };
        let setters = [Side::layers, Side::kv, Side::tokens, Side::heads];
        [LAYER, KV, TOKEN, HEAD].into_iter().zip(setters).fold(side, |side, (axis, set)| match ranges[axis].clone() {
            Some(range) => set(side, range),
            None => side,
        })
    }
}

/// Submits copies with the default options.
pub fn submit(context: &Context, copies: &[CacheCopy<'_>], order: Order) -> Result<Transfer> {
    context.submit(copies, order, &Default::default())
}

/// Runs one copy to its end.
pub fn run(context: &Context, src: Side<'_>, dst: Side<'_>) -> Result<()> {
    submit(context, &[CacheCopy::new(src, dst)], Order::Unordered)?.wait(PATIENCE)
}

/// Runs one copy, and compares the whole destination with the oracle's.
#[track_caller]
pub fn copy_and_check(context: &Context, src: &Pool, dst: &mut Pool, picks: [Pick; 2]) {
    let [from, to] = picks.each_ref().map(|pick| Listed::new(context, pick));
    run(context, from.side(&src.cache), to.side(&dst.cache)).unwrap();
    dst.expect(src, &picks);
    dst.check(format_args!("from {:?}", src.cache));
}

/// The statuses that go with the oracle's positions with a bad id.
pub fn statuses_of(failed: &[bool]) -> Vec<Option<ErrorKind>> {
    failed.iter().map(|failed| failed.then_some(ErrorKind::InvalidArgument)).collect()
}
