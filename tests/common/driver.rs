//! The driver calls that a program around the library would make, and the simulated driver's controls.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Condvar, LazyLock, Mutex};
use std::time::Duration;

use kvferry::Stream;
use libloading::Library;

pub type Handle = *mut c_void;

// SAFETY: loading the driver runs only its own start-up code.
static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.ok());

/// # Safety
/// `F` must be the type of the function `name`.
pub unsafe fn symbol<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe { LIBRARY.as_ref()?.get::<F>(name) }.ok().map(|symbol| *symbol)
}

/// Calls a function of the driver, each argument written `value => type`, and gives what it returns.
macro_rules! raw {
    ($name:ident($($value:expr => $type:ty),*) -> $result:ty) => {{
        #[allow(clippy::macro_metavars_in_unsafe)]
        // SAFETY: each use spells the signature in the driver's header, and passes live handles and memory.
        unsafe {
            let name = stringify!($name);
            let function = $crate::common::driver::symbol::<unsafe extern "C" fn($($type),*) -> $result>(name);
            function.expect(name)($($value),*)
        }
    }};
}

/// The same inside the primary context, for a call that must succeed.
macro_rules! cu {
    ($name:ident $arguments:tt) => {{
        let code = $crate::common::driver::entered(|| $crate::common::driver::raw!($name $arguments -> u32));
        assert_eq!(code, 0, "{} failed", stringify!($name));
    }};
}

#[allow(unused_imports)]
pub(crate) use {cu, raw};

static PRIMARY: LazyLock<Option<usize>> = LazyLock::new(|| {
    LIBRARY.as_ref()?;
    let mut context = null_mut();
    let opened = raw!(cuInit(0 => u32) -> u32) == 0
        && raw!(cuDevicePrimaryCtxRetain(&mut context => *mut Handle, 0 => i32) -> u32) == 0;
    opened.then_some(context as usize)
});

pub fn has_gpu() -> bool {
    PRIMARY.is_some()
}

/// Runs `work` with the primary context current.
pub fn entered<T>(work: impl FnOnce() -> T) -> T {
    assert_eq!(raw!(cuCtxPushCurrent_v2(PRIMARY.expect("a GPU") as Handle => Handle) -> u32), 0);
    let result = work();
    assert_eq!(raw!(cuCtxPopCurrent_v2(&mut null_mut() => *mut Handle) -> u32), 0);
    result
}

pub fn current_context() -> usize {
    let mut context = null_mut();
    assert_eq!(raw!(cuCtxGetCurrent(&mut context => *mut Handle) -> u32), 0);
    context as usize
}

/// A stream of the test's.
pub struct Lane(usize);

impl Lane {
    pub const LEGACY: Self = Self(1);
    pub const PER_THREAD: Self = Self(2);

    /// A stream that does not synchronize with the legacy one.
    pub fn new() -> Self {
        let mut stream = null_mut();
        cu!(cuStreamCreate(&mut stream => *mut Handle, 1 => u32));
        Self(stream as usize)
    }

    fn raw(&self) -> Handle {
        self.0 as Handle
    }

    pub fn stream(&self) -> Stream {
        // SAFETY: tests keep a lane for as long as they pass its stream.
        unsafe { Stream::from_raw(self.raw()) }.unwrap()
    }

    pub fn synchronize(&self) {
        cu!(cuStreamSynchronize(self.raw() => Handle));
    }

    /// Queues a plain copy between any two memories.
    pub fn copy(&self, dst: *mut u8, src: *const u8, bytes: usize) {
        cu!(cuMemcpyAsync(dst as u64 => u64, src as u64 => u64, bytes => usize, self.raw() => Handle));
    }

    /// Holds later work on this stream until the gate is opened, or for `at_most`.
    pub fn stall(&self, at_most: Duration) -> Gate {
        type Waiting = (Arc<(Mutex<bool>, Condvar)>, Duration);
        extern "C" fn wait(data: *mut c_void) {
            // SAFETY: `stall` made the box for this one call.
            let (gate, at_most) = *unsafe { Box::from_raw(data.cast::<Waiting>()) };
            let mut open = gate.1.wait_timeout_while(gate.0.lock().unwrap(), at_most, |open| !*open).unwrap().0;
            *open = true;
        }
        let gate = Gate(Arc::default());
        let data = Box::into_raw(Box::<Waiting>::new((gate.0.clone(), at_most))).cast();
        cu!(cuLaunchHostFunc(self.raw() => Handle, wait => extern "C" fn(*mut c_void), data => *mut c_void));
        gate
    }

