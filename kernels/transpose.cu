// Copies a loop nest whose rows are tiles, and transposes each. src/plan/transpose.rs cuts the tiles.
//
// A tile is a matrix of units. The source holds it as lines that are contiguous one way, and the destination as lines
// that are contiguous the other way. A warp reads the source's lines into its own stage in shared memory, and then
// gathers the destination's lines from there, so that both sides take wide, coalesced accesses.
#include "rows.cuh"

namespace kvf {

// The most bytes in a tile, and the size of a warp's stage (`permute_transposed`).
constexpr uint32_t STAGE_BYTES = 2048;

// How one side holds a tile. src/cuda/params.rs mirrors these structs.
struct Lines {
    uint64_t pitch;  // bytes from the start of one line to the next
    Divisor bytes, count;
};

struct Tile {
    Lines sides[2];
    uint32_t bytes;
    uint32_t per_stage;      // tiles that fit in a stage
    uint32_t unit_shift;     // a unit has 2^unit_shift bytes
    uint32_t swizzle_shift;  // see `staged`
};

struct TransposeParams {
    Params<2560> nest;
    Tile tile;
};

// The tiles that pass through a warp's stage together.
struct Pass {
    uint8_t *stage;
    uint32_t first_owner;  // the lane that located the first tile
    uint32_t bytes;
};

// A byte of a pass, in the order of one side.
struct Spot {
    uint32_t tile, line, offset;
    uint64_t address;  // 0 where there is nothing to move
};

// Every lane must call this. `own_start` is where this lane's own tile starts on that side, or 0 if it is skipped.
__device__ inline Spot find_spot(const Lines &lines, const Pass &pass, uint64_t own_start, uint32_t byte) {
    Spot spot = {byte, 0, 0, 0};
    spot.offset = divide(spot.tile, lines.bytes);
    spot.line = divide(spot.tile, lines.count);
    uint64_t start = from_lane(own_start, (pass.first_owner + spot.tile) % WARP);
    if (byte < pass.bytes && start != 0) spot.address = start + spot.line * lines.pitch + spot.offset;
    return spot;
}

template <typename Word>
__device__ inline Word *global(uint64_t address) {
#ifdef __CUDA_ARCH__
    return static_cast<Word *>(__cvta_global_to_generic(address));
#else
    return reinterpret_cast<Word *>(address);
#endif
}

// The stage holds bytes in the source's order. Neighbouring lanes gather from places about 2^(swizzle_shift + 4) bytes
// apart, which would all be in one bank, so the 16-byte words of every 128 bytes are permuted by those higher bits.
template <typename Word>
__device__ inline Word &staged(const Tile &tile, const Pass &pass, uint32_t byte) {
    return *reinterpret_cast<Word *>(pass.stage + (byte ^ (byte >> tile.swizzle_shift & 0x70)));
}

template <typename Word>
__device__ inline void read_lines(const Tile &tile, const Pass &pass, uint64_t own_start) {
    constexpr uint32_t STRIDE = WARP * sizeof(Word);
#pragma unroll 1
    for (uint32_t first = 0; first < pass.bytes; first += IN_FLIGHT * STRIDE) {
        uint32_t byte = first + lane() * sizeof(Word);
        Word words[IN_FLIGHT] = {};
#pragma unroll
        for (int step = 0; step < IN_FLIGHT; step++) {
            Spot from = find_spot(tile.sides[SRC], pass, own_start, byte + step * STRIDE);
            if (from.address != 0) words[step] = *global<const Word>(from.address);
        }
        // A stage is a whole number of these rounds, so words past the pass's end still fall inside it.
        static_assert(STAGE_BYTES % (IN_FLIGHT * STRIDE) == 0);
#pragma unroll
        for (int step = 0; step < IN_FLIGHT; step++) staged<Word>(tile, pass, byte + step * STRIDE) = words[step];
    }
}

// Joins pieces that lie `gap` bytes apart in the stage.
template <typename Word, typename Piece>
__device__ inline Word gather(const Tile &tile, const Pass &pass, uint32_t byte, uint32_t gap) {
    if constexpr (sizeof(Word) == sizeof(Piece)) {
        return staged<Word>(tile, pass, byte);
    } else if constexpr (sizeof(Word) == 4) {
        uint32_t word = 0;
#pragma unroll
        for (uint32_t piece = 0; piece < 4 / sizeof(Piece); piece++) {
            word |= uint32_t(staged<Piece>(tile, pass, byte + piece * gap)) << piece * 8 * sizeof(Piece);
        }
        return word;
    } else if constexpr (sizeof(Piece) == 8) {
        uint2 low = staged<uint2>(tile, pass, byte), high = staged<uint2>(tile, pass, byte + gap);
        return {low.x, low.y, high.x, high.y};
    } else {
        auto quarter = [&](uint32_t index) {
            return gather<uint32_t, Piece>(tile, pass, byte + index * (4 / sizeof(Piece)) * gap, gap);
        };
        return {quarter(0), quarter(1), quarter(2), quarter(3)};
    }
}

// A piece is a unit, or a whole word where that is no larger.
template <typename Word, typename Piece>
__device__ inline void write_lines(const Tile &tile, const Pass &pass, uint64_t own_start) {
    uint32_t source_line = tile.sides[SRC].bytes.value;
#pragma unroll 1
    for (uint32_t first = 0; first < pass.bytes; first += WARP * sizeof(Word)) {
        Spot to = find_spot(tile.sides[DST], pass, own_start, first + lane() * sizeof(Word));
        if (to.address == 0) continue;
        // Unit u of the destination's line l is unit l of the source's line u.
        uint32_t unit = to.offset >> tile.unit_shift, inside = to.offset - (unit << tile.unit_shift);
        uint32_t byte = to.tile * tile.bytes + unit * source_line + (to.line << tile.unit_shift) + inside;
        store_once(global<Word>(to.address), gather<Word, Piece>(tile, pass, byte, source_line));
    }
}

// The widest access that one side of all the warp's tiles allows.
__device__ inline uint32_t widest_access(const Row &row, uint64_t start, const Lines &lines) {
    uint64_t bits = start | lines.pitch | lines.bytes.value;
    if (aligned(row, bits, 16)) return 16;
    if (aligned(row, bits, 4)) return 4;
    return aligned(row, bits, 2) ? 2 : 1;
}

__device__ inline void read_pass(const Tile &tile, const Pass &pass, uint64_t own_start, uint32_t width) {
    if (width == 16) return read_lines<uint4>(tile, pass, own_start);
    if (width == 4) return read_lines<uint32_t>(tile, pass, own_start);
    if (width == 2) return read_lines<uint16_t>(tile, pass, own_start);
    read_lines<uint8_t>(tile, pass, own_start);
}

__device__ inline void write_pass(const Tile &tile, const Pass &pass, uint64_t own_start, uint32_t width) {
    uint32_t unit = 1u << tile.unit_shift;
    if (width == 16) {
        if (unit == 1) return write_lines<uint4, uint8_t>(tile, pass, own_start);
        if (unit == 2) return write_lines<uint4, uint16_t>(tile, pass, own_start);
        if (unit == 4) return write_lines<uint4, uint32_t>(tile, pass, own_start);
        if (unit == 8) return write_lines<uint4, uint2>(tile, pass, own_start);
        return write_lines<uint4, uint4>(tile, pass, own_start);
    }
    if (width == 4) {
        if (unit == 1) return write_lines<uint32_t, uint8_t>(tile, pass, own_start);
        if (unit == 2) return write_lines<uint32_t, uint16_t>(tile, pass, own_start);
        return write_lines<uint32_t, uint32_t>(tile, pass, own_start);
    }
    if (width == 2 && unit >= 2) return write_lines<uint16_t, uint16_t>(tile, pass, own_start);
    write_lines<uint8_t, uint8_t>(tile, pass, own_start);
}

}  // namespace kvf

using namespace kvf;

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2) kvf_transpose(const __grid_constant__ TransposeParams p) {
    __shared__ uint4 stages[MAX_THREADS / WARP][STAGE_BYTES / sizeof(uint4)];
    uint8_t *stage = reinterpret_cast<uint8_t *>(stages[threadIdx.x / WARP]);
    const Tile &tile = p.tile;
    for_each_group(p.nest.walk, p.nest.words, [&](const Row &row, uint32_t count) {
        uint64_t src = row.elements != 0 ? row.src : 0, dst = row.elements != 0 ? row.dst : 0;
        uint32_t read_width = widest_access(row, src, tile.sides[SRC]);
        uint32_t write_width = widest_access(row, dst, tile.sides[DST]);
#pragma unroll 1
        for (uint32_t first = 0; first < count; first += tile.per_stage) {
            Pass pass = {stage, first, min(count - first, tile.per_stage) * tile.bytes};
            read_pass(tile, pass, src, read_width);
            __syncwarp();
            write_pass(tile, pass, dst, write_width);
            __syncwarp();
        }
    });
}
