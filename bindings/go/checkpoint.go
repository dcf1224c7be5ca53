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
		return newCheckpoint(made)
	})
}

// CheckpointOptions says which of a folder's files to read.
type CheckpointOptions struct {
	_ growable

	Variant string // Such as "fp16", for model.fp16.safetensors.
}

// OpenCheckpointWith is [OpenCheckpoint] with options.
func OpenCheckpointWith(path string, options *CheckpointOptions) (*Checkpoint, error) {
	return openCheckpoint([]string{path}, orDefault(options))
}

// OpenCheckpointFiles reads the headers of several safetensors files. Their order becomes that of the tensors,
// and no name may be in two of them.
func OpenCheckpointFiles(paths ...string) (*Checkpoint, error) {
	return openCheckpoint(paths, &CheckpointOptions{})
}

func openCheckpoint(paths []string, options *CheckpointOptions) (*Checkpoint, error) {
	return get(func(s *scope) *Checkpoint {
		texts := convertEach(paths, func(path string) *C.char { return s.text("path", path) })
		raw := C.kvf_checkpoint_options{
			size:    C.sizeof_kvf_checkpoint_options,
			variant: s.optionalText("options.Variant", options.Variant),
		}
		var made *C.kvf_checkpoint
		s.check(C.kvf_checkpoint_open_with(pinSlice(s, texts), C.size_t(len(texts)), &raw, &made, &s.err))
		return newCheckpoint(made)
	})
}

func newCheckpoint(made *C.kvf_checkpoint) *Checkpoint {
	return (*Checkpoint)(newHandle(unsafe.Pointer(made), func() { C.kvf_checkpoint_free(made) }))
}

func (c *Checkpoint) raw(s *scope) *C.kvf_checkpoint { return (*C.kvf_checkpoint)(s.use((*handle)(c))) }

// Close frees the index.
func (c *Checkpoint) Close() error { return (*handle)(c).close() }

// Warnings says what the open passed over or found amiss, such as a stale index. The library prints and logs
// none of it.
func (c *Checkpoint) Warnings() ([]string, error) {
	return get(func(s *scope) []string {
		raw := c.raw(s)
		return lines(func(index C.size_t) *C.char { return C.kvf_checkpoint_warning(raw, index) })
	})
}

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
