// Calls that start transfers, and calls on them.

#include <unistd.h>

#include <numeric>

#include "starting.hpp"

namespace {

template <class Id> const void *draw_ids(Input &input, size_t count) {
    std::vector<Id> ids(count);
    std::iota(ids.begin(), ids.end(), static_cast<Id>(input.below(3)));
    for (Id &id : ids) id = static_cast<Id>(input.mostly(input.rarely(16) ? input.below(8) : id));
    return input.array(ids);
}

// Sides of one `shape` mostly fit each other: its bits choose the count of ids, slots, and which ranges are given.
const kvf_side *draw_side(Program &p, uint64_t shape) {
    Input &input = p.input;
    const auto range = [&](uint64_t bit) -> const kvf_range * {
        return shape & bit ? input.array<kvf_range>({{input.mostly(input.below(2)), input.mostly(1)}}) : nullptr;
    };
    const size_t count = input.rarely(32) ? 0 : 1 + (shape & 1);
    const bool wide = input.rarely(2);
    const uint32_t dtype = wide ? KVF_DTYPE_I64 : KVF_DTYPE_I32;
    return input.sized(
        kvf_side{0, p.caches.pick(input), wide ? draw_ids<int64_t>(input, count) : draw_ids<int32_t>(input, count),
                 input.count(count, KVF_MAX_IDS), input.rarely(64) ? input.one_of<uint32_t>({KVF_DTYPE_U8, 99}) : dtype,
                 input.mostly32(shape & 2 ? KVF_IDS_SLOTS : 0), range(4), range(8), range(16), range(32),
                 input.rarely(12) ? input.array(std::vector<uint64_t>(count, input.below(2))) : nullptr});
}

uint64_t draw_shape(Input &input) { return input.below(input.rarely(2) ? 64 : 2); }

kvf_copy draw_copy(Program &p) {
    Input &input = p.input;
    const uint64_t shape = draw_shape(input);
    const std::vector<float> scales(input.rarely(8) ? input.below(5) : 0, input.one_of({0.5f, 0.f, -1.f, 1e38f}));
    return {sizeof(kvf_copy),
            draw_side(p, shape),
            draw_side(p, shape),
            input.array(scales),
            input.count(scales.size(), KVF_MAX_SCALES),
            scales.empty() ? input.flags(KVF_COPY_CAST | KVF_COPY_BY_LAYER) : KVF_COPY_CAST,
            input.mostly32(input.below(2)),
            input.mostly32(input.rarely(16) ? input.below(8) : 0),
            input.mostly32(0)};
}

void submit(Program &p) {
    std::vector<kvf_copy> copies(p.input.one_of({1, 1, 1, 2, 3, 0}));
    for (kvf_copy &copy : copies) copy = draw_copy(p);
    const kvf_copy *passed = copies.size() == 1 ? p.input.sized(copies[0]) : p.input.array(copies);
    START(kvf_transfer_submit, passed, p.input.count(copies.size(), KVF_MAX_COPIES));
}

// A block that arrives has its source's checksum, and a refused copy leaves memory as it was.
void prove_copy(Program &p) {
    if (!p.quiet) return;
    const kvf_context *context = p.contexts.pick(p.input);
    const int64_t ids[2] = {static_cast<int64_t>(p.input.below(2)), static_cast<int64_t>(p.input.below(5))};
    const auto side = [&](const int64_t *id) {
        return kvf_side{
            sizeof(kvf_side), p.caches.pick(p.input), id, 1, KVF_DTYPE_I64, 0, nullptr, nullptr, nullptr, nullptr,
            nullptr};
    };
    const auto sum = [&](const kvf_side &side, uint64_t &value) {
        return CALL(kvf_blocks_checksum, context, &side, KVF_ORDER_NONE, nullptr, nullptr, &value);
    };
    const kvf_side src = side(&ids[0]), dst = side(&ids[1]);
    const kvf_copy copy{sizeof copy, &src, &dst, nullptr, 0, 0, 0, 0, 0};
    uint64_t source = 0, before = 0, after = 0, again = 0;
    if (!sum(src, source)) return;
    const bool readable = sum(dst, before);
    const kvf_status status =
        kvf_transfer_submit(context, &copy, 1, KVF_ORDER_NONE, nullptr, nullptr, nullptr, nullptr);
    if (status == KVF_OK) {
        // Two imports of one pool share memory unseen, and then the source changes too.
        REQUIRE(sum(dst, after) && sum(src, again) && (after == source || again != source), "the copy differs");
        ++p.proved;
    } else if (status == KVF_ERROR_INVALID_ARGUMENT && readable) {
        REQUIRE(sum(dst, after) && after == before, "a refused copy wrote");
    }
}

void explain(Program &p) {
    Input &input = p.input;
    CALL(kvf_copy_explain, p.contexts.pick(input), input.sized(draw_copy(p)), draw_order(input), draw_stream(input),
         input.sized(kvf_route_info{}));
}

void fill(Program &p) {
    START(kvf_blocks_fill, draw_side(p, draw_shape(p.input)), p.input.mostly32(1 + p.input.below(3)),
          p.input.mostly(7));
}

void scan(Program &p) {
    Input &input = p.input;
    const auto options = [&] {
        const kvf_interrupt_callback stop = [](void *) { return 1; };
        return input.sized(kvf_scan_options{0, input.rarely(4) ? stop : nullptr, nullptr});
    };
    CALL(kvf_blocks_verify, p.contexts.pick(input), draw_side(p, draw_shape(input)), input.mostly32(1 + input.below(3)),
         input.mostly(7), draw_order(input), draw_stream(input), options());
    const uint64_t shape = draw_shape(input);
    CALL(kvf_blocks_checksum, p.contexts.pick(input), draw_side(p, shape), draw_order(input), draw_stream(input),
         options(), input.array(std::vector<uint64_t>(1 + (shape & 1))));
}

void move_bytes(Program &p) {
    Input &input = p.input;
    const auto number = [&] { return input.mostly(17 * input.below(256)); };
    START(kvf_buffer_copy, p.buffers.pick(input), number(), p.buffers.pick(input), number(), number());
    START(kvf_buffer_memset, p.buffers.pick(input), number(), 7, number());
}

// The memory is freed as soon as each call has waited for its end.
void move_raw_bytes(Program &p) {
    Input &input = p.input;
    const uint64_t bytes = input.below(256);
    const auto block = [&] { return input.array(std::vector<char>(bytes)); };
    CALL(kvf_bytes_copy, p.contexts.pick(input), block(), block(), input.mostly(bytes, 49), input.mostly32(0), WAITING);
    CALL(kvf_bytes_memset, p.contexts.pick(input), block(), 7, input.mostly(bytes, 49), WAITING);
    uint64_t rounded = 0, asked = input.wild();
    REQUIRE(!CALL(kvf_bytes_round_up, asked, &rounded) || (rounded % 16 == 0 && rounded - asked < 16), "");
    // These two need a GPU, so only their refusals are tried.
    const auto table = [&] { return input.array<void *>({block()}); };
    const kvf_batch batch{0,
                          table(),
                          table(),
                          nullptr,
                          bytes,
                          input.count(1, KVF_MAX_IDS),
                          input.mostly32(0),
                          input.mostly32(0),
                          input.flags(1),
                          0};
    REQUIRE(!CALL(kvf_batch_copy, p.contexts.pick(input), input.sized(batch), WAITING) || bytes == 0, "");
    const kvf_geometry geometry{1, input.mostly(1), 1, input.mostly(1), 1, input.mostly(1)};
    const kvf_permute permute{0, table(), table(), geometry, input.mostly32(1), input.mostly32(3), input.mostly32(1),
                              0};
    const bool is_empty = geometry.layers == 0 || geometry.tokens == 0 || geometry.dim == 0;
    REQUIRE(!CALL(kvf_blocks_permute, p.contexts.pick(input), input.sized(permute), WAITING) || is_empty, "");
}

void steer(Program &p) {
    Input &input = p.input;
    const kvf_transfer *transfer = p.transfers.pick(input);
    const uint32_t stage = input.mostly32(input.below(2));
    int number = -1;
    switch (input.below(8)) {
    case 0: CALL(kvf_transfer_wait, transfer, draw_timeout(input)); break;
    case 1: REQUIRE(!CALL(kvf_transfer_poll, transfer, &number) || number == 0 || number == 1, ""); break;
    case 2: CALL(kvf_transfer_cancel, transfer); break;
    case 3: CALL(kvf_stage_ready, transfer, stage, draw_order(input), draw_stream(input)); break;
    case 4: CALL(kvf_stage_wait, transfer, stage, draw_timeout(input)); break;
    case 5: CALL(kvf_stage_wait_stream, transfer, stage, KVF_STREAM_LEGACY, draw_timeout(input)); break;
    case 6: CALL(kvf_transfer_wait_stream, transfer, draw_stream(input), draw_timeout(input)); break;
    default: REQUIRE(!CALL(kvf_transfer_event_fd, transfer, &number) || close(number) == 0, "");
    }
}

void inspect(Program &p) {
    Input &input = p.input;
    const kvf_transfer *transfer = p.transfers.pick(input);
    std::vector<kvf_status> statuses(input.below(3), -1);
    const size_t copy = input.mostly(input.below(2)), position = input.mostly(input.below(2));
    const bool listed = CALL(kvf_transfer_statuses, transfer, copy, statuses.data(), statuses.size());
    for (const kvf_status status : statuses)
        REQUIRE(listed ? is_no_bug(status) : status == -1, "");
    kvf_error *reason = nullptr;
    if (CALL(kvf_transfer_reason, transfer, copy, position, &reason) && listed) {
        REQUIRE(statuses.at(position) == (reason ? kvf_error_status(reason) : KVF_OK), "");
    }
    kvf_error_free(reason);
    CALL(kvf_transfer_describe, transfer, input.sized(kvf_transfer_info{}));
    uint64_t value = 0;
    CALL(kvf_context_counter, p.contexts.pick(input), input.mostly32(1 + input.below(11)),
         input.mostly32(input.below(8)), &value);
    CALL(kvf_context_drain, p.contexts.pick(input), draw_timeout(input));
}

void flush(Program &p) { START(kvf_file_start_flush, p.caches.pick(p.input)); }

void use_queue(Program &p) {
    Input &input = p.input;
    if (!p.queues.live[0] || input.rarely(8))
        p.create(p.queues, "kvf_queue_create", [](auto *made, auto *error) { return kvf_queue_create(made, error); });
    const kvf_queue *queue = p.queues.pick(input);
    const uint32_t stage = input.mostly32(input.below(2));
    CALL(kvf_queue_watch, queue, p.transfers.pick(input), input.rarely(2) ? &stage : nullptr, 7);
    int fd = -1;
    REQUIRE(CALL(kvf_queue_fd, queue, &fd) == (fd >= 0), "");
    std::vector<kvf_completion> reaped(input.below(4));
    size_t count = 0;
    CALL(kvf_queue_reap, queue, reaped.data(), reaped.size(), draw_timeout(input), &count);
    for (size_t at = 0; at < count; ++at)
        REQUIRE(reaped.at(at).token == 7 && is_no_bug(reaped[at].status), "");
}

void take_snapshot(Program &p) {
    Input &input = p.input;
    CREATE(p.snapshots, kvf_context_snapshot, p.contexts.pick(input),
           input.text(input.one_of({"gpu0", "", "a\"\n\\", "\xff"})));
    const size_t room = input.below(64);
    size_t count = 0;
    CALL(kvf_snapshot_list, p.snapshots.pick(input), input.array(std::vector<kvf_sample>(room)), room, &count);
    std::vector<const kvf_snapshot *> snapshots(input.below(3));
    for (const kvf_snapshot *&each : snapshots) each = p.snapshots.pick(input);
    CALL(kvf_snapshot_render, snapshots.data(), snapshots.size(), input.array(std::vector<char>(room)), room, &count);
}

}  // namespace

const std::vector<Step> transfer_steps = {
    submit,     submit,         submit, prove_copy, prove_copy, prove_copy, explain,   fill,         scan,
    move_bytes, move_raw_bytes, steer,  steer,      inspect,    flush,      use_queue, take_snapshot};
