//! The constants of the C ABI. They are literals because the header is generated from this text.
#![allow(dead_code, clippy::manual_dangling_ptr)]

use std::ffi::c_void;

/// The result of a fallible call. Later releases may add values.
pub type kvf_status = i32;

/// The call succeeded.
pub const KVF_OK: kvf_status = 0;
/// The request was refused as malformed, before any write.
pub const KVF_ERROR_INVALID_ARGUMENT: kvf_status = 1;
/// The request is well formed, but this machine, tier or route cannot serve it.
pub const KVF_ERROR_UNSUPPORTED: kvf_status = 2;
/// There is no usable CUDA driver or GPU.
pub const KVF_ERROR_NO_GPU: kvf_status = 3;
/// Host, pinned or device memory ran out.
pub const KVF_ERROR_OUT_OF_MEMORY: kvf_status = 4;
/// The CUDA driver reported an error.
pub const KVF_ERROR_CUDA: kvf_status = 5;
/// A wait reached its deadline. The transfer goes on, and its memory is still in use. No transfer
/// ends with this status.
pub const KVF_ERROR_TIMEOUT: kvf_status = 6;
/// The work was cancelled, by a call or by a callback.
pub const KVF_ERROR_CANCELLED: kvf_status = 7;
/// The call would have blocked, or something else holds the resource.
pub const KVF_ERROR_BUSY: kvf_status = 8;
/// A system call failed.
pub const KVF_ERROR_IO: kvf_status = 9;
/// Data is damaged, or is not what was expected.
pub const KVF_ERROR_CORRUPT: kvf_status = 10;
/// A file, tensor, block or key does not exist.
pub const KVF_ERROR_NOT_FOUND: kvf_status = 11;
/// Another process or the link to it failed.
pub const KVF_ERROR_REMOTE: kvf_status = 12;
/// A bug in this library.
pub const KVF_ERROR_INTERNAL: kvf_status = 13;
/// A block found no room in a pool's budget, and keeps what it held; or all that a store could evict is held.
pub const KVF_ERROR_NO_ROOM: kvf_status = 14;

/// IEEE 754 half precision.
pub const KVF_DTYPE_F16: u32 = 1;
/// bfloat16: the upper half of an F32.
pub const KVF_DTYPE_BF16: u32 = 2;
/// IEEE 754 single precision.
pub const KVF_DTYPE_F32: u32 = 3;
/// IEEE 754 double precision.
pub const KVF_DTYPE_F64: u32 = 4;
/// An 8-bit float with 4 bits of exponent and no infinity: PyTorch's float8_e4m3fn.
pub const KVF_DTYPE_F8_E4M3: u32 = 5;
/// An 8-bit float with 5 bits of exponent: PyTorch's float8_e5m2.
pub const KVF_DTYPE_F8_E5M2: u32 = 6;
/// An unsigned integer of 8 bits.
pub const KVF_DTYPE_U8: u32 = 7;
/// A signed integer of 8 bits.
pub const KVF_DTYPE_I8: u32 = 8;
/// An unsigned integer of 16 bits.
pub const KVF_DTYPE_U16: u32 = 9;
/// A signed integer of 16 bits.
pub const KVF_DTYPE_I16: u32 = 10;
/// An unsigned integer of 32 bits.
pub const KVF_DTYPE_U32: u32 = 11;
/// A signed integer of 32 bits.
pub const KVF_DTYPE_I32: u32 = 12;
/// An unsigned integer of 64 bits.
pub const KVF_DTYPE_U64: u32 = 13;
/// A signed integer of 64 bits.
pub const KVF_DTYPE_I64: u32 = 14;
/// A boolean in one byte. Only in checkpoints.
pub const KVF_DTYPE_BOOL: u32 = 64;
/// A complex number of two F32. Only in checkpoints.
pub const KVF_DTYPE_C64: u32 = 65;
/// An 8-bit power of two, which scales a block of narrow floats. Only in checkpoints.
pub const KVF_DTYPE_F8_E8M0: u32 = 66;
/// PyTorch's float8_e4m3fnuz, with no infinity or negative zero. Only in checkpoints.
pub const KVF_DTYPE_F8_E4M3FNUZ: u32 = 67;
/// PyTorch's float8_e5m2fnuz, with no infinity or negative zero. Only in checkpoints.
pub const KVF_DTYPE_F8_E5M2FNUZ: u32 = 68;
/// A packed 6-bit float with 2 bits of exponent. Only in checkpoints.
pub const KVF_DTYPE_F6_E2M3: u32 = 69;
/// A packed 6-bit float with 3 bits of exponent. Only in checkpoints.
pub const KVF_DTYPE_F6_E3M2: u32 = 70;
/// A 4-bit float, packed two to a byte. Only in checkpoints.
pub const KVF_DTYPE_F4: u32 = 71;

