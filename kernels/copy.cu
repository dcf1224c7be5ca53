// Copies the runs of a loop nest.
#include "rows.cuh"

using namespace kvf;

__device__ inline void copy_nest(const Walk &walk, const uint32_t *words) {
    uint32_t element = walk.sides[SRC].element;
    for_each_group(walk, words, [&](const Row &row, uint32_t count) {
        move_rows(row, count, row.elements * element, walk.segment * element);
    });
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2) kvf_copy(const __grid_constant__ NarrowParams p) {
    copy_nest(p.walk, p.words);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2) kvf_copy_wide(const __grid_constant__ WideParams p) {
    copy_nest(p.walk, p.words);
}
