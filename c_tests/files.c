/* Block files and the caller's own files, through every kvf_file_* call. */
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <unistd.h>

#include "check.h"

enum { BLOCKS = 4, LAYERS = 2, WORDS = 2 * 4 * 2 * 64 };
static const kvf_geometry SHAPE = {BLOCKS, LAYERS, 2, 4, 2, 64};
static uint32_t numbered[BLOCKS][LAYERS][WORDS], restored[BLOCKS][LAYERS][WORDS];

static kvf_context *context;
static kvf_layout *layout;
static kvf_cache *source, *destination;
static char folder[] = "files-XXXXXX", path[64];

static kvf_status move(kvf_side src, kvf_side dst) {
    kvf_copy copy = copy_of(&src, &dst);
    return kvf_transfer_submit(context, &copy, 1, KVF_ORDER_NONE, NULL, NULL, NULL, &error);
}

/* Blocks 0 and 1 of the source go to blocks 3 and 1, and half of block 2 to block 2. */
static void writes(uint32_t tier) {
    kvf_file_create_options options = {.size = sizeof options, .identity = "model@1", .part_layers = 1};
    const kvf_range first_layer = {0, 1};
    const int64_t from[] = {0, 1, 2}, to[] = {3, 1, 2};
    const uint64_t tags[] = {30, 10, 20};
    kvf_cache *file, *second, *engine = new_cache(context, "hnd", SHAPE, tier, NULL, 0);
    OK(move(side_of(source, from, 3), side_of(engine, from, 3)));
    OK(kvf_file_create(path, layout, &options, &file, &error));
    CHECK(kvf_file_create(path, layout, NULL, &second, NULL) != KVF_OK);
    FAILS(kvf_file_open(path, NULL, &second, &error), KVF_ERROR_BUSY, "");

    kvf_side src = side_of(engine, from, 2), dst = side_of(file, to, 2);
    dst.tags = tags;
    OK(move(src, dst));
    src = side_of(engine, from + 2, 1), dst = side_of(file, to + 2, 1);
    src.layers = dst.layers = &first_layer;
    dst.tags = tags + 2;
    OK(move(src, dst));
    OK(kvf_file_flush(file, &error));
    OK(kvf_file_close(file, PATIENCE_NS, &error));
    REFUSED(move(src, dst), "closed");
    kvf_cache_free(file);
    kvf_cache_free(engine);
}

static void lists_and_reads(void) {
    kvf_file_open_options options = {.size = sizeof options, .identity = "model@2", .flags = KVF_FILE_READ_ONLY};
    kvf_file_info info = {.size = sizeof info};
    kvf_block_entry entries[BLOCKS];
    kvf_status statuses[BLOCKS];
    kvf_cache *file;
    CHECK(kvf_file_open(path, &options, &file, NULL) != KVF_OK);
    options.identity = "model@1";
    OK(kvf_file_open(path, &options, &file, &error));
    OK(kvf_file_describe(file, &info, &error));
    CHECK(!strcmp(info.identity, "model@1") && info.part_layers == 1 && info.part_heads == 2);
    OK(kvf_file_list(file, 0, entries, BLOCKS, &error));
    CHECK(entries[0].state == KVF_BLOCK_EMPTY && !entries[0].has_tag);
    CHECK(entries[2].state == KVF_BLOCK_INCOMPLETE && entries[2].tag == 20);
    CHECK(entries[3].state == KVF_BLOCK_COMPLETE && entries[3].has_tag && entries[3].tag == 30);
    REFUSED(kvf_file_list(file, 1, entries, BLOCKS, &error), "4 blocks");

    /* Empty, under another tag, incomplete, and good. */
    const int64_t all[] = {0, 1, 2, 3};
    const uint64_t tags[] = {0, 11, 20, 30};
    kvf_side src = side_of(file, all, BLOCKS);
    src.tags = tags;
    kvf_transfer *transfer = start(context, src, side_of(destination, all, BLOCKS));
    FAILS(kvf_transfer_wait(transfer, PATIENCE_NS, &error), KVF_ERROR_NOT_FOUND, "");
    OK(kvf_transfer_statuses(transfer, 0, statuses, BLOCKS, &error));
    for (int at = 0; at < BLOCKS; at++) CHECK(statuses[at] == (at == 3 ? KVF_OK : KVF_ERROR_NOT_FOUND));
    CHECK(!memcmp(restored[3], numbered[0], sizeof *numbered));
    REFUSED(kvf_file_discard(file, all, 1, &error), "read-only");
    kvf_transfer_free(transfer);
    kvf_cache_free(file);
}

