package kvferry

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// gaveUp is the error of a wait whose context ended first. It matches ErrTimeout too, because that is
// the status which says that the memory is still in use.
func gaveUp(ctx context.Context) error {
	return fmt.Errorf("%w: %w", &Error{ErrTimeout, "the wait gave up, but the work goes on"}, ctx.Err())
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

// retry waits for what has no file descriptor. It repeats a C wait whose timeout is 0, and sleeps in
// between, so that no thread is held.
func retry(ctx context.Context, attempt func(*scope)) error {
	return retrySlow(ctx, func() error {
		_, err := inTurn(func() (any, error) { return nil, do(attempt) })
		return err
	})
}

// retrySlow is retry for an attempt that may take long, and so must not keep other waits from their turn.
func retrySlow(ctx context.Context, attempt func() error) error {
	const firstPause, longestPause = 20 * time.Microsecond, time.Millisecond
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
