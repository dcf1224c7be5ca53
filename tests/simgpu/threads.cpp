// Runs a kernel's threads as fibers, and checks every access to memory that they make.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "device.h"
#include "driver.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

// The bounds of this library, which holds the kernels' constants and shared memory.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];

namespace simgpu {
namespace {

// An odd number of cache lines, so that the fibers' frames do not compete for one cache set.
constexpr size_t STACK_BYTES = (128 << 10) + 320;
constexpr uint64_t UNDEFINED_LANE = 0xDEADBEEFDEADBEEF;

// A place to go back to. The compiler's own jumps save three registers and make no system call.
using Place = void* [5];

struct Fiber {
    Place start, resume;
};

enum State { NEW, READY, AT_WARP, AT_BARRIER, DONE };

struct Thread {
    State state;
    Fiber* fiber;
    uint3 index;
    unsigned mask, source_lane;
    uint64_t given;
    Exchanged received;
};

struct Range {
    uintptr_t start, end;
    bool holds(uintptr_t address, size_t size) const {
        return address >= start && address < end && size <= end - address;
    }
};

// The one multiprocessor, taken a block at a time in turn so that streams interleave.
uint64_t next_ticket = 0, now_serving = 0;
auto& turn_ended = forever<std::condition_variable_any>();

const Launch* launch;
Thread threads[MAX_THREADS];
Thread* current;
Fiber fibers[MAX_THREADS];
Fiber* idle[MAX_THREADS];
unsigned fiber_count = 0, idle_count = 0;
Place scheduler;
Result failure;
Range stacks, parameter, recent[4];
unsigned recent_count;

[[noreturn]] __attribute__((noinline)) void jump(Place to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void switch_to(Place from, Place to) {
    if (!__builtin_setjmp(from)) jump(to);
}

// This frame stays on the fiber's stack for good: each new thread starts by jumping back into it.
void fiber_main() {
    if (!__builtin_setjmp(fibers[fiber_count - 1].start)) jump(scheduler);
    launch->kernel(launch->parameter.data());
    current->state = DONE;
    jump(scheduler);
}

__attribute__((noinline)) Fiber* take_fiber() {
    if (idle_count) return idle[--idle_count];
    if (!stacks.start) {
        void* start = mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (start == MAP_FAILED) abort();
        madvise(start, MAX_THREADS * STACK_BYTES, MADV_NOHUGEPAGE);
        stacks = {uintptr_t(start), uintptr_t(start) + MAX_THREADS * STACK_BYTES};
    }
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = reinterpret_cast<void*>(stacks.start + fiber_count++ * STACK_BYTES);
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
    return &fibers[fiber_count - 1];
}

void pause(State state) {
    current->state = state;
    switch_to(current->fiber->resume, scheduler);
}

void report(Result error, const char* what, uintptr_t address) {
    fprintf(stderr, "simgpu: %s, block %u, thread %u: %s (%#zx)\n", launch->name.c_str(), blockIdx.x,
            threadIdx.x, what, address);
    failure = error;
}

[[noreturn]] void fail(Result error, const char* what, uintptr_t address) {
    report(error, what, address);
    jump(scheduler);
}

void run_thread(Thread& thread) {
    bool fresh = thread.state == NEW;
    if (fresh) thread.fiber = take_fiber();
    current = &thread;
    threadIdx = thread.index;
    switch_to(scheduler, fresh ? thread.fiber->start : thread.fiber->resume);
    if (thread.state == DONE) idle[idle_count++] = thread.fiber;
}

// Releases the lanes that wait with `mask`, if no live lane in it is missing.
bool complete_exchange(Thread* lanes, unsigned count, unsigned mask) {
    unsigned present = 0, ballot = 0;
    for (unsigned i = 0; i < count; ++i) {
        if (!(mask >> i & 1) || lanes[i].state == DONE) continue;
        if (lanes[i].state != AT_WARP || lanes[i].mask != mask) return false;
        present |= 1u << i;
        ballot |= unsigned(lanes[i].given != 0) << i;
    }
    for (unsigned i = 0; i < count; ++i) {
        if (!(present >> i & 1)) continue;
        unsigned source = lanes[i].source_lane;
        lanes[i].received = {present >> source & 1 ? lanes[source].given : UNDEFINED_LANE, ballot};
        lanes[i].state = READY;
    }
    return true;
}

// A warp runs as far as it can before the next one starts, which exposes a missing barrier.
void run_warp(Thread* lanes, unsigned count) {
    for (bool moved = true; moved && !failure;) {
        for (unsigned i = 0; i < count && !failure; ++i)
            if (lanes[i].state <= READY) run_thread(lanes[i]);
        moved = false;
        for (unsigned i = 0; i < count; ++i)
            if (lanes[i].state == AT_WARP) moved |= complete_exchange(lanes, count, lanes[i].mask);
    }
}

Result run_block(const Launch& request, uint3 index) {
    launch = &request;
    blockIdx = index;
    blockDim = {request.block[0], request.block[1], request.block[2]};
    gridDim = {request.grid[0], request.grid[1], request.grid[2]};
    parameter.start = uintptr_t(request.parameter.data());
    parameter.end = parameter.start + request.parameter.size();
    std::fill(std::begin(recent), std::end(recent), Range{});
    failure = SUCCESS;

    unsigned count = 0;
    for (unsigned z = 0; z < blockDim.z; ++z)
        for (unsigned y = 0; y < blockDim.y; ++y)
            for (unsigned x = 0; x < blockDim.x; ++x)
                threads[count++] = {NEW, nullptr, {x, y, z}, 0, 0, 0, {}};

    for (unsigned waiting = count; waiting && !failure;) {
        for (unsigned first = 0; first < count; first += 32)
            run_warp(threads + first, std::min(32u, count - first));
        unsigned votes = waiting = 0;
        for (Thread* thread = threads; thread < threads + count; ++thread) {
            if (thread->state == AT_WARP && !failure)
                report(LAUNCH_FAILED, "lanes of a mask never arrive", thread->mask);
            if (thread->state == AT_BARRIER) ++waiting, votes += thread->given;
        }
        for (Thread* thread = threads; thread < threads + count; ++thread)
            if (thread->state == AT_BARRIER) thread->state = READY, thread->received.value = votes;
    }
    if (failure)
        for (idle_count = 0; idle_count < fiber_count; ++idle_count)
            idle[idle_count] = &fibers[idle_count];
    return failure;
}

__attribute__((noinline)) void check_new_access(uintptr_t address, size_t size) {
    Range range{};
    {
        std::lock_guard guard(driver_lock);
        if (const Region* region = find_region(address)) range = {region->start, reachable_end(address)};
        // Unlike a copy, a kernel may cross from one registration into the next.
        while (range.end && !range.holds(address, size) && reachable_end(range.end) &&
               find_region(range.end)->kind == Kind::REGISTERED)
            range.end = reachable_end(range.end);
    }
    if (!range.holds(address, size)) fail(ILLEGAL_ADDRESS, "access outside the GPU's memory", address);
    recent[recent_count++ % std::size(recent)] = range;
}

inline __attribute__((always_inline)) void check_access(uintptr_t address, size_t size) {
    Range library{uintptr_t(__ehdr_start), uintptr_t(_end)};
    if (stacks.holds(address, 1) || parameter.holds(address, size) || library.holds(address, 1)) return;
    for (const Range& range : recent)
        if (range.holds(address, size)) return;
    if (size) check_new_access(address, size);
}

}  // namespace

unsigned lane() { return (current - threads) % 32; }

void trap() { fail(LAUNCH_FAILED, "trap", 0); }

Exchanged warp_exchange(unsigned mask, uint64_t value, unsigned source_lane) {
    if (!(mask >> lane() & 1)) fail(LAUNCH_FAILED, "a lane is not in its own mask", mask);
    current->mask = mask, current->given = value, current->source_lane = source_lane;
    pause(AT_WARP);
    return current->received;
}

unsigned block_barrier(bool vote) {
    current->given = vote;
    pause(AT_BARRIER);
    return current->received.value;
}

Result run_kernel(const Launch& request) {
    DeviceAccess access;
    uint64_t width = request.grid[0], height = request.grid[1];
    // Blocks may run in any order. Going backwards catches a kernel that assumes the usual one.
    for (uint64_t block = width * height * request.grid[2]; block-- > 0;) {
        std::unique_lock lock(driver_lock);
        turn_ended.wait(lock, [ticket = next_ticket++] { return now_serving == ticket; });
        lock.unlock();
        Result result = run_block(request, {unsigned(block % width), unsigned(block / width % height),
                                            unsigned(block / width / height)});
        lock.lock();
        ++now_serving;
        turn_ended.notify_all();
        if (result) return result;
    }
    return SUCCESS;
}

// The compiler's sanitizer options make the kernels call these, which stand in for its runtime.
extern "C" {

#define CHECK(size)                                                                 \
    void __asan_load##size##_noabort(uintptr_t at) { check_access(at, size); }      \
    void __asan_store##size##_noabort(uintptr_t at) { check_access(at, size); }
CHECK(1) CHECK(2) CHECK(4) CHECK(8) CHECK(16)
void __asan_loadN_noabort(uintptr_t at, size_t size) { check_access(at, size); }
void __asan_storeN_noabort(uintptr_t at, size_t size) { check_access(at, size); }
void __asan_handle_no_return() {}

void __ubsan_handle_type_mismatch_v1(void*, uintptr_t address) {
    fail(MISALIGNED_ADDRESS, "misaligned access", address);
}

}  // extern "C"

}  // namespace simgpu
