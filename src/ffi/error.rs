//! Error objects, and the guard that every fallible entry goes through.

use std::ffi::{CString, c_char};

use super::args::{Out, free};
use super::constants::{KVF_OK, kvf_status};
use crate::error::{Error, Result, catch};

/// A failure: its status, and a message that names the argument, its value and the remedy.
pub struct kvf_error {
    status: kvf_status,
    message: CString,
}

impl kvf_error {
    pub(super) fn boxed(error: &Error) -> *mut Self {
        let message = CString::new(error.message().replace('\0', "\\0")).unwrap_or_default();
        Box::into_raw(Box::new(Self { status: error.kind() as kvf_status, message }))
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
