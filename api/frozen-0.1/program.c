/*
 * A program written against release 0.1, with that release's header beside it. Every later library must
 * run it. Edit neither file.
 *
 * It calls every function, and relies on statuses and values but on no message. With the argument
 * "gpu" it uses the first GPU.
 */
#define _DEFAULT_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kvferry.h"

static kvf_error *error;

static void expect(int line, int holds) {
    if (holds) return;
    fprintf(stderr, "program.c:%d: a promise of release 0.1 is broken: %s\n", line, kvf_error_message(error));
    exit(1);
}

static void gives(int line, kvf_status status, kvf_status wanted) {
    expect(line, status == wanted && kvf_error_status(error) == wanted);
    kvf_error_free(error);
    error = NULL;
}

#define CHECK(condition) expect(__LINE__, condition)
#define GIVES(wanted, call) gives(__LINE__, call, wanted)
#define OK(call) GIVES(KVF_OK, call)
#define NOW KVF_ORDER_NONE, NULL
#define ON_STREAM KVF_ORDER_ON_STREAM, KVF_STREAM_LEGACY

/* A copy that ends where a page does, so that a library which assumes a larger struct crashes. */
static void *fenced(const void *value, size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && !mprotect(pages + page, page, PROT_NONE));
    return memcpy(pages + page - bytes, value, bytes);
}

#define FIXED(type, ...) ((type *)fenced(&(type){__VA_ARGS__}, sizeof(type)))
#define SIZED(type, ...) FIXED(type, .size = sizeof(type), __VA_ARGS__)

static int32_t device = KVF_NO_DEVICE;
static uint32_t tier = KVF_TIER_SYSTEM;
static kvf_context *context;
static kvf_layout *nhd;
static char path[] = "/tmp/kvferry-frozen-XXXXXX";
/* Block, layer, token, head. */
static float engine_kv[4][2][2][2];
static kvf_cache *engine;
static int lines, releases;

static void on_line(void *counter, uint32_t level, const char *line) {
    __atomic_fetch_add((int *)counter, level == KVF_LOG_DEBUG && *line, __ATOMIC_SEQ_CST);
}

static void on_release(void *counter) { __atomic_fetch_add((int *)counter, 1, __ATOMIC_SEQ_CST); }

static int never(void *unused) { return unused != NULL; }

static int on_progress(void *last, uint64_t done, uint64_t total) {
    *(uint64_t *)last = done;
    return done > total;
}

static kvf_side *block(const kvf_cache *cache, int32_t id) {
    return SIZED(kvf_side, .cache = cache, .ids = FIXED(int32_t, id), .id_count = 1, .id_dtype = KVF_DTYPE_I32);
}

static kvf_status move(const kvf_side *src, const kvf_side *dst) {
    return kvf_transfer_submit(context, SIZED(kvf_copy, .src = src, .dst = dst), 1, NOW, NULL, NULL, &error);
}

static void machine(void) {
    kvf_driver_info *driver = SIZED(kvf_driver_info, );
    kvf_device_info *gpu = SIZED(kvf_device_info, );
    CHECK(*kvf_library_version() && kvf_dtype_size(KVF_DTYPE_BF16) == 2);
    GIVES(KVF_ERROR_NO_GPU, kvf_device_describe(1000, gpu, &error));
    kvf_status status = kvf_driver_describe(driver, NULL);
    CHECK(status == KVF_OK || (status == KVF_ERROR_NO_GPU && device == KVF_NO_DEVICE));
    if (device == KVF_NO_DEVICE) return;
    OK(kvf_device_describe(device, gpu, &error));
    CHECK(driver->devices > 0 && driver->version >= 12040 && *gpu->name && gpu->compute_capability >= 75);
}

