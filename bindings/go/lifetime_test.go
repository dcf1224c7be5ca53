package kvferry_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	. "kvferry"
)

// collectUntil runs the garbage collector until happened is true.
func collectUntil(t *testing.T, what string, happened func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !happened(); time.Sleep(time.Millisecond) {
		if runtime.GC(); time.Now().After(deadline) {
			t.Fatal("this never happened:", what)
		}
	}
}

func TestABorrowedSliceLivesExactlyAsLongAsItsTransfer(t *testing.T) {
	ferry := hostContext(t)
	dst := newHostCache(t, ferry, nhd, false)
	var collected, released atomic.Int32
	transfer := func() *Transfer {
		data := new([4 * blockBytes]byte)
		data[0] = 42
		runtime.SetFinalizer(data, func(*[4 * blockBytes]byte) { collected.Add(1) })
		options := &BorrowOptions{Tier: TierDevice, Release: func() { released.Add(1) }}
		equal(t, errorOf(ferry.BorrowBytes(data[:], options)) != nil, true)
		options.Tier = TierSystem
		buffer := must(ferry.BorrowBytes(data[:], options))
		defer buffer.Close()
		src := must(Bind(must(dst.Layout()), buffer.At(0)))
		defer src.Close()
		return held(ferry, src.Blocks(0), dst.Blocks(0))
	}()
	for range 3 {
		runtime.GC()
	}
	equal(t, collected.Load()+released.Load(), 0)
	run(transfer, transfer.Ready(0, now))
	equal(t, dst.data[0], 42)
	collectUntil(t, "the slice is freed", func() bool { return collected.Load() == 1 && released.Load() == 1 })
}

func TestALoggerHearsLinesAndIsForgotten(t *testing.T) {
	var heard, collected atomic.Bool
	func() {
		label := &[]string{"my fill"}
		runtime.SetFinalizer(label, func(*[]string) { collected.Store(true) })
		options := &ContextOptions{LogLevel: LogDebug, Log: func(level LogLevel, line string) {
			if level == LogDebug && strings.Contains(line, (*label)[0]) {
				heard.Store(true)
			}
		}}
		fails(t, errorOf(NewContext(-2, options)), ErrInvalidArgument, "device")
		ferry := must(NewContext(NoDevice, options))
		defer ferry.Close()
		cache := must(ferry.Allocate(must(ParseLayout(nhd, U8, geometry)), TierSystem, nil))
		defer cache.Close()
		run(ferry.Fill(cache.Blocks(0), Random(1), now, &TransferOptions{Label: (*label)[0]}))
	}()
	collectUntil(t, "the logger is freed", collected.Load)
	equal(t, heard.Load(), true)
}

func TestStagesAreHeldAwaitedAndCancelled(t *testing.T) {
	ferry := hostContext(t)
	src, dst := newHostCache(t, ferry, nhd, true), newHostCache(t, ferry, nhd, false)
	copies := []Copy{{Src: src.Blocks(0), Dst: dst.Blocks(1)}, {Src: src.Blocks(2), Dst: dst.Blocks(3), Stage: 7}}
	transfer := closeLater(t, must(ferry.Submit(copies, now, &TransferOptions{Held: true})))
	check(transfer.Ready(0, now))
	check(transfer.WaitStage(ctx, 0))
	equal(t, dst.block(1), src.block(0))
	equal(t, must(transfer.Poll()), false)

	brief, cancel := context.WithTimeout(ctx, 5*time.Millisecond)
	defer cancel()
	for _, err := range []error{transfer.Wait(brief), transfer.WaitStage(brief, 7), ferry.Drain(brief)} {
		fails(t, err, context.DeadlineExceeded, "")
		fails(t, err, ErrTimeout, "")
	}

	check(transfer.Cancel())
	<-must(transfer.Done())
	fails(t, transfer.Wait(brief), ErrCancelled, "")
	equal(t, append(must(transfer.Statuses(0, 1)), must(transfer.Statuses(1, 1))...), []Status{OK, ErrCancelled})
	equal(t, must(transfer.Reason(0, 0)), nil)
	fails(t, must(transfer.Reason(1, 0)), ErrCancelled, "")
	check(ferry.Drain(ctx))
}

