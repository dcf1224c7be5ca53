// Completion queues, for event loops.

#ifndef KVFERRY_QUEUE_HPP
#define KVFERRY_QUEUE_HPP

#include "transfer.hpp"

KVFERRY_NAMESPACE_BEGIN

/// The end of a transfer or stage that a queue was watching.
struct Completion {
    uint64_t token;
    /// What a wait now gives. Make that wait for the message.
    Status status;
};

/// Collects the ends of any number of transfers and stages, of any contexts, behind one descriptor.
/// Destroying it forgets its watches, and leaves the transfers alone.
class CompletionQueue : public detail::Handle<kvf_queue, kvf_queue_free> {
public:
    using Handle::Handle;

    static Result<CompletionQueue> create() { return detail::get<CompletionQueue>(kvf_queue_create); }

    /// Readable for as long as there is a completion to reap. Poll it, but never read or close it.
    Result<int> fd() const { return detail::get<int, int>(kvf_queue_fd, get()); }

    /// Adds one completion with `token` when the transfer ends, or now if it has. The watch outlives
    /// the transfer's handle.
    Result<void> watch(const Transfer &transfer, uint64_t token) const {
        return detail::call(kvf_queue_watch, get(), transfer.get(), nullptr, token);
    }

    Result<void> watch_stage(const Transfer &transfer, uint32_t stage, uint64_t token) const {
        return detail::call(kvf_queue_watch, get(), transfer.get(), &stage, token);
    }

    /// Takes the oldest completions, `capacity` at most. It waits for the first, and gives none when
    /// the time is up.
    Result<std::vector<Completion>> reap(size_t capacity, Timeout timeout = {}) const {
        std::vector<kvf_completion> raw(capacity);
        std::vector<Completion> reaped;
        reaped.reserve(capacity);
        size_t count = 0;
        const auto convert = [&] {
            for (size_t at = 0; at < count; at++) reaped.push_back({raw[at].token, Status(raw[at].status)});
            return std::move(reaped);
        };
        return detail::call_then<std::vector<Completion>>(convert, kvf_queue_reap, get(), raw.data(), capacity,
                                                          timeout.nanoseconds(), &count);
    }
};

KVFERRY_NAMESPACE_END

#endif