static void layouts(void) {
    const kvf_stride strides[] = {{KVF_AXIS_LAYER, 3, 0}, {KVF_AXIS_BLOCK, 5, 64}, {KVF_AXIS_DIM, 8, 2}};
    kvf_layout_info *info = SIZED(kvf_layout_info, );
    kvf_layout *layout;
    uint64_t buffer, offset;
    char text[128];
    OK(kvf_layout_create(fenced(strides, sizeof strides), 3, 1, KVF_DTYPE_F16, &layout, &error));
    OK(kvf_layout_describe(layout, info, &error));
    CHECK(info->geometry.blocks == 5 && info->buffer_count == 3 && info->block_bytes == 48);
    CHECK(info->stride_count == 3 && !memcmp(info->strides, strides, sizeof strides));
    CHECK(info->buffer_axes == 1 && info->dtype == KVF_DTYPE_F16);
    OK(kvf_layout_locate(layout, 4, 2, 0, &buffer, &offset, &error));
    CHECK(buffer == 2 && offset == 256 && kvf_layout_format(layout, text, sizeof text) == strlen(text));
    kvf_layout_free(layout);
    OK(kvf_layout_parse(text, KVF_DTYPE_F16, &info->geometry, &layout, &error));
    kvf_layout_free(layout);
}

/* Two staged copies, one of them a cast, into a cache with its heads outermost. */
static void transfers(void) {
    kvf_layout *hnd;
    kvf_buffer *buffer;
    kvf_cache *pool;
    kvf_transfer *transfer;
    uint16_t halves[4][2][2][2] = {{{{0}}}};
    OK(kvf_layout_parse("block head layer token", KVF_DTYPE_BF16, FIXED(kvf_geometry, 4, 2, 1, 2, 2, 1), &hnd, &error));
    OK(kvf_buffer_borrow(context, halves, sizeof halves, NULL, &buffer, &error));
    OK(kvf_cache_bind(hnd, (const kvf_buffer *[]){buffer}, NULL, 1, &pool, &error));
    kvf_side *src = block(engine, 0), *dst = block(pool, 3);
    src->layers = FIXED(kvf_range, 1, 1), dst->layers = FIXED(kvf_range, 0, 1);
    const kvf_copy copies[] = {
        {.size = sizeof(kvf_copy), .src = src, .dst = dst, .flags = KVF_COPY_CAST, .route = KVF_ROUTE_CPU},
        {.size = sizeof(kvf_copy), .src = block(engine, 1), .dst = block(engine, 2), .stage = 9},
    };
    kvf_route_info *route = SIZED(kvf_route_info, );
    OK(kvf_copy_explain(context, &copies[1], NOW, route, &error));
    CHECK(route->route == KVF_ROUTE_CPU && route->run_bytes == 32 && *route->reason);

    const kvf_transfer_options *held = SIZED(kvf_transfer_options, .flags = KVF_TRANSFER_HELD, .label = "frozen");
    struct pollfd end = {.events = POLLIN};
    kvf_status status;
    kvf_error *reason;
    int done;
    OK(kvf_transfer_submit(context, fenced(copies, sizeof copies), 2, NOW, held, &transfer, &error));
    OK(kvf_transfer_event_fd(transfer, &end.fd, &error));
    OK(kvf_stage_ready(transfer, 0, NOW, &error));
    OK(kvf_stage_wait(transfer, 0, KVF_FOREVER, &error));
    /* 5, 6, 7 and 8. */
    CHECK(halves[3][0][0][0] == 0x40a0 && halves[3][1][0][0] == 0x40c0);
    CHECK(halves[3][0][0][1] == 0x40e0 && halves[3][1][0][1] == 0x4100 && !halves[3][0][1][0]);
    OK(kvf_transfer_poll(transfer, &done, &error));
    GIVES(KVF_ERROR_TIMEOUT, kvf_transfer_wait(transfer, 0, &error));
    OK(kvf_transfer_cancel(transfer, &error));
    CHECK(!done && poll(&end, 1, -1) == 1 && !close(end.fd));
    GIVES(KVF_ERROR_CANCELLED, kvf_transfer_wait(transfer, KVF_FOREVER, &error));
    OK(kvf_transfer_statuses(transfer, 1, &status, 1, &error));
    OK(kvf_transfer_reason(transfer, 1, 0, &reason, &error));
    CHECK(status == KVF_ERROR_CANCELLED && kvf_error_status(reason) == status && engine_kv[2][0][0][0] == 17);
    GIVES(KVF_ERROR_INVALID_ARGUMENT, move(block(engine, 0), block(engine, 4)));
    kvf_error_free(reason);
    kvf_transfer_free(transfer);
    kvf_cache_free(pool);
    kvf_buffer_free(buffer);
    kvf_layout_free(hnd);
}

