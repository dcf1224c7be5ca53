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
    const auto first = OK(context.allocate(layout, kf::Tier::device)),
               second = OK(context.allocate(layout, kf::Tier::device));
    const auto table = OK(context.allocate(8, kf::Tier::pinned));
    int32_t *const ids = host_pointer<int32_t>(table);
    ids[0] = 3, ids[1] = 1;

    const kf::Stream stream = kf::per_thread_stream;
    FAILS(invalid_argument, "stream", context.copy(first.blocks({0}), second.blocks({0}), kf::Order::on(nullptr)));
    const auto onboard = OK(context.copy(src.cache.blocks({0, 2}), first.blocks({1, 3})));
    OK(onboard.wait_stage_stream(0, stream));
    OK(onboard.wait_stream(stream));
    const auto gather =
        OK(context.copy(first.blocks(kf::Ids::on_device(ids, 2)), second.blocks({0, 1}), kf::Order::on(stream)));

    const auto event = OK(kf::Event::create(context));
    OK(event.record(stream));
    OK(event.wait_stream(kf::legacy_stream));
    RUN(context.copy(second.blocks({0, 1}), dst.cache.blocks({0, 1}), kf::Order::after(kf::legacy_stream)));
    OK(gather.wait());
    CHECK(dst.block(0) == src.block(2) && dst.block(1) == src.block(0));
    CHECK(error_of([&] { return kf::Event::open(context, event.bytes().substr(1)); }));
}

TEST(batches_and_permutes) {
    if (!have_gpu()) return;
    const auto context = OK(kf::Context::create(0));
    constexpr uint64_t bytes = 2 * block_elements;
    const auto host = OK(context.allocate(2 * bytes, kf::Tier::pinned)),
               table = OK(context.allocate(16, kf::Tier::pinned));
    const auto device = OK(context.allocate(bytes, kf::Tier::device));
    uint16_t *const values = host_pointer<uint16_t>(host);
    std::iota(values, values + block_elements, uint16_t(0));
    char *const on_gpu = static_cast<char *>(OK(device.info()).pointer);

    const void *const sources[] = {values, values + 16};
    void *const destinations[] = {on_gpu, on_gpu + 32};
    const uint64_t sizes[] = {32, bytes - 32};
    kf::Batch batch{sources, destinations, 2, 0, sizes, kf::BatchMode::single, kf::Kind::device_to_host};
    FAILS(invalid_argument, "", kf::copy_batch(context, batch, kf::legacy_stream));
    batch.kind = kf::Kind::host_to_device;
    RUN(kf::copy_batch(context, batch, kf::legacy_stream));

    void **const pointers = host_pointer<void *>(table);
    pointers[0] = on_gpu, pointers[1] = values + block_elements;
    kf::Geometry one = geometry;
    one.blocks = 1;
    RUN(kf::permute(context,
                    {pointers, kf::Form::nhd_operational, pointers + 1, kf::Form::universal, kf::Dtype::u16, one},
                    kf::legacy_stream));
    for (size_t at = 0; at < block_elements; at++)
        CHECK(values[block_elements + at] == at / 8 % 16 * 16 + at / 128 * 8 + at % 8);
}
