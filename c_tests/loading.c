/* Lists of files, variants, parts of tensors, scales, the page cache, streams and copies of tensors. */
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <unistd.h>

#include "check.h"

#define PLAIN "model.safetensors"
#define VARIANT "model.fp8.safetensors"
#define INDEX "model.safetensors.index.json"
#define OTHER "other.safetensors"

static int32_t device;
static kvf_context *context;

static void save(const char *path, const char *header, const void *payload, size_t bytes) {
    uint64_t length = strlen(header);
    FILE *file = fopen(path, "wb");
    CHECK(file && fwrite(&length, 8, 1, file) && fwrite(header, length, 1, file) && fwrite(payload, bytes, 1, file));
    CHECK(!fflush(file) && !fsync(fileno(file)) && !fclose(file));
}

static void save_samples(void) {
    const float plain[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 99};
    const struct {
        uint8_t ones[4];
        float scale[2], norm;
    } variant = {{0x38, 0x38, 0x38, 0x38}, {2, 8}, 1};
    save(PLAIN,
         "{\"w\":{\"dtype\":\"F32\",\"shape\":[16],\"data_offsets\":[0,64]},"
         "\"one\":{\"dtype\":\"F32\",\"shape\":[1],\"data_offsets\":[64,68]}}",
         plain, sizeof plain);
    save(VARIANT,
         "{\"q\":{\"dtype\":\"F8_E4M3\",\"shape\":[1,4],\"data_offsets\":[0,4]},"
         "\"q_scale\":{\"dtype\":\"F32\",\"shape\":[1,2],\"data_offsets\":[4,12]},"
         "\"norm\":{\"dtype\":\"F32\",\"shape\":[1],\"data_offsets\":[12,16]}}",
         &variant, sizeof variant);
}

/* OTHER then holds the one tensor "large". */
static void save_zeros(size_t bytes) {
    char header[128];
    void *zeros = calloc(bytes, 1);
    sprintf(header, "{\"large\":{\"dtype\":\"U8\",\"shape\":[%zu],\"data_offsets\":[0,%zu]}}", bytes, bytes);
    save(OTHER, header, zeros, bytes);
    free(zeros);
}

/* `second` may be NULL. */
static kvf_upload *upload_of(const char *first, const char *second) {
    const char *paths[] = {first, second};
    kvf_checkpoint *checkpoint;
    kvf_upload *upload;
    OK(kvf_checkpoint_open_with(paths, second ? 2 : 1, NULL, &checkpoint, &error));
    OK(kvf_upload_create(context, checkpoint, &upload, &error));
    kvf_checkpoint_free(checkpoint);
    return upload;
}

/* These two free the upload. */
static kvf_tensors *load(kvf_upload *upload, uint32_t flags) {
    kvf_upload_options options = {.size = sizeof options, .flags = flags};
    kvf_tensors *tensors;
    OK(kvf_upload_finish(upload, KVF_ORDER_NONE, NULL, &options, &tensors, &error));
    kvf_upload_free(upload);
    return tensors;
}

static kvf_tensor_stream *stream_all(kvf_upload *upload) {
    kvf_tensor_stream *stream;
    OK(kvf_upload_enqueue_all(upload, 0, 0, &error));
    OK(kvf_upload_stream(upload, NULL, &stream, &error));
    kvf_upload_free(upload);
    return stream;
}

static kvf_tensors *next(const kvf_tensor_stream *stream) {
    void *const streams[] = {KVF_STREAM_LEGACY, KVF_STREAM_PER_THREAD};
    /* Not NULL, so that the end must be written. */
    kvf_tensors *tensors = (kvf_tensors *)&error;
    OK(kvf_tensor_stream_next(stream, streams, device == KVF_NO_DEVICE ? 0 : 2, PATIENCE_NS, &tensors, &error));
    return tensors;
}

static kvf_tensor_info describe(const kvf_tensors *tensors, size_t index) {
    kvf_tensor_info info = {.size = sizeof info};
    OK(kvf_tensors_describe(tensors, index, &info, &error));
    return info;
}

