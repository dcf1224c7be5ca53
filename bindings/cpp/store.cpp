// Stores.

#include <array>
#include <fstream>

#include "check.hpp"

namespace {

using Statuses = std::vector<kf::Status>;
using Flags = std::vector<bool>;

constexpr uint64_t budget = 16 << 20;

kf::Store open_store(const kf::Context &context, const char *name, kf::StoreOptions options = {budget, budget}) {
    return OK(kf::Store::open(context, scratch() / name, options));
}

void flip_byte(const std::filesystem::path &path, std::streamoff offset) {
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(offset).get();
    CHECK(file.seekp(offset).put(char(~byte)).flush().good());
}

}  // namespace

TEST(a_store_gives_blocks_back_after_a_restart_and_a_miss_fails_alone) {
    const auto context = host_context();
    const HostCache src(context, nhd, true), dst(context, nhd, false);
    FAILS(not_found, "there is none", kf::Store::open(context, scratch() / "restart"));
    {
        const auto store = open_store(context, "restart");
        RUN(OK(store.bind("model", {src.cache})).put({"a", "b"}, {3, 1}));
        OK(store.flush());
    }
    const auto store = open_store(context, "restart", {});
    const auto kv = OK(store.bind("model", {dst.cache}));
    CHECK(OK(kv.match({"a", "x", "b"})) == 1 && OK(kv.contains({"a", "x", "b"})) == Flags{true, false, true});
    const auto get = OK(kv.get({"a", "x", "b"}, {0, 1, 2}));
    FAILS(not_found, "", get.wait());
    CHECK(OK(get.statuses(0, 3)) == Statuses{kf::Status::ok, kf::Status::not_found, kf::Status::ok});
    CHECK(dst.block(0) == src.block(3) && dst.block(2) == src.block(1) && dst.block(1) == dst.block(3));

    const auto stats = OK(store.stats());
    CHECK(stats.at("disk_budget_bytes") == budget && stats.at("disk_hits") == 2 && stats.at("misses") == 1);
    const auto page = OK(store.prometheus_text());
    CHECK(page.find("\nkvferry_store_keys 2\n") != page.npos && page.back() == '\n');
    CHECK(size_t(std::count(page.begin(), page.end(), '\n')) == 3 * stats.size());

    CHECK(store.warnings().empty());
    const auto warnings = open_store(context, "restart", {budget, 2 * budget}).warnings();
    CHECK(warnings.size() == 1 && warnings[0].find("their budgets stand") != std::string::npos);
}

TEST(keys_and_ids_come_in_any_form) {
    const auto context = host_context();
    const HostCache src(context, nhd, true), dst(context, nhd, false);
    const auto store = open_store(context, "forms", {budget, 0});
    const auto kv = OK(store.bind("model", {src.cache}));
    const std::vector<std::array<uint8_t, 2>> digests{{0, 1}, {0, 2}, {'a', 'b'}};
    const int32_t narrow[] = {3, 2, 1};
    RUN(kv.put(digests, kf::Ids::view(narrow, 3)));

    const std::vector<std::string> strings{{'\0', '\1'}, {'\0', '\2'}, "ab"};
    CHECK(OK(kv.match(strings)) == 3 && OK(kv.match(kf::Keys::packed("\0\2ab", 2, 2))) == 2);
    kf::Keys keys{"longer", "ab"};
    keys.push_back(std::vector{std::byte{0}, std::byte{1}});
    keys.push_back("ab");
    CHECK(OK(kv.contains(keys.first(9))) == Flags{false, true, true, true} && keys.after(9).empty());
    RUN(OK(store.bind("model", {dst.cache})).get(keys.after(1).first(2), std::vector<int>{0, 1}));
    CHECK(dst.block(0) == src.block(1) && dst.block(1) == src.block(3));
    RUN(kv.put({}, {}));
    CHECK(OK(kv.match({})) == 0 && OK(kv.contains({})).empty() && OK(OK(kv.hold({})).held()).empty());
}

