package kvferry

/*
#include <kvferry.h>

static kvf_status go_transfer_wait_stream(kvf_transfer *transfer, uintptr_t stream, uint64_t timeout, kvf_error **error) {
	return kvf_transfer_wait_stream(transfer, (void *)stream, timeout, error);
}

static kvf_status go_stage_wait_stream(kvf_transfer *transfer, uint32_t stage, uintptr_t stream, uint64_t timeout, kvf_error **error) {
	return kvf_stage_wait_stream(transfer, stage, (void *)stream, timeout, error);
}

static kvf_status go_stage_ready(kvf_transfer *transfer, uint32_t stage, uint32_t order, uintptr_t stream,
                                 kvf_error **error) {
	return kvf_stage_ready(transfer, stage, order, (void *)stream, error);
}
*/
import "C"

import (
	"context"
	"runtime"
	"sync"
	"time"
	"unsafe"
)

// TransferOptions tunes a transfer.
type TransferOptions struct {
	_ growable

	Priority    int32  // On the context's streams, a higher priority overtakes a lower. Above 0 is urgent.
	Held        bool   // Holds each stage until Transfer.Ready lets it go.
	Nonblocking bool   // Fails with ErrBusy where the submit would have to wait.
	Label       string // Names the transfer in errors, logs and NVTX ranges.
	// After is a transfer of any context to start after. If that does not arrive whole, this one is cancelled.
	After *Transfer
}

// Transfer is work that was submitted together. It keeps its caches alive until it ends. One that is
// left to the garbage collector is closed by it.
type Transfer struct {
	handle handle
	mutex  sync.Mutex
	ended  *endChannels // Behind a pointer, so that the type stays comparable.
}

// endChannels holds the channels of Done and StageDone, by stage or under wholeTransfer.
type endChannels map[int64]chan struct{}

const wholeTransfer = -1

// start makes a call that starts a transfer.
func start(options *TransferOptions, call func(*scope, *C.kvf_transfer_options, **C.kvf_transfer) C.kvf_status) (*Transfer, error) {
	return get(func(s *scope) *Transfer {
		options := orDefault(options)
		raw := C.kvf_transfer_options{
			size:     C.sizeof_kvf_transfer_options,
			priority: C.int32_t(options.Priority),
			flags:    flag(options.Held, C.KVF_TRANSFER_HELD) | flag(options.Nonblocking, C.KVF_TRANSFER_NONBLOCKING),
			label:    s.optionalText("options.Label", options.Label),
			after:    options.After.raw(s),
		}
		var made *C.kvf_transfer
		s.check(call(s, &raw, &made))
		transfer := &Transfer{handle: handle{pointer: unsafe.Pointer(made), free: func() { C.kvf_transfer_free(made) }}}
		runtime.SetFinalizer(transfer, (*Transfer).Close)
		return transfer
	})
}

func (t *Transfer) owner() *handle {
	if t == nil {
		return nil
	}
	return &t.handle
}

func (t *Transfer) raw(s *scope) *C.kvf_transfer { return (*C.kvf_transfer)(s.use(t.owner())) }

// Close neither waits nor cancels, except that stages which are still held are cancelled.
func (t *Transfer) Close() error { return t.owner().close() }

// Poll gives false while the transfer is in flight, and true once everything has arrived. If it has
// ended otherwise, it gives the error.
func (t *Transfer) Poll() (bool, error) {
	return get(func(s *scope) bool {
		var done C.int
		s.check(C.kvf_transfer_poll(t.raw(s), &done, &s.err))
		return done != 0
	})
}

// Done gives a channel that is closed when the transfer ends, however it does. It holds no thread, and
// all transfers share one file descriptor.
func (t *Transfer) Done() (<-chan struct{}, error) {
	return t.channel(wholeTransfer, func(queue *CompletionQueue, token uint64) error { return queue.Watch(t, token) })
}

// StageDone is Done for one stage.
func (t *Transfer) StageDone(stage uint32) (<-chan struct{}, error) {
	return t.channel(int64(stage), func(queue *CompletionQueue, token uint64) error {
		return queue.WatchStage(t, stage, token)
	})
}

// A watch cannot be withdrawn, so all the waits for one end share a channel.
func (t *Transfer) channel(key int64, watch func(*CompletionQueue, uint64) error) (<-chan struct{}, error) {
	return get(func(s *scope) <-chan struct{} {
		s.require(t.raw(s) != nil, "the transfer is nil")
		t.mutex.Lock()
		defer t.mutex.Unlock()
		if t.ended == nil {
			t.ended = &endChannels{}
		}
		if (*t.ended)[key] == nil {
			ended, err := ends.notify(watch)
			if err != nil {
				panic(failure{err})
			}
			(*t.ended)[key] = ended
		}
		return (*t.ended)[key]
	})
}

