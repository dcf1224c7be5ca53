// Constants and the small types that every call uses.

#ifndef KVFERRY_TYPES_HPP
#define KVFERRY_TYPES_HPP

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <string>
#include <string_view>
#include <type_traits>

#include "error.hpp"

KVFERRY_NAMESPACE_BEGIN

enum class Dtype : uint32_t {
    f16 = KVF_DTYPE_F16,
    bf16 = KVF_DTYPE_BF16,
    f32 = KVF_DTYPE_F32,
    f64 = KVF_DTYPE_F64,
    f8_e4m3 = KVF_DTYPE_F8_E4M3,
    f8_e5m2 = KVF_DTYPE_F8_E5M2,
    u8 = KVF_DTYPE_U8,
    i8 = KVF_DTYPE_I8,
    u16 = KVF_DTYPE_U16,
    i16 = KVF_DTYPE_I16,
    u32 = KVF_DTYPE_U32,
    i32 = KVF_DTYPE_I32,
    u64 = KVF_DTYPE_U64,
    i64 = KVF_DTYPE_I64,

    // These occur only in checkpoints.
    boolean = KVF_DTYPE_BOOL,
    c64 = KVF_DTYPE_C64,
    f8_e8m0 = KVF_DTYPE_F8_E8M0,
    f8_e4m3fnuz = KVF_DTYPE_F8_E4M3FNUZ,
    f8_e5m2fnuz = KVF_DTYPE_F8_E5M2FNUZ,
    f6_e2m3 = KVF_DTYPE_F6_E2M3,
    f6_e3m2 = KVF_DTYPE_F6_E3M2,
    f4 = KVF_DTYPE_F4,
};

/// Bytes in one element.
inline uint64_t size_of(Dtype dtype) noexcept { return kvf_dtype_size(uint32_t(dtype)); }

enum class Tier : uint32_t {
    /// For borrowed memory: whatever it turns out to be.
    any = 0,
    system = KVF_TIER_SYSTEM,
    pinned = KVF_TIER_PINNED,
    device = KVF_TIER_DEVICE,
    file = KVF_TIER_FILE,
    remote = KVF_TIER_REMOTE,
};

/// How a pool keeps its values.
enum class Codec : uint32_t {
    none = KVF_CODEC_NONE,
    /// Packed into fewer bytes, from which every bit comes back.
    lossless = KVF_CODEC_LOSSLESS,
};

enum class Route : uint32_t {
    /// The planner's choice, or for a counter the sum over all routes.
    any = 0,
    cpu = KVF_ROUTE_CPU,
    plain = KVF_ROUTE_PLAIN,
    kernel = KVF_ROUTE_KERNEL,
    ring = KVF_ROUTE_RING,
    staged = KVF_ROUTE_STAGED,
    file = KVF_ROUTE_FILE,
    remote = KVF_ROUTE_REMOTE,
};

inline constexpr int32_t no_device = KVF_NO_DEVICE;

inline constexpr uint64_t max_extent = KVF_MAX_EXTENT;
inline constexpr uint64_t max_buffers = KVF_MAX_BUFFERS;
inline constexpr uint64_t max_bytes = KVF_MAX_BYTES;
inline constexpr uint64_t max_ids = KVF_MAX_IDS;
inline constexpr uint64_t max_copies = KVF_MAX_COPIES;
inline constexpr uint64_t max_scales = KVF_MAX_SCALES;
inline constexpr uint64_t max_nests = KVF_MAX_NESTS;
inline constexpr uint64_t max_threads = KVF_MAX_THREADS;

/// {start, count}.
using Range = kvf_range;

/// A cudaStream_t or CUstream. A null one is refused: name a default stream with these two.
using Stream = void *;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wold-style-cast"
inline const Stream legacy_stream = KVF_STREAM_LEGACY;
inline const Stream per_thread_stream = KVF_STREAM_PER_THREAD;
#pragma GCC diagnostic pop

/// Where work runs, and what it comes after.
struct Order {
    uint32_t kind = KVF_ORDER_NONE;
    Stream stream = nullptr;

