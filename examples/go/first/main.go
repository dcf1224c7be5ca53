// First offloads three blocks from an engine's cache into a pool with another layout. It needs no GPU.
package main

import (
	"context"
	"fmt"
	"log"
	"slices"

	"kvferry"
)

func main() {
	ferry := must(kvferry.NewContext(kvferry.NoDevice, nil)) // With a GPU: 0, TierDevice and TierPinned.
	defer ferry.Close()
	geometry := kvferry.Geometry{Blocks: 64, Layers: 4, KV: 2, Tokens: 16, Heads: 8, Dim: 128}
	layout := must(kvferry.ParseLayout("layer / kv block token head dim", kvferry.BF16, geometry))
	engine := must(ferry.Allocate(layout, kvferry.TierSystem, nil))
	defer engine.Close()
	layout = must(kvferry.ParseLayout("block head layer kv token dim", kvferry.BF16, geometry))
	pool := must(ferry.Allocate(layout, kvferry.TierSystem, nil))
	defer pool.Close()

	ctx, now := context.Background(), kvferry.Order{}
	src, dst := engine.Blocks(7, 3, 42), pool.Blocks(0, 1, 2)
	check(must(ferry.Fill(src, kvferry.Random(1), now, nil)).Wait(ctx)) // Stands in for the model.
	check(must(ferry.Copy(src, dst)).Wait(ctx))

	if !slices.Equal(must(ferry.Checksum(ctx, src, now)), must(ferry.Checksum(ctx, dst, now))) {
		log.Fatal("the checksums differ")
	}
	fmt.Println("offloaded 3 blocks; the checksums match")
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
