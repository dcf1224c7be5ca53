//! The destructor of DLPack capsules. One in Python would clobber the exception of a consumer that fails.

use std::ffi::{c_char, c_int, c_void};

use libloading::os::unix::Library;

use crate::ffi::checkpoint::dlpack::delete_exported;

type IsValid = unsafe extern "C" fn(capsule: *mut c_void, name: *const c_char) -> c_int;
type GetPointer = unsafe extern "C" fn(capsule: *mut c_void, name: *const c_char) -> *mut c_void;

/// Deletes the capsule's tensor, unless a consumer has taken it, which renames the capsule.
pub(super) unsafe extern "C" fn destroy(capsule: *mut c_void) {
    let interpreter = Library::this();
    // SAFETY: these are the functions' signatures, and Python calls a destructor with its capsule, under the GIL.
    unsafe {
        let Ok(is_valid) = interpreter.get::<IsValid>("PyCapsule_IsValid") else { return };
        let Ok(get_pointer) = interpreter.get::<GetPointer>("PyCapsule_GetPointer") else { return };
        for (name, legacy) in [(c"dltensor", true), (c"dltensor_versioned", false)] {
            if is_valid(capsule, name.as_ptr()) != 0 {
                delete_exported(get_pointer(capsule, name.as_ptr()), legacy);
            }
        }
    }
}
