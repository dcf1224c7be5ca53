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
	KeepScales bool // As FloatsOnly, but also loads a tensor that is named as a scale, such as input_scale, as stored.
}

func (c Cast) flags() C.uint32_t {
	return flag(c.FloatsOnly, C.KVF_ENTRY_FLOATS_ONLY) | flag(c.KeepScales, C.KVF_ENTRY_KEEP_SCALES)
}

// Shard is part number Rank of Ranks equal parts of the dimension Axis, which must divide.
type Shard struct {
	_ growable

	Axis, Rank, Ranks int
}

// Entry is one tensor to load, or one slice of it. The view applies first, then the ranges and steps, then the
// shard.
type Entry struct {
	_ growable

	Name       string
	ResultName string  // The default is Name.
	Ranges     []Range // Ranges of the leading dimensions. The other dimensions are whole.
	Cast       Cast
	Into       Placement // The destination. By default the library allocates it.
	Strides    []uint64  // The destination's stride in bytes for every dimension. The default is dense.

	// View is the shape to see the stored elements in, which must have as many. Nil is the stored shape, and an
	// empty slice a scalar's.
	View []uint64
	// Steps takes every so many indices of the leading dimensions, from the start of the range.
	Steps []uint64
	Shard *Shard
	// Scale names a tensor of the checkpoint to multiply by as Cast widens FP8. It has one value, one a row, or one
	// a block.
	Scale string
	// ScaleBlock is the block that shares one value of the scale, in the stored tensor's last dimensions. By default
	// the two shapes imply it.
	ScaleBlock []uint64
}

func pinNumbers(s *scope, numbers []uint64) *C.uint64_t {
	return (*C.uint64_t)(pinSlice(s, slices.Clone(numbers)))
}

// Enqueue checks an entry and adds it. A refused entry leaves the batch as it was.
func (u *Upload) Enqueue(entry Entry) error {
	return do(func(s *scope) {
		raw := C.kvf_upload_entry{
			size:              C.sizeof_kvf_upload_entry,
			name:              s.bytes(entry.Name),
			name_length:       C.size_t(len(entry.Name)),
			ranges:            pinSlice(s, convertEach(entry.Ranges, Range.raw)),
			range_count:       C.size_t(len(entry.Ranges)),
			dtype:             C.uint32_t(entry.Cast.Dtype),
			flags:             entry.Cast.flags(),
			buffer:            entry.Into.Buffer.raw(s),
			offset:            C.uint64_t(entry.Into.Offset),
			strides:           pinNumbers(s, entry.Strides),
			stride_count:      C.size_t(len(entry.Strides)),
			view_count:        C.size_t(len(entry.View)),
			steps:             pinNumbers(s, entry.Steps),
			step_count:        C.size_t(len(entry.Steps)),
			scale_block:       pinNumbers(s, entry.ScaleBlock),
			scale_block_count: C.size_t(len(entry.ScaleBlock)),
		}
		if entry.ResultName != "" {
			raw.result_name, raw.result_name_length = s.bytes(entry.ResultName), C.size_t(len(entry.ResultName))
		}
		if entry.View != nil {
			// One spare extent gives a scalar's view an address, since NULL would be no view.
			raw.view = pinNumbers(s, append(slices.Clip(entry.View), 0))
		}
		if shard := entry.Shard; shard != nil {
			// C would read all zeros as no shard, and a negative number as a huge one.
			s.require(shard.Ranks >= 1, "Shard.Ranks is %d; it must be 1 or more", shard.Ranks)
			s.require(shard.Axis >= 0 && shard.Rank >= 0,
				"Shard.Axis is %d and Shard.Rank is %d; neither may be negative", shard.Axis, shard.Rank)
			raw.shard_axis = C.size_t(shard.Axis)
			raw.shard_rank, raw.shard_ranks = C.uint64_t(shard.Rank), C.uint64_t(shard.Ranks)
		}
		if entry.Scale != "" {
			raw.scale_name, raw.scale_name_length = s.bytes(entry.Scale), C.size_t(len(entry.Scale))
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
	ReleasePageCache bool // Drops the files from the page cache as they are read, and bypasses it for what it lacks.
	// BypassPageCache reads what the page cache lacks with direct I/O. By default reads fill it, so that ranks read
	// the disk once.
	BypassPageCache bool
	// Progress runs on the goroutine that called Finish, about every 50 ms.
	Progress func(doneBytes, totalBytes uint64)
}

func pageCacheFlags(release, bypass bool) C.uint32_t {
	return flag(release, C.KVF_UPLOAD_RELEASE_PAGE_CACHE) | flag(bypass, C.KVF_UPLOAD_BYPASS_PAGE_CACHE)
}

// Finish loads the batch, once, and blocks until every byte has arrived or nothing more will be written.
// If ctx ends first, the load stops, and the error matches both ctx.Err() and [ErrCancelled].
func (u *Upload) Finish(ctx context.Context, order Order, options *UploadOptions) (*Tensors, error) {
	tensors, err := get(func(s *scope) *Tensors {
		options := orDefault(options)
		raw := C.kvf_upload_options{
			size:     C.sizeof_kvf_upload_options,
			tier:     C.uint32_t(options.Tier),
			flags:    pageCacheFlags(options.ReleasePageCache, options.BypassPageCache),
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
		return newTensors(made)
	})
	return tensors, stoppedBy(ctx, err)
}

// Cancel makes Finish, now or later, stop soon with [ErrCancelled].
func (u *Upload) Cancel() error {
	return do(func(s *scope) { s.check(C.kvf_upload_cancel(u.raw(s), &s.err)) })
}
