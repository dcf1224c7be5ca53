package kvferry

/*
#include <kvferry.h>

static kvf_status go_tensors_copy(kvf_context *context, kvf_tensors *tensors, size_t index, uint32_t tier,
                                  uint32_t order, uintptr_t stream, kvf_tensors **copy, kvf_error **error) {
	return kvf_tensors_copy(context, tensors, index, tier, order, (void *)stream, copy, error);
}
*/
import "C"

import "unsafe"

// Tensors is the results of an upload, numbered in the order that they were enqueued.
type Tensors handle

func newTensors(made *C.kvf_tensors) *Tensors {
	return (*Tensors)(newHandle(unsafe.Pointer(made), func() { C.kvf_tensors_free(made) }))
}

func (t *Tensors) raw(s *scope) *C.kvf_tensors { return (*C.kvf_tensors)(s.use((*handle)(t))) }

// Close frees the memory that the upload allocated, except what a buffer or a DLPack tensor still holds.
func (t *Tensors) Close() error { return (*handle)(t).close() }

// Len gives the number of tensors, or 0 once they are closed.
func (t *Tensors) Len() int {
	count, _ := get(func(s *scope) int { return int(C.kvf_tensors_count(t.raw(s))) })
	return count
}

// Tensor describes a result.
func (t *Tensors) Tensor(index int) (TensorInfo, error) {
	return get(func(s *scope) TensorInfo {
		return describeTensor(s, func(info *C.kvf_tensor_info) C.kvf_status {
			return C.kvf_tensors_describe(t.raw(s), C.size_t(index), info, &s.err)
		})
	})
}

// Find gives a result's index, or [ErrNotFound].
func (t *Tensors) Find(name string) (int, error) {
	return get(func(s *scope) int {
		var index C.size_t
		s.check(C.kvf_tensors_find(t.raw(s), s.bytes(name), C.size_t(len(name)), &index, &s.err))
		return int(index)
	})
}

// Place gives where a tensor lies. Its Buffer is a new handle, which keeps the memory until it is closed.
func (t *Tensors) Place(index int) (Placement, error) {
	return get(func(s *scope) Placement {
		var made *C.kvf_buffer
		var offset C.uint64_t
		s.check(C.kvf_tensors_buffer(t.raw(s), C.size_t(index), &made, &offset, &s.err))
		return newBuffer(made).At(uint64(offset))
	})
}

// ExportDLPack gives a new DLManagedTensorVersioned, or with legacy a DLManagedTensor. Its consumer runs
// its deleter.
func (t *Tensors) ExportDLPack(index int, legacy bool) (unsafe.Pointer, error) {
	return get(func(s *scope) (managed unsafe.Pointer) {
		s.check(C.kvf_tensors_export_dlpack(t.raw(s), C.size_t(index), flag(legacy, C.KVF_DLPACK_LEGACY), &managed, &s.err))
		return managed
	})
}

// CopyTensor copies one of tensors, with its strides, into new memory, and blocks until that is done. The
// result is a set of one.
func (c *Context) CopyTensor(tensors *Tensors, index int, tier Tier, order Order) (*Tensors, error) {
	return get(func(s *scope) *Tensors {
		var made *C.kvf_tensors
		s.check(C.go_tensors_copy(c.raw(s), tensors.raw(s), C.size_t(index), C.uint32_t(tier), order.kind(),
			order.stream, &made, &s.err))
		return newTensors(made)
	})
}
