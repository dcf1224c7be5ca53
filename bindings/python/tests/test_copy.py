"""Each argument reaches the library with its meaning."""

import array
import ctypes
import itertools
import mmap

import kvferry as kf
import numpy as np
import pytest
from support import AXES, SHAPE, contents, numbered, stored


def test_nested_lists_reach_another_layout(tier):
    truth = numbered()
    engine = [[truth[:, layer, kv].copy() for kv in range(2)] for layer in range(3)]
    source = kf.wrap(engine, "layer kv block token head dim")
    pool = kf.allocate("block head layer kv token dim", like=source, blocks=9, tier=tier)
    kf.copy(source, pool, [5, 0, 2], [8, 1, 4]).wait()
    assert kf.checksum(pool, [8, 1, 4]) == kf.checksum(source, [5, 0, 2])
    assert (pool.tier, pool.dtype, pool.geometry) == (tier, "I32", (9, *SHAPE[1:]))
    np.testing.assert_array_equal(contents(pool)[[8, 1, 4]], truth[[5, 0, 2]])


def test_views_are_written_in_place_and_padding_is_not():
    truth, padded = numbered(), np.full((6, 3, 2, 2, 5, 11), -1, np.int32)
    kf.copy(kf.wrap(truth, AXES), kf.wrap(padded[..., 1:, 2:10], "block layer kv head token dim"), [1], [4]).wait()
    expected = np.full_like(padded, -1)
    expected[4, ..., 1:, 2:10] = truth[1].swapaxes(2, 3)
    np.testing.assert_array_equal(padded, expected)


def test_a_split_axis_and_missing_axes():
    paged, plain = numbered((3, 2, 4, 5, 4)), np.zeros((3, 5, 2, 16), np.int32)
    kf.copy(kf.wrap(paged, "block head dim token dim"), kf.wrap(plain, "block token head dim"), [2], [0]).wait()
    np.testing.assert_array_equal(plain[0], paged[2].transpose(2, 0, 1, 3).reshape(5, 2, 16))


def test_ranges(tier):
    truth, target = numbered(), np.zeros(SHAPE, np.int32)
    ranges = {"layers": ((1, 3), (0, 2)), "kv": ((1, 2), (0, 1)), "heads": ((0, 1), (1, 2)), "tokens": ((1, 3), (2, 4))}
    options = {
        f"{side}_{axis}": range(*both[i]) for axis, both in ranges.items() for i, side in enumerate(("src", "dst"))
    }
    kf.copy(stored(truth, tier), kf.wrap(target, AXES), [2], [3], **options).wait()
    expected = np.zeros_like(target)
    expected[3, 0:2, 0, 2:4, 1] = truth[2, 1:3, 1, 1:3, 0]
    np.testing.assert_array_equal(target, expected)


