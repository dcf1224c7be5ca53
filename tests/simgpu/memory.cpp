// Allocations, registrations, and what the driver knows about a pointer.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "driver.h"

namespace simgpu {
namespace {

auto& regions = forever<std::map<uintptr_t, Region>>();
uint64_t last_id = 0;

// Device pages carry a protection key that only a stream's thread holds, and only for one step.
// Where the processor has no such keys this is -1, and the pages are open to all.
const int device_key = pkey_alloc(0, PKEY_DISABLE_ACCESS);

// Fresh device memory is not zero. Only its start is filled, so that huge caches stay sparse.
constexpr size_t GARBAGE_BYTES = 1 << 20;
// Left after each allocation, so that an overrun does not land in other valid memory.
constexpr size_t GAP_BYTES = 64 << 10;

void count(const Region& region, int change) {
    static const char* const names[] = {"device_allocations", "host_allocations", "registrations",
                                        "imports", "mappings"};
    live(names[int(region.kind)]) += change;
    if (region.kind == Kind::DEVICE) live("device_bytes") += change * int64_t(region.size);
}

uintptr_t allocate(size_t size, Kind kind, unsigned flags) {
    require(size > 0);
    size_t room = DEVICE_BYTES - (kind == Kind::DEVICE ? live("device_bytes") : 0);
    require(size <= room, OUT_OF_MEMORY);
    void* start = mmap(nullptr, size + GAP_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(start != MAP_FAILED, OUT_OF_MEMORY);
    memset(start, 0xA5, std::min(size, GARBAGE_BYTES));
    if (kind == Kind::DEVICE) hide_from_host(uintptr_t(start), size);
    add_region({uintptr_t(start), size, kind, flags});
    return uintptr_t(start);
}

void get_attribute(void* out, int attribute, uintptr_t address) {
    require(out != nullptr);
    static const Region unknown{0, 0, Kind::REGISTERED};
    const Region* found = find_region(address);
    const Region& region = found ? *found : unknown;
    bool mapped = region.kind == Kind::MAPPED;
    auto range = mapped ? reservation_of(region) : std::pair(region.start, region.size);
    auto narrow = [&](int value) { memcpy(out, &value, sizeof value); };
    auto wide = [&](uint64_t value) { memcpy(out, &value, sizeof value); };
    switch (attribute) {
    case 1: return wide(found && !mapped ? uintptr_t(primary_context()) : 0);
    case 2: return narrow(!found ? 0 : region.on_device() ? 2 : 1);  // memory type
    case 3: return wide(found && region.accessible ? address : 0);   // device pointer
    case 4: return wide(region.on_device() ? 0 : address);           // host pointer
    case 7: return wide(region.id);
    case 6: case 8: return narrow(0);                                // synchronous copies; managed
    case 9: return narrow(found ? 0 : -2);                           // device ordinal
    case 10: return narrow(region.kind == Kind::DEVICE);             // fit for cuIpcGetMemHandle
    // The real driver leaves the range alone for a pointer that it does not know.
    case 11: return found ? wide(range.first) : void();
    case 12: return found ? wide(range.second) : void();
    case 13: return narrow(found != nullptr);                        // mapped
    case 14: return wide(mapped ? handle_types_of(region) : 0);
    case 16: return narrow(found && region.accessible ? 3 : 0);      // access flags
    case 17: return wide(0);                                         // memory pool
    case 18: return wide(region.size);
    case 19: return wide(region.start);
    }
    throw INVALID_VALUE;
}

const Region& host_region(const void* address) {
    const Region* region = find_region(uintptr_t(address));
    require(region && !region->on_device());
    return *region;
}

}  // namespace

DeviceAccess::DeviceAccess() {
    if (device_key >= 0) pkey_set(device_key, 0);
}

DeviceAccess::~DeviceAccess() {
    if (device_key >= 0) pkey_set(device_key, PKEY_DISABLE_ACCESS);
}

void hide_from_host(uintptr_t start, size_t size) {
    pkey_mprotect(reinterpret_cast<void*>(start), size, PROT_READ | PROT_WRITE, device_key);
}

Region* find_region(uintptr_t address) {
    auto after = regions.upper_bound(address);
    if (after == regions.begin()) return nullptr;
    Region& region = std::prev(after)->second;
    return address < region.end() ? &region : nullptr;
}

uintptr_t reachable_end(uintptr_t address) {
    uintptr_t end = 0;
    for (Region* next; (next = find_region(address)) && next->accessible; address = end) {
        if (end && next->kind != Kind::MAPPED) break;
        end = next->end();
        if (next->kind != Kind::MAPPED) break;
    }
    return end;
}

void add_region(Region region) {
    region.id = ++last_id;
    count(region, 1);
    regions.insert_or_assign(region.start, region);
}

void remove_region(uintptr_t start, Kind kind, Result if_absent) {
    // As with the real driver, giving memory back waits for everything that is queued.
    wait_for_all_streams();
    auto found = regions.find(start);
    require(found != regions.end() && found->second.kind == kind, if_absent);
    const Region& region = found->second;
    if (kind == Kind::IMPORTED) munmap(reinterpret_cast<void*>(start), region.size);
    if (kind == Kind::DEVICE || kind == Kind::PINNED)
        munmap(reinterpret_cast<void*>(start), region.size + GAP_BYTES);
    if (region.file >= 0) close(region.file);
    count(region, -1);
    regions.erase(found);
}

constexpr unsigned ALLOCATES = ON_GPU | UNSAFE_IN_CAPTURE;

DRIVER int cuMemGetInfo_v2(size_t* available, size_t* total) {
    return call(__func__, ON_GPU, [&] {
        put(available, DEVICE_BYTES - live("device_bytes")), put(total, DEVICE_BYTES);
    });
}

DRIVER int cuMemAlloc_v2(uintptr_t* address, size_t size) {
    return call(__func__, ALLOCATES, [&] { put(address, allocate(size, Kind::DEVICE, 0)); });
}

DRIVER int cuMemFree_v2(uintptr_t address) {
    return call(__func__, ALLOCATES | RELEASES, [&] {
        if (address) remove_region(address, Kind::DEVICE);
    });
}

DRIVER int cuMemHostAlloc(void** address, size_t size, unsigned flags) {
    return call(__func__, ALLOCATES, [&] {
        require(flags < 8);
        put(address, allocate(size, Kind::PINNED, flags));
    });
}

DRIVER int cuMemAllocHost_v2(void** address, size_t size) {
    return call(__func__, ALLOCATES, [&] { put(address, allocate(size, Kind::PINNED, 0)); });
}

DRIVER int cuMemFreeHost(void* address) {
    return call(__func__, ALLOCATES | RELEASES, [&] {
        if (address) remove_region(uintptr_t(address), Kind::PINNED);
    });
}

DRIVER int cuMemHostRegister_v2(void* address, size_t size, unsigned flags) {
    return call(__func__, ALLOCATES, [&] {
        uintptr_t start = uintptr_t(address), page = start & -uintptr_t(getpagesize());
        require(address && size && start + size > start && flags < 16);
        require(msync(reinterpret_cast<void*>(page), start + size - page, MS_ASYNC) == 0);
        auto after = regions.lower_bound(start + size);
        if (after != regions.begin() && (--after)->second.end() > start)
            throw after->second.kind == Kind::REGISTERED ? HOST_MEMORY_ALREADY_REGISTERED
                                                         : INVALID_VALUE;
        add_region({start, size, Kind::REGISTERED, flags});
    });
}

DRIVER int cuMemHostUnregister(void* address) {
    return call(__func__, ALLOCATES | RELEASES, [&] {
        remove_region(uintptr_t(address), Kind::REGISTERED, HOST_MEMORY_NOT_REGISTERED);
    });
}

DRIVER int cuMemHostGetDevicePointer_v2(uintptr_t* device, void* host, unsigned flags) {
    return call(__func__, ON_GPU, [&] { require(!flags), host_region(host), put(device, host); });
}

DRIVER int cuMemHostGetFlags(unsigned* flags, void* host) {
    return call(__func__, ON_GPU, [&] { put(flags, host_region(host).flags); });
}

DRIVER int cuMemGetAddressRange_v2(uintptr_t* start, size_t* size, uintptr_t address) {
    return call(__func__, ON_GPU, [&] {
        const Region* region = find_region(address);
        require(region, NOT_FOUND);
        if (start) *start = region->start;
        if (size) *size = region->size;
    });
}

DRIVER int cuPointerGetAttribute(void* out, int attribute, uintptr_t address) {
    return call(__func__, NEEDS_INIT, [&] {
        require(find_region(address));
        get_attribute(out, attribute, address);
    });
}

DRIVER int cuPointerGetAttributes(unsigned count, int* attributes, void** out, uintptr_t address) {
    return call(__func__, NEEDS_INIT, [&] {
        require(count && attributes && out);
        for (unsigned i = 0; i < count; ++i) get_attribute(out[i], attributes[i], address);
    });
}

}  // namespace simgpu
