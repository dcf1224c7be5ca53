/* The simulated driver's controls. They act on the whole process, and only this driver has them. */
#ifndef SIMGPU_H
#define SIMGPU_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Makes the nth call from now (1 is the next) of `function` return `code`. The name has no version
 * suffix ("cuMemAlloc"), and NULL means any function. With `sticky`, the context is ruined too. */
void simgpu_fail(const char *function, uint64_t nth, int code, int sticky);

/* Cancels a failure that is still to come and mends a ruined context. Returns 1 if the failure
 * asked for last had happened. */
int simgpu_recover(void);

/* How often `function` (NULL: any) has been called. */
uint64_t simgpu_calls(const char *function);

/* How many there are of: "device_allocations", "device_bytes", "host_allocations",
 * "registrations", "imports", "mappings", "events", "streams", "modules", "graphs", "user_objects"
 * or "context_retains". -1 for another name. */
int64_t simgpu_live(const char *kind);

/* Makes each step of every stream start this much later, which exposes missing waits. */
void simgpu_delay(uint64_t microseconds);

#ifdef __cplusplus
}
#endif

#endif
