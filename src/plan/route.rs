//! Chooses how a copy between two memories runs.

use std::fmt;

use super::nest::{DST, SRC};
use super::spans::{LONG_SPAN, Spans};
use crate::error::{Error, Result, error};

/// How a copy's bytes travel. Each value is also the C ABI's constant for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Host threads copy between host memories.
    Cpu = 1,
    /// The driver copies each contiguous run, on a copy engine.
    Plain = 2,
    /// A kernel reads the source and writes the destination. Across PCIe it is held to a few thread blocks.
    Kernel = 3,
    /// A kernel permutes through a small ring in GPU memory, which a copy engine carries to or from pinned memory.
    Ring = 4,
    /// Host threads pass pageable memory through pinned staging.
    Staged = 5,
    /// Host threads read or write a file through staging.
    File = 6,
    /// NIXL reads or writes another process's memory.
    Remote = 7,
}

impl Route {
    pub(crate) const ALL: [Self; 7] =
        [Self::Cpu, Self::Plain, Self::Kernel, Self::Ring, Self::Staged, Self::File, Self::Remote];

    pub(crate) fn index(self) -> usize {
        self as usize - 1
    }

    /// Whether the GPU does all the work, so that the copy can be queued on a stream without a wait.
    pub(crate) fn is_gpu_only(self) -> bool {
        matches!(self, Self::Plain | Self::Kernel | Self::Ring)
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["cpu", "plain", "kernel", "ring", "staged", "file", "remote"][self.index()])
    }
}

impl TryFrom<u32> for Route {
    type Error = Error;

    fn try_from(value: u32) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|&route| route as u32 == value);
        found.ok_or_else(|| error!(InvalidArgument, "route is {value}, which names no route"))
    }
}

/// The route that a copy would take, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RouteChoice {
    /// The route.
    pub route: Route,
    /// Why, in words for people.
    pub reason: &'static str,
    /// The longest run that is contiguous on both sides, in bytes of the host side, or else of the source.
    pub run_bytes: u64,
}

/// Which sides of a copy are in GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    /// Neither.
    Host,
    /// The destination.
    Up,
    /// The source.
    Down,
    /// Both.
    Local,
}

impl Direction {
    pub const ALL: [Self; 4] = [Self::Host, Self::Up, Self::Down, Self::Local];

    pub fn crosses_the_link(self) -> bool {
        matches!(self, Self::Up | Self::Down)
    }

    /// The side in host memory, or the source where both sides are alike.
    pub fn host_side(self) -> usize {
        if self == Self::Down { DST } else { SRC }
    }
}

/// What the choice depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Facts {
    pub direction: Direction,
    /// Whether there is a GPU and it can address both sides.
    pub reachable: bool,
    pub packing: Packing,
    /// Whether bytes move unchanged: no cast, fill or scan.
    pub verbatim: bool,
    /// Whether only the GPU can read some ids or pointers.
    pub device_tables: bool,
    /// The bytes on the host side, or of the source where both sides are alike.
    pub bytes: u64,
    /// The same of the whole copy, where this is a part of one.
    pub whole_bytes: u64,
    pub run_bytes: u64,
    pub runs: u64,
    /// Of the host side alone, where the copy crosses the link.
    pub spans: Spans,
    pub setting: Setting,
}

/// What a copy takes of a packed pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packing {
    /// It has no packed side.
    None,
    /// Whole sheets, whose primary places a copy engine can carry. The facts' bytes and spans are theirs.
    Sheets,
    /// Packets that only a kernel or the CPU can find.
    Scattered,
}

/// Where a copy is submitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Setting {
    ContextStreams,
    /// The context's streams, with a priority above 0.
    Urgent,
    CallersStream,
    /// A caller's stream that is being captured into a graph.
    Capture,
}

impl Setting {
    /// Up to this size one kernel ends sooner than the ring's two steps (the sweep). On the context's streams the limit
    /// is lower, since there that kernel slows the model beside it.
    pub fn small_bytes(self) -> u64 {
        if self == Self::CallersStream { 32 << 20 } else { 8 << 20 }
    }
}

impl Facts {
    /// Whether the copy ends so soon that latency matters more than its effect on a model.
    pub fn is_small(&self) -> bool {
        self.whole_bytes <= self.setting.small_bytes()
    }

    /// Whether the ring's steps for the whole copy can be queued on a caller's stream without holding that caller.
    fn ring_fits_a_stream(&self) -> bool {
        let Spans { bytes, rows, batched } = self.spans;
        let spans = self.whole_bytes / bytes.max(1);
        let commands = match self.spans.are_pitched() {
            true => spans / rows,
            false if batched && spans <= MOST_BATCHED_SPANS => 0,
            false => spans,
        };
        commands.max(self.whole_bytes / RING_STEP) <= QUEUE_DEPTH
    }
}

/// Inside the GPU, one kernel beats a plain copy for each run unless runs are this long (`permute`).
const LONG_LOCAL_RUN: u64 = 256 << 20;
/// The driver makes a caller wait once about a thousand commands are pending on a stream.
const QUEUE_DEPTH: u64 = 768;
/// The ring queues about one command on each stream for this many bytes.
const RING_STEP: u64 = 3 << 20;
/// The driver takes about 3 ms to queue this many spans in batches, which is all that a caller is asked to spend.
const MOST_BATCHED_SPANS: u64 = 8192;

