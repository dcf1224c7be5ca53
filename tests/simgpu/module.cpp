// Modules and launches. The PTX gives a kernel's limits; its code is the host build of its source.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "driver.h"

namespace simgpu {
namespace {

constexpr size_t MAX_PARAMETER_BYTES = 32764;

struct Function {
    std::string name;
    size_t parameter_bytes;
    unsigned max_threads;
    void (*kernel)(const void*);
};

using Module = std::map<std::string, std::shared_ptr<Function>>;

auto& modules = forever<Handles<Module>>();
auto& functions = forever<Handles<Function>>();

unsigned long number_after(std::string_view text, std::string_view mark, unsigned long if_absent) {
    size_t at = text.find(mark);
    return at == text.npos ? if_absent : strtoul(text.data() + at + mark.size(), nullptr, 10);
}

// `head` runs from the kernel's name to its body: "name(.param .b8 p[24]) .maxntid 256, 1, 1".
Function parse_entry(std::string_view head) {
    std::string name(head.substr(0, head.find('(')));
    void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    void* kernel = dlsym(self, ("simgpu_kernel_" + name).c_str());
    Function function{name, number_after(head, "[", 0),
                      unsigned(number_after(head, ".maxntid", MAX_THREADS)),
                      reinterpret_cast<void (*)(const void*)>(kernel)};
    require(function.parameter_bytes <= MAX_PARAMETER_BYTES, INVALID_PTX);
    return function;
}

int load(const char* caller, void** handle, const char* image) {
    return call(caller, ON_GPU | UNSAFE_IN_CAPTURE, [&] {
        require(handle && image);
        require(strstr(image, ".version"), INVALID_IMAGE);
        auto module = std::make_shared<Module>();
        while ((image = strstr(image, ".entry "))) {
            image += strlen(".entry ");
            Function function = parse_entry({image, strcspn(image, "{")});
            (*module)[function.name] = std::make_shared<Function>(function);
        }
        *handle = modules.add(module);
        ++live("modules");
    });
}

}  // namespace

DRIVER int cuModuleLoadData(void** handle, const char* image) {
    return load(__func__, handle, image);
}

DRIVER int cuModuleLoadDataEx(void** handle, const char* image, unsigned, int*, void**) {
    return load(__func__, handle, image);
}

DRIVER int cuModuleUnload(void* handle) {
    return call(__func__, ON_GPU | RELEASES, [&] {
        auto module = modules.remove(handle);
        for (auto& entry : *module) functions.live.erase(entry.second.get());
        --live("modules");
    });
}

DRIVER int cuModuleGetFunction(void** function, void* handle, const char* name) {
    return call(__func__, ON_GPU, [&] {
        Module& module = *modules.get(handle);
        require(function && name);
        require(module.count(name), NOT_FOUND);
        if (!module[name]->kernel) {
            fprintf(stderr, "simgpu: no host build of %s(const __grid_constant__ T p)\n", name);
            throw NOT_FOUND;
        }
        *function = functions.add(module[name]);
    });
}

DRIVER int cuFuncLoad(void* function) {
    return call(__func__, ON_GPU, [&] { functions.get(function); });
}

DRIVER int cuFuncSetAttribute(void* function, int, int) {
    return call(__func__, ON_GPU, [&] { functions.get(function); });
}

DRIVER int cuFuncGetAttribute(int* value, int attribute, void* function) {
    return call(__func__, ON_GPU, [&] {
        unsigned max_threads = functions.get(function)->max_threads;
        put(value, attribute == 0 ? max_threads : 0);
    });
}

DRIVER int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void* function, int threads,
                                                       size_t) {
    return call(__func__, ON_GPU, [&] {
        functions.get(function);
        require(threads > 0);
        put(blocks, MAX_THREADS / threads);
    });
}

DRIVER int cuLaunchKernel(void* handle, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                          unsigned by, unsigned bz, unsigned shared_bytes, void* stream,
                          unsigned char** parameters, void** extra) {
    return call(__func__, ON_GPU, [&] {
        auto function = functions.get(handle);
        uint64_t threads = uint64_t(bx) * by * bz;
        require(gx && gy && gz && gx <= INT32_MAX && gy <= 65535 && gz <= 65535);
        require(threads && threads <= function->max_threads);
        require(!shared_bytes && !extra, NOT_SUPPORTED);
        require(parameters && parameters[0]);
        Launch launch{function->name, function->kernel, {gx, gy, gz}, {bx, by, bz},
                      {parameters[0], parameters[0] + function->parameter_bytes}};
        widest_grid = std::max(widest_grid, uint64_t(gx) * gy * gz);
        submit(find_stream(stream), [launch = std::move(launch)] { return run_kernel(launch); });
    });
}

}  // namespace simgpu
