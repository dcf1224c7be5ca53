// Packs a cache's values into a packed pool, or unpacks them, a packet for each warp. The gather or the scatter is
// part of the same pass. src/cuda/packing.rs mirrors the parameters.
#include "codec.cuh"

using namespace kvf;

constexpr uint32_t WARPS = 4, THREADS = WARPS * WARP, CHUNK_BYTES = 16;
// As many as Hopper's shared memory holds, so that registers allow no fewer.
constexpr uint32_t BLOCKS_ON_AN_SM = 6;

// Of all that a context's kernels have packed: the bytes of the values, and of their packets.
struct Totals {
    unsigned long long raw_bytes, packed_bytes;
    uint32_t running_blocks;
};

// The kv, the heads or the layers of the copy.
struct SheetAxis {
    Divisor count;
    uint32_t raw_start, pool_start, pool_extent;
    uint32_t scale_step, unused;
    AxisMap raw;
};

struct Packing {
    uint64_t primary, overflow;  // the pool's two areas
    uint64_t staged;             // where the primary places of just these packets lie in order instead; or 0
    uint64_t heads;              // each packet's first granule, where they share the overflow area; or 0
    uint64_t totals, published;  // on the GPU, and their copy for the host
    uint64_t report;             // as a walk's
    uint32_t last_report, first_scale;
    uint32_t items;   // packets, counted through a sheet, the three axes, and the pool's ids
    uint32_t tokens;  // of the copy
    uint32_t granules, granule_words;
    uint32_t first_area;    // the word at which the addresses of each block's two areas start, if they are apart
    uint32_t is_apart;      // whether each block has areas of its own
    uint32_t has_tails;     // whether the second starts with the offset of each packet's overflow
    uint32_t is_a_measure;  // whether the pool is only headers
    uint32_t has_slots;
    uint32_t has_chunks;  // whether values are unchanged, and contiguous for 16 bytes at a time
    Format format;
    Divisor packets, dim, block_tokens;
    SheetAxis axes[3];
    AxisMap raw_dim;
    Side raw;
    Side pool;  // its addresses are slots
};

template <int WORDS>
struct PackingParams {
    Packing packing;
    uint32_t words[WORDS];
};

// The packet that a warp works on.
struct Item {
    uint64_t primary, overflow;  // its places, or for the second the head of its chain, or its block's tail
    uint32_t in_block;           // its number
    uint64_t raw_bytes;  // what the sheet adds to the raw side's addresses
    uint32_t raw_buffer, scale;
    uint32_t first_value;             // of the packet, in its sheet
    uint32_t first_token, end_token;  // those of the sheet that the copy covers
    uint32_t token_offset;            // from a token of the sheet to one of the copy
    uint32_t position;                // in the pool's ids
    Found found;
};

__device__ inline Found find_slot(const Packing &p, const uint32_t *words, uint32_t token, uint32_t &position,
                                  uint64_t &slot) {
    slot = 0;
    return look_up(p.pool, words, token, 0, slot, position);
}

// How many slots from this token on follow one another in one block. It is 0 unless they start here, so that one warp
// unpacks a packet for them all.
__device__ inline uint32_t run_of_slots(const Packing &p, const uint32_t *words, uint32_t token, uint64_t slot,
                                        uint32_t in_block) {
    auto follows = [&](int steps) {
        uint32_t position;
        uint64_t other;
        bool is_near = token + steps < p.tokens && in_block + steps < p.block_tokens.value;
        return is_near && find_slot(p, words, token + steps, position, other) == FOUND && other == slot + steps;
    };
    if (follows(-1)) return 0;
    for (uint32_t run = 0;; run += WARP) {
        uint32_t ends = __ballot_sync(ALL_LANES, !follows(run + lane()));
        if (ends) return run + __ffs(ends) - 1;
    }
}

