// How a warp works through rows. Each lane locates one row, and then all 32 lanes share the bytes of those rows.
// So the divisions are paid once a row, accesses are coalesced whatever the row's length, and there is no shared
// memory to stop a thread block from running beside a model's.
#pragma once

#include "walk.cuh"

namespace kvf {

constexpr uint32_t WARP = 32, ALL_LANES = 0xffffffffu;
constexpr int MAX_THREADS = 512;
// Loads that a thread issues before its first store (`permute`).
constexpr int IN_FLIGHT = 4;

__device__ inline uint32_t lane() { return threadIdx.x % WARP; }

template <typename T>
__device__ inline T from_lane(T value, uint32_t source) {
    return __shfl_sync(ALL_LANES, value, source);
}

// Calls `work(row, count)` in every lane, for each group of `count` rows that falls to this warp.
template <typename Work>
__device__ inline void for_each_group(const Walk &walk, const uint32_t *words, Work work) {
    uint64_t warps = uint64_t(gridDim.x) * (blockDim.x / WARP);
    uint64_t warp = uint64_t(blockIdx.x) * (blockDim.x / WARP) + threadIdx.x / WARP;
    for (uint64_t first = warp * walk.rows_per_warp; first < walk.rows; first += warps * walk.rows_per_warp) {
        uint64_t left = walk.rows - first;
        uint32_t count = left < walk.rows_per_warp ? uint32_t(left) : walk.rows_per_warp;
        Row row = {};
        if (lane() < count) row = locate(walk, words, first + lane());
        work(row, count);
    }
}

// One lane's share of a row: whose row it is, and how far into it.
struct Share {
    uint32_t owner, offset;
    bool active;
};

// Deals `count` rows out to the lanes in units of `unit`. `length` is this lane's own row's and `longest` bounds every
// row's, both in the measure of `unit`. `load(share)` runs DEPTH times before the `store(share, value)` of each, and
// both run in every lane, so they may shuffle.
template <int DEPTH, typename Load, typename Store>
__device__ inline void deal(uint32_t count, uint32_t length, uint32_t longest, uint32_t unit, Load load, Store store) {
    uint32_t per_row = (longest + unit - 1) / unit, total = count * per_row;
    uint32_t reciprocal = 0x80000000u / per_row + 1;  // exact while total * per_row < 2^31
#pragma unroll 1
    for (uint32_t first = 0; first < total; first += DEPTH * WARP) {
        Share shares[DEPTH];
        decltype(load(shares[0])) values[DEPTH];
#pragma unroll
        for (int step = 0; step < DEPTH; step++) {
            uint32_t index = first + step * WARP + lane(), owner = __umulhi(2 * index, reciprocal);
            uint32_t offset = (index - owner * per_row) * unit, owned = from_lane(length, owner % WARP);
            shares[step] = {owner % WARP, offset, index < total && offset < owned};
            values[step] = load(shares[step]);
        }
#pragma unroll
        for (int step = 0; step < DEPTH; step++) store(shares[step], values[step]);
    }
}

// The address of a share in its owner's row.
template <typename T>
__device__ inline T *share_of(uint64_t own_address, const Share &share, uint32_t unit_bytes = 1) {
    uint64_t address = from_lane(own_address, share.owner) + share.offset * unit_bytes;
#ifdef __CUDA_ARCH__
    return static_cast<T *>(__cvta_global_to_generic(address));
#else
    return reinterpret_cast<T *>(address);
#endif
}

// Whether `bits` is a multiple of `width` in every lane that has a row.
__device__ inline bool aligned(const Row &row, uint64_t bits, uint32_t width) {
    return !__any_sync(ALL_LANES, row.elements != 0 && (uint32_t(bits) & (width - 1)) != 0);
}

// Passes the L1 cache by. Loads are better off using it, where short rows share sectors (`permute`, `permute_worst`).
template <typename Word>
__device__ inline void store_once(Word *to, const Word &value) {
#ifdef __CUDA_ARCH__
    __stcg(to, value);
#else
    *to = value;
#endif
}

template <typename Word, int DEPTH = IN_FLIGHT>
__device__ inline void move_words(const Row &row, uint32_t count, uint32_t bytes, uint32_t longest) {
    deal<DEPTH>(
        count, bytes, longest, sizeof(Word),
        [&](const Share &share) {
            const Word *from = share_of<const Word>(row.src, share);
            Word value = {};
            if (share.active) value = *from;
            return value;
        },
        [&](const Share &share, const Word &value) {
            Word *to = share_of<Word>(row.dst, share);
            if (share.active) store_once(to, value);
        });
}

// Copies the warp's rows, of `bytes` in this lane and at most `longest`, with the widest access that all allow.
__device__ inline void move_rows(const Row &row, uint32_t count, uint32_t bytes, uint32_t longest) {
    uint64_t bits = row.src | row.dst | bytes;
    if (aligned(row, bits, 16)) {
        // A last round that is nearly empty would cost a whole trip to memory (`permute_worst`).
        bool is_just_over = (count * longest - 1) / (WARP * 16) == IN_FLIGHT;
        if (is_just_over) return move_words<uint4, IN_FLIGHT + 1>(row, count, bytes, longest);
        return move_words<uint4>(row, count, bytes, longest);
    }
    if (aligned(row, bits, 8)) return move_words<uint2>(row, count, bytes, longest);
    if (aligned(row, bits, 4)) return move_words<uint32_t>(row, count, bytes, longest);
    if (aligned(row, bits, 2)) return move_words<uint16_t>(row, count, bytes, longest);
    move_words<uint8_t>(row, count, bytes, longest);
}

}  // namespace kvf
