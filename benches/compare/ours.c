/* kvferry's side of the comparison: its C ABI, in calls as small as those that reach the peer. */
#include <kvferry.h>

static kvf_context *context;
static kvf_buffer *pinned;
static kvf_cache *paged, *universal;
static uint32_t layer_count;
static kvf_error *error;

/* Each function returns NULL, or a message. */
#define TRY(call) \
    if ((call) != KVF_OK) return kvf_error_message(error)

const char *start(int32_t device, uint64_t pinned_bytes, void **pinned_memory) {
    kvf_buffer_info info = {.size = sizeof info};
    TRY(kvf_context_create(device, NULL, &context, &error));
    if (!pinned_bytes) return NULL;
    TRY(kvf_buffer_allocate(context, pinned_bytes, KVF_TIER_PINNED, NULL, &pinned, &error));
    TRY(kvf_buffer_describe(pinned, &info, &error));
    *pinned_memory = info.pointer;
    return NULL;
}

static const char *borrow(const char *axes, const kvf_geometry *shape, void *const *pointers,
                          size_t count, uint64_t bytes, kvf_cache **cache) {
    kvf_layout *layout;
    kvf_cache_free(*cache);
    *cache = NULL;
    TRY(kvf_layout_parse(axes, KVF_DTYPE_BF16, shape, &layout, &error));
    TRY(kvf_cache_borrow(context, layout, pointers, count, bytes / count, NULL, cache, &error));
    kvf_layout_free(layout);
    return NULL;
}

const char *bind_pools(const kvf_geometry *shape, void *const *layers, void *blocks, uint64_t bytes) {
    layer_count = shape->layers;
    const char *failure = borrow("layer_separate", shape, layers, shape->layers, bytes, &paged);
    return failure ? failure : borrow("universal", shape, &blocks, 1, bytes, &universal);
}

/* The whole public call, from host ids to completion. By layer, `stream` waits for each in turn, as a model's would. */
const char *move(const int64_t *paged_ids, const int64_t *universal_ids, size_t count,
                 int to_universal, int by_layer, void *stream) {
    kvf_side sides[2] = {{.size = sizeof(kvf_side), .cache = paged, .ids = paged_ids},
                         {.size = sizeof(kvf_side), .cache = universal, .ids = universal_ids}};
    kvf_copy copy = {.size = sizeof copy, .src = &sides[!to_universal], .dst = &sides[to_universal]};
    uint32_t order = stream ? KVF_ORDER_ON_STREAM : KVF_ORDER_NONE;
    kvf_transfer *transfer;
    sides[0].id_count = sides[1].id_count = count;
    sides[0].id_dtype = sides[1].id_dtype = KVF_DTYPE_I64;
    if (by_layer) {
        copy.flags = KVF_COPY_BY_LAYER;
        TRY(kvf_transfer_submit(context, &copy, 1, KVF_ORDER_AFTER_STREAM, stream, NULL, &transfer, &error));
        for (uint32_t layer = 0; layer < layer_count; layer++) {
            TRY(kvf_stage_wait_stream(transfer, layer, stream, KVF_FOREVER, &error));
        }
    } else {
        TRY(kvf_transfer_submit(context, &copy, 1, order, stream, NULL, &transfer, &error));
    }
    TRY(kvf_transfer_wait(transfer, KVF_FOREVER, &error));
    kvf_transfer_free(transfer);
    return NULL;
}
