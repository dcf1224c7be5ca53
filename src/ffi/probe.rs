//! Fills, verifies and checksums.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::args::{self, given, out_array, read};
use super::constants::kvf_status;
use super::context::kvf_context;
use super::copy::{kvf_side, side};
use super::error::{guard, kvf_error};
use super::transfer::{kvf_transfer, kvf_transfer_options, start};
use crate::Pattern;
use crate::error::{Result, error};

/// `value` is the byte.
pub const KVF_PATTERN_CONSTANT: u32 = 1;
/// `(block + layer + offset) % 256`, where offset counts the payload bytes of one (block, layer, kv)
/// region in address order. `value` is 0.
pub const KVF_PATTERN_SEQUENCE: u32 = 2;
/// Bytes that depend on their logical coordinates alone. `value` is the seed.
pub const KVF_PATTERN_RANDOM: u32 = 3;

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

/// Starts a transfer that fills blocks, or ranges of them, with a KVF_PATTERN_*.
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

/// Checks blocks against a pattern, and waits for the result. KVF_ERROR_CORRUPT names the first wrong
/// coordinate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_blocks_verify(
    context: Option<&kvf_context>,
    blocks: *const kvf_side,
    pattern: u32,
    value: u64,
    order: u32,
    stream: *mut c_void,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        given(context, "context")?.0.verify(
            &side(blocks, "blocks")?,
            convert(pattern, value)?,
            args::order(order, stream)?,
        )
    })
}

/// Gives one checksum for each id, of its whole block or its ranges, and waits for the result. The
/// value is the same in every layout, tier and block id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_blocks_checksum(
    context: Option<&kvf_context>,
    blocks: *const kvf_side,
    order: u32,
    stream: *mut c_void,
    checksums: *mut u64,
    error: Option<&mut MaybeUninit<*mut kvf_error>>,
) -> kvf_status {
    // SAFETY: the header's rules cover each pointer.
    guard(error, || unsafe {
        let (context, converted) = (&given(context, "context")?.0, side(blocks, "blocks")?);
        let out = out_array(checksums, read(blocks, "blocks")?.id_count, "checksums")?;
        out.iter_mut()
            .zip(context.checksum(&converted, args::order(order, stream)?)?)
            .for_each(|(out, sum)| _ = out.write(sum));
        Ok(())
    })
}
