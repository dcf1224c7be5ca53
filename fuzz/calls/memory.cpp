// Calls that make contexts, layouts, buffers and caches.

#include "program.hpp"

kvf_layout_info describe(const kvf_layout *layout) {
    kvf_layout_info info{};
    info.size = sizeof info;
    REQUIRE((kvf_layout_describe(layout, &info, nullptr) == KVF_OK) == (layout != nullptr), "");
    return info;
}

bool is_small(const kvf_layout *layout) {
    const kvf_layout_info info = describe(layout);
    return info.buffer_count <= 64 && info.buffer_bytes <= 1 << 14 &&
           info.block_bytes * info.geometry.blocks <= 1 << 16;
}

namespace {

// Sizes from here up are past every limit, so no call that is given one takes memory.
constexpr unsigned TOO_LARGE = 49;

void give_back(void *memory) {
    std::free(memory);
    REQUIRE(lent-- > 0, "a release callback ran twice, or for a refused call");
}

// Reads the callback's own memory, which its release frees.
void log_line(void *memory, uint32_t level, const char *line) {
    REQUIRE(level >= KVF_LOG_ERROR && level <= KVF_LOG_DEBUG && std::strlen(line) > 0, line);
    REQUIRE(std::strcmp(static_cast<char *>(memory), "log") == 0, line);
}

// Lends `memory` to the call that `borrow` makes, and takes it back if that is refused.
template <class Borrow> void lend(void *memory, Borrow borrow) {
    ++lent;
    if (!borrow()) give_back(memory);
}

// These options must arrive, or nothing would be released.
template <class T> const T *whole(Input &input, T options) {
    options.size = sizeof options;
    return &(*input.room<T>(1) = options);
}

uint32_t draw_dtype(Input &input) { return input.mostly32(input.rarely(4) ? 1 + input.below(14) : KVF_DTYPE_F16); }

const kvf_allocate_options *allocate_options(Input &input) {
    kvf_allocate_options options{};
    options.alignment = input.mostly(input.one_of({0, 0, 0, 1, 64, 8192}), 31);
    options.numa_node = input.rarely(16) ? input.array<uint32_t>({input.mostly32(0)}) : nullptr;
    options.flags = input.flags(KVF_ALLOCATE_SHARED);
    options.reserved = input.mostly32(0);
    return input.sized(options);
}

const kvf_borrow_options *borrow_options(Input &input, void *memory) {
    const uint32_t tier = input.mostly32(input.below(2)),
                   flags = input.flags(KVF_BORROW_READ_ONLY | KVF_BORROW_REGISTER);
    return whole(input, kvf_borrow_options{0, tier, flags, input.mostly(0), give_back, memory});
}

void create_layout(Program &p) {
    Input &input = p.input;
    std::vector<kvf_stride> strides(input.below(8));
    const uint32_t buffer_axes = input.mostly32(input.below(2));
    uint64_t dense = 2;
    for (size_t at = strides.size(); at-- > 0;) {
        const uint64_t extent = input.mostly(2), bytes = at < buffer_axes ? 0 : dense + input.one_of({0, 0, 0, 3, -2});
        strides[at] = {input.mostly(1 + at % 6), extent, input.mostly(bytes)};
        dense = bytes * extent;
    }
    const size_t count = input.count(strides.size(), KVF_MAX_STRIDES);
    CREATE(p.layouts, kvf_layout_create, input.array(strides), count, buffer_axes, draw_dtype(input));
}

void inspect_layout(Program &p) {
    Input &input = p.input;
    const kvf_layout *layout = p.layouts.pick(input);
    CALL(kvf_layout_describe, layout, input.sized(kvf_layout_info{}));
    uint64_t buffer = 0, offset = 0;
    if (CALL(kvf_layout_locate, layout, input.mostly(1), input.mostly(1), input.mostly(0), &buffer, &offset)) {
        REQUIRE(buffer < describe(layout).buffer_count && offset < describe(layout).buffer_bytes, "");
    }
    const size_t capacity = input.below(128);
    char *text = input.room<char>(capacity);
    const size_t length = kvf_layout_format(layout, text, capacity);
    REQUIRE(capacity == 0 || std::strlen(text) == std::min(length, capacity - 1), text);
}

void allocate_buffer(Program &p) {
    Input &input = p.input;
    const uint64_t bytes = input.mostly(64 * input.below(256), TOO_LARGE);
    const uint32_t tier = input.mostly32(KVF_TIER_SYSTEM);
    CREATE(p.buffers, kvf_buffer_allocate, p.contexts.pick(input), bytes, tier, allocate_options(input));
    CALL(kvf_buffer_describe, p.buffers.pick(input), input.sized(kvf_buffer_info{}));
}

void borrow_buffer(Program &p) {
    Input &input = p.input;
    const uint64_t bytes = 63 * input.below(256);
    void *memory = std::calloc(bytes, 1);
    lend(memory, [&] {
        return CREATE(p.buffers, kvf_buffer_borrow, p.contexts.pick(input), input.rarely(32) ? nullptr : memory,
                      input.mostly(bytes, TOO_LARGE), borrow_options(input, memory));
    });
}

void bind_cache(Program &p) {
    Input &input = p.input;
    const kvf_layout *layout = p.layouts.pick(input);
    if (!is_small(layout)) return;
    const kvf_layout_info info = describe(layout);
    std::vector<const kvf_buffer *> buffers;
    std::vector<uint64_t> offsets;
    for (uint64_t index = 0; index < info.buffer_count + input.rarely(32); ++index) {
        buffers.push_back(p.buffers.pick(input));
        offsets.push_back(input.mostly(index * info.buffer_bytes + input.below(3)));
    }
    CREATE(p.caches, kvf_cache_bind, layout, input.array(buffers), input.array(offsets),
           input.count(buffers.size(), KVF_MAX_BUFFERS));
}

void borrow_cache(Program &p) {
    Input &input = p.input;
    const kvf_layout *layout = p.layouts.pick(input);
    if (!is_small(layout)) return;
    const kvf_layout_info info = describe(layout);
    const uint64_t bytes = info.buffer_bytes - (layout && input.rarely(32));
    char *memory = static_cast<char *>(std::calloc(info.buffer_count, bytes));
    std::vector<void *> pointers;
    for (uint64_t index = 0; index < info.buffer_count; ++index) {
        pointers.push_back(memory + (input.rarely(32) ? 0 : index * bytes));
    }
    lend(memory, [&] {
        return CREATE(p.caches, kvf_cache_borrow, p.contexts.pick(input), layout, input.array(pointers),
                      input.count(pointers.size(), KVF_MAX_BUFFERS), input.mostly(bytes, TOO_LARGE),
                      borrow_options(input, memory));
    });
}

void inspect_cache(Program &p) {
    Input &input = p.input;
    const kvf_cache *cache = p.caches.pick(input);
    void *pointer = nullptr;
    CALL(kvf_cache_describe, cache, input.sized(kvf_cache_info{}));
    CALL(kvf_cache_locate, cache, input.mostly(1), input.mostly(1), input.mostly(0), &pointer);
    CREATE(p.layouts, kvf_cache_layout, cache);
}

void free_one(Program &p) {
    const uint64_t kind = p.input.below(12);
    uint64_t number = 0;
    const auto each = [&](auto &...handles) { ((number++ == kind ? handles.put(p.input, nullptr) : void()), ...); };
    each(p.contexts, p.layouts, p.buffers, p.caches, p.transfers, p.checkpoints, p.uploads, p.tensors, p.exports);
}

}  // namespace

