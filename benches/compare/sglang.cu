// Calls SGLang's HiCache launchers as its host pool does by default: the "kernel" back end and the
// "page_first" layout, with a page for each block. The loops that SGLang has in Python are here, so its
// times leave out the interpreter, as kvferry's do.
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <array>
#include <stdexcept>
#include <string>
#include <vector>

// SGLang looks the batch call up among the process's libraries. It would find PyTorch's runtime or none,
// and the call's arguments differ between CUDA 12 and 13. Give it the runtime that is linked in.
using BatchCall = cudaError_t (*)(void **, void **, size_t *, size_t, cudaMemcpyAttributes *, size_t *, size_t,
                                  size_t *, cudaStream_t);
#define dlsym(library, name) reinterpret_cast<void *>(static_cast<BatchCall>(cudaMemcpyBatchAsync))
#include <kvcacheio/staged_write_back.cuh>
#undef dlsym
#include <kvcacheio/hicache_tma.cuh>

// One transfer between two pools of bf16 values. `Job` in hicache.py has the same fields.
struct Job {
    int64_t blocks, layers, kv, tokens;
    int64_t row;  // The values of one token in one layer's K or V.
    int64_t moved, staging_blocks;
    uint16_t *gpu;      // layer kv block token row
    uint16_t *host;     // kv block token layer row
    uint16_t *staging;  // On the GPU, in the host's layout.
    // Tables on the GPU: the address of each (kv, layer), each side's token slots, and each GPU block's first slot.
    uint64_t *layer_table;
    int64_t *gpu_slots, *host_slots, *first_gpu_slots;
    int64_t *host_slots_on_host;
};

namespace {

// The defaults in sglang/kernels/ops/kvcache/hicache.py.
constexpr uint32_t BLOCK_QUOTA = 2, THREADS = 1024;
constexpr uint32_t TMA_STAGE_BYTES = 32 << 10, TMA_STAGES = 6, TMA_STORE_WARPS = 4, TMA_BLOCK_QUOTA = 4;
constexpr uint32_t unroll_for(int64_t row_bytes) { return row_bytes <= 512 ? 4 : row_bytes <= 1024 ? 2 : 1; }

using TmaKernel = sglang::HiCacheTmaKernel<TMA_STAGE_BYTES, TMA_STAGES, TMA_STORE_WARPS, TMA_BLOCK_QUOTA>;

constexpr DLDevice GPU = {kDLCUDA, 0}, HOST = {kDLCPU, 0};
constexpr DLDataType BF16 = {kDLBfloat, 16, 1}, I64 = {kDLInt, 64, 1}, U64 = {kDLUInt, 64, 1};

cudaStream_t launch_stream;

void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Holds the extents and strides that a TensorView only points to.
template <size_t RANK>
struct Tensor {
    void *data;
    DLDevice device;
    DLDataType dtype;
    std::array<int64_t, RANK> extents, strides;

