/* Raw copies, batches and pointer-table permutes, as a C caller spells them. */
#include "check.h"

static const uint32_t on = KVF_ORDER_ON_STREAM;

static void empty_calls_need_no_memory_and_no_stream(const kvf_context *context) {
    const uint64_t no_sizes[2] = {0, 0};
    kvf_batch batch = {.size = sizeof batch, .count = 2, .sizes = no_sizes};
    kvf_permute permute = {.size = sizeof permute, .geometry = {0, 1, 1, 1, 1, 1}, .dtype = KVF_DTYPE_F16};
    kvf_transfer *transfer;
    permute.src_form = KVF_FORM_NHD_STACK;
    permute.dst_form = KVF_FORM_UNIVERSAL;
    OK(kvf_bytes_copy(context, NULL, NULL, 0, KVF_KIND_HOST_TO_DEVICE, on, NULL, NULL, &transfer, &error));
    finish(transfer);
    OK(kvf_bytes_memset(context, NULL, 1, 0, on, NULL, NULL, NULL, &error));
    OK(kvf_buffer_copy(context, NULL, 0, NULL, 0, 0, on, NULL, NULL, NULL, &error));
    OK(kvf_buffer_memset(context, NULL, 0, 1, 0, on, NULL, NULL, NULL, &error));
    OK(kvf_batch_copy(context, &batch, on, NULL, NULL, NULL, &error));
    OK(kvf_blocks_permute(context, &permute, on, NULL, NULL, NULL, &error));
}

static void bad_arguments_are_named(const kvf_context *context) {
    char a[8] = "source", b[8] = "intact";
    const uint32_t none = KVF_ORDER_NONE;
    kvf_transfer_options options = {.size = sizeof options, .label = "my copy"};
    kvf_batch batch = {.size = sizeof batch, .count = 1, .pair_size = 8};
    kvf_permute permute = {.size = sizeof permute, .src_form = KVF_FORM_UNIVERSAL, .dst_form = 6};
    uint64_t rounded = 0;
    REFUSED(kvf_bytes_copy(context, a, b, 8, 4, none, NULL, NULL, NULL, &error), "kind is 4");
    REFUSED(kvf_bytes_copy(context, a, b, 8, KVF_KIND_DEVICE_TO_HOST, none, NULL, &options, NULL, &error),
            "\"my copy\": kind is device to host");
    REFUSED(kvf_bytes_copy(context, a, b, 8, 0, KVF_ORDER_ON_STREAM, NULL, NULL, NULL, &error), "stream is NULL");
    REFUSED(kvf_buffer_memset(context, NULL, 0, 1, 8, none, NULL, NULL, NULL, &error), "dst is NULL");
    options.flags = KVF_TRANSFER_HELD;
    REFUSED(kvf_bytes_memset(context, b, 0, 8, none, NULL, &options, NULL, &error), "transfer is NULL");
    REFUSED(kvf_batch_copy(context, &batch, on, NULL, NULL, NULL, &error), "stream is NULL");
    FAILS(kvf_batch_copy(context, &batch, none, NULL, NULL, NULL, &error), KVF_ERROR_UNSUPPORTED, "ON_STREAM");
    batch.mode = 5;
    REFUSED(kvf_batch_copy(context, &batch, on, KVF_STREAM_LEGACY, NULL, NULL, &error), "mode is 5");
    REFUSED(kvf_blocks_permute(context, &permute, on, KVF_STREAM_LEGACY, NULL, NULL, &error), "dst_form: form is 6");
    CHECK(!strcmp(b, "intact"));
    OK(kvf_bytes_round_up(17, &rounded, &error));
    REFUSED(kvf_bytes_round_up(UINT64_MAX, &rounded, &error), "overflows");
    CHECK(rounded == 32);
}

static kvf_buffer *new_buffer(const kvf_context *context, uint32_t tier, char **data) {
    kvf_buffer *buffer;
    kvf_buffer_info info = {.size = sizeof info};
    OK(kvf_buffer_allocate(context, 256, tier, NULL, &buffer, &error));
    OK(kvf_buffer_describe(buffer, &info, &error));
    *data = info.pointer;
    return buffer;
}

