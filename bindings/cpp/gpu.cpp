// What needs a GPU, real or simulated.

#include "check.hpp"

template <class T>
static T *host_pointer(const kf::Buffer &buffer) {
    return static_cast<T *>(OK(buffer.info()).pointer);
}

TEST(the_driver_is_described) {
    if (!have_gpu()) return FAILS(no_gpu, "", kf::Context::create(0));
    const auto driver = OK(kf::driver_info());
    const auto device = OK(kf::device_info(0));
    CHECK(driver.version >= 12040 && driver.devices >= 1);
    CHECK(!device.name.empty() && device.memory_bytes > 0 && device.compute_capability >= 75);
}

TEST(streams_order_copies_with_device_ids) {
    if (!have_gpu()) return;
    const auto context = OK(kf::Context::create(0));
    const HostCache src(context, nhd, true), dst(context, nhd, false);
    const auto layout = OK(kf::Layout::parse(hnd, kf::Dtype::u16, geometry));
    const auto first = OK(context.allocate(layout, kf::Tier::device)), second = OK(context.allocate(layout, kf::Tier::device));
    const auto table = OK(context.allocate(8, kf::Tier::pinned));
    int32_t *const ids = host_pointer<int32_t>(table);
    ids[0] = 3, ids[1] = 1;

    const kf::Stream stream = kf::per_thread_stream;
    FAILS(invalid_argument, "stream", context.copy(first.blocks({0}), second.blocks({0}), kf::Order::on(nullptr)));
    const auto onboard = OK(context.copy(src.cache.blocks({0, 2}), first.blocks({1, 3})));
    OK(onboard.wait_stage_stream(0, stream));
    OK(onboard.wait_stream(stream));
    const auto gather = OK(context.copy(first.blocks(kf::Ids::on_device(ids, 2)), second.blocks({0, 1}), kf::Order::on(stream)));

    const auto event = OK(kf::Event::create(context));
    OK(event.record(stream));
    OK(event.wait_stream(kf::legacy_stream));
    RUN(context.copy(second.blocks({0, 1}), dst.cache.blocks({0, 1}), kf::Order::after(kf::legacy_stream)));
    OK(gather.wait());
    CHECK(dst.block(0) == src.block(2) && dst.block(1) == src.block(0));
    CHECK(error_of([&] { return kf::Event::open(context, event.bytes().substr(1)); }));
}
