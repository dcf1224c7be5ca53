// Errors, thrown or returned.

#ifndef KVFERRY_ERROR_HPP
#define KVFERRY_ERROR_HPP

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>
#include <variant>

#include "../kvferry.h"

#if !defined(KVFERRY_NO_EXCEPTIONS) && !defined(__cpp_exceptions)
#define KVFERRY_NO_EXCEPTIONS
#endif

// The two forms have different symbols, so that one program can hold both.
#ifdef KVFERRY_NO_EXCEPTIONS
#define KVFERRY_NAMESPACE_BEGIN namespace kvferry { inline namespace returning {
#else
#define KVFERRY_NAMESPACE_BEGIN namespace kvferry { inline namespace throwing {
#endif
#define KVFERRY_NAMESPACE_END } }

KVFERRY_NAMESPACE_BEGIN

/// Later releases may add values.
enum class Status : kvf_status {
    ok = KVF_OK,
    invalid_argument = KVF_ERROR_INVALID_ARGUMENT,
    unsupported = KVF_ERROR_UNSUPPORTED,
    no_gpu = KVF_ERROR_NO_GPU,
    out_of_memory = KVF_ERROR_OUT_OF_MEMORY,
    cuda = KVF_ERROR_CUDA,
    timeout = KVF_ERROR_TIMEOUT,
    cancelled = KVF_ERROR_CANCELLED,
    busy = KVF_ERROR_BUSY,
    io = KVF_ERROR_IO,
    corrupt = KVF_ERROR_CORRUPT,
    not_found = KVF_ERROR_NOT_FOUND,
    remote = KVF_ERROR_REMOTE,
    internal = KVF_ERROR_INTERNAL,
    no_room = KVF_ERROR_NO_ROOM,
};

/// A failure. `what()` names the argument, its value and the remedy.
class Error : public std::runtime_error {
public:
    Error(Status status, const std::string &message) : Error(status, message, 0) {}
    Error(Status status, const std::string &message, int system_errno)
        : std::runtime_error(message), status_(status), errno_(system_errno) {}

    /// Copies a C error, and frees it.
    static Error adopt(kvf_error *raw) {
        const std::unique_ptr<kvf_error, void (*)(kvf_error *)> owner(raw, kvf_error_free);
        return Error(Status(kvf_error_status(raw)), kvf_error_message(raw), kvf_error_errno(raw));
    }

    Status status() const noexcept { return status_; }

    /// The errno behind it, to compare with a std::errc. It is false where the system was not the cause.
    std::error_code code() const noexcept { return {errno_, std::generic_category()}; }

private:
    Status status_;
    int errno_;
};

#ifdef KVFERRY_NO_EXCEPTIONS

/// A value or an Error, read like std::expected. Asking for the one that it lacks is a bug, which
/// aborts or throws.
template <class T>
class [[nodiscard]] Result {
public:
    Result(T &&value) : state_(std::in_place_index<0>, std::move(value)) {}
    Result(const Error &error) : state_(std::in_place_index<1>, error) {}

    bool has_value() const noexcept { return state_.index() == 0; }
    explicit operator bool() const noexcept { return has_value(); }

    T &value() & { return std::get<0>(state_); }
    const T &value() const & { return std::get<0>(state_); }
    T value() && { return std::get<0>(std::move(state_)); }
    T &operator*() & { return value(); }
    const T &operator*() const & { return value(); }
    T operator*() && { return std::move(value()); }
    T *operator->() { return &value(); }
    const T *operator->() const { return &value(); }
    const Error &error() const { return std::get<1>(state_); }

private:
    std::variant<T, Error> state_;
};

template <>
class [[nodiscard]] Result<void> {
public:
    Result() = default;
    Result(const Error &error) : error_(error) {}

    bool has_value() const noexcept { return !error_; }
    explicit operator bool() const noexcept { return has_value(); }
    const Error &error() const { return error_.value(); }

private:
    std::optional<Error> error_;
};

#else

/// Just the value: a failure is thrown.
template <class T>
using Result = T;

#endif

namespace detail {

template <class T>
Result<T> fail(const Error &error) {
#ifdef KVFERRY_NO_EXCEPTIONS
    return error;
#else
    throw error;
#endif
}

/// Calls a C function, supplying its last argument: the error.
template <class Function, class... Arguments>
Result<void> call(Function function, Arguments... arguments) {
    kvf_error *error = nullptr;
    if (function(arguments..., &error) != KVF_OK) return fail<void>(Error::adopt(error));
    return Result<void>();
}

/// The same, and then makes a T from the outputs.
template <class T, class Make, class Function, class... Arguments>
Result<T> call_then(Make make, Function function, Arguments... arguments) {
    kvf_error *error = nullptr;
    if (function(arguments..., &error) != KVF_OK) return fail<T>(Error::adopt(error));
    return make();
}

/// The same, supplying also the one output, which a T is made from.
template <class T, class Raw = typename T::Raw, class Function, class... Arguments>
Result<T> get(Function function, Arguments... arguments) {
    Raw raw{};
    return call_then<T>([&] { return T(raw); }, function, arguments..., &raw);
}

/// A zeroed C struct with its `size` set.
template <class Struct>
Struct sized() noexcept {
    Struct value{};
    value.size = sizeof value;
    return value;
}

/// As `get`, for an output that is a struct with a `size`.
template <class T, class Function, class... Arguments>
Result<T> describe(Function function, Arguments... arguments) {
    auto raw = sized<typename T::Raw>();
    return call_then<T>([&] { return T::from(raw); }, function, arguments..., &raw);
}

}  // namespace detail

KVFERRY_NAMESPACE_END

#endif
