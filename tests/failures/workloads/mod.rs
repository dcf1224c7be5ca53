//! What the library is asked to do while a call fails.
//!
//! A workload sets up, takes one [`Trial::risk`], checks whatever the library then claims, and returns its error.

mod checkpoints;
mod files;
mod large;
mod memory;
mod network;
mod packed;
mod raw;
mod sharing;
mod store;
mod transfers;

use kvferry::{ErrorKind, Result, Tier, Transfer};

use crate::common::driver::{cu, sim};
use crate::common::pool::Pool;
use crate::common::rig::PATIENCE;
use crate::faults::Source;
use crate::support::Pair;
use crate::sweep::Trial;
pub use sharing::Exporter;

const TIERS: [Tier; 3] = [Tier::System, Tier::Pinned, Tier::Device];
/// Two blocks of 256 bytes.
const EXTENTS: [u64; 6] = [2, 2, 2, 2, 2, 8];

type Run = dyn Fn(&Trial<'_>) -> Result<()>;

pub struct Workload {
    pub name: String,
    pub run: Box<Run>,
}

#[derive(Default)]
struct List(Vec<Workload>);

impl List {
    fn add(&mut self, name: impl Into<String>, run: impl Fn(&Trial<'_>) -> Result<()> + 'static) {
        self.0.push(Workload { name: name.into(), run: Box::new(run) });
    }
}

/// What a source is tried on. The heap gets so many ids, buffers, pairs, blocks and tensors that whatever grows with
/// them is a large allocation, and the others get every route on little data.
pub fn of(source: Source) -> Vec<Workload> {
    let mut list = List::default();
    let small = [memory::add, transfers::add, packed::add, raw::add, files::add, checkpoints::add, sharing::add];
    match source {
        Source::Heap => large::add(&mut list),
        Source::Driver | Source::System => small.into_iter().for_each(|add| add(&mut list)),
    }
    match source {
        Source::Heap => store::add_large(&mut list),
        Source::Driver | Source::System => store::add_small(&mut list),
    }
    match source {
        Source::Heap if has_nixl() => network::add_large(&mut list),
        Source::Driver if has_nixl() => network::add_small(&mut list),
        _ => {}
    }
    list.0
}

pub fn has_nixl() -> bool {
    std::env::var_os("KVFERRY_NIXL_LIB").is_some()
}

/// What a transfer said at its end.
struct End {
    result: Result<()>,
    /// Those of all its copies, in a row.
    statuses: Vec<Option<ErrorKind>>,
}

impl End {
    fn of(transfer: &Transfer, copies: usize) -> Self {
        let result = transfer.wait(PATIENCE);
        let statuses: Vec<_> = (0..copies).flat_map(|copy| transfer.statuses(copy).expect("it has ended")).collect();
        assert_eq!(result.is_ok(), statuses.iter().all(Option::is_none), "{result:?}, but {statuses:?}");
        Self { result, statuses }
    }
}

/// A refused transfer has written nothing, what is said to have arrived is right, and nothing is written later.
fn judge(pair: &mut Pair, end: Result<End>) -> Result<()> {
    match &end {
        Ok(end) => _ = pair.check_against(&end.statuses, &end.result),
        Err(error) => pair.dst.check(error),
    }
    check_left_alone(&mut pair.dst);
    end?.result
}

fn check_left_alone(pool: &mut Pool) {
    pool.scramble();
    cu!(cuCtxSynchronize());
    pool.check("written after the end");
}

/// Holds up each step of a stream while the library works, so that a missing wait shows.
fn slowly<T>(work: impl FnOnce() -> T) -> T {
    let _late = sim::delay(200);
    work()
}
