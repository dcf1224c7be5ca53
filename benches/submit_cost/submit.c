/* Warm submits of one block, for callgrind to count. */
#include <kvferry.h>
#include <stdio.h>
#include <stdlib.h>

static kvf_error *error;

static void check(kvf_status status) {
    if (status == KVF_OK) return;
    fprintf(stderr, "%s\n", kvf_error_message(error));
    exit(1);
}

static kvf_cache *allocate(const kvf_context *context, const char *axes) {
    kvf_geometry shape = {.blocks = 8, .layers = 4, .kv = 2, .tokens = 2, .heads = 2, .dim = 64};
    kvf_layout *layout;
    kvf_cache *cache;
    check(kvf_layout_parse(axes, KVF_DTYPE_BF16, &shape, &layout, &error));
    check(kvf_cache_allocate(context, layout, KVF_TIER_DEVICE, NULL, &cache, &error));
    kvf_layout_free(layout);
    return cache;
}

/* Callgrind starts its count afresh here. */
__attribute__((noinline)) void warmed_up(void) { __asm__ volatile(""); }

int main(int argc, char **argv) {
    kvf_context *context;
    check(kvf_context_create(0, NULL, &context, &error));
    int64_t id;
    kvf_side src = {.size = sizeof src, .ids = &id, .id_count = 1, .id_dtype = KVF_DTYPE_I64}, dst = src;
    src.cache = allocate(context, "layer_separate");
    dst.cache = allocate(context, "universal");
    kvf_copy copy = {.size = sizeof copy, .src = &src, .dst = &dst};
    int submits = argc > 1 ? atoi(argv[1]) : 1;
    for (int turn = 0; turn < 2 * submits; turn++) {
        if (turn == submits) warmed_up();
        kvf_transfer *transfer;
        id = turn % 8;
        check(kvf_transfer_submit(context, &copy, 1, KVF_ORDER_NONE, NULL, NULL, &transfer, &error));
        check(kvf_transfer_wait(transfer, KVF_FOREVER, &error));
        kvf_transfer_free(transfer);
    }
    return 0;
}