__device__ inline Item find_item(const Packing &p, const uint32_t *words, uint32_t index) {
    Item item = {};
    item.scale = p.first_scale;
    uint32_t rest = index, packet = divide(rest, p.packets);
    uint64_t number = packet, per_block = p.packets.value;
    item.first_value = packet * p.format.values;
#pragma unroll 1
    for (const SheetAxis &axis : p.axes) {
        uint32_t at = divide(rest, axis.count);
        add_axis(axis.raw, axis.raw_start + at, item.raw_bytes, item.raw_buffer);
        item.scale += at * axis.scale_step;
        number += (axis.pool_start + at) * per_block;
        per_block *= axis.pool_extent;
    }

    uint32_t per_id = p.pool.tokens_per_id.value, lead = p.pool.first_token % per_id;
    uint32_t token = rest == 0 ? 0 : rest * per_id - lead;
    uint32_t tokens = min((rest + 1) * per_id - lead, p.tokens) - token;
    uint64_t slot;
    item.found = find_slot(p, words, token, item.position, slot);
    uint64_t block = slot;
    item.first_token = divide(block, p.block_tokens);
    if (p.has_slots && item.found == FOUND) tokens = run_of_slots(p, words, token, slot, item.first_token);
    item.end_token = item.first_token + tokens;
    item.token_offset = token - item.first_token;

    item.in_block = uint32_t(number);
    uint64_t primary = p.primary, overflow = p.overflow;
    if (p.is_apart) {
        const uint32_t *areas = words + p.first_area + 4 * rest;
        primary = areas[0] | uint64_t(areas[1]) << 32;
        overflow = areas[2] | uint64_t(areas[3]) << 32;
    } else {
        number += block * per_block;
    }
    uint32_t place_bytes = p.is_a_measure ? HEADER_BYTES : p.format.primary_bytes;
    item.primary = p.staged ? p.staged + uint64_t(index) * place_bytes : primary + number * place_bytes;
    if (!p.has_tails) overflow += number * p.format.overflow_bytes;
    item.overflow = p.heads ? p.heads + number * sizeof(uint32_t) : overflow;
    return item;
}

// Whether the copy covers any of the packet's values.
__device__ inline bool is_wanted(const Packing &p, const Item &item) {
    uint32_t first = max(item.first_value, item.first_token * p.dim.value);
    return first < min(item.first_value + p.format.values, item.end_token * p.dim.value);
}

// The raw side's address of one of the sheet's tokens, or 0 if either side's id is padding or out of range.
__device__ inline uint64_t find_token(const Packing &p, const uint32_t *words, const Item &item, bool packs,
                                      uint32_t token) {
    uint64_t address = item.raw_bytes;
    uint32_t position;
    Found found = look_up(p.raw, words, token + item.token_offset, item.raw_buffer, address, position);
    if (found == FOUND && item.found == FOUND) return address;
    if (found != PADDING && item.found != PADDING && p.report) {
        reinterpret_cast<uint8_t *>(p.report)[min(packs ? item.position : position, p.last_report)] = 1;
    }
    return 0;
}

// Calls `visit(offset in the packet's raw bytes, address or 0, whether the sheet has that value)` for each chunk, or
// else each value, of this lane's.
template <typename Visit>
__device__ inline void for_each_part(const Packing &p, const uint32_t *words, const Item &item, bool packs,
                                     Visit visit) {
    uint32_t step = p.has_chunks ? CHUNK_BYTES / p.format.element : 1;
#pragma unroll 1
    for (uint32_t value = lane() * step; value < p.format.values; value += WARP * step) {
        uint32_t token = item.first_value + value, dim = divide(token, p.dim), no_buffer = 0;
        bool is_covered = token >= item.first_token && token < item.end_token;
        uint64_t address = is_covered ? find_token(p, words, item, packs, token) : 0;
        if (address) add_axis(p.raw_dim, dim, address, no_buffer);
        visit(value * p.format.element, address, token < p.block_tokens.value);
    }
}

// With `__cvta_global_to_generic` here, nvcc 12.4 never finishes compiling.
template <typename T>
__device__ inline T *global(uint64_t address) {
    return reinterpret_cast<T *>(address);
}

// Moves a chunk or a value between the raw side and the bench, with the copy's cast.
__device__ inline void move_part(const Packing &p, const Side &src, const Side &dst, float scale, const uint8_t *from,
                                 uint8_t *to, uint64_t raw_address) {
    if (p.has_chunks && raw_address % CHUNK_BYTES == 0) {
        *reinterpret_cast<uint4 *>(to) = *reinterpret_cast<const uint4 *>(from);
    } else if (p.has_chunks) {
#pragma unroll 1
        for (uint32_t byte = 0; byte < CHUNK_BYTES; byte++) to[byte] = from[byte];
    } else {
        uint32_t bits = 0;
#pragma unroll 1
        for (uint32_t byte = 0; byte < src.element; byte++) bits |= uint32_t(from[byte]) << 8 * byte;
        if (src.dtype != dst.dtype) bits = convert(src.dtype, dst.dtype, scale, bits);
#pragma unroll 1
        for (uint32_t byte = 0; byte < dst.element; byte++) to[byte] = uint8_t(bits >> 8 * byte);
    }
}

