// How a warp packs and unpacks one packet in shared memory. It gives the same bytes as src/codec/packet.rs.
//
// A lane takes eight values at a time, as two words of each plane. So a word's four bytes are worked on at once.
#pragma once

#include "rows.cuh"

namespace kvf {

struct Format {
    uint32_t element, exponent_bits, values;
    uint32_t primary_bytes, overflow_bytes;
};

// The same with the dtype's widths as constants, which spares many instructions.
template <int ELEMENT, int EXPONENT_BITS>
struct FormatOf : Format {
    static constexpr uint32_t element = ELEMENT, exponent_bits = EXPONENT_BITS;
};

// Gives what `work` does with the format's `FormatOf`.
template <typename Work>
__device__ inline auto with_dtype(const Format &format, Work work) {
    if (format.element == 2 && format.exponent_bits == 8) return work(FormatOf<2, 8>{format});
    if (format.element == 2) return work(FormatOf<2, 5>{format});
    if (format.element == 4) return work(FormatOf<4, 8>{format});
    if (format.exponent_bits == 4) return work(FormatOf<1, 4>{format});
    return work(FormatOf<1, 5>{format});
}

constexpr uint32_t HEADER_BYTES = 4, MOST_RAW_BYTES = 4096, KIND_RAW = 1, KIND_CODED = 2, ESCAPE = 7;
// A header counts the unary code's words, and the escapes, in a byte each.
constexpr uint32_t MOST_COUNTED = 255;
// The header, the planes and the longest unary code of any format end before this. Escapes are gathered here.
constexpr uint32_t GATHERED_ESCAPES = 4256, PACKET_ROOM = GATHERED_ESCAPES + 256;
constexpr uint32_t ONES = 0x01010101, HIGH_BITS = 0x80808080;

// One warp's shared memory.
struct __align__(16) Bench {
    uint32_t raw[MOST_RAW_BYTES / 4];
    uint32_t packet[PACKET_ROOM / 4];
};

template <typename F>
__device__ inline uint32_t raw_bytes(const F &format) { return format.values * format.element; }

template <typename F>
__device__ inline uint32_t bit_planes_start(const F &format) {
    return HEADER_BYTES + (format.element - 1) * format.values;
}

// The planes of bits are the top byte's spare bits, and then the sides of the centre.
template <typename F>
__device__ inline uint32_t unary_start(const F &format) {
    return bit_planes_start(format) + (9 - format.exponent_bits) * format.values / 8;
}

// The length of a packet. A header that no packer writes counts as zeros, which are only a header.
template <typename F>
__device__ inline uint32_t packet_length(const F &format, uint32_t header) {
    uint32_t kind = header & 0xff, longest = HEADER_BYTES + raw_bytes(format);
    uint32_t coded = unary_start(format) + 4 * (header >> 16 & 0xff) + ((header >> 24) + 3) / 4 * 4;
    if (kind == KIND_RAW) return longest;
    return kind == KIND_CODED && coded < longest ? coded : HEADER_BYTES;
}

// The sum of `own` over the lanes before this one. `total` is raised by the sum over all.
__device__ inline uint32_t sum_before(uint32_t own, uint32_t &total) {
    uint32_t sum = own;
#pragma unroll
    for (uint32_t step = 1; step < WARP; step *= 2) {
        uint32_t earlier = __shfl_up_sync(ALL_LANES, sum, step);
        if (lane() >= step) sum += earlier;
    }
    uint32_t before = total + sum - own;
    total += from_lane(sum, WARP - 1);
    return before;
}

__device__ inline void clear_words(uint32_t *words, uint32_t count) {
    for (uint32_t word = lane(); word < count; word += WARP) words[word] = 0;
}

__device__ inline void copy_words(uint32_t *to, const uint32_t *from, uint32_t count) {
    for (uint32_t word = lane(); word < count; word += WARP) to[word] = from[word];
}

// All the bits of each byte whose high bit is set.
__device__ inline uint32_t byte_masks(uint32_t bytes) { return ((bytes & HIGH_BITS) >> 7) * 0xff; }

// The low bits of four bytes as one nibble, and the reverse.
__device__ inline uint32_t gather_bits(uint32_t bytes) { return (bytes & ONES) * 0x10204080 >> 28; }
__device__ inline uint32_t spread_bits(uint32_t nibble) { return (nibble & 15) * 0x00204081 & ONES; }

// Four values as one word for each of their bytes, and back.
template <int BYTES>
__device__ inline void split_bytes(const uint32_t *values, uint32_t *planes) {
    if constexpr (BYTES == 1) planes[0] = values[0];
    if constexpr (BYTES == 2) {
        planes[0] = __byte_perm(values[0], values[1], 0x6420);
        planes[1] = __byte_perm(values[0], values[1], 0x7531);
    }
    if constexpr (BYTES == 4) {
#pragma unroll
        for (int byte = 0; byte < 4; byte++) {
            uint32_t pick = 0x40 + 0x11 * byte;
            planes[byte] =
                __byte_perm(__byte_perm(values[0], values[1], pick), __byte_perm(values[2], values[3], pick), 0x5410);
        }
    }
}

template <int BYTES>
__device__ inline void join_bytes(const uint32_t *planes, uint32_t *values) {
    if constexpr (BYTES == 2) {
        values[0] = __byte_perm(planes[0], planes[1], 0x5140);
        values[1] = __byte_perm(planes[0], planes[1], 0x7362);
    } else {
        split_bytes<BYTES>(planes, values);
    }
}

template <int BYTES>
struct __align__(BYTES == 1 ? 8 : 16) Eight {
    uint32_t words[2][BYTES];
};

// The planes of eight values, once each is turned left by one bit.
template <int BYTES>
__device__ inline Eight<BYTES> turned_planes(const uint32_t *raw, uint32_t group) {
    Eight<BYTES> values = reinterpret_cast<const Eight<BYTES> *>(raw)[group], turned;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint32_t planes[BYTES];
        split_bytes<BYTES>(values.words[half], planes);
#pragma unroll
        for (int byte = 0; byte < BYTES; byte++) {
            turned.words[half][byte] = (planes[byte] << 1 & ~ONES) | (planes[(byte + BYTES - 1) % BYTES] >> 7 & ONES);
        }
    }
    return turned;
}

