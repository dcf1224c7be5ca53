// Loaded tensors: all at once, or as a stream.

#ifndef KVFERRY_TENSORS_HPP
#define KVFERRY_TENSORS_HPP

#include "context.hpp"

KVFERRY_NAMESPACE_BEGIN

namespace detail {

inline std::string to_string(const kvf_text &text) { return {text.data, text.length}; }

}  // namespace detail

/// A stored or a loaded tensor.
struct TensorInfo {
    std::string name;
    Dtype dtype;
    /// As safetensors spells it, such as "BF16".
    std::string dtype_name;
    std::vector<uint64_t> shape;
    uint64_t bytes;
    /// A loaded tensor's first element, which lives as long as its Tensors.
    void *pointer;
    /// A loaded tensor's strides in bytes. F4 and F6 are dense, and have none.
    std::vector<uint64_t> strides;
    Tier tier;
    int32_t device;

    using Raw = kvf_tensor_info;
    static TensorInfo from(const Raw &raw) {
        const auto list = [&](const uint64_t *items) { return std::vector(items, items + (items ? raw.rank : 0)); };
        return {detail::to_string(raw.name), Dtype(raw.dtype), raw.dtype_name, list(raw.shape), raw.bytes,
                raw.pointer, list(raw.strides), Tier(raw.tier), raw.device};
    }
};

/// The results of an upload, numbered in the order that they were enqueued.
class Tensors : public detail::Handle<kvf_tensors, kvf_tensors_free> {
public:
    using Handle::Handle;

    size_t size() const noexcept { return kvf_tensors_count(get()); }

    Result<TensorInfo> tensor(size_t index) const {
        return detail::describe<TensorInfo>(kvf_tensors_describe, get(), index);
    }

    /// A result's index, or Status::not_found.
    Result<size_t> find(const std::string &name) const {
        return detail::get<size_t, size_t>(kvf_tensors_find, get(), name.c_str(), name.size());
    }

    /// The buffer that holds a tensor, which may outlive this set, and the tensor's offset in it.
    Result<std::pair<Buffer, uint64_t>> buffer(size_t index) const {
        kvf_buffer *raw = nullptr;
        uint64_t offset = 0;
        const auto convert = [&] { return std::pair(Buffer(raw), offset); };
        return detail::call_then<decltype(convert())>(convert, kvf_tensors_buffer, get(), index, &raw, &offset);
    }

    /// Copies a tensor, with its strides, into new memory, and waits for that. The result is a set of one.
    Result<Tensors> copy(const Context &context, size_t index, Tier tier, Order order = {}) const {
        return detail::get<Tensors>(kvf_tensors_copy, context.get(), get(), index, uint32_t(tier), order.kind,
                                    order.stream);
    }

    /// A new DLManagedTensorVersioned, or with `legacy` a DLManagedTensor. The caller runs its deleter.
    Result<void *> export_dlpack(size_t index, bool legacy = false) const {
        return detail::get<void *, void *>(kvf_tensors_export_dlpack, get(), index,
                                           detail::flag(legacy, KVF_DLPACK_LEGACY));
    }
};

/// The entries of an upload, which come one by one while the next are being read: see Upload::stream. Destroying it
/// stops the reads.
class TensorStream : public detail::Handle<kvf_tensor_stream, kvf_tensor_stream_free> {
public:
    using Handle::Handle;

    /// Waits for the next tensor, and gives a set of that one, which is valid for as long as it is kept. After the
    /// last it gives an empty handle:
    ///
    ///     while (const auto tensors = stream.next()) use(tensors.tensor(0));
    ///
    /// Without exceptions that end is a Result with a value, so test the value too.
    ///
    /// The memory of tensors that were destroyed before this call is written again only after the work now queued
    /// on `streams`. After Status::timeout the stream goes on. After a failure it reads no more, and repeats the error.
    Result<Tensors> next(Span<Stream> streams = {}, Timeout timeout = {}) const {
        return detail::get<Tensors>(kvf_tensor_stream_next, get(), streams.data(), streams.size(),
                                    timeout.nanoseconds());
    }
};

KVFERRY_NAMESPACE_END

#endif
