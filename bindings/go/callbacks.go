package kvferry

// #include <stdint.h>
// #include <stdlib.h>
import "C"

import (
	"context"
	"runtime/cgo"
	"unsafe"
)

// newUserData wraps a Go function, or a context, for C to hold. It is a cell of C memory with a cgo.Handle in it.
func newUserData(function any) unsafe.Pointer {
	cell := C.malloc(C.sizeof_uintptr_t)
	*(*cgo.Handle)(cell) = cgo.NewHandle(function)
	return cell
}

func functionOf[F any](userData unsafe.Pointer) F { return (*(*cgo.Handle)(userData)).Value().(F) }

//export kvferryForget
func kvferryForget(userData unsafe.Pointer) {
	(*(*cgo.Handle)(userData)).Delete()
	C.free(userData)
}

//export kvferryRelease
func kvferryRelease(userData unsafe.Pointer) {
	defer kvferryForget(userData)
	fatal(functionOf[func()](userData))
}

//export kvferryLog
func kvferryLog(userData unsafe.Pointer, level C.uint32_t, line *C.char) {
	fatal(func() { functionOf[func(LogLevel, string)](userData)(LogLevel(level), C.GoString(line)) })
}

//export kvferryProgress
func kvferryProgress(userData unsafe.Pointer, done, total C.uint64_t) (cancel C.int) {
	fatal(func() {
		if goOn := functionOf[func(uint64, uint64) bool](userData); !goOn(uint64(done), uint64(total)) {
			cancel = 1
		}
	})
	return cancel
}

//export kvferryInterrupt
func kvferryInterrupt(userData unsafe.Pointer) (stop C.int) {
	fatal(func() { stop = C.int(flag(functionOf[context.Context](userData).Err() != nil, 1)) })
	return stop
}

// fatal runs a caller's callback so that its panic ends the program. Recovered further up, it would
// skip the library's frames and leave its locks held.
func fatal(callback func()) {
	defer func() {
		if caught := recover(); caught != nil {
			go panic(caught)
			select {}
		}
	}()
	callback()
}
