package kvferry

// #include <kvferry.h>
import "C"

import (
	"math"
	"runtime"
	"time"
	"unsafe"
)

// Sample is one figure of a [Snapshot].
type Sample struct {
	_ growable

	Name      string // What it counts, such as "arrived_bytes".
	Route     Route  // RouteAny for a figure of the whole context.
	Direction string // Such as "host_to_device" or "read", or empty for a figure of a whole route.
	// In a histogram, Value counts the transfers that took this long at most, and the last bound is
	// math.MaxInt64. Elsewhere it is 0.
	Bound time.Duration
	Value uint64
}

// Snapshot is all of a context's figures at one time. One that is left to the garbage collector is closed
// by it.
type Snapshot handle

// Snapshot reads every figure. The name is any text of 256 bytes at most, and tells this context from others
// in [PrometheusText].
func (c *Context) Snapshot(name string) (*Snapshot, error) {
	return get(func(s *scope) *Snapshot {
		var made *C.kvf_snapshot
		s.check(C.kvf_context_snapshot(c.raw(s), s.text("name", name), &made, &s.err))
		snapshot := (*Snapshot)(newHandle(unsafe.Pointer(made), func() { C.kvf_snapshot_free(made) }))
		runtime.SetFinalizer(snapshot, (*Snapshot).Close)
		return snapshot
	})
}

func (n *Snapshot) raw(s *scope) *C.kvf_snapshot { return (*C.kvf_snapshot)(s.use((*handle)(n))) }

// Close frees the snapshot.
func (n *Snapshot) Close() error { return (*handle)(n).close() }

// Samples gives every figure. Routes and directions that the context had never taken are left out.
func (n *Snapshot) Samples() ([]Sample, error) {
	return get(func(s *scope) []Sample {
		var count C.size_t
		s.check(C.kvf_snapshot_list(n.raw(s), nil, 0, &count, &s.err))
		raw := output[C.kvf_sample](s, int(count))
		s.check(C.kvf_snapshot_list(n.raw(s), pinSlice(s, raw), count, &count, &s.err))
		return convertEach(raw, func(each C.kvf_sample) Sample {
			return Sample{
				Name: C.GoString(&each.name[0]), Route: Route(each.route), Direction: C.GoString(&each.direction[0]),
				Bound: time.Duration(min(each.bound_ns, math.MaxInt64)), Value: uint64(each.value),
			}
		})
	})
}

// PrometheusText renders snapshots as one page for Prometheus. The name of each is its label "context", so
// the names must differ.
func PrometheusText(snapshots ...*Snapshot) (string, error) {
	return get(func(s *scope) string {
		raw := convertEach(snapshots, func(each *Snapshot) *C.kvf_snapshot { return each.raw(s) })
		handles, count := pinSlice(s, raw), C.size_t(len(raw))
		var length C.size_t
		s.check(C.kvf_snapshot_render(handles, count, nil, 0, &length, &s.err))
		text := make([]C.char, length+1)
		s.check(C.kvf_snapshot_render(handles, count, pinSlice(s, text), length+1, &length, &s.err))
		return C.GoString(&text[0])
	})
}
