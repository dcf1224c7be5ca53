/* Bad input gets a status and a message that names it, and nothing is written. */
#include "check.h"

static const kvf_geometry SHAPE = {4, 2, 2, 4, 2, 8};
static const int64_t IDS[] = {0, 1};
static uint32_t written[4 * 2 * 2 * 4 * 2 * 8];

static kvf_context *context;
static kvf_cache *source, *destination;
static kvf_layout *universal;

/* Every output starts as this, and no refused call may change it. */
#define UNTOUCHED ((void *)written)
static kvf_context *out_context = UNTOUCHED;
static kvf_layout *out_layout = UNTOUCHED;
static kvf_buffer *out_buffer = UNTOUCHED;
static kvf_cache *out_cache = UNTOUCHED;
static kvf_transfer *out_transfer = UNTOUCHED;

/* Submits a good copy after `change` has spoiled one thing about it. */
#define SUBMIT_WITH(change, mention)                                                             \
    do {                                                                                         \
        kvf_side src = side_of(source, IDS, 2), dst = side_of(destination, IDS, 2);              \
        kvf_copy copy = copy_of(&src, &dst), *copies = &copy;                                    \
        kvf_transfer_options options = {.size = sizeof options};                                 \
        kvf_transfer **transfer = &out_transfer;                                                 \
        uint32_t order = KVF_ORDER_NONE;                                                         \
        size_t count = 1;                                                                        \
        void *stream = NULL;                                                                     \
        change;                                                                                  \
        REFUSED(kvf_transfer_submit(context, copies, count, order, stream, &options, transfer,   \
                                    &error),                                                     \
                mention);                                                                        \
    } while (0)

static void nulls(void) {
    void *pointer = NULL;
    const kvf_buffer *buffer = NULL;
    SUBMIT_WITH(copies = NULL, "copies");
    SUBMIT_WITH(copy.src = NULL, "src");
    SUBMIT_WITH(copy.dst = NULL, "dst");
    SUBMIT_WITH(src.cache = NULL, "cache");
    SUBMIT_WITH(dst.ids = NULL, "ids");
    SUBMIT_WITH(copy.scale_count = 1, "scales");
    SUBMIT_WITH((transfer = NULL, options.flags = KVF_TRANSFER_HELD), "transfer is NULL");
    SUBMIT_WITH(order = KVF_ORDER_ON_STREAM, "KVF_STREAM_LEGACY");
    SUBMIT_WITH(order = KVF_ORDER_AFTER_STREAM, "KVF_STREAM_PER_THREAD");
    REFUSED(kvf_context_create(KVF_NO_DEVICE, NULL, NULL, &error), "context");
    REFUSED(kvf_layout_parse(NULL, KVF_DTYPE_U8, &SHAPE, &out_layout, &error), "axes");
    REFUSED(kvf_layout_parse("nhd", KVF_DTYPE_U8, NULL, &out_layout, &error), "geometry");
    REFUSED(kvf_layout_create(NULL, 1, 0, KVF_DTYPE_U8, &out_layout, &error), "strides");
    REFUSED(kvf_layout_describe(universal, NULL, &error), "info");
    REFUSED(kvf_buffer_borrow(context, NULL, 8, NULL, &out_buffer, &error), "NULL");
    REFUSED(kvf_cache_allocate(context, NULL, KVF_TIER_SYSTEM, NULL, &out_cache, &error), "layout");
    REFUSED(kvf_cache_bind(universal, NULL, NULL, 1, &out_cache, &error), "buffers");
    REFUSED(kvf_cache_bind(universal, &buffer, NULL, 1, &out_cache, &error), "buffers[0]");
    REFUSED(kvf_cache_borrow(context, universal, &pointer, 1, 1 << 20, NULL, &out_cache, &error), "NULL");
    /* The error object is optional. */
    CHECK(kvf_context_drain(NULL, 0, NULL) == KVF_ERROR_INVALID_ARGUMENT);
}