const NOT_CAPTURED: &str =
    "it cannot be captured in a graph; only plain copies and kernels over device and pinned memory can";

pub(crate) fn choose(facts: &Facts, demand: Option<Route>) -> Result<RouteChoice> {
    let (route, reason) = demand.map_or_else(|| best(facts), |route| (route, "the caller demanded it"));
    if let Some(obstacle) = obstacle(facts, route) {
        let chosen = if demand.is_some() { "was demanded" } else { "is needed" };
        return Err(error!(Unsupported, "route {route} {chosen}, but {obstacle}"));
    }
    Ok(RouteChoice { route, reason, run_bytes: facts.run_bytes })
}

/// The same for a copy with a file or another process on one side, which has just one `route`.
pub(crate) fn choose_stored(route: Route, setting: Setting, demand: Option<Route>) -> Result<RouteChoice> {
    match demand {
        Some(other) if other != route => {
            Err(error!(Unsupported, "route {other} was demanded, but only route {route} reaches that cache"))
        }
        _ if setting == Setting::Capture => Err(error!(Unsupported, "route {route} is needed, but {NOT_CAPTURED}")),
        _ => Ok(RouteChoice { route, reason: "a side is not in this process's memory", run_bytes: 0 }),
    }
}

/// The same for a write into a packed pool with a budget.
pub(crate) fn choose_admitted(way: Direction, setting: Setting, demand: Option<Route>) -> Result<RouteChoice> {
    let route = if way == Direction::Host { Route::Cpu } else { Route::Staged };
    let choice = choose_stored(route, setting, demand)?;
    Ok(RouteChoice { reason: "host threads find room in the pool's budget for each block", ..choice })
}

fn best(facts: &Facts) -> (Route, &'static str) {
    let on_callers = facts.setting == Setting::CallersStream;
    let fits = !on_callers || facts.runs.saturating_mul(facts.whole_bytes / facts.bytes.max(1)) <= QUEUE_DEPTH;
    let plain = |run_bytes: u64| facts.verbatim && (facts.runs == 1 || facts.run_bytes >= run_bytes) && fits;
    match facts.direction {
        _ if facts.reachable && facts.device_tables => {
            (Route::Kernel, "only a kernel can read ids that are on the GPU")
        }
        Direction::Host if facts.reachable && facts.setting == Setting::Capture => {
            (Route::Kernel, "host threads cannot be captured")
        }
        Direction::Host => (Route::Cpu, "both sides are in host memory"),
        _ if !facts.reachable => (Route::Staged, "the GPU cannot address pageable memory"),
        Direction::Local if plain(LONG_LOCAL_RUN) => (Route::Plain, "the copy is one run, or very long ones"),
        Direction::Local => (Route::Kernel, "both sides are on the GPU, where one kernel moves every run"),
        _ if facts.setting == Setting::Urgent && facts.is_small() => {
            (Route::Kernel, "a copy engine finishes what it has queued before it turns to an urgent copy")
        }
        _ if plain(LONG_SPAN) && (facts.runs == 1 || !facts.is_small()) => {
            (Route::Plain, "runs are long enough for a copy engine")
        }
        _ if facts.is_small() => (Route::Kernel, "the copy is small, so one kernel ends soonest"),
        _ if facts.setting == Setting::Capture => (Route::Kernel, "a captured copy cannot share the ring"),
        _ if facts.spans.bytes < facts.bytes && !facts.spans.suit_a_copy_engine() => {
            (Route::Kernel, "runs in host memory are too short for a copy engine")
        }
        _ if on_callers && !facts.ring_fits_a_stream() => {
            (Route::Kernel, "the ring's many steps would overfill the caller's stream")
        }
        _ => (Route::Ring, "runs are long in host memory, but the GPU side needs a kernel"),
    }
}

fn obstacle(facts: &Facts, route: Route) -> Option<&'static str> {
    let crosses = facts.direction.crosses_the_link();
    let is_packed = facts.packing != Packing::None;
    Some(match route {
        _ if is_packed && facts.setting == Setting::Capture => {
            "a copy with a packed pool cannot be captured in a graph"
        }
        Route::Plain if is_packed => "a plain copy cannot pack or unpack",
        Route::Kernel if is_packed && !crosses => "only the CPU packs and unpacks within host memory",
        Route::Ring if crosses && facts.packing == Packing::Scattered => {
            "it carries a packed pool's whole blocks, so not slots, small parts of blocks, or a head's over 16 MiB"
        }
        Route::File | Route::Remote => "both sides are in this process's memory",
        Route::Cpu if facts.direction != Direction::Host => "a side is in GPU memory",
        Route::Staged | Route::Ring if !crosses => "it serves only copies between host and GPU memory",
        Route::Plain | Route::Kernel | Route::Ring if !facts.reachable => "a side is not pinned or device memory",
        Route::Plain if facts.direction == Direction::Host => "neither side is in GPU memory",
        Route::Plain if !facts.verbatim => "a plain copy cannot convert elements",
        Route::Plain | Route::Ring if facts.device_tables => "only a kernel can read ids that are on the GPU",
        Route::Cpu | Route::Staged | Route::Ring if facts.setting == Setting::Capture => NOT_CAPTURED,
        _ => return None,
    })
}
