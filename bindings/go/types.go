package kvferry

/*
#include <kvferry.h>

#define GO_STREAM_LEGACY ((uintptr_t)KVF_STREAM_LEGACY)
#define GO_STREAM_PER_THREAD ((uintptr_t)KVF_STREAM_PER_THREAD)
*/
import "C"

// A struct with a field of this type can gain more: its literals need keys, and == refuses it.
type growable [0]func()

// Dtype is the type of an element.
type Dtype uint32

const (
	F16    Dtype = C.KVF_DTYPE_F16
	BF16   Dtype = C.KVF_DTYPE_BF16
	F32    Dtype = C.KVF_DTYPE_F32
	F64    Dtype = C.KVF_DTYPE_F64
	F8E4M3 Dtype = C.KVF_DTYPE_F8_E4M3
	F8E5M2 Dtype = C.KVF_DTYPE_F8_E5M2
	U8     Dtype = C.KVF_DTYPE_U8
	I8     Dtype = C.KVF_DTYPE_I8
	U16    Dtype = C.KVF_DTYPE_U16
	I16    Dtype = C.KVF_DTYPE_I16
	U32    Dtype = C.KVF_DTYPE_U32
	I32    Dtype = C.KVF_DTYPE_I32
	U64    Dtype = C.KVF_DTYPE_U64
	I64    Dtype = C.KVF_DTYPE_I64
)

// These occur only in checkpoints.
const (
	Bool       Dtype = C.KVF_DTYPE_BOOL
	C64        Dtype = C.KVF_DTYPE_C64
	F8E8M0     Dtype = C.KVF_DTYPE_F8_E8M0
	F8E4M3FNUZ Dtype = C.KVF_DTYPE_F8_E4M3FNUZ
	F8E5M2FNUZ Dtype = C.KVF_DTYPE_F8_E5M2FNUZ
	F6E2M3     Dtype = C.KVF_DTYPE_F6_E2M3
	F6E3M2     Dtype = C.KVF_DTYPE_F6_E3M2
	F4         Dtype = C.KVF_DTYPE_F4
)

// Size gives the bytes in one element, or 0 for a dtype that no cache can have.
func (d Dtype) Size() uint64 { return uint64(C.kvf_dtype_size(C.uint32_t(d))) }

// Tier is a kind of memory.
type Tier uint32

const (
	TierSystem Tier = C.KVF_TIER_SYSTEM
	TierPinned Tier = C.KVF_TIER_PINNED
	TierDevice Tier = C.KVF_TIER_DEVICE
	TierFile   Tier = C.KVF_TIER_FILE
	TierRemote Tier = C.KVF_TIER_REMOTE
)

// Codec is how a pool keeps its values.
type Codec uint32

const (
	CodecNone Codec = C.KVF_CODEC_NONE
	// CodecLossless packs them into fewer bytes, from which every bit comes back.
	CodecLossless Codec = C.KVF_CODEC_LOSSLESS
)

// Route is the way that a copy takes.
type Route uint32

const (
	// RouteAny is the planner's choice, or for a counter the sum over all routes.
	RouteAny    Route = 0
	RouteCPU    Route = C.KVF_ROUTE_CPU
	RoutePlain  Route = C.KVF_ROUTE_PLAIN
	RouteKernel Route = C.KVF_ROUTE_KERNEL
	RouteRing   Route = C.KVF_ROUTE_RING
	RouteStaged Route = C.KVF_ROUTE_STAGED
	RouteFile   Route = C.KVF_ROUTE_FILE
	RouteRemote Route = C.KVF_ROUTE_REMOTE
)

// NoDevice stands where a GPU's number would, for host memory and files.
const NoDevice = C.KVF_NO_DEVICE

// The library's limits.
const (
	MaxExtent  = C.KVF_MAX_EXTENT
	MaxStrides = C.KVF_MAX_STRIDES
	MaxBuffers = C.KVF_MAX_BUFFERS
	MaxBytes   = C.KVF_MAX_BYTES
	MaxIDs     = C.KVF_MAX_IDS
	MaxCopies  = C.KVF_MAX_COPIES
	MaxScales  = C.KVF_MAX_SCALES
	MaxNests   = C.KVF_MAX_NESTS
	MaxThreads = C.KVF_MAX_THREADS
)

// Address points to memory that Go does not manage: the GPU's, C's, or a mapping. Lend Go's own memory
// with [Context.BorrowBytes].
type Address uintptr

// Range is Count coordinates from Start.
type Range struct{ Start, Count uint64 }

func (r Range) raw() C.kvf_range {
	return C.kvf_range{start: C.uint64_t(r.Start), count: C.uint64_t(r.Count)}
}

// Stream is a CUstream or cudaStream_t. Zero is refused.
type Stream uintptr

const (
	LegacyStream Stream = C.GO_STREAM_LEGACY
	// PerThreadStream means something only after runtime.LockOSThread.
	PerThreadStream Stream = C.GO_STREAM_PER_THREAD
)

// Order says where work runs, and what it comes after. With the zero Order, it starts at once on the
// context's streams and threads.
type Order struct {
	named  C.uint32_t
	stream C.uintptr_t
}

// After runs work on the context's streams and threads, after what is now queued on stream.
func After(stream Stream) Order { return Order{C.KVF_ORDER_AFTER_STREAM, C.uintptr_t(stream)} }

// On runs work on stream, like any kernel.
func On(stream Stream) Order { return Order{C.KVF_ORDER_ON_STREAM, C.uintptr_t(stream)} }

func (o Order) kind() C.uint32_t {
	if o.named == 0 {
		return C.KVF_ORDER_NONE
	}
	return o.named
}
