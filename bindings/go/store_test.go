package kvferry_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	. "kvferry"
)

const budget = 16 << 20

func keys(names string) [][]byte { return bytes.Fields([]byte(names)) }

func ids(blocks ...int64) []int64 { return blocks }

func newStore(t *testing.T, ferry *Context, memoryBytes, diskBytes uint64) *Store {
	return closeLater(t, must(ferry.OpenStore(t.TempDir(), memoryBytes, diskBytes, nil)))
}

func bindCache(t *testing.T, store *Store, identity string, cache *Cache) *Binding {
	return closeLater(t, must(store.Bind(identity, []Member{{Cache: cache}}, nil)))
}

func allocate(t *testing.T, ferry *Context, dtype Dtype, shape Geometry, tier Tier) *Cache {
	return closeLater(t, must(ferry.Allocate(must(ParseLayout(nhd, dtype, shape)), tier, nil)))
}

// closedStore gives the folder of a store with blocks 3 and 1 of src under the keys a and b.
func closedStore(t *testing.T, ferry *Context, src *Cache) string {
	folder := t.TempDir()
	store := must(ferry.OpenStore(folder, budget, budget, nil))
	kv := bindCache(t, store, "model", src)
	run(kv.Put(keys("a b"), ids(3, 1), now, nil))
	check(errors.Join(ferry.Drain(ctx), kv.Close(), store.Close()))
	return folder
}

func TestAStoreGivesBlocksBackAfterARestartAndAMissFailsAlone(t *testing.T) {
	ferry := hostContext(t)
	src, dst := newHostCache(t, ferry, nhd, true), newHostCache(t, ferry, nhd, false)
	fails(t, errorOf(ferry.OpenStore(t.TempDir(), KeepBudget, KeepBudget, nil)), ErrNotFound, "there is none")
	folder := closedStore(t, ferry, src.Cache)
	store := closeLater(t, must(ferry.OpenStore(folder, KeepBudget, KeepBudget, nil)))
	kv := bindCache(t, store, "model", dst.Cache)
	equal(t, must(kv.Match(keys("a x b"))), 1)
	equal(t, must(kv.Contains(keys("a x b"))), []bool{true, false, true})
	get := closeLater(t, must(kv.Get(keys("a x b"), ids(0, 1, 2), now, nil)))
	fails(t, get.Wait(ctx), ErrNotFound, "")
	equal(t, must(get.Statuses(0, 3)), []Status{OK, ErrNotFound, OK})
	equal(t, [][]byte{dst.block(0), dst.block(1), dst.block(2)}, [][]byte{src.block(3), dst.block(3), src.block(1)})

	stats, page := must(store.Stats()), must(store.PrometheusText())
	equal(t, []uint64{stats["disk_budget_bytes"], stats["disk_hits"], stats["misses"]}, []uint64{budget, 2, 1})
	equal(t, strings.Contains(page, "\nkvferry_store_keys 2\n") && strings.Count(page, "\n") == 3*len(stats), true)

	equal(t, must(store.Warnings()), nil)
	warnings := must(closeLater(t, must(ferry.OpenStore(folder, budget, 2*budget, nil))).Warnings())
	equal(t, len(warnings) == 1 && strings.Contains(warnings[0], "their budgets stand"), true)
}

func TestAStoreRefusesBadArguments(t *testing.T) {
	ferry := hostContext(t)
	src, store := newHostCache(t, ferry, nhd, true), newStore(t, ferry, budget, 0)
	kv := bindCache(t, store, "model", src.Cache)
	fails(t, errorOf(kv.Put(keys("a b"), ids(0), now, nil)), ErrInvalidArgument, "1 blocks for 2 keys")
	fails(t, errorOf(kv.Match([][]byte{nil})), ErrInvalidArgument, "keys[0] has 0 bytes")
	fails(t, kv.Remove(ctx, [][]byte{make([]byte, MaxKeyBytes+1)}), ErrInvalidArgument, "keys[0] has 65 bytes")
	fails(t, errorOf(kv.Feed(0, -1)), ErrInvalidArgument, "-1")
	fails(t, errorOf(store.Bind("a\x00b", []Member{{Cache: src.Cache}}, nil)), ErrInvalidArgument, "NUL")
	fails(t, errorOf(store.Bind("model", []Member{{}}, nil)), ErrInvalidArgument, "cache")
	fails(t, store.Clear(ctx, ""), ErrInvalidArgument, "hexadecimal")
	fails(t, (*Store)(nil).Flush(ctx), ErrInvalidArgument, "NULL")
	fails(t, errorOf((*Hold)(nil).Held()), ErrInvalidArgument, "NULL")
	run(kv.Put(nil, nil, now, nil))
	equal(t, must(kv.Contains(nil)), []bool{})
	equal(t, must(store.Stats())["keys"], 0)

	check(errors.Join(store.Close(), store.Close(), kv.Close(), (*Store)(nil).Close(), (*Hold)(nil).Close()))
	fails(t, store.Flush(ctx), ErrClosed, "")
	fails(t, errorOf(kv.Hold(keys("a"), nil)), ErrClosed, "")
}

