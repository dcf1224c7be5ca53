// Device memory that other processes can map: CUDA IPC, and the cuMemMap family.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "driver.h"

namespace simgpu {
namespace {

constexpr size_t GRANULARITY = 2 << 20;
constexpr int POSIX_DESCRIPTOR = 1;

struct Properties {
    int type, handle_types, location_type, device;
    uint64_t unused[2];
};

struct Allocation {
    int file;
    size_t size;
    unsigned handle_types;
    unsigned references = 1;

    ~Allocation() { close(file); }
};

auto& allocations = forever<Handles<Allocation>>();
auto& reservations = forever<std::map<uintptr_t, size_t>>();

struct stat status_of(int file) {
    struct stat status;
    require(fstat(file, &status) == 0);
    return status;
}

// Maps the file as device memory, at `address` unless that is 0.
uintptr_t map_file(uintptr_t address, size_t size, int file) {
    void* start = mmap(reinterpret_cast<void*>(address), size, PROT_READ | PROT_WRITE,
                       MAP_SHARED | (address ? MAP_FIXED : 0), file, 0);
    require(start != MAP_FAILED, OUT_OF_MEMORY);
    hide_from_host(uintptr_t(start), size);
    return uintptr_t(start);
}

uintptr_t map_nothing(uintptr_t address, size_t size) {
    void* start = mmap(reinterpret_cast<void*>(address), size, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
    require(start != MAP_FAILED, OUT_OF_MEMORY);
    return uintptr_t(start);
}

// An allocation gets its file only when it is exported, so that others cost no descriptor.
void move_into_file(Region& region) {
    int file = new_file(region.size);
    DeviceAccess access;
    for (size_t done = 0; done < region.size;) {
        ssize_t written = write(file, reinterpret_cast<char*>(region.start) + done, region.size - done);
        require(written > 0, OUT_OF_MEMORY);
        done += written;
    }
    map_file(region.start, region.size, file);
    region.file = file;
}

Region& region_of_kind(uintptr_t address, Kind kind) {
    Region* region = find_region(address);
    require(region && region->kind == kind);
    return *region;
}

void* add_allocation(int file, size_t size, unsigned handle_types) {
    ++live("handles");
    return allocations.add(std::shared_ptr<Allocation>(new Allocation{file, size, handle_types}));
}

}  // namespace

int new_file(size_t size) {
    int file = memfd_create("simgpu", MFD_CLOEXEC);
    require(file >= 0 && ftruncate(file, size) == 0, OUT_OF_MEMORY);
    return file;
}

IpcHandle handle_of(int file) {
    struct stat status = status_of(file);
    return {uint64_t(getpid()), uint64_t(file), status.st_ino, uint64_t(status.st_size), {}};
}

int open_handle(const IpcHandle& handle) {
    require(handle.process != uint64_t(getpid()), INVALID_CONTEXT);
    auto path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
    struct stat status;
    require(!stat(path.c_str(), &status) && status.st_ino == handle.inode, INVALID_HANDLE);
    int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    require(file >= 0, OPERATING_SYSTEM);
    return file;
}

std::pair<uintptr_t, size_t> reservation_of(const Region& mapping) {
    auto after = reservations.upper_bound(mapping.start);
    require(after != reservations.begin());
    return *--after;
}

unsigned handle_types_of(const Region& mapping) {
    return static_cast<Allocation*>(mapping.allocation.get())->handle_types;
}

DRIVER int cuIpcGetMemHandle(IpcHandle* handle, uintptr_t address) {
    return call(__func__, ON_GPU, [&] {
        if (region_of_kind(address, Kind::DEVICE).file < 0) wait_for_all_streams();
        Region& region = region_of_kind(address, Kind::DEVICE);
        if (region.file < 0) move_into_file(region);
        put(handle, handle_of(region.file));
    });
}

DRIVER int cuIpcOpenMemHandle_v2(uintptr_t* address, IpcHandle handle, unsigned flags) {
    return call(__func__, ON_GPU, [&] {
        require(address && flags <= 1);
        Allocation opened{open_handle(handle), handle.size, 0};
        *address = map_file(0, opened.size, opened.file);
        add_region({*address, opened.size, Kind::IMPORTED});
    });
}

DRIVER int cuIpcCloseMemHandle(uintptr_t address) {
    return call(__func__, ON_GPU | RELEASES, [&] { remove_region(address, Kind::IMPORTED); });
}

DRIVER int cuMemGetAllocationGranularity(size_t* granularity, const Properties* properties, int) {
    return call(__func__, NEEDS_INIT, [&] { require(properties), put(granularity, GRANULARITY); });
}

DRIVER int cuMemCreate(void** handle, size_t size, const Properties* properties, uint64_t flags) {
    return call(__func__, TOUCHES_GPU, [&] {
        require(handle && properties && !flags && size && size % GRANULARITY == 0);
        require(properties->type == 1 && properties->location_type == 1);
        *handle = add_allocation(new_file(size), size, properties->handle_types);
    });
}

DRIVER int cuMemRetainAllocationHandle(void** handle, uintptr_t address) {
    return call(__func__, NEEDS_INIT, [&] {
        auto& mapped = region_of_kind(address, Kind::MAPPED).allocation;
        auto allocation = std::static_pointer_cast<Allocation>(mapped);
        put(handle, allocations.add(allocation));
        ++allocation->references, ++live("handles");
    });
}

DRIVER int cuMemRelease(void* handle) {
    return call(__func__, RELEASES, [&] {
        if (!--allocations.get(handle)->references) allocations.remove(handle);
        --live("handles");
    });
}

DRIVER int cuMemGetAllocationPropertiesFromHandle(Properties* properties, void* handle) {
    return call(__func__, NEEDS_INIT, [&] {
        put(properties, Properties{1, int(allocations.get(handle)->handle_types), 1, 0, {}});
    });
}

DRIVER int cuMemExportToShareableHandle(int* descriptor, void* handle, int type, uint64_t flags) {
    return call(__func__, NEEDS_INIT, [&] {
        auto allocation = allocations.get(handle);
        require(!flags && type == POSIX_DESCRIPTOR && (allocation->handle_types & type));
        put(descriptor, fcntl(allocation->file, F_DUPFD_CLOEXEC, 0));
        require(*descriptor >= 0, OPERATING_SYSTEM);
    });
}

DRIVER int cuMemImportFromShareableHandle(void** handle, intptr_t descriptor, int type) {
    return call(__func__, NEEDS_INIT, [&] {
        require(handle && type == POSIX_DESCRIPTOR);
        size_t size = status_of(descriptor).st_size;
        *handle = add_allocation(fcntl(descriptor, F_DUPFD_CLOEXEC, 0), size, type);
    });
}

DRIVER int cuMemAddressReserve(uintptr_t* address, size_t size, size_t, uintptr_t, uint64_t flags) {
    return call(__func__, NEEDS_INIT, [&] {
        require(address && !flags && size && size % GRANULARITY == 0);
        reservations[*address = map_nothing(0, size)] = size;
        ++live("reservations");
    });
}

DRIVER int cuMemAddressFree(uintptr_t address, size_t size) {
    return call(__func__, RELEASES, [&] {
        require(reservations.count(address) && reservations[address] == size && !find_region(address));
        reservations.erase(address), --live("reservations");
        munmap(reinterpret_cast<void*>(address), size);
    });
}

DRIVER int cuMemMap(uintptr_t address, size_t size, size_t offset, void* handle, uint64_t flags) {
    return call(__func__, TOUCHES_GPU, [&] {
        auto allocation = allocations.get(handle);
        Region region{address, size, Kind::MAPPED, 0, -1, allocation, false};
        auto [start, reserved] = reservation_of(region);
        require(!flags && region.end() <= start + reserved && !find_region(address));
        require(!offset && size == allocation->size, NOT_SUPPORTED);
        map_file(address, size, allocation->file);
        add_region(region);
    });
}

DRIVER int cuMemSetAccess(uintptr_t address, size_t size, const int (*access)[3], size_t count) {
    return call(__func__, TOUCHES_GPU, [&] {
        require(access && count);
        for (uintptr_t end = address + size; address < end;) {
            Region& region = region_of_kind(address, Kind::MAPPED);
            region.accessible = access[0][2] != 0;
            address = region.end();
        }
    });
}

DRIVER int cuMemUnmap(uintptr_t address, size_t size) {
    return call(__func__, RELEASES, [&] {
        for (uintptr_t end = address + size; address < end;) {
            size_t mapped = region_of_kind(address, Kind::MAPPED).size;
            remove_region(address, Kind::MAPPED);
            address = map_nothing(address, mapped) + mapped;
        }
    });
}

}  // namespace simgpu
