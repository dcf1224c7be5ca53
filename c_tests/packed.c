/* Packed pools, and programs that were built before their options existed. */
#include <stddef.h>

#include "check.h"

enum { BLOCKS = 4, VALUES = 16 * 128 };
static const kvf_geometry SHAPE = {BLOCKS, 1, 1, 16, 1, 128};
static const int64_t ALL[] = {0, 1, 2, 3}, REVERSED[] = {3, 2, 1, 0};
static uint16_t values[BLOCKS][VALUES], restored[BLOCKS][VALUES];

static kvf_context *context;
static kvf_layout *layout;

static kvf_cache *allocate(uint32_t tier, const kvf_allocate_options *options) {
    kvf_cache *cache;
    OK(kvf_cache_allocate(context, layout, tier, options, &cache, &error));
    return cache;
}

static void move(void *memory, const kvf_cache *cache, int is_read) {
    kvf_cache *borrowed;
    OK(kvf_cache_borrow(context, layout, &memory, 1, sizeof values, NULL, &borrowed, &error));
    kvf_side near = side_of(borrowed, ALL, BLOCKS), far = side_of(cache, ALL, BLOCKS);
    finish(is_read ? start(context, far, near) : start(context, near, far));
    kvf_cache_free(borrowed);
}

/* Blocks 0 and 1 are near 1.0, and the others any bits. The budget has room for one of those. */
static void a_budget_holds_all_but_one_block(uint32_t engine_tier, uint32_t pool_tier) {
    kvf_allocate_options options = {.size = sizeof options, .codec = KVF_CODEC_LOSSLESS, .budget_bytes = 13000};
    kvf_cache *engine = allocate(engine_tier, NULL), *pool = allocate(pool_tier, &options);
    kvf_cache_info info = {.size = sizeof info};
    OK(kvf_cache_describe(pool, &info, &error));
    CHECK(info.codec == KVF_CODEC_LOSSLESS && info.tier == pool_tier);

    for (int block = 0; block < BLOCKS; block++)
        for (int at = 0; at < VALUES; at++) values[block][at] = block < 2 ? 0x3f00 + rand() % 256 : rand();
    move(values, engine, 0);
    kvf_transfer *save = start(context, side_of(engine, ALL, BLOCKS), side_of(pool, REVERSED, BLOCKS));
    kvf_status statuses[BLOCKS];
    FAILS(kvf_transfer_wait(save, PATIENCE_NS, &error), KVF_ERROR_NO_ROOM, "block 0");
    OK(kvf_transfer_statuses(save, 0, statuses, BLOCKS, &error));
    CHECK(!statuses[0] && !statuses[1] && !statuses[2] && statuses[3] == KVF_ERROR_NO_ROOM);
    kvf_transfer_free(save);

    finish(start(context, side_of(pool, REVERSED, BLOCKS), side_of(engine, ALL, BLOCKS)));
    move(restored, engine, 1);
    memset(values[3], 0, sizeof values[3]);
    CHECK(!memcmp(values, restored, sizeof values));

    uint64_t rooms[2];
    OK(kvf_cache_stored_bytes(pool, ALL + 1, 2, rooms, &error));
    CHECK(rooms[0] == 2820 + 14 * 96 && rooms[1] == 2820);
    OK(kvf_cache_stored_bytes(pool, NULL, 0, NULL, &error));
    REFUSED(kvf_cache_stored_bytes(pool, ALL, 1, NULL, &error), "bytes");
    kvf_cache_free(engine);
    kvf_cache_free(pool);
}

static void options_are_checked_and_older_ones_still_serve(void) {
    kvf_allocate_options options = {.size = sizeof options, .codec = 9};
    kvf_cache *cache;
    REFUSED(kvf_cache_allocate(context, layout, KVF_TIER_SYSTEM, &options, &cache, &error), "codec is 9");

    options.size = offsetof(kvf_allocate_options, codec);
    kvf_cache_info info = {.size = offsetof(kvf_cache_info, codec), .codec = 9};
    void *first;
    cache = allocate(KVF_TIER_SYSTEM, &options);
    OK(kvf_cache_locate(cache, 0, 0, 0, &first, &error));
    OK(kvf_cache_describe(cache, &info, &error));
    CHECK(info.codec == 9 && info.tier == KVF_TIER_SYSTEM);
    kvf_cache_free(cache);
}

int main(int argc, char **argv) {
    const int32_t device = device_to_test(argc, argv);
    OK(kvf_context_create(device, NULL, &context, &error));
    OK(kvf_layout_parse("universal", KVF_DTYPE_BF16, &SHAPE, &layout, &error));
    a_budget_holds_all_but_one_block(KVF_TIER_SYSTEM, KVF_TIER_SYSTEM);
    if (device != KVF_NO_DEVICE) a_budget_holds_all_but_one_block(KVF_TIER_DEVICE, KVF_TIER_PINNED);
    options_are_checked_and_older_ones_still_serve();
    kvf_layout_free(layout);
    kvf_context_free(context);
    return 0;
}
