// Transfers.

#ifndef KVFERRY_TRANSFER_HPP
#define KVFERRY_TRANSFER_HPP

#include <vector>

#include "types.hpp"

KVFERRY_NAMESPACE_BEGIN

class Transfer;

struct TransferOptions {
    /// On the context's streams, a higher priority overtakes a lower. Above 0 is urgent.
    int32_t priority = 0;
    /// Holds each stage until Transfer::ready lets it go.
    bool held = false;
    /// Fails with Status::busy where the submit would have to wait.
    bool nonblocking = false;
    /// Names the transfer in errors, logs and NVTX ranges.
    Text label = {};
    /// A transfer of any context to start after. If that does not arrive whole, this one is cancelled.
    const Transfer *after = nullptr;

    /// The C form, which points into this object.
    kvf_transfer_options raw() const noexcept;
};

/// What a transfer came to.
struct TransferInfo {
    uint64_t arrived_bytes;
    /// From the submit until its first piece started, and from then until its end was seen.
    std::chrono::nanoseconds queued, running;

    using Raw = kvf_transfer_info;
    static TransferInfo from(const Raw &raw) {
        return {raw.arrived_bytes, std::chrono::nanoseconds(raw.queued_ns), std::chrono::nanoseconds(raw.running_ns)};
    }
};

/// Work that was submitted together. Destroying it neither waits nor cancels, except that stages which
/// are still held are cancelled.
class [[nodiscard]] Transfer : public detail::Handle<kvf_transfer, kvf_transfer_free> {
public:
    using Handle::Handle;

    /// False while it is in flight, and true once everything has arrived. Any other end is a failure.
    Result<bool> poll() const { return detail::get<bool, int>(kvf_transfer_poll, get()); }

    /// Fails if any position did not arrive. Status::timeout is not an end: the memory is still in use.
    Result<void> wait(Timeout timeout = {}) const {
        return detail::call(kvf_transfer_wait, get(), timeout.nanoseconds());
    }

    /// Holds later work on `stream` until everything has arrived. The host waits only until the last
    /// GPU step is queued.
    Result<void> wait_stream(Stream stream, Timeout timeout = {}) const {
        return detail::call(kvf_transfer_wait_stream, get(), stream, timeout.nanoseconds());
    }

    Result<void> wait_stage(uint32_t stage, Timeout timeout = {}) const {
        return detail::call(kvf_stage_wait, get(), stage, timeout.nanoseconds());
    }

    Result<void> wait_stage_stream(uint32_t stage, Stream stream, Timeout timeout = {}) const {
        return detail::call(kvf_stage_wait_stream, get(), stage, stream, timeout.nanoseconds());
    }

    /// Lets a held stage go: at once, or Order::after a stream.
    Result<void> ready(uint32_t stage, Order order = {}) const {
        return detail::call(kvf_stage_ready, get(), stage, order.kind, order.stream);
    }

    /// A new non-blocking eventfd that becomes readable at the end. The caller closes it. The library
    /// holds a second descriptor until then. A CompletionQueue takes one for any number of transfers.
    Result<int> event_fd() const { return detail::get<int, int>(kvf_transfer_event_fd, get()); }

    /// Drops the pieces that have not started. The rest run on, so wait before reusing the memory.
    Result<void> cancel() const { return detail::call(kvf_transfer_cancel, get()); }

    /// After the end: a status for each of the `count` destination ids of copy number `copy`.
    Result<std::vector<Status>> statuses(size_t copy, size_t count) const {
        std::vector<kvf_status> raw(count);
        const auto convert = [&] {
            std::vector<Status> found;
            for (const kvf_status status : raw) found.push_back(Status(status));
            return found;
        };
        return detail::call_then<std::vector<Status>>(convert, kvf_transfer_statuses, get(), copy, raw.data(), count);
    }

    /// After the end: why one position did not arrive, or nothing if it did.
    Result<std::optional<Error>> reason(size_t copy, size_t position) const {
        kvf_error *raw = nullptr;
        const auto convert = [&] { return raw ? std::optional<Error>(Error::adopt(raw)) : std::nullopt; };
        return detail::call_then<std::optional<Error>>(convert, kvf_transfer_reason, get(), copy, position, &raw);
    }

    /// After the end, however that came: its bytes and its times.
    Result<TransferInfo> info() const { return detail::describe<TransferInfo>(kvf_transfer_describe, get()); }
};

inline kvf_transfer_options TransferOptions::raw() const noexcept {
    auto options = detail::sized<kvf_transfer_options>();
    options.priority = priority;
    options.flags = detail::flag(held, KVF_TRANSFER_HELD) | detail::flag(nonblocking, KVF_TRANSFER_NONBLOCKING);
    options.label = label.c_str();
    options.after = after ? after->get() : nullptr;
    return options;
}

namespace detail {

/// Calls a C function that starts a transfer, supplying its options, output and error.
template <class Function, class... Arguments>
Result<Transfer> start(const TransferOptions &options, Function function, Arguments... arguments) {
    // C would read an empty handle as no order at all.
    if (options.after && !*options.after)
        return fail<Transfer>(Error(Status::invalid_argument, "options.after is an empty Transfer"));
    const auto raw = options.raw();
    return get<Transfer>(function, arguments..., &raw);
}

}  // namespace detail

KVFERRY_NAMESPACE_END

#endif
