package kvferry

/*
#include <kvferry.h>

void kvferryLog(void *, uint32_t, char *);
void kvferryForget(void *);
*/
import "C"

import (
	"context"
	"unsafe"
)

// LogLevel is how important a line is.
type LogLevel uint32

const (
	LogError   LogLevel = C.KVF_LOG_ERROR   // A transfer failed, other than by a miss or a cancel.
	LogWarning LogLevel = C.KVF_LOG_WARNING // A slower way was taken.
	LogDebug   LogLevel = C.KVF_LOG_DEBUG   // A transfer was submitted, or has ended.
)

// Counter names one of a context's counters.
type Counter uint32

const (
	CounterBytes               Counter = C.KVF_COUNTER_BYTES
	CounterTransfers           Counter = C.KVF_COUNTER_TRANSFERS
	CounterFailures            Counter = C.KVF_COUNTER_FAILURES
	CounterNanoseconds         Counter = C.KVF_COUNTER_NANOSECONDS
	CounterStagingPeakBytes    Counter = C.KVF_COUNTER_STAGING_PEAK_BYTES
	CounterBatchFallbacks      Counter = C.KVF_COUNTER_BATCH_FALLBACKS
	CounterBufferedIOFallbacks Counter = C.KVF_COUNTER_BUFFERED_IO_FALLBACKS
	CounterThreadIOFallbacks   Counter = C.KVF_COUNTER_THREAD_IO_FALLBACKS
	CounterDirectIOBytes       Counter = C.KVF_COUNTER_DIRECT_IO_BYTES
	CounterBufferedIOBytes     Counter = C.KVF_COUNTER_BUFFERED_IO_BYTES
	CounterReplayIDErrors      Counter = C.KVF_COUNTER_REPLAY_ID_ERRORS
	CounterMisses              Counter = C.KVF_COUNTER_MISSES
	CounterArrivedBytes        Counter = C.KVF_COUNTER_ARRIVED_BYTES
	CounterPackedRawBytes      Counter = C.KVF_COUNTER_PACKED_RAW_BYTES
	CounterPackedBytes         Counter = C.KVF_COUNTER_PACKED_BYTES
)

// ContextOptions tunes a context. Zero means the default.
type ContextOptions struct {
	_ growable

	StagingBytes    uint64 // The most host staging.
	Threads         uint32 // Host threads for each route.
	MaxThreadBlocks uint32 // Caps how much of the GPU a transfer takes.
	// Log runs on any goroutine, until the context is closed and its last transfer has ended. It must
	// not wait for a transfer.
	Log      func(level LogLevel, line string)
	LogLevel LogLevel // The least important level to log. The default is LogWarning.
}

// Context is one GPU or none, with its streams, threads, staging and counters.
type Context handle

// NewContext makes a context on a GPU, or with [NoDevice] one that needs no driver.
func NewContext(device int32, options *ContextOptions) (*Context, error) {
	return get(func(s *scope) *Context {
		options := orDefault(options)
		raw := C.kvf_context_options{
			size:              C.sizeof_kvf_context_options,
			staging_bytes:     C.uint64_t(options.StagingBytes),
			threads:           C.uint32_t(options.Threads),
			max_thread_blocks: C.uint32_t(options.MaxThreadBlocks),
			log_level:         C.uint32_t(options.LogLevel),
		}
		if options.Log != nil {
			raw.log, raw.log_release = C.kvf_log_callback(C.kvferryLog), C.kvf_release_callback(C.kvferryForget)
			raw.log_user_data = newUserData(options.Log)
		}
		var made *C.kvf_context
		status := C.kvf_context_create(C.int32_t(device), &raw, &made, &s.err)
		if status != C.KVF_OK && options.Log != nil {
			kvferryForget(raw.log_user_data)
		}
		s.check(status)
		return (*Context)(newHandle(unsafe.Pointer(made), func() { C.kvf_context_free(made) }))
	})
}

func (c *Context) raw(s *scope) *C.kvf_context { return (*C.kvf_context)(s.use((*handle)(c))) }

// Close never waits: transfers in flight run to their end. To shut down, call [Context.Drain] first.
func (c *Context) Close() error { return (*handle)(c).close() }

// Drain waits until no transfer of the context is in flight.
func (c *Context) Drain(ctx context.Context) error {
	return await(ctx, func(s *scope, timeout C.uint64_t) {
		s.check(C.kvf_context_drain(c.raw(s), timeout, &s.err))
	})
}

// Counter reads a counter for one route, or with [RouteAny] over all.
func (c *Context) Counter(counter Counter, route Route) (uint64, error) {
	return get(func(s *scope) uint64 {
		var value C.uint64_t
		s.check(C.kvf_context_counter(c.raw(s), C.uint32_t(counter), C.uint32_t(route), &value, &s.err))
		return uint64(value)
	})
}
