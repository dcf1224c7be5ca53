// The arguments that every call which starts a transfer ends with.
#pragma once

#include "program.hpp"

inline uint32_t draw_order(Input &input) {
    return input.mostly32(input.rarely(32) ? 2 + input.below(2) : KVF_ORDER_NONE);
}

inline void *draw_stream(Input &input) { return input.rarely(32) ? KVF_STREAM_LEGACY : nullptr; }
inline uint64_t draw_timeout(Input &input) { return input.one_of({0, 1, 200'000}); }

inline const kvf_transfer_options *transfer_options(Program &p, bool waits) {
    Input &input = p.input;
    const char *label = input.rarely(4) ? input.text(input.one_of({"load", "\x1b[2J\n", "\xff"})) : nullptr;
    const auto priority = static_cast<int32_t>(input.mostly32(input.below(3) - 1));
    const uint32_t flags = waits ? input.mostly32(0) : input.mostly32(input.below(4));
    // A call that waits would wait for ever after a transfer that is held.
    const kvf_transfer *after = !waits && input.rarely(4) ? p.transfers.pick(input) : nullptr;
    return input.sized(kvf_transfer_options{0, priority, flags, label, after});
}

// Starts a transfer with any of the arguments that all such calls end with. It waits, or leaves it in flight.
#define START(function, ...) START_ON(p.contexts.pick(p.input), function, __VA_ARGS__)
#define START_ON(handle, function, ...)                                                                                \
    if (p.input.rarely(3)) CALL(function, handle, __VA_ARGS__, WAITING);                                               \
    else p.quiet &= !CREATE(p.transfers, function, handle, __VA_ARGS__, ENDING(false))
#define ENDING(waits) draw_order(p.input), draw_stream(p.input), transfer_options(p, waits)
#define WAITING ENDING(true), nullptr
