// Calls on stores, their bindings and their holds.
#pragma once

#include <filesystem>
#include <numeric>

#include "starting.hpp"

namespace store {

// A transfer that is still ending can keep a store of the last run open, so each run has folders of its own.
inline int runs = 0;
inline std::string parent() { return folder() + "/stores-" + std::to_string(runs); }

inline void remove_folders() {
    std::error_code still_in_use;
    std::filesystem::remove_all(parent(), still_in_use);
    ++runs;
}

// Too small for a block, small enough to evict, or past every limit.
inline uint64_t draw_budget(Input &input) {
    return input.mostly(input.one_of<uint64_t>({1 << 20, 1 << 20, 1 << 18, 4 << 20, 0, KVF_KEEP_BUDGET, 100}), 49);
}

inline void open(Program &p) {
    Input &input = p.input;
    const std::string path = input.rarely(16) ? folder() + input.one_of({"", "/model.safetensors"})
                                              : parent() + input.one_of({"/a", "/a", "/b\x1b"});
    const kvf_store_options options{0, input.flags(KVF_STORE_NO_CODEC | KVF_STORE_REPAIR), input.mostly32(0)};
    const kvf_store *store = CREATE(p.stores, kvf_store_open, p.contexts.pick(input), input.text(path),
                                    draw_budget(input), draw_budget(input), input.sized(options));
    for (size_t index = 0; const char *line = kvf_store_warning(store, index); ++index)
        REQUIRE(*line && std::none_of(line, line + std::strlen(line), Program::is_control), line);
}

inline kvf_member draw_member(Program &p) {
    Input &input = p.input;
    const char *name = input.rarely(2) ? input.text(input.one_of({"k", "v", "\n", "\xff"})) : nullptr;
    const bool has_cache = !input.rarely(8), has_layout = input.rarely(32) == has_cache;
    const auto first = [&] { return input.mostly(input.rarely(16)); };
    const auto total = [&] { return input.mostly(input.rarely(8) ? input.below(6) : 0); };
    return {sizeof(kvf_member), name, has_cache ? p.caches.pick(input) : nullptr,
            has_layout ? p.layouts.pick(input) : nullptr, first(), total(), first(), total()};
}

inline void bind(Program &p) {
    Input &input = p.input;
    if (!p.stores.pick(input)) open(p);
    std::vector<kvf_member> members(input.one_of({1, 1, 1, 1, 2, 2, 0}));
    for (kvf_member &member : members) member = draw_member(p);
    const kvf_bind_options options{0, input.rarely(4) ? p.contexts.pick(input) : nullptr,
                                   input.flags(KVF_BIND_NO_PREFIX), input.mostly32(0)};
    const char *identity = input.text(input.rarely(8) ? input.one_of({"", "\xff", "\x1b[2J"}) : "m");
    const kvf_binding *binding = CREATE(p.bindings, kvf_store_bind, p.stores.pick(input), identity,
                                        members.size() == 1 ? input.sized(members[0]) : input.array(members),
                                        input.count(members.size(), 1024), input.sized(options));
    REQUIRE(std::strlen(kvf_binding_space(binding)) == (binding ? 32 : 0), "");
}

inline const kvf_binding *pick_binding(Program &p) {
    if (!p.bindings.pick(p.input)) bind(p);
    return p.bindings.pick(p.input);
}

// A few of a few keys, so that calls meet each other's.
struct Keys {
    std::vector<uint8_t> bytes;
    std::vector<uint32_t> lengths;

    explicit Keys(Input &input) : lengths(input.one_of({1, 2, 2, 3, 0})) {
        for (uint32_t &length : lengths) {
            length = input.rarely(16) ? input.one_of({0, KVF_MAX_KEY_BYTES, KVF_MAX_KEY_BYTES + 1}) : 1;
            bytes.insert(bytes.end(), length, static_cast<uint8_t>(input.below(4)));
        }
    }

