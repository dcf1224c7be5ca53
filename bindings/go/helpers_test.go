package kvferry_test

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"reflect"
	"strings"
	"testing"

	. "kvferry"
)

const (
	nhd        = "block layer kv token head dim"
	hnd        = "block layer kv head token dim"
	blockBytes = 2 * 2 * 2 * 4 * 2 * 8
)

var (
	geometry = Geometry{Blocks: 4, Layers: 2, KV: 2, Tokens: 4, Heads: 2, Dim: 8}
	ctx      = context.Background()
	now      = Order{}
)

// These two panic, because a function that takes a call's two results can take no *testing.T.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func errorOf[T any](_ T, err error) error { return err }

func run(transfer *Transfer, err error) {
	check(err)
	check(transfer.Wait(ctx))
	check(transfer.Close())
}

func closeLater[T io.Closer](t *testing.T, handle T) T {
	t.Cleanup(func() { check(handle.Close()) })
	return handle
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

func fails(t *testing.T, err, want error, words string) {
	t.Helper()
	if !errors.Is(err, want) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got the error %v, want %v with %q", err, want, words)
	}
}

func hostContext(t *testing.T) *Context { return closeLater(t, must(NewContext(NoDevice, nil))) }

func gpuContext(t *testing.T) *Context {
	ferry, err := NewContext(0, nil)
	if errors.Is(err, ErrNoGPU) && os.Getenv("KVFERRY_REQUIRE_GPU") != "1" {
		t.Skip("skipped:", err)
	}
	return closeLater(t, must(ferry, err))
}

// A hostCache lies in a Go slice, and holds distinct 16-bit values or zeros.
type hostCache struct {
	*Cache
	data []byte
}

func newHostCache(t *testing.T, ferry *Context, axes string, numbered bool) hostCache {
	data := make([]byte, 4*blockBytes)
	for at := 0; numbered && at < len(data)/2; at++ {
		binary.LittleEndian.PutUint16(data[2*at:], uint16(1+at))
	}
	buffer := must(ferry.BorrowBytes(data, nil))
	defer buffer.Close()
	return hostCache{closeLater(t, must(Bind(must(ParseLayout(axes, U16, geometry)), buffer.At(0)))), data}
}

func (c hostCache) block(id int) []byte { return c.data[id*blockBytes:][:blockBytes] }

func element(data []byte, at int) int { return int(binary.LittleEndian.Uint16(data[2*at:])) }

func held(ferry *Context, src, dst Side) *Transfer {
	return must(ferry.Submit([]Copy{{Src: src, Dst: dst}}, now, &TransferOptions{Held: true}))
}
