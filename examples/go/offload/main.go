// Offload is shaped like a control plane. One goroutine for each request moves its blocks from GPU 0 to
// a pinned pool, on to a block file, and back into other blocks of the GPU.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"time"

	"kvferry"
)

const requests, blocksPerRequest = 8, 4

var geometry = kvferry.Geometry{Blocks: 2 * requests * blocksPerRequest, Layers: 4, KV: 2, Tokens: 16, Heads: 4, Dim: 64}

type server struct {
	ferry     *kvferry.Context
	gpu, pool *kvferry.Cache
	disk      *kvferry.File
}

func (s *server) allocate(axes string, tier kvferry.Tier) (*kvferry.Cache, error) {
	layout, err := kvferry.ParseLayout(axes, kvferry.BF16, geometry)
	if err != nil {
		return nil, err
	}
	return s.ferry.Allocate(layout, tier, nil)
}

func (s *server) open(path string) (err error) {
	logLine := func(_ kvferry.LogLevel, line string) { log.Print(line) }
	if s.ferry, err = kvferry.NewContext(0, &kvferry.ContextOptions{Log: logLine}); err != nil {
		return err
	}
	// An engine's own memory would come from Borrow, or from Import if it is another process.
	if s.gpu, err = s.allocate("layer / kv block token head dim", kvferry.TierDevice); err != nil {
		return err
	}
	if s.pool, err = s.allocate("block head layer kv token dim", kvferry.TierPinned); err != nil {
		return err
	}
	layout, err := s.pool.Layout()
	if err != nil {
		return err
	}
	s.disk, err = kvferry.CreateFile(path, layout, &kvferry.CreateOptions{Identity: "example-model"})
	return err
}

// close drains first, because a request that gave up may have left its transfer in flight.
func (s *server) close() (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	if s.ferry != nil {
		err = s.ferry.Drain(ctx)
	}
	return errors.Join(err, s.disk.Close(), s.pool.Close(), s.gpu.Close(), s.ferry.Close())
}

func (s *server) serve(ctx context.Context, request int64) error {
	var first, later, saved []int64
	var hashes []uint64 // A real server tags each block with the hash of its prefix.
	for index := range int64(blocksPerRequest) {
		first = append(first, 2*index*requests+request)
		later = append(later, (2*index+1)*requests+request)
		saved = append(saved, request*blocksPerRequest+index)
		hashes = append(hashes, uint64(request<<32|index))
	}
	computed, restored := s.gpu.Blocks(first...), s.gpu.Blocks(later...)
	pooled, stored := s.pool.Blocks(saved...), s.disk.Blocks(saved...).Tags(hashes...)

	// A waiting goroutine holds no thread.
	await := func(transfer *kvferry.Transfer, err error) error {
		if err != nil {
			return err
		}
		defer transfer.Close()
		return transfer.Wait(ctx)
	}
	onStream := kvferry.On(kvferry.LegacyStream)
	if err := await(s.ferry.Fill(computed, kvferry.Random(uint64(request)), onStream, nil)); err != nil {
		return fmt.Errorf("standing in for the model: %w", err)
	}
	offload, err := s.ferry.Copy(computed, pooled)
	if err != nil {
		return fmt.Errorf("offloading: %w", err)
	}
	defer offload.Close()
	// The write starts by itself when the offload has arrived, and fails if that does.
	spill := []kvferry.Copy{{Src: pooled, Dst: stored}}
	if err := await(s.ferry.Submit(spill, kvferry.Order{}, &kvferry.TransferOptions{After: offload})); err != nil {
		return fmt.Errorf("spilling: %w", err)
	}
	urgent := &kvferry.TransferOptions{Priority: 1, Label: fmt.Sprint("request ", request)}
	if err := await(s.ferry.Submit([]kvferry.Copy{{Src: stored, Dst: restored}}, kvferry.Order{}, urgent)); err != nil {
		return fmt.Errorf("restoring: %w", err)
	}

	before, err := s.ferry.Checksum(ctx, computed, kvferry.Order{})
	if err != nil {
		return err
	}
	after, err := s.ferry.Checksum(ctx, restored, kvferry.Order{})
	if err == nil && !slices.Equal(before, after) {
		err = fmt.Errorf("request %d came back with checksums %x, not %x", request, after, before)
	}
	return err
}

func run(ctx context.Context) (err error) {
	folder, err := os.MkdirTemp("", "kvferry")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	var s server
	defer func() { err = errors.Join(err, s.close()) }()
	if err := s.open(filepath.Join(folder, "blocks.kvf")); err != nil {
		return err
	}

	results := make(chan error)
	for request := range int64(requests) {
		go func() { results <- s.serve(ctx, request) }()
	}
	for range requests {
		err = errors.Join(err, <-results)
	}
	return err
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := run(ctx); err != nil {
		log.Fatal(err)
	}
	fmt.Println(requests, "requests went from the GPU to the pool, to the file and back; the checksums match")
}
