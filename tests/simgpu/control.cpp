// The gate in front of every driver call, and the controls that tests have over it.
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <set>
#include <sstream>
#include <string_view>
#include <utility>

#include "driver.h"
#include "simgpu.h"

namespace simgpu {

DriverLock driver_lock;
uint64_t widest_grid = 0;
Result sticky_error = SUCCESS;
bool initialized = false;
thread_local bool in_callback = false;

namespace {

struct Fault {
    std::string function;
    uint64_t calls_left = 0;
    Result code = SUCCESS;
    int aftermath = SIMGPU_ONCE;
    bool happened = false;
};

auto& fault = forever<Fault>();
auto& calls = forever<std::map<std::string_view, uint64_t>>();
thread_local uint64_t calls_of_this_thread = 0;
auto& counts = *new std::map<std::string, int64_t>{
    {"device_allocations", 0}, {"device_bytes", 0}, {"host_allocations", 0}, {"registrations", 0},
    {"imports", 0},            {"mappings", 0},     {"events", 0},           {"streams", 0},
    {"modules", 0},            {"graphs", 0},       {"user_objects", 0},     {"context_retains", 0},
    {"handles", 0},            {"reservations", 0}};
bool forked = false;
// The function of this thread's last call, if that was a query of unfinished work.
thread_local std::string_view spinning_on;
const bool tracing = getenv("KVFERRY_SIMGPU_TRACE") != nullptr;

std::string_view without_version(std::string_view name) { return name.substr(0, name.find('_')); }

Result injected_error(std::string_view name) {
    if (!fault.calls_left || !(fault.function.empty() || fault.function == name)) return SUCCESS;
    if (--fault.calls_left) return SUCCESS;
    fault.happened = true;
    if (fault.aftermath != SIMGPU_ONCE) sticky_error = fault.code;
    return fault.code;
}

Result attempt(std::string_view name, unsigned rules, const std::function<void()>& body) {
    calls[name] += name != spinning_on;
    calls_of_this_thread++;
    Result error = name == spinning_on ? SUCCESS : injected_error(name);
    bool stopped = fault.happened && fault.aftermath == SIMGPU_STOPPED;
    if (!error && (stopped || (rules & TOUCHES_GPU))) error = sticky_error;
    if (error && !(rules & RELEASES)) return error;
    try {
        require(!in_callback, NOT_PERMITTED);
        require(initialized || (rules & ANY_TIME), NOT_INITIALIZED);
        require(has_current_context() || stopped || !(rules & NEEDS_CONTEXT), INVALID_CONTEXT);
        if (rules & UNSAFE_IN_CAPTURE) check_unsafe_call();
        body();
    } catch (Result thrown) {
        if (!error) error = thrown;
    } catch (const std::exception&) {
        error = OUT_OF_MEMORY;
    }
    return error;
}

// The dynamic linker passes over a symbol whose value is 0, so this is how an older driver looks.
void hide_symbol(void* library, const std::string& name) {
    Dl_info info;
    void* entry = nullptr;
    void* function = dlsym(library, name.c_str());
    if (!function || !dladdr1(function, &info, &entry, RTLD_DL_SYMENT) || !entry) return;
    auto* value = &static_cast<ElfW(Sym)*>(entry)->st_value;
    auto* page = reinterpret_cast<void*>(uintptr_t(value) & -uintptr_t(getpagesize()));
    if (mprotect(page, 1, PROT_READ | PROT_WRITE | PROT_EXEC)) abort();
    *value = 0;
}

__attribute__((constructor)) void on_load() {
    pthread_atfork(nullptr, nullptr, [] { forked = initialized; });
    const char* hidden = getenv("KVFERRY_SIMGPU_HIDE");
    std::istringstream names(hidden ? hidden : "");
    for (std::string name; std::getline(names, name, ',');)
        hide_symbol(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
}

const char* name_of(int code) {
    switch (code) {
    case SUCCESS: return "CUDA_SUCCESS";
#define X(name, value) \
    case value: return "CUDA_ERROR_" #name;
        SIMGPU_RESULTS(X)
#undef X
    }
    return nullptr;
}

}  // namespace

void DriverLock::lock() {
    thread_local const int self = gettid();
    mutex.lock(), holder = self;
}

int call(const char* name, unsigned rules, const std::function<void()>& body) {
    if (forked) return NOT_INITIALIZED;
    std::lock_guard guard(driver_lock);
    Result result = attempt(without_version(name), rules, body);
    spinning_on = result == NOT_READY ? without_version(name) : "";
    if (tracing) fprintf(stderr, "simgpu: [%d] %s -> %d\n", int(gettid()), name, result);
    return result;
}

int64_t& live(const std::string& kind) { return counts.at(kind); }

DRIVER int cuGetErrorName(int code, const char** name) {
    return name && (*name = name_of(code)) ? SUCCESS : INVALID_VALUE;
}

DRIVER int cuGetErrorString(int code, const char** text) {
    if (!text || !(*text = name_of(code))) return INVALID_VALUE;
    *text = code == OUT_OF_MEMORY ? "out of memory" : "an error of the simulated driver";
    return SUCCESS;
}

DRIVER void simgpu_fail(const char* function, uint64_t nth, int code, int aftermath) {
    std::lock_guard guard(driver_lock);
    fault = {std::string(without_version(function ? function : "")), nth, Result(code), aftermath};
}

DRIVER int simgpu_recover() {
    std::lock_guard guard(driver_lock);
    // What was queued in a ruined context must never run.
    if (sticky_error) wait_for_all_streams();
    sticky_error = SUCCESS;
    return std::exchange(fault, {}).happened;
}

DRIVER uint64_t simgpu_calls(const char* function) {
    std::lock_guard guard(driver_lock);
    uint64_t total = 0;
    for (auto [name, count] : calls)
        if (!function || name == without_version(function)) total += count;
    return total;
}

DRIVER uint64_t simgpu_calls_of_this_thread() { return calls_of_this_thread; }

DRIVER const char* simgpu_function(uint64_t index) {
    static auto& names = forever<std::set<std::string>>();
    std::lock_guard guard(driver_lock);
    if (index >= calls.size()) return nullptr;
    return names.emplace(std::next(calls.begin(), index)->first).first->c_str();
}

DRIVER int simgpu_busy_thread() { return driver_lock.holder; }

DRIVER uint64_t simgpu_widest_grid() {
    std::lock_guard guard(driver_lock);
    return std::exchange(widest_grid, 0);
}

DRIVER int64_t simgpu_live(const char* kind) {
    std::lock_guard guard(driver_lock);
    return kind && counts.count(kind) ? counts[kind] : -1;
}

}  // namespace simgpu
