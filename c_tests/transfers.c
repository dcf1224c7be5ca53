/* Blocks arrive through the C ABI, on every tier, and handles can be freed in any order. */
#define _POSIX_C_SOURCE 200809L
#include <poll.h>
#include <semaphore.h>
#include <unistd.h>

#include "check.h"

enum { BLOCKS = 6, LAYERS = 3, KV = 2, TOKENS = 4, HEADS = 2, DIM = 20, POISON = 0x5a5a5a5a };
static const kvf_geometry SHAPE = {BLOCKS, LAYERS, KV, TOKENS, HEADS, DIM};
static const int64_t FROM[] = {4, 0, 3}, VIA[] = {1, 5, 2}, TO[] = {2, 3, 0};

/* The compiler's own indexing of these arrays is the oracle. */
static uint32_t paged[LAYERS][KV][BLOCKS][TOKENS][HEADS][DIM];
static uint32_t universal[BLOCKS][HEADS][LAYERS][KV][TOKENS][DIM];
static const char PAGED[] = "layer kv block token head dim";

static kvf_context *context;
static kvf_cache *source, *destination;

static void poison(void) { memset(universal, POISON & 0xff, sizeof universal); }

/* Layers below `layers` of the blocks FROM are in the blocks TO, and nothing else was written. */
static void check_arrival(int layers) {
    for (int block = 0; block < BLOCKS; ++block) {
        int from = -1;
        for (int i = 0; i < 3; ++i)
            if (TO[i] == block) from = (int)FROM[i];
        for (int i = 0; i < LAYERS * KV * TOKENS * HEADS * DIM; ++i) {
            int d = i % DIM, h = i / DIM % HEADS, t = i / DIM / HEADS % TOKENS;
            int kv = i / DIM / HEADS / TOKENS % KV, l = i / DIM / HEADS / TOKENS / KV;
            uint32_t wanted = from >= 0 && l < layers ? paged[l][kv][from][t][h][d] : POISON;
            CHECK(universal[block][h][l][kv][t][d] == wanted);
        }
    }
}

static void through_two_tiers(uint32_t first_tier, uint32_t second_tier) {
    kvf_cache *first = new_cache(context, "hnd", SHAPE, first_tier, NULL, 0);
    kvf_cache *second = new_cache(context, "layer_separate", SHAPE, second_tier, NULL, 0);
    kvf_side start_side = side_of(source, FROM, 3), middle = side_of(second, TO, 3);
    uint64_t before[3], after[3];
    poison();
    finish(start(context, start_side, side_of(first, VIA, 3)));
    finish(start(context, side_of(first, VIA, 3), middle));
    finish(start(context, middle, side_of(destination, TO, 3)));
    check_arrival(LAYERS);
    OK(kvf_blocks_checksum(context, &start_side, KVF_ORDER_NONE, NULL, NULL, before, &error));
    OK(kvf_blocks_checksum(context, &middle, KVF_ORDER_NONE, NULL, NULL, after, &error));
    CHECK(!memcmp(before, after, sizeof before) && before[0] != before[1]);
    kvf_cache_free(first);
    kvf_cache_free(second);
}

static void the_end_is_reported_every_way(void) {
    kvf_transfer *transfer = start(context, side_of(source, FROM, 3), side_of(destination, TO, 3));
    struct pollfd end = {.events = POLLIN};
    kvf_status statuses[3] = {-1, -1, -1};
    int done = 0;
    OK(kvf_transfer_event_fd(transfer, &end.fd, &error));
    CHECK(poll(&end, 1, 60000) == 1 && close(end.fd) == 0);
    OK(kvf_transfer_poll(transfer, &done, &error));
    OK(kvf_transfer_statuses(transfer, 0, statuses, 3, &error));
    CHECK(done == 1 && !statuses[0] && !statuses[1] && !statuses[2]);
    finish(transfer);
}