    /// On the context's streams and threads, starting at once.
    static Order none() noexcept { return {}; }
    /// On the context's streams and threads, after the work now queued on `stream`.
    static Order after(Stream stream) noexcept { return {KVF_ORDER_AFTER_STREAM, stream}; }
    /// On `stream`, like any kernel.
    static Order on(Stream stream) noexcept { return {KVF_ORDER_ON_STREAM, stream}; }
};

/// Any std::chrono duration, or by default none. A negative one has passed already.
class Timeout {
public:
    constexpr Timeout() noexcept = default;

    template <class Count, class Period>
    constexpr Timeout(std::chrono::duration<Count, Period> duration) noexcept {
        // Converted as a float, because durations such as hours::max() overflow integers.
        const double wanted = std::chrono::duration<double, std::nano>(duration).count();
        if (wanted < double(KVF_FOREVER)) nanoseconds_ = wanted > 0 ? uint64_t(wanted) : 0;
    }

    constexpr uint64_t nanoseconds() const noexcept { return nanoseconds_; }

private:
    uint64_t nanoseconds_ = KVF_FOREVER;
};

/// An array argument: a braced list, a contiguous container, or a pointer and a count. It owns
/// nothing, so use it only as a parameter.
template <class T>
class Span {
public:
    constexpr Span() noexcept = default;
    // A template, so that the list {0, 1} is never read as a null pointer and a count.
    template <class Item, class = std::enable_if_t<std::is_same_v<Item, T>>>
    constexpr Span(const Item *data, size_t size) noexcept : data_(data), size_(size) {}
    constexpr Span(const std::initializer_list<T> &items) noexcept : Span(items.begin(), items.size()) {}
    template <class Items, class = std::enable_if_t<
                               std::is_convertible_v<decltype(std::data(std::declval<const Items &>())), const T *>>>
    constexpr Span(const Items &items) noexcept : Span(std::data(items), std::size(items)) {}

    constexpr const T *data() const noexcept { return data_; }
    constexpr size_t size() const noexcept { return size_; }
    constexpr const T *begin() const noexcept { return data_; }
    constexpr const T *end() const noexcept { return data_ + size_; }

private:
    const T *data_ = nullptr;
    size_t size_ = 0;
};

/// A string argument: a C string, std::string, std::string_view or std::filesystem::path.
class Text {
public:
    Text() = default;
    Text(const char *text) {
        if (text) text_ = text;
    }
    Text(std::string_view text) : text_(text) {
        // C would read such a string as a shorter one. No UTF-8 has this byte, so it is refused.
        for (char &byte : *text_)
            if (byte == '\0') byte = '\xff', had_nul_ = true;
    }
    Text(const std::string &text) : Text(std::string_view(text)) {}
    template <class Path, class = decltype(std::declval<const Path &>().native())>
    Text(const Path &path) : Text(path.native()) {}

    /// Null if there is none.
    const char *c_str() const noexcept { return text_ ? text_->c_str() : nullptr; }
    /// A path may hold any byte, so one that had a NUL is refused as null instead.
    const char *path() const noexcept { return had_nul_ ? nullptr : c_str(); }

private:
    std::optional<std::string> text_;
    bool had_nul_ = false;
};

namespace detail {

/// Owns one C handle. An empty one, made by default or by a move, fails every call.
template <class C, void (*Free)(C *)>
class Handle {
public:
    using Raw = C *;

    Handle() noexcept = default;
    /// Takes over a handle from the C ABI.
    explicit Handle(C *raw) noexcept : raw_(raw) {}

    /// The C handle, which stays this object's.
    C *get() const noexcept { return raw_.get(); }
    /// The C handle, which becomes the caller's.
    [[nodiscard]] C *release() noexcept { return raw_.release(); }
    void reset() noexcept { raw_.reset(); }
    explicit operator bool() const noexcept { return raw_ != nullptr; }

private:
    struct Deleter {
        void operator()(C *raw) const noexcept { Free(raw); }
    };
    std::unique_ptr<C, Deleter> raw_;
};

template <class T>
const T *pointer_to(const std::optional<T> &value) noexcept {
    return value ? &*value : nullptr;
}

constexpr uint32_t flag(bool set, uint32_t bit) noexcept { return set ? bit : 0; }

}  // namespace detail

KVFERRY_NAMESPACE_END

#endif
