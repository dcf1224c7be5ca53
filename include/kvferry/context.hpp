// Contexts, which allocate memory and run transfers.

#ifndef KVFERRY_CONTEXT_HPP
#define KVFERRY_CONTEXT_HPP

#include "memory.hpp"
#include "snapshot.hpp"
#include "transfer.hpp"

KVFERRY_NAMESPACE_BEGIN

enum class LogLevel : uint32_t {
    error = KVF_LOG_ERROR,
    warning = KVF_LOG_WARNING,
    debug = KVF_LOG_DEBUG,
};

enum class Counter : uint32_t {
    bytes = KVF_COUNTER_BYTES,
    transfers = KVF_COUNTER_TRANSFERS,
    failures = KVF_COUNTER_FAILURES,
    nanoseconds = KVF_COUNTER_NANOSECONDS,
    staging_peak_bytes = KVF_COUNTER_STAGING_PEAK_BYTES,
    batch_fallbacks = KVF_COUNTER_BATCH_FALLBACKS,
    buffered_io_fallbacks = KVF_COUNTER_BUFFERED_IO_FALLBACKS,
    thread_io_fallbacks = KVF_COUNTER_THREAD_IO_FALLBACKS,
    direct_io_bytes = KVF_COUNTER_DIRECT_IO_BYTES,
    buffered_io_bytes = KVF_COUNTER_BUFFERED_IO_BYTES,
    replay_id_errors = KVF_COUNTER_REPLAY_ID_ERRORS,
    misses = KVF_COUNTER_MISSES,
    arrived_bytes = KVF_COUNTER_ARRIVED_BYTES,
    packed_raw_bytes = KVF_COUNTER_PACKED_RAW_BYTES,
    packed_bytes = KVF_COUNTER_PACKED_BYTES,
};

using Logger = std::function<void(LogLevel, std::string_view line)>;

/// Zero means the default.
struct ContextOptions {
    /// The most host staging.
    uint64_t staging_bytes = 0;
    /// Host threads for each route.
    uint32_t threads = 0;
    /// Caps how much of the GPU a transfer takes.
    uint32_t max_thread_blocks = 0;
    /// Runs on any thread, until the context is gone and its last transfer has ended. It must not throw.
    Logger log = {};
    /// The least important level to log.
    LogLevel log_level = LogLevel::warning;
};

/// Options of a verify or a checksum.
struct ScanOptions {
    /// Runs on the calling thread about every 50 ms. Returning true stops the call with Status::cancelled.
    /// It must not throw.
    std::function<bool()> interrupt = {};
};

namespace detail {

/// The C form, which points to `options`.
inline kvf_scan_options raw(ScanOptions &options) noexcept {
    auto scan = sized<kvf_scan_options>();
    if (options.interrupt) {
        scan.interrupt_user_data = &options;
        scan.interrupt = [](void *held) noexcept { return int(static_cast<ScanOptions *>(held)->interrupt()); };
    }
    return scan;
}

}  // namespace detail

/// One GPU or none, with its streams, threads, staging and counters. Destroying it never waits: call
/// `drain` before freeing memory that it borrowed.
class Context : public detail::Handle<kvf_context, kvf_context_free> {
public:
    using Handle::Handle;

    /// On GPU `device`, or with `no_device` for host memory and files alone.
    static Result<Context> create(int32_t device, ContextOptions options = {}) {
        auto raw = detail::sized<kvf_context_options>();
        raw.staging_bytes = options.staging_bytes;
        raw.threads = options.threads;
        raw.max_thread_blocks = options.max_thread_blocks;
        raw.log_level = uint32_t(options.log_level);
        std::unique_ptr<Logger> log;
        if (options.log) {
            log = std::make_unique<Logger>(std::move(options.log));
            raw.log_user_data = log.get();
            raw.log = [](void *held, uint32_t level, const char *line) noexcept {
                (*static_cast<Logger *>(held))(LogLevel(level), line);
            };
            raw.log_release = [](void *held) noexcept { delete static_cast<Logger *>(held); };
        }
        kvf_context *made = nullptr;
        return detail::call_then<Context>([&] { return (void)log.release(), Context(made); }, kvf_context_create,
                                          device, &raw, &made);
    }

    /// Host memory comes zeroed.
    Result<Buffer> allocate(uint64_t bytes, Tier tier, const AllocateOptions &options = {}) const {
        const auto raw = options.raw();
        return detail::get<Buffer>(kvf_buffer_allocate, get(), bytes, uint32_t(tier), &raw);
    }

