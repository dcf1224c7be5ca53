package kvferry

// #include <kvferry.h>
import "C"

// Stats gives every figure at one time, by its name, such as "keys" or "disk_hits". The counters are those of all the
// store's processes, and outlive a restart.
func (t *Store) Stats() (map[string]uint64, error) {
	return get(func(s *scope) map[string]uint64 {
		var count C.size_t
		s.check(C.kvf_store_stats(t.raw(s), nil, 0, &count, &s.err))
		raw := make([]C.kvf_sample, count)
		s.check(C.kvf_store_stats(t.raw(s), pinSlice(s, raw), count, &count, &s.err))
		figures := make(map[string]uint64, len(raw))
		for _, each := range raw {
			figures[C.GoString(&each.name[0])] = uint64(each.value)
		}
		return figures
	})
}

// PrometheusText renders the same as a page for Prometheus. Each name starts with "kvferry_store_".
func (t *Store) PrometheusText() (string, error) {
	// Figures gain digits between two calls.
	const spareBytes = 256
	return get(func(s *scope) string {
		for length := C.size_t(0); ; {
			text := make([]C.char, length+spareBytes)
			s.check(C.kvf_store_render(t.raw(s), pinSlice(s, text), C.size_t(len(text)), &length, &s.err))
			if int(length) < len(text) {
				return C.GoString(&text[0])
			}
		}
	})
}

// SpaceInfo describes one space of a store.
type SpaceInfo struct {
	_ growable

	ID                     string // 32 hexadecimal digits, which depend on the identity and the geometry alone.
	Identity, Geometry     string // Long ones are cut. The geometry is for people.
	BlockBytes             uint64 // The values of one key, as an engine holds them.
	Keys, StoredBytes      uint64 // The keys that are there, and their room, each counted once.
	MemoryBytes, DiskBytes uint64 // Its blocks in each tier.
}

func spaceInfoOf(raw C.kvf_space) SpaceInfo {
	return SpaceInfo{
		ID: C.GoString(&raw.id[0]), Identity: C.GoString(&raw.identity[0]), Geometry: C.GoString(&raw.geometry[0]),
		BlockBytes: uint64(raw.block_bytes), Keys: uint64(raw.keys), StoredBytes: uint64(raw.stored_bytes),
		MemoryBytes: uint64(raw.memory_bytes), DiskBytes: uint64(raw.disk_bytes),
	}
}

// Spaces lists the spaces that have any part of a key, the newest first.
func (t *Store) Spaces() ([]SpaceInfo, error) {
	return get(func(s *scope) []SpaceInfo {
		// Other processes add spaces between two calls.
		for count := C.size_t(0); ; {
			raw := make([]C.kvf_space, count)
			s.check(C.kvf_store_spaces(t.raw(s), pinSlice(s, raw), count, &count, &s.err))
			if int(count) <= len(raw) {
				return convertEach(raw[:count], spaceInfoOf)
			}
		}
	})
}
