// Loading safetensors checkpoints.

#ifndef KVFERRY_CHECKPOINT_HPP
#define KVFERRY_CHECKPOINT_HPP

#include "tensors.hpp"

KVFERRY_NAMESPACE_BEGIN

inline constexpr uint64_t max_header_bytes = KVF_MAX_HEADER_BYTES;
inline constexpr uint64_t max_nesting = KVF_MAX_NESTING;
inline constexpr uint64_t max_tensors = KVF_MAX_TENSORS;
inline constexpr uint64_t max_rank = KVF_MAX_RANK;
inline constexpr uint64_t max_shards = KVF_MAX_SHARDS;

struct CheckpointOptions {
    /// Which of a folder's variants to read, such as "fp16" for model.fp16.safetensors.
    Text variant = {};
};

/// A validated index of safetensors files.
class Checkpoint : public detail::Handle<kvf_checkpoint, kvf_checkpoint_free> {
public:
    using Handle::Handle;

    /// Reads the headers of a .safetensors file, of the shards that an index names, or of a model's folder.
    static Result<Checkpoint> open(const Text &path) {
        return detail::get<Checkpoint>(kvf_checkpoint_open, path.path());
    }

    static Result<Checkpoint> open(const Text &path, const CheckpointOptions &options) {
        const char *const raw_path = path.path();
        auto raw = detail::sized<kvf_checkpoint_options>();
        raw.variant = options.variant.c_str();
        return detail::get<Checkpoint>(kvf_checkpoint_open_with, &raw_path, size_t(1), &raw);
    }

    /// Reads the headers of a braced list or any range of safetensors files. Their order becomes that of the tensors,
    /// and no name may be in two of them.
    template <class Paths = std::initializer_list<Text>>
    static Result<Checkpoint> open_files(const Paths &paths) {
        // A std::filesystem::path is a range of its parts.
        static_assert(!std::is_convertible_v<Paths, Text>, "this is one path: call Checkpoint::open");
        const std::vector<Text> texts(std::begin(paths), std::end(paths));
        std::vector<const char *> raw;
        for (const Text &text : texts) raw.push_back(text.path());
        return detail::get<Checkpoint>(kvf_checkpoint_open_with, raw.data(), raw.size(), nullptr);
    }

