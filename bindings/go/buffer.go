package kvferry

/*
#include <kvferry.h>

void kvferryRelease(void *);

static kvf_status go_buffer_borrow(kvf_context *context, uintptr_t address, uint64_t bytes,
                                   kvf_borrow_options *options, kvf_buffer **buffer, kvf_error **error) {
	return kvf_buffer_borrow(context, (void *)address, bytes, options, buffer, error);
}
*/
import "C"

import (
	"runtime"
	"unsafe"
)

// AllocateOptions places new memory.
type AllocateOptions struct {
	_ growable

	Alignment uint64  // A power of two. The default is a page on the host, and 256 bytes on the GPU.
	NUMANode  *uint32 // The node to take host memory from, where the system allows binding.
	Codec     Codec   // Only for a cache in system or pinned memory.
	// BudgetBytes is the most memory that a pool with a codec takes. The default is room for any data. Under
	// a smaller budget, a block that finds no room fails alone with ErrNoRoom, and keeps what it held.
	BudgetBytes uint64
}

func (o *AllocateOptions) raw(s *scope, flags C.uint32_t) *C.kvf_allocate_options {
	o = orDefault(o)
	raw := &C.kvf_allocate_options{
		size: C.sizeof_kvf_allocate_options, alignment: C.uint64_t(o.Alignment), flags: flags,
		codec: C.uint32_t(o.Codec), budget_bytes: C.uint64_t(o.BudgetBytes),
	}
	if o.NUMANode != nil {
		node := C.uint32_t(*o.NUMANode)
		raw.numa_node = pin(s, &node)
	}
	return raw
}

// BorrowOptions describes borrowed memory.
type BorrowOptions struct {
	_ growable

	Tier     Tier // What the memory is claimed to be. The default takes it for what it is.
	ReadOnly bool
	// Register page-locks ordinary host memory while it is borrowed. It is only for a buffer.
	Register           bool
	RegisterPieceBytes uint64 // Registers this many bytes a call. The default is all at once.
	// Release runs once, on any goroutine, after the last use, unless the borrow fails. It must not wait
	// for a transfer.
	Release func()
}

// borrow makes a call that borrows memory. It runs unpin after the last use, or if the call fails.
func (o *BorrowOptions) borrow(unpin func(), call func(*C.kvf_borrow_options)) {
	o = orDefault(o)
	release := o.Release
	raw := &C.kvf_borrow_options{
		size:                 C.sizeof_kvf_borrow_options,
		tier:                 C.uint32_t(o.Tier),
		flags:                flag(o.ReadOnly, C.KVF_BORROW_READ_ONLY) | flag(o.Register, C.KVF_BORROW_REGISTER),
		register_piece_bytes: C.uint64_t(o.RegisterPieceBytes),
		release:              C.kvf_release_callback(C.kvferryRelease),
		release_user_data: newUserData(func() {
			unpin()
			if release != nil {
				release()
			}
		}),
	}
	borrowed := false
	defer func() {
		if !borrowed {
			unpin()
			kvferryForget(raw.release_user_data)
		}
	}()
	call(raw)
	borrowed = true
}

// BufferInfo describes a buffer.
type BufferInfo struct {
	_ growable

	Address  Address
	Bytes    uint64
	Tier     Tier
	Device   int32 // The GPU that holds device memory, or NoDevice.
	ReadOnly bool
}

// Buffer is bytes in system, pinned or device memory. Host buffers serve every context.
type Buffer handle

func newBuffer(made *C.kvf_buffer) *Buffer {
	return (*Buffer)(newHandle(unsafe.Pointer(made), func() { C.kvf_buffer_free(made) }))
}

// AllocateBuffer allocates system, pinned or device memory. Host memory comes zeroed.
func (c *Context) AllocateBuffer(bytes uint64, tier Tier, options *AllocateOptions) (*Buffer, error) {
	return get(func(s *scope) *Buffer {
		var made *C.kvf_buffer
		s.check(C.kvf_buffer_allocate(c.raw(s), C.uint64_t(bytes), C.uint32_t(tier), options.raw(s, 0), &made, &s.err))
		return newBuffer(made)
	})
}

// BorrowBuffer borrows memory that Go does not manage. It must stay valid until the buffer, its caches
// and their transfers are all gone, which is when options.Release runs.
func (c *Context) BorrowBuffer(address Address, bytes uint64, options *BorrowOptions) (*Buffer, error) {
	return c.borrow(address, bytes, func() {}, options)
}

// BorrowBytes borrows a slice. It stays pinned against the garbage collector until the buffer, its
// caches and their transfers are all gone.
func (c *Context) BorrowBytes(data []byte, options *BorrowOptions) (*Buffer, error) {
	pinner, first := new(runtime.Pinner), unsafe.SliceData(data)
	if len(data) > 0 {
		pinner.Pin(first)
	}
	return c.borrow(Address(unsafe.Pointer(first)), uint64(len(data)), pinner.Unpin, options)
}

func (c *Context) borrow(address Address, bytes uint64, unpin func(), options *BorrowOptions) (*Buffer, error) {
	return get(func(s *scope) *Buffer {
		var made *C.kvf_buffer
		options.borrow(unpin, func(raw *C.kvf_borrow_options) {
			s.check(C.go_buffer_borrow(c.raw(s), C.uintptr_t(address), C.uint64_t(bytes), raw, &made, &s.err))
		})
		return newBuffer(made)
	})
}

func (b *Buffer) raw(s *scope) *C.kvf_buffer { return (*C.kvf_buffer)(s.use((*handle)(b))) }

// Close lets go of the memory, which lasts as long as a cache or a transfer uses it.
func (b *Buffer) Close() error { return (*handle)(b).close() }

func (b *Buffer) describe(s *scope) *C.kvf_buffer_info {
	raw := &C.kvf_buffer_info{size: C.sizeof_kvf_buffer_info}
	s.check(C.kvf_buffer_describe(b.raw(s), raw, &s.err))
	return raw
}

func bufferInfoOf(raw *C.kvf_buffer_info) BufferInfo {
	return BufferInfo{
		Address: Address(raw.pointer), Bytes: uint64(raw.bytes), Tier: Tier(raw.tier),
		Device: int32(raw.device), ReadOnly: raw.read_only != 0,
	}
}

// Info describes the buffer.
func (b *Buffer) Info() (BufferInfo, error) {
	return get(func(s *scope) BufferInfo { return bufferInfoOf(b.describe(s)) })
}

// Bytes gives a host buffer's memory itself, not a copy. Do not use it after Close.
func (b *Buffer) Bytes() ([]byte, error) {
	return get(func(s *scope) []byte {
		raw := b.describe(s)
		s.require(Tier(raw.tier) != TierDevice, "the buffer is in device memory; copy it to a host buffer first")
		return unsafe.Slice((*byte)(raw.pointer), raw.bytes)
	})
}

// Placement is a place in a buffer.
type Placement struct {
	Buffer *Buffer
	Offset uint64
}

// At gives the place that is offset bytes into the buffer.
func (b *Buffer) At(offset uint64) Placement { return Placement{b, offset} }