static int holds(const kvf_tensors *tensors, size_t index, const float *values, size_t bytes) {
    kvf_tensors *copy;
    OK(kvf_tensors_copy(context, tensors, index, KVF_TIER_SYSTEM, KVF_ORDER_NONE, NULL, &copy, &error));
    kvf_tensor_info info = describe(copy, 0);
    int same = info.dtype == KVF_DTYPE_F32 && info.bytes == bytes && !memcmp(info.pointer, values, bytes);
    kvf_tensors_free(copy);
    return same;
}

#define HOLDS(tensors, index, ...) holds(tensors, index, (float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}))

static void check_opens(const char *const *paths, size_t count, const kvf_checkpoint_options *options,
                        const char *first_name, size_t tensor_count) {
    kvf_tensor_info info = {.size = sizeof info};
    kvf_checkpoint *checkpoint;
    OK(kvf_checkpoint_open_with(paths, count, options, &checkpoint, &error));
    OK(kvf_checkpoint_describe(checkpoint, 0, &info, &error));
    CHECK(!strcmp(info.name.data, first_name) && kvf_checkpoint_count(checkpoint) == tensor_count);
    CHECK(!kvf_checkpoint_warning(checkpoint, 0));
    kvf_checkpoint_free(checkpoint);
}

static void opens_lists_and_variants(void) {
    const char *folder[] = {"."}, *files[] = {VARIANT, PLAIN, NULL};
    kvf_checkpoint_options options = {.size = sizeof options};
    kvf_checkpoint *untouched = NULL;
    check_opens(files, 2, NULL, "q", 5);
    check_opens(folder, 1, &options, "w", 2);
    options.variant = "fp8";
    check_opens(folder, 1, &options, "q", 3);

    REFUSED(kvf_checkpoint_open_with(files, 2, &options, &untouched, &error), "variant");
    REFUSED(kvf_checkpoint_open_with(files, 0, NULL, &untouched, &error), "");
    REFUSED(kvf_checkpoint_open_with(files, 3, NULL, &untouched, &error), "paths[2]");
    REFUSED(kvf_checkpoint_open_with(NULL, 1, NULL, &untouched, &error), "paths");
    REFUSED(kvf_checkpoint_open_with(files, KVF_MAX_SHARDS + 1, NULL, &untouched, &error), "65537");
    REFUSED(kvf_checkpoint_open_with(files, 2, NULL, NULL, &error), "checkpoint");
    options.variant = "ema";
    FAILS(kvf_checkpoint_open_with(folder, 1, &options, &untouched, &error), KVF_ERROR_NOT_FOUND, "ema");
    options.size = sizeof options.size;
    REFUSED(kvf_checkpoint_open_with(folder, 1, &options, &untouched, &error), "size");
    CHECK(!untouched);
}

static void warns_of_a_stale_index(void) {
    kvf_checkpoint *checkpoint;
    FILE *index = fopen(INDEX, "w");
    CHECK(index && fputs("{\"weight_map\":{\"w\":\"gone.safetensors\"}}", index) >= 0 && !fclose(index));
    OK(kvf_checkpoint_open(".", &checkpoint, &error));
    CHECK(kvf_checkpoint_warning(checkpoint, 0) && strstr(kvf_checkpoint_warning(checkpoint, 0), INDEX));
    CHECK(!kvf_checkpoint_warning(checkpoint, 1) && !kvf_checkpoint_warning(checkpoint, SIZE_MAX));
    CHECK(!kvf_checkpoint_warning(NULL, 0));
    kvf_checkpoint_free(checkpoint);
}

/* Enqueues a copy of `good` in which one field has another value. */
#define REFUSED_WITH(good, field, value, mention)                   \
    do {                                                            \
        kvf_upload_entry bad = good;                                \
        bad.field = value;                                          \
        REFUSED(kvf_upload_enqueue(upload, &bad, &error), mention); \
    } while (0)

