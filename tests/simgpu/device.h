// What a kernel's host build needs from the scheduler in threads.cpp.
#pragma once

#include <stdint.h>

#pragma GCC visibility push(hidden)

struct uint3 {
    unsigned x, y, z;
};

// Plain variables will do: only one thread of one block runs at a time in the whole process.
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace simgpu {

struct Exchanged {
    // What the source lane gave, and which lanes gave something other than 0.
    uint64_t value;
    unsigned ballot;
};

// Waits for every live lane in `mask`.
Exchanged warp_exchange(unsigned mask, uint64_t value, unsigned source_lane);
// Waits for every live thread of the block, and returns how many gave true.
unsigned block_barrier(bool vote);
unsigned lane();
[[noreturn]] void trap();

}  // namespace simgpu

#pragma GCC visibility pop