// The usual case, in which a packet is parts of at most 32 aligned rows, and the copy covers them all. Then a lane
// looks up one token for the warp, and not one for each of its own chunks.
struct Rows {
    bool is_usual;
    uint32_t first_token;
    uint64_t own;  // the address of this lane's
};

__device__ inline Rows find_rows(const Packing &p, const uint32_t *words, const Item &item, bool packs) {
    uint32_t first = item.first_value, last = first + p.format.values - 1;
    divide(first, p.dim);
    divide(last, p.dim);
    bool is_covered = first >= item.first_token && last < item.end_token;
    if (!p.has_chunks || p.raw_dim.period.value < p.dim.value || !is_covered || last - first >= WARP) return {};
    uint64_t own = find_token(p, words, item, packs, min(first + lane(), last));
    return {__all_sync(ALL_LANES, own != 0 && own % CHUNK_BYTES == 0) != 0, first, own};
}

// Where one of the packet's chunks lies in the rows. All lanes must call it.
__device__ inline uint4 *chunk_in(const Packing &p, const Item &item, const Rows &rows, uint32_t chunk) {
    uint32_t token = item.first_value + chunk * (CHUNK_BYTES / p.format.element), dim = divide(token, p.dim);
    return global<uint4>(from_lane(rows.own, token - rows.first_token) + dim * p.format.element);
}

__device__ inline void gather_rows(const Packing &p, const Item &item, const Rows &rows, Bench &bench) {
    uint32_t count = raw_bytes(p.format) / CHUNK_BYTES;
#pragma unroll 1
    for (uint32_t first = lane(); first < count + lane(); first += IN_FLIGHT * WARP) {
        uint4 chunks[IN_FLIGHT];
#pragma unroll
        for (uint32_t step = 0; step < IN_FLIGHT; step++) {
            chunks[step] = *chunk_in(p, item, rows, min(first + step * WARP, count - 1));
        }
#pragma unroll
        for (uint32_t step = 0; step < IN_FLIGHT; step++) {
            if (first + step * WARP < count) reinterpret_cast<uint4 *>(bench.raw)[first + step * WARP] = chunks[step];
        }
    }
    __syncwarp();
}

__device__ inline void scatter_rows(const Packing &p, const Item &item, const Rows &rows, const Bench &bench) {
    uint32_t count = raw_bytes(p.format) / CHUNK_BYTES;
#pragma unroll 1
    for (uint32_t chunk = lane(); chunk < count + lane(); chunk += WARP) {
        uint4 *to = chunk_in(p, item, rows, min(chunk, count - 1));
        if (chunk < count) *to = reinterpret_cast<const uint4 *>(bench.raw)[chunk];
    }
}

// All the loads come before the first store, since either place may be across the link.
__device__ inline void fetch(uint4 *to, uint64_t from, uint32_t bytes) {
    constexpr uint32_t DEPTH = 6;
#pragma unroll 1
    for (uint32_t first = lane(); first < bytes / CHUNK_BYTES; first += DEPTH * WARP) {
        uint4 chunks[DEPTH];
#pragma unroll
        for (uint32_t step = 0; step < DEPTH; step++) {
            uint32_t at = first + step * WARP;
            if (at < bytes / CHUNK_BYTES) chunks[step] = global<const uint4>(from)[at];
        }
#pragma unroll
        for (uint32_t step = 0; step < DEPTH; step++) {
            uint32_t at = first + step * WARP;
            if (at < bytes / CHUNK_BYTES) to[at] = chunks[step];
        }
    }
    __syncwarp();
}

// The bytes of a packet that its primary place has no room for, in whole chunks.
__device__ inline uint32_t overflow_of(const Format &format, uint32_t length) {
    return (max(length, format.primary_bytes) - format.primary_bytes + CHUNK_BYTES - 1) / CHUNK_BYTES * CHUNK_BYTES;
}

