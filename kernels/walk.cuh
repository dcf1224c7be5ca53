// The address arithmetic of a loop nest. It compiles for the GPU and for the host, where tests check it.
// src/cuda/params.rs mirrors these structs.
#pragma once

#include <stdint.h>

#include "numeric.cuh"

namespace kvf {

constexpr int SRC = 0, DST = 1;
constexpr int MAX_LOOPS = 10;

// Division by a constant, as a multiplication and a shift. Exact for numerators below 2^31.
struct Divisor {
    uint32_t value, magic, shift;
};

struct Step {
    uint64_t bytes;
    uint64_t buffers;
};

struct Loop {
    Divisor extent;
    uint32_t tokens;
    uint64_t bytes[2];
    uint32_t buffers[2];
    uint32_t scales;
    uint32_t unused;
};

// A coordinate c is c / period high steps and c % period low steps.
struct AxisMap {
    Divisor period;
    uint32_t unused;
    Step high, low;
};

enum IdForm : uint32_t { IDS_COUNTING, IDS_INLINE, IDS_I32, IDS_I64, IDS_INLINE_SHORT };

struct Side {
    uint64_t base;   // added to every address
    uint64_t table;  // the address of each buffer, or 0 where there is one buffer
    uint64_t ids;    // an address; or what to add to a position to get its id, or to index the inline ids
    uint32_t id_form, id_limit;
    uint32_t first_token, first_buffer;
    uint32_t element, dtype;
    Divisor tokens_per_id, slots_per_block;
    AxisMap block, token;
};

// A row is one segment of one run. Rows count through a run's segments, then through the loops.
struct Walk {
    uint64_t rows, run;
    uint64_t report;  // one byte for each destination position, set where an id is out of range; or 0
    uint64_t seed;    // of a random pattern, or a constant pattern's byte
    uint64_t totals;  // four 64-bit sums for each position, one for each 32-bit limb of a scan's result
    Divisor segments;
    uint32_t segment;  // elements in a full row
    uint32_t loop_count, rows_per_warp;
    uint32_t last_report, first_scale;
    uint32_t pattern, unused;
    Side sides[2];
    Loop loops[MAX_LOOPS];
};

// Host ids and a cast's scales travel in the launch's own parameters, so a launch needs no allocation and a captured
// graph owns them.
template <int WORDS>
struct Params {
    Walk walk;
    uint32_t words[WORDS];
};

// A launch takes longer the more words it declares, so a kernel has an entry point for each of several counts.
#define KVF_ENTRY(name, count, body)                                         \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2)             \
        kvf_##name##_##count(const __grid_constant__ kvf::Params<count> p) { \
        body(p.walk, p.words);                                               \
    }
using NarrowParams = Params<512>;

struct Row {
    uint64_t src, dst;
    uint32_t elements;  // 0 for a row that is skipped
    uint32_t scale;     // an index into the words
    uint32_t position;  // in the destination's ids
};

// Divides `n` in place and returns the remainder.
KVF_FN uint32_t divide(uint32_t &n, const Divisor &by) {
    uint32_t quotient = (uint32_t(uint64_t(n) * by.magic >> 32) + n) >> by.shift;
    uint32_t rest = n - quotient * by.value;
    n = quotient;
    return rest;
}

// The same for any 64-bit numerator, several times slower. Only nests of 2^31 rows or more need it.
KVF_FN uint32_t divide(uint64_t &n, const Divisor &by) {
    uint64_t quotient = n / by.value;
    uint32_t rest = uint32_t(n - quotient * by.value);
    n = quotient;
    return rest;
}

struct Cursor {
    uint64_t bytes[2];
    uint32_t buffers[2];
    uint32_t tokens, scales, segment;
};

template <typename Index>
KVF_FN Cursor turn_loops(const Walk &walk, Index row) {
    Cursor at = {};
    at.segment = divide(row, walk.segments);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (uint32_t index = 0; index < walk.loop_count; index++) {
        const Loop &loop = walk.loops[index];
        uint32_t turn = divide(row, loop.extent);
        for (int side = SRC; side <= DST; side++) {
            at.bytes[side] += turn * loop.bytes[side];
            at.buffers[side] += turn * loop.buffers[side];
        }
        at.tokens += turn * loop.tokens;
        at.scales += turn * loop.scales;
    }
    return at;
}

KVF_FN void add_axis(const AxisMap &map, uint32_t coordinate, uint64_t &bytes, uint32_t &buffer) {
    uint32_t low = divide(coordinate, map.period);
    bytes += coordinate * map.high.bytes + low * map.low.bytes;
    buffer += coordinate * uint32_t(map.high.buffers) + low * uint32_t(map.low.buffers);
}

enum Found { FOUND, OUT_OF_RANGE, PADDING };

// Adds to `address` what a side's id, token and buffer contribute, and gives its position in the ids.
KVF_FN Found look_up(const Side &side, const uint32_t *words, uint32_t tokens, uint32_t buffer, uint64_t &address,
                     uint32_t &position) {
    position = side.first_token + tokens;
    uint32_t token = divide(position, side.tokens_per_id);
    uint32_t place = uint32_t(side.ids) + position;
    int64_t id = place;
    if (side.id_form == IDS_INLINE) id = words[place];
    if (side.id_form == IDS_INLINE_SHORT) id = words[place / 2] >> place % 2 * 16 & 0xffff;
    if (side.id_form == IDS_I32) id = reinterpret_cast<const int32_t *>(side.ids)[position];
    if (side.id_form == IDS_I64) id = reinterpret_cast<const int64_t *>(side.ids)[position];
    if (uint64_t(id) >= side.id_limit) return id == -1 ? PADDING : OUT_OF_RANGE;
    uint32_t block = uint32_t(id);
    token += divide(block, side.slots_per_block);
    buffer += side.first_buffer;
    add_axis(side.block, block, address, buffer);
    add_axis(side.token, token, address, buffer);
    address += side.base;
    if (side.table) address += reinterpret_cast<const uint64_t *>(side.table)[buffer];
    return FOUND;
}

KVF_FN Row locate(const Walk &walk, const uint32_t *words, uint64_t index) {
    Cursor at = walk.rows >> 31 ? turn_loops(walk, index) : turn_loops(walk, uint32_t(index));
    uint64_t first = uint64_t(at.segment) * walk.segment, left = walk.run - first;
    Row row = {};
    row.src = at.bytes[SRC] + first * walk.sides[SRC].element;
    row.dst = at.bytes[DST] + first * walk.sides[DST].element;
    row.scale = walk.first_scale + at.scales;
    Found src = look_up(walk.sides[SRC], words, at.tokens, at.buffers[SRC], row.src, row.position);
    Found dst = look_up(walk.sides[DST], words, at.tokens, at.buffers[DST], row.dst, row.position);
    if (src == FOUND && dst == FOUND) {
        row.elements = left < walk.segment ? uint32_t(left) : walk.segment;
    } else if (src != PADDING && dst != PADDING && walk.report) {
        uint32_t slot = row.position < walk.last_report ? row.position : walk.last_report;
        reinterpret_cast<uint8_t *>(walk.report)[slot] = 1;
    }
    return row;
}

}  // namespace kvf
