// Values drawn from the fuzzer's bytes, and arguments that live only as long as their call.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <string>
#include <vector>

// Input that has run out gives the plainest choice.
class Input {
public:
    Input(const uint8_t *data, size_t count) : next_(data), end_(data + count) {}
    Input(const Input &) = delete;
    ~Input() { free_arguments(); }

    bool empty() const { return next_ == end_; }
    uint64_t below(uint64_t bound) { return (empty() ? 0 : *next_++) % bound; }
    bool rarely(uint64_t times) { return below(times) == times - 1; }

    template <class T> T one_of(std::initializer_list<T> choices) { return choices.begin()[below(choices.size())]; }

    // A number near a power of two, from 2^lowest up.
    uint64_t wild(unsigned lowest = 0) {
        const uint64_t shift = lowest + below(65 - lowest);
        return shift == 64 ? ~below(4) : (uint64_t{1} << shift) + one_of<int>({0, -1, 1});
    }

    uint64_t mostly(uint64_t usual, unsigned lowest = 0) { return rarely(64) ? wild(lowest) : usual; }
    uint32_t mostly32(uint64_t usual) { return static_cast<uint32_t>(mostly(usual)); }
    uint32_t flags(uint32_t known) { return mostly32(rarely(3) ? below(known + 1) & known : 0); }

    // `count`, or one past `limit` that no array backs, so that the call must refuse it unread.
    size_t count(size_t count, uint64_t limit) { return rarely(64) ? std::max(limit + 1, wild()) : count; }

    // Each argument is an allocation of its exact size, in which AddressSanitizer sees a read too far or too late.
    template <class T> T *room(size_t count) { return static_cast<T *>(allocate(count * sizeof(T))); }

    template <class T> T *array(const std::vector<T> &items) {
        T *copy = room<T>(items.size());
        std::copy(items.begin(), items.end(), copy);
        return rarely(128) ? nullptr : copy;
    }

    const char *text(const std::string &text) { return array(std::vector<char>(text.c_str(), &*text.end() + 1)); }

    // A struct that can grow, as this header, an older or a newer one, or a careless caller would pass it.
    template <class T> T *sized(T value) {
        value.size =
            rarely(32) ? one_of<uint64_t>({sizeof(T) + 8, sizeof(T) - 8, sizeof(T) + 1, 0, wild(13)}) : sizeof(T);
        const size_t bytes = std::clamp(value.size, sizeof(size_t), sizeof(T) + 8);
        void *copy = allocate(bytes);
        std::memcpy(copy, &value, std::min(bytes, sizeof(T)));
        if (bytes > sizeof(T)) static_cast<char *>(copy)[sizeof(T)] = rarely(2);
        return rarely(128) ? nullptr : static_cast<T *>(copy);
    }

    void free_arguments() {
        for (void *argument : arguments_) std::free(argument);
        arguments_.clear();
    }

private:
    void *allocate(size_t bytes) { return arguments_.emplace_back(std::calloc(bytes, 1)); }

    const uint8_t *next_, *end_;
    std::vector<void *> arguments_;
};
