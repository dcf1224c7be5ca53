package kvferry

/*
#include <kvferry.h>

static kvf_status go_tensor_stream_next(kvf_tensor_stream *tensor_stream, uintptr_t *streams, size_t stream_count,
                                        uint64_t timeout_ns, kvf_tensors **tensors, kvf_error **error) {
	return kvf_tensor_stream_next(tensor_stream, (void **)streams, stream_count, timeout_ns, tensors, error);
}
*/
import "C"

import (
	"context"
	"io"
	"unsafe"
)

// TensorStream is the entries of an upload, which come one by one while the next are being read.
type TensorStream handle

// TensorStreamOptions tunes a stream.
type TensorStreamOptions struct {
	_ growable

	Tier Tier // The default is the context's GPU if it has one.
	// WindowBytes is the most memory for staging and for tensors that the caller has not kept. The default is 1 GiB.
	// A larger tensor still comes, alone.
	WindowBytes uint64
	// KeepOrder gives the tensors in the order that they were enqueued, and not in that of the files and their bytes.
	KeepOrder bool
	// These are as in [UploadOptions].
	ReleasePageCache, BypassPageCache bool
}

// Stream starts to read the batch, in place of Finish, and does not wait. No entry may have a destination.
func (u *Upload) Stream(options *TensorStreamOptions) (*TensorStream, error) {
	return get(func(s *scope) *TensorStream {
		options := orDefault(options)
		flags := pageCacheFlags(options.ReleasePageCache, options.BypassPageCache)
		raw := C.kvf_tensor_stream_options{
			size:         C.sizeof_kvf_tensor_stream_options,
			tier:         C.uint32_t(options.Tier),
			flags:        flags | flag(options.KeepOrder, C.KVF_UPLOAD_KEEP_ORDER),
			window_bytes: C.uint64_t(options.WindowBytes),
		}
		var made *C.kvf_tensor_stream
		s.check(C.kvf_upload_stream(u.raw(s), &raw, &made, &s.err))
		return (*TensorStream)(newHandle(unsafe.Pointer(made), func() { C.kvf_tensor_stream_free(made) }))
	})
}

func (t *TensorStream) raw(s *scope) *C.kvf_tensor_stream {
	return (*C.kvf_tensor_stream)(s.use((*handle)(t)))
}

// Close stops the reads. The tensors that the stream gave stay valid.
func (t *TensorStream) Close() error { return (*handle)(t).close() }

// Next waits for the next tensor, and gives a set of that one, which is valid until the caller closes it. After the
// last, the error is [io.EOF].
//
// The memory of tensors that were closed before this call is written again only after the work now queued on streams.
//
// Once ctx has ended, the error matches both ctx.Err() and [ErrTimeout], and the stream goes on. After a failure it
// reads no more, and repeats the error.
func (t *TensorStream) Next(ctx context.Context, streams ...Stream) (*Tensors, error) {
	// Otherwise a loop that is slower than the reads would never see the end of its context.
	if ctx.Err() != nil {
		return nil, gaveUp(ctx)
	}
	raw := convertEach(streams, func(stream Stream) C.uintptr_t { return C.uintptr_t(stream) })
	var made *C.kvf_tensors
	// Not await: whatever its timeout, the call may allocate or free GPU memory, which can take long.
	err := retry(ctx, func() error {
		return do(func(s *scope) {
			timeout := C.uint64_t(nextSlice(ctx))
			s.check(C.go_tensor_stream_next(t.raw(s), pinSlice(s, raw), C.size_t(len(raw)), timeout, &made, &s.err))
		})
	})
	if err != nil {
		return nil, err
	}
	if made == nil {
		return nil, io.EOF
	}
	return newTensors(made), nil
}

// All calls Next for a range loop, which needs Go 1.23. An error is the last thing that it yields.
//
//	for tensors, err := range stream.All(ctx) {
//
// It closes each set when the loop's body ends, and the stream when the loop does. To keep a tensor's memory, call
// [Tensors.Place].
func (t *TensorStream) All(ctx context.Context, streams ...Stream) func(yield func(*Tensors, error) bool) {
	return func(yield func(*Tensors, error) bool) {
		defer t.Close()
		lend := func(tensors *Tensors, err error) bool {
			defer tensors.Close()
			return yield(tensors, err)
		}
		for {
			tensors, err := t.Next(ctx, streams...)
			if err == io.EOF || !lend(tensors, err) || err != nil {
				return
			}
		}
	}
}
