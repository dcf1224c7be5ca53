//! Fills, verifies and checksums.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use super::args::{self, Growable, given, out_array, read};
use super::constants::kvf_status;
use super::context::kvf_context;
use super::copy::{kvf_side, side};
use super::error::{guard, kvf_error};
use super::transfer::{kvf_transfer, kvf_transfer_options, start};
use crate::Pattern;
use crate::error::{Result, error};

/// One byte throughout. `value` is the byte.
pub const KVF_PATTERN_CONSTANT: u32 = 1;
/// `(block + layer + offset) % 256`, where offset counts the payload bytes of one (block, layer, kv)
/// region in address order. `value` is 0.
pub const KVF_PATTERN_SEQUENCE: u32 = 2;
/// Bytes that depend on their logical coordinates alone. `value` is the seed.
pub const KVF_PATTERN_RANDOM: u32 = 3;

/// Is asked, with the `user_data` that was given with it, whether a verify or a checksum should stop. It
/// runs on the calling thread, about every 50 ms, and never after the call has returned. Returning other
/// than 0 makes the call stop soon with KVF_ERROR_CANCELLED.
pub type kvf_interrupt_callback = Option<unsafe extern "C" fn(user_data: *mut c_void) -> c_int>;

/// Options of a verify or a checksum.
#[repr(C)]
pub struct kvf_scan_options {
    pub size: usize,
    /// Can stop the call, or is NULL.
    pub interrupt: kvf_interrupt_callback,
    /// The argument of `interrupt`.
    pub interrupt_user_data: *mut c_void,
}

// SAFETY: it starts with its size, and holds only numbers and nullable pointers.
unsafe impl Growable for kvf_scan_options {
    const FIRST_SIZE: usize = 24;
}

/// # Safety
/// `options` must be NULL or valid.
unsafe fn interrupt(options: *const kvf_scan_options) -> Result<Option<impl Fn() -> bool>> {
    // SAFETY: the caller vouches for the struct.
    let kvf_scan_options { interrupt, interrupt_user_data, .. } = unsafe { read(options, "options") }?;
    // SAFETY: the caller gave this function for this argument.
    Ok(interrupt.map(|interrupt| move || unsafe { interrupt(interrupt_user_data) } != 0))
}

fn convert(pattern: u32, value: u64) -> Result<Pattern> {
    match (pattern, value) {
        (KVF_PATTERN_CONSTANT, 0..256) => Ok(Pattern::Constant(value as u8)),
        (KVF_PATTERN_SEQUENCE, 0) => Ok(Pattern::Sequence),
        (KVF_PATTERN_RANDOM, seed) => Ok(Pattern::Random(seed)),
        (KVF_PATTERN_CONSTANT, _) => Err(error!(InvalidArgument, "value is {value}, but a constant is one byte")),
        (KVF_PATTERN_SEQUENCE, _) => {
            Err(error!(InvalidArgument, "value is {value}, but the sequence takes none; pass 0"))
        }
        _ => Err(error!(InvalidArgument, "pattern is {pattern}, which names no pattern")),
    }
}

/// Starts a transfer on `context` that fills `blocks`, or their ranges, with a pattern. It keeps their cache
/// alive until it ends.
///
/// - `pattern`, `value`: a KVF_PATTERN_*, and the byte or seed that it takes.
/// - `order`, `stream`: a KVF_ORDER_* and its stream, which is NULL for KVF_ORDER_NONE.
/// - `options`: NULL for the defaults.
/// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
///   blocks until the end, and returns what kvf_transfer_wait would.
///
/// It blocks and fails as kvf_transfer_submit does. Returns KVF_ERROR_UNSUPPORTED for a remote cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_blocks_fill(
    context: Option<&kvf_context>,
    blocks: *const kvf_side,
    pattern: u32,
    value: u64,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_transfer_options,
    transfer: Option<&mut MaybeUninit<*mut kvf_transfer>>,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (blocks, pattern) = (side(blocks, "blocks")?, convert(pattern, value)?);
        start(context, (order, stream), options, transfer, |context, order, options| {
            context.fill(&blocks, pattern, order, options)
        })
    })
}

/// Checks `blocks` against a pattern, on `context`, and blocks until it has the result.
///
/// - `blocks`: block ids, not slots, and no range of tokens.
/// - `pattern`, `value`: the KVF_PATTERN_* and the byte or seed that kvf_blocks_fill was given.
/// - `order`, `stream`: a KVF_ORDER_* and its stream, which is NULL for KVF_ORDER_NONE.
/// - `options`: NULL for the defaults. Its interrupt callback runs on this thread, during this call.
///
/// Returns KVF_ERROR_CORRUPT with the first wrong coordinate, KVF_ERROR_NOT_FOUND for a block that a file
/// does not hold, KVF_ERROR_CANCELLED if it was interrupted, and KVF_ERROR_UNSUPPORTED if the stream is
/// being captured.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_blocks_verify(
    context: Option<&kvf_context>,
    blocks: *const kvf_side,
    pattern: u32,
    value: u64,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_scan_options,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (context, blocks) = (&given(context, "context")?.0, side(blocks, "blocks")?);
        let (pattern, order, interrupt) = (convert(pattern, value)?, args::order(order, stream)?, interrupt(options)?);
        context.verify_until(&blocks, pattern, order, interrupt.as_ref().map(|call| call as _))
    })
}

/// Sums each of `blocks`, whole or in its ranges, on `context`, and blocks until it has the result. A
/// checksum is the same in every layout, tier and block id.
///
/// - `blocks`: block ids, not slots, and no range of tokens.
/// - `order`, `stream`: a KVF_ORDER_* and its stream, which is NULL for KVF_ORDER_NONE.
/// - `options`: NULL for the defaults. Its interrupt callback runs on this thread, during this call.
/// - `checksums`: the caller's array, with room for one value for each id.
///
/// Returns KVF_ERROR_NOT_FOUND or KVF_ERROR_CORRUPT for a block that a file does not hold or that is
/// damaged, KVF_ERROR_CANCELLED if it was interrupted, and KVF_ERROR_UNSUPPORTED if the stream is being
/// captured.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_blocks_checksum(
    context: Option<&kvf_context>,
    blocks: *const kvf_side,
    order: u32,
    stream: *mut c_void,
    options: *const kvf_scan_options,
    checksums: *mut u64,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (context, converted) = (&given(context, "context")?.0, side(blocks, "blocks")?);
        let out = out_array(checksums, read(blocks, "blocks")?.id_count, "checksums")?;
        let (order, interrupt) = (args::order(order, stream)?, interrupt(options)?);
        let sums = context.checksum_until(&converted, order, interrupt.as_ref().map(|call| call as _))?;
        out.iter_mut().zip(sums).for_each(|(out, sum)| _ = out.write(sum));
        Ok(())
    })
}
