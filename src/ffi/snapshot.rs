//! Snapshots of a context's counters.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::args::{array, free, given, out_array, padded, store, store_new, text, write_text};
use super::constants::{KVF_FOREVER, kvf_status};
use super::context::kvf_context;
use super::error::{guard, kvf_error};
use crate::error::{error, try_vec};
use crate::metrics::prometheus::prometheus_text;
use crate::metrics::snapshot::{Sample, Snapshot};

/// All of a context's figures at one time. It never changes, and does not keep its context alive.
pub struct kvf_snapshot(Snapshot);

/// One figure of a snapshot. Later releases may add names and directions.
#[repr(C)]
pub struct kvf_sample {
    /// What it counts, such as "arrived_bytes". It ends with a NUL.
    pub name: [c_char; 48],
    /// Such as "host_to_device" or "read", or "" for a figure of a whole route. It ends with a NUL.
    pub direction: [c_char; 24],
    /// A KVF_ROUTE_*, or 0 for a figure of the whole context.
    pub route: u32,
    pub reserved: u32,
    /// In a histogram, the value counts the transfers that took this many nanoseconds at most, and the last
    /// bound is KVF_FOREVER. Elsewhere it is 0.
    pub bound_ns: u64,
    /// The figure.
    pub value: u64,
}

fn convert(sample: &Sample) -> kvf_sample {
    kvf_sample {
        name: padded(sample.name),
        direction: padded(sample.direction.unwrap_or_default()),
        route: sample.route.map_or(0, |route| route as u32),
        reserved: 0,
        bound_ns: sample.bound.map_or(0, |bound| bound.as_nanos().try_into().unwrap_or(KVF_FOREVER)),
        value: sample.value,
    }
}

/// Reads every figure of `context`, and stores them in `snapshot` for the caller to free with
/// kvf_snapshot_free. It does not block, nor hold up transfers, so one that ends meanwhile may be in some
/// figures and not yet in others. Routes and directions that the context has never taken are left out.
///
/// - `name`: any text of 256 bytes at most, which tells this context from others in Prometheus text, or NULL
///   for "".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_context_snapshot(
    context: Option<&kvf_context>,
    name: *const c_char,
    snapshot: Option<&mut MaybeUninit<*mut kvf_snapshot>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        // SAFETY: the header's rules cover the string.
        let name = unsafe { text(name, "name") }?.unwrap_or_default();
        store_new(snapshot, "snapshot", || given(context, "context")?.0.snapshot(name).map(kvf_snapshot))
    })
}

/// Copies as many figures of `snapshot` as fit into the caller's array `samples`, which has room for
/// `capacity`, and stores in `count` how many it has in all. So a capacity of 0 asks for the count. The
/// buckets of a histogram come in order, and are followed by the sum of its times.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_snapshot_list(
    snapshot: Option<&kvf_snapshot>,
    samples: *mut kvf_sample,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    guard(error, || {
        store(count, "count", || {
            let all = given(snapshot, "snapshot")?.0.samples();
            // SAFETY: the header's rules cover the array.
            for (out, sample) in unsafe { out_array(samples, capacity, "samples") }?.iter_mut().zip(all) {
                out.write(convert(sample));
            }
            Ok(all.len())
        })
    })
}

/// Renders snapshots as one page of Prometheus's text format, version 0.0.4. The same snapshots always give
/// the same text.
///
/// - `snapshots`, `count`: one for each context. The name of each is its label "context".
/// - `text`, `capacity`: the caller's buffer, which gets as much as fits, with a NUL. A capacity of 0 asks for
///   the length.
/// - `length`: receives the length of the whole text, without its NUL. The text was cut unless that is less
///   than the capacity.
///
/// Returns KVF_ERROR_INVALID_ARGUMENT if two snapshots have the same name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_snapshot_render(
    snapshots: *const *const kvf_snapshot,
    count: usize,
    text: *mut c_char,
    capacity: usize,
    length: Option<&mut MaybeUninit<usize>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        store(length, "length", || {
            out_array(text, capacity, "text")?;
            let (handles, mut all) = (array(snapshots, count, "snapshots")?, try_vec(count, "snapshots")?);
            for (index, handle) in handles.iter().enumerate() {
                all.push(&handle.as_ref().ok_or_else(|| error!(InvalidArgument, "snapshots[{index}] is NULL"))?.0);
            }
            Ok(write_text(&prometheus_text(&all)?, text, capacity))
        })
    })
}

/// Frees `snapshot`, or ignores NULL.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_snapshot_free(snapshot: Option<Box<kvf_snapshot>>) {
    free(snapshot);
}
