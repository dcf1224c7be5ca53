// The names of constants, for logs and messages.

#ifndef KVFERRY_NAMES_HPP
#define KVFERRY_NAMES_HPP

#include <string>

#include "binding.hpp"
#include "context.hpp"
#include "file.hpp"
#include "raw.hpp"
#include "remote.hpp"

KVFERRY_NAMESPACE_BEGIN

namespace detail {

template <class Enum>
std::string unnamed(const char *type, Enum value) {
    return std::string(type) + "(" + std::to_string(std::underlying_type_t<Enum>(value)) + ")";
}

// No switch has a default, so that the compiler reports a value that is left out.

inline std::string name_of(Status value) {
    switch (value) {
        case Status::ok: return "Ok";
        case Status::invalid_argument: return "InvalidArgument";
        case Status::unsupported: return "Unsupported";
        case Status::no_gpu: return "NoGpu";
        case Status::out_of_memory: return "OutOfMemory";
        case Status::cuda: return "Cuda";
        case Status::timeout: return "Timeout";
        case Status::cancelled: return "Cancelled";
        case Status::busy: return "Busy";
        case Status::io: return "Io";
        case Status::corrupt: return "Corrupt";
        case Status::not_found: return "NotFound";
        case Status::remote: return "Remote";
        case Status::internal: return "Internal";
        case Status::no_room: return "NoRoom";
    }
    return unnamed("Status", value);
}

inline std::string name_of(Dtype value) {
    switch (value) {
        case Dtype::f16: return "F16";
        case Dtype::bf16: return "BF16";
        case Dtype::f32: return "F32";
        case Dtype::f64: return "F64";
        case Dtype::f8_e4m3: return "F8_E4M3";
        case Dtype::f8_e5m2: return "F8_E5M2";
        case Dtype::u8: return "U8";
        case Dtype::i8: return "I8";
        case Dtype::u16: return "U16";
        case Dtype::i16: return "I16";
        case Dtype::u32: return "U32";
        case Dtype::i32: return "I32";
        case Dtype::u64: return "U64";
        case Dtype::i64: return "I64";
        case Dtype::boolean: return "BOOL";
        case Dtype::c64: return "C64";
        case Dtype::f8_e8m0: return "F8_E8M0";
        case Dtype::f8_e4m3fnuz: return "F8_E4M3FNUZ";
        case Dtype::f8_e5m2fnuz: return "F8_E5M2FNUZ";
        case Dtype::f6_e2m3: return "F6_E2M3";
        case Dtype::f6_e3m2: return "F6_E3M2";
        case Dtype::f4: return "F4";
    }
    return unnamed("Dtype", value);
}

inline std::string name_of(Tier value) {
    switch (value) {
        case Tier::any: return "any";
        case Tier::system: return "system";
        case Tier::pinned: return "pinned";
        case Tier::device: return "device";
        case Tier::file: return "file";
        case Tier::remote: return "remote";
    }
    return unnamed("Tier", value);
}

inline std::string name_of(Codec value) {
    switch (value) {
        case Codec::none: return "none";
        case Codec::lossless: return "lossless";
    }
    return unnamed("Codec", value);
}

inline std::string name_of(Route value) {
    switch (value) {
        case Route::any: return "any";
        case Route::cpu: return "cpu";
        case Route::plain: return "plain";
        case Route::kernel: return "kernel";
        case Route::ring: return "ring";
        case Route::staged: return "staged";
        case Route::file: return "file";
        case Route::remote: return "remote";
    }
    return unnamed("Route", value);
}

inline std::string name_of(BlockState value) {
    switch (value) {
        case BlockState::empty: return "empty";
        case BlockState::complete: return "complete";
        case BlockState::incomplete: return "incomplete";
        case BlockState::damaged: return "damaged";
    }
    return unnamed("BlockState", value);
}

inline std::string name_of(Axis value) {
    switch (value) {
        case Axis::block: return "block";
        case Axis::layer: return "layer";
        case Axis::kv: return "kv";
        case Axis::token: return "token";
        case Axis::head: return "head";
        case Axis::dim: return "dim";
    }
    return unnamed("Axis", value);
}

inline std::string name_of(Counter value) {
    switch (value) {
        case Counter::bytes: return "bytes";
        case Counter::transfers: return "transfers";
        case Counter::failures: return "failures";
        case Counter::nanoseconds: return "nanoseconds";
        case Counter::staging_peak_bytes: return "staging_peak_bytes";
        case Counter::batch_fallbacks: return "batch_fallbacks";
        case Counter::buffered_io_fallbacks: return "buffered_io_fallbacks";
        case Counter::thread_io_fallbacks: return "thread_io_fallbacks";
        case Counter::direct_io_bytes: return "direct_io_bytes";
        case Counter::buffered_io_bytes: return "buffered_io_bytes";
        case Counter::replay_id_errors: return "replay_id_errors";
        case Counter::misses: return "misses";
        case Counter::arrived_bytes: return "arrived_bytes";
        case Counter::packed_raw_bytes: return "packed_raw_bytes";
        case Counter::packed_bytes: return "packed_bytes";
    }
    return unnamed("Counter", value);
}

inline std::string name_of(LogLevel value) {
    switch (value) {
        case LogLevel::error: return "error";
        case LogLevel::warning: return "warning";
        case LogLevel::debug: return "debug";
    }
    return unnamed("LogLevel", value);
}

inline std::string name_of(Kind value) {
    switch (value) {
        case Kind::inferred: return "inferred";
        case Kind::host_to_device: return "host_to_device";
        case Kind::device_to_host: return "device_to_host";
        case Kind::device_to_device: return "device_to_device";
    }
    return unnamed("Kind", value);
}

inline std::string name_of(BatchMode value) {
    switch (value) {
        case BatchMode::automatic: return "auto";
        case BatchMode::batch_or_single: return "batch_or_single";
        case BatchMode::single: return "single";
        case BatchMode::batch_only: return "batch_only";
        case BatchMode::kernel: return "kernel";
    }
    return unnamed("BatchMode", value);
}

inline std::string name_of(Form value) {
    switch (value) {
        case Form::nhd_stack: return "nhd_stack";
        case Form::hnd_stack: return "hnd_stack";
        case Form::universal: return "universal";
        case Form::nhd_operational: return "nhd_operational";
        case Form::hnd_operational: return "hnd_operational";
    }
    return unnamed("Form", value);
}

inline std::string name_of(Access value) {
    switch (value) {
        case Access::read_only: return "read_only";
        case Access::writable: return "writable";
    }
    return unnamed("Access", value);
}

inline std::string name_of(KeyEventKind value) {
    switch (value) {
        case KeyEventKind::stored: return "stored";
        case KeyEventKind::evicted: return "evicted";
        case KeyEventKind::cleared: return "cleared";
    }
    return unnamed("KeyEventKind", value);
}

}  // namespace detail

/// The name of a value of any enum here, as Python and Rust spell it: "NotFound", "BF16", "pinned" or
/// "ring". One that a later library added gives its number, as in "Route(9)".
///
/// It is a template so that a program's own to_string for one of these types wins over it.
template <class Enum, class = decltype(detail::name_of(std::declval<Enum>()))>
std::string to_string(Enum value) {
    return detail::name_of(value);
}

KVFERRY_NAMESPACE_END

#endif
