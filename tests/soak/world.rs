//! What the threads share: contexts, sources, files, a shelf of destinations, and each other's transfers.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use fastrand::Rng;
use kvferry::blockfile::BlockFile;
use kvferry::{Context, Counter, Layout, LogLevel, Route};

use crate::THREADS;
use crate::common::driver::{Lane, has_gpu};
use crate::common::oracle::{BLOCK, Extents, Shape};
use crate::common::pool::{Pool, layout_of};
use crate::common::rig::{MIB, context, tiers};
use crate::flight::Flight;
use crate::round::Tally;

/// Longer than any transfer takes among so many, so that a hang fails the test.
pub const PATIENCE: Duration = Duration::from_secs(300);
pub const LAYOUTS: [&str; 3] =
    ["block head layer kv token dim", "layer / kv block token head dim", "layer / block kv head token dim"];

/// The extents of each size of cache, and how many destinations of it each tier has. A submit copies the first
/// itself, workers take the second whole and the third in pieces, and they feed the fourth to the GPU.
const SIZES: [(Extents, usize); 4] =
    [([8, 4, 2, 4, 2, 32], 24), ([8, 4, 2, 8, 8, 128], 6), ([6, 16, 2, 16, 8, 128], 2), ([40, 16, 2, 16, 8, 128], 1)];

/// Caches of one geometry.
pub struct Size {
    pub extents: Extents,
    /// One for each tier. They are never written.
    pub sources: Vec<Pool>,
    pub file: BlockFile,
    shelf: Mutex<Vec<Destination>>,
}

/// Whoever takes it from the shelf has its memory, and as many blocks of its size's file, to itself.
pub struct Destination {
    pub pool: Pool,
    pub first_in_file: i64,
}

pub struct World {
    /// It lasts for the whole run, so that what it hoards shows.
    lasting: Context,
    /// It is replaced now and then, with work in flight.
    passing: Mutex<Context>,
    sizes: Vec<Size>,
    flights: Vec<Mutex<Weak<Flight>>>,
    failed: AtomicBool,
    pub folder: tempfile::TempDir,
}

/// One thread's place in the world.
pub struct Seat<'a> {
    pub world: &'a World,
    index: usize,
    pub lane: Option<Lane>,
    pub tally: Tally,
}

/// A context with so little staging that threads wait for it, and that formats every log line.
fn new_context(staging_bytes: u64) -> Context {
    context(|options| {
        (options.threads, options.staging_bytes) = (3, staging_bytes);
        options.logger = Some(Arc::new(|_, _| {}));
        options.log_level = LogLevel::Debug;
    })
}

pub fn file_layout(mut extents: Extents, blocks: u64) -> Layout {
    extents[BLOCK] = blocks;
    layout_of(&Shape::dense(LAYOUTS[0], 2, extents))
}

impl World {
    pub fn new(with_largest: bool) -> Self {
        let (lasting, folder) = (new_context(12 * MIB), tempfile::tempdir().unwrap());
        let size = |(number, &(extents, each)): (usize, &(Extents, usize))| {
            let pool = |index: usize, layout: usize| {
                Pool::dense(&lasting, tiers()[index % tiers().len()], LAYOUTS[layout % LAYOUTS.len()], extents)
            };
            // The smallest size has a destination for every thread, whatever the tiers.
            let count = (each * tiers().len()).max(if number == 0 { THREADS } else { 0 });
            let destination = |index| Destination {
                pool: pool(index, index / tiers().len()),
                first_in_file: index as i64 * extents[BLOCK] as i64,
            };
            let (path, layout) =
                (folder.path().join(number.to_string()), file_layout(extents, count as u64 * extents[BLOCK]));
            Size {
                extents,
                sources: (0..tiers().len()).map(|index| pool(index, 2 - index)).collect(),
                file: BlockFile::create(path, &layout, &Default::default()).unwrap(),
                shelf: Mutex::new((0..count).map(destination).collect()),
            }
        };
        let sizes = SIZES[..if with_largest { 4 } else { 3 }].iter().enumerate().map(size).collect();
        let (passing, flights) = (Mutex::new(new_context(MIB)), (0..THREADS).map(|_| Mutex::default()).collect());
        Self { lasting, passing, sizes, flights, failed: AtomicBool::new(false), folder }
    }

    pub fn seat(&self, index: usize) -> Seat<'_> {
        Seat { world: self, index, lane: has_gpu().then(Lane::new), tally: Tally::default() }
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }

    pub fn context(&self, rng: &mut Rng) -> Context {
        if rng.u32(..200) == 0 {
            self.replace_passing();
        }
        if rng.u32(..4) == 0 { self.passing.lock().unwrap().clone() } else { self.lasting.clone() }
    }

    fn replace_passing(&self) {
        let new = new_context(MIB);
        let old = std::mem::replace(&mut *self.passing.lock().unwrap(), new);
        drop(old);
    }

    /// A destination that no other thread has: small more often than large.
    pub fn take(&self, rng: &mut Rng) -> (&Size, Destination) {
        let wish = (rng.u32(..).trailing_zeros() as usize / 2).min(self.sizes.len() - 1);
        let taken = self.sizes[..=wish].iter().rev().find_map(|size| {
            let mut shelf = size.shelf.lock().unwrap();
            let at = rng.choice(0..shelf.len())?;
            Some((size, shelf.swap_remove(at)))
        });
        taken.expect("the smallest size never runs out")
    }

    /// Another thread's transfer, if the chosen one has any.
    pub fn any_flight(&self, rng: &mut Rng) -> Option<Arc<Flight>> {
        self.flights[rng.usize(..THREADS)].lock().unwrap().upgrade()
    }

    pub fn come_to_rest(&self) {
        self.lasting.drain(Some(PATIENCE)).unwrap();
        self.replace_passing();
    }

    /// What the lasting context has moved.
    pub fn bytes_by_route(&self) -> [(Route, u64); 6] {
        [Route::Cpu, Route::Plain, Route::Kernel, Route::Ring, Route::Staged, Route::File]
            .map(|route| (route, self.lasting.counter(Counter::Bytes, Some(route))))
    }

    /// Finds any write to a source, or to a destination after its last transfer had ended.
    pub fn check_everything(&self) {
        for size in &self.sizes {
            size.sources.iter().for_each(|source| source.check("a source at the end"));
            size.shelf.lock().unwrap().iter().for_each(|idle| idle.pool.check("a destination at the end"));
        }
    }
}

impl Size {
    /// Gives it new bytes first, so that the next check finds a write that comes after the end.
    pub fn put_back(&self, mut destination: Destination) {
        destination.pool.scramble();
        self.shelf.lock().unwrap().push(destination);
    }
}

impl Seat<'_> {
    /// Lets the other threads find a transfer, for as long as it is kept.
    pub fn show(&self, flight: &Arc<Flight>) {
        *self.world.flights[self.index].lock().unwrap() = Arc::downgrade(flight);
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.world.failed.fetch_or(std::thread::panicking(), Ordering::Relaxed);
    }
}
