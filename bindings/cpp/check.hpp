// What the C++ tests share. They are built twice: with exceptions, and without.

#pragma once

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <numeric>

#include <kvferry.hpp>

namespace kf = kvferry;
using namespace std::chrono_literals;

#define CHECK(...) ((__VA_ARGS__) ? void() : give_up(__FILE__, __LINE__, #__VA_ARGS__))
/// The value of a call that must succeed.
#define OK(...) succeed([&] { return __VA_ARGS__; }, __FILE__, __LINE__)
/// The call must fail with that status, and have those words in its message.
#define FAILS(status, words, ...) \
    expect_failure([&] { return __VA_ARGS__; }, kf::Status::status, words, __FILE__, __LINE__)
#define TEST(name)                                    \
    static void name();                               \
    static const Test name##_registered(#name, name); \
    static void name()

[[noreturn]] inline void give_up(const char *file, int line, const char *what) {
    std::fprintf(stderr, "%s:%d: %s\n", file, line, what);
    std::_Exit(1);
}

template <class Call>
auto succeed(Call call, const char *file, int line) {
#ifdef KVFERRY_NO_EXCEPTIONS
    auto result = call();
    if (!result) give_up(file, line, result.error().what());
    if constexpr (!std::is_same_v<decltype(result), kf::Result<void>>) return *std::move(result);
#else
    try {
        return call();
    } catch (const kf::Error &error) {
        give_up(file, line, error.what());
    }
#endif
}

template <class Call>
std::optional<kf::Error> error_of(Call call) {
#ifdef KVFERRY_NO_EXCEPTIONS
    if (const auto result = call(); !result) return result.error();
#else
    try {
        (void)call();
    } catch (const kf::Error &error) {
        return error;
    }
#endif
    return std::nullopt;
}

template <class Call>
void expect_failure(Call call, kf::Status status, std::string_view words, const char *file, int line) {
    const auto error = error_of(call);
    if (!error) give_up(file, line, "the call succeeded");
    if (error->status() != status || std::string_view(error->what()).find(words) == std::string_view::npos)
        give_up(file, line, ("status " + std::to_string(int(error->status())) + ": " + error->what()).c_str());
}

struct Test {
    Test(const char *name, void (*run)()) { all.emplace_back(name, run); }
    static inline std::vector<std::pair<const char *, void (*)()>> all;
};

/// Says why the test is skipped if there is no GPU, or fails if one is required.
bool have_gpu();

/// A folder that is removed when the tests end.
const std::filesystem::path &scratch();

inline constexpr kf::Geometry geometry{4, 2, 2, 4, 2, 8};
inline constexpr size_t block_elements = 2 * 2 * 4 * 2 * 8, cache_elements = 4 * block_elements;
inline constexpr const char *nhd = "block layer kv token head dim", *hnd = "block layer kv head token dim";

/// A cache of distinct 16-bit values, or of zeros, in memory that the test can read.
struct HostCache {
    HostCache(const kf::Context &context, const char *axes, bool numbered) {
        if (numbered) std::iota(values.begin(), values.end(), uint16_t(1));
        const auto layout = OK(kf::Layout::parse(axes, kf::Dtype::u16, geometry));
        cache = OK(context.borrow(layout, {values.data()}, 2 * values.size()));
    }

    std::vector<uint16_t> block(size_t id) const {
        return {values.data() + id * block_elements, values.data() + (id + 1) * block_elements};
    }

    std::vector<uint16_t> values = std::vector<uint16_t>(cache_elements);
    kf::Cache cache;
};

inline kf::Context host_context() { return OK(kf::Context::create(kf::no_device)); }

/// Starts a transfer, and waits for it.
#define RUN(...) OK(OK(__VA_ARGS__).wait())
