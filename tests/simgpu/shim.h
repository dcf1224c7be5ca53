// Forced in ahead of each kernel source, this makes CUDA C++ compile for the host.
#pragma once

#include <math.h>
#include <stddef.h>
#include <string.h>

#include <type_traits>

#include "device.h"

#define KVF_SIMGPU 1
#define __global__ __attribute__((visibility("default")))
#define __device__
#define __host__
#define __constant__
#define __shared__ static
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// __grid_constant__ is left for mk/simgpu.mk, which makes that parameter a reference.

constexpr int warpSize = 32;

#define SIMGPU_VECTORS(name, T)                                                          \
    struct __attribute__((may_alias, aligned(2 * sizeof(T)))) name##2 { T x, y; };       \
    struct __attribute__((may_alias, aligned(4 * sizeof(T)))) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                           \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIMGPU_VECTORS(uchar, unsigned char)
SIMGPU_VECTORS(ushort, unsigned short)
SIMGPU_VECTORS(int, int)
SIMGPU_VECTORS(uint, unsigned)
SIMGPU_VECTORS(float, float)
struct __attribute__((may_alias, aligned(16))) ulonglong2 { unsigned long long x, y; };
inline ulonglong2 make_ulonglong2(unsigned long long x, unsigned long long y) { return {x, y}; }

namespace simgpu {

template <class To, class From>
To bits(From from) {
    To to{};
    memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

// A source outside this lane's group of `width` lanes means the lane itself.
template <class T>
T shuffle(unsigned mask, T value, unsigned source, int width) {
    static_assert(sizeof(T) <= 8);
    if (source / width != lane() / width) source = lane();
    return bits<T>(warp_exchange(mask, bits<uint64_t>(value), source).value);
}

template <class T>
using Same = std::common_type_t<T>;

}  // namespace simgpu

inline void __syncthreads() { simgpu::block_barrier(false); }
inline int __syncthreads_count(int vote) { return simgpu::block_barrier(vote); }
inline int __syncthreads_or(int vote) { return simgpu::block_barrier(vote) != 0; }
inline int __syncthreads_and(int vote) { return simgpu::block_barrier(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { simgpu::warp_exchange(mask, 0, 0); }
inline unsigned __ballot_sync(unsigned mask, int vote) {
    return simgpu::warp_exchange(mask, vote != 0, 0).ballot;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
inline void __trap() { simgpu::trap(); }
inline void __nanosleep(unsigned) {}
inline void __threadfence_block() {}
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return simgpu::shuffle(mask, value, (simgpu::lane() & -width) + (source & (width - 1)), width);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    return simgpu::shuffle(mask, value, simgpu::lane() ^ flip, width);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    return simgpu::shuffle(mask, value, simgpu::lane() - delta, width);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    return simgpu::shuffle(mask, value, simgpu::lane() + delta, width);
}

#define SIMGPU_LOAD(name) \
    template <class T>    \
    T name(const T* from) { return *from; }
SIMGPU_LOAD(__ldg) SIMGPU_LOAD(__ldcs) SIMGPU_LOAD(__ldcg) SIMGPU_LOAD(__ldca) SIMGPU_LOAD(__ldcv)

#define SIMGPU_STORE(name) \
    template <class T>     \
    void name(T* to, simgpu::Same<T> value) { *to = value; }
SIMGPU_STORE(__stcs) SIMGPU_STORE(__stcg) SIMGPU_STORE(__stwb) SIMGPU_STORE(__stwt)

template <class A, class B>
constexpr std::common_type_t<A, B> min(A a, B b) { return b < a ? b : a; }
template <class A, class B>
constexpr std::common_type_t<A, B> max(A a, B b) { return a < b ? b : a; }

// No other simulated thread runs between the read and the write.
#define SIMGPU_ATOMIC(name, result)            \
    template <class T>                         \
    T name(T* at, simgpu::Same<T> value) {     \
        T old = *at;                           \
        *at = result;                          \
        return old;                            \
    }                                          \
    template <class T>                         \
    T name##_system(T* at, simgpu::Same<T> value) { return name(at, value); }
SIMGPU_ATOMIC(atomicAdd, old + value)
SIMGPU_ATOMIC(atomicSub, old - value)
SIMGPU_ATOMIC(atomicOr, old | value)
SIMGPU_ATOMIC(atomicAnd, old & value)
SIMGPU_ATOMIC(atomicXor, old ^ value)
SIMGPU_ATOMIC(atomicMin, min(old, value))
SIMGPU_ATOMIC(atomicMax, max(old, value))
SIMGPU_ATOMIC(atomicExch, value)
SIMGPU_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
template <class T>
T atomicCAS(T* at, simgpu::Same<T> expected, simgpu::Same<T> value) {
    return *at == expected ? atomicExch(at, value) : *at;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline unsigned long long __umul64hi(uint64_t a, uint64_t b) { return __uint128_t(a) * b >> 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline unsigned __brev(unsigned x) {
    unsigned reversed = 0;
    for (int bit = 0; bit < 32; bit++) reversed = reversed << 1 | (x >> bit & 1);
    return reversed;
}
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) >> (shift & 31);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) << (shift & 31) >> 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned result = 0;
    for (int i = 0; i < 4; ++i)
        result |= ((uint64_t(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
    return result;
}
inline float __uint_as_float(unsigned x) { return simgpu::bits<float>(x); }
inline float __int_as_float(int x) { return simgpu::bits<float>(x); }
inline unsigned __float_as_uint(float x) { return simgpu::bits<unsigned>(x); }
inline int __float_as_int(float x) { return simgpu::bits<int>(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
