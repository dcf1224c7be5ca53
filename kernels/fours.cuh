// Four elements at a time, for the kernels that convert them.
#pragma once

#include <stdint.h>

namespace kvf {

// Four elements as they lie in memory, in the low 4, 8 or 16 bytes.
__device__ inline uint4 load_four(const uint8_t *from, uint32_t size) {
    if (size == 4) return *reinterpret_cast<const uint4 *>(from);
    if (size == 1) return uint4{*reinterpret_cast<const uint32_t *>(from), 0, 0, 0};
    uint2 pair = *reinterpret_cast<const uint2 *>(from);
    return uint4{pair.x, pair.y, 0, 0};
}

__device__ inline uint4 spread(uint4 v, uint32_t size) {
    if (size == 1) return uint4{v.x & 0xff, v.x >> 8 & 0xff, v.x >> 16 & 0xff, v.x >> 24};
    return size == 2 ? uint4{v.x & 0xffff, v.x >> 16, v.y & 0xffff, v.y >> 16} : v;
}

__device__ inline void store_four(uint8_t *to, uint32_t size, uint4 v) {
    if (size == 4) *reinterpret_cast<uint4 *>(to) = v;
    if (size == 2) *reinterpret_cast<uint2 *>(to) = uint2{v.x | v.y << 16, v.z | v.w << 16};
    if (size == 1) *reinterpret_cast<uint32_t *>(to) = v.x | v.y << 8 | v.z << 16 | v.w << 24;
}

}  // namespace kvf
