//! Requests with very many ids, buffers, copies, pairs, blocks or tensors, each of a few bytes.

use std::ops::ControlFlow;
use std::os::fd::AsFd;

use kvferry::blockfile::{BlockFile, BlockState};
use kvferry::checkpoint::{Cast, Checkpoint, Entry, Upload, UploadOptions};
use kvferry::raw::BatchMode;
use kvferry::remote::{self, Access};
use kvferry::{Cache, CacheCopy, Context, Error, ErrorKind, Order, Pattern, Result, Route, Side, Tier, Transfer};

use super::checkpoints::files::{Folder, INDEX, encode, framed, index, random};
use super::{List, TIERS, raw};
use crate::common::driver::Lane;
use crate::common::oracle::{Pick, Shape};
use crate::common::pool::{Listed, Pool, allocate, layout_of, read, run, submit};
use crate::common::rig::PATIENCE;
use crate::faults::heap::LARGE;
use crate::support::{Pair, held};
use crate::sweep::Trial;

/// Enough for a table of four bytes an item to be large.
const MANY: u64 = LARGE as u64 / 4;
/// The same at eight bytes, for what costs more to make.
const FEWER: u64 = LARGE as u64 / 8;
const ONE_BUFFER: &str = "block dim";
const BUFFER_A_BLOCK: &str = "block / dim";

pub fn add(list: &mut List) {
    list.add("binding buffers", bind);
    list.add("caches that share memory", interleaved);
    list.add("ids by cpu", |trial| ids(trial, [Tier::System; 2], Route::Cpu));
    for route in [Route::Plain, Route::Kernel, Route::Ring, Route::Staged] {
        list.add(format!("ids by {route}"), move |trial| ids(trial, [Tier::Device, Tier::Pinned], route));
    }
    for host in [Tier::System, Tier::Pinned] {
        list.add(format!("bad ids on the GPU, to {host} memory"), move |trial| bad_ids(trial, host));
    }
    for &tier in TIERS.iter().filter(|&&tier| tier != Tier::Pinned) {
        list.add(format!("scans of {tier} memory"), move |trial| scans(trial, tier));
        list.add(format!("copies in {tier} memory"), move |trial| copies(trial, tier, false));
        list.add(format!("stages in {tier} memory"), move |trial| copies(trial, tier, true));
        list.add(format!("tensors into {tier} memory"), move |trial| tensors(trial, tier));
    }
    list.add("a strided tensor", strided);
    list.add("metadata", metadata);
    for mode in [BatchMode::BatchOnly, BatchMode::Kernel] {
        list.add(format!("pairs in mode {mode:?}"), move |trial| pairs(trial, mode));
    }
    list.add("blocks of a file", file);
    list.add("blocks of a descriptor", descriptor);
    list.add("a shared pool of many buffers", shared);
}

fn shape(axes: &str, blocks: u64) -> Shape {
    Shape::dense(axes, 2, [blocks, 1, 1, 1, 1, 2])
}

fn pair(trial: &Trial<'_>, tiers: [Tier; 2], axes: &str, blocks: u64) -> Pair {
    Pair::of(&trial.bench, tiers, [axes, ONE_BUFFER], [blocks, 1, 1, 1, 1, 2])
}

fn bind(trial: &Trial<'_>) -> Result<()> {
    let (layout, memory) = (layout_of(&shape(BUFFER_A_BLOCK, MANY)), allocate(&trial.bench, Tier::System, 4 * MANY));
    let buffers: Vec<_> = (0..MANY).map(|at| (memory.clone(), 4 * at)).collect();
    let [bound, allocated] = trial.risk(|context| {
        Ok([Cache::bind(&layout, &buffers)?, Cache::allocate(context, &layout, Tier::System, &Default::default())?])
    })?;
    assert_eq!(bound.locate(MANY - 1, 0, 0), Ok(memory.as_ptr().wrapping_add(4 * MANY as usize - 4)));
    assert!(allocated.locate(MANY - 1, 0, 0).is_ok());
    Ok(())
}

/// Their races are looked for byte by byte.
fn interleaved(trial: &Trial<'_>) -> Result<()> {
    let mut spaced = shape(ONE_BUFFER, MANY);
    spaced.parts[0].stride = 8;
    let (memory, ids) = (allocate(&trial.bench, Tier::System, 8 * MANY), Vec::from_iter(0..MANY as i64));
    let src = Pool::over(memory.clone(), spaced.clone(), vec![0]);
    let dst = Cache::bind(src.cache.layout(), &[(memory, 4)]).unwrap();
    trial.risk(|context| run(context, src.blocks(&ids), Side::blocks(&dst, &ids)))?;
    assert!(src.contents().chunks(8).zip(src.mirror.chunks(8)).all(|(found, old)| found[4..] == old[..4]));
    Ok(())
}