/// The blocks that ids name. There are six axes, to which no release will add.
pub const KVF_AXIS_BLOCK: u32 = 1;
/// The model's layers.
pub const KVF_AXIS_LAYER: u32 = 2;
/// Keys (0) and values (1).
pub const KVF_AXIS_KV: u32 = 3;
/// The tokens of one block.
pub const KVF_AXIS_TOKEN: u32 = 4;
/// The KV heads.
pub const KVF_AXIS_HEAD: u32 = 5;
/// The elements of one head's row.
pub const KVF_AXIS_DIM: u32 = 6;

/// Ordinary, pageable host memory.
pub const KVF_TIER_SYSTEM: u32 = 1;
/// Page-locked host memory, which every GPU can address.
pub const KVF_TIER_PINNED: u32 = 2;
/// One GPU's memory.
pub const KVF_TIER_DEVICE: u32 = 3;
/// A file. No buffer has this tier.
pub const KVF_TIER_FILE: u32 = 4;
/// Another process's memory, reached through NIXL. Only a cache has this tier.
pub const KVF_TIER_REMOTE: u32 = 5;

/// A cache keeps its values as they are.
pub const KVF_CODEC_NONE: u32 = 0;
/// A pool in host memory keeps its values packed, and gives every bit back. Copies pack and unpack on the way.
/// A write must cover all the tokens and kv of its blocks, for any ranges of layers and heads.
pub const KVF_CODEC_LOSSLESS: u32 = 1;

/// On the context's streams and threads, starting at once. The stream must be NULL.
pub const KVF_ORDER_NONE: u32 = 1;
/// On the context's streams and threads, after the work now queued on the stream.
pub const KVF_ORDER_AFTER_STREAM: u32 = 2;
/// On the stream, like any kernel. A route that needs host threads holds the call until they are done.
pub const KVF_ORDER_ON_STREAM: u32 = 3;

/// Host threads copy between host memories.
pub const KVF_ROUTE_CPU: u32 = 1;
/// The driver copies each contiguous run, on a copy engine.
pub const KVF_ROUTE_PLAIN: u32 = 2;
/// A kernel reads the source and writes the destination.
pub const KVF_ROUTE_KERNEL: u32 = 3;
/// A kernel permutes through a ring in GPU memory, which a copy engine carries.
pub const KVF_ROUTE_RING: u32 = 4;
/// Host threads pass pageable memory through pinned staging.
pub const KVF_ROUTE_STAGED: u32 = 5;
/// Host threads read or write a file through staging.
pub const KVF_ROUTE_FILE: u32 = 6;
/// NIXL reads or writes another process's memory.
pub const KVF_ROUTE_REMOTE: u32 = 7;

/// Payload of the copies, fills, verifies and checksums that ended whole.
pub const KVF_COUNTER_BYTES: u32 = 1;
/// Transfers that have ended. One that took several routes counts for each.
pub const KVF_COUNTER_TRANSFERS: u32 = 2;
/// Transfers that failed or were cancelled.
pub const KVF_COUNTER_FAILURES: u32 = 3;
/// Time from each submit until its end was seen.
pub const KVF_COUNTER_NANOSECONDS: u32 = 4;
/// The most host staging that was ever allocated at once. It has no route.
pub const KVF_COUNTER_STAGING_PEAK_BYTES: u32 = 5;
/// Batches that fell back from the driver's batch call to single copies.
pub const KVF_COUNTER_BATCH_FALLBACKS: u32 = 6;
/// Times that direct I/O was refused.
pub const KVF_COUNTER_BUFFERED_IO_FALLBACKS: u32 = 7;
/// Times that io_uring was refused.
pub const KVF_COUNTER_THREAD_IO_FALLBACKS: u32 = 8;
/// Bytes of files read or written with direct I/O.
pub const KVF_COUNTER_DIRECT_IO_BYTES: u32 = 9;
/// Bytes of files read or written through the page cache.
pub const KVF_COUNTER_BUFFERED_IO_BYTES: u32 = 10;
/// Rises when a reading finds that graph replays have skipped ids out of range since the last.
pub const KVF_COUNTER_REPLAY_ID_ERRORS: u32 = 11;
/// Destination ids that did not arrive because a file lacks their block, or holds it under another tag.
pub const KVF_COUNTER_MISSES: u32 = 12;
/// Payload that arrived. Unlike KVF_COUNTER_BYTES, it counts the ids that did arrive in a copy where
/// others did not.
pub const KVF_COUNTER_ARRIVED_BYTES: u32 = 13;
/// Bytes of values that were packed: under KVF_ROUTE_KERNEL if the GPU did it, and else under KVF_ROUTE_CPU.
pub const KVF_COUNTER_PACKED_RAW_BYTES: u32 = 14;
/// What those came to. The difference is what packing saved.
pub const KVF_COUNTER_PACKED_BYTES: u32 = 15;

/// A transfer failed, other than by a miss or a cancel.
pub const KVF_LOG_ERROR: u32 = 1;
/// A slower way was taken.
pub const KVF_LOG_WARNING: u32 = 2;
/// A transfer was submitted, or has ended.
pub const KVF_LOG_DEBUG: u32 = 3;