// EventFd gives a new non-blocking eventfd that becomes readable at the end, for code outside Go. The caller
// closes it. The library holds a second descriptor until the end.
func (t *Transfer) EventFd() (int, error) {
	return get(func(s *scope) int {
		var fd C.int
		s.check(C.kvf_transfer_event_fd(t.raw(s), &fd, &s.err))
		return int(fd)
	})
}

// Wait waits for the end, and fails if any position did not arrive. If ctx ends first, the error matches
// both ctx.Err() and [ErrTimeout]: the transfer goes on, and its memory is still in use.
func (t *Transfer) Wait(ctx context.Context) error {
	return awaitEnd(ctx, t.Done, func(s *scope, timeout C.uint64_t) {
		s.check(C.kvf_transfer_wait(t.raw(s), timeout, &s.err))
	})
}

// WaitStream holds later work on stream until everything has arrived. The goroutine waits only until the
// last GPU step is queued.
func (t *Transfer) WaitStream(ctx context.Context, stream Stream) error {
	return await(ctx, func(s *scope, timeout C.uint64_t) {
		s.check(C.go_transfer_wait_stream(t.raw(s), C.uintptr_t(stream), timeout, &s.err))
	})
}

// WaitStage is Wait for one stage.
func (t *Transfer) WaitStage(ctx context.Context, stage uint32) error {
	done := func() (<-chan struct{}, error) { return t.StageDone(stage) }
	return awaitEnd(ctx, done, func(s *scope, timeout C.uint64_t) {
		s.check(C.kvf_stage_wait(t.raw(s), C.uint32_t(stage), timeout, &s.err))
	})
}

// WaitStageStream is WaitStream for one stage.
func (t *Transfer) WaitStageStream(ctx context.Context, stage uint32, stream Stream) error {
	return await(ctx, func(s *scope, timeout C.uint64_t) {
		s.check(C.go_stage_wait_stream(t.raw(s), C.uint32_t(stage), C.uintptr_t(stream), timeout, &s.err))
	})
}

// Ready lets a held stage go: at once, or [After] a stream.
func (t *Transfer) Ready(stage uint32, order Order) error {
	return do(func(s *scope) {
		s.check(C.go_stage_ready(t.raw(s), C.uint32_t(stage), order.kind(), order.stream, &s.err))
	})
}

// Cancel drops the pieces that have not started. The rest run on, so wait before reusing the memory.
func (t *Transfer) Cancel() error {
	return do(func(s *scope) { s.check(C.kvf_transfer_cancel(t.raw(s), &s.err)) })
}

// Statuses gives, after the end, a status for each of the count destination ids of one copy.
func (t *Transfer) Statuses(copyIndex, count int) ([]Status, error) {
	return get(func(s *scope) []Status {
		raw := output[C.kvf_status](s, count)
		s.check(C.kvf_transfer_statuses(t.raw(s), C.size_t(copyIndex), pinSlice(s, raw), C.size_t(count), &s.err))
		return convertEach(raw, func(status C.kvf_status) Status { return Status(status) })
	})
}

// Reason gives, after the end, why one position did not arrive, or nil if it did.
func (t *Transfer) Reason(copyIndex, position int) (reason, err error) {
	return get(func(s *scope) error {
		var raw *C.kvf_error
		s.check(C.kvf_transfer_reason(t.raw(s), C.size_t(copyIndex), C.size_t(position), &raw, &s.err))
		if raw == nil {
			return nil
		}
		return adoptError(raw)
	})
}

// TransferInfo is what a transfer came to.
type TransferInfo struct {
	_ growable

	ArrivedBytes uint64
	Queued       time.Duration // From the submit until its first piece started.
	Running      time.Duration // From then until its end was seen.
}

// Info gives, after the end, however that came, the transfer's bytes and times.
func (t *Transfer) Info() (TransferInfo, error) {
	return get(func(s *scope) TransferInfo {
		raw := C.kvf_transfer_info{size: C.sizeof_kvf_transfer_info}
		s.check(C.kvf_transfer_describe(t.raw(s), &raw, &s.err))
		return TransferInfo{
			ArrivedBytes: uint64(raw.arrived_bytes),
			Queued:       time.Duration(raw.queued_ns), Running: time.Duration(raw.running_ns),
		}
	})
}
