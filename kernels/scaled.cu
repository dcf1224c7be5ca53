// Widens a loop nest of FP8 elements, each times the scale of its block. src/cuda/scaled.rs mirrors these structs, and
// src/numeric/blocks.rs finds the same scales on the CPU.
#include "fours.cuh"
#include "walk.cuh"

using namespace kvf;

constexpr uint32_t GROUP = 4, E8M0 = 0;

// A dimension of the stored tensor, and how far the index of the scale moves from one of its blocks to the next.
struct BlockAxis {
    uint64_t extent, block, stride;
};

// What a turn moves: bytes on both sides, and the flat index in the stored tensor.
struct ScaledLoop {
    Divisor turns;  // of the innermost loop: its groups, though its steps are those of one element
    uint32_t src;
    uint64_t dst, elements;
};

struct Scaled {
    uint64_t src, dst, scales;
    uint64_t first_element;  // the flat index of the element at `src`
    uint64_t first_scale;    // and of the scale at `scales`
    uint32_t groups;         // of up to four elements of the innermost loop, in the whole nest
    uint32_t run;            // elements in the innermost loop
    uint32_t src_dtype, dst_dtype, scale_dtype, dst_size;
    uint32_t loop_count, axis_count;
    BlockAxis axes[8];     // innermost first
    ScaledLoop loops[24];  // likewise
};

__device__ inline float load_scale(const Scaled &p, uint64_t index) {
    if (p.scale_dtype == F32) return reinterpret_cast<const float *>(p.scales)[index];
    if (p.scale_dtype != E8M0) return decode(p.scale_dtype, reinterpret_cast<const uint16_t *>(p.scales)[index]);
    uint32_t exponent = reinterpret_cast<const uint8_t *>(p.scales)[index];
    return from_bits(exponent == 0 ? 1u << 22 : exponent == 255 ? 0x7fffffffu : exponent << 23);
}

// The scale of an element. Those that follow it have the same, up to `shared_end`.
__device__ inline float scale_of(const Scaled &p, uint64_t element, uint64_t &shared_end) {
    uint64_t index = 0, outer = element;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (uint32_t number = 0; number < p.axis_count; number++) {
        const BlockAxis &axis = p.axes[number];
        uint64_t rest = outer / axis.extent, coordinate = outer - rest * axis.extent, block = coordinate / axis.block;
        if (number == 0) shared_end = element - coordinate + min((block + 1) * axis.block, axis.extent);
        index += block * axis.stride;
        outer = rest;
    }
    return load_scale(p, index - p.first_scale);
}

__device__ inline void widen_group(const Scaled &p, uint32_t group) {
    const ScaledLoop &inner = p.loops[0];
    uint32_t first = divide(group, inner.turns) * GROUP, count = min(GROUP, p.run - first);
    uint64_t src = p.src + first * inner.src, dst = p.dst + first * inner.dst;
    uint64_t element = p.first_element + first * inner.elements;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (uint32_t number = 1; number < p.loop_count; number++) {
        const ScaledLoop &loop = p.loops[number];
        uint32_t turn = divide(group, loop.turns);
        src += turn * loop.src;
        dst += turn * loop.dst;
        element += turn * loop.elements;
    }

    uint32_t bits[GROUP] = {};
    uint64_t shared_end = 0;
    float scale = 0;
    for (uint32_t at = 0; at < GROUP; at++, element += inner.elements) {
        if (at >= count) break;
        if (element >= shared_end) scale = scale_of(p, element, shared_end);
        uint32_t stored = *reinterpret_cast<const uint8_t *>(src + at * inner.src);
        bits[at] = convert(p.src_dtype, p.dst_dtype, scale, stored);
    }

    if (count == GROUP && inner.dst == p.dst_size && (dst & (GROUP * p.dst_size - 1)) == 0) {
        return store_four(reinterpret_cast<uint8_t *>(dst), p.dst_size, uint4{bits[0], bits[1], bits[2], bits[3]});
    }
    for (uint32_t at = 0; at < GROUP; at++, dst += inner.dst) {
        if (at < count && p.dst_size == 4) *reinterpret_cast<uint32_t *>(dst) = bits[at];
        if (at < count && p.dst_size == 2) *reinterpret_cast<uint16_t *>(dst) = uint16_t(bits[at]);
    }
}

extern "C" __global__ void kvf_scaled(const __grid_constant__ Scaled p) {
    uint32_t threads = gridDim.x * blockDim.x;
    for (uint32_t group = blockIdx.x * blockDim.x + threadIdx.x; group < p.groups; group += threads) {
        widen_group(p, group);
    }
}