static void unknown_enumerators(uint32_t bad, const char *digits) {
    kvf_stride stride = {.axis = bad, .extent = 1, .bytes = 1};
    kvf_borrow_options claim = {.size = sizeof claim, .tier = bad};
    kvf_context_options logging = {.size = sizeof logging, .log_level = bad};
    kvf_side blocks = side_of(destination, IDS, 2);
    uint64_t value;
    SUBMIT_WITH(order = bad, digits);
    SUBMIT_WITH(src.id_dtype = bad, digits);
    SUBMIT_WITH(copy.route = bad, digits);
    SUBMIT_WITH(copy.flags = bad, "flags");
    SUBMIT_WITH(copy.reserved = bad, "reserved");
    SUBMIT_WITH(dst.id_flags = bad, "flags");
    SUBMIT_WITH(options.flags = bad, "flags");
    REFUSED(kvf_context_create(KVF_NO_DEVICE, &logging, &out_context, &error), digits);
    REFUSED(kvf_context_counter(context, bad, 0, &value, &error), digits);
    REFUSED(kvf_context_counter(context, KVF_COUNTER_BYTES, bad, &value, &error), digits);
    REFUSED(kvf_layout_parse("nhd", bad, &SHAPE, &out_layout, &error), digits);
    REFUSED(kvf_layout_create(&stride, 1, 0, KVF_DTYPE_U8, &out_layout, &error), digits);
    REFUSED(kvf_buffer_allocate(context, 8, bad, NULL, &out_buffer, &error), digits);
    REFUSED(kvf_buffer_borrow(context, written, 8, &claim, &out_buffer, &error), digits);
    REFUSED(kvf_cache_allocate(context, universal, bad, NULL, &out_cache, &error), digits);
    REFUSED(kvf_blocks_fill(context, &blocks, bad, 1, KVF_ORDER_NONE, NULL, NULL, &out_transfer, &error),
            digits);
    CHECK(kvf_dtype_size(bad) == 0);
}

static void bad_values(void) {
    const int64_t past_the_end[] = {0, 4}, negative[] = {0, -1}, twice[] = {3, 3};
    const kvf_range one_layer = {0, 1}, wrapping = {UINT64_MAX, 2};
    const kvf_geometry huge = {1u << 30, 1u << 30, 2, 1u << 30, 1, 1};
    const kvf_stride wide = {.axis = (1ull << 32) + KVF_AXIS_DIM, .extent = 1, .bytes = 1};
    kvf_allocate_options shared = {.size = sizeof shared, .flags = KVF_ALLOCATE_SHARED};
    void *pointer = written;
    SUBMIT_WITH(dst.ids = past_the_end, "[1] is 4");
    SUBMIT_WITH(src.ids = negative, "[1] is -1");
    SUBMIT_WITH(dst.ids = twice, "3");
    SUBMIT_WITH(dst.id_count = 1, "token");
    SUBMIT_WITH(dst.id_count = SIZE_MAX, "18446744073709551615");
    SUBMIT_WITH(count = SIZE_MAX, "18446744073709551615");
    SUBMIT_WITH(dst.id_dtype = KVF_DTYPE_F32, "id_dtype");
    SUBMIT_WITH(src.layers = &one_layer, "layer");
    SUBMIT_WITH(src.layers = dst.layers = &wrapping, "layer");
    SUBMIT_WITH(stream = KVF_STREAM_LEGACY, "stream");
    SUBMIT_WITH(options.label = "\xff", "UTF-8");
    REFUSED(kvf_layout_create(&wide, 1, 0, KVF_DTYPE_U8, &out_layout, &error), "4294967302");
    REFUSED(kvf_buffer_allocate(context, 8, KVF_TIER_SYSTEM, &shared, &out_buffer, &error), "kvf_cache_allocate");
    shared.alignment = 64;
    REFUSED(kvf_cache_allocate(context, universal, KVF_TIER_SYSTEM, &shared, &out_cache, &error), "no alignment");
    REFUSED(kvf_context_create(-2, NULL, &out_context, &error), "-2");
    REFUSED(kvf_layout_parse("block lair", KVF_DTYPE_U8, &SHAPE, &out_layout, &error), "lair");
    REFUSED(kvf_layout_parse("universal", KVF_DTYPE_U8, &huge, &out_layout, &error), "");
    REFUSED(kvf_cache_borrow(context, universal, &pointer, 1, sizeof written - 1, NULL, &out_cache, &error),
            "4095");
}

