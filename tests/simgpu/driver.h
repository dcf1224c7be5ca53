// What the parts of the simulated CUDA driver share. docs/development.md describes the whole.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#define DRIVER extern "C" __attribute__((visibility("default")))

namespace simgpu {

#define SIMGPU_RESULTS(X)                                                                       \
    X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(DEINITIALIZED, 4)           \
    X(NO_DEVICE, 100) X(INVALID_DEVICE, 101) X(INVALID_IMAGE, 200) X(INVALID_CONTEXT, 201)      \
    X(INVALID_PTX, 218) X(ECC_UNCORRECTABLE, 214) X(UNSUPPORTED_PTX_VERSION, 222)               \
    X(OPERATING_SYSTEM, 304) X(INVALID_HANDLE, 400) X(ILLEGAL_STATE, 401) X(NOT_FOUND, 500)     \
    X(NOT_READY, 600) X(ILLEGAL_ADDRESS, 700) X(LAUNCH_OUT_OF_RESOURCES, 701)                   \
    X(HOST_MEMORY_ALREADY_REGISTERED, 712) X(HOST_MEMORY_NOT_REGISTERED, 713)                   \
    X(MISALIGNED_ADDRESS, 716) X(LAUNCH_FAILED, 719) X(NOT_PERMITTED, 800)                      \
    X(NOT_SUPPORTED, 801) X(STREAM_CAPTURE_UNSUPPORTED, 900) X(STREAM_CAPTURE_INVALIDATED, 901) \
    X(STREAM_CAPTURE_MERGE, 902) X(STREAM_CAPTURE_UNMATCHED, 903)                               \
    X(STREAM_CAPTURE_UNJOINED, 904) X(STREAM_CAPTURE_ISOLATION, 905)                            \
    X(STREAM_CAPTURE_IMPLICIT, 906) X(CAPTURED_EVENT, 907) X(STREAM_CAPTURE_WRONG_THREAD, 908)  \
    X(UNKNOWN, 999)

// Thrown inside a driver call, and returned from it.
enum Result : int {
    SUCCESS = 0,
#define X(name, code) name = code,
    SIMGPU_RESULTS(X)
#undef X
};

inline void require(bool holds, Result otherwise = INVALID_VALUE) {
    if (!holds) throw otherwise;
}

template <class T, class V>
void put(T* out, V value) {
    require(out != nullptr);
    *out = T(value);
}

// Like the real driver, this one may be called while the process exits, so its state is never
// destroyed.
template <class T>
T& forever() {
    return *new T();
}

// Checks that a handle is one that was handed out and not yet destroyed.
template <class T>
struct Handles {
    std::map<const void*, std::shared_ptr<T>> live;

    void* add(std::shared_ptr<T> object) { return (live[object.get()] = object).get(); }
    std::shared_ptr<T> get(const void* handle) const {
        auto found = live.find(handle);
        require(found != live.end(), INVALID_HANDLE);
        return found->second;
    }
    std::shared_ptr<T> remove(const void* handle) {
        auto object = get(handle);
        live.erase(handle);
        return object;
    }
};

// control.cpp

// Guards all of the driver's state. It is held in every call, except while that call waits.
struct DriverLock {
    std::mutex mutex;
    // The id of the thread that has it, or 0.
    std::atomic<int> holder = 0;

    void lock();
    void unlock() { holder = 0, mutex.unlock(); }
};
extern DriverLock driver_lock;
// The error that has ruined the context, if any.
extern Result sticky_error;
extern bool initialized;
extern thread_local bool in_callback;

enum Rule : unsigned {
    NEEDS_INIT = 0,
    ANY_TIME = 1,
    NEEDS_CONTEXT = 2,
    // Returns the sticky error.
    TOUCHES_GPU = 4,
    // Does its work even when it reports an injected or sticky error, so that leaks can be counted.
    RELEASES = 8,
    // Forbidden during a stream capture, unless the thread's capture mode allows it.
    UNSAFE_IN_CAPTURE = 16,
    ON_GPU = NEEDS_CONTEXT | TOUCHES_GPU,
};

// The gate that every driver function goes through.
int call(const char* name, unsigned rules, const std::function<void()>& body);

// The number of live objects of a kind, as simgpu_live reports it.
int64_t& live(const std::string& kind);

// The most thread blocks in one launch, as simgpu_widest_grid reports it.
extern uint64_t widest_grid;

// context.cpp

bool has_current_context();
void* primary_context();

// memory.cpp

constexpr uint64_t DEVICE_BYTES = uint64_t{16} << 30;

enum class Kind { DEVICE, PINNED, REGISTERED, IMPORTED, MAPPED };

struct Region {
    uintptr_t start;
    size_t size;
    Kind kind;
    unsigned flags = 0;
    // The memory file behind a region that other processes can map.
    int file = -1;
    // For a mapping made by cuMemMap: its allocation, and whether cuMemSetAccess has opened it.
    std::shared_ptr<void> allocation{};
    bool accessible = true;
    uint64_t id = 0;