    size_t size() const { return lengths.size(); }
};

#define KEYS(keys) p.input.array(keys.bytes), p.input.array(keys.lengths), p.input.count(keys.size(), KVF_MAX_KEYS)

inline void move_blocks(Program &p) {
    Input &input = p.input;
    const kvf_binding *binding = pick_binding(p);
    const Keys keys(input);
    std::vector<int64_t> blocks(keys.size());
    std::iota(blocks.begin(), blocks.end(), 0);
    for (int64_t &id : blocks) id = static_cast<int64_t>(input.mostly(input.rarely(16) ? input.below(8) : id));
    const uint32_t flags = input.mostly32(input.rarely(3) ? KVF_COPY_BY_LAYER : 0);
    switch (input.below(5)) {
    case 0:
    case 1: START_ON(binding, kvf_binding_put, KEYS(keys), input.array(blocks), flags); break;
    case 2:
    case 3: START_ON(binding, kvf_binding_get, KEYS(keys), input.array(blocks), flags); break;
    default: START_ON(binding, kvf_binding_prefetch, KEYS(keys));
    }
}

// A block that comes back, in a cache like its own, has the checksum that it had.
inline void prove_get(Program &p) {
    if (!p.quiet) return;
    if (!p.stores.pick(p.input)) open(p);
    const kvf_store *store = p.stores.pick(p.input);
    const kvf_context *context = p.contexts.pick(p.input);
    const kvf_cache *source = p.caches.pick(p.input);
    decltype(p.layouts) layouts;
    decltype(p.caches) caches;
    decltype(p.bindings) bindings;
    const kvf_layout *layout = CREATE(layouts, kvf_cache_layout, source);
    if (!layout || !is_small(layout)) return;
    const kvf_cache *target = CREATE(caches, kvf_cache_allocate, context, layout, KVF_TIER_SYSTEM, nullptr);

    const uint8_t key = 7;
    const uint32_t length = 1;
    const int64_t block = 0;
    const auto bind_to = [&](const kvf_cache *cache) {
        const kvf_member member{sizeof member, nullptr, cache, nullptr, 0, 0, 0, 0};
        return CREATE(bindings, kvf_store_bind, store, "proof", &member, 1, nullptr);
    };
    const auto run = [&](decltype(kvf_binding_put) function, const kvf_binding *binding) {
        return CALL(function, binding, &key, &length, 1, &block, 0, KVF_ORDER_NONE, nullptr, nullptr, nullptr);
    };
    const kvf_binding *writer = bind_to(source), *reader = bind_to(target);
    const auto side = [&](const kvf_cache *cache) {
        return kvf_side{
            sizeof(kvf_side), cache, &block, 1, KVF_DTYPE_I64, 0, nullptr, nullptr, nullptr, nullptr, nullptr};
    };
    const kvf_side src = side(source), dst = side(target);
    if (!CALL(kvf_blocks_fill, context, &src, KVF_PATTERN_RANDOM, p.input.below(256), KVF_ORDER_NONE, nullptr, nullptr,
              nullptr))
        return;
    if (!CALL(kvf_binding_remove, writer, &key, &length, 1) || !run(kvf_binding_put, writer) || !reader) return;
    REQUIRE(run(kvf_binding_get, reader), "a key that was just put is not there");
    uint64_t before = 0, after = 1;
    CALL(kvf_blocks_checksum, context, &src, KVF_ORDER_NONE, nullptr, nullptr, &before);
    CALL(kvf_blocks_checksum, context, &dst, KVF_ORDER_NONE, nullptr, nullptr, &after);
    REQUIRE(before == after, "the block differs");
    ++p.proved;
}

inline void look_up(Program &p) {
    Input &input = p.input;
    const kvf_binding *binding = pick_binding(p);
    const Keys keys(input);
    size_t matched = 0;
    const bool has_matched = CALL(kvf_binding_match, binding, KEYS(keys), &matched);
    std::vector<uint8_t> found(keys.size(), 2);
    if (CALL(kvf_binding_contains, binding, KEYS(keys), found.data()) && has_matched && p.quiet)
        REQUIRE(matched == static_cast<size_t>(std::find(found.begin(), found.end(), 0) - found.begin()), "");

    std::vector<kvf_key_event> events(input.below(4));
    CALL(kvf_binding_feed, binding, input.mostly(0), events.data(), events.size(), input.sized(kvf_feed_info{}));
    for (const kvf_key_event &event : events)
        REQUIRE(event.kind <= KVF_KEY_CLEARED && event.length <= KVF_MAX_KEY_BYTES, "");
}

inline void hold(Program &p) {
    Input &input = p.input;
    const kvf_binding *binding = pick_binding(p);
    const Keys keys(input);
    const kvf_hold *made = CREATE(p.holds, kvf_binding_hold, binding, KEYS(keys), input.flags(KVF_HOLD_IN_MEMORY));
    const kvf_hold *hold = input.rarely(2) ? p.holds.pick(input) : made;
    size_t count = 0, in_memory = 0;
    REQUIRE(CALL(kvf_hold_count, hold, &count) == (hold != nullptr), "");
    CALL(kvf_hold_count_in_memory, hold, &in_memory);
    REQUIRE(in_memory <= count, "");
    std::vector<uint8_t> held(keys.size(), 2);
    if (CALL(kvf_hold_list, hold, held.data(), held.size()))
        REQUIRE(count == static_cast<size_t>(std::find(held.begin(), held.end(), 0) - held.begin()), "");
}

inline void report(Program &p) {
    Input &input = p.input;
    const kvf_store *store = p.stores.pick(input);
    const size_t room = input.below(32);
    size_t count = 0;
    CALL(kvf_store_stats, store, input.array(std::vector<kvf_sample>(room)), room, &count);
    CALL(kvf_store_render, store, input.array(std::vector<char>(room)), room, &count);
    CALL(kvf_store_spaces, store, input.array(std::vector<kvf_space>(room % 3)), room % 3, &count);
}

// Nothing here damages a file, so no check finds damage.
inline void verify(Program &p) {
    Input &input = p.input;
    const kvf_progress_callback progress = [](void *, uint64_t done, uint64_t total) -> int {
        REQUIRE(done <= total, "");
        return 0;
    };
    const kvf_store_verify_options options{0, input.rarely(2) ? progress : nullptr, nullptr,
                                           input.flags(KVF_STORE_REPAIR), input.mostly32(0)};
    kvf_store_verification found{sizeof found, 0, 0, 0, 0};
    CALL(kvf_store_verify, p.stores.pick(input), input.sized(options), input.rarely(8) ? input.sized(found) : &found);
    REQUIRE(found.damaged_parts == 0 && found.damaged_records == 0, "");
}

inline void tidy(Program &p) {
    Input &input = p.input;
    const kvf_binding *binding = p.bindings.pick(input);
    const Keys keys(input);
    const auto space = [&] { return input.text(input.one_of({kvf_binding_space(binding), "0", "\xff"})); };
    switch (input.below(8)) {
    case 0: CALL(kvf_store_flush, p.stores.pick(input)); break;
    case 1: CALL(kvf_store_clear, p.stores.pick(input), input.rarely(4) ? nullptr : space()); break;
    case 2: CALL(kvf_binding_clear, binding); break;
    case 3: p.stores.put(input, nullptr); break;
    case 4: p.bindings.put(input, nullptr); break;
    case 5: p.holds.put(input, nullptr); break;
    default: CALL(kvf_binding_remove, binding, KEYS(keys));
    }
}

inline const std::vector<Step> steps = {open,    bind, move_blocks, move_blocks, move_blocks, prove_get,
                                        look_up, hold, report,      verify,      tidy};

}  // namespace store
