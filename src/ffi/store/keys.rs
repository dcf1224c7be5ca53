//! Keys as C passes them: end to end in one buffer, with an array of their lengths.

use crate::error::{Result, require, try_collect};
use crate::ffi::args::array;

/// The longest key of a store, in bytes. The shortest is 1.
pub const KVF_MAX_KEY_BYTES: usize = 64;
/// The most keys in one call.
pub const KVF_MAX_KEYS: usize = 16_777_216;
const _: () = assert!(KVF_MAX_KEY_BYTES == crate::store::MAX_KEY_BYTES && KVF_MAX_KEYS == crate::store::MAX_KEYS);

/// # Safety
/// Unless they are NULL, `lengths` must point to `count` numbers, and `keys` to as many bytes as those add up to.
pub(super) unsafe fn split<'a>(keys: *const u8, lengths: *const u32, count: usize) -> Result<Vec<&'a [u8]>> {
    require!(count <= KVF_MAX_KEYS, "there are {count} keys, but the limit is {KVF_MAX_KEYS}");
    // SAFETY: the caller vouches for the lengths.
    let lengths = unsafe { array(lengths, count, "lengths") }?.iter().map(|&length| length as usize);
    // SAFETY: the caller vouches for their sum.
    let mut rest = unsafe { array(keys, lengths.clone().sum(), "keys") }?;
    let next_key = |length| {
        let key;
        (key, rest) = rest.split_at(length);
        key
    };
    try_collect(lengths.map(next_key), "keys")
}
