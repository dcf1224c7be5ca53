package kvferry

/*
#include <kvferry.h>

int kvferryProgress(void *, uint64_t, uint64_t);

static kvf_status go_upload_finish(kvf_upload *upload, uint32_t order, uintptr_t stream,
                                   kvf_upload_options *options, kvf_tensors **tensors, kvf_error **error) {
	return kvf_upload_finish(upload, order, (void *)stream, options, tensors, error);
}
*/
import "C"

import (
	"context"
	"slices"
	"unsafe"
)

// Upload is a batch of tensors to load from one checkpoint.
type Upload handle

// NewUpload makes an empty batch, which will use the context's threads and staging.
func (c *Context) NewUpload(checkpoint *Checkpoint) (*Upload, error) {
	return get(func(s *scope) *Upload {
		var made *C.kvf_upload
		s.check(C.kvf_upload_create(c.raw(s), checkpoint.raw(s), &made, &s.err))
		return (*Upload)(newHandle(unsafe.Pointer(made), func() { C.kvf_upload_free(made) }))
	})
}

func (u *Upload) raw(s *scope) *C.kvf_upload { return (*C.kvf_upload)(s.use((*handle)(u))) }

// Close frees the batch, but not its results.
func (u *Upload) Close() error { return (*handle)(u).close() }

// Cast is the dtype to load tensors as. The zero Cast loads them as they are stored.
type Cast struct {
	_ growable

	Dtype      Dtype
	FloatsOnly bool // Converts F16, BF16 and F32, and loads any other tensor as stored instead of refusing it.
}

func (c Cast) flags() C.uint32_t { return flag(c.FloatsOnly, C.KVF_ENTRY_FLOATS_ONLY) }

// Entry is one tensor to load, or one slice of it.
type Entry struct {
	_ growable

	Name       string
	ResultName string  // The default is Name.
	Ranges     []Range // Ranges of the leading dimensions. The other dimensions are whole.
	Cast       Cast
	Into       Placement // The destination. By default the library allocates it.
	Strides    []uint64  // The destination's stride in bytes for every dimension. The default is dense.
}

// Enqueue checks an entry and adds it. A refused entry leaves the batch as it was.
func (u *Upload) Enqueue(entry Entry) error {
	return do(func(s *scope) {
		raw := C.kvf_upload_entry{
			size:         C.sizeof_kvf_upload_entry,
			name:         s.bytes(entry.Name),
			name_length:  C.size_t(len(entry.Name)),
			ranges:       pinSlice(s, convertEach(entry.Ranges, Range.raw)),
			range_count:  C.size_t(len(entry.Ranges)),
			dtype:        C.uint32_t(entry.Cast.Dtype),
			flags:        entry.Cast.flags(),
			buffer:       entry.Into.Buffer.raw(s),
			offset:       C.uint64_t(entry.Into.Offset),
			strides:      (*C.uint64_t)(pinSlice(s, slices.Clone(entry.Strides))),
			stride_count: C.size_t(len(entry.Strides)),
		}
		if entry.ResultName != "" {
			raw.result_name, raw.result_name_length = s.bytes(entry.ResultName), C.size_t(len(entry.ResultName))
		}
		s.check(C.kvf_upload_enqueue(u.raw(s), &raw, &s.err))
	})
}

// EnqueueAll adds every tensor, whole and under its own name, or none if one is refused.
func (u *Upload) EnqueueAll(cast Cast) error {
	return do(func(s *scope) {
		s.check(C.kvf_upload_enqueue_all(u.raw(s), C.uint32_t(cast.Dtype), cast.flags(), &s.err))
	})
}

// UploadOptions tunes a load.
type UploadOptions struct {
	_ growable

	Tier             Tier // For entries with no destination. The default is the context's GPU if it has one.
	ReleasePageCache bool
	// Progress runs on the goroutine that called Finish, about every 50 ms.
	Progress func(doneBytes, totalBytes uint64)
}

// Finish loads the batch, once, and blocks until every byte has arrived or nothing more will be written.
// If ctx ends first, the load stops, and the error matches both ctx.Err() and [ErrCancelled].
func (u *Upload) Finish(ctx context.Context, order Order, options *UploadOptions) (*Tensors, error) {
	tensors, err := get(func(s *scope) *Tensors {
		options := orDefault(options)
		raw := C.kvf_upload_options{
			size:     C.sizeof_kvf_upload_options,
			tier:     C.uint32_t(options.Tier),
			flags:    flag(options.ReleasePageCache, C.KVF_UPLOAD_RELEASE_PAGE_CACHE),
			progress: C.kvf_progress_callback(C.kvferryProgress),
			progress_user_data: newUserData(func(done, total uint64) bool {
				if options.Progress != nil {
					options.Progress(done, total)
				}
				return ctx.Err() == nil
			}),
		}
		defer kvferryForget(raw.progress_user_data)
		var made *C.kvf_tensors
		s.check(C.go_upload_finish(u.raw(s), order.kind(), order.stream, &raw, &made, &s.err))
		return (*Tensors)(newHandle(unsafe.Pointer(made), func() { C.kvf_tensors_free(made) }))
	})
	return tensors, stoppedBy(ctx, err)
}

// Cancel makes Finish, now or later, stop soon with [ErrCancelled].
func (u *Upload) Cancel() error {
	return do(func(s *scope) { s.check(C.kvf_upload_cancel(u.raw(s), &s.err)) })
}
