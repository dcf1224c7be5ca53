package kvferry

// #include <kvferry.h>
import "C"

import (
	"runtime"
	"unsafe"
)

// Axis is one of a cache's six coordinates.
type Axis uint32

const (
	AxisBlock Axis = C.KVF_AXIS_BLOCK
	AxisLayer Axis = C.KVF_AXIS_LAYER
	AxisKV    Axis = C.KVF_AXIS_KV
	AxisToken Axis = C.KVF_AXIS_TOKEN
	AxisHead  Axis = C.KVF_AXIS_HEAD
	AxisDim   Axis = C.KVF_AXIS_DIM
)

// Geometry is the extent of every axis. An axis that a cache lacks has extent 1.
type Geometry struct{ Blocks, Layers, KV, Tokens, Heads, Dim uint64 }

func (g Geometry) raw() *C.kvf_geometry {
	return &C.kvf_geometry{
		blocks: C.uint64_t(g.Blocks), layers: C.uint64_t(g.Layers), kv: C.uint64_t(g.KV),
		tokens: C.uint64_t(g.Tokens), heads: C.uint64_t(g.Heads), dim: C.uint64_t(g.Dim),
	}
}

func geometryOf(g C.kvf_geometry) Geometry {
	return Geometry{uint64(g.blocks), uint64(g.layers), uint64(g.kv), uint64(g.tokens), uint64(g.heads), uint64(g.dim)}
}

// Stride is one axis of a layout, or one part of a split axis.
type Stride struct {
	Axis   Axis
	Extent uint64
	Bytes  uint64 // 0 for an axis that chooses a buffer.
}

// LayoutInfo describes a layout.
type LayoutInfo struct {
	_ growable

	Dtype       Dtype
	Geometry    Geometry
	BufferCount uint64   // How many buffers a cache of this layout has.
	BufferBytes uint64   // The least size of each.
	BlockBytes  uint64   // The payload of one block, without padding.
	Strides     []Stride // Outermost first.
	BufferAxes  uint32   // How many of the first strides choose a buffer.
}

// Layout is a dtype and a list of axes with extents and strides. It holds no memory, so it may be left
// to the garbage collector.
type Layout handle

func newLayout(made *C.kvf_layout) *Layout {
	layout := (*Layout)(newHandle(unsafe.Pointer(made), func() { C.kvf_layout_free(made) }))
	runtime.SetFinalizer(layout, (*Layout).Close)
	return layout
}

// ParseLayout makes a layout from an axis string, such as "layer / kv block token head dim", or from a
// preset, such as "universal".
func ParseLayout(axes string, dtype Dtype, geometry Geometry) (*Layout, error) {
	return get(func(s *scope) *Layout {
		var made *C.kvf_layout
		s.check(C.kvf_layout_parse(s.text("axes", axes), C.uint32_t(dtype), geometry.raw(), &made, &s.err))
		return newLayout(made)
	})
}

// NewLayout makes a layout from its axes, outermost first. The first bufferAxes choose among separate
// buffers.
func NewLayout(strides []Stride, bufferAxes uint32, dtype Dtype) (*Layout, error) {
	return get(func(s *scope) *Layout {
		raw := convertEach(strides, func(stride Stride) C.kvf_stride {
			return C.kvf_stride{axis: C.uint64_t(stride.Axis), extent: C.uint64_t(stride.Extent), bytes: C.uint64_t(stride.Bytes)}
		})
		var made *C.kvf_layout
		s.check(C.kvf_layout_create(pinSlice(s, raw), C.size_t(len(raw)), C.uint32_t(bufferAxes), C.uint32_t(dtype), &made, &s.err))
		return newLayout(made)
	})
}

func (l *Layout) raw(s *scope) *C.kvf_layout { return (*C.kvf_layout)(s.use((*handle)(l))) }

// Close frees the layout.
func (l *Layout) Close() error { return (*handle)(l).close() }

// Info describes the layout.
func (l *Layout) Info() (LayoutInfo, error) {
	return get(func(s *scope) LayoutInfo {
		raw := C.kvf_layout_info{size: C.sizeof_kvf_layout_info}
		s.check(C.kvf_layout_describe(l.raw(s), &raw, &s.err))
		return LayoutInfo{
			Geometry:    geometryOf(raw.geometry),
			Dtype:       Dtype(raw.dtype),
			BufferCount: uint64(raw.buffer_count),
			BufferBytes: uint64(raw.buffer_bytes),
			BlockBytes:  uint64(raw.block_bytes),
			Strides: convertEach(raw.strides[:raw.stride_count], func(stride C.kvf_stride) Stride {
				return Stride{Axis(stride.axis), uint64(stride.extent), uint64(stride.bytes)}
			}),
			BufferAxes: uint32(raw.buffer_axes),
		}
	})
}

// Locate gives the buffer and the byte offset at which a (block, layer, kv) region starts.
func (l *Layout) Locate(block, layer, kv uint64) (buffer, offset uint64, err error) {
	err = do(func(s *scope) {
		s.check(C.kvf_layout_locate(l.raw(s), C.uint64_t(block), C.uint64_t(layer), C.uint64_t(kv),
			(*C.uint64_t)(&buffer), (*C.uint64_t)(&offset), &s.err))
	})
	return buffer, offset, err
}

// String gives the axis string with its extents, or nothing once the layout is closed.
func (l *Layout) String() string {
	text, _ := get(func(s *scope) string {
		raw := l.raw(s)
		room := make([]C.char, C.kvf_layout_format(raw, nil, 0)+1)
		C.kvf_layout_format(raw, &room[0], C.size_t(len(room)))
		return C.GoString(&room[0])
	})
	return text
}
