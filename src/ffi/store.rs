//! Stores: opening, flushing, clearing and checking one.

mod binding;
mod feed;
mod hold;
mod keys;
mod reports;

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;

use super::args::{Growable, check_flags, check_reserved, fill, free, given, path, read, store_new, text};
use super::checkpoint::upload::kvf_progress_callback;
use super::constants::kvf_status;
use super::context::kvf_context;
use super::error::{guard, kvf_error};
use crate::Codec;
use crate::store::{Store, StoreOptions, Verification};

/// KV blocks under keys, within a budget of memory and of disk, for every process that opens its folder.
///
/// Any call on a store, a binding or a hold returns KVF_ERROR_BUSY if another process was stopped in the
/// microseconds for which it had the store's index.
pub struct kvf_store {
    store: Store,
    context: kvf_context,
    warnings: Vec<CString>,
}

/// As a budget of kvf_store_open: keep the store's own, which for a new store is 0.
pub const KVF_KEEP_BUDGET: u64 = 0xffff_ffff_ffff_ffff;

/// kvf_store_open keeps what this process puts as it is, and not packed with KVF_CODEC_LOSSLESS. Any process
/// reads both kinds.
pub const KVF_STORE_NO_CODEC: u32 = 1;
/// kvf_store_open accepts a damaged index, and keeps what can be saved of it. kvf_store_verify drops or mends
/// what is damaged.
pub const KVF_STORE_REPAIR: u32 = 2;

/// Options of kvf_store_open.
#[repr(C)]
pub struct kvf_store_options {
    pub size: usize,
    /// KVF_STORE_NO_CODEC and KVF_STORE_REPAIR.
    pub flags: u32,
    pub reserved: u32,
}

/// Options of kvf_store_verify.
#[repr(C)]
pub struct kvf_store_verify_options {
    pub size: usize,
    /// Is told the bytes that are checked, and about how many there are, or is NULL. It must return 0, since a
    /// check cannot be cancelled.
    pub progress: kvf_progress_callback,
    /// The first argument of `progress`.
    pub progress_user_data: *mut c_void,
    /// KVF_STORE_REPAIR.
    pub flags: u32,
    pub reserved: u32,
}

/// What kvf_store_verify found.
#[repr(C)]
pub struct kvf_store_verification {
    pub size: usize,
    /// The parts of keys that were read.
    pub parts: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Those of them that are damaged, or could not be read.
    pub damaged_parts: u64,
    /// The records of the index file that are damaged, and one more if its header is.
    pub damaged_records: u64,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_store_options {
    const FIRST_SIZE: usize = 16;
}
// SAFETY: likewise.
unsafe impl Growable for kvf_store_verify_options {
    const FIRST_SIZE: usize = 32;
}
// SAFETY: likewise.
unsafe impl Growable for kvf_store_verification {
    const FIRST_SIZE: usize = 40;
}

/// Opens the store in `folder`, or makes one if that is new or empty. It blocks while it reads the index, or
/// while another process does.
///
/// - `context`: logs the store's warnings, and is the default of its bindings. It may be freed first.
/// - `memory_bytes`, `disk_bytes`: the budget of each tier, or 0 to turn it off, or KVF_KEEP_BUDGET. Smaller
///   budgets than before keep the most useful keys. While other processes have the store open, theirs stand,
///   and kvf_store_warning says so.
/// - `options`: NULL for the defaults.
/// - `store`: receives a handle, for the caller to free with kvf_store_free.
///
/// Returns KVF_ERROR_NOT_FOUND if there is no store and both budgets are KVF_KEEP_BUDGET; KVF_ERROR_CORRUPT if
/// its index is damaged and KVF_STORE_REPAIR is not set; KVF_ERROR_BUSY if another process is stuck in opening
/// it; and KVF_ERROR_UNSUPPORTED if others have it open and this process cannot share their memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_store_open(
    context: Option<&kvf_context>,
    folder: *const c_char,
    memory_bytes: u64,
    disk_bytes: u64,
    options: *const kvf_store_options,
    store: Option<&mut MaybeUninit<*mut kvf_store>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        // SAFETY: the header's rules cover each pointer.
        let (folder, kvf_store_options { flags, reserved, .. }) =
            unsafe { (path(folder, "folder")?, read(options, "options")?) };
        check_flags(flags, KVF_STORE_NO_CODEC | KVF_STORE_REPAIR, "options.flags")?;
        check_reserved(reserved, "options.reserved")?;
        let budget = |bytes| (bytes != KVF_KEEP_BUDGET).then_some(bytes);
        let options = StoreOptions {
            memory_bytes: budget(memory_bytes),
            disk_bytes: budget(disk_bytes),
            codec: if flags & KVF_STORE_NO_CODEC != 0 { Codec::None } else { Codec::Lossless },
            repair: flags & KVF_STORE_REPAIR != 0,
        };
        let context = &given(context, "context")?.0;
        store_new(store, "store", || {
            let store = Store::open(context, folder, &options)?;
            let warnings = store.warnings().iter().filter_map(|line| CString::new(line.as_str()).ok()).collect();
            Ok(kvf_store { store, context: kvf_context(context.clone()), warnings })
        })
    })
}

