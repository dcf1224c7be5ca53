package kvferry

// #include <kvferry.h>
import "C"

import (
	"runtime"
	"unsafe"
)

// HoldOptions tunes a hold.
type HoldOptions struct {
	_ growable

	// InMemory also keeps the keys in the memory tier: those that are there now, and those that a prefetch or a get
	// brings.
	InMemory bool
}

// Hold keeps keys from being evicted until it is closed, or its process ends. They can still be removed. One that is
// left to the garbage collector is closed by it, so defer its Close to keep it.
type Hold struct {
	handle      handle
	keys, count int
}

// Hold holds the leading keys that are there, or under [BindOptions.NoPrefix] all that are. It never waits for the
// disk.
func (b *Binding) Hold(keys [][]byte, options *HoldOptions) (*Hold, error) {
	return get(func(s *scope) *Hold {
		bytes, lengths, count := listKeys(keys).raw()
		flags := flag(orDefault(options).InMemory, C.KVF_HOLD_IN_MEMORY)
		var made *C.kvf_hold
		s.check(C.kvf_binding_hold(b.raw(s), bytes, lengths, count, flags, &made, &s.err))
		hold := &Hold{handle: handle{pointer: unsafe.Pointer(made), free: func() { C.kvf_hold_free(made) }}}
		// The last user of a store waits for a flush, which must not hold up the program's other finalizers.
		runtime.SetFinalizer(hold, func(forgotten *Hold) { go forgotten.Close() })
		s.check(C.kvf_hold_count(hold.raw(s), &count, &s.err))
		hold.keys, hold.count = len(keys), int(count)
		return hold
	})
}

func (h *Hold) owner() *handle {
	if h == nil {
		return nil
	}
	return &h.handle
}

func (h *Hold) raw(s *scope) *C.kvf_hold { return (*C.kvf_hold)(s.use(h.owner())) }

// Close lets the keys be evicted. A get in flight keeps its own. If nothing else keeps the store open, it waits for a
// flush.
func (h *Hold) Close() error { return h.owner().close() }

// Count says how many leading keys it was able to hold. That never changes.
func (h *Hold) Count() int { return orDefault(h).count }

// CountInMemory says how many leading keys a get would now find in memory. Under [HoldOptions.InMemory], they stay
// there.
func (h *Hold) CountInMemory() (int, error) {
	return get(func(s *scope) int {
		var count C.size_t
		s.check(C.kvf_hold_count_in_memory(h.raw(s), &count, &s.err))
		return int(count)
	})
}

// Held says for each key whether it is held. Under [BindOptions.NoPrefix], those after a miss are held too.
func (h *Hold) Held() ([]bool, error) {
	return get(func(s *scope) []bool {
		held := make([]C.uint8_t, orDefault(h).keys)
		s.check(C.kvf_hold_list(h.raw(s), pinSlice(s, held), C.size_t(len(held)), &s.err))
		return convertEach(held, isSet)
	})
}
