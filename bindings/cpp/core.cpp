// Handles, layouts, memory and transfers, on the host.

#include <poll.h>
#include <unistd.h>

#include <array>
#include <future>
#include <list>
#include <mutex>

#include "check.hpp"

template <class... Handle>
constexpr bool move_only =
    ((std::is_nothrow_move_constructible_v<Handle> && std::is_nothrow_move_assignable_v<Handle> &&
      !std::is_copy_constructible_v<Handle> && sizeof(Handle) == sizeof(void *)) &&
     ...);
static_assert(move_only<kf::Context, kf::Layout, kf::Buffer, kf::Cache, kf::Transfer, kf::File, kf::Checkpoint,
                        kf::Upload, kf::Tensors, kf::Export, kf::Agent, kf::Event, kf::CompletionQueue, kf::Snapshot>);

static_assert(kf::Timeout().nanoseconds() == KVF_FOREVER);
static_assert(kf::Timeout(std::chrono::hours::max()).nanoseconds() == KVF_FOREVER);
static_assert(kf::Timeout(-1s).nanoseconds() == 0);
static_assert(kf::Timeout(1.5ms).nanoseconds() == 1'500'000);

TEST(layouts) {
    CHECK(std::string(kf::version()).find('.') != std::string::npos && kf::size_of(kf::Dtype::f32) == 4);
    const auto parsed = OK(kf::Layout::parse("layer / kv block token head dim", kf::Dtype::bf16, {7, 3, 2, 4, 5, 8}));
    const auto info = OK(parsed.info());
    CHECK(info.dtype == kf::Dtype::bf16 && info.geometry.heads == 5 && info.buffer_axes == 1);
    CHECK(info.buffer_count == 3 && info.buffer_bytes == 2 * 7 * 320 && info.block_bytes == 3 * 2 * 320);
    CHECK(info.strides.size() == 6 && info.strides[2].axis == kf::Axis::block && info.strides[2].bytes == 320);
    const auto found = OK(parsed.locate(3, 2, 1));
    CHECK(found.buffer == 2 && found.offset == (7 + 3) * 320);
    const auto rebuilt = OK(kf::Layout::create(info.strides, 1, kf::Dtype::bf16));
    CHECK(rebuilt.to_string() == parsed.to_string() && parsed.to_string().find("block:7") != std::string::npos);
    FAILS(invalid_argument, "colour", kf::Layout::parse("colour", kf::Dtype::u8, geometry));
    FAILS(invalid_argument, "axes", kf::Layout::parse(std::string("universal\0x", 11), kf::Dtype::u8, geometry));
}

TEST(an_empty_handle_is_refused) {
    auto context = host_context();
    const auto moved = std::move(context);
    CHECK(moved && !context);
    FAILS(invalid_argument, "context", context.allocate(16, kf::Tier::system));
    FAILS(invalid_argument, "transfer", kf::Transfer().wait());
}

TEST(buffers_and_caches) {
    const auto context = host_context();
    kf::AllocateOptions aligned;
    aligned.alignment = 1 << 20;
    auto buffer = OK(context.allocate(2 * cache_elements + 64, kf::Tier::system, aligned));
    const auto info = OK(buffer.info());
    CHECK(uintptr_t(info.pointer) % (1 << 20) == 0 && info.bytes == 2 * cache_elements + 64);
    CHECK(info.tier == kf::Tier::system && info.device == kf::no_device && !info.read_only);

    const auto layout = OK(kf::Layout::parse(nhd, kf::Dtype::u16, geometry));
    FAILS(invalid_argument, "", kf::Cache::bind(layout, {{buffer, 128}}));
    const auto cache = OK(kf::Cache::bind(layout, {{buffer, 64}}));
    buffer.reset();
    CHECK(OK(cache.locate(1, 0, 0)) == static_cast<char *>(info.pointer) + 64 + 2 * block_elements);
    CHECK(OK(cache.info()).tier == kf::Tier::system && OK(cache.layout()).to_string() == layout.to_string());
}

