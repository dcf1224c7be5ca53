//! The parts of the Python package that cannot be written in Python.
//!
//! A signal handler may raise between any two bytecodes, and an exiting interpreter kills each thread that asks for
//! the GIL. So the library, not Python, says when borrowed memory may go, and it stands between its threads and
//! Python's callbacks. `bindings/python/kvferry/_native.py` is the other half.

mod callbacks;
mod capsule;
mod loans;

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::AtomicBool;

use crate::sync::Process;

/// What one import of the package shares with the library, in one process. It is never freed.
struct Runtime {
    /// A forked child makes its own, and leaves this one's locks alone.
    process: Process,
    returned: loans::Returned,
    gate: callbacks::Gate,
}

/// The `user_data` of each callback that the package gives the library. Its address is its name.
#[repr(C)]
struct Ticket {
    runtime: &'static Runtime,
    /// The ctypes function behind a log or progress callback, or NULL.
    callback: *const c_void,
    /// Set by the first of the library and Python to finish with a loan. The second ends it.
    half_ended: AtomicBool,
}

extern "C" fn new_runtime() -> &'static Runtime {
    let (returned, gate) = (loans::Returned::new(), callbacks::Gate::new());
    Box::leak(Box::new(Runtime { process: Process::current(), returned, gate }))
}

/// For kvferry's Python package alone. Returns the address of its private function `name`, or NULL if there
/// is none. Those functions change with the package, and no other program may rely on them. It does not
/// block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_python_function(name: *const c_char) -> *const c_void {
    if name.is_null() {
        return std::ptr::null();
    }
    // SAFETY: the header's rules cover the string.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"new_runtime" => new_runtime as _,
        b"release" => loans::release as _,
        b"free_transfer" => loans::free_transfer as _,
        b"settle" => loans::settle as _,
        b"take_returned" => loans::take_returned as _,
        b"await_returned" => loans::await_returned as _,
        b"log" => callbacks::log as _,
        b"progress" => callbacks::progress as _,
        b"stop_callbacks" => callbacks::stop as _,
        b"destroy_capsule" => capsule::destroy as _,
        _ => std::ptr::null(),
    }
}