static void probes(void) {
    const kvf_scan_options *scan = SIZED(kvf_scan_options, .interrupt = never);
    kvf_cache_info *info = SIZED(kvf_cache_info, );
    kvf_layout *layout;
    kvf_cache *cache;
    uint64_t sum;
    OK(kvf_layout_parse("universal", KVF_DTYPE_U8, FIXED(kvf_geometry, 2, 2, 2, 4, 4, 64), &layout, &error));
    OK(kvf_cache_allocate(context, layout, tier, SIZED(kvf_allocate_options, .alignment = 256), &cache, &error));
    OK(kvf_cache_describe(cache, info, &error));
    CHECK(info->tier == tier && info->device == device && !info->read_only);
    OK(kvf_blocks_fill(context, block(cache, 1), KVF_PATTERN_CONSTANT, 0xff, NOW, NULL, NULL, &error));
    OK(kvf_blocks_checksum(context, block(cache, 1), NOW, scan, &sum, &error));
    CHECK(sum == 0x766b9e0aa0dbad07);
    OK(kvf_blocks_verify(context, block(cache, 1), KVF_PATTERN_CONSTANT, 0xff, NOW, scan, &error));
    GIVES(KVF_ERROR_CORRUPT, kvf_blocks_verify(context, block(cache, 1), KVF_PATTERN_RANDOM, 1, NOW, NULL, &error));
    kvf_cache_free(cache);
    kvf_layout_free(layout);
}

static void bytes(void) {
    kvf_buffer_info *info = SIZED(kvf_buffer_info, );
    kvf_buffer *buffer;
    char text[9] = {0};
    uint64_t rounded;
    OK(kvf_bytes_round_up(17, &rounded, &error));
    OK(kvf_buffer_allocate(context, rounded, tier, NULL, &buffer, &error));
    OK(kvf_buffer_describe(buffer, info, &error));
    CHECK(info->bytes == 32 && info->tier == tier && info->device == device);
    OK(kvf_bytes_memset(context, info->pointer, '.', 32, NOW, NULL, NULL, &error));
    OK(kvf_bytes_copy(context, "abc", info->pointer, 3, KVF_KIND_INFERRED, NOW, NULL, NULL, &error));
    OK(kvf_buffer_copy(context, buffer, 1, buffer, 4, 2, NOW, NULL, NULL, &error));
    OK(kvf_buffer_memset(context, buffer, 6, '!', 1, NOW, NULL, NULL, &error));
    OK(kvf_bytes_copy(context, info->pointer, text, 8, KVF_KIND_INFERRED, NOW, NULL, NULL, &error));
    CHECK(!strcmp(text, "abc.bc!."));
    kvf_buffer_free(buffer);
}

