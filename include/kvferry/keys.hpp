// The keys of a store.

#ifndef KVFERRY_KEYS_HPP
#define KVFERRY_KEYS_HPP

#include <algorithm>
#include <vector>

#include "types.hpp"

KVFERRY_NAMESPACE_BEGIN

inline constexpr uint64_t max_key_bytes = KVF_MAX_KEY_BYTES;
inline constexpr uint64_t max_keys = KVF_MAX_KEYS;

namespace detail {

inline std::string_view key_bytes(std::string_view key) noexcept { return key; }

/// A string literal is left to the other form, which does not count its NUL.
template <class Bytes, class = std::enable_if_t<!std::is_convertible_v<const Bytes &, std::string_view> &&
                                                sizeof(*std::data(std::declval<const Bytes &>())) == 1>>
std::string_view key_bytes(const Bytes &key) noexcept {
    return {reinterpret_cast<const char *>(std::data(key)), std::size(key)};
}

}  // namespace detail

/// Keys of 1 to 64 bytes each, in the order of their prefix. It copies them, so it cannot dangle. A key is a string,
/// or any contiguous container of bytes, such as a std::array<uint8_t, 32>.
class Keys {
public:
    Keys() = default;
    Keys(std::initializer_list<std::string_view> keys) {
        for (const std::string_view key : keys) push_back(key);
    }

    /// From any range of keys.
    template <class Items, class = decltype(detail::key_bytes(*std::begin(std::declval<const Items &>())))>
    Keys(const Items &keys) {
        for (const auto &key : keys) push_back(key);
    }

    /// `count` keys of `key_bytes` each that lie end to end, such as an array of integer hashes.
    static Keys packed(const void *keys, size_t key_bytes, size_t count) {
        Keys made;
        for (size_t index = 0; index < count; index++)
            made.push_back(std::string_view(static_cast<const char *>(keys) + index * key_bytes, key_bytes));
        return made;
    }

    template <class Key, class = decltype(detail::key_bytes(std::declval<const Key &>()))>
    void push_back(const Key &key) {
        const std::string_view bytes = detail::key_bytes(key);
        // Cut to 32 bits, the length of a huge key could pass for a legal one.
        const auto length = uint32_t(std::min<size_t>(bytes.size(), UINT32_MAX));
        bytes_ += bytes;
        lengths_.push_back(length);
    }

    size_t size() const noexcept { return lengths_.size(); }
    bool empty() const noexcept { return lengths_.empty(); }

    /// The first `count` keys, or all if there are fewer.
    Keys first(size_t count) const { return slice(0, std::min(count, size())); }
    /// The keys that follow those.
    Keys after(size_t count) const { return slice(std::min(count, size()), size()); }

    /// The C form, which points into this object.
    const uint8_t *bytes() const noexcept { return reinterpret_cast<const uint8_t *>(bytes_.data()); }
    const uint32_t *lengths() const noexcept { return lengths_.data(); }

private:
    Keys slice(size_t start, size_t end) const {
        Keys part;
        size_t offset = 0;
        for (size_t index = 0; index < end; offset += lengths_[index++])
            if (index >= start) part.push_back(std::string_view(bytes_).substr(offset, lengths_[index]));
        return part;
    }

    std::string bytes_;
    std::vector<uint32_t> lengths_;
};

KVFERRY_NAMESPACE_END

#endif