fn ids(trial: &Trial<'_>, tiers: [Tier; 2], route: Route) -> Result<()> {
    let mut pair = pair(trial, tiers, BUFFER_A_BLOCK, MANY);
    trial.risk(|context| submit(context, &[pair.copy().route(route)], Order::Unordered)?.wait(PATIENCE))?;
    pair.check_arrived(route);
    Ok(())
}

/// Every other id is out of range. With no memory to tell which, the transfer may say that none arrived.
fn bad_ids(trial: &Trial<'_>, host: Tier) -> Result<()> {
    let mut pair = pair(trial, [Tier::Device, host], ONE_BUFFER, MANY);
    let is_bad = |position: usize| position % 2 == 1 || position > 8192;
    let ids = (0..MANY as usize).map(|at| if is_bad(at) { MANY as usize + at } else { at } as i64);
    let pick = Pick { on_device: true, ..Pick::blocks(ids) };
    let listed = Listed::new(&trial.bench, &pick);
    let copies = [CacheCopy::new(listed.side(&pair.src.cache), pair.sides().1)];
    let (transfer, error) = trial.risk(|context| failing(submit(context, &copies, Order::Unordered)?))?;
    let statuses = transfer.statuses(0).unwrap();
    assert!(statuses.iter().enumerate().all(|(position, status)| status.is_some() || !is_bad(position)));
    pair.check_against(&statuses, &error);
    if error.kind() == ErrorKind::InvalidArgument { Ok(()) } else { Err(error) }
}

fn failing(transfer: Transfer) -> Result<(Transfer, Error)> {
    let error = transfer.wait(PATIENCE).expect_err("some positions cannot arrive");
    Ok((transfer, error))
}

fn scans(trial: &Trial<'_>, tier: Tier) -> Result<()> {
    let (pool, ids) = (Pool::aligned(&trial.bench, tier, shape(ONE_BUFFER, FEWER)), Vec::from_iter(0..FEWER as i64));
    let sums = trial.risk(|context| {
        context.fill(&pool.blocks(&ids), Pattern::Random(2), Order::Unordered, &Default::default())?.wait(PATIENCE)?;
        context.verify(&pool.blocks(&ids), Pattern::Random(2), Order::Unordered)?;
        context.checksum(&pool.blocks(&ids), Order::Unordered)
    })?;
    assert_eq!(sums[9..10], trial.bench.checksum(&pool.blocks(&[9]), Order::Unordered).unwrap());
    Ok(())
}

/// A copy a block, in one stage or each in its own. The last stage is cancelled.
fn copies(trial: &Trial<'_>, tier: Tier, staged: bool) -> Result<()> {
    let mut pair = pair(trial, [tier; 2], ONE_BUFFER, FEWER);
    let copy = |at: usize| {
        let stage = if staged { (FEWER as usize - 1 - at) as u32 } else { 0 };
        CacheCopy::new(pair.src.blocks(&pair.ids[0][at..=at]), pair.dst.blocks(&pair.ids[1][at..=at])).stage(stage)
    };
    let copies: Vec<_> = (0..FEWER as usize).map(copy).collect();
    let transfer = trial.risk(|context| {
        let transfer = context.submit(&copies, Order::Unordered, &held())?;
        let first = transfer.ready(0, None).and_then(|()| transfer.wait_stage(0, PATIENCE));
        transfer.cancel()?;
        _ = transfer.wait(PATIENCE);
        first.map(|()| transfer)
    })?;
    let statuses: Vec<_> = (0..copies.len()).flat_map(|copy| transfer.statuses(copy).unwrap()).collect();
    assert_eq!(pair.check_against(&statuses, tier), if staged { 1 } else { FEWER as usize });
    Ok(())
}

fn tensors(trial: &Trial<'_>, tier: Tier) -> Result<()> {
    const FILE: &str = "model-1.safetensors";
    let stored: Vec<_> = (0..FEWER).map(|at| random(&format!("tensor.{at}"), "U8", 8, &[3])).collect();
    let names: Vec<_> = stored.iter().map(|tensor| (tensor.name.as_str(), FILE)).collect();
    let (folder, mut options) =
        (Folder::new(&[(FILE, &encode(&stored)), (INDEX, &index(&names))]), UploadOptions::default());
    options.tier = Some(tier);
    let tensors = trial.risk(|context| {
        let upload = Upload::new(context, &Checkpoint::open(folder.path(""))?);
        upload.enqueue_all(Cast::None)?;
        upload.finish(&options, |_, _| ControlFlow::Continue(()))
    })?;
    for expected in stored.iter().step_by(1000) {
        let tensor = tensors.get(&expected.name).unwrap();
        assert_eq!(read(tensor.buffer(), tensor.offset(), 3), expected.data);
    }
    Ok(())
}

