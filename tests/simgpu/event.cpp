// Events.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>

#include "driver.h"

namespace simgpu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr unsigned DISABLE_TIMING = 2, INTERPROCESS = 4;

// An event of several processes: counts of its recordings, in a memory file.
struct Shared {
    struct Counts {
        std::atomic<uint64_t> queued, reached;
    };
    int file;
    Counts* counts;

    explicit Shared(int file)
        : file(file),
          counts(static_cast<Counts*>(
              mmap(nullptr, sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0))) {
        require(counts != MAP_FAILED, OUT_OF_MEMORY);
    }
    ~Shared() { munmap(counts, sizeof(Counts)), close(file); }
};

// Waits for the recordings queued so far.
Work waiting_for(std::shared_ptr<Shared> shared) {
    return [shared, wanted = shared->counts->queued.load()] {
        while (shared->counts->reached < wanted) usleep(100);
        return SUCCESS;
    };
}

// One recording. Whoever waits takes a copy, so a later recording does not affect them.
struct Record {
    Fence fence;
    std::shared_ptr<Clock::time_point> time;
    std::shared_ptr<Capture> capture;
    Progress progress;
};

struct Event {
    unsigned flags;
    Record last{};
    std::shared_ptr<Shared> shared{};
};

auto& events = forever<Handles<Event>>();

Record record_outside_capture(void* handle) {
    Record record = events.get(handle)->last;
    if (record.capture) record.capture->spoil(record.capture->ended ? INVALID_VALUE : CAPTURED_EVENT);
    return record;
}

int elapsed(const char* function, float* milliseconds, void* start, void* end) {
    return call(function, ON_GPU, [&] {
        Record from = record_outside_capture(start), to = record_outside_capture(end);
        require(from.time && to.time, INVALID_HANDLE);
        require(from.fence.passed() && to.fence.passed(), NOT_READY);
        put(milliseconds, std::chrono::duration<float, std::milli>(*to.time - *from.time).count());
    });
}

}  // namespace

DRIVER int cuEventCreate(void** handle, unsigned flags) {
    return call(__func__, ON_GPU, [&] {
        require(handle && flags < 8 && (!(flags & INTERPROCESS) || (flags & DISABLE_TIMING)));
        Event event{flags};
        if (flags & INTERPROCESS)
            event.shared = std::make_shared<Shared>(new_file(sizeof(Shared::Counts)));
        *handle = events.add(std::make_shared<Event>(event));
        ++live("events");
    });
}

DRIVER int cuIpcGetEventHandle(IpcHandle* out, void* handle) {
    return call(__func__, ON_GPU, [&] {
        auto shared = events.get(handle)->shared;
        require(shared != nullptr, INVALID_HANDLE);
        put(out, handle_of(shared->file));
    });
}

DRIVER int cuIpcOpenEventHandle(void** handle, IpcHandle exported) {
    return call(__func__, ON_GPU, [&] {
        require(handle);
        auto shared = std::make_shared<Shared>(open_handle(exported));
        *handle = events.add(std::make_shared<Event>(Event{INTERPROCESS | DISABLE_TIMING, {}, shared}));
        ++live("events");
    });
}

DRIVER int cuEventDestroy_v2(void* handle) {
    return call(__func__, TOUCHES_GPU | RELEASES, [&] { events.remove(handle), --live("events"); });
}

DRIVER int cuEventRecord(void* handle, void* stream_handle) {
    return call(__func__, ON_GPU, [&] {
        auto event = events.get(handle);
        StreamPtr stream = find_stream(stream_handle);
        if (auto capture = stream->capture) {
            require(!capture->invalidated, STREAM_CAPTURE_INVALIDATED);
            event->last = {{}, nullptr, capture, capture->members[stream]};
            return;
        }
        if (auto shared = event->shared) {
            submit(stream, [shared] { return ++shared->counts->reached, SUCCESS; });
            return void(++shared->counts->queued);
        }
        auto time = std::make_shared<Clock::time_point>();
        Fence fence = submit(stream, [time] { return *time = Clock::now(), SUCCESS; });
        event->last = {fence, event->flags & DISABLE_TIMING ? nullptr : time, nullptr, {}};
    });
}

DRIVER int cuEventQuery(void* handle) {
    return call(__func__, TOUCHES_GPU | UNSAFE_IN_CAPTURE, [&] {
        if (auto shared = events.get(handle)->shared)
            require(shared->counts->reached >= shared->counts->queued, NOT_READY);
        require(record_outside_capture(handle).fence.passed(), NOT_READY);
    });
}

DRIVER int cuEventSynchronize(void* handle) {
    return call(__func__, TOUCHES_GPU | UNSAFE_IN_CAPTURE, [&] {
        if (auto shared = events.get(handle)->shared) {
            Work wait = waiting_for(shared);
            driver_lock.unlock(), wait(), driver_lock.lock();
            return throw_if_sticky();
        }
        record_outside_capture(handle).fence.wait();
        throw_if_sticky();
    });
}

DRIVER int cuEventElapsedTime(float* milliseconds, void* start, void* end) {
    return elapsed(__func__, milliseconds, start, end);
}

DRIVER int cuEventElapsedTime_v2(float* milliseconds, void* start, void* end) {
    return elapsed(__func__, milliseconds, start, end);
}

DRIVER int cuStreamWaitEvent(void* stream_handle, void* handle, unsigned flags) {
    return call(__func__, ON_GPU, [&] {
        require(flags == 0);
        StreamPtr stream = find_stream(stream_handle);
        Record record = events.get(handle)->last;
        if (record.capture) return record.capture->join(stream, record.progress);
        if (auto shared = events.get(handle)->shared) return void(submit(stream, waiting_for(shared)));
        if (!record.fence.stream) return;
        if (stream->capture) stream->capture->spoil(STREAM_CAPTURE_ISOLATION);
        submit_wait(stream, record.fence);
    });
}

}  // namespace simgpu
