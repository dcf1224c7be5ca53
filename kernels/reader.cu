// For benchmarks only: a memory-bound kernel that reads and does nothing else, as a model's decode step nearly does.
#include <stdint.h>

struct ReadParams {
    const uint4 *data;
    uint32_t *sink;
};

constexpr int PER_THREAD = 8;

extern "C" __global__ void kvf_read(const __grid_constant__ ReadParams p) {
    const uint4 *first = p.data + uint64_t(blockIdx.x) * blockDim.x * PER_THREAD + threadIdx.x;
    uint32_t folded = 0;
#pragma unroll
    for (int step = 0; step < PER_THREAD; step++) {
        uint4 value = first[step * blockDim.x];
        folded ^= value.x ^ value.y ^ value.z ^ value.w;
    }
    // Almost never true, but it keeps the loads from being optimised away.
    if (folded == 0x6b766672) *p.sink = folded;
}