fn metadata(trial: &Trial<'_>) -> Result<()> {
    let entries: Vec<_> = (0..FEWER).rev().map(|at| format!(r#""{at:05}": "value""#)).collect();
    let header = format!(r#"{{"__metadata__": {{{}}}}}"#, entries.join(","));
    let folder = Folder::new(&[("model.safetensors", &framed(&header, &[]))]);
    let checkpoint = trial.risk(|_| Checkpoint::open(folder.path("")))?;
    assert_eq!((checkpoint.metadata().len() as u64, checkpoint.metadata().next()), (FEWER, Some(("00000", "value"))));
    Ok(())
}

fn strided(trial: &Trial<'_>) -> Result<()> {
    let stored = random("tall", "U8", 8, &[MANY, 3]);
    let (folder, mut options) =
        (Folder::new(&[("model.safetensors", &encode(std::slice::from_ref(&stored)))]), UploadOptions::default());
    options.tier = Some(Tier::System);
    let tensors = trial.risk(|context| {
        let upload = Upload::new(context, &Checkpoint::open(folder.path(""))?);
        upload.enqueue(&Entry::new("tall").ranges(&[0..MANY, 1..2]))?;
        upload.finish(&options, |_, _| ControlFlow::Continue(()))
    })?;
    let column = tensors.get("tall").unwrap();
    assert!(read(column.buffer(), column.offset(), MANY).iter().eq(stored.data.iter().skip(1).step_by(3)));
    Ok(())
}

fn pairs(trial: &Trial<'_>, mode: BatchMode) -> Result<()> {
    let (mut pair, lane) = (pair(trial, [Tier::Device, Tier::Pinned], ONE_BUFFER, FEWER), Lane::new());
    let addresses = |pool: &Pool, ids: &[i64]| {
        Vec::from_iter(ids.iter().map(|&id| pool.memory.as_ptr() as u64 + pool.starts[0] + 4 * id as u64))
    };
    let columns = [addresses(&pair.src, &pair.ids[0]), addresses(&pair.dst, &pair.ids[1]), vec![4; FEWER as usize]];
    let columns = columns.each_ref().map(|column| column.as_ptr());
    trial.risk(|context| raw::queue(context, columns, FEWER as usize, false, mode, lane.stream())?.wait(PATIENCE))?;
    pair.check_arrived(mode);
    Ok(())
}

fn through(context: &Context, pair: &Pair, between: &Cache) -> Result<()> {
    run(context, pair.sides().0, Side::blocks(between, &pair.ids[0]))?;
    run(context, Side::blocks(between, &pair.ids[0]), pair.sides().1)
}

/// First each block is missing, then each is written and read.
fn file(trial: &Trial<'_>) -> Result<()> {
    let (mut pair, folder) = (pair(trial, [Tier::System; 2], ONE_BUFFER, FEWER), tempfile::tempdir().unwrap());
    let mut options = kvferry::blockfile::CreateOptions::default();
    options.buffered = true;
    let states = trial.risk(|context| {
        let file = BlockFile::create(folder.path().join("cache.kvf"), pair.dst.cache.layout(), &options)?;
        let copies = [CacheCopy::new(Side::blocks(&file, &pair.ids[0]), pair.sides().1)];
        match failing(submit(context, &copies, Order::Unordered)?)? {
            (_, error) if error.kind() == ErrorKind::NotFound => through(context, &pair, &file)?,
            (_, error) => return Err(error),
        }
        run(context, Side::slots(&file, &pair.ids[0]), pair.sides().1)?;
        file.discard(&pair.ids[0][1..])?;
        file.list(0..FEWER)
    })?;
    assert_eq!(states[..2], [BlockState::Complete(None), BlockState::Empty]);
    pair.check_arrived("through a file");
    Ok(())
}

fn descriptor(trial: &Trial<'_>) -> Result<()> {
    let (mut pair, plain) = (pair(trial, [Tier::System; 2], ONE_BUFFER, FEWER), tempfile::tempfile().unwrap());
    plain.set_len(4 * FEWER).unwrap();
    let file = BlockFile::from_descriptor(plain.as_fd(), 0, pair.dst.cache.layout()).unwrap();
    trial.risk(|context| through(context, &pair, &file))?;
    pair.check_arrived("through a descriptor");
    Ok(())
}

fn shared(trial: &Trial<'_>) -> Result<()> {
    let (mut pair, layout) =
        (pair(trial, [Tier::System; 2], ONE_BUFFER, FEWER), layout_of(&shape(BUFFER_A_BLOCK, FEWER)));
    let imported = trial.risk(|context| {
        let export = remote::export(&remote::allocate_shared(context, &layout, Tier::System)?, None, Access::Writable)?;
        remote::import(context, None, export.bytes(), &export.fds())
    })?;
    through(&trial.bench, &pair, &imported).unwrap();
    pair.check_arrived("through a shared pool");
    Ok(())
}