    /// A stall that gives up only so that a call which wrongly waits for it fails its test instead of hanging.
    pub fn gate(&self) -> Gate {
        self.stall(Duration::from_secs(5))
    }

    /// Records what `work` queues on this stream, in the mode that forbids the most.
    pub fn capture(&self, work: impl FnOnce()) -> Graph {
        let (mut graph, mut exec) = (null_mut(), null_mut());
        cu!(cuStreamBeginCapture_v2(self.raw() => Handle, 0 => u32));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        let ended = entered(|| raw!(cuStreamEndCapture(self.raw() => Handle, &mut graph => *mut Handle) -> u32));
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        assert_eq!(ended, 0, "the capture was spoiled");
        cu!(cuGraphInstantiateWithFlags(&mut exec => *mut Handle, graph => Handle, 0 => u64));
        cu!(cuGraphDestroy(graph => Handle));
        Graph(exec)
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if self.0 > 2 {
            entered(|| raw!(cuStreamDestroy_v2(self.raw() => Handle) -> u32));
        }
    }
}

/// Stands for a long kernel. Dropping it opens it.
pub struct Gate(Arc<(Mutex<bool>, Condvar)>);

impl Gate {
    /// Opens it, and fails if it gave up first: then something waited for it that should not have.
    #[track_caller]
    pub fn open(self) {
        let gave_up = *self.0.0.lock().unwrap();
        assert!(!gave_up, "a call waited for the stalled stream");
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_all();
    }
}

pub struct Graph(Handle);

impl Graph {
    pub fn replay(&self, lane: &Lane) {
        cu!(cuGraphLaunch(self.0 => Handle, lane.raw() => Handle));
        lane.synchronize();
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        entered(|| raw!(cuGraphExecDestroy(self.0 => Handle) -> u32));
    }
}

/// Copies between any two memories, whatever other streams are doing, and returns when it is done.
pub fn copy_now(dst: *mut u8, src: *const u8, bytes: usize) {
    static LANE: LazyLock<Lane> = LazyLock::new(Lane::new);
    LANE.copy(dst, src, bytes);
    LANE.synchronize();
}

/// The simulated driver's controls. They act on the whole process, so their users run alone.
pub mod sim {
    use super::{CStr, c_char, symbol};

    fn name(function: Option<&CStr>) -> *const c_char {
        function.map_or(std::ptr::null(), CStr::as_ptr)
    }

    pub fn present() -> bool {
        // SAFETY: the function is not called.
        unsafe { symbol::<unsafe extern "C" fn()>("simgpu_fail") }.is_some()
    }

    /// `aftermath` is one of `simgpu.h`'s: `false` and `true` stand for the first two.
    pub fn fail(function: Option<&CStr>, nth: u64, code: i32, aftermath: impl Into<i32>) {
        raw!(simgpu_fail(name(function) => *const c_char, nth => u64, code => i32, aftermath.into() => i32) -> ());
    }

    /// Whether the failure had happened.
    pub fn recover() -> bool {
        raw!(simgpu_recover() -> i32) == 1
    }

    pub fn calls(function: Option<&CStr>) -> u64 {
        raw!(simgpu_calls(name(function) => *const c_char) -> u64)
    }

    pub fn calls_of_this_thread() -> u64 {
        raw!(simgpu_calls_of_this_thread() -> u64)
    }

    pub fn live(kind: &CStr) -> i64 {
        raw!(simgpu_live(kind.as_ptr() => *const c_char) -> i64)
    }

    /// Starts every step of every stream late, until the result is dropped. A real GPU is left as it is.
    pub fn delay(microseconds: u64) -> impl Drop {
        struct Delay;
        impl Drop for Delay {
            fn drop(&mut self) {
                set(0);
            }
        }
        fn set(microseconds: u64) {
            if present() {
                raw!(simgpu_delay(microseconds => u64) -> ());
            }
        }
        set(microseconds);
        Delay
    }
}