def test_slots(tier):
    truth, target = numbered(), np.zeros(SHAPE, np.int32)
    kf.copy(stored(truth, tier), kf.wrap(target, AXES), src_slots=[5, 22, 0, 9], dst_blocks=[1]).wait()
    np.testing.assert_array_equal(target[1], np.stack([truth[s // 4, :, :, s % 4] for s in (5, 22, 0, 9)], axis=2))


@pytest.mark.parametrize(
    "ids",
    [
        (4, 2),
        range(4, 0, -2),
        [np.int64(4), np.uint8(2)],
        np.array([4, 2], np.int32),
        np.array([4, 2], np.int64),
        np.array([4, 2], np.uint16),
        np.array([4, 9, 2])[::2],
        np.array([2, 4])[::-1],
        array.array("i", [4, 2]),
    ],
    ids=repr,
)
def test_kinds_of_ids(ids):
    truth, target = numbered(), np.zeros(SHAPE, np.int32)
    kf.copy(kf.wrap(truth, AXES), kf.wrap(target, AXES), ids, [0, 1]).wait()
    np.testing.assert_array_equal(target[:2], truth[[4, 2]])


@pytest.mark.parametrize("ids", [[], range(0), np.array([], np.int64)], ids=repr)
def test_no_ids(ids):
    cache = kf.wrap(numbered(), AXES)
    assert kf.copy(cache, cache, ids, ids).wait().statuses() == []
    assert kf.checksum(cache, ids) == []


@pytest.mark.parametrize("make", [bytearray, lambda size: mmap.mmap(-1, size)])
def test_the_buffer_protocol(make):
    memory = make(8)
    kf.copy(kf.wrap(b"abcdefgh", "block"), kf.wrap(memory, "block"), [0, 7], [1, 2]).wait()
    assert memory[:] == b"\0ah\0\0\0\0\0"


class OnlyDlpack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OnlyOldDlpack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = lambda stream=None: inner.__dlpack__(), inner.__dlpack_device__


@pytest.mark.parametrize("exporter", [OnlyDlpack, OnlyOldDlpack])
def test_any_dlpack_exporter(exporter):
    truth = numbered()[::2, :, :, 1:]
    np.testing.assert_array_equal(contents(kf.wrap(exporter(truth), AXES)), truth)


def test_read_only_arrays_are_read_but_never_written():
    frozen, source = numbered(), kf.wrap(np.zeros(SHAPE, np.int32), AXES)
    frozen.flags.writeable = False
    for cache in (kf.wrap(frozen, AXES), kf.wrap(OnlyDlpack(frozen), AXES), kf.wrap(numbered(), AXES, read_only=True)):
        assert cache.read_only
        with pytest.raises(kf.Error, match="read-only"):
            kf.copy(source, cache, [0], [0])
        with pytest.raises(kf.Error, match="read-only"):
            kf.fill(cache)
        np.testing.assert_array_equal(contents(cache), numbered())
    assert kf.wrap([numbered()[0], frozen[0]], AXES).read_only


def test_casts_and_scales(tier):
    truth = np.resize(np.array([1, -2, 0.5, 96], np.float32), SHAPE)
    source = kf.wrap(truth, AXES)
    small = kf.allocate("universal", like=source, dtype="F8_E5M2", tier=tier)
    scales = np.array([1, 2, 4, 8, 16, 32], np.float32)
    kf.copy(source, small, range(6), range(6), cast=True, scales=scales).wait()
    # E5M2 is the upper byte of an F16.
    kept = (contents(small, np.uint8).astype(np.uint16) << 8).view(np.float16)
    np.testing.assert_array_equal(kept, truth / scales.reshape(3, 2, 1, 1, 1))
    kf.copy(small, source, [0], [0], cast=True, scales=2.0).wait()
    np.testing.assert_array_equal(truth[0], kept[0] * 2)


def test_several_copies_in_one_transfer(tier):
    truth, target = numbered(), np.zeros(SHAPE, np.int32)
    source, cache = stored(truth, tier), kf.wrap(target, AXES)
    copies = [kf.Copy(source, cache, [0, 1], [5, 4]), kf.Copy(source, cache, [3], [0])]
    for _ in range(2):
        target[:] = 0
        transfer = kf.submit(copies, label="both", priority=1).wait()
        assert (transfer.statuses(0), transfer.statuses(1), transfer.reason(1)) == ([None, None], [None], None)
        np.testing.assert_array_equal(target[[5, 4, 0]], truth[[0, 1, 3]])


def test_fill_verify_and_checksum(tier):
    cache = stored(np.zeros(SHAPE, np.int32), tier)
    kf.fill(cache, [1], "constant", 1, layers=range(1, 2)).wait()
    expected = np.zeros(SHAPE, np.int32)
    expected[1, 1] = 0x01010101
    np.testing.assert_array_equal(contents(cache), expected)
    assert len(set(kf.checksum(cache))) == 2
    assert len(set(kf.checksum(cache, layers=range(2, 3)))) == 1
    kf.fill(cache, pattern="random", value=7).wait()
    kf.verify(cache, pattern="random", value=7)
    with pytest.raises(kf.CorruptError):
        kf.verify(cache, [2], "random", 8)


def test_layouts_describe_themselves():
    layout = kf.Layout("layer / block@96 token dim", dtype=np.float16, layers=2, blocks=5, tokens=4, dim=8)
    assert layout.strides == [("layer", 2, 0), ("block", 5, 96), ("token", 4, 16), ("dim", 8, 2)]
    assert (layout.buffer_axes, layout.buffer_count, layout.buffer_bytes, layout.block_bytes) == (1, 2, 448, 128)
    assert layout.locate(3, 1) == (1, 288)
    assert layout == kf.Layout.from_strides(layout.strides, "F16", 1) == kf.Layout(str(layout), like=layout)
    assert layout != kf.Layout(str(layout), like=layout, dtype="BF16")


def test_buffers_bind_at_offsets():
    buffers = [kf.Buffer.allocate(64, alignment=8192), kf.Buffer.wrap(bytearray(64))]
    cache = kf.Cache.bind(kf.Layout("layer / block dim", dtype="U8", layers=2, blocks=2, dim=4), buffers, [8, 16])
    kf.fill(cache, [1], value=9).wait()
    assert [np.flatnonzero(buffer.view()).tolist() for buffer in buffers] == [[12, 13, 14, 15], [20, 21, 22, 23]]
    assert buffers[0].pointer % 8192 == 0
    assert cache.locate(1, 1) == buffers[1].pointer + 20
    assert ctypes.string_at(cache.locate(1), 4) == b"\t" * 4


@pytest.mark.gpu
def test_naming_a_gpu_allocates_there():
    assert kf.allocate("dim", dtype="U8", device="cuda:0").tier == kf.Buffer.allocate(8, device=0).tier == "device"
    assert kf.allocate("dim", dtype="U8", device="cpu").tier == "system"


@pytest.mark.gpu
def test_registering_pins_an_array():
    buffer = kf.Buffer.wrap(np.zeros(1 << 20, np.uint8), register=True)
    assert (buffer.tier, buffer.nbytes) == ("pinned", 1 << 20)
    assert kf.wrap(buffer.view(), "dim", tier="pinned").tier == "pinned"


def test_contexts_count_log_and_explain():
    lines, source, target = [], kf.wrap(numbered(), AXES), kf.wrap(numbered(), AXES)
    with kf.Context(threads=1, log=lambda *line: lines.append(line), log_level="debug") as context:
        kf.copy(source, target, [0, 1], [2, 3], context=context, label="näme").wait()
        context.drain()
        assert context.counter("bytes", "cpu") == context.counters()["bytes"] == numbered()[:2].nbytes
        route = kf.explain(kf.Copy(source, target, [0], [1]), context=context)
        assert (route.name, route.run_bytes) == ("cpu", numbered()[0].nbytes)
    assert any(level == "debug" and "näme" in line for level, line in lines)


@pytest.mark.gpu
def test_every_way_of_ordering():
    truth = numbered()
    gpu = stored(truth, "device")
    assert kf.device_info().memory_bytes > 0 and kf.driver_info().version >= (12, 4)
    streams = (None, kf.STREAM_LEGACY, kf.STREAM_PER_THREAD)
    for stream, order in [*itertools.product(streams, (None, "on", "after")), (None, "none")]:
        pool = kf.allocate("hnd", like=gpu, tier="pinned")
        transfer = kf.copy(gpu, pool, [1], [0], stream=stream, order=order)
        transfer.wait_stream()
        np.testing.assert_array_equal(contents(pool)[0], truth[1])
        transfer.wait()
    with pytest.raises(kf.InvalidArgumentError, match="LEGACY"):
        kf.copy(gpu, pool, [1], [0], stream=0)
