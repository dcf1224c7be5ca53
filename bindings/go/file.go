package kvferry

/*
#include <kvferry.h>

static kvf_status go_file_start_flush(kvf_context *context, kvf_cache *file, uint32_t order, uintptr_t stream,
                                      kvf_transfer_options *options, kvf_transfer **transfer, kvf_error **error) {
	return kvf_file_start_flush(context, file, order, (void *)stream, options, transfer, error);
}
*/
import "C"

import (
	"context"
	"errors"
	"os"
	"runtime"
	"slices"
)

// MaxIdentityBytes is the length of the longest identity.
const MaxIdentityBytes = C.KVF_MAX_IDENTITY_BYTES

// File is a cache in a file.
type File struct{ *Cache }

// CreateOptions describes a new block file.
type CreateOptions struct {
	_ growable

	Identity string // What the blocks are good for, such as a model and its revision.
	// A part is the least that can be written. By default it has all layers and all heads.
	PartLayers, PartHeads uint64
	Overwrite             bool
	Buffered              bool // Goes through the page cache, not around it.
}

// CreateFile creates a block file for the dtype and geometry of layout, and reserves all its space.
func CreateFile(path string, layout *Layout, options *CreateOptions) (*File, error) {
	return get(func(s *scope) *File {
		options := orDefault(options)
		raw := C.kvf_file_create_options{
			size:        C.sizeof_kvf_file_create_options,
			identity:    s.text("options.Identity", options.Identity),
			part_layers: C.uint64_t(options.PartLayers),
			part_heads:  C.uint64_t(options.PartHeads),
			flags:       flag(options.Overwrite, C.KVF_FILE_OVERWRITE) | flag(options.Buffered, C.KVF_FILE_BUFFERED),
		}
		var made *C.kvf_cache
		s.check(C.kvf_file_create(s.text("path", path), layout.raw(s), &raw, &made, &s.err))
		return &File{newCache(made)}
	})
}

// OpenOptions says how to open a block file.
type OpenOptions struct {
	_ growable

	Identity string // Refuses a file that was created under another identity. Empty accepts any.
	ReadOnly bool
	Buffered bool
}

// OpenFile opens a block file. A second handle for writing gets [ErrBusy].
func OpenFile(path string, options *OpenOptions) (*File, error) {
	return get(func(s *scope) *File {
		options := orDefault(options)
		raw := C.kvf_file_open_options{
			size:     C.sizeof_kvf_file_open_options,
			identity: s.optionalText("options.Identity", options.Identity),
			flags:    flag(options.ReadOnly, C.KVF_FILE_READ_ONLY) | flag(options.Buffered, C.KVF_FILE_BUFFERED),
		}
		var made *C.kvf_cache
		s.check(C.kvf_file_open(s.text("path", path), &raw, &made, &s.err))
		return &File{newCache(made)}
	})
}

// WrapFile makes a cache in the caller's own file: plain bytes where layout puts them, counted from
// offset. The file may be closed at once.
func WrapFile(file *os.File, offset uint64, layout *Layout) (*File, error) {
	defer runtime.KeepAlive(file)
	return get(func(s *scope) *File {
		var made *C.kvf_cache
		s.check(C.kvf_file_from_descriptor(C.int(file.Fd()), C.uint64_t(offset), layout.raw(s), &made, &s.err))
		return &File{newCache(made)}
	})
}

// FileInfo describes a block file.
type FileInfo struct {
	_ growable

	Identity              string
	PartLayers, PartHeads uint64
}

// FileInfo describes the block file.
func (f *File) FileInfo() (FileInfo, error) {
	return get(func(s *scope) FileInfo {
		raw := C.kvf_file_info{size: C.sizeof_kvf_file_info}
		s.check(C.kvf_file_describe(f.raw(s), &raw, &s.err))
		return FileInfo{
			Identity: C.GoString(raw.identity), PartLayers: uint64(raw.part_layers),
			PartHeads: uint64(raw.part_heads),
		}
	})
}

// BlockState is what a file's table says of a block.
type BlockState uint32

const (
	BlockEmpty      BlockState = C.KVF_BLOCK_EMPTY      // Never written, or discarded.
	BlockComplete   BlockState = C.KVF_BLOCK_COMPLETE   // Only a read proves the payload.
	BlockIncomplete BlockState = C.KVF_BLOCK_INCOMPLETE // Some parts of its latest write are missing.
	BlockDamaged    BlockState = C.KVF_BLOCK_DAMAGED
)

// BlockEntry is one row of a file's table.
type BlockEntry struct {
	State  BlockState
	HasTag bool
	Tag    uint64
}

// List says what count blocks hold, without reading their payloads.
func (f *File) List(firstBlock uint64, count int) ([]BlockEntry, error) {
	return get(func(s *scope) []BlockEntry {
		raw := output[C.kvf_block_entry](s, count)
		s.check(C.kvf_file_list(f.raw(s), C.uint64_t(firstBlock), pinSlice(s, raw), C.size_t(count), &s.err))
		return convertEach(raw, func(entry C.kvf_block_entry) BlockEntry {
			return BlockEntry{BlockState(entry.state), entry.has_tag != 0, uint64(entry.tag)}
		})
	})
}

// Discard makes blocks empty.
func (f *File) Discard(ids ...int64) error {
	return do(func(s *scope) {
		s.check(C.kvf_file_discard(f.raw(s), (*C.int64_t)(pinSlice(s, slices.Clone(ids))), C.size_t(len(ids)), &s.err))
	})
}

// Flush makes every write and discard that has ended last through a power cut.
func (f *File) Flush() error {
	return do(func(s *scope) { s.check(C.kvf_file_flush(f.raw(s), &s.err)) })
}

// StartFlush starts a Flush as a transfer. To cover a write in flight, name that in options.After.
func (f *File) StartFlush(c *Context, order Order, options *TransferOptions) (*Transfer, error) {
	return start(options, func(s *scope, how *C.kvf_transfer_options, made **C.kvf_transfer) C.kvf_status {
		return C.go_file_start_flush(c.raw(s), f.raw(s), order.kind(), order.stream, how, made, &s.err)
	})
}

// Shutdown refuses new transfers, waits for those in flight, flushes, and lets another handle write. If
// ctx ends first, the handle stays open: call Shutdown again, or f.Cache.Close to give up the flush.
func (f *File) Shutdown(ctx context.Context) error {
	err := retry(ctx, func() error {
		return do(func(s *scope) { s.check(C.kvf_file_close(f.raw(s), 0, &s.err)) })
	})
	if errors.Is(err, ErrClosed) {
		return nil
	} else if !errors.Is(err, ErrTimeout) {
		f.Cache.Close()
	}
	return err
}

// Close is Shutdown with no deadline. Its error says whether the blocks are safe.
func (f *File) Close() error {
	if f == nil {
		return nil
	}
	return f.Shutdown(context.Background())
}
