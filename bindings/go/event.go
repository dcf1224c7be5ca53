package kvferry

/*
#include <kvferry.h>

static kvf_status go_event_record(kvf_event *event, uintptr_t stream, kvf_error **error) {
	return kvf_event_record(event, (void *)stream, error);
}

static kvf_status go_event_wait_stream(kvf_event *event, uintptr_t stream, kvf_error **error) {
	return kvf_event_wait_stream(event, (void *)stream, error);
}
*/
import "C"

import "unsafe"

// Event is a point in one process's stream that another process's stream can wait for. The process that
// made it must keep it open for as long as others use it.
type Event handle

func newEvent(made *C.kvf_event) *Event {
	return (*Event)(newHandle(unsafe.Pointer(made), func() { C.kvf_event_free(made) }))
}

// NewEvent makes an event on the context's GPU.
func (c *Context) NewEvent() (*Event, error) {
	return get(func(s *scope) *Event {
		var made *C.kvf_event
		s.check(C.kvf_event_create(c.raw(s), &made, &s.err))
		return newEvent(made)
	})
}

// ImportEvent opens the event whose descriptor another process on this machine sent.
func (c *Context) ImportEvent(descriptor []byte) (*Event, error) {
	return get(func(s *scope) *Event {
		var made *C.kvf_event
		s.check(C.kvf_event_import(c.raw(s), pinBytes(s, descriptor), C.size_t(len(descriptor)), &made, &s.err))
		return newEvent(made)
	})
}

func (e *Event) raw(s *scope) *C.kvf_event { return (*C.kvf_event)(s.use((*handle)(e))) }

// Close frees the event.
func (e *Event) Close() error { return (*handle)(e).close() }

// Bytes gives the event's descriptor.
func (e *Event) Bytes() ([]byte, error) {
	return get(func(s *scope) []byte {
		var count C.size_t
		bytes := C.kvf_event_bytes(e.raw(s), &count)
		return C.GoBytes(bytes, C.int(count))
	})
}

// Record marks the work now queued on stream, replacing any earlier mark.
func (e *Event) Record(stream Stream) error {
	return do(func(s *scope) { s.check(C.go_event_record(e.raw(s), C.uintptr_t(stream), &s.err)) })
}

// WaitStream holds later work on stream until the marked work is done. The goroutine does not wait.
func (e *Event) WaitStream(stream Stream) error {
	return do(func(s *scope) { s.check(C.go_event_wait_stream(e.raw(s), C.uintptr_t(stream), &s.err)) })
}
