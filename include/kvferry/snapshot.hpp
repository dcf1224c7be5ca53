// Snapshots of a context's counters.

#ifndef KVFERRY_SNAPSHOT_HPP
#define KVFERRY_SNAPSHOT_HPP

#include <vector>

#include "types.hpp"

KVFERRY_NAMESPACE_BEGIN

/// One figure of a snapshot.
struct Sample {
    /// What it counts, such as "arrived_bytes".
    std::string name;
    /// Route::any for a figure of the whole context.
    Route route;
    /// Such as "host_to_device" or "read", or empty for a figure of a whole route.
    std::string direction;
    /// In a histogram, the value counts the transfers that took this many nanoseconds at most, and the
    /// last bound is KVF_FOREVER. Elsewhere it is 0.
    uint64_t bound_ns;
    uint64_t value;
};

/// All of a context's figures at one time: see Context::snapshot.
class Snapshot : public detail::Handle<kvf_snapshot, kvf_snapshot_free> {
public:
    using Handle::Handle;

    Result<std::vector<Sample>> samples() const {
        size_t count = 0;
        // A failure shows again in the second call.
        kvf_snapshot_list(get(), nullptr, 0, &count, nullptr);
        std::vector<kvf_sample> raw(count);
        const auto convert = [&] {
            std::vector<Sample> all;
            for (const auto &each : raw)
                all.push_back({each.name, Route(each.route), each.direction, each.bound_ns, each.value});
            return all;
        };
        return detail::call_then<std::vector<Sample>>(convert, kvf_snapshot_list, get(), raw.data(), raw.size(),
                                                      &count);
    }
};

/// Renders snapshots as one page for Prometheus. The name of each is its label "context", so the names
/// must differ.
inline Result<std::string> prometheus_text(Span<const Snapshot *> snapshots) {
    std::vector<const kvf_snapshot *> raw;
    for (const Snapshot *each : snapshots) raw.push_back(each ? each->get() : nullptr);
    size_t length = 0;
    kvf_error *error = nullptr;
    if (kvf_snapshot_render(raw.data(), raw.size(), nullptr, 0, &length, &error) != KVF_OK)
        return detail::fail<std::string>(Error::adopt(error));
    std::string text(length, '\0');
    return detail::call_then<std::string>([&] { return std::move(text); }, kvf_snapshot_render, raw.data(), raw.size(),
                                          text.data(), text.size() + 1, &length);
}

KVFERRY_NAMESPACE_END

#endif
