package kvferry

/*
#include <kvferry.h>

// The last three parameters of each call that starts a transfer.
#define GO_START kvf_transfer_options *options, kvf_transfer **transfer, kvf_error **error

static kvf_status go_bytes_copy(kvf_context *context, uintptr_t src, uintptr_t dst, uint64_t size, uint32_t kind,
                                uint32_t order, uintptr_t stream, GO_START) {
	return kvf_bytes_copy(context, (void *)src, (void *)dst, size, kind, order, (void *)stream, options, transfer, error);
}

static kvf_status go_bytes_memset(kvf_context *context, uintptr_t dst, uint8_t value, uint64_t size, uint32_t order,
                                  uintptr_t stream, GO_START) {
	return kvf_bytes_memset(context, (void *)dst, value, size, order, (void *)stream, options, transfer, error);
}

static kvf_status go_buffer_copy(kvf_context *context, kvf_buffer *src, uint64_t src_offset, kvf_buffer *dst,
                                 uint64_t dst_offset, uint64_t size, uint32_t order, uintptr_t stream, GO_START) {
	return kvf_buffer_copy(context, src, src_offset, dst, dst_offset, size, order, (void *)stream, options, transfer, error);
}

static kvf_status go_buffer_memset(kvf_context *context, kvf_buffer *dst, uint64_t offset, uint8_t value,
                                   uint64_t size, uint32_t order, uintptr_t stream, GO_START) {
	return kvf_buffer_memset(context, dst, offset, value, size, order, (void *)stream, options, transfer, error);
}

static kvf_status go_batch_copy(kvf_context *context, kvf_batch *batch, uintptr_t stream, GO_START) {
	return kvf_batch_copy(context, batch, KVF_ORDER_ON_STREAM, (void *)stream, options, transfer, error);
}

static kvf_status go_blocks_permute(kvf_context *context, kvf_permute *permute, uintptr_t stream, GO_START) {
	return kvf_blocks_permute(context, permute, KVF_ORDER_ON_STREAM, (void *)stream, options, transfer, error);
}
*/
import "C"

import "slices"

// Kind is the direction that a copy's addresses are checked against.
type Kind uint32

const (
	Inferred       Kind = C.KVF_KIND_INFERRED
	HostToDevice   Kind = C.KVF_KIND_HOST_TO_DEVICE
	DeviceToHost   Kind = C.KVF_KIND_DEVICE_TO_HOST
	DeviceToDevice Kind = C.KVF_KIND_DEVICE_TO_DEVICE
)

// CopyBytes copies between addresses, which must stay valid until the transfer ends.
func (c *Context) CopyBytes(src, dst Address, size uint64, kind Kind, order Order, options *TransferOptions) (*Transfer, error) {
	return start(options, func(s *scope, how *C.kvf_transfer_options, made **C.kvf_transfer) C.kvf_status {
		return C.go_bytes_copy(c.raw(s), C.uintptr_t(src), C.uintptr_t(dst), C.uint64_t(size), C.uint32_t(kind),
			order.kind(), order.stream, how, made, &s.err)
	})
}

// SetBytes sets size bytes of system, pinned or device memory to value.
func (c *Context) SetBytes(dst Address, value byte, size uint64, order Order, options *TransferOptions) (*Transfer, error) {
	return start(options, func(s *scope, how *C.kvf_transfer_options, made **C.kvf_transfer) C.kvf_status {
		return C.go_bytes_memset(c.raw(s), C.uintptr_t(dst), C.uint8_t(value), C.uint64_t(size),
			order.kind(), order.stream, how, made, &s.err)
	})
}

// CopyBuffer copies between buffers of any tiers, which the transfer keeps alive.
func (c *Context) CopyBuffer(src, dst Placement, size uint64, order Order, options *TransferOptions) (*Transfer, error) {
	return start(options, func(s *scope, how *C.kvf_transfer_options, made **C.kvf_transfer) C.kvf_status {
		return C.go_buffer_copy(c.raw(s), src.Buffer.raw(s), C.uint64_t(src.Offset), dst.Buffer.raw(s), C.uint64_t(dst.Offset),
			C.uint64_t(size), order.kind(), order.stream, how, made, &s.err)
	})
}

// SetBuffer sets size bytes of a buffer of any tier to value.
func (c *Context) SetBuffer(dst Placement, value byte, size uint64, order Order, options *TransferOptions) (*Transfer, error) {
	return start(options, func(s *scope, how *C.kvf_transfer_options, made **C.kvf_transfer) C.kvf_status {
		return C.go_buffer_memset(c.raw(s), dst.Buffer.raw(s), C.uint64_t(dst.Offset), C.uint8_t(value), C.uint64_t(size),
			order.kind(), order.stream, how, made, &s.err)
	})
}

