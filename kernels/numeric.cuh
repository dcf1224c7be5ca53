// Arithmetic on elements, with the same bits as src/numeric. It compiles for the GPU, and as plain C++17 for tests.
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define KVF_FN __device__ __forceinline__
#else
#define KVF_FN inline
#endif

namespace kvf {

// The values of Dtype that a cast takes.
enum : uint32_t { F16 = 1, BF16 = 2, F32 = 3, F8E4M3 = 5, F8E5M2 = 6 };

#ifdef __CUDACC__
// These intrinsics are never fused or approximated.
KVF_FN float float_add(float a, float b) { return __fadd_rn(a, b); }
KVF_FN float float_multiply(float a, float b) { return __fmul_rn(a, b); }
KVF_FN float float_divide(float a, float b) { return __fdiv_rn(a, b); }
KVF_FN float from_bits(uint32_t bits) { return __uint_as_float(bits); }
KVF_FN uint32_t to_bits(float value) { return __float_as_uint(value); }
#else
KVF_FN float float_add(float a, float b) { return a + b; }
KVF_FN float float_multiply(float a, float b) { return a * b; }
KVF_FN float float_divide(float a, float b) { return a / b; }
KVF_FN float from_bits(uint32_t bits) {
    float value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}
KVF_FN uint32_t to_bits(float value) {
    uint32_t bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    return bits;
}
#endif

KVF_FN uint64_t mix_round(uint64_t x, uint64_t multiplier) {
    uint64_t product = x * multiplier;
    return product ^ (product >> 32);
}

KVF_FN uint64_t mix(uint64_t x) {
    return mix_round(mix_round(mix_round(x, 0x9e3779b97f4a7c15), 0xbf58476d1ce4e5b9), 0x94d049bb133111eb);
}

// The checksum keys of words 2 * pair and 2 * pair + 1.
KVF_FN void checksum_keys(uint64_t pair, uint64_t &k0, uint64_t &k1) {
    k0 = mix(pair + 1);
    k1 = mix_round(k0, 0x9e3779b97f4a7c15);
}

// The checksum of `length` bytes, from the halves of their 128-bit sum.
KVF_FN uint64_t checksum_finish(uint64_t low, uint64_t high, uint64_t length) {
    return mix(mix(mix(~length) ^ low) ^ high);
}

// Bytes 8 * word to 8 * word + 7 of the random pattern, little-endian.
KVF_FN uint64_t random_word(uint64_t seed, uint64_t word) { return mix(mix(~seed) + word); }

// A format with a narrower exponent than F32. It is data, so that one code path serves all three.
struct Narrow {
    uint32_t sign;      // the position of the sign bit
    uint32_t dropped;   // how many of F32's mantissa bits it lacks
    uint32_t bias;
    uint32_t finite;    // the largest finite magnitude
    uint32_t overflow;  // the magnitude written for anything too large
};

KVF_FN Narrow narrow(uint32_t dtype) {
    return dtype == F16      ? Narrow{15, 13, 15, 0x7bff, 0x7c00}
           : dtype == F8E4M3 ? Narrow{7, 20, 7, 0x7e, 0x7e}
                             : Narrow{7, 21, 15, 0x7b, 0x7b};
}

KVF_FN uint32_t shift_to_nearest_even(uint32_t bits, uint32_t shift) {
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

// The value of the element in the low bits of `bits`. Higher bits are ignored.
KVF_FN float decode(uint32_t dtype, uint32_t bits) {
    if (dtype == F32 || dtype == BF16) return from_bits(dtype == F32 ? bits : bits << 16);
    Narrow format = narrow(dtype);
    uint32_t magnitude = bits & ((1u << format.sign) - 1);
    uint32_t placed = magnitude << format.dropped | bits >> format.sign << 31;
    // Subnormals land on F32's subnormals, so one exact multiplication rebiases them and the rest alike.
    float finite = float_multiply(from_bits(placed), from_bits((254 - format.bias) << 23));
    return magnitude > format.finite ? from_bits(placed | 0x7f800000) : finite;
}

// Rounds to nearest even, saturates into FP8, and turns every NaN into the one with all bits set but the sign.
KVF_FN uint32_t encode(uint32_t dtype, float value) {
    uint32_t bits = to_bits(value), magnitude = bits & 0x7fffffff;
    bool nan = value != value;
    if (dtype == F32) return nan ? 0x7fffffff : bits;
    if (dtype == BF16) return nan ? 0x7fff : shift_to_nearest_even(bits, 16);
    Narrow format = narrow(dtype);
    uint32_t normal = shift_to_nearest_even(magnitude - ((127 - format.bias) << 23), format.dropped);
    normal = normal < format.overflow ? normal : format.overflow;
    // The last bit of this number is worth one subnormal step, so adding to it does the rounding.
    uint32_t anchor = (128 - format.bias + format.dropped) << 23;
    uint32_t subnormal = to_bits(float_add(from_bits(magnitude), from_bits(anchor))) - anchor;
    uint32_t rounded = magnitude < (128 - format.bias) << 23 ? subnormal : normal;
    return nan ? (1u << format.sign) - 1 : rounded | bits >> 31 << format.sign;
}

// Converts one element between two different dtypes. `scale` applies when exactly one of them is FP8.
KVF_FN uint32_t convert(uint32_t from, uint32_t to, float scale, uint32_t bits) {
    float value = decode(from, bits);
    bool from_fp8 = from >= F8E4M3, to_fp8 = to >= F8E4M3;
    if (from_fp8 && !to_fp8) value = float_multiply(value, scale);
    if (to_fp8 && !from_fp8) value = float_divide(value, scale);
    return encode(to, value);
}

}  // namespace kvf