static void takes_parts(void) {
    const uint64_t square[] = {4, 4}, two = 2, zero = 0;
    const kvf_range rows = {.start = 1, .count = 3};
    const kvf_upload_entry scalar = {.size = sizeof scalar, .name = "one", .view = square};
    kvf_upload_entry part = {.size = sizeof part, .name = "w", .view = square, .view_count = 2,
                             .ranges = &rows, .range_count = 1, .steps = &two, .step_count = 1,
                             .shard_axis = 1, .shard_rank = 3, .shard_ranks = 4};
    kvf_upload *upload = upload_of(PLAIN, NULL);
    REFUSED_WITH(part, view, NULL, "entry.view");
    REFUSED_WITH(part, view_count, 1, "view");
    REFUSED_WITH(part, view_count, KVF_MAX_RANK + 1, "entry.view");
    REFUSED_WITH(part, steps, NULL, "entry.steps");
    REFUSED_WITH(part, steps, &zero, "step");
    REFUSED_WITH(part, shard_axis, 2, "axis");
    REFUSED_WITH(part, shard_rank, 4, "rank");
    REFUSED_WITH(part, shard_ranks, 0, "rank");
    REFUSED_WITH(part, shard_ranks, 5, "5");
    REFUSED_WITH(part, flags, 4, "flags");
    OK(kvf_upload_enqueue(upload, &part, &error));
    OK(kvf_upload_enqueue(upload, &scalar, &error));
    /* An older program's entry ends before the view, so what follows it is not read. */
    part.size = offsetof(kvf_upload_entry, view);
    part.result_name = "older";
    OK(kvf_upload_enqueue(upload, &part, &error));

    kvf_tensors *tensors = load(upload, 0);
    CHECK(HOLDS(tensors, 0, 7, 15) && describe(tensors, 0).rank == 2 && describe(tensors, 0).shape[0] == 2);
    CHECK(HOLDS(tensors, 1, 99) && describe(tensors, 1).rank == 0);
    CHECK(HOLDS(tensors, 2, 1, 2, 3));
    kvf_tensors_free(tensors);
}

static void applies_or_keeps_scales(void) {
    const uint64_t block[] = {1, 3}, too_small[] = {1, 1};
    kvf_upload_entry entry = {.size = sizeof entry, .name = "q", .result_name = "implied", .dtype = KVF_DTYPE_F32,
                              .scale_name = "q_scale, and more", .scale_name_length = 7};
    kvf_upload *upload = upload_of(VARIANT, NULL);
    REFUSED(kvf_upload_enqueue_all(upload, 0, KVF_ENTRY_KEEP_SCALES, &error), "KVF_ENTRY_KEEP_SCALES");
    OK(kvf_upload_enqueue_all(upload, KVF_DTYPE_F16, KVF_ENTRY_KEEP_SCALES, &error));
    OK(kvf_upload_enqueue(upload, &entry, &error));

    entry.result_name = "given";
    entry.scale_name_length = 0;
    FAILS(kvf_upload_enqueue(upload, &entry, &error), KVF_ERROR_NOT_FOUND, "and more");
    entry.scale_name = "q_scale";
    entry.scale_block = block;
    entry.scale_block_count = 2;
    REFUSED_WITH(entry, scale_name, NULL, "needs a scale");
    REFUSED_WITH(entry, scale_block, NULL, "entry.scale_block");
    REFUSED_WITH(entry, scale_block, too_small, "[1, 1]");
    REFUSED_WITH(entry, dtype, 0, "widened");
    REFUSED_WITH(entry, name, "norm", "F8_E4M3");
    OK(kvf_upload_enqueue(upload, &entry, &error));

    kvf_tensors *tensors = load(upload, 0);
    CHECK(describe(tensors, 0).dtype == KVF_DTYPE_F8_E4M3 && describe(tensors, 2).dtype == KVF_DTYPE_F16);
    CHECK(HOLDS(tensors, 1, 2, 8) && HOLDS(tensors, 3, 2, 2, 8, 8) && HOLDS(tensors, 4, 2, 2, 2, 8));
    kvf_tensors_free(tensors);
}