    /// What the open passed over or found amiss, such as a stale index. The library prints and logs none of it.
    std::vector<std::string> warnings() const {
        std::vector<std::string> lines;
        while (const char *line = kvf_checkpoint_warning(get(), lines.size())) lines.emplace_back(line);
        return lines;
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

/// The dtype to load tensors as. The default is as they are stored.
struct Cast {
    std::optional<Dtype> dtype = {};
    /// Converts F16, BF16 and F32, and loads any other tensor as stored instead of refusing it.
    bool floats_only = false;
    /// As `floats_only`, but also loads a tensor that is named as a scale, such as `input_scale`, as stored.
    bool keep_scales = false;
};

/// Part number `rank` of `ranks` equal parts of the dimension `axis`, which must divide.
struct Shard {
    size_t axis = 0;
    uint64_t rank = 0;
    uint64_t ranks = 0;
};

/// The view applies first, then the ranges and steps, then the shard.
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
    /// The shape to see the stored elements in, which must have as many.
    std::optional<std::vector<uint64_t>> view = {};
    /// For the leading dimensions: takes every so many indices, from the start of the range.
    std::vector<uint64_t> steps = {};
    std::optional<Shard> shard = {};
    /// A tensor of the checkpoint to multiply by as the cast widens FP8. It has one value, one a row, or one a block.
    std::optional<std::string> scale = {};
    /// The block that shares one value of the scale, in the stored tensor's last dimensions. By default the two
    /// shapes imply it.
    std::vector<uint64_t> scale_block = {};
};

struct UploadOptions {
    /// For entries with no buffer. The default is the context's GPU if it has one.
    Tier tier = Tier::any;
    /// Drops the files from the page cache as they are read, and bypasses it for what it lacks.
    bool release_page_cache = false;
    /// Runs on the calling thread about every 50 ms. Returning false cancels the upload. It must not throw.
    std::function<bool(uint64_t done_bytes, uint64_t total_bytes)> progress = {};
    /// Reads what the page cache lacks with direct I/O. By default reads fill it, so that ranks read the disk once.
    bool bypass_page_cache = false;
};

struct TensorStreamOptions {
    /// The default is the context's GPU if it has one.
    Tier tier = Tier::any;
    /// The most memory for staging and for tensors that the caller has not kept. The default is 1 GiB. A larger
    /// tensor still comes, alone.
    uint64_t window_bytes = 0;
    /// Gives the tensors in the order that they were enqueued, and not in that of the files and their bytes.
    bool keep_order = false;
    /// As in UploadOptions.
    bool release_page_cache = false;
    bool bypass_page_cache = false;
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
        // C would read a shard of all zeros as none.
        if (options.shard && options.shard->ranks == 0)
            return detail::fail<void>(Error(Status::invalid_argument, "options.shard.ranks is 0, but the least is 1"));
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
        // A scalar's view has no extents, but a null one would be no view.
        const uint64_t no_extent = 0;
        if (options.view) {
            entry.view = options.view->empty() ? &no_extent : options.view->data();
            entry.view_count = options.view->size();
        }
        entry.steps = options.steps.data();
        entry.step_count = options.steps.size();
        if (options.shard) {
            entry.shard_axis = options.shard->axis;
            entry.shard_rank = options.shard->rank;
            entry.shard_ranks = options.shard->ranks;
        }
        if (options.scale) {
            entry.scale_name = options.scale->c_str();
            entry.scale_name_length = options.scale->size();
        }
        entry.scale_block = options.scale_block.empty() ? nullptr : options.scale_block.data();
        entry.scale_block_count = options.scale_block.size();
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
        raw.flags = page_cache_flags(options.release_page_cache, options.bypass_page_cache);
        if (options.progress) {
            raw.progress_user_data = &options;
            raw.progress = [](void *held, uint64_t done, uint64_t total) noexcept {
                return int(!static_cast<UploadOptions *>(held)->progress(done, total));
            };
        }
        return detail::get<Tensors>(kvf_upload_finish, get(), order.kind, order.stream, &raw);
    }

    /// Starts to read the batch, in place of `finish`, and does not wait. No entry may have a buffer.
    Result<TensorStream> stream(const TensorStreamOptions &options = {}) const {
        auto raw = detail::sized<kvf_tensor_stream_options>();
        raw.tier = uint32_t(options.tier);
        raw.flags = page_cache_flags(options.release_page_cache, options.bypass_page_cache) |
                    detail::flag(options.keep_order, KVF_UPLOAD_KEEP_ORDER);
        raw.window_bytes = options.window_bytes;
        return detail::get<TensorStream>(kvf_upload_stream, get(), &raw);
    }

    /// From any thread: makes `finish`, now or later, stop soon with Status::cancelled.
    Result<void> cancel() const { return detail::call(kvf_upload_cancel, get()); }

private:
    static uint32_t dtype_of(Cast cast) noexcept { return cast.dtype ? uint32_t(*cast.dtype) : 0; }
    static uint32_t flags_of(Cast cast) noexcept {
        return detail::flag(cast.floats_only, KVF_ENTRY_FLOATS_ONLY) |
               detail::flag(cast.keep_scales, KVF_ENTRY_KEEP_SCALES);
    }
    static uint32_t page_cache_flags(bool release, bool bypass) noexcept {
        return detail::flag(release, KVF_UPLOAD_RELEASE_PAGE_CACHE) |
               detail::flag(bypass, KVF_UPLOAD_BYPASS_PAGE_CACHE);
    }
};

KVFERRY_NAMESPACE_END

#endif
