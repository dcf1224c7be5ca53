// SHA-256 (FIPS 180-4), so that prefix_cache.cpp needs no other library. A server takes OpenSSL's, which is far faster.

#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <string>

/// The standard's constants: the first 32 bits after the point in a root of each of the first primes.
template <size_t count>
std::array<uint32_t, count> fractions_of_roots(double degree) {
    std::array<uint32_t, count> fractions{};
    for (uint32_t number = 2, found = 0; found < count; number++) {
        uint32_t divisor = 2;
        while (number % divisor != 0) divisor++;
        if (divisor == number) fractions[found++] = uint32_t(uint64_t(std::ldexp(std::pow(number, 1 / degree), 32)));
    }
    return fractions;
}

/// Gives 32 bytes.
inline std::string sha256(std::string message) {
    static const auto constants = fractions_of_roots<64>(3);
    static const auto first_state = fractions_of_roots<8>(2);
    const auto rotate = [](uint32_t word, int bits) { return word >> bits | word << (32 - bits); };
    const uint64_t length_in_bits = 8 * message.size();
    message += '\x80';
    while (message.size() % 64 != 56) message += '\0';
    for (int shift = 56; shift >= 0; shift -= 8) message += char(length_in_bits >> shift);

    auto state = first_state;
    for (size_t start = 0; start < message.size(); start += 64) {
        uint32_t words[64]{};
        for (size_t at = 0; at < 64; at++) words[at / 4] = words[at / 4] << 8 | uint8_t(message[start + at]);
        for (size_t at = 16; at < 64; at++) {
            const uint32_t x = words[at - 15], y = words[at - 2];
            words[at] = words[at - 16] + (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + words[at - 7] +
                        (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
        }
        auto work = state;
        for (size_t round = 0; round < 64; round++) {
            const auto [a, b, c, d, e, f, g, h] = work;
            const uint32_t first = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + ((e & f) ^ (~e & g)) +
                                   constants[round] + words[round];
            const uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
            work = {first + second, a, b, c, d + first, e, f, g};
        }
        for (size_t at = 0; at < 8; at++) state[at] += work[at];
    }
    std::string digest;
    for (const uint32_t word : state)
        for (int shift = 24; shift >= 0; shift -= 8) digest += char(word >> shift);
    return digest;
}
