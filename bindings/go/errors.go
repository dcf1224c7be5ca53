package kvferry

// #include <kvferry.h>
import "C"

import (
	"errors"
	"syscall"
)

// Status is the kind of a failure, for errors.Is. Later releases may add values.
type Status int32

const (
	// OK is the status of a position that arrived. No error has it.
	OK Status = C.KVF_OK
	// ErrInvalidArgument means that the request was refused as malformed, before any write.
	ErrInvalidArgument Status = C.KVF_ERROR_INVALID_ARGUMENT
	// ErrUnsupported means that this machine, tier or route cannot serve a well-formed request.
	ErrUnsupported Status = C.KVF_ERROR_UNSUPPORTED
	ErrNoGPU       Status = C.KVF_ERROR_NO_GPU
	ErrOutOfMemory Status = C.KVF_ERROR_OUT_OF_MEMORY
	ErrCUDA        Status = C.KVF_ERROR_CUDA
	// ErrTimeout means that a wait gave up. The work goes on, and its memory is still in use.
	ErrTimeout   Status = C.KVF_ERROR_TIMEOUT
	ErrCancelled Status = C.KVF_ERROR_CANCELLED
	// ErrBusy means that the call would have blocked, or that something else holds the resource.
	ErrBusy     Status = C.KVF_ERROR_BUSY
	ErrIO       Status = C.KVF_ERROR_IO
	ErrCorrupt  Status = C.KVF_ERROR_CORRUPT
	ErrNotFound Status = C.KVF_ERROR_NOT_FOUND
	// ErrRemote means that another process, or the link to it, failed.
	ErrRemote Status = C.KVF_ERROR_REMOTE
	// ErrInternal means a bug in the library.
	ErrInternal Status = C.KVF_ERROR_INTERNAL
	// ErrNoRoom means that a block found no room in a pool's budget, and keeps what it held; or that all that a
	// store could evict is held.
	ErrNoRoom Status = C.KVF_ERROR_NO_ROOM
)

// ErrClosed is the error of a call that was given a closed handle.
var ErrClosed = errors.New("kvferry: the handle is closed")

var statusMessages = map[Status]string{
	OK: "ok", ErrInvalidArgument: "invalid argument", ErrUnsupported: "unsupported", ErrNoGPU: "no GPU",
	ErrOutOfMemory: "out of memory", ErrCUDA: "CUDA error", ErrTimeout: "timeout", ErrCancelled: "cancelled",
	ErrBusy: "busy", ErrIO: "I/O error", ErrCorrupt: "corrupt", ErrNotFound: "not found",
	ErrRemote: "remote failure", ErrInternal: "internal error", ErrNoRoom: "no room",
}

// Error says what it means, such as "not found".
func (s Status) Error() string { return nameOf(statusMessages, s) }

// Error is a failure. Its message names the argument, its value and the remedy.
type Error struct {
	_ growable

	Status  Status
	Message string
	// Errno is the cause in the system, or 0.
	Errno syscall.Errno
}

func (e *Error) Error() string { return "kvferry: " + e.Message }

// Unwrap gives the status.
func (e *Error) Unwrap() error { return e.Status }

// Is matches Errno and what that stands for, such as fs.ErrNotExist for a missing file.
func (e *Error) Is(target error) bool { return e.Errno != 0 && errors.Is(e.Errno, target) }

// adoptError copies a C error, and frees it.
func adoptError(raw *C.kvf_error) *Error {
	defer C.kvf_error_free(raw)
	return &Error{
		Status:  Status(C.kvf_error_status(raw)),
		Message: C.GoString(C.kvf_error_message(raw)),
		Errno:   syscall.Errno(C.kvf_error_errno(raw)),
	}
}
