/* The header's version against the library's, which Cargo gives it. */
#include "check.h"

#if KVF_VERSION_NUMBER != 1000000 * KVF_VERSION_MAJOR + 1000 * KVF_VERSION_MINOR + KVF_VERSION_PATCH
#error "KVF_VERSION_NUMBER is not made of the three parts"
#endif

int main(void) {
    int major, minor, patch;
    CHECK(sscanf(kvf_library_version(), "%d.%d.%d", &major, &minor, &patch) == 3);
    CHECK(major == KVF_VERSION_MAJOR && minor == KVF_VERSION_MINOR && patch == KVF_VERSION_PATCH);
    /* Beyond this, a later version could have a lower number. */
    CHECK(minor < 1000 && patch < 1000);
    return 0;
}
