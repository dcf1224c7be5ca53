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

// retry waits for what has no file descriptor. It repeats a C wait whose timeout is 0, and sleeps in
// between, so that no thread is held.
func retry(ctx context.Context, attempt func(*scope)) error {
	const firstPause, longestPause = 20 * time.Microsecond, time.Millisecond
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		if err := do(attempt); !errors.Is(err, ErrTimeout) {
			return err
		}
		if ctx.Err() != nil {
			return gaveUp(ctx)
		}
		time.Sleep(pause)
	}
}
