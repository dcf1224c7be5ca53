package kvferry

/*
#include <kvferry.h>

static kvf_status go_blocks_fill(kvf_context *context, kvf_side *blocks, uint32_t pattern, uint64_t value,
                                 uint32_t order, uintptr_t stream, kvf_transfer_options *options,
                                 kvf_transfer **transfer, kvf_error **error) {
	return kvf_blocks_fill(context, blocks, pattern, value, order, (void *)stream, options, transfer, error);
}

static kvf_status go_blocks_verify(kvf_context *context, kvf_side *blocks, uint32_t pattern, uint64_t value,
                                   uint32_t order, uintptr_t stream, kvf_error **error) {
	return kvf_blocks_verify(context, blocks, pattern, value, order, (void *)stream, error);
}

static kvf_status go_blocks_checksum(kvf_context *context, kvf_side *blocks, uint32_t order, uintptr_t stream,
                                     uint64_t *checksums, kvf_error **error) {
	return kvf_blocks_checksum(context, blocks, order, (void *)stream, checksums, error);
}
*/
import "C"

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

// Verify checks blocks against a pattern, and blocks until it knows. [ErrCorrupt] names the first wrong
// coordinate.
func (c *Context) Verify(blocks Side, pattern Pattern, order Order) error {
	return do(func(s *scope) {
		s.check(C.go_blocks_verify(c.raw(s), blocks.raw(s), pattern.kind, pattern.value, order.kind(), order.stream, &s.err))
	})
}

// Checksum gives one checksum for each id, and blocks until it has them. The value is the same in every
// layout, tier and block id.
func (c *Context) Checksum(blocks Side, order Order) ([]uint64, error) {
	return get(func(s *scope) []uint64 {
		sums := output[uint64](s, blocks.ids.count)
		s.check(C.go_blocks_checksum(c.raw(s), blocks.raw(s), order.kind(), order.stream, (*C.uint64_t)(pinSlice(s, sums)), &s.err))
		return sums
	})
}