func TestAKeyIsThereOnceEveryRankAndCacheHasPutIt(t *testing.T) {
	ferry := hostContext(t)
	values, scales := newHostCache(t, ferry, nhd, false), newHostCache(t, ferry, nhd, false)
	store := newStore(t, ferry, budget, 0)
	members := []Member{{Name: "v", Cache: values.Cache}, {Name: "s", Cache: scales.Cache}}
	whole := closeLater(t, must(store.Bind("model", members, nil)))
	for rank := range uint64(4) {
		equal(t, must(whole.Match(keys("a"))), 0)
		cache := allocate(t, ferry, U16, Geometry{Blocks: 1, Layers: 1, KV: 2, Tokens: 4, Heads: 1, Dim: 8}, TierSystem)
		run(ferry.Fill(cache.Blocks(0), Constant(byte(1+rank)), now, nil))
		shard := func(name string) Member {
			return Member{Name: name, Cache: cache, FirstLayer: rank / 2, TotalLayers: 2, FirstHead: rank % 2, TotalHeads: 2}
		}
		kv := closeLater(t, must(store.Bind("model", []Member{shard("s"), shard("v")}, &BindOptions{Context: ferry})))
		run(kv.Put(keys("a"), ids(0), now, nil))
	}
	run(whole.Get(keys("a"), ids(0), now, nil))
	for at, value := range values.block(0) {
		equal(t, int(value), 1+at/(blockBytes/2)*2+at/16%2)
	}
	equal(t, scales.data, values.data)
}

func TestASchedulerHoldsKeysAndPrefetchesThem(t *testing.T) {
	ferry := hostContext(t)
	src := newHostCache(t, ferry, nhd, true)
	store := closeLater(t, must(ferry.OpenStore(closedStore(t, ferry, src.Cache), budget, budget, nil)))
	members := []Member{{Layout: must(src.Layout())}}
	scheduler := closeLater(t, must(store.Bind("model", members, nil)))
	hold := closeLater(t, must(scheduler.Hold(keys("a x b"), &HoldOptions{InMemory: true})))
	equal(t, []int{hold.Count(), must(hold.CountInMemory())}, []int{1, 0})
	equal(t, must(hold.Held()), []bool{true, false, false})
	run(scheduler.Prefetch(keys("a"), nil))
	equal(t, must(hold.CountInMemory()), 1)
	window := closeLater(t, must(store.Bind("model", members, &BindOptions{NoPrefix: true})))
	equal(t, must(closeLater(t, must(window.Hold(keys("a x b"), nil))).Held()), []bool{true, false, true})
}

func TestAPutFindsNoRoomUntilAHoldIsClosedOrCollected(t *testing.T) {
	ferry := hostContext(t)
	large := allocate(t, ferry, U8, Geometry{Blocks: 1, Layers: 10, KV: 2, Tokens: 64, Heads: 64, Dim: 128}, TierSystem)
	kv := bindCache(t, newStore(t, ferry, budget, 0), "model", large)
	put := func(key string) error { return closeLater(t, must(kv.Put(keys(key), ids(0), now, nil))).Wait(ctx) }
	check(put("a"))
	hold := must(kv.Hold(keys("a"), nil))
	fails(t, put("b"), ErrNoRoom, "")
	check(hold.Close())
	check(put("b"))
	equal(t, must(kv.Hold(keys("b"), nil)).Count(), 1)
	collectUntil(t, "the hold is closed", func() bool { return put("c") == nil })
}

