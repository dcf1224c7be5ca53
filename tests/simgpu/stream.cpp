// Streams, each of which runs its queue on a thread of its own.
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <set>

#include "driver.h"

namespace simgpu {
namespace {

constexpr int MOST_URGENT = -5;

auto& created = forever<Handles<Stream>>();
// The streams whose thread is running, destroyed ones among them.
auto& running = forever<std::set<StreamPtr>>();
auto& per_thread = forever<std::map<std::thread::id, StreamPtr>>();
uint64_t last_id = 0;
std::atomic<uint64_t> delay_us =
    getenv("KVFERRY_SIMGPU_DELAY_US") ? atoll(getenv("KVFERRY_SIMGPU_DELAY_US")) : 0;

StreamPtr new_stream(unsigned flags, int priority) {
    auto stream = std::make_shared<Stream>();
    stream->flags = flags;
    stream->priority = std::clamp(priority, MOST_URGENT, 0);
    stream->id = ++last_id;
    return stream;
}

const StreamPtr& legacy = *new StreamPtr(new_stream(0, 0));

// An idle stream gives its thread back, so that tests can count the threads of the library.
constexpr std::chrono::milliseconds IDLE_TIME(100);

void serve(StreamPtr stream) {
    pthread_setname_np(pthread_self(), "simgpu");
    std::unique_lock lock(driver_lock);
    auto wanted = [&] { return !stream->queue.empty() || stream->destroyed; };
    while (stream->work_added.wait_for(lock, IDLE_TIME, wanted) && !stream->queue.empty()) {
        Work work = std::move(stream->queue.front());
        stream->queue.pop_front();
        // A ruined context runs nothing more, not even host functions.
        if (!sticky_error) {
            lock.unlock();
            std::this_thread::sleep_for(std::chrono::microseconds(delay_us));
            Result result = work();
            lock.lock();
            if (!sticky_error) sticky_error = result;
        }
        ++stream->done;
        stream->work_done.notify_all();
    }
    stream->running = false;
    running.erase(stream);
}

Fence enqueue(const StreamPtr& stream, Work work) {
    if (!stream->running) {
        std::thread(serve, stream).detach();
        stream->running = true;
        running.insert(stream);
    }
    stream->queue.push_back(std::move(work));
    stream->work_added.notify_one();
    return {stream, ++stream->queued};
}

Work waiting_for(Fence fence) {
    return [fence] {
        std::lock_guard guard(driver_lock);
        fence.wait();
        return SUCCESS;
    };
}

// The legacy stream waits for every blocking stream, and each of those waits for it.
std::vector<Fence> implicit_waits(const StreamPtr& stream) {
    if (is_legacy(stream)) check_legacy_use();
    std::vector<Fence> fences;
    for (const StreamPtr& other : running) {
        bool tied = is_legacy(stream) != is_legacy(other) && stream->blocks_legacy() &&
                    other->blocks_legacy();
        if (tied && !end_of(other).passed()) fences.push_back(end_of(other));
    }
    return fences;
}

std::vector<Fence> outstanding(void* handle) {
    StreamPtr stream = find_stream(handle);
    if (stream->capture) stream->capture->spoil(STREAM_CAPTURE_UNSUPPORTED);
    auto fences = is_legacy(stream) ? implicit_waits(stream) : std::vector<Fence>();
    fences.push_back(end_of(stream));
    return fences;
}

int create(const char* function, void** handle, unsigned flags, int priority) {
    return call(function, ON_GPU, [&] {
        require(handle && flags <= 1);
        *handle = created.add(new_stream(flags, priority));
        ++live("streams");
    });
}

}  // namespace

void Fence::wait() const {
    while (!passed()) stream->work_done.wait(driver_lock);
}

StreamPtr find_stream(void* handle) {
    if (!handle || handle == LEGACY_STREAM) return legacy;
    if (handle != PER_THREAD_STREAM) return created.get(handle);
    // A thread's id is reused after it ends, and its stream must not be.
    thread_local bool has_own = false;
    StreamPtr& own = per_thread[std::this_thread::get_id()];
    if (!has_own) own = new_stream(0, 0);
    has_own = true;
    return own;
}

bool is_legacy(const StreamPtr& stream) { return stream == legacy; }

Fence end_of(const StreamPtr& stream) { return {stream, stream->queued}; }

Fence submit(const StreamPtr& stream, Work work) {
    if (stream->capture) {
        stream->capture->add(stream, std::move(work));
        return {};
    }
    for (const Fence& fence : implicit_waits(stream)) enqueue(stream, waiting_for(fence));
    return enqueue(stream, std::move(work));
}

Fence submit_wait(const StreamPtr& stream, Fence fence) {
    return submit(stream, waiting_for(fence));
}

void wait_for_all_streams() {
    std::vector<Fence> fences;
    for (const StreamPtr& stream : running) fences.push_back(end_of(stream));
    for (const Fence& fence : fences) fence.wait();
}

void throw_if_sticky() { require(!sticky_error, sticky_error); }

DRIVER void simgpu_delay(uint64_t microseconds) { delay_us = microseconds; }

DRIVER int cuCtxGetStreamPriorityRange(int* least, int* greatest) {
    return call(__func__, NEEDS_CONTEXT, [&] {
        if (least) *least = 0;
        if (greatest) *greatest = MOST_URGENT;
    });
}

DRIVER int cuStreamCreate(void** handle, unsigned flags) {
    return create(__func__, handle, flags, 0);
}

DRIVER int cuStreamCreateWithPriority(void** handle, unsigned flags, int priority) {
    return create(__func__, handle, flags, priority);
}

DRIVER int cuStreamDestroy_v2(void* handle) {
    return call(__func__, TOUCHES_GPU | RELEASES, [&] {
        StreamPtr stream = created.remove(handle);
        stream->destroyed = true;
        stream->work_added.notify_one();
        --live("streams");
    });
}

DRIVER int cuStreamGetPriority(void* handle, int* priority) {
    return call(__func__, NEEDS_CONTEXT, [&] { put(priority, find_stream(handle)->priority); });
}

DRIVER int cuStreamGetFlags(void* handle, unsigned* flags) {
    return call(__func__, NEEDS_CONTEXT, [&] { put(flags, find_stream(handle)->flags); });
}

DRIVER int cuStreamGetId(void* handle, uint64_t* id) {
    return call(__func__, NEEDS_CONTEXT, [&] { put(id, find_stream(handle)->id); });
}

DRIVER int cuStreamGetCtx(void* handle, void** context) {
    return call(__func__, NEEDS_CONTEXT, [&] {
        find_stream(handle);
        put(context, primary_context());
    });
}

DRIVER int cuStreamQuery(void* handle) {
    return call(__func__, ON_GPU | UNSAFE_IN_CAPTURE, [&] {
        for (const Fence& fence : outstanding(handle)) require(fence.passed(), NOT_READY);
    });
}

DRIVER int cuStreamSynchronize(void* handle) {
    return call(__func__, ON_GPU | UNSAFE_IN_CAPTURE, [&] {
        for (const Fence& fence : outstanding(handle)) fence.wait();
        throw_if_sticky();
    });
}

DRIVER int cuLaunchHostFunc(void* handle, void (*function)(void*), void* data) {
    return call(__func__, ON_GPU, [&] {
        require(function);
        submit(find_stream(handle), [=] {
            in_callback = true;
            function(data);
            in_callback = false;
            return SUCCESS;
        });
    });
}

}  // namespace simgpu
