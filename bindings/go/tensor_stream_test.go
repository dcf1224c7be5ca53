package kvferry_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"runtime"
	"strconv"
	"testing"
	"time"

	. "kvferry"
)

const rowCount, rowBytes = 32, 1 << 16

func row(number int) []byte { return bytes.Repeat([]byte{byte(number)}, rowBytes) }

// streamRows streams tensors that are named by their numbers, through a window that holds a quarter of them.
func streamRows(t *testing.T, ferry *Context, tier Tier) *TensorStream {
	var rows []stored
	for number := range rowCount {
		rows = append(rows, stored{strconv.Itoa(number), "U8", []int{rowBytes}, row(number)})
	}
	upload := uploadOf(t, ferry, rows...)
	defer upload.Close()
	check(upload.EnqueueAll(Cast{}))
	return closeLater(t, must(upload.Stream(&TensorStreamOptions{Tier: tier, WindowBytes: rowCount * rowBytes / 4})))
}

// streamWithALostFile gives one tensor, and then fails.
func streamWithALostFile(t *testing.T) *TensorStream {
	first, lost := save(t.TempDir(), "first", vector("a", 1)), save(t.TempDir(), "lost", vector("b", 2))
	upload := closeLater(t, must(hostContext(t).NewUpload(closeLater(t, must(OpenCheckpointFiles(first, lost))))))
	check(errors.Join(upload.EnqueueAll(Cast{}), os.Remove(lost)))
	return closeLater(t, must(upload.Stream(nil)))
}

func TestAStreamUsesItsWindowAgainButNotWhatIsKept(t *testing.T) {
	stream := streamRows(t, hostContext(t), TierSystem)
	kept, addresses := closeLater(t, must(stream.Next(ctx))), map[Address]bool{}
	for number := 1; number < rowCount; number++ {
		tensors := must(stream.Next(ctx))
		runtime.GC()
		equal(t, bytes.Equal(contents(tensors, 0), row(number)), true)
		addresses[must(tensors.Tensor(0)).Address] = true
		check(tensors.Close())
	}
	equal(t, len(addresses) < rowCount-1, true)
	equal(t, errorOf(stream.Next(ctx)) == io.EOF, true)
	check(stream.Close())
	fails(t, errorOf(stream.Next(ctx)), ErrClosed, "")
	equal(t, bytes.Equal(contents(kept, 0), row(0)), true)
}

func TestAStreamKeepsTheOrderOfItsEntriesIfAsked(t *testing.T) {
	for keep, first := range map[bool]string{false: "a", true: "b"} {
		upload := uploadOf(t, hostContext(t), vector("a", 1), vector("b", 2))
		check(errors.Join(upload.Enqueue(Entry{Name: "b"}), upload.Enqueue(Entry{Name: "a"})))
		options := &TensorStreamOptions{KeepOrder: keep, ReleasePageCache: true, BypassPageCache: true}
		stream := closeLater(t, must(upload.Stream(options)))
		equal(t, must(closeLater(t, must(stream.Next(ctx))).Tensor(0)).Name, first)
	}
}

func TestAStreamGoesOnAfterItsContextEnds(t *testing.T) {
	upload := uploadOf(t, hostContext(t), stored{"large", "U8", []int{1 << 24}, make([]byte, 1<<24)})
	check(upload.EnqueueAll(Cast{}))
	stream := closeLater(t, must(upload.Stream(nil)))
	over, cancel := context.WithCancel(ctx)
	cancel()
	_, err := stream.Next(over)
	fails(t, err, context.Canceled, "")
	fails(t, err, ErrTimeout, "")

	for {
		brief, cancel := context.WithTimeout(ctx, 100*time.Microsecond)
		tensors, err := stream.Next(brief)
		cancel()
		if err == nil {
			equal(t, must(closeLater(t, tensors).Tensor(0)).Name, "large")
			return
		}
		fails(t, err, context.DeadlineExceeded, "")
	}
}

func TestAStreamRepeatsItsFailure(t *testing.T) {
	stream := streamWithALostFile(t)
	first := closeLater(t, must(stream.Next(ctx)))
	for range 2 {
		fails(t, errorOf(stream.Next(ctx)), ErrNotFound, "lost.safetensors")
	}
	equal(t, contents(first, 0), floats(1))
}

func TestAStreamIsClosedWhileGoroutinesShareIt(t *testing.T) {
	ferry := hostContext(t)
	for closeAfter := range 8 {
		stream, arrived, ended := streamRows(t, ferry, TierSystem), make(chan *Tensors, rowCount), make(chan error)
		for range 4 {
			go func() {
				tensors, err := stream.Next(ctx)
				for ; err == nil; tensors, err = stream.Next(ctx) {
					arrived <- tensors
				}
				ended <- err
			}()
		}
		for len(arrived) < closeAfter {
			runtime.Gosched()
		}
		check(stream.Close())
		for range 4 {
			if err := <-ended; err != io.EOF {
				fails(t, err, ErrClosed, "")
			}
		}
		close(arrived)
		for tensors := range arrived {
			number := must(strconv.Atoi(must(tensors.Tensor(0)).Name))
			equal(t, bytes.Equal(contents(closeLater(t, tensors), 0), row(number)), true)
		}
	}
}

func TestAStreamFillsTheGPUAndItsTensorsAreCopiedBack(t *testing.T) {
	ferry := gpuContext(t)
	stream := streamRows(t, ferry, 0)
	fails(t, errorOf(stream.Next(ctx, LegacyStream, 0)), ErrInvalidArgument, "stream")
	for number := range rowCount {
		tensors := must(stream.Next(ctx, LegacyStream))
		equal(t, must(tensors.Tensor(0)).Tier, TierDevice)
		fails(t, errorOf(ferry.CopyTensor(tensors, 0, TierSystem, After(0))), ErrInvalidArgument, "stream")
		copied := closeLater(t, must(ferry.CopyTensor(tensors, 0, TierSystem, After(LegacyStream))))
		check(tensors.Close())
		equal(t, bytes.Equal(contents(copied, 0), row(number)), true)
	}
	pinned := closeLater(t, must(streamRows(t, ferry, TierPinned).Next(ctx)))
	equal(t, must(pinned.Tensor(0)).Tier, TierPinned)
}
