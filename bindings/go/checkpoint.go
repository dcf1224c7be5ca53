package kvferry

// #include <kvferry.h>
import "C"

import (
	"slices"
	"unsafe"
)

// The limits of a checkpoint.
const (
	MaxHeaderBytes = C.KVF_MAX_HEADER_BYTES
	MaxNesting     = C.KVF_MAX_NESTING
	MaxTensors     = C.KVF_MAX_TENSORS
	MaxRank        = C.KVF_MAX_RANK
	MaxShards      = C.KVF_MAX_SHARDS
)

// TensorInfo describes a stored or a loaded tensor.
type TensorInfo struct {
	_ growable

	Name      string
	Dtype     Dtype
	DtypeName string // As safetensors spells it, such as "BF16".
	Shape     []uint64
	Bytes     uint64
	Address   Address  // A loaded tensor's first element.
	Strides   []uint64 // A loaded tensor's strides in bytes. F4 and F6 are dense, and have none.
	Tier      Tier
	Device    int32
}

func stringOf(text C.kvf_text) string {
	return string(unsafe.Slice((*byte)(unsafe.Pointer(text.data)), text.length))
}

func describeTensor(s *scope, call func(*C.kvf_tensor_info) C.kvf_status) TensorInfo {
	raw := &C.kvf_tensor_info{size: C.sizeof_kvf_tensor_info}
	s.check(call(raw))
	list := func(items **C.uint64_t) []uint64 {
		if raw.rank == 0 || *items == nil {
			return nil
		}
		return slices.Clone(unsafe.Slice((*uint64)(*items), raw.rank))
	}
	return TensorInfo{
		Name:      stringOf(raw.name),
		Dtype:     Dtype(raw.dtype),
		DtypeName: C.GoString(raw.dtype_name),
		Shape:     list(&raw.shape),
		Bytes:     uint64(raw.bytes),
		Address:   Address(raw.pointer),
		Strides:   list(&raw.strides),
		Tier:      Tier(raw.tier),
		Device:    int32(raw.device),
	}
}

// Checkpoint is a validated index of safetensors files.
type Checkpoint handle

// OpenCheckpoint reads the headers of a .safetensors file, of the shards that an index names, or of a
// model's folder.
func OpenCheckpoint(path string) (*Checkpoint, error) {
	return get(func(s *scope) *Checkpoint {
		var made *C.kvf_checkpoint
		s.check(C.kvf_checkpoint_open(s.text("path", path), &made, &s.err))
		return (*Checkpoint)(newHandle(unsafe.Pointer(made), func() { C.kvf_checkpoint_free(made) }))
	})
}

func (c *Checkpoint) raw(s *scope) *C.kvf_checkpoint { return (*C.kvf_checkpoint)(s.use((*handle)(c))) }

// Close frees the index.
func (c *Checkpoint) Close() error { return (*handle)(c).close() }

// Len gives the number of tensors, or 0 once the checkpoint is closed.
func (c *Checkpoint) Len() int {
	count, _ := get(func(s *scope) int { return int(C.kvf_checkpoint_count(c.raw(s))) })
	return count
}

// Tensor describes a tensor. They are numbered in the order of the files and of the bytes in them.
func (c *Checkpoint) Tensor(index int) (TensorInfo, error) {
	return get(func(s *scope) TensorInfo {
		return describeTensor(s, func(info *C.kvf_tensor_info) C.kvf_status {
			return C.kvf_checkpoint_describe(c.raw(s), C.size_t(index), info, &s.err)
		})
	})
}

// Find gives a tensor's index, or [ErrNotFound].
func (c *Checkpoint) Find(name string) (int, error) {
	return get(func(s *scope) int {
		var index C.size_t
		s.check(C.kvf_checkpoint_find(c.raw(s), s.bytes(name), C.size_t(len(name)), &index, &s.err))
		return int(index)
	})
}

// Metadata gives the files' "__metadata__".
func (c *Checkpoint) Metadata() (map[string]string, error) {
	return get(func(s *scope) map[string]string {
		raw, pairs := c.raw(s), map[string]string{}
		for index := range C.kvf_checkpoint_metadata_count(raw) {
			var key, value C.kvf_text
			s.check(C.kvf_checkpoint_metadata(raw, index, &key, &value, &s.err))
			pairs[stringOf(key)] = stringOf(value)
		}
		return pairs
	})
}

// Tensors is the results of an upload, numbered in the order that they were enqueued.
type Tensors handle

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
