// Copies between pairs of pointers. Every pair is cut into rows and each warp takes an equal share of all the rows, so
// one huge pair spreads over the GPU as many small ones do.
#include "rows.cuh"

using namespace kvf;

// Bytes in a full row. A multiple of every access width, so that all rows of a pair align alike.
constexpr uint32_t ROW_BYTES = 4096;

// src/cuda/batch.rs mirrors this.
struct Pairs {
    const uint64_t *src, *dst;
    const uint64_t *sizes;  // or null, where every pair has `size` bytes
    uint64_t *row_ends;     // with `sizes`: how many rows there are up to the end of each pair
    uint64_t count, size;
};

__device__ inline uint64_t rows_in(uint64_t bytes) { return (bytes + ROW_BYTES - 1) / ROW_BYTES; }

// The sum of `value` over this lane and the lanes before it.
__device__ inline uint64_t running_sum(uint64_t value) {
    for (uint32_t distance = 1; distance < WARP; distance *= 2) {
        uint64_t earlier = from_lane(value, (lane() - distance) % WARP);
        if (lane() >= distance) value += earlier;
    }
    return value;
}

// Writes `row_ends`. It runs as one thread block, in which each warp takes a stretch of the pairs.
extern "C" __global__ void __launch_bounds__(MAX_THREADS) kvf_count_rows(const __grid_constant__ Pairs pairs) {
    __shared__ uint64_t totals[MAX_THREADS / WARP];
    uint32_t warp = threadIdx.x / WARP;
    uint64_t stretch = (pairs.count + blockDim.x - 1) / blockDim.x * WARP, first = warp * stretch;
    uint64_t end = first + stretch < pairs.count ? first + stretch : pairs.count, total = 0;
    for (uint64_t at = first + lane(); at < end; at += WARP) total += rows_in(pairs.sizes[at]);
    total = running_sum(total);
    if (lane() == WARP - 1) totals[warp] = total;
    __syncthreads();
    uint64_t before = 0;
    for (uint32_t earlier = 0; earlier < warp; earlier++) before += totals[earlier];
    for (; first < end; first += WARP) {
        uint64_t at = first + lane(), rows = before + running_sum(at < end ? rows_in(pairs.sizes[at]) : 0);
        if (at < end) pairs.row_ends[at] = rows;
        before = from_lane(rows, WARP - 1);
    }
}

// The first pair that has rows past `row`.
__device__ inline uint64_t pair_holding(const Pairs &pairs, uint64_t row) {
    uint64_t low = 0, high = pairs.count - 1;
    while (low < high) {
        uint64_t middle = (low + high) / 2;
        if (pairs.row_ends[middle] > row) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return low;
}

__device__ inline Row locate_row(const Pairs &pairs, uint64_t index) {
    uint64_t pair = pairs.sizes ? pair_holding(pairs, index) : index / rows_in(pairs.size);
    uint64_t size = pairs.sizes ? pairs.sizes[pair] : pairs.size;
    uint64_t first = pairs.sizes ? pairs.row_ends[pair] - rows_in(size) : pair * rows_in(size);
    uint64_t offset = (index - first) * ROW_BYTES, left = size - offset;
    return {pairs.src[pair] + offset, pairs.dst[pair] + offset, left < ROW_BYTES ? uint32_t(left) : ROW_BYTES, 0, 0};
}

// Copies `bytes` from `offset` into this lane's row, and likewise for the other lanes.
template <typename Word>
__device__ inline void move_part(Row row, uint32_t count, uint32_t offset, uint32_t bytes) {
    if (!__any_sync(ALL_LANES, bytes != 0)) return;
    uint32_t longest = bytes;
    for (uint32_t distance = WARP / 2; distance > 0; distance /= 2) {
        uint32_t other = __shfl_xor_sync(ALL_LANES, longest, distance);
        longest = other > longest ? other : longest;
    }
    row.src += offset;
    row.dst += offset;
    move_words<Word>(row, count, bytes, longest);
}

// Each row moves at the widest access that its own two pointers can reach together. Only its ends go byte by byte.
__device__ inline void move_unevenly(const Row &row, uint32_t count) {
    uint32_t apart = uint32_t(row.src ^ row.dst) | 16, width = apart & -apart;
    uint32_t head = -uint32_t(row.dst) & (width - 1);
    head = head < row.elements ? head : row.elements;
    uint32_t body = (row.elements - head) & -width;
    move_part<uint4>(row, count, head, width == 16 ? body : 0);
    move_part<uint2>(row, count, head, width == 8 ? body : 0);
    move_part<uint32_t>(row, count, head, width == 4 ? body : 0);
    move_part<uint16_t>(row, count, head, width == 2 ? body : 0);
    move_part<uint8_t>(row, count, 0, width == 1 ? body : head);
    move_part<uint8_t>(row, count, head + body, row.elements - head - body);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2) kvf_copy_pairs(const __grid_constant__ Pairs pairs) {
    uint64_t rows = pairs.sizes ? pairs.row_ends[pairs.count - 1] : pairs.count * rows_in(pairs.size);
    uint64_t warps = uint64_t(gridDim.x) * (blockDim.x / WARP);
    uint64_t warp = uint64_t(blockIdx.x) * (blockDim.x / WARP) + threadIdx.x / WARP;
    uint64_t end = rows * (warp + 1) / warps;
    for (uint64_t first = rows * warp / warps; first < end; first += WARP) {
        uint32_t count = end - first < WARP ? uint32_t(end - first) : WARP;
        move_unevenly(lane() < count ? locate_row(pairs, first + lane()) : Row{}, count);
    }
}
