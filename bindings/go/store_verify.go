package kvferry

// #include <kvferry.h>
// int kvferryProgress(void *, uint64_t, uint64_t);
import "C"

import (
	"context"
	"sync"
	"unsafe"
)

// StoreVerifyOptions tunes [Store.Verify].
type StoreVerifyOptions struct {
	_ growable

	Repair bool // Drops or mends what is damaged.
	// Progress runs on another goroutine after each batch of blocks, but never once Verify has returned.
	Progress func(doneBytes, totalBytes uint64)
}

// Verification is what [Store.Verify] found.
type Verification struct {
	_ growable

	Parts, Bytes   uint64 // The parts of keys that were read, and their bytes.
	DamagedParts   uint64 // Those of them that are damaged, or could not be read.
	DamagedRecords uint64 // The records of the index file that are damaged, and one more if its header is.
}

// Verify reads and checks every block on disk, and the index file. Damage is a finding, not an error. Others may use
// the store meanwhile. If ctx ends first, the check and its repair go on.
func (t *Store) Verify(ctx context.Context, options *StoreVerifyOptions) (Verification, error) {
	repair := orDefault(options).Repair
	progress, silence := silenceable(orDefault(options).Progress)
	defer silence()
	found := &C.kvf_store_verification{size: C.sizeof_kvf_store_verification}
	err := outlast(ctx, (*handle)(t), func(s *scope, store unsafe.Pointer) {
		raw := C.kvf_store_verify_options{
			size:               C.sizeof_kvf_store_verify_options,
			flags:              flag(repair, C.KVF_STORE_REPAIR),
			progress:           C.kvf_progress_callback(C.kvferryProgress),
			progress_user_data: newUserData(progress),
		}
		defer kvferryForget(raw.progress_user_data)
		s.check(C.kvf_store_verify((*C.kvf_store)(store), &raw, found, &s.err))
	})
	if err != nil {
		return Verification{}, err
	}
	return Verification{
		Parts: uint64(found.parts), Bytes: uint64(found.bytes),
		DamagedParts: uint64(found.damaged_parts), DamagedRecords: uint64(found.damaged_records),
	}, nil
}

// silenceable gives a callback for C that calls tell, which may be nil, until silence has returned.
func silenceable(tell func(done, total uint64)) (progress func(done, total uint64) (goOn bool), silence func()) {
	var mutex sync.Mutex
	progress = func(done, total uint64) bool {
		mutex.Lock()
		defer mutex.Unlock()
		if tell != nil {
			tell(done, total)
		}
		return true
	}
	silence = func() {
		mutex.Lock()
		defer mutex.Unlock()
		tell = nil
	}
	return progress, silence
}
