//! A context, and memory that the tests read and write through the driver, so as not to lean on the library.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::LazyLock;

use kvferry::{Buffer, Context, ErrorKind, Result, Stream, Tier, TransferOptions};

pub const POISON: u8 = 0xee;

pub static DRIVER: LazyLock<libloading::Library> =
    // SAFETY: the library under test has loaded it already.
    LazyLock::new(|| unsafe { libloading::Library::new("libcuda.so.1") }.unwrap());

/// Calls a driver function whose arguments are all integers or pointers, and expects success.
macro_rules! cu {
    ($name:literal, $($argument:expr),*) => {{
        let arguments = [$($argument as usize),*];
        $crate::rig::call_driver($name, &arguments)
    }};
}
pub(crate) use cu;

pub fn call_driver(name: &str, given: &[usize]) {
    let mut a = [0; 4];
    a[..given.len()].copy_from_slice(given);
    // SAFETY: four integers travel in registers, where a function that takes fewer ignores the rest.
    let code = unsafe { DRIVER.get::<extern "C" fn(usize, usize, usize, usize) -> u32>(name) }.unwrap()(
        a[0], a[1], a[2], a[3],
    );
    assert_eq!(code, 0, "{name}");
}

pub fn options() -> TransferOptions<'static> {
    TransferOptions::default()
}

pub fn random_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Expects an error of `kind` whose message holds `words`.
#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.message().contains(words), "{error:?} is not {kind:?} with {words:?}");
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    assert_fails(result, ErrorKind::InvalidArgument, words);
}

#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8], what: impl std::fmt::Debug) {
    let first = found.iter().zip(expected).position(|(found, expected)| found != expected);
    assert_eq!((first, found.len()), (None, expected.len()), "the first wrong byte of {what:?}");
}

pub struct Rig {
    pub context: Context,
    /// A created, non-blocking stream, or 0 with no GPU.
    pub created: usize,
}

impl Rig {
    pub fn host() -> Self {
        Self { context: Context::new(None, &Default::default()).unwrap(), created: 0 }
    }

    /// Makes the GPU's context current on this thread, or says that the test was skipped.
    pub fn gpu() -> Option<Self> {
        let context = Context::new(Some(0), &Default::default()).inspect_err(|error| {
            assert!(std::env::var_os("KVFERRY_REQUIRE_GPU").is_none(), "{error}");
            println!("skipped on the GPU: {error}");
        });
        let (context, mut primary, mut created) = (context.ok()?, 0usize, 0usize);
        cu!("cuDevicePrimaryCtxRetain", &raw mut primary, 0);
        cu!("cuCtxSetCurrent", primary);
        cu!("cuStreamCreate", &raw mut created, 1);
        Some(Self { context, created })
    }

    /// The GPU with every tier of memory where there is one, and otherwise system memory alone.
    pub fn widest() -> (Self, &'static [Tier]) {
        Self::gpu().map_or_else(
            || (Self::host(), &[Tier::System][..]),
            |rig| (rig, &[Tier::System, Tier::Pinned, Tier::Device]),
        )
    }

    pub fn stream(&self) -> Stream {
        // SAFETY: the stream lives as long as the rig.
        unsafe { Stream::from_raw(self.created as *mut c_void) }.unwrap()
    }

    /// The legacy, per-thread and created streams, each with its handle.
    pub fn streams(&self) -> [(Stream, usize); 3] {
        [(Stream::LEGACY, 1), (Stream::PER_THREAD, 2), (self.stream(), self.created)]
    }

    pub fn holding(&self, tier: Tier, bytes: &[u8]) -> Buffer {
        let buffer = self.context.allocate(bytes.len() as u64, tier, &Default::default()).unwrap();
        self.write(&buffer, bytes);
        buffer
    }

    pub fn poisoned(&self, tier: Tier, length: usize) -> Buffer {
        self.holding(tier, &vec![POISON; length])
    }

    pub fn table(&self, tier: Tier, entries: &[u64]) -> Buffer {
        self.holding(tier, &entries.iter().flat_map(|entry| entry.to_le_bytes()).collect::<Vec<_>>())
    }

    pub fn write(&self, buffer: &Buffer, bytes: &[u8]) {
        assert!(bytes.len() as u64 <= buffer.bytes());
        self.carry(buffer.tier(), buffer.as_ptr(), bytes.as_ptr(), bytes.len());
    }

    pub fn read(&self, buffer: &Buffer) -> Vec<u8> {
        let mut bytes = vec![0; buffer.bytes() as usize];
        self.carry(buffer.tier(), bytes.as_mut_ptr(), buffer.as_ptr(), bytes.len());
        bytes
    }

    fn carry(&self, tier: Tier, dst: *mut u8, src: *const u8, length: usize) {
        if tier == Tier::Device {
            cu!("cuMemcpyAsync", dst, src, length, self.created);
            cu!("cuStreamSynchronize", self.created);
        } else {
            // SAFETY: both callers pass host ranges of this length.
            unsafe { std::ptr::copy_nonoverlapping(src, dst, length) };
        }
    }

    /// Captures `record` on the created stream. Then it replays the graph three times, each inside a call of `around`.
    pub fn replay(&self, record: impl FnOnce(), mut around: impl FnMut(u64, &dyn Fn())) {
        const RELAXED: usize = 2;
        let (mut graph, mut instance) = (null_mut::<c_void>(), null_mut::<c_void>());
        cu!("cuStreamBeginCapture_v2", self.created, RELAXED);
        record();
        cu!("cuStreamEndCapture", self.created, &raw mut graph);
        cu!("cuGraphInstantiateWithFlags", &raw mut instance, graph, 0);
        for turn in 0..3 {
            around(turn, &|| {
                cu!("cuGraphLaunch", instance, self.created);
                cu!("cuStreamSynchronize", self.created);
            });
        }
        cu!("cuGraphExecDestroy", instance);
        cu!("cuGraphDestroy", graph);
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if self.created != 0 && !std::thread::panicking() {
            cu!("cuStreamDestroy_v2", self.created);
        }
    }
}