static void streams(void) {
    kvf_buffer_info *info = SIZED(kvf_buffer_info, );
    kvf_buffer *pinned;
    kvf_transfer *transfer;
    kvf_event *event;
    size_t count;
    OK(kvf_buffer_allocate(context, 256, KVF_TIER_PINNED, NULL, &pinned, &error));
    OK(kvf_buffer_describe(pinned, info, &error));
    char *data = strcpy(info->pointer, "AABBCCDD");
    void **table = (void **)info->pointer + 16;
    table[0] = data, table[1] = data + 32, table[2] = data + 64;
    const void *const *sources = (const void *const *)table;
    const kvf_batch *batch = SIZED(kvf_batch, .src = sources, .dst = table + 1, .pair_size = 8, .count = 1);
    const kvf_permute *permute =
        SIZED(kvf_permute, .src = sources + 1, .dst = table + 2, .geometry = {1, 1, 1, 2, 2, 1},
              .src_form = KVF_FORM_NHD_STACK, .dst_form = KVF_FORM_UNIVERSAL, .dtype = KVF_DTYPE_F16);
    OK(kvf_batch_copy(context, batch, ON_STREAM, NULL, &transfer, &error));
    OK(kvf_transfer_wait_stream(transfer, KVF_STREAM_PER_THREAD, KVF_FOREVER, &error));
    OK(kvf_stage_wait_stream(transfer, 0, KVF_STREAM_PER_THREAD, KVF_FOREVER, &error));
    OK(kvf_blocks_permute(context, permute, ON_STREAM, NULL, NULL, &error));
    CHECK(!strcmp(data + 64, "AACCBBDD"));
    kvf_transfer_free(transfer);
    kvf_buffer_free(pinned);

    OK(kvf_event_create(context, &event, &error));
    OK(kvf_event_record(event, KVF_STREAM_LEGACY, &error));
    OK(kvf_event_wait_stream(event, KVF_STREAM_PER_THREAD, &error));
    const void *descriptor = kvf_event_bytes(event, &count);
    kvf_event *truncated;
    CHECK(count > 1 && kvf_event_import(context, descriptor, count - 1, &truncated, NULL) != KVF_OK);
    kvf_event_free(event);
}

static void files(int fd) {
    kvf_file_info *info = SIZED(kvf_file_info, );
    kvf_block_entry *entry = FIXED(kvf_block_entry, 0);
    kvf_cache *file;
    OK(kvf_file_from_descriptor(fd, 8, nhd, &file, &error));
    OK(move(block(engine, 0), block(file, 1)));
    kvf_cache_free(file);
    float plain[8];
    CHECK(pread(fd, plain, 32, 8 + 32) == 32 && !memcmp(plain, engine_kv[0], 32));

    const kvf_file_create_options *creating =
        SIZED(kvf_file_create_options, .identity = "frozen", .part_layers = 1, .flags = KVF_FILE_OVERWRITE);
    OK(kvf_file_create(path, nhd, creating, &file, &error));
    kvf_side *tagged = block(file, 2);
    tagged->tags = FIXED(uint64_t, 77);
    OK(move(block(engine, 1), tagged));
    OK(move(block(engine, 1), block(file, 0)));
    OK(kvf_file_discard(file, FIXED(int64_t, 0), 1, &error));
    OK(kvf_file_flush(file, &error));
    OK(kvf_file_close(file, KVF_FOREVER, &error));
    kvf_cache_free(file);

    OK(kvf_file_open(path, SIZED(kvf_file_open_options, .identity = "frozen"), &file, &error));
    OK(kvf_file_describe(file, info, &error));
    OK(kvf_file_list(file, 2, entry, 1, &error));
    CHECK(!strcmp(info->identity, "frozen") && info->part_layers == 1 && info->part_heads == 2);
    CHECK(entry->state == KVF_BLOCK_COMPLETE && entry->has_tag && entry->tag == 77);
    GIVES(KVF_ERROR_NOT_FOUND, move(block(file, 0), block(engine, 3)));
    OK(move(block(file, 2), block(engine, 3)));
    CHECK(!memcmp(engine_kv[3], engine_kv[1], 32));
    kvf_cache_free(file);
}

