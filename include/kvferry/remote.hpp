// Caches and events of other processes.

#ifndef KVFERRY_REMOTE_HPP
#define KVFERRY_REMOTE_HPP

#include "context.hpp"

KVFERRY_NAMESPACE_BEGIN

inline constexpr uint64_t max_message_bytes = KVF_MAX_MESSAGE_BYTES;

enum class Access : uint32_t {
    read_only = KVF_ACCESS_READ_ONLY,
    writable = KVF_ACCESS_WRITABLE,
};

struct Notification {
    std::string message;
    /// Whether every position of the sender's transfer arrived.
    bool arrived;

    using Raw = kvf_notification;
    static Notification from(const Raw &raw) { return {{raw.message, raw.message + raw.count}, raw.arrived != 0}; }
};

struct AgentOptions {
    /// How long a peer may leave an import, or one piece of a transfer, unanswered. The default is 30 s.
    std::optional<Timeout> timeout = {};
    /// The path of NIXL's libnixl_capi.so or of its folder. It is tried after KVFERRY_NIXL_LIB, and before the usual
    /// places. A process loads NIXL once, so its first agent decides.
    const char *nixl_library = nullptr;
};

/// A NIXL endpoint that serves this process's exports and reaches other agents'.
class Agent : public detail::Handle<kvf_agent, kvf_agent_free> {
public:
    using Handle::Handle;

    /// Loads NIXL and starts listening on one network device, such as "eth0" or "mlx5_0:1".
    static Result<Agent> create(const Text &device, AgentOptions options = {}) {
        auto raw = detail::sized<kvf_agent_options>();
        raw.timeout_ns = options.timeout ? options.timeout->nanoseconds() : 0;
        raw.nixl_library = options.nixl_library;
        return detail::get<Agent>(kvf_agent_create, device.c_str(), &raw);
    }

    /// Takes the oldest notification, waiting for one.
    Result<Notification> receive(Timeout timeout = {}) const {
        return detail::describe<Notification>(kvf_agent_receive, get(), timeout.nanoseconds());
    }
};

namespace detail {

template <class Function, class C>
std::string lent_bytes(Function function, const C *handle) {
    size_t count = 0;
    const auto *bytes = static_cast<const char *>(function(handle, &count));
    return {bytes, bytes + count};
}

}  // namespace detail

/// A cache's descriptor. It may be destroyed once it is sent.
class Export : public detail::Handle<kvf_export, kvf_export_free> {
public:
    using Handle::Handle;

    /// With no agent, for a process on this machine: the cache lies in device memory or a shared pool.
    static Result<Export> create(const Cache &cache, Access access, const Agent &agent = {}) {
        return detail::get<Export>(kvf_cache_export, cache.get(), agent.get(), uint32_t(access));
    }

    std::string bytes() const { return detail::lent_bytes(kvf_export_bytes, get()); }

    /// The file descriptors to send with the bytes, in order. The export closes them.
    std::vector<int> fds() const {
        size_t count = 0;
        const int *first = kvf_export_fds(get(), &count);
        return {first, first + count};
    }
};

/// Allocates a zeroed cache in system or pinned memory that can be exported with no agent. Of the options, it takes
/// only a codec and a budget.
inline Result<Cache> allocate_shared(const Context &context, const Layout &layout, Tier tier,
                                     const AllocateOptions &options = {}) {
    kvf_allocate_options raw = options.raw();
    raw.flags = KVF_ALLOCATE_SHARED;
    return detail::get<Cache>(kvf_cache_allocate, context.get(), layout.get(), uint32_t(tier), &raw);
}

/// The cache that a descriptor describes. `fds` stay the caller's. A descriptor made through an agent
/// needs one here too.
inline Result<Cache> import_cache(const Context &context, std::string_view bytes, Span<int> fds = {},
                                  const Agent &agent = {}) {
    return detail::get<Cache>(kvf_cache_import, context.get(), agent.get(), bytes.data(), bytes.size(), fds.data(),
                              fds.size());
}

/// Sends a message to the agent that exported a remote cache: when `after` ends, or with none at once.
inline Result<void> notify(const Cache &remote, std::string_view message, const Transfer &after = {}) {
    return detail::call(kvf_cache_notify, remote.get(), after.get(), message.data(), message.size());
}

/// A point in one process's stream that another process's stream can wait for. The process that made
/// it must keep it for as long as others use it.
class Event : public detail::Handle<kvf_event, kvf_event_free> {
public:
    using Handle::Handle;

    static Result<Event> create(const Context &context) { return detail::get<Event>(kvf_event_create, context.get()); }

    /// Opens the event whose `bytes` another process on this machine sent.
    static Result<Event> open(const Context &context, std::string_view bytes) {
        return detail::get<Event>(kvf_event_import, context.get(), bytes.data(), bytes.size());
    }

    std::string bytes() const { return detail::lent_bytes(kvf_event_bytes, get()); }

    /// Marks the work now queued on `stream`, replacing any earlier mark.
    Result<void> record(Stream stream) const { return detail::call(kvf_event_record, get(), stream); }

    /// Holds later work on `stream` until the marked work is done.
    Result<void> wait_stream(Stream stream) const { return detail::call(kvf_event_wait_stream, get(), stream); }
};

KVFERRY_NAMESPACE_END

#endif
