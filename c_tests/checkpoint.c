/* Loads a checkpoint through the C ABI: listing, slices, a fused destination, progress and DLPack. */
#define _POSIX_C_SOURCE 200809L
#include <unistd.h>

#include "check.h"

/* The start of DLPack's DLManagedTensorVersioned, as a consumer declares it. */
typedef struct managed {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct managed *);
    uint64_t flags;
    void *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
} managed;

static kvf_checkpoint *open_sample(char *path) {
    const char *header = "{\"__metadata__\":{\"format\":\"pt\"},"
                         "\"q\":{\"dtype\":\"F32\",\"shape\":[2,2],\"data_offsets\":[0,16]},"
                         "\"k\":{\"dtype\":\"F32\",\"shape\":[2,2],\"data_offsets\":[16,32]},"
                         "\"a\\u0000b\":{\"dtype\":\"BOOL\",\"shape\":[],\"data_offsets\":[32,33]}}";
    const float values[] = {1, 2, 3, 4, 5, 6, 7, 8};
    uint64_t length = strlen(header);
    FILE *file = fdopen(mkstemp(path), "wb");
    kvf_checkpoint *checkpoint;
    CHECK(file && fwrite(&length, 8, 1, file) && fwrite(header, length, 1, file));
    CHECK(fwrite(values, sizeof values, 1, file) && fputc(1, file) == 1 && !fclose(file));
    OK(kvf_checkpoint_open(path, &checkpoint, &error));
    return checkpoint;
}

static void lists(const kvf_checkpoint *checkpoint) {
    kvf_tensor_info info = {.size = sizeof info};
    kvf_text key, value;
    size_t index;
    CHECK(kvf_checkpoint_count(checkpoint) == 3 && kvf_checkpoint_metadata_count(checkpoint) == 1);
    OK(kvf_checkpoint_find(checkpoint, "a\0b", 3, &index, &error));
    OK(kvf_checkpoint_describe(checkpoint, index, &info, &error));
    CHECK(info.name.length == 3 && !memcmp(info.name.data, "a\0b", 4) && info.rank == 0 && !info.pointer);
    CHECK(info.dtype == KVF_DTYPE_BOOL && !strcmp(info.dtype_name, "BOOL") && info.bytes == 1);
    OK(kvf_checkpoint_metadata(checkpoint, 0, &key, &value, &error));
    CHECK(!strcmp(key.data, "format") && !strcmp(value.data, "pt"));
    FAILS(kvf_checkpoint_find(checkpoint, "a", 0, &index, &error), KVF_ERROR_NOT_FOUND, "\"a\"");
    REFUSED(kvf_checkpoint_describe(checkpoint, 3, &info, &error), "index is 3");
    REFUSED(kvf_checkpoint_metadata(checkpoint, 1, &key, &value, &error), "index is 1");
}

static void fuses(const kvf_context *context, const kvf_checkpoint *checkpoint) {
    uint16_t fused[2][2] = {{0}};
    kvf_buffer *weights;
    kvf_upload *upload;
    kvf_tensors *tensors;
    OK(kvf_buffer_borrow(context, fused, sizeof fused, NULL, &weights, &error));

    /* Column 1 of "q" and of "k", side by side, as bf16. */
    OK(kvf_upload_create(context, checkpoint, &upload, &error));
    kvf_range ranges[] = {{.start = 0, .count = 2}, {.start = 1, .count = 1}};
    uint64_t strides[] = {4, 2};
    kvf_upload_entry entry = {.size = sizeof entry, .name = "q", .ranges = ranges, .range_count = 2,
                              .dtype = KVF_DTYPE_BF16, .buffer = weights, .strides = strides,
                              .stride_count = 2};
    OK(kvf_upload_enqueue(upload, &entry, &error));
    entry.name = "k";
    entry.offset = 2;
    OK(kvf_upload_enqueue(upload, &entry, &error));
    OK(kvf_upload_finish(upload, KVF_ORDER_NONE, NULL, NULL, &tensors, &error));

    CHECK(fused[0][0] == 0x4000 && fused[0][1] == 0x40c0 && fused[1][0] == 0x4080 && fused[1][1] == 0x4100);
    ranges[1].count = UINT64_MAX;
    REFUSED(kvf_upload_enqueue(upload, &entry, &error), "ranges[1]");
    entry.buffer = NULL;
    REFUSED(kvf_upload_enqueue(upload, &entry, &error), "entry.offset is 2");
    entry.dtype = 63;
    REFUSED(kvf_upload_enqueue(upload, &entry, &error), "dtype is 63");
    REFUSED(kvf_upload_enqueue_all(upload, 0, KVF_ENTRY_FLOATS_ONLY, &error), "dtype is 0");
    kvf_buffer_free(weights);
    kvf_upload_free(upload);
    kvf_tensors_free(tensors);
}

static int note(void *last, uint64_t done, uint64_t total) {
    if (last) *(uint64_t *)last = done;
    return !last || total != 33;
}

static void outlives_its_set(const kvf_context *context, const kvf_checkpoint *checkpoint, int32_t device) {
    uint64_t done = 0, offset;
    kvf_upload_options options = {.size = sizeof options, .progress = note};
    kvf_tensor_info info = {.size = sizeof info};
    kvf_upload *cancelled, *upload;
    kvf_tensors *tensors;
    kvf_buffer *buffer;
    size_t index;
    void *exported;
    OK(kvf_upload_create(context, checkpoint, &cancelled, &error));
    FAILS(kvf_upload_finish(cancelled, KVF_ORDER_NONE, NULL, &options, &tensors, &error), KVF_ERROR_CANCELLED, "");
    kvf_upload_free(cancelled);

    options.progress_user_data = &done;
    OK(kvf_upload_create(context, checkpoint, &upload, &error));
    OK(kvf_upload_enqueue_all(upload, 0, 0, &error));
    OK(kvf_upload_finish(upload, KVF_ORDER_NONE, NULL, &options, &tensors, &error));
    kvf_upload_free(upload);
    OK(kvf_tensors_find(tensors, "k", 0, &index, &error));
    OK(kvf_tensors_describe(tensors, index, &info, &error));
    CHECK(done == 33 && kvf_tensors_count(tensors) == 3 && info.device == device && info.strides[0] == 8);
    OK(kvf_tensors_buffer(tensors, index, &buffer, &offset, &error));
    CHECK(offset == 256);
    kvf_buffer_free(buffer);
    OK(kvf_tensors_export_dlpack(tensors, index, 0, &exported, &error));
    kvf_tensors_free(tensors);

    managed *k = exported;
    CHECK(k->major == 1 && k->data == info.pointer && k->device_type == (device == KVF_NO_DEVICE ? 1 : 2));
    CHECK(k->rank == 2 && k->code == 2 && k->bits == 32 && k->lanes == 1 && k->shape[1] == 2 && k->strides[0] == 2);
    CHECK(device != KVF_NO_DEVICE || ((float *)k->data)[3] == 8);
    k->deleter(k);
}

int main(int argc, char **argv) {
    int32_t device = device_to_test(argc, argv);
    char path[] = "checkpoint-XXXXXX";
    kvf_checkpoint *checkpoint = open_sample(path);
    kvf_context *context;
    OK(kvf_context_create(device, NULL, &context, &error));
    lists(checkpoint);
    fuses(context, checkpoint);
    outlives_its_set(context, checkpoint, device);
    kvf_checkpoint_free(checkpoint);
    kvf_context_free(context);
    return unlink(path);
}
