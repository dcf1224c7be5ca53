// Linked around kvferry's own calls to the system: the store's disk stalls, or is full, while a file says so.
#define _GNU_SOURCE
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t __real_pread64(int descriptor, void *bytes, size_t count, off64_t offset);
ssize_t __real_pwrite64(int descriptor, const void *bytes, size_t count, off64_t offset);
int __real_fdatasync(int descriptor);
long __real_syscall(long number, ...);

static bool disk_is(const char *state) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("BAD_DISK"), state);
    return access(path, F_OK) == 0;
}

static void stall(void) {
    while (disk_is("stalled")) usleep(10000);
}

ssize_t __wrap_pread64(int descriptor, void *bytes, size_t count, off64_t offset) {
    stall();
    return __real_pread64(descriptor, bytes, count, offset);
}

ssize_t __wrap_pwrite64(int descriptor, const void *bytes, size_t count, off64_t offset) {
    stall();
    if (disk_is("full")) {
        errno = ENOSPC;
        return -1;
    }
    return __real_pwrite64(descriptor, bytes, count, offset);
}

int __wrap_fdatasync(int descriptor) {
    stall();
    return __real_fdatasync(descriptor);
}

// Without io_uring, the store reads and writes through the calls above.
long __wrap_syscall(long number, long a, long b, long c, long d, long e, long f) {
    if (number == SYS_io_uring_setup) {
        errno = ENOSYS;
        return -1;
    }
    return __real_syscall(number, a, b, c, d, e, f);
}