static void a_null_transfer_waits(const kvf_context *context, uint32_t tier) {
    const uint32_t none = KVF_ORDER_NONE;
    char *data, text[12] = {0};
    kvf_buffer *buffer = new_buffer(context, tier, &data);
    OK(kvf_bytes_memset(context, data, '.', 256, none, NULL, NULL, NULL, &error));
    OK(kvf_bytes_copy(context, "ferry", data, 5, KVF_KIND_INFERRED, none, NULL, NULL, NULL, &error));
    OK(kvf_buffer_copy(context, buffer, 1, buffer, 6, 3, none, NULL, NULL, NULL, &error));
    OK(kvf_buffer_memset(context, buffer, 9, '!', 1, none, NULL, NULL, NULL, &error));
    OK(kvf_bytes_copy(context, data, text, 11, KVF_KIND_INFERRED, none, NULL, NULL, NULL, &error));
    CHECK(!strcmp(text, "ferry.err!."));
    kvf_buffer_free(buffer);
}

static void a_batch_in_each_mode(const kvf_context *context) {
    const uint32_t modes[] = {KVF_BATCH_MODE_AUTO, KVF_BATCH_MODE_BATCH_OR_SINGLE, KVF_BATCH_MODE_SINGLE,
                              KVF_BATCH_MODE_KERNEL};
    char *host, *device;
    kvf_buffer *pinned = new_buffer(context, KVF_TIER_PINNED, &host);
    kvf_buffer *gpu = new_buffer(context, KVF_TIER_DEVICE, &device);
    for (size_t at = 0; at < 4; at++) {
        kvf_transfer *transfer;
        strcpy(host, "ferrykv");
        OK(kvf_bytes_memset(context, device, 0, 256, KVF_ORDER_ON_STREAM, KVF_STREAM_LEGACY, NULL, NULL, &error));

        const void *src[] = {host + 5, host};
        void *dst[] = {device, device + 2};
        uint64_t sizes[] = {2, 5};
        kvf_batch batch = {.size = sizeof batch, .src = src, .dst = dst, .sizes = sizes, .count = 2};
        batch.mode = modes[at];
        OK(kvf_batch_copy(context, &batch, on, KVF_STREAM_LEGACY, NULL, &transfer, &error));
        kvf_transfer_free(transfer); /* It stays queued on the stream. */

        OK(kvf_bytes_copy(context, device, host, 8, KVF_KIND_DEVICE_TO_HOST, KVF_ORDER_ON_STREAM,
                          KVF_STREAM_LEGACY, NULL, NULL, &error));
        CHECK(!strcmp(host, "kvferry"));
    }
    kvf_buffer_free(pinned);
    kvf_buffer_free(gpu);
}

/* One block of 2 tokens and 2 heads, whose K and V each have a chunk. All of it is in pinned memory. */
static void a_stack_becomes_universal(const kvf_context *context) {
    char *data;
    kvf_buffer *buffer = new_buffer(context, KVF_TIER_PINNED, &data);
    const void **chunks = (const void **)(void *)(data + 128);
    void **blocks = (void **)(void *)(data + 192);
    strcpy(data, "AABBCCDDaabbccdd");
    chunks[0] = data + 8;
    chunks[1] = data;
    blocks[0] = data + 64;

    kvf_permute permute = {.size = sizeof permute, .src = chunks, .dst = blocks, .dtype = KVF_DTYPE_BF16};
    permute.geometry = (kvf_geometry){.blocks = 1, .layers = 1, .kv = 2, .tokens = 2, .heads = 2, .dim = 1};
    permute.src_form = KVF_FORM_NHD_STACK;
    permute.dst_form = KVF_FORM_UNIVERSAL;
    OK(kvf_blocks_permute(context, &permute, on, KVF_STREAM_PER_THREAD, NULL, NULL, &error));

    CHECK(!strcmp(data + 64, "aaccAACCbbddBBDD"));
    kvf_buffer_free(buffer);
}

int main(int argc, char **argv) {
    int32_t device = device_to_test(argc, argv);
    kvf_context *context;
    OK(kvf_context_create(device, NULL, &context, &error));
    empty_calls_need_no_memory_and_no_stream(context);
    bad_arguments_are_named(context);
    a_null_transfer_waits(context, KVF_TIER_SYSTEM);
    if (device != KVF_NO_DEVICE) {
        a_null_transfer_waits(context, KVF_TIER_DEVICE);
        a_batch_in_each_mode(context);
        a_stack_becomes_universal(context);
    }
    OK(kvf_context_drain(context, PATIENCE_NS, &error));
    kvf_context_free(context);
    return 0;
}
