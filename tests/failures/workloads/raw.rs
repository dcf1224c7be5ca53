//! Calls on the caller's own pointers.

use kvferry::raw::{BatchMode, BlockForm, BlockTables, CopyKind, Pairs};
use kvferry::{Buffer, Context, Order, Result, Stream, Tier, Transfer};

use super::{EXTENTS, End, List, TIERS, check_left_alone, judge, slowly};
use crate::common::driver::Lane;
use crate::common::pool::{Pool, allocate, write};
use crate::common::rig::PATIENCE;
use crate::support::{Pair, UNIVERSAL};
use crate::sweep::Trial;

const BLOCK_BYTES: u64 = 256;

pub fn add(list: &mut List) {
    for tier in TIERS {
        list.add(format!("a raw copy from {tier} memory"), move |trial| copy(trial, tier));
        list.add(format!("a memset of {tier} memory"), move |trial| memset(trial, tier));
    }
    for mode in [BatchMode::BatchOrSingle, BatchMode::Single, BatchMode::BatchOnly, BatchMode::Kernel] {
        list.add(format!("a batch in mode {mode:?}"), move |trial| batch(trial, mode, &Lane::new(), false));
    }
    list.add("a batch on the legacy stream", |trial| batch(trial, BatchMode::BatchOnly, &Lane::LEGACY, false));
    list.add("a batch from tables", |trial| batch(trial, BatchMode::Kernel, &Lane::new(), true));
    list.add("a permute", permute);
}

/// The address of each of these blocks of a pool that has one buffer.
fn addresses(pool: &Pool, ids: &[i64]) -> Vec<u64> {
    ids.iter().map(|&id| pool.memory.as_ptr() as u64 + pool.starts[0] + id as u64 * BLOCK_BYTES).collect()
}

pub fn table(context: &Context, entries: &[u64]) -> Buffer {
    let table = allocate(context, Tier::Device, 8 * entries.len() as u64);
    write(&table, 0, &entries.iter().flat_map(|entry| entry.to_ne_bytes()).collect::<Vec<_>>());
    table
}

/// Queues pairs from the three columns `src`, `dst` and `sizes`.
pub fn queue(
    context: &Context,
    [src, dst, sizes]: [*const u64; 3],
    count: usize,
    on_device: bool,
    mode: BatchMode,
    stream: Stream,
) -> Result<Transfer> {
    let mut pairs = Pairs::new(src.cast(), dst.cast(), count as u64, 0);
    (pairs.sizes, pairs.on_device) = (sizes, on_device);
    // SAFETY: each workload keeps the columns, and the memory that they name, until the transfer has ended.
    unsafe { context.copy_batch(&pairs, mode, stream, &Default::default()) }
}

fn copy(trial: &Trial<'_>, tier: Tier) -> Result<()> {
    let mut pair = Pair::of(&trial.bench, [tier, Tier::Device], [UNIVERSAL; 2], EXTENTS);
    pair.ids = [vec![0], vec![1]];
    let (src, dst) = (addresses(&pair.src, &[0])[0] as *const u8, addresses(&pair.dst, &[1])[0] as *mut u8);
    // SAFETY: both blocks outlive the transfer.
    let start = |context: &Context| unsafe {
        context.copy_pointers(src, dst, BLOCK_BYTES, CopyKind::Inferred, Order::Unordered, &Default::default())
    };
    let end = slowly(|| trial.risk(|context| Ok(End::of(&start(context)?, 1))));
    judge(&mut pair, end)
}

fn memset(trial: &Trial<'_>, tier: Tier) -> Result<()> {
    let mut pool = Pool::dense(&trial.bench, tier, UNIVERSAL, EXTENTS);
    let dst = pool.memory.as_ptr().wrapping_add(3);
    // SAFETY: the pool outlives the transfer.
    let start =
        |context: &Context| unsafe { context.memset_pointer(dst, 7, 100, Order::Unordered, &Default::default()) };
    let end = slowly(|| trial.risk(|context| start(context)?.wait(PATIENCE)));
    if end.is_ok() {
        pool.mirror[3..103].fill(7);
        pool.check("a memset");
    }
    check_left_alone(&mut pool);
    end
}

fn batch(trial: &Trial<'_>, mode: BatchMode, lane: &Lane, on_device: bool) -> Result<()> {
    let mut pair = Pair::of(&trial.bench, [Tier::Device, Tier::Pinned], [UNIVERSAL; 2], EXTENTS);
    let columns = [addresses(&pair.src, &pair.ids[0]), addresses(&pair.dst, &pair.ids[1]), vec![BLOCK_BYTES; 2]];
    let tables = columns.each_ref().map(|column| table(&trial.bench, column));
    let columns =
        [0, 1, 2].map(|at| if on_device { tables[at].as_ptr().cast_const().cast() } else { columns[at].as_ptr() });
    let start = |context: &Context| queue(context, columns, 2, on_device, mode, lane.stream());
    let end = slowly(|| trial.risk(|context| Ok(End::of(&start(context)?, 1))));
    // A batch that fails while it is being queued gives no handle, and any of its pairs may have been copied.
    let lost = |error: kvferry::Error| End { statuses: vec![Some(error.kind()); 2], result: Err(error) };
    judge(&mut pair, Ok(end.unwrap_or_else(lost)))
}

fn permute(trial: &Trial<'_>) -> Result<()> {
    let axes = ["block layer kv token head dim", UNIVERSAL];
    let (mut pair, lane) = (Pair::of(&trial.bench, [Tier::Device; 2], axes, EXTENTS), Lane::new());
    let [src, dst] =
        [(&pair.src, 0), (&pair.dst, 1)].map(|(pool, at)| table(&trial.bench, &addresses(pool, &pair.ids[at])));
    let layout = pair.src.cache.layout();
    let (src, dst) = (
        (src.as_ptr().cast_const().cast(), BlockForm::NhdOperational),
        (dst.as_ptr().cast_const().cast(), BlockForm::Universal),
    );
    let tables = BlockTables::new(src, dst, layout.dtype(), layout.geometry());
    // SAFETY: the tables and their blocks outlive the transfer.
    let start = |context: &Context| unsafe { context.permute(&tables, lane.stream(), &Default::default()) };
    let end = slowly(|| trial.risk(|context| Ok(End::of(&start(context)?, 1))));
    judge(&mut pair, end)
}