static void a_held_stage_waits_and_can_be_cancelled(void) {
    kvf_range layers[2] = {{0, 1}, {1, LAYERS - 1}};
    kvf_side sides[2][2];
    kvf_copy copies[2];
    kvf_transfer_options held = {.size = sizeof held, .flags = KVF_TRANSFER_HELD};
    kvf_transfer *transfer;
    kvf_status statuses[3];
    for (uint32_t stage = 0; stage < 2; ++stage) {
        sides[stage][0] = side_of(source, FROM, 3);
        sides[stage][1] = side_of(destination, TO, 3);
        sides[stage][0].layers = sides[stage][1].layers = &layers[stage];
        copies[stage] = copy_of(&sides[stage][0], &sides[stage][1]);
        copies[stage].stage = stage;
    }
    poison();
    OK(kvf_transfer_submit(context, copies, 2, KVF_ORDER_NONE, NULL, &held, &transfer, &error));
    /* The descriptors were copied, so the caller may reuse them. */
    memset(sides, 0xff, sizeof sides);
    memset(layers, 0xff, sizeof layers);
    FAILS(kvf_transfer_wait(transfer, 1000000, &error), KVF_ERROR_TIMEOUT, "");
    check_arrival(0);
    OK(kvf_stage_ready(transfer, 0, KVF_ORDER_NONE, NULL, &error));
    OK(kvf_stage_wait(transfer, 0, PATIENCE_NS, &error));
    OK(kvf_transfer_cancel(transfer, &error));
    FAILS(kvf_transfer_wait(transfer, PATIENCE_NS, &error), KVF_ERROR_CANCELLED, "");
    check_arrival(1);
    for (size_t copy = 0; copy < 2; ++copy) {
        OK(kvf_transfer_statuses(transfer, copy, statuses, 3, &error));
        CHECK(statuses[2] == (copy ? KVF_ERROR_CANCELLED : KVF_OK));
    }
    kvf_transfer_free(transfer);
}

static void post(void *semaphore) { sem_post(semaphore); }

static void a_transfer_outlives_every_handle(int32_t device) {
    sem_t released;
    kvf_borrow_options options = {.size = sizeof options, .release = post};
    kvf_context *own;
    kvf_layout *layout;
    kvf_buffer *buffer;
    kvf_cache *cache;
    CHECK(sem_init(&released, 0, 0) == 0);
    options.release_user_data = &released;
    poison();
    OK(kvf_context_create(device, NULL, &own, &error));
    OK(kvf_layout_parse("universal", KVF_DTYPE_U32, &SHAPE, &layout, &error));
    OK(kvf_buffer_borrow(own, universal, sizeof universal, &options, &buffer, &error));
    OK(kvf_cache_bind(layout, (const kvf_buffer *const *)&buffer, NULL, 1, &cache, &error));
    kvf_buffer_free(buffer);
    kvf_layout_free(layout);
    CHECK(sem_trywait(&released) != 0);
    kvf_transfer_free(start(own, side_of(source, FROM, 3), side_of(cache, TO, 3)));
    kvf_context_free(own);
    kvf_cache_free(cache);
    CHECK(sem_wait(&released) == 0 && sem_trywait(&released) != 0);
    check_arrival(LAYERS);
}

int main(int argc, char **argv) {
    int32_t device = device_to_test(argc, argv);
    uint32_t last_tier = device == KVF_NO_DEVICE ? KVF_TIER_SYSTEM : KVF_TIER_DEVICE;
    for (uint32_t i = 0; i < sizeof paged / sizeof i; ++i)
        memcpy((char *)paged + i * sizeof i, &i, sizeof i);
    OK(kvf_context_create(device, NULL, &context, &error));
    source = new_cache(context, PAGED, SHAPE, 0, paged, sizeof paged);
    destination = new_cache(context, "universal", SHAPE, 0, universal, sizeof universal);

    for (uint32_t first = KVF_TIER_SYSTEM; first <= last_tier; ++first)
        for (uint32_t second = KVF_TIER_SYSTEM; second <= last_tier; ++second)
            through_two_tiers(first, second);
    the_end_is_reported_every_way();
    a_held_stage_waits_and_can_be_cancelled();
    a_transfer_outlives_every_handle(device);

    OK(kvf_context_drain(context, PATIENCE_NS, &error));
    kvf_cache_free(source);
    kvf_cache_free(destination);
    kvf_context_free(context);
    return 0;
}
