package kvferry

// #cgo pkg-config: kvferry
// #include <kvferry.h>
import "C"

import (
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"
	"unsafe"
)

// A handle owns a C handle, and frees it once it is closed and no call is using it.
type handle struct {
	pointer unsafe.Pointer
	free    func()
	// The number of calls that are using it, plus closedBit.
	state atomic.Uint64
}

const closedBit = 1 << 63

func newHandle(pointer unsafe.Pointer, free func()) *handle {
	return &handle{pointer: pointer, free: free}
}

// change applies update to the state, unless the handle is closed.
func (h *handle) change(update uint64) (old uint64, open bool) {
	for {
		old = h.state.Load()
		if old&closedBit != 0 || h.pointer == nil {
			return old, false
		}
		if h.state.CompareAndSwap(old, old+update) {
			return old, true
		}
	}
}

func (h *handle) leave() {
	if h.state.Add(^uint64(0)) == closedBit {
		h.free()
	}
}

func (h *handle) close() error {
	if h == nil {
		return nil
	}
	if users, open := h.change(closedBit); open && users == 0 {
		h.free()
	}
	return nil
}

// A scope holds what one call into C needs: its handles, its pinned arguments and its error.
type scope struct {
	pinner  runtime.Pinner
	handles []*handle
	err     *C.kvf_error
}

// A failure is how a scope leaves its call early. It never escapes get.
type failure struct{ err error }

// get runs body in a new scope, and returns its result or its failure.
func get[T any](body func(*scope) T) (result T, err error) {
	s := new(scope)
	defer func() {
		s.pinner.Unpin()
		for _, h := range s.handles {
			h.leave()
		}
		switch caught := recover().(type) {
		case nil:
		case failure:
			err = caught.err
		default:
			panic(caught)
		}
	}()
	return body(s), nil
}

func do(body func(*scope)) error {
	_, err := get(func(s *scope) struct{} { body(s); return struct{}{} })
	return err
}

func (s *scope) check(status C.kvf_status) {
	if status != C.KVF_OK {
		panic(failure{adoptError(s.err)})
	}
}

// require refuses what C cannot be told, and so could not refuse.
func (s *scope) require(holds bool, format string, values ...any) {
	if !holds {
		panic(failure{&Error{Status: ErrInvalidArgument, Message: fmt.Sprintf(format, values...)}})
	}
}

// use keeps a handle from being freed until the scope ends. Nil gives NULL, which is C's to judge.
func (s *scope) use(h *handle) unsafe.Pointer {
	if h == nil {
		return nil
	}
	if _, open := h.change(1); !open {
		panic(failure{ErrClosed})
	}
	s.handles = append(s.handles, h)
	return h.pointer
}

// bytes gives text with a NUL after it, for an argument whose length is passed too.
func (s *scope) bytes(text string) *C.char {
	return (*C.char)(unsafe.Pointer(pinSlice(s, append([]byte(text), 0))))
}

func (s *scope) text(name, text string) *C.char {
	s.require(!strings.Contains(text, "\x00"), "%s is %q, which holds a NUL", name, text)
	return s.bytes(text)
}

// optionalText gives NULL for the empty string.
func (s *scope) optionalText(name, text string) *C.char {
	if text == "" {
		return nil
	}
	return s.text(name, text)
}

// pin lets a C struct point to value until the scope ends.
func pin[T any](s *scope, value *T) *T {
	if value != nil {
		s.pinner.Pin(value)
	}
	return value
}

func pinSlice[T any](s *scope, items []T) *T {
	if len(items) == 0 {
		return nil
	}
	return pin(s, &items[0])
}

// output makes an array for C to fill.
func output[T any](s *scope, count int) []T {
	s.require(count >= 0 && count <= MaxExtent, "count is %d, which is outside 0 to %d", count, MaxExtent)
	return make([]T, count)
}

// lines copies the strings that nth gives, up to the first NULL.
func lines(nth func(index C.size_t) *C.char) (found []string) {
	for line := nth(0); line != nil; line = nth(C.size_t(len(found))) {
		found = append(found, C.GoString(line))
	}
	return found
}

// setAddress stores an address in a pointer field of a C struct on the heap. As an unsafe.Pointer on
// the stack, a small one would crash the runtime; for the same reason, addresses and streams are
// passed to C functions as integers, through the go_* wrappers.
func setAddress[P any](field *P, address Address) {
	*(*Address)(unsafe.Pointer(field)) = address
}

func flag(set bool, bit C.uint32_t) C.uint32_t {
	if set {
		return bit
	}
	return 0
}

func orDefault[T any](options *T) *T {
	if options == nil {
		return new(T)
	}
	return options
}

func convertEach[From, To any](items []From, convert func(From) To) []To {
	converted := make([]To, len(items))
	for index, item := range items {
		converted[index] = convert(item)
	}
	return converted
}
