package kvferry

// #include <kvferry.h>
import "C"

import (
	"slices"
	"unsafe"
)

// Table is an array of block or slot ids, on the host or on the GPU.
type Table struct {
	host     unsafe.Pointer
	device   Address
	onDevice bool
	count    int
	dtype    Dtype
}

func idDtype[ID int32 | int64]() Dtype {
	if unsafe.Sizeof(ID(0)) == 4 {
		return I32
	}
	return I64
}

// HostTable copies ids.
func HostTable[ID int32 | int64](ids []ID) Table {
	return Table{host: unsafe.Pointer(unsafe.SliceData(slices.Clone(ids))), count: len(ids), dtype: idDtype[ID]()}
}

// DeviceTable names count ids in device or pinned memory. They are read in stream order, and must stay
// valid until the transfer ends. An id of -1 is skipped.
func DeviceTable[ID int32 | int64](address Address, count int) Table {
	return Table{device: address, onDevice: true, count: count, dtype: idDtype[ID]()}
}

// Side is a cache, ids into it, and the ranges that take part. Its methods return a changed copy.
type Side struct {
	cache                     *Cache
	ids                       Table
	slots                     bool
	layers, kv, heads, tokens *Range
	tags                      []uint64
}

// Blocks names blocks, as one side of a copy.
func (c *Cache) Blocks(ids ...int64) Side { return c.BlocksIn(HostTable(ids)) }

// BlocksIn names the blocks in a table.
func (c *Cache) BlocksIn(ids Table) Side { return Side{cache: c, ids: ids} }

// Slots names single tokens, each by block*tokensPerBlock + token.
func (c *Cache) Slots(ids ...int64) Side { return c.SlotsIn(HostTable(ids)) }

// SlotsIn names the slots in a table.
func (c *Cache) SlotsIn(ids Table) Side { return Side{cache: c, ids: ids, slots: true} }

// Layers takes count layers from start, instead of all.
func (side Side) Layers(start, count uint64) Side { side.layers = &Range{start, count}; return side }

// KV takes the keys alone (0, 1) or the values alone (1, 1).
func (side Side) KV(start, count uint64) Side { side.kv = &Range{start, count}; return side }

// Heads takes count heads from start, instead of all.
func (side Side) Heads(start, count uint64) Side { side.heads = &Range{start, count}; return side }

// Tokens takes count tokens from start, counting along the whole sequence that the ids spell.
func (side Side) Tokens(start, count uint64) Side { side.tokens = &Range{start, count}; return side }

// Tags gives one tag for each id of a block file: what a write stores, or what a read expects.
func (side Side) Tags(tags ...uint64) Side { side.tags = append([]uint64{}, tags...); return side }

func (side Side) raw(s *scope) *C.kvf_side {
	s.require(side.tags == nil || len(side.tags) == side.ids.count, "there are %d tags for %d ids; give one for each", len(side.tags), side.ids.count)
	optional := func(r *Range) *C.kvf_range {
		if r == nil {
			return nil
		}
		raw := r.raw()
		return pin(s, &raw)
	}
	raw := pin(s, &C.kvf_side{
		size:     C.sizeof_kvf_side,
		cache:    side.cache.raw(s),
		id_count: C.size_t(side.ids.count),
		id_dtype: C.uint32_t(side.ids.dtype),
		id_flags: flag(side.slots, C.KVF_IDS_SLOTS) | flag(side.ids.onDevice, C.KVF_IDS_ON_DEVICE),
		layers:   optional(side.layers),
		kv:       optional(side.kv),
		heads:    optional(side.heads),
		tokens:   optional(side.tokens),
		tags:     (*C.uint64_t)(pinSlice(s, side.tags)),
	})
	if side.ids.onDevice {
		setAddress(&raw.ids, side.ids.device)
	} else if side.ids.count > 0 {
		raw.ids = unsafe.Pointer(pin(s, (*byte)(side.ids.host)))
	}
	return raw
}