static uint64_t direct_io_bytes(void) {
    uint64_t bytes;
    OK(kvf_context_counter(context, KVF_COUNTER_DIRECT_IO_BYTES, 0, &bytes, &error));
    return bytes;
}

/* Loads OTHER when it is not in the page cache, and says whether any of it was read with direct I/O. */
static int reads_directly(uint32_t flags) {
    kvf_upload *upload = upload_of(OTHER, NULL);
    int file = open(OTHER, O_RDONLY);
    uint64_t before = direct_io_bytes();
    CHECK(!posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED) && !close(file));
    OK(kvf_upload_enqueue_all(upload, 0, 0, &error));
    kvf_tensors_free(load(upload, flags));
    return direct_io_bytes() > before;
}

static void bypasses_the_page_cache_only_if_asked(void) {
    save_zeros(1 << 20);
    CHECK(!reads_directly(0));
    /* Neither can on a file system such as tmpfs. */
    CHECK(reads_directly(KVF_UPLOAD_BYPASS_PAGE_CACHE) == reads_directly(KVF_UPLOAD_RELEASE_PAGE_CACHE));
}

static void streams_in_either_order(int keep_order) {
    kvf_tensor_stream_options options = {.size = sizeof options, .window_bytes = 1};
    kvf_upload_entry entry = {.size = sizeof entry, .name = "one"};
    kvf_upload *upload = upload_of(PLAIN, NULL);
    kvf_tensor_stream *stream;
    OK(kvf_upload_enqueue(upload, &entry, &error));
    entry.name = "w";
    entry.shard_ranks = 8;
    OK(kvf_upload_enqueue(upload, &entry, &error));
    options.flags = keep_order ? KVF_UPLOAD_KEEP_ORDER | KVF_UPLOAD_BYPASS_PAGE_CACHE : 0;
    OK(kvf_upload_stream(upload, &options, &stream, &error));
    kvf_upload_free(upload);

    /* Each is larger than the window, and is kept until the stream has gone. */
    kvf_tensors *first = next(stream), *second = next(stream);
    CHECK(!next(stream) && !next(stream));
    kvf_tensor_stream_free(stream);
    CHECK(kvf_tensors_count(first) == 1 && describe(first, 0).device == device);
    CHECK(HOLDS(keep_order ? first : second, 0, 99) && HOLDS(keep_order ? second : first, 0, 0, 1));
    kvf_tensors_free(first);
    kvf_tensors_free(second);
}