static void checkpoints(void) {
    const char *header = "{\"__metadata__\":{\"k\":\"v\"},"
                         "\"w\":{\"dtype\":\"F32\",\"shape\":[4,2],\"data_offsets\":[0,32]}}";
    uint64_t length = strlen(header), loaded = 0, offset;
    FILE *out = fopen(path, "wb");
    CHECK(out && fwrite(&length, 8, 1, out) && fputs(header, out) >= 0 && fwrite(engine_kv, 32, 1, out) && !fclose(out));

    kvf_tensor_info *info = SIZED(kvf_tensor_info, );
    kvf_text *key = FIXED(kvf_text, 0), *value = FIXED(kvf_text, 0);
    kvf_checkpoint *checkpoint;
    size_t index;
    OK(kvf_checkpoint_open(path, &checkpoint, &error));
    CHECK(kvf_checkpoint_count(checkpoint) == 1 && kvf_checkpoint_metadata_count(checkpoint) == 1);
    OK(kvf_checkpoint_metadata(checkpoint, 0, key, value, &error));
    OK(kvf_checkpoint_find(checkpoint, "w", 0, &index, &error));
    OK(kvf_checkpoint_describe(checkpoint, index, info, &error));
    CHECK(!strcmp(key->data, "k") && value->length == 1 && info->rank == 2 && info->shape[0] == 4);
    CHECK(info->dtype == KVF_DTYPE_F32 && info->bytes == 32 && info->tier == KVF_TIER_FILE);

    const kvf_upload_entry *row = SIZED(kvf_upload_entry, .name = "w", .result_name = "row",
                                        .ranges = FIXED(kvf_range, 3, 1), .range_count = 1, .dtype = KVF_DTYPE_BF16);
    const kvf_upload_options *options =
        SIZED(kvf_upload_options, .tier = KVF_TIER_SYSTEM, .progress = on_progress, .progress_user_data = &loaded);
    kvf_upload *upload;
    kvf_tensors *tensors;
    kvf_buffer *buffer;
    OK(kvf_upload_create(context, checkpoint, &upload, &error));
    OK(kvf_upload_enqueue_all(upload, 0, 0, &error));
    OK(kvf_upload_enqueue(upload, row, &error));
    OK(kvf_upload_finish(upload, NOW, options, &tensors, &error));
    OK(kvf_upload_cancel(upload, &error));
    OK(kvf_tensors_find(tensors, "row", 3, &index, &error));
    OK(kvf_tensors_describe(tensors, index, info, &error));
    CHECK(loaded && kvf_tensors_count(tensors) == 2 && index == 1 && info->strides[0] == 4);
    CHECK(!strcmp(info->dtype_name, "BF16") && ((uint16_t *)info->pointer)[1] == 0x4100);
    OK(kvf_tensors_buffer(tensors, index, &buffer, &offset, &error));

    /* The start of DLPack's DLManagedTensorVersioned. */
    struct managed {
        uint32_t major, minor;
        void *manager;
        void (*deleter)(struct managed *);
        uint64_t flags;
        void *data;
    };
    void *exported;
    OK(kvf_tensors_export_dlpack(tensors, index, 0, &exported, &error));
    struct managed *managed = exported;
    CHECK(managed->major == 1 && managed->data == info->pointer);
    managed->deleter(managed);
    kvf_buffer_free(buffer);
    kvf_tensors_free(tensors);
    kvf_upload_free(upload);
    kvf_checkpoint_free(checkpoint);
}

static void sharing(void) {
    kvf_cache *pool, *imported;
    kvf_export *exported;
    kvf_layout *layout;
    size_t byte_count, fd_count;
    void *region;
    const kvf_allocate_options *shared = SIZED(kvf_allocate_options, .flags = KVF_ALLOCATE_SHARED);
    OK(kvf_cache_layout(engine, &layout, &error));
    OK(kvf_cache_allocate(context, layout, KVF_TIER_SYSTEM, shared, &pool, &error));
    OK(kvf_cache_export(pool, NULL, KVF_ACCESS_WRITABLE, &exported, &error));
    const void *descriptor = kvf_export_bytes(exported, &byte_count);
    const int *fds = kvf_export_fds(exported, &fd_count);
    OK(kvf_cache_import(context, NULL, descriptor, byte_count, fds, fd_count, &imported, &error));
    OK(move(block(engine, 0), block(imported, 2)));
    OK(kvf_cache_locate(pool, 2, 1, 0, &region, &error));
    CHECK(*(float *)region == 5);
    GIVES(KVF_ERROR_INVALID_ARGUMENT, kvf_cache_notify(pool, NULL, "done", 4, &error));
    kvf_export_free(exported);
    kvf_cache_free(imported);
    kvf_cache_free(pool);
    kvf_layout_free(layout);
}

