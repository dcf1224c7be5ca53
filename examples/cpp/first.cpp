// Offloads three blocks from an engine's cache into a pool with another layout. It needs no GPU.

#include <iostream>

#include <kvferry.hpp>

namespace kf = kvferry;

int main() try {
    auto context = kf::Context::create(kf::no_device);  // With a GPU: 0, Tier::device and Tier::pinned.
    const kf::Geometry geometry{/*blocks*/ 64, /*layers*/ 4, /*kv*/ 2, /*tokens*/ 16, /*heads*/ 8, /*dim*/ 128};
    auto engine = context.allocate(kf::Layout::parse("layer / kv block token head dim", kf::Dtype::bf16, geometry),
                                   kf::Tier::system);
    auto pool = context.allocate(kf::Layout::parse("block head layer kv token dim", kf::Dtype::bf16, geometry),
                                 kf::Tier::system);

    const auto src = engine.blocks({7, 3, 42}), dst = pool.blocks({0, 1, 2});
    context.fill(src, kf::Pattern::random(1)).wait();  // Stands in for the model.
    context.copy(src, dst).wait();

    const bool same = context.checksum(src) == context.checksum(dst);
    std::cout << "offloaded 3 blocks; the checksums " << (same ? "match" : "differ") << '\n';
    return same ? 0 : 1;
} catch (const kf::Error &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
