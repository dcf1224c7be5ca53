package kvferry_test

import (
	"testing"

	. "kvferry"
)

// A block is one packet. These are the room that it takes raw, as a constant, and as random bytes.
const rawBytes, leastBytes, longestBytes = 4096, 2816, 4100

func onePacketBlocks(t *testing.T) *Layout {
	return closeLater(t, must(ParseLayout("universal", BF16, Geometry{4, 1, 1, 16, 1, 128})))
}

func TestAPackedPoolGivesEveryBitBackAndSaysWhatItSaved(t *testing.T) {
	ferry, layout := hostContext(t), onePacketBlocks(t)
	raw := closeLater(t, must(ferry.Allocate(layout, TierSystem, nil)))
	pool := closeLater(t, must(ferry.Allocate(layout, TierSystem, &AllocateOptions{Codec: CodecLossless})))
	equal(t, must(pool.Info()), CacheInfo{Tier: TierSystem, Device: NoDevice, Codec: CodecLossless})
	run(ferry.Fill(raw.Blocks(0), Constant(0x3f), now, nil))
	run(ferry.Fill(raw.Blocks(1), Random(1), now, nil))
	run(ferry.Copy(raw.Blocks(0, 1), pool.Blocks(3, 2)))
	run(ferry.Copy(pool.Blocks(3, 2), raw.Blocks(2, 3)))
	equal(t, must(ferry.Checksum(ctx, raw.Blocks(2, 3), now)), must(ferry.Checksum(ctx, raw.Blocks(0, 1), now)))

	equal(t, must(pool.StoredBytes(3, 2)), []uint64{leastBytes, longestBytes})
	equal(t, must(pool.StoredBytes()), []uint64{})
	equal(t, must(ferry.Counter(CounterPackedRawBytes, RouteAny)), 2*rawBytes)
	equal(t, must(ferry.Counter(CounterPackedBytes, RouteAny)), leastBytes+longestBytes)
	fails(t, errorOf(pool.StoredBytes(4)), ErrInvalidArgument, "blocks[0] is 4")
}

func TestABlockThatIsOverASharedPoolsBudgetFailsAlone(t *testing.T) {
	ferry, options := hostContext(t), &AllocateOptions{Codec: CodecLossless, BudgetBytes: 13000}
	pool := closeLater(t, must(ferry.AllocateSharedWith(onePacketBlocks(t), TierSystem, options)))
	fill := closeLater(t, must(ferry.Fill(pool.Blocks(1, 2), Random(1), now, nil)))
	fails(t, fill.Wait(ctx), ErrNoRoom, "block 2")
	equal(t, must(fill.Statuses(0, 2)), []Status{OK, ErrNoRoom})
	check(ferry.Verify(ctx, pool.Blocks(1), Random(1), now))
}
