/* What an event loop uses: a queue, a chain of transfers, their times, and snapshots. */
#define _POSIX_C_SOURCE 200809L
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { BLOCK_BYTES = 2 * 2 * 4 * 2 * 8 * 4 };
static const kvf_geometry SHAPE = {2, 2, 2, 4, 2, 8};
static const int64_t ID[] = {1};

static kvf_context *context;
static kvf_side engine, pool, disk;

static kvf_transfer *submit(kvf_side src, kvf_side dst, uint32_t flags, const kvf_transfer *after) {
    kvf_transfer_options options = {.size = sizeof options, .flags = flags, .after = after};
    kvf_copy copy = copy_of(&src, &dst);
    kvf_transfer *transfer;
    copy.flags = flags & KVF_TRANSFER_HELD ? KVF_COPY_BY_LAYER : 0;
    OK(kvf_transfer_submit(context, &copy, 1, KVF_ORDER_NONE, NULL, &options, &transfer, &error));
    return transfer;
}

static void expect_completion(const kvf_queue *queue, uint64_t token) {
    struct pollfd readable = {.events = POLLIN};
    kvf_completion completions[4];
    size_t count;
    OK(kvf_queue_fd(queue, &readable.fd, &error));
    CHECK(poll(&readable, 1, 60000) == 1);
    OK(kvf_queue_reap(queue, completions, 4, 0, &count, &error));
    CHECK(count == 1 && completions[0].token == token && completions[0].status == KVF_OK);
    CHECK(poll(&readable, 1, 0) == 0);
}

static void a_chain_ends_on_the_disk(const kvf_queue *queue) {
    kvf_transfer *offload = submit(engine, pool, KVF_TRANSFER_HELD, NULL), *spill = submit(pool, disk, 0, offload);
    kvf_transfer_options last = {.size = sizeof last, .after = spill};
    kvf_transfer_info info = {.size = sizeof info};
    kvf_transfer *flush;
    const uint32_t first = 0, absent = 2;
    OK(kvf_file_start_flush(context, disk.cache, KVF_ORDER_NONE, NULL, &last, &flush, &error));
    OK(kvf_queue_watch(queue, flush, NULL, UINT64_MAX, &error));
    OK(kvf_queue_watch(queue, offload, &first, 5, &error));
    REFUSED(kvf_queue_watch(queue, offload, &absent, 6, &error), "stage");
    FAILS(kvf_transfer_describe(spill, &info, &error), KVF_ERROR_BUSY, "has not ended");
    kvf_transfer_free(flush);
    OK(kvf_stage_ready(offload, 0, KVF_ORDER_NONE, NULL, &error));
    expect_completion(queue, 5);
    OK(kvf_stage_ready(offload, 1, KVF_ORDER_NONE, NULL, &error));
    expect_completion(queue, UINT64_MAX);
    OK(kvf_transfer_describe(spill, &info, &error));
    CHECK(info.arrived_bytes == BLOCK_BYTES && info.queued_ns > 0 && info.running_ns > 0);
    OK(kvf_blocks_verify(context, &disk, KVF_PATTERN_RANDOM, 3, KVF_ORDER_NONE, NULL, NULL, &error));
    finish(offload);
    finish(spill);
}

static void bad_arguments_take_no_completion(const kvf_queue *queue) {
    kvf_transfer *ended = start(context, engine, pool);
    kvf_completion completion;
    size_t count;
    OK(kvf_queue_watch(queue, ended, NULL, 9, &error));
    finish(ended);
    REFUSED(kvf_queue_reap(queue, NULL, 1, 0, &count, &error), "completions");
    REFUSED(kvf_queue_reap(queue, &completion, 0, 0, &count, &error), "capacity");
    REFUSED(kvf_queue_reap(queue, &completion, 1, 0, NULL, &error), "count");
    REFUSED(kvf_file_start_flush(context, pool.cache, KVF_ORDER_NONE, NULL, NULL, NULL, &error), "not a file");
    expect_completion(queue, 9);
    OK(kvf_queue_reap(queue, &completion, 1, 1000, &count, &error));
    CHECK(count == 0);
}

