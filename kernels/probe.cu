// Fills, verifies and checksums. One side of the nest is virtual: its "address" is a place in the pattern, or in the
// block's logical byte stream.
#include "rows.cuh"

using namespace kvf;

enum Pattern : uint32_t { CONSTANT, SEQUENCE, RANDOM };
using Sum = unsigned __int128;

// The eight bytes of the pattern from virtual address `at` on.
__device__ inline uint64_t pattern_at(const Walk &walk, uint64_t at) {
    constexpr uint64_t EACH = 0x0101010101010101;
    if (walk.pattern == CONSTANT) return walk.seed * EACH;
    // Adding without each byte's top bit keeps carries from crossing bytes.
    if (walk.pattern == SEQUENCE) return ((at & 0x7f) * EACH + 0x0706050403020100) ^ (at & 0x80) * EACH;
    uint32_t shift = uint32_t(at % 8) * 8;
    uint64_t word = random_word(walk.seed, at / 8);
    return shift == 0 ? word : word >> shift | random_word(walk.seed, at / 8 + 1) << (64 - shift);
}

struct alignas(16) Pair {
    uint64_t low, high;
};

template <typename Word>
__device__ inline Word expected(const Walk &walk, uint64_t at) {
    if constexpr (sizeof(Word) == 16) {
        return {pattern_at(walk, at), pattern_at(walk, at + 8)};
    } else {
        return Word(pattern_at(walk, at));
    }
}

// Calls `work` with a value of the widest type whose size divides `bits` in every lane.
template <typename Work>
__device__ inline void with_widest(const Row &row, uint64_t bits, Work work) {
    if (aligned(row, bits, 16)) return work(Pair{});
    if (aligned(row, bits, 4)) return work(uint32_t{});
    work(uint8_t{});
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2) kvf_fill(const __grid_constant__ NarrowParams p) {
    uint32_t element = p.walk.sides[DST].element;
    for_each_group(p.walk, p.words, [&](const Row &row, uint32_t count) {
        with_widest(row, row.dst | row.elements * element, [&](auto word) {
            using Word = decltype(word);
            deal<1>(
                count, row.elements * element, p.walk.segment * element, sizeof(Word),
                [&](const Share &share) { return expected<Word>(p.walk, from_lane(row.src, share.owner) + share.offset); },
                [&](const Share &share, const Word &value) {
                    Word *to = share_of<Word>(row.dst, share);
                    if (share.active) *to = value;
                });
        });
    });
}

// Adds the sum over all lanes to the totals of `position`. Limbs of 32 bits leave room for carries.
__device__ inline void publish(const Walk &walk, uint32_t position, Sum sum) {
    for (uint32_t distance = WARP / 2; distance > 0; distance /= 2) {
        uint64_t low = __shfl_xor_sync(ALL_LANES, uint64_t(sum), distance);
        uint64_t high = __shfl_xor_sync(ALL_LANES, uint64_t(sum >> 64), distance);
        sum += Sum(high) << 64 | low;
    }
    auto *totals = reinterpret_cast<unsigned long long *>(walk.totals) + 4 * uint64_t(position);
    if (lane() < 4 && sum != 0) atomicAdd(totals + lane(), (unsigned long long)uint32_t(sum >> 32 * lane()));
}

// This lane's part of the sum over long, aligned rows, taken one at a time. That spares `deal`'s shuffles and index
// arithmetic for each word, which would cost a third as much as the sum itself (`checksum`).
template <typename Term>
__device__ inline Sum sum_long_rows(const Row &row, uint32_t count, uint32_t bytes, Term term) {
    constexpr uint32_t STEP = WARP * sizeof(Pair);
    Sum sum = 0;
#pragma unroll 1
    for (uint32_t owner = 0; owner < count; owner++) {
        const Pair *from = share_of<const Pair>(row.src, Share{owner, 0, true});
        uint64_t at = from_lane(row.dst, owner);
        uint32_t length = from_lane(bytes, owner);
#pragma unroll 1
        for (uint32_t first = lane() * sizeof(Pair); first < length; first += IN_FLIGHT * STEP) {
            Pair values[IN_FLIGHT] = {};
#pragma unroll
            for (int step = 0; step < IN_FLIGHT; step++) {
                if (first + step * STEP < length) values[step] = from[first / sizeof(Pair) + step * WARP];
            }
#pragma unroll
            for (int step = 0; step < IN_FLIGHT; step++) {
                sum += term(values[step], at + first + step * STEP, first + step * STEP < length);
            }
        }
    }
    return sum;
}

// Sums `term(word, virtual address)` over the source's bytes, for each position.
template <typename Term>
__device__ inline void scan(const Walk &walk, const uint32_t *words, Term term) {
    uint32_t element = walk.sides[SRC].element;
    for_each_group(walk, words, [&](const Row &row, uint32_t count) {
        // A group nearly always has one position. One that has several takes a pass for each.
        uint32_t left = __ballot_sync(ALL_LANES, row.elements != 0);
        while (left != 0) {
            uint32_t position = from_lane(row.position, __ffs(left) - 1);
            uint32_t bytes = row.position == position ? row.elements * element : 0;
            Sum sum = 0;
            with_widest(row, row.src | row.dst | bytes, [&](auto word) {
                using Word = decltype(word);
                if (sizeof(Word) == sizeof(Pair) && walk.segment * element > (IN_FLIGHT - 1) * WARP * sizeof(Pair)) {
                    sum = sum_long_rows(row, count, bytes, term);
                    return;
                }
                deal<IN_FLIGHT>(
                    count, bytes, walk.segment * element, sizeof(Word),
                    [&](const Share &share) {
                        const Word *from = share_of<const Word>(row.src, share);
                        Word value = {};
                        if (share.active) value = *from;
                        return value;
                    },
                    [&](const Share &share, const Word &value) {
                        sum += term(value, from_lane(row.dst, share.owner) + share.offset, share.active);
                    });
            });
            publish(walk, position, sum);
            left &= ~__ballot_sync(ALL_LANES, bytes != 0);
        }
    });
}

__device__ inline bool operator==(const Pair &a, const Pair &b) { return a.low == b.low && a.high == b.high; }

// A position's total is not 0 exactly where one of its bytes is wrong.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2) kvf_verify(const __grid_constant__ NarrowParams p) {
    scan(p.walk, p.words, [&](auto word, uint64_t at, bool active) {
        return Sum(active && !(word == expected<decltype(word)>(p.walk, at)));
    });
}

// A lane with no share holds a word of 0, which adds nothing.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2) kvf_checksum(const __grid_constant__ NarrowParams p) {
    scan(p.walk, p.words, [](auto word, uint64_t at, bool) {
        uint64_t first, second;
        checksum_keys(at / 16, first, second);
        if constexpr (sizeof(word) == 16) {
            return Sum(word.low) * first + Sum(word.high) * second;
        } else {
            return Sum(uint64_t(word) << at % 8 * 8) * (at & 8 ? second : first);
        }
    });
}
