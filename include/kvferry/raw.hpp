// Copies that need no cache: bytes, batches, and permutes between tables of pointers.

#ifndef KVFERRY_RAW_HPP
#define KVFERRY_RAW_HPP

#include "context.hpp"

KVFERRY_NAMESPACE_BEGIN

/// The direction that a copy's pointers are checked against.
enum class Kind : uint32_t {
    inferred = KVF_KIND_INFERRED,
    host_to_device = KVF_KIND_HOST_TO_DEVICE,
    device_to_host = KVF_KIND_DEVICE_TO_HOST,
    device_to_device = KVF_KIND_DEVICE_TO_DEVICE,
};

enum class BatchMode : uint32_t {
    automatic = KVF_BATCH_MODE_AUTO,
    batch_or_single = KVF_BATCH_MODE_BATCH_OR_SINGLE,
    single = KVF_BATCH_MODE_SINGLE,
    batch_only = KVF_BATCH_MODE_BATCH_ONLY,
    kernel = KVF_BATCH_MODE_KERNEL,
};

/// `count` copies, each from `src[i]` to `dst[i]`.
struct Batch {
    const void *const *src = nullptr;
    void *const *dst = nullptr;
    size_t count = 0;
    /// The size of every pair, or else `sizes` gives that of each.
    uint64_t pair_size = 0;
    const uint64_t *sizes = nullptr;
    BatchMode mode = BatchMode::automatic;
    Kind kind = Kind::inferred;
    /// The arrays are in device or pinned memory, and must stay valid until the transfer ends.
    bool on_device = false;
};

enum class Form : uint32_t {
    nhd_stack = KVF_FORM_NHD_STACK,
    hnd_stack = KVF_FORM_HND_STACK,
    universal = KVF_FORM_UNIVERSAL,
    nhd_operational = KVF_FORM_NHD_OPERATIONAL,
    hnd_operational = KVF_FORM_HND_OPERATIONAL,
};

/// Two tables of pointers to blocks, all in device or pinned memory.
struct Permute {
    const void *const *src;
    Form src_form;
    void *const *dst;
    Form dst_form;
    Dtype dtype;
    Geometry geometry;
};

/// Copies between pointers, which must stay valid until the transfer ends.
inline Result<Transfer> copy_bytes(const Context &context, const void *src, void *dst, uint64_t size,
                                   Kind kind = Kind::inferred, Order order = {}, const TransferOptions &options = {}) {
    return detail::start(options, kvf_bytes_copy, context.get(), src, dst, size, uint32_t(kind), order.kind,
                         order.stream);
}

/// Copies between buffers, or {buffer, offset}, which the transfer keeps alive.
inline Result<Transfer> copy_bytes(const Context &context, Placement src, Placement dst, uint64_t size,
                                   Order order = {}, const TransferOptions &options = {}) {
    return detail::start(options, kvf_buffer_copy, context.get(), src.buffer, src.offset, dst.buffer, dst.offset, size,
                         order.kind, order.stream);
}

inline Result<Transfer> set_bytes(const Context &context, void *dst, uint8_t value, uint64_t size, Order order = {},
                                  const TransferOptions &options = {}) {
    return detail::start(options, kvf_bytes_memset, context.get(), dst, value, size, order.kind, order.stream);
}

inline Result<Transfer> set_bytes(const Context &context, Placement dst, uint8_t value, uint64_t size,
                                  Order order = {}, const TransferOptions &options = {}) {
    return detail::start(options, kvf_buffer_memset, context.get(), dst.buffer, dst.offset, value, size, order.kind,
                         order.stream);
}

/// Queues a batch on `stream`. Its copies run in any order.
inline Result<Transfer> copy_batch(const Context &context, const Batch &batch, Stream stream,
                                   const TransferOptions &options = {}) {
    auto raw = detail::sized<kvf_batch>();
    raw.src = batch.src;
    raw.dst = batch.dst;
    raw.sizes = batch.sizes;
    raw.pair_size = batch.pair_size;
    raw.count = batch.count;
    raw.mode = uint32_t(batch.mode);
    raw.kind = uint32_t(batch.kind);
    raw.flags = detail::flag(batch.on_device, KVF_BATCH_ON_DEVICE);
    return detail::start(options, kvf_batch_copy, context.get(), &raw, uint32_t(KVF_ORDER_ON_STREAM), stream);
}

/// Converts blocks from one form to another with one kernel on `stream`.
inline Result<Transfer> permute(const Context &context, const Permute &tables, Stream stream,
                                const TransferOptions &options = {}) {
    auto raw = detail::sized<kvf_permute>();
    raw.src = tables.src;
    raw.dst = tables.dst;
    raw.geometry = tables.geometry;
    raw.src_form = uint32_t(tables.src_form);
    raw.dst_form = uint32_t(tables.dst_form);
    raw.dtype = uint32_t(tables.dtype);
    return detail::start(options, kvf_blocks_permute, context.get(), &raw, uint32_t(KVF_ORDER_ON_STREAM), stream);
}

/// The next multiple of 16 bytes, the kernels' widest access.
inline Result<uint64_t> round_up(uint64_t size) { return detail::get<uint64_t, uint64_t>(kvf_bytes_round_up, size); }

KVFERRY_NAMESPACE_END

#endif