static void refuses_bad_streams(void) {
    kvf_tensor_stream_options options = {.size = sizeof options, .flags = 8};
    const kvf_upload_options ordered = {.size = sizeof ordered, .flags = KVF_UPLOAD_KEEP_ORDER};
    void *const null_stream = NULL, *const legacy = KVF_STREAM_LEGACY;
    kvf_upload *upload = upload_of(PLAIN, NULL);
    kvf_tensor_stream *stream = NULL;
    kvf_tensors *tensors = NULL;
    OK(kvf_upload_enqueue_all(upload, 0, 0, &error));
    REFUSED(kvf_upload_finish(upload, KVF_ORDER_NONE, NULL, &ordered, &tensors, &error), "flags");
    REFUSED(kvf_upload_stream(upload, &options, &stream, &error), "flags");
    options.flags = 0;
    options.tier = 99;
    REFUSED(kvf_upload_stream(upload, &options, &stream, &error), "tier");
    options.tier = KVF_TIER_FILE;
    REFUSED(kvf_upload_stream(upload, &options, &stream, &error), "tier");
    if (device == KVF_NO_DEVICE) {
        options.tier = KVF_TIER_DEVICE;
        FAILS(kvf_upload_stream(upload, &options, &stream, &error), KVF_ERROR_NO_GPU, "GPU");
    }
    options.size = offsetof(kvf_tensor_stream_options, window_bytes);
    REFUSED(kvf_upload_stream(upload, &options, &stream, &error), "size");
    REFUSED(kvf_upload_stream(upload, NULL, NULL, &error), "tensor_stream");
    CHECK(!stream);

    /* No refusal has used up the batch, or a tensor of the stream. */
    OK(kvf_upload_stream(upload, NULL, &stream, &error));
    REFUSED(kvf_upload_stream(upload, NULL, &stream, &error), "streamed already");
    REFUSED(kvf_upload_finish(upload, KVF_ORDER_NONE, NULL, NULL, &tensors, &error), "streamed already");
    REFUSED(kvf_upload_enqueue_all(upload, 0, 0, &error), "streamed already");
    REFUSED(kvf_tensor_stream_next(stream, NULL, 0, 0, NULL, &error), "tensors");
    REFUSED(kvf_tensor_stream_next(stream, NULL, 1, 0, &tensors, &error), "streams");
    REFUSED(kvf_tensor_stream_next(stream, &null_stream, 1, 0, &tensors, &error), "stream");
    if (device == KVF_NO_DEVICE) {
        FAILS(kvf_tensor_stream_next(stream, &legacy, 1, 0, &tensors, &error), KVF_ERROR_NO_GPU, "GPU");
    }
    CHECK(!tensors);
    tensors = next(stream);
    CHECK(!strcmp(describe(tensors, 0).name.data, "w"));
    kvf_tensors_free(tensors);
    kvf_tensor_stream_free(stream);
    kvf_upload_free(upload);
}

static void refuses_to_stream_into_a_buffer(void) {
    float value = 0;
    kvf_upload *upload = upload_of(PLAIN, NULL);
    kvf_tensor_stream *stream;
    kvf_buffer *buffer;
    OK(kvf_buffer_borrow(context, &value, sizeof value, NULL, &buffer, &error));
    const kvf_upload_entry entry = {.size = sizeof entry, .name = "one", .buffer = buffer};
    OK(kvf_upload_enqueue(upload, &entry, &error));
    REFUSED(kvf_upload_stream(upload, NULL, &stream, &error), "\"one\" has a destination");
    CHECK(value == 0);
    kvf_tensors_free(load(upload, 0));
    CHECK(value == 99);
    kvf_buffer_free(buffer);
}

static void goes_on_after_a_timeout(void) {
    kvf_status status = KVF_OK;
    save_zeros(1 << 24);
    /* The read takes milliseconds, but this thread may be kept waiting as long. */
    for (int tries = 0; status == KVF_OK && tries < 100; ++tries) {
        kvf_tensor_stream *stream = stream_all(upload_of(OTHER, NULL));
        kvf_tensors *tensors = NULL;
        status = kvf_tensor_stream_next(stream, NULL, 0, 0, &tensors, NULL);
        CHECK((status == KVF_OK) == (tensors != NULL));
        if (!tensors) tensors = next(stream);
        CHECK(describe(tensors, 0).bytes == 1 << 24 && !next(stream));
        kvf_tensors_free(tensors);
        kvf_tensor_stream_free(stream);
    }
    CHECK(status == KVF_ERROR_TIMEOUT);
    /* The sanitizers see a read that outlasts its stream. */
    kvf_tensor_stream_free(stream_all(upload_of(OTHER, NULL)));
}

static void repeats_its_failure(void) {
    save_zeros(8);
    kvf_upload *upload = upload_of(PLAIN, OTHER);
    CHECK(!unlink(OTHER));
    kvf_tensor_stream *stream = stream_all(upload);
    kvf_tensors_free(next(stream));
    kvf_tensors *last = next(stream), *untouched = NULL;
    FAILS(kvf_tensor_stream_next(stream, NULL, 0, KVF_FOREVER, &untouched, &error), KVF_ERROR_NOT_FOUND, OTHER);
    FAILS(kvf_tensor_stream_next(stream, NULL, 0, 0, &untouched, &error), KVF_ERROR_NOT_FOUND, "gave 2 of 3");
    CHECK(!untouched && HOLDS(last, 0, 99));
    kvf_tensors_free(last);
    kvf_tensor_stream_free(stream);
}