    /// Allocates every buffer of a layout.
    Result<Cache> allocate(const Layout &layout, Tier tier, const AllocateOptions &options = {}) const {
        const auto raw = options.raw();
        return detail::get<Cache>(kvf_cache_allocate, get(), layout.get(), uint32_t(tier), &raw);
    }

    /// The memory must stay valid until the buffer, its caches and their transfers are all gone.
    Result<Buffer> borrow(void *pointer, uint64_t bytes, BorrowOptions options = {}) const {
        return detail::borrow<Buffer>(std::move(options), kvf_buffer_borrow, get(), pointer, bytes);
    }

    /// Binds a layout to the caller's own pointers, each to `bytes_each` bytes.
    Result<Cache> borrow(const Layout &layout, Span<void *> pointers, uint64_t bytes_each,
                         BorrowOptions options = {}) const {
        return detail::borrow<Cache>(std::move(options), kvf_cache_borrow, get(), layout.get(), pointers.data(),
                                     pointers.size(), bytes_each);
    }

    /// Checks the copies and starts them as one transfer.
    Result<Transfer> submit(Span<Copy> copies, Order order = {}, const TransferOptions &options = {}) const {
        std::vector<std::pair<kvf_side, kvf_side>> sides(copies.size());
        std::vector<kvf_copy> raw;
        raw.reserve(copies.size());
        for (const Copy &each : copies) {
            if (const auto error = each.refusal()) return detail::fail<Transfer>(*error);
            raw.push_back(each.raw(sides[raw.size()]));
        }
        return detail::start(options, kvf_transfer_submit, get(), raw.data(), raw.size(), order.kind, order.stream);
    }

    /// Submits one copy.
    Result<Transfer> copy(Side src, Side dst, Order order = {}, const TransferOptions &options = {}) const {
        return submit({Copy(std::move(src), std::move(dst))}, order, options);
    }

    /// Which route a copy would take, and why.
    Result<RouteInfo> explain(const Copy &planned, Order order = {}) const {
        if (const auto error = planned.refusal()) return detail::fail<RouteInfo>(*error);
        std::pair<kvf_side, kvf_side> sides;
        const kvf_copy raw = planned.raw(sides);
        return detail::describe<RouteInfo>(kvf_copy_explain, get(), &raw, order.kind, order.stream);
    }

    Result<Transfer> fill(const Side &blocks, Pattern pattern, Order order = {},
                          const TransferOptions &options = {}) const {
        if (const auto error = blocks.refusal()) return detail::fail<Transfer>(*error);
        const auto side = blocks.raw();
        return detail::start(options, kvf_blocks_fill, get(), &side, pattern.kind, pattern.value, order.kind,
                             order.stream);
    }

    /// Waits for the result. Status::corrupt names the first wrong coordinate.
    Result<void> verify(const Side &blocks, Pattern pattern, Order order = {}, ScanOptions options = {}) const {
        if (const auto error = blocks.refusal()) return detail::fail<void>(*error);
        const auto side = blocks.raw();
        const auto raw = detail::raw(options);
        return detail::call(kvf_blocks_verify, get(), &side, pattern.kind, pattern.value, order.kind, order.stream,
                            &raw);
    }

    /// Waits for one checksum for each id, which is the same in every layout, tier and block id.
    Result<std::vector<uint64_t>> checksum(const Side &blocks, Order order = {}, ScanOptions options = {}) const {
        if (const auto error = blocks.refusal()) return detail::fail<std::vector<uint64_t>>(*error);
        const auto side = blocks.raw();
        const auto raw = detail::raw(options);
        std::vector<uint64_t> sums(blocks.size());
        return detail::call_then<std::vector<uint64_t>>([&] { return std::move(sums); }, kvf_blocks_checksum, get(),
                                                        &side, order.kind, order.stream, &raw, sums.data());
    }

    Result<uint64_t> counter(Counter which, Route route = Route::any) const {
        return detail::get<uint64_t, uint64_t>(kvf_context_counter, get(), uint32_t(which), uint32_t(route));
    }

    /// Reads every figure, by route and direction. `name` tells this context from others in
    /// prometheus_text.
    Result<Snapshot> snapshot(const Text &name = {}) const {
        return detail::get<Snapshot>(kvf_context_snapshot, get(), name.c_str());
    }

    /// Waits until no transfer is in flight. This is the way to shut down.
    Result<void> drain(Timeout timeout = {}) const {
        return detail::call(kvf_context_drain, get(), timeout.nanoseconds());
    }
};

KVFERRY_NAMESPACE_END

#endif