func TestABindingKeepsItsStoreAndItsSliceAndAPutCopiesItsArguments(t *testing.T) {
	ferry := hostContext(t)
	dst, folder := newHostCache(t, ferry, nhd, false), t.TempDir()
	var released atomic.Bool
	kv := func() *Binding {
		data := bytes.Repeat([]byte{42}, 4*blockBytes)
		clear(data[blockBytes:])
		buffer := must(ferry.BorrowBytes(data, &BorrowOptions{Release: func() { released.Store(true) }}))
		defer buffer.Close()
		cache := must(Bind(must(dst.Layout()), buffer.At(0)))
		defer cache.Close()
		store := must(ferry.OpenStore(folder, budget, budget, nil))
		defer store.Close()
		return must(store.Bind("model", []Member{{Cache: cache}}, nil))
	}()
	names, blocks := keys("a"), ids(0)
	put := must(kv.Put(names, blocks, now, &TransferOptions{Held: true}))
	names[0][0], blocks[0] = 'b', 1
	check(kv.Close())
	runtime.GC()
	equal(t, released.Load(), false)
	run(put, put.Ready(0, now))
	collectUntil(t, "the slice is released", released.Load)

	store := closeLater(t, must(ferry.OpenStore(folder, budget, budget, nil)))
	run(bindCache(t, store, "model", dst.Cache).Get(keys("a"), ids(2), now, nil))
	equal(t, dst.block(2), bytes.Repeat([]byte{42}, blockBytes))
}

func TestTheFeedTellsOfPutsRemovalsAndClears(t *testing.T) {
	ferry := hostContext(t)
	src, store := newHostCache(t, ferry, nhd, true), newStore(t, ferry, budget, budget)
	kv, other := bindCache(t, store, "first", src.Cache), bindCache(t, store, "second", src.Cache)
	run(kv.Put(keys("a\x00b"), ids(0), now, nil))
	check(kv.Remove(ctx, keys("a\x00b x")))
	start := must(kv.Feed(0, 1))
	rest := must(kv.Feed(start.Cursor, 8))
	equal(t, start.Events, []KeyEvent{{Kind: KeyStored, Key: []byte("a\x00b")}})
	equal(t, rest.Events, []KeyEvent{{Kind: KeyEvicted, Key: []byte("a\x00b")}})
	equal(t, []bool{rest.HasDropped, must(kv.Feed(1, 8)).HasDropped}, []bool{false, true})

	run(kv.Put(keys("a"), ids(0), now, nil))
	run(other.Put(keys("a b"), ids(0, 1), now, nil))
	check(store.Flush(ctx))
	spaces := must(store.Spaces())
	equal(t, spaces[0], SpaceInfo{
		ID: must(other.Space()), Identity: "second", Geometry: "U16 layers=2 kv=2 tokens=4 heads=2 dim=8", Keys: 2,
		BlockBytes: blockBytes, StoredBytes: 2 * blockBytes, MemoryBytes: 2 * blockBytes, DiskBytes: 2 * blockBytes,
	})
	matches := func() []int { return []int{must(kv.Match(keys("a"))), must(other.Match(keys("a")))} }
	check(kv.Clear(ctx))
	equal(t, must(kv.Feed(rest.Cursor, 8)).Events[1].Kind, KeyCleared)
	equal(t, matches(), []int{0, 1})
	run(kv.Put(keys("a"), ids(0), now, nil))
	check(store.Clear(ctx, spaces[0].ID))
	equal(t, matches(), []int{1, 0})
	check(store.ClearAll(ctx))
	equal(t, must(store.Spaces()), []SpaceInfo{})
}

func TestOnlyAStoreWithACodecPacks(t *testing.T) {
	ferry := hostContext(t)
	cache := allocate(t, ferry, BF16, Geometry{Blocks: 1, Layers: 1, KV: 2, Tokens: 16, Heads: 2, Dim: 128}, TierSystem)
	for _, noCodec := range []bool{false, true} {
		store := closeLater(t, must(ferry.OpenStore(t.TempDir(), budget, 0, &StoreOptions{NoCodec: noCodec})))
		run(bindCache(t, store, "model", cache).Put(keys("a"), ids(0), now, nil))
		stats := must(store.Stats())
		equal(t, stats["stored_bytes"] == stats["raw_bytes"], noCodec)
	}
}

