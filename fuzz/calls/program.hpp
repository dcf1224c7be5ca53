// One run of C calls: its handles, and the header's rules that every call must keep.
#pragma once

#include <kvferry.h>

#include <array>
#include <atomic>
#include <cstdio>

#include "draw.hpp"

#define REQUIRE(condition, what)                                                                                       \
    ((condition) ? void()                                                                                              \
                 : (std::fprintf(stderr, "%s:%d: %s: %s\n", __FILE__, __LINE__, #condition, what), std::abort()))

// Calls a fallible function of a `Program` named `p`, and says whether it succeeded.
#define CALL(function, ...) p.call(#function, [&](kvf_error **error) { return function(__VA_ARGS__, error); })

// The same for one that stores a new handle, which then takes a place among `handles`.
#define CREATE(handles, function, ...)                                                                                 \
    p.create(handles, #function, [&](auto *made, kvf_error **error) { return function(__VA_ARGS__, made, error); })

inline bool is_no_bug(kvf_status status) {
    return status >= KVF_OK && status <= KVF_ERROR_NO_ROOM && status != KVF_ERROR_INTERNAL;
}

// A few live handles of one type. A new one takes the place of another, so they are freed in any order.
template <class T, void Free(T *)> struct Handles {
    using Handle = T *;
    std::array<T *, 4> live{};

    Handles() = default;
    Handles(const Handles &) = delete;
    ~Handles() { clear(); }

    // Now and then NULL, even where there are some.
    T *pick(Input &input) const {
        const size_t first = input.below(live.size());
        const size_t tries = input.rarely(64) ? 0 : live.size();
        for (size_t step = 0; step < tries; ++step) {
            if (T *handle = live[(first + step) % live.size()]) return handle;
        }
        return nullptr;
    }

    void put(Input &input, T *handle) {
        const auto vacant = std::find(live.begin(), live.end(), nullptr);
        T *&place = handle && vacant != live.end() ? *vacant : live[input.below(live.size())];
        Free(place);
        place = handle;
    }

    void clear() {
        for (T *&handle : live) Free(handle), handle = nullptr;
    }
};

struct Program {
    Input input;
    Handles<kvf_context, kvf_context_free> contexts;
    Handles<kvf_layout, kvf_layout_free> layouts;
    Handles<kvf_buffer, kvf_buffer_free> buffers;
    Handles<kvf_cache, kvf_cache_free> caches;
    Handles<kvf_transfer, kvf_transfer_free> transfers;
    Handles<kvf_queue, kvf_queue_free> queues;
    Handles<kvf_snapshot, kvf_snapshot_free> snapshots;
    Handles<kvf_checkpoint, kvf_checkpoint_free> checkpoints;
    Handles<kvf_upload, kvf_upload_free> uploads;
    Handles<kvf_tensors, kvf_tensors_free> tensors;
    Handles<kvf_tensor_stream, kvf_tensor_stream_free> tensor_streams;
    Handles<kvf_export, kvf_export_free> exports;
    Handles<kvf_store, kvf_store_free> stores;
    Handles<kvf_binding, kvf_binding_free> bindings;
    Handles<kvf_hold, kvf_hold_free> holds;
    // No transfer has been left in flight, so the caches hold still.
    bool quiet = true;
    // Copies whose result was compared with their source.
    int proved = 0;

    Program(const uint8_t *data, size_t count) : input(data, count) {}

    template <class Function> bool call(const char *name, Function function) {
        kvf_error *error = nullptr;
        const bool asks = !input.rarely(16);
        const kvf_status status = function(asks ? &error : nullptr);
        input.free_arguments();
        const char *message = error ? kvf_error_message(error) : name;
        if (std::getenv("KVFERRY_FUZZ_TRACE")) std::fprintf(stderr, "%s: %d %s\n", name, status, error ? message : "");
        REQUIRE(is_no_bug(status), message);
        REQUIRE((error != nullptr) == (asks && status != KVF_OK), name);
        REQUIRE(!error || kvf_error_status(error) == status, name);
        REQUIRE(*message && std::none_of(message, message + std::strlen(message), is_control), message);
        kvf_error_free(error);
        return status == KVF_OK;
    }

    // The new handle, or NULL.
    template <class H, class Function> typename H::Handle create(H &handles, const char *name, Function function) {
        const auto untouched = reinterpret_cast<typename H::Handle>(this);
        auto made = untouched;
        const bool created = call(name, [&](kvf_error **error) { return function(&made, error); });
        REQUIRE(created == (made != untouched) && made, name);
        if (created) handles.put(input, made);
        return created ? made : nullptr;
    }

    static bool is_control(char byte) { return byte > 0 && byte < ' '; }
};

// Memory and callbacks that the library has taken and not yet released.
inline std::atomic<int> lent{0};

// A folder of this process's own, which holds `model.safetensors`, a variant and a stale index.
const std::string &folder();

using Step = void (*)(Program &);
extern const std::vector<Step> memory_steps, transfer_steps, feature_steps, checkpoint_steps;

kvf_layout_info describe(const kvf_layout *layout);
// Small enough to allocate, and to copy in no time.
bool is_small(const kvf_layout *layout);
void create_context(Program &p);
void parse_layout(Program &p);
void allocate_cache(Program &p);
