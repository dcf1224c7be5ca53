package kvferry_test

import (
	"encoding/binary"
	"runtime"
	"testing"

	. "kvferry"
)

// pinned copies data into pinned memory.
func pinned(t *testing.T, ferry *Context, data []byte) (Address, []byte) {
	buffer := closeLater(t, must(ferry.AllocateBuffer(uint64(len(data)), TierPinned, nil)))
	copy(must(buffer.Bytes()), data)
	return must(buffer.Info()).Address, must(buffer.Bytes())
}

func pinnedWords(t *testing.T, ferry *Context, words ...Address) Address {
	var data []byte
	for _, word := range words {
		data = binary.NativeEndian.AppendUint64(data, uint64(word))
	}
	address, _ := pinned(t, ferry, data)
	return address
}

func TestTheDriverIsDescribed(t *testing.T) {
	gpuContext(t)
	driver, device := must(Driver()), must(Device(0))
	if driver.Version < 12040 || driver.Devices < 1 || device.Name == "" || device.ComputeCapability < 75 {
		t.Fatal(driver, device)
	}
}

func TestStreamsOrderCopiesWithDeviceIDs(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	ferry, layout := gpuContext(t), must(ParseLayout(hnd, U16, geometry))
	src, dst := newHostCache(t, ferry, nhd, true), newHostCache(t, ferry, nhd, false)
	first := closeLater(t, must(ferry.Allocate(layout, TierDevice, nil)))
	second := closeLater(t, must(ferry.Allocate(layout, TierDevice, nil)))
	gather := []Copy{{Src: first.BlocksIn(DeviceTable[int64](pinnedWords(t, ferry, 3, 1), 2)), Dst: second.Blocks(0, 1)}}
	fails(t, errorOf(ferry.Submit(gather, On(0), nil)), ErrInvalidArgument, "stream")

	onboard := must(ferry.Copy(src.Blocks(0, 2), first.Blocks(1, 3)))
	check(onboard.WaitStageStream(ctx, 0, PerThreadStream))
	check(onboard.WaitStream(ctx, PerThreadStream))
	gathered := must(ferry.Submit(gather, On(PerThreadStream), nil))
	event := closeLater(t, must(ferry.NewEvent()))
	check(event.Record(PerThreadStream))
	check(event.WaitStream(LegacyStream))
	run(ferry.Submit([]Copy{{Src: second.Blocks(0, 1), Dst: dst.Blocks(0, 1)}}, After(LegacyStream), nil))
	run(gathered, nil)
	run(onboard, nil)
	equal(t, [][]byte{dst.block(0), dst.block(1)}, [][]byte{src.block(2), src.block(0)})
	equal(t, errorOf(ferry.ImportEvent(must(event.Bytes())[1:])) != nil, true)
}

func TestBatchesAndPermutes(t *testing.T) {
	ferry := gpuContext(t)
	source, _ := pinned(t, ferry, newHostCache(t, ferry, nhd, true).block(0))
	result, values := pinned(t, ferry, make([]byte, blockBytes))
	buffer := closeLater(t, must(ferry.AllocateBuffer(blockBytes, TierDevice, nil)))
	fails(t, errorOf(buffer.Bytes()), ErrInvalidArgument, "device memory")
	device := must(buffer.Info()).Address

	batch := Batch{Src: []Address{source, source + 32}, Dst: []Address{device, device + 32}, Sizes: []uint64{32, 224}, Kind: DeviceToHost}
	fails(t, errorOf(ferry.CopyBatch(batch, LegacyStream, nil)), ErrInvalidArgument, "")
	batch.Kind = HostToDevice
	run(ferry.CopyBatch(batch, LegacyStream, nil))
	table := pinnedWords(t, ferry, source+256, device+256, device, result)
	run(ferry.CopyBatch(Batch{Tables: &BatchTables{Src: table, Dst: table + 8, Count: 1}, PairSize: 256}, LegacyStream, nil))

	one := geometry
	one.Blocks = 1
	run(ferry.Permute(Permute{
		Src: table + 16, Dst: table + 24, SrcForm: FormNHDOperational,
		DstForm: FormUniversal, Dtype: U16, Geometry: one,
	}, LegacyStream, nil))
	for at := range blockBytes / 2 {
		equal(t, element(values, at), 1+at/8%16*16+at/128*8+at%8)
	}
}
