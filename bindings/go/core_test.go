package kvferry_test

import (
	"encoding/binary"
	"errors"
	"math"
	"strings"
	"testing"

	. "kvferry"
)

func TestLayouts(t *testing.T) {
	equal(t, strings.Count(Version(), "."), 2)
	equal(t, F32.Size(), 4)
	shape := Geometry{7, 3, 2, 4, 5, 8}
	layout := must(ParseLayout("layer / kv block token head dim", BF16, shape))
	strides := []Stride{{AxisLayer, 3, 0}, {AxisKV, 2, 2240}, {AxisBlock, 7, 320}, {AxisToken, 4, 80}, {AxisHead, 5, 16}, {AxisDim, 8, 2}}
	equal(t, must(layout.Info()), LayoutInfo{
		Dtype: BF16, Geometry: shape, BufferCount: 3, BufferBytes: 4480,
		BlockBytes: 1920, Strides: strides, BufferAxes: 1,
	})
	buffer, offset, err := layout.Locate(3, 2, 1)
	equal(t, []any{buffer, offset, err}, []any{uint64(2), uint64(3200), nil})
	equal(t, must(NewLayout(strides, 1, BF16)).String(), layout.String())
	equal(t, strings.Contains(layout.String(), "block:7"), true)
}

func TestErrorsMatchTheirStatus(t *testing.T) {
	_, err := ParseLayout("colour", U8, geometry)
	fails(t, err, ErrInvalidArgument, "colour")
	var failure *Error
	equal(t, errors.As(err, &failure) && failure.Status == ErrInvalidArgument && !errors.Is(err, ErrIO), true)
	fails(t, errorOf(ParseLayout("universal\x00x", U8, geometry)), ErrInvalidArgument, "NUL")
	equal(t, Status(99).Error(), "kvferry.Status(99)")
}

func TestBadHandlesAndAddressesAreRefused(t *testing.T) {
	ferry := hostContext(t)
	host := newHostCache(t, ferry, nhd, false)
	fails(t, errorOf(ferry.Allocate(nil, TierSystem, nil)), ErrInvalidArgument, "layout")
	fails(t, errorOf(ferry.Copy(Side{}, host.Blocks(0))), ErrInvalidArgument, "src")
	fails(t, (*Transfer)(nil).Wait(ctx), ErrInvalidArgument, "transfer")
	fails(t, errorOf(new(Context).Counter(CounterBytes, RouteAny)), ErrClosed, "")
	fails(t, errorOf(ferry.BorrowBytes(nil, nil)), ErrInvalidArgument, "")
	fails(t, errorOf(ferry.Checksum(ctx, host.BlocksIn(DeviceTable[int32](8, -1)), now)), ErrInvalidArgument, "-1")
	check(errors.Join(host.Close(), host.Close(), (*Cache)(nil).Close()))
	fails(t, errorOf(ferry.Checksum(ctx, host.Blocks(0), now)), ErrClosed, "")
}

func TestBuffersAndCaches(t *testing.T) {
	ferry := hostContext(t)
	buffer := closeLater(t, must(ferry.AllocateBuffer(4*blockBytes+64, TierSystem, &AllocateOptions{Alignment: 1 << 20})))
	info := must(buffer.Info())
	equal(t, info, BufferInfo{
		Address: info.Address >> 20 << 20, Bytes: 4*blockBytes + 64, Tier: TierSystem,
		Device: NoDevice, ReadOnly: false,
	})
	absent := uint32(1000)
	equal(t, errorOf(ferry.AllocateBuffer(16, TierSystem, &AllocateOptions{NUMANode: &absent})) != nil, true)

	layout := must(ParseLayout(nhd, U16, geometry))
	fails(t, errorOf(Bind(layout, buffer.At(128))), ErrInvalidArgument, "")
	bound := closeLater(t, must(Bind(layout, buffer.At(64))))
	equal(t, must(bound.Locate(1, 0, 0)), info.Address+64+blockBytes)
	equal(t, must(bound.Layout()).String(), layout.String())
	run(ferry.Fill(bound.Blocks(0), Constant(9), now, nil))
	equal(t, must(buffer.Bytes())[63:65], []byte{0, 9})

	borrowed := closeLater(t, must(ferry.Borrow(layout, []Address{info.Address + 64}, 4*blockBytes, &BorrowOptions{ReadOnly: true})))
	equal(t, must(borrowed.Info()), CacheInfo{Tier: TierSystem, Device: NoDevice, ReadOnly: true})
	check(ferry.Verify(ctx, borrowed.Blocks(0), Constant(9), now))
	fails(t, ferry.Verify(ctx, borrowed.Blocks(0), Sequence(), now), ErrCorrupt, "")
}