TEST(a_release_runs_once_after_the_last_use) {
    const auto context = host_context();
    std::vector<uint16_t> memory(cache_elements);
    const auto releases = std::make_shared<int>(0);
    kf::BorrowOptions options;
    options.read_only = true;
    options.release = [releases] { ++*releases; };
    FAILS(invalid_argument, "", context.borrow(nullptr, 16, options));
    auto buffer = OK(context.borrow(memory.data(), 2 * memory.size(), options));
    options.release = nullptr;

    auto cache = OK(kf::Cache::bind(OK(kf::Layout::parse(nhd, kf::Dtype::u16, geometry)), {buffer}));
    buffer.reset();
    FAILS(invalid_argument, "read-only", context.fill(cache.blocks({0}), kf::Pattern::constant(1)));
    CHECK(*releases == 0);
    cache.reset();
    CHECK(*releases == 1 && releases.use_count() == 1);
}

TEST(a_copy_transposes) {
    const auto context = host_context();
    const HostCache src(context, nhd, true), dst(context, hnd, false);
    CHECK(OK(context.explain({src.cache.blocks({3}), dst.cache.blocks({1})})).run_bytes == 16);
    RUN(context.copy(src.cache.blocks({3}), dst.cache.blocks({1})));
    for (size_t at = 0; at < block_elements; at++) {
        const size_t dim = at % 8, token = at / 8 % 4, head = at / 32 % 2, region = at / 64;
        CHECK(dst.values[block_elements + at] == 1 + 3 * block_elements + region * 64 + token * 16 + head * 8 + dim);
    }
    CHECK(dst.block(0) == std::vector<uint16_t>(block_elements));
    CHECK(OK(context.counter(kf::Counter::bytes, kf::Route::cpu)) == 2 * block_elements);
    CHECK(OK(context.checksum(src.cache.blocks({3}))) == OK(context.checksum(dst.cache.blocks({1}))));
    FAILS(invalid_argument, "4", context.copy(src.cache.blocks({0}), dst.cache.blocks({4})));
}

TEST(a_scan_can_be_interrupted) {
    const auto context = host_context();
    const auto layout = OK(kf::Layout::parse("universal", kf::Dtype::u8, {1, 1, 1, 64, 1, 1 << 20}));
    const auto cache = OK(context.allocate(layout, kf::Tier::system));
    const auto tebibyte = cache.blocks(std::vector<int64_t>(16384));
    const kf::ScanOptions stop{[] { return true; }};
    FAILS(cancelled, "interrupted", context.checksum(tebibyte, {}, stop));
    FAILS(cancelled, "interrupted", context.verify(tebibyte, kf::Pattern::constant(0), {}, stop));
}

TEST(ids_come_from_any_range) {
    const auto context = host_context();
    const int32_t narrow[] = {1, 2};
    const int64_t wide[] = {1, 2};
    size_t one = 1;
    const kf::Ids forms[] = {{1, 2}, {one, one + 1}, narrow, std::vector<int64_t>{1, 2}, std::list<uint16_t>{1, 2},
                             std::array<size_t, 2>{1, 2}, kf::Ids::sequence(1, 2), kf::Ids::view(narrow, 2),
                             kf::Ids::view(wide, 2)};
    for (const kf::Ids &ids : forms) {
        const HostCache src(context, nhd, true), dst(context, nhd, false);
        RUN(context.copy(src.cache.blocks(ids), dst.cache.blocks({3, 0})));
        CHECK(dst.block(3) == src.block(1) && dst.block(0) == src.block(2));
    }
}

TEST(each_range_reaches_its_own_axis) {
    const auto context = host_context();
    const HostCache src(context, nhd, true), dst(context, nhd, false);
    RUN(context.copy(src.cache.blocks({2}).layers(1, 1).kv(0, 1).heads(1, 1).tokens(3, 1),
                     dst.cache.slots({5}).layers(0, 1).kv(1, 1).heads(0, 1)));
    std::vector<uint16_t> expected(cache_elements);
    std::iota(&expected[256 + 64 + 16], &expected[256 + 64 + 16 + 8], uint16_t(1 + 512 + 128 + 3 * 16 + 8));
    CHECK(dst.values == expected);
}

TEST(a_cast_takes_its_scale) {
    const auto context = host_context();
    const auto fp8 = OK(context.allocate(OK(kf::Layout::parse(nhd, kf::Dtype::f8_e4m3, geometry)), kf::Tier::system));
    const auto f32 = OK(context.allocate(OK(kf::Layout::parse(nhd, kf::Dtype::f32, geometry)), kf::Tier::system));
    const auto two = kf::Pattern::constant(0x40);
    RUN(context.fill(fp8.blocks({0}), two));
    OK(context.verify(fp8.blocks({0}), two));
    FAILS(corrupt, "", context.verify(fp8.blocks({0}), kf::Pattern::sequence()));
    kf::Copy copy(fp8.blocks({0}), f32.blocks({0}));
    FAILS(invalid_argument, "", context.submit({copy}));
    RUN(context.submit({copy.cast({3.0f})}));
    CHECK(*static_cast<float *>(OK(f32.locate(0, 1, 1))) == 6.0f);
    FAILS(unsupported, "", context.submit({copy.route(kf::Route::ring)}));
}