TEST(a_store_refuses_bad_arguments) {
    const auto context = host_context();
    const HostCache src(context, nhd, true);
    const auto store = open_store(context, "refusals", {budget, 0});
    const auto kv = OK(store.bind("model", {src.cache}));
    const int64_t id = 0;
    FAILS(invalid_argument, "1 blocks for 2 keys", kv.put({"a", "b"}, {0}));
    FAILS(invalid_argument, "host ids", kv.get({"a"}, kf::Ids::on_device(&id, 1)));
    FAILS(invalid_argument, "keys[1] has 0 bytes", kv.match({"a", ""}));
    FAILS(invalid_argument, "keys[0] has 65 bytes", kv.put({std::string(kf::max_key_bytes + 1, 'k')}, {0}));
    FAILS(invalid_argument, "identity", store.bind(std::string("model\0other", 11), {src.cache}));
    FAILS(invalid_argument, "name them apart", store.bind("model", {src.cache, src.cache}));
    const kf::Context none;
    FAILS(invalid_argument, "options.context", store.bind("model", {src.cache}, {&none}));
    FAILS(invalid_argument, "codec", kf::Store::open(context, scratch() / "codec", {budget, 0, kf::Codec(9)}));
    FAILS(invalid_argument, "hexadecimal", store.clear(""));
    FAILS(invalid_argument, "NULL", kf::Store().stats());
    FAILS(invalid_argument, "NULL", kf::Store().spaces());
    FAILS(invalid_argument, "NULL", kf::Store().prometheus_text());
    FAILS(invalid_argument, "NULL", kf::Hold().count());
    CHECK(OK(store.stats()).at("keys") == 0);
}

TEST(a_key_is_there_once_every_rank_and_cache_has_put_it) {
    const auto context = host_context();
    const auto store = open_store(context, "ranks", {budget, 0});
    const auto layout_of = [](uint64_t layers, uint64_t heads) {
        return OK(kf::Layout::parse(nhd, kf::Dtype::u16, {4, layers, 2, 4, heads, 8}));
    };
    const HostCache values(context, nhd, false), scales(context, nhd, false);
    const auto whole =
        OK(store.bind("model", {kf::Member(values.cache).named("v"), kf::Member(scales.cache).named("s")}));
    for (uint64_t rank = 0; rank < 4; rank++) {
        CHECK(OK(whole.match({"a"})) == 0);
        const auto cache = OK(context.allocate(layout_of(1, 1), kf::Tier::system));
        RUN(context.fill(cache.blocks({0}), kf::Pattern::constant(uint8_t(1 + rank))));
        const auto shard = [&](const char *name) {
            return kf::Member(cache).named(name).layers(rank / 2, 2).heads(rank % 2, 2);
        };
        RUN(OK(store.bind("model", {shard("s"), shard("v")}, {&context})).put({"a"}, {0}));
    }
    RUN(whole.get({"a"}, {0}));
    for (size_t at = 0; at < block_elements; at++) {
        const size_t rank = at / (block_elements / 2) * 2 + at / 8 % 2;
        CHECK(values.values[at] == 0x101 * (1 + rank) && scales.values[at] == values.values[at]);
    }
}

TEST(a_scheduler_holds_keys_and_prefetches_them) {
    const auto context = host_context();
    const HostCache src(context, nhd, true);
    RUN(OK(open_store(context, "holds").bind("model", {src.cache})).put({"a", "b"}, {0, 1}));
    OK(context.drain());
    const auto store = open_store(context, "holds");
    const auto layout = OK(src.cache.layout());
    const auto scheduler = OK(store.bind("model", {layout}));
    FAILS(invalid_argument, "layout", scheduler.put({"a"}, {0}));

    const auto hold = OK(scheduler.hold({"a", "x", "b"}, {/*in_memory*/ true}));
    CHECK(OK(hold.count()) == 1 && OK(hold.held()) == Flags{true, false, false} && OK(hold.count_in_memory()) == 0);
    RUN(scheduler.prefetch({"a"}));
    CHECK(OK(hold.count_in_memory()) == 1);
    const auto window = OK(store.bind("model", {layout}, {nullptr, /*no_prefix*/ true}));
    CHECK(OK(OK(window.hold({"a", "x", "b"})).held()) == Flags{true, false, true});
}

TEST(a_put_finds_no_room_until_a_hold_is_gone) {
    const auto context = host_context();
    const auto layout = OK(kf::Layout::parse(nhd, kf::Dtype::u8, {1, 10, 2, 64, 64, 128}));
    const auto store = open_store(context, "room", {budget, 0});
    const auto kv = OK(store.bind("model", {OK(context.allocate(layout, kf::Tier::system))}));
    RUN(kv.put({"a"}, {0}));
    auto hold = OK(kv.hold({"a"}));
    FAILS(no_room, "", OK(kv.put({"b"}, {0})).wait());
    hold.reset();
    RUN(kv.put({"b"}, {0}));
    CHECK(OK(kv.contains({"a", "b"})) == Flags{false, true});
}