// Calls `visit(word of the packet, its place, what that holds)` for each of this lane's words that lie in granules, as
// far as the chain reaches.
template <typename Visit>
__device__ inline void for_each_chained_word(const Packing &p, const Item &item, uint32_t length, Visit visit) {
    // A granule's last word is the number of the next, from 1 on.
    uint32_t first = p.format.primary_bytes / 4, end = length / 4, payload = p.granule_words - 1;
    uint32_t granule = first < end ? *global<const uint32_t>(item.overflow) : 0;
#pragma unroll 1
    for (; first < end && granule - 1 < p.granules; first += payload) {
        uint32_t *place = global<uint32_t>(p.overflow) + uint64_t(granule - 1) * p.granule_words + lane();
        uint32_t held = lane() < p.granule_words ? *place : 0;
        if (lane() < payload && first + lane() < end) visit(first + lane(), place, held);
        granule = from_lane(held, payload);
    }
}

// What the chain lacks reads as zeros.
__device__ inline void fetch_chain(const Packing &p, const Item &item, uint32_t length, uint32_t *packet) {
    clear_words(packet + p.format.primary_bytes / 4, overflow_of(p.format, length) / 4);
    __syncwarp();
    for_each_chained_word(p, item, length, [&](uint32_t word, uint32_t *, uint32_t held) { packet[word] = held; });
}

__device__ inline void load_and_unpack(const Packing &p, const Item &item, Bench &bench) {
    const Format &format = p.format;
    uint4 *packet = reinterpret_cast<uint4 *>(bench.packet);
    fetch(packet, item.primary, format.primary_bytes);
    uint32_t length = packet_length(format, bench.packet[0]), overflow = overflow_of(format, length);
    if (p.heads) fetch_chain(p, item, length, bench.packet);
    uint32_t offset = p.has_tails && overflow ? global<const uint32_t>(item.overflow)[item.in_block] : 0;
    fetch(packet + format.primary_bytes / CHUNK_BYTES, item.overflow + offset, p.heads ? 0 : overflow);
    with_dtype(format, [&](auto known) { unpack_packet(known, bench); });
    __syncwarp();
}

// Gathers any packet's values, and says whether the copy writes any. Tokens that the copy skips keep their values, so
// then the old packet is unpacked and gathered over.
__device__ inline bool gather_parts(const Packing &p, const uint32_t *words, const Item &item, float scale,
                                    Bench &bench) {
    uint8_t *raw = reinterpret_cast<uint8_t *>(bench.raw);
#pragma unroll 1
    for (bool has_old = false;; has_old = true) {
        bool has_any = false, lacks_any = false;
        for_each_part(p, words, item, true, [&](uint32_t offset, uint64_t address, bool is_in_sheet) {
            if (address) move_part(p, p.raw, p.pool, scale, global<const uint8_t>(address), raw + offset, address);
            uint32_t filler = is_in_sheet ? 0 : p.has_chunks ? CHUNK_BYTES : p.format.element;
#pragma unroll 1
            for (uint32_t byte = 0; byte < filler; byte++) raw[offset + byte] = 0;
            has_any |= address != 0;
            lacks_any |= is_in_sheet && !address;
        });
        __syncwarp();
        if (!__any_sync(ALL_LANES, has_any)) return false;
        if (has_old || !__any_sync(ALL_LANES, lacks_any)) return true;
        load_and_unpack(p, item, bench);
    }
}

// It gives the packet's length.
__device__ inline uint32_t pack_and_store(const Packing &p, const Item &item, Bench &bench) {
    const Format &format = p.format;
    uint32_t length = with_dtype(format, [&](auto known) { return pack_packet(known, bench); });
    const uint4 *packet = reinterpret_cast<const uint4 *>(bench.packet);
    uint32_t primary = format.primary_bytes / CHUNK_BYTES, overflow = overflow_of(format, length) / CHUNK_BYTES;
    for (uint32_t at = lane(); at < primary; at += WARP) store_once(global<uint4>(item.primary) + at, packet[at]);
    if (p.heads) {
        for_each_chained_word(p, item, length, [&](uint32_t word, uint32_t *place, uint32_t) {
            *place = bench.packet[word];
        });
        return length;
    }
    for (uint32_t at = lane(); at < overflow; at += WARP) {
        store_once(global<uint4>(item.overflow) + at, packet[primary + at]);
    }
    return length;
}

__device__ inline void measure_and_store(const Format &format, const Item &item, const Bench &bench) {
    uint32_t header = with_dtype(format, [&](auto known) { return measure_packet(known, bench.raw); });
    if (lane() == 0) *global<uint32_t>(item.primary) = header;
}

