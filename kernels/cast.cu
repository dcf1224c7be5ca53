// Converts the runs of a loop nest to another dtype.
#include "rows.cuh"

using namespace kvf;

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

__device__ inline void cast_nest(const Walk &walk, const uint32_t *words) {
    const Side &src = walk.sides[SRC], &dst = walk.sides[DST];
    for_each_group(walk, words, [&](const Row &row, uint32_t count) {
        float own_scale = reinterpret_cast<const float *>(words)[row.scale];
        bool by_fours =
            aligned(row, row.elements, 4) && aligned(row, row.src, 4 * src.element) && aligned(row, row.dst, 4 * dst.element);
        if (by_fours) {
            return deal<2>(
                count, row.elements, walk.segment, 4,
                [&](const Share &share) {
                    const uint8_t *from = share_of<const uint8_t>(row.src, share, src.element);
                    return share.active ? load_four(from, src.element) : uint4{};
                },
                [&](const Share &share, const uint4 &loaded) {
                    uint8_t *to = share_of<uint8_t>(row.dst, share, dst.element);
                    float scale = from_lane(own_scale, share.owner);
                    auto cast = [&](uint32_t bits) { return convert(src.dtype, dst.dtype, scale, bits); };
                    uint4 v = spread(loaded, src.element);
                    if (share.active) store_four(to, dst.element, uint4{cast(v.x), cast(v.y), cast(v.z), cast(v.w)});
                });
        }
        deal<1>(
            count, row.elements, walk.segment, 1,
            [&](const Share &share) {
                const uint8_t *from = share_of<const uint8_t>(row.src, share, src.element);
                uint32_t bits = 0;
                for (uint32_t byte = 0; share.active && byte < src.element; byte++) bits |= uint32_t(from[byte]) << 8 * byte;
                return bits;
            },
            [&](const Share &share, uint32_t loaded) {
                uint8_t *to = share_of<uint8_t>(row.dst, share, dst.element);
                uint32_t bits = convert(src.dtype, dst.dtype, from_lane(own_scale, share.owner), loaded);
                for (uint32_t byte = 0; share.active && byte < dst.element; byte++) to[byte] = uint8_t(bits >> 8 * byte);
            });
    });
}

KVF_ENTRY(cast, 512, cast_nest)
KVF_ENTRY(cast, 7900, cast_nest)
