package kvferry

// #include <stdint.h>
import "C"

import (
	"context"
	"errors"
	"fmt"
	"time"
	"unsafe"
)

// gaveUp is the error of a wait whose context ended first. It matches ErrTimeout too, because that is
// the status which says that the memory is still in use.
func gaveUp(ctx context.Context) error {
	return fmt.Errorf("%w: %w", &Error{Status: ErrTimeout, Message: "the wait gave up, but the work goes on"}, ctx.Err())
}

// stoppedBy adds the context's error to that of a call which was cancelled for it.
func stoppedBy(ctx context.Context, err error) error {
	if errors.Is(err, ErrCancelled) && ctx.Err() != nil {
		return fmt.Errorf("%w: %w", err, ctx.Err())
	}
	return err
}

// The runtime starts a thread for each goroutine that lingers in C, and never ends it. So when many begin
// to wait at once, only a few at a time make their calls.
var turns = make(chan struct{}, 4)

// inTurn makes a brief call on behalf of a wait.
func inTurn[T any](call func() (T, error)) (T, error) {
	turns <- struct{}{}
	defer func() { <-turns }()
	return call()
}

// awaitEnd parks on the channel that done gives, and has attempt say how the transfer or stage ended.
func awaitEnd(ctx context.Context, done func() (<-chan struct{}, error), attempt func(*scope, C.uint64_t)) error {
	if err := look(attempt); !errors.Is(err, ErrTimeout) {
		return err
	}
	ended, err := inTurn(done)
	if err != nil {
		// There may be no descriptor for the queue. Any other failure shows again here.
		return await(ctx, attempt)
	}
	select {
	case <-ended:
	case <-ctx.Done():
	}
	if err := look(attempt); !errors.Is(err, ErrTimeout) {
		return err
	}
	return gaveUp(ctx)
}

// look makes an attempt that does not wait.
func look(attempt func(*scope, C.uint64_t)) error {
	_, err := inTurn(func() (bool, error) { return false, do(func(s *scope) { attempt(s, 0) }) })
	return err
}

// So many waits at once may sleep inside the library, which wakes them as soon as it can.
var sleepers = make(chan struct{}, 8)

// How long one of them sleeps before it looks at its context again.
const slice = 20 * time.Millisecond

// await waits for what has no file descriptor, by repeating a C wait with the timeout that it is given.
// When every place for a sleeper is taken, that timeout is 0 and the goroutine sleeps in Go instead, so
// that the number of threads stays bounded.
func await(ctx context.Context, attempt func(s *scope, timeout C.uint64_t)) error {
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		slept, err := tryOnce(ctx, attempt)
		if !errors.Is(err, ErrTimeout) {
			return err
		}
		if ctx.Err() != nil {
			return gaveUp(ctx)
		}
		if !slept {
			time.Sleep(pause)
		}
	}
}

// nextSlice is how long to sleep in C now: a slice, or what is left until the context's deadline.
func nextSlice(ctx context.Context) time.Duration {
	if deadline, set := ctx.Deadline(); set {
		return max(0, min(slice, time.Until(deadline)))
	}
	return slice
}

func tryOnce(ctx context.Context, attempt func(*scope, C.uint64_t)) (slept bool, err error) {
	if timeout := nextSlice(ctx); timeout > 0 && ctx.Err() == nil {
		select {
		case sleepers <- struct{}{}:
			defer func() { <-sleepers }()
			return true, do(func(s *scope) { attempt(s, C.uint64_t(timeout)) })
		default:
		}
	}
	return false, look(attempt)
}

const firstPause, longestPause = 20 * time.Microsecond, time.Millisecond

// retry repeats an attempt that may take long whatever its timeout, and so must not keep other waits from
// their turn.
func retry(ctx context.Context, attempt func() error) error {
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		if err := attempt(); !errors.Is(err, ErrTimeout) {
			return err
		}
		if ctx.Err() != nil {
			return gaveUp(ctx)
		}
		time.Sleep(pause)
	}
}

// outlast makes a call on h that C can neither time out nor stop. If ctx ends first the call goes on, and keeps h
// until it returns, so it must use nothing of the caller's.
func outlast(ctx context.Context, h *handle, call func(s *scope, raw unsafe.Pointer)) error {
	entered, ended := make(chan struct{}), make(chan error, 1)
	go func() {
		ended <- do(func(s *scope) {
			raw := s.use(h)
			close(entered)
			call(s, raw)
		})
	}()
	select {
	case <-entered:
	case err := <-ended:
		return err
	}
	select {
	case err := <-ended:
		return err
	case <-ctx.Done():
		return gaveUp(ctx)
	}
}