// Adds a thread block's bytes to the totals. Whichever block leaves none running copies them for the host, and again
// if they have changed meanwhile, since its copy may have landed on a newer one.
__device__ inline void add_to_totals(const Packing &p, uint64_t raw_bytes, uint64_t packed_bytes) {
    Totals *totals = global<Totals>(p.totals);
    atomicAdd(&totals->raw_bytes, raw_bytes);
    atomicAdd(&totals->packed_bytes, packed_bytes);
    __threadfence();
    if (atomicSub(&totals->running_blocks, 1) != 1) return;
    volatile Totals *latest = totals, *published = global<Totals>(p.published);
    do {
        __threadfence();
        published->raw_bytes = raw_bytes = latest->raw_bytes;
        published->packed_bytes = packed_bytes = latest->packed_bytes;
        __threadfence_system();
    } while (latest->raw_bytes != raw_bytes || latest->packed_bytes != packed_bytes);
}

// Calls `work(item, bench, scale)` in every lane, for each packet that falls to this warp and has a good id.
template <typename Work>
__device__ inline void for_each_item(const Packing &p, const uint32_t *words, bool packs, Work work) {
    __shared__ Bench benches[WARPS];
    uint32_t warp = threadIdx.x / WARP;
    for (uint32_t index = blockIdx.x * WARPS + warp; index < p.items; index += gridDim.x * WARPS) {
        Item item = find_item(p, words, index);
        if (item.found == OUT_OF_RANGE) {
            for (uint32_t token = item.first_token + lane(); token < item.end_token; token += WARP) {
                find_token(p, words, item, packs, token);
            }
        }
        if (item.found == FOUND && is_wanted(p, item)) {
            work(item, benches[warp], reinterpret_cast<const float *>(words)[item.scale]);
            __syncwarp();
        }
    }
}

__device__ inline void pack(const Packing &p, const uint32_t *words) {
    __shared__ uint64_t raw_bytes[WARPS], packed_bytes[WARPS];
    uint32_t warp = threadIdx.x / WARP;
    if (lane() == 0) raw_bytes[warp] = packed_bytes[warp] = 0;
    if (threadIdx.x == 0 && !p.is_a_measure) atomicAdd(&global<Totals>(p.totals)->running_blocks, 1);

    for_each_item(p, words, true, [&](const Item &item, Bench &bench, float scale) {
        Rows rows = find_rows(p, words, item, true);
        if (rows.is_usual) gather_rows(p, item, rows, bench);
        if (!rows.is_usual && !gather_parts(p, words, item, scale, bench)) return;
        if (p.is_a_measure) return measure_and_store(p.format, item, bench);
        uint32_t length = pack_and_store(p, item, bench);
        uint32_t values = min(p.format.values, p.block_tokens.value * p.dim.value - item.first_value);
        if (lane() == 0) {
            raw_bytes[warp] += values * p.format.element;
            packed_bytes[warp] += max(length, p.format.primary_bytes);
        }
    });

    __syncthreads();
    if (threadIdx.x != 0 || p.is_a_measure) return;
    for (uint32_t other = 1; other < WARPS; other++) {
        raw_bytes[0] += raw_bytes[other];
        packed_bytes[0] += packed_bytes[other];
    }
    add_to_totals(p, raw_bytes[0], packed_bytes[0]);
}

__device__ inline void unpack(const Packing &p, const uint32_t *words) {
    for_each_item(p, words, false, [&](const Item &item, Bench &bench, float scale) {
        Rows rows = find_rows(p, words, item, false);
        load_and_unpack(p, item, bench);
        if (rows.is_usual) return scatter_rows(p, item, rows, bench);
        const uint8_t *raw = reinterpret_cast<const uint8_t *>(bench.raw);
        for_each_part(p, words, item, false, [&](uint32_t offset, uint64_t address, bool) {
            if (address) move_part(p, p.pool, p.raw, scale, raw + offset, global<uint8_t>(address), address);
        });
    });
}

#define PACKING_ENTRY(body, count)                                             \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_ON_AN_SM)     \
        kvf_##body##_##count(const __grid_constant__ PackingParams<count> p) { \
        body(p.packing, p.words);                                              \
    }

PACKING_ENTRY(pack, 512)
PACKING_ENTRY(pack, 7900)
PACKING_ENTRY(unpack, 512)
PACKING_ENTRY(unpack, 7900)
