package kvferry_test

import (
	"context"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	. "kvferry"
)

func TestAQueueTellsOfStagesAndEnds(t *testing.T) {
	ferry, queue := hostContext(t), closeLater(t, must(NewCompletionQueue()))
	host := newHostCache(t, ferry, nhd, true)
	copies := []Copy{{Src: host.Blocks(0), Dst: host.Blocks(1), ByLayer: true}}
	transfer := closeLater(t, must(ferry.Submit(copies, now, &TransferOptions{Held: true})))
	check(queue.Watch(transfer, math.MaxUint64))
	check(queue.WatchStage(transfer, 0, 10))
	fails(t, queue.WatchStage(transfer, 2, 12), ErrInvalidArgument, "stage")
	fails(t, errorOf(queue.Reap(ctx, 0)), ErrInvalidArgument, "capacity")
	brief, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	fails(t, errorOf(queue.Reap(brief, 4)), context.DeadlineExceeded, "")
	equal(t, must(queue.Fd()) > 2, true)

	check(transfer.Ready(0, now))
	equal(t, must(queue.Reap(ctx, 4)), []Completion{{Token: 10, Status: OK}})
	check(transfer.Cancel())
	equal(t, must(queue.Reap(ctx, 4)), []Completion{{Token: math.MaxUint64, Status: ErrCancelled}})
}

func TestEachEndHasOneChannel(t *testing.T) {
	ferry := hostContext(t)
	host := newHostCache(t, ferry, nhd, true)
	copies := []Copy{{Src: host.Blocks(0), Dst: host.Blocks(1), ByLayer: true}}
	transfer := closeLater(t, must(ferry.Submit(copies, now, &TransferOptions{Held: true})))
	first, whole := must(transfer.StageDone(0)), must(transfer.Done())
	equal(t, first == must(transfer.StageDone(0)), true)
	fails(t, errorOf(transfer.StageDone(2)), ErrInvalidArgument, "stage")
	event := closeLater(t, os.NewFile(uintptr(must(transfer.EventFd())), "end"))
	check(transfer.Ready(0, now))
	<-first
	select {
	case <-whole:
		t.Fatal("the transfer ended with a stage still held")
	default:
	}
	check(transfer.Ready(1, now))
	<-whole
	equal(t, must(event.Read(make([]byte, 8))), 8)
	equal(t, host.block(1), host.block(0))
}

func TestWaitsNeedNoDescriptorToSpare(t *testing.T) {
	// In a process of its own, where no wait has made the package's queue yet.
	if os.Getenv("KVFERRY_TEST_CHILD") == "" {
		child := exec.Command(must(os.Executable()), "-test.run="+t.Name())
		child.Env = append(os.Environ(), "KVFERRY_TEST_CHILD=1")
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("the child ended with %v: %s", err, output)
		}
		return
	}
	ferry := hostContext(t)
	host := newHostCache(t, ferry, nhd, true)
	var limit syscall.Rlimit
	check(syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	// The runtime's poller, which timers use, must exist before descriptors run out.
	time.Sleep(time.Millisecond)
	check(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 0, Max: limit.Max}))
	defer syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)
	transfer := held(ferry, host.Blocks(0), host.Blocks(1))
	time.AfterFunc(5*time.Millisecond, func() { transfer.Ready(0, now) })
	run(transfer, nil)
	equal(t, host.block(1), host.block(0))
}

func TestAChainEndsOnTheDisk(t *testing.T) {
	ferry := hostContext(t)
	src, pool, dst := newHostCache(t, ferry, nhd, true), newHostCache(t, ferry, hnd, false), newHostCache(t, ferry, nhd, false)
	file := closeLater(t, must(CreateFile(filepath.Join(t.TempDir(), "chain"), must(src.Layout()), nil)))
	offload := held(ferry, src.Blocks(2), pool.Blocks(0))
	spill := closeLater(t, must(ferry.Submit([]Copy{{Src: pool.Blocks(0), Dst: file.Blocks(3)}}, now, &TransferOptions{After: offload})))
	flush := closeLater(t, must(file.StartFlush(ferry, now, &TransferOptions{After: spill})))
	fails(t, errorOf(flush.Info()), ErrBusy, "has not ended")
	run(offload, offload.Ready(0, now))
	fails(t, errorOf(file.StartFlush(ferry, now, &TransferOptions{After: offload})), ErrClosed, "")
	check(flush.Wait(ctx))
	info := must(spill.Info())
	equal(t, info.ArrivedBytes == blockBytes && info.Queued > 0 && info.Running > 0, true)
	equal(t, must(flush.Info()).ArrivedBytes, 0)
	run(ferry.Copy(file.Blocks(3), dst.Blocks(1)))
	equal(t, dst.block(1), src.block(2))
}

func TestASnapshotIsListedAndRendered(t *testing.T) {
	ferry := hostContext(t)
	host, idle := newHostCache(t, ferry, nhd, true), must(ferry.Snapshot(""))
	run(ferry.Copy(host.Blocks(0), host.Blocks(1)))
	busy := closeLater(t, must(ferry.Snapshot("busy")))
	samples := must(busy.Samples())
	last := slices.IndexFunc(samples, func(each Sample) bool { return each.Bound == math.MaxInt64 })
	equal(t, samples[last], Sample{Name: "queued_bucket", Route: RouteCPU, Direction: "host_to_host", Bound: math.MaxInt64, Value: 1})
	text := must(PrometheusText(idle, busy))
	equal(t, strings.Contains(text, "\nkvferry_bytes_total{context=\"busy\",route=\"cpu\"} 512\n"), true)
	equal(t, strings.HasSuffix(text, "\n"), true)
	fails(t, errorOf(PrometheusText(busy, busy)), ErrInvalidArgument, "busy")
	fails(t, errorOf(PrometheusText(nil)), ErrInvalidArgument, "snapshots[0]")
	fails(t, errorOf(ferry.Snapshot("a\x00b")), ErrInvalidArgument, "NUL")
}
