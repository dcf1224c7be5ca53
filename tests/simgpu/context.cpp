// The one device, its contexts, and each thread's stack of them.
#include <cstdio>
#include <cstdlib>

#include "driver.h"

namespace simgpu {
namespace {

struct Context {};

Context primary;
auto& created = forever<Handles<Context>>();

// A plain array, because the driver is still called while thread-local objects are destroyed.
constexpr int MAX_DEPTH = 64;
thread_local void* stack[MAX_DEPTH];
thread_local int depth = 0;

void check_device(int device) { require(device == 0, INVALID_DEVICE); }

bool is_alive(void* context) {
    return context == &primary ? live("context_retains") > 0 : created.live.count(context);
}

void push(void* context) {
    require(is_alive(context), INVALID_CONTEXT);
    require(depth < MAX_DEPTH, OUT_OF_MEMORY);
    stack[depth++] = context;
}

int attribute_value(int attribute) {
    switch (attribute) {
    case 1: case 2: case 3: return 1024;  // threads a block, and its width and height
    case 4: return 64;                    // a block's depth
    case 5: return INT32_MAX;             // a grid's width
    case 6: case 7: return 65535;         // its height and depth
    case 8: case 97: return 48 << 10;     // shared memory a block
    case 10: return 32;                   // warp size
    case 16: return 2;                    // multiprocessors
    case 38: return 1 << 20;              // L2 cache
    case 39: return 1024;                 // threads a multiprocessor
    case 40: return 2;                    // copy engines
    case 75: return 7;                    // compute capability
    case 76: return 5;
    case 134: return -1;                  // NUMA node
    // Mapped host memory, concurrent kernels, unified addresses, stream priorities, host pointers
    // for registered memory, registration, cuMemMap, its descriptors, read-only registration.
    case 19: case 31: case 41: case 78: case 91: case 99: case 102: case 103: case 113: return 1;
    }
    require(attribute > 0 && attribute < 150);
    return 0;
}

int describe(const char* function, char* out, int size, int device, const char* text) {
    return call(function, NEEDS_INIT, [&] {
        check_device(device);
        require(out && size > 0);
        snprintf(out, size, "%s", text);
    });
}

}  // namespace

bool has_current_context() { return depth > 0 && is_alive(stack[depth - 1]); }
void* primary_context() { return &primary; }

DRIVER int cuInit(unsigned flags) {
    return call(__func__, ANY_TIME, [&] {
        const char* visible = getenv("CUDA_VISIBLE_DEVICES");
        require(flags == 0);
        require(!visible || *visible == '0', NO_DEVICE);
        initialized = true;
    });
}

DRIVER int cuDriverGetVersion(int* version) {
    const char* claimed = getenv("KVFERRY_SIMGPU_VERSION");
    return call(__func__, ANY_TIME, [&] { put(version, claimed ? atoi(claimed) : 13000); });
}

DRIVER int cuDeviceGetCount(int* count) {
    return call(__func__, NEEDS_INIT, [&] { put(count, 1); });
}

DRIVER int cuDeviceGet(int* device, int ordinal) {
    return call(__func__, NEEDS_INIT, [&] { check_device(ordinal), put(device, 0); });
}

DRIVER int cuDeviceGetName(char* name, int size, int device) {
    return describe(__func__, name, size, device, "Simulated GPU");
}

DRIVER int cuDeviceGetPCIBusId(char* id, int size, int device) {
    return describe(__func__, id, size, device, "ffff:ff:00.0");
}

DRIVER int cuDeviceGetUuid_v2(char* uuid, int device) {
    return describe(__func__, uuid, 16, device, "simulated-gpu-0");
}

DRIVER int cuDeviceGetUuid(char* uuid, int device) {
    return describe(__func__, uuid, 16, device, "simulated-gpu-0");
}

DRIVER int cuDeviceTotalMem_v2(size_t* bytes, int device) {
    return call(__func__, NEEDS_INIT, [&] { check_device(device), put(bytes, DEVICE_BYTES); });
}

DRIVER int cuDeviceGetAttribute(int* value, int attribute, int device) {
    return call(__func__, NEEDS_INIT, [&] {
        check_device(device);
        put(value, attribute_value(attribute));
    });
}

DRIVER int cuDevicePrimaryCtxRetain(void** context, int device) {
    return call(__func__, NEEDS_INIT, [&] {
        check_device(device);
        put(context, &primary);
        ++live("context_retains");
    });
}

DRIVER int cuDevicePrimaryCtxRelease_v2(int device) {
    return call(__func__, RELEASES, [&] {
        check_device(device);
        require(is_alive(&primary), INVALID_CONTEXT);
        --live("context_retains");
    });
}

DRIVER int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
    return call(__func__, NEEDS_INIT, [&] {
        check_device(device);
        put(flags, 0), put(active, is_alive(&primary));
    });
}

// A created context shares the primary one's state. It serves as "the caller's own context".
DRIVER int cuCtxCreate_v2(void** context, unsigned, int device) {
    return call(__func__, NEEDS_INIT, [&] {
        check_device(device);
        put(context, created.add(std::make_shared<Context>()));
        push(*context);
    });
}

DRIVER int cuCtxDestroy_v2(void* context) {
    return call(__func__, RELEASES, [&] {
        created.remove(context);
        if (depth && stack[depth - 1] == context) --depth;
    });
}

DRIVER int cuCtxPushCurrent_v2(void* context) {
    return call(__func__, NEEDS_INIT, [&] { push(context); });
}

DRIVER int cuCtxPopCurrent_v2(void** context) {
    return call(__func__, RELEASES, [&] {
        require(depth > 0, INVALID_CONTEXT);
        --depth;
        if (context) *context = stack[depth];
    });
}

DRIVER int cuCtxGetCurrent(void** context) {
    return call(__func__, NEEDS_INIT, [&] { put(context, depth ? stack[depth - 1] : nullptr); });
}

DRIVER int cuCtxSetCurrent(void* context) {
    return call(__func__, NEEDS_INIT, [&] {
        require(!context || is_alive(context), INVALID_CONTEXT);
        if (depth) --depth;
        if (context) push(context);
    });
}

DRIVER int cuCtxGetDevice(int* device) {
    return call(__func__, NEEDS_CONTEXT, [&] { put(device, 0); });
}

DRIVER int cuCtxSynchronize() {
    return call(__func__, ON_GPU | UNSAFE_IN_CAPTURE, [&] {
        wait_for_all_streams();
        throw_if_sticky();
    });
}

}  // namespace simgpu
