// Loading safetensors checkpoints.

#ifndef KVFERRY_CHECKPOINT_HPP
#define KVFERRY_CHECKPOINT_HPP

#include "context.hpp"

KVFERRY_NAMESPACE_BEGIN

inline constexpr uint64_t max_header_bytes = KVF_MAX_HEADER_BYTES;
inline constexpr uint64_t max_nesting = KVF_MAX_NESTING;
inline constexpr uint64_t max_tensors = KVF_MAX_TENSORS;
inline constexpr uint64_t max_rank = KVF_MAX_RANK;
inline constexpr uint64_t max_shards = KVF_MAX_SHARDS;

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

/// A validated index of safetensors files.
class Checkpoint : public detail::Handle<kvf_checkpoint, kvf_checkpoint_free> {
public:
    using Handle::Handle;

    /// Reads the headers of a .safetensors file, of the shards that an index names, or of a model's folder.
    static Result<Checkpoint> open(const Text &path) {
        return detail::get<Checkpoint>(kvf_checkpoint_open, path.path());
    }

    size_t size() const noexcept { return kvf_checkpoint_count(get()); }

    Result<TensorInfo> tensor(size_t index) const {
        return detail::describe<TensorInfo>(kvf_checkpoint_describe, get(), index);
    }

    /// A tensor's index, or Status::not_found.
    Result<size_t> find(const std::string &name) const {
        return detail::get<size_t, size_t>(kvf_checkpoint_find, get(), name.c_str(), name.size());
    }

    size_t metadata_size() const noexcept { return kvf_checkpoint_metadata_count(get()); }

    /// One key and value of the files' "__metadata__", in order of key.
    Result<std::pair<std::string, std::string>> metadata(size_t index) const {
        kvf_text key{}, value{};
        const auto convert = [&] { return std::pair(detail::to_string(key), detail::to_string(value)); };
        return detail::call_then<decltype(convert())>(convert, kvf_checkpoint_metadata, get(), index, &key, &value);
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

    /// A new DLManagedTensorVersioned, or with `legacy` a DLManagedTensor. The caller runs its deleter.
    Result<void *> export_dlpack(size_t index, bool legacy = false) const {
        return detail::get<void *, void *>(kvf_tensors_export_dlpack, get(), index,
                                           detail::flag(legacy, KVF_DLPACK_LEGACY));
    }
};

/// The dtype to load tensors as. The default is as they are stored.
struct Cast {
    std::optional<Dtype> dtype = {};
    /// Converts F16, BF16 and F32, and loads any other tensor as stored instead of refusing it.
    bool floats_only = false;
};

struct EntryOptions {
    /// The default is the stored name.
    std::optional<std::string> result_name = {};
    /// Ranges of the leading dimensions. The other dimensions are whole.
    std::vector<Range> ranges = {};
    Cast cast = {};
    /// The destination. By default the library allocates it.
    const Buffer *buffer = nullptr;
    uint64_t offset = 0;
    /// The destination's stride in bytes for every dimension. The default is dense and row-major.
    std::vector<uint64_t> strides = {};
};

struct UploadOptions {
    /// For entries with no buffer. The default is the context's GPU if it has one.
    Tier tier = Tier::any;
    bool release_page_cache = false;
    /// Runs on the calling thread about every 50 ms. Returning false cancels the upload. It must not throw.
    std::function<bool(uint64_t done_bytes, uint64_t total_bytes)> progress = {};
};

/// A batch of tensors to load from one checkpoint.
class Upload : public detail::Handle<kvf_upload, kvf_upload_free> {
public:
    using Handle::Handle;

    static Result<Upload> create(const Context &context, const Checkpoint &checkpoint) {
        return detail::get<Upload>(kvf_upload_create, context.get(), checkpoint.get());
    }

    /// Checks one tensor or slice, and adds it.
    Result<void> enqueue(const std::string &name, const EntryOptions &options = {}) const {
        auto entry = detail::sized<kvf_upload_entry>();
        entry.name = name.c_str();
        entry.name_length = name.size();
        if (options.result_name) {
            entry.result_name = options.result_name->c_str();
            entry.result_name_length = options.result_name->size();
        }
        entry.ranges = options.ranges.data();
        entry.range_count = options.ranges.size();
        entry.dtype = dtype_of(options.cast);
        entry.flags = flags_of(options.cast);
        entry.buffer = options.buffer ? options.buffer->get() : nullptr;
        entry.offset = options.offset;
        entry.strides = options.strides.empty() ? nullptr : options.strides.data();
        entry.stride_count = options.strides.size();
        return detail::call(kvf_upload_enqueue, get(), &entry);
    }

    /// Adds every tensor, whole and under its own name.
    Result<void> enqueue_all(Cast cast = {}) const {
        return detail::call(kvf_upload_enqueue_all, get(), dtype_of(cast), flags_of(cast));
    }

    /// Loads the batch, once, and returns when every byte has arrived.
    Result<Tensors> finish(Order order = {}, UploadOptions options = {}) const {
        auto raw = detail::sized<kvf_upload_options>();
        raw.tier = uint32_t(options.tier);
        raw.flags = detail::flag(options.release_page_cache, KVF_UPLOAD_RELEASE_PAGE_CACHE);
        if (options.progress) {
            raw.progress_user_data = &options;
            raw.progress = [](void *held, uint64_t done, uint64_t total) noexcept {
                return int(!static_cast<UploadOptions *>(held)->progress(done, total));
            };
        }
        return detail::get<Tensors>(kvf_upload_finish, get(), order.kind, order.stream, &raw);
    }

    /// From any thread: makes `finish`, now or later, stop soon with Status::cancelled.
    Result<void> cancel() const { return detail::call(kvf_upload_cancel, get()); }

private:
    static uint32_t dtype_of(Cast cast) noexcept { return cast.dtype ? uint32_t(*cast.dtype) : 0; }
    static uint32_t flags_of(Cast cast) noexcept { return detail::flag(cast.floats_only, KVF_ENTRY_FLOATS_ONLY); }
};

KVFERRY_NAMESPACE_END

#endif
