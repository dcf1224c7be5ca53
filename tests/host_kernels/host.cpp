// The kernels' address arithmetic, built for the host so that tests can check it without a GPU.
#include "walk.cuh"

extern "C" void kvferry_host_locate(const kvf::Walk *walk, const uint32_t *words, uint64_t index, kvf::Row *row) {
    *row = kvf::locate(*walk, words, index);
}

extern "C" uint64_t kvferry_host_walk_size() { return sizeof(kvf::Walk); }