    bool on_device() const { return kind != Kind::PINNED && kind != Kind::REGISTERED; }
    uintptr_t end() const { return start + size; }
};

Region* find_region(uintptr_t address);
void add_region(Region region);
void remove_region(uintptr_t start, Kind kind, Result if_absent = INVALID_VALUE);
// The end of the memory that the GPU can reach without a break from `address`, or 0.
uintptr_t reachable_end(uintptr_t address);
void hide_from_host(uintptr_t start, size_t size);

// Lets this thread touch device memory while the object lives.
struct DeviceAccess {
    DeviceAccess();
    ~DeviceAccess();
};

// sharing.cpp

// How another process finds a memory file of this one.
struct IpcHandle {
    uint64_t process, file, inode, size, unused[4];
};

int new_file(size_t size);
IpcHandle handle_of(int file);
int open_handle(const IpcHandle& handle);

// The address range reserved around a mapping made by cuMemMap.
std::pair<uintptr_t, size_t> reservation_of(const Region& mapping);
unsigned handle_types_of(const Region& mapping);

// stream.cpp

// One step of a stream. It runs on the stream's thread, without the driver's lock.
using Work = std::function<Result()>;

struct Capture;

struct Stream {
    unsigned flags = 0;
    int priority = 0;
    uint64_t id = 0;
    std::deque<Work> queue;
    uint64_t queued = 0, done = 0;
    bool running = false, destroyed = false;
    std::condition_variable_any work_added, work_done;
    std::shared_ptr<Capture> capture;

    bool blocks_legacy() const { return !(flags & 1); }
};
using StreamPtr = std::shared_ptr<Stream>;

// A point in a stream.
struct Fence {
    StreamPtr stream;
    uint64_t position = 0;

    bool passed() const { return !stream || stream->done >= position; }
    // Gives up the driver's lock while it waits.
    void wait() const;
};

inline void* const LEGACY_STREAM = reinterpret_cast<void*>(1);
inline void* const PER_THREAD_STREAM = reinterpret_cast<void*>(2);

StreamPtr find_stream(void* handle);
bool is_legacy(const StreamPtr& stream);
// Queues the work, or adds it to the stream's capture, in which case the fence has passed.
Fence submit(const StreamPtr& stream, Work work);
Fence submit_wait(const StreamPtr& stream, Fence fence);
Fence end_of(const StreamPtr& stream);
void wait_for_all_streams();
void throw_if_sticky();

// graph.cpp

// For each stream of a capture, how many of its steps come before some point.
using Progress = std::map<Stream*, uint64_t>;

struct Graph {
    // In the order of capture, which respects every dependency.
    std::vector<Work> steps;
    std::vector<std::shared_ptr<void>> user_objects;
};

struct Capture {
    uint64_t id;
    int mode;
    std::thread::id thread;
    Stream* origin;
    std::shared_ptr<Graph> graph;
    std::map<StreamPtr, Progress> members;
    bool invalidated = false, ended = false;

    void add(const StreamPtr& stream, Work work);
    void join(const StreamPtr& stream, const Progress& seen);
    [[noreturn]] void spoil(Result why);
};

void check_unsafe_call();
void check_legacy_use();

// threads.cpp

constexpr unsigned MAX_THREADS = 1024;

struct Launch {
    std::string name;
    void (*kernel)(const void*);
    unsigned grid[3], block[3];
    std::vector<unsigned char> parameter;
};

Result run_kernel(const Launch& launch);

}  // namespace simgpu
