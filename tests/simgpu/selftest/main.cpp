// Checks that the simulated driver is as strict as the tests that rely on it assume.
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <thread>
#include <vector>

#include "../simgpu.h"

namespace {

void expect(int line, long actual, long wanted) {
    if (actual == wanted) return;
    fprintf(stderr, "%s:%d: got %ld, wanted %ld\n", __FILE__, line, actual, wanted);
    exit(1);
}

// Every argument travels as a full register, which suits any integer or pointer parameter.
template <class... Arguments>
int driver(const char* name, Arguments... arguments) {
    auto function = reinterpret_cast<int (*)(decltype(long(arguments))...)>(dlsym(RTLD_DEFAULT, name));
    return function ? function(long(arguments)...) : -1;
}

#define EXPECT(actual, wanted) expect(__LINE__, actual, wanted)
#define GIVES(code, name, ...) EXPECT(driver(#name, ##__VA_ARGS__), code)
#define OK(...) GIVES(0, __VA_ARGS__)

const char PTX[] =
    ".version 8.4 .entry probe_sum(.param .align 8 .b8 p[16]) .maxntid 128, 1, 1 {}"
    ".entry probe_store(.param .align 8 .b8 p[16]) {}";

void *module, *stream, *side, *event;
unsigned *device, *pinned;
constexpr size_t BYTES = 4096;

int launch(const char* name, unsigned blocks, unsigned threads, unsigned* data, unsigned count) {
    struct { unsigned* data; unsigned count; } probe{data, count};
    void *function, *parameters[] = {&probe};
    OK(cuModuleGetFunction, &function, module, name);
    return driver("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, 0);
}

void hold(void* flag) {
    EXPECT(driver("cuStreamQuery", stream), 800);
    while (!*static_cast<std::atomic<bool>*>(flag)) std::this_thread::yield();
}

void start() {
    void* context;
    GIVES(3, cuDevicePrimaryCtxRetain, &context, 0);
    OK(cuInit, 0);
    OK(cuDevicePrimaryCtxRetain, &context, 0);
    GIVES(201, cuMemAlloc_v2, &device, BYTES);
    OK(cuCtxPushCurrent_v2, context);
    OK(cuMemAlloc_v2, &device, BYTES);
    OK(cuMemHostAlloc, &pinned, BYTES, 0);
    OK(cuStreamCreate, &stream, 1);
    OK(cuStreamCreate, &side, 1);
    OK(cuEventCreate, &event, 2);
    OK(cuModuleLoadData, &module, PTX);
}

void kernels_cooperate_and_are_checked() {
    std::iota(pinned, pinned + 1001, 0);
    OK(cuMemcpyAsync, device, pinned, BYTES, stream);
    EXPECT(launch("probe_sum", 8, 128, device, 1000), 0);
    OK(cuMemcpyAsync, pinned, device, 4, stream);
    OK(cuStreamSynchronize, stream);
    EXPECT(pinned[0], 500500);
    EXPECT(launch("probe_sum", 1, 256, device, 1), 1);

    std::vector<unsigned> pageable(4);
    struct { unsigned* data; unsigned count; int code; } stores[] = {
        {device, 1020, 0}, {device, 1024, 700}, {device, 2, 716}, {pageable.data(), 0, 700}};
    for (auto store : stores) {
        EXPECT(launch("probe_store", 1, 1, store.data, store.count), 0);
        GIVES(store.code, cuStreamSynchronize, stream);
        GIVES(store.code, cuStreamQuery, side);
        simgpu_recover();
    }
}

void the_host_cannot_touch_device_memory() {
    if (pkey_alloc(0, 0) < 0) return void(puts("skipped: this processor has no protection keys"));
    int status;
    if (!fork()) _exit(*static_cast<volatile unsigned*>(device) & 0);
    wait(&status);
    EXPECT(WTERMSIG(status), SIGSEGV);
}

void a_wait_keeps_the_recording_that_it_saw() {
    std::atomic<bool> go{false};
    OK(cuLaunchHostFunc, stream, hold, &go);
    OK(cuEventRecord, event, stream);
    OK(cuStreamWaitEvent, side, event, 0);
    GIVES(600, cuEventQuery, event);
    OK(cuEventRecord, event, 2);
    OK(cuEventSynchronize, event);
    GIVES(600, cuStreamQuery, side);
    go = true;
    OK(cuStreamSynchronize, side);
}

void copies_stay_within_a_registration() {
    static char host[2 * BYTES];
    OK(cuMemHostRegister_v2, host, BYTES, 0);
    GIVES(712, cuMemHostRegister_v2, host + BYTES - 1, 2, 0);
    OK(cuMemHostRegister_v2, host + BYTES, BYTES, 0);
    GIVES(1, cuMemcpyAsync, device, host + 8, BYTES, stream);
    size_t size = 8, first = 0;
    int attributes[6] = {1};
    GIVES(1, cuMemcpyBatchAsync_v2, &device, &pinned, &size, 1, attributes, &first, 1, 1);
    OK(cuMemcpyBatchAsync_v2, &device, &pinned, &size, 1, attributes, &first, 1, stream);
    EXPECT(simgpu_live("registrations"), 2);
    OK(cuMemHostUnregister, host);
    GIVES(713, cuMemHostUnregister, host);
}

void graphs_replay_and_own_their_objects() {
    void *graph, *executable, *object, *memory;
    int status;
    static std::atomic<bool> destroyed{false};
    for (bool join : {false, true}) {
        OK(cuStreamBeginCapture_v2, stream, 0);
        OK(cuEventRecord, event, stream);
        OK(cuStreamWaitEvent, side, event, 0);
        OK(cuMemcpyAsync, pinned + 1, pinned, 4, side);
        OK(cuEventRecord, event, side);
        if (join) OK(cuStreamWaitEvent, stream, event, 0);
        GIVES(join ? 0 : 904, cuStreamEndCapture, stream, &graph);
    }
    OK(cuUserObjectCreate, &object, 0, +[](void*) { destroyed = true; }, 1, 1);
    OK(cuGraphRetainUserObject, graph, object, 1, 1);
    OK(cuGraphInstantiateWithFlags, &executable, graph, 0);
    OK(cuGraphDestroy, graph);
    for (pinned[0] = 0; pinned[0] < 3; ++pinned[0]) {
        OK(cuGraphLaunch, executable, stream);
        OK(cuStreamSynchronize, stream);
        EXPECT(pinned[1], pinned[0]);
    }
    EXPECT(destroyed, false);
    OK(cuGraphExecDestroy, executable);
    while (!destroyed) std::this_thread::yield();

    OK(cuStreamBeginCapture_v2, stream, 0);
    GIVES(900, cuMemAlloc_v2, &memory, BYTES);
    OK(cuStreamIsCapturing, stream, &status);
    EXPECT(status, 2);
    GIVES(901, cuStreamEndCapture, stream, &graph);
}

void failures_come_when_asked() {
    uint64_t before = simgpu_calls("cuStreamQuery");
    simgpu_fail("cuStreamQuery", 2, 999, 0);
    for (int code : {0, 999, 0}) GIVES(code, cuStreamQuery, stream);
    EXPECT(simgpu_calls("cuStreamQuery") - before, 3);
    EXPECT(simgpu_recover(), 1);
    simgpu_fail(nullptr, 1, 719, 1);
    GIVES(719, cuEventRecord, event, stream);
    GIVES(719, cuMemFree_v2, device);
    EXPECT(simgpu_live("device_bytes"), 0);
}

}  // namespace

int main() {
    alarm(60);
    // The Makefile hides this one.
    GIVES(-1, cuMemcpyBatchAsync);
    start();
    kernels_cooperate_and_are_checked();
    the_host_cannot_touch_device_memory();
    a_wait_keeps_the_recording_that_it_saw();
    copies_stay_within_a_registration();
    graphs_replay_and_own_their_objects();
    failures_come_when_asked();
    puts("the simulated driver refused what it should (the three reports above were provoked)");
}
