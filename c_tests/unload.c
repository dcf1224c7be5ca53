/* A host may dlclose the library while its threads are still at work, and dlopen it again. */
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <kvferry.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BYTES = 32 << 20 };

static void *library;

static void *find(const char *name) {
    void *function = dlsym(library, name);
    if (!function) exit(puts(dlerror()) | 1);
    return function;
}

/* Calls a function of the library that was opened last, with the type that the header gives it. */
#define CALL(name) (__extension__(__typeof__(&name)) find(#name))

static void post(void *semaphore) { sem_post(semaphore); }

/* Frees every handle with the work in flight, so that only the release callback tells of its end. */
static int start_filling(unsigned char *memory, uint8_t value, sem_t *released) {
    kvf_borrow_options options = {.size = sizeof options, .release = post, .release_user_data = released};
    kvf_context *context;
    kvf_buffer *buffer;
    kvf_transfer *transfer;
    if (CALL(kvf_context_create)(KVF_NO_DEVICE, NULL, &context, NULL) ||
        CALL(kvf_buffer_borrow)(context, memory, BYTES, &options, &buffer, NULL) ||
        CALL(kvf_buffer_memset)(context, buffer, 0, value, BYTES, KVF_ORDER_NONE, NULL, NULL, &transfer, NULL))
        return 0;
    CALL(kvf_transfer_free)(transfer);
    CALL(kvf_buffer_free)(buffer);
    CALL(kvf_context_free)(context);
    return 1;
}

/* Unmapped code would crash a thread only in its last instructions, since until then glibc keeps a library for the sake
 * of its thread-local destructors. So this asks the loader, before any call has registered such a destructor. */
static int stays_loaded(const char *path) {
    if (!(library = dlopen(path, RTLD_NOW | RTLD_LOCAL)) || dlclose(library)) exit(puts(dlerror()) | 1);
    library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    return library && dlclose(library) == 0;
}

int main(int argc, char **argv) {
    static unsigned char memory[BYTES];
    static sem_t released;
    if (argc != 2 || sem_init(&released, 0, 0)) return 1;
    if (!stays_loaded(argv[1])) return puts("dlclose unmapped the library; link it with -z nodelete"), 1;
    for (uint8_t round = 1; round <= 5; ++round) {
        if (!(library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL))) return puts(dlerror()), 1;
        if (!start_filling(memory, round, &released) || dlclose(library) || sem_wait(&released)) return 1;
        if (memory[0] != round || memcmp(memory, memory + 1, BYTES - 1)) return puts("wrong bytes"), 1;
    }
    return 0;
}