TEST(stages_are_held_awaited_and_cancelled) {
    const auto context = host_context();
    const HostCache src(context, nhd, true), dst(context, nhd, false);
    kf::TransferOptions options;
    options.held = true;
    options.label = "two stages";
    const auto transfer = OK(context.submit({kf::Copy(src.cache.blocks({0}), dst.cache.blocks({1})),
                                             kf::Copy(src.cache.blocks({2}), dst.cache.blocks({3})).stage(7)},
                                            {}, options));
    pollfd ended{OK(transfer.event_fd()), POLLIN, 0};
    OK(transfer.ready(0));
    OK(transfer.wait_stage(0));
    CHECK(dst.block(1) == src.block(0) && !OK(transfer.poll()) && poll(&ended, 1, 0) == 0);
    FAILS(timeout, "two stages", transfer.wait(1ms));
    FAILS(timeout, "", context.drain(0s));

    OK(transfer.cancel());
    CHECK(poll(&ended, 1, -1) == 1 && close(ended.fd) == 0);
    FAILS(cancelled, "", transfer.wait());
    CHECK(OK(transfer.statuses(0, 1))[0] == kf::Status::ok && OK(transfer.statuses(1, 1))[0] == kf::Status::cancelled);
    CHECK(!OK(transfer.reason(0, 0)) && OK(transfer.reason(1, 0))->status() == kf::Status::cancelled);
    OK(context.drain());
}

TEST(a_copy_by_layer_has_a_stage_for_each_layer) {
    const auto context = host_context();
    const HostCache src(context, nhd, true), dst(context, nhd, false);
    kf::TransferOptions options;
    options.held = true;
    const auto transfer =
        OK(context.submit({kf::Copy(src.cache.blocks({2}), dst.cache.blocks({0})).by_layer()}, {}, options));
    OK(transfer.ready(0));
    OK(transfer.wait_stage(0));
    auto first_layer = src.block(2);
    std::fill(first_layer.begin() + block_elements / 2, first_layer.end(), 0);
    CHECK(dst.block(0) == first_layer);
    OK(transfer.ready(1));
    OK(transfer.wait());
    CHECK(dst.block(0) == src.block(2));
}

TEST(a_logger_hears_lines_and_is_destroyed) {
    struct Heard {
        std::mutex mutex;
        std::string lines;
        std::promise<std::string> at_the_end;
        ~Heard() { at_the_end.set_value(lines); }
    };
    std::future<std::string> lines;
    {
        const auto heard = std::make_shared<Heard>();
        lines = heard->at_the_end.get_future();
        kf::ContextOptions options;
        options.log_level = kf::LogLevel::debug;
        options.log = [heard](kf::LogLevel level, std::string_view line) {
            const std::lock_guard lock(heard->mutex);
            if (level == kf::LogLevel::debug) heard->lines += line;
        };
        FAILS(invalid_argument, "device", kf::Context::create(-2, options));
        const auto context = OK(kf::Context::create(kf::no_device, options));
        const HostCache host(context, nhd, false);
        kf::TransferOptions labelled;
        labelled.label = "my fill";
        RUN(context.fill(host.cache.blocks({0}), kf::Pattern::random(1), {}, labelled));
    }
    CHECK(lines.wait_for(30s) == std::future_status::ready && lines.get().find("my fill") != std::string::npos);
}

TEST(raw_copies) {
    const auto context = host_context();
    char text[] = "........";
    const auto buffer = OK(context.borrow(text, 8));
    RUN(kf::copy_bytes(context, "ab", text, 2));
    RUN(kf::set_bytes(context, text + 2, 'c', 1));
    RUN(kf::copy_bytes(context, {buffer, 1}, {buffer, 4}, 2));
    RUN(kf::set_bytes(context, {buffer, 7}, 'd', 1));
    CHECK(std::string(text) == "abc.bc.d" && OK(kf::round_up(17)) == 32);
    FAILS(invalid_argument, "", kf::round_up(UINT64_MAX));
}
