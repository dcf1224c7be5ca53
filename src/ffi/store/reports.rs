//! A store's figures and spaces.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::kvf_store;
use crate::ffi::args::{self, given, out_array, padded, write_text};
use crate::ffi::constants::kvf_status;
use crate::ffi::error::{guard, kvf_error};
use crate::ffi::snapshot::kvf_sample;
use crate::store::{Figure, SpaceInfo};

/// One space of a store. Each string ends with a NUL.
#[repr(C)]
pub struct kvf_space {
    /// 32 hexadecimal digits, which depend on the identity and the geometry alone.
    pub id: [c_char; 40],
    /// The identity. A long one is cut.
    pub identity: [c_char; 256],
    /// The geometry of each cache, for people. A long one is cut.
    pub geometry: [c_char; 256],
    /// The values of one key, as an engine holds them.
    pub block_bytes: u64,
    /// The keys that are there.
    pub keys: u64,
    /// Their room, each counted once.
    pub stored_bytes: u64,
    /// Its blocks in the memory tier.
    pub memory_bytes: u64,
    /// Its blocks in the disk tier.
    pub disk_bytes: u64,
}

fn convert(space: &SpaceInfo) -> kvf_space {
    kvf_space {
        id: padded(&space.id),
        identity: padded(&space.identity),
        geometry: padded(&space.geometry),
        block_bytes: space.block_bytes,
        keys: space.keys,
        stored_bytes: space.stored_bytes,
        memory_bytes: space.memory_bytes,
        disk_bytes: space.disk_bytes,
    }
}

/// Reads every figure of `store` at one time, without waiting for the disk. Its counters are those of all its
/// processes, and outlive a restart.
///
/// - `samples`, `capacity`: the caller's array, which gets as many as fit. Each has only a name, such as "keys"
///   or "disk_hits", and a value. Later releases may add names.
/// - `count`: receives how many there are in all, which is the same at every call. So a capacity of 0 asks for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_store_stats(
    store: Option<&kvf_store>,
    samples: *mut kvf_sample,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        args::store(count, "count", || {
            // SAFETY: the header's rules cover the array.
            let room = unsafe { out_array(samples, capacity, "samples") }?;
            let figures = given(store, "store")?.store.stats()?.figures();
            for (out, &Figure { name, value, .. }) in room.iter_mut().zip(&figures) {
                let (name, direction) = (padded(name), padded(""));
                out.write(kvf_sample { name, direction, route: 0, reserved: 0, bound_ns: 0, value });
            }
            Ok(figures.len())
        })
    })
}

/// Renders the figures that `store` has now as a page of Prometheus's text format, version 0.0.4. Each name
/// starts with "kvferry_store_".
///
/// - `text`, `capacity`: the caller's buffer, which gets as much as fits, with a NUL.
/// - `length`: receives the length of the whole text, without its NUL. The text was cut unless that is less
///   than the capacity. Figures gain digits, so leave room to spare in the next call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_store_render(
    store: Option<&kvf_store>,
    text: *mut c_char,
    capacity: usize,
    length: Option<&mut MaybeUninit<usize>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        args::store(length, "length", || {
            out_array(text, capacity, "text")?;
            Ok(write_text(&given(store, "store")?.store.stats()?.prometheus_text(), text, capacity))
        })
    })
}

/// Lists the spaces of `store` that have any part of a key, the newest first. It does not wait for the disk.
///
/// - `spaces`, `capacity`: the caller's array, which gets as many as fit.
/// - `count`: receives how many there are in all. Other processes can change that between two calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_store_spaces(
    store: Option<&kvf_store>,
    spaces: *mut kvf_space,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        args::store(count, "count", || {
            // SAFETY: the header's rules cover the array.
            let room = unsafe { out_array(spaces, capacity, "spaces") }?;
            let all = given(store, "store")?.store.spaces()?;
            for (out, space) in room.iter_mut().zip(&all) {
                out.write(convert(space));
            }
            Ok(all.len())
        })
    })
}
