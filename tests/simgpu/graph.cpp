// Stream capture, graphs, and the user objects that graphs keep alive.
#include <algorithm>
#include <set>

#include "driver.h"

namespace simgpu {
namespace {

enum Mode { GLOBAL, THREAD_LOCAL, RELAXED };

struct UserObject {
    void* data;
    void (*destroy)(void*);
    unsigned caller_references;

    // The real driver also destroys these later, on a thread that may not call it.
    ~UserObject() {
        std::thread([data = data, destroy = destroy] {
            in_callback = true;
            destroy(data);
            std::lock_guard guard(driver_lock);
            --live("user_objects");
        }).detach();
    }
};

auto& captures = forever<std::set<std::shared_ptr<Capture>>>();
auto& graphs = forever<Handles<Graph>>();
auto& executables = forever<Handles<Graph>>();
auto& user_objects = forever<Handles<UserObject>>();
uint64_t last_id = 0;
thread_local int thread_mode = GLOBAL;

void release(void* handle, unsigned count) {
    auto object = user_objects.get(handle);
    require(count && count <= object->caller_references);
    if (!(object->caller_references -= count)) user_objects.remove(handle);
}

int capture_info(const char* function, void* handle, int* status, uint64_t* id, void** graph,
                 const void** dependencies, size_t* dependency_count) {
    return call(function, NEEDS_CONTEXT, [&] {
        StreamPtr stream = find_stream(handle);
        for (const auto& capture : captures)
            require(!is_legacy(stream) || !capture->origin->blocks_legacy(), STREAM_CAPTURE_IMPLICIT);
        auto capture = stream->capture;
        put(status, !capture ? 0 : capture->invalidated ? 2 : 1);
        if (*status != 1) return;
        if (id) *id = capture->id;
        if (graph) *graph = capture->graph.get();
        if (dependencies) *dependencies = nullptr;
        if (dependency_count) *dependency_count = 0;
    });
}

}  // namespace

void Capture::add(const StreamPtr& stream, Work work) {
    require(!invalidated, STREAM_CAPTURE_INVALIDATED);
    graph->steps.push_back(std::move(work));
    ++members[stream][stream.get()];
}

void Capture::join(const StreamPtr& stream, const Progress& seen) {
    require(!ended);
    require(!invalidated, STREAM_CAPTURE_INVALIDATED);
    if (is_legacy(stream)) spoil(STREAM_CAPTURE_IMPLICIT);
    if (stream->capture && stream->capture.get() != this) spoil(STREAM_CAPTURE_MERGE);
    stream->capture = origin->capture;
    Progress& own = members[stream];
    for (auto [other, steps] : seen) own[other] = std::max(own[other], steps);
}

void Capture::spoil(Result why) {
    invalidated = true;
    throw why;
}

void check_unsafe_call() {
    for (const auto& capture : captures) {
        bool forbids = capture->thread == std::this_thread::get_id()
                           ? capture->mode != RELAXED && thread_mode != RELAXED
                           : capture->mode == GLOBAL && thread_mode == GLOBAL;
        if (forbids) capture->spoil(STREAM_CAPTURE_UNSUPPORTED);
    }
}

void check_legacy_use() {
    for (const auto& capture : captures)
        if (capture->origin->blocks_legacy()) capture->spoil(STREAM_CAPTURE_IMPLICIT);
}

DRIVER int cuThreadExchangeStreamCaptureMode(int* mode) {
    return call(__func__, RELEASES, [&] {
        require(mode && *mode >= GLOBAL && *mode <= RELAXED);
        std::swap(*mode, thread_mode);
    });
}

DRIVER int cuStreamBeginCapture_v2(void* handle, int mode) {
    return call(__func__, ON_GPU, [&] {
        StreamPtr stream = find_stream(handle);
        require(mode >= GLOBAL && mode <= RELAXED);
        require(!is_legacy(stream), STREAM_CAPTURE_UNSUPPORTED);
        require(!stream->capture, ILLEGAL_STATE);
        stream->capture = std::make_shared<Capture>(
            Capture{++last_id, mode, std::this_thread::get_id(), stream.get(),
                    std::make_shared<Graph>(), {{stream, {}}}});
        captures.insert(stream->capture);
        graphs.add(stream->capture->graph);
    });
}

DRIVER int cuStreamEndCapture(void* handle, void** graph) {
    return call(__func__, NEEDS_CONTEXT | RELEASES, [&] {
        StreamPtr stream = find_stream(handle);
        auto capture = stream->capture;
        put(graph, nullptr);
        require(capture != nullptr, ILLEGAL_STATE);
        require(capture->origin == stream.get(), STREAM_CAPTURE_UNMATCHED);
        require(capture->mode == RELAXED || capture->thread == std::this_thread::get_id(),
                STREAM_CAPTURE_WRONG_THREAD);
        bool joined = true;
        for (auto& [member, progress] : capture->members) {
            joined &= capture->members[stream][member.get()] == progress[member.get()];
            member->capture = nullptr;
        }
        captures.erase(capture);
        capture->ended = true;
        capture->members.clear();
        auto result = std::move(capture->graph);
        graphs.remove(result.get());
        require(!capture->invalidated, STREAM_CAPTURE_INVALIDATED);
        require(joined, STREAM_CAPTURE_UNJOINED);
        *graph = graphs.add(result);
        ++live("graphs");
    });
}

DRIVER int cuStreamIsCapturing(void* handle, int* status) {
    return capture_info(__func__, handle, status, nullptr, nullptr, nullptr, nullptr);
}

DRIVER int cuStreamGetCaptureInfo_v2(void* handle, int* status, uint64_t* id, void** graph,
                                     const void** dependencies, size_t* count) {
    return capture_info(__func__, handle, status, id, graph, dependencies, count);
}

DRIVER int cuUserObjectCreate(void** handle, void* data, void (*destroy)(void*),
                              unsigned references, unsigned flags) {
    return call(__func__, NEEDS_INIT, [&] {
        require(handle && destroy && references && flags == 1);
        *handle = user_objects.add(
            std::shared_ptr<UserObject>(new UserObject{data, destroy, references}));
        ++live("user_objects");
    });
}

DRIVER int cuUserObjectRetain(void* handle, unsigned count) {
    return call(__func__, NEEDS_INIT, [&] { user_objects.get(handle)->caller_references += count; });
}

DRIVER int cuUserObjectRelease(void* handle, unsigned count) {
    return call(__func__, RELEASES, [&] { release(handle, count); });
}

DRIVER int cuGraphRetainUserObject(void* graph, void* handle, unsigned count, unsigned move) {
    return call(__func__, NEEDS_INIT, [&] {
        require(count && move <= 1);
        graphs.get(graph)->user_objects.push_back(user_objects.get(handle));
        if (move) release(handle, count);
    });
}

DRIVER int cuGraphInstantiateWithFlags(void** executable, void* graph, uint64_t) {
    return call(__func__, ON_GPU, [&] {
        require(executable);
        *executable = executables.add(std::make_shared<Graph>(*graphs.get(graph)));
        ++live("graphs");
    });
}

DRIVER int cuGraphLaunch(void* executable, void* stream) {
    return call(__func__, ON_GPU, [&] {
        submit(find_stream(stream), [graph = executables.get(executable)] {
            for (const Work& step : graph->steps)
                if (Result error = step()) return error;
            return SUCCESS;
        });
    });
}

DRIVER int cuGraphDestroy(void* graph) {
    return call(__func__, RELEASES, [&] { graphs.remove(graph), --live("graphs"); });
}

DRIVER int cuGraphExecDestroy(void* executable) {
    return call(__func__, RELEASES, [&] { executables.remove(executable), --live("graphs"); });
}

}  // namespace simgpu
