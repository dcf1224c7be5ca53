package kvferry

/*
#include <kvferry.h>

int kvferryInterrupt(void *);

static kvf_status go_blocks_fill(kvf_context *context, kvf_side *blocks, uint32_t pattern, uint64_t value,
                                 uint32_t order, uintptr_t stream, kvf_transfer_options *options,
                                 kvf_transfer **transfer, kvf_error **error) {
	return kvf_blocks_fill(context, blocks, pattern, value, order, (void *)stream, options, transfer, error);
}

static kvf_status go_blocks_verify(kvf_context *context, kvf_side *blocks, uint32_t pattern, uint64_t value,
                                   uint32_t order, uintptr_t stream, kvf_scan_options *options, kvf_error **error) {
	return kvf_blocks_verify(context, blocks, pattern, value, order, (void *)stream, options, error);
}

static kvf_status go_blocks_checksum(kvf_context *context, kvf_side *blocks, uint32_t order, uintptr_t stream,
                                     kvf_scan_options *options, uint64_t *checksums, kvf_error **error) {
	return kvf_blocks_checksum(context, blocks, order, (void *)stream, options, checksums, error);
}
*/
import "C"

import "context"

// Pattern is what a fill writes, and a verify expects.
type Pattern struct {
	kind  C.uint32_t
	value C.uint64_t
}

// Constant is one byte, repeated.
func Constant(value byte) Pattern { return Pattern{C.KVF_PATTERN_CONSTANT, C.uint64_t(value)} }

// Sequence is (block + layer + offset) % 256.
func Sequence() Pattern { return Pattern{C.KVF_PATTERN_SEQUENCE, 0} }

// Random is bytes that depend on the seed and their logical coordinates alone.
func Random(seed uint64) Pattern { return Pattern{C.KVF_PATTERN_RANDOM, C.uint64_t(seed)} }

// Fill starts a transfer that fills blocks with a pattern.
func (c *Context) Fill(blocks Side, pattern Pattern, order Order, options *TransferOptions) (*Transfer, error) {
	return start(options, func(s *scope, how *C.kvf_transfer_options, made **C.kvf_transfer) C.kvf_status {
		return C.go_blocks_fill(c.raw(s), blocks.raw(s), pattern.kind, pattern.value, order.kind(), order.stream, how, made, &s.err)
	})
}

// scan makes a call that reads blocks, and stops it if ctx ends.
func scan(ctx context.Context, call func(*scope, *C.kvf_scan_options) C.kvf_status) error {
	return stoppedBy(ctx, do(func(s *scope) {
		options := C.kvf_scan_options{size: C.sizeof_kvf_scan_options}
		if ctx.Done() != nil {
			options.interrupt = C.kvf_interrupt_callback(C.kvferryInterrupt)
			options.interrupt_user_data = newUserData(ctx)
			defer kvferryForget(options.interrupt_user_data)
		}
		s.check(call(s, &options))
	}))
}

// Verify checks blocks against a pattern, and blocks until it knows. [ErrCorrupt] names the first wrong
// coordinate. If ctx ends first, the check stops, and the error matches both ctx.Err() and [ErrCancelled].
func (c *Context) Verify(ctx context.Context, blocks Side, pattern Pattern, order Order) error {
	return scan(ctx, func(s *scope, options *C.kvf_scan_options) C.kvf_status {
		return C.go_blocks_verify(c.raw(s), blocks.raw(s), pattern.kind, pattern.value, order.kind(), order.stream, options, &s.err)
	})
}

// Checksum gives one checksum for each id, and blocks until it has them, or stops as [Context.Verify] does.
// The value is the same in every layout, tier and block id.
func (c *Context) Checksum(ctx context.Context, blocks Side, order Order) ([]uint64, error) {
	var sums []uint64
	err := scan(ctx, func(s *scope, options *C.kvf_scan_options) C.kvf_status {
		sums = output[uint64](s, blocks.ids.count)
		return C.go_blocks_checksum(c.raw(s), blocks.raw(s), order.kind(), order.stream, options, (*C.uint64_t)(pinSlice(s, sums)), &s.err)
	})
	if err != nil {
		return nil, err
	}
	return sums, nil
}