TEST(the_feed_tells_of_puts_removals_and_clears) {
    const auto context = host_context();
    const HostCache src(context, nhd, true);
    const auto store = open_store(context, "feed");
    const auto kv = OK(store.bind("first", {src.cache})), other = OK(store.bind("second", {src.cache}));
    const std::string key("a\0b", 3);
    RUN(kv.put({key}, {0}));
    OK(kv.remove({key, "x"}));
    const auto start = OK(kv.feed(0, 1)), rest = OK(kv.feed(start.cursor));
    CHECK(start.events.size() == 1 && start.events[0].kind == kf::KeyEventKind::stored && start.events[0].key == key);
    CHECK(rest.events.size() == 1 && rest.events[0].kind == kf::KeyEventKind::evicted && !rest.has_dropped);
    CHECK(OK(kv.feed(1)).has_dropped);

    RUN(kv.put({"a"}, {0}));
    RUN(other.put({"a", "b"}, {0, 1}));
    const auto spaces = OK(store.spaces());
    CHECK(spaces.size() == 2 && spaces[0].id == other.space() && spaces[0].identity == "second");
    CHECK(spaces[0].keys == 2 && spaces[0].block_bytes == 2 * block_elements && spaces[1].id == kv.space());
    OK(kv.clear());
    CHECK(OK(kv.feed(rest.cursor)).events.back().kind == kf::KeyEventKind::cleared && OK(other.match({"a"})) == 1);
    RUN(kv.put({"a"}, {0}));
    OK(store.clear(other.space()));
    CHECK(OK(kv.match({"a"})) == 1 && OK(other.match({"a"})) == 0);
    OK(store.clear_all());
    CHECK(OK(store.spaces()).empty());
}

TEST(only_a_store_with_a_codec_packs) {
    const auto context = host_context();
    const auto layout = OK(kf::Layout::parse(nhd, kf::Dtype::bf16, {1, 1, 2, 16, 2, 128}));
    const auto cache = OK(context.allocate(layout, kf::Tier::system));
    for (const kf::Codec codec : {kf::Codec::none, kf::Codec::lossless}) {
        const auto store = open_store(context, kf::to_string(codec).c_str(), {budget, 0, codec});
        RUN(OK(store.bind("model", {cache})).put({"a"}, {0}));
        const auto stats = OK(store.stats());
        CHECK((stats.at("stored_bytes") < stats.at("raw_bytes")) == (codec == kf::Codec::lossless));
    }
}

TEST(damage_to_a_store_is_found_and_repaired) {
    const auto context = host_context();
    const HostCache src(context, nhd, true);
    {
        const auto store = open_store(context, "damage", {0, budget});
        const auto kv = OK(store.bind("model", {src.cache}));
        RUN(kv.put({"a"}, {0}));
        OK(store.flush());
        flip_byte(scratch() / "damage/kvferry.blocks", 7);
        uint64_t told = 0;
        const auto found = OK(store.verify({false, [&](uint64_t done, uint64_t) { told = done; }}));
        CHECK(found.parts == 1 && found.damaged_parts == 1 && found.damaged_records == 0 && told == found.bytes);
        CHECK(told >= 2 * block_elements && OK(kv.match({"a"})) == 1);
        CHECK(OK(store.verify({/*repair*/ true})).damaged_parts == 1 && OK(kv.match({"a"})) == 0);
    }
    OK(context.drain());
    std::filesystem::remove(scratch() / "damage/kvferry.index");
    FAILS(corrupt, "--repair", kf::Store::open(context, scratch() / "damage"));
    CHECK(open_store(context, "damage", {0, budget, kf::Codec::lossless, /*repair*/ true}).warnings().size() == 1);
}

TEST(a_gpu_puts_and_gets_by_layer) {
    if (!have_gpu()) return;
    const auto context = OK(kf::Context::create(0));
    const HostCache src(context, nhd, true), dst(context, nhd, false);
    const auto gpu = OK(context.allocate(OK(kf::Layout::parse(hnd, kf::Dtype::u16, geometry)), kf::Tier::device));
    const auto kv = OK(open_store(context, "gpu").bind("model", {gpu}));
    kf::TransferOptions held;
    held.held = true;
    const auto put = OK(kv.put_by_layer({"a"}, {1}, {}, held));
    for (uint32_t layer = 0; layer < geometry.layers; layer++) {
        CHECK(OK(kv.match({"a"})) == 0);
        RUN(context.copy(src.cache.blocks({2}).layers(layer, 1), gpu.blocks({1}).layers(layer, 1)));
        OK(put.ready(layer, kf::Order::after(kf::legacy_stream)));
    }
    OK(put.wait());
    const auto get = OK(kv.get_by_layer({"a"}, {3}, kf::Order::after(kf::legacy_stream)));
    OK(get.wait_stage_stream(1, kf::legacy_stream));
    OK(get.wait());
    RUN(context.copy(gpu.blocks({3}), dst.cache.blocks({0})));
    CHECK(dst.block(0) == src.block(2));
}