template <typename F>
__device__ inline uint32_t exponents_of(const F &format, uint32_t tops) {
    return tops >> (8 - format.exponent_bits) & ((1u << format.exponent_bits) - 1) * ONES;
}

// The centre of a packet's exponents, or 0 if all its bits are.
template <typename F>
__device__ inline uint32_t find_centre(const F &format, const uint32_t *raw) {
    constexpr int BYTES = F::element;
    uint32_t pairs = 0, any_bits = 0, sum = 0;
    for (uint32_t group = lane(); group < format.values / 8; group += WARP) {
        Eight<BYTES> turned = turned_planes<BYTES>(raw, group);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t exponents = exponents_of(format, turned.words[half][BYTES - 1]);
            pairs += (exponents & 0x00ff00ff) + (exponents >> 8 & 0x00ff00ff);
#pragma unroll
            for (int byte = 0; byte < BYTES; byte++) any_bits |= turned.words[half][byte];
        }
    }
    sum_before((pairs & 0xffff) + (pairs >> 16), sum);
    return __any_sync(ALL_LANES, any_bits != 0) ? min(sum / format.values + 1, (1u << format.exponent_bits) - 1) : 0;
}

// What is coded of four exponents.
struct Distances {
    uint32_t is_below, is_escape;  // a byte of ones or of zeros for each
    uint32_t unary, length;
};

