// A profiler, for NVTX_INJECTION64_PATH=libcuda.so.1. It prints ranges among the traced calls.
#include <unistd.h>

#include <cstdio>

#include "driver.h"

namespace simgpu {
namespace {

// These are NVTX's: the table of callbacks, its core module, and two of that module's functions.
constexpr int CALLBACKS = 1, CORE = 1, RANGE_PUSH_A = 9, RANGE_POP = 11;

struct Callbacks {
    size_t size;
    int (*functions_of)(int module, void**** table, unsigned* count);
};

int push(const char* name) { return fprintf(stderr, "simgpu: [%d] push %s\n", int(gettid()), name), 0; }
int pop() { return fprintf(stderr, "simgpu: [%d] pop\n", int(gettid())), 0; }

}  // namespace

DRIVER int InitializeInjectionNvtx2(const Callbacks* (*exported)(uint32_t)) {
    void*** table;
    unsigned count;
    if (!exported(CALLBACKS)->functions_of(CORE, &table, &count)) return 0;
    *table[RANGE_PUSH_A] = reinterpret_cast<void*>(push);
    *table[RANGE_POP] = reinterpret_cast<void*>(pop);
    return 1;
}

}  // namespace simgpu
