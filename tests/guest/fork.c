/* Forks again and again beside threads that are inside the library. Each child must work, whatever they held. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { FORKS = 100, BUSY_THREADS = 3, WAITERS = 32, CHILD_SECONDS = 60 };

/* Several buffers, and too large to be copied on the submitting thread. */
static const kvf_geometry SHAPE = {2 + BUSY_THREADS, 8, 2, 16, 8, 128}, SPECK = {1, 1, 1, 1, 1, 1};
static const int64_t IDS[] = {0, 1, 2, 3, 4};
static const kvf_transfer_options LABELLED = {.size = sizeof LABELLED, .label = "beside a fork"};
static const kvf_allocate_options SHAREABLE = {.size = sizeof SHAREABLE, .flags = KVF_ALLOCATE_SHARED};

static kvf_context *shared;
static kvf_cache *source, *target;
static kvf_layout *speck;
static atomic_int stop;

/* These run on several threads at once, so they leave the one error of check.h alone. */
static void copy_block(kvf_context *context, int block) {
    kvf_side src = side_of(source, IDS, 1), dst = side_of(target, IDS + block, 1);
    kvf_copy copy = copy_of(&src, &dst);
    kvf_transfer *transfer;
    CHECK(!kvf_transfer_submit(context, &copy, 1, KVF_ORDER_NONE, NULL, &LABELLED, &transfer, NULL));
    CHECK(!kvf_transfer_wait(transfer, PATIENCE_NS, NULL));
    kvf_transfer_free(transfer);
}

static void share_a_pool(kvf_context *context) {
    kvf_cache *pool;
    CHECK(!kvf_cache_allocate(context, speck, KVF_TIER_SYSTEM, &SHAREABLE, &pool, NULL));
    kvf_cache_free(pool);
}

static void *keep_busy(void *block) {
    while (!stop) {
        copy_block(shared, (int)(intptr_t)block);
        share_a_pool(shared);
    }
    return NULL;
}

static void *wait_briefly(void *transfer) {
    CHECK(kvf_transfer_wait(transfer, 2000000, NULL) == KVF_ERROR_TIMEOUT);
    return NULL;
}

/* Many threads that sleep in the library at once would meet in any queue that sleepers share with the parent's. */
static void crowd_a_transfer(kvf_context *context) {
    kvf_transfer_options held = {.size = sizeof held, .flags = KVF_TRANSFER_HELD};
    kvf_side src = side_of(source, IDS, 1), dst = side_of(target, IDS, 1);
    kvf_copy copy = copy_of(&src, &dst);
    kvf_transfer *transfer;
    pthread_t threads[WAITERS];
    OK(kvf_transfer_submit(context, &copy, 1, KVF_ORDER_NONE, NULL, &held, &transfer, &error));
    for (int at = 0; at < WAITERS; ++at) CHECK(!pthread_create(threads + at, NULL, wait_briefly, transfer));
    for (int at = 0; at < WAITERS; ++at) CHECK(!pthread_join(threads[at], NULL));
    kvf_transfer_free(transfer);
}

static void be_the_child(int32_t parents_device, const kvf_cache *parents_pool) {
    kvf_context *own;
    kvf_export *exported;
    uint64_t peak;
    kvf_side copied = side_of(target, IDS, 1);
    alarm(CHILD_SECONDS);
    FAILS(kvf_context_drain(shared, KVF_FOREVER, &error), KVF_ERROR_UNSUPPORTED, "fork");
    OK(kvf_context_counter(shared, KVF_COUNTER_STAGING_PEAK_BYTES, 0, &peak, &error));
    if (parents_device != KVF_NO_DEVICE) FAILS(kvf_context_create(0, NULL, &own, &error), KVF_ERROR_NO_GPU, "fork");
    OK(kvf_context_create(KVF_NO_DEVICE, NULL, &own, &error));
    crowd_a_transfer(own);
    copy_block(own, 0);
    OK(kvf_blocks_verify(own, &copied, KVF_PATTERN_RANDOM, 3, KVF_ORDER_NONE, NULL, NULL, &error));
    share_a_pool(own);
    OK(kvf_cache_export(parents_pool, NULL, KVF_ACCESS_READ_ONLY, &exported, &error));
    kvf_cache_free(source);
    kvf_cache_free(target);
    kvf_context_free(shared);
    kvf_context_free(own);
    _exit(0);
}

int main(int argc, char **argv) {
    int32_t device = device_to_test(argc, argv);
    pthread_t threads[BUSY_THREADS];
    kvf_transfer *fill;
    kvf_cache *pool;
    OK(kvf_context_create(device, NULL, &shared, &error));
    OK(kvf_layout_parse("nhd", KVF_DTYPE_U8, &SPECK, &speck, &error));
    OK(kvf_cache_allocate(shared, speck, KVF_TIER_SYSTEM, &SHAREABLE, &pool, &error));
    source = new_cache(shared, "layer_separate", SHAPE, KVF_TIER_SYSTEM, NULL, 0);
    target = new_cache(shared, "layer / block kv head token dim", SHAPE, KVF_TIER_SYSTEM, NULL, 0);
    kvf_side first = side_of(source, IDS, 1);
    OK(kvf_blocks_fill(shared, &first, KVF_PATTERN_RANDOM, 3, KVF_ORDER_NONE, NULL, NULL, &fill, &error));
    finish(fill);
    if (device != KVF_NO_DEVICE) {
        /* This starts the thread that polls the GPU. */
        kvf_cache *hot = new_cache(shared, "universal", SHAPE, KVF_TIER_DEVICE, NULL, 0);
        finish(start(shared, first, side_of(hot, IDS, 1)));
        kvf_cache_free(hot);
    }
    for (intptr_t at = 0; at < BUSY_THREADS; ++at) CHECK(!pthread_create(threads + at, NULL, keep_busy, (void *)(at + 1)));
    for (int round = 0, status; round < FORKS; ++round) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (!child) be_the_child(device, pool);
        CHECK(waitpid(child, &status, 0) == child);
        if (status) return fprintf(stderr, "child %d hung or failed, with wait status %d\n", round, status), 1;
    }
    stop = 1;
    for (int at = 0; at < BUSY_THREADS; ++at) CHECK(!pthread_join(threads[at], NULL));
    return 0;
}