static void a_child_cannot_take_its_parents_completions(kvf_queue *queue) {
    kvf_transfer *ended = start(context, engine, pool);
    kvf_completion completion;
    size_t count;
    int fd, status;
    pid_t child;
    OK(kvf_queue_watch(queue, ended, NULL, 11, &error));
    OK(kvf_transfer_wait(ended, PATIENCE_NS, &error));
    if ((child = fork()) == 0) {
        FAILS(kvf_queue_reap(queue, &completion, 1, 0, &count, &error), KVF_ERROR_UNSUPPORTED, "fork");
        FAILS(kvf_queue_watch(queue, ended, NULL, 12, &error), KVF_ERROR_UNSUPPORTED, "fork");
        FAILS(kvf_queue_fd(queue, &fd, &error), KVF_ERROR_UNSUPPORTED, "fork");
        kvf_queue_free(queue);
        OK(kvf_queue_create(&queue, &error));
        FAILS(kvf_queue_watch(queue, ended, NULL, 12, &error), KVF_ERROR_UNSUPPORTED, "fork");
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    expect_completion(queue, 11);
    kvf_transfer_free(ended);
}

static void a_snapshot_fills_only_the_room_that_it_is_given(void) {
    static kvf_sample samples[1000];
    static char text[1 << 16];
    const kvf_snapshot *both[2];
    kvf_snapshot *snapshot;
    size_t count, length, again;
    uint64_t written = 0;
    REFUSED(kvf_context_snapshot(context, "\xff", &snapshot, &error), "UTF-8");
    OK(kvf_context_snapshot(context, "gpu0", &snapshot, &error));
    OK(kvf_snapshot_list(snapshot, samples, 1, &count, &error));
    CHECK(count > 1 && count <= 1000 && samples[0].name[0] && !samples[1].name[0]);
    OK(kvf_snapshot_list(snapshot, samples, count, &count, &error));
    for (size_t at = 0; at < count; ++at)
        if (!strcmp(samples[at].name, "arrived_bytes") && !strcmp(samples[at].direction, "write"))
            written += samples[at].route == KVF_ROUTE_FILE ? samples[at].value : 0;
    CHECK(written == BLOCK_BYTES);

    both[0] = both[1] = snapshot;
    OK(kvf_snapshot_render(both, 1, text, 7, &length, &error));
    CHECK(!strcmp(text, "# HELP") && !text[7] && length < sizeof text);
    OK(kvf_snapshot_render(both, 1, text, length + 1, &again, &error));
    CHECK(again == length && strlen(text) == length && text[length - 1] == '\n');
    CHECK(strstr(text, "kvferry_arrived_bytes_total{context=\"gpu0\",route=\"file\",direction=\"write\"} 1024\n"));
    REFUSED(kvf_snapshot_render(both, 2, text, sizeof text, &length, &error), "gpu0");
    REFUSED(kvf_snapshot_render(both, 1, NULL, 1, &length, &error), "text is NULL");
    both[1] = NULL;
    REFUSED(kvf_snapshot_render(both, 2, text, sizeof text, &length, &error), "snapshots[1] is NULL");
    kvf_snapshot_free(snapshot);
}

int main(int argc, char **argv) {
    const int32_t device = device_to_test(argc, argv);
    char path[64];
    kvf_cache *caches[3];
    kvf_layout *layout;
    kvf_queue *queue;
    snprintf(path, sizeof path, "event_loop_%ld.kvf", (long)getpid());
    OK(kvf_context_create(device, NULL, &context, &error));
    OK(kvf_layout_parse("nhd", KVF_DTYPE_U32, &SHAPE, &layout, &error));
    caches[0] = new_cache(context, "layer_separate", SHAPE, device < 0 ? KVF_TIER_SYSTEM : KVF_TIER_DEVICE, NULL, 0);
    caches[1] = new_cache(context, "universal", SHAPE, device < 0 ? KVF_TIER_SYSTEM : KVF_TIER_PINNED, NULL, 0);
    OK(kvf_file_create(path, layout, NULL, &caches[2], &error));
    CHECK(unlink(path) == 0);
    engine = side_of(caches[0], ID, 1), pool = side_of(caches[1], ID, 1), disk = side_of(caches[2], ID, 1);
    OK(kvf_blocks_fill(context, &engine, KVF_PATTERN_RANDOM, 3, KVF_ORDER_NONE, NULL, NULL, NULL, &error));
    OK(kvf_queue_create(&queue, &error));

    a_chain_ends_on_the_disk(queue);
    bad_arguments_take_no_completion(queue);
    a_child_cannot_take_its_parents_completions(queue);
    a_snapshot_fills_only_the_room_that_it_is_given();

    kvf_queue_free(queue);
    for (int index = 0; index < 3; ++index) kvf_cache_free(caches[index]);
    kvf_layout_free(layout);
    kvf_context_free(context);
    return 0;
}