__device__ inline Distances measure(uint32_t exponents, uint32_t centre) {
    uint32_t centres = centre * ONES, alike = ~(exponents ^ centres);
    uint32_t differences = ((exponents | HIGH_BITS) - (centres & ~HIGH_BITS)) ^ (alike & HIGH_BITS);
    uint32_t is_below = byte_masks((~exponents & centres) | (alike & differences));
    uint32_t distances = differences ^ is_below;
    uint32_t is_escape = byte_masks(((distances & ~HIGH_BITS) + (128 - ESCAPE) * ONES) | distances);
    // Each byte of the product sums the distances up to its own, and the ones before it add to that.
    uint32_t ends = ((distances | is_escape) & ESCAPE * ONES) * ONES + 0x03020100;
    uint32_t unary = 1u << (ends & 31) | 1u << (ends >> 8 & 31) | 1u << (ends >> 16 & 31) | 1u << (ends >> 24);
    return {is_below, is_escape, unary, (ends >> 24) + 1};
}

// Writes the planes and the unary code into a packet of zeros, and gathers the escapes. It gives the count of unary
// bits, with that of the escapes from bit 16 on. What a header could not count is left out.
template <typename F>
__device__ inline uint32_t write_code(const F &format, Bench &bench, uint32_t centre) {
    constexpr int BYTES = F::element;
    uint8_t *packet = reinterpret_cast<uint8_t *>(bench.packet);
    uint32_t *unary = bench.packet + unary_start(format) / 4;
    uint32_t groups = format.values / 8, spare_bits = 8 - format.exponent_bits, counts = 0;
#pragma unroll 1
    for (uint32_t group = lane(); group < groups + lane(); group += WARP) {
        bool is_active = group < groups;
        Eight<BYTES> turned = turned_planes<BYTES>(bench.raw, is_active ? group : 0);
        uint32_t tops[2] = {turned.words[0][BYTES - 1], turned.words[1][BYTES - 1]};
        uint32_t exponents[2] = {exponents_of(format, tops[0]), exponents_of(format, tops[1])};
        Distances low = measure(exponents[0], centre), high = measure(exponents[1], centre);
        uint32_t escapes = gather_bits(low.is_escape) | gather_bits(high.is_escape) << 4;
        uint32_t before = sum_before(is_active ? low.length + high.length + (__popc(escapes) << 16) : 0, counts);
        if (!is_active) continue;

#pragma unroll
        for (int byte = 0; byte < BYTES - 1; byte++) {
            uint32_t *plane = bench.packet + (HEADER_BYTES + byte * format.values) / 4 + 2 * group;
            plane[0] = turned.words[0][byte];
            plane[1] = turned.words[1][byte];
        }
        uint8_t *bits = packet + bit_planes_start(format) + group;
#pragma unroll
        for (uint32_t bit = 0; bit != spare_bits; bit++) {
            bits[bit * groups] = gather_bits(tops[0] >> bit) | gather_bits(tops[1] >> bit) << 4;
        }
        bits[spare_bits * groups] = gather_bits(low.is_below) | gather_bits(high.is_below) << 4;

        uint64_t code = low.unary | uint64_t(high.unary) << low.length;
        uint32_t first = (before & 0xffff) / 32, shift = before % 32;
        uint32_t words[3] = {uint32_t(code << shift), uint32_t(code << shift >> 32), uint32_t(code >> 1 >> (63 - shift))};
#pragma unroll
        for (uint32_t word = 0; word < 3; word++) {
            if (words[word] && first + word < MOST_COUNTED) atomicOr(unary + first + word, words[word]);
        }
        for (uint32_t place = before >> 16; escapes && place < MOST_COUNTED; escapes &= escapes - 1) {
            packet[GATHERED_ESCAPES + place++] = __byte_perm(exponents[0], exponents[1], __ffs(escapes) - 1);
        }
    }
    return counts;
}