// BatchMode is what carries out a batch.
type BatchMode uint32

const (
	BatchAuto     BatchMode = C.KVF_BATCH_MODE_AUTO
	BatchOrSingle BatchMode = C.KVF_BATCH_MODE_BATCH_OR_SINGLE
	BatchSingle   BatchMode = C.KVF_BATCH_MODE_SINGLE
	BatchOnly     BatchMode = C.KVF_BATCH_MODE_BATCH_ONLY
	BatchKernel   BatchMode = C.KVF_BATCH_MODE_KERNEL
)

// BatchTables is a batch's arrays in device or pinned memory. They are read in stream order, so they must
// stay valid until the transfer ends.
type BatchTables struct {
	_ growable

	Src, Dst, Sizes Address
	Count           uint64
}

// Batch is many copies, each from Src[i] to Dst[i].
type Batch struct {
	_ growable

	Src, Dst []Address
	Sizes    []uint64     // The size of each pair, or else PairSize gives that of all.
	Tables   *BatchTables // Stands in for the three slices.
	PairSize uint64
	Mode     BatchMode
	Kind     Kind
}

func (b Batch) raw(s *scope) *C.kvf_batch {
	raw := pin(s, &C.kvf_batch{
		size:      C.sizeof_kvf_batch,
		pair_size: C.uint64_t(b.PairSize),
		mode:      C.uint32_t(b.Mode),
		kind:      C.uint32_t(b.Kind),
	})
	if b.Tables != nil {
		s.require(len(b.Src)+len(b.Dst)+len(b.Sizes) == 0, "the batch has both Tables and slices; give one or the other")
		setAddress(&raw.src, b.Tables.Src)
		setAddress(&raw.dst, b.Tables.Dst)
		setAddress(&raw.sizes, b.Tables.Sizes)
		raw.count, raw.flags = C.size_t(b.Tables.Count), C.KVF_BATCH_ON_DEVICE
		return raw
	}
	s.require(len(b.Dst) == len(b.Src) && (len(b.Sizes) == 0 || len(b.Sizes) == len(b.Src)),
		"the batch has %d sources, %d destinations and %d sizes; give as many of each", len(b.Src), len(b.Dst), len(b.Sizes))
	raw.src, raw.dst, raw.count = pinAddresses(s, b.Src), pinAddresses(s, b.Dst), C.size_t(len(b.Src))
	raw.sizes = (*C.uint64_t)(pinSlice(s, slices.Clone(b.Sizes)))
	return raw
}

// CopyBatch queues a batch on stream. Its copies run in any order.
func (c *Context) CopyBatch(batch Batch, stream Stream, options *TransferOptions) (*Transfer, error) {
	return start(options, func(s *scope, how *C.kvf_transfer_options, made **C.kvf_transfer) C.kvf_status {
		return C.go_batch_copy(c.raw(s), batch.raw(s), C.uintptr_t(stream), how, made, &s.err)
	})
}

// Form is what the pointers in a permute's table point to.
type Form uint32

const (
	FormNHDStack       Form = C.KVF_FORM_NHD_STACK
	FormHNDStack       Form = C.KVF_FORM_HND_STACK
	FormUniversal      Form = C.KVF_FORM_UNIVERSAL
	FormNHDOperational Form = C.KVF_FORM_NHD_OPERATIONAL
	FormHNDOperational Form = C.KVF_FORM_HND_OPERATIONAL
)

// Permute is two tables of pointers to blocks, all in device or pinned memory.
type Permute struct {
	_ growable

	Src, Dst         Address
	SrcForm, DstForm Form
	Dtype            Dtype
	Geometry         Geometry
}

// Permute converts blocks from one form to another with one kernel on stream.
func (c *Context) Permute(tables Permute, stream Stream, options *TransferOptions) (*Transfer, error) {
	return start(options, func(s *scope, how *C.kvf_transfer_options, made **C.kvf_transfer) C.kvf_status {
		raw := pin(s, &C.kvf_permute{
			size:     C.sizeof_kvf_permute,
			geometry: *tables.Geometry.raw(),
			src_form: C.uint32_t(tables.SrcForm),
			dst_form: C.uint32_t(tables.DstForm),
			dtype:    C.uint32_t(tables.Dtype),
		})
		setAddress(&raw.src, tables.Src)
		setAddress(&raw.dst, tables.Dst)
		return C.go_blocks_permute(c.raw(s), raw, C.uintptr_t(stream), how, made, &s.err)
	})
}

// RoundUp gives the next multiple of 16 bytes, the kernels' widest access.
func RoundUp(size uint64) (uint64, error) {
	return get(func(s *scope) uint64 {
		var rounded C.uint64_t
		s.check(C.kvf_bytes_round_up(C.uint64_t(size), &rounded, &s.err))
		return uint64(rounded)
	})
}