/// Returns a line on what the open of `store` did otherwise than it was asked, or had to drop. `index` counts
/// from 0, and the result is NULL past the last line, or for a NULL store. The handle owns the string, which
/// lives until kvf_store_free. The context has logged the same lines.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_store_warning(store: Option<&kvf_store>, index: usize) -> *const c_char {
    store.and_then(|store| store.warnings.get(index)).map_or(std::ptr::null(), |line| line.as_ptr())
}

/// Blocks until what any process has put into `store` would last through a power cut, as far as the store
/// still has it. It does not wait for puts in flight.
///
/// Returns KVF_ERROR_IO if the disk fails, and KVF_ERROR_TIMEOUT once it has been stalled for 10 seconds.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_store_flush(
    store: Option<&kvf_store>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || given(store, "store")?.store.flush())
}

/// Removes all keys of one space of `store`, held or not, and voids their puts in flight. It blocks until that
/// is durable, which takes no longer for more keys.
///
/// - `space`: an id from kvf_store_spaces or kvf_binding_space, or NULL for every space. One that has no keys
///   is no error.
///
/// After KVF_ERROR_IO or KVF_ERROR_TIMEOUT the keys are gone all the same, but may be back after a restart.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_store_clear(
    store: Option<&kvf_store>,
    space: *const c_char,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover the string.
    guard(error, || given(store, "store")?.store.clear(unsafe { text(space, "space") }?))
}

/// Blocks while it reads and checks every block that `store` has on disk, and its index file. Others may use
/// the store meanwhile.
///
/// - `options`: NULL to change nothing. Its progress callback runs on this thread, during this call.
/// - `verification`: receives the findings. The caller sets its `size`.
///
/// Damage is a finding, not a failure. Returns KVF_ERROR_IO if the index file cannot be read, or a repair
/// cannot be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_store_verify(
    store: Option<&kvf_store>,
    options: *const kvf_store_verify_options,
    verification: *mut kvf_store_verification,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer, and the caller gave the callback for its argument.
    guard(error, || unsafe {
        let kvf_store_verify_options { progress, progress_user_data, flags, reserved, .. } = read(options, "options")?;
        check_flags(flags, KVF_STORE_REPAIR, "options.flags")?;
        check_reserved(reserved, "options.reserved")?;
        let report = |done, total| {
            if let Some(progress) = progress {
                progress(progress_user_data, done, total);
            }
        };
        fill(verification, "verification", || {
            let Verification { parts, bytes, damaged_parts, damaged_records } =
                given(store, "store")?.store.verify(flags & KVF_STORE_REPAIR != 0, report)?;
            Ok(kvf_store_verification { size: 0, parts, bytes, damaged_parts, damaged_records })
        })
    })
}

/// Frees `store`, or ignores NULL. It blocks while it flushes, and only logs a failure of that, so call
/// kvf_store_flush first to learn of one. Bindings, holds and transfers in flight keep the store open in this
/// process, and the last of them to go flushes again. Its memory goes back to the system with the last process.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_store_free(store: Option<Box<kvf_store>>) {
    free(store);
}