    operator tvm::ffi::TensorView() {
        DLTensor tensor = {data, device, RANK, dtype, extents.data(), strides.data(), 0};
        return tvm::ffi::TensorView(&tensor);
    }
};

Tensor<1> table(void *entries, int64_t count, DLDevice device = GPU, DLDataType dtype = I64) {
    return {entries, device, dtype, {count}, {1}};
}

Tensor<3> page_first(const Job &job, uint16_t *values, int64_t blocks, DLDevice device) {
    return {values, device, BF16, {blocks * job.tokens, job.layers, job.row}, {job.layers * job.row, job.row, 1}};
}

bool uses_tma(const Job &job) {
    static const bool fits = TmaKernel::fits_device(GPU.device_id);
    return fits && job.tokens % TmaKernel::rows_per_chunk(2 * job.row) == 0;
}

template <typename Kernel, int64_t KV>
void load_layer(const Job &job, int64_t layer) {
    const int64_t slots = job.blocks * job.tokens;
    auto gpu = [&](int64_t kv) -> Tensor<2> {
        return {job.gpu + (layer * KV + kv) * slots * job.row, GPU, BF16, {slots, job.row}, {job.row, 1}};
    };
    auto host = [&](int64_t kv) -> Tensor<2> {
        uint16_t *first = job.host + (kv * slots * job.layers + layer) * job.row;
        return {first, HOST, BF16, {slots, job.row}, {job.layers * job.row, 1}};
    };
    auto gpu_slots = table(job.gpu_slots, job.moved * job.tokens);
    auto host_slots = table(job.host_slots, job.moved * job.tokens);
    if constexpr (KV == 1) {
        Kernel::run_one_mla(gpu(0), gpu_slots, host(0), host_slots);
    } else {
        Kernel::run_one(gpu(0), gpu(1), gpu_slots, host(0), host(1), host_slots);
    }
}

// One launch and one event for each layer. If the model has another stream, that one waits for each layer.
template <int64_t ROW_BYTES, int64_t KV>
void load(const Job &job, cudaStream_t model_stream) {
    using RegisterKernel = sglang::HiCacheKernel<ROW_BYTES, unroll_for(ROW_BYTES), BLOCK_QUOTA, THREADS>;
    static std::vector<cudaEvent_t> events;
    while (events.size() <= job.layers) {
        check(cudaEventCreateWithFlags(&events.emplace_back(), cudaEventDisableTiming));
    }
    const bool beside_model = model_stream != launch_stream;
    if (beside_model) {
        check(cudaEventRecord(events[job.layers], model_stream));
        check(cudaStreamWaitEvent(launch_stream, events[job.layers]));
    }
    const auto launch = uses_tma(job) ? load_layer<TmaKernel, KV> : load_layer<RegisterKernel, KV>;
    for (int64_t layer = 0; layer < job.layers; layer++) {
        launch(job, layer);
        check(cudaEventRecord(events[layer], launch_stream));
    }
    if (!beside_model) return;
    for (int64_t layer = 0; layer < job.layers; layer++) {
        check(cudaStreamWaitEvent(model_stream, events[layer]));
    }
}

// As many blocks at a time as the staging holds: a kernel gathers them, and the copy engine carries them.
template <int64_t ROW_BYTES, int64_t KV>
void save(const Job &job) {
    using Kernel = sglang::HiCacheStagedWriteBackKernel<ROW_BYTES, unroll_for(ROW_BYTES), BLOCK_QUOTA, THREADS>;
    const int64_t page = job.tokens * job.layers * job.row;
    auto host = [&](int64_t kv) { return page_first(job, job.host + kv * job.blocks * page, job.blocks, HOST); };
    auto layers = [&](int64_t kv) { return table(job.layer_table + kv * job.layers, job.layers, GPU, U64); };
    for (int64_t first = 0; first < job.moved; first += job.staging_blocks) {
        const int64_t count = std::min(job.staging_blocks, job.moved - first);
        auto staged = [&](int64_t kv) {
            return page_first(job, job.staging + kv * job.staging_blocks * page, count, GPU);
        };
        auto from = table(job.first_gpu_slots + first, count);
        auto to = table(job.host_slots_on_host + first * job.tokens, count * job.tokens, HOST);
        if constexpr (KV == 1) {
            Kernel::run_all_mla_lf_pf_staged(host(0), to, staged(0), from, layers(0), job.tokens);
        } else {
            Kernel::run_all_lf_pf_staged(host(0), host(1), to, staged(0), staged(1), from, layers(0), layers(1),
                                         job.tokens);
        }
    }
}

// The kernels are compiled for one length of row, so each shape in pools.py needs its line here.
struct Variant {
    int64_t row_bytes, kv;
    void (*load)(const Job &, cudaStream_t);
    void (*save)(const Job &);
};
const Variant VARIANTS[] = {
    {2048, 2, load<2048, 2>, save<2048, 2>},
    {256, 2, load<256, 2>, save<256, 2>},
    {1152, 1, load<1152, 1>, save<1152, 1>},
};

const Variant &variant_for(const Job &job) {
    for (const Variant &variant : VARIANTS) {
        if (variant.row_bytes == 2 * job.row && variant.kv == job.kv) return variant;
    }
    throw std::runtime_error("sglang.cu has no variant for rows of " + std::to_string(2 * job.row) + " bytes");
}

}  // namespace

// What the headers need of the tvm-ffi library, which is larger than this one and is not linked.
// All but the first only serve error messages.
void *TVMFFIEnvGetStream(int32_t, int32_t) { return launch_stream; }

const TVMFFIByteArray *TVMFFIBacktrace(const char *, int, const char *, int) {
    static const TVMFFIByteArray none = {"", 0};
    return &none;
}

int TVMFFIDataTypeToString(const DLDataType *dtype, TVMFFIAny *out) {
    tvm::ffi::String name(std::to_string(dtype->bits) + " bits of kind " + std::to_string(dtype->code));
    tvm::ffi::TypeTraits<tvm::ffi::String>::MoveToAny(std::move(name), out);
    return 0;
}

void TVMFFIErrorMoveFromRaised(TVMFFIObjectHandle *error) { *error = nullptr; }

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT const char *load_kernel_name(const Job *job) { return uses_tma(*job) ? "TMA kernel" : "register kernel"; }

// Queues the transfer on `stream`. Returns NULL, or a message.
EXPORT const char *queue_transfer(const Job *job, int to_host, cudaStream_t stream, cudaStream_t model_stream) {
    static std::string message;
    launch_stream = stream;
    try {
        if (to_host) {
            variant_for(*job).save(*job);
        } else {
            variant_for(*job).load(*job, model_stream);
        }
        return nullptr;
    } catch (const std::exception &error) {
        message = error.what();
        return message.c_str();
    }
}
