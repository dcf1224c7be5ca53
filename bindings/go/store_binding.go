package kvferry

/*
#include <kvferry.h>

static kvf_status go_binding_move(int is_put, kvf_binding *binding, uint8_t *keys, uint32_t *lengths, size_t count,
                                  int64_t *blocks, uint32_t flags, uint32_t order, uintptr_t stream,
                                  kvf_transfer_options *options, kvf_transfer **transfer, kvf_error **error) {
	return (is_put ? kvf_binding_put : kvf_binding_get)(binding, keys, lengths, count, blocks, flags, order,
	                                                    (void *)stream, options, transfer, error);
}
*/
import "C"

import (
	"context"
	"math"
	"slices"
	"unsafe"
)

const (
	MaxKeyBytes = C.KVF_MAX_KEY_BYTES // The longest key. The shortest has 1 byte.
	MaxKeys     = C.KVF_MAX_KEYS      // The most keys in one call.
)

// Binding is one space of a store's keys, with this process's caches. It keeps those and the store alive, and its
// holds and transfers outlive it.
//
// The keys of a call are in the order of their prefix. Keys and block ids are copied.
type Binding handle

func (b *Binding) raw(s *scope) *C.kvf_binding { return (*C.kvf_binding)(s.use((*handle)(b))) }

// Close frees the binding. If nothing else keeps the store open, it waits for a flush.
func (b *Binding) Close() error { return (*handle)(b).close() }

// Space gives the [SpaceInfo.ID] of its space.
func (b *Binding) Space() (string, error) {
	return get(func(s *scope) string {
		s.require(b != nil, "the binding is nil")
		return C.GoString(C.kvf_binding_space(b.raw(s)))
	})
}

// A keyList is a copy of keys as C takes them. It holds no pointers, so it needs no pinning.
type keyList struct {
	bytes   []byte
	lengths []C.uint32_t
}

func listKeys(keys [][]byte) keyList {
	// Cut to 32 bits, the length of a huge key could pass for a legal one.
	length := func(key []byte) C.uint32_t { return C.uint32_t(min(uint64(len(key)), math.MaxUint32)) }
	return keyList{slices.Concat(keys...), convertEach(keys, length)}
}

func (k keyList) raw() (*C.uint8_t, *C.uint32_t, C.size_t) {
	return (*C.uint8_t)(unsafe.SliceData(k.bytes)), unsafe.SliceData(k.lengths), C.size_t(len(k.lengths))
}

// A move is what tells the four calls that move blocks apart.
type move struct{ isPut, byLayer bool }

func (b *Binding) start(m move, keys [][]byte, blocks []int64, order Order, with *TransferOptions) (*Transfer, error) {
	return start(with, func(s *scope, how *C.kvf_transfer_options, made **C.kvf_transfer) C.kvf_status {
		s.require(len(blocks) == len(keys), "there are %d blocks for %d keys; give one for each", len(blocks), len(keys))
		bytes, lengths, count := listKeys(keys).raw()
		ids := (*C.int64_t)(pinSlice(s, slices.Clone(blocks)))
		return C.go_binding_move(C.int(flag(m.isPut, 1)), b.raw(s), bytes, lengths, count, ids,
			flag(m.byLayer, C.KVF_COPY_BY_LAYER), order.kind(), order.stream, how, made, &s.err)
	})
}

// Put stores this process's layers and heads of each block under its key. A key that is there is only touched.
//
// The transfer ends when the engine may reuse its blocks, and every process can find the parts. It is one copy, with a
// position for each key, which fails with [ErrNoRoom] if all that could be evicted is held.
func (b *Binding) Put(keys [][]byte, blocks []int64, order Order, options *TransferOptions) (*Transfer, error) {
	return b.start(move{isPut: true}, keys, blocks, order, options)
}

// PutByLayer is Put with layer n of this process's caches as stage n.
func (b *Binding) PutByLayer(keys [][]byte, blocks []int64, order Order, options *TransferOptions) (*Transfer, error) {
	return b.start(move{isPut: true, byLayer: true}, keys, blocks, order, options)
}

// Get brings each key into its block, from the nearest tier. A position fails with [ErrNotFound] for a miss, or with
// [ErrCorrupt] for a damaged key, which is dropped. The others arrive.
func (b *Binding) Get(keys [][]byte, blocks []int64, order Order, options *TransferOptions) (*Transfer, error) {
	return b.start(move{}, keys, blocks, order, options)
}

// GetByLayer is Get with layer n of this process's caches as stage n.
func (b *Binding) GetByLayer(keys [][]byte, blocks []int64, order Order, options *TransferOptions) (*Transfer, error) {
	return b.start(move{byLayer: true}, keys, blocks, order, options)
}

// Prefetch verifies keys into the memory tier: this process's layers and heads, or all if it has only layouts.
// Positions fail as those of Get do, or with [ErrNoRoom].
func (b *Binding) Prefetch(keys [][]byte, options *TransferOptions) (*Transfer, error) {
	return start(options, func(s *scope, how *C.kvf_transfer_options, made **C.kvf_transfer) C.kvf_status {
		bytes, lengths, count := listKeys(keys).raw()
		return C.kvf_binding_prefetch(b.raw(s), bytes, lengths, count, C.KVF_ORDER_NONE, nil, how, made, &s.err)
	})
}

// Match says how many leading keys are there. It never waits for the disk, and does not count as a use of them.
func (b *Binding) Match(keys [][]byte) (int, error) {
	return get(func(s *scope) int {
		bytes, lengths, count := listKeys(keys).raw()
		var matched C.size_t
		s.check(C.kvf_binding_match(b.raw(s), bytes, lengths, count, &matched, &s.err))
		return int(matched)
	})
}

// Contains likewise says whether each key is there.
func (b *Binding) Contains(keys [][]byte) ([]bool, error) {
	return get(func(s *scope) []bool {
		bytes, lengths, count := listKeys(keys).raw()
		found := make([]C.uint8_t, count)
		s.check(C.kvf_binding_contains(b.raw(s), bytes, lengths, count, pinSlice(s, found), &s.err))
		return convertEach(found, isSet)
	})
}

func isSet(flag C.uint8_t) bool { return flag != 0 }

// Remove durably removes keys, held or not, and voids their puts in flight. A key that is not there is no error. If
// ctx ends first, the work goes on.
func (b *Binding) Remove(ctx context.Context, keys [][]byte) error {
	bytes, lengths, count := listKeys(keys).raw()
	return outlast(ctx, (*handle)(b), func(s *scope, raw unsafe.Pointer) {
		s.check(C.kvf_binding_remove((*C.kvf_binding)(raw), bytes, lengths, count, &s.err))
	})
}

// Clear is Remove for all keys of the space, at a cost that does not depend on their number.
func (b *Binding) Clear(ctx context.Context) error {
	return outlast(ctx, (*handle)(b), func(s *scope, raw unsafe.Pointer) {
		s.check(C.kvf_binding_clear((*C.kvf_binding)(raw), &s.err))
	})
}
