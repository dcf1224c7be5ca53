// Buffers and caches.

#ifndef KVFERRY_MEMORY_HPP
#define KVFERRY_MEMORY_HPP

#include <functional>

#include "copy.hpp"
#include "layout.hpp"

KVFERRY_NAMESPACE_BEGIN

struct AllocateOptions {
    /// A power of two. The default is a page on the host, and 256 bytes on the GPU.
    uint64_t alignment = 0;
    std::optional<uint32_t> numa_node = {};
    /// Only for a cache in system or pinned memory.
    Codec codec = Codec::none;
    /// The most memory that a pool with a codec takes. The default is room for any data. Under a smaller budget, a
    /// block that finds no room fails alone with Status::no_room, and keeps what it held.
    uint64_t budget_bytes = 0;

    /// The C form, which points into this object.
    kvf_allocate_options raw() const noexcept {
        auto options = detail::sized<kvf_allocate_options>();
        options.alignment = alignment;
        options.numa_node = detail::pointer_to(numa_node);
        options.codec = uint32_t(codec);
        options.budget_bytes = budget_bytes;
        return options;
    }
};

struct BorrowOptions {
    /// What the memory is claimed to be.
    Tier tier = Tier::any;
    bool read_only = false;
    /// Pins ordinary host memory while it is borrowed. Only for a buffer.
    bool pin = false;
    /// Pins this many bytes a call, for drivers that refuse a huge range. The default is all at once.
    uint64_t pin_piece_bytes = 0;
    /// Runs once, on any thread, after the last use, unless the borrow fails. It must not throw.
    std::function<void()> release = {};
};

struct BufferInfo {
    /// A host address, or a device address for device memory.
    void *pointer;
    uint64_t bytes;
    Tier tier;
    /// The GPU that holds device memory, or `no_device`.
    int32_t device;
    bool read_only;

    using Raw = kvf_buffer_info;
    static BufferInfo from(const Raw &raw) {
        return {raw.pointer, raw.bytes, Tier(raw.tier), raw.device, raw.read_only != 0};
    }
};

/// Bytes in system, pinned or device memory: see Context::allocate and Context::borrow.
class Buffer : public detail::Handle<kvf_buffer, kvf_buffer_free> {
public:
    using Handle::Handle;

    Result<BufferInfo> info() const { return detail::describe<BufferInfo>(kvf_buffer_describe, get()); }
};

/// Where one of a layout's buffers starts.
struct Placement {
    Placement(const Buffer &in, uint64_t at = 0) noexcept : buffer(in.get()), offset(at) {}

    const kvf_buffer *buffer;
    uint64_t offset;
};

struct CacheInfo {
    Tier tier;
    int32_t device;
    bool read_only;
    Codec codec = Codec::none;

    using Raw = kvf_cache_info;
    static CacheInfo from(const Raw &raw) { return {Tier(raw.tier), raw.device, raw.read_only != 0, Codec(raw.codec)}; }
};

/// A layout bound to memory: see also Context::allocate and Context::borrow.
class Cache : public detail::Handle<kvf_cache, kvf_cache_free> {
public:
    using Handle::Handle;

    /// Binds a layout to one buffer, or {buffer, offset}, for each of its own.
    static Result<Cache> bind(const Layout &layout, Span<Placement> placements) {
        std::vector<const kvf_buffer *> buffers;
        std::vector<uint64_t> offsets;
        for (const Placement &placement : placements) {
            buffers.push_back(placement.buffer);
            offsets.push_back(placement.offset);
        }
        return detail::get<Cache>(kvf_cache_bind, layout.get(), buffers.data(), offsets.data(), buffers.size());
    }

    Result<CacheInfo> info() const { return detail::describe<CacheInfo>(kvf_cache_describe, get()); }

    Result<Layout> layout() const { return detail::get<Layout>(kvf_cache_layout, get()); }

    /// The address at which a (block, layer, kv) region starts.
    Result<void *> locate(uint64_t block, uint64_t layer, uint64_t kv) const {
        return detail::get<void *, void *>(kvf_cache_locate, get(), block, layer, kv);
    }

    /// The room that each of these blocks takes, with its headers and rounding: the raw size unless it is packed.
    Result<std::vector<uint64_t>> stored_bytes(Span<int64_t> ids) const {
        std::vector<uint64_t> bytes(ids.size());
        return detail::call_then<std::vector<uint64_t>>([&] { return std::move(bytes); }, kvf_cache_stored_bytes, get(),
                                                        ids.data(), ids.size(), bytes.data());
    }

    /// These blocks, as one side of a copy.
    Side blocks(Ids ids) const & { return Side(get(), std::move(ids), false); }
    /// These tokens, each named by its slot: `block * tokens_per_block + token`.
    Side slots(Ids ids) const & { return Side(get(), std::move(ids), true); }

    // A side would outlive a temporary cache.
    Side blocks(Ids) const && = delete;
    Side slots(Ids) const && = delete;
};

namespace detail {

/// Calls a C function that borrows memory, supplying its options, output and error.
template <class T, class Function, class... Arguments>
Result<T> borrow(BorrowOptions &&given, Function function, Arguments... arguments) {
    using Release = std::function<void()>;
    auto options = sized<kvf_borrow_options>();
    options.tier = uint32_t(given.tier);
    options.flags = flag(given.read_only, KVF_BORROW_READ_ONLY) | flag(given.pin, KVF_BORROW_REGISTER);
    options.register_piece_bytes = given.pin_piece_bytes;
    std::unique_ptr<Release> release;
    if (given.release) {
        release = std::make_unique<Release>(std::move(given.release));
        options.release_user_data = release.get();
        options.release = [](void *held) noexcept { (*std::unique_ptr<Release>(static_cast<Release *>(held)))(); };
    }
    typename T::Raw raw = nullptr;
    return call_then<T>([&] { return (void)release.release(), T(raw); }, function, arguments..., &options, &raw);
}

}  // namespace detail

KVFERRY_NAMESPACE_END

#endif
