//! The ways in which a call can fail, behind one interface.

mod countdown;
pub mod heap;
pub mod system;

use std::ffi::{CStr, CString, c_char};

use kvferry::{Error, ErrorKind};

use crate::common::driver::{raw, sim};

/// Whose calls fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Driver,
    System,
    Heap,
}

/// One function of a source. Each is counted alone, so that how often a thread polls moves no other function's calls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Function {
    Driver(CString),
    System(i64),
    Heap,
}

/// What follows a failed call. The values are those of `simgpu.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aftermath {
    Nothing = 0,
    /// The GPU's context is ruined, or the same function goes on failing.
    Lasting = 1,
    /// Every call of the driver fails.
    Stopped = 2,
}

/// How a call fails.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub name: &'static str,
    /// A `CUresult` or an `errno`. `None` is what the function gives when it runs out of something.
    code: Option<i32>,
    pub aftermath: Aftermath,
}

impl Fault {
    pub const UNKNOWN: Self = Self::new("an unknown error", Some(999), Aftermath::Nothing);
    pub const NO_DEVICE_MEMORY: Self = Self::new("no memory", Some(2), Aftermath::Nothing);
    pub const RUINED: Self = Self::new("a sticky error", Some(700), Aftermath::Lasting);
    pub const STOPPED: Self = Self::new("the driver's shutdown", Some(4), Aftermath::Stopped);
    pub const EXHAUSTED: Self = Self::new("exhaustion", None, Aftermath::Nothing);
    pub const EXHAUSTED_FOR_GOOD: Self = Self::new("lasting exhaustion", None, Aftermath::Lasting);
    pub const INTERRUPTED: Self = Self::new("a signal", Some(libc::EINTR), Aftermath::Nothing);
    pub const FORBIDDEN: Self = Self::new("a sandbox", Some(libc::EPERM), Aftermath::Lasting);
    pub const NO_HEAP: Self = Self::new("no memory", None, Aftermath::Nothing);
    pub const NO_HEAP_FOR_GOOD: Self = Self::new("no memory for good", None, Aftermath::Lasting);

    const fn new(name: &'static str, code: Option<i32>, aftermath: Aftermath) -> Self {
        Self { name, code, aftermath }
    }
}

impl Source {
    /// How often each function has been called.
    pub fn calls(self) -> Vec<(Function, u64)> {
        match self {
            Self::Driver => (0..)
                .map(|index| raw!(simgpu_function(index => u64) -> *const c_char))
                .take_while(|name| !name.is_null())
                // SAFETY: the driver keeps its names for good.
                .map(|name| unsafe { CStr::from_ptr(name) })
                .map(|name| (Function::Driver(name.into()), sim::calls(Some(name))))
                .collect(),
            Self::System => system::calls().map(|(number, calls)| (Function::System(number), calls)).collect(),
            Self::Heap => vec![(Function::Heap, heap::large_allocations())],
        }
    }
}

/// One call that is to fail.
#[derive(Clone, Debug)]
pub struct Case {
    pub function: Function,
    pub nth: u64,
    pub fault: Fault,
}

impl Case {
    fn code(&self) -> i32 {
        match self.function {
            Function::System(number) => self.fault.code.unwrap_or(system::exhaustion(number)),
            _ => self.fault.code.unwrap_or_default(),
        }
    }

    /// Whether no context can be used afterwards.
    pub fn is_fatal(&self) -> bool {
        matches!(self.function, Function::Driver(_)) && self.fault.aftermath != Aftermath::Nothing
    }

    pub fn arm(&self) {
        let lasts = self.fault.aftermath != Aftermath::Nothing;
        match &self.function {
            Function::Driver(name) => sim::fail(Some(name), self.nth, self.code(), self.fault.aftermath as i32),
            Function::System(number) => system::fail(*number, self.nth, self.code(), lasts),
            Function::Heap => heap::COUNTDOWN.start(self.nth, lasts),
        }
    }

    /// Says whether the call was reached.
    pub fn disarm(&self) -> bool {
        match self.function {
            Function::Driver(_) => sim::recover(),
            Function::System(_) => system::COUNTDOWN.stop(),
            Function::Heap => heap::COUNTDOWN.stop(),
        }
    }

    /// Whether `error` has a fitting kind, and names this failure as its cause.
    pub fn explains(&self, error: &Error) -> bool {
        use ErrorKind::{Cuda, Io, OutOfMemory};
        let (kinds, cause) = match (&self.function, self.code()) {
            (Function::Driver(_), 2) => (&[OutOfMemory][..], ", 2)".into()),
            (Function::Driver(_), code) => (&[Cuda][..], format!(", {code})")),
            (Function::System(_), code) => (&[Io, OutOfMemory][..], format!("os error {code})")),
            (Function::Heap, _) => (&[OutOfMemory][..], "out of memory".into()),
        };
        // No one result code means memory of the wrong kind, so an export takes any for that.
        let unexportable = error.kind() == ErrorKind::Unsupported && error.message().contains("cannot be exported (");
        (kinds.contains(&error.kind()) || unexportable) && error.message().contains(&cause)
    }
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.function {
            Function::Driver(name) => write!(f, "{}", name.to_string_lossy()),
            Function::System(number) => write!(f, "system call {number}"),
            Function::Heap => write!(f, "large allocation"),
        }?;
        write!(f, " #{} meets {}", self.nth, self.fault.name)
    }
}
