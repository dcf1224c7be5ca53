// Calls on checkpoints, their uploads and streams, and the tensors that those give.

#include "starting.hpp"

namespace {

const char *draw_name(Input &input) { return input.text(input.one_of({"w", "w", "w", "e", "x\n", "\xff"})); }

const char *draw_path(Input &input) {
    return input.text(folder() + input.one_of({"/model.safetensors", "/model.fp8.safetensors", "", "/a.kvf", "/\x1b"}));
}

void open_with_options(Program &p) {
    Input &input = p.input;
    const bool is_list = input.rarely(2);
    std::vector<const char *> paths;
    for (const char *name : is_list ? std::vector{"/model.safetensors", "/model.fp8.safetensors"} : std::vector{""}) {
        if (!input.rarely(16)) paths.push_back(input.rarely(8) ? draw_path(input) : input.text(folder() + name));
    }
    const bool has_variant = input.rarely(is_list ? 16 : 2);
    const kvf_checkpoint_options options{
        0, has_variant ? input.text(input.one_of({"fp8", "fp8", "ema", "", "../\n", "\xff"})) : nullptr};
    CREATE(p.checkpoints, kvf_checkpoint_open_with, input.array(paths), input.count(paths.size(), KVF_MAX_SHARDS),
           input.sized(options));
}

void open_checkpoint(Program &p) {
    Input &input = p.input;
    if (input.rarely(3)) open_with_options(p);
    else CREATE(p.checkpoints, kvf_checkpoint_open, input.rarely(16) ? draw_path(input) : input.text(folder()));
    const kvf_checkpoint *checkpoint = p.checkpoints.pick(input);
    if (const char *line = kvf_checkpoint_warning(checkpoint, input.mostly(input.below(2)))) {
        REQUIRE(*line && std::none_of(line, line + std::strlen(line), Program::is_control), line);
    }
    size_t index = input.mostly(input.below(3));
    kvf_text key{}, value{};
    REQUIRE(CALL(kvf_checkpoint_metadata, checkpoint, index, &key, &value) ==
                (index < kvf_checkpoint_metadata_count(checkpoint)),
            "");
    CALL(kvf_checkpoint_find, checkpoint, draw_name(input), input.below(2), &index);
    REQUIRE(!CALL(kvf_checkpoint_describe, checkpoint, index, input.sized(kvf_tensor_info{})) ||
                index < kvf_checkpoint_count(checkpoint),
            "");
    CREATE(p.uploads, kvf_upload_create, p.contexts.pick(input), checkpoint);
}

// A batch loads only once, so most calls on an old one would be refused.
const kvf_upload *pick_upload(Program &p) {
    if (!p.uploads.pick(p.input) || p.input.rarely(4)) {
        p.uploads.clear();
        open_checkpoint(p);
    }
    return p.uploads.pick(p.input);
}

// Sets an array of an entry and its count.
void draw_numbers(Input &input, std::vector<uint64_t> usual, const uint64_t *&numbers, size_t &count) {
    for (uint64_t &number : usual) number = input.mostly(number);
    numbers = input.array(usual);
    count = input.count(usual.size(), KVF_MAX_RANK);
}

// A part of a tensor, which mostly suits one of [3, 4], and its destination.
kvf_upload_entry draw_entry(Program &p) {
    Input &input = p.input;
    kvf_upload_entry entry{};
    entry.result_name = input.text(std::to_string(input.below(64)));
    entry.result_name_length = input.below(2);
    if (input.rarely(4)) {
        draw_numbers(input, input.one_of<std::vector<uint64_t>>({{6, 2}, {12}, {2, 2, 3}, {0, 5}, {}}), entry.view,
                     entry.view_count);
    }
    std::vector<kvf_range> ranges(input.below(3));
    for (kvf_range &range : ranges) range = {input.mostly(input.below(2)), input.mostly(input.below(3))};
    entry.ranges = input.array(ranges);
    entry.range_count = input.count(ranges.size(), KVF_MAX_RANK);
    if (input.rarely(4)) {
        draw_numbers(input, input.one_of<std::vector<uint64_t>>({{2}, {1, 3}, {2, 2}, {1, 1, 2}, {0}}), entry.steps,
                     entry.step_count);
    }
    if (input.rarely(4)) {
        entry.shard_axis = input.mostly(input.below(2));
        entry.shard_rank = input.mostly(input.below(2));
        entry.shard_ranks = input.mostly(input.one_of({2, 2, 1, 3, 0}));
    }
    entry.buffer = input.rarely(2) ? p.buffers.pick(input) : nullptr;
    entry.offset = input.mostly(entry.buffer ? 4 * input.below(64) : 0);
    if (entry.buffer ? input.rarely(2) : input.rarely(32)) {
        std::vector<uint64_t> strides(input.one_of({0, 2, 2, 2, 1}));
        for (uint64_t &stride : strides) stride = input.one_of({64, 4, 0, 3});
        draw_numbers(input, strides, entry.strides, entry.stride_count);
    }
    return entry;
}

void enqueue(Program &p) {
    Input &input = p.input;
    const kvf_upload *upload = pick_upload(p);
    const uint32_t dtype = input.mostly32(input.rarely(2) ? input.below(8) : 0);
    const uint32_t flags = input.flags(dtype ? KVF_ENTRY_FLOATS_ONLY | KVF_ENTRY_KEEP_SCALES : 0);
    if (input.rarely(4)) return void(CALL(kvf_upload_enqueue_all, upload, dtype, flags));
    kvf_upload_entry entry = draw_entry(p);
    entry.name = draw_name(input);
    entry.name_length = input.below(2);
    entry.dtype = dtype;
    entry.flags = flags;
    CALL(kvf_upload_enqueue, upload, input.sized(entry));
}

void enqueue_scaled(Program &p) {
    Input &input = p.input;
    const kvf_upload *upload = pick_upload(p);
    kvf_upload_entry entry = draw_entry(p);
    entry.name = input.rarely(16) ? draw_name(input) : input.text("q");
    entry.dtype = input.mostly32(input.one_of({KVF_DTYPE_F16, KVF_DTYPE_BF16, KVF_DTYPE_F32}));
    entry.scale_name = input.rarely(4) ? draw_name(input) : input.text("q_scale");
    entry.scale_name_length = input.rarely(16);
    if (input.rarely(2)) {
        draw_numbers(input, input.one_of<std::vector<uint64_t>>({{2, 2}, {2, 3}, {1}, {0, 2}, {2, 2, 2}, {}}),
                     entry.scale_block, entry.scale_block_count);
    }
    CALL(kvf_upload_enqueue, upload, input.sized(entry));
}

constexpr uint32_t page_cache_flags = KVF_UPLOAD_RELEASE_PAGE_CACHE | KVF_UPLOAD_BYPASS_PAGE_CACHE;

void finish(Program &p) {
    Input &input = p.input;
    const kvf_upload *upload = p.uploads.pick(input);
    if (input.rarely(8)) CALL(kvf_upload_cancel, upload);
    const kvf_progress_callback progress = [](void *program, uint64_t done, uint64_t total) -> int {
        REQUIRE(done <= total, "");
        return static_cast<Program *>(program)->input.rarely(8);
    };
    const kvf_upload_options options{0, input.mostly32(input.below(2)), input.flags(page_cache_flags), progress, &p};
    CREATE(p.tensors, kvf_upload_finish, upload, input.mostly32(KVF_ORDER_NONE), nullptr, input.sized(options));
}

void start_stream(Program &p) {
    Input &input = p.input;
    enqueue(p), enqueue_scaled(p);
    const kvf_tensor_stream_options options{0, input.mostly32(input.rarely(4) ? input.below(5) : 0),
                                            input.flags(page_cache_flags | KVF_UPLOAD_KEEP_ORDER),
                                            input.mostly(input.one_of({0, 1, 512, 1 << 20}))};
    CREATE(p.tensor_streams, kvf_upload_stream, p.uploads.pick(input), input.sized(options));
}

void read_stream(Program &p) {
    Input &input = p.input;
    if (!p.tensor_streams.pick(input)) start_stream(p);
    const kvf_tensor_stream *stream = p.tensor_streams.pick(input);
    for (uint64_t calls = input.below(5); calls > 0; --calls) {
        std::vector<void *> streams(input.rarely(4) ? input.below(3) : 0);
        for (void *&each : streams) each = input.one_of<void *>({KVF_STREAM_LEGACY, KVF_STREAM_PER_THREAD, nullptr});
        const uint64_t timeout = input.rarely(2) ? KVF_FOREVER : draw_timeout(input);
        // Not CREATE, since NULL is a success here.
        const auto untouched = reinterpret_cast<kvf_tensors *>(&p);
        kvf_tensors *tensors = untouched;
        const bool given =
            CALL(kvf_tensor_stream_next, stream, input.array(streams), streams.size(), timeout, &tensors);
        REQUIRE(given == (tensors != untouched), "");
        if (!given || !tensors) continue;
        REQUIRE(kvf_tensors_count(tensors) == 1, "");
        p.tensors.put(input, tensors);
    }
    if (input.rarely(2)) p.tensor_streams.put(input, nullptr);
}

void copy_tensor(Program &p) {
    Input &input = p.input;
    if (!p.tensors.pick(input)) read_stream(p);
    CREATE(p.tensors, kvf_tensors_copy, p.contexts.pick(input), p.tensors.pick(input), input.mostly(input.rarely(4)),
           input.mostly32(input.rarely(4) ? input.below(5) : KVF_TIER_SYSTEM), draw_order(input), draw_stream(input));
}

void use_tensors(Program &p) {
    Input &input = p.input;
    if (!p.tensors.pick(input)) enqueue(p), finish(p);
    const kvf_tensors *tensors = p.tensors.pick(input);
    size_t index = input.mostly(input.below(2));
    CALL(kvf_tensors_find, tensors, draw_name(input), input.below(2), &index);
    CALL(kvf_tensors_describe, tensors, index, input.sized(kvf_tensor_info{}));
    kvf_buffer *buffer = nullptr;
    uint64_t offset = 0;
    REQUIRE(CALL(kvf_tensors_buffer, tensors, index, &buffer, &offset) == (index < kvf_tensors_count(tensors)), "");
    if (buffer) p.buffers.put(input, buffer);
    // The start of DLManagedTensorVersioned.
    struct Managed {
        uint32_t version[2];
        void *manager;
        void (*deleter)(Managed *);
    };
    void *managed = nullptr;
    if (CALL(kvf_tensors_export_dlpack, tensors, index, input.mostly32(0) & ~KVF_DLPACK_LEGACY, &managed)) {
        static_cast<Managed *>(managed)->deleter(static_cast<Managed *>(managed));
    }
}

}  // namespace

const std::vector<Step> checkpoint_steps = {open_checkpoint, enqueue,     enqueue,     enqueue_scaled, finish,
                                            start_stream,    read_stream, read_stream, use_tensors,    copy_tensor};
