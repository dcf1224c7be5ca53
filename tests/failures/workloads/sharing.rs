//! Exports and imports on one machine.

use std::os::fd::AsFd;
use std::process::Command;

use kvferry::remote::{self, Access, Export, SharedEvent};
use kvferry::{Cache, Context, Layout, Order, Pattern, Result, Side, Tier};

use super::{EXTENTS, List, TIERS};
use crate::common::driver::{Lane, cu};
use crate::common::oracle::Shape;
use crate::common::pool::layout_of;
use crate::common::rig::PATIENCE;
use crate::support::{ENGINE, borrow_options};
use crate::sweep::Trial;

const PATTERN: Pattern = Pattern::Random(5);
const MEMORY: &str = "KVFERRY_FAILURES_MEMORY";
const EVENT: &str = "KVFERRY_FAILURES_EVENT";
/// The granularity of `cuMemMap`.
const PIECE: u64 = 2 << 20;

pub fn add(list: &mut List) {
    for &tier in TIERS.iter().filter(|&&tier| tier != Tier::Device) {
        for access in [Access::ReadOnly, Access::Writable] {
            list.add(format!("a shared pool in {tier} memory, {access:?}"), move |trial| pool(trial, tier, access));
        }
    }
    list.add("sharing mapped device memory", mapped);
    list.add("exporting device memory, which outlives its export", |trial| {
        let cache = Cache::allocate(&trial.bench, &layout(), Tier::Device, &Default::default()).unwrap();
        // The descriptor that is returned stands for an importer's.
        let held =
            trial.risk(move |_| Ok(remote::export(&cache, None, Access::Writable)?.fds()[0].try_clone_to_owned()));
        held.map(drop)
    });
    list.add("importing device memory", |trial| {
        let (bytes, lease) = (received(MEMORY), std::io::stdin());
        trial.risk(|context| verify(context, &remote::import(context, None, &bytes, &[lease.as_fd()])?))
    });
    list.add("shared events", |trial| {
        let (bytes, lane) = (received(EVENT), Lane::new());
        let done = trial.risk(|context| {
            SharedEvent::new(context)?.record(lane.stream())?;
            SharedEvent::import(context, &bytes)?.wait_stream(lane.stream())
        });
        lane.synchronize();
        done
    });
}

/// What the parent process exports, since CUDA's IPC handles cannot be opened where they were made.
pub struct Exporter {
    _held: (Export, SharedEvent),
}

impl Exporter {
    pub fn serve(child: &mut Command) -> Self {
        let context = Trial::open(Some(0)).unwrap();
        let cache = Cache::allocate(&context, &layout(), Tier::Device, &Default::default()).unwrap();
        fill(&context, &cache).unwrap();
        let export = remote::export(&cache, None, Access::ReadOnly).unwrap();
        let event = SharedEvent::new(&context).unwrap();
        child.env(MEMORY, hex::encode(export.bytes())).env(EVENT, hex::encode(event.bytes()));
        child.stdin(export.fds()[0].try_clone_to_owned().unwrap());
        Self { _held: (export, event) }
    }
}

fn received(variable: &str) -> Vec<u8> {
    hex::decode(std::env::var(variable).unwrap()).unwrap()
}

fn layout() -> Layout {
    layout_of(&Shape::dense(ENGINE, 2, EXTENTS))
}

fn fill(context: &Context, cache: &Cache) -> Result<()> {
    context.fill(&Side::blocks(cache, &[0, 1]), PATTERN, Order::Unordered, &Default::default())?.wait(PATIENCE)
}

fn verify(context: &Context, cache: &Cache) -> Result<()> {
    context.verify(&Side::blocks(cache, &[0, 1]), PATTERN, Order::Unordered)
}

fn share(context: &Context, cache: &Cache, access: Access) -> Result<()> {
    let export = remote::export(cache, None, access)?;
    verify(context, &remote::import(context, None, export.bytes(), &export.fds())?)
}

fn pool(trial: &Trial<'_>, tier: Tier, access: Access) -> Result<()> {
    trial.risk(|context| {
        let pool = remote::allocate_shared(context, &layout(), tier)?;
        fill(context, &pool)?;
        share(context, &pool, access)
    })
}

/// A cache with a buffer that runs from one mapping into the next.
fn mapped(trial: &Trial<'_>) -> Result<()> {
    // CUmemAllocationProp: pinned, with a file descriptor, on device 0. CUmemAccessDesc: device 0 may read and write.
    let (properties, access, mut base, mut handle) = ([1u32, 1, 1, 0, 0, 0, 0, 0], [1u32, 0, 3], 0, 0);
    cu!(cuMemAddressReserve(&mut base => *mut u64, 2 * PIECE => u64, 0 => u64, 0 => u64, 0 => u64));
    for at in [base, base + PIECE] {
        cu!(cuMemCreate(&mut handle => *mut u64, PIECE => u64, properties.as_ptr() => *const u32, 0 => u64));
        cu!(cuMemMap(at => u64, PIECE => u64, 0 => u64, handle => u64, 0 => u64));
        cu!(cuMemRelease(handle => u64));
    }
    cu!(cuMemSetAccess(base => u64, 2 * PIECE => u64, access.as_ptr() => *const u32, 1 => usize));
    let unmap = move || {
        cu!(cuMemUnmap(base => u64, 2 * PIECE => u64));
        cu!(cuMemAddressFree(base => u64, 2 * PIECE => u64));
    };
    let pointers = [base, base + PIECE - 16].map(|address| address as *mut u8);
    let options = borrow_options(|options| options.release = Some(Box::new(unmap)));
    // SAFETY: the memory is mapped until the release.
    let cache = unsafe { Cache::borrow(&trial.bench, &layout(), &pointers, layout().buffer_bytes(), options) }.unwrap();
    fill(&trial.bench, &cache).unwrap();
    trial.risk(|context| share(context, &cache, Access::ReadOnly))
}
