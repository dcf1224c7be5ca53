package kvferry

// #include <kvferry.h>
import "C"

import (
	"context"
	"unsafe"
)

// Completion is the end of a transfer or stage that a [CompletionQueue] was watching.
type Completion struct {
	_ growable

	Token  uint64
	Status Status // What a wait now gives. Make that wait for the message.
}

// CompletionQueue collects the ends of any number of transfers and stages, of any contexts, for one
// goroutine to handle in batches. [Transfer.Wait] and [Transfer.Done] share one that the package keeps.
type CompletionQueue handle

// NewCompletionQueue makes an empty queue, which takes one file descriptor.
func NewCompletionQueue() (*CompletionQueue, error) {
	return get(func(s *scope) *CompletionQueue {
		var made *C.kvf_queue
		s.check(C.kvf_queue_create(&made, &s.err))
		return (*CompletionQueue)(newHandle(unsafe.Pointer(made), func() { C.kvf_queue_free(made) }))
	})
}

func (q *CompletionQueue) raw(s *scope) *C.kvf_queue { return (*C.kvf_queue)(s.use((*handle)(q))) }

// Close forgets the queue's watches, and leaves the transfers alone.
func (q *CompletionQueue) Close() error { return (*handle)(q).close() }

// Fd gives a descriptor that is readable for as long as there is a completion to reap. Poll it, but never
// read or close it.
func (q *CompletionQueue) Fd() (int, error) {
	return get(func(s *scope) int {
		var fd C.int
		s.check(C.kvf_queue_fd(q.raw(s), &fd, &s.err))
		return int(fd)
	})
}

// Watch adds one completion with token when the transfer ends, or now if it has. The watch outlives the
// transfer's handle.
func (q *CompletionQueue) Watch(transfer *Transfer, token uint64) error {
	return do(func(s *scope) {
		s.check(C.kvf_queue_watch(q.raw(s), transfer.raw(s), nil, C.uint64_t(token), &s.err))
	})
}

// WatchStage is Watch for one stage.
func (q *CompletionQueue) WatchStage(transfer *Transfer, stage uint32, token uint64) error {
	return do(func(s *scope) {
		s.check(C.kvf_queue_watch(q.raw(s), transfer.raw(s), (*C.uint32_t)(&stage), C.uint64_t(token), &s.err))
	})
}

// Reap takes the oldest completions, capacity at most. It waits for the first. If ctx ends before that, the
// error matches both ctx.Err() and [ErrTimeout].
func (q *CompletionQueue) Reap(ctx context.Context, capacity int) (reaped []Completion, err error) {
	err = await(ctx, func(s *scope, timeout C.uint64_t) {
		if reaped = q.reap(s, capacity, timeout); len(reaped) == 0 {
			panic(failure{ErrTimeout})
		}
	})
	return reaped, err
}

func (q *CompletionQueue) reap(s *scope, capacity int, timeout C.uint64_t) []Completion {
	raw := output[C.kvf_completion](s, capacity)
	var count C.size_t
	s.check(C.kvf_queue_reap(q.raw(s), pinSlice(s, raw), C.size_t(capacity), timeout, &count, &s.err))
	return convertEach(raw[:count], func(each C.kvf_completion) Completion {
		return Completion{Token: uint64(each.token), Status: Status(each.status)}
	})
}
