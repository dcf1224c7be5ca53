// Completion queues, chains of transfers and snapshots, on the host.

#include <poll.h>

#include <algorithm>

#include "check.hpp"

static kf::TransferOptions after(const kf::Transfer &earlier) {
    kf::TransferOptions options;
    options.after = &earlier;
    return options;
}

TEST(a_queue_tells_of_stages_and_ends) {
    const auto context = host_context();
    const HostCache src(context, nhd, true), dst(context, nhd, false);
    const auto queue = OK(kf::CompletionQueue::create());
    kf::TransferOptions options;
    options.held = true;
    const auto transfer =
        OK(context.submit({kf::Copy(src.cache.blocks({0}), dst.cache.blocks({1})).by_layer()}, {}, options));
    OK(queue.watch(transfer, UINT64_MAX));
    OK(queue.watch_stage(transfer, 0, 10));
    FAILS(invalid_argument, "stage", queue.watch_stage(transfer, 2, 12));
    pollfd readable{OK(queue.fd()), POLLIN, 0};
    CHECK(OK(queue.reap(4, 0s)).empty() && poll(&readable, 1, 0) == 0);

    OK(transfer.ready(0));
    CHECK(poll(&readable, 1, -1) == 1);
    auto reaped = OK(queue.reap(4, 0s));
    CHECK(reaped.size() == 1 && reaped[0].token == 10 && reaped[0].status == kf::Status::ok);
    OK(transfer.cancel());
    reaped = OK(queue.reap(4));
    CHECK(reaped.size() == 1 && reaped[0].token == UINT64_MAX && reaped[0].status == kf::Status::cancelled);
}

TEST(a_chain_ends_on_the_disk) {
    const auto context = host_context();
    const HostCache src(context, nhd, true), pool(context, hnd, false), dst(context, nhd, false);
    const auto file = OK(kf::File::create(scratch() / "chain", OK(src.cache.layout())));
    kf::TransferOptions options;
    options.held = true;
    const auto offload = OK(context.copy(src.cache.blocks({2}), pool.cache.blocks({0}), {}, options));
    const auto spill = OK(context.copy(pool.cache.blocks({0}), file.blocks({3}), {}, after(offload)));
    const auto flush = OK(file.start_flush(context, {}, after(spill)));
    FAILS(invalid_argument, "options.after", file.start_flush(context, {}, after(kf::Transfer())));
    FAILS(busy, "has not ended", flush.info());
    OK(offload.ready(0));
    OK(flush.wait());
    const auto info = OK(spill.info());
    CHECK(info.arrived_bytes == 2 * block_elements && info.queued > 0s && info.running > 0s);
    CHECK(OK(flush.info()).arrived_bytes == 0);
    RUN(context.copy(file.blocks({3}), dst.cache.blocks({1})));
    CHECK(dst.block(1) == src.block(2));
}

TEST(a_snapshot_is_listed_and_rendered) {
    const auto context = host_context();
    const HostCache host(context, nhd, true);
    const auto idle = OK(context.snapshot());
    RUN(context.copy(host.cache.blocks({0}), host.cache.blocks({1})));
    const auto busy = OK(context.snapshot("busy"));
    const auto samples = OK(busy.samples());
    const auto last_bucket = std::find_if(samples.begin(), samples.end(), [](const kf::Sample &each) {
        return each.name == "running_bucket" && each.bound_ns == KVF_FOREVER;
    });
    CHECK(last_bucket != samples.end() && last_bucket->value == 1);
    CHECK(last_bucket->route == kf::Route::cpu && last_bucket->direction == "host_to_host");
    const auto text = OK(kf::prometheus_text({&idle, &busy}));
    CHECK(text.find("\nkvferry_bytes_total{context=\"busy\",route=\"cpu\"} 512\n") != std::string::npos);
    CHECK(text.back() == '\n');
    FAILS(invalid_argument, "busy", kf::prometheus_text({&busy, &busy}));
    FAILS(invalid_argument, "snapshot", kf::Snapshot().samples());
}
