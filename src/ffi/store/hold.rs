//! Holds: keys that are kept from eviction.

use std::mem::MaybeUninit;

use super::binding::kvf_binding;
use super::keys::split;
use crate::error::require;
use crate::ffi::args::{check_flags, free, given, out_array, store, store_new};
use crate::ffi::constants::kvf_status;
use crate::ffi::error::{guard, kvf_error};
use crate::store::{Hold, HoldOptions};

/// Keeps keys from being evicted until it is freed, or its process ends. They can still be removed. It keeps its
/// binding alive.
pub struct kvf_hold(Hold);

/// Also keep the keys in the memory tier: those that are there now, and those that a prefetch or a get brings.
pub const KVF_HOLD_IN_MEMORY: u32 = 1;

/// Holds the leading keys that `binding` has, or under KVF_BIND_NO_PREFIX all that it has. It never waits for
/// the disk.
///
/// - `keys`, `lengths`, `count`: as kvf_binding describes them.
/// - `flags`: 0 or KVF_HOLD_IN_MEMORY.
/// - `hold`: receives a handle, even if no key is there, for the caller to free with kvf_hold_free.
///
/// Returns KVF_ERROR_NO_ROOM if the store's memory is full of held keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_binding_hold(
    binding: Option<&kvf_binding>,
    keys: *const u8,
    lengths: *const u32,
    count: usize,
    flags: u32,
    hold: Option<&mut MaybeUninit<*mut kvf_hold>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        check_flags(flags, KVF_HOLD_IN_MEMORY, "flags")?;
        // SAFETY: the header's rules cover each pointer.
        let keys = unsafe { split(keys, lengths, count) }?;
        let options = HoldOptions { in_memory: flags & KVF_HOLD_IN_MEMORY != 0 };
        store_new(hold, "hold", || given(binding, "binding")?.binding.hold(&keys, &options).map(kvf_hold))
    })
}

/// Stores in `count` how many leading keys `hold` holds. That never changes.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_hold_count(
    hold: Option<&kvf_hold>,
    count: Option<&mut MaybeUninit<usize>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || store(count, "count", || Ok(given(hold, "hold")?.0.count())))
}

/// Stores in `count` how many leading keys of `hold` a get would now find in memory. Under KVF_HOLD_IN_MEMORY,
/// they stay there.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_hold_count_in_memory(
    hold: Option<&kvf_hold>,
    count: Option<&mut MaybeUninit<usize>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || store(count, "count", || given(hold, "hold")?.0.count_in_memory()))
}

/// Says which keys `hold` holds. Under KVF_BIND_NO_PREFIX, those after a miss are held too.
///
/// - `held`, `count`: the caller's array, with exactly one entry for each key that kvf_binding_hold was given.
///   Each gets 1 if its key is held, and otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_hold_list(
    hold: Option<&kvf_hold>,
    held: *mut u8,
    count: usize,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        let found = given(hold, "hold")?.0.held();
        require!(count == found.len(), "count is {count}, but the hold was given {} keys", found.len());
        // SAFETY: the header's rules cover the array.
        for (out, is_held) in unsafe { out_array(held, count, "held") }?.iter_mut().zip(found) {
            out.write(is_held.into());
        }
        Ok(())
    })
}

/// Frees `hold`, so that its keys can be evicted, or ignores NULL. A get in flight keeps its own. If it is the
/// last thing that keeps the store open, it blocks as kvf_store_free does.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_hold_free(hold: Option<Box<kvf_hold>>) {
    free(hold);
}
