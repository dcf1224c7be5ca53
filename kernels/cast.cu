// Converts the runs of a loop nest to another dtype.
#include "fours.cuh"
#include "rows.cuh"

using namespace kvf;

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
