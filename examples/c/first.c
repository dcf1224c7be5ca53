/* Offloads two blocks of an engine's cache into another layout, wipes them, and restores them. */
#include <kvferry.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static kvf_error *error;
static uint16_t kv[4][2][32][16][8][64]; /* layer, kv, block, token, head, dim */

static void check(kvf_status status) {
    if (status == KVF_OK) return;
    fprintf(stderr, "%s\n", kvf_error_message(error));
    exit(1);
}

static void move(kvf_context *context, const kvf_side *src, const kvf_side *dst) {
    kvf_copy copy = {.size = sizeof copy, .src = src, .dst = dst};
    kvf_transfer *transfer;
    check(kvf_transfer_submit(context, &copy, 1, KVF_ORDER_NONE, NULL, NULL, &transfer, &error));
    check(kvf_transfer_wait(transfer, KVF_FOREVER, &error));
    kvf_transfer_free(transfer);
}

int main(void) {
    kvf_geometry shape = {.blocks = 32, .layers = 4, .kv = 2, .tokens = 16, .heads = 8, .dim = 64};
    void *memory = kv;
    kvf_context *context;
    kvf_layout *paged, *universal;
    kvf_cache *engine, *pool;

    /* On a GPU: its number here, its memory for the engine, and KVF_TIER_PINNED for the pool. */
    check(kvf_context_create(KVF_NO_DEVICE, NULL, &context, &error));
    check(kvf_layout_parse("layer kv block token head dim", KVF_DTYPE_BF16, &shape, &paged, &error));
    check(kvf_layout_parse("universal", KVF_DTYPE_BF16, &shape, &universal, &error));
    check(kvf_cache_borrow(context, paged, &memory, 1, sizeof kv, NULL, &engine, &error));
    check(kvf_cache_allocate(context, universal, KVF_TIER_SYSTEM, NULL, &pool, &error));

    int32_t engine_ids[] = {7, 3}, pool_ids[] = {0, 1};
    kvf_side hot = {.size = sizeof hot, .cache = engine, .ids = engine_ids, .id_count = 2,
                    .id_dtype = KVF_DTYPE_I32};
    kvf_side cold = hot;
    cold.cache = pool;
    cold.ids = pool_ids;

    kv[2][1][7][5][3][9] = 42;
    move(context, &hot, &cold);
    memset(kv, 0, sizeof kv);
    move(context, &cold, &hot);
    printf("restored %d\n", kv[2][1][7][5][3][9]);

    kvf_cache_free(engine);
    kvf_cache_free(pool);
    kvf_layout_free(paged);
    kvf_layout_free(universal);
    kvf_context_free(context);
    return kv[2][1][7][5][3][9] != 42;
}
