package kvferry

// #include <kvferry.h>
import "C"

import (
	"slices"
	"unsafe"
)

// CacheInfo describes a cache.
type CacheInfo struct {
	_ growable

	Tier     Tier
	Device   int32 // The GPU that holds device memory, or NoDevice.
	ReadOnly bool
	Codec    Codec
}

// Cache is a layout bound to memory, checked once so that no index in range can leave it.
type Cache handle

func newCache(made *C.kvf_cache) *Cache {
	return (*Cache)(newHandle(unsafe.Pointer(made), func() { C.kvf_cache_free(made) }))
}

// Allocate allocates every buffer of a layout.
func (c *Context) Allocate(layout *Layout, tier Tier, options *AllocateOptions) (*Cache, error) {
	return get(func(s *scope) *Cache {
		var made *C.kvf_cache
		s.check(C.kvf_cache_allocate(c.raw(s), layout.raw(s), C.uint32_t(tier), options.raw(s, 0), &made, &s.err))
		return newCache(made)
	})
}

// Borrow binds a layout to memory that Go does not manage, with bytesEach bytes at each address. It
// must stay valid until the cache and its transfers are gone, which is when options.Release runs.
func (c *Context) Borrow(layout *Layout, addresses []Address, bytesEach uint64, options *BorrowOptions) (*Cache, error) {
	return get(func(s *scope) *Cache {
		var made *C.kvf_cache
		options.borrow(func() {}, func(raw *C.kvf_borrow_options) {
			s.check(C.kvf_cache_borrow(c.raw(s), layout.raw(s), pinAddresses(s, addresses), C.size_t(len(addresses)),
				C.uint64_t(bytesEach), raw, &made, &s.err))
		})
		return newCache(made)
	})
}

// pinAddresses copies first, because the caller's array may lie in a struct that holds Go pointers.
func pinAddresses(s *scope, addresses []Address) *unsafe.Pointer {
	return (*unsafe.Pointer)(unsafe.Pointer(pinSlice(s, append([]Address(nil), addresses...))))
}

// Bind binds a layout to one place for each of its buffers.
func Bind(layout *Layout, places ...Placement) (*Cache, error) {
	return get(func(s *scope) *Cache {
		buffers := convertEach(places, func(place Placement) *C.kvf_buffer { return place.Buffer.raw(s) })
		offsets := convertEach(places, func(place Placement) C.uint64_t { return C.uint64_t(place.Offset) })
		var made *C.kvf_cache
		s.check(C.kvf_cache_bind(layout.raw(s), pinSlice(s, buffers), pinSlice(s, offsets), C.size_t(len(places)), &made, &s.err))
		return newCache(made)
	})
}

func (c *Cache) raw(s *scope) *C.kvf_cache { return (*C.kvf_cache)(s.use((*handle)(c))) }

// Close lets go of the memory, which lasts as long as a transfer uses it.
func (c *Cache) Close() error { return (*handle)(c).close() }

// Info describes the cache.
func (c *Cache) Info() (CacheInfo, error) {
	return get(func(s *scope) CacheInfo {
		raw := C.kvf_cache_info{size: C.sizeof_kvf_cache_info}
		s.check(C.kvf_cache_describe(c.raw(s), &raw, &s.err))
		return CacheInfo{
			Tier: Tier(raw.tier), Device: int32(raw.device),
			ReadOnly: raw.read_only != 0, Codec: Codec(raw.codec),
		}
	})
}

// Layout gives the cache's layout.
func (c *Cache) Layout() (*Layout, error) {
	return get(func(s *scope) *Layout {
		var made *C.kvf_layout
		s.check(C.kvf_cache_layout(c.raw(s), &made, &s.err))
		return newLayout(made)
	})
}

// StoredBytes gives the room that each of these blocks takes, with its headers and rounding. That is the
// raw size unless the cache is packed.
func (c *Cache) StoredBytes(ids ...int64) ([]uint64, error) {
	return get(func(s *scope) []uint64 {
		blocks, rooms := pinSlice(s, slices.Clone(ids)), make([]uint64, len(ids))
		s.check(C.kvf_cache_stored_bytes(c.raw(s), (*C.int64_t)(blocks), C.size_t(len(ids)), (*C.uint64_t)(pinSlice(s, rooms)), &s.err))
		return rooms
	})
}

// Locate gives the address at which a (block, layer, kv) region starts.
func (c *Cache) Locate(block, layer, kv uint64) (Address, error) {
	return get(func(s *scope) Address {
		var pointer unsafe.Pointer
		s.check(C.kvf_cache_locate(c.raw(s), C.uint64_t(block), C.uint64_t(layer), C.uint64_t(kv), &pointer, &s.err))
		return Address(pointer)
	})
}