/* A caller with a newer header is served until it uses a field that this library lacks. */
static void structs_can_grow(void) {
    struct {
        kvf_context_options known;
        uint64_t newer;
    } options = {.known = {.size = sizeof options}};
    struct {
        kvf_cache_info known;
        uint64_t newer;
    } info = {.known = {.size = sizeof info}, .newer = 7};
    kvf_context *made;
    OK(kvf_context_create(KVF_NO_DEVICE, &options.known, &made, &error));
    kvf_context_free(made);
    options.newer = 1;
    FAILS(kvf_context_create(KVF_NO_DEVICE, &options.known, &out_context, &error),
          KVF_ERROR_UNSUPPORTED, "upgrade");
    OK(kvf_cache_describe(destination, &info.known, &error));
    CHECK(info.known.tier == KVF_TIER_SYSTEM && info.known.size == sizeof info && info.newer == 7);
    SUBMIT_WITH(copy.size = 0, "size");
    SUBMIT_WITH(src.size -= 8, "size");
    SUBMIT_WITH(options.size = SIZE_MAX, "size");
}

static void a_missing_gpu_is_named(void) {
    kvf_driver_info driver = {.size = sizeof driver};
    if (kvf_driver_describe(&driver, NULL) != KVF_OK)
        FAILS(kvf_context_create(0, NULL, &out_context, &error), KVF_ERROR_NO_GPU, "");
    else
        FAILS(kvf_context_create(1000, NULL, &out_context, &error), KVF_ERROR_NO_GPU, "1000");
}

int main(int argc, char **argv) {
    int32_t device = device_to_test(argc, argv);
    uint32_t tier = device == KVF_NO_DEVICE ? KVF_TIER_SYSTEM : KVF_TIER_DEVICE;
    kvf_transfer *fill;
    OK(kvf_context_create(device, NULL, &context, &error));
    OK(kvf_layout_parse("universal", KVF_DTYPE_U32, &SHAPE, &universal, &error));
    source = new_cache(context, "nhd", SHAPE, tier, NULL, 0);
    destination = new_cache(context, "universal", SHAPE, 0, written, sizeof written);
    kvf_side blocks = side_of(source, IDS, 2);
    OK(kvf_blocks_fill(context, &blocks, KVF_PATTERN_CONSTANT, 1, KVF_ORDER_NONE, NULL, NULL, &fill, &error));
    finish(fill);

    nulls();
    unknown_enumerators(4096, "4096");
    unknown_enumerators(UINT32_MAX, "4294967295");
    bad_values();
    structs_can_grow();
    a_missing_gpu_is_named();

    OK(kvf_context_drain(context, PATIENCE_NS, &error));
    for (size_t i = 0; i < sizeof written / sizeof *written; ++i) CHECK(written[i] == 0);
    CHECK(out_context == UNTOUCHED && out_layout == UNTOUCHED && out_buffer == UNTOUCHED);
    CHECK(out_cache == UNTOUCHED && out_transfer == UNTOUCHED);
    /* Unspoiled, the same copy does write. */
    finish(start(context, blocks, side_of(destination, IDS, 2)));
    CHECK(written[0] == 0x01010101);

    kvf_cache_free(source);
    kvf_cache_free(destination);
    kvf_layout_free(universal);
    kvf_context_free(context);
    return 0;
}