func TestDamageToAStoreIsFoundAndRepaired(t *testing.T) {
	ferry := hostContext(t)
	folder := closedStore(t, ferry, newHostCache(t, ferry, nhd, true).Cache)
	blocks := must(os.OpenFile(filepath.Join(folder, "kvferry.blocks"), os.O_WRONLY, 0))
	check(errors.Join(errorOf(blocks.WriteString("junk")), blocks.Close()))
	store := must(ferry.OpenStore(folder, budget, budget, nil))
	var told uint64
	found := must(store.Verify(ctx, &StoreVerifyOptions{Progress: func(done, _ uint64) { told = done }}))
	equal(t, found, Verification{Parts: 2, Bytes: 2 * blockBytes, DamagedParts: 1})
	equal(t, told, found.Bytes)
	equal(t, must(store.Verify(ctx, &StoreVerifyOptions{Repair: true})), found)
	equal(t, must(store.Verify(ctx, nil)), Verification{Parts: 1, Bytes: blockBytes})

	check(errors.Join(store.Close(), os.Remove(filepath.Join(folder, "kvferry.index"))))
	fails(t, errorOf(ferry.OpenStore(folder, budget, budget, nil)), ErrCorrupt, "--repair")
	repaired := closeLater(t, must(ferry.OpenStore(folder, budget, budget, &StoreOptions{Repair: true})))
	equal(t, len(must(repaired.Warnings())), 1)
}

func TestAVerifyThatIsGivenUpGoesOnInSilence(t *testing.T) {
	ferry := hostContext(t)
	folder := closedStore(t, ferry, newHostCache(t, ferry, nhd, true).Cache)
	// A damaged record is looked at twice, a while apart, so this check cannot end at once.
	store := must(ferry.OpenStore(folder, budget, budget, nil))
	index := must(os.OpenFile(filepath.Join(folder, "kvferry.index"), os.O_WRONLY, 0))
	check(errors.Join(errorOf(index.WriteAt([]byte("junk"), 3*4096+64)), index.Close()))
	ended, cancel := context.WithCancel(ctx)
	cancel()
	var returned, toldLate atomic.Bool
	_, err := store.Verify(ended, &StoreVerifyOptions{
		Repair: true, Progress: func(_, _ uint64) { toldLate.Store(returned.Load()) },
	})
	returned.Store(true)
	fails(t, err, context.Canceled, "goes on")
	fails(t, err, ErrTimeout, "")
	collectUntil(t, "the index is mended", func() bool { return must(store.Verify(ctx, nil)).DamagedRecords == 0 })
	check(store.Close())
	equal(t, toldLate.Load(), false)
}

func TestAStoreMayBeClosedWhileGoroutinesUseIt(t *testing.T) {
	ferry := hostContext(t)
	store := newStore(t, ferry, budget, budget)
	kv := bindCache(t, store, "model", newHostCache(t, ferry, nhd, true).Cache)
	use := func(key [][]byte) error {
		put, err := kv.Put(key, ids(0), now, nil)
		if err != nil {
			return err
		}
		run(put, nil)
		hold, err := kv.Hold(key, nil)
		return errors.Join(err, hold.Close(), store.Flush(ctx), errorOf(store.Spaces()))
	}
	var started sync.WaitGroup
	results := make(chan error)
	for worker := range 8 {
		started.Add(1)
		go func() {
			err := use(keys("first"))
			started.Done()
			for turn := 0; err == nil; turn++ {
				err = use(keys(fmt.Sprint(worker, "/", turn)))
			}
			results <- err
		}()
	}
	started.Wait()
	check(errors.Join(store.Close(), kv.Close()))
	for range 8 {
		fails(t, <-results, ErrClosed, "")
	}
}

func TestAGPUPutsAndGetsByLayer(t *testing.T) {
	ferry := gpuContext(t)
	src, dst := newHostCache(t, ferry, nhd, true), newHostCache(t, ferry, nhd, false)
	gpu := allocate(t, ferry, U16, geometry, TierDevice)
	kv := bindCache(t, newStore(t, ferry, budget, budget), "model", gpu)
	put := must(kv.PutByLayer(keys("a"), ids(1), now, &TransferOptions{Held: true}))
	for layer := range geometry.Layers {
		equal(t, must(kv.Match(keys("a"))), 0)
		run(ferry.Copy(src.Blocks(2).Layers(layer, 1), gpu.Blocks(1).Layers(layer, 1)))
		check(put.Ready(uint32(layer), After(LegacyStream)))
	}
	run(put, nil)
	get := must(kv.GetByLayer(keys("a"), ids(3), After(LegacyStream), nil))
	run(get, get.WaitStageStream(ctx, 1, LegacyStream))
	run(ferry.Copy(gpu.Blocks(3), dst.Blocks(0)))
	equal(t, dst.block(0), src.block(2))
}
