// Block files.

#ifndef KVFERRY_FILE_HPP
#define KVFERRY_FILE_HPP

#include "context.hpp"

KVFERRY_NAMESPACE_BEGIN

inline constexpr uint64_t max_identity_bytes = KVF_MAX_IDENTITY_BYTES;

struct CreateOptions {
    /// What the blocks are good for, such as a model and its revision.
    Text identity = {};
    /// Layers and heads in a part, which is the least that can be written. The default is all.
    uint64_t part_layers = 0, part_heads = 0;
    bool overwrite = false;
    /// Goes through the page cache, not around it.
    bool buffered = false;
};

struct OpenOptions {
    /// Refuses a file that was created under another identity. The default accepts any.
    Text identity = {};
    bool read_only = false;
    bool buffered = false;
};

struct FileInfo {
    std::string identity;
    uint64_t part_layers, part_heads;

    using Raw = kvf_file_info;
    static FileInfo from(const Raw &raw) { return {raw.identity, raw.part_layers, raw.part_heads}; }
};

enum class BlockState : uint32_t {
    empty = KVF_BLOCK_EMPTY,
    complete = KVF_BLOCK_COMPLETE,
    incomplete = KVF_BLOCK_INCOMPLETE,
    damaged = KVF_BLOCK_DAMAGED,
};

struct BlockEntry {
    BlockState state;
    std::optional<uint64_t> tag;
};

/// A cache in a file. Destroying it does not flush: call `close`.
class File : public Cache {
public:
    using Cache::Cache;

    /// Creates a block file for the dtype and geometry of `layout`, and reserves all its space.
    static Result<File> create(const Text &path, const Layout &layout, const CreateOptions &options = {}) {
        auto raw = detail::sized<kvf_file_create_options>();
        raw.identity = options.identity.c_str();
        raw.part_layers = options.part_layers;
        raw.part_heads = options.part_heads;
        raw.flags =
            detail::flag(options.overwrite, KVF_FILE_OVERWRITE) | detail::flag(options.buffered, KVF_FILE_BUFFERED);
        return detail::get<File>(kvf_file_create, path.path(), layout.get(), &raw);
    }

    static Result<File> open(const Text &path, const OpenOptions &options = {}) {
        auto raw = detail::sized<kvf_file_open_options>();
        raw.identity = options.identity.c_str();
        raw.flags =
            detail::flag(options.read_only, KVF_FILE_READ_ONLY) | detail::flag(options.buffered, KVF_FILE_BUFFERED);
        return detail::get<File>(kvf_file_open, path.path(), &raw);
    }

    /// Plain bytes in the caller's own file, where `layout` puts them, counted from `offset`. The
    /// descriptor is duplicated.
    static Result<File> from_descriptor(int descriptor, uint64_t offset, const Layout &layout) {
        return detail::get<File>(kvf_file_from_descriptor, descriptor, offset, layout.get());
    }

    Result<FileInfo> file_info() const { return detail::describe<FileInfo>(kvf_file_describe, get()); }

    /// What `count` blocks hold, without reading their payloads.
    Result<std::vector<BlockEntry>> list(uint64_t first_block, size_t count) const {
        std::vector<kvf_block_entry> raw(count);
        const auto convert = [&] {
            std::vector<BlockEntry> entries;
            for (const auto &entry : raw)
                entries.push_back({BlockState(entry.state), entry.has_tag ? std::optional(entry.tag) : std::nullopt});
            return entries;
        };
        return detail::call_then<std::vector<BlockEntry>>(convert, kvf_file_list, get(), first_block, raw.data(),
                                                          count);
    }

    /// Makes blocks empty.
    Result<void> discard(Span<int64_t> ids) const {
        return detail::call(kvf_file_discard, get(), ids.data(), ids.size());
    }

    /// Makes every write and discard that has ended last through a power cut.
    Result<void> flush() const { return detail::call(kvf_file_flush, get()); }

    /// Starts a flush as a transfer. To cover a write in flight, name that in `options.after`.
    Result<Transfer> start_flush(const Context &context, Order order = {}, const TransferOptions &options = {}) const {
        return detail::start(options, kvf_file_start_flush, context.get(), get(), order.kind, order.stream);
    }

    /// Refuses new transfers, waits for those in flight, flushes, and lets another handle write. After
    /// Status::timeout, call it again.
    Result<void> close(Timeout timeout = {}) const {
        return detail::call(kvf_file_close, get(), timeout.nanoseconds());
    }
};

KVFERRY_NAMESPACE_END

#endif