// The header for what `write_code` counts.
template <typename F>
__device__ inline uint32_t header_of(const F &format, uint32_t centre, uint32_t counts) {
    uint32_t unary_words = ((counts & 0xffff) + 31) / 32, escapes = counts >> 16;
    uint32_t coded = KIND_CODED | centre << 8 | unary_words << 16 | escapes << 24;
    bool fits = unary_words <= MOST_COUNTED && escapes <= MOST_COUNTED && packet_length(format, coded) > HEADER_BYTES;
    return fits ? coded : KIND_RAW;
}

// The header that `pack_packet` would write.
template <typename F>
__device__ inline uint32_t measure_packet(const F &format, const uint32_t *raw) {
    constexpr int BYTES = F::element;
    uint32_t centre = find_centre(format, raw), own = 0, counts = 0;
    if (centre == 0) return 0;
    for (uint32_t group = lane(); group < format.values / 8; group += WARP) {
        Eight<BYTES> turned = turned_planes<BYTES>(raw, group);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Distances four = measure(exponents_of(format, turned.words[half][BYTES - 1]), centre);
            own += four.length + (__popc(four.is_escape & ONES) << 16);
        }
    }
    sum_before(own, counts);
    return header_of(format, centre, counts);
}

// Packs `bench.raw`, and gives the packet's length. Zeros follow it, to the end of its place or of 16 bytes.
template <typename F>
__device__ inline uint32_t pack_packet(const F &format, Bench &bench) {
    uint4 *room = reinterpret_cast<uint4 *>(bench.packet);
    for (uint32_t at = lane(); at < PACKET_ROOM / 16; at += WARP) room[at] = uint4{};
    __syncwarp();
    uint32_t centre = find_centre(format, bench.raw);
    if (centre == 0) return HEADER_BYTES;

    uint32_t header = header_of(format, centre, write_code(format, bench, centre));
    uint32_t unary_words = header >> 16 & 0xff, escapes = header >> 24;
    __syncwarp();
    if (header == KIND_RAW) {
        copy_words(bench.packet + 1, bench.raw, raw_bytes(format) / 4);
        clear_words(bench.packet + 1 + raw_bytes(format) / 4, 3);
    } else {
        uint32_t *after_unary = bench.packet + unary_start(format) / 4 + unary_words;
        copy_words(after_unary, bench.packet + GATHERED_ESCAPES / 4, (escapes + 3) / 4);
    }
    if (lane() == 0) bench.packet[0] = header;
    __syncwarp();
    return packet_length(format, header);
}

// The ones of a word of unary code that follow an escape's zeros, or more.
__device__ inline uint32_t escapes_in(uint32_t word, uint32_t previous) {
    static_assert(ESCAPE == 7);
    uint64_t ones = uint64_t(word) << 32 | previous, near = ones << 1;
    near |= near << 1;
    near |= near << 2;
    near |= near << 3;
    return word & ~uint32_t(near >> 32);
}

// Gives each value a byte from which its side and the centre make its exponent. That is its distance, unless it is an
// escape. Values that the code lacks get 0.
template <typename F>
__device__ inline void read_steps(const F &format, const uint32_t *packet, uint8_t *steps) {
    uint32_t centre = packet[0] >> 8 & 0xff, words = packet[0] >> 16 & 0xff, escape_count = packet[0] >> 24;
    const uint32_t *unary = packet + unary_start(format) / 4, *sides = unary - format.values / 32;
    const uint8_t *escaped = reinterpret_cast<const uint8_t *>(unary + words);
    uint32_t counts = 0;  // of values, and from bit 16 on of escapes
#pragma unroll 1
    for (uint32_t index = lane(); index < words + lane(); index += WARP) {
        uint32_t word = index < words ? unary[index] : 0, previous = word && index ? unary[index - 1] : ~0u;
        uint32_t escapes = escapes_in(word, previous);
        uint32_t before = sum_before(__popc(word) + (__popc(escapes) << 16), counts);
        uint32_t first = before & 0xffff, end = min(first + __popc(word), format.values);
        if (first >= end) continue;

        uint32_t reversed = __brev(word), zeros = __clz(reversed);
        steps[first] = zeros + __clz(previous);
#pragma unroll 1
        for (uint32_t at = first + 1; at < end; at++) {
            reversed <<= zeros + 1;
            steps[at] = zeros = __clz(reversed);
        }
        for (uint32_t place = before >> 16; escapes; escapes &= escapes - 1, place++) {
            uint32_t at = first + __popc(word & (escapes - 1) & ~escapes);
            uint32_t exponent = place < escape_count ? escaped[place] : 0;
            if (at < end) steps[at] = (exponent - centre) ^ (sides[at / 32] >> at % 32 & 1) * 0xff;
        }
    }
    for (uint32_t at = (counts & 0xffff) + lane(); at < format.values; at += WARP) steps[at] = 0;
    __syncwarp();
}