func TestWaitersHoldNoThreadsAndShareOneDescriptor(t *testing.T) {
	const transferCount, waitersEach = 200, 5
	ferry := hostContext(t)
	src, dst := newHostCache(t, ferry, nhd, true), newHostCache(t, ferry, nhd, false)
	descriptors := func() int { return len(must(os.ReadDir("/proc/self/fd"))) }
	threads := pprof.Lookup("threadcreate")
	descriptorsBefore, threadsBefore := descriptors(), threads.Count()

	results := make(chan error)
	var transfers []*Transfer
	for range transferCount {
		transfer := closeLater(t, held(ferry, src.Blocks(0), dst.Blocks(0)))
		transfers = append(transfers, transfer)
		for range waitersEach {
			go func() { results <- transfer.Wait(ctx) }()
		}
	}
	stacks := make([]byte, 16<<20)
	collectUntil(t, "every waiter is parked in Go", func() bool {
		all := string(stacks[:runtime.Stack(stacks, true)])
		return strings.Count(all, "[select") >= transferCount*waitersEach
	})
	// The runtime's poller may have taken three of its own.
	if grown := descriptors() - descriptorsBefore; grown > 1+3 {
		t.Errorf("%d transfers took %d descriptors", transferCount, grown)
	}
	if grown := threads.Count() - threadsBefore; grown > runtime.GOMAXPROCS(0)+transferCount/2 {
		t.Errorf("%d waiters took %d threads", transferCount*waitersEach, grown)
	}
	for _, transfer := range transfers {
		check(transfer.Ready(0, now))
		for range waitersEach {
			check(<-results)
		}
	}
}

func TestStageWaitersTakeFewThreads(t *testing.T) {
	const waiters = 500
	ferry := hostContext(t)
	host := newHostCache(t, ferry, nhd, true)
	transfer := closeLater(t, held(ferry, host.Blocks(0), host.Blocks(1)))
	threads, results := pprof.Lookup("threadcreate"), make(chan error)
	before := threads.Count()
	for range waiters {
		go func() { results <- transfer.WaitStage(ctx, 0) }()
	}
	stacks := make([]byte, 16<<20)
	collectUntil(t, "every waiter is parked in Go", func() bool {
		all := string(stacks[:runtime.Stack(stacks, true)])
		return strings.Count(all, ").WaitStage(") == waiters && strings.Count(all, "[select") >= waiters
	})
	if grown := threads.Count() - before; grown > runtime.GOMAXPROCS(0)+waiters/5 {
		t.Errorf("%d waiters took %d threads", waiters, grown)
	}
	check(transfer.Ready(0, now))
	for range waiters {
		check(<-results)
	}
	equal(t, host.block(1), host.block(0))
}

func TestAContextStopsAScan(t *testing.T) {
	ferry := hostContext(t)
	layout := must(ParseLayout(nhd, U8, Geometry{Blocks: 1, Layers: 1, KV: 1, Tokens: 64, Heads: 1, Dim: 1 << 20}))
	tebibyte := closeLater(t, must(ferry.Allocate(layout, TierSystem, nil))).Blocks(make([]int64, 16384)...)
	brief, cancel := context.WithTimeout(ctx, 5*time.Millisecond)
	defer cancel()
	for _, err := range []error{errorOf(ferry.Checksum(brief, tebibyte, now)), ferry.Verify(brief, tebibyte, Constant(0), now)} {
		fails(t, err, context.DeadlineExceeded, "")
		fails(t, err, ErrCancelled, "")
	}
	check(ferry.Drain(brief))
}

func TestClosingEndsAHeldTransferAndItsWaits(t *testing.T) {
	ferry := hostContext(t)
	host := newHostCache(t, ferry, nhd, false)
	transfer, result := held(ferry, host.Blocks(0), host.Blocks(1)), make(chan error)
	ended := must(transfer.Done())
	go func() { result <- transfer.Wait(ctx) }()
	time.Sleep(5 * time.Millisecond)
	check(transfer.Close())
	<-ended
	fails(t, <-result, ErrClosed, "")

	held(ferry, host.Blocks(0), host.Blocks(1))
	over, cancel := context.WithCancel(ctx)
	cancel()
	collectUntil(t, "a forgotten transfer ends", func() bool { return ferry.Drain(over) == nil })
}

func TestCloseMayRaceWithUse(t *testing.T) {
	for range 50 {
		ferry := hostContext(t)
		host := newHostCache(t, ferry, nhd, true)
		want := must(ferry.Checksum(ctx, host.Blocks(0, 1), now))
		var users sync.WaitGroup
		for range 4 {
			users.Add(1)
			go func() {
				defer users.Done()
				for {
					got, err := ferry.Checksum(ctx, host.Blocks(0, 1), now)
					if errors.Is(err, ErrClosed) {
						return
					} else if err != nil || got[1] != want[1] {
						t.Error(got, err)
					}
				}
			}()
		}
		time.Sleep(100 * time.Microsecond)
		check(errors.Join(host.Close(), ferry.Close()))
		users.Wait()
	}
}

func TestAPanicInACallbackEndsTheProgram(t *testing.T) {
	if os.Getenv("KVFERRY_TEST_CHILD") != "" {
		defer func() { recover() }()
		options := &BorrowOptions{Release: func() { panic("in the callback") }}
		must(hostContext(t).BorrowBytes(make([]byte, 16), options)).Close()
		return
	}
	child := exec.Command(must(os.Executable()), "-test.run="+t.Name())
	child.Env = append(os.Environ(), "KVFERRY_TEST_CHILD=1")
	if output, err := child.CombinedOutput(); err == nil || !strings.Contains(string(output), "panic: in the callback") {
		t.Fatalf("the child ended with %v: %s", err, output)
	}
}