void create_context(Program &p) {
    Input &input = p.input;
    kvf_context_options options{};
    options.staging_bytes = input.mostly(input.one_of({1 << 20, 0}));
    options.threads = static_cast<uint32_t>(input.mostly(1 + input.below(2), 11));
    options.max_thread_blocks = input.mostly32(0);
    options.log = log_line;
    options.log_user_data = strdup("log");
    options.log_release = give_back;
    options.log_level = input.mostly32(input.below(4));
    options.reserved = input.mostly32(0);
    const int32_t device = input.rarely(64) ? input.one_of({-2, INT32_MIN, INT32_MAX}) : KVF_NO_DEVICE;
    lend(options.log_user_data, [&] { return CREATE(p.contexts, kvf_context_create, device, whole(input, options)); });
}

void parse_layout(Program &p) {
    Input &input = p.input;
    const auto extent = [&](uint64_t usual) { return input.mostly(input.rarely(16) ? 1 + input.below(4) : usual); };
    const kvf_geometry geometry{extent(4), extent(2), extent(2), extent(2), extent(2), extent(8)};
    const char *axes =
        input.one_of({"universal", "nhd", "hnd", "layer_separate", "block@999 layer kv head dim token dim:2",
                      "block layer kv token head@0 dim", "kv / layer block head dim token", "\xff\x1b"});
    CREATE(p.layouts, kvf_layout_parse, input.text(axes), draw_dtype(input), input.array<kvf_geometry>({geometry}));
}

void allocate_cache(Program &p) {
    Input &input = p.input;
    const kvf_layout *layout = p.layouts.pick(input);
    if (!is_small(layout)) return;
    const uint32_t tier = input.mostly32(KVF_TIER_SYSTEM);
    const kvf_context *context = p.contexts.pick(input);
    const kvf_cache *cache = CREATE(p.caches, kvf_cache_allocate, context, layout, tier, allocate_options(input));
    // So that a copy which moves nothing shows. Not every layout can be written.
    const int32_t first = 0;
    const kvf_side block{sizeof block, cache, &first, 1, KVF_DTYPE_I32, 0, nullptr, nullptr, nullptr, nullptr, nullptr};
    CALL(kvf_blocks_fill, context, &block, KVF_PATTERN_RANDOM, input.below(256), KVF_ORDER_NONE, nullptr, nullptr,
         nullptr);
}

const std::vector<Step> memory_steps = {create_context,  parse_layout,  create_layout,  inspect_layout,
                                        allocate_buffer, borrow_buffer, allocate_cache, bind_cache,
                                        borrow_cache,    inspect_cache, free_one,       free_one};