/// As a device: a context for host memory and files, which needs no driver.
pub const KVF_NO_DEVICE: i32 = -1;
/// As a timeout in nanoseconds: none.
pub const KVF_FOREVER: u64 = 0xffff_ffff_ffff_ffff;
/// The legacy default stream.
pub const KVF_STREAM_LEGACY: *mut c_void = 1 as *mut c_void;
/// The calling thread's default stream.
pub const KVF_STREAM_PER_THREAD: *mut c_void = 2 as *mut c_void;

/// The largest extent of an axis, and the most tokens in one copy.
pub const KVF_MAX_EXTENT: u64 = 2_147_483_647;
/// The most buffers in one cache.
pub const KVF_MAX_BUFFERS: u64 = 67_108_864;
/// The most bytes in one buffer, layout or copy (256 TiB).
pub const KVF_MAX_BYTES: u64 = 281_474_976_710_656;
/// The most ids on one side of a copy.
pub const KVF_MAX_IDS: u64 = 67_108_864;
/// The most copies in one transfer.
pub const KVF_MAX_COPIES: u64 = 65_536;
/// The most scales in one cast.
pub const KVF_MAX_SCALES: u64 = 4096;
/// The most loop nests in one copy. Only split axes that the two sides cut differently need more than a few.
pub const KVF_MAX_NESTS: u64 = 65_536;
/// The most worker threads of one kind in a context.
pub const KVF_MAX_THREADS: u64 = 1024;

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use super::*;
    use crate::checkpoint::TensorDtype;
    use crate::{Axis, Codec, Counter, Dtype, ErrorKind, Route, Tier, limits};

    /// Checks each constant with `prefix` in this file against the Rust name of its value.
    fn assert_named<T: TryFrom<u32> + Debug>(prefix: &str) {
        let lines = include_str!("constants.rs")
            .lines()
            .filter_map(|line| line.strip_prefix("pub const ")?.strip_prefix(prefix));
        let mut values = Vec::new();
        for (name, value) in lines.filter_map(|line| line.trim_end_matches(';').split_once(": u32 = ")) {
            let value = value.parse().unwrap();
            let rust = T::try_from(value).ok().unwrap();
            assert_eq!(format!("{rust:?}").to_uppercase(), name.replace('_', ""));
            values.push(value);
        }
        assert_eq!(values, Vec::from_iter((0..256).filter(|&value| T::try_from(value).is_ok())), "{prefix}");
    }

    #[test]
    fn constants_match_the_rust_values() {
        assert_named::<TensorDtype>("KVF_DTYPE_");
        for dtype in (0..256).filter_map(|value| Dtype::try_from(value).ok()) {
            assert_eq!(TensorDtype::try_from(dtype as u32).unwrap().name(), dtype.name());
        }
        assert_named::<Axis>("KVF_AXIS_");
        assert_named::<Tier>("KVF_TIER_");
        assert_named::<Codec>("KVF_CODEC_");
        assert_named::<Route>("KVF_ROUTE_");
        assert_named::<Counter>("KVF_COUNTER_");
        let statuses = [
            (KVF_ERROR_INVALID_ARGUMENT, ErrorKind::InvalidArgument),
            (KVF_ERROR_UNSUPPORTED, ErrorKind::Unsupported),
            (KVF_ERROR_NO_GPU, ErrorKind::NoGpu),
            (KVF_ERROR_OUT_OF_MEMORY, ErrorKind::OutOfMemory),
            (KVF_ERROR_CUDA, ErrorKind::Cuda),
            (KVF_ERROR_TIMEOUT, ErrorKind::Timeout),
            (KVF_ERROR_CANCELLED, ErrorKind::Cancelled),
            (KVF_ERROR_BUSY, ErrorKind::Busy),
            (KVF_ERROR_IO, ErrorKind::Io),
            (KVF_ERROR_CORRUPT, ErrorKind::Corrupt),
            (KVF_ERROR_NOT_FOUND, ErrorKind::NotFound),
            (KVF_ERROR_REMOTE, ErrorKind::Remote),
            (KVF_ERROR_INTERNAL, ErrorKind::Internal),
            (KVF_ERROR_NO_ROOM, ErrorKind::NoRoom),
        ];
        statuses.into_iter().for_each(|(status, kind)| assert_eq!(status, kind as i32));
        assert_eq!(KVF_MAX_EXTENT, limits::MAX_EXTENT);
        assert_eq!(KVF_MAX_BUFFERS, limits::MAX_BUFFERS);
        assert_eq!(KVF_MAX_BYTES, limits::MAX_BYTES);
        assert_eq!(KVF_MAX_IDS, limits::MAX_IDS);
        assert_eq!(KVF_MAX_COPIES, limits::MAX_COPIES);
        assert_eq!(KVF_MAX_SCALES, limits::MAX_SCALES);
        assert_eq!(KVF_MAX_NESTS, limits::MAX_NESTS);
        assert_eq!(KVF_MAX_THREADS, limits::MAX_THREADS);
    }
}
