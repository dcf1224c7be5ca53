/* The library leaves its host process as it found it. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <signal.h>
#include <sys/time.h>

#include "check.h"

static const kvf_geometry SHAPE = {4, 8, 2, 16, 8, 128};
static const int64_t IDS[] = {0, 1, 2, 3};

static int (*get_current)(void **);
static void *own_context;

static int thread_count(void) {
    DIR *tasks = opendir("/proc/self/task");
    int count = 0;
    for (struct dirent *entry; (entry = readdir(tasks));) count += entry->d_name[0] != '.';
    closedir(tasks);
    return count;
}

static void read_handlers(void (*handlers[32])(int)) {
    for (int number = 1; number < 32; ++number) {
        struct sigaction action;
        CHECK(sigaction(number, NULL, &action) == 0);
        handlers[number] = action.sa_handler;
    }
}

static void check_current_context(void) {
    void *current = NULL;
    CHECK(!get_current || (get_current(&current) == 0 && current == own_context));
}

/* Makes a context that is not the primary one current, as the host process might have. */
static void enter_own_context(void) {
    int (*create)(void **, unsigned, int);
    *(void **)&create = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxCreate_v2");
    CHECK(create && create(&own_context, 0, 0) == 0);
}

static void use_the_library(int32_t device, int leave_work_in_flight) {
    kvf_context *context;
    kvf_transfer *fill;
    OK(kvf_context_create(device, NULL, &context, &error));
    check_current_context();
    uint32_t tier = device == KVF_NO_DEVICE ? KVF_TIER_SYSTEM : KVF_TIER_DEVICE;
    kvf_cache *hot = new_cache(context, "layer_separate", SHAPE, tier, NULL, 0);
    kvf_cache *cold = new_cache(context, "universal", SHAPE, KVF_TIER_SYSTEM, NULL, 0);
    kvf_side src = side_of(hot, IDS, 4), dst = side_of(cold, IDS, 4);
    check_current_context();
    OK(kvf_blocks_fill(context, &src, KVF_PATTERN_RANDOM, 5, KVF_ORDER_NONE, NULL, NULL, &fill, &error));
    finish(fill);
    kvf_transfer *transfer = start(context, src, dst);
    check_current_context();
    if (leave_work_in_flight) exit(0);
    finish(transfer);
    OK(kvf_blocks_verify(context, &dst, KVF_PATTERN_RANDOM, 5, KVF_ORDER_NONE, NULL, NULL, &error));
    kvf_cache_free(hot);
    kvf_cache_free(cold);
    kvf_context_free(context);
    check_current_context();
}

static void ignore(int number) { (void)number; }

static void interrupt_every(long microseconds) {
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};
    CHECK(setitimer(ITIMER_REAL, &timer, NULL) == 0);
}

int main(int argc, char **argv) {
    void (*before[32])(int) = {0}, (*after[32])(int) = {0};
    struct sigaction interrupt = {.sa_handler = ignore};
    kvf_layout *layout;
    CHECK(sigaction(SIGALRM, &interrupt, NULL) == 0);
    read_handlers(before);
    OK(kvf_layout_parse("nhd", KVF_DTYPE_U8, &SHAPE, &layout, &error));
    kvf_layout_free(layout);
    CHECK(thread_count() == 1);

    use_the_library(KVF_NO_DEVICE, 0);
    CHECK(!dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD));
    read_handlers(after);
    CHECK(!memcmp(before, after, sizeof before));

    int32_t device = device_to_test(argc, argv);
    if (device != KVF_NO_DEVICE) {
        *(void **)&get_current = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetCurrent");
        CHECK(get_current != NULL);
        use_the_library(device, 0);
        enter_own_context();
    }
    interrupt_every(2000);
    use_the_library(device, 0);
    interrupt_every(0);
    use_the_library(device, 1);
    return 1;
}
