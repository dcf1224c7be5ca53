// Copies the runs of a loop nest.
#include "rows.cuh"

using namespace kvf;

__device__ inline void copy_nest(const Walk &walk, const uint32_t *words) {
    uint32_t element = walk.sides[SRC].element;
    for_each_group(walk, words, [&](const Row &row, uint32_t count) {
        move_rows(row, count, row.elements * element, walk.segment * element);
    });
}

KVF_ENTRY(copy, 64, copy_nest)
KVF_ENTRY(copy, 512, copy_nest)
KVF_ENTRY(copy, 2560, copy_nest)
KVF_ENTRY(copy, 7900, copy_nest)
