/* A host may dlopen and dlclose the library, even while its threads are still winding down. */
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <kvferry.h>
#include <stdio.h>
#include <time.h>

int main(int argc, char **argv) {
    for (int round = 0; round < 3 && argc == 2; ++round) {
        kvf_status (*create)(int32_t, const kvf_context_options *, kvf_context **, kvf_error **);
        void (*destroy)(kvf_context *);
        kvf_context *context;
        struct timespec moment = {0, 20000000};
        void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
        if (!library) return puts(dlerror()), 1;
        *(void **)&create = dlsym(library, "kvf_context_create");
        *(void **)&destroy = dlsym(library, "kvf_context_free");
        if (create(KVF_NO_DEVICE, NULL, &context, NULL) != KVF_OK) return 1;
        destroy(context);
        if (dlclose(library)) return 1;
        nanosleep(&moment, NULL);
    }
    return argc != 2;
}
