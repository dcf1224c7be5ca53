//! Error objects, and the guard that every fallible entry goes through.

use std::ffi::{CString, c_char, c_int};

use super::args::{Out, free};
use super::constants::{KVF_OK, kvf_status};
use crate::error::{Error, Result, catch};

/// A failure: its status, and a message that names the argument, its value and the remedy.
pub struct kvf_error {
    status: kvf_status,
    errno: c_int,
    message: CString,
}

impl kvf_error {
    pub(super) fn boxed(error: &Error) -> *mut Self {
        let message = CString::new(error.message().replace('\0', "\\0")).unwrap_or_default();
        let errno = error.raw_os_error().unwrap_or(0);
        Box::into_raw(Box::new(Self { status: error.kind() as kvf_status, errno, message }))
    }
}

/// Runs an entry's body, turning its error or panic into a status.
pub(super) fn guard(error: Out<'_, *mut kvf_error>, body: impl FnOnce() -> Result<()>) -> kvf_status {
    let Err(failure) = catch(body) else { return KVF_OK };
    if let Some(out) = error {
        out.write(kvf_error::boxed(&failure));
    }
    failure.kind() as kvf_status
}

/// Returns the status of `error`, which is what the failed call returned, or KVF_OK for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_error_status(error: Option<&kvf_error>) -> kvf_status {
    error.map_or(KVF_OK, |error| error.status)
}

/// Returns the errno behind `error`, such as ENOENT for a missing file or EEXIST for one that is in the way.
/// It is 0 for NULL, and where the system was not the cause, as for a missing block or tensor.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_error_errno(error: Option<&kvf_error>) -> c_int {
    error.map_or(0, |error| error.errno)
}

/// Returns the message of `error`, or "" for NULL. The error owns the string, which lives until
/// kvf_error_free.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_error_message(error: Option<&kvf_error>) -> *const c_char {
    error.map_or(c"", |error| &error.message).as_ptr()
}

/// Frees `error` and its message. NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_error_free(error: Option<Box<kvf_error>>) {
    free(error);
}
