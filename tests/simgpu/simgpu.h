/* The simulated driver's controls. They act on the whole process, and only this driver has them. */
#ifndef SIMGPU_H
#define SIMGPU_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What follows an injected failure: nothing; a ruined context, in which all that touches the GPU
 * fails; or a driver that has shut down, as at exit, in which every call does. */
enum { SIMGPU_ONCE, SIMGPU_RUINED, SIMGPU_STOPPED };

/* Makes the nth call from now (1 is the next) of `function` return `code`. The name has no version
 * suffix ("cuMemAlloc"), and NULL means any function. */
void simgpu_fail(const char *function, uint64_t nth, int code, int aftermath);

/* Cancels a failure that is still to come and mends a ruined context. Returns 1 if the failure
 * asked for last had happened. */
int simgpu_recover(void);

/* How often `function` (NULL: any) has been called. Here and above, a spin on a query is one call. */
uint64_t simgpu_calls(const char *function);

/* How many calls this thread has made. */
uint64_t simgpu_calls_of_this_thread(void);

/* The name of one of the functions that have been called, or NULL past the last. */
const char *simgpu_function(uint64_t index);

/* The id of the thread that is at work inside the driver, or 0. It takes no lock. */
int simgpu_busy_thread(void);

/* The most thread blocks in one launch since the last call of this. */
uint64_t simgpu_widest_grid(void);

/* How many there are of: "device_allocations", "device_bytes", "host_allocations",
 * "registrations", "imports", "mappings", "events", "streams", "modules", "graphs", "user_objects",
 * "context_retains", "handles" or "reservations". -1 for another name. */
int64_t simgpu_live(const char *kind);

/* Makes each step of every stream start this much later, which exposes missing waits. */
void simgpu_delay(uint64_t microseconds);

#ifdef __cplusplus
}
#endif

#endif