static void copies_with_strides(void) {
    const uint64_t square[] = {4, 4}, transposed[] = {4, 16};
    float values[16];
    kvf_upload *upload = upload_of(PLAIN, NULL);
    kvf_tensors *copy = NULL;
    kvf_buffer *buffer;
    OK(kvf_buffer_borrow(context, values, sizeof values, NULL, &buffer, &error));
    const kvf_upload_entry entry = {.size = sizeof entry, .name = "w", .view = square, .view_count = 2,
                                    .buffer = buffer, .strides = transposed, .stride_count = 2};
    OK(kvf_upload_enqueue(upload, &entry, &error));
    kvf_buffer_free(buffer);
    kvf_tensors *tensors = load(upload, 0);

    REFUSED(kvf_tensors_copy(NULL, tensors, 0, KVF_TIER_SYSTEM, KVF_ORDER_NONE, NULL, &copy, &error), "context");
    REFUSED(kvf_tensors_copy(context, NULL, 0, KVF_TIER_SYSTEM, KVF_ORDER_NONE, NULL, &copy, &error), "tensors");
    REFUSED(kvf_tensors_copy(context, tensors, 1, KVF_TIER_SYSTEM, KVF_ORDER_NONE, NULL, &copy, &error), "index is 1");
    REFUSED(kvf_tensors_copy(context, tensors, 0, 0, KVF_ORDER_NONE, NULL, &copy, &error), "tier");
    REFUSED(kvf_tensors_copy(context, tensors, 0, KVF_TIER_SYSTEM, 9, NULL, &copy, &error), "order");
    REFUSED(kvf_tensors_copy(context, tensors, 0, KVF_TIER_SYSTEM, KVF_ORDER_NONE, NULL, NULL, &error), "copy");
    if (device == KVF_NO_DEVICE) {
        FAILS(kvf_tensors_copy(context, tensors, 0, KVF_TIER_DEVICE, KVF_ORDER_NONE, NULL, &copy, &error),
              KVF_ERROR_NO_GPU, "");
        OK(kvf_tensors_copy(context, tensors, 0, KVF_TIER_SYSTEM, KVF_ORDER_NONE, NULL, &copy, &error));
    } else {
        OK(kvf_tensors_copy(context, tensors, 0, KVF_TIER_DEVICE, KVF_ORDER_AFTER_STREAM, KVF_STREAM_LEGACY, &copy,
                            &error));
    }
    kvf_tensors_free(tensors);
    memset(values, 0, sizeof values);
    kvf_tensor_info info = describe(copy, 0);
    CHECK(!strcmp(info.name.data, "w") && info.device == device && info.strides[0] == 4 && info.strides[1] == 16);
    CHECK(HOLDS(copy, 0, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    kvf_tensors_free(copy);
}

int main(int argc, char **argv) {
    char folder[] = "loading-XXXXXX";
    device = device_to_test(argc, argv);
    OK(kvf_context_create(device, NULL, &context, &error));
    CHECK(mkdtemp(folder) && !chdir(folder));
    save_samples();
    opens_lists_and_variants();
    warns_of_a_stale_index();
    takes_parts();
    applies_or_keeps_scales();
    bypasses_the_page_cache_only_if_asked();
    streams_in_either_order(0);
    streams_in_either_order(1);
    refuses_bad_streams();
    refuses_to_stream_into_a_buffer();
    goes_on_after_a_timeout();
    repeats_its_failure();
    copies_with_strides();
    kvf_context_free(context);
    return unlink(PLAIN) || unlink(VARIANT) || unlink(INDEX) || chdir("..") || rmdir(folder);
}