// Unpacks any bytes at all into `bench.raw`.
template <typename F>
__device__ inline void unpack_packet(const F &format, Bench &bench) {
    constexpr int BYTES = F::element;
    constexpr uint32_t SPARE_BITS = 8 - F::exponent_bits;
    uint32_t header = bench.packet[0], length = packet_length(format, header);
    if (length == HEADER_BYTES) return clear_words(bench.raw, raw_bytes(format) / 4);
    if ((header & 0xff) == KIND_RAW) return copy_words(bench.raw, bench.packet + 1, raw_bytes(format) / 4);

    // They lie at the end of the values' room, where each is read before the values reach it.
    uint8_t *all_steps = reinterpret_cast<uint8_t *>(bench.raw) + MOST_RAW_BYTES - format.values;
    read_steps(format, bench.packet, all_steps);

    const uint8_t *bit_planes = reinterpret_cast<const uint8_t *>(bench.packet) + bit_planes_start(format);
    uint32_t groups = format.values / 8, centres = (header >> 8 & 0xff) * ONES;
#pragma unroll 1
    for (uint32_t group = lane(); group < groups + lane(); group += WARP) {
        bool is_active = group < groups;
        uint2 eight_steps = is_active ? reinterpret_cast<const uint2 *>(all_steps)[group] : uint2{};
        __syncwarp();
        if (!is_active) continue;

        const uint8_t *bits = bit_planes + group;
        Eight<BYTES> values;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            // Below the centre every bit of the distance is flipped, which gives its negative less one.
            uint32_t is_below = spread_bits(bits[SPARE_BITS * groups] >> 4 * half) * 0xff;
            uint32_t steps = (half ? eight_steps.y : eight_steps.x) ^ is_below;
            uint32_t exponents = ((steps & ~HIGH_BITS) + (centres & ~HIGH_BITS)) ^ ((steps ^ centres) & HIGH_BITS);
            uint32_t turned[BYTES], planes[BYTES];
            turned[BYTES - 1] = (exponents & ((1u << F::exponent_bits) - 1) * ONES) << SPARE_BITS;
#pragma unroll
            for (uint32_t bit = 0; bit != SPARE_BITS; bit++) {
                turned[BYTES - 1] |= spread_bits(bits[bit * groups] >> 4 * half) << bit;
            }
#pragma unroll
            for (int byte = 0; byte < BYTES - 1; byte++) {
                turned[byte] = bench.packet[(HEADER_BYTES + byte * format.values) / 4 + 2 * group + half];
            }
#pragma unroll
            for (int byte = 0; byte < BYTES; byte++) {
                planes[byte] = (turned[byte] >> 1 & ~HIGH_BITS) | (turned[(byte + 1) % BYTES] << 7 & HIGH_BITS);
            }
            join_bytes<BYTES>(planes, values.words[half]);
        }
        reinterpret_cast<Eight<BYTES> *>(bench.raw)[group] = values;
    }
}

}  // namespace kvf
