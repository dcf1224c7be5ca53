// kvferry inside an inference server.
//
// The engine owns its GPU memory and its stream. Each request thread prefills some blocks, offloads
// them to a pinned pool layer by layer as they are computed, and later restores them into other
// blocks, decoding each layer as soon as it has arrived. The engine uses CUDA's driver API; memory
// from cudaMalloc and a cudaStream_t are passed in just the same way.

#include <cuda.h>

#include <algorithm>
#include <future>
#include <iostream>

#include <kvferry.hpp>

namespace kf = kvferry;
using namespace std::chrono_literals;

namespace {

constexpr uint32_t layers = 8, tokens = 16, heads = 4, dim = 64;
constexpr int threads = 4, requests_per_thread = 3, blocks_per_request = 4;
constexpr uint64_t gpu_blocks = threads * 2 * blocks_per_request;
constexpr uint64_t pool_blocks = threads * requests_per_thread * blocks_per_request;
/// The keys, or the values, of one block in one layer.
constexpr size_t page_elements = tokens * heads * dim, page_bytes = page_elements * sizeof(uint16_t);
constexpr size_t layer_bytes = 2 * gpu_blocks * page_bytes;
constexpr size_t pages_per_request = layers * 2 * blocks_per_request;

void cuda(CUresult result) {
    if (result == CUDA_SUCCESS) return;
    const char *name = "an unknown CUDA error";
    cuGetErrorName(result, &name);
    throw std::runtime_error(name);
}

/// What the model computes for one page of a request: every page differs.
uint16_t page_value(int request, size_t page) { return uint16_t(1 + request * pages_per_request + page); }

/// The part that knows nothing of kvferry: one allocation a layer, one stream, and the model's "kernels".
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

/// The server's host tier. All request threads share it, with no lock.
class HostTier {
public:
    explicit HostTier(const Engine &engine) {
        kf::ContextOptions options;
        options.log = [](kf::LogLevel, std::string_view line) { std::cerr << "kvferry: " + std::string(line) + '\n'; };
        context_ = kf::Context::create(0, options);

        kf::Geometry geometry{gpu_blocks, layers, 2, tokens, heads, dim};
        const auto layout = kf::Layout::parse("layer / kv block token head dim", kf::Dtype::bf16, geometry);
        gpu_ = context_.borrow(layout, engine.pointers(), layer_bytes);
        geometry.blocks = pool_blocks;
        pool_ = context_.allocate(kf::Layout::parse("block layer kv head token dim", kf::Dtype::bf16, geometry),
                                  kf::Tier::pinned);
    }

    /// The engine's memory must outlive every transfer, on the way out of an exception too.
    ~HostTier() {
        try {
            context_.drain(10s);
        } catch (const kf::Error &error) {
            std::cerr << "the engine's memory cannot be freed: " << error.what() << '\n';
            std::_Exit(1);
        }
    }

    /// Each layer is a stage, which waits until the caller says that it is ready.
    kf::Transfer offload(const kf::Ids &blocks, const kf::Ids &saved) const {
        kf::TransferOptions options;
        options.held = true;
        options.label = "offload";
        const kf::Copy copy = kf::Copy(gpu_.blocks(blocks), pool_.blocks(saved)).by_layer();
        return context_.submit({copy}, kf::Order::none(), options);
    }

    /// A request is waiting, so this overtakes offloads. It follows whatever still reads the blocks.
    kf::Transfer restore(const kf::Ids &saved, const kf::Ids &blocks, CUstream stream) const {
        kf::TransferOptions options;
        options.priority = 1;
        options.label = "restore";
        const kf::Copy copy = kf::Copy(pool_.blocks(saved), gpu_.blocks(blocks)).by_layer();
        return context_.submit({copy}, kf::Order::after(stream), options);
    }

    uint64_t bytes_moved() const { return context_.counter(kf::Counter::bytes); }

private:
    kf::Context context_;
    kf::Cache gpu_, pool_;
};

/// Serves one thread's requests, and returns how many elements came back wrong.
size_t serve(const Engine &engine, const HostTier &tier, int thread) {
    engine.enter();
    // A real allocator hands out scattered blocks too.
    std::vector<int> first_blocks, later_blocks;
    for (int index = 0; index < blocks_per_request; index++) {
        first_blocks.push_back(2 * index * threads + thread);
        later_blocks.insert(later_blocks.begin(), (2 * index + 1) * threads + thread);
    }

    size_t wrong = 0;
    for (int request = thread; request < threads * requests_per_thread; request += threads) {
        const auto saved = kf::Ids::sequence(request * blocks_per_request, blocks_per_request);

        const auto offload = tier.offload(first_blocks, saved);
        for (uint32_t layer = 0; layer < layers; layer++) {
            engine.prefill(request, layer, first_blocks);
            offload.ready(layer, kf::Order::after(engine.stream()));
        }
        offload.wait(10s);  // Now the scheduler may give `first_blocks` to another request.

        const auto restore = tier.restore(saved, later_blocks, engine.stream());
        for (uint32_t layer = 0; layer < layers; layer++) {
            restore.wait_stage_stream(layer, engine.stream());  // The stream waits, not this thread.
            engine.decode(thread, layer, later_blocks);
        }
        restore.wait(10s);  // Only the end says that nothing failed.
        wrong += engine.count_wrong(thread, request);
    }
    return wrong;
}

}  // namespace

int main() try {
    // Shutdown is these three in reverse: join the requests, drain the tier, free the engine's memory.
    const Engine engine;
    const HostTier tier(engine);
    std::vector<std::future<size_t>> workers;

    for (int thread = 0; thread < threads; thread++)
        workers.push_back(std::async(std::launch::async, [&, thread] { return serve(engine, tier, thread); }));
    size_t wrong = 0;
    for (auto &worker : workers) wrong += worker.get();

    std::cout << threads * requests_per_thread << " requests on " << kf::device_info(0).name << ": "
              << tier.bytes_moved() << " bytes moved, " << wrong << " elements wrong\n";
    return wrong == 0 ? 0 : 1;
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
