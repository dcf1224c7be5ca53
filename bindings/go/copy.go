package kvferry

/*
#include <kvferry.h>

static kvf_status go_transfer_submit(kvf_context *context, kvf_copy *copies, size_t count, uint32_t order,
                                     uintptr_t stream, kvf_transfer_options *options, kvf_transfer **transfer,
                                     kvf_error **error) {
	return kvf_transfer_submit(context, copies, count, order, (void *)stream, options, transfer, error);
}

static kvf_status go_copy_explain(kvf_context *context, kvf_copy *copy, uint32_t order, uintptr_t stream,
                                  kvf_route_info *info, kvf_error **error) {
	return kvf_copy_explain(context, copy, order, (void *)stream, info, error);
}
*/
import "C"

import "slices"

// Copy copies the tokens of Src to those of Dst, in order.
type Copy struct {
	_ growable

	Src, Dst Side
	Cast     bool      // Converts between the two dtypes.
	Scales   []float32 // For a cast with FP8 on one side: one scale, or one for each (layer, kv) of that cache.
	Stage    uint32    // A stage can be let go or awaited alone. Lower stages go first.
	ByLayer  bool      // Gives each layer a stage of its own: the copy's layer n is stage Stage + n.
	Route    Route     // Demands a route.
}

func (c Copy) raw(s *scope) C.kvf_copy {
	return C.kvf_copy{
		size:        C.sizeof_kvf_copy,
		src:         c.Src.raw(s),
		dst:         c.Dst.raw(s),
		scales:      (*C.float)(pinSlice(s, slices.Clone(c.Scales))),
		scale_count: C.size_t(len(c.Scales)),
		flags:       flag(c.Cast, C.KVF_COPY_CAST) | flag(c.ByLayer, C.KVF_COPY_BY_LAYER),
		stage:       C.uint32_t(c.Stage),
		route:       C.uint32_t(c.Route),
	}
}

// Submit checks the copies and starts them as one transfer.
func (c *Context) Submit(copies []Copy, order Order, options *TransferOptions) (*Transfer, error) {
	return start(options, func(s *scope, how *C.kvf_transfer_options, made **C.kvf_transfer) C.kvf_status {
		raw := convertEach(copies, func(each Copy) C.kvf_copy { return each.raw(s) })
		return C.go_transfer_submit(c.raw(s), pinSlice(s, raw), C.size_t(len(raw)), order.kind(), order.stream, how, made, &s.err)
	})
}

// Copy starts one copy at once, with no options.
func (c *Context) Copy(src, dst Side) (*Transfer, error) {
	return c.Submit([]Copy{{Src: src, Dst: dst}}, Order{}, nil)
}

// RouteInfo says which route a copy would take.
type RouteInfo struct {
	_ growable

	Route    Route
	RunBytes uint64 // The longest run that is contiguous on both sides.
	Reason   string
}

// Explain says which route a copy would take, and why. Nothing is moved.
func (c *Context) Explain(planned Copy, order Order) (RouteInfo, error) {
	return get(func(s *scope) RouteInfo {
		raw, info := planned.raw(s), C.kvf_route_info{size: C.sizeof_kvf_route_info}
		s.check(C.go_copy_explain(c.raw(s), &raw, order.kind(), order.stream, &info, &s.err))
		return RouteInfo{
			Route: Route(info.route), RunBytes: uint64(info.run_bytes),
			Reason: C.GoString(&info.reason[0]),
		}
	})
}
