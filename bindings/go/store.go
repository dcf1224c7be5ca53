package kvferry

// #include <kvferry.h>
import "C"

import (
	"context"
	"errors"
	"unsafe"
)

// KeepBudget, as a budget of [Context.OpenStore], keeps the store's own, which for a new store is 0.
const KeepBudget uint64 = C.KVF_KEEP_BUDGET

// Store is a folder of KV blocks under keys, and the memory that all its processes share. Bindings, holds and
// transfers keep it open in this process until they are gone too.
type Store handle

// StoreOptions says how to open a store.
type StoreOptions struct {
	_ growable

	NoCodec bool // Keeps what this process puts as it is, and not packed with CodecLossless. It reads both kinds.
	Repair  bool // Opens a store whose index is damaged, with what can be saved of it.
}

// OpenStore opens the store in folder, or makes one if that is new or empty. The context logs its warnings.
//
// A budget of 0 turns its tier off, and with [KeepBudget] for both the store must exist. Smaller budgets than before
// keep the most useful keys. While other processes have the store open, theirs stand.
func (c *Context) OpenStore(folder string, memoryBytes, diskBytes uint64, options *StoreOptions) (*Store, error) {
	return get(func(s *scope) *Store {
		options := orDefault(options)
		raw := C.kvf_store_options{
			size:  C.sizeof_kvf_store_options,
			flags: flag(options.NoCodec, C.KVF_STORE_NO_CODEC) | flag(options.Repair, C.KVF_STORE_REPAIR),
		}
		var made *C.kvf_store
		s.check(C.kvf_store_open(c.raw(s), s.text("folder", folder), C.uint64_t(memoryBytes), C.uint64_t(diskBytes),
			&raw, &made, &s.err))
		return (*Store)(newHandle(unsafe.Pointer(made), func() { C.kvf_store_free(made) }))
	})
}

func (t *Store) raw(s *scope) *C.kvf_store { return (*C.kvf_store)(s.use((*handle)(t))) }

// Warnings says what the open did otherwise than it was asked, or had to drop. The context has logged the same.
func (t *Store) Warnings() ([]string, error) {
	return get(func(s *scope) []string {
		raw := t.raw(s)
		return lines(func(index C.size_t) *C.char { return C.kvf_store_warning(raw, index) })
	})
}

// Member is one of the caches that a space has under each key, as this process has it.
type Member struct {
	_ growable

	Name  string // Tells it from the space's other caches.
	Cache *Cache // In host or GPU memory, to put blocks from and get them into.
	// Layout, in place of Cache, gives only the dtype and the geometry, for a process such as a scheduler.
	Layout *Layout
	// Its layers are those from FirstLayer on, of the model's TotalLayers. By default it has them all.
	FirstLayer, TotalLayers uint64
	// Likewise for its heads.
	FirstHead, TotalHeads uint64
}

func (m Member) raw(s *scope) C.kvf_member {
	return C.kvf_member{
		size:         C.sizeof_kvf_member,
		name:         s.text("a member's Name", m.Name),
		cache:        m.Cache.raw(s),
		layout:       m.Layout.raw(s),
		first_layer:  C.uint64_t(m.FirstLayer),
		total_layers: C.uint64_t(m.TotalLayers),
		first_head:   C.uint64_t(m.FirstHead),
		total_heads:  C.uint64_t(m.TotalHeads),
	}
}

// BindOptions tunes a binding.
type BindOptions struct {
	_ growable

	Context *Context // Whose GPU and threads move the blocks. The default is the store's.
	// NoPrefix says that the keys of a call are no prefix, as for a sliding window or Mamba's state. Each is then held
	// and evicted on its own.
	NoPrefix bool
}

// Bind gives the keys of one model. The identity names all that the values depend on, such as the weights.
//
// It and the members' names, dtypes and whole geometry make the space. Layouts, shards and the members' order do not.
// The first bind of a cache on a GPU pins the memory tier, and any other is cheap.
func (t *Store) Bind(identity string, members []Member, options *BindOptions) (*Binding, error) {
	return get(func(s *scope) *Binding {
		options := orDefault(options)
		raw := C.kvf_bind_options{
			size:    C.sizeof_kvf_bind_options,
			context: options.Context.raw(s),
			flags:   flag(options.NoPrefix, C.KVF_BIND_NO_PREFIX),
		}
		listed := convertEach(members, func(each Member) C.kvf_member { return each.raw(s) })
		var made *C.kvf_binding
		s.check(C.kvf_store_bind(t.raw(s), s.text("identity", identity), pinSlice(s, listed), C.size_t(len(listed)),
			&raw, &made, &s.err))
		return (*Binding)(newHandle(unsafe.Pointer(made), func() { C.kvf_binding_free(made) }))
	})
}

// Flush makes what any process has put last through a power cut. It does not wait for puts in flight. It fails with
// [ErrIO] if the disk does, and with [ErrTimeout] once that has been stalled for 10 seconds. If ctx ends first, the
// flush goes on.
func (t *Store) Flush(ctx context.Context) error {
	return outlast(ctx, (*handle)(t), func(s *scope, raw unsafe.Pointer) {
		s.check(C.kvf_store_flush((*C.kvf_store)(raw), &s.err))
	})
}

// Clear durably removes all keys of the space with this [SpaceInfo.ID]. If ctx ends first, the work goes on.
func (t *Store) Clear(ctx context.Context, space string) error {
	return outlast(ctx, (*handle)(t), func(s *scope, raw unsafe.Pointer) {
		s.check(C.kvf_store_clear((*C.kvf_store)(raw), s.text("space", space), &s.err))
	})
}

// ClearAll is Clear for every space.
func (t *Store) ClearAll(ctx context.Context) error {
	return outlast(ctx, (*handle)(t), func(s *scope, raw unsafe.Pointer) {
		s.check(C.kvf_store_clear((*C.kvf_store)(raw), nil, &s.err))
	})
}

// Close flushes, and its error says whether the blocks are safe. The handle is closed either way.
func (t *Store) Close() error {
	if t == nil {
		return nil
	}
	defer (*handle)(t).close()
	if err := t.Flush(context.Background()); !errors.Is(err, ErrClosed) {
		return err
	}
	return nil
}