/* NIXL is optional, so KVFERRY_NIXL_LIB says whether it must work. */
static void agents(void) {
    kvf_notification *heard = SIZED(kvf_notification, );
    kvf_agent *owner, *reader;
    kvf_export *exported;
    kvf_cache *remote;
    size_t count;
    if (!getenv("KVFERRY_NIXL_LIB")) return (void)puts("skipped: agents, since KVFERRY_NIXL_LIB is not set");
    OK(kvf_agent_create("lo", SIZED(kvf_agent_options, .timeout_ns = KVF_FOREVER), &owner, &error));
    OK(kvf_agent_create("lo", NULL, &reader, &error));
    OK(kvf_cache_export(engine, owner, KVF_ACCESS_READ_ONLY, &exported, &error));
    const void *descriptor = kvf_export_bytes(exported, &count);
    OK(kvf_cache_import(context, reader, descriptor, count, NULL, 0, &remote, &error));
    OK(move(block(remote, 0), block(engine, 2)));
    OK(kvf_cache_notify(remote, NULL, "done", 4, &error));
    OK(kvf_agent_receive(owner, KVF_FOREVER, heard, &error));
    CHECK(heard->arrived && heard->count == 4 && !memcmp(heard->message, "done", 4) && engine_kv[2][0][0][0] == 1);
    kvf_cache_free(remote);
    kvf_export_free(exported);
    kvf_agent_free(reader);
    kvf_agent_free(owner);
}

int main(int argc, char **argv) {
    if (argc > 1 && !strcmp(argv[1], "gpu")) device = 0, tier = KVF_TIER_DEVICE;
    /* A broken promise must not hang the tests. */
    alarm(600);
    int fd = mkstemp(path);
    void *memory = engine_kv;
    uint64_t moved;
    CHECK(fd >= 0 && !ftruncate(fd, 4096));
    for (int at = 0; at < 32; at++) engine_kv[at / 8][at / 4 % 2][at / 2 % 2][at % 2] = (float)(1 + at);
    const kvf_context_options *options = SIZED(kvf_context_options, .threads = 2, .log = on_line,
                                               .log_user_data = &lines, .log_level = KVF_LOG_DEBUG);
    const kvf_borrow_options *borrowing =
        SIZED(kvf_borrow_options, .tier = KVF_TIER_SYSTEM, .release = on_release, .release_user_data = &releases);
    OK(kvf_context_create(device, options, &context, &error));
    OK(kvf_layout_parse("block layer token head", KVF_DTYPE_F32, FIXED(kvf_geometry, 4, 2, 1, 2, 2, 1), &nhd, &error));
    OK(kvf_cache_borrow(context, nhd, &memory, 1, sizeof engine_kv, borrowing, &engine, &error));

    machine();
    layouts();
    transfers();
    probes();
    bytes();
    if (device != KVF_NO_DEVICE) streams();
    files(fd);
    checkpoints();
    sharing();
    agents();

    OK(kvf_context_drain(context, KVF_FOREVER, &error));
    OK(kvf_context_counter(context, KVF_COUNTER_BYTES, KVF_ROUTE_FILE, &moved, &error));
    CHECK(moved >= 4 * 32 && __atomic_load_n(&lines, __ATOMIC_SEQ_CST) && !releases);
    kvf_cache_free(engine);
    kvf_layout_free(nhd);
    kvf_context_free(context);
    while (!__atomic_load_n(&releases, __ATOMIC_SEQ_CST)) usleep(1000);
    return close(fd) || unlink(path);
}
