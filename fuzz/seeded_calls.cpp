// The C calls' fuzz target on seeded random bytes, with no fuzzer. Usage: seeded_calls FIRST_SEED END_SEED

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

extern "C" int run_calls(const uint8_t *data, size_t count);

int main(int count, char **arguments) {
    if (count != 3) return 2;
    int proved = 0;
    for (int seed = std::atoi(arguments[1]); seed < std::atoi(arguments[2]); ++seed) {
        // The last line shows which seed a crash came from.
        std::fprintf(stderr, "seed %d\n", seed);
        std::mt19937 random(seed);
        std::vector<uint8_t> data(1024);
        for (uint8_t &byte : data) byte = static_cast<uint8_t>(random());
        proved += run_calls(data.data(), data.size());
    }
    std::printf("%d copies were proved among the calls\n", proved);
    return proved > 0 ? 0 : 1;
}
