// Stands in for the engine of server.cpp, and knows nothing of kvferry. It uses CUDA's driver API; memory from
// cudaMalloc and a cudaStream_t are passed to kvferry in just the same way.

#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

constexpr uint32_t layers = 8, tokens = 16, heads = 4, dim = 64;
constexpr int threads = 4, requests_per_thread = 3, blocks_per_request = 4;
constexpr uint64_t gpu_blocks = threads * 2 * blocks_per_request;
/// The keys, or the values, of one block in one layer.
constexpr size_t page_elements = tokens * heads * dim, page_bytes = page_elements * sizeof(uint16_t);
constexpr size_t layer_bytes = 2 * gpu_blocks * page_bytes;
constexpr size_t pages_per_request = layers * 2 * blocks_per_request;

inline void cuda(CUresult result) {
    if (result == CUDA_SUCCESS) return;
    const char *name = "an unknown CUDA error";
    cuGetErrorName(result, &name);
    throw std::runtime_error(name);
}

/// What the model computes for one page of a request: every page differs.
inline uint16_t page_value(int request, size_t page) { return uint16_t(1 + request * pages_per_request + page); }

/// One allocation a layer, one stream, and the model's "kernels".
class Engine {
public:
    Engine() {
        cuda(cuInit(0));
        cuda(cuDeviceGet(&device_, 0));
        cuda(cuDevicePrimaryCtxRetain(&context_, device_));
        enter();
        cuda(cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING));
        for (CUdeviceptr &layer : layers_) cuda(cuMemAlloc(&layer, layer_bytes));
        cuda(cuMemAllocHost(reinterpret_cast<void **>(&outputs_), threads * pages_per_request * page_bytes));
    }
    Engine(const Engine &) = delete;
    ~Engine() {
        cuStreamSynchronize(stream_);
        cuMemFreeHost(outputs_);
        for (const CUdeviceptr layer : layers_) cuMemFree(layer);
        cuStreamDestroy(stream_);
        cuDevicePrimaryCtxRelease(device_);
    }

    void enter() const { cuda(cuCtxSetCurrent(context_)); }
    CUstream stream() const { return stream_; }

    std::vector<void *> pointers() const {
        std::vector<void *> all;
        for (const CUdeviceptr layer : layers_) all.push_back(reinterpret_cast<void *>(layer));
        return all;
    }

    /// Queues the writes of one layer.
    void prefill(int request, uint32_t layer, const std::vector<int> &blocks) const {
        each_page(layer, blocks, [&](size_t page, CUdeviceptr address) {
            cuda(cuMemsetD16Async(address, page_value(request, page), page_elements, stream_));
        });
    }

    /// Queues the reads of one layer, into the thread's output.
    void decode(int thread, uint32_t layer, const std::vector<int> &blocks) const {
        each_page(layer, blocks, [&](size_t page, CUdeviceptr address) {
            cuda(cuMemcpyDtoHAsync(output(thread, page), address, page_bytes, stream_));
        });
    }

    /// Waits for the stream, and counts the elements that decode read wrongly.
    size_t count_wrong(int thread, int request) const {
        cuda(cuStreamSynchronize(stream_));
        size_t right = 0;
        for (size_t page = 0; page < pages_per_request; page++)
            right += size_t(std::count(output(thread, page), output(thread, page + 1), page_value(request, page)));
        return pages_per_request * page_elements - right;
    }

private:
    uint16_t *output(int thread, size_t page) const {
        return outputs_ + (thread * pages_per_request + page) * page_elements;
    }

    template <class Visit>
    void each_page(uint32_t layer, const std::vector<int> &blocks, Visit visit) const {
        size_t page = layer * 2 * blocks.size();
        for (size_t kv = 0; kv < 2; kv++)
            for (const int block : blocks) visit(page++, layers_[layer] + (kv * gpu_blocks + block) * page_bytes);
    }

    CUdevice device_{};
    CUcontext context_{};
    CUstream stream_{};
    CUdeviceptr layers_[layers]{};
    uint16_t *outputs_{};
};