static void discards_and_overwrites(void) {
    kvf_file_open_options buffered = {.size = sizeof buffered, .flags = KVF_FILE_BUFFERED};
    kvf_file_create_options overwrite = {.size = sizeof overwrite, .flags = KVF_FILE_OVERWRITE};
    const int64_t blocks[] = {3, BLOCKS};
    kvf_block_entry entries[3];
    kvf_cache *file;
    OK(kvf_file_open(path, &buffered, &file, &error));
    REFUSED(kvf_file_discard(file, blocks, 2, &error), "[1] is 4");
    OK(kvf_file_list(file, 1, entries, 3, &error));
    CHECK(entries[2].state == KVF_BLOCK_COMPLETE);
    OK(kvf_file_discard(file, blocks, 1, &error));
    OK(kvf_file_list(file, 1, entries, 3, &error));
    CHECK(entries[0].state == KVF_BLOCK_COMPLETE && entries[2].state == KVF_BLOCK_EMPTY);
    kvf_cache_free(file);

    OK(kvf_file_create(path, layout, &overwrite, &file, &error));
    OK(kvf_file_list(file, 1, entries, 1, &error));
    CHECK(entries[0].state == KVF_BLOCK_EMPTY);
    kvf_cache_free(file);
}

static void plain_bytes_in_the_callers_file(void) {
    enum { OFFSET = 12 };
    const int64_t from = 1, to = 2;
    int fd = open(path, O_RDWR | O_TRUNC);
    kvf_cache *file;
    CHECK(fd >= 0 && !ftruncate(fd, OFFSET + sizeof numbered));
    OK(kvf_file_from_descriptor(fd, OFFSET, layout, &file, &error));
    OK(move(side_of(source, &from, 1), side_of(file, &to, 1)));
    OK(kvf_file_close(file, PATIENCE_NS, &error));
    kvf_cache_free(file);
    CHECK(pread(fd, restored, sizeof restored, OFFSET) == sizeof restored && !close(fd));
    CHECK(!memcmp(restored[2], numbered[1], sizeof *numbered) && !restored[1][LAYERS - 1][WORDS - 1]);
    /* It is no block file now. */
    FAILS(kvf_file_open(path, NULL, &file, &error), KVF_ERROR_CORRUPT, "");
}

static void bad_arguments_are_named(void) {
    kvf_file_create_options creating = {.size = sizeof creating, .flags = KVF_FILE_READ_ONLY};
    kvf_file_open_options opening = {.size = sizeof opening, .reserved = 1};
    kvf_cache *file = NULL;
    REFUSED(kvf_file_create(path, layout, &creating, &file, &error), "options.flags");
    REFUSED(kvf_file_open(path, &opening, &file, &error), "options.reserved");
    FAILS(kvf_file_open(path, NULL, &file, &error), KVF_ERROR_NOT_FOUND, path);
    REFUSED(kvf_file_from_descriptor(-1, 0, layout, &file, &error), "fd is -1");
    REFUSED(kvf_file_flush(source, &error), "file");
    CHECK(!file);
}

int main(int argc, char **argv) {
    const char *axes = "block layer kv token head dim";
    int32_t device = device_to_test(argc, argv);
    for (uint32_t at = 0; at < BLOCKS * LAYERS * WORDS; at++)
        numbered[at / WORDS / LAYERS][at / WORDS % LAYERS][at % WORDS] = 1 + at;
    CHECK(mkdtemp(folder) && snprintf(path, sizeof path, "%s/blocks.kvf", folder) > 0);
    OK(kvf_context_create(device, NULL, &context, &error));
    OK(kvf_layout_parse(axes, KVF_DTYPE_U32, &SHAPE, &layout, &error));
    source = new_cache(context, axes, SHAPE, 0, numbered, sizeof numbered);
    destination = new_cache(context, axes, SHAPE, 0, restored, sizeof restored);

    bad_arguments_are_named();
    writes(device == KVF_NO_DEVICE ? KVF_TIER_SYSTEM : KVF_TIER_DEVICE);
    lists_and_reads();
    discards_and_overwrites();
    plain_bytes_in_the_callers_file();

    kvf_cache_free(source);
    kvf_cache_free(destination);
    kvf_layout_free(layout);
    kvf_context_free(context);
    return unlink(path) || rmdir(folder);
}
