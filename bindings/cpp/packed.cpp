// Packed pools, on the host.

#include "check.hpp"

namespace {

/// A block is one packet. These are the room that it takes raw, as a constant, and as random bytes.
constexpr uint64_t raw_bytes = 4096, least_bytes = 2816, longest_bytes = 4100;

kf::Layout one_packet_blocks() { return OK(kf::Layout::parse("universal", kf::Dtype::bf16, {4, 1, 1, 16, 1, 128})); }

kf::AllocateOptions lossless(uint64_t budget_bytes) {
    kf::AllocateOptions options;
    options.codec = kf::Codec::lossless;
    options.budget_bytes = budget_bytes;
    return options;
}

}  // namespace

TEST(a_packed_pool_gives_every_bit_back_and_says_what_it_saved) {
    const auto context = host_context();
    const auto raw = OK(context.allocate(one_packet_blocks(), kf::Tier::system));
    const auto pool = OK(context.allocate(one_packet_blocks(), kf::Tier::system, lossless(0)));
    CHECK(OK(pool.info()).codec == kf::Codec::lossless && OK(raw.info()).codec == kf::Codec::none);
    RUN(context.fill(raw.blocks({0}), kf::Pattern::constant(0x3f)));
    RUN(context.fill(raw.blocks({1}), kf::Pattern::random(1)));
    RUN(context.copy(raw.blocks({0, 1}), pool.blocks({3, 2})));
    RUN(context.copy(pool.blocks({3, 2}), raw.blocks({2, 3})));
    CHECK(OK(context.checksum(raw.blocks({2, 3}))) == OK(context.checksum(raw.blocks({0, 1}))));

    CHECK(OK(pool.stored_bytes({3, 2})) == std::vector<uint64_t>{least_bytes, longest_bytes});
    CHECK(OK(context.counter(kf::Counter::packed_raw_bytes)) == 2 * raw_bytes);
    CHECK(OK(context.counter(kf::Counter::packed_bytes)) == least_bytes + longest_bytes);
    FAILS(invalid_argument, "blocks[0] is 4", pool.stored_bytes({4}));
    FAILS(unsupported, "no addresses", pool.locate(0, 0, 0));
}

TEST(a_block_that_is_over_a_shared_pools_budget_fails_alone) {
    const auto context = host_context();
    const auto pool = OK(kf::allocate_shared(context, one_packet_blocks(), kf::Tier::system, lossless(13000)));
    const auto fill = OK(context.fill(pool.blocks({1, 2}), kf::Pattern::random(1)));
    FAILS(no_room, "block 2", fill.wait());
    CHECK(OK(fill.statuses(0, 2)) == std::vector<kf::Status>{kf::Status::ok, kf::Status::no_room});
    OK(context.verify(pool.blocks({1}), kf::Pattern::random(1)));
}
