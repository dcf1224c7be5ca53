/* What the C tests share. A test that passes prints nothing, so any output is the library's. */
#ifndef CHECK_H
#define CHECK_H

#include <kvferry.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SKIPPED = 77 };
#define PATIENCE_NS 60000000000ull

static kvf_error *error;

static inline void fail(const char *file, int line, const char *what, const char *why) {
    fprintf(stderr, "%s:%d: %s: %s\n", file, line, what, why);
    exit(1);
}

/* The call must give `wanted`, and an error whose message holds `mention` unless that is KVF_OK. */
static inline void expect(const char *file, int line, const char *call, kvf_status status,
                          kvf_status wanted, const char *mention) {
    const char *message = kvf_error_message(error);
    if (status != wanted) fail(file, line, call, status ? message : "it succeeded");
    if (kvf_error_status(error) != status) fail(file, line, call, "the error has another status");
    if (!strstr(message, mention)) fail(file, line, mention, message);
    kvf_error_free(error);
    error = NULL;
}

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, "is false"))
#define FAILS(call, wanted, mention) expect(__FILE__, __LINE__, #call, call, wanted, mention)
#define REFUSED(call, mention) FAILS(call, KVF_ERROR_INVALID_ARGUMENT, mention)
#define OK(call) FAILS(call, KVF_OK, "")

/* The device to test on: none, or with the argument "gpu" the first, if there is one. */
static inline int32_t device_to_test(int argc, char **argv) {
    const char *required = getenv("KVFERRY_REQUIRE_GPU");
    kvf_device_info info = {.size = sizeof info};
    if (argc < 2 || strcmp(argv[1], "gpu")) return KVF_NO_DEVICE;
    if (kvf_device_describe(0, &info, &error) == KVF_OK) return 0;
    printf("skipped: %s\n", kvf_error_message(error));
    kvf_error_free(error);
    exit(required && !strcmp(required, "1") ? 1 : SKIPPED);
}

static inline kvf_side side_of(const kvf_cache *cache, const int64_t *ids, size_t count) {
    kvf_side side = {.size = sizeof side, .cache = cache, .ids = ids, .id_count = count};
    side.id_dtype = KVF_DTYPE_I64;
    return side;
}

static inline kvf_copy copy_of(const kvf_side *src, const kvf_side *dst) {
    kvf_copy copy = {.size = sizeof copy, .src = src, .dst = dst};
    return copy;
}

static inline kvf_transfer *start(const kvf_context *context, kvf_side src, kvf_side dst) {
    kvf_copy copy = copy_of(&src, &dst);
    kvf_transfer *transfer;
    OK(kvf_transfer_submit(context, &copy, 1, KVF_ORDER_NONE, NULL, NULL, &transfer, &error));
    return transfer;
}

static inline void finish(kvf_transfer *transfer) {
    OK(kvf_transfer_wait(transfer, PATIENCE_NS, &error));
    kvf_transfer_free(transfer);
}

/* A cache of U32 values in `tier`, or over `memory` of `bytes` if that is not NULL. */
static inline kvf_cache *new_cache(const kvf_context *context, const char *axes, kvf_geometry shape,
                                   uint32_t tier, void *memory, size_t bytes) {
    kvf_layout *layout;
    kvf_cache *cache;
    OK(kvf_layout_parse(axes, KVF_DTYPE_U32, &shape, &layout, &error));
    if (memory) OK(kvf_cache_borrow(context, layout, &memory, 1, bytes, NULL, &cache, &error));
    else OK(kvf_cache_allocate(context, layout, tier, NULL, &cache, &error));
    kvf_layout_free(layout);
    return cache;
}

#endif
