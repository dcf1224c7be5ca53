// Offload is shaped like a control plane. One goroutine for each request puts its blocks from GPU 0 into a store,
// which keeps them in memory and on disk, and gets them back into other blocks of the GPU.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"kvferry"
)

const requests, blocksPerRequest = 8, 4

func serve(ctx context.Context, ferry *kvferry.Context, gpu *kvferry.Cache, kv *kvferry.Binding, request int64) error {
	var first, later []int64
	var keys [][]byte // A real server's key is a hash of all the tokens up to the block's end.
	for index := range int64(blocksPerRequest) {
		first, later = append(first, 2*index*requests+request), append(later, (2*index+1)*requests+request)
		keys = append(keys, fmt.Append(nil, request, index))
	}
	// A waiting goroutine holds no thread.
	await := func(transfer *kvferry.Transfer, err error) error {
		if err != nil {
			return err
		}
		defer transfer.Close()
		return transfer.Wait(ctx)
	}
	now, values := kvferry.Order{}, kvferry.Constant(byte(1+request))
	if err := await(ferry.Fill(gpu.Blocks(first...), values, now, nil)); err != nil {
		return fmt.Errorf("standing in for the model: %w", err)
	}
	if err := await(kv.Put(keys, first, now, nil)); err != nil {
		return fmt.Errorf("putting: %w", err)
	}
	if err := await(kv.Get(keys, later, now, &kvferry.TransferOptions{Priority: 1})); err != nil {
		return fmt.Errorf("getting: %w", err)
	}
	return ferry.Verify(ctx, gpu.Blocks(later...), values, now)
}

func main() {
	folder := must(os.MkdirTemp("", "kvferry")) // A real server names the same one at each start.
	defer os.RemoveAll(folder)
	ferry := must(kvferry.NewContext(0, nil))
	defer ferry.Close()
	geometry := kvferry.Geometry{Blocks: 2 * requests * blocksPerRequest, Layers: 4, KV: 2, Tokens: 16, Heads: 4, Dim: 64}
	layout := must(kvferry.ParseLayout("layer / kv block token head dim", kvferry.BF16, geometry))
	// An engine's own memory would come from Borrow, or from Import if it is another process.
	gpu := must(ferry.Allocate(layout, kvferry.TierDevice, nil))
	defer gpu.Close()
	store := must(ferry.OpenStore(folder, 64<<20, 256<<20, nil))
	kv := must(store.Bind("example-model@1", []kvferry.Member{{Cache: gpu}}, nil))

	ctx, results := context.Background(), make(chan error)
	for request := range int64(requests) {
		go func() { results <- serve(ctx, ferry, gpu, kv, request) }()
	}
	var err error
	for range requests {
		err = errors.Join(err, <-results)
	}
	// Closing flushes. Drain first, because a request that gave up may have left its put in flight.
	if err := errors.Join(err, ferry.Drain(ctx), kv.Close(), store.Close()); err != nil {
		log.Panic(err)
	}
	fmt.Println(requests, "requests went from the GPU to the store and back, and every byte is right")
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return value
}