func TestACopyTransposes(t *testing.T) {
	ferry := hostContext(t)
	src, dst := newHostCache(t, ferry, nhd, true), newHostCache(t, ferry, hnd, false)
	copied := Copy{Src: src.BlocksIn(HostTable([]int32{3})), Dst: dst.Blocks(1)}
	route := must(ferry.Explain(copied, now))
	equal(t, []any{route.Route, route.RunBytes, route.Reason != ""}, []any{RouteCPU, uint64(16), true})
	run(ferry.Submit([]Copy{copied}, now, nil))
	for at := range blockBytes / 2 {
		dim, token, head, region := at%8, at/8%4, at/32%2, at/64
		equal(t, element(dst.block(1), at), 1+3*256+region*64+token*16+head*8+dim)
	}
	equal(t, must(ferry.Counter(CounterBytes, RouteCPU)), blockBytes)
	equal(t, must(ferry.Checksum(ctx, copied.Src, now)), must(ferry.Checksum(ctx, copied.Dst, now)))
	run(ferry.Copy(src.Blocks(), dst.Blocks()))
}

func TestEachRangeReachesItsOwnAxis(t *testing.T) {
	ferry := hostContext(t)
	src, dst := newHostCache(t, ferry, nhd, true), newHostCache(t, ferry, nhd, false)
	run(ferry.Copy(src.Blocks(2).Layers(1, 1).KV(0, 1).Heads(1, 1).Tokens(3, 1), dst.Slots(5).Layers(0, 1).KV(1, 1).Heads(0, 1)))
	want := make([]byte, len(dst.data))
	copy(want[2*(256+64+16):], src.data[2*(512+128+3*16+8):][:16])
	equal(t, dst.data, want)
}

func TestACopyByLayerHasAStageForEachLayer(t *testing.T) {
	ferry := hostContext(t)
	src, dst := newHostCache(t, ferry, nhd, true), newHostCache(t, ferry, nhd, false)
	copies := []Copy{{Src: src.Blocks(2), Dst: dst.Blocks(0), ByLayer: true}}
	transfer := must(ferry.Submit(copies, now, &TransferOptions{Held: true}))
	check(transfer.Ready(0, now))
	check(transfer.WaitStage(ctx, 0))
	equal(t, dst.block(0)[:blockBytes/2], src.block(2)[:blockBytes/2])
	equal(t, dst.block(0)[blockBytes/2:], make([]byte, blockBytes/2))
	run(transfer, transfer.Ready(1, now))
	equal(t, dst.block(0), src.block(2))
}

func TestACastTakesItsScale(t *testing.T) {
	ferry := hostContext(t)
	fp8 := closeLater(t, must(ferry.Allocate(must(ParseLayout(nhd, F8E4M3, geometry)), TierSystem, nil)))
	data := make([]byte, 8*blockBytes)
	f32 := closeLater(t, must(Bind(must(ParseLayout(nhd, F32, geometry)), closeLater(t, must(ferry.BorrowBytes(data, nil))).At(0))))
	const two = 0x40
	run(ferry.Fill(fp8.Blocks(0), Constant(two), now, nil))
	cast := Copy{Src: fp8.Blocks(0), Dst: f32.Blocks(0), Cast: true, Scales: []float32{3}}
	run(ferry.Submit([]Copy{cast}, now, nil))
	equal(t, math.Float32frombits(binary.LittleEndian.Uint32(data)), 6)
	cast.Route = RouteRing
	fails(t, errorOf(ferry.Submit([]Copy{cast}, now, nil)), ErrUnsupported, "")
}

func TestRawCopies(t *testing.T) {
	ferry := hostContext(t)
	text := []byte("ab......")
	buffer := closeLater(t, must(ferry.BorrowBytes(text, nil)))
	address := must(buffer.Info()).Address
	run(ferry.CopyBytes(address, address+2, 1, Inferred, now, nil))
	run(ferry.SetBytes(address+3, 'c', 1, now, nil))
	run(ferry.CopyBuffer(buffer.At(1), buffer.At(4), 2, now, nil))
	run(ferry.SetBuffer(buffer.At(7), 'd', 1, now, nil))
	equal(t, string(text), "abacba.d")
	equal(t, must(RoundUp(17)), 32)
	fails(t, errorOf(ferry.CopyBatch(Batch{Src: []Address{address}}, LegacyStream, nil)), ErrInvalidArgument, "0 destinations")
}
