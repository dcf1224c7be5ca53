package kvferry

// #include <kvferry.h>
import "C"

import "unsafe"

// KeyEventKind is what became of a key. Later releases may add values.
type KeyEventKind uint32

const (
	KeyStored  KeyEventKind = C.KVF_KEY_STORED  // Its last part came.
	KeyEvicted KeyEventKind = C.KVF_KEY_EVICTED // It left its last tier, or was removed or found damaged.
	KeyCleared KeyEventKind = C.KVF_KEY_CLEARED // The whole space was cleared. The event has no key.
)

// KeyEvent is one change to the keys of a space.
type KeyEvent struct {
	Kind KeyEventKind
	Key  []byte
}

// Feed is the changes to a space's keys since a cursor.
type Feed struct {
	_ growable

	Events     []KeyEvent // Oldest first. If they fill the capacity, there may be more.
	Cursor     uint64     // Where the next call goes on.
	HasDropped bool       // Changes since the given cursor are lost, and some of them may have been this space's.
}

// Feed lists what any process stored or evicted in this space since cursor, up to capacity events. It does not wait.
// Cursor 0 is when the first of the present processes opened the store.
func (b *Binding) Feed(cursor uint64, capacity int) (Feed, error) {
	return get(func(s *scope) Feed {
		raw, info := output[C.kvf_key_event](s, capacity), C.kvf_feed_info{size: C.sizeof_kvf_feed_info}
		s.check(C.kvf_binding_feed(b.raw(s), C.uint64_t(cursor), pinSlice(s, raw), C.size_t(capacity), &info, &s.err))
		events := convertEach(raw[:info.count], func(event C.kvf_key_event) KeyEvent {
			return KeyEvent{KeyEventKind(event.kind), C.GoBytes(unsafe.Pointer(&event.key), C.int(event.length))}
		})
		return Feed{Events: events, Cursor: uint64(info.cursor), HasDropped: info.has_dropped != 0}
	})
}
